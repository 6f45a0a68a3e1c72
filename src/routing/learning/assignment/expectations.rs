//! What was believed when a request was sent, to compare its timings with.

use super::{Circumstances, NewAssignment};
use crate::model::{Instant, Millis, Tokens, Work};
use crate::routing::cache::Expected;
use crate::routing::fleet::backend::{BackendState, ContextCost, ModelState, Rates};
use crate::routing::pricing::admission::LatencyBudget;
use crate::routing::pricing::estimate::Forecast;
use crate::routing::pricing::strategy::Reason;
use crate::routing::sizes::Sizes;

/// A prediction below this share of the budget is never near a refusal, so its error is no guide.
/// Tuned in virtual time.
const NEGLIGIBLE_SHARE_OF_BUDGET: f64 = 0.1;

/// A block is up to a sixteenth of the prompt before it, so `cached` can be off by about this share.
const ERROR_OF_CACHED: f64 = 0.06;

#[derive(Clone, Copy)]
pub(super) struct Expectations {
    pub(super) sent_at: Instant,
    /// Time in the gateway's queue.
    pub(super) queued: Millis,
    pub(super) rates: Rates,
    pub(super) context_cost: ContextCost,
    pub(super) sizes: Sizes,
    pub(super) forecast: Forecast,
    /// The strategy's own prediction of the whole request.
    pub(super) predicted: Millis,
    /// The blocks of the prompt that the backend had before.
    pub(super) cached_blocks: usize,
    pub(super) cached: Tokens,
    pub(super) expected: Option<Expected>,
    /// The time to bring its context back from host memory.
    pub(super) restore: Millis,
    pub(super) uncached: Tokens,
    /// The prefill work in those.
    pub(super) work: Tokens,
    /// Other requests' prefill work that it had yet to do.
    pub(super) backlog: Tokens,
    pub(super) expected_output: Tokens,
    /// With this request.
    pub(super) load_factor: f64,
    /// Where this prompt ends on the backend's prefill clock.
    pub(super) prefill_until: Tokens,
    /// Another request was in flight.
    pub(super) contended: bool,
    /// No other prompt was seen to be ahead of it.
    pub(super) prefills_alone: bool,
    /// It had to wait for a slot in the engine.
    pub(super) crowded: bool,
    /// The model had to be loaded.
    pub(super) cold: bool,
    /// It was sent there to measure the backend.
    pub(super) is_measurement: bool,
}

impl Expectations {
    /// Before the request is added to the backend's load.
    pub(super) fn new(new: &NewAssignment<'_>, backend: &BackendState, model: &ModelState) -> Self {
        let NewAssignment { input, winner, .. } = *new;
        let (rates, context_cost) =
            (winner.snapshot.speed.rates, winner.snapshot.speed.context_cost);
        let uncached = match input.request.work {
            Work::Opaque => Tokens::ZERO,
            _ => (input.prompt - winner.cached).max(Tokens::ZERO),
        };
        Self {
            sent_at: input.now,
            queued: new.queued,
            rates,
            context_cost,
            sizes: input.sizes,
            forecast: winner.forecast,
            predicted: winner.price.predicted,
            cached_blocks: input.cache.depth(&winner.replica.backend.cache),
            cached: winner.cached,
            expected: None,
            restore: winner.prospect.map_or(Millis::ZERO, |it| it.restore),
            uncached,
            work: context_cost.prefill_work(uncached, winner.cached),
            backlog: backend.load.prefill.backlog(rates.prefill, input.now),
            expected_output: input.expected_output,
            load_factor: backend.load.factor(context_cost),
            prefill_until: backend.load.prefill.sent(),
            contended: backend.load.all_requests() > 0,
            prefills_alone: backend.load.decoding_context().is_some()
                && !winner.crowded
                && model.loaded,
            crowded: winner.crowded,
            cold: !model.loaded,
            is_measurement: new.reason == Reason::Measurement,
        }
    }

    /// Whether an error in `cached`, or a copy from host memory, would be small beside the rest.
    pub(super) fn knows_its_prefill(&self) -> bool {
        self.uncached >= ERROR_OF_CACHED * self.cached
            && self.restore <= ERROR_OF_CACHED * (self.rates.prefill * self.work)
    }

    pub(super) fn decoding(&self, output: Tokens) -> Millis {
        self.rates.decode * output * self.load_factor
    }

    /// A whole reply hides its first token, so its time is split as the forecast would split it.
    pub(super) fn inferred_first_token(&self, output: Tokens, elapsed: Millis) -> Millis {
        let first_token = self.forecast.first_token;
        elapsed * (first_token / (first_token + self.decoding(output)))
    }

    /// Tells admission how long the part that the budget covers took, beside its prediction.
    pub(super) fn report_latency(
        &self,
        Circumstances { request, profile, settings }: &Circumstances,
        elapsed: Millis,
        predicted: Option<Millis>,
        now: Instant,
    ) {
        // Its long waits are meant, and must not get interactive work shed.
        if request.is_batch() {
            return;
        }
        let budget = LatencyBudget::of(request, &profile.name, settings).limit;
        let mut recent = profile.latencies.lock();
        recent.observed.add((self.queued + elapsed).0, self.sent_at + elapsed, settings, now);
        if let Some((predicted, budget)) = predicted.zip(budget).filter(|_| !self.cold) {
            let predicted = predicted * settings.prediction_scale;
            if predicted > NEGLIGIBLE_SHARE_OF_BUDGET * budget {
                recent.ratios.add(elapsed / predicted, now, settings, now);
            }
        }
    }
}
