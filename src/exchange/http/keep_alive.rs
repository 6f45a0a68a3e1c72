//! Filler for a silent stream, so that a proxy in front does not take it for dead. It goes only
//! between whole events, and extends no timeout.
//!
//! The first filler sends the header, and with it status 200. Attempts can still be dropped unseen
//! after that, but a failure can only be told by an error event.
//!
//! On Responses, Codex takes comments for silence, so it gets `keepalive` events. OpenAI's own
//! libraries get comments, since `responses.stream()` fails on an early event.

use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;

use super::reply::ReplyState;
use super::{ClientProgram, Head, HttpExchange};
use crate::api::Framing;
use crate::model::{Instant, Millis};

/// However long the client has waited, an engine gets this long to refuse the request with a status
/// of its own. Checking a request takes milliseconds.
const TIME_TO_REFUSE: Millis = Millis::seconds(1.0);

/// A client that is not known gets so many comments in a row, and then events. It may fail on an
/// event that it does not expect, or be Codex behind a proxy.
const COMMENTS_BEFORE_EVENTS: u32 = 2;

pub(super) struct KeepAlive {
    /// The longest silence.
    interval: Millis,
    silent_since: Instant,
    /// Since the client last had anything else.
    fillers: u32,
}

impl KeepAlive {
    /// `None` if `interval` is zero, which switches filler off.
    pub(super) fn new(interval: Duration, now: Instant) -> Option<Self> {
        (!interval.is_zero()).then(|| Self {
            interval: interval.into(),
            silent_since: now,
            fillers: 0,
        })
    }

    /// A write that the client holds up is no silence.
    pub(super) fn on_slow_client(&mut self, waited: Millis) {
        self.silent_since += waited;
    }

    fn due(&self) -> Instant {
        self.silent_since + self.interval
    }

    fn first_due(&self, sent_at: Instant) -> Instant {
        self.due().max(sent_at + TIME_TO_REFUSE.min(self.interval))
    }
}

impl HttpExchange {
    /// When filler is to be written, unless something else is first.
    pub(super) fn filler_due(&self) -> Instant {
        let (Some(keep_alive), Some(relay)) = (&self.keep_alive, &self.relay) else {
            return Instant::NEVER;
        };
        if self.output.is_closed() || relay.filler().is_empty() {
            return Instant::NEVER;
        }
        let attempt = self.exchange.backend().and(self.exchange.report().attempts.last());
        match (attempt, &self.reply) {
            _ if self.output.is_event_stream() => keep_alive.due(),
            (Some(attempt), ReplyState::Awaited | ReplyState::Stream(..)) => {
                keep_alive.first_due(attempt.sent_at)
            }
            (None, _) if self.keeps_alive_in_queue() => keep_alive.due(),
            _ => Instant::NEVER,
        }
    }

    /// Whether a request that waits in the gateway gets filler, at the cost of the 503 and the
    /// `Retry-After` that it would get if its wait ran out. A held request is not shed, so it does.
    /// So does one whose model may have to wake, unless that would cost it its fallback.
    fn keeps_alive_in_queue(&self) -> bool {
        let query = self.exchange.query();
        query.settings.keep_alive_in_queue
            || query.tried.was_held
            || (query.pool.has_on_demand() && !self.exchange.fallbacks.are_left())
    }

    pub(super) fn write_filler_if_due(&mut self, now: Instant) {
        let Some(relay) = self.relay.as_ref().filter(|_| now >= self.filler_due()) else { return };
        let fillers = self.keep_alive.as_ref().map_or(0, |it| it.fillers);
        let is_event = match self.inference.as_ref().map(|it| it.program) {
            Some(ClientProgram::Codex) => true,
            Some(ClientProgram::Other) => fillers >= COMMENTS_BEFORE_EVENTS,
            Some(ClientProgram::OfficialSdk) | None => false,
        };
        let filler = relay.filler_event().filter(|_| is_event).unwrap_or(relay.filler());
        let why = self.exchange.why_asleep(now).filter(|_| relay.framing() == Framing::Sse);
        let comment = why.map(|why| format!(": dio: {why}\n\n")).unwrap_or_default();
        self.write_to_stream([comment.as_bytes(), filler].concat(), now);
        if let Some(keep_alive) = &mut self.keep_alive {
            keep_alive.fillers = fillers.saturating_add(1);
        }
    }

    /// Writes events or filler, after the stream's header if that is not out yet.
    pub(super) fn write_to_stream(&mut self, bytes: impl Into<Bytes> + AsRef<[u8]>, now: Instant) {
        let Some(relay) = self.relay.as_ref().filter(|_| !bytes.as_ref().is_empty()) else {
            return;
        };
        match (&self.reply, self.exchange.backend()) {
            (ReplyState::Stream(status, _), Some(_)) => {
                self.output.head(Head::Stream(relay.framing()), *status);
            }
            _ => self.output.head(Head::OwnStream(relay.framing()), StatusCode::OK),
        }
        self.exchange.fallbacks.on_header_sent();
        self.output.body(bytes);
        if let Some(keep_alive) = &mut self.keep_alive {
            (keep_alive.silent_since, keep_alive.fillers) = (now, 0);
        }
    }
}
