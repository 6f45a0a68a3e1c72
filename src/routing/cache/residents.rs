//! The long conversations whose contexts one engine has, in the order in which it evicts them.
//!
//! Other requests take memory too. They are counted as one sum, and what it has grown by since a
//! resident's last turn stands between that resident and the newest end of the cache.

use std::collections::HashMap;

use hashlink::LinkedHashMap;

use crate::model::{Instant, Millis, Tokens};

/// Bounds the time of a decision, where prompts share nearly all of their memory.
const MOST_RESIDENTS: usize = 1024;

/// The number of the turn with which a context came in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ResidentId(pub(super) u64);

/// A context, as one turn leaves it.
pub(super) struct TurnContext {
    /// The key of each block of its prompt, and the memory up to that block's end.
    pub(super) blocks: Vec<(u64, Tokens)>,
    /// Its memory beyond those: the end of the prompt, and the reply.
    pub(super) rest: Tokens,
    pub(super) rebuild: Millis,
    /// For how long after a turn it is expected back.
    pub(super) lease: Millis,
    pub(super) is_batch: bool,
}

struct Resident {
    context: TurnContext,
    /// The memory that only it uses, as of its last change.
    own: Tokens,
    /// `None` during a turn.
    idle_since: Option<Instant>,
    /// The sum of other requests, when its last turn ended.
    others: Tokens,
    /// The engine has evicted the end of it.
    is_cut: bool,
}

#[derive(Default)]
pub(super) struct Residents {
    /// The one whose last turn began or ended longest ago comes first.
    all: LinkedHashMap<ResidentId, Resident>,
    blocks: Blocks,
    /// All that other requests have ever written.
    pub(super) others: Tokens,
    /// Those that are expected back. It is counted anew at each tick.
    pub(super) live: Live,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Live {
    pub(crate) count: usize,
    pub(crate) memory: Tokens,
    /// What their contexts take to compute again.
    pub(crate) rebuild: Millis,
    /// Those of `count` that are batch work.
    pub(super) batch: usize,
}

impl Live {
    /// Batch conversations give way in memory too, but for one beside interactive ones.
    pub(super) fn batch_gives_way(&self) -> bool {
        self.batch > usize::from(self.count > self.batch)
    }
}

/// So that a shared prefix counts once.
#[derive(Default)]
struct Blocks {
    /// Each one's users, and its size as it was counted, whatever is learned of tokens meanwhile.
    all: HashMap<u64, (u32, Tokens)>,
    /// With the residents' rests.
    memory: Tokens,
}

impl Resident {
    fn is_live(&self, now: Instant) -> bool {
        !self.is_cut && self.idle_since.is_none_or(|since| now - since < self.context.lease)
    }
}

impl Blocks {
    fn add(&mut self, blocks: &[(u64, Tokens)], mut begins: Tokens) {
        for &(key, end) in blocks {
            let size = (end - std::mem::replace(&mut begins, end)).max(Tokens::ZERO);
            let (users, size) = self.all.entry(key).or_insert((0, size));
            *users += 1;
            if *users == 1 {
                self.memory += *size;
            }
        }
    }

    fn remove(&mut self, key: u64) {
        let Some((users, size)) = self.all.get_mut(&key) else { return };
        *users -= 1;
        if *users == 0 {
            self.memory -= *size;
            self.all.remove(&key);
        }
    }

    fn is_shared(&self, key: u64) -> bool {
        self.all.get(&key).is_some_and(|(users, _)| *users > 1)
    }

    fn own(&self, TurnContext { blocks, rest, .. }: &TurnContext) -> Tokens {
        let shared = blocks.partition_point(|&(key, _)| self.is_shared(key));
        end(blocks) - end(&blocks[..shared]) + *rest
    }
}

fn end(blocks: &[(u64, Tokens)]) -> Tokens {
    blocks.last().map_or(Tokens::ZERO, |&(_, end)| end)
}

impl Residents {
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// The residents' own memory.
    pub(super) fn memory(&self) -> Tokens {
        self.blocks.memory.max(Tokens::ZERO)
    }

    pub(super) fn contains(&self, id: ResidentId) -> bool {
        self.all.contains_key(&id)
    }

    /// Its own memory, if none of it is evicted.
    pub(super) fn whole(&self, id: ResidentId) -> Option<Tokens> {
        self.all.get(&id).filter(|it| !it.is_cut).map(|it| it.own)
    }

    /// How many of these blocks, from the first, some resident has.
    pub(super) fn depth<T>(&self, blocks: &[T], key: impl Fn(&T) -> u64) -> usize {
        blocks.partition_point(|block| self.blocks.all.contains_key(&key(block)))
    }

    /// The part of a resident that is not among the newest `tier` tokens.
    pub(super) fn beyond(&self, id: ResidentId, tier: Tokens) -> Tokens {
        let Some(resident) = self.all.get(&id) else { return Tokens::ZERO };
        let mut newer = self.others - resident.others;
        for (_, other) in self.all.iter().rev().take_while(|(other, _)| **other != id) {
            newer += other.own;
            if newer > tier {
                break;
            }
        }
        (newer + resident.own - tier).max(Tokens::ZERO).min(resident.own)
    }

    /// What those who are expected back would have to compute again, if `needed` more came into a
    /// memory of `size`. Also whether turns under way leave enough.
    pub(super) fn displaced(
        &self,
        needed: Tokens,
        size: Tokens,
        but: Option<ResidentId>,
        now: Instant,
    ) -> (Millis, bool) {
        let (mut memory, mut rebuild) = (self.blocks.memory + needed, Millis::ZERO);
        for (_, resident) in self.idle().filter(|(id, _)| Some(**id) != but) {
            if memory + (self.others - resident.others) <= size {
                break;
            }
            memory -= resident.own;
            if resident.is_live(now) {
                rebuild += resident.context.rebuild;
            }
        }
        (rebuild, memory <= size)
    }

    /// A turn begins. It takes over from the resident that it `follows`, unless it leaves much of
    /// that behind, which then stays until the engine evicts it. Returns its id.
    pub(super) fn enter(
        &mut self,
        id: ResidentId,
        context: TurnContext,
        follows: Option<ResidentId>,
        much: Tokens,
    ) -> ResidentId {
        let same = |before: &Resident| {
            let pairs = before.context.blocks.iter().zip(&context.blocks);
            pairs.take_while(|(a, b)| a.0 == b.0).count()
        };
        let before = follows.and_then(|id| {
            let before = self.all.get(&id)?;
            let (same, blocks) = (same(before), &before.context.blocks);
            (end(blocks) - end(&blocks[..same]) < much).then_some((id, same))
        });
        follows.into_iter().for_each(|id| self.abandon(id));
        let (id, same) = before.unwrap_or((id, 0));
        self.blocks.add(&context.blocks[same..], end(&context.blocks[..same]));
        self.blocks.memory += context.rest;
        if let Some(before) = self.all.remove(&id) {
            before.context.blocks[same..].iter().for_each(|&(key, _)| self.blocks.remove(key));
            self.blocks.memory -= before.context.rest;
        }
        let own = self.blocks.own(&context);
        self.live.memory += own;
        self.live.batch = self.live.batch.max(usize::from(context.is_batch));
        let resident =
            Resident { context, own, idle_since: None, others: self.others, is_cut: false };
        self.all.insert(id, resident);
        id
    }

    pub(super) fn end_turn(&mut self, id: ResidentId, now: Instant) {
        if let Some(resident) = self.all.to_back(&id) {
            (resident.idle_since, resident.others) = (Some(now), self.others);
            resident.own = self.blocks.own(&resident.context);
        }
    }

    /// Its conversation has gone on without it.
    pub(super) fn abandon(&mut self, id: ResidentId) {
        if let Some(resident) = self.all.get_mut(&id) {
            self.live.memory = (self.live.memory - resident.own).max(Tokens::ZERO);
            resident.context.lease = Millis::ZERO;
            resident.idle_since.get_or_insert(Instant::START);
        }
    }

    /// As an engine does: the one that has been idle longest goes first, from its end. Returns
    /// whether the rest fits.
    pub(super) fn evict(&mut self, size: Tokens) -> bool {
        loop {
            let is_crowded = self.all.len() > MOST_RESIDENTS;
            let Some((&id, resident)) = self.all.iter_mut().find(|(_, it)| it.idle_since.is_some())
            else {
                return self.blocks.memory <= size;
            };
            let room =
                if is_crowded { Tokens(f64::MIN) } else { size - (self.others - resident.others) };
            if self.blocks.memory <= room {
                return true;
            }
            let TurnContext { blocks, rest, .. } = &mut resident.context;
            self.blocks.memory -= std::mem::take(rest);
            while let Some((key, end)) = blocks.pop_if(|_| self.blocks.memory > room) {
                resident.is_cut |= end > Tokens::ZERO;
                self.blocks.remove(key);
            }
            resident.own = self.blocks.own(&resident.context);
            if resident.own <= Tokens::ZERO {
                resident.context.blocks.iter().for_each(|&(key, _)| self.blocks.remove(key));
                self.all.remove(&id);
            }
        }
    }

    pub(super) fn count_live(&mut self, now: Instant) {
        let live = self.all.values().filter(|it| it.is_live(now));
        self.live = live.fold(Live::default(), |sum, it| Live {
            count: sum.count + 1,
            memory: sum.memory + it.own,
            rebuild: sum.rebuild + it.context.rebuild,
            batch: sum.batch + usize::from(it.context.is_batch),
        });
    }

    fn idle(&self) -> impl Iterator<Item = (&ResidentId, &Resident)> {
        self.all.iter().filter(|(_, it)| it.idle_since.is_some())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// A shared block, and `own` more of 100 tokens each.
    fn context(conversation: u64, own: u64) -> TurnContext {
        let key = |at| if at == 0 { 0 } else { conversation << 16 | at };
        let blocks = (0..=own).map(|at| (key(at), Tokens(100.0 * (at + 1) as f64))).collect();
        TurnContext {
            blocks,
            rest: Tokens(10.0),
            rebuild: Millis(1.0),
            lease: Millis(9.0),
            is_batch: false,
        }
    }

    fn with_three() -> Residents {
        let mut residents = Residents::default();
        for number in 1..=3 {
            let id = residents.enter(ResidentId(number), context(number, 4), None, Tokens(200.0));
            residents.end_turn(id, Instant::START);
        }
        residents
    }

    #[test]
    fn the_oldest_loses_its_end_first_and_other_requests_push_it_out_too() {
        let mut residents = with_three();
        let depth = |of: &Residents, number| of.depth(&context(number, 4).blocks, |it| it.0);
        assert!(residents.evict(Tokens(1200.0)) && residents.whole(ResidentId(1)).is_none());
        assert_eq!([1, 2].map(|it| depth(&residents, it)), [3, 5]);
        residents.others += Tokens(400.0);
        residents.evict(Tokens(1200.0));
        assert_eq!([1, 2, 3].map(|it| depth(&residents, it)), [1, 3, 5]);
    }

    #[test]
    fn what_the_gpu_has_no_room_for_is_beyond_it() {
        let residents = with_three();
        let beyond = |number| residents.beyond(ResidentId(number), Tokens(600.0)).0;
        assert_eq!([2, 3].map(beyond), [220.0, 0.0]);
    }

    proptest! {
        #![proptest_config(crate::api::seeded(256))]

        #[test]
        fn no_memory_is_leaked(steps in prop::collection::vec((1..5u64, 0..9u64, 0..2000u32), 0..40)) {
            let (mut residents, mut last) = (Residents::default(), HashMap::new());
            for (turn, (number, own, size)) in (0..).zip(steps) {
                let follows = last.get(&number).copied();
                let id = residents.enter(ResidentId(turn), context(number, own), follows, Tokens(200.0));
                last.insert(number, id);
                residents.end_turn(id, Instant::START);
                prop_assert!(residents.evict(Tokens(size.into())));
                prop_assert!(residents.memory() <= Tokens(size.into()));
            }
            residents.evict(Tokens(-1.0));
            prop_assert!(residents.is_empty() && residents.blocks.all.is_empty());
            prop_assert_eq!(residents.blocks.memory, Tokens::ZERO);
        }
    }
}
