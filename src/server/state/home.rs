//! Where the database lies.

use std::fs::{DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use crate::config::Settings;
use crate::disk;
use crate::facts::DatabasePath;
use crate::server::listen::sockets::Socket;

const EXTENSION: &str = "db";
/// How a write-ahead log begins.
const LOG_MAGIC: [u8; 3] = [0x37, 0x7f, 0x06];

/// The name that the files of lasting state begin with, if there are to be any.
///
/// `listener` keeps gateways apart that share the default folder. An error says why that folder
/// cannot be used.
pub(super) fn state_file(
    settings: &Settings,
    listener: Option<&Socket>,
) -> io::Result<Option<PathBuf>> {
    if settings.state_file.is_some() || !settings.keeps_books() {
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

/// What shows, before the database is opened, that facts are gone. SQLite takes an empty file or a
/// log with a bad header for one that has nothing in it.
pub(super) fn signs_of_loss(state_file: &Path) -> Option<String> {
    let database = location(state_file).path;
    let (name, log) = (database.display(), database.with_extension(format!("{EXTENSION}-wal")));
    let mut magic = [0; 3];
    let has_log = File::open(log).and_then(|mut log| log.read_exact(&mut magic)).is_ok();
    match database.metadata().map(|file| file.len()).ok() {
        _ if has_log && magic != LOG_MAGIC => {
            Some(format!("the log of {name} was damaged, and its latest facts are lost"))
        }
        Some(0) if !has_log => Some(format!("{name} was empty, so what it held is lost")),
        None if state_file.with_added_extension("cache").exists() => {
            Some(format!("{name} was gone, so what it held is lost"))
        }
        _ => None,
    }
}

/// The databases of other addresses, if this one has none yet. One may be its own, from before a
/// change of port.
pub(super) fn neighbours(state_file: &Path) -> Vec<PathBuf> {
    let files =
        disk::folder_of(state_file).read_dir().into_iter().flatten().flatten().map(|it| it.path());
    let is_new = !location(state_file).path.exists();
    files.filter(|path| is_new && path.extension().is_some_and(|it| it == EXTENSION)).collect()
}

pub(super) fn check_writable(state_file: &Path) -> io::Result<()> {
    Ok(access(disk::folder_of(state_file), Access::WRITE_OK | Access::EXEC_OK)?)
}

pub(super) fn location(state_file: &Path) -> DatabasePath {
    let path = state_file.with_added_extension(EXTENSION);
    DatabasePath { path: std::path::absolute(&path).unwrap_or(path), lasts: true }
}

/// The inverse of [`location`].
pub(super) fn state_file_at(location: &DatabasePath) -> Option<PathBuf> {
    location.lasts.then(|| location.path.with_extension(""))
}

fn default_folder() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|it| it.is_absolute());
    let of_systemd = variable("STATE_DIRECTORY").and_then(|all| std::env::split_paths(&all).next());
    let home = || Some(std::env::home_dir().filter(|it| it.is_absolute())?.join(".local/state"));
    of_systemd.or_else(|| Some(variable("XDG_STATE_HOME").or_else(home)?.join("dio")))
}
