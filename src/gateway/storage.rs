//! Keeping the database in step with the running gateway, and telling the operator when it is not.

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Gateway;
use crate::facts::{DatabaseHealth, Unavailable};
use crate::journal::{EventKind, Level};
use crate::routing::DrainMark;

#[derive(Default)]
pub(crate) struct Storage {
    /// As this process last read or wrote them.
    pub(crate) saved_marks: tokio::sync::Mutex<Vec<DrainMark>>,
    /// Why there is no folder for facts that should last.
    pub(crate) homeless: Mutex<Option<String>>,
    /// What was found to be gone at the start.
    pub(crate) loss: Mutex<Option<String>>,
    /// The problems that have had their event.
    noted: Mutex<Vec<String>>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct StorageStatus {
    /// `None` while nothing is kept beyond a restart.
    pub(crate) database: Option<PathBuf>,
    /// One sentence each. Empty when all is well.
    pub(crate) problems: Vec<String>,
}

impl Gateway {
    /// Commits the drain marks, if they have changed.
    pub(crate) async fn save_marks(&self) -> Result<(), Unavailable> {
        let mut saved = self.storage.saved_marks.lock().await;
        let now = DrainMark::all(&self.router);
        if *saved != now {
            self.facts.change_marks(saved.clone(), now.clone()).await?;
            *saved = now;
        }
        Ok(())
    }

    pub(crate) fn storage_status(&self) -> StorageStatus {
        let DatabaseHealth { location, trouble, set_aside, dropped } = self.facts.health();
        let path = location.as_ref().map(|it| it.path.clone()).unwrap_or_default();
        let problems = [
            self.storage.homeless.lock().as_ref().map(|why| {
                format!("usage and owners are not saved, and a restart loses them: {why}; set state_file")
            }),
            self.storage.loss.lock().clone(),
            trouble.map(|why| {
                format!("cannot write the database {}: {why}; usage and owners wait in memory", path.display())
            }),
            set_aside.map(|aside| {
                format!("the database was damaged, and is set aside as {}; what could not be read of it is lost", aside.display())
            }),
            (dropped > 0).then(|| "some usage or owners were lost, as too many waited in memory".into()),
        ];
        StorageStatus {
            database: location.is_some_and(|it| it.lasts).then_some(path),
            problems: problems.into_iter().flatten().collect(),
        }
    }

    /// Notes each new problem, and the end of the last.
    pub(crate) fn look_at_storage(&self) {
        let problems = self.storage_status().problems;
        let before = std::mem::replace(&mut *self.storage.noted.lock(), problems.clone());
        for problem in problems.iter().filter(|it| !before.contains(it)) {
            self.note(EventKind::Storage, Level::Error, problem);
        }
        if problems.is_empty() && !before.is_empty() && self.ready.load(Relaxed) {
            self.note(EventKind::Storage, Level::Info, "the database is in order again");
        }
    }
}
