//! Long conversations, each known by blocks near the end of its last prompt.

use std::collections::HashMap;

use hashlink::LinkedHashMap;
use smallvec::SmallVec;

use crate::model::{ByteCount, Instant, Millis, Tokens};
use crate::routing::Request;
use crate::routing::cache::bytes_before;

/// Beyond this many, the one that was heard from longest ago is forgotten.
const MOST_REMEMBERED: usize = 50_000;
/// Questions on one document share a prefix too, but only a conversation keeps growing. One that
/// shows no reply must have grown this often in a row, as questions do once in 120 times.
const MOST_GROWTH: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ConversationId(pub(crate) u64);

pub(super) struct Conversation {
    /// What its next turn is recognised by.
    marks: SmallVec<[u64; 3]>,
    /// A turn of it is held or under way.
    pub(super) is_open: bool,
    /// Counts its turns, so that the late end of one cannot close the next.
    pub(super) turns: u64,
    /// The last was another gateway's, whose end may not be known here yet.
    pub(super) is_elsewhere: bool,
    pub(super) idle_since: Instant,
    /// The open turn came soon enough after the last for its context to have been worth keeping.
    pub(super) is_returning: bool,
    /// Counts up for each prompt that was longer than the one before. Another counts down if it
    /// shows a reply, and otherwise starts the count again.
    growth: u8,
    /// Outlasts a turn whose client gave up, so that the next try has not waited in vain.
    pub(super) held_since: Option<Instant>,
    pub(super) last: Option<LastTurn>,
}

/// The last turn that was sent to a backend.
#[derive(Clone, Copy)]
pub(super) struct LastTurn {
    pub(super) slot: usize,
    pub(super) prompt: ByteCount,
    /// The place and the hash of its last block but one. The last ends with the prompt, and so
    /// differs whenever the text there grows.
    pub(super) settled_block: Option<(usize, u64)>,
    /// What its context takes to compute again.
    pub(super) rebuild: Millis,
    /// The engine's count of tokens written, when the conversation stopped being its resident.
    pub(super) displaced_at: Option<Tokens>,
    pub(super) expected: Expected,
}

/// What the engine should say that it had of a turn's prompt.
#[derive(Clone, Copy)]
pub(super) enum Expected {
    Unsure,
    /// This share, as the conversation was its resident.
    Kept(f64),
    /// Not this share, which it once had. `charged` is the time allowed for computing it again.
    Lost {
        share: f64,
        surely: bool,
        charged: Millis,
    },
}

#[derive(Default)]
pub(super) struct Conversations {
    all: LinkedHashMap<ConversationId, Conversation>,
    by_mark: HashMap<u64, ConversationId>,
    next_id: u64,
}

impl Conversation {
    /// Whether `request` is a further turn of it, and not just a prompt with the same start.
    pub(super) fn goes_on_with(&self, request: &Request) -> bool {
        let needed = if request.prompt.mid_conversation { 1 } else { MOST_GROWTH };
        self.growth_with(request) >= needed
    }

    /// Returns the turn before `request`, which is being sent.
    pub(super) fn advance(&mut self, request: &Request) -> Option<LastTurn> {
        (self.growth, self.held_since) = (self.growth_with(request), None);
        self.last.take()
    }

    fn growth_with(&self, request: &Request) -> u8 {
        match self.last.is_some_and(|last| request.prompt.bytes > last.prompt) {
            true => (self.growth + 1).min(MOST_GROWTH),
            false if request.prompt.mid_conversation => self.growth.saturating_sub(1),
            false => 0,
        }
    }
}

impl Conversations {
    pub(super) fn get(&self, id: ConversationId) -> Option<&Conversation> {
        self.all.get(&id)
    }

    pub(super) fn get_mut(&mut self, id: ConversationId) -> Option<&mut Conversation> {
        self.all.get_mut(&id)
    }

    /// The conversation that `request` goes on with. One that is open has branched, and is no match.
    pub(super) fn recognise(&self, request: &Request, salt: u64) -> Option<ConversationId> {
        let blocks = request.prompt.blocks.iter().rev().map(|block| block.hash);
        let marks = blocks.chain(request.names_session.then_some(request.session));
        let mut known = marks.filter_map(|mark| self.by_mark.get(&(mark ^ salt)).copied());
        let has_just_ended = |it: &Conversation| {
            it.is_elsewhere && it.last.is_some_and(|last| request.prompt.bytes > last.prompt)
        };
        known.find(|id| self.all.get(id).is_some_and(|it| !it.is_open || has_just_ended(it)))
    }

    pub(super) fn open_here(&self) -> impl Iterator<Item = ConversationId> {
        self.all.iter().filter(|(_, it)| it.is_open && !it.is_elsewhere).map(|(&id, _)| id)
    }

    pub(super) fn begin(&mut self, now: Instant) -> ConversationId {
        if self.all.len() >= MOST_REMEMBERED
            && let Some((oldest, conversation)) = self.all.pop_front()
        {
            self.unmark(oldest, &conversation.marks);
        }
        self.next_id += 1;
        let conversation = Conversation {
            marks: SmallVec::new(),
            is_open: false,
            turns: 0,
            is_elsewhere: false,
            idle_since: now,
            is_returning: false,
            growth: 0,
            held_since: None,
            last: None,
        };
        self.all.insert(ConversationId(self.next_id), conversation);
        ConversationId(self.next_id)
    }

    /// Agents edit the end of a prompt, so a block three quarters into its own part is a mark too.
    /// The first `shared` blocks are common to many conversations.
    pub(super) fn mark(&mut self, id: ConversationId, request: &Request, salt: u64, shared: usize) {
        let own = request.prompt.blocks.get(shared..).unwrap_or_default();
        let begins = bytes_before(&request.prompt.blocks, shared).0;
        let three_quarters = begins + request.prompt.bytes.0.saturating_sub(begins) * 3 / 4;
        let inner = own[..own.partition_point(|block| block.end.0 <= three_quarters)].last();
        let blocks = own.last().into_iter().chain(inner).map(|block| block.hash);
        let marks = blocks.chain(request.names_session.then_some(request.session));
        let marks: SmallVec<[u64; 3]> = marks.map(|mark| mark ^ salt).collect();
        let Some(conversation) = self.all.to_back(&id) else { return };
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
