//! Opening the database's file, and setting a damaged one aside.
//!
//! Closing any descriptor of a file drops the locks that SQLite holds on it, so nothing else in
//! the process may open it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags, TransactionBehavior};
use serde::{Deserialize, Serialize};

use super::{DatabaseError, schema};
use crate::disk;

/// How long another process's transaction is waited for.
const BUSY_PATIENCE: Duration = Duration::from_secs(1);
/// The write-ahead log shrinks back to this after a large transaction.
const LOG_BYTES_KEPT: u32 = 8 << 20;
const CACHED_STATEMENTS: usize = 64;
/// SQLite's write-ahead log, and the index of that.
const COMPANIONS: [&str; 2] = ["-wal", "-shm"];

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct DatabasePath {
    pub(crate) path: PathBuf,
    /// False for a file that only carries facts through upgrades, and ends with the gateway.
    pub(crate) lasts: bool,
}

/// Tells a file from another that has taken its name.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct FileId {
    device: u64,
    inode: u64,
}

pub(super) struct Opened {
    pub(super) connection: Connection,
    /// `None` in memory.
    pub(super) file: Option<(DatabasePath, FileId)>,
    pub(super) is_read_only: bool,
}

impl FileId {
    pub(super) fn of(path: &Path) -> io::Result<Self> {
        fs::metadata(path).map(|file| Self { device: file.dev(), inode: file.ino() })
    }
}

impl Opened {
    pub(super) fn in_memory() -> Result<Self, DatabaseError> {
        let mut connection = Connection::open_in_memory()?;
        schema::migrate(&mut connection)?;
        Ok(Self { connection, file: None, is_read_only: false })
    }

    /// Creates the file if there is none. A damaged one is set aside first, and `aside` says where.
    pub(super) fn at(
        location: &DatabasePath,
        aside: &mut Option<PathBuf>,
    ) -> Result<Self, DatabaseError> {
        let _turn = lock_folder(&location.path)?;
        match Self::open(location) {
            Err(failure) if failure.is_damage() => {
                *aside = Some(move_aside(&location.path)?);
                Self::open(location)
            }
            opened => opened,
        }
    }

    /// For a disk so full that the companions cannot be made. With no log, the file is all there is.
    pub(super) fn read_only(location: &DatabasePath) -> Option<Self> {
        let path = &location.path;
        if fs::metadata(companion(path, COMPANIONS[0])).is_ok_and(|log| log.len() > 0) {
            return None;
        }
        let name = percent_encode(path.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC);
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
        let connection = Connection::open_with_flags(format!("file:{name}?immutable=1"), flags);
        let connection = connection.ok().filter(|it| matches!(schema::missing(it), Ok([])))?;
        let file = Some((location.clone(), FileId::of(path).ok()?));
        Some(Self { connection, file, is_read_only: true })
    }

    fn open(location: &DatabasePath) -> Result<Self, DatabaseError> {
        let path = &location.path;
        if !path.exists() {
            // They belong to a file that was deleted, and another process may still use them.
            COMPANIONS.iter().for_each(|suffix| _ = fs::remove_file(companion(path, suffix)));
            File::options().write(true).create_new(true).mode(0o600).open(path)?;
        }
        let mut connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        // Closing must not write into a file that has been found damaged.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        connection.busy_timeout(BUSY_PATIENCE)?;
        connection.set_transaction_behavior(TransactionBehavior::Immediate);
        connection.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
        schema::missing(&connection)?;
        connection.pragma_update(
            None,
            "synchronous",
            if location.lasts { "full" } else { "off" },
        )?;
        connection.pragma_update(None, "journal_mode", "wal")?;
        connection.pragma_update(None, "journal_size_limit", LOG_BYTES_KEPT)?;
        connection.pragma_update(None, "temp_store", "memory")?;
        schema::migrate(&mut connection)?;
        let file = Some((location.clone(), FileId::of(path)?));
        Ok(Self { connection, file, is_read_only: false })
    }

    /// Whether it is the file that is now at `path`.
    pub(super) fn is_at(&self, path: &Path) -> bool {
        self.file.as_ref().is_some_and(|(_, id)| FileId::of(path).is_ok_and(|found| found == *id))
    }

    /// Renames its file, unless another process has. It can still be read.
    pub(super) fn set_aside(&self) -> io::Result<Option<PathBuf>> {
        let Some((DatabasePath { path, .. }, _)) = &self.file else { return Ok(None) };
        let _turn = lock_folder(path)?;
        self.is_at(path).then(|| move_aside(path)).transpose()
    }

    /// The last process to do this leaves one file, with everything in it.
    pub(super) fn close(self) {
        let _ = self.connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false);
    }
}

/// Deletes a database that nobody is to open again.
pub(crate) fn remove(path: &Path) {
    let _ = fs::remove_file(path);
    COMPANIONS.iter().for_each(|suffix| _ = fs::remove_file(companion(path, suffix)));
}

fn move_aside(path: &Path) -> io::Result<PathBuf> {
    let aside = disk::set_aside(path)?;
    for suffix in COMPANIONS {
        let _ = fs::rename(companion(path, suffix), companion(&aside, suffix));
    }
    Ok(aside)
}

/// Processes take turns at making and renaming the file, where the file system can lock.
fn lock_folder(path: &Path) -> io::Result<File> {
    let folder = File::open(disk::folder_of(path))?;
    let _ = folder.lock();
    Ok(folder)
}

fn companion(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}
