//! What a gateway has in flight and in its lines, in absolute numbers.

use std::collections::{HashMap, HashSet};

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::Peers;
use crate::config::{ClientId, Priority};
use crate::model::{Instant, Millis};
use crate::routing::fleet::backend::PeerLoad;
use crate::routing::learning::demand::PeerDemand;
use crate::routing::line::{Served, Wait};
use crate::routing::peer_lines::Front;
use crate::routing::pool::{Pool, Waiter};
use crate::routing::pricing::decide::{self, decide};
use crate::routing::pricing::input::Ahead;
use crate::routing::router::Router;

/// Bounds each list of pools, and a gateway's backends and open turns.
const MOST_POOLS: usize = 1024;
const MOST_ENTRIES: usize = 65_536;
/// A waiter that can use more backends than this is told as if it could use all.
const MOST_BACKENDS: usize = 256;
/// How far down a line to look for waiters that can use what those before them cannot.
const MOST_LOOKED_AT: usize = 16;

/// A part of the bulletin. A new field needs a default.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct PeerState {
    /// By the backend's key: those that have changed, or with `whole` all that are not idle.
    loads: Vec<(u64, PeerLoad)>,
    /// In each line the first that can use each backend, and the first that is held for each pool.
    fronts: Vec<PeerWaiter>,
    held: Vec<PeerWaiter>,
    whole: Option<Whole>,
}

/// What is told only now and then.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Whole {
    open_turns: Vec<u64>,
    /// By the pool's key: requests in a thousand seconds, and those that wait.
    demand: Vec<(u64, u32, u32)>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct PeerWaiter {
    pool: u64,
    client: u64,
    batch: bool,
    waited_ms: u32,
    /// The keys of the backends that it can use. Empty is all.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    backends: Vec<u64>,
}

/// What this gateway has told the others.
#[derive(Default)]
pub(crate) struct Told {
    loads: HashMap<u64, PeerLoad>,
    had_waiters: bool,
}

impl Told {
    /// `None` if there is nothing new, which a whole one never is.
    pub(crate) fn next(
        &mut self,
        router: &Router,
        is_whole: bool,
        now: Instant,
    ) -> Option<PeerState> {
        if is_whole {
            self.loads.clear();
        }
        let mut standing = PeerState::default();
        for backend in router.backends().iter() {
            let (load, told) =
                (backend.lock().load.for_peers(), self.loads.entry(backend.key()).or_default());
            if !std::mem::replace(told, load).has_same_counts(load) {
                standing.loads.push((backend.key(), load));
            }
        }
        (standing.fronts, standing.held) =
            (fronts(router, Wait::ForRoom, now), fronts(router, Wait::ForMemory, now));
        standing.whole = is_whole.then(|| Whole::of(router, now));
        let has_waiters = !standing.fronts.is_empty() || !standing.held.is_empty();
        let had_waiters = std::mem::replace(&mut self.had_waiters, has_waiters);
        (is_whole || had_waiters || has_waiters || !standing.loads.is_empty()).then_some(standing)
    }
}

impl Peers {
    /// `at` is when it was told.
    pub(crate) fn hear(&mut self, gateway: u64, standing: PeerState, router: &Router, at: Instant) {
        let peer = self.all.entry(gateway).or_default();
        self.changed_pools.extend(peer.fronts.iter().map(|it| it.0));
        if let Some(Whole { open_turns, demand }) = standing.whole {
            self.changed_backends.extend(peer.loads.drain().map(|(key, _)| key));
            self.changed_pools.extend(peer.demand.keys());
            let open = HashSet::<u64>::from_iter(open_turns);
            peer.turns.retain(|turn, _| open.contains(turn));
            let demand = demand.into_iter().take(MOST_POOLS);
            peer.demand = demand
                .map(|(pool, rate, waiting)| {
                    (pool, PeerDemand { rate: f64::from(rate) / 1e3, waiting: waiting as usize })
                })
                .collect();
            self.changed_pools.extend(peer.demand.keys());
        }
        for (key, load) in
            standing.loads.into_iter().take(MOST_ENTRIES.saturating_sub(peer.loads.len()))
        {
            peer.loads.insert(key, load);
            self.changed_backends.insert(key);
        }
        let lists = [(&standing.fronts, Wait::ForRoom), (&standing.held, Wait::ForMemory)];
        let fronts = lists.into_iter().flat_map(|(list, wait)| {
            list.iter().take(MOST_POOLS).map(move |it| (it.pool, it.as_front(wait, at)))
        });
        let before = std::mem::replace(&mut peer.fronts, fronts.collect());
        let models = router.fleet.upstreams();
        for (pool, front) in &peer.fronts {
            if !before.iter().any(|(of, it)| (of, it.client) == (pool, front.client))
                && let Some(pool) = models.with_key(*pool)
                && !pool.line(front.priority).has_any_of(front.client)
            {
                pool.shares.load().begin_waiting(front.client, front.priority);
            }
        }
        self.changed_pools.extend(peer.fronts.iter().map(|it| it.0));
    }
}

impl PeerState {
    /// Of a process that tells only how many requests it has, by the backend's key.
    pub(crate) fn of_requests(counts: impl Iterator<Item = (u64, usize)>) -> Self {
        let loads = counts.map(|(key, count)| (key, PeerLoad::of_requests(count))).collect();
        Self { loads, whole: Some(Whole::default()), ..Self::default() }
    }
}

impl Whole {
    fn of(router: &Router, now: Instant) -> Self {
        let models = router.fleet.upstreams();
        let demand = models.pools().filter(|pool| pool.is_used()).take(MOST_POOLS).map(|pool| {
            (pool.key, (pool.demand.lock().own_rate(now) * 1e3) as u32, pool.waiting() as u32)
        });
        let demand = demand.filter(|&(_, rate, waiting)| rate > 0 || waiting > 0).collect();
        Self { open_turns: router.caches.conversations.open_here(), demand }
    }
}

impl PeerWaiter {
    fn new(pool: u64, client: ClientId, priority: Priority, waited: Millis) -> Self {
        Self {
            pool,
            client: client.0,
            batch: priority == Priority::Batch,
            waited_ms: waited.0 as u32,
            backends: Vec::new(),
        }
    }

    fn as_front(&self, wait: Wait, told_at: Instant) -> Front {
        let priority = if self.batch { Priority::Batch } else { Priority::Interactive };
        Front {
            wait,
            client: ClientId(self.client),
            priority,
            since: told_at - Millis(self.waited_ms.into()),
            backends: self.backends.iter().take(MOST_BACKENDS).copied().collect(),
        }
    }
}

fn fronts(router: &Router, wait: Wait, now: Instant) -> Vec<PeerWaiter> {
    let mut fronts = Vec::new();
    for priority in [Priority::Interactive, Priority::Batch] {
        for pool in router.queue.pools_waiting_for(None, priority).iter().take(MOST_POOLS / 2) {
            match wait {
                Wait::ForRoom => fronts.extend(fronts_of(router, pool, priority, now)),
                Wait::ForMemory => fronts.extend(first_held(pool, priority, now)),
            }
        }
    }
    fronts.truncate(MOST_POOLS);
    fronts
}

fn first_held(pool: &Pool, priority: Priority, now: Instant) -> Option<PeerWaiter> {
    let (shares, mut first) = (pool.shares.load(), None);
    pool.line(priority).serve(
        |client| shares.served(client, priority),
        |waiter, wait| {
            if wait == Wait::ForMemory {
                first = Some(PeerWaiter::new(
                    pool.key,
                    waiter.query.request.sender.client,
                    priority,
                    now - waiter.since,
                ));
            }
            Served::SkipAlike
        },
    );
    first
}

/// Each backend is told with the first waiter that can use it.
fn fronts_of(router: &Router, pool: &Pool, priority: Priority, now: Instant) -> Vec<PeerWaiter> {
    let (shares, replicas) = (pool.shares.load(), pool.replicas.load());
    let serving = replicas.all.iter().map(|it| &it.backend).filter(|it| it.can_serve(now));
    let mut untold = HashSet::<u64>::from_iter(serving.map(|backend| backend.key()));
    let (mut fronts, mut looked_at) = (Vec::new(), 0);
    let look = |Waiter { query, since, .. }: &mut Waiter, wait| {
        if wait == Wait::ForMemory {
            return Served::SkipAlike;
        }
        let ahead = Ahead { waiters: looked_at, ..Ahead::default() };
        let input = router.pricer().input(query, &replicas, &ahead, now);
        let ranking = router.pricer().ranking(&query.settings);
        // Chance only breaks ties.
        let decision = decide(&input, &ranking, decide::Standing::DryRun, &mut Rng::with_seed(0));
        let keys = decision.awaited().map(|option| option.replica.backend.key());
        let mut backends = Vec::from_iter(keys.filter(|key| untold.remove(key)));
        if !backends.is_empty() {
            if backends.len() > MOST_BACKENDS {
                backends.clear();
            }
            let client = query.request.sender.client;
            fronts.push(PeerWaiter {
                backends,
                ..PeerWaiter::new(pool.key, client, priority, now - *since)
            });
        }
        looked_at += 1;
        if untold.is_empty() || looked_at == MOST_LOOKED_AT {
            Served::Stop
        } else {
            Served::Skipped
        }
    };
    pool.line(priority).serve(|client| shares.served(client, priority), look);
    fronts
}
