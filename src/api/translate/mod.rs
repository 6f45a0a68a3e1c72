//! What the dialects' translators share. They make the requests that a backend cannot take as they
//! are: in another API, or for the rest of a cut reply.
//!
//! A translator reads the client's body where it lies and writes one copy, however large it is.

mod carriers;
mod echo;
mod reply;
mod restart;
mod seam;
mod settings;
#[cfg(test)]
mod tests;

use std::time::{Duration, SystemTime};

pub(crate) use self::carriers::Carriers;
pub(super) use self::echo::Echo;
pub(crate) use self::reply::EventSink;
pub(super) use self::reply::{Decoder, OwnDecoder, Translation};
pub(super) use self::restart::THINKING_TAG;
pub(super) use self::seam::{OutputSoFar, ReplySoFar, Seam};
pub(super) use self::settings::KnownFields;
use super::events::read_error;
use super::json::{Json, MemberSpans, Object, Patch};
use super::limit::{Bounds, Lowered};
pub(super) use super::neutral::{BadReply, Untranslatable, Warnings, list, text};
use super::{Need, Needs};
use crate::config::ApiStyle;
use crate::engines::{Engine, Quirks};
use crate::model::Usage;

/// A client's request.
pub(super) struct SourceRequest<'a> {
    pub(super) body: &'a [u8],
    /// Where the scan found its members. Empty if that is not known.
    pub(super) members: &'a [MemberSpans],
    /// What it needs if it stays in its own API.
    pub(super) edits: &'a Patch,
    /// Dates a translated reply.
    pub(super) now: SystemTime,
}

/// The backend that a request is being prepared for.
pub(super) struct Destination<'a> {
    pub(super) engine: Engine,
    pub(super) style: ApiStyle,
    /// The model's name there.
    pub(super) model: Option<&'a str>,
    /// The model's name as the client wrote it, for the reply.
    pub(super) client_model: &'a str,
    pub(super) bounds: Bounds,
    /// False after the engine refused `stream_options`.
    pub(super) ask_usage: bool,
    pub(super) needs: Needs,
    pub(super) resume: Option<Resume<'a>>,
}

/// A reply that another backend began.
#[derive(Clone, Copy)]
pub(super) struct Resume<'a> {
    pub(super) text: &'a str,
    /// The tokens in `text`.
    pub(super) tokens: u64,
    /// What is left of the output limit, if the request had one.
    pub(super) tokens_left: Option<u64>,
}

pub(super) struct Translated {
    pub(super) path: &'static str,
    pub(super) body: Vec<u8>,
    pub(super) warnings: Warnings,
    /// Whether `stream_options` was added.
    pub(super) asked_usage: bool,
    /// `None` when the reply is already in the client's API.
    pub(super) reply: Option<Box<dyn ReplyTranslator>>,
}

/// Turns a backend's successful reply into the client's API.
pub(crate) trait ReplyTranslator: Send + Sync {
    /// Takes one event's payload and gives `out` whole, framed events.
    fn event(
        &mut self,
        data: &[u8],
        elapsed: Duration,
        out: &mut dyn EventSink,
    ) -> Result<(), BadReply>;
    /// The stream ended. Gives the closing events only if the engine finished its reply.
    fn end(&mut self, elapsed: Duration, out: &mut dyn EventSink);
    /// Takes a reply that was not streamed.
    fn whole(&mut self, body: &[u8], elapsed: Duration) -> Result<Vec<u8>, BadReply>;

    /// Before any event: the reply is to go on from what the client has.
    fn take_over(&mut self, _: ReplySoFar<'_>) {}

    /// What the engine has counted, which the client's API may not be able to say exactly.
    fn usage(&self) -> Option<Usage> {
        None
    }

    /// Whether the reply's ids are the engine's own. If not, nothing is stored under them.
    fn passes_ids(&self) -> bool {
        false
    }

    fn buffered_bytes(&self) -> usize {
        0
    }
}

impl<'a> SourceRequest<'a> {
    pub(super) fn request(&self) -> Object<'a> {
        Object::new(self.body, self.members)
    }
}

impl Destination<'_> {
    pub(super) fn quirks(&self) -> &'static Quirks {
        self.engine.quirks()
    }

    /// Whether it takes an API in its own form, rather than as a chat.
    pub(super) fn takes_without(&self, translation: Need) -> bool {
        self.style == ApiStyle::OpenAi && !self.needs.has(translation)
    }

    /// The output limit to send for the one that the client gave. A negative one is unlimited.
    pub(super) fn output_limit(&self, given: Json<'_>) -> Option<u64> {
        let given = given.lenient_number()?;
        let asked = (given >= 0.0).then_some(given.ceil() as u64);
        self.bounds.lower(asked).map_or(asked, Lowered::tokens)
    }
}

impl Translated {
    pub(super) fn new(path: &'static str, body: Vec<u8>) -> Self {
        Self { path, body, warnings: Warnings::default(), asked_usage: false, reply: None }
    }
}

/// A backend's reply or event, unless it reports an error.
pub(super) fn reply_json(bytes: &[u8]) -> Result<Json<'_>, BadReply> {
    match read_error(bytes) {
        Some(error) => Err(BadReply::Reported(error)),
        None => Ok(Json::parse(bytes)?),
    }
}
