//! The one model of an engine's cache.
//!
//! A clock counts the tokens written to it, and a block of the prefix index is gone once the cache's
//! size has been written since its last use. Long conversations are followed more closely, as its
//! residents. Both go by one size, which replies' cached tokens or the engine's counters correct.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::Templates;
use super::blocks::bytes_before;
use super::counters::Counters;
use super::rebuilding::Rebuilding;
use super::replies::{CacheCheck, CountedReply, Replies, falls_short};
use super::residents::{Live, ResidentId, Residents, TurnContext};
use super::size::{Capacity, Size, SizeEvidence};
use super::turn::{LastTurn, Turn};
use crate::engines::Gauges;
use crate::model::{Instant, Millis, Pace, Tokens};
use crate::routing::request::Request;
use crate::routing::sizes::Sizes;

const MOST_WRITTEN_AT_ONCE: u64 = 1 << 28;
/// Until the engine says: 25 GB/s, at 128 KiB a token.
const USUAL_RESTORE: Pace = Pace(0.005);
/// Of a short prompt. A context that has lost only its end is the next to be evicted whole, and
/// holding it then spares the others. Tuned in virtual time.
const SHARE_WORTH_HOLDING: f64 = 0.25;
/// Of its size. A miss is blamed on the prompt only where this much would have kept it.
const SURELY_KEPT: f64 = 0.5;
/// A context that should be gone was found if the engine had this share of it.
const FOUND_AGAIN: f64 = 0.9;

pub(crate) struct EngineCache {
    /// The backend's number in the prefix index.
    number: u16,
    clock: AtomicU64,
    /// Stamps up to this one are void.
    void: AtomicU64,
    horizon: AtomicU64,
    pub(crate) templates: Templates,
    /// Nothing is taken under this lock.
    state: Mutex<CacheState>,
}

struct CacheState {
    size: Size,
    restore: Pace,
    residents: Residents,
    rebuilding: Rebuilding,
    counters: Counters,
    replies: Replies,
    /// The clock, less what the residents have written since.
    counted: u64,
    ticked_at: Option<Instant>,
    /// When turns under way last needed more than its size.
    overfull_at: Instant,
    may_hold: bool,
    /// It has reported a cached token, so it has a cache.
    has_hit: bool,
}

/// A turn of a long conversation, and how its bytes turn into tokens.
#[derive(Clone, Copy)]
pub(crate) struct LongPrompt<'a> {
    pub(crate) turn: &'a Turn,
    pub(crate) request: &'a Request,
    pub(crate) salt: u64,
    pub(crate) sizes: Sizes,
}

/// What sending a turn to one engine would mean for its cache.
#[derive(Clone, Copy, Default)]
pub(crate) struct Prospect {
    /// The part of the prompt that the engine has.
    pub(crate) cached: Tokens,
    /// The time to bring back what only host memory has of that.
    pub(crate) restore: Millis,
    /// The engine has all of the conversation's context.
    pub(crate) is_home: bool,
    /// It would have to compute much, and that much is not known to be free.
    pub(crate) must_rebuild: bool,
    /// The engine has time or room for that, for whoever is first in line.
    pub(crate) can_rebuild: bool,
    /// What the residents that it displaces would have to compute again.
    pub(crate) displaced: Millis,
    /// The contexts of the other residents that are expected back.
    pub(crate) neighbours: Tokens,
    /// A batch conversation is among the residents that are expected back.
    pub(crate) has_batch: bool,
}

/// A turn that is sent to an engine.
pub(crate) struct Placement {
    pub(crate) cached: Tokens,
    /// The time that the rest of its prompt takes there, and that all of its own part would.
    pub(crate) prefill: Millis,
    pub(crate) rebuild: Millis,
    /// What the clock was advanced by for it.
    pub(crate) written: Tokens,
    pub(crate) now: Instant,
}

/// What a turn's reply should say of the cache.
#[derive(Clone, Copy, Default)]
pub(crate) enum Expected {
    #[default]
    Unsure,
    /// Its context has been there since then.
    Kept { since: Instant },
    /// It had this share of its prompt there, and that was evicted.
    Evicted(f64),
}

pub(crate) struct CacheUse {
    pub(crate) live: Live,
    pub(crate) used: Tokens,
    pub(crate) size: Tokens,
}

impl EngineCache {
    /// `start` must be past every stamp that an earlier owner of the number left.
    pub(crate) fn new(number: u16, start: u64) -> Self {
        let state = CacheState::new(None, start);
        Self {
            number,
            clock: AtomicU64::new(start),
            void: AtomicU64::new(start),
            horizon: AtomicU64::new(state.size.horizon().whole()),
            templates: Templates::default(),
            state: Mutex::new(state),
        }
    }

    pub(crate) fn number(&self) -> usize {
        usize::from(self.number)
    }

    pub(crate) fn now(&self) -> u64 {
        self.clock.load(Relaxed)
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
        self.horizon.load(Relaxed)
    }

    /// As an earlier process had learned it.
    pub(crate) fn set_size(&self, tokens: u64) {
        self.change(|state| state.size.assume(tokens.into()));
    }

    pub(crate) fn advance(&self, tokens: u64) -> u64 {
        let tokens = tokens.clamp(1, MOST_WRITTEN_AT_ONCE);
        self.clock.fetch_add(tokens, Relaxed) + tokens
    }

    /// The engine restarted.
    pub(crate) fn forget_all(&self) {
        self.void.store(self.now(), Relaxed);
        self.change(|state| {
            let fresh = CacheState::new(state.size.stated, self.now());
            *state = CacheState { may_hold: state.may_hold, has_hit: state.has_hit, ..fresh };
        });
    }

    pub(crate) fn read_gauges(&self, gauges: &Gauges) {
        self.change(|state| {
            let told = gauges.restore_seconds_per_token.filter(|time| (0.0..1.0).contains(time));
            state.restore = told.map_or(state.restore, |seconds| Pace(1e3 * seconds));
            state.has_hit |= gauges.prefix_hits > Some(0.0);
            if let Some(evidence) = state.counters.read(gauges) {
                state.learn_from_residents(evidence);
            }
        });
    }

    /// `may_hold` is what the settings say.
    pub(crate) fn tick(
        &self,
        stated: Option<Capacity>,
        may_hold: bool,
        is_idle: bool,
        now: Instant,
    ) {
        self.change(|state| {
            if state.size.stated != stated {
                (state.size, state.residents) = (Size::new(stated), Residents::default());
            }
            let elapsed = now - state.ticked_at.replace(now).unwrap_or(now);
            state.rebuilding.pass_time(elapsed, is_idle);
            state.may_hold = may_hold;
            state.evict(self.now(), now);
            state.residents.count_live(now);
        });
    }

    /// Whether host memory has a copy, which outlasts a sleep.
    pub(crate) fn has_host_tier(&self) -> bool {
        self.state.lock().size.on_gpu().is_some()
    }

    /// `None` while its size is not known.
    pub(crate) fn usage(&self) -> Option<CacheUse> {
        let CacheState { size, residents, .. } = &*self.state.lock();
        let (live, used) = (residents.live, residents.memory());
        size.stated.map(|_| CacheUse { live, used, size: size.tokens() })
    }

    /// `indexed` is the part of the prompt that the prefix index finds there.
    pub(crate) fn prospect(
        &self,
        prompt: LongPrompt<'_>,
        indexed: Tokens,
        now: Instant,
    ) -> Prospect {
        let state = self.state.lock();
        let (CacheState { size, residents, .. }, turn) = (&*state, prompt.turn);
        let Some(stated) = size.stated else {
            return Prospect { cached: indexed, ..Prospect::default() };
        };
        let resident = turn
            .last
            .as_ref()
            .filter(|last| last.backend == self.number())
            .map(|last| last.resident);
        let (kept, own) = (prompt.kept_by(residents), resident.and_then(|id| residents.whole(id)));
        let cached = match turn.last {
            _ if own.is_some() => kept.max(prompt.repeated()),
            // The clock does not see that a hit keeps a block, and so pushes others out sooner.
            Some(_) => kept,
            None => kept.max(indexed),
        };
        let needed = match size.slot() {
            Some(_) if own.is_some() => Tokens::ZERO,
            Some(slot) => slot,
            None => prompt.tokens() - kept + prompt.output(),
        };
        let (displaced, fits) = residents.displaced(needed, size.tokens(), resident, now);
        let on_host = resident.zip(size.on_gpu()).map(|(id, gpu)| residents.beyond(id, gpu));
        let gives_way = residents.live.batch_gives_way() && !prompt.request.is_batch();
        let is_protected = state.may_hold && size.finds_residents() && !gives_way;
        let lacks_much = prompt.tokens() - cached >= SHARE_WORTH_HOLDING * stated.short_prompt();
        Prospect {
            cached,
            restore: state.restore * on_host.unwrap_or_default().min(cached),
            is_home: own.is_some(),
            must_rebuild: is_protected && turn.is_returning && own.is_none() && lacks_much,
            can_rebuild: !state.rebuilding.is_over_its_share()
                || (fits && displaced <= Millis::ZERO),
            displaced,
            has_batch: residents.live.batch > 0,
            neighbours: (residents.live.memory - own.unwrap_or_default()).max(Tokens::ZERO),
        }
    }

    /// `last` is the conversation's last turn, or this one's last attempt, if that was sent here.
    pub(super) fn place(
        &self,
        prompt: LongPrompt<'_>,
        last: Option<&LastTurn>,
        at: &Placement,
    ) -> (ResidentId, Expected) {
        let (state, turn) = (&mut *self.state.lock(), prompt.turn);
        let id = ResidentId(turn.number);
        let Some(stated) = state.size.stated else { return (id, Expected::Unsure) };
        let (follows, lacking) = (last.map(|last| last.resident), prompt.tokens() - at.cached);
        let is_home = follows.is_some_and(|id| state.residents.whole(id).is_some());
        let is_gone = follows.is_some_and(|id| !state.residents.contains(id));
        let evicted =
            if is_gone { (prompt.repeated() - at.cached).max(Tokens::ZERO) } else { Tokens::ZERO };
        if turn.is_returning && !is_home && lacking >= stated.short_prompt() {
            state.rebuilding.charge(at.prefill, lacking / state.size.tokens());
        }
        turn.pause.into_iter().for_each(|pause| state.rebuilding.note_pause(pause));
        state.counters.sent(prompt.tokens(), at.cached, is_home, evicted);
        let context = prompt.context(state.size.slot(), at.rebuild);
        let id = state.residents.enter(id, context, follows, stated.short_prompt());
        state.counted += at.written.whole();
        state.evict(self.now(), at.now);
        let expected = match evicted >= stated.short_prompt() {
            true => Expected::Evicted((at.cached + FOUND_AGAIN * evicted) / prompt.tokens()),
            false if is_home => Expected::Kept { since: turn.idle_since },
            false => Expected::Unsure,
        };
        (id, expected)
    }

    pub(super) fn end_turn(&self, id: ResidentId, now: Instant) {
        let mut state = self.state.lock();
        state.count_others(self.now());
        state.residents.end_turn(id, now);
        state.evict(self.now(), now);
    }

    pub(super) fn abandon(&self, id: ResidentId) {
        self.state.lock().residents.abandon(id);
    }

    /// A reply's cached tokens. No count is zero on a `route` that has given one.
    pub(crate) fn count(&self, route: u64, given: Option<Tokens>) -> Option<Tokens> {
        self.state.lock().replies.count(route, given)
    }

    /// Corrects the size from what a reply says that the engine had. `turn` is `None` for a short one.
    pub(crate) fn correct(&self, reply: &CountedReply<'_>, turn: Option<Expected>) -> CacheCheck {
        self.change(|state| {
            self.templates.learn(reply, &state.replies);
            let stated = state.size.stated.filter(|_| state.size.slot().is_none());
            let check =
                state.replies.check(reply, stated.map(|_| SURELY_KEPT * state.size.tokens()));
            state.has_hit |= reply.found > Tokens::ZERO;
            if turn.is_some() {
                state.counters = Counters::default();
            }
            if check != CacheCheck::Rewritten {
                state.learn_from(
                    reply,
                    turn.unwrap_or_default(),
                    matches!(check, CacheCheck::Lost(_)),
                );
            }
            check
        })
    }

    fn change<T>(&self, change: impl FnOnce(&mut CacheState) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        self.horizon.store(state.size.horizon().whole(), Relaxed);
        result
    }
}

impl CacheState {
    fn new(stated: Option<Capacity>, clock: u64) -> Self {
        Self {
            size: Size::new(stated),
            restore: USUAL_RESTORE,
            residents: Residents::default(),
            rebuilding: Rebuilding::default(),
            counters: Counters::default(),
            replies: Replies::default(),
            counted: clock,
            ticked_at: None,
            overfull_at: Instant::LONG_AGO,
            may_hold: false,
            has_hit: false,
        }
    }

    fn count_others(&mut self, clock: u64) {
        if self.size.slot().is_none() {
            self.residents.others += Tokens::from(clock.saturating_sub(self.counted));
        }
        self.counted = self.counted.max(clock);
    }

    fn evict(&mut self, clock: u64, now: Instant) {
        self.count_others(clock);
        if !self.residents.evict(self.size.tokens()) {
            self.overfull_at = now;
        }
    }

    fn learn_from(&mut self, reply: &CountedReply<'_>, expected: Expected, is_lost: bool) {
        let is_miss = falls_short(reply.found, reply.expected);
        let (hits, misses) = (f64::from(!is_miss), f64::from(is_miss));
        match expected {
            Expected::Kept { since } if is_miss && self.overfull_at >= since => {}
            // It says nothing of the size, but holding cannot protect a context that is never found.
            Expected::Kept { .. } if is_lost => {
                self.size.count_residents(SizeEvidence { hits, misses, finds: 0.0 })
            }
            Expected::Kept { .. } => {
                self.learn_from_residents(SizeEvidence { hits, misses, finds: 0.0 })
            }
            Expected::Evicted(share) if reply.found >= share * reply.tokens => {
                self.learn_from_residents(SizeEvidence { finds: 1.0, ..SizeEvidence::default() })
            }
            // Residents' turns tell more, and slots hold conversations and not tokens.
            _ if !self.residents.is_empty() || self.size.slot().is_some() => {}
            // An engine whose cache is off loses every hit, and none should be expected of it.
            _ if is_lost && self.has_hit => {}
            _ => {
                let finds = f64::from(falls_short(reply.expected, reply.found));
                self.size.learn(SizeEvidence { hits, misses, finds }, false);
            }
        }
    }

    fn learn_from_residents(&mut self, evidence: SizeEvidence) {
        // While a smaller size could explain the misses, they do not show that it keeps nothing.
        let is_unexplained = !self.has_hit || self.size.is_at_its_least();
        self.size.count_residents(if is_unexplained {
            evidence
        } else {
            SizeEvidence { misses: 0.0, ..evidence }
        });
        self.size.learn(evidence, true);
        if evidence.finds >= 1.0 {
            self.rebuilding.forgive();
        }
    }
}

impl LongPrompt<'_> {
    pub(crate) fn tokens(&self) -> Tokens {
        self.sizes.prompt_tokens(self.request.prompt.bytes)
    }

    /// All of the last turn's prompt if this one seems to repeat it, and else nothing. Blocks far
    /// into a prompt are long, so this is closer than a count of them.
    pub(crate) fn repeated(&self) -> Tokens {
        let last = self.turn.last.as_ref().filter(|last| last.is_repeated_by(&self.request.prompt));
        last.map_or(Tokens::ZERO, |last| self.sizes.prompt_tokens(last.prompt))
    }

    fn output(&self) -> Tokens {
        self.sizes.expected_output(self.request)
    }

    fn tokens_before(&self, depth: usize) -> Tokens {
        self.sizes.prompt_tokens(bytes_before(&self.request.prompt.blocks, depth))
    }

    fn kept_by(&self, residents: &Residents) -> Tokens {
        self.tokens_before(residents.depth(&self.request.prompt.blocks, |it| it.hash ^ self.salt))
    }

    /// `slot` is the memory that it takes whatever its length.
    fn context(&self, slot: Option<Tokens>, rebuild: Millis) -> TurnContext {
        let blocks = &self.request.prompt.blocks;
        let end =
            |bytes| if slot.is_some() { Tokens::ZERO } else { self.sizes.prompt_tokens(bytes) };
        TurnContext {
            blocks: blocks.iter().map(|block| (block.hash ^ self.salt, end(block.end))).collect(),
            rest: slot.unwrap_or(self.tokens() - self.tokens_before(blocks.len()) + self.output()),
            rebuild,
            lease: self.turn.lease(rebuild),
            is_batch: self.request.is_batch(),
        }
    }
}
