//! What a stream teaches while it flows, so that a throttled engine shows before its replies end.

use super::{Assignment, PATIENCE};
use crate::config::SloTarget;
use crate::model::{ByteCount, Instant, Millis, Pace, Tokens};
use crate::routing::fleet::backend::{BackendState, ModelState, Workload};

/// Decoding is timed over this many tokens. Tuned in virtual time.
const TOKENS_PER_SAMPLE: Tokens = Tokens(32.0);
/// A stream shows its backend that it is alive at least this often.
const REPORT_EVERY: Millis = Millis(250.0);
/// The next token is overdue after this, and so many times its expected gap.
const GAP_ALLOWANCE: Millis = Millis::seconds(1.0);
const GAPS_ALLOWED: f64 = 10.0;
/// A client that leaves a stream after this silence, and [`PATIENCE`] gaps, left because it
/// stalled.
const STALLED_AFTER: Millis = Millis(500.0);
/// A first token waited for a slot if it is later than expected by more than the first of these,
/// and follows another reply's end within the second. Tuned in virtual time.
const LATE_BY: Millis = Millis(200.0);
const SOON_AFTER: Millis = Millis(50.0);
/// Loads that the time to load a model looks back on.
pub(super) const COLD_LOAD_MEMORY: u32 = 4;

pub(super) struct StreamProgress {
    pub(super) first_token_at: Option<Instant>,
    /// The first token of the prompt just ahead, if this one waited behind it.
    pub(super) next_in_line_at: Option<Instant>,
    pub(super) output: ByteCount,
    /// What the backend's load was last told.
    reported_at: Instant,
    reported: Tokens,
    /// Where the last sample of decoding ended.
    sampled_at: Instant,
    pub(super) sampled: Tokens,
    sampled_prefill: Tokens,
}

/// Work that an engine did, and how long it took.
pub(super) struct Timing {
    pub(super) work: Workload,
    pub(super) elapsed: Millis,
}

impl StreamProgress {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            first_token_at: None,
            next_in_line_at: None,
            output: ByteCount::ZERO,
            reported_at: now,
            reported: Tokens::ZERO,
            sampled_at: now,
            sampled: Tokens::ZERO,
            sampled_prefill: Tokens::ZERO,
        }
    }
}

impl Assignment {
    /// The stream has produced this much text, reasoning and tool calls so far.
    pub(crate) fn progress(&mut self, output: ByteCount, now: Instant) {
        if output <= self.stream.output {
            return;
        }
        self.stream.output = output;
        let tokens = self.plan.sizes.output_tokens(output);
        let is_first = self.stream.first_token_at.is_none();
        let has_sample = tokens - self.stream.sampled >= TOKENS_PER_SAMPLE;
        if !is_first && !has_sample && now - self.stream.reported_at < REPORT_EVERY {
            return;
        }
        let (backend, model) =
            (self.backend.replica.backend.clone(), self.backend.replica.state.clone());
        let mut backend = backend.lock();
        if is_first {
            let ahead = backend.load.prefill.reached_at(self.plan.prefill_until - self.plan.work);
            self.stream.next_in_line_at = ahead.filter(|at| *at > self.plan.sent_at);
            self.first_token(&mut backend, &mut model.lock(), now);
            self.stream.first_token_at = Some(now);
            self.stream.sampled_prefill = self.plan.prefill_until;
            (self.stream.sampled_at, self.stream.sampled) = (now, tokens);
        } else if has_sample {
            let (learner, since) = (&mut model.lock().learner, self.stream.sampled);
            self.plan.context_cost = learner.context_cost();
            if let Some(Timing { work, elapsed }) = self.sample_decoding(&backend, tokens, now) {
                learner.observe(work, elapsed);
                if let Some(context) =
                    backend.load.decoding_context().filter(|_| work.prefill <= Tokens::ZERO)
                {
                    learner.observe_decode(context, Pace(elapsed.0 / (tokens - since).0));
                }
            }
        }
        let gained = tokens - std::mem::replace(&mut self.stream.reported, tokens);
        self.stream.reported_at = now;
        let pace = self.plan.rates.decode * backend.load.factor(self.plan.context_cost);
        let ends_at = now + pace * (self.plan.expected_output - tokens).max(Tokens::ZERO);
        // A tool parser can hold output back for minutes.
        let due = match self.context.request.tools {
            true => Instant::NEVER,
            false => now + GAP_ALLOWANCE + pace * Tokens(GAPS_ALLOWED),
        };
        backend.load.grow(self.counted.key, gained, due, ends_at);
        backend.load.progressed();
        backend.health.progressed(now);
    }

    /// The output tokens that its backend has been told of, which is at least four times a second.
    pub(crate) fn reported_output(&self) -> Tokens {
        self.stream.reported
    }

    /// Whether the stream has begun, and its next token is long in coming.
    pub(crate) fn has_stalled(&self, now: Instant) -> bool {
        let gaps = self.plan.rates.decode * Tokens(self.plan.load_factor * PATIENCE);
        self.stream.first_token_at.is_some()
            && self.is_timed()
            && now - self.stream.reported_at > STALLED_AFTER + gaps
    }

    /// Whether events arrive when the engine makes them.
    fn is_timed(&self) -> bool {
        !self.context.request.tools && !self.client_slow
    }

    fn first_token(&self, backend: &mut BackendState, model: &mut ModelState, now: Instant) {
        let (plan, rates, elapsed) = (&self.plan, self.plan.rates, now - self.plan.sent_at);
        backend.load.mark_started(self.counted.key);
        backend.health.answered();
        backend.slot_guess.saw_running(backend.load.streaming());
        if self.context.request.tools {
            backend.load.prefill.passed(plan.prefill_until, rates.prefill, now);
        } else {
            backend.load.prefill.reached(plan.prefill_until, now);
        }
        model.loaded = true;
        if !self.is_timed() {
            return;
        }
        let own = Workload { requests: 1.0, prefill: plan.work, decode: Tokens(plan.load_factor) };
        let computing = plan.restore + rates.time_for(own) + rates.prefill * plan.backlog;
        let last_end_at = backend.load.last_end_at();
        let waited_for_a_slot = elapsed > PATIENCE * computing + LATE_BY
            && last_end_at > plan.sent_at
            && now - last_end_at < PATIENCE * rates.time_for(own) + SOON_AFTER;
        if waited_for_a_slot {
            backend.slot_guess.saw_waiting(backend.load.streaming(), now);
        }
        if plan.cold {
            model.cold_load.add((elapsed - computing).max(Millis::ZERO).0, COLD_LOAD_MEMORY);
        } else if !plan.crowded && !waited_for_a_slot && plan.knows_its_prefill() {
            model.learner.observe(Workload { prefill: plan.work + plan.backlog, ..own }, elapsed);
        }
        if self.context.settings.slo_target == SloTarget::FirstToken {
            plan.report_latency(&self.context, elapsed, Some(plan.forecast.first_token), now);
        }
    }

    /// Times the tokens since the last sample, beside the prefill that the engine did meanwhile.
    pub(super) fn sample_decoding(
        &mut self,
        backend: &BackendState,
        tokens: Tokens,
        now: Instant,
    ) -> Option<Timing> {
        let (prefill, stream) = (&backend.load.prefill, &mut self.stream);
        let prefilled = (prefill.sent() - prefill.backlog(self.plan.rates.prefill, now))
            .max(stream.sampled_prefill);
        let work = Workload {
            requests: 0.0,
            prefill: prefilled - std::mem::replace(&mut stream.sampled_prefill, prefilled),
            decode: (tokens - std::mem::replace(&mut stream.sampled, tokens))
                * backend.load.factor(self.plan.context_cost),
        };
        let elapsed = now - std::mem::replace(&mut stream.sampled_at, now);
        // Events that arrive in one piece were made at times unknown.
        (self.is_timed() && elapsed > Millis::ZERO).then_some(Timing { work, elapsed })
    }
}
