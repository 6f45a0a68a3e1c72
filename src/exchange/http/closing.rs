//! The end of an exchange, told to the client in the only way that is still open.
//!
//! The wording matters to agents, which compact when they read `prompt is too long` or
//! `context_length_exceeded`. Codex looks for that code in a `response.failed` event, and does not
//! retry the code `invalid_prompt`.

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Response, StatusCode};

use super::buffered::{LARGEST_READ, is_encoded};
use super::{ClientProgram, Head, HttpExchange};
use crate::api::{Framing, Json, Problem};
use crate::exchange::{End, ExchangeError};
use crate::model::Outcome;

impl HttpExchange {
    pub(crate) fn outcome(&self) -> Outcome {
        let status = self.output.status().map(|status| status.as_u16());
        match self.exchange.end() {
            Some(End::Served) if self.output.is_unread() && status != Some(101) => {
                Outcome::ClientLeft
            }
            Some(End::Served) => status.map_or(Outcome::Ok, Outcome::of_status),
            // A WebSocket has no other way to end.
            _ if status == Some(101) => Outcome::Ok,
            Some(End::Failed(error)) => match error.outcome() {
                Outcome::Timeout => Outcome::Timeout,
                _ if self.relay.as_ref().is_some_and(|relay| relay.is_started()) => Outcome::Failed,
                outcome => outcome,
            },
            Some(End::ClientLeft) | None => Outcome::ClientLeft,
        }
    }

    /// Why it did not end well. Never an engine's words, which may quote the prompt.
    pub(crate) fn cause(&self) -> Option<String> {
        match self.exchange.end()? {
            End::Failed(error) => Some(error.cause(&self.exchange.query().pool.name)),
            End::Served | End::ClientLeft => None,
        }
    }

    /// Writes the last of the reply, if the exchange is over and that has not been done.
    pub(super) fn write_ending(&mut self) {
        let Some(end) = self.exchange.end().filter(|_| !self.output.is_closed()) else { return };
        let error = match end {
            End::Served => None,
            End::Failed(error) => Some(error),
            End::ClientLeft => return self.output.abandon(),
        };
        let problem = error.map(|error| self.problem_in_stream(error));
        let is_codex_stream = self
            .inference
            .as_ref()
            .is_some_and(|it| it.program == ClientProgram::Codex && it.scan.stream);
        if is_codex_stream && error.is_some_and(|error| self.overflow(error).is_some()) {
            self.output.head(Head::OwnStream(Framing::Sse), StatusCode::OK);
        }
        match (self.relay.as_mut().filter(|_| self.output.is_event_stream()), error) {
            (Some(relay), _) => self.output.body(relay.close(problem.as_ref())),
            (None, None) => {}
            // A reply that is not made of events has no way to say so but to break off.
            (None, Some(_)) if self.output.status().is_some() => return self.output.abandon(),
            (None, Some(error)) => {
                let (head, body) = self.error_response(error).into_parts();
                let status = head.status;
                self.output.head(Head::Own(Box::new(head), body.len()), status);
                self.output.body(body);
            }
        }
        self.output.end();
    }

    fn problem_in_stream(&self, error: &ExchangeError) -> Problem {
        match error.backends_answer() {
            Some(answer) if self.relay.as_ref().is_some_and(|relay| relay.is_started()) => {
                let cause = &answer.error.message;
                let message =
                    format!("the reply was cut, and the next backend refused to go on: {cause}");
                Problem::new(502, "backend_failed", message)
            }
            _ => self
                .overflow(error)
                .unwrap_or_else(|| error.problem(&self.exchange.query().pool.name)),
        }
    }

    /// A prompt over the context, told so that an agent compacts its history. Claude Code goes by
    /// these words, and Codex by this code.
    fn overflow(&self, error: &ExchangeError) -> Option<Problem> {
        const WORDS: &str = "prompt is too long";
        self.inference.as_ref().filter(|it| it.api.is_for_agents())?;
        let said = &error.backends_words().filter(|said| said.is_overflow())?.message;
        let message =
            if said.starts_with(WORDS) { said.clone() } else { format!("{WORDS}: {said}") };
        Some(Problem::new(400, "context_length_exceeded", message))
    }

    /// An engine's error goes on as it is, unless the client could not read it.
    fn error_response(&self, error: &ExchangeError) -> Response<Bytes> {
        if let Some(overflow) = self.overflow(error) {
            return overflow.response(self.envelope);
        }
        let answer = error.backends_answer();
        let Some((answer, reply)) =
            answer.and_then(|answer| Some((answer, answer.reply.as_deref()?)))
        else {
            return error.problem(&self.exchange.query().pool.name).response(self.envelope);
        };
        let mut response = reply.clone();
        if self.inference.is_none() {
            return response;
        }
        // The client of another API does not know this engine's own statuses, and any client would
        // repeat a bad request that is called a failure.
        let meant = answer.error.status.filter(|&meant| meant == 400 || self.lacks_route());
        if let Some(meant) = meant.and_then(|status| StatusCode::from_u16(status).ok()) {
            *response.status_mut() = meant;
        }
        let status = response.status().as_u16();
        if !self.client_can_read(&response) {
            let message = Some(answer.error.message.clone()).filter(|message| !message.is_empty());
            let message = message.unwrap_or_else(|| format!("the backend answered {status}"));
            *response.body_mut() =
                Problem::new(status, "backend_error", message).response(self.envelope).into_body();
            response
                .headers_mut()
                .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            response.headers_mut().remove(CONTENT_LENGTH);
            response.headers_mut().remove(CONTENT_ENCODING);
        }
        // The OpenAI and Anthropic SDKs repeat a request on any 5xx unless they are told not to.
        if status >= 500 && self.exchange.report().is_hopeless {
            response.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
        }
        if matches!(status, 429 | 503) {
            response.headers_mut().entry(RETRY_AFTER).or_insert(1.into());
        }
        response
    }

    /// An error that the gateway does not read is taken to be in the API that the engine was asked in.
    fn client_can_read(&self, error: &Response<Bytes>) -> bool {
        if is_encoded(error.headers()) || error.body().len() > LARGEST_READ {
            return self.sent.translator.is_none();
        }
        let is_standard =
            || Json::parse(error.body()).is_ok_and(|it| it.get("error").get("message").is_string());
        self.envelope.fits(error.body()) && (!self.lacks_route() || is_standard())
    }
}
