//! One request's story, in plain words.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::words::{one_line, span, time};
use super::{Event, UnixMs};
use crate::model::{Bill, Millis, Outcome};
use crate::routing::{CostRecord, DecisionRecord, WaitView};

/// A request is slow after this many times what was predicted for its length, and this much more.
const SLOW_FACTOR: f64 = 2.0;
const SLOW_MARGIN: Millis = Millis::seconds(1.0);
/// Of a request with more, the first and the last are told.
const MOST_ATTEMPTS: usize = 6;

/// What is known of a request at its end. Few are ever asked for, so the words come later.
#[derive(Clone, Default)]
pub(crate) struct Facts {
    pub(crate) id: Arc<str>,
    pub(crate) arrived: UnixMs,
    pub(crate) route: &'static str,
    /// Where there are several.
    pub(crate) pool: Option<Arc<str>>,
    pub(crate) client: Option<Arc<str>>,
    pub(crate) model: Option<Arc<str>>,
    pub(crate) is_fallback: bool,
    pub(crate) is_batch: bool,
    pub(crate) is_over_budget: bool,
    pub(crate) queued: Millis,
    pub(crate) held: Millis,
    pub(crate) awaited_wake: bool,
    pub(crate) attempts: SmallVec<[Attempt; 1]>,
    pub(crate) resumes: u32,
    /// Of a stream.
    pub(crate) first_token: Option<Millis>,
    pub(crate) total: Millis,
    pub(crate) bill: Bill,
    pub(crate) cached_tokens: Option<u64>,
    pub(crate) status: u16,
    pub(crate) outcome: Outcome,
    pub(crate) cause: Option<String>,
}

/// Its times count from the request's arrival.
#[derive(Clone)]
pub(crate) struct Attempt {
    pub(crate) backend: Arc<str>,
    pub(crate) sent: Millis,
    /// `None` for a request with no prompt.
    pub(crate) decision: Option<Arc<DecisionRecord>>,
    pub(crate) failure: Option<(Millis, String)>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Story {
    pub(crate) id: String,
    /// Its arrival.
    pub(crate) at_ms: UnixMs,
    pub(crate) model: Option<String>,
    /// Of each attempt.
    pub(crate) backends: Vec<String>,
    pub(crate) total_ms: Millis,
    pub(crate) outcome: String,
    /// Why it is kept for a day: `slow`, `retried`, or its outcome.
    pub(crate) trouble: Option<String>,
    pub(crate) lines: Vec<String>,
}

impl Story {
    /// Of a request that has not ended, from the decisions made for it so far.
    pub(crate) fn under_way(at_ms: UnixMs, decision: &DecisionRecord) -> Self {
        let (id, backend) = (&decision.request_id, &decision.winner.worker_id);
        let sent = format!("Request {id} is still under way. At {} it was sent", time(at_ms));
        Self {
            id: id.to_string(),
            at_ms,
            model: Some(decision.model.to_string()),
            backends: vec![backend.to_string()],
            outcome: "under_way".into(),
            lines: choice(&sent, backend, Some(decision)),
            ..Self::default()
        }
    }

    /// Of a request that waits for its model to wake.
    pub(crate) fn waiting(id: &str, now: UnixMs, wait: &WaitView) -> Self {
        let (model, waited) = (&wait.model, span(wait.longest));
        Self {
            id: id.into(),
            at_ms: now.saturating_sub(wait.longest.0 as UnixMs),
            model: Some(one_line(model)),
            outcome: "under_way".into(),
            lines: vec![one_line(&format!(
                "Request {id} has waited {waited} for {model}: {}.",
                wait.why
            ))],
            ..Self::default()
        }
    }

    pub(super) fn is_touched_by(&self, event: &Event) -> bool {
        let is_ours = |id: &String| self.backends.is_empty() || self.backends.contains(id);
        let ended = self.at_ms.saturating_add(self.total_ms.0 as u64);
        // A change is noticed a moment after it has broken a request.
        event.backend.as_ref().is_some_and(is_ours) && event.at_ms <= ended.saturating_add(1000)
    }
}

impl Facts {
    pub(super) fn trouble(&self) -> Option<&'static str> {
        match self.outcome {
            Outcome::Ok | Outcome::ClientLeft if self.attempts.len() > 1 => Some("retried"),
            Outcome::Ok | Outcome::ClientLeft => self.is_slow().then_some("slow"),
            failure => Some(failure.name()),
        }
    }

    fn is_slow(&self) -> bool {
        let waited_by_design = if self.is_batch { self.queued } else { Millis::ZERO };
        let allowed = match self.last_decision() {
            Some(decision) => SLOW_FACTOR * decision.predicted_for(self.bill.output),
            None if self.attempts.is_empty() => Millis::ZERO,
            None => Millis::FOREVER,
        };
        (self.is_over_budget && !self.is_batch)
            || self.total - waited_by_design > allowed + SLOW_MARGIN
    }

    fn last_decision(&self) -> Option<&DecisionRecord> {
        self.attempts.last()?.decision.as_deref()
    }

    pub(super) fn tell(&self) -> Story {
        let mut lines = vec![self.arrival()];
        lines.extend(self.wait());
        let is_told = |&(index, _): &(usize, _)| {
            index + 1 < MOST_ATTEMPTS || index + 1 == self.attempts.len()
        };
        let told = self.attempts.iter().enumerate().filter(is_told);
        for (index, attempt) in told.clone() {
            let sent = format!("Attempt {}, after {}, went", index + 1, span(attempt.sent));
            lines.extend(choice(&sent, &attempt.backend, attempt.decision.as_deref()));
            let failure = attempt.failure.iter();
            lines.extend(failure.map(|(at, why)| format!("  It failed at {}: {why}.", span(*at))));
        }
        lines.extend(self.against_prediction());
        lines.extend(self.tokens());
        lines.push(self.end());
        Story {
            id: self.id.to_string(),
            at_ms: self.arrived,
            model: self.model.as_deref().map(one_line),
            backends: told.map(|(_, attempt)| attempt.backend.to_string()).collect(),
            total_ms: self.total,
            outcome: self.outcome.name().into(),
            trouble: self.trouble().map(Into::into),
            lines: lines.iter().map(|line| one_line(line)).collect(),
        }
    }

    fn arrival(&self) -> String {
        let mut line =
            format!("Request {} ({}) came at {}", self.id, self.route, time(self.arrived));
        line.extend(self.client.iter().map(|name| format!(" from {name}")));
        line.extend(self.is_batch.then_some(" as batch work"));
        let verb = if self.is_fallback { ", and fell back to" } else { ", for" };
        line.extend(self.model.iter().map(|name| format!("{verb} {name}")));
        line.extend(self.pool.iter().map(|name| format!(" in the pool {name}")));
        line + "."
    }

    fn wait(&self) -> Option<String> {
        let (queued, held) = (span(self.queued), span(self.held));
        if self.awaited_wake {
            Some(format!("It waited {queued} in the gateway, for its model to wake."))
        } else if self.held > Millis::ZERO {
            Some(format!("It waited {queued} in the gateway, {held} of it for room in KV memory."))
        } else if self.queued > Millis::ZERO {
            Some(format!("It waited {queued} in the gateway, for a backend with room."))
        } else {
            (!self.attempts.is_empty()).then(|| "It did not wait in the gateway.".into())
        }
    }

    fn against_prediction(&self) -> Vec<String> {
        let last = self.attempts.last().filter(|attempt| attempt.failure.is_none());
        let Some((attempt, decision)) = last.zip(self.last_decision()) else { return Vec::new() };
        let first = self.first_token.filter(|&at| at >= attempt.sent).map(|at| {
            let predicted = span(decision.winner.predicted_first_token_ms);
            format!(
                "Its first token took {} there; {predicted} was predicted.",
                span(at - attempt.sent)
            )
        });
        let whole = (self.outcome == Outcome::Ok && self.resumes == 0).then(|| {
            format!(
                "The whole reply took {} there; {} was predicted for one of its length.",
                span(self.total - attempt.sent),
                span(decision.predicted_for(self.bill.output))
            )
        });
        first.into_iter().chain(whole).collect()
    }

    fn tokens(&self) -> Option<String> {
        let Bill { prompt, output, .. } = self.bill;
        let about = if self.bill.is_estimated() { "about " } else { "" };
        let cached = self.cached_tokens.map_or(String::new(), |count| format!(" ({count} cached)"));
        (prompt > 0).then(|| {
            format!("It used {about}{prompt} prompt tokens{cached} and {output} of output.")
        })
    }

    fn end(&self) -> String {
        let how = match self.outcome {
            Outcome::Ok if self.resumes > 0 => "It was resumed in mid-stream, and ended well",
            Outcome::Ok => "It ended well",
            Outcome::ClientError => "It was refused as a bad request",
            Outcome::ClientLeft => "The client left",
            Outcome::Shed => "It was shed",
            Outcome::Limited => "Its client's limit refused it",
            Outcome::NoBackend => "It found no backend",
            Outcome::Failed => "It failed",
            Outcome::Timeout => "It timed out",
        };
        let mut line = format!("{how} after {}", span(self.total));
        line.extend((self.status > 0).then(|| format!(", with status {}", self.status)));
        line.extend(self.is_over_budget.then_some(", over its latency budget"));
        line.extend(self.cause.iter().map(|cause| format!(": {cause}")));
        line + "."
    }
}

/// `sent` is the start of the first sentence.
fn choice(sent: &str, backend: &str, decision: Option<&DecisionRecord>) -> Vec<String> {
    let Some(decision) = decision else { return vec![format!("{sent} to {backend}.")] };
    let (reason, strategy) = (decision.reason, decision.strategy);
    let mut lines = vec![
        format!("{sent} to {backend}: {reason}, under {strategy}."),
        format!("  {}", option(&decision.winner, decision)),
        match decision.runners_up.first() {
            Some(other) => format!("  The runner-up {}", option(other, decision)),
            None => "  No other backend could take it.".into(),
        },
    ];
    lines.extend(decision.first_token_weight.map(|weight| {
        format!("  A cost only ranks: time before the first token counts {weight} times in it.")
    }));
    lines
}

fn option(cost: &CostRecord, decision: &DecisionRecord) -> String {
    let CostRecord { worker_id, pending, cached_tokens, terms, .. } = cost;
    let mut line = format!(
        "{worker_id} had {pending} in flight, and about {cached_tokens} of {} prompt tokens cached.",
        decision.prompt_tokens
    );
    let parts = terms.named().into_iter().filter(|(_, ms)| ms.0.abs() >= 0.05);
    let parts = Vec::from_iter(parts.map(|(name, ms)| format!("{name} {}", span(ms))));
    if !parts.is_empty() {
        line += &format!(" Cost {}: {}.", span(terms.total_ms), parts.join(", "));
    }
    line
}
