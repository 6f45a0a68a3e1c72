//! How many requests an engine runs at once, where it does not say.
//!
//! A guess is cheap to get wrong: a few requests beyond it are still sent, and each that runs at
//! once raises it.

use crate::model::{Instant, Millis};

/// A guess that nothing confirms is dropped, in case the engine was given more slots.
const GUESS_LASTS: Millis = Millis::seconds(60.0);
/// What an engine of unknown size gets at once. It is vLLM's usual `--max-num-seqs`.
const SLOTS_ON_TRUST: usize = 256;
/// An engine must stop at the same count this many times in a row. Tuned in virtual time.
const SIGHTINGS_UNTIL_BELIEVED: u32 = 3;
/// Beyond a guess go one request, and one more for this many slots.
const SLOTS_PER_EXTRA_REQUEST: usize = 16;

#[derive(Default)]
pub(crate) struct SlotGuess {
    slots: Option<usize>,
    confirmed_at: Instant,
    /// A count at which the engine seemed to stop, and how many times in a row.
    stopped_at: usize,
    sightings: u32,
}

impl SlotGuess {
    pub(super) fn slots(&self, now: Instant) -> Option<usize> {
        self.slots.filter(|_| now - self.confirmed_at < GUESS_LASTS)
    }

    /// A request waited in the engine while `running` others ran.
    pub(crate) fn saw_waiting(&mut self, running: usize, now: Instant) {
        let again = std::mem::replace(&mut self.stopped_at, running) == running;
        self.sightings = if again { self.sightings.saturating_add(1) } else { 1 };
        if running > 0 && self.sightings >= SIGHTINGS_UNTIL_BELIEVED {
            (self.slots, self.confirmed_at) = (Some(running), now);
        }
    }

    pub(crate) fn saw_running(&mut self, running: usize) {
        if let Some(slots) = &mut self.slots {
            *slots = running.max(*slots);
        }
        if running > self.stopped_at {
            (self.stopped_at, self.sightings) = (running, 0);
        }
    }
}

/// An engine's slots, and our requests that compete for them.
#[derive(Clone, Copy)]
pub(crate) struct Slots {
    pub(crate) count: usize,
    pub(crate) wanted: usize,
    /// The requests in flight at which further ones wait in the gateway.
    limit: usize,
    /// The engine has neither said nor shown its count.
    pub(crate) is_on_trust: bool,
}

impl Slots {
    pub(super) fn known(count: usize, wanted: usize) -> Self {
        Self { count: count.max(1), wanted, limit: count.max(1), is_on_trust: false }
    }

    pub(super) fn guessed(count: usize, wanted: usize) -> Self {
        Self {
            count,
            wanted,
            limit: count + 1 + count / SLOTS_PER_EXTRA_REQUEST,
            is_on_trust: false,
        }
    }

    /// For an engine of unknown size that is seen to run `running` requests. The rest of a burst
    /// stays in the gateway, where a backend that frees up or joins can still take it.
    pub(super) fn beyond(running: usize, wanted: usize) -> Self {
        Self {
            is_on_trust: true,
            ..Self::known(running.saturating_mul(2).max(SLOTS_ON_TRUST), wanted)
        }
    }

    pub(crate) fn are_exhausted(self) -> bool {
        self.wanted >= self.limit
    }
}
