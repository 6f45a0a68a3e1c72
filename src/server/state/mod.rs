//! What a gateway has learned, in the form that outlives its process.

mod file;
pub(super) mod history;
mod usage;

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub(super) use self::file::Format;
pub(super) use self::usage::{SavedUsage, UsageFile};
use crate::admin::AddedBackend;
use crate::disk;
use crate::gateway::Gateway;
use crate::routing::Saved;

#[derive(Deserialize, Serialize)]
pub(super) struct SavedState {
    #[serde(default)]
    pub(super) added: Vec<AddedBackend>,
    router: Saved,
}

impl Format for SavedState {
    const KIND: &str = "dio-state";
    const VERSION: &str = "1";
}

impl SavedState {
    pub(super) fn of(gateway: &Gateway) -> Self {
        Self { added: added(gateway), router: Saved::of(&gateway.router, gateway.now()) }
    }

    pub(super) fn restore(self, gateway: &Gateway) {
        for notice in self.router.restore(&gateway.router, gateway.now()) {
            log::warn!("{notice}");
        }
    }
}

pub(super) fn added(gateway: &Gateway) -> Vec<AddedBackend> {
    gateway.fleet.added().iter().map(AddedBackend::from).collect()
}

/// Resolves the configured backends, and those that were added over HTTP.
pub(super) async fn start_fleet(gateway: &Gateway, added: &[AddedBackend]) {
    let specs = added.iter().filter_map(|backend| {
        backend.spec().inspect_err(|why| log::warn!("dropping a saved backend: {why}")).ok()
    });
    gateway.fleet.restore_added(specs.collect());
    gateway.fleet.apply(&gateway.settings()).await;
}

/// Writes the state file, if there is one. A failure is logged too, and leaves the old file.
pub(super) async fn save(gateway: Arc<Gateway>) -> io::Result<()> {
    // A write that was given up on may still end, and must not replace a later one.
    static WRITING: Mutex<()> = Mutex::new(());
    let Some(path) = gateway.settings().state_file.clone() else { return Ok(()) };
    let shown = path.display().to_string();
    let saved = disk::run(move || {
        let _turn = WRITING.try_lock_for(disk::PATIENCE).ok_or_else(disk::stalled)?;
        SavedState::of(&gateway).write(&path)?;
        // The state is safe, which is what a caller asks about.
        history::write(&gateway, &path);
        Ok(())
    });
    let failed = |error| io::Error::other(format!("cannot write state_file {shown}: {error}"));
    saved.await.flatten().map_err(failed).inspect_err(|error| log::error!("{error}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::config::from_yaml;

    /// Written by dio 0.5.0. Every later release must load it.
    const VERSION_1: &str = include_str!("../../../tests/fixtures/state-v1");

    async fn restored(state: SavedState) -> (Arc<Gateway>, Vec<String>) {
        let loaded = from_yaml("backends: [{id: a, url: 'http://127.0.0.1:19301'}]", "dio.yaml");
        let gateway = Gateway::new(Arc::new(loaded.unwrap().settings), Default::default()).unwrap();
        start_fleet(&gateway, &state.added).await;
        let notices = state.router.restore(&gateway.router, gateway.now());
        let views = gateway.backend_views();
        assert!((views[0].models[0].rates.decode.0 - 10.26).abs() < 0.1);
        assert_eq!((&*views[1].id, views[1].drained), ("late", true));
        (gateway, notices)
    }

    #[tokio::test]
    async fn version_1_loads() {
        let (gateway, notices) = restored(SavedState::decode(VERSION_1.as_bytes()).unwrap()).await;
        assert_eq!((gateway.router.affinity().entries, notices), (7, vec![]));
    }

    #[tokio::test]
    async fn an_index_of_another_scheme_is_dropped_with_a_notice() {
        let body = VERSION_1.split_once('\n').unwrap().1;
        let body = body.replace("\"index_scheme\":1", "\"index_scheme\":999");
        let (gateway, notices) = restored(serde_json::from_str(&body).unwrap()).await;
        assert_eq!((gateway.router.affinity().entries, notices.len()), (0, 1));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default()
        })]

        #[test]
        fn any_cut_or_changed_byte_is_noticed(at in 0..VERSION_1.len(), flip in 1..=u8::MAX) {
            let mut bytes = VERSION_1.as_bytes().to_vec();
            prop_assert!(SavedState::decode(&bytes[..at]).is_err());
            bytes[at] ^= flip;
            prop_assert!(SavedState::decode(&bytes).is_err());
        }
    }
}
