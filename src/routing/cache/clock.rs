//! A model of one engine's cache eviction: a clock that counts the tokens written to it. A block
//! is gone once more than the cache's size has been written since its last use.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;

use super::replies::{CacheCheck, Replies, Reply};
use crate::model::{ByteCount, Prompt, Rewrite, Tokens};

/// Assumed of a cache whose size is not known, until reported cached tokens say otherwise.
/// A judgement: too large costs one miss, and too small gives up hits.
const DEFAULT_SIZE: u64 = 2_000_000;
const LARGEST_SIZE: u64 = 1 << 28;
/// Reported cached tokens may differ from ours by a few blocks and a share, since ours come from
/// bytes. A judgement.
pub(super) const SLACK: Tokens = Tokens(256.0);
const SLACK_SHARE: f64 = 0.25;
/// A miss shrinks the assumed size by one part in this many, and an unexpected hit grows it. A hit
/// is proof and a miss has other causes, so growth is faster. Tuned in virtual time.
const SHRINK_DIVISOR: u64 = 50;
const GROW_DIVISOR: u64 = 10;

pub(crate) struct CacheClock {
    /// The backend's number in the prefix index.
    slot: u16,
    now: AtomicU64,
    /// Stamps up to this one are void.
    void: AtomicU64,
    size: AtomicU64,
    largest: AtomicU64,
    /// It has reported a cached token, so it has a cache.
    has_hit: AtomicBool,
    /// Its template was last seen to keep reasoning past a user message.
    keeps_reasoning: AtomicBool,
    /// The last conversation in which a search had found tools was still cached.
    defers_tools: AtomicBool,
    /// Nothing is taken under this lock.
    replies: Mutex<Replies>,
}

impl CacheClock {
    /// `start` must be past every stamp that an earlier owner of the slot left.
    pub(crate) fn new(slot: u16, start: u64) -> Self {
        Self {
            slot,
            now: AtomicU64::new(start),
            void: AtomicU64::new(start),
            size: AtomicU64::new(DEFAULT_SIZE),
            largest: AtomicU64::new(LARGEST_SIZE),
            has_hit: AtomicBool::new(false),
            keeps_reasoning: AtomicBool::new(false),
            defers_tools: AtomicBool::new(true),
            replies: Mutex::default(),
        }
    }

    pub(crate) fn slot(&self) -> usize {
        usize::from(self.slot)
    }

    pub(crate) fn now(&self) -> u64 {
        self.now.load(Relaxed)
    }

    /// The oldest stamp whose block is still there.
    pub(crate) fn oldest(&self) -> u64 {
        self.now().saturating_sub(self.size()).max(self.void.load(Relaxed) + 1)
    }

    /// Changes when the cache is lost.
    pub(crate) fn epoch(&self) -> u64 {
        self.void.load(Relaxed)
    }

    pub(crate) fn size(&self) -> u64 {
        self.size.load(Relaxed)
    }

    pub(crate) fn set_size(&self, tokens: u64) {
        self.size.store(tokens.min(self.largest.load(Relaxed)), Relaxed);
    }

    pub(crate) fn advance(&self, tokens: u64) -> u64 {
        let tokens = tokens.clamp(1, LARGEST_SIZE);
        self.now.fetch_add(tokens, Relaxed) + tokens
    }

    /// The engine restarted.
    pub(crate) fn forget_all(&self) {
        self.void.store(self.now(), Relaxed);
        *self.replies.lock() = Replies::default();
    }

    pub(crate) fn set_capacity(&self, capacity: Tokens) {
        let tokens = capacity.whole().min(LARGEST_SIZE);
        if self.largest.swap(tokens, Relaxed) != tokens {
            self.set_size(tokens);
        }
    }

    /// The start of a prompt that the engine renders as it did on the turn before.
    pub(crate) fn unchanged_part(&self, prompt: &Prompt) -> ByteCount {
        let rewrite = prompt.rewrite.filter(|&(cause, _)| !self.survives(cause).load(Relaxed));
        rewrite.map_or(prompt.bytes, |(_, from)| from)
    }

    fn survives(&self, cause: Rewrite) -> &AtomicBool {
        match cause {
            Rewrite::ReasoningDropped => &self.keeps_reasoning,
            Rewrite::ToolsAdded => &self.defers_tools,
        }
    }

    /// A reply's cached tokens. No count is zero on a `route` that has given one.
    pub(crate) fn count(&self, route: u64, given: Option<Tokens>) -> Option<Tokens> {
        self.replies.lock().count(route, given)
    }

    /// Corrects the cache's size from what the engine says that it had.
    pub(crate) fn correct(&self, reply: &Reply<'_>) -> CacheCheck {
        let stated = Some(self.largest.load(Relaxed)).filter(|&tokens| tokens < LARGEST_SIZE);
        let mut replies = self.replies.lock();
        if let Some((cause, from)) = reply.prompt.rewrite
            && let Some(survived) = replies.survived(reply, from)
        {
            self.survives(cause).store(survived, Relaxed);
        }
        let check = replies.check(reply, stated.map(Tokens::from));
        drop(replies);
        let (size, found) = (self.size(), reply.found);
        let has_hit = self.has_hit.fetch_or(found > Tokens::ZERO, Relaxed) || found > Tokens::ZERO;
        match check {
            CacheCheck::Rewritten => {}
            // An engine whose cache is off loses every hit, and none should be expected of it.
            CacheCheck::Lost(_) if has_hit => {}
            _ if falls_short(found, reply.expected) => self.set_size(size - size / SHRINK_DIVISOR),
            _ if falls_short(reply.expected, found) => {
                self.set_size((size + size / GROW_DIVISOR).saturating_add(found.whole()))
            }
            _ => {}
        }
        check
    }
}

/// Whether it is less by more than an error of ours.
pub(super) fn falls_short(tokens: Tokens, of: Tokens) -> bool {
    tokens < of - (SLACK + SLACK_SHARE * of)
}
