//! How `dio status`, `reload`, `upgrade` and `drain` find a running gateway and ask it.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::channel::Channel;
use super::messages::{ControlError, ControlRequest};
use super::runtime_dir;

/// Longer than an upgrade may take.
const PATIENCE: Duration = Duration::from_secs(180);

/// Which gateway a command means. With one running, no flag is needed.
#[derive(clap::Args)]
pub(crate) struct GatewayChoice {
    /// The gateway's data port, when several run
    #[arg(long)]
    port: Option<u16>,
    /// The gateway's runtime_dir, if it sets one
    #[arg(long, env = "DIO_RUNTIME_DIR", value_name = "DIR")]
    runtime_dir: Option<PathBuf>,
    /// The gateway's control socket
    #[arg(long, value_name = "PATH", conflicts_with = "port")]
    socket: Option<PathBuf>,
}

pub(crate) struct ControlClient(pub(super) PathBuf);

impl GatewayChoice {
    pub(crate) fn find(&self) -> io::Result<ControlClient> {
        if let Some(socket) = &self.socket {
            return Ok(ControlClient(socket.clone()));
        }
        let dirs = runtime_dir::searched(self.runtime_dir.as_deref());
        let (mut live, mut denied) = (Vec::new(), None);
        let mut note = |path: &Path, error: io::Error| {
            if error.kind() == io::ErrorKind::PermissionDenied {
                denied = Some(path.to_owned());
            }
        };
        for dir in &dirs {
            let sockets = runtime_dir::sockets_in(dir).map_err(|error| note(dir, error));
            for path in sockets.unwrap_or_default().into_iter().filter(|path| self.admits(path)) {
                match std::os::unix::net::UnixStream::connect(&path) {
                    Ok(_) => live.push(path),
                    Err(error) => note(&path, error),
                }
            }
        }
        live.sort();
        Err(io::Error::other(match (live.as_slice(), denied) {
            ([only], _) => return Ok(ControlClient(only.clone())),
            ([], Some(path)) => {
                format!(
                    "no permission for {}; run this as root or as the gateway's user",
                    path.display()
                )
            }
            ([], None) => format!(
                "no running gateway{} found in {}; if it sets runtime_dir, pass --runtime-dir",
                self.port.map(|port| format!(" on port {port}")).unwrap_or_default(),
                list(&dirs)
            ),
            _ => {
                format!("several gateways run; choose one with --port or --socket: {}", list(&live))
            }
        }))
    }

    fn admits(&self, socket: &Path) -> bool {
        let name = socket.file_stem().unwrap_or_default().to_string_lossy();
        self.port.is_none_or(|port| name.ends_with(&format!("-{port}")))
    }
}

fn list(paths: &[PathBuf]) -> String {
    paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(", ")
}

impl ControlClient {
    pub(crate) fn ask<T: DeserializeOwned>(&self, request: &ControlRequest) -> io::Result<T> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(ask(&self.0, request, PATIENCE))
    }
}

pub(in crate::server) async fn ask<T: DeserializeOwned>(
    socket: &Path,
    request: &ControlRequest,
    patience: Duration,
) -> io::Result<T> {
    let exchange = async {
        let mut channel = Channel::connect(socket).await?;
        channel.send(request).await?;
        channel.receive::<Result<T, ControlError>>().await
    };
    let reply =
        tokio::time::timeout(patience, exchange).await.map_err(io::Error::from).and_then(|r| r);
    let reply = reply.map_err(|error| {
        io::Error::new(error.kind(), format!("no answer from {}: {error}", socket.display()))
    })?;
    reply.map_err(io::Error::other)
}
