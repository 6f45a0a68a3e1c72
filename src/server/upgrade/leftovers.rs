//! What a dio 0.6.0 process counts and stores while it drains. It has no database, so it sends
//! that to whichever process answers on the control socket.

use std::collections::{BTreeSet, VecDeque};
use std::path::Path;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Pid, test_kill_process};
use serde::Deserialize;

use super::Overlap;
use crate::gateway::{ClusterStatus, Gateway};
use crate::server::control::{self, Leftovers, Request};

const PATIENCE: Duration = Duration::from_secs(2);
/// Each draining process has one batch on its way, so few ids need be kept.
const IDS_KEPT: usize = 1024;

#[derive(Default)]
pub(in crate::server) struct LeftoverPost {
    /// The ids of the batches that this process has taken in.
    received: Mutex<VecDeque<u64>>,
    senders: Mutex<BTreeSet<u32>>,
}

impl LeftoverPost {
    pub(in crate::server) fn expect_from(&self, pid: u32) {
        self.senders.lock().insert(pid);
    }

    /// Whether a process that may send more still runs.
    pub(in crate::server) fn is_awaited(&self, overlap: &Overlap) -> bool {
        let runs = |pid| {
            i32::try_from(pid)
                .ok()
                .and_then(Pid::from_raw)
                .is_some_and(|pid| test_kill_process(pid).is_ok())
        };
        self.senders.lock().iter().any(|&pid| overlap.has(pid) && runs(pid))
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
pub(in crate::server) async fn ask_for_company(gateway: &Gateway, control: &Path) {
    #[derive(Deserialize)]
    struct Status {
        cluster: ClusterStatus,
    }
    if let Ok(Status { cluster }) = control::ask(control, &Request::Status, PATIENCE).await {
        let unheard = if cluster.shared { 0 } else { cluster.silent.len() };
        gateway.remember_company(&cluster.name, cluster.gateways.len() + unheard).await;
    }
}
