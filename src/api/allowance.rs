//! What is left of a client's limits, in the headers of the API that it called.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::model::Millis;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Allowance {
    pub(crate) requests: Option<Headroom>,
    pub(crate) tokens: Option<Headroom>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Headroom {
    pub(crate) limit: u64,
    pub(crate) remaining: u64,
    /// Until all of `limit` remains again.
    pub(crate) full_in: Millis,
}

/// Writes the headers of one quota, which is of `requests` or of `tokens`.
pub(super) type QuotaHeaders = fn(&str, Headroom, SystemTime) -> [(String, String); 3];

impl Allowance {
    /// Of each kind, the one with less left.
    pub(crate) fn tighter(self, other: Self) -> Self {
        let less = |a: Option<Headroom>, b| {
            a.into_iter().chain(b).min_by_key(|it: &Headroom| it.remaining)
        };
        Self {
            requests: less(self.requests, other.requests),
            tokens: less(self.tokens, other.tokens),
        }
    }
}

/// A reset is a duration, as Go writes one.
pub(super) const OPENAI_HEADERS: QuotaHeaders = |of, quota, _| {
    [
        (format!("x-ratelimit-limit-{of}"), quota.limit.to_string()),
        (format!("x-ratelimit-remaining-{of}"), quota.remaining.to_string()),
        (format!("x-ratelimit-reset-{of}"), format!("{}s", quota.whole_seconds().as_secs())),
    ]
};

/// A reset is a moment.
pub(super) const ANTHROPIC_HEADERS: QuotaHeaders = |of, quota, now| {
    let reset = humantime::format_rfc3339_seconds(now.max(UNIX_EPOCH) + quota.whole_seconds());
    [
        (format!("anthropic-ratelimit-{of}-limit"), quota.limit.to_string()),
        (format!("anthropic-ratelimit-{of}-remaining"), quota.remaining.to_string()),
        (format!("anthropic-ratelimit-{of}-reset"), reset.to_string()),
    ]
};

impl Headroom {
    fn whole_seconds(self) -> Duration {
        Duration::from_secs(self.full_in.as_seconds().ceil() as u64)
    }
}
