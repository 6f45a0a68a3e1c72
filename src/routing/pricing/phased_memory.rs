//! What the `phased` strategy remembers about one pool.

use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;

use crate::routing::mean::Mean;

/// At most one request in so many is sent to measure a backend again.
pub(super) const REQUESTS_PER_MEASUREMENT: u64 = 200;

pub(crate) struct PhasedMemory {
    pub(super) requests_since_measurement: AtomicU64,
    /// The recent share of requests that go on with a conversation which this gateway never saw.
    pub(super) unseen_conversations: Mutex<Mean>,
}

impl Default for PhasedMemory {
    fn default() -> Self {
        Self {
            requests_since_measurement: AtomicU64::new(REQUESTS_PER_MEASUREMENT),
            unseen_conversations: Mutex::new(Mean::guess(0.0)),
        }
    }
}
