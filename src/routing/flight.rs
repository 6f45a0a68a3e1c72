//! One attempt on one backend. It owns the in-flight count, and reports what it sees.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::backend::{Load, State};
use super::cost::{Auction, Bid, Forecast};
use super::health::Condition;
use super::learner::Rates;
use super::ledger::Sample;
use super::models::Seat;
use super::paper::{fast_share, token_feature};
use super::select::RETEST;
use super::{Member, Ms, Pool, Request, Router, Work, ms};
use crate::config::{Engine, Settings, SloTarget, Strategy};

const TOKENS_PER_OBSERVATION: f64 = 32.0;
/// A stream shows the backend that it is alive at least this often.
const HEARTBEAT: Ms = 250.0;
/// A request that says nothing for this many times its forecast is overdue.
const PATIENCE: f64 = 3.0;
const SIZE_MEMORY: u32 = 64;

pub(crate) struct Flight {
    pub(crate) seat: Seat,
    pub(crate) member: Arc<Member>,
    pub(crate) engine: Engine,
    pub(crate) refuses_usage: bool,
    pub(crate) forecast: Forecast,
    /// The winning cost.
    pub(crate) cost: Ms,
    pub(crate) affinity_hit: bool,
    /// It was picked for want of a healthy backend.
    pub(crate) last_resort: bool,
    /// Time in the gateway's queue.
    pub(crate) queued: Ms,
    request: Arc<Request>,
    pool: Arc<Pool>,
    settings: Arc<Settings>,
    key: usize,
    sent_at: Ms,
    plan: Plan,
    bytes_per_token: f64,
    first_token_at: Option<Ms>,
    output_bytes: usize,
    reported: (Ms, f64),
    observed: Mark,
}

/// What was believed at dispatch.
struct Plan {
    rates: Rates,
    depth: usize,
    cached_tokens: f64,
    uncached_tokens: f64,
    queued_tokens: f64,
    output_tokens: f64,
    load: f64,
    prefill_sent: f64,
    contended: bool,
    crowded: bool,
    cold: bool,
    retest: bool,
    /// The strategy's own prediction of the whole request.
    predicted: Ms,
}

/// Where the last observation of a stream ended.
#[derive(Clone, Copy, Default)]
struct Mark {
    at: Ms,
    tokens: f64,
    prefill_sent: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Usage {
    pub(crate) prompt_tokens: Option<u64>,
    pub(crate) cached_tokens: Option<u64>,
    pub(crate) output_tokens: Option<u64>,
    /// Time spent loading the model, where the engine tells.
    pub(crate) load_ms: Option<Ms>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Ending {
    /// `output_bytes` is the length of the generated text.
    Done {
        usage: Usage,
        output_bytes: usize,
    },
    /// A 4xx: the client's fault, unless only this backend says so.
    Rejected(u16),
    /// A 429 or 503.
    Busy,
    Unreachable(String),
    Failed(String),
    TimedOut(String),
    /// The client left, or the attempt proves nothing.
    Abandoned,
}

impl Flight {
    /// `None` if another thread took the last place meanwhile.
    pub(super) fn launch(
        auction: &Auction<'_>,
        (request, pool, settings): (&Arc<Request>, &Arc<Pool>, &Arc<Settings>),
        seat: &Seat,
        (bid, reason): (&Bid, &'static str),
    ) -> Option<Self> {
        let now = auction.now;
        let mut state = seat.backend.state.lock();
        let learns = request.work != Work::Opaque;
        if state.is_at_max_conns() || (learns && state.is_out_of_slots(seat.lane, now)) {
            return None;
        }
        let uncached_tokens =
            if learns { (auction.prompt_tokens - bid.cached_tokens).max(0.0) } else { 0.0 };
        let queued_tokens = state.prefill.backlog(bid.rates.prefill, now);
        state.prefill.add(uncached_tokens, bid.rates.prefill, now);
        let silent_for = match request.work {
            Work::Opaque => Ms::INFINITY,
            _ if request.stream && !request.tools => bid.forecast.first_token,
            _ => {
                bid.forecast.first_token
                    + longest_reply(request, auction.output_tokens, bid.forecast.reply)
            }
        };
        let contended = state.in_flight > 0;
        let key = state.admit(Load {
            request: request.clone(),
            lane: seat.lane,
            sent_at: now,
            started: false,
            due: now + PATIENCE * silent_for,
            ends_at: now + bid.forecast.total(),
            context_tokens: auction.prompt_tokens,
            memory_tokens: auction.prompt_tokens - auction.shared_tokens,
        });
        let affinity_hit = match settings.strategy {
            Strategy::Nlms | Strategy::Rls | Strategy::Static => {
                auction.opening_owner == Some(seat.backend.cache.slot())
            }
            _ => bid.depth > auction.matches.shared,
        };
        state.health.dispatched(now);
        state.requests += 1;
        state.affinity_hits += u64::from(affinity_hit);
        let lane = &mut state.lanes[seat.lane];
        if learns {
            (lane.dispatched_at, lane.retest) = (now, false);
        }
        let cold = !lane.loaded;
        let predicted = match settings.strategy {
            Strategy::Nlms | Strategy::Rls | Strategy::Static | Strategy::Ewma => bid.terms.exec_ms,
            _ => bid.forecast.total(),
        };
        Some(Self {
            seat: seat.clone(),
            member: state.member.clone(),
            engine: state.engine,
            refuses_usage: state.refuses_usage,
            forecast: bid.forecast,
            cost: bid.terms.total_ms,
            affinity_hit,
            last_resort: bid.standing.condition != Condition::Up,
            queued: 0.0,
            request: request.clone(),
            pool: pool.clone(),
            settings: settings.clone(),
            key,
            sent_at: now,
            plan: Plan {
                rates: bid.rates,
                depth: bid.depth,
                cached_tokens: bid.cached_tokens,
                uncached_tokens,
                queued_tokens,
                output_tokens: auction.output_tokens,
                load: state.load(),
                prefill_sent: state.prefill.sent,
                contended,
                crowded: bid.crowded,
                cold,
                retest: reason == RETEST,
                predicted,
            },
            bytes_per_token: auction.sizes.output_bytes_per_token.value,
            first_token_at: None,
            output_bytes: 0,
            reported: (now, 0.0),
            observed: Mark::default(),
        })
    }

    /// The stream has produced `output_bytes` of text, reasoning and tool calls so far.
    pub(crate) fn progress(&mut self, output_bytes: usize, now: Ms) {
        if output_bytes <= self.output_bytes {
            return;
        }
        self.output_bytes = output_bytes;
        let tokens = output_bytes as f64 / self.bytes_per_token;
        let first = self.first_token_at.is_none();
        let window_full = tokens - self.observed.tokens >= TOKENS_PER_OBSERVATION;
        if !first && !window_full && now - self.reported.0 < HEARTBEAT {
            return;
        }
        let backend = self.seat.backend.clone();
        let mut state = backend.state.lock();
        if first {
            self.first_token(&mut state, now);
            self.observed = Mark { at: now, tokens, prefill_sent: self.plan.prefill_sent };
        } else if window_full {
            self.observe_decode(&mut state, tokens, now);
        }
        let gained = tokens - std::mem::replace(&mut self.reported, (now, tokens)).1;
        let per_token = self.plan.rates.decode * state.load();
        state.context_tokens += gained;
        state.memory_tokens += gained;
        state.overdue = 0.0;
        state.health.progressed(now);
        if let Some(load) = state.load_mut(self.key) {
            load.context_tokens += gained;
            load.memory_tokens += gained;
            load.ends_at = now + (self.plan.output_tokens - tokens).max(0.0) * per_token;
            // A tool parser can hold output back for minutes.
            load.due =
                if self.request.tools { Ms::INFINITY } else { now + 1000.0 + 10.0 * per_token };
        }
    }

    /// The strategy's own prediction of the whole attempt.
    pub(crate) fn predicted(&self) -> Ms {
        self.plan.predicted
    }

    fn is_timed(&self) -> bool {
        !self.request.tools && !self.request.client_slow.load(Relaxed)
    }

    fn first_token(&mut self, state: &mut State, now: Ms) {
        self.first_token_at = Some(now);
        let (plan, elapsed) = (&self.plan, now - self.sent_at);
        if let Some(load) = state.load_mut(self.key) {
            load.started = true;
            state.streaming += 1;
        }
        state.health.answered();
        state.slot_guess.saw_running(state.streaming);
        let own = plan.rates.fixed
            + plan.rates.prefill * plan.uncached_tokens
            + plan.rates.decode * plan.load;
        let computing = own + plan.rates.prefill * plan.queued_tokens;
        // Far too late, and just after another reply ended: it waited for that one's place.
        let waited_for_a_slot = elapsed > PATIENCE * computing + 200.0
            && state.released_at > self.sent_at
            && now - state.released_at < PATIENCE * own + 50.0;
        if waited_for_a_slot && self.is_timed() {
            state.slot_guess.saw_waiting(state.streaming, now);
        }
        if self.request.tools {
            state.prefill.passed(plan.prefill_sent, plan.rates.prefill, now);
        } else {
            state.prefill.reached(plan.prefill_sent, now);
        }
        let lane = &mut state.lanes[self.seat.lane];
        lane.loaded = true;
        if !self.is_timed() {
            return;
        }
        if plan.cold {
            lane.cold_load.add((elapsed - computing).max(0.0), 4);
        } else if !plan.crowded && !waited_for_a_slot {
            lane.learner
                .observe([1.0, plan.uncached_tokens + plan.queued_tokens, plan.load], elapsed);
        }
        if self.settings.slo_target == SloTarget::FirstToken {
            self.feed_admission(elapsed, self.forecast.first_token, now);
        }
    }

    fn feed_admission(&self, elapsed: Ms, predicted: Ms, now: Ms) {
        let settings = &*self.settings;
        let budget = super::admission::Allowance::of(&self.request, &self.pool, settings).budget;
        let predicted = predicted * settings.prediction_scale;
        let mut window = self.pool.window.lock();
        window.latencies.add(self.queued + elapsed, settings, now);
        if budget.is_some_and(|budget| predicted > budget / 10.0) && !self.plan.cold {
            window.ratios.add(elapsed / predicted, settings, now);
        }
    }

    fn observe_decode(&mut self, state: &mut State, tokens: f64, now: Ms) {
        let backlog = state.prefill.backlog(self.plan.rates.prefill, now);
        let prefill_sent = (state.prefill.sent - backlog).max(self.observed.prefill_sent);
        let since = std::mem::replace(&mut self.observed, Mark { at: now, tokens, prefill_sent });
        // Events that arrive in one piece were made at times unknown.
        if self.is_timed() && now > since.at {
            let x =
                [0.0, prefill_sent - since.prefill_sent, (tokens - since.tokens) * state.load()];
            state.lanes[self.seat.lane].learner.observe(x, now - since.at);
        }
    }

    fn succeeded(&mut self, state: &mut State, usage: Usage, output_bytes: usize, now: Ms) {
        let elapsed = now - self.sent_at;
        let output_tokens = match self.request.work {
            Work::Generate => {
                usage.output_tokens.map_or(output_bytes as f64 / self.bytes_per_token, |n| n as f64)
            }
            _ => 0.0,
        };
        self.count_parallel(state);
        if self.first_token_at.is_none() {
            state.health.answered();
            state.prefill.passed(self.plan.prefill_sent, self.plan.rates.prefill, now);
        }
        if self.request.client_slow.load(Relaxed) {
            return;
        }
        let streamed_tokens = self.output_bytes as f64 / self.bytes_per_token;
        if self.first_token_at.is_none() || self.request.tools {
            self.observe_whole(state, usage, output_tokens, now);
        } else if streamed_tokens - self.observed.tokens >= 4.0 {
            self.observe_decode(state, streamed_tokens, now);
        }
        let (plan, settings) = (&self.plan, &*self.settings);
        let lane = &mut state.lanes[self.seat.lane];
        lane.loaded = true;
        lane.paper.observe(
            token_feature(&self.request, settings),
            elapsed,
            plan.contended,
            settings,
        );
        lane.absolute_error.add((plan.predicted - elapsed).abs(), u32::MAX);
        lane.relative_error.add((plan.predicted - elapsed).abs() / elapsed.max(1.0), u32::MAX);
        let expected = self.forecast.first_token + output_tokens * plan.rates.decode * plan.load;
        if plan.retest && elapsed < 0.7 * expected {
            lane.retest = true;
            lane.learner.doubt();
        }
        if settings.slo_target == SloTarget::Total {
            self.feed_admission(elapsed, self.forecast.total(), now);
        } else if self.first_token_at.is_none() {
            let first_token = self.inferred_first_token(output_tokens, now);
            self.pool.window.lock().latencies.add(self.queued + first_token, settings, now);
        }
    }

    fn observe_whole(&self, state: &mut State, usage: Usage, output_tokens: f64, now: Ms) {
        let plan = &self.plan;
        let reported = usage.prompt_tokens.zip(usage.cached_tokens);
        let own = reported
            .map_or(plan.uncached_tokens, |(all, cached)| all.saturating_sub(cached) as f64);
        let meanwhile =
            state.prefill.sent - state.prefill.backlog(plan.rates.prefill, now) - plan.prefill_sent;
        let x = [
            1.0,
            own + plan.queued_tokens + meanwhile.max(0.0),
            output_tokens * (plan.load + state.load()) / 2.0,
        ];
        let lane = &mut state.lanes[self.seat.lane];
        let elapsed = now - self.sent_at;
        if plan.cold {
            let computing = plan.rates.fixed + plan.rates.prefill * x[1] + plan.rates.decode * x[2];
            lane.cold_load.add(usage.load_ms.unwrap_or((elapsed - computing).max(0.0)), 4);
        }
        // With minutes between requests every one is cold, so a cold one must teach speed too.
        let loading = usage.load_ms.unwrap_or(if plan.cold {
            lane.cold_load.value.min(elapsed / 2.0)
        } else {
            0.0
        });
        if !plan.crowded && elapsed > loading {
            lane.learner.observe(x, elapsed - loading);
        }
    }

    /// The time to the first token from dispatch: seen, or for a whole reply, worked out.
    pub(crate) fn inferred_first_token(&self, output_tokens: f64, now: Ms) -> Ms {
        let elapsed = now - self.sent_at;
        let decoding = output_tokens * self.plan.rates.decode * self.plan.load;
        let share = self.forecast.first_token / (self.forecast.first_token + decoding);
        self.first_token_at.map_or(elapsed * share, |at| at - self.sent_at)
    }

    /// Requests that are still running as this one ends ran beside it, if they began before.
    fn count_parallel(&self, state: &mut State) {
        if state.engine != Engine::Ollama {
            return;
        }
        let beside =
            |load: &&Load| load.lane == self.seat.lane && load.sent_at + 100.0 < self.sent_at;
        let earlier = state.loads().filter(beside).count();
        let lane = &mut state.lanes[self.seat.lane];
        lane.parallel = lane.parallel.max(earlier + 1);
    }

    fn learn_sizes(&self, usage: Usage, output_bytes: usize) {
        let prompt = &self.request.prompt;
        let ratio = |bytes: f64, tokens: u64| (bytes / tokens as f64).clamp(0.5, 16.0);
        let mut sizes = self.pool.sizes.lock();
        // Short prompts are mostly chat template.
        if let Some(tokens) =
            usage.prompt_tokens.filter(|&n| n > 0 && prompt.bytes >= 512 && !prompt.has_media)
        {
            sizes.prompt_bytes_per_token.add(ratio(prompt.bytes as f64, tokens), SIZE_MEMORY);
        }
        if self.request.work == Work::Generate {
            if let Some(tokens) = usage.output_tokens.filter(|&n| n >= 8 && output_bytes > 0) {
                sizes.output_bytes_per_token.add(ratio(output_bytes as f64, tokens), SIZE_MEMORY);
            }
            let tokens = usage
                .output_tokens
                .map_or(output_bytes as f64 / self.bytes_per_token, |n| n as f64);
            sizes.output_tokens.add(tokens.clamp(1.0, 1e6), SIZE_MEMORY);
        }
    }

    /// A backend that gives far more 4xx than its peers for the same model and route is sick.
    fn judge_rejections(&self, status: u16, now: Ms) {
        let errors = |seat: &Seat| {
            *seat.backend.state.lock().lanes[seat.lane].client_errors(self.request.route)
        };
        let own = errors(&self.seat);
        if own.samples < 5 || own.value < 0.7 {
            return;
        }
        let seating = self.pool.seating.load();
        if seating.seats.iter().map(errors).any(|peer| peer.samples >= 3 && peer.value < 0.2) {
            let reason = format!("it answers {status} to requests that its peers serve");
            let rest = ms(self.member.spec.fail_timeout);
            self.seat.backend.state.lock().health.suspect(
                Condition::Misconfigured,
                reason,
                rest,
                now,
            );
        }
    }
}

/// A reply that is not streamed may run to its whole budget before it says anything.
fn longest_reply(request: &Request, expected_tokens: f64, expected: Ms) -> Ms {
    let longest = request.max_tokens.map_or(f64::MAX, |cap| cap as f64).min(8.0 * expected_tokens);
    expected * (longest / expected_tokens.max(1.0)).max(1.0)
}

impl Drop for Flight {
    fn drop(&mut self) {
        self.seat.backend.state.lock().release(self.key);
    }
}

impl Router {
    /// Learns from how an attempt ended, and frees its place. Call [`Router::pump`] afterwards.
    pub(crate) fn finish(&self, mut flight: Flight, ending: &Ending, now: Ms) {
        let (backend, request) = (flight.seat.backend.clone(), flight.request.clone());
        let learns = request.work != Work::Opaque;
        let mut state = backend.state.lock();
        let (max_fails, fail_timeout) = (state.spec().max_fails, ms(state.spec().fail_timeout));
        state.released_at = now;
        if learns && matches!(ending, Ending::Done { .. } | Ending::Rejected(_)) {
            let rejected = matches!(ending, Ending::Rejected(_));
            state.lanes[flight.seat.lane].client_errors(request.route).add(f64::from(rejected), 8);
        }
        match ending {
            &Ending::Done { usage, output_bytes } if learns => {
                state.health.succeeded(now);
                state.overdue = 0.0;
                flight.succeeded(&mut state, usage, output_bytes, now);
            }
            Ending::Busy => state.health.refused(now),
            Ending::Unreachable(reason) if max_fails > 0 => state.health.unreachable(reason),
            Ending::Failed(reason) if learns => {
                state.health.failed(reason, max_fails, fail_timeout, now)
            }
            Ending::TimedOut(reason) if learns && now - state.health.progress_at > 1000.0 => {
                state.health.suspect(Condition::Hung, reason.clone(), fail_timeout, now);
            }
            _ => {}
        }
        let paper = &state.lanes[flight.seat.lane].paper;
        let slopes = (paper.fast_slope, paper.slow_slope);
        drop(state);
        if matches!(ending, Ending::Unreachable(_)) {
            self.note_death(&backend, now);
        }
        if !learns {
            return;
        }
        let Ending::Done { usage, output_bytes } = *ending else {
            if let Ending::Rejected(status) = *ending {
                flight.judge_rejections(status, now);
            }
            if *ending != Ending::Abandoned || flight.first_token_at.is_none() {
                let added = request.prompt.blocks.get(flight.plan.depth..).unwrap_or_default();
                self.index.forget(added, flight.pool.salt, &backend.cache);
            }
            return;
        };
        flight.learn_sizes(usage, output_bytes);
        if let Some((all, cached)) = usage.prompt_tokens.zip(usage.cached_tokens) {
            let share = flight.plan.cached_tokens
                / (flight.plan.cached_tokens + flight.plan.uncached_tokens).max(1.0);
            backend.cache.correct(share * all as f64, cached as f64);
        }
        let settings = &*flight.settings;
        let sample = Sample {
            at: now,
            backend: backend.id.clone(),
            tokens: token_feature(&request, settings),
            predicted: flight.plan.predicted,
            actual: now - flight.sent_at,
            fast_slope: slopes.0,
            slow_slope: slopes.1,
            dual: fast_share(settings) < 1.0,
        };
        self.ledger.record_sample(sample, settings);
    }
}
