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
    visits: Mutex<LruCache<u64, LastPrompt>>,
    evictions: AtomicU64,
}

impl LastBackend {
    pub(super) fn new(capacity: usize) -> Self {
        Self { visits: Mutex::new(LruCache::new(capacity)), evictions: AtomicU64::new(0) }
    }

    pub(super) fn resize(&self, capacity: usize) {
        self.visits.lock().set_capacity(capacity);
    }

    pub(crate) fn get(&self, key: u64) -> Option<LastPrompt> {
        self.visits.lock().peek(&key).copied()
    }

    pub(crate) fn record(&self, key: u64, visit: LastPrompt) {
        let mut visits = self.visits.lock();
        let was_full = visits.len() == visits.capacity();
        if visits.insert(key, visit).is_none() && was_full {
            self.evictions.fetch_add(1, Relaxed);
        }
    }

    /// The oldest first.
    pub(crate) fn keys_of(&self, number: usize) -> Vec<u64> {
        let visits = self.visits.lock();
        visits.iter().filter(|(_, visit)| visit.number == number).map(|(&key, _)| key).collect()
    }

    pub(super) fn clear(&self) {
        self.visits.lock().clear();
        self.evictions.store(0, Relaxed);
    }

    pub(super) fn usage(&self) -> TableUse {
        let (visits, evictions) = (self.visits.lock(), self.evictions.load(Relaxed));
        TableUse { entries: visits.len(), capacity: visits.capacity(), evictions }
    }
}
