//! Errors that the gateway makes, whichever API was called.

use crate::model::Millis;

/// The OpenAI SDK does not retry after more than 120 s, and Anthropic's sleeps for all of it.
const LONGEST_RETRY_AFTER_S: f64 = 60.0;
const LIMITED: &str = "rate_limit_exceeded";
/// As OpenAI's API has it.
pub(crate) const SPENT: &str = "insufficient_quota";
/// Their messages quote nothing of a request but a model's name.
const PLAINLY_TOLD: [&str; 9] = [
    LIMITED,
    SPENT,
    "model_not_found",
    "model_not_allowed",
    "invalid_token",
    "token_expired",
    "unknown_signing_key",
    "key_expired",
    "unknown_client",
];

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Problem {
    pub(crate) status: u16,
    pub(crate) code: &'static str,
    pub(crate) message: String,
    /// In seconds.
    pub(crate) retry_after: Option<u64>,
    /// Its status invites a retry, which would be no use.
    pub(crate) is_hopeless: bool,
}

impl Problem {
    pub(crate) fn new(status: u16, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into(), retry_after: None, is_hopeless: false }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(400, "invalid_body", message)
    }

    pub(crate) fn unavailable(message: impl Into<String>, retry_after: Millis) -> Self {
        let retry_after =
            Some(retry_after.as_seconds().ceil().clamp(1.0, LONGEST_RETRY_AFTER_S) as u64);
        Self { retry_after, ..Self::new(503, "service_unavailable", message) }
    }

    /// One of the client's own limits refuses it.
    pub(crate) fn limited(message: String, retry_after: Millis) -> Self {
        Self { status: 429, code: LIMITED, ..Self::unavailable(message, retry_after) }
    }

    /// A quota is spent, and a retry would come long before it returns.
    pub(crate) fn spent(message: String) -> Self {
        Self { is_hopeless: true, ..Self::new(429, SPENT, message) }
    }

    pub(crate) fn is_limit(&self) -> bool {
        [LIMITED, SPENT].contains(&self.code)
    }

    /// For a request's story, if that says more than [`Problem::cause`].
    pub(crate) fn detail(&self) -> Option<&str> {
        PLAINLY_TOLD.contains(&self.code).then_some(&self.message)
    }

    /// For the access log. A 4xx message can quote the request, so it gives only the code.
    pub(crate) fn cause(&self) -> String {
        if self.status < 500 { self.code.into() } else { self.message.clone() }
    }
}

#[test]
fn a_client_is_never_told_to_wait_over_a_minute() {
    let waits = [0.0, 1500.0, 300_000.0].map(|ms| Problem::unavailable("", Millis(ms)).retry_after);
    assert_eq!(waits, [Some(1), Some(2), Some(60)]);
}
