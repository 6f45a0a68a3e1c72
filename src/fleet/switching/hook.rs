//! The operator's `start` and `stop`: a command that returns, or a URL to POST to.

use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::net::unix::pipe;
use tokio::process::Command;
use tokio::time::timeout;
use url::Url;

use super::output::{EngineOutput, tail};
use crate::config::{BackendSpec, Hook, ShellCommand, Target};
use crate::routing::SwitchFailure;

/// What a command has left running may hold its output open for ever.
const LAST_WORDS: Duration = Duration::from_millis(20);

/// `name` is the setting's. Dropping the future ends the command, with all that it has started.
pub(super) async fn run(
    hook: &Hook,
    name: &str,
    backend: &BackendSpec,
    output: &Arc<EngineOutput>,
) -> Result<(), SwitchFailure> {
    let (how, said) = match hook {
        Hook::Command(command) => match execute(command, backend, output).await {
            Ok(status) if status.success() => return Ok(()),
            Ok(status) => (format!("ended with {status}").replace(':', ""), output.tail()),
            Err(error) => ("could not be run".into(), error.to_string()),
        },
        Hook::Url(url) => match post(url).await {
            Ok((status, _)) if status.is_success() => return Ok(()),
            Ok((status, body)) => (format!("was answered with {status}"), tail(&body)),
            Err(error) => {
                let error = error.without_url();
                let causes =
                    std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
                ("got no answer".into(), causes.last().map(|it| it.to_string()).unwrap_or_default())
            }
        },
    };
    Err(SwitchFailure { cause: format!("its `{name}` {how}"), output: said })
}

/// A shell in a process group of its own, so that a Ctrl-C meant for dio does not reach it.
pub(super) fn shell(
    script: &str,
    of: &ShellCommand,
    backend: &BackendSpec,
    output: OwnedFd,
) -> std::io::Result<Command> {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", script]).current_dir(&of.folder).process_group(0);
    command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
    // They hold the gateway's keys, and its standing with systemd.
    let is_ours = |name: &[u8]| {
        ["DIO_", "NOTIFY_SOCKET", "WATCHDOG_"].iter().any(|it| name.starts_with(it.as_bytes()))
    };
    for (name, _) in std::env::vars_os().filter(|(name, _)| is_ours(name.as_encoded_bytes())) {
        command.env_remove(name);
    }
    // By llama-swap's names, so that its commands work as they are.
    if let Target::Tcp { port, .. } = &backend.address.target {
        command.env("PORT", port.to_string());
    }
    command.env("MODEL_ID", backend.models.first().unwrap_or(&backend.id));
    Ok(command)
}

async fn execute(
    command: &ShellCommand,
    backend: &BackendSpec,
    output: &Arc<EngineOutput>,
) -> std::io::Result<std::process::ExitStatus> {
    struct Group(Option<Pid>);
    impl Drop for Group {
        fn drop(&mut self) {
            let _ = self.0.map(|pid| kill_process_group(pid, Signal::KILL));
        }
    }
    let (writer, reader) = pipe::pipe()?;
    let mut child = shell(&command.text, command, backend, writer.into_blocking_fd()?)?.spawn()?;
    let mut group = Group(child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)));
    let (output, backend) = (output.clone(), backend.id.clone());
    let following = tokio::spawn(async move { output.follow(&backend, reader).await });
    let status = child.wait().await;
    group.0 = None;
    let _ = timeout(LAST_WORDS, following).await;
    status
}

async fn post(url: &Url) -> reqwest::Result<(reqwest::StatusCode, String)> {
    let client = crate::fleet::web::client_for(url).no_proxy();
    let mut reply = client.build()?.post(url.clone()).header("content-length", 0).send().await?;
    let start = if reply.status().is_success() { None } else { reply.chunk().await? };
    Ok((reply.status(), String::from_utf8_lossy(&start.unwrap_or_default()).into()))
}
