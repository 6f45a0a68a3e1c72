//! The thread that has the connection. It commits what has gathered, runs the others' queries in
//! between, and keeps the database at its location.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use rusqlite::{Connection, Transaction};
use tokio::sync::watch;

use super::batch::FactBatch;
use super::file::{self, DatabasePath, Opened};
use super::running::{self, Running};
use super::{DatabaseError, DatabaseHealth, bills, events, owners, schema, stakes, usage};
use crate::clients::Day;

/// A crash loses the usage of this long.
const COMMIT_EVERY: Duration = Duration::from_millis(200);
/// Replies that await a commit share one, if they come within this.
const SHORTEST_GAP: Duration = Duration::from_millis(2);
/// How often the location is checked, and a failed commit is tried again.
const UPKEEP_EVERY: Duration = Duration::from_secs(1);
const UPKEEPS_BETWEEN_FORGETTING: u64 = 60;

pub(super) type Job = Box<dyn FnOnce(&mut FactWriter) + Send>;

/// What the thread shares with the others. Nothing is taken under its locks.
#[derive(Default)]
pub(super) struct WriterShared {
    pub(super) inbox: Mutex<Inbox>,
    /// The commits that have ended, well or not.
    pub(super) commits_ended: watch::Sender<u64>,
    pub(super) health: Mutex<DatabaseHealth>,
    /// When the thread last waited for work, while it is at some.
    pub(super) busy_since: Mutex<Option<Instant>>,
}

#[derive(Default)]
pub(super) struct Inbox {
    pub(super) batch: FactBatch,
    pub(super) running: Running,
    pub(super) commits_begun: u64,
    /// Somebody waits for the next commit.
    pub(super) is_awaited: bool,
}

pub(super) struct FactWriter {
    shared: Arc<WriterShared>,
    open: Opened,
    wanted: Option<DatabasePath>,
    /// What it books usage under. It is new for each file, which may lack the last one's rows.
    run: u64,
    unsaved: FactBatch,
    /// Why `open` is not the file at `wanted`.
    misplaced: Option<String>,
    /// Why the last write failed.
    refused: Option<String>,
    is_damaged: bool,
    set_aside: Option<PathBuf>,
    dropped: u64,
    committed_at: Instant,
    upkeeps: u64,
    /// The file has rows of its replies under way.
    has_running: bool,
}

impl FactWriter {
    pub(super) fn new(shared: Arc<WriterShared>) -> Result<Self, DatabaseError> {
        Ok(Self {
            shared,
            open: Opened::in_memory()?,
            wanted: None,
            run: fastrand::u64(..),
            unsaved: FactBatch::default(),
            misplaced: None,
            refused: None,
            is_damaged: false,
            set_aside: None,
            dropped: 0,
            committed_at: Instant::now(),
            upkeeps: 0,
            has_running: false,
        })
    }

    pub(super) fn run(mut self, jobs: &Receiver<Job>) {
        let mut upkeep_at = Instant::now() + UPKEEP_EVERY;
        loop {
            *self.shared.busy_since.lock() = None;
            let job =
                jobs.recv_timeout(self.commit_due().saturating_duration_since(Instant::now()));
            *self.shared.busy_since.lock() = Some(Instant::now());
            match job {
                Ok(job) => job(&mut self),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return drop(self.close()),
            }
            // A failure shows in the health.
            if Instant::now() >= self.commit_due() {
                let _ = self.commit();
            }
            if Instant::now() >= upkeep_at {
                self.keep_up();
                upkeep_at = Instant::now() + UPKEEP_EVERY;
            }
        }
    }

    fn commit_due(&self) -> Instant {
        self.committed_at
            + match self.shared.inbox.lock().is_awaited {
                _ if self.refused.is_some() => UPKEEP_EVERY,
                true => SHORTEST_GAP,
                false => COMMIT_EVERY,
            }
    }

    /// What it cannot write stays for the next time.
    pub(super) fn commit(&mut self) -> Result<(), DatabaseError> {
        let (number, running) = {
            let mut inbox = self.shared.inbox.lock();
            (inbox.commits_begun, inbox.is_awaited) = (inbox.commits_begun + 1, false);
            // Taken together, so that a request which ends now is in just one of them.
            self.unsaved.append(std::mem::take(&mut inbox.batch));
            (inbox.commits_begun, running::summed(&inbox.running))
        };
        self.dropped += std::mem::take(&mut self.unsaved.dropped);
        let batch = std::mem::take(&mut self.unsaved);
        let is_idle = batch.is_empty() && running.is_empty() && !self.has_running;
        let written = if is_idle { Ok(()) } else { self.write_batch(&batch, &running) };
        self.has_running = !running.is_empty() || (self.has_running && written.is_err());
        if written.is_err() {
            self.unsaved = batch;
        }
        self.committed_at = Instant::now();
        self.shared.commits_ended.send_replace(number);
        written
    }

    fn write_batch(&mut self, batch: &FactBatch, running: &FactBatch) -> Result<(), DatabaseError> {
        self.write(|transaction, run| {
            usage::add_batch(transaction, run, batch)?;
            running::replace(transaction, run, running)?;
            batch.owners.values().try_for_each(|owner| owners::add(transaction, owner))?;
            batch.bills.iter().try_for_each(|change| change.apply(transaction, run))?;
            batch.events.iter().try_for_each(|event| events::add(transaction, event))
        })
    }

    /// Runs `work` in one transaction, and hands it the run.
    pub(super) fn write<T>(
        &mut self,
        work: impl Fn(&Transaction<'_>, u64) -> rusqlite::Result<T>,
    ) -> Result<T, DatabaseError> {
        let written = self.with_repair(|writer| {
            let transaction = writer.open.connection.transaction()?;
            let done = work(&transaction, writer.run)?;
            transaction.commit().map(|()| done)
        });
        let refused = match &written {
            Err(failure) => Some(failure.to_string()),
            // A small write may fit where the facts that wait do not, and only their commit tells.
            Ok(_) => self.refused.clone().filter(|_| !self.unsaved.is_empty()),
        };
        if std::mem::replace(&mut self.refused, refused) != self.refused {
            self.publish();
        }
        written
    }

    pub(super) fn read<T>(
        &mut self,
        work: impl Fn(View<'_>) -> rusqlite::Result<T>,
    ) -> Result<T, DatabaseError> {
        self.empty_inbox();
        self.with_repair(|Self { open, unsaved, run, misplaced, wanted, .. }| {
            let lacks_a_file = misplaced.is_some()
                && open.file.is_none()
                && wanted
                    .as_ref()
                    .is_some_and(|it| it.path.metadata().is_ok_and(|it| it.len() > 0));
            work(View { connection: &open.connection, unsaved, run: *run, is_whole: !lacks_a_file })
        })
    }

    /// If `work` finds the file damaged, it is tried again on what could be saved of that.
    fn with_repair<T>(
        &mut self,
        work: impl Fn(&mut Self) -> rusqlite::Result<T>,
    ) -> Result<T, DatabaseError> {
        match work(self).map_err(DatabaseError::from) {
            Err(failure) if failure.is_damage() && !self.is_damaged && !self.open.is_read_only => {
                self.is_damaged = true;
                self.settle();
                Ok(work(self)?)
            }
            done => done,
        }
    }

    fn empty_inbox(&mut self) {
        let batch = std::mem::take(&mut self.shared.inbox.lock().batch);
        self.unsaved.append(batch);
        self.dropped += std::mem::take(&mut self.unsaved.dropped);
    }

    /// All that it has goes along. If that cannot be now, it is tried each second.
    pub(super) fn move_to(&mut self, location: DatabasePath) -> Option<String> {
        self.wanted = Some(location);
        self.settle();
        self.misplaced.clone()
    }

    fn keep_up(&mut self) {
        // A file that does not last is gone because the gateway has stopped, and stays gone.
        if self.wanted.as_ref().is_some_and(|it| it.lasts) || self.misplaced.is_some() {
            self.settle();
        }
        let lasts = self.wanted.as_ref().is_some_and(|it| it.lasts);
        if self.refused.is_none() {
            if self.read(|view| owners::excess(view.connection, lasts)).is_ok_and(|it| it.is_some())
            {
                let _ = self.write(|transaction, _| owners::forget_excess(transaction, lasts));
            }
            if self.read(|view| running::has_dead(view.connection, view.run)).is_ok_and(|it| it) {
                let _ = self.write(|transaction, run| running::book_dead(transaction, run));
            }
            if self.upkeeps.is_multiple_of(UPKEEPS_BETWEEN_FORGETTING) {
                let _ = self.write(|transaction, run| {
                    events::forget_old(transaction)?;
                    stakes::forget_old(transaction, Day::of(SystemTime::now()))?;
                    bills::close_old(transaction, run)
                });
            }
        }
        self.upkeeps += 1;
        self.set_aside.take_if(|path| !path.exists());
        self.publish();
    }

    /// Until it succeeds the old connection serves, even if its file has been deleted.
    fn settle(&mut self) {
        let Some(wanted) = self.wanted.clone() else { return };
        let is_settled =
            self.open.is_at(&wanted.path) && !self.open.is_read_only && !self.is_damaged;
        let failure = if is_settled { None } else { self.relocate(&wanted).err() };
        self.misplaced = failure.as_ref().map(DatabaseError::to_string);
        // Only at the start, when nothing in memory would be left behind.
        if failure.is_some()
            && self.open.file.is_none()
            && self.upkeeps == 0
            && let Some(read_only) = Opened::read_only(&wanted)
        {
            self.open = read_only;
        }
        self.publish();
    }

    fn relocate(&mut self, wanted: &DatabasePath) -> Result<(), DatabaseError> {
        if self.is_damaged
            && let Some(aside) = self.open.set_aside()?
        {
            self.set_aside = Some(aside);
        }
        let mut new = Opened::at(wanted, &mut self.set_aside)?;
        if !self.open.is_at(&wanted.path) {
            let merged = schema::merge(&self.open.connection, &mut new.connection);
            if let Err(failure) = merged.map_err(DatabaseError::from) {
                if failure.is_damage() {
                    self.set_aside = new.set_aside()?;
                }
                return Err(failure);
            }
            if !self.is_damaged && self.open.file.as_ref().is_some_and(|(old, _)| old == wanted) {
                log::warn!(
                    "{} was removed or replaced while in use, and what it held is written back; \
                     to restore a backup, stop every dio process first",
                    wanted.path.display()
                );
            }
        }
        let old = std::mem::replace(&mut self.open, new);
        if let Some((DatabasePath { path, lasts: false }, _)) = &old.file
            && old.is_at(path)
        {
            file::remove(path);
        }
        (self.run, self.is_damaged, self.refused) = (fastrand::u64(..), false, None);
        Ok(())
    }

    /// Whatever comes afterwards stays in memory.
    pub(super) fn close(&mut self) -> Result<(), DatabaseError> {
        if self.wanted.as_ref().is_some_and(|it| it.lasts) {
            self.settle();
        }
        let committed = self.commit();
        self.wanted = None;
        std::mem::replace(&mut self.open, Opened::in_memory()?).close();
        self.misplaced.take().map_or(committed, |why| Err(DatabaseError::Misplaced(why)))
    }

    /// Whether what was written is where the next process will look for it.
    pub(super) fn check_placed(&mut self) -> Result<(), DatabaseError> {
        if self.wanted.as_ref().is_some_and(|it| it.lasts) {
            self.settle();
        }
        self.misplaced.clone().map_or(Ok(()), |why| Err(DatabaseError::Misplaced(why)))
    }

    fn publish(&self) {
        *self.shared.health.lock() = DatabaseHealth {
            location: self.wanted.clone(),
            trouble: self.misplaced.clone().or_else(|| self.refused.clone()),
            set_aside: self.set_aside.clone(),
            dropped: self.dropped,
        };
    }
}

/// All that this process knows.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    pub(super) connection: &'a Connection,
    pub(super) unsaved: &'a FactBatch,
    pub(super) run: u64,
    /// False while there is a file that cannot be opened.
    pub(super) is_whole: bool,
}
