//! How an open request stands, for the operator.

use super::{Exchange, ExchangeState};
use crate::model::{Instant, Millis, Work};

/// People give up at about this much more than they are used to.
const PATIENCE: Millis = Millis::seconds(10.0);
const SLOW_FACTOR: f64 = 2.0;
/// Of a reply that shows nothing until its end, and has no limit.
const LONG_REPLY: u64 = 8192;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RequestPhase {
    Queued,
    Held,
    Waking,
    Sent,
    Streaming,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Glance {
    pub(crate) phase: RequestPhase,
    /// Since it was queued or sent, or its backend was last heard.
    pub(crate) silence: Millis,
    /// That is far longer than it should be.
    pub(crate) is_overdue: bool,
}

impl Exchange {
    /// `None` between two phases, and at the end.
    pub(crate) fn glance(&self, now: Instant) -> Option<Glance> {
        let request = &self.query.request;
        let (phase, since, expected) = match &self.state {
            // These two are meant to wait.
            ExchangeState::Queued { since, .. } if self.why_asleep(now).is_some() => {
                (RequestPhase::Waking, *since, Millis::FOREVER)
            }
            ExchangeState::Queued { place, since } if place.is_held() => {
                (RequestPhase::Held, *since, Millis::FOREVER)
            }
            ExchangeState::Queued { since, .. } => (RequestPhase::Queued, *since, Millis::ZERO),
            // Engines hold a tool call back until it is whole.
            ExchangeState::Attempting(attempt) if attempt.has_output() => (
                RequestPhase::Streaming,
                attempt.heard_at,
                if request.tools { Millis::FOREVER } else { Millis::ZERO },
            ),
            ExchangeState::Attempting(attempt) => {
                let backend = &attempt.assignment.backend;
                let unseen = match request.work {
                    Work::Generate if !request.stream || request.tools => {
                        request.max_tokens.map_or(LONG_REPLY, |it| it.whole().min(LONG_REPLY))
                    }
                    _ => 0,
                };
                let expected = backend
                    .decision
                    .as_ref()
                    .map_or(Millis::FOREVER, |it| it.predicted_for(unseen));
                (RequestPhase::Sent, attempt.heard_at, expected)
            }
            _ => return None,
        };
        let silence = now - since;
        let is_judged = !request.is_batch() && request.work != Work::Opaque;
        Some(Glance {
            phase,
            silence,
            is_overdue: is_judged && silence > PATIENCE + SLOW_FACTOR * expected,
        })
    }
}
