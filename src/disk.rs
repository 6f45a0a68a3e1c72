//! File work that must not hold up signals and commands, even on a disk that has stopped answering.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Far above a working disk's worst, and below the 30 s after which Kubernetes kills.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);

/// Runs `work` on a thread of its own. After [`PATIENCE`] it is left to itself, and its result is
/// dropped.
pub(crate) async fn run<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let done = tokio::time::timeout(PATIENCE, tokio::task::spawn_blocking(work)).await;
    Ok(done.map_err(|_| stalled())??)
}

pub(crate) fn stalled() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("a file has not answered for {PATIENCE:?}"))
}

/// Renames a damaged file to the first free `NAME.damaged.N`.
pub(crate) fn set_aside(path: &Path) -> io::Result<PathBuf> {
    let mut names = (1_u32..).map(|n| path.with_added_extension(format!("damaged.{n}")));
    let aside = names.find(|name| !name.exists()).unwrap_or_default();
    std::fs::rename(path, &aside)?;
    Ok(aside)
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
