//! What is known of one pool's traffic. Pricing reads it, and replies correct it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::latencies::RecentLatencies;
use super::phased_memory::PhasedMemory;
use crate::routing::sizes::Sizes;

pub(crate) struct TrafficProfile {
    /// The pool's.
    pub(crate) name: Arc<str>,
    /// Keeps its prompts apart from other models' in the caches, which all upstreams share.
    pub(crate) salt: u64,
    pub(crate) sizes: Mutex<Sizes>,
    pub(crate) latencies: Mutex<RecentLatencies>,
    pub(super) phased: PhasedMemory,
    /// Some backend has taught its speed, so forecasts are more than a guess.
    measured: AtomicBool,
}

impl TrafficProfile {
    pub(crate) fn new(name: Arc<str>) -> Self {
        Self {
            salt: xxhash_rust::xxh3::xxh3_64(name.as_bytes()),
            name,
            sizes: Mutex::default(),
            latencies: Mutex::default(),
            phased: PhasedMemory::default(),
            measured: AtomicBool::new(false),
        }
    }

    pub(crate) fn is_measured(&self) -> bool {
        self.measured.load(Relaxed)
    }

    pub(crate) fn set_measured(&self, is_measured: bool) {
        self.measured.store(is_measured, Relaxed);
    }
}
