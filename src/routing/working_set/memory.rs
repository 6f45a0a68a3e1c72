//! One engine's KV memory: how large it is, who is in it, and how much of the engine's time has
//! lately gone on computing contexts again.

use super::conversations::{Conversations, Expected};
use super::residents::{Displacement, Residents};
use super::{ConversationId, Prompted};
use crate::model::{Instant, Millis, Tokens};
use crate::routing::learning::mean::Mean;

/// The share of a busy engine's time that goes on rebuilding contexts. Less serves more turns, and
/// makes waits longer. It rises steeply to the most as the longest wait nears the time that it takes
/// to fill the whole memory. Tuned in virtual time.
const LEAST_REBUILDING: f64 = 0.05;
const MOST_REBUILDING: f64 = 0.25;
const STEEPNESS: f64 = 4.0;
/// Beyond that share, this much of the memory may be rebuilt before anyone is held. Tuned in
/// virtual time.
const REBUILD_BURST: f64 = 0.5;
/// Residents that need less than this many times the memory lose only the ends of their contexts.
/// Tuned in virtual time.
const OVERRUN: f64 = 1.1;
/// Rebuilds that the time to fill the memory looks back on. A judgement.
const REFILL_MEMORY: u32 = 10;
/// Pauses that the share of long ones looks back on. A judgement.
const PAUSE_MEMORY: u32 = 16;
/// Bounds the time of a decision, where prompts share nearly all of their memory.
const MOST_RESIDENTS: usize = 1024;
/// A prompt is short below this, or below this share of a small memory. Judgements.
const SHORT_PROMPT: Tokens = Tokens(8192.0);
const SHORT_SHARE: f64 = 1.0 / 16.0;
/// What a surprise, or none, does to the believed size, and its bounds over the stated one. A hit is
/// proof and a miss has other causes, so growth is faster. The size settles where one resident's
/// turn in 50 misses. Tuned in virtual time, on engines that hold less than they say.
const GROWTH: f64 = 1.2;
const SHRINKAGE: f64 = 0.99;
const RECOVERY: f64 = 1.0002;
const LEAST_SIZE: f64 = 0.5;
const MOST_SIZE: f64 = 64.0;
/// A context was found if the engine had this share of it. A judgement.
const FOUND: f64 = 0.75;
/// An engine that finds fewer of its residents than this, over about so many turns, keeps no cache
/// that holding could protect. Judgements.
const FEWEST_FOUND: f64 = 0.25;
const FOUND_MEMORY: u32 = 32;

/// What an engine says of its memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Capacity {
    Tokens(Tokens),
    /// A conversation takes a whole slot, whatever its length.
    Slots {
        count: usize,
        each: Tokens,
    },
}

/// What the router sees of one backend.
#[derive(Clone, Copy)]
pub(crate) struct Sighting {
    pub(crate) slot: usize,
    /// Changes when the cache is lost.
    pub(crate) epoch: u64,
    pub(crate) capacity: Option<Capacity>,
    pub(crate) can_serve: bool,
    pub(crate) is_idle: bool,
    /// Its metrics count no cache hit since it started.
    pub(crate) never_hits: bool,
}

pub(super) struct Memory {
    pub(super) seen: Sighting,
    pub(super) residents: Residents,
    /// A held conversation that was let go to this engine, and has yet to be sent.
    pub(super) promised_to: Option<ConversationId>,
    /// Tokens that it has taken in.
    pub(super) written: Tokens,
    /// When its residents last needed more than its size, since too many were in a turn.
    pub(super) overfull_at: Instant,
    /// The believed size over the stated one.
    correction: f64,
    found: Mean,
    /// A turn has ended whose context it had room to keep. Before that, thrashing explains a cache
    /// that never hit as well as one that is turned off does.
    had_chance_to_hit: bool,
    /// Time spent on rebuilding beyond its share.
    overspent: Millis,
    /// Milliseconds to fill the whole memory with rebuilt contexts.
    refill: Mean,
    /// The share of its conversations' pauses that are longer than that.
    long_pauses: Mean,
}

impl Capacity {
    fn tokens(self) -> Tokens {
        match self {
            Self::Tokens(tokens) => tokens,
            Self::Slots { count, each } => each * count as f64,
        }
    }

    /// A shorter prompt is never held, and neither is one that lacks less than this.
    pub(super) fn short_prompt(self) -> Tokens {
        SHORT_PROMPT.min(SHORT_SHARE * self.tokens())
    }
}

impl Memory {
    pub(super) fn new(seen: Sighting) -> Self {
        Self {
            seen,
            residents: Residents::default(),
            promised_to: None,
            written: Tokens::ZERO,
            overfull_at: Instant::LONG_AGO,
            correction: 1.0,
            found: Mean { value: 1.0, samples: FOUND_MEMORY },
            had_chance_to_hit: false,
            overspent: Millis::ZERO,
            refill: Mean::guess(0.0),
            long_pauses: Mean { value: 0.0, samples: PAUSE_MEMORY },
        }
    }

    /// `longest_wait` is that of the held conversations which could go here.
    pub(super) fn pass_time(&mut self, elapsed: Millis, longest_wait: Millis) {
        let urgency = (longest_wait / Millis(self.refill.value.max(1.0))).powf(STEEPNESS);
        // Where most pauses are that long, rebuilding serves more turns than the residents ask for.
        let share = match self.seen.is_idle || self.long_pauses.value > 0.5 {
            true => 1.0,
            false => (MOST_REBUILDING * urgency).clamp(LEAST_REBUILDING, MOST_REBUILDING),
        };
        self.overspent = (self.overspent - share * elapsed).max(Millis::ZERO);
    }

    pub(super) fn note_pause(&mut self, pause: Millis) {
        if self.refill.samples > 0 {
            self.long_pauses.add(f64::from(pause > Millis(self.refill.value)), PAUSE_MEMORY);
        }
    }

    /// What residents may fill.
    pub(super) fn size(&self) -> Option<Tokens> {
        Some(match self.seen.capacity? {
            Capacity::Tokens(tokens) => self.correction * tokens,
            // Half a slot more, so that rounding cannot cost a whole one.
            Capacity::Slots { count, each } => {
                each * ((count as f64 * self.correction).round().max(1.0) + 0.5)
            }
        })
    }

    /// Whether it holds more than it says, as an engine does that offloads to host memory.
    pub(super) fn offloads(&self) -> bool {
        self.correction > 1.0
    }

    pub(super) fn keeps_contexts(&self) -> bool {
        let has_no_cache = self.seen.never_hits && self.had_chance_to_hit;
        self.seen.capacity.is_some() && !has_no_cache && self.found.value >= FEWEST_FOUND
    }

    pub(super) fn is_thrashing(&self) -> bool {
        self.overspent > self.burst()
    }

    fn burst(&self) -> Millis {
        REBUILD_BURST * Millis(self.refill.value)
    }

    /// The part of the prompt that its residents have.
    pub(super) fn kept(&self, turn: &Prompted<'_>) -> Tokens {
        let blocks = &turn.request.prompt.blocks;
        let depth = self.residents.depth(blocks, |block| block.hash ^ turn.salt);
        turn.tokens_before(depth)
    }

    /// Whether the turn would have to compute much of its prompt.
    pub(super) fn lacks_much_of(&self, turn: &Prompted<'_>) -> bool {
        let short = self.seen.capacity.map_or(SHORT_PROMPT, Capacity::short_prompt);
        turn.prompt() - self.kept(turn) >= short
    }

    /// The memory that the turn would add.
    pub(super) fn needed_by(&self, id: ConversationId, turn: &Prompted<'_>) -> Tokens {
        match self.seen.capacity {
            Some(Capacity::Slots { .. }) if self.residents.contains(id) => Tokens::ZERO,
            Some(Capacity::Slots { each, .. }) => each,
            _ => turn.prompt() - self.kept(turn) + turn.output(),
        }
    }

    pub(super) fn displacement(
        &self,
        id: ConversationId,
        turn: &Prompted<'_>,
        now: Instant,
    ) -> Displacement {
        let Some(size) = self.size() else { return Displacement::default() };
        self.residents.displacement(
            id,
            self.residents.used() + self.needed_by(id, turn) - size,
            now,
        )
    }

    /// Idle residents leave until `needed` more fits.
    pub(super) fn make_room(&mut self, needed: Tokens, conversations: &mut Conversations) {
        let size = self.size().unwrap_or_default();
        while (self.residents.used() + needed > size || self.residents.count() > MOST_RESIDENTS)
            && let Some(id) = self.residents.next_to_leave()
        {
            self.residents.remove(id);
            if let Some(last) = conversations.get_mut(id).and_then(|one| one.last.as_mut()) {
                last.displaced_at = Some(self.written);
            }
        }
    }

    /// Whether the turns under way will take the memory of one that ends.
    pub(super) fn is_overrun(&self) -> bool {
        self.size().is_some_and(|size| self.residents.used() > OVERRUN * size)
    }

    /// Follows the engine's eviction after a turn has begun or ended.
    pub(super) fn settle(&mut self, conversations: &mut Conversations, now: Instant) {
        self.make_room(Tokens::ZERO, conversations);
        if self.size().is_some_and(|size| self.residents.used() > size) {
            self.overfull_at = now;
        }
    }

    /// Counts the time that it takes to compute `tokens` again.
    pub(super) fn charge(&mut self, time: Millis, tokens: Tokens) {
        let whole_memory = time * (self.size().unwrap_or_default() / tokens.max(Tokens(1.0)));
        self.refill.add(whole_memory.0, REFILL_MEMORY);
        self.overspent = self.overspent.min(self.burst()) + time;
    }

    /// It says nothing of the size, but holding cannot protect a context that is never found.
    pub(super) fn note_lost_hit(&mut self, expected: Expected) {
        if matches!(expected, Expected::Kept(_)) {
            self.had_chance_to_hit = true;
            self.found.add(0.0, FOUND_MEMORY);
        }
    }

    /// A turn was answered, whose turn before ended at `since`. `cached` is the share of its prompt
    /// that the engine says it had.
    pub(super) fn correct(&mut self, expected: Expected, cached: Option<f64>, since: Instant) {
        self.had_chance_to_hit |= matches!(expected, Expected::Kept(_)) && self.overfull_at < since;
        let Some(cached) = cached else { return };
        match expected {
            // Such a miss says nothing of the size.
            Expected::Kept(share) if cached < FOUND * share && self.overfull_at >= since => {}
            Expected::Kept(share) => {
                let found = cached >= FOUND * share;
                self.found.add(f64::from(found), FOUND_MEMORY);
                if !found {
                    self.correction = (self.correction * SHRINKAGE).max(LEAST_SIZE);
                } else if self.correction < 1.0 {
                    self.correction = (self.correction * RECOVERY).min(1.0);
                }
            }
            Expected::Lost { share, surely, charged } if cached >= share => {
                self.overspent = (self.overspent - charged).max(Millis::ZERO);
                if surely {
                    self.correction = (self.correction * GROWTH).min(MOST_SIZE);
                } else if self.correction < 1.0 {
                    self.correction = (self.correction / SHRINKAGE).min(1.0);
                }
            }
            Expected::Lost { .. } | Expected::Unsure => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_miss_shrinks_the_size_only_if_the_residents_should_have_fitted() {
        let mut memory = Memory::new(Sighting {
            slot: 0,
            epoch: 0,
            capacity: Some(Capacity::Tokens(Tokens(1e5))),
            can_serve: true,
            is_idle: false,
            never_hits: false,
        });
        memory.overfull_at = Instant::START + Millis(10.0);
        for _ in 0..100 {
            memory.correct(Expected::Kept(0.9), Some(0.1), Instant::START);
        }
        assert!(memory.size() == Some(Tokens(1e5)) && memory.keeps_contexts());
        memory.correct(Expected::Kept(0.9), Some(0.1), Instant::START + Millis(20.0));
        assert!(memory.size() < Some(Tokens(1e5)));
    }
}
