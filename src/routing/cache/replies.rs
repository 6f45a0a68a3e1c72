//! What an engine's last replies say of its cache, and whether eviction can explain a miss.
//!
//! It cannot if the engine had just computed the same prefix, and took in little since. Then the
//! engine renders the prompt otherwise than it was hashed, which says nothing of the cache's size.
//!
//! A reply with no count means zero, once the backend has given one for that model and API.

use std::collections::VecDeque;

use hashlink::LruCache;

use crate::model::{Block, ByteCount, Instant, Millis, Prompt, Tokens};

/// Reported cached tokens may differ from ours by a few blocks and a share, since ours come from bytes.
const SLACK: Tokens = Tokens(256.0);
const SLACK_SHARE: f64 = 0.25;
/// Replies that are remembered for each backend.
const MOST_REPLIES: usize = 64;
const MOST_ROUTES: usize = 64;
/// After this many replies in a row with no count, the engine is taken to have stopped giving one.
const MOST_OMITTED: u32 = 256;
/// Paid APIs expire a prefix, and Ollama unloads a model, after five minutes.
const SURELY_NOT_EXPIRED: Millis = Millis::seconds(240.0);
/// A prefix outlasts this share of the room beside it, or of what another was seen to outlast.
const SHARE_OF_ROOM: f64 = 0.25;
const SHARE_OF_OUTLASTED: f64 = 0.5;

/// How a reply's cached tokens compare with what was expected.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum CacheCheck {
    /// No count, little expected, or a miss that eviction can explain.
    #[default]
    Ordinary,
    Hit,
    Lost(LostHit),
    /// The template may have rendered earlier turns anew, so that nothing was sure.
    Rewritten,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LostHit {
    pub(crate) expected: Tokens,
    pub(crate) found: Tokens,
    /// Where in the prompt `found` ends.
    pub(crate) offset: ByteCount,
    /// When the engine last had what it lacked.
    pub(crate) cached_at: Instant,
    pub(crate) at: Instant,
}

/// A reply with a count of cached tokens.
pub(crate) struct CountedReply<'a> {
    pub(crate) prompt: &'a Prompt,
    /// Keeps models apart.
    pub(crate) salt: u64,
    pub(crate) tokens: Tokens,
    pub(crate) expected: Tokens,
    pub(crate) found: Tokens,
    pub(crate) generated: Tokens,
    /// What the cache's clock advanced by for it.
    pub(crate) clocked: Tokens,
    pub(crate) sent_at: Instant,
    pub(crate) end: Traffic,
}

/// A backend at the end of a reply.
#[derive(Clone, Copy)]
pub(crate) struct Traffic {
    pub(crate) at: Instant,
    pub(crate) epoch: u64,
    pub(crate) clock: u64,
    /// All requests so far.
    pub(crate) sent: u64,
    /// The other requests in flight, and their memory.
    pub(crate) beside: u64,
    pub(crate) memory: Tokens,
    /// It also serves requests of which nothing is known here.
    pub(crate) has_strangers: bool,
}

/// What else an engine did between two requests.
#[derive(Clone, Copy)]
struct Gap {
    requests: u64,
    tokens: Tokens,
}

struct Remembered {
    blocks: Box<[Block]>,
    bytes: ByteCount,
    salt: u64,
    tokens: Tokens,
    end: Traffic,
    taken_in: Tokens,
    /// What its prefix had outlasted, if that was found.
    outlasted: Option<Gap>,
}

pub(super) struct Replies {
    /// The oldest first.
    recent: VecDeque<Remembered>,
    /// The tokens that the engine says it has computed.
    taken_in: Tokens,
    /// For each route that has given a count, the replies without one since.
    omitted: LruCache<u64, u32>,
}

impl Default for Replies {
    fn default() -> Self {
        Self {
            recent: VecDeque::new(),
            taken_in: Tokens::ZERO,
            omitted: LruCache::new(MOST_ROUTES),
        }
    }
}

impl Replies {
    /// Some engines leave out a count of zero.
    pub(super) fn count(&mut self, route: u64, given: Option<Tokens>) -> Option<Tokens> {
        if given.is_some() {
            self.omitted.insert(route, 0);
            return given;
        }
        let omitted = self.omitted.get_mut(&route).filter(|omitted| **omitted < MOST_OMITTED)?;
        *omitted += 1;
        Some(Tokens::ZERO)
    }

    pub(super) fn check(
        &mut self,
        reply: &CountedReply<'_>,
        capacity: Option<Tokens>,
    ) -> CacheCheck {
        let mut outlasted = None;
        let check = if reply.prompt.rewrite.is_some() {
            CacheCheck::Rewritten
        } else if falls_short(reply.found, reply.expected) {
            self.lost(reply, capacity).map_or(CacheCheck::Ordinary, CacheCheck::Lost)
        } else if falls_short(Tokens::ZERO, reply.expected) {
            let holder = self.last_with(reply, reply.offset_of(reply.found - SLACK));
            outlasted = holder.map(|holder| self.least_gap(holder, reply));
            CacheCheck::Hit
        } else {
            CacheCheck::Ordinary
        };
        self.taken_in += (reply.tokens - reply.found).max(Tokens::ZERO) + reply.generated;
        if reply.tokens > SLACK {
            if self.recent.len() == MOST_REPLIES {
                self.recent.pop_front();
            }
            self.recent.push_back(Remembered {
                blocks: reply.prompt.blocks.as_slice().into(),
                bytes: reply.prompt.bytes,
                salt: reply.salt,
                tokens: reply.tokens,
                end: reply.end,
                taken_in: self.taken_in,
                outlasted,
            });
        }
        check
    }

    /// Whether the engine found the turn before, although a template may rewrite it `from` there on.
    /// `None` if this reply does not tell.
    pub(super) fn survived(&self, reply: &CountedReply<'_>, from: ByteCount) -> Option<bool> {
        let last_turn = self.last_with(reply, from)?;
        let round = last_turn.tokens * (1.0 - from.as_f64() / last_turn.bytes.as_f64());
        (round > SLACK).then(|| reply.found > last_turn.tokens - round / 2.0)
    }

    fn lost(&self, reply: &CountedReply<'_>, capacity: Option<Tokens>) -> Option<LostHit> {
        let holder = self.last_with(reply, reply.offset_of(reply.found + SLACK))?;
        let gap = self.most_gap(holder, reply)?;
        // Ours comes from bytes, and an image can put that far off.
        let expected = reply.expected.min(holder.tokens);
        let room = capacity.map_or(Tokens::ZERO, |capacity| capacity - holder.tokens);
        let mut outlasted = self.recent.iter().filter_map(|other| other.outlasted);
        let is_small = (gap.requests == 0 && gap.tokens < SLACK)
            || gap.tokens < SHARE_OF_ROOM * room
            || outlasted.any(|longer| {
                gap.requests <= longer.requests && gap.tokens < SHARE_OF_OUTLASTED * longer.tokens
            });
        (is_small && falls_short(reply.found, expected)).then(|| LostHit {
            expected,
            found: reply.found,
            offset: reply.offset_of(reply.found),
            cached_at: holder.end.at,
            at: reply.end.at,
        })
    }

    /// The last request that had ended when this one was sent, with the same prompt past `offset`.
    fn last_with(&self, reply: &CountedReply<'_>, offset: ByteCount) -> Option<&Remembered> {
        let blocks = &reply.prompt.blocks;
        let at = blocks.partition_point(|block| block.end <= offset);
        let block = blocks.get(at)?;
        self.recent.iter().rfind(|other| {
            other.blocks.get(at) == Some(block)
                && (other.salt, other.end.epoch) == (reply.salt, reply.end.epoch)
                && other.end.at <= reply.sent_at
        })
    }

    /// Only the replies that ended in between. Once a request runs, its prefix is safe.
    fn least_gap(&self, earlier: &Remembered, reply: &CountedReply<'_>) -> Gap {
        let between = || {
            self.recent.iter().filter(|it| it.end.at > earlier.end.at && it.end.at <= reply.sent_at)
        };
        let taken_in = between().next_back().map_or(earlier.taken_in, |last| last.taken_in);
        Gap { requests: between().count() as u64, tokens: taken_in - earlier.taken_in }
    }

    /// All that could have displaced it. `None` if that is not known.
    fn most_gap(&self, earlier: &Remembered, reply: &CountedReply<'_>) -> Option<Gap> {
        let (then, now) = (earlier.end, reply.end);
        if then.has_strangers || now.has_strangers || reply.sent_at - then.at > SURELY_NOT_EXPIRED {
            return None;
        }
        // The clock knows of other gateways' requests and of those cut short, but not of misses.
        let clocked = Tokens::from(now.clock.saturating_sub(then.clock)) - reply.clocked;
        Some(Gap {
            requests: now.sent.saturating_sub(then.sent + 1) + then.beside,
            tokens: clocked.max(self.taken_in - earlier.taken_in) + then.memory.max(now.memory),
        })
    }
}

impl CountedReply<'_> {
    fn offset_of(&self, tokens: Tokens) -> ByteCount {
        ByteCount((self.prompt.bytes.as_f64() * (tokens / self.tokens.max(Tokens(1.0)))) as u64)
    }
}

pub(super) fn falls_short(tokens: Tokens, of: Tokens) -> bool {
    tokens + SLACK + SLACK_SHARE * of < of
}
