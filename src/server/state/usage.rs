//! Usage on disk, beside the state file. It has a file of its own because it is written far more
//! often, and must outlive a release that knows nothing of it.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::file::{Format, with_suffix};
use crate::clients::UsageRow;
use crate::disk;
use crate::gateway::Gateway;

#[derive(Deserialize, Serialize)]
pub(in crate::server) struct SavedUsage {
    /// The ledger's id. Of all its copies, a running gateway has the fullest.
    record: u64,
    rows: Vec<UsageRow>,
}

impl Format for SavedUsage {
    const KIND: &str = "dio-usage";
    const VERSION: &str = "1";
}

pub(in crate::server) struct UsageFile {
    gateway: Arc<Gateway>,
    /// The file that was last read or written, and the ledger's count of changes then. Held while
    /// it is in use, since a write that was given up on may still end.
    in_step: Mutex<Option<(PathBuf, Option<u64>)>>,
}

impl UsageFile {
    pub(in crate::server) fn new(gateway: &Arc<Gateway>) -> Arc<Self> {
        Arc::new(Self { gateway: gateway.clone(), in_step: Mutex::default() })
    }

    /// For the process that takes over. What is counted from now on is kept as news for it.
    pub(in crate::server) fn hand_over(&self) -> SavedUsage {
        SavedUsage {
            record: self.gateway.clients.usage.id(),
            rows: self.gateway.clients.usage.hand_over(),
        }
    }

    pub(in crate::server) fn take_over(&self, saved: SavedUsage) {
        self.gateway.clients.usage.set_id(saved.record);
        saved.rows.into_iter().for_each(|row| self.gateway.clients.usage.add(row));
    }

    /// Call at a start with nothing to take over.
    pub(in crate::server) fn load(&self) -> io::Result<()> {
        let Some(path) = self.path() else { return Ok(()) };
        SavedUsage::read(&path)?.into_iter().for_each(|saved| self.take_over(saved));
        *self.in_step.lock() = Some((path, Some(self.gateway.clients.usage.changes())));
        Ok(())
    }

    /// Writes the file, if there is one and it is out of date.
    pub(in crate::server) async fn save(self: Arc<Self>) -> io::Result<()> {
        let Some(path) = self.path() else { return Ok(()) };
        let shown = path.display().to_string();
        let saved = disk::run(move || self.write(path)).await.flatten();
        saved.map_err(|error| io::Error::other(format!("cannot write usage to {shown}: {error}")))
    }

    fn write(&self, path: PathBuf) -> io::Result<()> {
        let (ledger, record) = (&self.gateway.clients.usage, self.gateway.clients.usage.id());
        let mut in_step = self.in_step.try_lock_for(disk::PATIENCE).ok_or_else(disk::stalled)?;
        if in_step.as_ref().is_none_or(|(known, _)| *known != path) {
            // A reload has pointed at a file from another run, which must not be written over.
            let other = SavedUsage::read(&path)?.filter(|saved| saved.record != record);
            other.into_iter().flat_map(|saved| saved.rows).for_each(|row| ledger.add(row));
            *in_step = Some((path.clone(), None));
        }
        let latest = Some((path.clone(), Some(ledger.changes())));
        if *in_step != latest {
            SavedUsage { record, rows: ledger.rows(None, None) }.write(&path)?;
            *in_step = latest;
        }
        Ok(())
    }

    fn path(&self) -> Option<PathBuf> {
        Some(with_suffix(self.gateway.settings().state_file.as_ref()?, "usage"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Written by dio 0.6.0. Every later release must load it.
    const VERSION_1: &str = include_str!("../../../tests/fixtures/usage-v1");

    #[tokio::test]
    async fn version_1_loads_and_is_added_once_to_a_record_that_began_without_it() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("state.usage"), VERSION_1).unwrap();
        let state_file = Some(dir.path().join("state"));
        let settings = crate::config::Settings { state_file, ..Default::default() };
        let gateway = Gateway::new(Arc::new(settings), Default::default()).unwrap();
        let file = UsageFile::new(&gateway);
        for _ in 0..2 {
            *file.in_step.lock() = None;
            file.clone().save().await.unwrap();
        }
        let rows = SavedUsage::read(&file.path().unwrap()).unwrap().unwrap().rows;
        assert_eq!(rows, SavedUsage::decode(VERSION_1.as_bytes()).unwrap().rows);
        assert_eq!(
            (&*rows[0].client, rows[0].counts.values()),
            ("desk", [2, 1, 30, 0, 48, 0, 0, 0])
        );
    }
}
