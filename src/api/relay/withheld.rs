//! Withholds an agent's turn until it is whole, so that another engine can make it anew. That
//! engine has the full output limit, and the client gets its usage and signatures.
//!
//! No engine can go on inside a tool call, and a client may run a call as soon as it has it. The
//! first stretch of reasoning flows all the same, since new reasoning can follow it. It does not
//! when a request with tools has several choices, or asks for a response that may be stored.

use std::time::Duration;

use crate::api::events::Reading;

/// Codex and Claude Code give up after 300 s with no output.
const LONGEST_SILENCE: Duration = Duration::from_secs(120);
const MOST_BYTES: usize = 4 << 20;

/// How much of a reply is withheld.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Withholding {
    #[default]
    Nothing,
    /// What follows reasoning, if the reply begins with any.
    IfItReasons,
    AllButReasoning,
    Everything,
}

#[derive(PartialEq)]
pub(super) enum WithholdVerdict {
    Keep,
    /// The client may have the events so far.
    Flow,
    /// The same, and all that follow.
    Release,
}

pub(super) struct Withheld {
    pub(super) extent: Withholding,
    pub(super) events: Vec<u8>,
    /// What the client has.
    pub(super) reasoning: String,
    /// The number that follows that of the client's last event.
    pub(super) next_sequence_number: u64,
    is_past_reasoning: bool,
    /// In the time of this attempt.
    flowed_at: Duration,
}

impl Withheld {
    pub(super) fn new(extent: Withholding) -> Option<Box<Self>> {
        (extent != Withholding::Nothing).then(|| {
            Box::new(Self {
                extent,
                events: Vec::new(),
                reasoning: String::new(),
                next_sequence_number: 0,
                is_past_reasoning: extent == Withholding::Everything,
                flowed_at: Duration::ZERO,
            })
        })
    }

    pub(super) fn size(&self) -> usize {
        self.events.len() + self.reasoning.len()
    }

    /// Another engine begins, after reasoning that the client has.
    pub(super) fn begin_again(&mut self) {
        (self.events, self.is_past_reasoning, self.flowed_at) = (Vec::new(), false, Duration::ZERO);
    }

    /// Call after adding the event. Only an event with output ends the withholding for its length,
    /// so an engine that has gone silent can still be replaced.
    pub(super) fn judge(
        &mut self,
        reading: &Reading<'_>,
        is_in_first_part: bool,
        now: Duration,
    ) -> WithholdVerdict {
        self.is_past_reasoning |=
            !is_in_first_part || reading.output_bytes > reading.reasoning.len();
        let is_plain = self.extent == Withholding::IfItReasons
            && self.reasoning.is_empty()
            && self.is_past_reasoning;
        let is_overdue =
            reading.output_bytes > 0 && now.saturating_sub(self.flowed_at) > LONGEST_SILENCE;
        if is_plain || self.size() > MOST_BYTES || (is_overdue && self.is_past_reasoning) {
            return WithholdVerdict::Release;
        }
        if self.is_past_reasoning || reading.reasoning.is_empty() {
            return WithholdVerdict::Keep;
        }
        self.reasoning.push_str(&reading.reasoning);
        self.next_sequence_number =
            reading.sequence_number.map_or(0, |number| number.saturating_add(1));
        self.flowed_at = now;
        WithholdVerdict::Flow
    }
}
