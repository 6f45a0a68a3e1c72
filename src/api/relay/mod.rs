//! One stream to a client, fed by one backend after another.
//!
//! Only whole events pass, and no output until the first token: until then an attempt can be
//! dropped unseen, even if the client has had filler or progress. The relay knows whether the
//! reply was finished, since some deaths look like clean ends.

mod continuation;
mod first_block;
mod joint;
mod rescue;
mod restart;
#[cfg(test)]
mod tests;
mod transcript;
mod withheld;

use std::time::Duration;

use self::continuation::Continuation;
use self::first_block::FirstBlock;
use self::restart::{Judgement, RestartCheck};
use self::transcript::Transcript;
pub(crate) use self::withheld::Hold;
use self::withheld::{Verdict, Withheld};
use super::choices::{Choices, Progress};
use super::dialects::{Position, openai};
use super::events::{Reading, UNKNOWN_EVENT_BYTES, is_cut_off, read_error, read_event};
use super::frames::{Framer, Framing};
use super::translate::ReplyTranslator;
use super::{Api, EngineError, Problem};
use crate::engines::Engine;
use crate::model::{ByteCount, Generated, Tokens, Usage};

/// The most that is held back from the client. A judgement: real preambles are a few kilobytes.
const MOST_HELD: usize = 1 << 20;

pub(crate) struct Relay {
    api: Api,
    /// Events that are ready for the client, or held until the first token.
    out: Vec<u8>,
    /// Comments and progress events from before the first token.
    early: Vec<u8>,
    started: bool,
    choices: Progress,
    /// The engine ended the stream, and was believed.
    ended: bool,
    /// Kept for as long as another engine could go on from it.
    transcript: Option<Transcript>,
    is_resumable: bool,
    asks_to_store: bool,
    /// Kept for as long as the request could be sent again.
    withheld: Option<Box<Withheld>>,
    /// On an API with blocks.
    first_block: Option<Box<FirstBlock>>,
    continuation: Option<Box<Continuation>>,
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
    state: UpstreamState,
}

struct UpstreamState {
    engine: Engine,
    translator: Option<Box<dyn ReplyTranslator>>,
    hide_usage: bool,
    error: Option<EngineError>,
    /// Its last word on the matter was that the reply is not complete.
    incomplete: bool,
    /// Since the request was sent, as of the last chunk.
    elapsed: Duration,
    /// Until a continuation is known not to start again, with its events so far.
    restart_check: Option<Box<(RestartCheck, Vec<u8>)>>,
}

impl UpstreamStream {
    /// The size of an event that is not whole yet, and of those that may be a restart.
    pub(crate) fn held_bytes(&self) -> usize {
        let suspect = self.state.restart_check.as_deref().map_or(0, |(_, events)| events.len());
        self.framer.held_bytes() + suspect
    }
}

impl Relay {
    pub(crate) fn new(api: Api, resumable: bool, choices: Choices) -> Self {
        Self {
            api,
            out: Vec::new(),
            early: Vec::new(),
            started: false,
            choices: Progress::new(choices),
            ended: false,
            transcript: resumable.then(Transcript::default),
            continuation: None,
            is_resumable: resumable,
            asks_to_store: false,
            withheld: None,
            first_block: api.dialect().has_blocks.then(Box::default),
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
        if !self.started {
            self.start_over(engine);
        }
        // Messages may count the prompt only in the opening event, which a seam drops.
        let prompt_tokens = self.usage.prompt_tokens.filter(|_| self.first_block.is_some());
        (self.usage, self.output_bytes) =
            (Usage { prompt_tokens, ..Usage::default() }, ByteCount::ZERO);
        self.generated = Generated::default();
        let restart_check = self
            .started
            .then(|| self.begin_seam())
            .flatten()
            .map(|check| Box::new((check, Vec::new())));
        let state = UpstreamState {
            engine,
            translator,
            hide_usage,
            error: None,
            incomplete: false,
            elapsed: Duration::ZERO,
            restart_check,
        };
        UpstreamStream { framer: Framer::new(framing), state }
    }

    /// An error means that this backend's part is over and the reply is unfinished.
    pub(crate) fn push(
        &mut self,
        upstream: &mut UpstreamStream,
        chunk: &[u8],
        end: bool,
        elapsed: Duration,
    ) -> Result<(), EngineError> {
        let UpstreamStream { framer, state } = upstream;
        let framing = framer.framing();
        state.elapsed = elapsed;
        let framed =
            framer.push(chunk, |event| self.upstream_event(state, event, framing, elapsed));
        if end {
            if let Some(event) = framer.remainder() {
                self.upstream_event(state, &event, framing, elapsed);
            }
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
        if let Some(mut translator) = state.translator.take().filter(|_| state.error.is_none()) {
            let mut translated = Vec::new();
            translator.end(elapsed, &mut translated);
            self.client_events(state, &translated);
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

    fn upstream_event(
        &mut self,
        state: &mut UpstreamState,
        event: &[u8],
        framing: Framing,
        elapsed: Duration,
    ) {
        let Some(translator) = state.translator.as_mut().filter(|_| state.error.is_none()) else {
            return self.client_event(state, event, framing);
        };
        let Some(payload) = framing.payload(event) else {
            if framing == self.framing() {
                self.pass_at_once(event);
            }
            return;
        };
        self.events += 1;
        state.error = read_error(&payload);
        if state.error.is_none() {
            let mut translated = Vec::new();
            let outcome = translator.event(&payload, elapsed, &mut translated);
            self.client_events(state, &translated);
            state.error = state.error.take().or(outcome.err().map(EngineError::from));
        }
    }

    fn client_events(&mut self, state: &mut UpstreamState, events: &[u8]) {
        let framing = self.framing();
        // They are whole events, so none is left over to grow too long.
        let _ = Framer::new(framing).push(events, |event| self.client_event(state, event, framing));
    }

    /// Takes an event that is in the client's API.
    fn client_event(&mut self, state: &mut UpstreamState, event: &[u8], framing: Framing) {
        if state.error.is_some() {
            return;
        }
        let Some(payload) = framing.payload(event) else { return self.pass_at_once(event) };
        if self.holds_back(state, event, &payload) {
            return;
        }
        self.events += 1;
        let Some(rewritten) = self.continuation.as_mut().and_then(|it| it.rewrite(&payload)) else {
            return self.accept(state, event, &payload, framing);
        };
        for event in rewritten {
            let payload = event.to_string();
            let name = event["type"]
                .as_str()
                .filter(|name| self.first_block.is_some() && !name.contains(char::is_control));
            let framed = name.map(|name| format!("event: {name}\n")).unwrap_or_default()
                + &framing.frame(&payload);
            self.accept(state, framed.as_bytes(), payload.as_bytes(), framing);
        }
    }

    /// Takes an event as the client is to have it.
    fn accept(
        &mut self,
        state: &mut UpstreamState,
        event: &[u8],
        payload: &[u8],
        framing: Framing,
    ) {
        let mut reading = self.read(payload);
        state.incomplete = reading.incomplete.unwrap_or(state.incomplete);
        if reading.last && state.incomplete {
            reading.error = Some(EngineError::broken("the reply ended with no stop reason"));
        }
        if reading.error.is_some() {
            state.error = reading.error;
            return;
        }
        if reading.is_progress {
            return self.pass_at_once(event);
        }
        let is_in_first_block = self.note(&mut reading, payload);
        let may_end = || match self.api.has_unknown_streams() {
            true => self.output_bytes > ByteCount::ZERO,
            false => self.choices.may_end(state.engine),
        };
        if (reading.last || reading.usage_only) && !may_end() {
            return;
        }
        self.ended |= reading.last;
        if let Some(withheld) = &mut self.withheld {
            let is_hidden = reading.usage_only && state.hide_usage;
            withheld.events.extend_from_slice(if is_hidden { b"" } else { event });
            match withheld.judge(&reading, payload, is_in_first_block, state.elapsed) {
                _ if self.ended || self.choices.is_complete() => self.release(),
                Verdict::Release => self.release(),
                Verdict::Flow => self.out.append(&mut withheld.events),
                Verdict::Keep => return,
            }
        } else if !(reading.usage_only && state.hide_usage) {
            self.out.extend_from_slice(event);
        } else if let Some(timings) = openai::timings_without_usage(self.api, payload) {
            self.out.extend_from_slice(framing.frame(&timings).as_bytes());
        }
        self.started |=
            reading.output_bytes > 0 || self.is_finished() || self.out.len() > MOST_HELD;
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
            Reading {
                output_bytes: UNKNOWN_EVENT_BYTES,
                choices_seen: 1,
                error,
                ..Reading::default()
            }
        })
    }

    /// Holds a continuation's first text for as long as it may be the reply's opening again.
    fn holds_back(&mut self, state: &mut UpstreamState, event: &[u8], payload: &[u8]) -> bool {
        let Some((check, held)) = state.restart_check.as_deref_mut() else { return false };
        let reading = self.read(payload);
        if reading.error.is_some() {
            return false;
        }
        match check.judge(&reading) {
            Judgement::Restarts => {
                state.error = Some(EngineError::broken("it started the answer again"));
                true
            }
            Judgement::Undecided if held.is_empty() && reading.output_bytes == 0 => false,
            Judgement::Undecided if held.len() < MOST_HELD => {
                held.extend_from_slice(event);
                true
            }
            _ => {
                let held = std::mem::take(held);
                state.restart_check = None;
                self.client_events(state, &held);
                false
            }
        }
    }

    fn pass_at_once(&mut self, event: &[u8]) {
        if self.started {
            self.out.extend_from_slice(event);
        } else if self.early.len() < MOST_HELD {
            self.early.extend_from_slice(event);
        }
    }

    /// Returns whether the reply is still in its first block, as far as that matters.
    fn note(&mut self, reading: &mut Reading<'_>, payload: &[u8]) -> bool {
        self.output_bytes += ByteCount(reading.output_bytes as u64);
        self.generated.add(ByteCount(reading.output_bytes as u64));
        self.choices.note(reading.choices_seen, &reading.finished);
        if self.position.response_id.is_none() {
            self.position.response_id = reading.response_id.as_deref().map(Box::from);
        }
        self.response_id = self.response_id.take().or(reading.response_id.take());
        if let Some(number) = reading.sequence_number {
            self.position.next_sequence_number = number.saturating_add(1);
        }
        let (new, old) = (reading.usage, self.usage);
        self.usage = Usage {
            prompt_tokens: new
                .prompt_tokens
                .into_iter()
                .chain(old.prompt_tokens)
                .reduce(Tokens::max),
            cached_tokens: new.cached_tokens.or(old.cached_tokens),
            output_tokens: new.output_tokens.or(old.output_tokens),
            load_ms: new.load_ms.or(old.load_ms),
        };
        let may_have_seam = self.transcript.is_some() || self.withheld.is_some();
        let block = self.first_block.as_mut().filter(|_| may_have_seam);
        let is_in_first_block =
            block.is_none_or(|block| block.follow(payload, reading.output_bytes > 0));
        self.transcript
            .take_if(|transcript| !is_in_first_block || !transcript.add(reading, payload));
        is_in_first_block
    }
}
