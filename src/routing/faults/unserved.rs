//! Whether a model's backends serve anybody.
//!
//! When all of them fail alike, comparing them blames each request in turn. But if many different
//! requests fail and none is served, it is the fleet. This is only reported: routing goes on as
//! before, so the first request that works ends it.

use crate::model::{Instant, Millis};

/// So many different requests must have failed since the last was served.
const VARIED_REQUESTS: usize = 8;
/// And for this long nothing must have been served, so that a burst of bad requests between two
/// good ones is not taken for it. Errors that name the request as the cause must last longer.
const QUIET: Millis = Millis::seconds(2.0);
const QUIET_IF_REQUESTS_ARE_NAMED: Millis = Millis::seconds(30.0);
/// Without new failures it is forgotten, so that a balancer in front sends requests again.
const FORGOTTEN_AFTER: Millis = Millis::seconds(10.0);
/// A request that was shown to be at fault suggests, for this long, that others may be too.
const BAD_REQUESTS_EXPECTED_FOR: Millis = Millis::seconds(30.0);

pub(crate) struct Unserved {
    /// The fingerprints of the requests, up to [`VARIED_REQUESTS`].
    requests: Vec<u64>,
    last: Option<ModelFailure>,
    failed_at: Instant,
    served_at: Instant,
    request_blamed_at: Instant,
}

#[derive(Clone, Debug)]
pub(crate) struct ModelFailure {
    pub(crate) cause: String,
    /// The status is one that says the request is wrong, such as 400.
    pub(crate) names_the_request: bool,
}

impl Default for Unserved {
    fn default() -> Self {
        let long_ago = Instant::LONG_AGO;
        Self {
            requests: Vec::new(),
            last: None,
            failed_at: long_ago,
            served_at: long_ago,
            request_blamed_at: long_ago,
        }
    }
}

impl Unserved {
    pub(crate) fn served(&mut self, now: Instant) {
        self.requests.clear();
        self.served_at = now;
    }

    pub(crate) fn failed(&mut self, fingerprint: u64, failure: ModelFailure, now: Instant) {
        if self.requests.len() < VARIED_REQUESTS && !self.requests.contains(&fingerprint) {
            self.requests.push(fingerprint);
        }
        (self.last, self.failed_at) = (Some(failure), now);
    }

    pub(crate) fn request_blamed(&mut self, now: Instant) {
        self.request_blamed_at = now;
    }

    pub(crate) fn expects_bad_requests(&self, now: Instant) -> bool {
        now - self.request_blamed_at < BAD_REQUESTS_EXPECTED_FOR
    }

    /// The last failure, if the fleet is at fault.
    pub(crate) fn failure(&self, now: Instant) -> Option<&ModelFailure> {
        let last = self.last.as_ref()?;
        let quiet = if last.names_the_request { QUIET_IF_REQUESTS_ARE_NAMED } else { QUIET };
        let is_failing = self.requests.len() == VARIED_REQUESTS
            && now - self.served_at >= quiet
            && now - self.failed_at < FORGOTTEN_AFTER;
        is_failing.then_some(last)
    }
}
