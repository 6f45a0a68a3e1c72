//! The socket's file, from its preparation to the moment that it takes its name.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use tokio::net::UnixListener;

use super::runtime_dir;
use crate::config::Settings;
use crate::server::listen::sockets::{self, Socket};

pub(in crate::server) struct ControlSocket {
    path: PathBuf,
    /// Of its file, once that is published.
    inode: OnceLock<u64>,
}

impl ControlSocket {
    /// `None` when no folder was asked for and none can be made, as on a read-only file system.
    pub(in crate::server) fn prepare(
        settings: &Settings,
        sockets: &[Socket],
    ) -> io::Result<Option<Self>> {
        let Some(first) = sockets.first() else { return Ok(None) };
        let found = runtime_dir::control_path(settings.runtime_dir.as_deref(), first);
        let usable = found.map(|path| Self { path, inode: OnceLock::new() }).and_then(|socket| {
            socket.bind_aside()?;
            fs::remove_file(socket.sibling("new"))?;
            Ok(socket)
        });
        match usable {
            Ok(socket) => Ok(Some(socket)),
            Err(error) if settings.runtime_dir.is_some() => {
                Err(io::Error::other(format!("cannot put a socket in runtime_dir: {error}")))
            }
            Err(error) => {
                log::warn!(
                    "no control socket, so no `dio status`, `reload`, `drain` or `upgrade` ({error}); set runtime_dir"
                );
                Ok(None)
            }
        }
    }

    pub(in crate::server) fn path(&self) -> &Path {
        &self.path
    }

    pub(in crate::server) fn passing_database(&self) -> PathBuf {
        runtime_dir::passing_database(&self.path)
    }

    /// The folder for the files of the engines that dio runs, and this gateway's name there.
    pub(in crate::server) fn engines_home(&self) -> Option<(PathBuf, String)> {
        let folder = std::path::absolute(self.path.with_file_name("engines")).ok()?;
        Some((folder, self.path.file_stem()?.to_str()?.into()))
    }

    pub(in crate::server) fn sibling(&self, extension: &str) -> PathBuf {
        self.path.with_extension(extension)
    }

    /// Takes the name in one step, also from the process that this one replaces.
    pub(in crate::server) fn publish(&self) -> io::Result<UnixListener> {
        let listener = self.bind_aside()?;
        fs::rename(self.sibling("new"), &self.path)?;
        let _ = self.inode.set(self.path.metadata()?.ino());
        UnixListener::from_std(listener)
    }

    /// False once a gateway that was started at the same address has taken the name.
    pub(in crate::server) fn has_its_name(&self) -> bool {
        self.path.metadata().is_ok_and(|file| self.inode.get() == Some(&file.ino()))
    }

    fn bind_aside(&self) -> io::Result<std::os::unix::net::UnixListener> {
        let aside = self.sibling("new");
        // The final name is the longer one, and must fit a socket address too.
        std::os::unix::net::SocketAddr::from_pathname(&self.path)?;
        let listener = sockets::bind_unix(&aside)?;
        fs::set_permissions(&aside, Permissions::from_mode(0o600))?;
        Ok(listener)
    }
}
