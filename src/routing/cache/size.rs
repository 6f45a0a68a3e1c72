//! How much one engine's cache holds: what the engine says, corrected by what it is seen to find.
//!
//! The stated size is the KV tokens of vLLM or SGLang, those of host memory if it has more than
//! the GPU, or the slots of llama.cpp. No turn is held for a model on an engine that states none.
//!
//! A miss shrinks the size a little. A find of what should have been gone grows it by more, since a
//! find is proof and a miss has other causes. The constants were tuned in virtual time, on engines
//! that hold more and less than they say.

use crate::model::Tokens;
use crate::routing::mean::Mean;

/// Of a cache whose size is not known. Too large costs one miss, and too small gives up hits.
const GUESS: Tokens = Tokens(2e6);
const SHRINKAGE: f64 = 0.985;
const GROWTH: f64 = 1.15;
/// For each hit, back towards the stated size. It settles where one turn in 50 misses.
const RECOVERY: f64 = 1.0003;
/// Hybrid and sliding-window models keep far less than their engines state, and a cache on disk or
/// in an unreported tier far more.
const LEAST_OF_STATED: f64 = 1.0 / 8.0;
const LEAST_OF_GUESS: f64 = 1e-4;
const MOST: f64 = 128.0;
/// An engine that finds fewer of its residents than this, over about so many turns, keeps no cache
/// that holding could protect.
const FEWEST_FOUND: f64 = 0.25;
const FOUND_MEMORY: u32 = 32;
/// A prompt is short below this, or below this share of a small memory.
const SHORT_PROMPT: Tokens = Tokens(8192.0);
const SHORT_SHARE: f64 = 1.0 / 16.0;

/// What an engine says of its memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Capacity {
    /// Host memory has a copy of what the GPU has, so the two do not add up.
    Tokens { gpu: Tokens, host: Tokens },
    /// A conversation takes a whole slot, whatever its length.
    Slots { count: usize, each: Tokens },
}

/// What some requests found in the cache. Each figure counts requests.
#[derive(Clone, Copy, Default)]
pub(super) struct SizeEvidence {
    /// Those that should have found their context, and did.
    pub(super) hits: f64,
    pub(super) misses: f64,
    /// Those that found a context which should have been gone.
    pub(super) finds: f64,
}

pub(super) struct Size {
    pub(super) stated: Option<Capacity>,
    /// The believed size over the stated one, or over the guess.
    scale: f64,
    /// The share of residents' turns that found their context.
    found: Mean,
}

impl Capacity {
    fn tokens(self) -> Tokens {
        match self {
            Self::Tokens { gpu, host } => gpu.max(host),
            Self::Slots { count, each } => each * count as f64,
        }
    }

    /// A shorter prompt is never held.
    pub(crate) fn short_prompt(self) -> Tokens {
        SHORT_PROMPT.min(SHORT_SHARE * self.tokens())
    }
}

impl Size {
    pub(super) fn new(stated: Option<Capacity>) -> Self {
        Self { stated, scale: 1.0, found: Mean { value: 1.0, samples: FOUND_MEMORY } }
    }

    /// What residents may fill.
    pub(super) fn tokens(&self) -> Tokens {
        match self.stated {
            // Half a slot more, so that rounding cannot cost a whole one.
            Some(Capacity::Slots { count, each }) => {
                each * ((count as f64 * self.scale).round().max(1.0) + 0.5)
            }
            stated => self.scale * stated.map_or(GUESS, Capacity::tokens),
        }
    }

    /// The part of that which is on the GPU, if the rest must be brought back from host memory.
    pub(super) fn on_gpu(&self) -> Option<Tokens> {
        match self.stated? {
            Capacity::Tokens { gpu, host } if host > gpu => Some(self.scale.min(1.0) * gpu),
            _ => None,
        }
    }

    pub(super) fn slot(&self) -> Option<Tokens> {
        match self.stated? {
            Capacity::Slots { each, .. } => Some(each),
            Capacity::Tokens { .. } => None,
        }
    }

    /// What may be written before a block is taken to be gone. Slots say nothing of short prompts,
    /// which llama.cpp keeps in RAM.
    pub(super) fn horizon(&self) -> Tokens {
        if self.slot().is_some() { GUESS } else { self.tokens() }
    }

    /// An earlier process had learned this.
    pub(super) fn assume(&mut self, tokens: Tokens) {
        if self.stated.is_none() {
            self.scale = (tokens / GUESS).clamp(LEAST_OF_GUESS, MOST);
        }
    }

    pub(super) fn is_at_its_least(&self) -> bool {
        self.scale <= LEAST_OF_STATED
    }

    pub(super) fn finds_residents(&self) -> bool {
        self.found.value >= FEWEST_FOUND
    }

    pub(super) fn count_residents(&mut self, SizeEvidence { hits, misses, .. }: SizeEvidence) {
        for _ in 0..(hits + misses).round() as usize {
            self.found.add(hits / (hits + misses), FOUND_MEMORY);
        }
    }

    /// Only a conversation that was followed out of the cache can prove it larger than was stated.
    /// Any other prompt may have come by another way.
    pub(super) fn learn(
        &mut self,
        SizeEvidence { hits, misses, finds }: SizeEvidence,
        is_of_residents: bool,
    ) {
        let (least, most) = match self.stated {
            Some(_) => (LEAST_OF_STATED, if is_of_residents { MOST } else { self.scale.max(1.0) }),
            None => (LEAST_OF_GUESS, MOST),
        };
        let recovered = (self.scale * RECOVERY.powf(hits)).min(self.scale.max(1.0));
        self.scale = (recovered * SHRINKAGE.powf(misses) * GROWTH.powf(finds)).clamp(least, most);
    }
}
