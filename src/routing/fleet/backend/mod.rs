//! One backend: what it is, what it is doing, and what was learned about it.

mod away;
mod batch;
mod capacity;
mod context;
mod faults;
mod findings;
mod health;
pub(crate) mod identity;
mod load;
mod losses;
mod model;
mod peers;
mod predictors;
mod prefill;
mod record;
mod scrape;
mod silence;
mod snapshot;
mod speed;
mod state;

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

pub(crate) use self::away::{Away, SwitchTimes, WakeObstacle};
pub(crate) use self::context::ContextCost;
pub(crate) use self::findings::{Findings, Shown};
pub(crate) use self::health::Fitness;
pub(crate) use self::load::InFlight;
pub(crate) use self::model::{ModelState, SharedModel};
pub(crate) use self::peers::PeerLoad;
pub(crate) use self::predictors::{Coefficients, Predictors, fast_share, token_feature};
pub(crate) use self::record::Reliability;
pub(crate) use self::snapshot::Snapshot;
pub(crate) use self::speed::Rates;
pub(crate) use self::speed::{Learner, Workload};
pub(crate) use self::state::BackendState;
use crate::config::{BackendSpec, Target};
use crate::engines::{Engine, EngineFacts};
use crate::model::{Instant, Totals};
use crate::routing::cache::{CacheUse, EngineCache};

/// A backend with its resolved addresses, the preferred one first.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Member {
    pub(crate) spec: BackendSpec,
    pub(crate) addrs: Vec<SocketAddr>,
    pub(crate) pod: Option<Pod>,
    /// Its data-parallel rank, if its server has several.
    pub(crate) rank: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Pod {
    /// Tells it from a later Pod with the same name or address.
    pub(crate) uid: String,
    /// Why it may get no new work.
    pub(crate) withdrawn: Option<&'static str>,
}

impl Member {
    #[cfg(any(test, fuzzing, feature = "tools"))]
    pub(crate) fn new(spec: BackendSpec, addrs: Vec<SocketAddr>) -> Self {
        Self { spec, addrs, pod: None, rank: None }
    }

    /// Whether its address means another engine on each host.
    fn is_on_own_host(&self) -> bool {
        let Target::Tcp { host, .. } = &self.spec.address.target else { return true };
        match self.addrs.first().map(SocketAddr::ip).or(host.parse::<IpAddr>().ok()) {
            Some(ip) => ip.to_canonical().is_loopback() || ip.to_canonical().is_unspecified(),
            None => host.rsplit('.').next().is_some_and(|it| it.eq_ignore_ascii_case("localhost")),
        }
    }

    pub(crate) fn is_withdrawn_pod(&self) -> bool {
        self.pod.as_ref().is_some_and(|pod| pod.withdrawn.is_some())
    }

    /// What sets it apart from other engines at its address. The first rank stands for its server,
    /// so it keeps what was learned before the others were found.
    fn distinction(&self) -> String {
        let pod = self.pod.iter().map(|pod| format!("#{}", pod.uid));
        pod.chain(self.rank.filter(|&rank| rank > 0).map(|rank| format!("#rank{rank}"))).collect()
    }
}

/// One engine server in the fleet.
pub(crate) struct Backend {
    pub(crate) id: Arc<str>,
    /// Stable across processes, for rendezvous hashing.
    pub(crate) address_hash: u64,
    key: u64,
    has_twin: bool,
    pub(crate) host_hash: u64,
    pub(crate) cache: Arc<EngineCache>,
    state: Arc<Mutex<BackendState>>,
}

impl Backend {
    /// `own_host` stands for the host that the gateway runs on.
    pub(crate) fn new(member: Member, cache: EngineCache, own_host: u64) -> Self {
        let hash = |text: &str| xxhash_rust::xxh3::xxh3_64(text.as_bytes());
        let (host, address) = match (&member.spec.address.target, member.addrs.first()) {
            (Target::Unix(path), _) => (String::new(), path.display().to_string()),
            // The name of a container has no address while that is stopped.
            (Target::Tcp { .. }, Some(addr)) if member.spec.on_demand.is_none() => {
                (addr.ip().to_string(), addr.to_string())
            }
            (Target::Tcp { host, port }, _) => (host.clone(), format!("{host}:{port}")),
        };
        let address_hash =
            hash(&(address + &member.spec.address.base_path + &member.distinction()));
        Self {
            id: member.spec.id.as_str().into(),
            address_hash,
            key: if member.is_on_own_host() { address_hash ^ own_host } else { address_hash },
            has_twin: false,
            host_hash: hash(&host),
            cache: Arc::new(cache),
            state: Arc::new(Mutex::new(BackendState::new(member))),
        }
    }

    /// The same backend under another id. Requests in flight under the old one still count.
    pub(crate) fn renamed(&self, id: &str) -> Self {
        Self { id: id.into(), cache: self.cache.clone(), state: self.state.clone(), ..*self }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, BackendState> {
        self.state.lock()
    }

    /// Whether the two are one engine, even if it was renamed in between.
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.state, &other.state)
    }

    /// The same on every gateway that reaches it at the same address. Loopback on another host
    /// is another address. Backends that share an address differ by their ids.
    pub(crate) fn key(&self) -> u64 {
        self.key ^ if self.has_twin { xxhash_rust::xxh3::xxh3_64(self.id.as_bytes()) } else { 0 }
    }

    pub(in crate::routing) fn mark_twins(all: &mut [Arc<Self>]) {
        let mut at_address = HashMap::<u64, usize>::new();
        all.iter().for_each(|backend| *at_address.entry(backend.key).or_default() += 1);
        for backend in all.iter_mut().filter(|it| it.has_twin != (at_address[&it.key] > 1)) {
            *backend =
                Arc::new(Self { has_twin: !backend.has_twin, ..backend.renamed(&backend.id) });
        }
    }

    /// For a request that was counted against `requests_per_minute`, and never sent.
    pub(crate) fn uncount_request(&self) {
        self.lock().uncount_request();
    }

    pub(crate) fn is_drained(&self) -> bool {
        self.lock().drained
    }

    pub(crate) fn set_drained(&self, drained: bool) {
        self.lock().drained = drained;
    }

    /// Whether `id` is its own, or that of the name or the server that it is a part of.
    pub(crate) fn is_called(&self, id: &str) -> bool {
        is_part_of(&self.id, id)
    }

    /// Its number in the fleet, which a later backend may get once it has left.
    pub(crate) fn number(&self) -> usize {
        self.cache.number()
    }

    /// `None` while the size of its cache is not known, or the engine is dead.
    pub(crate) fn cache_use(&self, now: Instant) -> Option<CacheUse> {
        let is_dead = self.lock().health.condition(now) == Fitness::Dead;
        self.cache.usage().filter(|_| !is_dead)
    }

    pub(crate) fn member(&self) -> Arc<Member> {
        self.lock().member().clone()
    }

    pub(crate) fn facts(&self) -> Option<Arc<EngineFacts>> {
        self.lock().facts().cloned()
    }

    pub(crate) fn engine(&self) -> Engine {
        self.lock().engine()
    }

    pub(crate) fn condition(&self, now: Instant) -> Fitness {
        self.lock().health.condition(now)
    }

    /// Whether it may get new work.
    pub(crate) fn can_serve(&self, now: Instant) -> bool {
        self.lock().can_serve(now)
    }

    pub(crate) fn own_requests(&self) -> usize {
        self.lock().load.requests()
    }

    /// Its totals follow it through a change of id.
    pub(crate) fn tally(&self, count: impl FnOnce(&mut Totals)) {
        count(&mut self.lock().totals);
    }

    pub(crate) fn set_free_vram(&self, megabytes: f64) {
        self.lock().free_vram_mb = megabytes;
    }

    pub(crate) fn away(&self) -> Option<Arc<Away>> {
        self.lock().away.clone()
    }

    pub(crate) fn needs_waking(&self, now: Instant) -> bool {
        self.lock().needs_waking(now)
    }

    pub(crate) fn is_available(&self, now: Instant) -> bool {
        self.lock().is_available(now)
    }
}

/// The backends behind one name or one server have its id, an `@` and their own part.
pub(crate) fn is_part_of(backend: &str, id: &str) -> bool {
    backend.strip_prefix(id).is_some_and(|rest| rest.is_empty() || rest.starts_with('@'))
}
