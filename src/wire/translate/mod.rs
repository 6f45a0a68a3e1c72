//! Requests that a backend cannot take as they are: another API, or the rest of a cut reply.

use std::time::{Duration, SystemTime};

use super::Api;
use crate::config::{ApiStyle, Engine};

/// The backend that a request is being prepared for.
pub(crate) struct Destination<'a> {
    pub(crate) engine: Engine,
    pub(crate) style: ApiStyle,
    /// The model's name as the client wrote it, for the reply.
    pub(crate) client_model: &'a str,
    /// False after the engine refused `stream_options`.
    pub(crate) ask_usage: bool,
    pub(crate) resume: Option<Resume<'a>>,
}

/// A reply that another backend began.
#[derive(Clone, Copy)]
pub(crate) struct Resume<'a> {
    pub(crate) text: &'a str,
    /// What is left of the output budget, if the request had one.
    pub(crate) tokens_left: Option<u64>,
}

pub(crate) struct Translated {
    pub(crate) path: &'static str,
    pub(crate) body: Vec<u8>,
    /// Options that were left out, to be shown in `X-DIO-Warning`.
    pub(crate) warnings: Vec<String>,
    /// Whether `stream_options` was added, so that a 400 deserves a try without it.
    pub(crate) asked_usage: bool,
    /// `None` when the reply is already in the client's API.
    pub(crate) reply: Option<Box<dyn ReplyTranslator>>,
}

/// Turns a backend's successful reply into the client's API. An error names the cause.
pub(crate) trait ReplyTranslator: Send + Sync {
    /// Takes one event's payload and appends whole, framed events to `out`.
    fn event(&mut self, data: &[u8], elapsed: Duration, out: &mut Vec<u8>) -> Result<(), String>;
    /// The stream ended. Appends the closing events only if the engine finished its reply.
    fn end(&mut self, elapsed: Duration, out: &mut Vec<u8>);
    /// Takes a reply that was not streamed.
    fn whole(&mut self, body: &[u8], elapsed: Duration) -> Result<Vec<u8>, String>;
}

/// Whether this kind of backend can answer `api`, as it is or translated.
pub(crate) fn serves(_api: Api, _engine: Engine, _style: ApiStyle) -> bool {
    true
}

/// Whether this kind of backend can continue a partial reply to `api`.
pub(crate) fn continues(_api: Api, _engine: Engine, _style: ApiStyle) -> bool {
    false
}

/// `None` means that `body` goes out as it is. An error is the client's, and names the cause.
pub(crate) fn request(
    _api: Api,
    _body: &[u8],
    _to: &Destination<'_>,
    _now: SystemTime,
) -> Result<Option<Translated>, String> {
    Ok(None)
}
