//! The share of its recent replies that a backend has lost.
//!
//! A loss is a failure that the client saw and that was not shown to be the request's, a timeout,
//! a stalled stream that its client left, or a redirect or empty 202 in reply to inference.
//!
//! A reply that breaks off after it has begun can often not be tried elsewhere, so no comparison
//! says whose fault that was. And a backend that loses every second reply never fails several in a
//! row. So backends are compared by this share, which bad requests raise on all of them alike.
//!
//! The constants are checked by the tests with faults.

use crate::model::{Instant, Millis};

/// The share looks back on about so many replies.
const MEMORY: f64 = 20.0;
/// A backend stands out when its share is this far above the least. Three losses in a row do that.
const MARGIN: f64 = 0.14;
/// A backend that is avoided cannot prove itself, so it is tried again this long after a loss.
const AVOIDED_FOR: Millis = Millis::seconds(10.0);

#[derive(Clone, Copy)]
pub(crate) struct Losses {
    share: f64,
    last_at: Instant,
    /// One client may repeat one bad request, which counts once.
    last_body: Option<u64>,
}

impl Default for Losses {
    fn default() -> Self {
        Self { share: 0.0, last_at: Instant::LONG_AGO, last_body: None }
    }
}

impl Losses {
    pub(super) fn lost(&mut self, fingerprint: Option<u64>, now: Instant) {
        if fingerprint.is_none() || fingerprint != self.last_body {
            let share = self.share + (1.0 - self.share) / MEMORY;
            *self = Self { share, last_at: now, last_body: fingerprint };
        }
    }

    pub(super) fn served(&mut self) {
        self.share -= self.share / MEMORY;
    }

    pub(super) fn include_a_recent_one(self) -> bool {
        self.share > 0.5 / MEMORY
    }

    pub(crate) fn share(self) -> f64 {
        self.share
    }

    /// Whether a backend whose share is only `least` should be preferred.
    pub(crate) fn stand_out(self, least: f64, now: Instant) -> bool {
        self.share > least + MARGIN && now - self.last_at < AVOIDED_FOR
    }
}
