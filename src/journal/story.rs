//! One request's story, in plain words.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::words::{one_line, span, time};
use super::{Event, UnixMs};
use crate::exchange::{Exchange, Glance, RequestPhase};
use crate::model::{Bill, Instant, Millis, Outcome};
use crate::routing::{CostRecord, DecisionRecord};

/// A request is slow after this many times what was predicted for its length, and this much more.
const SLOW_FACTOR: f64 = 2.0;
const SLOW_MARGIN: Millis = Millis::seconds(1.0);
/// Of a request with more, the first and the last are told.
const MOST_ATTEMPTS: usize = 6;

/// What is known of a request at its end. Few are ever asked for, so the words come later.
#[derive(Clone, Default)]
pub(crate) struct StoryFacts {
    pub(crate) id: Arc<str>,
    pub(crate) arrived: UnixMs,
    pub(crate) route: &'static str,
    /// Where there are several.
    pub(crate) pool: Option<Arc<str>>,
    pub(crate) client: Option<Arc<str>>,
    pub(crate) user: Option<Arc<str>>,
    pub(crate) model: Option<Arc<str>>,
    pub(crate) is_fallback: bool,
    pub(crate) is_batch: bool,
    /// If it was refused, that is as it should be: it asked for no model's work, or its quota is spent.
    pub(crate) is_rightly_refused: bool,
    pub(crate) is_over_budget: bool,
    /// The operator has set that budget.
    pub(crate) has_budget: bool,
    pub(crate) queued: Millis,
    pub(crate) held: Millis,
    pub(crate) awaited_wake: bool,
    pub(crate) attempts: SmallVec<[AttemptStory; 1]>,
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
pub(crate) struct AttemptStory {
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
    pub(crate) client: Option<String>,
    pub(crate) user: Option<String>,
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
    /// Of a request that has not ended. `why` is what keeps its model from waking.
    pub(crate) fn under_way(facts: &StoryFacts, glance: Glance, why: Option<&str>) -> Self {
        let (silence, mut story) = (span(glance.silence), facts.tell_so_far());
        let state = match glance.phase {
            RequestPhase::Queued => format!("it has waited {silence} for a backend with room"),
            RequestPhase::Held => format!("it has waited {silence} for room in KV memory"),
            RequestPhase::Waking => format!(
                "it has waited {silence} for {}: {}",
                facts.model.as_deref().unwrap_or("its model"),
                why.unwrap_or("it is not awake")
            ),
            RequestPhase::Sent => format!("it was sent {silence} ago, and has had no output"),
            RequestPhase::Streaming => format!("its last output came {silence} ago"),
        };
        story.lines.push(one_line(&format!(
            "It is still under way after {}: {state}.",
            span(facts.total)
        )));
        let phase = format!("{:?}", glance.phase).to_ascii_lowercase();
        let trouble = Some(if glance.is_overdue { format!("{phase}, overdue") } else { phase });
        Self { outcome: "under_way".into(), trouble, ..story }
    }

    pub(super) fn is_touched_by(&self, event: &Event) -> bool {
        let is_ours = |id: &String| self.backends.is_empty() || self.backends.contains(id);
        let ended = self.at_ms.saturating_add(self.total_ms.0 as u64);
        // A change is noticed a moment after it has broken a request.
        event.backend.as_ref().is_some_and(is_ours) && event.at_ms <= ended.saturating_add(1000)
    }
}

impl StoryFacts {
    /// Takes in what the request's exchange knows.
    pub(crate) fn add_exchange(&mut self, exchange: &Exchange, now: Instant) {
        let (report, settings) = (exchange.report(), &exchange.query().settings);
        self.awaited_wake = report.awaited_wake;
        self.is_over_budget = report.is_over_budget(now);
        self.has_budget = report.budget.enforced || settings.slo_ms.is_some();
        self.attempts.extend(report.attempts.iter().map(|attempt| AttemptStory {
            backend: attempt.backend.replica.backend.id.clone(),
            sent: attempt.sent_at - report.arrived,
            decision: attempt.backend.decision.clone(),
            failure: attempt.failure.clone().map(|(at, why)| (at - report.arrived, why)),
        }));
    }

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
        let mut story = self.tell_so_far();
        let ending = self.against_prediction().into_iter().chain(self.tokens()).chain([self.end()]);
        story.lines.extend(ending.map(|line| one_line(&line)));
        story
    }

    fn tell_so_far(&self) -> Story {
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
        Story {
            id: self.id.to_string(),
            at_ms: self.arrived,
            client: self.client.as_deref().map(Into::into),
            user: self.user.as_deref().map(Into::into),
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
        let person = self.user.as_ref().map(|name| format!("{name} of ")).unwrap_or_default();
        line.extend(self.client.iter().map(|name| format!(" from {person}{name}")));
        line.extend(self.is_batch.then_some(" as batch work"));
        let verb = if self.is_fallback { ", and fell back to" } else { ", for" };
        line.extend(self.model.iter().map(|name| format!("{verb} {name}")));
        line.extend(self.pool.iter().map(|name| format!(" in the pool {name}")));
        line + "."
    }

    fn wait(&self) -> Option<String> {
        let (queued, held) = (span(self.queued), span(self.held));
        if self.attempts.is_empty() && self.queued == Millis::ZERO {
            None
        } else if self.awaited_wake {
            Some(format!("It waited {queued} in the gateway, for its model to wake."))
        } else if self.held > Millis::ZERO {
            Some(format!("It waited {queued} in the gateway, {held} of it for room in KV memory."))
        } else if self.queued > Millis::ZERO {
            Some(format!("It waited {queued} in the gateway, for a backend with room."))
        } else {
            Some("It did not wait in the gateway.".into())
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
            Outcome::Limited => "A limit refused it",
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
