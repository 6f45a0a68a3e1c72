//! The binary on disk that an upgrade starts.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use super::messages::TRANSFER_VARIABLE;

/// How this process was started.
pub(in crate::server) struct CommandLine {
    path: PathBuf,
    args: Vec<OsString>,
}

impl CommandLine {
    /// Keeps a link unresolved, so that pointing it at a new release is an upgrade too.
    pub(in crate::server) fn of_this_process() -> Self {
        let args: Vec<_> = std::env::args_os().collect();
        let name = PathBuf::from(args.first().cloned().unwrap_or_default());
        let running = std::env::current_exe().and_then(std::fs::canonicalize).ok();
        let search = std::env::var_os("PATH").unwrap_or_default();
        let candidates = std::env::split_paths(&search).map(|dir| dir.join(&name));
        let as_called = std::path::absolute(&name).into_iter().chain(candidates);
        let mut same =
            as_called.filter(|path| running.is_some() && path.canonicalize().ok() == running);
        let path = same.next();
        Self { path: path.or(running).unwrap_or(name), args }
    }

    pub(super) fn start(&self, channel: UnixStream, transfer: &Path) -> io::Result<Child> {
        let mut command = Command::new(&self.path);
        if let Some((name, args)) = self.args.split_first() {
            command.arg0(name).args(args);
        }
        // The watchdog's pid is this process, and the new one would not feed it.
        command.env(TRANSFER_VARIABLE, transfer).env_remove("WATCHDOG_PID");
        let started = command.stdin(OwnedFd::from(channel)).spawn();
        started.map_err(|error| {
            io::Error::other(format!("cannot start {}: {error}", self.path.display()))
        })
    }
}
