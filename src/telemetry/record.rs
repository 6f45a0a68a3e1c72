//! What the proxy knows about a request when it ends.

use std::net::IpAddr;

use crate::model::{Bill, Millis, Outcome};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RequestRecord<'a> {
    pub(crate) id: &'a str,
    pub(crate) client: Option<IpAddr>,
    pub(crate) client_name: Option<&'a str>,
    pub(crate) is_batch: bool,
    pub(crate) method: &'a str,
    /// For the log alone, which cuts it at a `?`.
    pub(crate) path: &'a str,
    /// A metric label, such as `chat` or `passthrough`.
    pub(crate) route: &'static str,
    /// The pool's name, never a client's own text, since it becomes a label.
    pub(crate) model: Option<&'a str>,
    /// `model` is not the one that was asked for.
    pub(crate) is_fallback: bool,
    /// The backend of the last attempt.
    pub(crate) backend: Option<&'a str>,
    pub(crate) attempts: u32,
    pub(crate) resumes: u32,
    pub(crate) stream: bool,
    /// 0 when no reply was begun.
    pub(crate) status: u16,
    pub(crate) outcome: Outcome,
    /// Time in the gateway's queue.
    pub(crate) queue_ms: Millis,
    /// The part of it spent waiting for a place in KV memory.
    pub(crate) held_ms: Millis,
    /// From arrival; streams only.
    pub(crate) first_token_ms: Option<Millis>,
    pub(crate) total_ms: Millis,
    pub(crate) prompt_tokens: Option<u64>,
    pub(crate) cached_tokens: Option<u64>,
    pub(crate) output_tokens: Option<u64>,
    pub(crate) bill: Bill,
    /// The time predicted at dispatch: to the first token of a stream, else to the end.
    pub(crate) predicted_ms: Option<Millis>,
    /// `None` for a request that bypasses the prefix index.
    pub(crate) affinity_hit: Option<bool>,
    /// Why it did not end well. Never an engine's error body, which may quote the prompt.
    pub(crate) cause: Option<&'a str>,
}
