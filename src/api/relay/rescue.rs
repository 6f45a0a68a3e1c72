//! What a relay keeps so that another engine can take its stream over, and how that begins.

use std::time::UNIX_EPOCH;

use super::Relay;
use super::withheld::{Withheld, Withholding};
use crate::api::neutral::{LoweredTools, Wording};
use crate::api::translate::{Decoder, OutputSoFar, ReplySoFar, ReplyTranslator, Seam, Translation};
use crate::engines::Engine;

impl Relay {
    pub(crate) fn withholding(self, extent: Withholding) -> Self {
        Self { withheld: Withheld::new(extent), ..self }
    }

    /// `asks` says that the request leaves the engine free to keep the response.
    pub(crate) fn asking_to_store(self, asks: bool) -> Self {
        Self { asks_to_store: asks, ..self }
    }

    /// Forgets an attempt of which the client has seen nothing, as the next begins.
    pub(super) fn start_over(&mut self, engine_stores: bool) {
        // The id that the client gets must be that of the engine which finishes the response.
        let is_stored = self.asks_to_store && engine_stores;
        let extent = match self.withheld.as_ref().map_or(Withholding::Nothing, |it| it.extent) {
            Withholding::IfItReasons if is_stored => Withholding::Nothing,
            Withholding::AllButReasoning if is_stored => Withholding::Everything,
            extent => extent,
        };
        *self = Self::new(self.api, self.is_resumable, self.choices.asked)
            .withholding(extent)
            .asking_to_store(self.asks_to_store);
        self.transcript.take_if(|_| is_stored);
    }

    /// Whether the request can be sent again as it is: the client has reasoning at most.
    pub(crate) fn is_withholding(&self) -> bool {
        self.withheld.is_some()
    }

    pub(crate) fn resumable_text(&self) -> Option<&str> {
        self.transcript
            .as_ref()
            .filter(|_| !self.is_withholding())
            .map(|transcript| transcript.text.as_str())
    }

    /// Frees the text that a resume would need, and lets the client have what was withheld.
    pub(crate) fn give_up_resuming(&mut self) {
        self.transcript = None;
        self.opening.forget();
        self.release();
    }

    /// The size of the text that a resume would need, and of the events that the client cannot have
    /// yet.
    pub(crate) fn buffered_bytes(&self) -> usize {
        let waiting = if self.started { 0 } else { self.out.len() + self.early.len() };
        waiting
            + self.opening.size()
            + self.transcript.as_ref().map_or(0, |it| it.text.len())
            + self.withheld.as_ref().map_or(0, |it| it.size())
    }

    /// Prepares for a continuation, and returns the tokens so far. Call it before every resume.
    /// `estimate` gives the tokens in a text of so many bytes.
    pub(crate) fn prepare_resume(
        &mut self,
        limit: Option<u64>,
        estimate: impl Fn(usize) -> u64,
    ) -> u64 {
        let Some(transcript) = self.transcript.as_ref().filter(|_| !self.is_withholding()) else {
            return 0;
        };
        let tokens = transcript.tokens(estimate).min(limit.unwrap_or(u64::MAX));
        self.spent = OutputSoFar { tokens, is_all: limit == Some(tokens) };
        tokens
    }

    /// Another engine takes over a stream of which the client has a part. Its reply is decoded and
    /// encoded anew, even if it is in the client's API.
    pub(super) fn hand_over(
        &mut self,
        translator: Option<Box<dyn ReplyTranslator>>,
        engine: Engine,
        hide_usage: bool,
    ) -> Box<dyn ReplyTranslator> {
        self.drop_withheld();
        let mut translator = translator.unwrap_or_else(|| {
            // The client's own events have the model, the time and the request's settings.
            let wording = Wording {
                request: None,
                model: "",
                sent_at: UNIX_EPOCH,
                prompt_bytes: 0,
                tools: LoweredTools::default(),
                wants_usage: !hide_usage,
            };
            Box::new(Translation::new(self.api, Decoder::Of(self.api), wording, engine))
        });
        let text = self.transcript.as_ref().map_or("", |transcript| &transcript.text);
        let (words, seam) = match &self.withheld {
            Some(withheld) => (&*withheld.reasoning, Seam::after_reasoning()),
            None => (text, Seam::in_text(text, self.spent, self.api.continues_by_template())),
        };
        translator.take_over(ReplySoFar {
            opening: &self.opening.payloads(self.framing()),
            words,
            next_sequence_number: self.position.next_sequence_number,
            seam,
        });
        translator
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
}
