//! A dio 0.6.0 that still drains. It has no database and trades no bulletins on the control socket,
//! so it sends its load, and what it counts and stores, in messages of its own.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::process::{Pid, test_kill_process};
use serde::Deserialize;

use crate::cluster::Bulletins;
use crate::gateway::{ClusterStatus, Gateway};
use crate::routing::Backend;
use crate::server::control::{self, ControlRequest, Leftovers, LoadReply, ReleasedLoad};

/// A process that stopped telling its load was killed.
const EXPIRY: Duration = Duration::from_secs(3);
const PATIENCE: Duration = Duration::from_secs(2);
/// Each draining process has one batch on its way, so few ids need be kept.
const IDS_KEPT: usize = 1024;

#[derive(Default)]
pub(in crate::server) struct EarlierProcesses {
    /// The ids of the batches that this process has taken in.
    received: Mutex<VecDeque<u64>>,
    /// By pid.
    heard_at: Mutex<BTreeMap<u32, Instant>>,
}

impl EarlierProcesses {
    pub(in crate::server) fn trade_load(
        &self,
        gateway: &Gateway,
        pid: u32,
        load: &ReleasedLoad,
        is_drained: impl Fn(&Backend) -> bool,
    ) -> LoadReply {
        self.heard_at.lock().insert(pid, Instant::now());
        let lineage = gateway.store.lineage.load(Relaxed);
        gateway
            .hear(Bulletins::of_0_6_0(pid, lineage, &gateway.router, load, is_drained), Some(pid));
        let overlap = gateway.overlap();
        let (others, marks) = (gateway.measured_views().iter())
            .map(|view| {
                let (id, all) = (view.id.to_string(), view.in_flight + overlap.requests_on(view));
                let others = all.saturating_sub(load.get(&id).copied().unwrap_or(0));
                ((id.clone(), others), (id, view.drained))
            })
            .unzip();
        LoadReply { others, marks }
    }

    /// Whether one that may send more still runs.
    pub(in crate::server) fn is_awaited(&self) -> bool {
        let runs = |pid| {
            i32::try_from(pid)
                .ok()
                .and_then(Pid::from_raw)
                .is_some_and(|pid| test_kill_process(pid).is_ok())
        };
        self.heard_at.lock().iter().any(|(&pid, at)| at.elapsed() < EXPIRY && runs(pid))
    }

    pub(in crate::server) fn receive(&self, gateway: &Gateway, leftovers: Leftovers) {
        let mut received = self.received.lock();
        if received.contains(&leftovers.id) {
            return;
        }
        received.truncate(IDS_KEPT - 1);
        received.push_front(leftovers.id);
        let claim = |old| gateway.read_old_claim(old, gateway.unix_now());
        gateway.facts.add_owners(&Vec::from_iter(leftovers.stored.into_iter().map(claim)));
        gateway.journal.add_stories(leftovers.stories);
        leftovers.usage.into_iter().for_each(|row| gateway.book(row));
    }
}

/// The number of gateways that share the limits is not in its hand-over, but in its status.
pub(in crate::server) async fn ask_for_gateways(gateway: &Gateway, control: &Path) {
    #[derive(Deserialize)]
    struct Status {
        cluster: ClusterStatus,
    }
    if let Ok(Status { cluster }) = control::ask(control, &ControlRequest::Status, PATIENCE).await {
        let unheard = if cluster.shared { 0 } else { cluster.silent.len() };
        gateway.remember_gateways(&cluster.name, cluster.gateways.len() + unheard).await;
    }
}
