//! The backends of one model, and what is known of its traffic.
//!
//! A pool has its lines, a line has waiters, and a waiter's query names its pool. These types contain
//! each other, and so are defined together.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use arc_swap::ArcSwap;
use parking_lot::{Mutex, MutexGuard};

use crate::config::{Priority, Settings, Upstream};
use crate::model::{ByteCount, Instant, Tokens};
use crate::routing::faults::Unserved;
use crate::routing::fleet::backend::{Backend, Rates, fast_share};
use crate::routing::fleet::canary::Canaries;
use crate::routing::fleet::replica::Replica;
use crate::routing::fleet::replicas::Replicas;
use crate::routing::fleet::rotation::Rotation;
use crate::routing::learning::assignment::Assignment;
use crate::routing::learning::demand::Demand;
use crate::routing::learning::interest::Interest;
use crate::routing::line::{Line, Ticket, Wait};
use crate::routing::peer_lines::PeerLines;
use crate::routing::pricing::decide::Refusal;
use crate::routing::pricing::holding::Hold;
use crate::routing::pricing::profile::TrafficProfile;
use crate::routing::request::Request;
use crate::routing::rights::Rights;
use crate::routing::shares::Shares;
use crate::routing::tried::Tried;

/// The name under which models that no backend lists are counted.
pub(crate) const OTHER: &str = "other";

/// It outlives changes to its backends.
pub(crate) struct Pool {
    pub(crate) name: Arc<str>,
    /// The pool of the settings that it is a part of.
    pub(crate) upstream: Upstream,
    /// The same on every gateway, and no other's.
    pub(crate) key: u64,
    /// It is one model's, and not the one for any name that no backend lists.
    pub(crate) is_listed: bool,
    pub(crate) replicas: ArcSwap<Replicas>,
    pub(crate) profile: Arc<TrafficProfile>,
    lines: [Arc<ModelLine>; 2],
    /// Common to the pools that share backends.
    pub(crate) shares: ArcSwap<Shares>,
    pub(crate) peer_lines: PeerLines,
    pub(crate) demand: Mutex<Demand>,
    /// By priority. It is kept only where there are engines on demand.
    pub(crate) interest: Mutex<[Interest; 2]>,
    unserved: Mutex<Unserved>,
    /// It has had a request. Of thousands of adapters most have not, and cost no upkeep.
    used: AtomicBool,
}

/// What the router is asked for one attempt.
#[derive(Clone)]
pub(crate) struct BackendQuery {
    pub(crate) request: Arc<Request>,
    pub(crate) pool: Arc<Pool>,
    /// As they were when the request arrived, whatever is reloaded meanwhile.
    pub(crate) settings: Arc<Settings>,
    pub(crate) rights: Rights,
    pub(crate) tried: Tried,
}

impl BackendQuery {
    /// For a first attempt, which may go to any backend that costs no money.
    pub(crate) fn new(request: Arc<Request>, pool: Arc<Pool>, settings: Arc<Settings>) -> Self {
        Self { request, pool, settings, rights: Rights::default(), tried: Tried::default() }
    }
}

pub(crate) struct Waiter {
    pub(crate) query: BackendQuery,
    pub(crate) since: Instant,
    /// If it waits for memory.
    pub(crate) hold: Option<Hold>,
}

pub(crate) enum WaitOutcome {
    Go(Box<Assignment>),
    Refused(Refusal),
    /// It lost its context while it waited for room, or its engine while it was held, and is to be
    /// routed anew.
    AskAgain,
}

pub(crate) type ModelLine = Line<Waiter, WaitOutcome>;

pub(crate) type QueuePlace = Ticket<Waiter, WaitOutcome>;

impl Pool {
    /// Without a name it is for those that no backend lists.
    pub(crate) fn new(name: Option<&str>, upstream: &Upstream) -> Arc<Self> {
        let profile = Arc::new(TrafficProfile::new(name.unwrap_or(OTHER).into()));
        Arc::new(Self {
            name: profile.name.clone(),
            upstream: upstream.clone(),
            key: profile.salt ^ upstream.id.0.rotate_left(1),
            is_listed: name.is_some(),
            replicas: ArcSwap::default(),
            profile,
            lines: Default::default(),
            shares: ArcSwap::default(),
            peer_lines: PeerLines::default(),
            demand: Mutex::default(),
            interest: Mutex::default(),
            unserved: Mutex::default(),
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

    /// Nothing is taken under this lock.
    pub(crate) fn unserved(&self) -> MutexGuard<'_, Unserved> {
        self.unserved.lock()
    }

    /// Whether a backend that `counts` may get new work.
    pub(crate) fn has_healthy(&self, counts: impl Fn(&Backend) -> bool, now: Instant) -> bool {
        self.has_one_not_down(|it| counts(it) && it.can_serve(now))
    }

    /// The same, or would once a request had woken it.
    pub(crate) fn has_available(&self, counts: impl Fn(&Backend) -> bool, now: Instant) -> bool {
        self.has_one_not_down(|it| counts(it) && it.is_available(now))
    }

    fn has_one_not_down(&self, counts: impl Fn(&Backend) -> bool) -> bool {
        self.replicas.load().all.iter().any(|it| !it.role.down && counts(&it.backend))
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
        Tokens(self.profile.sizes.lock().output_tokens(text).0.ceil())
    }

    /// Estimates the tokens of a request's prompt.
    pub(crate) fn prompt_tokens(&self, request: &Request) -> Tokens {
        self.profile.sizes.lock().prompt_tokens(request.prompt.bytes)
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
        self.profile.set_measured(!measured.is_empty());
        let typical = Rates::median(&measured).unwrap_or(Rates::PRIOR);
        for (replica, weight) in unmeasured {
            replica.state.lock().learner.assume(typical.slowed(1.0 / weight));
        }
    }
}
