//! How many requests a model gets, and how large they are.

use crate::model::{Instant, Millis, Tokens};
use crate::routing::mean::Mean;
use crate::routing::pricing::estimate::Estimate;
use crate::routing::pricing::input::PricingInput;

/// Arrivals fade at this pace, and sizes look back on so many requests.
const MEMORY: Millis = Millis::seconds(30.0);
const SIZES_MEMORY: u32 = 512;

pub(crate) struct Demand {
    /// Fading, as of `at`.
    arrivals: f64,
    at: Instant,
    began_at: Option<Instant>,
    /// Of a request, in tokens.
    work: Mean,
    context: Mean,
    memory: Mean,
    output: Mean,
    pub(crate) elsewhere: PeerDemand,
}

/// At other gateways.
#[derive(Clone, Copy, Default)]
pub(crate) struct PeerDemand {
    /// Requests a second.
    pub(crate) rate: f64,
    pub(crate) waiting: usize,
}

/// Of recent requests.
#[derive(Clone, Copy)]
pub(crate) struct MeanSizes {
    pub(crate) work: Tokens,
    pub(crate) context: Tokens,
    pub(crate) memory: Tokens,
    pub(crate) output: Tokens,
}

impl Default for Demand {
    fn default() -> Self {
        let [work, context, memory, output] = [Mean::guess(0.0); 4];
        let (at, elsewhere) = (Instant::START, PeerDemand::default());
        Self { arrivals: 0.0, at, began_at: None, work, context, memory, output, elsewhere }
    }
}

impl Demand {
    /// Whether or not it is then served.
    pub(crate) fn arrive(&mut self, now: Instant) {
        self.began_at.get_or_insert(now);
        (self.arrivals, self.at) = (self.arrivals_at(now) + 1.0, self.at.max(now));
    }

    pub(crate) fn note_size(&mut self, input: &PricingInput<'_>, on: &Estimate<'_>) {
        let kept = on
            .cached
            .max(input.long_prompt().map_or(Tokens::ZERO, |it| it.repeated()))
            .min(input.prompt);
        let work = on.snapshot.speed.context_cost.prefill_work(input.prompt - kept, kept);
        self.work.add(work.0, SIZES_MEMORY);
        self.context.add(input.prompt.0, SIZES_MEMORY);
        self.memory.add((input.prompt - input.shared).0, SIZES_MEMORY);
        self.output.add(input.expected_output.0, SIZES_MEMORY);
    }

    pub(crate) fn sizes(&self) -> MeanSizes {
        let [work, context, memory, output] =
            [self.work, self.context, self.memory, self.output].map(|mean| Tokens(mean.value));
        MeanSizes { work, context, memory, output }
    }

    /// Requests a second, at this gateway.
    pub(crate) fn own_rate(&self, now: Instant) -> f64 {
        // The first seconds must not be taken for a sample of all that follows.
        let age = (now - self.began_at.unwrap_or(now)).max(MEMORY / 3.0);
        self.arrivals_at(now) / (MEMORY.as_seconds() * (1.0 - (-(age / MEMORY)).exp()))
    }

    fn arrivals_at(&self, now: Instant) -> f64 {
        self.arrivals * (-((now - self.at).max(Millis::ZERO) / MEMORY)).exp()
    }
}
