//! The journal on disk, beside the state file, where a release that knows nothing of it leaves it be.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::file::{Format, with_suffix};
use crate::disk;
use crate::gateway::Gateway;
use crate::journal::SavedJournal;

/// A crash loses the events of this long, and those tell most about it.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);

impl Format for SavedJournal {
    const KIND: &str = "dio-history";
    const VERSION: &str = "1";
}

fn path_beside(state_file: &Path) -> PathBuf {
    with_suffix(state_file, "history")
}

/// A failure is logged.
pub(super) fn write(gateway: &Gateway, state_file: &Path) {
    let path = path_beside(state_file);
    if let Err(error) = gateway.journal.saved().write(&path) {
        log::error!("cannot write the history to {}: {error}", path.display());
    }
}

pub(in crate::server) async fn save_new_events(gateway: Arc<Gateway>) {
    let mut saved = 0;
    loop {
        let (count, gateway) = (gateway.journal.event_count(), gateway.clone());
        // A process on its way out has written the file, or left it to its successor.
        let serves = gateway.ready.load(Relaxed) && !gateway.handing_over.load(Relaxed);
        if let Some(path) =
            gateway.settings().state_file.clone().filter(|_| serves && count > saved)
        {
            saved = count;
            let _ = disk::run(move || write(&gateway, &path)).await;
        }
        tokio::time::sleep(SAVE_INTERVAL).await;
    }
}

/// Takes what an old process has passed on, or else what the file has.
pub(in crate::server) fn restore(gateway: &Gateway, passed_on: Option<String>) -> io::Result<()> {
    let saved = match (passed_on, &gateway.settings().state_file) {
        (Some(text), _) => SavedJournal::decode(text.as_bytes())
            .inspect_err(|reason| log::warn!("the history is not taken over, because {reason}"))
            .ok(),
        (None, Some(state_file)) => SavedJournal::read(&path_beside(state_file))?,
        (None, None) => None,
    };
    saved.into_iter().for_each(|saved| gateway.journal.restore(saved));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::journal::{Journal, Range};

    /// Written by dio 0.6.0. Every later release must load it.
    const VERSION_1: &str = include_str!("../../../tests/fixtures/history-v1");

    #[test]
    fn version_1_loads() {
        let journal = Journal::default();
        journal.restore(SavedJournal::decode(VERSION_1.as_bytes()).unwrap());
        assert!(journal.events(0).iter().any(|event| event.text.starts_with("backend b1 is dead")));
        assert_eq!(journal.explain("retried")[0].backends, ["b1", "b0"]);
        let day = journal.charts.lock().since(Range::Day, 0);
        assert!(day.iter().map(|point| point.backends["b0"].sent).sum::<f32>() > 0.0);
    }
}
