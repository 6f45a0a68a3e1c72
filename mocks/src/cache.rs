//! KV blocks: shared by the sequences that use them, then kept in LRU order.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasherDefault, Hasher};

#[derive(Default)]
pub(crate) struct BlockCache {
    blocks: HashMap<u64, Block, BuildHasherDefault<AlreadyHashed>>,
    /// Oldest first. An entry whose stamp is no longer its block's is skipped.
    released: VecDeque<(u64, u64)>,
    stamp: u64,
    in_use: usize,
}

#[derive(Default)]
struct Block {
    users: u32,
    stamp: u64,
}

impl BlockCache {
    /// Blocks that running sequences hold.
    pub(crate) fn in_use(&self) -> usize {
        self.in_use
    }

    /// How many leading blocks are cached, and how many of those are in use.
    pub(crate) fn lookup(&self, chain: &[u64]) -> (usize, usize) {
        let found = chain.iter().map_while(|hash| self.blocks.get(hash));
        found.fold((0, 0), |(all, used), block| (all + 1, used + usize::from(block.users > 0)))
    }

    pub(crate) fn acquire(&mut self, chain: &[u64]) {
        for hash in chain {
            let block = self.blocks.entry(*hash).or_default();
            self.in_use += usize::from(block.users == 0);
            block.users += 1;
            block.stamp = 0;
        }
    }

    /// Only the first `computed` blocks hold anything worth keeping.
    pub(crate) fn release(&mut self, chain: &[u64], computed: usize) {
        // Tail first, so that a prefix outlives its continuations.
        for (position, hash) in chain.iter().enumerate().rev() {
            let Some(block) = self.blocks.get_mut(hash) else { continue };
            block.users -= 1;
            if block.users > 0 {
                continue;
            }
            self.in_use -= 1;
            if position < computed {
                self.stamp += 1;
                block.stamp = self.stamp;
                self.released.push_back((*hash, self.stamp));
            } else {
                self.blocks.remove(hash);
            }
        }
        if self.released.len() > 4 * self.blocks.len() + 1024 {
            let blocks = &self.blocks;
            self.released.retain(|(hash, at)| blocks.get(hash).is_some_and(|b| b.stamp == *at));
        }
    }

    pub(crate) fn shrink_to(&mut self, capacity: usize) {
        while self.blocks.len() > capacity {
            let Some((hash, stamp)) = self.released.pop_front() else { return };
            if self.blocks.get(&hash).is_some_and(|block| block.stamp == stamp) {
                self.blocks.remove(&hash);
            }
        }
    }
}

#[derive(Default)]
struct AlreadyHashed(u64);

impl Hasher for AlreadyHashed {
    fn finish(&self) -> u64 {
        self.0
    }

    fn write(&mut self, bytes: &[u8]) {
        self.0 = xxhash_rust::xxh3::xxh3_64_with_seed(bytes, self.0);
    }

    fn write_u64(&mut self, hash: u64) {
        self.0 = hash;
    }
}
