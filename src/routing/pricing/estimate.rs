//! What would happen to a request on one backend, whichever strategy ranks the backends.
//!
//! ```text
//! own         = prefill × uncached tokens × (1 + their context / doubling)
//! wait        = prefill work already there, or the time until a slot frees
//! first token = wait + cold load + fixed + own + decode × load
//! reply       = expected output × decode × load × (1 + share of time in prefill)
//! ```

use super::input::PricingInput;
use super::pacing;
use super::price::Price;
use crate::model::{Millis, Tokens, Work};
use crate::routing::cache::Prospect;
use crate::routing::fleet::backend::{Fitness, Reliability, Snapshot};
use crate::routing::fleet::replica::Replica;

/// Our count of KV memory misses what the engine shares between requests, so a backend is out of
/// memory only if its own gauge is above this too.
const GAUGE_CONFIRMS_FULL: f64 = 0.7;
/// Fewer cached tokens of a conversation's own are not worth keeping.
const FEW: Tokens = Tokens(16.0);

/// The answer for one backend.
pub(crate) struct Estimate<'a> {
    pub(crate) replica: &'a Replica,
    /// The replica's place in the pool.
    pub(crate) index: usize,
    pub(crate) snapshot: Snapshot,
    pub(crate) drawbacks: Drawbacks,
    /// The request would have to wait in the gateway.
    pub(crate) full: bool,
    /// The request would wait for a slot in the engine.
    pub(crate) crowded: bool,
    pub(crate) has_route: bool,
    pub(crate) cached: Tokens,
    /// For a turn of a long conversation.
    pub(crate) prospect: Option<Prospect>,
    pub(crate) forecast: Forecast,
    pub(crate) price: Price,
}

impl Estimate<'_> {
    /// Whether a request may be sent there only to find something out. Loading a model takes
    /// seconds and may evict another, so it is done only where that is the best price.
    pub(crate) fn may_be_tested(&self) -> bool {
        !self.full && self.snapshot.speed.loaded
    }
}

/// What is expected to happen, with no weights.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Forecast {
    pub(crate) wait: Millis,
    /// Includes `wait`.
    pub(crate) first_token: Millis,
    pub(crate) reply: Millis,
}

impl Forecast {
    pub(crate) fn total(&self) -> Millis {
        self.first_token + self.reply
    }
}

/// Why a backend cannot be used at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exclusion {
    AnotherIsRequired,
    RouteNotServed,
    Drained,
    Resting,
    MarkedDown,
    AlreadyTried,
    OtherBuild,
    CannotContinue,
    Unhealthy,
    Paid,
    PaidNotAllowed,
    AtRateLimit,
    TooSmall,
}

impl Exclusion {
    pub(crate) fn describe(self) -> &'static str {
        match self {
            Self::AnotherIsRequired => "the request belongs to another backend",
            Self::RouteNotServed => "its engine does not serve this route",
            Self::Drained => "drained",
            Self::Resting => "it runs on demand, and is not awake",
            Self::MarkedDown => "marked down",
            Self::AlreadyTried => "already tried",
            Self::OtherBuild => "another build of the model",
            Self::CannotContinue => "its model cannot continue a reply",
            Self::Unhealthy => "unhealthy",
            Self::Paid => "paid, and the request may be at fault",
            Self::PaidNotAllowed => "paid, and the client has no allow_paid",
            Self::AtRateLimit => "at its requests_per_minute",
            Self::TooSmall => "context too small",
        }
    }
}

/// Reasons to prefer any other backend, whatever the cost. They compare in the order of the
/// fields, so each counts for nothing if all backends have it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Drawbacks {
    /// It is better to wait for a full backend than to use one with these.
    pub(crate) serious: Serious,
    /// These count only among backends with room.
    pub(crate) minor: Minor,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Serious {
    /// It would refuse the request for good, which is worse than any failure.
    too_small: bool,
    /// `Up` for any backend that can serve.
    pub(crate) condition: Fitness,
    just_failed: bool,
    /// Out for failures that may be over: a better bet for a re-send than the one that just failed.
    resting: bool,
    pub(crate) blocked: bool,
    /// It is a canary and the conversation is not its own, or the other way round.
    off_side: bool,
    /// It is a backup, and the request is batch work, which can wait for the others.
    kept_in_reserve: bool,
    /// The turn would have to rebuild its context there, and must wait for that.
    pub(crate) thrashing: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Minor {
    silent: bool,
    pub(crate) loses_replies: bool,
    /// It is out, and a request that has failed once should not be the one to test it.
    unproven: bool,
    /// Even a backup is better for a retry.
    keeps_failing: bool,
    says_it_is_full: bool,
    backup: bool,
    on_failed_host: bool,
    /// For a retry. Broken backends are idle and so look cheap. A request that went from one to the
    /// next would take the blame, and they would never be found out.
    reliability: Reliability,
    warming_up: bool,
    /// The request would be translated, and its conversation has nothing cached there.
    pub(crate) lacks_route: bool,
}

impl Drawbacks {
    pub(crate) fn are_none(self) -> bool {
        self == Self::default()
    }

    /// The weightiest.
    pub(crate) fn describe(self) -> Option<&'static str> {
        let Self { serious, minor } = self;
        let reasons = [
            (serious.too_small, Exclusion::TooSmall.describe()),
            (serious.condition != Fitness::Up, serious.condition.name()),
            (serious.just_failed, "just failed this request"),
            (serious.resting, Fitness::Failing.name()),
            (serious.blocked, "blocked by tier or memory"),
            (serious.off_side, "the conversation is on the other side of a traffic_share"),
            (serious.kept_in_reserve, "backup"),
            (serious.thrashing, "its cache thrashes"),
            (minor.silent, "silent"),
            (minor.loses_replies, "loses more replies than others"),
            (minor.unproven, "not yet seen to work again"),
            (minor.keeps_failing, "failed its last requests"),
            (minor.says_it_is_full, "full"),
            (minor.backup, "backup"),
            (minor.on_failed_host, "on the host that just failed"),
            (minor.reliability == Reliability::NeverServed, "has served nothing yet"),
            (minor.reliability >= Reliability::Failed, "failed its last request"),
            (minor.warming_up, "warming up"),
            (minor.lacks_route, "it lacks this route, which another has"),
        ];
        reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
    }
}

/// Whether a backend can start a request now.
struct Vacancy {
    full: bool,
    /// Until enough replies end there, if the request must wait for that.
    wait: Option<Millis>,
}

impl<'a> PricingInput<'a> {
    /// The strategy has yet to fill in the price.
    pub(crate) fn estimate(&self, index: usize) -> Result<Estimate<'a>, Exclusion> {
        let replica = &self.replicas.all[index];
        if self.replicas.has_on_demand
            && !self.rights.takes_it_as_it_is()
            && replica.backend.needs_waking(self.now)
        {
            return Err(Exclusion::Resting);
        }
        let snapshot = replica.snapshot(self.settings, self.now);
        self.check(replica, &snapshot)?;
        let Snapshot { speed, load, .. } = &snapshot;
        let rates = speed.rates;
        let indexed = match speed.loaded {
            true => self.sizes.prompt_tokens(self.cache.cached(&replica.backend.cache)),
            false => Tokens::ZERO,
        };
        let prospect =
            self.long_prompt().map(|it| replica.backend.cache.prospect(it, indexed, self.now));
        let cached = prospect.filter(|_| speed.loaded).map_or(indexed, |prospect| prospect.cached);
        let unchanged = replica.backend.cache.templates.unchanged_part(&self.request.prompt);
        let cached = cached.min(self.sizes.prompt_tokens(unchanged));
        let own = speed.prefill_time(self.prompt - cached, cached);
        let load_factor = load.factor + speed.context_cost.added_load(1, self.prompt);
        let reply = rates.decode * self.expected_output * load_factor * (1.0 + load.prefill_duty);
        let mut room = self.room(&snapshot, own + reply);
        let is_paced = pacing::must_wait(self, &snapshot, own);
        let key = replica.backend.key();
        room.full |= is_paced
            || self.ahead.left_to_peers.contains(&key)
            || (prospect.is_some() && self.ahead.reserved == Some(key));
        let backlog =
            load.backlog_pace * load.backlog + own * if is_paced { self.queued_ahead } else { 0.0 };
        let wait = backlog.max(room.wait.unwrap_or_default()) + load.overdue;
        let restore = prospect.map_or(Millis::ZERO, |it| it.restore);
        let first_token = wait
            + speed.cold_load
            + rates.fixed
            + restore
            + own
            + rates.decode * Tokens(load_factor);
        let mut drawbacks = self.drawbacks(index, &snapshot);
        let is_owed = self.request.is_batch() && snapshot.batch.is_owed;
        drawbacks.serious.thrashing = self.may_be_held()
            && prospect.is_some_and(|it| {
                let may_go = (is_owed && !it.has_batch) || (it.can_rebuild && !self.ahead.has_held);
                it.must_rebuild && !may_go
            });
        let has_route = self.has_route(&snapshot);
        drawbacks.minor.lacks_route = !has_route && cached - self.shared < FEW;
        Ok(Estimate {
            replica,
            index,
            drawbacks,
            snapshot,
            full: room.full,
            crowded: room.wait.is_some(),
            has_route,
            cached,
            prospect,
            forecast: Forecast { wait, first_token, reply },
            price: Price::default(),
        })
    }

    fn may_be_held(&self) -> bool {
        !self.tried.is_retry && self.tried.held_until.is_some_and(|until| self.now < until)
    }

    fn has_route(&self, snapshot: &Snapshot) -> bool {
        !self.rights.without_route().is_some_and(|need| snapshot.needs.has(need))
    }

    fn fits_somewhere(&self) -> bool {
        self.replicas.all.iter().any(|replica| self.fits(replica))
    }

    pub(super) fn check(&self, replica: &Replica, snapshot: &Snapshot) -> Result<(), Exclusion> {
        let (rights, tried, setup) = (self.rights, self.tried, &snapshot.setup);
        let digests = tried.digest.as_ref().zip(replica.digest.as_ref());
        // A client that names a model knows where its prompt goes, but a fallback is our choice.
        let needs_leave = setup.marked_paid || (setup.paid && tried.is_fallback);
        let is_out = !snapshot.condition.can_serve() && !snapshot.due_a_trial;
        let is_served =
            rights.includes_engine(setup.engine, setup.api_style, self.has_route(snapshot));
        let exclusions = [
            (needs_leave && !rights.may_use_paid(), Exclusion::PaidNotAllowed),
            (!rights.includes(&replica.backend), Exclusion::AnotherIsRequired),
            (!is_served, Exclusion::RouteNotServed),
            (setup.drained && !rights.is_pinned(), Exclusion::Drained),
            (setup.down && !rights.is_pinned(), Exclusion::MarkedDown),
            (tried.never.iter().any(|one| one.is(&replica.backend)), Exclusion::AlreadyTried),
            (digests.is_some_and(|(a, b)| a != b), Exclusion::OtherBuild),
            (tried.resuming && replica.cannot_continue, Exclusion::CannotContinue),
            (tried.used_last_resort && !snapshot.condition.may_answer(), Exclusion::Unhealthy),
            (tried.comparing && !snapshot.condition.can_serve(), Exclusion::Unhealthy),
            (tried.has_fallback && is_out, Exclusion::Unhealthy),
            (snapshot.load.at_rate_limit, Exclusion::AtRateLimit),
            (tried.comparing && setup.paid, Exclusion::Paid),
            (tried.is_retry && !self.fits(replica) && self.fits_somewhere(), Exclusion::TooSmall),
        ];
        exclusions.into_iter().find(|(applies, _)| *applies).map_or(Ok(()), |(_, why)| Err(why))
    }

    fn drawbacks(&self, index: usize, snapshot: &Snapshot) -> Drawbacks {
        let replica = &self.replicas.all[index];
        let (failed, condition) = (self.tried.just_failed.as_deref(), snapshot.condition);
        let resting = failed.is_some() && condition == Fitness::Failing && !snapshot.due_a_trial;
        let usable = condition.can_serve() || snapshot.due_a_trial || resting;
        let reliability =
            if self.tried.is_retry { snapshot.reliability } else { Reliability::Served };
        Drawbacks {
            serious: Serious {
                condition: if usable { Fitness::Up } else { condition },
                just_failed: failed.is_some_and(|failed| failed.is(&replica.backend)),
                resting,
                too_small: !self.fits(replica),
                blocked: false,
                off_side: self.replicas.canaries.is_off_side(index, self.canary),
                kept_in_reserve: snapshot.setup.backup && self.request.is_batch(),
                thrashing: false,
            },
            minor: Minor {
                silent: snapshot.is_silent,
                loses_replies: false,
                unproven: self.tried.is_retry && !condition.can_serve(),
                keeps_failing: reliability == Reliability::FailedVariedRequests,
                says_it_is_full: condition == Fitness::Full,
                backup: snapshot.setup.backup,
                on_failed_host: failed.is_some_and(|b| b.host_hash == replica.backend.host_hash),
                reliability,
                warming_up: snapshot.at_warm_up_limit,
                lacks_route: false,
            },
        }
    }

    /// `service` is how long this request would take once it runs.
    fn room(&self, snapshot: &Snapshot, service: Millis) -> Vacancy {
        let load = &snapshot.load;
        if self.request.work == Work::Opaque {
            return Vacancy { full: load.at_max_conns, wait: load.at_max_conns.then_some(service) };
        }
        let at_a_limit = load.at_max_conns || self.lacks_memory(snapshot);
        let beyond_slots = load.slots.and_then(|slots| slots.wanted.checked_sub(slots.count));
        if !at_a_limit && beyond_slots.is_none() {
            return Vacancy { full: false, wait: None };
        }
        let full = at_a_limit || load.slots.is_some_and(|slots| slots.are_exhausted());
        let waiting_there = beyond_slots.unwrap_or(0);
        let competing = load.slots.map_or(load.all_requests, |slots| slots.wanted);
        let running = competing.saturating_sub(waiting_there).max(1) as f64;
        let ahead = waiting_there as f64 + if full { self.queued_ahead } else { 0.0 };
        let wait = (load.mean_time_left.unwrap_or(service) + ahead * service) / running;
        Vacancy { full, wait: Some(wait.max(load.longest_unstarted)) }
    }

    fn lacks_memory(&self, snapshot: &Snapshot) -> bool {
        snapshot.load.requests > 0
            && snapshot.kv_capacity.is_some_and(|capacity| self.memory_needed(snapshot) > capacity)
            && snapshot.reported.kv_usage.is_none_or(|usage| usage > GAUGE_CONFIRMS_FULL)
    }

    /// Whether no backend holds a part of the prompt that is the conversation's own, so that the
    /// request may go anywhere to find something out.
    pub(crate) fn has_no_cache_to_lose(&self) -> bool {
        /// Less than this share of the prompt is not worth keeping.
        const SMALL_SHARE: f64 = 0.1;
        let own = self.sizes.prompt_tokens(self.cache.longest()) - self.shared;
        own < FEW || own < SMALL_SHARE * self.prompt
    }
}
