//! Where control sockets live. Whoever can open one may drain, reload or upgrade its gateway.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::server::listen::sockets::{Socket, is_abandoned};

/// The `RuntimeDirectory` of the packaged unit.
const PACKAGED: &str = "/run/dio";
const EXTENSION: &str = "sock";

/// The control socket of the gateway whose first listener is `first`. Its folder is created.
pub(super) fn control_path(configured: Option<&Path>, first: &Socket) -> io::Result<PathBuf> {
    let dir = match configured {
        Some(dir) => create(dir).map(|()| dir.to_owned()),
        None => first_usable(own_dirs()),
    }?;
    remove_abandoned(&dir);
    Ok(dir.join(format!("{}.{EXTENSION}", first.file_name())))
}

/// Where the facts of the gateway with this control socket are, while they need not last. No
/// `state_file` gives this name by accident.
pub(super) fn passing_database(control: &Path) -> PathBuf {
    control.with_added_extension("db")
}

fn first_usable(dirs: Vec<PathBuf>) -> io::Result<PathBuf> {
    let mut last_error = io::ErrorKind::NotFound.into();
    for dir in dirs {
        match create(&dir).and_then(|()| check_private(&dir)) {
            Ok(()) => return Ok(dir),
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}

/// The folders in which a command looks for gateways.
pub(super) fn searched(configured: Option<&Path>) -> Vec<PathBuf> {
    match configured {
        Some(dir) => vec![dir.to_owned()],
        None => {
            let own = own_dirs().into_iter().filter(|dir| check_private(dir).is_ok());
            own.chain([PACKAGED.into()]).collect()
        }
    }
}

pub(super) fn sockets_in(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let paths = fs::read_dir(dir)?.flatten().map(|entry| entry.path());
    Ok(paths.filter(|path| path.extension().is_some_and(|found| found == EXTENSION)).collect())
}

fn own_dirs() -> Vec<PathBuf> {
    let session = std::env::var_os("XDG_RUNTIME_DIR").map(|dir| PathBuf::from(dir).join("dio"));
    let temporary =
        std::env::temp_dir().join(format!("dio-{}", rustix::process::geteuid().as_raw()));
    session.filter(|dir| dir.is_absolute()).into_iter().chain([temporary]).collect()
}

fn create(dir: &Path) -> io::Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(dir);
    created.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", dir.display())))
}

/// Anybody can make a folder of that name in the temporary folder first.
fn check_private(dir: &Path) -> io::Result<()> {
    let found = dir.symlink_metadata()?;
    let is_ours = found.is_dir() && found.uid() == rustix::process::geteuid().as_raw();
    if is_ours && found.mode() & 0o077 == 0 {
        return Ok(());
    }
    Err(io::Error::other(format!("{} is not a private folder of this user", dir.display())))
}

/// Killed gateways leave their sockets, and databases that were not to last. A young socket may be about to listen, and stays.
fn remove_abandoned(dir: &Path) {
    for path in sockets_in(dir).unwrap_or_default() {
        let age = path.symlink_metadata().and_then(|file| file.modified()).map(|at| at.elapsed());
        if matches!(age, Ok(Ok(age)) if age > Duration::from_secs(60)) && is_abandoned(&path) {
            crate::facts::remove(&passing_database(&path));
            let _ = fs::remove_file(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn an_open_folder_or_a_link_is_not_private() {
        let temp = tempfile::tempdir().unwrap();
        let (dir, link) = (temp.path().join("dir"), temp.path().join("link"));
        create(&dir).unwrap();
        symlink(&dir, &link).unwrap();
        assert!(check_private(&dir).is_ok());
        assert!(check_private(&link).is_err());
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o777)).unwrap();
        assert!(check_private(&dir).is_err());
    }
}
