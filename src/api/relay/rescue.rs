//! What a relay keeps so that another engine can take its stream over, and how that begins.

use super::Relay;
use super::continuation::{Continuation, Seam};
use super::joint::Joint;
use super::restart::RestartCheck;
use super::withheld::{Hold, Withheld};
use crate::engines::Engine;

impl Relay {
    pub(crate) fn holding(self, hold: Hold) -> Self {
        Self { withheld: Withheld::new(hold), ..self }
    }

    /// `asks` says that the request leaves the engine free to keep the response.
    pub(crate) fn asking_to_store(self, asks: bool) -> Self {
        Self { asks_to_store: asks, ..self }
    }

    /// Forgets an attempt of which the client has seen nothing, as `engine` begins the next.
    pub(super) fn start_over(&mut self, engine: Engine) {
        // The id that the client gets must be that of the engine which finishes the response.
        let is_stored = self.asks_to_store && engine.quirks().stores_responses;
        let hold = match self.withheld.as_ref().map_or(Hold::Nothing, |it| it.hold) {
            Hold::IfItReasons if is_stored => Hold::Nothing,
            Hold::AllButReasoning if is_stored => Hold::Everything,
            hold => hold,
        };
        *self = Self::new(self.api, self.is_resumable, self.choices.asked)
            .holding(hold)
            .asking_to_store(self.asks_to_store);
        self.transcript.take_if(|_| is_stored);
    }

    /// Whether the request can be sent again as it is: the client has reasoning at most.
    pub(crate) fn is_holding(&self) -> bool {
        self.withheld.is_some()
    }

    pub(crate) fn resumable_text(&self) -> Option<&str> {
        self.transcript
            .as_ref()
            .filter(|_| !self.is_holding())
            .map(|transcript| transcript.text.as_str())
    }

    /// Frees the text that a resume would need, and lets the client have what was held.
    pub(crate) fn give_up_resuming(&mut self) {
        self.transcript = None;
        self.release();
    }

    /// The size of the text that a resume would need, and of the events that the client cannot have yet.
    pub(crate) fn held_bytes(&self) -> usize {
        let waiting = if self.started { 0 } else { self.out.len() + self.early.len() };
        let joint = self.continuation.as_ref().and_then(|it| it.joint.as_ref());
        waiting
            + self.transcript.as_ref().map_or(0, |it| it.size())
            + self.withheld.as_ref().map_or(0, |it| it.size())
            + joint.map_or(0, Joint::held_bytes)
    }

    /// Prepares for a continuation, and returns the tokens so far. Call it before every resume.
    /// `estimate` gives the tokens in a text of so many bytes.
    pub(crate) fn prepare_resume(
        &mut self,
        limit: Option<u64>,
        estimate: impl Fn(usize) -> u64,
    ) -> u64 {
        let Some(transcript) = self.transcript.as_ref().filter(|_| !self.is_holding()) else {
            return 0;
        };
        let tokens = transcript.tokens(estimate).min(limit.unwrap_or(u64::MAX));
        let seam = Seam::InText {
            overlap: String::new(),
            earlier_tokens: tokens,
            muted: limit == Some(tokens),
        };
        self.continuation =
            Some(self.continuation_of(&transcript.first_event, &transcript.text, seam));
        tokens
    }

    /// Another engine takes over a stream of which the client has a part. Returns the check that
    /// its output needs.
    pub(super) fn begin_seam(&mut self) -> Option<RestartCheck> {
        self.drop_withheld();
        if let Some(withheld) = &self.withheld {
            let seam = Seam::AfterReasoning { has_new_reasoning: false };
            self.continuation =
                Some(self.continuation_of(&withheld.first_event, &withheld.reasoning, seam));
            return None;
        }
        let (continuation, transcript) =
            self.continuation.as_mut().zip(self.transcript.as_ref())?;
        let Seam::InText { overlap, muted, .. } = &mut continuation.seam else { return None };
        let by_template = self.api.continues_by_template();
        *overlap = if by_template { transcript.trailing_whitespace() } else { "" }.into();
        (by_template && !*muted).then(|| RestartCheck::new(&transcript.text))
    }

    /// The client is never to see what the last engine left unfinished.
    pub(super) fn drop_withheld(&mut self) {
        if let Some(withheld) = &mut self.withheld {
            withheld.begin_again();
            self.position.next_sequence_number = withheld.next_sequence_number;
        }
    }

    pub(super) fn release(&mut self) {
        if let Some(withheld) = self.withheld.take() {
            self.out.extend(withheld.events);
            self.started |= self.output_bytes.0 > 0;
        }
    }

    fn continuation_of(&self, first_event: &[u8], text: &str, seam: Seam) -> Box<Continuation> {
        let block = self.first_block.as_deref().cloned();
        let joint =
            block.map(|block| Joint::new(block, text.into(), self.position.next_sequence_number));
        Box::new(Continuation::new(first_event, seam, joint))
    }
}
