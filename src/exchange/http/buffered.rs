//! A reply that is buffered until it is whole, so that one that breaks off can be asked for again.
//!
//! One that outgrows its buffer flows on, and if it then breaks, the client's connection is closed
//! with the reply unterminated. A reply with a `Content-Encoding` passes unread. Either fails if it
//! must be translated.

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::response::Parts;
use http::{HeaderMap, Response, StatusCode};

use super::{Head, HttpExchange};
use crate::api::{EngineError, read_whole};
use crate::exchange::failure::FailedAnswer;
use crate::exchange::{Env, Failure};
use crate::memory::Charge;
use crate::model::{ByteCount, Generated, Work};

/// A larger reply flows on unread, and can no longer be retried.
const LARGEST_BUFFERED: usize = 16 << 20;
/// A reply that is translated cannot flow on, so a larger one fails.
const LARGEST_TRANSLATED: usize = 128 << 20;
/// A larger reply is only tallied, as it arrives, so that it never holds up its thread.
pub(super) const LARGEST_READ: usize = 1 << 20;

pub(super) struct BufferedReply {
    status: StatusCode,
    is_json: bool,
    is_text: bool,
    /// As the header states it.
    length: Option<usize>,
    /// Of an error, which may be shown after other attempts.
    head: Option<Box<Parts>>,
    body: Vec<u8>,
    charge: Charge,
}

/// Why a reply cannot be buffered any longer.
#[derive(Clone, Copy)]
enum Overflow {
    TooLarge,
    NoMemory,
}

pub(super) fn is_error(status: StatusCode) -> bool {
    status.is_client_error() || status.is_server_error()
}

/// Whether the body is compressed, so that the gateway cannot read it.
pub(super) fn is_encoded(headers: &HeaderMap) -> bool {
    let mut codings = headers.get_all(CONTENT_ENCODING).iter().map(|coding| coding.as_bytes());
    codings.any(|coding| !coding.is_empty() && !coding.eq_ignore_ascii_case(b"identity"))
}

fn answered(error: EngineError, reply: Response<Bytes>) -> Failure {
    Failure::Answered(FailedAnswer { error, reply: Some(Box::new(reply)) })
}

impl BufferedReply {
    pub(super) fn new(head: &Parts, length: Option<usize>, charge: Charge) -> Self {
        let kind = head.headers.get(CONTENT_TYPE);
        Self {
            status: head.status,
            is_json: kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/json")),
            is_text: kind.is_some_and(|kind| kind.as_bytes().starts_with(b"text/")),
            length,
            head: is_error(head.status).then(|| Box::new(head.clone())),
            body: Vec::new(),
            charge,
        }
    }

    fn add(&mut self, chunk: Bytes) {
        if !self.body.is_empty() {
            return self.body.extend_from_slice(&chunk);
        }
        // Most replies come in one chunk, whose buffer is taken over.
        self.body = chunk.into();
        let expected = self.length.unwrap_or(0).min(LARGEST_READ);
        self.body.reserve_exact(expected.saturating_sub(self.body.len()));
    }

    /// Makes room for the part that has come, if there would be room for the rest too.
    fn make_room(&mut self, limit: usize, cap: usize) -> Result<(), Overflow> {
        if self.length.unwrap_or(0).max(self.body.len()) > limit {
            return Err(Overflow::TooLarge);
        }
        let more = self.body.len() - self.charge.bytes();
        self.charge.grow(more, cap).then_some(()).ok_or(Overflow::NoMemory)
    }

    /// The bytes stay counted until the client has them.
    fn into_body(mut self, cap: usize) -> Bytes {
        self.charge.set(self.body.len(), cap);
        self.charge.attach(self.body.into())
    }
}

impl HttpExchange {
    /// Adds a chunk, and gives the reply back if it is to stay buffered.
    pub(super) fn buffer(
        &mut self,
        mut buffered: BufferedReply,
        chunk: Bytes,
        end: bool,
        env: &mut Env<'_>,
    ) -> Result<Option<BufferedReply>, Failure> {
        buffered.add(chunk);
        let is_translated = self.sent.translator.is_some() && buffered.head.is_none();
        if buffered.body.len() > LARGEST_READ && buffered.head.is_none() && !is_translated {
            self.tally_whole(&buffered.body);
        }
        let limit = if is_translated { LARGEST_TRANSLATED } else { LARGEST_BUFFERED };
        if end {
            self.whole_reply(buffered, env).map(|()| None)
        } else if let Err(overflow) = buffered.make_room(limit, self.memory_cap()) {
            self.stop_buffering(buffered, overflow, env).map(|()| None)
        } else {
            Ok(Some(buffered))
        }
    }

    /// Lets the reply flow on, if the client can take it as it is.
    fn stop_buffering(
        &mut self,
        mut buffered: BufferedReply,
        overflow: Overflow,
        env: &mut Env<'_>,
    ) -> Result<(), Failure> {
        let status = buffered.status;
        // Another backend may do better than one that failed or is busy.
        let is_worth_a_retry = self.inference.is_some()
            && (status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS);
        if self.sent.translator.is_none() && self.output.status().is_none() && !is_worth_a_retry {
            if buffered.head.is_none() {
                self.tally_whole(&buffered.body);
            }
            self.begin_flowing(status, env);
            self.output.body(buffered.into_body(self.memory_cap()));
            return Ok(());
        }
        Err(match (buffered.head.take(), overflow) {
            (Some(mut head), _) => {
                let error = self.read_error(&head, &buffered.body);
                // With no body, the client gets the message in an error of the gateway's making.
                head.headers.remove(CONTENT_ENCODING);
                answered(error, Response::from_parts(*head, Bytes::new()))
            }
            (None, Overflow::TooLarge) => Failure::Broken("its reply is too large to hold".into()),
            (None, Overflow::NoMemory) => Failure::NoMemoryForReply,
        })
    }

    fn whole_reply(
        &mut self,
        mut buffered: BufferedReply,
        env: &mut Env<'_>,
    ) -> Result<(), Failure> {
        if let Some(head) = buffered.head.take() {
            let error = self.read_error(&head, &buffered.body);
            let reply = Response::from_parts(*head, buffered.into_body(self.memory_cap()));
            return Err(answered(error, reply));
        }
        let elapsed = self.elapsed(env.now);
        if let Some(translator) = &mut self.sent.translator {
            let translated = translator.whole(&buffered.body, elapsed);
            buffered.body = translated.map_err(|error| Failure::in_band(error.into()))?;
        }
        let BufferedReply { status, is_json, is_text, .. } = buffered;
        let body = buffered.into_body(self.memory_cap());
        let readable = self.inference.as_ref().zip(self.exchange.backend());
        let read = readable.filter(|_| body.len() <= LARGEST_READ).map(|(inference, backend)| {
            read_whole(inference.api, &body, inference.scan.choices, backend.engine)
        });
        let (is_unreadable, mut reading) = match read {
            Some(Err(error)) if is_json => {
                return Err(Failure::Broken(format!("its reply is not whole JSON: {error}")));
            }
            Some(Ok(reading)) => (false, reading),
            unread => (unread.is_some(), Default::default()),
        };
        if let Some(translator) = &self.sent.translator {
            reading.usage = translator.usage().unwrap_or(reading.usage);
            reading.response_id.take_if(|_| !translator.passes_ids());
        }
        if let Some(error) = reading.error {
            return Err(Failure::in_band(error));
        }
        // Embeddings may come as plain bytes, and a request for none rightly gets an empty list.
        let is_known = self.expects_a_known_reply();
        let is_due = is_known || self.inference.as_ref().is_some_and(|it| it.scan.has_prompt);
        if (reading.is_meaningless && is_due) || (is_unreadable && (is_known || is_text)) {
            if status == StatusCode::OK {
                return Err(Failure::Broken("its reply has no answer in it".into()));
            }
            self.exchange.on_meaningless_reply(env);
        }
        let (usage, output) =
            (reading.usage, Generated::whole(ByteCount(reading.output_bytes as u64)));
        let is_encoding = self.exchange.query().request.work == Work::Encode;
        let is_counted =
            usage.prompt_tokens.is_some() && (usage.output_tokens.is_some() || is_encoding);
        reading.response_id.inspect(|id| self.note_made(id));
        if self.things.may_be_made || (!is_counted && self.exchange.meter.counts_tokens()) {
            self.tally_whole(&body);
        }
        self.output.head(Head::Whole(body.len()), status);
        self.output.body(body);
        self.served(usage, output, env);
        Ok(())
    }

    fn read_error(&self, head: &Parts, body: &[u8]) -> EngineError {
        let engine = self.exchange.backend().map(|backend| backend.engine).unwrap_or_default();
        let readable = if is_encoded(&head.headers) { &[] } else { body };
        EngineError::read(head.status.as_u16(), readable, engine)
    }

    fn memory_cap(&self) -> usize {
        self.exchange.query().settings.buffered_bytes_cap
    }
}
