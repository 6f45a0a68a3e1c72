//! Counts since the process began, for readers that are not Prometheus. They never go back.

use serde::{Deserialize, Serialize};

use super::Millis;

#[derive(Clone, Copy, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Totals {
    /// Attempts that began.
    pub(crate) sent: u64,
    /// Requests that ended.
    pub(crate) requests: u64,
    pub(crate) failed: u64,
    pub(crate) shed: u64,
    /// Attempts that failed and were followed by another.
    pub(crate) retried: u64,
    /// Requests that ended well.
    pub(crate) served: u64,
    /// Successful replies to interactive requests, and the sum of their times.
    pub(crate) replies: u64,
    pub(crate) reply_ms: Millis,
    pub(crate) first_tokens: u64,
    pub(crate) first_token_ms: Millis,
    pub(crate) prompt_tokens: u64,
    /// The part of `prompt_tokens` of which the engine said how much it had cached.
    pub(crate) reported_tokens: u64,
    pub(crate) cached_tokens: u64,
    pub(crate) output_tokens: u64,
}
