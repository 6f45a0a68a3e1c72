//! Which backends hold which prompt prefixes.
//!
//! Each block has its holders, so one walk gives every backend's matched length. Blocks that follow
//! one another lie side by side in a run, which a table finds by its first. So a long prompt costs a
//! look-up only where it leaves a run, and not a miss in the processor's cache for each block.
//! A holder's stamp is its [`EngineCache`] at the block's last use, and tells when the block is gone.
//! The table itself is bounded by keeping two generations and dropping the older one whole.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use super::blocks::bytes_before;
use super::engine::EngineCache;
use crate::model::Block;

const SHARDS: usize = 64;
/// In blocks. A run is also at most this part of a shard's generation, which it leaves as one.
const LONGEST_RUN: usize = 64;
const RUNS_PER_GENERATION: usize = 8;
/// Future uses of a prefix, over the whole fleet, that each fork so far promises. Tuned in
/// virtual time.
const REUSES_PER_FORK: f64 = 0.5;
const STAMP_BITS: u32 = 48;
/// Holders beyond the first that take as much memory as one more entry.
const HOLDERS_PER_ENTRY: usize = 4;

pub(crate) struct PrefixIndex {
    shards: Vec<Mutex<Shard>>,
    generation_size: AtomicUsize,
    evictions: AtomicU64,
}

/// What one walk found.
#[derive(Default)]
pub(crate) struct Matches {
    /// Blocks cached, by backend number.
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
    young: BlockTable,
    old: BlockTable,
    young_weight: usize,
    young_blocks: usize,
    old_blocks: usize,
}

type BlockTable = HashMap<u64, Vec<BlockEntry>, BuildHasherDefault<Prehashed>>;

#[derive(Default)]
struct BlockEntry {
    key: u64,
    /// Number above stamp, in number order.
    holders: SmallVec<[u64; 2]>,
    /// Part of the hash of the block that last followed; 0 for none.
    successor: u32,
    /// Requests that left the known path right after this block.
    forks: u32,
}

impl PrefixIndex {
    pub(crate) fn new(blocks: usize) -> Self {
        let index = Self {
            shards: (0..SHARDS).map(|_| Mutex::default()).collect(),
            generation_size: AtomicUsize::new(0),
            evictions: AtomicU64::new(0),
        };
        index.resize(blocks);
        index
    }

    pub(crate) fn resize(&self, blocks: usize) {
        self.generation_size.store((blocks / SHARDS / 2).max(4), Relaxed);
    }

    /// `salt` keeps models apart. `oldest` has each number's oldest live stamp.
    pub(crate) fn lookup(&self, blocks: &[Block], salt: u64, oldest: &[u64]) -> Matches {
        let mut matches = Matches { depths: vec![0; oldest.len()], ..Matches::default() };
        let is_live = |holder: &u64| {
            oldest.get(number_of(*holder)).is_some_and(|&oldest| stamp_of(*holder) >= oldest)
        };
        let (mut forks, mut successor) = (Vec::new(), 0);
        while let Some(first) = blocks.get(forks.len()) {
            let (start, shard) = (forks.len(), self.shard(first.hash ^ salt));
            let run = shard.get(first.hash ^ salt);
            let known = &run[..common_length(run, &blocks[start..], salt)];
            let cached = known.iter().take_while(|entry| entry.holders.iter().any(is_live)).count();
            // Who holds a block holds those before it. So from the end, a block that has no more
            // holders than were found tells nothing new, as with most of a system prompt.
            let mut found = 0;
            for (at, entry) in known[..cached].iter().enumerate().rev() {
                let holders = if entry.holders.len() > found { &entry.holders[..] } else { &[] };
                for &holder in holders.iter().filter(|holder| is_live(holder)) {
                    let depth = &mut matches.depths[number_of(holder)];
                    if *depth as usize <= start {
                        (*depth, found) = ((start + at + 1) as u32, found + 1);
                    }
                }
            }
            forks.extend(known[..cached].iter().map(|entry| entry.forks));
            successor = known[..cached].last().map_or(successor, |entry| entry.successor);
            if cached < known.len().max(1) {
                break;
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
        let mut start = 0;
        while let Some(first) = blocks.get(start) {
            start += self.update(first.hash ^ salt, |run| {
                let rest = &blocks[start..];
                let mut length = common_length(run, rest, salt);
                // Short of the longest match, what follows has a run of its own.
                if length == run.len() && (length == 0 || start + length >= matches.longest) {
                    let new = rest.iter().take(self.longest_run()).skip(length);
                    run.reserve_exact(new.len());
                    run.extend(
                        new.map(|it| BlockEntry { key: it.hash ^ salt, ..BlockEntry::default() }),
                    );
                    length = run.len();
                }
                for (entry, next) in run[..length].iter_mut().zip(start + 1..) {
                    entry.hold(stamped);
                    entry.successor = blocks.get(next).map_or(entry.successor, tag);
                    if matches.forks_at_longest && next == matches.longest {
                        entry.forks = entry.forks.saturating_add(1);
                    }
                }
                length
            });
        }
    }

    /// The backend has only the first `kept` of the prompt's blocks.
    pub(crate) fn forget(&self, blocks: &[Block], kept: usize, salt: u64, cache: &EngineCache) {
        let mut start = 0;
        while let Some(first) = blocks.get(start) {
            let key = first.hash ^ salt;
            let Shard { young, old, .. } = &mut *self.shard(key);
            let Some(run) = young.get_mut(&key).or_else(|| old.get_mut(&key)) else { return };
            let length = common_length(run, &blocks[start..], salt);
            for entry in run[..length].iter_mut().skip(kept.saturating_sub(start)) {
                entry.holders.retain(|holder| number_of(*holder) != cache.number());
            }
            start += length;
        }
    }

    pub(crate) fn clear(&self) {
        self.shards().for_each(|mut shard| *shard = Shard::default());
        self.evictions.store(0, Relaxed);
    }

    pub(crate) fn len(&self) -> usize {
        self.shards().map(|shard| shard.young_blocks + shard.old_blocks).sum()
    }

    pub(crate) fn evictions(&self) -> u64 {
        self.evictions.load(Relaxed)
    }

    /// Visits each block, older ones first: its key, successor, forks and (number, stamp) holders.
    pub(crate) fn export(
        &self,
        mut visit: impl FnMut(u64, u32, u32, &mut dyn Iterator<Item = (usize, u64)>),
    ) {
        for shard in self.shards() {
            for entry in shard.old.values().chain(shard.young.values()).flatten() {
                let mut holders =
                    entry.holders.iter().map(|&holder| (number_of(holder), stamp_of(holder)));
                visit(entry.key, entry.successor, entry.forks, &mut holders);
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
        self.update(key, |run| {
            if run.is_empty() {
                *run = vec![BlockEntry { key, ..BlockEntry::default() }];
            }
            run[0].hold(holder(cache, cache.now().saturating_sub(age)));
            (run[0].successor, run[0].forks) = (successor, forks);
        });
    }

    /// Makes the run that begins with `key` young. If it is empty, `change` must add that block.
    fn update<T>(&self, key: u64, change: impl FnOnce(&mut Vec<BlockEntry>) -> T) -> T {
        let Shard { young, old, young_weight, young_blocks, old_blocks } = &mut *self.shard(key);
        let room = self.generation_size.load(Relaxed).saturating_sub(self.longest_run());
        if *young_weight > room * HOLDERS_PER_ENTRY {
            self.evictions.fetch_add(*old_blocks as u64, Relaxed);
            old.clear();
            std::mem::swap(young, old);
            (*young_weight, *old_blocks) = (0, std::mem::take(young_blocks));
        }
        let run = young.entry(key).or_insert_with(|| {
            let run = old.remove(&key).unwrap_or_default();
            (*young_blocks, *old_blocks) = (*young_blocks + run.len(), *old_blocks - run.len());
            *young_weight += weight(&run);
            run
        });
        let (weight_before, blocks_before) = (weight(run), run.len());
        let result = change(run);
        *young_weight += weight(run) - weight_before;
        *young_blocks += run.len() - blocks_before;
        result
    }

    fn longest_run(&self) -> usize {
        (self.generation_size.load(Relaxed) / RUNS_PER_GENERATION).clamp(1, LONGEST_RUN)
    }

    fn shard(&self, key: u64) -> MutexGuard<'_, Shard> {
        // The tables use the lowest and the highest bits.
        self.shards[(key >> 40) as usize % SHARDS].lock()
    }

    /// Locks each in turn.
    fn shards(&self) -> impl Iterator<Item = MutexGuard<'_, Shard>> {
        self.shards.iter().map(Mutex::lock)
    }
}

impl Shard {
    /// The run that begins with `key`, or an empty one.
    fn get(&self, key: u64) -> &[BlockEntry] {
        self.young.get(&key).or_else(|| self.old.get(&key)).map_or(&[], Vec::as_slice)
    }
}

/// How many of `blocks` the run begins with.
fn common_length(run: &[BlockEntry], blocks: &[Block], salt: u64) -> usize {
    run.iter().zip(blocks).take_while(|(entry, block)| entry.key == block.hash ^ salt).count()
}

fn weight(run: &[BlockEntry]) -> usize {
    run.iter().map(|entry| HOLDERS_PER_ENTRY - 1 + entry.holders.len()).sum()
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
        self.depths.get(cache.number()).map_or(0, |&depth| depth as usize)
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

impl BlockEntry {
    fn hold(&mut self, holder: u64) {
        match self.holders.binary_search_by_key(&number_of(holder), |&other| number_of(other)) {
            Ok(at) => self.holders[at] = holder,
            Err(at) => self.holders.insert(at, holder),
        }
    }
}

fn holder(cache: &EngineCache, stamp: u64) -> u64 {
    (cache.number() as u64) << STAMP_BITS | stamp_of(stamp)
}

fn number_of(holder: u64) -> usize {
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Prompts that begin with the same words begin with the same blocks.
    fn blocks(words: &[u8]) -> Vec<Block> {
        let block = |length: usize| Block {
            hash: xxhash_rust::xxh3::xxh3_64(&words[..length]),
            end: crate::model::ByteCount(length as u64),
        };
        (1..=words.len()).map(block).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::with_cases(64)
        })]

        /// Each prompt takes up an earlier one at some point, and may be taken back in part.
        #[test]
        fn a_backend_holds_what_it_was_sent_however_the_runs_fall(
            steps in prop::collection::vec((0..3_usize, 0..20_usize, 0..150_usize, 0..90_usize, 0..5_u8), 1..20),
        ) {
            let (index, caches) = (PrefixIndex::new(500_000), [0, 1, 2].map(|number| EngineCache::new(number, 0)));
            let mut prompts = vec![Vec::new()];
            let mut cached = std::collections::HashSet::new();
            for (number, earlier, kept, added, word) in steps {
                let mut words: Vec<u8> = prompts[earlier % prompts.len()].clone();
                words.truncate(kept);
                words.extend(vec![word; added]);
                let prompt = blocks(&words);
                let matches = index.lookup(&prompt, 7, &[0; 3]);
                for cache in &caches {
                    let known = prompt.iter().take_while(|it| cached.contains(&(cache.number(), it.hash)));
                    prop_assert_eq!(matches.depth(cache), known.count());
                }
                index.record(&prompt, 7, &matches, &caches[number], 1);
                match word {
                    0 => index.forget(&prompt, matches.depth(&caches[number]), 7, &caches[number]),
                    _ => cached.extend(prompt.iter().map(|block| (number, block.hash))),
                }
                prompts.push(words);
            }
        }
    }
}
