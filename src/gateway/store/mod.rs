//! The Valkey or Redis through which gateways act as one.
//!
//! | Key, after `dio:NAME:` | Holds |
//! |---|---|
//! | `seed` | The seed of the prefix hashes, and an id that shows when the store was emptied |
//! | `news` | A stream of the last minute's bulletins |
//! | `stored` | A stream of newly stored things, with their backends and owners |
//! | `owners`, `owned:CLIENT:KIND` | All of those, and each client's by age |
//! | `rates` | What some gateway has learned, for one that joins |
//! | `usage:DAY` | Each run's counts, by client, person and model |
//! | `quota:DAY:ID` | Each process's stake in one quota |
//! | `entries`, `entries:stamp` | The admin API's keys and backends |
//! | `told:ID` | What the webhook was last told of one thing |
//!
//! Usage, owners and entries have no expiry, so the `volatile-*` policies spare them. In a store
//! that is full, a gateway deletes old news and then the owners of the oldest responses. Of two
//! changes to one entry, the later by the gateways' clocks stands.

mod entries;
mod link;
mod mirror;
mod mirror_error;
mod overlap;
mod owners;
mod service;
mod stakes;
mod usage;

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use redis::{Cmd, Value};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::timeout;

pub(super) use self::link::StoreError;
use self::link::{Link, StoreAddress};
pub(crate) use self::service::StoreService;
pub(super) use self::usage::SharedUsage;
use super::Gateway;
use crate::clients::Claim;
use crate::cluster::{Board, GatewayView};
use crate::config::Secret;

/// A request waits this long for one round.
const LONGEST_ROUND: Duration = Duration::from_millis(100);
const LONGEST_FAREWELL: Duration = Duration::from_secs(2);
/// Beyond this many that the store has not taken, the oldest reach it only from the database.
const MOST_UNTOLD: usize = 100_000;

/// What the rest of the gateway sees of it. Of its locks, only the board's has others under it.
pub(crate) struct Store {
    /// The same for the processes that replace each other in upgrades.
    pub(crate) lineage: AtomicU64,
    /// The port that clients use, for the gateway's name.
    pub(crate) port: AtomicU64,
    /// `None` until there is a store or an upgrade.
    board: Mutex<Option<Board>>,
    status: Mutex<Option<ClusterStatus>>,
    warning: Mutex<Option<String>>,
    /// The rounds' connection, while the store answers.
    link: Mutex<Option<Link>>,
    /// Rounds that the store has answered.
    rounds: watch::Sender<u64>,
    /// New owners, for the other gateways. `None` while no store is configured.
    untold: Mutex<Option<VecDeque<Claim>>>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct ClusterStatus {
    pub(crate) name: String,
    /// False while the gateway goes on alone, for `reason`.
    pub(crate) shared: bool,
    pub(crate) reason: Option<String>,
    /// What puts usage and owners at risk in a store that answers.
    pub(crate) warning: Option<String>,
    pub(crate) unreadable_messages: u64,
    pub(crate) gateways: Vec<GatewayView>,
    /// Those that were last heard within ten minutes.
    pub(crate) silent: Vec<String>,
    /// Those of them that were not being stopped.
    pub(crate) lost: Vec<String>,
}

impl Store {
    pub(super) fn new() -> Self {
        Self {
            lineage: AtomicU64::new(fastrand::u64(..)),
            port: AtomicU64::new(0),
            board: Mutex::default(),
            status: Mutex::default(),
            warning: Mutex::default(),
            link: Mutex::default(),
            rounds: watch::Sender::new(0),
            untold: Mutex::default(),
        }
    }

    /// `None` while no store is configured.
    pub(crate) fn status(&self) -> Option<ClusterStatus> {
        let status = self.status.lock().clone()?;
        Some(ClusterStatus {
            warning: self.warning.lock().clone().filter(|_| status.shared),
            ..status
        })
    }

    pub(super) fn tell_of(&self, claims: Vec<Claim>) {
        if let Some(untold) = &mut *self.untold.lock() {
            untold.extend(claims);
            untold.drain(..untold.len().saturating_sub(MOST_UNTOLD));
        }
    }

    /// Returns false at once if this gateway is alone, and soon if the store is slow.
    pub(super) async fn next_round_with_peers(&self) -> bool {
        let has_peers =
            self.status.lock().as_ref().is_some_and(|it| it.shared && it.gateways.len() > 1);
        let mut rounds = self.rounds.subscribe();
        has_peers && Box::pin(timeout(LONGEST_ROUND, rounds.changed())).await.is_ok()
    }

    pub(super) fn is_shared(&self) -> bool {
        self.status.lock().as_ref().is_some_and(|status| status.shared)
    }

    pub(super) fn name(&self) -> String {
        format!(
            "{}:{}",
            rustix::system::uname().nodename().to_string_lossy(),
            self.port.load(Relaxed)
        )
    }
}

impl Gateway {
    /// The gateways among which limits are divided.
    pub(super) fn gateway_count(&self) -> u64 {
        self.store.board.lock().as_ref().map_or(1, |board| board.member.gateway_count() as u64)
    }

    /// So that the other gateways do not take it for lost.
    pub(crate) fn announce_stop(&self) {
        self.store.board.lock().iter_mut().for_each(|board| board.member.begin_stopping());
    }

    /// Leaves the last committed usage and owners in the store, if that answers.
    pub(crate) async fn bid_farewell(&self) {
        if let Some(address) = StoreAddress::of(&self.settings()).filter(|_| self.store.is_shared())
        {
            let _ = timeout(LONGEST_FAREWELL, mirror::last_pass(self, &address)).await;
            self.store.next_round_with_peers().await;
        }
    }

    /// Keeps the number of gateways that share the limits, for a process that starts while the
    /// store is away. A failure shows in the database's health.
    pub(crate) async fn remember_gateways(&self, cluster: &str, gateways: usize) {
        let _ = self.facts.set_note(&gateways_note(cluster), gateways).await;
    }
}

impl Link {
    async fn run_one(&mut self, command: Cmd) -> Result<Value, StoreError> {
        self.run(redis::pipe().add_command(command)).await?.pop().ok_or(StoreError::Nonsense)
    }
}

/// Without its password.
pub(super) fn address_of(url: &Secret) -> String {
    redis::IntoConnectionInfo::into_connection_info(url.expose())
        .map(|it| it.addr().to_string())
        .unwrap_or_default()
}

fn gateways_note(cluster: &str) -> String {
    format!("gateways in {cluster}")
}

/// Differs between gateways that do not share their loopback addresses: those on two hosts, and
/// those in two containers with networks of their own.
pub(super) fn this_host() -> u64 {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let network = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
    let host = rustix::system::uname();
    let parts = [host.nodename().to_bytes(), &boot, network.as_os_str().as_encoded_bytes()];
    xxhash_rust::xxh3::xxh3_64(&parts.concat())
}
