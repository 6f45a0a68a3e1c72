//! What a request would cost on one backend, in milliseconds.
//!
//! ```text
//! own    = prefill × uncached tokens
//! wait   = prefill work already there, or the time until a slot frees
//! reply  = expected output × decode × load with this request × (1 + share of time in prefill)
//! caused = requests in flight × (2 × own + ½ × expected output × decode × added load)
//!          + 8 × (weight + requests in flight) × own × (share of KV memory in use)²
//! phased = weight × (fixed + wait + own) + reply + caused + cold load + the paper's penalties
//! paper  = wait + ŷ + penalties − bonuses
//! ```

use serde::Serialize;

use super::backend::{State, added_load};
use super::health::Condition;
use super::learner::Rates;
use super::models::{Seat, Sizes};
use super::paper::{fast_share, token_feature};
use super::prefix::Matches;
use super::{Limits, Ms, Request, Work};
use crate::config::{Ablation, Settings, Strategy, Tier};

/// A backend that was never tried looks a little better than the median, so that it is tried.
const UNTRIED_DISCOUNT: f64 = 0.9;
/// A request that is stalled stays longer, and so meets more stalls and slows others for longer.
const STALL_WEIGHT: f64 = 2.0;
/// The share of a new reply for which the requests now in flight are still there.
const OVERLAP: f64 = 0.5;
/// When memory is tight, a token written evicts one that another conversation must compute again.
const EVICTION_WEIGHT: f64 = 8.0;

/// The parts of a cost, under DIO's field names where it has them. They add up to `total_ms`,
/// with `cache_bonus_ms` subtracted.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct Terms {
    pub(crate) wait_ms: Ms,
    /// Under `phased`, `first_token_ms` and `reply_ms` together.
    pub(crate) exec_ms: Ms,
    pub(crate) caused_ms: Ms,
    pub(crate) cold_load_ms: Ms,
    pub(crate) tier_cost_ms: Ms,
    pub(crate) vram_cost_ms: Ms,
    pub(crate) engine_kv_cost_ms: Ms,
    pub(crate) engine_queue_cost_ms: Ms,
    pub(crate) custom_ms: Ms,
    pub(crate) cache_bonus_ms: Ms,
    pub(crate) total_ms: Ms,

    pub(crate) first_token_ms: Ms,
    pub(crate) reply_ms: Ms,
    pub(crate) engine_prefix_bonus_ms: Ms,
    pub(crate) bonus_clamped_ms: Ms,
}

impl Terms {
    fn summed(mut self) -> Self {
        let work = self.wait_ms + self.exec_ms + self.caused_ms + self.cold_load_ms;
        let engine = self.engine_kv_cost_ms + self.engine_queue_cost_ms;
        self.total_ms =
            (work + engine + self.tier_cost_ms + self.vram_cost_ms - self.cache_bonus_ms).max(0.0);
        self
    }
}

/// What is expected to happen, with no weights.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Forecast {
    pub(crate) wait: Ms,
    /// Includes `wait`.
    pub(crate) first_token: Ms,
    pub(crate) reply: Ms,
}

impl Forecast {
    pub(crate) fn total(&self) -> Ms {
        self.first_token + self.reply
    }
}

/// Reasons to prefer any other backend, weightiest first. Each is ignored if all have it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Standing {
    /// `Up` for any backend that can serve.
    pub(super) condition: Condition,
    pub(super) just_failed: bool,
    /// Out for failures, which may be over: a better bet for a re-send than the one that just failed.
    pub(super) resting: bool,
    pub(super) too_small: bool,
    pub(super) blocked: bool,
    /// The rest only count among backends with room.
    pub(super) refusing: bool,
    pub(super) backup: bool,
    pub(super) same_host: bool,
    pub(super) overtaxed: bool,
}

impl Standing {
    pub(super) fn firm(self) -> Self {
        Self { refusing: false, backup: false, same_host: false, overtaxed: false, ..self }
    }

    pub(super) fn reason(self) -> Option<&'static str> {
        let reasons = [
            (self.condition != Condition::Up, self.condition.name()),
            (self.just_failed, "just failed this request"),
            (self.resting, Condition::Failing.name()),
            (self.too_small, "context too small"),
            (self.blocked, "blocked by tier or memory"),
            (self.refusing, "full"),
            (self.backup, "backup"),
            (self.same_host, "on the host that just failed"),
            (self.overtaxed, "warming up"),
        ];
        reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
    }
}

pub(super) struct Bid {
    pub(super) seat: usize,
    pub(super) standing: Standing,
    /// The request would have to wait in the gateway.
    pub(super) full: bool,
    /// The request would wait for a slot in the engine.
    pub(super) crowded: bool,
    pub(super) on_trial: bool,
    pub(super) retest: bool,
    pub(super) unheard_for: Ms,
    pub(super) in_flight: usize,
    /// Requests there that are not this gateway's.
    pub(super) others: f64,
    pub(super) weight: u32,
    pub(super) depth: usize,
    pub(super) cached_tokens: f64,
    pub(super) queued_tokens: f64,
    pub(super) rates: Rates,
    pub(super) forecast: Forecast,
    pub(super) terms: Terms,
    /// The lowest wins.
    pub(super) score: f64,
}

/// One request's question to every backend.
pub(super) struct Auction<'a> {
    pub(super) request: &'a Request,
    pub(super) limits: &'a Limits,
    pub(super) settings: &'a Settings,
    pub(super) sizes: Sizes,
    pub(super) matches: Matches,
    pub(super) prompt_tokens: f64,
    pub(super) shared_tokens: f64,
    pub(super) output_tokens: f64,
    /// The slot of the backend that last saw this prompt's opening.
    pub(super) opening_owner: Option<usize>,
    /// Requests ahead in the gateway's queue, per backend.
    pub(super) queued_ahead: f64,
    pub(super) now: Ms,
}

impl Auction<'_> {
    /// An error says why the backend cannot be used at all.
    pub(super) fn bid(&self, index: usize, seat: &Seat) -> Result<Bid, &'static str> {
        let Self { request, limits, settings, now, .. } = *self;
        let backend = &seat.backend;
        let state = backend.state.lock();
        self.check(seat, &state)?;
        let lane = &state.lanes[seat.lane];
        let rates = lane.learner.rates(fast_share(settings));
        let depth = self.matches.depth(&backend.cache);
        let cached_tokens =
            if lane.loaded { self.sizes.tokens_before(&request.prompt.blocks, depth) } else { 0.0 };
        let queued_tokens = state.prefill.backlog(rates.prefill, now);

        let own = rates.prefill * (self.prompt_tokens - cached_tokens).max(0.0);
        let load = state.load() + added_load(1, self.prompt_tokens);
        let stalls = state.prefill.duty(rates.prefill, now);
        let reply = self.output_tokens * rates.decode * load * (1.0 + stalls);
        let (full, slot_wait) = self.wait_for_room(&state, seat.lane, own + reply);
        let pace = state.prefill.pace(rates.prefill, now);
        let wait = (queued_tokens * pace).max(slot_wait.unwrap_or(0.0)) + state.overdue;
        let cold_load = if lane.loaded || lane.in_flight > 0 { 0.0 } else { lane.cold_load.value };
        let first_token = wait + cold_load + rates.fixed + own + rates.decode * load;

        let condition = state.health.condition(now);
        let on_trial = state.health.is_due_a_trial(now) && state.in_flight == 0;
        let failed = limits.failed.as_deref();
        let resting = failed.is_some() && condition == Condition::Failing && !on_trial;
        let mut bid = Bid {
            seat: index,
            standing: Standing {
                condition: if condition.can_serve() || on_trial || resting {
                    Condition::Up
                } else {
                    condition
                },
                just_failed: failed.is_some_and(|failed| std::ptr::eq(failed, &**backend)),
                resting,
                too_small: seat.context.is_some_and(|context| self.prompt_tokens >= context as f64),
                blocked: self.is_blocked(&state),
                refusing: condition == Condition::Full,
                backup: state.spec().backup,
                same_host: failed.is_some_and(|failed| failed.host_hash == backend.host_hash),
                overtaxed: state.health.is_overtaxed(state.in_flight, now),
            },
            full,
            crowded: slot_wait.is_some(),
            on_trial,
            retest: lane.retest,
            unheard_for: if lane.in_flight == 0 { now - lane.dispatched_at } else { 0.0 },
            in_flight: state.in_flight + state.foreign,
            others: state.fresh_scrape(settings, now).map_or(0.0, |scrape| scrape.others),
            weight: state.spec().weight.max(1),
            depth,
            cached_tokens,
            queued_tokens,
            rates,
            forecast: Forecast { wait, first_token, reply },
            terms: Terms::default(),
            score: 0.0,
        };
        bid.terms = match settings.strategy {
            Strategy::Nlms | Strategy::Rls | Strategy::Static => {
                self.paper_terms(&state, seat, &bid)
            }
            Strategy::Ewma => self.ewma_terms(lane.paper.ewma, bid.in_flight),
            _ => self.phased_terms(&state, &bid, cold_load),
        };
        bid.score = match settings.strategy {
            Strategy::Ewma if lane.paper.ewma.is_none() => bid.in_flight as f64 - 1e12,
            Strategy::LeastLoaded => bid.in_flight as f64 / f64::from(bid.weight),
            _ if request.work == Work::Opaque => bid.in_flight as f64 / f64::from(bid.weight),
            Strategy::Phased if lane.learner.samples == 0 => bid.terms.total_ms * UNTRIED_DISCOUNT,
            _ => bid.terms.total_ms,
        };
        Ok(bid)
    }

    fn check(&self, seat: &Seat, state: &State) -> Result<(), &'static str> {
        let limits = self.limits;
        if limits.only.as_ref().is_some_and(|id| **id != *seat.backend.id) {
            Err("the request belongs to another backend")
        } else if !limits.kinds.contains(state.engine, state.spec().api_style) {
            Err(UNSUPPORTED)
        } else if state.is_withdrawn() && limits.only.is_none() {
            Err(if state.drained { "drained" } else { "marked down" })
        } else if limits.never.iter().any(|tried| std::sync::Arc::ptr_eq(tried, &seat.backend)) {
            Err("already tried")
        } else if limits.digest.as_deref().zip(seat.digest.as_deref()).is_some_and(|(a, b)| a != b)
        {
            Err("another build of the model")
        } else if limits.resuming && seat.cannot_continue {
            Err("its model cannot continue a reply")
        } else if limits.used_last_resort && !state.health.condition(self.now).may_answer() {
            Err("unhealthy")
        } else {
            Ok(())
        }
    }

    /// Whether the backend is full, and the wait until enough replies end there, if there is one.
    fn wait_for_room(&self, state: &State, lane: usize, service: Ms) -> (bool, Option<Ms>) {
        let at_max_conns = state.is_at_max_conns();
        if self.request.work == Work::Opaque {
            return (at_max_conns, at_max_conns.then_some(service));
        }
        let (slots, busy) = state.slots(lane, self.now);
        let out_of_memory = self.lacks_memory(state);
        let excess = slots.and_then(|slots| busy.checked_sub(slots.count));
        if !at_max_conns && !out_of_memory && excess.is_none() {
            return (false, None);
        }
        let full = at_max_conns || out_of_memory || state.is_out_of_slots(lane, self.now);
        let excess = excess.unwrap_or(0);
        let running = busy.saturating_sub(excess).max(1) as f64;
        // A reply that has outlived its forecast is likely to go on for a while yet.
        let left = |load: &super::backend::Load| {
            (load.ends_at - self.now).max(0.3 * (load.ends_at - load.sent_at))
        };
        let mean_left = match state.in_flight {
            1..=8 => state.loads().map(left).sum::<Ms>() / state.in_flight as f64,
            _ => service,
        };
        let ahead = excess as f64 + if full { self.queued_ahead } else { 0.0 };
        (full, Some(((mean_left + ahead * service) / running).max(state.oldest_unstarted)))
    }

    fn memory_needed(&self, state: &State) -> f64 {
        state.memory_tokens + self.prompt_tokens - self.shared_tokens
    }

    fn lacks_memory(&self, state: &State) -> bool {
        let usage = || state.fresh_scrape(self.settings, self.now)?.gauges.kv_usage;
        // Our count misses what the engine shares between requests, so its gauge has a veto.
        state.in_flight > 0
            && state.kv_capacity.is_some_and(|capacity| self.memory_needed(state) > capacity)
            && usage().is_none_or(|usage| usage > 0.7)
    }

    fn phased_terms(&self, state: &State, bid: &Bid, cold_load_ms: Ms) -> Terms {
        let (settings, rates) = (self.settings, bid.rates);
        let uncached = match settings.ablation {
            Ablation::NoCache => self.prompt_tokens,
            _ => {
                self.prompt_tokens
                    - bid.cached_tokens
                    - self.sizes.prompt_tokens(self.matches.excused_bytes(bid.depth))
            }
        };
        let own = rates.prefill * uncached.max(0.0);
        // The gauges count only for load that this gateway cannot see for itself.
        let others = bid.others;
        let in_flight = bid.in_flight as f64 + others;
        let slowdown = self.output_tokens * rates.decode * added_load(1, self.prompt_tokens);
        let delays = in_flight * (STALL_WEIGHT * own + OVERLAP * slowdown);
        let pressure =
            state.kv_capacity.map_or(0.0, |all| self.memory_needed(state) / all).min(1.5);
        let evictions =
            EVICTION_WEIGHT * (settings.first_token_weight + in_flight) * own * pressure.powi(2);
        let queueing = f64::from(settings.ablation != Ablation::NoQueue);
        let first_token_ms = settings.first_token_weight * (rates.fixed + own);
        Terms {
            wait_ms: queueing * settings.first_token_weight * bid.forecast.wait,
            first_token_ms,
            reply_ms: bid.forecast.reply,
            exec_ms: first_token_ms + bid.forecast.reply,
            caused_ms: queueing * (delays + evictions),
            cold_load_ms,
            ..self.penalties(state, others / in_flight.max(1.0))
        }
        .summed()
    }

    fn paper_terms(&self, state: &State, seat: &Seat, bid: &Bid) -> Terms {
        let settings = self.settings;
        let paper = &state.lanes[seat.lane].paper;
        let exec_ms = paper.predict(token_feature(self.request, settings), settings);
        let wait_ms = match settings.ablation {
            Ablation::NoQueue => 0.0,
            _ => bid.in_flight as f64 / self.batch_size() * paper.average.unwrap_or(exec_ms),
        };
        let owns_opening = self.opening_owner == Some(seat.backend.cache.slot());
        let hit_rate = state.fresh_scrape(settings, self.now).map_or(0.0, |scrape| scrape.hit_rate);
        let caching = f64::from(settings.ablation != Ablation::NoCache);
        let prefix_bonus = caching * settings.engine_prefix_hit_bonus_ms * hit_rate;
        let bonus = caching * f64::from(owns_opening) * settings.cache_bonus_ms + prefix_bonus;
        let applied = bonus.min(wait_ms + exec_ms);
        Terms {
            wait_ms,
            exec_ms,
            cache_bonus_ms: applied,
            engine_prefix_bonus_ms: if bonus > 0.0 { prefix_bonus * applied / bonus } else { 0.0 },
            bonus_clamped_ms: bonus - applied,
            ..self.penalties(state, 1.0)
        }
        .summed()
    }

    fn ewma_terms(&self, mean: Option<Ms>, in_flight: usize) -> Terms {
        let exec_ms = mean.unwrap_or(5000.0);
        Terms {
            exec_ms,
            wait_ms: exec_ms * in_flight as f64 / self.batch_size(),
            ..Terms::default()
        }
        .summed()
    }

    fn batch_size(&self) -> f64 {
        if self.settings.batch_size > 0.0 { self.settings.batch_size } else { 8.0 }
    }

    /// The paper's tier, VRAM, KV and queue terms. `share` scales the two that come from gauges.
    fn penalties(&self, state: &State, share: f64) -> Terms {
        let settings = self.settings;
        let gauges = state.fresh_scrape(settings, self.now).map(|scrape| &scrape.gauges);
        let mismatched = self.request.tier == Some(Tier::Small)
            && state.spec().tier == Tier::Large
            && settings.ablation != Ablation::NoTier;
        let free = self.free_vram(state);
        let tight = free < settings.vram_soft_limit_mb && settings.ablation != Ablation::NoVram;
        let used = (1.0 - free / state.spec().total_vram_mb.max(1.0)).max(0.0);
        Terms {
            tier_cost_ms: f64::from(mismatched) * settings.tier_mismatch_ms,
            vram_cost_ms: f64::from(tight) * 1000.0 * used,
            engine_kv_cost_ms: share
                * settings.kv_cache_cost_ms
                * gauges.and_then(|g| g.kv_usage).unwrap_or(0.0),
            engine_queue_cost_ms: share
                * settings.engine_queue_cost_ms
                * gauges.and_then(|g| g.waiting).unwrap_or(0.0),
            ..Terms::default()
        }
    }

    /// The paper takes KV use for VRAM use. `phased` does not, as that charges it twice.
    fn free_vram(&self, state: &State) -> f64 {
        match self.kv_usage(state) {
            Some(usage) if self.settings.strategy != Strategy::Phased => {
                state.free_vram_mb.min(state.spec().total_vram_mb * (1.0 - usage))
            }
            _ => state.free_vram_mb,
        }
    }

    fn kv_usage(&self, state: &State) -> Option<f64> {
        state.fresh_scrape(self.settings, self.now)?.gauges.kv_usage
    }

    fn is_blocked(&self, state: &State) -> bool {
        let settings = self.settings;
        let tokens = match settings.strategy {
            Strategy::Phased => self.prompt_tokens + self.output_tokens,
            Strategy::Nlms | Strategy::Rls | Strategy::Static => {
                token_feature(self.request, settings)
            }
            _ => return false,
        };
        let free = self.free_vram(state);
        // `phased` prices a full cache, where it knows the size and the load is its own.
        let counts_memory = settings.strategy == Strategy::Phased
            && state.kv_capacity.is_some_and(|all| state.memory_tokens > all / 2.0);
        let short_of_memory = (free > 0.0 && free < settings.vram_hard_limit_mb && tokens > 1000.0)
            || (self.kv_usage(state).is_some_and(|usage| usage > 0.95)
                && tokens > 500.0
                && !counts_memory);
        let too_weak = self.request.tier == Some(Tier::Large) && state.spec().tier != Tier::Large;
        (short_of_memory && !matches!(settings.ablation, Ablation::NoVram | Ablation::NoVramHard))
            || (too_weak && settings.ablation != Ablation::NoTier)
    }
}

pub(super) const UNSUPPORTED: &str = "its engine does not serve this route";
