//! Where the database lies.

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use crate::config::Settings;
use crate::disk;
use crate::facts::Location;
use crate::server::listen::sockets::Socket;

const EXTENSION: &str = "db";

/// The name that the files of lasting state begin with, if there are to be any.
///
/// `listener` keeps gateways apart that share the default folder. An error says why that folder
/// cannot be used.
pub(super) fn state_file(
    settings: &Settings,
    listener: Option<&Socket>,
) -> io::Result<Option<PathBuf>> {
    if settings.state_file.is_some() || settings.clients.is_empty() {
        return Ok(settings.state_file.clone());
    }
    // No later start would have the port that the system has chosen, and find the files.
    let Some(listener) = listener.filter(|socket| !socket.has_chosen_port()) else {
        return Ok(None);
    };
    let folder = default_folder().ok_or_else(|| io::Error::other("there is no home folder"))?;
    let state_file = folder.join(listener.file_name());
    if !location(&state_file).path.exists() {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
        made.and_then(|()| check_writable(&state_file)).map_err(|error| {
            io::Error::other(format!("cannot write in {}: {error}", folder.display()))
        })?;
    }
    Ok(Some(state_file))
}

pub(super) fn check_writable(state_file: &Path) -> io::Result<()> {
    Ok(access(disk::folder_of(state_file), Access::WRITE_OK | Access::EXEC_OK)?)
}

pub(super) fn location(state_file: &Path) -> Location {
    let path = state_file.with_added_extension(EXTENSION);
    Location { path: std::path::absolute(&path).unwrap_or(path), lasts: true }
}

/// The inverse of [`location`].
pub(super) fn state_file_at(location: &Location) -> Option<PathBuf> {
    location.lasts.then(|| location.path.with_extension(""))
}

fn default_folder() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|it| it.is_absolute());
    let of_systemd = variable("STATE_DIRECTORY").and_then(|all| std::env::split_paths(&all).next());
    let home = || Some(std::env::home_dir().filter(|it| it.is_absolute())?.join(".local/state"));
    of_systemd.or_else(|| Some(variable("XDG_STATE_HOME").or_else(home)?.join("dio")))
}
