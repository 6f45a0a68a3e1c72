//! Who waits for a place in memory, and who is let in next.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::Waker;

use super::ledger::Ledger;
use super::memory::Memory;
use super::{ConversationId, Prompted};
use crate::config::Priority;
use crate::model::{Instant, Millis, Tokens};
use crate::routing::{Inquiry, Pool};

/// Of a deadline, the share that holding and the rebuilding after it may use. A judgement.
const SHARE_OF_DEADLINE: f64 = 0.8;
/// Gateways learn of each other's waits with a delay, and two must never each think the other first.
const PEERS_CLOCK_ERROR: Millis = Millis(20.0);

pub(super) struct HeldTurn {
    pub(super) id: ConversationId,
    pub(super) inquiry: Inquiry,
    pub(super) since: Instant,
    pub(super) reason: HoldReason,
    pub(super) waker: Option<Waker>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HoldReason {
    BehindOthers,
    MemoryFull,
    ResidentsBusy,
}

impl HoldReason {
    pub(crate) const ALL: [Self; 3] = [Self::BehindOthers, Self::MemoryFull, Self::ResidentsBusy];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::BehindOthers => "behind_others",
            Self::MemoryFull => "memory_full",
            Self::ResidentsBusy => "residents_busy",
        }
    }
}

impl Ledger {
    /// Holds the open turn if it must wait, and returns when it goes through at the latest.
    /// `budget` is the one that is enforced on it.
    pub(super) fn hold(
        &mut self,
        id: ConversationId,
        inquiry: &Inquiry,
        budget: Option<Millis>,
    ) -> Option<Instant> {
        let (conversation, settings) = (self.conversations.get(id)?, &inquiry.settings);
        let rebuild = conversation.last.filter(|_| conversation.is_returning)?.rebuild;
        let priority = inquiry.request.priority();
        let peers = self.held.iter().filter(|one| one.priority() == priority);
        if self.home(id).is_some() || peers.count() >= settings.queue_size {
            return None;
        }
        let timeouts = settings.queue_timeout_of(priority).min(settings.first_token_timeout).into();
        let deadline: Millis = budget.map_or(timeouts, |budget| budget.min(timeouts));
        let since = conversation.held_since.unwrap_or(self.now);
        let until = (since + settings.max_hold.into())
            .min(self.now + (SHARE_OF_DEADLINE * deadline - rebuild));
        let (turn, slots) = (Prompted::of(inquiry), self.serving(&inquiry.pool));
        let is_open = |&slot: &usize| self.is_open(id, &turn, slot);
        if until <= self.now || slots.is_empty() || slots.iter().any(is_open) {
            return None;
        }
        self.conversations.get_mut(id)?.held_since = Some(since);
        let place =
            self.held.partition_point(|one| (one.priority(), one.since) <= (priority, since));
        let is_behind = self.held[..place].iter().any(|one| one.inquiry.pool.salt == turn.salt);
        let reason = if is_behind { HoldReason::BehindOthers } else { HoldReason::MemoryFull };
        let inquiry = inquiry.clone();
        self.held.insert(place, HeldTurn { id, inquiry, since, reason, waker: None });
        Some(until)
    }

    /// Whether a conversation that is no resident of this engine may go there now.
    pub(super) fn is_open(&self, id: ConversationId, turn: &Prompted<'_>, slot: usize) -> bool {
        let Some(memory) = self.engines.get(&slot) else { return true };
        if !memory.keeps_contexts() || !memory.lacks_much_of(turn) {
            return true;
        }
        // Batch conversations give way in memory too.
        if !turn.request.is_batch() && memory.residents.has_batch() {
            return true;
        }
        let is_ahead = |one: &HeldTurn| {
            one.inquiry.pool.salt == turn.salt && one.priority() <= turn.request.priority()
        };
        match memory.promised_to {
            Some(promised) => promised == id,
            None if self.held.iter().any(is_ahead) => false,
            None if self.is_behind_a_peer(turn.salt, (turn.request.priority(), self.now)) => false,
            None => !memory.is_thrashing() || self.has_room(memory, id, turn),
        }
    }

    /// Lets in those whose turn has come. In each pool that is strictly in the order of the line,
    /// so that a large context is not passed over for ever.
    pub(super) fn let_in(&mut self) {
        let (mut stopped, mut at) = (Vec::<Arc<Pool>>::new(), 0);
        while let Some(one) = self.held.get(at) {
            let is_behind = stopped.iter().any(|pool| Arc::ptr_eq(pool, &one.inquiry.pool));
            let place = (one.priority(), one.since - PEERS_CLOCK_ERROR);
            let reason = if is_behind || self.is_behind_a_peer(one.inquiry.pool.salt, place) {
                Some(HoldReason::BehindOthers)
            } else {
                let (id, inquiry) = (one.id, one.inquiry.clone());
                self.find_place(id, &inquiry).inspect(|_| stopped.push(inquiry.pool))
            };
            match reason {
                Some(reason) => {
                    self.held[at].reason = reason;
                    at += 1;
                }
                None => self.held.remove(at).wake(),
            }
        }
    }

    pub(super) fn let_all_through(&mut self) {
        self.held.drain(..).for_each(HeldTurn::wake);
    }

    /// By slot, the longest wait among those who could go there.
    pub(super) fn longest_waits(&self) -> BTreeMap<usize, Millis> {
        let (mut pools, mut waits) = (BTreeSet::new(), BTreeMap::new());
        for one in self.held.iter().filter(|one| pools.insert(one.inquiry.pool.salt)) {
            for slot in self.serving(&one.inquiry.pool) {
                let elsewhere = self.held_elsewhere.get(&one.inquiry.pool.salt);
                let since = elsewhere.map_or(one.since, |&(_, since)| since.min(one.since));
                waits.entry(slot).or_insert(self.now - since);
            }
        }
        waits
    }

    /// The further memory that a held turn needs.
    pub(super) fn memory_for(&self, held: &HeldTurn) -> Tokens {
        let turn = Prompted::of(&held.inquiry);
        let last = self.conversations.get(held.id).and_then(|known| known.last);
        let memory = last.and_then(|last| self.engines.get(&last.slot));
        memory.map_or(turn.prompt(), |memory| memory.needed_by(held.id, &turn))
    }

    fn is_behind_a_peer(&self, pool: u64, place: (Priority, Instant)) -> bool {
        self.held_elsewhere.get(&pool).is_some_and(|&first| first < place)
    }

    /// Promises the conversation a place, or says why there is none.
    fn find_place(&mut self, id: ConversationId, inquiry: &Inquiry) -> Option<HoldReason> {
        let (turn, slots) = (Prompted::of(inquiry), self.serving(&inquiry.pool));
        let memories = || slots.iter().filter_map(|slot| self.engines.get(slot));
        let gives_way = |memory: &Memory| !turn.request.is_batch() && memory.residents.has_batch();
        if slots.is_empty() || memories().any(|it| !it.keeps_contexts() || gives_way(it)) {
            return None;
        }
        let last = self.conversations.get(id)?.last.map(|last| last.slot);
        let rank = |memory: &&Memory| {
            let lacking = memory.displacement(id, &turn, self.now).lacking.whole();
            let has_room = self.has_room(memory, id, &turn);
            (!has_room, lacking, last != Some(memory.seen.slot), memory.residents.used().whole())
        };
        let best = memories()
            .filter(|memory| memory.promised_to.is_none())
            .filter(|memory| !memory.is_thrashing() || self.has_room(memory, id, &turn))
            .min_by_key(rank);
        let Some(slot) = best.map(|memory| memory.seen.slot) else {
            return Some(HoldReason::MemoryFull);
        };
        let memory = self.engines.get_mut(&slot)?;
        if memory.displacement(id, &turn, self.now).lacking > Tokens::ZERO {
            // Residents are seldom all idle at once, so they leave one by one.
            memory.make_room(memory.needed_by(id, &turn), &mut self.conversations);
            return Some(HoldReason::ResidentsBusy);
        }
        memory.promised_to = Some(id);
        None
    }

    /// Whether it fits without displacing anyone who is expected back.
    fn has_room(&self, memory: &Memory, id: ConversationId, turn: &Prompted<'_>) -> bool {
        let displacement = memory.displacement(id, turn, self.now);
        displacement.rebuild <= Millis::ZERO && displacement.lacking <= Tokens::ZERO
    }

    /// The slots of the pool's backends that may get new work.
    fn serving(&self, pool: &Pool) -> Vec<usize> {
        let replicas = pool.replicas.load();
        let slots = replicas.all.iter().map(|replica| replica.backend.cache.slot());
        slots
            .filter(|slot| self.engines.get(slot).is_none_or(|memory| memory.seen.can_serve))
            .collect()
    }
}

impl HeldTurn {
    pub(super) fn priority(&self) -> Priority {
        self.inquiry.request.priority()
    }

    fn wake(self) {
        self.waker.into_iter().for_each(Waker::wake);
    }
}
