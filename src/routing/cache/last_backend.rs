//! The backend that last saw a key: the cheap kind of affinity, for strategies that need no index.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use hashlink::LruCache;
use parking_lot::Mutex;

use super::TableUse;
use crate::model::ByteCount;

#[derive(Clone, Copy)]
pub(crate) struct LastPrompt {
    /// The backend's number.
    pub(crate) number: usize,
    pub(crate) prompt: ByteCount,
}

pub(crate) struct LastBackend {
    by_key: Mutex<LruCache<u64, LastPrompt>>,
    evictions: AtomicU64,
}

impl LastBackend {
    pub(super) fn new(capacity: usize) -> Self {
        Self { by_key: Mutex::new(LruCache::new(capacity)), evictions: AtomicU64::new(0) }
    }

    pub(super) fn resize(&self, capacity: usize) {
        self.by_key.lock().set_capacity(capacity);
    }

    pub(crate) fn get(&self, key: u64) -> Option<LastPrompt> {
        self.by_key.lock().peek(&key).copied()
    }

    pub(crate) fn record(&self, key: u64, last: LastPrompt) {
        let mut by_key = self.by_key.lock();
        let was_full = by_key.len() == by_key.capacity();
        if by_key.insert(key, last).is_none() && was_full {
            self.evictions.fetch_add(1, Relaxed);
        }
    }

    /// The oldest first.
    pub(crate) fn keys_of(&self, number: usize) -> Vec<u64> {
        let by_key = self.by_key.lock();
        by_key.iter().filter(|(_, last)| last.number == number).map(|(&key, _)| key).collect()
    }

    pub(super) fn clear(&self) {
        self.by_key.lock().clear();
        self.evictions.store(0, Relaxed);
    }

    pub(super) fn usage(&self) -> TableUse {
        let (by_key, evictions) = (self.by_key.lock(), self.evictions.load(Relaxed));
        TableUse { entries: by_key.len(), capacity: by_key.capacity(), evictions }
    }
}
