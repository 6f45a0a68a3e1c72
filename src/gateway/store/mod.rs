//! The Valkey or Redis through which gateways act as one.
//!
//! | Key, after `dio:NAME:` | Holds |
//! |---|---|
//! | `seed` | The seed of the prefix hashes, and an id that shows when the store was emptied |
//! | `news` | A stream of the last minute's bulletins |
//! | `stored` | A stream of stored responses, with their backends and owners |
//! | `rates` | What some gateway has learned, for one that joins |
//! | `usage:DAY` | Each gateway's counts, by client and model |

mod link;
mod service;
mod usage;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::timeout;

pub(crate) use self::service::StoreService;
use crate::cluster::GatewayView;

/// A stored response is known to all within two rounds of its reply. This allows for slow ones.
const LONGEST_WAIT_FOR_NEWS: Duration = Duration::from_millis(200);
const ROUNDS_FOR_NEWS: u64 = 4;
const LONGEST_FAREWELL: Duration = Duration::from_secs(2);

/// What the rest of the gateway sees of it.
pub(crate) struct Store {
    /// The same for the processes that replace each other in upgrades.
    pub(crate) lineage: AtomicU64,
    /// The port that clients use, for the gateway's name.
    pub(crate) port: AtomicU64,
    status: Mutex<Option<ClusterStatus>>,
    /// Rounds that the store has answered.
    rounds: watch::Sender<u64>,
    is_leaving: AtomicBool,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct ClusterStatus {
    pub(crate) name: String,
    /// False while the gateway goes on alone, for `reason`.
    pub(crate) shared: bool,
    pub(crate) reason: Option<String>,
    pub(crate) unreadable_messages: u64,
    pub(crate) gateways: Vec<GatewayView>,
    /// Those that were last heard within ten minutes.
    pub(crate) silent: Vec<String>,
}

impl Store {
    pub(super) fn new() -> Self {
        Self {
            lineage: AtomicU64::new(fastrand::u64(..)),
            port: AtomicU64::new(0),
            status: Mutex::default(),
            rounds: watch::Sender::new(0),
            is_leaving: AtomicBool::new(false),
        }
    }

    /// `None` while no store is configured.
    pub(crate) fn status(&self) -> Option<ClusterStatus> {
        self.status.lock().clone()
    }

    /// Gives the other gateways' latest news a moment to arrive, unless this one is alone.
    pub(crate) async fn until_heard(&self, is_known: impl Fn() -> bool) {
        let has_peers =
            || self.status.lock().as_ref().is_some_and(|it| it.shared && it.gateways.len() > 1);
        if !is_known() && has_peers() {
            self.after_rounds(ROUNDS_FOR_NEWS, LONGEST_WAIT_FOR_NEWS, is_known).await;
        }
    }

    /// Leaves the last usage in the store, if that answers.
    pub(crate) async fn bid_farewell(&self) {
        self.is_leaving.store(true, Relaxed);
        if self.status().is_some_and(|status| status.shared) {
            self.after_rounds(ROUNDS_FOR_NEWS, LONGEST_FAREWELL, || false).await;
        }
    }

    async fn after_rounds(&self, count: u64, limit: Duration, is_done: impl Fn() -> bool) {
        let mut rounds = self.rounds.subscribe();
        let last = *rounds.borrow() + count;
        let _ =
            Box::pin(timeout(limit, rounds.wait_for(|&round| round >= last || is_done()))).await;
    }
}
