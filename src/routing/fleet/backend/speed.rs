//! A backend's speed for one model: `time ≈ fixed·requests + prefill·prompt + decode·output`.
//!
//! The update is NLMS on the logarithms, so that one rule fits a CPU and a large GPU and no rate
//! goes negative: `rate *= ratio ^ (step · share / Σ share²)`, where `share` is the rate's part of
//! the prediction and `ratio` is observed over predicted.
//!
//! The fast copy's step is small while errors cancel out, so that equal engines look equal, and
//! grows when they lean one way, so that a throttled engine is noticed within a few samples.
//!
//! The fast copy fades to the slow one while the backend is idle. A new backend starts from the
//! fleet's median, scaled by its `weight`.
//!
//! The steps and memories were tuned in virtual time, on equal and on throttled engines.

use serde::Serialize;

use super::context::{ContextCost, DoublingFit};
use crate::model::{Instant, Millis, Pace, Tokens};

const FAST_STEP: f64 = 0.05;
const LARGEST_STEP: f64 = 0.6;
/// Times the square of the drift, added to the fast step.
const DRIFT_GAIN: f64 = 4.0;
const DRIFT_MEMORY: f64 = 0.4;
const SLOW_STEP: f64 = 0.025;
/// One sample can be off by no more than this factor, so that an outlier does little harm.
const MAX_RATIO: f64 = 4.0;
/// How far the prefill rate may stray from that of prompts which ran alone.
const PREFILL_LEEWAY: f64 = 1.25;
const FADE_HALF_LIFE: Millis = Millis::seconds(20.0);
/// After [`Learner::distrust`], the past counts as this many samples.
const SAMPLES_WHEN_DISTRUSTED: u64 = 2;
/// The bounds of the three rates. Beyond the fastest GPU and the slowest CPU.
const FLOORS: [f64; 3] = [0.1, 0.001, 0.05];
const CEILINGS: [f64; 3] = [2_000.0, 500.0, 10_000.0];

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct Rates {
    /// Per request.
    pub(crate) fixed: Millis,
    /// Per uncached prompt token with no context before it.
    pub(crate) prefill: Pace,
    /// Per output token at load 1.
    pub(crate) decode: Pace,
}

/// The work that an engine did in a span of time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Workload {
    pub(crate) requests: f64,
    /// As [`ContextCost::prefill_work`] counts it.
    pub(crate) prefill: Tokens,
    /// Output tokens, times the load factor under which they were made.
    pub(crate) decode: Tokens,
}

impl Rates {
    /// Before any backend was measured. A guess at a mid-range GPU.
    pub(crate) const PRIOR: Self =
        Self { fixed: Millis(5.0), prefill: Pace(0.1), decode: Pace(20.0) };

    /// Each rate's median; the lower of two.
    pub(crate) fn median(all: &[Self]) -> Option<Self> {
        let middle = all.len().checked_sub(1)? / 2;
        Some(Self::within_bounds([0, 1, 2].map(|i| {
            let mut rates: Vec<f64> = all.iter().map(|rates| rates.to_array()[i]).collect();
            *rates.select_nth_unstable_by(middle, f64::total_cmp).1
        })))
    }

    /// With each token taking `factor` times as long.
    pub(crate) fn slowed(self, factor: f64) -> Self {
        Self { prefill: self.prefill * factor, decode: self.decode * factor, ..self }
    }

    pub(crate) fn time_for(self, work: Workload) -> Millis {
        self.fixed * work.requests + self.prefill * work.prefill + self.decode * work.decode
    }

    fn to_array(self) -> [f64; 3] {
        [self.fixed.0, self.prefill.0, self.decode.0]
    }

    fn within_bounds(rates: [f64; 3]) -> Self {
        let [fixed, prefill, decode] = [0, 1, 2].map(|i| rates[i].max(FLOORS[i]).min(CEILINGS[i]));
        Self { fixed: Millis(fixed), prefill: Pace(prefill), decode: Pace(decode) }
    }

    fn mix(self, share: f64, other: Self) -> Self {
        Self {
            fixed: share * self.fixed + (1.0 - share) * other.fixed,
            prefill: share * self.prefill + (1.0 - share) * other.prefill,
            decode: share * self.decode + (1.0 - share) * other.decode,
        }
    }

    fn ratio(self, work: Workload, observed: Millis) -> f64 {
        (observed / self.time_for(work)).clamp(1.0 / MAX_RATIO, MAX_RATIO)
    }

    fn update(&mut self, work: Workload, observed: Millis, step: f64) {
        let (rates, amounts) = (self.to_array(), [work.requests, work.prefill.0, work.decode.0]);
        let terms = [0, 1, 2].map(|i| rates[i] * amounts[i]);
        let predicted: f64 = terms.iter().sum();
        let shares = terms.map(|term| term / predicted);
        let norm: f64 = shares.iter().map(|share| share * share).sum();
        let ratio = self.ratio(work, observed);
        if ratio.is_finite() && norm.is_finite() {
            let updated = [0, 1, 2].map(|i| rates[i] * ratio.powf(step * shares[i] / norm));
            *self = Self::within_bounds(updated);
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Learner {
    fast: Rates,
    slow: Rates,
    samples: u64,
    /// The running mean of the fast copy's log error.
    drift: f64,
    faded_at: Option<Instant>,
    prefill_context: DoublingFit,
    decode_context: DoublingFit,
}

impl Default for Learner {
    fn default() -> Self {
        Self::restored(Rates::PRIOR, Rates::PRIOR, 0)
    }
}

impl Learner {
    /// Rates that were read from a file are brought within bounds.
    pub(crate) fn restored(fast: Rates, slow: Rates, samples: u64) -> Self {
        let [fast, slow] = [fast, slow].map(|rates| Rates::within_bounds(rates.to_array()));
        Self {
            fast,
            slow,
            samples,
            drift: 0.0,
            faded_at: None,
            prefill_context: DoublingFit::new(ContextCost::GUESS.prefill),
            decode_context: DoublingFit::new(ContextCost::GUESS.decode),
        }
    }

    pub(crate) fn with_context_cost(self, cost: ContextCost) -> Self {
        let [prefill_context, decode_context] = [cost.prefill, cost.decode].map(DoublingFit::new);
        Self { prefill_context, decode_context, ..self }
    }

    pub(crate) fn context_cost(&self) -> ContextCost {
        ContextCost { prefill: self.prefill_context.doubling, decode: self.decode_context.doubling }
    }

    /// Prompt tokens with this much context before them, on average, came at this pace.
    pub(crate) fn observe_prefill(&mut self, context: Tokens, pace: Pace) {
        let factor = self.prefill_context.observe(context, pace);
        for rates in [&mut self.fast, &mut self.slow] {
            rates.prefill = rates.prefill * factor;
        }
    }

    pub(crate) fn has_timed_prefill(&self) -> bool {
        self.prefill_context.pace().is_some()
    }

    /// Output tokens came at this pace, with this much context in flight and no prefill between.
    pub(crate) fn observe_decode(&mut self, context: Tokens, pace: Pace) {
        let factor = self.decode_context.observe(context, pace);
        for rates in [&mut self.fast, &mut self.slow] {
            rates.decode = rates.decode * factor;
        }
    }

    /// The fast copy and the slow one.
    pub(crate) fn copies(&self) -> [Rates; 2] {
        [self.fast, self.slow]
    }

    pub(crate) fn samples(&self) -> u64 {
        self.samples
    }

    pub(crate) fn rates(&self, fast_share: f64) -> Rates {
        self.fast.mix(fast_share, self.slow)
    }

    /// Sets the rates of a backend that has not been measured.
    pub(crate) fn assume(&mut self, rates: Rates) {
        if self.samples == 0 {
            *self = Self::restored(rates, rates, 0);
        }
    }

    pub(crate) fn observe(&mut self, work: Workload, observed: Millis) {
        self.samples = self.samples.saturating_add(1);
        let early = 1.0 / self.samples as f64;
        let error = self.fast.ratio(work, observed).ln();
        if error.is_finite() {
            self.drift += DRIFT_MEMORY * (error - self.drift);
        }
        let step = (FAST_STEP + DRIFT_GAIN * self.drift.powi(2)).min(LARGEST_STEP);
        self.fast.update(work, observed, step.max(early));
        self.slow.update(work, observed, SLOW_STEP.max(early));
        self.faded_at = None;
        self.anchor_prefill();
    }

    /// Most samples rest on a belief about what was cached and when it was computed. While a cache
    /// thrashes that is often wrong, so the rate is kept near that of prompts which ran alone.
    fn anchor_prefill(&mut self) {
        let Some(alone) = self.prefill_context.pace() else { return };
        for rates in [&mut self.fast, &mut self.slow] {
            let throttle = self.decode_context.pace().map_or(1.0, |usual| rates.decode / usual);
            let least = alone.0 * throttle.min(1.0) / PREFILL_LEEWAY;
            let most = alone.0 * throttle.max(1.0) * PREFILL_LEEWAY;
            rates.prefill = Pace(rates.prefill.0.max(least).min(most));
        }
    }

    /// An idle backend forgets a passing throttle, but not that it is a slow machine.
    pub(super) fn fade(&mut self, now: Instant) {
        if self.samples > 0
            && let Some(since) = self.faded_at.replace(now)
        {
            self.fast = self.fast.mix(0.5_f64.powf((now - since) / FADE_HALF_LIFE), self.slow);
        }
    }

    /// Lets the next samples count as if they were among the first.
    pub(crate) fn distrust(&mut self) {
        self.samples = self.samples.min(SAMPLES_WHEN_DISTRUSTED);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn work([requests, prefill, decode]: [f64; 3]) -> Workload {
        Workload { requests, prefill: Tokens(prefill), decode: Tokens(decode) }
    }

    #[test]
    fn finds_the_rates_of_a_gpu_and_of_a_cpu() {
        for [fixed, prefill, decode] in [[5.0, 0.02, 6.0], [5.0, 8.0, 150.0]] {
            let mut learner = Learner::default();
            let mut rng = fastrand::Rng::with_seed(1);
            for _ in 0..200 {
                let prompt = f64::from(rng.u32(10..4000));
                let first_token = Millis(fixed + prefill * prompt + decode);
                learner.observe(work([1.0, prompt, 1.0]), first_token);
                learner.observe(work([0.0, 0.0, 32.0]), Millis(decode * 32.0));
            }
            let rates = learner.rates(0.8);
            assert!((rates.prefill.0 / prefill - 1.0).abs() < 0.1, "{rates:?}");
            assert!((rates.decode.0 / decode - 1.0).abs() < 0.1, "{rates:?}");
        }
    }

    #[test]
    fn stays_finite_on_empty_and_absurd_samples() {
        let mut learner = Learner::default();
        for (x, observed) in [([0.0; 3], 0.0), ([1.0, 1e18, 0.0], 0.0), ([1.0; 3], f64::NAN)] {
            learner.observe(work(x), Millis(observed));
        }
        assert!(learner.rates(0.8).to_array().iter().all(|rate| rate.is_finite() && *rate > 0.0));
    }
}
