//! What a finished reply teaches.
//!
//! It is measured, and the backend's place is freed, as soon as the engine has sent all of it.
//! The learning can wait until the client has it too.
//!
//! A stream teaches while it runs, so that a throttled GPU shows before its replies end. Time
//! spent waiting for a slot, for memory or for a slow client teaches nothing.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::expectations::Expectations;
use super::stream::{COLD_LOAD_MEMORY, Timing};
use super::{Assignment, Circumstances};
use crate::config::SloTarget;
use crate::model::{ByteCount, Instant, Millis, Pace, Tokens, Usage, Work};
use crate::routing::cache::{CacheCheck, Caches, CountedReply, Traffic};
use crate::routing::fleet::backend::{
    BackendState, ModelState, Workload, fast_share, token_feature,
};
use crate::routing::fleet::replica::Replica;
use crate::routing::history::{History, PredictionRecord};
use crate::routing::mean::Mean;

/// Fewer tokens at a stream's end are too few to time.
const FEWEST_TIMED_TOKENS: Tokens = Tokens(4.0);
/// A backend that was measured in this share of the expected time is measured again at once,
/// with its past distrusted. Tuned in virtual time.
const SURPRISINGLY_FAST: f64 = 0.7;
/// A request sent this long before another reached the engine first.
const SURELY_EARLIER: Millis = Millis(100.0);
/// When the engine does not say, loading is taken to be at most this share of a cold request.
const MOST_SPENT_LOADING: f64 = 0.5;

/// Why an attempt ended without a whole reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dropped {
    ClientLeft,
    /// The backend said nothing in time.
    TimedOut,
    Failed,
}

pub(crate) struct Lesson {
    replica: Replica,
    context: Circumstances,
    plan: Expectations,
    usage: Usage,
    output: ByteCount,
    generated: Tokens,
    ended_at: Instant,
    traffic: Traffic,
    /// If it was streamed.
    first_output_at: Option<Instant>,
    next_in_line_at: Option<Instant>,
    /// `None` if the client slowed the engine down.
    speed: Option<SpeedSample>,
}

enum SpeedSample {
    /// The whole request, since its first token was not seen when it was made.
    Whole {
        work: Workload,
        waited_in_engine: bool,
    },
    EndOfStream(Option<Timing>),
}

impl Assignment {
    /// The engine has sent all of its reply, of which `output` is generated text.
    pub(crate) fn finish(mut self, usage: Usage, output: ByteCount, now: Instant) -> Lesson {
        let usage = self.with_cached_count(usage);
        let generated = match self.context.request.work {
            Work::Generate => usage.output_tokens.unwrap_or(self.plan.sizes.output_tokens(output)),
            _ => Tokens::ZERO,
        };
        if let Some(charge) = self.charge.take() {
            let uncached = usage.prompt_tokens.zip(usage.cached_tokens).map(|(all, had)| all - had);
            charge.settle(uncached.unwrap_or(self.plan.uncached), generated);
        }
        let backend = self.backend.replica.backend.clone();
        let mut backend = backend.lock();
        backend.load.note_end(now);
        let mut speed = None;
        if self.context.request.work != Work::Opaque {
            self.note_success(&mut backend, now);
            speed = (!self.client_slow).then(|| self.sample_speed(&backend, usage, generated, now));
        }
        let traffic = self.traffic(&backend, generated, now);
        drop(backend);
        Lesson {
            first_output_at: self.stream.first_token_at,
            next_in_line_at: self.stream.next_in_line_at,
            replica: self.backend.replica,
            context: self.context,
            plan: self.plan,
            usage,
            output,
            generated,
            ended_at: now,
            traffic,
            speed,
        }
    }

    /// The attempt gave no whole reply.
    pub(in crate::routing) fn abandon(mut self, why: Dropped, caches: &Caches, now: Instant) {
        if let Some(charge) = self.charge.take().filter(|_| why == Dropped::ClientLeft) {
            charge.settle(self.plan.uncached, self.output_so_far(now));
        }
        let (replica, request) = (&self.backend.replica, &self.context.request);
        let mut backend = replica.backend.lock();
        backend.load.note_end(now);
        if request.work == Work::Opaque {
            return;
        }
        let has_started = self.stream.first_token_at.is_some();
        match why {
            Dropped::Failed => backend.load.silence.end(),
            Dropped::ClientLeft if !has_started && now < self.late_at => {
                backend.load.silence.left_early()
            }
            Dropped::ClientLeft | Dropped::TimedOut => {}
        }
        drop(backend);
        if why != Dropped::ClientLeft || !has_started {
            let (blocks, kept) = (&request.prompt.blocks, self.plan.cached_blocks);
            caches.index.forget(blocks, kept, self.context.profile.salt, &replica.backend.cache);
        }
    }

    fn with_cached_count(&self, usage: Usage) -> Usage {
        let Circumstances { request, profile, .. } = &self.context;
        if request.work != Work::Generate || usage.prompt_tokens.is_none() {
            return usage;
        }
        let route =
            xxh3_64_with_seed(request.api.as_bytes(), profile.salt ^ u64::from(request.stream));
        let cached_tokens = self.backend.replica.backend.cache.count(route, usage.cached_tokens);
        Usage { cached_tokens, ..usage }
    }

    /// The request is still in the backend's load.
    fn traffic(&self, backend: &BackendState, generated: Tokens, now: Instant) -> Traffic {
        let (load, cache) = (&backend.load, &self.backend.replica.backend.cache);
        let beside = load.all_requests().saturating_sub(1) as u64;
        let own = self.plan.cached + self.plan.uncached + generated;
        Traffic {
            at: now,
            epoch: cache.epoch(),
            clock: cache.now(),
            sent: load.sent(),
            beside,
            memory: (load.memory() - own).max(Tokens::ZERO),
            has_strangers: backend.scrape().is_some_and(|scrape| scrape.others > 0.0),
        }
    }

    fn note_success(&self, backend: &mut BackendState, now: Instant) {
        let (plan, shared_model) = (&self.plan, &self.backend.replica.state);
        backend.health.succeeded(now);
        backend.load.progressed();
        if self.stream.first_token_at.is_none() {
            backend.health.answered();
            backend.load.prefill.passed(plan.prefill_until, plan.rates.prefill, now);
        }
        let mut model = shared_model.lock();
        model.loaded = true;
        if backend.engine().quirks().slots_per_model {
            // Requests that are still running as this one ends ran beside it, if they began before.
            let beside = backend.load.iter().filter(|other| {
                Arc::ptr_eq(&other.model, shared_model)
                    && other.sent_at + SURELY_EARLIER < plan.sent_at
            });
            model.parallel = model.parallel.max(beside.count() + 1);
        }
    }

    fn sample_speed(
        &mut self,
        backend: &BackendState,
        usage: Usage,
        generated: Tokens,
        now: Instant,
    ) -> SpeedSample {
        if self.stream.first_token_at.is_some() && !self.context.request.tools {
            let tokens = self.plan.sizes.output_tokens(self.stream.output);
            let enough = tokens - self.stream.sampled >= FEWEST_TIMED_TOKENS;
            return SpeedSample::EndOfStream(
                enough.then(|| self.sample_decoding(backend, tokens, now)).flatten(),
            );
        }
        let (plan, prefill) = (&self.plan, &backend.load.prefill);
        let reported = usage.prompt_tokens.zip(usage.cached_tokens);
        let own = reported.map_or(plan.work, |(all, cached)| {
            plan.context_cost.prefill_work((all - cached).max(Tokens::ZERO), cached)
        });
        let meanwhile =
            prefill.sent() - prefill.backlog(plan.rates.prefill, now) - plan.prefill_until;
        SpeedSample::Whole {
            work: Workload {
                requests: 1.0,
                prefill: own + plan.backlog + meanwhile.max(Tokens::ZERO),
                decode: generated * (plan.load_factor + backend.load.factor(plan.context_cost))
                    / 2.0,
            },
            waited_in_engine: plan.crowded || prefill.has_queue(now),
        }
    }
}

impl Lesson {
    /// From sending to the first token, for a reply that did not show it.
    pub(crate) fn inferred_first_token(&self) -> Millis {
        self.plan.inferred_first_token(self.generated, self.elapsed())
    }

    /// As the engine gave it, with a zero that it left out.
    pub(crate) fn usage(&self) -> Usage {
        self.usage
    }

    pub(crate) fn learn(self, history: &History) -> CacheCheck {
        let (Circumstances { request, profile, settings }, plan) = (&self.context, &self.plan);
        if request.work == Work::Opaque {
            return CacheCheck::default();
        }
        let mut model = self.replica.state.lock();
        if let Some(speed) = &self.speed {
            self.learn_rates(&mut model, speed);
            self.learn_context_cost(&mut model);
            self.learn_from_error(&mut model);
        }
        let slopes = model.paper.coefficients;
        drop(model);
        match settings.slo_target {
            _ if self.speed.is_none() => {}
            SloTarget::Total => plan.report_latency(
                &self.context,
                self.elapsed(),
                Some(plan.forecast.total()),
                self.ended_at,
            ),
            SloTarget::FirstToken if self.first_output_at.is_some() => {}
            SloTarget::FirstToken => {
                plan.report_latency(&self.context, self.inferred_first_token(), None, self.ended_at)
            }
        }
        profile.sizes.lock().learn(request, self.usage, self.output, self.generated);
        let record = PredictionRecord {
            at: self.ended_at,
            backend: self.replica.backend.id.clone(),
            tokens: token_feature(request, settings),
            predicted: plan.predicted,
            actual: self.elapsed(),
            fast_slope: slopes.fast_slope,
            slow_slope: slopes.slow_slope,
            dual: fast_share(settings) < 1.0,
        };
        history.record_prediction(record, settings);
        self.check_cache()
    }

    fn check_cache(&self) -> CacheCheck {
        let (Circumstances { request, profile, .. }, plan) = (&self.context, &self.plan);
        let Some((tokens, found)) = self.usage.prompt_tokens.zip(self.usage.cached_tokens) else {
            return CacheCheck::default();
        };
        self.replica.backend.cache.correct(
            &CountedReply {
                prompt: &request.prompt,
                salt: profile.salt,
                tokens,
                expected: plan.cached / (plan.cached + plan.uncached).max(Tokens(1.0)) * tokens,
                found,
                generated: self.generated,
                clocked: plan.uncached + plan.expected_output,
                sent_at: plan.sent_at,
                end: self.traffic,
            },
            plan.expected,
        )
    }

    fn elapsed(&self) -> Millis {
        self.ended_at - self.plan.sent_at
    }

    fn learn_rates(&self, model: &mut ModelState, speed: &SpeedSample) {
        let (work, waited_in_engine) = match speed {
            SpeedSample::EndOfStream(None) => return,
            SpeedSample::EndOfStream(Some(timing)) => {
                return model.learner.observe(timing.work, timing.elapsed);
            }
            SpeedSample::Whole { work, waited_in_engine } => (*work, *waited_in_engine),
        };
        let (elapsed, told) = (self.elapsed(), self.usage.load_ms);
        let mut loading = told.unwrap_or_default();
        if self.plan.cold {
            let unexplained = (elapsed - self.plan.rates.time_for(work)).max(Millis::ZERO);
            model.cold_load.add(told.unwrap_or(unexplained).0, COLD_LOAD_MEMORY);
            // With minutes between requests every one is cold, so a cold one must teach speed too.
            loading =
                told.unwrap_or(Millis(model.cold_load.value).min(MOST_SPENT_LOADING * elapsed));
        }
        if !waited_in_engine && elapsed > loading + self.plan.restore {
            model.learner.observe(work, elapsed - loading - self.plan.restore);
        }
    }

    /// This waits for the reply's end, where the engine says how much it had cached.
    fn learn_context_cost(&self, model: &mut ModelState) {
        let (plan, rates) = (&self.plan, self.plan.rates);
        let (new, cached) = match self.usage.prompt_tokens.zip(self.usage.cached_tokens) {
            Some((all, cached)) => (all - cached, cached),
            None if plan.knows_its_prefill() => (plan.uncached, plan.cached),
            None => return,
        };
        let rest = rates.fixed + plan.restore + plan.decoding(Tokens(1.0));
        // A tool parser may have withheld the whole reply.
        let unseen = if self.context.request.tools { plan.decoding(self.generated) } else { rest };
        let stands_out = rates.prefill * plan.context_cost.prefill_work(new, cached) > unseen * 2.0;
        let began_at = match plan.prefills_alone {
            true => Some(plan.sent_at),
            // No prompt runs alone on an engine that was crowded from the start.
            false => self.next_in_line_at.filter(|_| !model.learner.has_timed_prefill()),
        };
        if let Some((began_at, at)) = began_at.zip(self.first_output_at).filter(|_| stands_out) {
            let time = at - began_at - rest;
            model.learner.observe_prefill(cached + new / 2.0, Pace(time.0 / new.0));
        }
    }

    fn learn_from_error(&self, model: &mut ModelState) {
        let (Circumstances { request, settings, .. }, plan) = (&self.context, &self.plan);
        let elapsed = self.elapsed();
        model.paper.fit(token_feature(request, settings), elapsed, plan.contended, settings);
        model.paper.count(elapsed, plan.contended);
        let error = (plan.predicted - elapsed).0.abs();
        model.absolute_error.add(error, Mean::ALL);
        model.relative_error.add(error / elapsed.0.max(1.0), Mean::ALL);
        let expected = plan.forecast.first_token + plan.decoding(self.generated);
        if plan.is_measurement && elapsed < SURPRISINGLY_FAST * expected {
            model.measure_again = true;
            model.learner.distrust();
        }
    }
}
