//! A backend's reply on its way to the client.

use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::response::Parts;

use super::buffered::{BufferedReply, is_encoded, is_error};
use super::unread::UnreadReply;
use super::{Flow, Head, HttpExchange};
use crate::api::{Api, Framing, UpstreamStream};
use crate::exchange::{Delivered, Env, Failure, Progress, Stage};
use crate::model::{ByteCount, Generated, Instant, Usage};
use crate::routing::EngineSet;

pub(super) enum ReplyState {
    Awaited,
    /// Passed on as it comes.
    Flowing,
    /// Buffered until it is complete.
    Buffered(BufferedReply),
    /// Passed on event by event, from its first token.
    Stream(StatusCode, UpstreamStream),
}

impl HttpExchange {
    /// Whether the backend has yet to send a header.
    pub(crate) fn awaits_head(&self) -> bool {
        matches!(self.reply, ReplyState::Awaited)
    }

    /// The backend's final header.
    pub(crate) fn on_head(&mut self, head: &Parts, env: &mut Env<'_>) -> Flow {
        if self.exchange.backend().is_none() {
            return Flow::Abort;
        }
        self.charges.allow_dropping_body();

        let length: Option<usize> =
            head.headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
        match self.reply_for(head, length) {
            Ok(reply) => self.reply = reply,
            Err(failure) => return self.fail(failure, false, env),
        }
        let is_read = self.inference.as_ref().is_some_and(|it| it.api.has_known_replies());
        if !is_read || self.things.may_be_made || matches!(self.reply, ReplyState::Flowing) {
            self.unread = Some(UnreadReply::new(head));
        }
        if let ReplyState::Flowing = self.reply {
            if head.status != StatusCode::OK && self.expects_a_known_reply() {
                self.exchange.on_meaningless_reply(env);
            }
            self.begin_flowing(head.status, env);
        }
        let is_empty =
            self.is_head_request || matches!(head.status.as_u16(), 204 | 304) || length == Some(0);
        if is_empty { self.on_chunk(Bytes::new(), true, env) } else { Flow::Continue }
    }

    /// Part of the backend's body. `end` says that it has ended properly.
    pub(crate) fn on_chunk(&mut self, chunk: Bytes, end: bool, env: &mut Env<'_>) -> Flow {
        match self.reply {
            _ if self.exchange.backend().is_none() => Flow::Abort,
            ReplyState::Stream(..) => self.stream_chunk(chunk, end, env),
            ReplyState::Buffered(_) => self.buffered_chunk(chunk, end, env),
            ReplyState::Flowing | ReplyState::Awaited => {
                self.tally(&chunk, end);
                self.output.body(chunk);
                self.note_flowing(env);
                if end {
                    self.served(Usage::default(), Generated::default(), env);
                } else if self.unread.as_ref().is_some_and(|unread| unread.is_session())
                    && let Some(problem) = self.exchange.meter.overdraft(env.now)
                {
                    self.on_refused(problem, env);
                    return Flow::Abort;
                }
                Flow::Continue
            }
        }
    }

    /// Lets a translator close a reply that the engine finished, however the connection ended.
    pub(super) fn end_translation(&mut self, env: &Env<'_>) {
        let elapsed = self.elapsed(env.now);
        if let (ReplyState::Stream(_, upstream), Some(relay)) = (&mut self.reply, &mut self.relay)
            && relay.is_started()
        {
            let events = relay.events;
            relay.end_translation(upstream, elapsed);
            self.pass_events_on(events, env);
        }
    }

    fn reply_for(&mut self, head: &Parts, length: Option<usize>) -> Result<ReplyState, Failure> {
        let (status, kind) =
            (head.status, head.headers.get(CONTENT_TYPE).map(|kind| kind.as_bytes()));
        let is_error = is_error(status);
        let buffered = || {
            ReplyState::Buffered(BufferedReply::new(head, length, self.charges.charge_for(length)))
        };
        let is_translated = self.lacks_route();
        let has_header = self.output.status().is_some();
        let (Some(inference), Some(relay), Some(backend)) =
            (&self.inference, &mut self.relay, self.exchange.backend())
        else {
            return Ok(if is_error { buffered() } else { ReplyState::Flowing });
        };
        match kind.and_then(Framing::of_content_type) {
            _ if is_error => Ok(buffered()),
            _ if status == StatusCode::NO_CONTENT
                || (status == StatusCode::OK && length == Some(0)) =>
            {
                Err(Failure::Broken("it sent an empty reply".into()))
            }
            _ if is_encoded(&head.headers) => match has_header || self.sent.translator.is_some() {
                true => Err(Failure::Broken("it compressed its reply without being asked".into())),
                false => Ok(ReplyState::Flowing),
            },
            framing
                if status.is_success()
                    && is_translated
                    && framing.is_some() != inference.scan.stream =>
            {
                Err(Failure::Broken("its reply was not in the form that was asked for".into()))
            }
            Some(framing) if status.is_success() => {
                let (translator, hide_usage) = (self.sent.translator.take(), self.sent.asked_usage);
                Ok(ReplyState::Stream(
                    status,
                    relay.begin(backend.engine, framing, translator, hide_usage),
                ))
            }
            // After nothing but filler, a whole reply is a stream of one line.
            _ if status == StatusCode::OK
                && relay.framing() == Framing::Ndjson
                && !relay.is_started() =>
            {
                Ok(buffered())
            }
            _ if has_header => {
                Err(Failure::Broken("it answered a request for a stream with no stream".into()))
            }
            // A web page, or JSON as short as `{}` or `null`, is no stream in any form.
            _ if inference.scan.stream
                && inference.api.has_unknown_streams()
                && length.is_none_or(|length| length > "null\n".len())
                && !kind.is_some_and(|kind| kind.starts_with(b"text/html")) =>
            {
                Ok(ReplyState::Flowing)
            }
            _ if status.is_success() => Ok(buffered()),
            _ => Ok(ReplyState::Flowing),
        }
    }

    pub(super) fn expects_a_known_reply(&self) -> bool {
        self.inference.as_ref().is_some_and(|inference| inference.api.has_known_replies())
    }

    pub(super) fn begin_flowing(&mut self, status: StatusCode, env: &Env<'_>) {
        self.reply = ReplyState::Flowing;
        self.output.head(Head::Flowing, status);
        self.note_flowing(env);
    }

    fn note_flowing(&mut self, env: &Env<'_>) {
        let (delivered, stage) = (Delivered::Unresumable, Stage::Flowing);
        let (usage, generated) = self.counts(Usage::default(), Generated::default());
        let progress = Progress { output: ByteCount::ZERO, generated, usage, delivered, stage };
        self.exchange.on_progress(progress, env);
    }

    fn buffered_chunk(&mut self, chunk: Bytes, end: bool, env: &mut Env<'_>) -> Flow {
        let ReplyState::Buffered(buffered) =
            std::mem::replace(&mut self.reply, ReplyState::Flowing)
        else {
            return Flow::Abort;
        };
        match self.buffer(buffered, chunk, end, env) {
            Ok(Some(buffered)) => self.reply = ReplyState::Buffered(buffered),
            Ok(None) => {}
            Err(failure) => return self.fail(failure, end, env),
        }
        Flow::Continue
    }

    fn stream_chunk(&mut self, chunk: Bytes, end: bool, env: &mut Env<'_>) -> Flow {
        self.tally(&chunk, end);
        let elapsed = self.elapsed(env.now);
        let (ReplyState::Stream(_, upstream), Some(relay)) = (&mut self.reply, &mut self.relay)
        else {
            return Flow::Abort;
        };
        let events = relay.events;
        let is_unchanged = !end && relay.pass_unchanged(upstream, &chunk);
        let pushed = if is_unchanged { Ok(()) } else { relay.push(upstream, &chunk, end, elapsed) };
        // Progress that comes with a failure is not worth giving up the status for.
        let progress = if pushed.is_ok() { relay.take_progress() } else { Vec::new() };
        if !self.charges.count_stream(relay.buffered_bytes() + upstream.buffered_bytes()) {
            relay.give_up_resuming();
        }
        let (usage, output, is_started) = (relay.usage, relay.generated, relay.is_started());
        let response_id = relay.response_id.take_if(|_| is_started);
        response_id.inspect(|id| self.note_made(id));
        if output.bytes > ByteCount::ZERO {
            self.note_accepted(env.now);
        }
        self.write_to_stream(progress, env.now);
        self.pass_events_on(events, env);
        if is_unchanged {
            self.write_to_stream(chunk, env.now);
        }
        match pushed {
            Err(error) => return self.fail(Failure::in_band(error), end, env),
            Ok(()) if end => self.served(usage, output, env),
            Ok(()) => {}
        }
        Flow::Continue
    }

    /// Gives the client what the relay has ready, and tells the exchange. `events_before` is the
    /// relay's count of events before it was fed.
    fn pass_events_on(&mut self, events_before: u64, env: &Env<'_>) {
        let Some((usage, generated)) =
            self.relay.as_ref().map(|it| self.counts(it.usage, it.generated))
        else {
            return;
        };
        let (ReplyState::Stream(status, _), Some(relay), Some(inference)) =
            (&self.reply, &mut self.relay, &self.inference)
        else {
            return;
        };
        if !relay.is_started() && relay.output_bytes == ByteCount::ZERO {
            return;
        }
        let delivered = match relay.resumable_text() {
            _ if !relay.is_started() => Delivered::Nothing,
            _ if relay.is_withholding() => Delivered::Reasoning,
            Some(_) => Delivered::Resumable(*self.continued_by.get_or_insert_with(|| {
                EngineSet::by_route(|engine, style, has_route| {
                    (if has_route { inference.api } else { Api::Chat })
                        .is_continued_by(engine, style)
                })
            })),
            None => Delivered::Unresumable,
        };
        let stage = if relay.is_finished() {
            Stage::Closing
        } else if relay.output_bytes > ByteCount::ZERO && relay.events > events_before {
            Stage::Streaming
        } else {
            Stage::Awaiting
        };
        let progress = Progress { output: relay.output_bytes, generated, usage, delivered, stage };
        self.exchange.on_progress(progress, env);
        if relay.is_started() {
            self.output.head(Head::Stream(relay.framing()), *status);
            let events = relay.take();
            self.write_to_stream(events, env.now);
        }
    }

    pub(super) fn served(&mut self, usage: Usage, output: Generated, env: &mut Env<'_>) {
        let (usage, output) = self.counts(usage, output);
        if env.router.killers.has_suspects() {
            self.identify(env);
        }
        if self.output.status().is_some_and(|status| status.is_success()) {
            self.note_accepted(env.now);
        }
        self.exchange.on_reply(usage, output, env);
        self.exchange.hand_on_place(env);
        self.write_ending();
    }

    /// `reply_ended` says that the backend has nothing more to send on its connection.
    pub(super) fn fail(&mut self, failure: Failure, reply_ended: bool, env: &mut Env<'_>) -> Flow {
        self.on_failure(failure, env);
        if reply_ended && self.exchange.end().is_some() { Flow::Continue } else { Flow::Abort }
    }

    pub(super) fn elapsed(&self, now: Instant) -> Duration {
        let attempt = self.exchange.report().attempts.last();
        attempt.map_or(Duration::ZERO, |attempt| (now - attempt.sent_at).as_duration())
    }
}
