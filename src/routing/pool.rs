//! The backends of one model, and what is known of its traffic.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use arc_swap::ArcSwap;
use parking_lot::{Mutex, MutexGuard};

use crate::config::{PoolRole, Priority, Settings, Upstream};
use crate::model::{ByteCount, Instant, Tokens};
use crate::routing::faults::Unserved;
use crate::routing::fleet::backend::{Rates, SharedModel, Snapshot, fast_share};
use crate::routing::fleet::canary::Canaries;
use crate::routing::learning::demand::Demand;
use crate::routing::learning::interest::Interest;
use crate::routing::pricing::admission::RecentLatencies;
use crate::routing::pricing::strategy::{PhasedMemory, Rotation};
use crate::routing::queue::line::Wait;
use crate::routing::queue::peer_lines::PeerLines;
use crate::routing::queue::waiting::ModelLine;
use crate::routing::shares::Shares;
use crate::routing::sizes::Sizes;
use crate::routing::{Backend, BackendQuery, Findings, OTHER, Request};

/// It outlives changes to its backends.
pub(crate) struct Pool {
    pub(crate) name: Arc<str>,
    /// The pool of the settings that it is a part of.
    pub(crate) upstream: Upstream,
    /// The same on every gateway, and no other's.
    pub(crate) key: u64,
    /// Keeps its prompts apart from other models' in the caches, which all upstreams share.
    pub(crate) salt: u64,
    /// It is one model's, and not the one for any name that no backend lists.
    pub(crate) is_listed: bool,
    pub(crate) replicas: ArcSwap<Replicas>,
    pub(crate) sizes: Mutex<Sizes>,
    pub(crate) latencies: Mutex<RecentLatencies>,
    lines: [Arc<ModelLine>; 2],
    /// Common to the pools that share backends.
    pub(crate) shares: ArcSwap<Shares>,
    pub(crate) peer_lines: PeerLines,
    pub(crate) demand: Mutex<Demand>,
    /// By priority. It is kept only where there are engines on demand.
    pub(crate) interest: Mutex<[Interest; 2]>,
    pub(crate) phased: PhasedMemory,
    unserved: Mutex<Unserved>,
    /// Some backend has taught its speed, so forecasts are more than a guess.
    measured: AtomicBool,
    /// It has had a request. Of thousands of adapters most have not, and cost no upkeep.
    used: AtomicBool,
}

/// A pool's backends at one time.
#[derive(Default)]
pub(crate) struct Replicas {
    pub(crate) all: Vec<Replica>,
    pub(crate) rotation: Rotation,
    pub(crate) canaries: Canaries,
    /// None is there to serve, but a successor is expected, so requests that wait go on waiting.
    pub(crate) are_away: bool,
    pub(crate) has_on_demand: bool,
}

/// One model on one backend.
#[derive(Clone)]
pub(crate) struct Replica {
    pub(crate) backend: Arc<Backend>,
    /// The backend's in this upstream.
    pub(crate) role: PoolRole,
    /// The model's name on this backend, if it lists one.
    pub(crate) model: Option<Arc<str>>,
    /// The backend's `model_names` put it into a pool of another name.
    pub(crate) is_renamed: bool,
    /// The name to put in a request, if that is not `model`.
    pub(crate) send_as: Option<Arc<str>>,
    /// Longest prompt and reply together, in tokens.
    pub(crate) context: Option<u64>,
    pub(crate) digest: Option<Arc<str>>,
    pub(crate) cannot_continue: bool,
    pub(crate) ignores_case: bool,
    pub(crate) state: SharedModel,
}

impl Replica {
    pub(crate) fn is_serving(&self, now: Instant) -> bool {
        !self.role.down && self.backend.is_available(now)
    }

    /// The name by which a request must ask this backend for the model.
    pub(crate) fn name_in_requests(&self) -> Option<Arc<str>> {
        self.send_as.clone().or_else(|| self.model.clone())
    }

    pub(crate) fn with_findings<T>(&self, act: impl FnOnce(&mut Findings) -> T) -> T {
        act(&mut self.state.lock().findings)
    }

    pub(crate) fn snapshot(&self, settings: &Settings, now: Instant) -> Snapshot {
        Snapshot::of(&self.backend.lock(), &self.state.lock(), self.role, settings, now)
    }
}

impl Pool {
    /// Without a name it is for those that no backend lists.
    pub(crate) fn new(name: Option<&str>, upstream: &Upstream) -> Arc<Self> {
        let salt = xxhash_rust::xxh3::xxh3_64(name.unwrap_or(OTHER).as_bytes());
        Arc::new(Self {
            name: name.unwrap_or(OTHER).into(),
            upstream: upstream.clone(),
            key: salt ^ upstream.id.0.rotate_left(1),
            salt,
            is_listed: name.is_some(),
            replicas: ArcSwap::default(),
            sizes: Mutex::default(),
            latencies: Mutex::default(),
            lines: Default::default(),
            shares: ArcSwap::default(),
            peer_lines: PeerLines::default(),
            demand: Mutex::default(),
            interest: Mutex::default(),
            phased: PhasedMemory::default(),
            unserved: Mutex::default(),
            measured: AtomicBool::new(false),
            used: AtomicBool::new(false),
        })
    }

    /// Its name where those of all upstreams stand together.
    pub(crate) fn full_name(&self) -> String {
        self.upstream.qualify(&self.name)
    }

    pub(crate) fn replicas(&self) -> Vec<Replica> {
        self.replicas.load().all.clone()
    }

    /// No other lock may be taken while this is held.
    pub(crate) fn unserved(&self) -> MutexGuard<'_, Unserved> {
        self.unserved.lock()
    }

    /// Whether a backend that `counts` may get new work.
    pub(crate) fn has_healthy(&self, counts: impl Fn(&Backend) -> bool, now: Instant) -> bool {
        self.replicas
            .load()
            .all
            .iter()
            .any(|one| counts(&one.backend) && !one.role.down && one.backend.can_serve(now))
    }

    /// The same, or would for a request that needed it.
    pub(crate) fn has_available(&self, counts: impl Fn(&Backend) -> bool, now: Instant) -> bool {
        self.replicas
            .load()
            .all
            .iter()
            .any(|it| counts(&it.backend) && !it.role.down && it.backend.is_available(now))
    }

    pub(crate) fn has_on_demand(&self) -> bool {
        self.replicas.load().has_on_demand
    }

    /// Why its requests wait, if that is because none of its engines is awake.
    pub(crate) fn why_asleep(&self, now: Instant) -> Option<&'static str> {
        let replicas = self.replicas.load();
        let serves = |it: &Replica| it.backend.can_serve(now) && !it.role.backup && !it.role.down;
        if !replicas.has_on_demand || replicas.all.iter().any(serves) {
            return None;
        }
        let all = replicas.all.iter().filter_map(|it| it.backend.away());
        all.max_by_key(|it| it.nearness(now)).map(|it| it.why_wait)
    }

    pub(crate) fn is_all_paid(&self) -> bool {
        let all = &self.replicas.load().all;
        !all.is_empty() && all.iter().all(|one| one.backend.member().spec.is_marked_paid())
    }

    /// Estimates the tokens in this much generated text, rounding up.
    pub(crate) fn output_tokens(&self, text: ByteCount) -> Tokens {
        Tokens(self.sizes.lock().output_tokens(text).0.ceil())
    }

    /// Estimates the tokens of a request's prompt.
    pub(crate) fn prompt_tokens(&self, request: &Request) -> Tokens {
        self.sizes.lock().prompt_tokens(request.prompt.bytes)
    }

    pub(crate) fn line(&self, priority: Priority) -> &Arc<ModelLine> {
        &self.lines[priority as usize]
    }

    /// For room.
    pub(crate) fn waiting(&self) -> usize {
        self.lines.iter().map(|line| line.len(Wait::ForRoom)).sum()
    }

    pub(crate) fn has_waiters(&self) -> bool {
        !self.lines.iter().all(|line| line.is_empty())
    }

    /// Whether a turn is held, here or at another gateway, that one of this priority must not pass.
    pub(crate) fn has_held_before(&self, priority: Priority) -> bool {
        self.lines[..=priority as usize].iter().any(|line| line.len(Wait::ForMemory) > 0)
            || self.peer_lines.holds_any(priority)
    }

    /// About how many waiters would go before a request that joined now. While its client's own are
    /// served, each other client gets about as many turns.
    pub(crate) fn waiting_before(&self, BackendQuery { request, .. }: &BackendQuery) -> usize {
        let line = self.line(request.priority());
        let more_urgent = if request.is_batch() {
            self.line(Priority::Interactive).len(Wait::ForRoom)
        } else {
            0
        };
        more_urgent
            + if line.len(Wait::ForRoom) == 0 {
                0
            } else {
                line.waiting_before(request.sender.client)
            }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.replicas.load().all.is_empty()
    }

    pub(crate) fn has(&self, backend: &Backend) -> bool {
        self.replicas.load().all.iter().any(|replica| replica.backend.is(backend))
    }

    /// Whether it has backends, and all their keys are among these.
    pub(crate) fn is_within(&self, keys: &[u64]) -> bool {
        let is_among = |replica: &Replica| keys.contains(&replica.backend.key());
        !keys.is_empty() && !self.is_empty() && self.replicas.load().all.iter().all(is_among)
    }

    pub(crate) fn is_measured(&self) -> bool {
        self.measured.load(Relaxed)
    }

    pub(crate) fn is_used(&self) -> bool {
        self.used.load(Relaxed)
    }

    pub(crate) fn mark_used(&self) {
        // A read leaves the cache line shared among the cores.
        if !self.is_used() {
            self.used.store(true, Relaxed);
        }
    }

    pub(crate) fn set_replicas(&self, all: Vec<Replica>) {
        let before = self.replicas.load();
        let same = |(a, b): (&Replica, &Replica)| Arc::ptr_eq(&a.backend, &b.backend);
        let unchanged = before.all.len() == all.len() && before.all.iter().zip(&all).all(same);
        let rotation = if unchanged { before.rotation.carried_on() } else { Rotation::default() };
        let are_away = all.iter().all(|replica| replica.backend.member().is_withdrawn_pod());
        let canaries = Canaries::among(&all);
        let has_on_demand = all.iter().any(|it| it.backend.member().spec.on_demand.is_some());
        self.replicas.store(Arc::new(Replicas {
            all,
            rotation,
            canaries,
            are_away,
            has_on_demand,
        }));
    }

    /// It has no backends and expects none, so its waiters are refused.
    pub(crate) fn close(&self) {
        self.replicas.store(Arc::default());
    }

    /// A backend with no samples takes the median rates of the others, scaled by its weight.
    pub(crate) fn assume_rates(&self, settings: &Settings) {
        let replicas = self.replicas.load();
        let (mut measured, mut unmeasured) = (Vec::new(), Vec::new());
        for replica in &replicas.all {
            let weight = f64::from(replica.role.weight.max(1));
            let learner = &replica.state.lock().learner;
            match learner.samples() {
                0 => unmeasured.push((replica, weight)),
                _ => measured.push(learner.rates(fast_share(settings)).slowed(weight)),
            }
        }
        self.measured.store(!measured.is_empty(), Relaxed);
        let typical = Rates::median(&measured).unwrap_or(Rates::PRIOR);
        for (replica, weight) in unmeasured {
            replica.state.lock().learner.assume(typical.slowed(1.0 / weight));
        }
    }
}
