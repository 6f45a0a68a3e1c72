//! A backend's reply in the client's API: one dialect's decoder, and another's encoder.
//!
//! A resumed stream is the same. Its encoder is first brought to where the client stands.

use std::time::{Duration, UNIX_EPOCH};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::seam::{ReplySoFar, Seam};
use super::{BadReply, Destination, Echo, ReplyTranslator, SourceRequest};
use crate::api::events::{Boundary, Reading, decode, has_unfinished_choice};
use crate::api::neutral::{
    Encoder, NeutralReply, PartChange, PartKind, ReplyEvent, ReplyStep, Stop, Stream, Voice,
    Wording,
};
use crate::api::{Api, Json};
use crate::engines::Engine;
use crate::model::Usage;

/// Bounds what is kept of a stream: far more than a context's worth of text or arguments.
const MOST_KEPT: usize = 16 << 20;

/// How the backend answers.
pub(in crate::api) enum Decoder {
    /// In the API in which it was asked.
    Of(Api),
    Own(Box<dyn OwnDecoder>),
}

/// Reads a form of an engine's own, which no client asks for.
pub(in crate::api) trait OwnDecoder: Send + Sync {
    fn event(&mut self, data: &[u8]) -> Result<Reading<'static>, BadReply>;
    fn whole(&mut self, body: &[u8]) -> Result<Reading<'static>, BadReply>;
}

/// Takes the client's events, each step's together with what they say.
pub(crate) trait EventSink {
    fn take(&mut self, events: &[u8], reading: Reading<'_>);
}

pub(in crate::api) struct Translation {
    api: Api,
    decoder: Decoder,
    reply: NeutralReply,
    encoder: Box<dyn Encoder>,
    stream: Stream,
    seam: Option<Seam>,
    echo: Option<Echo>,
    needs_finish_reason: bool,
    /// Output for which the encoder has yet to write an event.
    unwritten_bytes: usize,
}

impl<'a> Wording<'a> {
    /// With no lowered tools, and no usage unless the API always has it.
    pub(in crate::api) fn of(source: &SourceRequest<'a>, to: &Destination<'a>) -> Self {
        Self {
            request: Some(source.request()),
            model: to.client_model,
            sent_at: source.now,
            prompt_bytes: to.bounds.prompt_bytes,
            tools: Default::default(),
            wants_usage: false,
        }
    }
}

impl Translation {
    /// `api` is the client's.
    pub(in crate::api) fn new(
        api: Api,
        decoder: Decoder,
        wording: Wording<'_>,
        engine: Engine,
    ) -> Self {
        let nanos = wording.sent_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        let seed = xxh3_64_with_seed(&nanos.to_le_bytes(), wording.prompt_bytes);
        Self {
            api,
            decoder,
            reply: NeutralReply::new(wording.model, wording.sent_at, seed, wording.prompt_bytes),
            encoder: (api.dialect().encoder)(api, wording),
            stream: Stream::default(),
            seam: None,
            echo: None,
            needs_finish_reason: engine.quirks().sends_finish_reasons,
            unwritten_bytes: 0,
        }
    }

    /// The engine begins a whole reply with `echo`, which the client does not expect.
    pub(in crate::api) fn without(self, echo: Option<Echo>) -> Self {
        Self { echo, ..self }
    }

    fn decode<'a>(&mut self, payload: &'a [u8], is_whole: bool) -> Result<Reading<'a>, BadReply> {
        let is_own_dialect = self.passes_ids();
        let reading = match &mut self.decoder {
            Decoder::Own(decoder) if is_whole => decoder.whole(payload)?,
            Decoder::Own(decoder) => decoder.event(payload)?,
            Decoder::Of(api) => match decode(*api, payload, is_own_dialect) {
                Some(reading) => reading,
                None => {
                    return Json::parse(payload).map_err(Into::into).and(Err(BadReply::Misshapen));
                }
            },
        };
        reading.error.clone().map_or(Ok(reading), |error| Err(BadReply::Reported(error)))
    }

    fn add(&mut self, event: ReplyEvent<'_>, out: &mut dyn EventSink) -> Result<(), BadReply> {
        // Some servers end a stream with no finish reason.
        let has_output = self.reply.first_output.is_some();
        if matches!(event, ReplyEvent::End) && !self.needs_finish_reason && has_output {
            self.reply.add(ReplyEvent::Finish(Stop::Done))?;
        }
        self.reply.add(event)?;
        if self.reply.size() > MOST_KEPT {
            return Err(BadReply::TooLong);
        }
        while let Some(step) = self.reply.next_step() {
            self.write(step, out)?;
        }
        Ok(())
    }

    fn write(&mut self, step: ReplyStep, out: &mut dyn EventSink) -> Result<(), BadReply> {
        self.stream.bytes.clear();
        self.encoder.step(step, &self.reply, &mut self.stream)?;
        let mut reading = reading_of(step, &self.reply)?;
        self.unwritten_bytes += reading.output_bytes;
        if !self.stream.bytes.is_empty() {
            reading.output_bytes = std::mem::take(&mut self.unwritten_bytes);
            reading.sequence_number = self.stream.next_sequence_number.checked_sub(1);
            if step == ReplyStep::Begin && self.api == Api::Responses {
                reading.response_id = Json::checked(&self.reply.id("resp_")).text().map(Into::into);
            }
            out.take(&self.stream.bytes, reading);
        }
        if let ReplyStep::Part(PartChange::Grown(part, _)) = step {
            if !self.stream.bytes.is_empty() {
                self.reply.forget_remarks();
            }
            if !self.encoder.repeats_words() {
                self.reply.forget_words(part);
            }
        }
        Ok(())
    }
}

impl ReplyTranslator for Translation {
    fn event(
        &mut self,
        data: &[u8],
        elapsed: Duration,
        out: &mut dyn EventSink,
    ) -> Result<(), BadReply> {
        let data = data.trim_ascii();
        if data.is_empty() {
            return Ok(());
        }
        self.reply.elapsed = elapsed;
        let mut reading = self.decode(data, false)?;
        let events = match &mut self.seam {
            Some(seam) => seam.join(reading)?,
            None => reading.take_events(),
        };
        events.into_iter().try_for_each(|event| self.add(event, out))?;
        if self.reply.has_remarks() {
            self.write(ReplyStep::Remark, out)?;
        }
        self.reply.forget_remarks();
        Ok(())
    }

    fn end(&mut self, elapsed: Duration, out: &mut dyn EventSink) {
        self.reply.elapsed = elapsed;
        if self.reply.stop.is_some() || self.reply.early_stop.is_some() {
            // A stream that cannot be closed is seen to be unfinished.
            let _ = self.add(ReplyEvent::End, out);
        }
    }

    fn whole(&mut self, body: &[u8], elapsed: Duration) -> Result<Vec<u8>, BadReply> {
        let mut reading = self.decode(body, true)?;
        for event in reading.take_events() {
            self.reply.add(match (event, &self.echo) {
                (ReplyEvent::Words(Voice::Text, text), Some(echo)) => {
                    ReplyEvent::Words(Voice::Text, echo.strip(&text).to_owned().into())
                }
                (event, _) => event,
            })?;
        }
        match self.reply.stop {
            Some(_) => {}
            // It is a job that has only begun.
            None if reading.response_id.is_some() && self.passes_ids() => return Ok(body.into()),
            None if reading.choices_listed.unwrap_or(0) == 0 => {
                return Err(BadReply::Lacks("choices"));
            }
            None if self.needs_finish_reason && has_unfinished_choice(body) => {
                return Err(BadReply::Lacks("finish reason"));
            }
            None if self.reply.parts.all.is_empty() => return Err(BadReply::Lacks("answer")),
            None => self.reply.add(ReplyEvent::Finish(Stop::Done))?,
        }
        while self.reply.next_step().is_some() {}
        // Nothing shows when its first token came.
        (self.reply.elapsed, self.reply.first_output) = (elapsed, None);
        self.encoder.whole(&self.reply)
    }

    fn take_over(&mut self, handover: ReplySoFar<'_>) {
        let api = self.api;
        let opening = handover.opening.iter().filter_map(|payload| decode(api, payload, true));
        for event in opening.flat_map(|mut reading| reading.take_events()) {
            // The client has taken these events, so they hold no error.
            let _ = match event {
                ReplyEvent::Words(voice, _) => {
                    self.add(ReplyEvent::Words(voice, handover.words.into()), &mut Unseen)
                }
                ReplyEvent::Start(_) | ReplyEvent::NewPart { .. } => self.add(event, &mut Unseen),
                _ => Ok(()),
            };
        }
        self.reply.first_output = None;
        self.stream.next_sequence_number = handover.next_sequence_number;
        self.seam = Some(handover.seam);
    }

    fn usage(&self) -> Option<Usage> {
        Some(self.reply.counts.usage)
    }

    fn passes_ids(&self) -> bool {
        // Ollama's chat and generation are two APIs of one dialect.
        let is_ollamas = |api| matches!(api, Api::OllamaChat | Api::OllamaGenerate);
        let is_own = |api| api == self.api || (is_ollamas(api) && is_ollamas(self.api));
        matches!(self.decoder, Decoder::Of(api) if is_own(api))
    }

    fn buffered_bytes(&self) -> usize {
        self.reply.size() + self.encoder.buffered_bytes()
    }
}

/// Drops the events that the client has already.
struct Unseen;

impl EventSink for Unseen {
    fn take(&mut self, _: &[u8], _: Reading<'_>) {}
}

/// What a relay would read in the events of this step.
fn reading_of(step: ReplyStep, reply: &NeutralReply) -> Result<Reading<'_>, BadReply> {
    let mut reading = Reading::default();
    reading.choices_seen = 1;
    match step {
        ReplyStep::Begin | ReplyStep::Remark => {}
        ReplyStep::Part(PartChange::Opened(at)) => {
            reading.boundary = Some(Boundary::Opens);
            reading.output_bytes = reply.part(at)?.call.name.len();
        }
        ReplyStep::Part(PartChange::Grown(at, from)) => {
            let part = reply.part(at)?;
            let text = part.text.get(from..).unwrap_or_default();
            match part.kind {
                PartKind::Words(voice) => reading.say(voice, text.into()),
                PartKind::Call | PartKind::Foreign => reading.output_bytes = text.len(),
            }
        }
        ReplyStep::Part(PartChange::Closed(_)) => reading.boundary = Some(Boundary::Closes),
        ReplyStep::Finish => reading.finished.push(0),
        ReplyStep::End => reading.end_reply(),
    }
    Ok(reading)
}

#[cfg(test)]
impl EventSink for Vec<u8> {
    fn take(&mut self, events: &[u8], _: Reading<'_>) {
        self.extend_from_slice(events);
    }
}
