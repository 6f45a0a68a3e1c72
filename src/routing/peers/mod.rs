//! The router's part in acting as one with other gateways: what it tells them, and what it makes of
//! what they tell.
//!
//! Counts are told whole, and are forgotten with the gateway that told them. A request that was sent
//! is told once, and the others follow it through their own model of the caches. If that
//! news is lost, the cost is a cache miss.

mod events;
mod standing;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

pub(crate) use self::standing::{PeerState, Told};
use crate::model::Instant;
use crate::routing::cache::OpenTurn;
use crate::routing::fleet::backend::{Backend, PeerLoad};
use crate::routing::learning::demand::PeerDemand;
use crate::routing::peer_lines::Front;
use crate::routing::pool::Pool;
use crate::routing::router::Router;

/// What the other gateways have told, by their ids.
#[derive(Default)]
pub(crate) struct Peers {
    all: HashMap<u64, Peer>,
    /// The backends and the pools on which it has changed since it was last applied.
    changed_backends: HashSet<u64>,
    changed_pools: HashSet<u64>,
}

#[derive(Default)]
struct Peer {
    /// By the backend's key.
    loads: HashMap<u64, PeerLoad>,
    /// These two by the pool's key.
    fronts: Vec<(u64, Front)>,
    demand: HashMap<u64, PeerDemand>,
    /// By its own number for the conversation.
    turns: HashMap<u64, OpenTurn>,
}

impl Peers {
    pub(crate) fn forget(&mut self, gateway: u64) {
        let Some(peer) = self.all.remove(&gateway) else { return };
        self.changed_backends.extend(peer.loads.keys());
        self.changed_pools.extend(peer.pools());
    }

    /// The requests that a gateway has on backends.
    pub(crate) fn in_flight(&self, gateway: u64) -> usize {
        let loads = self.all.get(&gateway).into_iter().flat_map(|peer| peer.loads.values());
        loads.map(|load| usize::from(load.requests)).sum()
    }

    /// Hands the router the sums of what has changed. Returns whether anything has.
    pub(crate) fn apply(&mut self, router: &Router, now: Instant) -> bool {
        let has_changed = !self.changed_backends.is_empty() || !self.changed_pools.is_empty();
        for backend in
            router.backends().iter().filter(|it| self.changed_backends.contains(&it.key()))
        {
            self.apply_load(backend, now);
            router.switchboard.note_freed(backend);
        }
        if !self.changed_pools.is_empty() {
            let models = router.fleet.upstreams();
            let pools = self.changed_pools.iter().filter_map(|&key| models.with_key(key));
            pools.for_each(|pool| self.apply_lines(pool));
        }
        self.changed_backends.clear();
        self.changed_pools.clear();
        has_changed
    }

    fn apply_load(&self, backend: &Backend, now: Instant) {
        let loads = self.all.values().filter_map(|peer| peer.loads.get(&backend.key()));
        backend.lock().load.set_peers(loads.fold(PeerLoad::default(), |sum, &it| sum + it), now);
    }

    fn apply_lines(&self, pool: &Arc<Pool>) {
        let fronts =
            self.all.values().flat_map(|peer| &peer.fronts).filter(|(of, _)| *of == pool.key);
        pool.peer_lines.set(fronts.map(|(_, front)| front.clone()).collect());
        let demands = self.all.values().filter_map(|peer| peer.demand.get(&pool.key));
        pool.demand.lock().elsewhere = demands.fold(PeerDemand::default(), |sum, it| PeerDemand {
            rate: sum.rate + it.rate,
            waiting: sum.waiting + it.waiting,
        });
    }
}

impl Peer {
    fn pools(&self) -> impl Iterator<Item = u64> {
        self.fronts.iter().map(|it| it.0).chain(self.demand.keys().copied())
    }
}
