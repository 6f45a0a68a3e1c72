//! What the proxy knows about a request when it ends.

use std::net::IpAddr;

use crate::routing::Ms;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RequestRecord<'a> {
    pub(crate) id: &'a str,
    pub(crate) client: Option<IpAddr>,
    pub(crate) method: &'a str,
    /// For the log alone, which cuts it at a `?`.
    pub(crate) path: &'a str,
    /// A metric label, such as `chat` or `passthrough`.
    pub(crate) route: &'static str,
    pub(crate) model: Option<&'a str>,
    /// Whether the config or a backend lists `model`. Only then does it become a label.
    pub(crate) model_listed: bool,
    /// The backend of the last attempt.
    pub(crate) backend: Option<&'a str>,
    pub(crate) attempts: u32,
    pub(crate) resumes: u32,
    pub(crate) stream: bool,
    /// 0 when no reply was begun.
    pub(crate) status: u16,
    pub(crate) outcome: Outcome,
    /// Time in the gateway's queue.
    pub(crate) queue_ms: Ms,
    /// From arrival; streams only.
    pub(crate) first_token_ms: Option<Ms>,
    pub(crate) total_ms: Ms,
    pub(crate) prompt_tokens: Option<u64>,
    pub(crate) cached_tokens: Option<u64>,
    pub(crate) output_tokens: Option<u64>,
    /// The time predicted at dispatch: to the first token of a stream, else to the end.
    pub(crate) predicted_ms: Option<Ms>,
    /// `None` for a request that bypasses the prefix index.
    pub(crate) affinity_hit: Option<bool>,
    /// Why it did not end well. Never an engine's error body, which may quote the prompt.
    pub(crate) cause: Option<&'a str>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Outcome {
    #[default]
    Ok,
    /// A 4xx, from the gateway or an engine.
    ClientError,
    ClientLeft,
    /// Refused by admission or by a full queue.
    Shed,
    NoBackend,
    Failed,
    Timeout,
}

impl Outcome {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::ClientError => "client_error",
            Self::ClientLeft => "client_left",
            Self::Shed => "shed",
            Self::NoBackend => "no_backend",
            Self::Failed => "failed",
            Self::Timeout => "timeout",
        }
    }
}
