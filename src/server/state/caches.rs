//! What a gateway has merely learned: rates and the prefix index, and charts and stories.
//!
//! Nothing here can fail a start or an upgrade. What cannot be read is learned again.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::file::{Damage, FileFormat};
use crate::disk;
use crate::gateway::Gateway;
use crate::journal::SavedJournal;
use crate::routing::{DrainMark, Saved};

#[derive(Default, Deserialize, Serialize)]
pub(in crate::server) struct SavedState {
    router: Saved,
}

impl FileFormat for SavedState {
    const KIND: &str = "dio-state";
}

impl FileFormat for SavedJournal {
    const KIND: &str = "dio-history";
}

#[derive(Default)]
pub(super) struct CacheFile {
    state: SavedState,
    pub(super) journal: SavedJournal,
}

impl SavedState {
    pub(in crate::server) fn of(gateway: &Gateway) -> Self {
        Self { router: Saved::of(&gateway.router, gateway.now()) }
    }
}

impl CacheFile {
    /// From this release's files, or from dio 0.6.0's if it has run since.
    pub(super) fn read(state_file: &Path) -> Self {
        let [state, journal] = files(state_file);
        Self {
            state: read_later([state_file.into(), state]),
            journal: read_later([state_file.with_added_extension("history"), journal]),
        }
    }

    pub(super) fn decode(state: &str, history: &str) -> Self {
        Self {
            state: or_empty(SavedState::decode(state.as_bytes()), "what the old process learned"),
            journal: or_empty(
                SavedJournal::decode(history.as_bytes()),
                "the old process's history",
            ),
        }
    }

    /// Call before any request. The marks go along, since they wait for their backends alike.
    pub(super) fn restore(mut self, gateway: &Gateway, marks: Vec<DrainMark>) {
        gateway.journal.restore(self.journal);
        self.state.router.set_marks(marks);
        for notice in self.state.router.restore(&gateway.router, gateway.now()) {
            log::warn!("{notice}");
        }
    }
}

/// A failure is logged.
pub(super) async fn save(gateway: Arc<Gateway>, state_file: PathBuf) {
    // A write that was given up on may still be under way.
    static WRITING: Mutex<()> = Mutex::new(());
    let shown = state_file.display().to_string();
    let saved = disk::run(move || -> io::Result<()> {
        let _turn = WRITING.try_lock_for(disk::PATIENCE).ok_or_else(disk::stalled)?;
        let [state_path, journal_path] = files(&state_file);
        let mut state = SavedState::of(&gateway);
        state.router.set_marks(Vec::new());
        state.write(&state_path)?;
        gateway.journal.saved().write(&journal_path)
    });
    if let Err(error) = saved.await.flatten() {
        log::warn!("cannot write the caches beside {shown}: {error}");
    }
}

fn files(state_file: &Path) -> [PathBuf; 2] {
    ["cache", "charts"].map(|suffix| state_file.with_added_extension(suffix))
}

fn read_later<T: FileFormat + Default>(paths: [PathBuf; 2]) -> T {
    let written = |path: &PathBuf| path.metadata().and_then(|file| file.modified()).ok();
    let path = paths.into_iter().max_by_key(written).unwrap_or_default();
    or_empty(T::read(&path).map(Option::unwrap_or_default), &path.display().to_string())
}

fn or_empty<T: Default>(read: Result<T, Damage>, what: &str) -> T {
    read.inspect_err(|why| log::warn!("starting without {what}, because {why}")).unwrap_or_default()
}
