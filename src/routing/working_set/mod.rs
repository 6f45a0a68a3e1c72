//! The working set: which long conversations each engine has in its KV memory.
//!
//! When agents' contexts together outgrow that memory, each returns to find its own evicted, and
//! rebuilding it evicts the next one's. So rebuilding gets only a share of an engine's time. Beyond
//! it, a conversation that has lost its context is held in the gateway until its turn, while the
//! residents, whose contexts are still there, pass at once. So do short prompts and new ones.

mod conversations;
mod holding;
mod ledger;
mod memory;
mod residents;
mod view;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use parking_lot::{Mutex, MutexGuard};

pub(crate) use self::conversations::ConversationId;
use self::conversations::LastTurn;
pub(crate) use self::holding::HoldReason;
use self::ledger::{Arrival, Ledger};
pub(super) use self::ledger::{Placement, Prospect};
pub(super) use self::memory::{Capacity, Sighting};
pub(crate) use self::view::WorkingSetView;
use super::cache::bytes_before;
use super::{CacheCheck, Inquiry, LatencyBudget, Pool, Request};
use crate::config::Priority;
use crate::model::{ByteCount, Instant, Tokens, Usage, Work};
use crate::routing::learning::sizes::Sizes;

pub(crate) struct WorkingSet {
    /// Taken after a line's lock, and never while a backend's is held.
    ledger: Arc<Mutex<Ledger>>,
    /// In tokens. A shorter prompt takes no lock here, and none does while no capacity is known.
    shortest_tracked: AtomicU64,
}

/// One request of a long conversation. Dropping it ends the turn, or its wait.
pub(crate) struct Turn {
    ledger: Arc<Mutex<Ledger>>,
    pub(crate) conversation: ConversationId,
    number: u64,
    pub(crate) began: Instant,
    /// If it was held, when it goes through at the latest.
    pub(crate) held_until: Option<Instant>,
}

/// A request, and how its bytes turn into tokens.
pub(crate) struct Prompted<'a> {
    pub(super) request: &'a Request,
    pub(super) salt: u64,
    pub(super) sizes: Sizes,
}

impl Default for WorkingSet {
    fn default() -> Self {
        Self { ledger: Arc::default(), shortest_tracked: AtomicU64::new(u64::MAX) }
    }
}

impl WorkingSet {
    /// `None` for a request that is no concern of the working set.
    pub(super) fn begin_turn(&self, inquiry: &Inquiry, now: Instant) -> Option<Turn> {
        let Inquiry { request, pool, settings, rights, .. } = inquiry;
        let turn = Prompted::of(inquiry);
        if request.work != Work::Generate
            || turn.prompt().whole() < self.shortest_tracked.load(Relaxed)
        {
            return None;
        }
        let budget = LatencyBudget::of(request, &pool.name, settings).enforced_limit();
        let mut ledger = self.at(now);
        let (conversation, number) = ledger.open(&turn, Arrival::Here);
        let may_hold = settings.hold && !rights.is_pinned();
        let held_until = may_hold.then(|| ledger.hold(conversation, inquiry, budget)).flatten();
        Some(Turn { ledger: self.ledger.clone(), conversation, number, began: now, held_until })
    }

    /// Another gateway has sent this turn.
    pub(super) fn follow_turn(&self, inquiry: &Inquiry, now: Instant) -> Turn {
        let arrival =
            if inquiry.tried.was_held { Arrival::HeldElsewhere } else { Arrival::Elsewhere };
        let turn = Prompted::of(inquiry);
        let (conversation, number) = self.at(now).open(&turn, arrival);
        Turn { ledger: self.ledger.clone(), conversation, number, began: now, held_until: None }
    }

    /// The conversations that have a turn under way through this gateway.
    pub(super) fn open_here(&self) -> Vec<u64> {
        self.ledger.lock().conversations.open_here().map(|id| id.0).collect()
    }

    /// By the pool's salt, the priority of the first that is held here, and when its wait began.
    pub(super) fn first_held(&self) -> BTreeMap<u64, (Priority, Instant)> {
        let ledger = self.ledger.lock();
        ledger
            .held
            .iter()
            .rev()
            .map(|it| (it.inquiry.pool.salt, (it.priority(), it.since)))
            .collect()
    }

    /// The same, of all other gateways.
    pub(super) fn set_held_elsewhere(
        &self,
        first: BTreeMap<u64, (Priority, Instant)>,
        now: Instant,
    ) {
        let mut ledger = self.at(now);
        ledger.held_elsewhere = first;
        ledger.let_in();
    }

    /// The KV memory that a pool's conversations need: those that are expected back, and the held.
    pub(super) fn memory_needed(&self, pool: &Pool, now: Instant) -> Tokens {
        let (ledger, replicas) = (self.ledger.lock(), pool.replicas.load());
        let memories = replicas.all.iter().filter_map(|it| ledger.engines.get(&it.backend.slot()));
        let held = ledger.held.iter().filter(|it| it.inquiry.pool.salt == pool.salt);
        let held = held.map(|it| ledger.memory_for(it));
        memories.map(|memory| memory.residents.live(None, now).1).chain(held).sum()
    }

    pub(super) fn end_turn(&self, turn: Turn, usage: Usage, check: CacheCheck, now: Instant) {
        let mut ledger = self.at(now);
        if ledger.is_latest(turn.conversation, turn.number) {
            ledger.learn(turn.conversation, usage, check);
        }
        drop(ledger);
        drop(turn);
        self.at(now).let_in();
    }

    /// Lets time pass. `fleet` is every backend, or none if the working set is not in use.
    pub(super) fn tick(&self, fleet: &[Sighting], holds: bool, now: Instant) {
        let short = fleet.iter().filter_map(|seen| Some(seen.capacity?.short_prompt().whole()));
        self.shortest_tracked.store(short.min().unwrap_or(u64::MAX), Relaxed);
        let mut ledger = self.at(now);
        ledger.observe(fleet);
        if holds { ledger.let_in() } else { ledger.let_all_through() }
    }

    /// The conversation that a request would go on with. It changes nothing.
    pub(super) fn recognise(&self, inquiry: &Inquiry) -> Option<ConversationId> {
        self.ledger.lock().conversations.recognise(&inquiry.request, inquiry.pool.salt)
    }

    /// The requests that are held now.
    pub(crate) fn held(&self) -> usize {
        self.ledger.lock().held.len()
    }

    pub(super) fn prospect(
        &self,
        id: ConversationId,
        turn: &Prompted<'_>,
        slot: usize,
        indexed: Tokens,
    ) -> Option<Prospect> {
        self.ledger.lock().prospect(id, turn, slot, indexed)
    }

    pub(super) fn extends(
        &self,
        id: ConversationId,
        turn: &Prompted<'_>,
        matched: ByteCount,
    ) -> bool {
        self.ledger.lock().extends(id, turn, matched)
    }

    pub(super) fn place(&self, id: ConversationId, turn: &Prompted<'_>, at: &Placement) {
        self.ledger.lock().place(id, turn, at);
    }

    fn at(&self, now: Instant) -> MutexGuard<'_, Ledger> {
        let mut ledger = self.ledger.lock();
        ledger.now = ledger.now.max(now);
        ledger
    }
}

impl Turn {
    /// If it is, `waker` is woken when it is let in.
    pub(crate) fn is_held(&self, waker: &Waker) -> bool {
        let mut ledger = self.ledger.lock();
        let held = ledger.held.iter_mut().find(|one| one.id == self.conversation);
        held.map(|one| one.waker = Some(waker.clone())).is_some()
    }

    /// It has waited as long as it may.
    pub(crate) fn let_through(&self) {
        self.ledger.lock().held.retain(|one| one.id != self.conversation);
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut ledger = self.ledger.lock();
        if ledger.is_latest(self.conversation, self.number) {
            ledger.close(self.conversation);
        }
    }
}

impl<'a> Prompted<'a> {
    fn of(Inquiry { request, pool, .. }: &'a Inquiry) -> Self {
        Self { request, salt: pool.salt, sizes: *pool.sizes.lock() }
    }

    fn prompt(&self) -> Tokens {
        self.sizes.prompt_tokens(self.request.prompt.bytes)
    }

    fn output(&self) -> Tokens {
        self.sizes.expected_output(self.request)
    }

    fn tokens_before(&self, depth: usize) -> Tokens {
        self.sizes.prompt_tokens(bytes_before(&self.request.prompt.blocks, depth))
    }

    /// All of the last turn's prompt if this one seems to repeat it, and else nothing. Blocks far
    /// into a prompt are long, so this is closer than a count of them.
    fn repeated(&self, last: &LastTurn) -> Tokens {
        let prompt = &self.request.prompt;
        let is_here =
            |(at, hash): (usize, u64)| prompt.blocks.get(at).is_some_and(|b| b.hash == hash);
        match last.settled_block.is_some_and(is_here) && prompt.bytes > last.prompt {
            true => self.sizes.prompt_tokens(last.prompt),
            false => Tokens::ZERO,
        }
    }
}
