//! The default strategy: what a request costs itself and the others, in milliseconds.
//!
//! ```text
//! own    = prefill × uncached tokens × (1 + their context / doubling)
//! caused = requests in flight × (2 × own + ½ × expected output × decode × added load)
//!          + 8 × (weight + requests in flight) × own × (share of KV memory in use)²
//! later  = up to 4 × a reply beside the backend's residents, for a long conversation
//!          + (weight + 2 × requests in flight) × (16 × own, if it moves + 3 × what it displaces)
//! cost   = weight × (fixed + wait + restore + own) + reply + caused + later + cold load + the paper's penalties
//! ```
//!
//! One slope, as in the paper, cannot fit an LLM: a prompt token costs a few hundred times less
//! than an output token, `max_tokens` says little about the reply, and all users of one system
//! prompt share its opening.
//!
//! The cheapest backend wins, but for two exceptions, which take only a request that has no cache to
//! lose: now and then a backend that gets no work is measured, and a session prefers its home, which
//! is the same on every gateway. While gateways take turns, the home is preferred whatever is cached.
//!
//! The constants were tuned in virtual time on the workloads of `dio bench`, unless they say more.
//!
//! The example in docs/routing.md has a fixed time of 5 ms, the guessed doublings and KV memory
//! for 200,000 tokens. A has 13,000 tokens of context in flight, and has spent a tenth of its time
//! on prompts. The request adds (6,000 + 1,000) / 160,000 = 0.044 to the load. So on A:
//!
//! ```text
//! own    = 0.1 × 1,000 × (1 + 5,500 / 40,000)                              =   114
//! load   = 1 + (13,000 + 3 × 1,000) / 160,000 + 0.044                      = 1.144
//! reply  = 200 × 20 × load × 1.1                                           = 5,033
//! caused = 3 × (2 × own + ½ × 200 × 20 × 0.044) + 8 × 7 × own × 0.095²     = 1,002
//! ```

use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;

use super::hashing::rendezvous_rank;
use super::penalties::Penalties;
use super::{Ranking, Reason, Selection, lowest, sample, with_room};
use crate::config::Ablation;
use crate::model::{Millis, Tokens, Work};
use crate::routing::cache::{Affinity, Prospect, Turn};
use crate::routing::mean::Mean;
use crate::routing::pricing::estimate::Estimate;
use crate::routing::pricing::input::PricingInput;
use crate::routing::pricing::phased_memory::REQUESTS_PER_MEASUREMENT;
use crate::routing::pricing::price::{Price, Terms};

/// A backend that was never tried looks a little better than the median, so that it is tried.
const UNTRIED_DISCOUNT: f64 = 0.9;
/// A request that is stalled stays longer, and so meets more stalls and slows others for longer.
const STALL_WEIGHT: f64 = 2.0;
/// The share of a new reply for which the requests now in flight are still there.
const OVERLAP: f64 = 0.5;
/// When memory is tight, a token written evicts one that another conversation must compute again.
const EVICTION_WEIGHT: f64 = 8.0;
/// Memory that is asked for beyond this share of the cache costs no more.
const HIGHEST_PRESSURE: f64 = 1.5;
/// Once our own requests take this share of KV memory, the eviction term prices a full cache.
const MEMORY_IS_OURS: f64 = 0.5;

/// A conversation is placed for at most this many turns, since the load beyond them is unknown.
const TURNS_AHEAD: f64 = 4.0;
/// The residents slow it down, and it slows them as much.
const NEIGHBOUR_WEIGHT: f64 = 2.0;
/// What a move gains rests on a moment's load, and tempts the next turn to move back.
const MOVE_WEIGHT: f64 = 16.0;
/// A displaced resident displaces another when it returns.
const DISPLACEMENT_WEIGHT: f64 = 3.0;

/// A backend unused for this long may have become faster, so it is measured again.
const MEASURE_AFTER: Millis = Millis::seconds(20.0);
/// One that was never used has only a guessed speed, so one request in so many may measure it.
const REQUESTS_PER_FIRST_TRY: u64 = 20;

/// A session goes to its home unless that costs this much more.
const HOME_MARGIN: f64 = 1.03;
/// The same when other gateways take turns with this one, and only a common rule keeps a cache.
const SHARED_HOME_MARGIN: f64 = 2.5;
/// Other gateways take turns with this one if more than this share of conversations arrives
/// midway, over about so many, and the engines run this share more requests than ours.
const UNSEEN_SHARE_WHEN_SHARED: f64 = 0.03;
const UNSEEN_MEMORY: u32 = 64;
const OTHERS_SHARE_WHEN_SHARED: f64 = 0.1;

pub(super) struct Phased;

impl Ranking for Phased {
    fn affinity(&self) -> Affinity {
        Affinity::Prefixes
    }

    fn price(&self, input: &PricingInput<'_>, estimate: &Estimate<'_>) -> Price {
        let (terms, snapshot) = (terms(input, estimate), &estimate.snapshot);
        let kv_is_priced =
            snapshot.kv_capacity.is_some_and(|all| snapshot.load.memory > all * MEMORY_IS_OURS);
        // A gauge lags, and must not drive a resident away from its context.
        let is_home = estimate.prospect.is_some_and(|prospect| prospect.is_home);
        let size = input.prompt + input.expected_output;
        let is_worth_a_try = !snapshot.speed.measured && snapshot.speed.loaded;
        Price {
            terms,
            score: terms.total_ms.0 * if is_worth_a_try { UNTRIED_DISCOUNT } else { 1.0 },
            counts_requests: false,
            blocked: penalties(input, estimate).block(size, kv_is_priced || is_home),
            predicted: estimate.forecast.total(),
        }
    }

    fn choose(
        &self,
        input: &PricingInput<'_>,
        options: &[Estimate<'_>],
        rng: &mut Rng,
    ) -> Option<Selection> {
        if input.request.work == Work::Opaque {
            return Some(Reason::FewestInFlight.of(lowest(with_room(options), rng)?));
        }
        let best = lowest(options.iter().enumerate(), rng)?;
        let exception = match input.tried.is_retry {
            true => None,
            false => to_measure(input, options, best).or_else(|| home(input, options, best)),
        };
        let exception = exception.filter(|choice| choice.option != best);
        Some(exception.unwrap_or(Reason::LowestCost.of(best)))
    }

    fn chosen(&self, input: &PricingInput<'_>, _: &[Estimate<'_>], choice: Selection) {
        if input.request.work == Work::Opaque {
            return;
        }
        let memory = &input.profile.phased;
        match choice.reason {
            Reason::Measurement => memory.requests_since_measurement.store(0, Relaxed),
            _ => _ = memory.requests_since_measurement.fetch_add(1, Relaxed),
        }
        if !input.tried.is_retry {
            count_unseen(input, &mut memory.unseen_conversations.lock());
        }
    }

    fn sample(&self, input: &PricingInput<'_>, rng: &mut Rng) -> Option<Vec<usize>> {
        sample::draw(input, rng)
    }
}

pub(super) fn terms(input: &PricingInput<'_>, estimate: &Estimate<'_>) -> Terms {
    let (settings, snapshot) = (input.settings, &estimate.snapshot);
    let (rates, weight) = (snapshot.speed.rates, settings.first_token_weight);
    let uncharged_bytes = input.cache.uncharged_bytes(&estimate.replica.backend.cache);
    let uncharged = Tokens(uncharged_bytes / input.sizes.prompt_bytes_per_token.value);
    let charged = match settings.ablation {
        Ablation::NoCache => input.prompt,
        _ => input.prompt - estimate.cached - uncharged,
    };
    let own = snapshot.speed.prefill_time(charged, input.prompt - charged);
    let others = snapshot.reported.others;
    let in_flight = snapshot.load.all_requests as f64 + others;
    let restore = estimate.prospect.map_or(Millis::ZERO, |it| it.restore);
    let first_token_ms = weight * (rates.fixed + restore + own);
    let mut terms = Terms {
        first_token_ms,
        reply_ms: estimate.forecast.reply,
        exec_ms: first_token_ms + estimate.forecast.reply,
        cold_load_ms: snapshot.speed.cold_load,
        // The gauges count only for load that this gateway cannot see for itself.
        ..penalties(input, estimate).terms(others / in_flight.max(1.0))
    };
    if settings.ablation != Ablation::NoQueue {
        let slowdown = rates.decode
            * input.expected_output
            * snapshot.speed.context_cost.added_load(1, input.prompt);
        let delays = in_flight * (STALL_WEIGHT * own + OVERLAP * slowdown);
        let pressure = snapshot.kv_capacity.map_or(0.0, |all| input.memory_needed(snapshot) / all);
        let evictions =
            EVICTION_WEIGHT * (weight + in_flight) * own * pressure.min(HIGHEST_PRESSURE).powi(2);
        terms.wait_ms = weight * estimate.forecast.wait;
        terms.caused_ms = delays + evictions;
        if let Some((turn, prospect)) = input.tried.turn.as_ref().zip(estimate.prospect) {
            let stall = weight + STALL_WEIGHT * in_flight;
            terms.later_ms = later_turns(input, estimate, turn, prospect, own, stall);
        }
    }
    terms.summed()
}

/// What the choice costs after this turn. `stall` weighs a millisecond of prefill on the backend.
fn later_turns(
    input: &PricingInput<'_>,
    estimate: &Estimate<'_>,
    turn: &Turn,
    prospect: Prospect,
    own: Millis,
    stall: f64,
) -> Millis {
    let speed = &estimate.snapshot.speed;
    let is_move = turn.last.is_some_and(|last| last.backend != estimate.replica.backend.number());
    let moved = if is_move { MOVE_WEIGHT * own } else { Millis::ZERO };
    let turns = (turn.goes_on / (1.0 - turn.goes_on)).min(TURNS_AHEAD);
    let context = input.prompt + NEIGHBOUR_WEIGHT * prospect.neighbours;
    let reply = speed.rates.decode
        * input.expected_output
        * (1.0 + speed.context_cost.added_load(1, context));
    turns * reply + stall * (moved + DISPLACEMENT_WEIGHT * prospect.displaced)
}

/// Unlike the paper, this does not take KV use for VRAM use, which would charge it twice.
fn penalties<'a>(input: &'a PricingInput<'a>, estimate: &'a Estimate<'a>) -> Penalties<'a> {
    let snapshot = &estimate.snapshot;
    Penalties { input, snapshot, free_vram_mb: snapshot.free_vram_mb }
}

/// A backend that looks expensive gets no work, and so would never show that it is not.
fn to_measure(
    input: &PricingInput<'_>,
    options: &[Estimate<'_>],
    best: usize,
) -> Option<Selection> {
    if !input.has_no_cache_to_lose() {
        return None;
    }
    let requests = input.profile.phased.requests_since_measurement.load(Relaxed);
    let unused_for = |option: &Estimate<'_>| option.snapshot.speed.unused_for;
    let is_due = |option: &Estimate<'_>| {
        let is_stale = requests >= REQUESTS_PER_MEASUREMENT && unused_for(option) > MEASURE_AFTER;
        match unused_for(option) < Millis::FOREVER {
            true => option.snapshot.speed.measure_again || is_stale,
            false => requests >= REQUESTS_PER_FIRST_TRY && input.profile.is_measured(),
        }
    };
    // No speed makes up for a policy's term that outweighs the best backend's whole cost.
    let could_win =
        |option: &Estimate<'_>| option.price.terms.custom_ms <= options[best].price.terms.total_ms;
    with_room(options)
        .filter(|&(index, option)| index != best && !option.crowded && is_due(option))
        .filter(|(_, option)| option.may_be_tested() && could_win(option))
        .max_by(|(_, a), (_, b)| unused_for(a).0.total_cmp(&unused_for(b).0))
        .map(|(index, _)| Reason::Measurement.of(index))
}

/// The session's home, if going there is worth its cost.
fn home(input: &PricingInput<'_>, options: &[Estimate<'_>], best: usize) -> Option<Selection> {
    let (request, best_score) = (input.request, options[best].price.score);
    if request.session == 0 {
        return None;
    }
    let rank = |(_, option): &(usize, &Estimate<'_>)| {
        rendezvous_rank(request.session, option.replica.backend.address_hash)
    };
    if other_gateways_take_turns(input, options) {
        let near =
            with_room(options).filter(|(_, o)| o.price.score <= best_score * SHARED_HOME_MARGIN);
        return near.max_by_key(rank).map(|(index, _)| Reason::SessionHome.of(index));
    }
    if !input.has_no_cache_to_lose() {
        return None;
    }
    let (index, home) = options.iter().enumerate().max_by_key(rank)?;
    // A conversation that began through another gateway is probably cached at its home.
    let probably_saved =
        if request.prompt.mid_conversation { home.price.terms.first_token_ms.0 } else { 0.0 };
    let is_near = home.price.score - probably_saved <= best_score * HOME_MARGIN;
    (is_near && !home.full).then(|| Reason::SessionHome.of(index))
}

fn other_gateways_take_turns(input: &PricingInput<'_>, options: &[Estimate<'_>]) -> bool {
    let others: f64 = options.iter().map(|option| option.snapshot.reported.others).sum();
    let ours: usize = options.iter().map(|option| option.snapshot.load.all_requests).sum();
    let mut unseen = *input.profile.phased.unseen_conversations.lock();
    count_unseen(input, &mut unseen);
    unseen.value > UNSEEN_SHARE_WHEN_SHARED && others > OTHERS_SHARE_WHEN_SHARED * ours as f64
}

fn count_unseen(input: &PricingInput<'_>, unseen: &mut Mean) {
    if input.request.prompt.mid_conversation {
        unseen.add(f64::from(input.has_no_cache_to_lose()), UNSEEN_MEMORY);
    }
}
