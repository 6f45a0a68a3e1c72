//! A backend's speed for one model: `time ≈ fixed·x0 + prefill·x1 + decode·x2`.
//!
//! The update is NLMS on the logarithms, so that one rule fits a CPU and a large GPU and no rate
//! goes negative: `rate *= ratio ^ (step · share / Σ share²)`, where `share` is the rate's part of
//! the prediction and `ratio` is observed over predicted.
//!
//! The fast copy's step is small while errors cancel out, so that equal engines look equal, and
//! grows when they lean one way, so that a throttled engine is noticed within a few samples.

use serde::{Deserialize, Serialize};

use super::Ms;

const FAST_STEP: f64 = 0.05;
const LARGEST_STEP: f64 = 0.6;
/// Times the square of the drift, added to the fast step.
const DRIFT_GAIN: f64 = 4.0;
const DRIFT_MEMORY: f64 = 0.4;
const SLOW_STEP: f64 = 0.025;
const MAX_RATIO: f64 = 4.0;
const FADE_HALF_LIFE: Ms = 20_000.0;
const FLOORS: [f64; 3] = [0.1, 0.001, 0.05];
const CEILINGS: [f64; 3] = [2_000.0, 500.0, 10_000.0];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rates {
    /// Per request.
    pub(crate) fixed: Ms,
    /// Per uncached prompt token.
    pub(crate) prefill: Ms,
    /// Per output token at load 1.
    pub(crate) decode: Ms,
}

impl Rates {
    pub(super) const PRIOR: Self = Self { fixed: 5.0, prefill: 0.1, decode: 20.0 };

    /// Each rate's median; the lower of two.
    pub(super) fn median(all: &[Self]) -> Option<Self> {
        let middle = all.len().checked_sub(1)? / 2;
        Some(Self::from_array([0, 1, 2].map(|i| {
            let mut rates: Vec<f64> = all.iter().map(|rates| rates.to_array()[i]).collect();
            *rates.select_nth_unstable_by(middle, f64::total_cmp).1
        })))
    }

    fn to_array(self) -> [f64; 3] {
        [self.fixed, self.prefill, self.decode]
    }

    fn from_array(rates: [f64; 3]) -> Self {
        let [fixed, prefill, decode] = [0, 1, 2].map(|i| rates[i].max(FLOORS[i]).min(CEILINGS[i]));
        Self { fixed, prefill, decode }
    }

    fn mix(self, share: f64, other: Self) -> Self {
        let mix = |a: f64, b: f64| share * a + (1.0 - share) * b;
        Self {
            fixed: mix(self.fixed, other.fixed),
            prefill: mix(self.prefill, other.prefill),
            decode: mix(self.decode, other.decode),
        }
    }

    fn ratio(self, x: [f64; 3], observed: Ms) -> f64 {
        let predicted = self.fixed * x[0] + self.prefill * x[1] + self.decode * x[2];
        (observed / predicted).clamp(1.0 / MAX_RATIO, MAX_RATIO)
    }

    fn update(&mut self, x: [f64; 3], observed: Ms, step: f64) {
        let rates = self.to_array();
        let terms = [0, 1, 2].map(|i| rates[i] * x[i]);
        let predicted: f64 = terms.iter().sum();
        let shares = terms.map(|term| term / predicted);
        let norm: f64 = shares.iter().map(|share| share * share).sum();
        let ratio = self.ratio(x, observed);
        if ratio.is_finite() && norm.is_finite() {
            *self =
                Self::from_array([0, 1, 2].map(|i| rates[i] * ratio.powf(step * shares[i] / norm)));
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Learner {
    fast: Rates,
    slow: Rates,
    pub(super) samples: u64,
    /// The running mean of the fast copy's log error.
    #[serde(skip)]
    drift: f64,
    #[serde(skip)]
    faded_at: Option<Ms>,
}

impl Default for Learner {
    fn default() -> Self {
        Self { fast: Rates::PRIOR, slow: Rates::PRIOR, samples: 0, drift: 0.0, faded_at: None }
    }
}

impl Learner {
    pub(super) fn rates(&self, fast_share: f64) -> Rates {
        self.fast.mix(fast_share, self.slow)
    }

    /// Sets the rates of a backend that has not been heard from.
    pub(super) fn assume(&mut self, rates: Rates) {
        if self.samples == 0 {
            self.fast = Rates::from_array(rates.to_array());
            self.slow = self.fast;
        }
    }

    pub(super) fn observe(&mut self, x: [f64; 3], observed: Ms) {
        self.samples = self.samples.saturating_add(1);
        let early = 1.0 / self.samples as f64;
        let error = self.fast.ratio(x, observed).ln();
        if error.is_finite() {
            self.drift += DRIFT_MEMORY * (error - self.drift);
        }
        let step = (FAST_STEP + DRIFT_GAIN * self.drift.powi(2)).min(LARGEST_STEP);
        self.fast.update(x, observed, step.max(early));
        self.slow.update(x, observed, SLOW_STEP.max(early));
        self.faded_at = None;
    }

    /// An idle backend forgets a passing throttle, but not that it is a slow machine.
    pub(super) fn fade(&mut self, now: Ms) {
        if let Some(since) = self.faded_at.replace(now) {
            self.fast = self.fast.mix(0.5_f64.powf((now - since) / FADE_HALF_LIFE), self.slow);
        }
    }

    /// Lets the next samples count as if they were among the first.
    pub(super) fn doubt(&mut self) {
        self.samples = self.samples.min(2);
    }

    /// Brings rates that were read from a file within bounds.
    pub(super) fn bounded(self) -> Self {
        let bound = |rates: Rates| Rates::from_array(rates.to_array());
        Self { fast: bound(self.fast), slow: bound(self.slow), ..self }
    }
}

/// A running mean that starts as a guess and trusts its first samples.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Mean {
    pub(super) value: f64,
    pub(super) samples: u32,
}

impl Mean {
    pub(super) const fn guess(value: f64) -> Self {
        Self { value, samples: 0 }
    }

    pub(super) fn add(&mut self, sample: f64, memory: u32) {
        self.samples = self.samples.saturating_add(1);
        self.value += (sample - self.value) / f64::from(self.samples.min(memory));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_rates_of_a_gpu_and_of_a_cpu() {
        for [fixed, prefill, decode] in [[5.0, 0.02, 6.0], [5.0, 8.0, 150.0]] {
            let mut learner = Learner::default();
            let mut rng = fastrand::Rng::with_seed(1);
            for _ in 0..200 {
                let prompt = f64::from(rng.u32(10..4000));
                learner.observe([1.0, prompt, 1.0], fixed + prefill * prompt + decode);
                learner.observe([0.0, 0.0, 32.0], decode * 32.0);
            }
            let rates = learner.rates(0.8);
            assert!((rates.prefill / prefill - 1.0).abs() < 0.1, "{rates:?}");
            assert!((rates.decode / decode - 1.0).abs() < 0.1, "{rates:?}");
        }
    }

    #[test]
    fn stays_finite_on_empty_and_absurd_samples() {
        let mut learner = Learner::default();
        for (x, observed) in [([0.0; 3], 0.0), ([1.0, 1e18, 0.0], 0.0), ([1.0; 3], f64::NAN)] {
            learner.observe(x, observed);
        }
        assert!(learner.rates(0.8).to_array().iter().all(|rate| rate.is_finite() && *rate > 0.0));
    }
}
