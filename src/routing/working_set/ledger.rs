//! Which conversation is on which engine, kept up to date as turns begin, are sent and end.

use std::collections::BTreeMap;

use super::conversations::{Conversations, Expected, LastTurn};
use super::holding::HeldTurn;
use super::memory::{Capacity, Memory, Sighting};
use super::residents::Resident;
use super::{ConversationId, Prompted};
use crate::config::Priority;
use crate::model::{ByteCount, Instant, Millis, Tokens, Usage};
use crate::routing::CacheCheck;
use crate::routing::learning::mean::Mean;

/// An idle resident is expected back for this many times what its context takes to rebuild. Tuned
/// in virtual time. It cannot be learned from the pauses seen, as an ended session has none.
const LEASE: f64 = 20.0;
/// After this many leases a conversation counts as new, as a person's does after thinking, and is
/// never held. A judgement.
const LEASES_UNTIL_NEW: f64 = 5.0;
/// Turns that the share of returning ones looks back on. A judgement.
const RETURNS_MEMORY: u32 = 128;
/// A context is surely gone once this share of the memory was written beyond its own size.
/// A judgement.
const SURELY_OVERWRITTEN: f64 = 0.25;
/// A context that should be lost was found if the engine had this share of it. A judgement.
const FOUND_AGAIN: f64 = 0.9;

/// A turn that repeats this share of the last has edited only its end. In recorded sessions 95% of
/// turns repeat 95%, and a block is up to 6% of a prompt.
const UNEDITED_SHARE: f64 = 0.88;

pub(super) struct Ledger {
    pub(super) conversations: Conversations,
    /// By the backend's slot.
    pub(super) engines: BTreeMap<usize, Memory>,
    /// Interactive work comes first, and then the one that has waited longest.
    pub(super) held: Vec<HeldTurn>,
    /// By the pool's salt, the first of those that other gateways hold.
    pub(super) held_elsewhere: BTreeMap<u64, (Priority, Instant)>,
    /// The recent share of long prompts that go on with a conversation.
    returns: Mean,
    pub(super) now: Instant,
    observed_at: Instant,
}

/// What sending a turn to one backend would mean for the working set.
#[derive(Clone, Copy, Default)]
pub(crate) struct Prospect {
    /// The part of the prompt that the backend has.
    pub(crate) cached: Tokens,
    /// The part that its last turn had, wherever that is now.
    pub(crate) repeated: Tokens,
    /// Its cache thrashes, and it is not this conversation's turn to rebuild a context there.
    pub(crate) closed: bool,
    /// What the residents that it displaces would have to compute again.
    pub(crate) displaced: Millis,
    /// The conversation is a resident of this backend.
    pub(crate) is_home: bool,
    /// The conversation is a resident of another backend, and would leave its context behind.
    pub(crate) is_move: bool,
    /// The contexts of the other residents that are expected back.
    pub(crate) neighbours: Tokens,
    /// The chance that another turn follows.
    pub(crate) goes_on: f64,
}

/// Through which gateway a turn comes. Another's is heard of only when it is sent.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Arrival {
    Here,
    Elsewhere,
    HeldElsewhere,
}

/// A turn that is sent to a backend.
pub(crate) struct Placement {
    pub(crate) slot: usize,
    /// The blocks of its prompt that many conversations share.
    pub(crate) shared: usize,
    pub(crate) cached: Tokens,
    /// The time that the rest of its prompt takes there, and that all of its own part would.
    pub(crate) prefill: Millis,
    pub(crate) rebuild: Millis,
}

impl Default for Ledger {
    fn default() -> Self {
        Self {
            conversations: Conversations::default(),
            engines: BTreeMap::new(),
            held: Vec::new(),
            held_elsewhere: BTreeMap::new(),
            returns: Mean::guess(0.0),
            now: Instant::START,
            observed_at: Instant::START,
        }
    }
}

impl Ledger {
    /// `fleet` is every backend.
    pub(super) fn observe(&mut self, fleet: &[Sighting]) {
        let elapsed = self.now - std::mem::replace(&mut self.observed_at, self.now);
        let waits = self.longest_waits();
        let mut before = std::mem::take(&mut self.engines);
        for &seen in fleet {
            let kept = before.remove(&seen.slot).filter(|memory| memory.seen.epoch == seen.epoch);
            let mut memory = kept.unwrap_or_else(|| Memory::new(seen));
            memory.seen = seen;
            memory.pass_time(elapsed, waits.get(&seen.slot).copied().unwrap_or_default());
            self.engines.insert(seen.slot, memory);
        }
    }

    /// Returns the conversation, and the number of this turn.
    pub(super) fn open(&mut self, turn: &Prompted<'_>, arrival: Arrival) -> (ConversationId, u64) {
        let (known, now) = (self.conversations.recognise(turn.request, turn.salt), self.now);
        let id = known.unwrap_or_else(|| self.conversations.begin(now));
        let Some(conversation) = self.conversations.get_mut(id) else { return (id, 0) };
        let is_pause_unknown = conversation.is_open || arrival == Arrival::HeldElsewhere;
        let pause = if is_pause_unknown { Millis::ZERO } else { now - conversation.idle_since };
        (conversation.turns, conversation.is_elsewhere) =
            (conversation.turns + 1, arrival != Arrival::Here);
        let is_soon = |last: LastTurn| pause < LEASES_UNTIL_NEW * LEASE * last.rebuild;
        conversation.is_open = true;
        conversation.is_returning =
            conversation.last.is_some_and(is_soon) && conversation.goes_on_with(turn.request);
        self.returns.add(f64::from(conversation.is_returning), RETURNS_MEMORY);
        if let Some(memory) = conversation.last.and_then(|last| self.engines.get_mut(&last.slot)) {
            memory.residents.set_idle(id, None);
            if conversation.is_returning && arrival != Arrival::HeldElsewhere {
                memory.note_pause(pause);
            }
        }
        (id, conversation.turns)
    }

    /// Whether the open turn adds to the last one, and changes at most the end of it.
    pub(super) fn extends(
        &self,
        id: ConversationId,
        turn: &Prompted<'_>,
        matched: ByteCount,
    ) -> bool {
        self.conversations.get(id).and_then(|one| one.last).is_some_and(|last| {
            turn.request.prompt.bytes > last.prompt
                && matched.as_f64() >= UNEDITED_SHARE * last.prompt.as_f64()
        })
    }

    /// The slot of the engine whose resident it is.
    pub(super) fn home(&self, id: ConversationId) -> Option<usize> {
        let slot = self.conversations.get(id)?.last?.slot;
        self.engines.get(&slot)?.residents.contains(id).then_some(slot)
    }

    /// `indexed` is the part of the prompt that the prefix index finds on the backend.
    pub(super) fn prospect(
        &self,
        id: ConversationId,
        turn: &Prompted<'_>,
        slot: usize,
        indexed: Tokens,
    ) -> Option<Prospect> {
        let (conversation, memory) = (self.conversations.get(id)?, self.engines.get(&slot)?);
        let (kept, home) = (memory.kept(turn), self.home(id));
        let cached = match conversation.last.filter(|last| last.slot == slot) {
            _ if memory.size().is_none() => indexed,
            // The index knows of short requests too, so it has the last word on what is lost.
            Some(_) if home.is_some() && indexed < kept && !memory.offloads() => indexed,
            Some(last) if home.is_some() => indexed.max(kept).max(turn.repeated(&last)),
            Some(last @ LastTurn { displaced_at: Some(written), .. }) => {
                let left = turn.sizes.prompt_tokens(last.prompt) - (memory.written - written);
                indexed.min(kept.max(left))
            }
            _ => indexed,
        };
        Some(Prospect {
            cached,
            repeated: conversation.last.map_or(Tokens::ZERO, |last| turn.repeated(&last)),
            closed: conversation.is_returning
                && home != Some(slot)
                && !self.is_open(id, turn, slot),
            displaced: memory.displacement(id, turn, self.now).rebuild,
            is_home: home == Some(slot),
            is_move: home.is_some_and(|home| home != slot),
            neighbours: memory.residents.live(Some(id), self.now).1,
            goes_on: self.returns.value,
        })
    }

    pub(super) fn place(&mut self, id: ConversationId, turn: &Prompted<'_>, at: &Placement) {
        self.withdraw_promise(id);
        let home = self.home(id);
        self.conversations.mark(id, turn.request, turn.salt, at.shared);
        let Some(conversation) = self.conversations.get_mut(id) else { return };
        let (last, is_returning) = (conversation.advance(turn.request), conversation.is_returning);
        let Some(memory) = self.engines.get_mut(&at.slot) else { return };
        let expected = match last {
            Some(_) if home == Some(at.slot) => Expected::Kept(at.cached / turn.prompt()),
            Some(last) if is_returning && memory.lacks_much_of(turn) => {
                memory.charge(at.prefill, turn.prompt() - at.cached);
                expected_after_leaving(memory, &last, turn, at)
            }
            _ => Expected::Unsure,
        };
        memory.written += memory.needed_by(id, turn);
        let goes_on = if is_returning { 1.0 } else { self.returns.value };
        let resident = resident(turn, memory.seen.capacity, at.rebuild, goes_on);
        memory.residents.remove(id);
        memory.residents.insert(id, resident);
        let blocks = &turn.request.prompt.blocks;
        conversation.last = Some(LastTurn {
            slot: at.slot,
            prompt: turn.request.prompt.bytes,
            settled_block: blocks.len().checked_sub(2).map(|at| (at, blocks[at].hash)),
            rebuild: at.rebuild,
            displaced_at: None,
            expected: if at.cached > Tokens::ZERO || home.is_none() {
                expected
            } else {
                Expected::Unsure
            },
        });
        memory.settle(&mut self.conversations, self.now);
        if let Some(left) =
            home.filter(|&home| home != at.slot).and_then(|home| self.engines.get_mut(&home))
        {
            left.residents.remove(id);
        }
    }

    /// The turn was answered, and `usage` may say how much of its prompt the engine had.
    pub(super) fn learn(&mut self, id: ConversationId, usage: Usage, check: CacheCheck) {
        let counts = usage.prompt_tokens.zip(usage.cached_tokens);
        let cached = counts.map(|(all, cached)| cached / all.max(Tokens(1.0)));
        if let Some(conversation) = self.conversations.get(id)
            && let Some(last) = conversation.last
            && let Some(memory) = self.engines.get_mut(&last.slot)
        {
            match check {
                CacheCheck::Rewritten => {}
                CacheCheck::Lost(_) => memory.note_lost_hit(last.expected),
                CacheCheck::Ordinary | CacheCheck::Hit => {
                    memory.correct(last.expected, cached, conversation.idle_since)
                }
            }
        }
    }

    pub(super) fn is_latest(&self, id: ConversationId, turn: u64) -> bool {
        self.conversations.get(id).is_none_or(|conversation| conversation.turns == turn)
    }

    pub(super) fn close(&mut self, id: ConversationId) {
        self.held.retain(|one| one.id != id);
        self.withdraw_promise(id);
        let Some(conversation) = self.conversations.get_mut(id) else {
            // It was forgotten during its turn, and must not stay busy for ever.
            return self.engines.values_mut().for_each(|memory| memory.residents.remove(id));
        };
        (conversation.is_open, conversation.idle_since) = (false, self.now);
        if let Some(memory) = conversation.last.and_then(|last| self.engines.get_mut(&last.slot)) {
            memory.residents.set_idle(id, Some(self.now));
            if memory.is_overrun() {
                memory.settle(&mut self.conversations, self.now);
            }
        }
    }

    fn withdraw_promise(&mut self, id: ConversationId) {
        if self.conversations.get(id).is_none_or(|one| one.held_since.is_some()) {
            for memory in self.engines.values_mut() {
                memory.promised_to.take_if(|promised| *promised == id);
            }
        }
    }
}

fn expected_after_leaving(
    memory: &Memory,
    last: &LastTurn,
    turn: &Prompted<'_>,
    at: &Placement,
) -> Expected {
    let (had, kept) = (turn.repeated(last), memory.kept(turn));
    if last.slot != at.slot || had <= kept {
        return Expected::Unsure;
    }
    let overwritten = had + SURELY_OVERWRITTEN * memory.size().unwrap_or_default();
    Expected::Lost {
        share: (kept + FOUND_AGAIN * (had - kept)) / turn.prompt(),
        surely: last.displaced_at.is_some_and(|written| memory.written - written > overwritten),
        charged: at.prefill,
    }
}

/// `goes_on` is the chance that it has another turn.
fn resident(
    turn: &Prompted<'_>,
    capacity: Option<Capacity>,
    rebuild: Millis,
    goes_on: f64,
) -> Resident {
    let blocks = &turn.request.prompt.blocks;
    let slot = capacity.and_then(|capacity| match capacity {
        Capacity::Slots { each, .. } => Some(each),
        Capacity::Tokens(_) => None,
    });
    let end = |at: usize| match slot {
        Some(_) => Tokens::ZERO,
        None => turn.tokens_before(at + 1),
    };
    Resident {
        blocks: blocks
            .iter()
            .enumerate()
            .map(|(at, block)| (block.hash ^ turn.salt, end(at)))
            .collect(),
        rest: slot.unwrap_or(turn.prompt() - turn.tokens_before(blocks.len()) + turn.output()),
        rebuild,
        lease: goes_on * LEASE * rebuild,
        idle_since: None,
        is_batch: turn.request.is_batch(),
    }
}
