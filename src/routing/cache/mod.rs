//! What the engines probably have in their caches.

mod blocks;
mod conversations;
mod counters;
mod engine;
mod index;
mod last_backend;
mod rebuilding;
mod replies;
mod residents;
mod size;
mod templates;
mod turn;

use std::sync::atomic::AtomicU64;

use self::blocks::bytes_before;
pub(crate) use self::conversations::OpenTurn;
pub(super) use self::conversations::{Conversations, Via};
pub(crate) use self::engine::CacheUse;
pub(super) use self::engine::{EngineCache, Expected, LongPrompt, Placement, Prospect};
use self::index::{Matches, PrefixIndex};
use self::last_backend::LastBackend;
pub(super) use self::last_backend::LastPrompt;
pub(crate) use self::replies::{CacheCheck, LostHit};
pub(super) use self::replies::{CountedReply, Traffic};
pub(super) use self::size::Capacity;
use self::templates::Templates;
pub(super) use self::turn::{ConversationId, Turn};
use crate::config::Settings;
use crate::model::{Block, ByteCount, Tokens, Work};
use crate::routing::request::Request;

/// The table that a strategy ranks by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Affinity {
    /// Every block of every prompt.
    Prefixes,
    /// The paper's: the backend that last saw a prompt's first characters.
    Openings,
    None,
}

pub(crate) struct Caches {
    pub(super) index: PrefixIndex,
    pub(super) openings: LastBackend,
    pub(super) conversations: Conversations,
    /// Stands in for the index where no decision needs that.
    sessions: LastBackend,
    /// Keys the prefix hashes.
    pub(super) seed: AtomicU64,
    /// In tokens. A shorter prompt is no long conversation's, and none is while no size is known.
    pub(super) shortest_followed: AtomicU64,
}

/// How full a table is.
pub(crate) struct TableUse {
    pub(crate) entries: usize,
    pub(crate) capacity: usize,
    pub(crate) evictions: u64,
}

/// Who has what of one request's prompt.
pub(crate) struct CacheView<'a> {
    request: &'a Request,
    /// Keeps models apart.
    salt: u64,
    affinity: Affinity,
    matches: Matches,
    opening: Option<LastPrompt>,
    uses_index: bool,
    /// Only without the index.
    session: Option<LastPrompt>,
}

impl Caches {
    pub(super) fn new(settings: &Settings, seed: u64) -> Self {
        Self {
            index: PrefixIndex::new(settings.prefix_index_blocks),
            openings: LastBackend::new(settings.affinity_cache_size),
            conversations: Conversations::default(),
            sessions: LastBackend::new(settings.affinity_cache_size),
            seed: AtomicU64::new(seed),
            shortest_followed: AtomicU64::new(u64::MAX),
        }
    }

    pub(super) fn resize(&self, settings: &Settings) {
        self.index.resize(settings.prefix_index_blocks);
        self.openings.resize(settings.affinity_cache_size);
        self.sessions.resize(settings.affinity_cache_size);
    }

    pub(super) fn clear(&self) {
        self.index.clear();
        self.openings.clear();
        self.sessions.clear();
    }

    pub(super) fn usage(&self, affinity: Affinity, settings: &Settings) -> TableUse {
        match affinity {
            Affinity::Openings => self.openings.usage(),
            Affinity::None => self.sessions.usage(),
            Affinity::Prefixes => TableUse {
                entries: self.index.len(),
                capacity: settings.prefix_index_blocks,
                evictions: self.index.evictions(),
            },
        }
    }

    /// `needs_forecast` says that admission or a custom policy reads the forecast, which then must
    /// be exact whatever the strategy.
    pub(super) fn look_up<'a, 'b>(
        &self,
        request: &'a Request,
        salt: u64,
        affinity: Affinity,
        needs_forecast: bool,
        caches: impl Iterator<Item = &'b EngineCache> + Clone,
    ) -> CacheView<'a> {
        let numbers = caches.clone().map(|cache| cache.number() + 1).max().unwrap_or(0);
        let mut oldest = vec![u64::MAX; numbers];
        caches.for_each(|cache| oldest[cache.number()] = cache.oldest());
        let uses_index = affinity == Affinity::Prefixes || needs_forecast;
        let blocks = if uses_index { &request.prompt.blocks[..] } else { &[] };
        let matches = self.index.lookup(blocks, salt, &oldest);
        let has_session = !uses_index && request.session != 0;
        let session = has_session.then(|| self.sessions.get(request.session ^ salt)).flatten();
        let uses_openings = affinity == Affinity::Openings && request.work != Work::Opaque;
        let opening =
            uses_openings.then(|| self.openings.get(request.prompt.opening ^ salt)).flatten();
        CacheView { request, salt, affinity, matches, opening, uses_index, session }
    }

    /// Called when the request is sent, so that a burst sees itself. `gained` is what the
    /// backend's cache takes in.
    pub(super) fn record(&self, view: &CacheView<'_>, cache: &EngineCache, gained: Tokens) {
        let prompt = &view.request.prompt;
        let last = LastPrompt { number: cache.number(), prompt: prompt.bytes };
        if view.uses_index {
            self.index.record(&prompt.blocks, view.salt, &view.matches, cache, gained.whole());
        } else {
            self.sessions.record(view.request.session ^ view.salt, last);
        }
        if view.affinity == Affinity::Openings {
            self.openings.record(prompt.opening ^ view.salt, last);
        }
    }
}

impl CacheView<'_> {
    /// The blocks of the prompt that this backend holds.
    pub(crate) fn depth(&self, cache: &EngineCache) -> usize {
        self.matches.depth(cache)
    }

    /// A depth that at most `rank` backends exceed.
    pub(crate) fn depth_at_rank(&self, rank: usize) -> usize {
        self.matches.depth_at_rank(rank)
    }

    pub(crate) fn cached(&self, cache: &EngineCache) -> ByteCount {
        match self.session.filter(|last| last.number == cache.number()) {
            Some(last) => last.prompt.min(self.request.prompt.bytes),
            None => bytes_before(self.blocks(), self.depth(cache)),
        }
    }

    /// The most that any backend holds.
    pub(crate) fn longest(&self) -> ByteCount {
        bytes_before(self.blocks(), self.matches.longest)
    }

    /// The start of the prompt that many conversations share.
    pub(crate) fn shared(&self) -> ByteCount {
        bytes_before(self.blocks(), self.matches.shared)
    }

    /// As [`Matches::ignore_fork`].
    pub(crate) fn ignore_fork(&mut self) {
        self.matches.ignore_fork();
    }

    pub(crate) fn shared_blocks(&self) -> usize {
        self.matches.shared
    }

    /// The bytes that this backend lacks and is not charged for, as they are worth copying.
    pub(crate) fn uncharged_bytes(&self, cache: &EngineCache) -> f64 {
        self.matches.uncharged_bytes(self.depth(cache))
    }

    /// Whether this backend has seen the conversation, by the table that the strategy uses.
    pub(crate) fn is_hit(&self, cache: &EngineCache) -> bool {
        match self.affinity {
            Affinity::Openings => self.opening.is_some_and(|last| last.number == cache.number()),
            _ if !self.uses_index => self.session.is_some_and(|last| last.number == cache.number()),
            Affinity::Prefixes | Affinity::None => self.depth(cache) > self.matches.shared,
        }
    }

    fn blocks(&self) -> &[Block] {
        &self.request.prompt.blocks
    }
}
