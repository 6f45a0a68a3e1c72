//! `dio init`: finds engines and writes a `dio.yaml` for them.

use std::collections::HashSet;
use std::error::Error;
use std::fmt::Write as _;
use std::fs::{self, OpenOptions};
use std::io::{self, Write as _};
use std::path::{Path, PathBuf};

use futures_util::future::join_all;

use crate::config::{Address, Secret, unset_variable};
use crate::engines::EngineFacts;
use crate::fleet;

/// Ollama, vLLM, llama-server, SGLang, TGI and LM Studio.
const USUAL_PORTS: [u16; 8] = [11434, 8000, 8001, 8080, 8081, 30000, 3000, 1234];
const PLACEHOLDER: &str = "  - id: local\n    url: http://127.0.0.1:8000\n";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Engines to ask, in place of this host's usual ports
    #[arg(value_name = "URL", value_parser = Address::parse)]
    urls: Vec<Address>,
    /// The file to write
    #[arg(short, long, value_name = "FILE", default_value = "dio.yaml")]
    output: PathBuf,
    /// Replace the file if it exists
    #[arg(short, long)]
    force: bool,
    /// Look for engines (the default)
    #[arg(short, long, overrides_with = "no_detect")]
    detect: bool,
    /// Contact nothing
    #[arg(short, long)]
    no_detect: bool,
    /// The variable that holds the key of the engines at the URLs; the file names only the variable
    #[arg(long, value_name = "NAME", requires = "urls")]
    api_key_env: Option<String>,
}

#[derive(Debug, thiserror::Error)]
enum Unidentified {
    #[error("not contacted")]
    NotContacted,
    #[error(transparent)]
    Failed(Box<dyn Error>),
}

struct Found {
    address: Address,
    facts: Result<EngineFacts, Unidentified>,
}

pub(crate) fn run(args: Args) -> Result<(), Box<dyn Error>> {
    let file = args.output.display();
    if !args.force && args.output.symlink_metadata().is_ok() {
        return Err(format!("{file} exists; --force replaces it").into());
    }
    let found = find(&args)?;
    let mut out = io::stdout();
    let text = render(&found, args.api_key_env.as_deref())?;
    write(&args.output, &text, args.force).map_err(|e| format!("cannot write {file}: {e}"))?;
    for engine in &found {
        writeln!(out, "{}: {}", engine.address, describe(&engine.facts))?;
    }
    if found.is_empty() {
        writeln!(
            out,
            "No engine found, so {file} has a placeholder: put your engine's URL there."
        )?;
    }
    writeln!(out, "Wrote {file}. Start the gateway with: dio serve -c {file}")?;
    Ok(())
}

/// An engine that the user named is kept even if it is down.
fn find(args: &Args) -> Result<Vec<Found>, Box<dyn Error>> {
    let read = |name: &String| std::env::var(name).map_err(|_| unset_variable(name));
    let key = args.api_key_env.as_ref().map(read).transpose()?.map(|key| Secret::new(key.trim()));
    let mut addresses = args.urls.clone();
    let mut seen = HashSet::new();
    addresses.retain(|address| seen.insert(address.to_string()));
    if addresses.is_empty() {
        let usual = USUAL_PORTS.iter().map(|port| Address::parse(&format!("127.0.0.1:{port}")));
        addresses = usual.collect::<Result<_, _>>()?;
    }
    let ask = async |address: Address| {
        let facts = if args.no_detect {
            Err(Unidentified::NotContacted)
        } else {
            fleet::identify(address.clone(), key.clone())
                .await
                .map_err(|error| Unidentified::Failed(error.into()))
        };
        Found { address, facts }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut found = runtime.block_on(join_all(addresses.into_iter().map(ask)));
    // A lookup that timed out still holds a thread.
    runtime.shutdown_background();
    found.retain(|engine| engine.facts.is_ok() || !args.urls.is_empty());
    Ok(found)
}

fn describe(facts: &Result<EngineFacts, Unidentified>) -> String {
    let facts = match facts {
        Ok(facts) => facts,
        Err(reason) => return reason.to_string().replace(char::is_control, " "),
    };
    let engine = match facts.engine {
        engine if engine.is_recognised() => engine.name(),
        _ => "an OpenAI-compatible server",
    };
    let version = facts.version.as_ref().map(|version| format!(" {version}")).unwrap_or_default();
    let models = match facts.models.as_deref() {
        None => "not listed (it is loading, or wants a key)".into(),
        Some([]) => "none".into(),
        Some(models) => models.iter().map(|m| m.name.as_str()).collect::<Vec<_>>().join(", "),
    };
    format!("{engine}{version}; models: {models}")
}

fn render(found: &[Found], key_variable: Option<&str>) -> Result<String, std::fmt::Error> {
    let quoted = |text: String| serde_json::Value::from(text).to_string();
    let mut text = String::from(
        "# Start the gateway with `dio serve`. `dio config` prints every setting.\n\n\
         # Engines and models are discovered while it runs, so a URL is enough.\nbackends:\n",
    );
    let mut kinds = Vec::new();
    for Found { address, facts } in found {
        let kind = facts.as_ref().map_or("backend", |facts| facts.engine.name());
        kinds.push(kind);
        writeln!(text, "  # {}", describe(facts))?;
        writeln!(text, "  - id: {kind}-{}", kinds.iter().filter(|other| **other == kind).count())?;
        writeln!(text, "    url: {}", quoted(address.to_string()))?;
        if let Some(name) = key_variable {
            writeln!(text, "    api_key: {}", quoted(format!("env:{name}")))?;
        }
    }
    if found.is_empty() {
        text.push_str(PLACEHOLDER);
    }
    text.push_str(
        "\nserver:\n  # 0.0.0.0 serves other hosts too; set client_keys first.\n  \
         host: 127.0.0.1\n  port: 8085\n  \
         # Only reads and known inference reach an engine. List other paths in passthrough_allow.\n  \
         passthrough: known\n\n\
         # security:\n#   client_keys: [env:GATEWAY_KEY]\n\n\
         # Turn requests away when their first token would take longer than this.\n\
         # admission:\n#   slo_ms: 5000\n",
    );
    Ok(text)
}

/// A failed write leaves the old file whole.
fn write(path: &Path, text: &str, replace: bool) -> io::Result<()> {
    let create = |path: &Path| OpenOptions::new().write(true).create_new(true).open(path);
    let Some(old) = path.canonicalize().ok().filter(|_| replace) else {
        return create(path)?.write_all(text.as_bytes());
    };
    let kept = old.metadata()?;
    if !kept.is_file() {
        return fs::write(old, text);
    }
    let draft = old.with_extension(format!("{}.tmp", std::process::id()));
    let mut file = create(&draft)?;
    let written =
        file.write_all(text.as_bytes()).and_then(|()| file.set_permissions(kept.permissions()));
    written.and_then(|()| fs::rename(&draft, old)).inspect_err(|_| _ = fs::remove_file(&draft))
}
