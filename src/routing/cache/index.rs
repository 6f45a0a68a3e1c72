//! Which backends hold which prompt prefixes.
//!
//! One table maps a block to its holders, so one walk gives every backend's matched length.
//! A holder's stamp is its [`EngineCache`] at the block's last use, and tells when the block is gone.
//! The table itself is bounded by keeping two generations and dropping the older one whole.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use smallvec::SmallVec;

use super::engine::EngineCache;
use crate::model::{Block, ByteCount};

const SHARDS: usize = 64;
/// A new block is rarely in the processor's cache, and taking a lock waits for all earlier accesses.
/// So shards share locks, and a long prompt's misses overlap. A judgement.
const SHARDS_PER_LOCK: usize = 8;
/// Future uses of a prefix, over the whole fleet, that each fork so far promises. Tuned in
/// virtual time.
const REUSES_PER_FORK: f64 = 0.5;
const STAMP_BITS: u32 = 48;
/// Holders beyond the first that take as much memory as one more entry.
const HOLDERS_PER_ENTRY: usize = 4;

pub(crate) struct PrefixIndex {
    groups: Vec<Mutex<[Shard; SHARDS_PER_LOCK]>>,
    generation_size: AtomicUsize,
    evictions: AtomicU64,
}

/// What one walk found.
#[derive(Default)]
pub(crate) struct Matches {
    /// Blocks held, by backend slot.
    depths: Vec<u32>,
    /// By depth: the bytes beyond it that a backend is not charged for lacking.
    uncharged: Vec<f64>,
    /// The longest match on any backend, in blocks.
    pub(crate) longest: usize,
    /// The blocks that many conversations share.
    pub(crate) shared: usize,
    forks_at_longest: bool,
}

#[derive(Default)]
struct Shard {
    young: Table,
    old: Table,
    young_weight: usize,
}

type Table = HashMap<u64, Entry, BuildHasherDefault<Prehashed>>;

#[derive(Default)]
struct Entry {
    /// Slot above stamp, in slot order.
    holders: SmallVec<[u64; 2]>,
    /// Part of the hash of the block that last followed; 0 for none.
    successor: u32,
    /// Requests that left the known path right after this block.
    forks: u32,
}

impl PrefixIndex {
    pub(crate) fn new(blocks: usize) -> Self {
        let index = Self {
            groups: (0..SHARDS / SHARDS_PER_LOCK).map(|_| Mutex::default()).collect(),
            generation_size: AtomicUsize::new(0),
            evictions: AtomicU64::new(0),
        };
        index.resize(blocks);
        index
    }

    pub(crate) fn resize(&self, blocks: usize) {
        self.generation_size.store((blocks / SHARDS / 2).max(4), Relaxed);
    }

    /// `salt` keeps models apart. `oldest` has each slot's oldest live stamp.
    pub(crate) fn lookup(&self, blocks: &[Block], salt: u64, oldest: &[u64]) -> Matches {
        let mut matches = Matches { depths: vec![0; oldest.len()], ..Matches::default() };
        let is_live = |holder: &u64| {
            oldest.get(slot_of(*holder)).is_some_and(|&oldest| stamp_of(*holder) >= oldest)
        };
        let (mut forks, mut holder_counts, mut successor) = (Vec::new(), Vec::new(), 0);
        for block in blocks {
            let shard = self.shard(block.hash ^ salt);
            let entry = shard.get(block.hash ^ salt);
            let Some(entry) = entry.filter(|entry| entry.holders.iter().any(is_live)) else {
                break;
            };
            forks.push(entry.forks);
            holder_counts.push(entry.holders.len());
            successor = entry.successor;
        }
        // Who holds a block holds those before it. So from the end, a block that has no more
        // holders than were found tells nothing new, as with most of a system prompt.
        let mut found = 0;
        for (at, &count) in holder_counts.iter().enumerate().rev() {
            if count <= found {
                continue;
            }
            let key = blocks[at].hash ^ salt;
            let shard = self.shard(key);
            for &holder in shard.get(key).iter().flat_map(|entry| &entry.holders) {
                if is_live(&holder) && matches.depths[slot_of(holder)] == 0 {
                    matches.depths[slot_of(holder)] = at as u32 + 1;
                    found += 1;
                }
            }
        }
        matches.longest = forks.len();
        matches.forks_at_longest =
            successor != 0 && blocks.get(forks.len()).is_some_and(|next| tag(next) != successor);
        let backends = oldest.iter().filter(|&&stamp| stamp != u64::MAX).count();
        matches.discount(blocks, &forks, backends);
        matches
    }

    /// Called at dispatch, so that a burst sees itself. `tokens` is what the cache gains.
    pub(crate) fn record(
        &self,
        blocks: &[Block],
        salt: u64,
        matches: &Matches,
        cache: &EngineCache,
        tokens: u64,
    ) {
        let stamped = holder(cache, cache.advance(tokens));
        let key = |depth: usize| blocks[depth].hash ^ salt;
        let mut by_group: [SmallVec<[usize; 4]>; SHARDS / SHARDS_PER_LOCK] = Default::default();
        for depth in 0..blocks.len() {
            by_group[shard_of(key(depth)) / SHARDS_PER_LOCK].push(depth);
        }
        for (group, depths) in self.groups.iter().zip(&by_group).filter(|it| !it.1.is_empty()) {
            let (mut shards, shard_of) = (group.lock(), |key| shard_of(key) % SHARDS_PER_LOCK);
            // A loop this short has many of its misses under way at once.
            for key in depths.iter().copied().map(key) {
                std::hint::black_box(shards[shard_of(key)].get(key));
            }
            for &depth in depths {
                self.update(&mut shards[shard_of(key(depth))], key(depth), |entry| {
                    entry.hold(stamped);
                    if let Some(next) = blocks.get(depth + 1) {
                        entry.successor = tag(next);
                    }
                    if matches.forks_at_longest && depth + 1 == matches.longest {
                        entry.forks = entry.forks.saturating_add(1);
                    }
                });
            }
        }
    }

    pub(crate) fn forget(&self, blocks: &[Block], salt: u64, cache: &EngineCache) {
        for block in blocks {
            let key = block.hash ^ salt;
            let shard = &mut *self.shard(key);
            if let Some(entry) = shard.young.get_mut(&key).or_else(|| shard.old.get_mut(&key)) {
                entry.holders.retain(|holder| slot_of(*holder) != cache.slot());
            }
        }
    }

    pub(crate) fn clear(&self) {
        self.shards().for_each(|mut shard| *shard = Shard::default());
        self.evictions.store(0, Relaxed);
    }

    pub(crate) fn len(&self) -> usize {
        self.shards().map(|shard| shard.young.len() + shard.old.len()).sum()
    }

    pub(crate) fn evictions(&self) -> u64 {
        self.evictions.load(Relaxed)
    }

    /// Visits each block, older ones first: its key, successor, forks and (slot, stamp) holders.
    pub(crate) fn export(
        &self,
        mut visit: impl FnMut(u64, u32, u32, &mut dyn Iterator<Item = (usize, u64)>),
    ) {
        for shard in self.shards() {
            for (&key, entry) in shard.old.iter().chain(&shard.young) {
                let mut holders =
                    entry.holders.iter().map(|&holder| (slot_of(holder), stamp_of(holder)));
                visit(key, entry.successor, entry.forks, &mut holders);
            }
        }
    }

    /// `age` is in tokens, on a clock that the caller has advanced by at least as much.
    pub(crate) fn import(
        &self,
        key: u64,
        successor: u32,
        forks: u32,
        cache: &EngineCache,
        age: u64,
    ) {
        self.update(&mut self.shard(key), key, |entry| {
            entry.hold(holder(cache, cache.now().saturating_sub(age)));
            (entry.successor, entry.forks) = (successor, forks);
        });
    }

    fn update(&self, shard: &mut Shard, key: u64, change: impl FnOnce(&mut Entry)) {
        let Shard { young, old, young_weight } = shard;
        if *young_weight >= self.generation_size.load(Relaxed) * HOLDERS_PER_ENTRY {
            self.evictions.fetch_add(old.len() as u64, Relaxed);
            old.clear();
            std::mem::swap(young, old);
            *young_weight = 0;
        }
        let entry = young.entry(key).or_insert_with(|| {
            let entry = old.remove(&key).unwrap_or_default();
            *young_weight += HOLDERS_PER_ENTRY - 1 + entry.holders.len();
            entry
        });
        let before = entry.holders.len();
        change(entry);
        *young_weight += entry.holders.len() - before;
    }

    fn shard(&self, key: u64) -> MappedMutexGuard<'_, Shard> {
        self.lock(shard_of(key))
    }

    /// Locks each in turn.
    fn shards(&self) -> impl Iterator<Item = MappedMutexGuard<'_, Shard>> {
        (0..SHARDS).map(|shard| self.lock(shard))
    }

    fn lock(&self, shard: usize) -> MappedMutexGuard<'_, Shard> {
        let group = self.groups[shard / SHARDS_PER_LOCK].lock();
        MutexGuard::map(group, |shards| &mut shards[shard % SHARDS_PER_LOCK])
    }
}

fn shard_of(key: u64) -> usize {
    // The tables use the lowest and the highest bits.
    (key >> 40) as usize % SHARDS
}

impl Shard {
    fn get(&self, key: u64) -> Option<&Entry> {
        self.young.get(&key).or_else(|| self.old.get(&key))
    }
}

impl Matches {
    /// The prompt leaves the known path only because one conversation has edited its own end.
    /// Counting that as a fork would make the whole conversation look like a shared prefix.
    pub(crate) fn ignore_fork(&mut self) {
        self.forks_at_longest = false;
    }

    /// A depth that at most `rank` backends exceed.
    pub(crate) fn depth_at_rank(&self, rank: usize) -> usize {
        if rank >= self.depths.len() {
            return 0;
        }
        *self.depths.clone().select_nth_unstable_by(rank, |a, b| b.cmp(a)).1 as usize
    }

    pub(crate) fn depth(&self, cache: &EngineCache) -> usize {
        self.depths.get(cache.slot()).map_or(0, |&depth| depth as usize)
    }

    /// The bytes beyond `depth` that ranking does not charge, as they are worth copying.
    pub(crate) fn uncharged_bytes(&self, depth: usize) -> f64 {
        self.uncharged.get(depth).copied().unwrap_or(0.0)
    }

    /// A prefix at which many conversations fork, such as a system prompt, is worth having on
    /// every backend, because later requests reuse it. So a backend that lacks a block is charged
    /// only `1 / (1 + reuses)` of it, where `reuses` is that backend's share of the expected uses.
    ///
    /// They are expected from the busiest fork at or after the block. Summing the forks along the
    /// path would mistake one conversation that keeps editing its tail for a shared prefix.
    fn discount(&mut self, blocks: &[Block], forks: &[u32], backends: usize) {
        self.uncharged = vec![0.0; forks.len()];
        let (mut busiest, mut uncharged) = (1, 0.0);
        for (depth, &here) in forks.iter().enumerate().rev() {
            let forks =
                here.saturating_add(u32::from(self.forks_at_longest && depth + 1 == forks.len()));
            busiest = busiest.max(forks);
            if busiest > 1 && self.shared == 0 {
                self.shared = depth + 1;
            }
            let bytes =
                bytes_before(blocks, depth + 1).as_f64() - bytes_before(blocks, depth).as_f64();
            let reuses = f64::from(busiest - 1) * REUSES_PER_FORK / backends.max(1) as f64;
            uncharged += bytes * reuses / (1.0 + reuses);
            self.uncharged[depth] = uncharged;
        }
    }
}

pub(crate) fn bytes_before(blocks: &[Block], depth: usize) -> ByteCount {
    depth
        .checked_sub(1)
        .and_then(|last| blocks.get(last))
        .map_or(ByteCount::ZERO, |block| block.end)
}

impl Entry {
    fn hold(&mut self, holder: u64) {
        match self.holders.binary_search_by_key(&slot_of(holder), |&other| slot_of(other)) {
            Ok(at) => self.holders[at] = holder,
            Err(at) => self.holders.insert(at, holder),
        }
    }
}

fn holder(cache: &EngineCache, stamp: u64) -> u64 {
    (cache.slot() as u64) << STAMP_BITS | stamp_of(stamp)
}

fn slot_of(holder: u64) -> usize {
    (holder >> STAMP_BITS) as usize
}

fn stamp_of(holder: u64) -> u64 {
    holder & ((1 << STAMP_BITS) - 1)
}

fn tag(block: &Block) -> u32 {
    block.hash as u32 | 1
}

/// Keys are hashes already, with a secret seed.
#[derive(Default)]
struct Prehashed(u64);

impl Hasher for Prehashed {
    fn finish(&self) -> u64 {
        self.0
    }

    fn write(&mut self, bytes: &[u8]) {
        self.0 = xxhash_rust::xxh3::xxh3_64_with_seed(bytes, self.0);
    }

    fn write_u64(&mut self, key: u64) {
        self.0 = key;
    }
}
