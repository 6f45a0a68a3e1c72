//! What context costs on one backend: a token takes `1 + context / doubling` times as long as with
//! none. Prefill and decode each have their own doubling, and each is learned.
//!
//! The fit is recursive least squares on logarithms, of a token's time against its context. Only
//! differences from the usual context count, so a backend's speed is left to its [`Learner`].
//!
//! [`Learner`]: super::Learner

use crate::model::{Pace, Tokens};
use crate::routing::mean::Mean;

/// Until something is learned. GPUs have been measured at 18,000 to 26,000 in prefill, where models
/// with sliding windows are far above, and at 88,000 to 289,000 in decode.
const PREFILL_GUESS: Tokens = Tokens(40_000.0);
const DECODE_GUESS: Tokens = Tokens(160_000.0);
/// Below a CPU's, and beyond any context.
const LEAST_DOUBLING: Tokens = Tokens(500.0);
const MOST_DOUBLING: Tokens = Tokens(2e6);
/// A sequence slows decoding by itself, as much as this much more context would. Tuned in
/// virtual time.
const CONTEXT_PER_SEQUENCE: Tokens = Tokens(1000.0);
/// The samples that the fit looks back on and needs, and what the guess counts for.
const MEMORY: u32 = 512;
const FEWEST_SAMPLES: u32 = 3;
const EVIDENCE_OF_GUESS: f64 = 0.3;
/// In logarithms. A sample that is further off shows a throttle or a cache miss.
const LARGEST_ERROR: f64 = 0.8;

/// The contexts at which a token takes twice as long.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ContextCost {
    /// Of the prompt before the token.
    pub(crate) prefill: Tokens,
    /// Of all the sequences that decode together.
    pub(crate) decode: Tokens,
}

impl ContextCost {
    pub(crate) const GUESS: Self = Self { prefill: PREFILL_GUESS, decode: DECODE_GUESS };

    /// The tokens with no context that take as long as `new` ones on top of `cached`.
    pub(crate) fn prefill_work(self, new: Tokens, cached: Tokens) -> Tokens {
        new * (1.0 + (cached + new / 2.0) / self.prefill)
    }

    /// What `sequences` with this much context in all add to a backend's load factor.
    pub(crate) fn added_load(self, sequences: usize, context: Tokens) -> f64 {
        decoding_context(sequences, context) / self.decode
    }
}

pub(super) fn decoding_context(sequences: usize, context: Tokens) -> Tokens {
    context + CONTEXT_PER_SEQUENCE * sequences as f64
}

/// Learns one doubling.
#[derive(Clone, Debug)]
pub(super) struct DoublingFit {
    pub(super) doubling: Tokens,
    /// The logarithm of a token's time with no context.
    level: Mean,
    /// The usual share of a token's time that goes on context.
    share: Mean,
    evidence: f64,
}

impl DoublingFit {
    pub(super) fn new(doubling: Tokens) -> Self {
        Self {
            doubling: doubling.max(LEAST_DOUBLING).min(MOST_DOUBLING),
            level: Mean::guess(0.0),
            share: Mean::guess(0.0),
            evidence: 0.0,
        }
    }

    /// A token's time with no context, once there are enough samples to tell.
    pub(super) fn pace(&self) -> Option<Pace> {
        (self.level.samples >= FEWEST_SAMPLES).then(|| Pace(self.level.value.exp()))
    }

    /// Returns the factor on the phase's rate that keeps the usual token's time as it was.
    pub(super) fn observe(&mut self, context: Tokens, pace: Pace) -> f64 {
        let level = (pace.0 / (1.0 + context / self.doubling)).ln();
        let share = context / (context + self.doubling);
        if !level.is_finite() {
            return 1.0;
        }
        self.level.add(level, MEMORY);
        self.share.add(share, MEMORY);
        let (error, unusual) = (level - self.level.value, share - self.share.value);
        if error.abs() > LARGEST_ERROR {
            return 1.0;
        }
        self.evidence += unusual * unusual - self.evidence / f64::from(MEMORY);
        let step = error * unusual / (self.evidence + EVIDENCE_OF_GUESS);
        let doubling = (self.doubling / step.exp()).max(LEAST_DOUBLING).min(MOST_DOUBLING);
        let steeper = std::mem::replace(&mut self.doubling, doubling) / doubling;
        let longer = 1.0 + self.share.value * (steeper - 1.0);
        self.level.value -= longer.ln();
        self.share.value *= steeper / longer;
        1.0 / longer
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_doubling_from_noisy_samples_at_any_speed() {
        for (doubling, pace) in [(10_000.0, 0.02), (25_000.0, 8.0), (150_000.0, 0.3)] {
            let (mut fit, mut rng) = (DoublingFit::new(PREFILL_GUESS), fastrand::Rng::with_seed(1));
            for _ in 0..1000 {
                let (context, noise) = (rng.f64() * 120e3, 0.8 + 0.4 * rng.f64());
                fit.observe(Tokens(context), Pace(pace * noise * (1.0 + context / doubling)));
            }
            assert!((fit.doubling.0 / doubling - 1.0).abs() < 0.25, "{doubling}: {fit:?}");
        }
    }
}
