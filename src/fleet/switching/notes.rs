//! How far an engine's switch has come, as empty files beside those of its process.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use super::processes::{Processes, name_of};
use crate::config::BackendSpec;

/// What only this gateway knows of an engine, and must not forget in a crash.
#[derive(Clone, Copy)]
pub(super) enum EngineNote {
    /// Its `start` was run, and it has not answered yet.
    Starting,
    /// It was told to wake, and says that it sleeps until that is done.
    Waking,
    /// It has dropped its weights, whatever it says once it is half awake.
    NeedsReload,
}

impl Processes {
    pub(super) fn set_note(&self, spec: &BackendSpec, note: EngineNote, is_set: bool) {
        if let Some(path) = self.note_path(spec, note) {
            // It only matters after a crash.
            let _ = if is_set { fs::write(path, "") } else { fs::remove_file(path) };
        }
    }

    /// `None` if it is not set.
    pub(super) fn age_of_note(&self, spec: &BackendSpec, note: EngineNote) -> Option<Duration> {
        let set_at = self.note_path(spec, note)?.metadata().ok()?.modified().ok()?;
        Some(set_at.elapsed().unwrap_or_default())
    }

    fn note_path(&self, spec: &BackendSpec, note: EngineNote) -> Option<PathBuf> {
        let extension = match note {
            EngineNote::Starting => "starting".into(),
            // Several backends may have one model each of the same server.
            EngineNote::Waking => {
                format!("waking-{:08x}", crc32fast::hash(spec.models.concat().as_bytes()))
            }
            EngineNote::NeedsReload => "reload".into(),
        };
        Some(self.path(&name_of(spec))?.with_extension(extension))
    }
}
