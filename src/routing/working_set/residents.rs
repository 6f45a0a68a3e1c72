//! The conversations whose contexts one engine has in memory, in the order in which it evicts them.

use std::collections::HashMap;

use hashlink::LinkedHashMap;

use super::ConversationId;
use crate::model::{Instant, Millis, Tokens};

pub(super) struct Resident {
    /// The key of each block of its last prompt, and the memory up to that block's end.
    pub(super) blocks: Vec<(u64, Tokens)>,
    /// Its memory beyond those: the end of the prompt, and the reply.
    pub(super) rest: Tokens,
    pub(super) rebuild: Millis,
    /// For how long after a turn it is expected back.
    pub(super) lease: Millis,
    /// `None` during a turn.
    pub(super) idle_since: Option<Instant>,
    pub(super) is_batch: bool,
}

/// What making room would take.
#[derive(Clone, Copy, Default)]
pub(super) struct Displacement {
    /// What the residents that are expected back would have to compute again.
    pub(super) rebuild: Millis,
    /// What is still missing once every idle resident has left.
    pub(super) lacking: Tokens,
}

#[derive(Default)]
pub(super) struct Residents {
    /// The one whose last turn ended longest ago comes first.
    all: LinkedHashMap<ConversationId, Resident>,
    /// So that a shared prefix counts once.
    blocks: HashMap<u64, SharedBlock>,
    used: Tokens,
}

struct SharedBlock {
    users: u32,
    /// As it was counted, whatever is learned of bytes and tokens meanwhile.
    size: Tokens,
}

impl Resident {
    pub(super) fn is_live(&self, now: Instant) -> bool {
        self.idle_since.is_none_or(|since| now - since < self.lease)
    }
}

impl Residents {
    pub(super) fn used(&self) -> Tokens {
        self.used
    }

    pub(super) fn count(&self) -> usize {
        self.all.len()
    }

    pub(super) fn contains(&self, id: ConversationId) -> bool {
        self.all.contains_key(&id)
    }

    pub(super) fn has_batch(&self) -> bool {
        self.all.values().any(|resident| resident.is_batch)
    }

    /// How many of these blocks, from the first, some resident has.
    pub(super) fn depth<T>(&self, blocks: &[T], key: impl Fn(&T) -> u64) -> usize {
        blocks.partition_point(|block| self.blocks.contains_key(&key(block)))
    }

    /// The count and the memory of those that are expected back, leaving out `but`.
    pub(super) fn live(&self, but: Option<ConversationId>, now: Instant) -> (usize, Tokens) {
        let live = self.all.iter().filter(|(id, one)| Some(**id) != but && one.is_live(now));
        live.fold((0, Tokens::ZERO), |(count, sum), (_, one)| (count + 1, sum + self.own(one)))
    }

    /// What freeing `needed` for `whom` would take.
    pub(super) fn displacement(
        &self,
        whom: ConversationId,
        needed: Tokens,
        now: Instant,
    ) -> Displacement {
        let mut result = Displacement { rebuild: Millis::ZERO, lacking: needed.max(Tokens::ZERO) };
        let mut others_are_busy = false;
        for (_, resident) in self.all.iter().filter(|(id, _)| **id != whom) {
            if result.lacking <= Tokens::ZERO {
                break;
            }
            if resident.idle_since.is_none() {
                others_are_busy = true;
                continue;
            }
            result.lacking -= self.own(resident);
            if resident.is_live(now) {
                result.rebuild += resident.rebuild;
            }
        }
        // A context that is larger than all memory must still get its turn.
        let lacking = if others_are_busy { result.lacking.max(Tokens::ZERO) } else { Tokens::ZERO };
        Displacement { lacking, ..result }
    }

    pub(super) fn insert(&mut self, id: ConversationId, resident: Resident) {
        let mut begins = Tokens::ZERO;
        for &(key, end) in &resident.blocks {
            let size = end - std::mem::replace(&mut begins, end);
            let block = self.blocks.entry(key).or_insert(SharedBlock { users: 0, size });
            block.users += 1;
            if block.users == 1 {
                self.used += size;
            }
        }
        self.used += resident.rest;
        self.all.insert(id, resident);
    }

    /// Its turn has begun, or with a time, has ended.
    pub(super) fn set_idle(&mut self, id: ConversationId, since: Option<Instant>) {
        if let Some(resident) = self.all.to_back(&id) {
            resident.idle_since = since;
        }
    }

    pub(super) fn remove(&mut self, id: ConversationId) {
        let Some(resident) = self.all.remove(&id) else { return };
        for (key, _) in resident.blocks {
            let Some(block) = self.blocks.get_mut(&key) else { continue };
            block.users -= 1;
            if block.users == 0 {
                self.used -= block.size;
                self.blocks.remove(&key);
            }
        }
        self.used -= resident.rest;
    }

    /// The idle resident that the engine evicts next.
    pub(super) fn next_to_leave(&self) -> Option<ConversationId> {
        self.all.iter().find(|(_, resident)| resident.idle_since.is_some()).map(|(&id, _)| id)
    }

    /// The memory that only this resident uses.
    fn own(&self, resident: &Resident) -> Tokens {
        let is_shared =
            |(key, _): &(u64, Tokens)| self.blocks.get(key).is_some_and(|b| b.users > 1);
        let end = |blocks: &[(u64, Tokens)]| blocks.last().map_or(Tokens::ZERO, |&(_, end)| end);
        let shared = &resident.blocks[..resident.blocks.partition_point(is_shared)];
        end(&resident.blocks) - end(shared) + resident.rest
    }
}
