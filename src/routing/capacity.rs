//! How many requests an engine runs at once, where it does not say.
//!
//! A guess is cheap to get wrong: a few requests beyond it are still sent, and each that runs at
//! once raises it.

use super::Ms;

const GUESS_LASTS: Ms = 60_000.0;
const SLOTS_ON_TRUST: usize = 256;
const SIGHTINGS_UNTIL_BELIEVED: u32 = 3;

#[derive(Default)]
pub(super) struct SlotGuess {
    slots: Option<usize>,
    confirmed_at: Ms,
    /// A count at which the engine seemed to stop, and how many times in a row.
    sighting: (usize, u32),
}

impl SlotGuess {
    pub(super) fn slots(&self, now: Ms) -> Option<usize> {
        self.slots.filter(|_| now - self.confirmed_at < GUESS_LASTS)
    }

    /// A request waited in the engine while `running` others ran.
    pub(super) fn saw_waiting(&mut self, running: usize, now: Ms) {
        let times = if self.sighting.0 == running { self.sighting.1.saturating_add(1) } else { 1 };
        self.sighting = (running, times);
        if running > 0 && times >= SIGHTINGS_UNTIL_BELIEVED {
            (self.slots, self.confirmed_at) = (Some(running), now);
        }
    }

    pub(super) fn saw_running(&mut self, running: usize) {
        if let Some(slots) = &mut self.slots {
            *slots = running.max(*slots);
        }
        if running > self.sighting.0 {
            self.sighting = (running, 0);
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Slots {
    pub(super) count: usize,
    pub(super) guessed: bool,
}

impl Slots {
    /// For an engine of unknown size that is seen to run `running` requests. The rest of a burst
    /// stays in the gateway, where a backend that frees up or joins can still take it.
    pub(super) fn beyond(running: usize) -> Self {
        Self { count: running.saturating_mul(2).max(SLOTS_ON_TRUST), guessed: false }
    }

    /// The requests in flight at which further ones wait in the gateway.
    pub(super) fn limit(self) -> usize {
        if self.guessed { self.count + 1 + self.count / 16 } else { self.count }
    }
}
