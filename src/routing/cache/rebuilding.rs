//! How much of an engine's time has lately gone on computing contexts again.
//!
//! When agents' contexts together outgrow a cache, each returns to find its own evicted, and
//! rebuilding it evicts the next one's. So rebuilding gets only a share of the engine's time.
//!
//! Idle time is used too. Where most pauses are longer than it takes to fill the memory, residents
//! ask for fewer turns than rebuilding would serve, so it has no limit. Every time here comes from
//! the engine's learned speed, so the rules are the same on a CPU and a GPU.
//!
//! The constants were tuned in virtual time, for the mean turn.

use crate::model::Millis;
use crate::routing::mean::Mean;

/// Less serves more turns, and makes waits longer.
const SHARE: f64 = 0.08;
/// Beyond that share, this much of the memory may be rebuilt before anyone is held.
const BURST: f64 = 0.5;
/// The rebuilds and the pauses that the means look back on.
const REFILL_MEMORY: u32 = 10;
const PAUSE_MEMORY: u32 = 16;

pub(super) struct Rebuilding {
    /// Beyond its share.
    overspent: Millis,
    /// Milliseconds to fill the whole memory with rebuilt contexts.
    refill: Mean,
    /// The share of its conversations' pauses that are longer than that.
    long_pauses: Mean,
}

impl Default for Rebuilding {
    fn default() -> Self {
        let long_pauses = Mean { value: 0.0, samples: PAUSE_MEMORY };
        Self { overspent: Millis::ZERO, refill: Mean::guess(0.0), long_pauses }
    }
}

impl Rebuilding {
    pub(super) fn is_over_its_share(&self) -> bool {
        self.overspent > self.burst()
    }

    pub(super) fn pass_time(&mut self, elapsed: Millis, is_idle: bool) {
        // Where most pauses are that long, rebuilding serves more turns than the residents ask for.
        let share = if is_idle || self.long_pauses.value > 0.5 { 1.0 } else { SHARE };
        self.overspent = (self.overspent - share * elapsed).max(Millis::ZERO);
    }

    pub(super) fn note_pause(&mut self, pause: Millis) {
        if self.refill.samples > 0 {
            self.long_pauses.add(f64::from(pause > Millis(self.refill.value)), PAUSE_MEMORY);
        }
    }

    /// Counts the time that it takes to compute this share of the memory again.
    pub(super) fn charge(&mut self, time: Millis, share_of_memory: f64) {
        self.refill.add((time / share_of_memory).0, REFILL_MEMORY);
        self.overspent = self.overspent.min(self.burst()) + time;
    }

    /// What was charged had not been lost after all.
    pub(super) fn forgive(&mut self) {
        self.overspent = Millis::ZERO;
    }

    fn burst(&self) -> Millis {
        BURST * Millis(self.refill.value)
    }
}
