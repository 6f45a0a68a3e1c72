//! Long conversations, each known by blocks near the end of its last prompt.
//!
//! An agent's own session header counts only on a prompt that shows a reply, so that a side call,
//! such as one for a title, cannot take the conversation's place.

use std::collections::HashMap;
use std::sync::Arc;

use hashlink::LinkedHashMap;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::blocks::bytes_before;
use super::engine::{EngineCache, Expected, LongPrompt, Placement};
use super::turn::{ConversationId, LastTurn, Turn};
use crate::model::{Instant, Prompt};
use crate::routing::mean::Mean;
use crate::routing::request::Request;

/// Beyond this many, the one that was heard from longest ago is forgotten.
const MOST_REMEMBERED: usize = 50_000;
/// Questions on one document share a prefix too, but only a conversation keeps growing. One that
/// shows no reply must have grown this often in a row, as questions do once in 120 times.
const MOST_GROWTH: u8 = 4;
/// After this many times that, a conversation counts as new, as a person's does after thinking, and
/// is never held.
const REBUILDS_UNTIL_NEW: f64 = 100.0;
/// Turns that the share of returning ones looks back on.
const RETURNS_MEMORY: u32 = 128;

/// Dropping it ends the turn.
pub(crate) struct OpenTurn {
    conversations: Conversations,
    pub(crate) turn: Turn,
}

/// Through which gateway a turn comes. Another's is heard of only when it is sent.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Via {
    Here,
    Elsewhere,
    HeldElsewhere,
}

/// Nothing is taken under its lock.
#[derive(Clone)]
pub(crate) struct Conversations(Arc<Mutex<ConversationTable>>);

struct ConversationTable {
    all: LinkedHashMap<ConversationId, Conversation>,
    by_mark: HashMap<u64, ConversationId>,
    turns: u64,
    returns: Mean,
    now: Instant,
}

#[derive(Default)]
struct Conversation {
    /// What its next turn is recognised by.
    marks: SmallVec<[u64; 3]>,
    /// The number of the turn that waits or is under way.
    open: Option<u64>,
    /// That one has been sent.
    is_placed: bool,
    /// The last was another gateway's, whose end may not be known here yet.
    is_elsewhere: bool,
    idle_since: Instant,
    /// Counts up for each prompt that was longer than the one before. Another counts down if it
    /// shows a reply, and otherwise starts the count again.
    growth: u8,
    /// Of a turn that was never sent.
    waiting_since: Option<Instant>,
    last: Option<(LastTurn, Arc<EngineCache>)>,
}

impl Conversation {
    fn has_grown_to(&self, prompt: &Prompt) -> bool {
        self.last.as_ref().is_some_and(|(last, _)| prompt.bytes > last.prompt)
    }

    fn growth_with(&self, prompt: &Prompt) -> u8 {
        match self.has_grown_to(prompt) {
            true => (self.growth + 1).min(MOST_GROWTH),
            false if prompt.mid_conversation => self.growth.saturating_sub(1),
            false => 0,
        }
    }
}

impl Default for Conversations {
    fn default() -> Self {
        let (all, by_mark) = Default::default();
        let table = ConversationTable {
            all,
            by_mark,
            turns: 0,
            returns: Mean::guess(0.0),
            now: Instant::START,
        };
        Self(Arc::new(Mutex::new(table)))
    }
}

impl Conversations {
    /// The turn that a request would be. It changes nothing.
    pub(crate) fn preview(&self, request: &Request, salt: u64, now: Instant) -> Option<Turn> {
        let table = self.0.lock();
        Some(table.turn(table.recognise(request, salt)?, request, Via::Here, now))
    }

    pub(crate) fn open(
        &self,
        request: &Request,
        salt: u64,
        arrival: Via,
        now: Instant,
    ) -> OpenTurn {
        let table = &mut *self.0.lock();
        (table.turns, table.now) = (table.turns + 1, table.now.max(now));
        let id = table.recognise(request, salt).unwrap_or_else(|| table.begin());
        let turn = table.turn(id, request, arrival, now);
        table.returns.add(f64::from(turn.is_returning), RETURNS_MEMORY);
        if let Some(conversation) = table.all.to_back(&id) {
            (conversation.open, conversation.is_elsewhere) =
                (Some(turn.number), arrival != Via::Here);
            conversation.waiting_since = Some(turn.waiting_since);
        }
        OpenTurn { conversations: self.clone(), turn }
    }

    /// The first `shared` blocks of its prompt are common to many conversations.
    pub(crate) fn place(
        &self,
        prompt: LongPrompt<'_>,
        shared: usize,
        cache: &Arc<EngineCache>,
        at: &Placement,
    ) -> Expected {
        let LongPrompt { turn, request, salt, .. } = prompt;
        let before = self.0.lock().all.get(&turn.conversation).and_then(|it| it.last.clone());
        let here = before.as_ref().filter(|(_, there)| Arc::ptr_eq(there, cache));
        let (resident, expected) = cache.place(prompt, here.map(|(last, _)| last), at);
        if let Some((last, there)) = before.as_ref().filter(|_| here.is_none()) {
            there.abandon(last.resident);
        }
        let blocks = &request.prompt.blocks;
        let last = LastTurn {
            backend: cache.number(),
            resident,
            prompt: request.prompt.bytes,
            settled_block: blocks.len().checked_sub(2).map(|at| (at, blocks[at].hash)),
            rebuild: at.rebuild,
        };
        let mut table = self.0.lock();
        table.mark(turn.conversation, request, salt, shared);
        let is_open = table.all.get_mut(&turn.conversation).is_some_and(|it| {
            if it.waiting_since.take().is_some() {
                it.growth = it.growth_with(&request.prompt);
            }
            (it.last, it.is_placed) = (Some((last, cache.clone())), it.open.is_some());
            it.is_placed
        });
        drop(table);
        // Its client left while it was being sent.
        if !is_open {
            cache.end_turn(resident, at.now);
        }
        expected
    }

    /// The conversations that have a turn under way through this gateway.
    pub(crate) fn open_here(&self) -> Vec<u64> {
        let table = self.0.lock();
        let open = table.all.iter().filter(|(_, it)| it.open.is_some() && !it.is_elsewhere);
        open.map(|(id, _)| id.0).collect()
    }

    pub(crate) fn set_time(&self, now: Instant) {
        let mut table = self.0.lock();
        table.now = table.now.max(now);
    }
}

impl ConversationTable {
    /// The conversation that `request` goes on with. One that is open has branched, and is no match.
    fn recognise(&self, request: &Request, salt: u64) -> Option<ConversationId> {
        let blocks = request.prompt.blocks.iter().rev().map(|block| block.hash);
        let marks = blocks.chain(request.names_session.then_some(request.session));
        let mut known = marks.filter_map(|mark| self.by_mark.get(&(mark ^ salt)).copied());
        let may_go_on = |it: &Conversation| {
            it.open.is_none() || (it.is_elsewhere && it.has_grown_to(&request.prompt))
        };
        known.find(|id| self.all.get(id).is_some_and(may_go_on))
    }

    fn turn(&self, id: ConversationId, request: &Request, arrival: Via, now: Instant) -> Turn {
        let new = Conversation::default();
        let known = self.all.get(&id).unwrap_or(&new);
        let last = known.last.as_ref().map(|(last, _)| *last);
        let knows_pause = known.open.is_none() && arrival != Via::HeldElsewhere;
        let pause = knows_pause.then(|| now - known.idle_since);
        let needed = if request.prompt.mid_conversation { 1 } else { MOST_GROWTH };
        let is_returning = known.growth_with(&request.prompt) >= needed
            && last
                .is_some_and(|last| pause.unwrap_or_default() < REBUILDS_UNTIL_NEW * last.rebuild);
        Turn {
            conversation: id,
            number: self.turns,
            last,
            is_returning,
            pause: pause.filter(|_| is_returning),
            idle_since: known.idle_since,
            goes_on: self.returns.value,
            waiting_since: known.waiting_since.filter(|_| is_returning).unwrap_or(now),
        }
    }

    fn begin(&mut self) -> ConversationId {
        if self.all.len() >= MOST_REMEMBERED
            && let Some(oldest) =
                self.all.iter().find(|(_, it)| it.open.is_none()).map(|(id, _)| *id)
            && let Some(conversation) = self.all.remove(&oldest)
        {
            self.unmark(oldest, &conversation.marks);
        }
        self.all.insert(ConversationId(self.turns), Conversation::default());
        ConversationId(self.turns)
    }

    /// Agents edit the end of a prompt, so a block three quarters into its own part is a mark too.
    fn mark(&mut self, id: ConversationId, request: &Request, salt: u64, shared: usize) {
        let own = request.prompt.blocks.get(shared..).unwrap_or_default();
        let begins = bytes_before(&request.prompt.blocks, shared).0;
        let three_quarters = begins + request.prompt.bytes.0.saturating_sub(begins) * 3 / 4;
        let inner = own[..own.partition_point(|block| block.end.0 <= three_quarters)].last();
        let blocks = own.last().into_iter().chain(inner).map(|block| block.hash);
        let marks = blocks.chain(request.names_session.then_some(request.session));
        let marks: SmallVec<[u64; 3]> = marks.map(|mark| mark ^ salt).collect();
        let Some(conversation) = self.all.get_mut(&id) else { return };
        let before = std::mem::replace(&mut conversation.marks, marks.clone());
        self.unmark(id, &before);
        self.by_mark.extend(marks.into_iter().map(|mark| (mark, id)));
    }

    fn unmark(&mut self, id: ConversationId, marks: &[u64]) {
        for mark in marks {
            if self.by_mark.get(mark) == Some(&id) {
                self.by_mark.remove(mark);
            }
        }
    }
}

impl Drop for OpenTurn {
    fn drop(&mut self) {
        let mut table = self.conversations.0.lock();
        let now = table.now;
        let conversation = table.all.get_mut(&self.turn.conversation);
        let Some(conversation) = conversation.filter(|it| it.open == Some(self.turn.number)) else {
            return;
        };
        (conversation.open, conversation.idle_since) = (None, now);
        let was_placed = std::mem::take(&mut conversation.is_placed);
        let last = conversation.last.clone().filter(|_| was_placed);
        drop(table);
        last.into_iter().for_each(|(last, cache)| cache.end_turn(last.resident, now));
    }
}
