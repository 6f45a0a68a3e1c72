//! Which backends hold which prompt prefixes.
//!
//! One table maps a block to its holders, so one walk gives every backend's matched length.
//! Eviction in the engines is modelled by a clock per backend that counts the tokens written to
//! its cache: a block is gone once more than the cache's size has been written since its last use.
//! The table itself is bounded by keeping two generations and dropping the older one whole.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::Block;

const SHARDS: usize = 64;
/// Future uses of a prefix, over the whole fleet, that each fork so far promises.
const REUSES_PER_FORK: f64 = 0.5;
const STAMP_BITS: u32 = 48;
/// Assumed of a cache whose size is not known, until reported cached tokens say otherwise.
const DEFAULT_CACHE_TOKENS: u64 = 2_000_000;
const LARGEST_CACHE_TOKENS: u64 = 1 << 28;
/// Holders beyond the first that take as much memory as one more entry.
const HOLDERS_PER_ENTRY: usize = 4;

pub(super) struct PrefixIndex {
    shards: Vec<Mutex<Shard>>,
    generation_size: AtomicUsize,
    evictions: AtomicU64,
}

/// One backend's cache.
pub(super) struct CacheClock {
    slot: u16,
    now: AtomicU64,
    /// Stamps up to this one are void.
    void: AtomicU64,
    size: AtomicU64,
    largest: AtomicU64,
}

/// What one walk found.
#[derive(Default)]
pub(super) struct Matches {
    /// Blocks held, by backend slot.
    depths: Vec<u32>,
    /// By depth: the bytes before it that a backend is excused for lacking.
    excused: Vec<f64>,
    /// The longest match on any backend, in blocks.
    pub(super) longest: usize,
    /// The blocks that many conversations share.
    pub(super) shared: usize,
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
    pub(super) fn new(blocks: usize) -> Self {
        let index = Self {
            shards: (0..SHARDS).map(|_| Mutex::default()).collect(),
            generation_size: AtomicUsize::new(0),
            evictions: AtomicU64::new(0),
        };
        index.resize(blocks);
        index
    }

    pub(super) fn resize(&self, blocks: usize) {
        self.generation_size.store((blocks / SHARDS / 2).max(4), Relaxed);
    }

    /// `salt` keeps models apart. `oldest` has each slot's oldest live stamp.
    pub(super) fn lookup(&self, blocks: &[Block], salt: u64, oldest: &[u64]) -> Matches {
        let mut matches = Matches { depths: vec![0; oldest.len()], ..Matches::default() };
        let is_live = |holder: &u64| {
            oldest.get(slot_of(*holder)).is_some_and(|&oldest| stamp_of(*holder) >= oldest)
        };
        let (mut forks, mut holder_counts, mut successor) = (Vec::new(), Vec::new(), 0);
        for block in blocks {
            let shard = self.shard(block.hash ^ salt).lock();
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
            let shard = self.shard(key).lock();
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
    pub(super) fn record(
        &self,
        blocks: &[Block],
        salt: u64,
        matches: &Matches,
        cache: &CacheClock,
        tokens: u64,
    ) {
        let holder = cache.holder(cache.advance(tokens));
        for (depth, block) in blocks.iter().enumerate() {
            self.update(block.hash ^ salt, |entry| {
                entry.hold(holder);
                if let Some(next) = blocks.get(depth + 1) {
                    entry.successor = tag(next);
                }
                if matches.forks_at_longest && depth + 1 == matches.longest {
                    entry.forks = entry.forks.saturating_add(1);
                }
            });
        }
    }

    pub(super) fn forget(&self, blocks: &[Block], salt: u64, cache: &CacheClock) {
        for block in blocks {
            let key = block.hash ^ salt;
            let shard = &mut *self.shard(key).lock();
            if let Some(entry) = shard.young.get_mut(&key).or_else(|| shard.old.get_mut(&key)) {
                entry.holders.retain(|holder| slot_of(*holder) != usize::from(cache.slot));
            }
        }
    }

    pub(super) fn clear(&self) {
        self.shards.iter().for_each(|shard| *shard.lock() = Shard::default());
        self.evictions.store(0, Relaxed);
    }

    pub(super) fn len(&self) -> usize {
        self.shards.iter().map(Mutex::lock).map(|shard| shard.young.len() + shard.old.len()).sum()
    }

    pub(super) fn evictions(&self) -> u64 {
        self.evictions.load(Relaxed)
    }

    /// Visits each block, older ones first: its key, successor, forks and (slot, stamp) holders.
    pub(super) fn export(
        &self,
        mut visit: impl FnMut(u64, u32, u32, &mut dyn Iterator<Item = (usize, u64)>),
    ) {
        for shard in &self.shards {
            let shard = shard.lock();
            for (&key, entry) in shard.old.iter().chain(&shard.young) {
                let mut holders =
                    entry.holders.iter().map(|&holder| (slot_of(holder), stamp_of(holder)));
                visit(key, entry.successor, entry.forks, &mut holders);
            }
        }
    }

    /// `age` is in tokens, on a clock that the caller has advanced by at least as much.
    pub(super) fn import(
        &self,
        key: u64,
        successor: u32,
        forks: u32,
        cache: &CacheClock,
        age: u64,
    ) {
        self.update(key, |entry| {
            entry.hold(cache.holder(cache.now().saturating_sub(age)));
            (entry.successor, entry.forks) = (successor, forks);
        });
    }

    fn update(&self, key: u64, change: impl FnOnce(&mut Entry)) {
        let Shard { young, old, young_weight } = &mut *self.shard(key).lock();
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

    fn shard(&self, key: u64) -> &Mutex<Shard> {
        // The tables use the lowest and the highest bits.
        &self.shards[(key >> 40) as usize % SHARDS]
    }
}

impl Shard {
    fn get(&self, key: u64) -> Option<&Entry> {
        self.young.get(&key).or_else(|| self.old.get(&key))
    }
}

impl Matches {
    /// A depth that at most `rank` backends exceed.
    pub(super) fn depth_at_rank(&self, rank: usize) -> usize {
        if rank >= self.depths.len() {
            return 0;
        }
        *self.depths.clone().select_nth_unstable_by(rank, |a, b| b.cmp(a)).1 as usize
    }

    pub(super) fn depth(&self, cache: &CacheClock) -> usize {
        self.depths.get(usize::from(cache.slot)).map_or(0, |&depth| depth as usize)
    }

    /// The bytes beyond `depth` that ranking does not charge, as they are worth copying.
    pub(super) fn excused_bytes(&self, depth: usize) -> f64 {
        self.excused.get(depth).copied().unwrap_or(0.0)
    }

    /// A copy is charged `1 / (1 + reuses)`, where it can expect its backend's share of the
    /// future uses, by the busiest fork at or after it. Summing forks along the path would
    /// mistake one conversation that keeps editing its tail for a shared prefix.
    fn discount(&mut self, blocks: &[Block], forks: &[u32], backends: usize) {
        self.excused = vec![0.0; forks.len()];
        let (mut busiest, mut excused) = (1, 0.0);
        for (depth, &here) in forks.iter().enumerate().rev() {
            let forks =
                here.saturating_add(u32::from(self.forks_at_longest && depth + 1 == forks.len()));
            busiest = busiest.max(forks);
            if busiest > 1 && self.shared == 0 {
                self.shared = depth + 1;
            }
            let bytes = bytes_before(blocks, depth + 1) - bytes_before(blocks, depth);
            let reuses = f64::from(busiest - 1) * REUSES_PER_FORK / backends.max(1) as f64;
            excused += bytes * reuses / (1.0 + reuses);
            self.excused[depth] = excused;
        }
    }
}

pub(super) fn bytes_before(blocks: &[Block], depth: usize) -> f64 {
    depth.checked_sub(1).and_then(|last| blocks.get(last)).map_or(0.0, |block| block.end as f64)
}

impl CacheClock {
    /// `start` must be past every stamp that an earlier owner of the slot left.
    pub(super) fn new(slot: u16, start: u64) -> Self {
        Self {
            slot,
            now: AtomicU64::new(start),
            void: AtomicU64::new(start),
            size: AtomicU64::new(DEFAULT_CACHE_TOKENS),
            largest: AtomicU64::new(LARGEST_CACHE_TOKENS),
        }
    }

    pub(super) fn slot(&self) -> usize {
        usize::from(self.slot)
    }

    pub(super) fn now(&self) -> u64 {
        self.now.load(Relaxed)
    }

    /// The oldest stamp whose block is still there.
    pub(super) fn oldest(&self) -> u64 {
        self.now().saturating_sub(self.size()).max(self.void.load(Relaxed) + 1)
    }

    pub(super) fn size(&self) -> u64 {
        self.size.load(Relaxed)
    }

    pub(super) fn set_size(&self, tokens: u64) {
        self.size.store(tokens.min(self.largest.load(Relaxed)), Relaxed);
    }

    pub(super) fn advance(&self, tokens: u64) -> u64 {
        let tokens = tokens.clamp(1, LARGEST_CACHE_TOKENS);
        self.now.fetch_add(tokens, Relaxed) + tokens
    }

    /// The engine restarted.
    pub(super) fn forget_all(&self) {
        self.void.store(self.now(), Relaxed);
    }

    pub(super) fn set_capacity(&self, tokens: u64) {
        let tokens = tokens.min(LARGEST_CACHE_TOKENS);
        if self.largest.swap(tokens, Relaxed) != tokens {
            self.set_size(tokens);
        }
    }

    /// Corrects the cache's size from what the engine says that it had.
    pub(super) fn correct(&self, expected_tokens: f64, reported_tokens: f64) {
        let size = self.size();
        let slack = 256.0 + 0.25 * expected_tokens.max(reported_tokens);
        if reported_tokens < expected_tokens - slack {
            self.set_size(size - size / 50);
        } else if reported_tokens > expected_tokens + slack {
            self.set_size(size + size / 10 + reported_tokens as u64);
        }
    }

    fn holder(&self, stamp: u64) -> u64 {
        u64::from(self.slot) << STAMP_BITS | stamp_of(stamp)
    }
}

impl Entry {
    fn hold(&mut self, holder: u64) {
        match self.holders.binary_search_by_key(&slot_of(holder), |&other| slot_of(other)) {
            Ok(at) => self.holders[at] = holder,
            Err(at) => self.holders.insert(at, holder),
        }
    }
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
