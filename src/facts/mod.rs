//! What must not be lost, in SQLite: usage, quotas, owners, drain marks, issued keys, added backends and events.
//!
//! One thread has the connection, so no other waits for a disk. Several processes may have the same
//! file open, as the two of an upgrade do. While it cannot be written, facts wait in memory.
//!
//! With no `state_file`, the database is named after the first listening address, and a start on a
//! new address points out those of other addresses. While the default folder cannot be written, the
//! database lies beside the control socket, and it moves once the folder can be.

mod adder;
mod batch;
mod bills;
mod entries;
mod events;
mod file;
mod imports;
mod marks;
mod notes;
mod owners;
mod running;
mod schema;
mod stakes;
#[cfg(test)]
mod tests;
mod usage;
mod writer;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

use rusqlite::{ErrorCode, Transaction};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::time::timeout;

pub(crate) use self::entries::{EntryCursor, RegisterEntry};
pub(crate) use self::file::{DatabasePath, remove};
pub(crate) use self::imports::Import;
pub(crate) use self::owners::{OwnerCursor, most_owned};
pub(crate) use self::stakes::Kept;
pub(crate) use self::usage::{Grain, RunRow, Sheet, UsageSelection};
use self::writer::{FactWriter, Job, View, WriterShared};
use crate::disk;

/// The longest that a request waits for the database.
const REQUEST_PATIENCE: Duration = Duration::from_secs(3);
/// For work that grows with the database, such as moving it.
const LONG_PATIENCE: Duration = Duration::from_secs(600);
/// Queries that wait for the thread. Further ones fail.
const MOST_JOBS: usize = 16_384;

pub(crate) struct Database {
    shared: Arc<WriterShared>,
    jobs: SyncSender<Job>,
}

/// The database cannot answer, or cannot take a change.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Unavailable(String);

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct DatabaseHealth {
    /// `None` in memory.
    pub(crate) location: Option<DatabasePath>,
    /// Why facts are not being saved there.
    pub(crate) trouble: Option<String>,
    /// The name that a damaged file was given, for as long as that file is there.
    pub(crate) set_aside: Option<PathBuf>,
    /// Facts that found no room in memory either.
    pub(crate) dropped: u64,
}

#[derive(Debug, thiserror::Error)]
enum DatabaseError {
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("a later dio has made it version {found}, and this one reads {known}")]
    Version { found: u32, known: usize },
    #[error("{0}")]
    Misplaced(String),
}

impl DatabaseError {
    fn is_damage(&self) -> bool {
        let Self::Sqlite(error) = self else { return false };
        matches!(
            error.sqlite_error_code(),
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)
        )
    }
}

impl Database {
    /// An empty one, in memory until it is moved.
    pub(crate) fn start() -> io::Result<Self> {
        let (shared, (jobs, received)) = (Arc::<WriterShared>::default(), sync_channel(MOST_JOBS));
        let writer = FactWriter::new(shared.clone()).map_err(io::Error::other)?;
        std::thread::Builder::new()
            .name("dio facts".into())
            .spawn(move || writer.run(&received))?;
        Ok(Self { shared, jobs })
    }

    /// Goes on in the file at `location`, and merges into it all that it has. After a failure it
    /// keeps trying.
    pub(crate) async fn move_to(&self, location: DatabasePath) -> Result<(), Unavailable> {
        let failed = |why| Err(DatabaseError::Misplaced(why));
        self.ask(LONG_PATIENCE, move |writer| writer.move_to(location).map_or(Ok(()), failed)).await
    }

    /// Commits all that waits.
    pub(crate) async fn flush(&self) -> Result<(), Unavailable> {
        self.ask(disk::PATIENCE, FactWriter::commit).await
    }

    /// The same, for the last time.
    pub(crate) async fn close(&self) -> Result<(), Unavailable> {
        self.ask(disk::PATIENCE, FactWriter::close).await
    }

    /// Ends when all that has been added so far is committed. It does not wait for a disk that is
    /// known to be full or stalled, nor long for any.
    pub(crate) fn committed(&self) -> impl Future<Output = ()> + Send + use<> {
        let mut inbox = self.shared.inbox.lock();
        let next = inbox.commits_begun + 1;
        let was_awaited = std::mem::replace(&mut inbox.is_awaited, true);
        drop(inbox);
        if !was_awaited {
            // It only wakes the thread, which a full queue does too.
            let _ = self.jobs.try_send(Box::new(|_| ()));
        }
        let is_hopeless = self.is_stalled() || self.shared.health.lock().trouble.is_some();
        let mut ended = self.shared.commits_ended.subscribe();
        async move {
            if !is_hopeless {
                let _ = timeout(REQUEST_PATIENCE, ended.wait_for(|&ended| ended >= next)).await;
            }
        }
    }

    pub(crate) fn health(&self) -> DatabaseHealth {
        let mut health = self.shared.health.lock().clone();
        if self.is_stalled() {
            health.trouble = Some(no_answer().0);
        }
        health
    }

    fn is_stalled(&self) -> bool {
        self.shared.busy_since.lock().is_some_and(|since| since.elapsed() > REQUEST_PATIENCE)
    }

    async fn read<T: Send + 'static>(
        &self,
        work: impl Fn(View<'_>) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, Unavailable> {
        if self.is_stalled() {
            return Err(no_answer());
        }
        self.ask(REQUEST_PATIENCE, |writer| writer.read(work)).await
    }

    /// Succeeds once the change is where the next process will find it.
    async fn write(
        &self,
        patience: Duration,
        work: impl Fn(&Transaction<'_>) -> rusqlite::Result<()> + Send + 'static,
    ) -> Result<(), Unavailable> {
        self.ask(patience, move |writer| {
            let placed = writer.check_placed();
            placed.and(writer.write(|transaction, _| work(transaction)))
        })
        .await
    }

    /// The thread does `work` even if the future is dropped.
    fn ask<T, W>(
        &self,
        patience: Duration,
        work: W,
    ) -> impl Future<Output = Result<T, Unavailable>> + Send + use<T, W>
    where
        T: Send + 'static,
        W: FnOnce(&mut FactWriter) -> Result<T, DatabaseError> + Send + 'static,
    {
        let (reply, answer) = oneshot::channel();
        // A full queue drops the job, and `reply` with it.
        let _ = self.jobs.try_send(Box::new(move |writer| drop(reply.send(work(writer)))));
        async move {
            let answer = timeout(patience, answer).await.ok().and_then(Result::ok);
            answer.ok_or_else(no_answer)?.map_err(|failure| Unavailable(failure.to_string()))
        }
    }
}

fn no_answer() -> Unavailable {
    Unavailable("the disk does not answer".into())
}
