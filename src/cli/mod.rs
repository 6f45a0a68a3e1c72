//! The command line: a file per command.

use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

use crate::config::ConfigErrors;
use crate::telemetry::console;
#[cfg(feature = "tools")]
use crate::tools::commands::{bench, bench_smoke, demo, mcp, mock, what_if};

/// Declares each command's module, its entry in the help and its dispatch.
macro_rules! commands {
    ($($(#[$attribute:meta])* $variant:ident => $module:ident $(if $feature:literal)?,)*) => {
        #[derive(clap::Subcommand)]
        enum Command {
            $($(#[cfg(feature = $feature)])? $(#[$attribute])* $variant(Box<$module::Args>),)*
        }

        impl Command {
            fn run(self) -> Result<(), Box<dyn Error>> {
                match self {
                    $($(#[cfg(feature = $feature)])? Self::$variant(args) => $module::run(*args),)*
                }
            }
        }
    };
}

mod backend;
mod check_config;
mod completions;
mod config;
mod drain;
mod events;
mod explain;
mod init;
mod key;
mod man;
mod record;
mod reload;
mod rest;
mod serve;
mod status;
mod upgrade;
mod usage;
mod version;
mod wake;

commands! {
    /// Find engines and write a dio.yaml for them
    Init => init,
    /// Run the gateway in the foreground
    Serve => serve,
    /// Show what is wrong, and the backends; exit with 3 if anything is
    Status => status,
    /// List what changed, and why: backends, reloads, shedding
    Events => events,
    /// Tell one request's story: its wait, its attempts, and why each went where it did
    Explain => explain,
    /// Record the running gateway's traffic, without its text
    Record => record,
    /// Replay a recording under other strategies, fleets and loads
    WhatIf => what_if if "tools",
    /// Apply the config files to the running gateway
    Reload => reload,
    /// Replace the running gateway with the binary now on disk
    Upgrade => upgrade,
    /// Take a backend out for maintenance, and wait until it is idle
    Drain => drain,
    /// Wake a model that runs on demand, and wait until it serves
    Wake => wake,
    /// Rest a model that runs on demand, once its requests have ended
    Rest => rest,
    /// Add or remove a backend, with no edit and no reload
    Backend => backend,
    /// Make, list and revoke clients' keys
    Key => key,
    /// Sum requests, tokens and cost by month, day, client, person or model
    Usage => usage,
    /// Print the effective settings, with keys hidden
    Config => config,
    /// Check a configuration without contacting a backend
    CheckConfig => check_config,
    /// Serve the Model Context Protocol on stdio, for a running gateway
    Mcp => mcp if "tools",
    /// Print a completion script for a shell
    Completions => completions,
    /// Print the version
    Version => version,
    /// Compare strategies side by side on simulated engines
    Demo => demo if "tools",
    /// Benchmark routing, in virtual time or against a URL
    Bench => bench if "tools",
    /// Run a benchmark of a few seconds
    BenchSmoke => bench_smoke if "tools",
    /// Run a simulated LLM engine
    Mock => mock if "tools",
    /// Write the manual pages
    #[command(hide = true)]
    Man => man,
}

/// A load balancer for LLM serving that learns each backend's speed and cache
#[derive(Parser)]
#[command(
    name = "dio",
    version,
    after_help = "DIO_LOG sets the log level: error, warn, info or debug."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let result = start_logging().map_err(Into::into).and_then(|()| cli.command.run());
    console::flush();
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    // `dio config | head` is not a failure.
    if error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    if error.is::<status::InTrouble>() {
        return ExitCode::from(3);
    }
    let _ = writeln!(io::stderr(), "dio: {}", with_causes(error.as_ref()));
    error.downcast_ref::<ConfigErrors>().map_or(ExitCode::FAILURE, |e| e.exit_code().into())
}

/// Libraries log their own routine at `info`, so they start at `warn`.
fn start_logging() -> io::Result<()> {
    let filter = match std::env::var("DIO_LOG") {
        Ok(level)
            if level.parse::<log::LevelFilter>().is_ok_and(|l| l > log::LevelFilter::Warn) =>
        {
            format!("warn,dio={level}")
        }
        Ok(filter) if !filter.is_empty() => filter,
        _ => "warn,dio=info".into(),
    };
    // It logs each second of an upgrade's ordinary wait as an error; real ones are returned too.
    // The same goes for `kube`, each time that it tries an API server that is away.
    // A refused certificate is told by whoever made the call.
    let filter = format!(
        "pingora_core::server::transfer_fd=off,kube_client=off,kube_runtime=off,\
         rustls_platform_verifier=off,{filter}"
    );
    let target = env_logger::Target::Pipe(Box::new(console::start()?));
    env_logger::Builder::new().parse_filters(&filter).format_target(false).target(target).init();
    Ok(())
}

fn with_causes(error: &dyn Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |&e| e.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn no_two_flags_collide() {
        super::Cli::command().debug_assert();
    }

    #[test]
    fn help_has_the_words_of_a_link_and_not_its_page() {
        let mut command = super::Cli::command();
        let help = command.find_subcommand_mut("serve").unwrap().render_long_help().to_string();
        assert!(help.contains("--storage-key") && !help.contains("]("), "{help}");
    }

    /// `UPDATE_DOCS=1 cargo test the_manual` rewrites the table.
    #[test]
    #[cfg(feature = "tools")]
    fn the_manual_lists_every_command() {
        fn rows(parent: &str, command: &clap::Command) -> String {
            let name = format!("{parent}{}", command.get_name());
            let shown = command.get_subcommands().filter(|it| !it.is_hide_set());
            let own = format!("| `{name}` | {} |\n", command.get_about().unwrap());
            let own = if parent.is_empty() { String::new() } else { own };
            own + &shown.map(|it| rows(&format!("{name} "), it)).collect::<String>()
        }
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/commands.md");
        let manual = std::fs::read_to_string(path).unwrap();
        let (prose, _) = manual.split_once("|---|---|\n").unwrap();
        let expected = format!("{prose}|---|---|\n{}", rows("", &super::Cli::command()));
        if std::env::var_os("UPDATE_DOCS").is_some() {
            return std::fs::write(path, expected).unwrap();
        }
        assert_eq!(manual, expected, "run this test with UPDATE_DOCS=1");
    }
}
