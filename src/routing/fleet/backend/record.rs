//! How a backend has done since it last served a request.

use crate::model::{Instant, Millis};

/// One client may repeat one bad request, so only failures of so many different ones say
/// something about the backend.
const VARIED_REQUESTS: usize = 3;
/// A failure may be a death, so for this long after one the backend is probed often.
const IN_DOUBT_FOR: Millis = Millis::seconds(1.0);

/// What its last requests say of the next, from best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reliability {
    #[default]
    Served,
    NeverServed,
    Failed,
    FailedVariedRequests,
}

pub(crate) struct TrackRecord {
    since: Instant,
    /// Failures that were shown to be its fault.
    blamed: u32,
    /// The fingerprints of the requests that it failed, whoever's fault that was.
    failed: Vec<u64>,
    failed_at: Instant,
}

impl Default for TrackRecord {
    fn default() -> Self {
        let long_ago = Instant::LONG_AGO;
        Self { since: long_ago, blamed: 0, failed: Vec::new(), failed_at: long_ago }
    }
}

impl TrackRecord {
    pub(super) fn clear(&mut self, now: Instant) {
        (self.since, self.blamed) = (now, 0);
        self.failed.clear();
    }

    pub(super) fn forget_blame(&mut self) {
        self.blamed = 0;
    }

    pub(super) fn note_failure(&mut self, fingerprint: Option<u64>, now: Instant) {
        let is_new =
            |body: &u64| self.failed.len() < VARIED_REQUESTS && !self.failed.contains(body);
        let new = fingerprint.filter(is_new);
        self.failed.extend(new);
        self.failed_at = now;
    }

    /// Returns the failures in a row, or `None` if it has served or restarted since this one.
    pub(super) fn blame(&mut self, failed_at: Instant) -> Option<u32> {
        (failed_at >= self.since).then(|| {
            self.blamed = self.blamed.saturating_add(1);
            self.blamed
        })
    }

    pub(super) fn has_failed_varied_requests(&self) -> bool {
        self.failed.len() == VARIED_REQUESTS
    }

    pub(super) fn has_failed(&self) -> bool {
        !self.failed.is_empty()
    }

    pub(super) fn has_failed_several(&self) -> bool {
        self.failed.len() > 1
    }

    pub(super) fn has_just_failed(&self, now: Instant) -> bool {
        now - self.failed_at < IN_DOUBT_FOR
    }
}
