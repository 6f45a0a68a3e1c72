//! What the proxy knows about a request when it ends.

use std::net::IpAddr;

use crate::model::{Bill, Millis, Outcome, Totals};

/// The route of a request for a pool that is not made of engines.
pub(crate) const PLAIN: &str = "plain";

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RequestRecord<'a> {
    pub(crate) id: &'a str,
    pub(crate) client: Option<IpAddr>,
    pub(crate) client_name: Option<&'a str>,
    pub(crate) user: Option<&'a str>,
    pub(crate) is_batch: bool,
    pub(crate) method: &'a str,
    /// For the log alone, which cuts it at a `?`.
    pub(crate) path: &'a str,
    /// A metric label, such as `chat` or `passthrough`.
    pub(crate) route: &'static str,
    /// That of the settings, where there are several.
    pub(crate) pool: Option<&'a str>,
    /// The listed name, never a client's own text, since it becomes a label.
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

impl RequestRecord<'_> {
    /// Counts it as the metrics do.
    pub(crate) fn add_to(&self, totals: &mut Totals) {
        let add = |total: &mut u64, count: Option<u64>| {
            *total = total.saturating_add(count.unwrap_or(0));
        };
        totals.requests += 1;
        match self.outcome {
            Outcome::Ok => totals.served += 1,
            Outcome::Shed => totals.shed += 1,
            Outcome::Failed | Outcome::Timeout | Outcome::NoBackend => totals.failed += 1,
            Outcome::ClientError | Outcome::ClientLeft | Outcome::Limited => {}
        }
        add(&mut totals.prompt_tokens, self.prompt_tokens);
        add(&mut totals.reported_tokens, self.cached_tokens.and(self.prompt_tokens));
        add(&mut totals.cached_tokens, self.cached_tokens);
        add(&mut totals.output_tokens, self.output_tokens);
        if let Some(ms) = self.first_token_ms.filter(|_| !self.is_batch) {
            totals.first_tokens += 1;
            totals.first_token_ms += ms;
        }
        if self.outcome == Outcome::Ok
            && self.backend.is_some()
            && !self.is_batch
            && self.route != PLAIN
        {
            totals.replies += 1;
            totals.reply_ms += self.total_ms;
        }
    }
}
