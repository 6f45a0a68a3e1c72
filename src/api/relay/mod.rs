//! One stream to a client, fed by one backend after another.
//!
//! Only whole events pass, and no output until the first token: until then an attempt can be
//! dropped unseen, even if the client has had filler or progress.
//!
//! Some deaths look like clean ends, so the relay checks that the reply is whole. It is when every
//! choice has a finish reason, at `message_stop`, at `response.completed` or `response.incomplete`,
//! or when Ollama says `done`. An unrecognised server may end with `[DONE]` alone. An abort, an
//! empty answer or broken JSON is a failure.

mod opening;
mod pattern;
mod rescue;
#[cfg(test)]
mod tests;
mod transcript;
mod withheld;

use std::time::Duration;

use self::opening::Opening;
use self::pattern::EventPattern;
use self::transcript::Transcript;
pub(crate) use self::withheld::Withholding;
use self::withheld::{Withheld, WithholdVerdict};
use super::choices::{ChoiceProgress, Choices};
use super::dialects::{Position, openai};
use super::events::{Reading, UNKNOWN_EVENT_BYTES, is_cut_off, read_event};
use super::frames::{Framer, Framing};
use super::translate::{EventSink, OutputSoFar, ReplyTranslator};
use super::{Api, EngineError, Problem};
use crate::engines::Engine;
use crate::model::{ByteCount, Generated, Usage};

/// The most that is buffered before the first token. Real preambles are a few kilobytes.
const MOST_BUFFERED: usize = 1 << 20;

pub(crate) struct Relay {
    api: Api,
    /// Events that are ready for the client, or buffered until the first token.
    out: Vec<u8>,
    /// Comments and progress events from before the first token.
    early: Vec<u8>,
    started: bool,
    choices: ChoiceProgress,
    /// The engine ended the stream, and was believed.
    ended: bool,
    /// Kept for as long as another engine could go on from it.
    transcript: Option<Transcript>,
    is_resumable: bool,
    asks_to_store: bool,
    /// Kept for as long as the request could be sent again.
    withheld: Option<Box<Withheld>>,
    opening: Opening,
    /// As of the last resume.
    spent: OutputSoFar,
    position: Position,
    /// As the current backend counts it.
    pub(crate) usage: Usage,
    /// From the current backend.
    pub(crate) output_bytes: ByteCount,
    pub(crate) generated: Generated,
    /// Events with data, from all backends.
    pub(crate) events: u64,
    pub(crate) response_id: Option<String>,
}

/// One backend's part of a stream.
pub(crate) struct UpstreamStream {
    framer: Framer,
    /// `None` while the events pass as they are.
    translator: Option<Box<dyn ReplyTranslator>>,
    state: UpstreamState,
}

struct UpstreamState {
    engine: Engine,
    hide_usage: bool,
    /// The ids in the reply are the engine's own.
    passes_ids: bool,
    error: Option<EngineError>,
    /// Its last word on the matter was that the reply is not complete.
    incomplete: bool,
    /// Since the request was sent, as of the last chunk.
    elapsed: Duration,
    pattern: EventPattern,
}

/// Where a translator's events go.
struct RelaySink<'a> {
    relay: &'a mut Relay,
    state: &'a mut UpstreamState,
}

impl EventSink for RelaySink<'_> {
    fn take(&mut self, events: &[u8], reading: Reading<'_>) {
        self.relay.accept(self.state, events, reading);
    }
}

impl UpstreamStream {
    /// The size of an event that is not whole yet, and of what a translator keeps.
    pub(crate) fn buffered_bytes(&self) -> usize {
        self.framer.buffered_bytes() + self.translator.as_ref().map_or(0, |it| it.buffered_bytes())
    }
}

impl Relay {
    pub(crate) fn new(api: Api, resumable: bool, choices: Choices) -> Self {
        Self {
            api,
            out: Vec::new(),
            early: Vec::new(),
            started: false,
            choices: ChoiceProgress::new(choices),
            ended: false,
            transcript: resumable.then(Transcript::default),
            is_resumable: resumable,
            asks_to_store: false,
            withheld: None,
            opening: Opening::new(api.dialect().has_blocks),
            spent: OutputSoFar::default(),
            position: Position::default(),
            usage: Usage::default(),
            output_bytes: ByteCount::ZERO,
            generated: Generated::default(),
            events: 0,
            response_id: None,
        }
    }

    /// How the client's stream is framed.
    pub(crate) fn framing(&self) -> Framing {
        self.api.dialect().framing
    }

    /// Whether the client has output. Filler and progress are not output.
    pub(crate) fn is_started(&self) -> bool {
        self.started
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.ended || (self.choices.is_complete() && !self.api.has_unknown_streams())
    }

    /// A backend has begun to stream. `hide_usage` takes out a usage event that the client did not
    /// ask for.
    pub(crate) fn begin(
        &mut self,
        engine: Engine,
        framing: Framing,
        translator: Option<Box<dyn ReplyTranslator>>,
        hide_usage: bool,
    ) -> UpstreamStream {
        let passes_ids = translator.as_ref().is_none_or(|it| it.passes_ids());
        let translator = if self.started {
            Some(self.hand_over(translator, engine, hide_usage))
        } else {
            self.start_over(passes_ids && engine.quirks().stores_responses);
            translator
        };
        (self.usage, self.output_bytes) = (Usage::default(), ByteCount::ZERO);
        self.generated = Generated::default();
        let state = UpstreamState {
            engine,
            hide_usage,
            passes_ids,
            error: None,
            incomplete: false,
            elapsed: Duration::ZERO,
            pattern: EventPattern::default(),
        };
        UpstreamStream { framer: Framer::new(framing), translator, state }
    }

    /// Takes a chunk that is one usual event of a stream in full flow. If it returns true, the client
    /// is to have the chunk as it is. Otherwise call [`Relay::push`].
    pub(crate) fn pass_unchanged(&mut self, upstream: &mut UpstreamStream, chunk: &[u8]) -> bool {
        let UpstreamStream { framer, state, .. } = upstream;
        let is_flowing = self.started && self.withheld.is_none() && state.error.is_none();
        let is_next = framer.buffered_bytes() == 0 && self.out.is_empty() && self.early.is_empty();
        let reading = (is_flowing && is_next).then(|| state.pattern.read(chunk)).flatten();
        let Some(mut reading) = reading else { return false };
        self.events += 1;
        state.incomplete = reading.incomplete.unwrap_or(state.incomplete);
        self.note(state, &mut reading, chunk);
        true
    }

    /// An error means that this backend's part is over and the reply is unfinished.
    pub(crate) fn push(
        &mut self,
        upstream: &mut UpstreamStream,
        chunk: &[u8],
        end: bool,
        elapsed: Duration,
    ) -> Result<(), EngineError> {
        let UpstreamStream { framer, translator, state } = upstream;
        let framing = framer.framing();
        state.elapsed = elapsed;
        let mut take = |event: &[u8]| match translator {
            _ if state.error.is_some() => {}
            Some(translator) => self.translate(&mut **translator, state, event, framing),
            None => self.pass(state, event, framing),
        };
        let framed = framer.push(chunk, &mut take);
        if end {
            framer.remainder().inspect(|event| take(event));
            self.end_translation(upstream, elapsed);
        }
        match (upstream.state.error.clone(), framed) {
            _ if self.is_finished() => Ok(()),
            (Some(error), _) => Err(error),
            (None, Err(endless)) => Err(EngineError::broken(endless)),
            (None, _)
                if end && self.api.has_unknown_streams() && self.output_bytes > ByteCount::ZERO =>
            {
                (self.started, self.ended) = (true, true);
                Ok(())
            }
            (None, _) if end => Err(EngineError::broken("its stream ended with no finish reason")),
            (None, _) => Ok(()),
        }
    }

    /// Lets a translator close a reply that the engine finished, however the connection ended.
    pub(crate) fn end_translation(&mut self, upstream: &mut UpstreamStream, elapsed: Duration) {
        let state = &mut upstream.state;
        if let Some(translator) = upstream.translator.as_mut().filter(|_| state.error.is_none()) {
            translator.end(elapsed, &mut RelaySink { relay: self, state });
        }
    }

    /// The bytes that the client may have now. There are none until the first token.
    pub(crate) fn take(&mut self) -> Vec<u8> {
        if !self.started {
            return Vec::new();
        }
        self.out.splice(..0, std::mem::take(&mut self.early));
        std::mem::take(&mut self.out)
    }

    /// The engine's comments and progress events from before the first token. The client may have
    /// them at once, and the attempt can still be dropped. If they are not taken here, they lead
    /// the first output.
    pub(crate) fn take_progress(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.early)
    }

    /// Bytes that keep a silent connection open, and that the client's parser ignores. They may go
    /// before or between any two takes. Empty once the last event is out.
    pub(crate) fn filler(&self) -> &'static [u8] {
        if self.ended { b"" } else { self.api.dialect().filler.as_bytes() }
    }

    /// Filler that is an event, where the API has one.
    pub(crate) fn filler_event(&self) -> Option<&'static [u8]> {
        self.api.dialect().filler_event.map(str::as_bytes)
    }

    /// The last bytes of a stream whose backend is gone. With a problem, they are right also for a
    /// client that has had only filler or progress.
    pub(crate) fn close(&mut self, problem: Option<&Problem>) -> Vec<u8> {
        self.drop_withheld();
        let mut last = self.take();
        match problem {
            Some(problem) => {
                let events = (self.api.dialect().closing_events)(problem, &self.position);
                last.extend_from_slice(events.as_bytes());
            }
            None if self.started && !self.ended => last.extend_from_slice(openai::DONE.as_bytes()),
            None => {}
        }
        self.ended |= self.is_finished();
        last
    }

    fn translate(
        &mut self,
        translator: &mut dyn ReplyTranslator,
        state: &mut UpstreamState,
        event: &[u8],
        framing: Framing,
    ) {
        let Some(payload) = framing.payload(event) else {
            if framing == self.framing() {
                self.pass_at_once(event);
            }
            return;
        };
        self.events += 1;
        let elapsed = state.elapsed;
        let outcome = translator.event(&payload, elapsed, &mut RelaySink { relay: self, state });
        self.usage = translator.usage().unwrap_or(self.usage);
        state.error = outcome.err().map(EngineError::from);
    }

    /// Takes an event that the client is to have as it is.
    fn pass(&mut self, state: &mut UpstreamState, event: &[u8], framing: Framing) {
        if let Some(reading) = state.pattern.read(event) {
            self.events += 1;
            return self.accept(state, event, reading);
        }
        let Some(payload) = framing.payload(event) else { return self.pass_at_once(event) };
        self.events += 1;
        let reading = self.read(&payload);
        if !self.api.has_unknown_streams() {
            state.pattern.learn(event, &reading);
        }
        if !(reading.usage_only && state.hide_usage) {
            return self.accept(state, event, reading);
        }
        let timings = openai::timings_without_usage(self.api, &payload);
        let left = timings.map(|timings| framing.frame(&timings)).unwrap_or_default();
        self.accept(state, left.as_bytes(), reading);
    }

    /// Takes events in the client's API, and what they say.
    fn accept(&mut self, state: &mut UpstreamState, events: &[u8], mut reading: Reading<'_>) {
        state.incomplete = reading.incomplete.unwrap_or(state.incomplete);
        if reading.last && state.incomplete {
            reading.error = Some(EngineError::broken("the reply ended with no stop reason"));
        }
        if reading.error.is_some() {
            state.error = reading.error;
            return;
        }
        if reading.is_progress {
            return self.pass_at_once(events);
        }
        let is_in_first_part = self.note(state, &mut reading, events);
        let may_end = || match self.api.has_unknown_streams() {
            true => self.output_bytes > ByteCount::ZERO,
            false => self.choices.may_end(state.engine),
        };
        if (reading.last || reading.usage_only) && !may_end() {
            return;
        }
        self.ended |= reading.last;
        if let Some(withheld) = &mut self.withheld {
            withheld.events.extend_from_slice(events);
            match withheld.judge(&reading, is_in_first_part, state.elapsed) {
                _ if self.ended || self.choices.is_complete() => self.release(),
                WithholdVerdict::Release => self.release(),
                WithholdVerdict::Flow => self.out.append(&mut withheld.events),
                WithholdVerdict::Keep => return,
            }
        } else {
            self.out.extend_from_slice(events);
        }
        self.started |=
            reading.output_bytes > 0 || self.is_finished() || self.out.len() > MOST_BUFFERED;
    }

    fn read<'a>(&self, payload: &'a [u8]) -> Reading<'a> {
        read_event(self.api, payload).unwrap_or_else(|| {
            let is_cut = !self.api.has_unknown_streams() && is_cut_off(payload);
            let error = is_cut.then(|| EngineError::broken("it sent half an event"));
            // In the known APIs, only an object can begin a reply.
            if !self.started
                && !self.api.has_unknown_streams()
                && !payload.trim_ascii_start().starts_with(b"{")
            {
                return Reading::default();
            }
            let mut reading = Reading::default();
            (reading.output_bytes, reading.choices_seen) = (UNKNOWN_EVENT_BYTES, 1);
            reading.error = error;
            reading
        })
    }

    fn pass_at_once(&mut self, event: &[u8]) {
        if self.started {
            self.out.extend_from_slice(event);
        } else if self.early.len() < MOST_BUFFERED {
            self.early.extend_from_slice(event);
        }
    }

    /// Returns whether the reply is still in its first part, as far as that matters.
    fn note(&mut self, state: &UpstreamState, reading: &mut Reading<'_>, events: &[u8]) -> bool {
        self.output_bytes += ByteCount(reading.output_bytes as u64);
        self.generated.add(ByteCount(reading.output_bytes as u64));
        self.choices.note(reading.choices_seen, &reading.finished);
        if self.position.response_id.is_none() {
            self.position.response_id = reading.response_id.as_deref().map(Box::from);
        }
        let stored_id = reading.response_id.take().filter(|_| state.passes_ids);
        self.response_id = self.response_id.take().or(stored_id);
        if let Some(number) = reading.sequence_number {
            self.position.next_sequence_number = number.saturating_add(1);
        }
        self.usage = self.usage.updated(reading.usage);
        let may_have_seam = self.transcript.is_some() || self.withheld.is_some();
        let is_in_first_part = !may_have_seam || self.opening.follow(reading, events);
        self.transcript.take_if(|transcript| !is_in_first_part || !transcript.add(reading));
        is_in_first_part
    }
}
