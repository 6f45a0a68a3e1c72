//! The inference APIs that the gateway understands.
//!
//! To add one, write a module with its [`Dialect`] and its [`Endpoint`]s, and name them below.

pub(super) mod anthropic;
pub(super) mod native;
pub(super) mod ollama;
pub(super) mod openai;
pub(super) mod responses;
pub(super) mod tgi;

use std::time::SystemTime;

use serde_json::Value;

use super::events::Reading;
use super::neutral::{Encoder, Wording};
use super::repair::ConversationCodec;
use super::translate::{Carriers, Destination, SourceRequest, Translated, Untranslatable};
use super::{Api, Choices, Envelope, Framing, Json, Problem};
use crate::config::ApiStyle;
use crate::engines::{Engine, Quirks};
use crate::model::Work;

macro_rules! apis {
    ($($variant:ident = $endpoint:path,)*) => {
        impl Api {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant),*];

            pub(super) fn endpoint(self) -> &'static Endpoint {
                match self { $(Self::$variant => &$endpoint,)* }
            }
        }
    };
}

apis! {
    Chat = openai::CHAT,
    Completions = openai::COMPLETIONS,
    Embeddings = openai::EMBEDDINGS,
    Rerank = native::RERANK,
    Responses = responses::RESPONSES,
    Messages = anthropic::MESSAGES,
    CountTokens = native::COUNT_TOKENS,
    Tokenize = native::TOKENIZE,
    Native = native::GENERATE,
    OllamaChat = ollama::CHAT,
    OllamaGenerate = ollama::GENERATE,
    OllamaEmbed = ollama::EMBED,
    OllamaEmbeddings = ollama::EMBEDDINGS,
}

/// What the routes of one API share: how replies and errors are written.
pub(super) struct Dialect {
    /// Paths that begin so get their errors in this dialect's envelope.
    pub(super) path_prefix: Option<&'static str>,
    pub(super) envelope: Envelope,
    pub(super) framing: Framing,
    /// Reads an event, or a whole reply, that is no error. `None` if it is not understood.
    pub(super) read: for<'a> fn(&'a [u8], &mut Reading<'a>) -> Option<()>,
    pub(super) encoder: fn(Api, Wording<'_>) -> Box<dyn Encoder>,
    /// Whether a stream says that it is complete. If not, a clean end is all there is to go by.
    pub(super) marks_its_end: bool,
    /// The last events of a stream that cannot go on.
    pub(super) closing_events: fn(&Problem, &Position) -> String,
    /// Whether a stream opens and closes each part of the reply with events of its own.
    pub(super) has_blocks: bool,
    /// Bytes that its clients' parsers pass over, before or between events.
    pub(super) filler: &'static str,
    /// For a client that takes those bytes for silence.
    pub(super) filler_event: Option<&'static str>,
    /// Whether its own server reads a request's keys in any case.
    pub(super) keys_ignore_case: bool,
}

/// Where a client's stream stands.
#[derive(Clone, Default)]
pub(super) struct Position {
    pub(super) next_sequence_number: u64,
    pub(super) response_id: Option<Box<str>>,
}

/// One kind of request in a dialect.
pub(super) struct Endpoint {
    pub(super) dialect: &'static Dialect,
    /// For metrics and the access log.
    pub(super) label: &'static str,
    /// Without a trailing slash.
    pub(super) paths: &'static [&'static str],
    /// The path that every engine has, if clients may use another.
    pub(super) upstream_path: Option<&'static str>,
    pub(super) work: Work,
    /// The fields that may hold the prompt or the conversation.
    pub(super) prompt_keys: &'static [&'static str],
    /// The choices that a request gets, from those that its fields ask for and from its prompt.
    pub(super) choices: fn(Choices, prompt: Json<'_>) -> Choices,
    /// Whether every engine generates up to its context when the request sets no limit.
    pub(super) unlimited_by_default: bool,
    pub(super) streams_by_default: bool,
    /// Whether some engine takes PUT for POST here.
    pub(super) takes_put: bool,
    /// Whether a request that names no model is given the backend's.
    pub(super) needs_model: bool,
    /// Whether a stream reports usage only if `stream_options` asks.
    pub(super) usage_on_request: bool,
    /// Every engine that generates has it, so a 404 is a fault of the backend.
    pub(super) is_universal: bool,
    /// Its clients may send their key as `x-api-key`.
    pub(super) takes_x_api_key: bool,
    /// Set if a request with no prompt is an order to load or unload the model.
    pub(super) answer_without_prompt: Option<AnswerWithoutPrompt>,
    /// Whether a backend can answer it, as it is or translated.
    pub(super) served_by: fn(&Quirks, ApiStyle) -> bool,
    /// What a backend that lacks it is asked in its place.
    pub(super) translated_to: &'static [Api],
    /// Whether a backend can go on from a partial reply. `None` if none can.
    pub(super) continued_by: Option<fn(&Quirks, ApiStyle) -> bool>,
    /// The kinds of backend that can be told all that a body asks for.
    pub(super) carriers: fn(Api, body: &[u8]) -> Carriers,
    /// How it is written once repaired. `None` if it is never repaired, or is translated.
    pub(super) codec: fn(&Destination<'_>) -> Option<&'static ConversationCodec>,
    /// Gives `None` when the body can go out as it is.
    pub(super) translate: Translate,
}

type AnswerWithoutPrompt = fn(model: &str, unloaded: bool, now: SystemTime) -> Value;
type Translate =
    fn(Api, &SourceRequest<'_>, &Destination<'_>) -> Result<Option<Translated>, Untranslatable>;

impl Endpoint {
    /// What an endpoint is unless it says otherwise.
    const USUAL: Self = Self {
        dialect: &openai::DIALECT,
        label: "",
        paths: &[],
        upstream_path: None,
        work: Work::Generate,
        prompt_keys: &[
            "messages",
            "prompt",
            "input",
            "inputs",
            "text",
            "content",
            "input_ids",
            "token_ids",
        ],
        choices: |_, _| Choices::default(),
        unlimited_by_default: false,
        streams_by_default: false,
        takes_put: false,
        needs_model: true,
        usage_on_request: false,
        is_universal: false,
        takes_x_api_key: false,
        answer_without_prompt: None,
        served_by: |quirks, style| !quirks.only_chat_and_completions && style == ApiStyle::OpenAi,
        translated_to: &[],
        continued_by: None,
        carriers: |_, _| Carriers::default(),
        codec: |_| None,
        translate: |_, _, _| Ok(None),
    };
}

impl Api {
    /// `path` is normalised, and has no trailing slash.
    pub(super) fn at(path: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|api| api.endpoint().paths.contains(&path))
    }

    pub(super) fn dialect(self) -> &'static Dialect {
        self.endpoint().dialect
    }

    /// The usual one.
    pub(crate) fn path(self) -> &'static str {
        self.endpoint().paths.iter().find(|path| !path.is_empty()).unwrap_or(&"/")
    }

    /// What a backend that lacks it is asked in its place.
    pub(crate) fn translated_to(self) -> &'static [Self] {
        self.endpoint().translated_to
    }

    pub(crate) fn label(self) -> &'static str {
        self.endpoint().label
    }

    pub(crate) fn envelope(self) -> Envelope {
        self.dialect().envelope
    }

    pub(crate) fn work(self, has_prompt: bool) -> Work {
        if self.is_load_order(has_prompt) { Work::Opaque } else { self.endpoint().work }
    }

    /// Whether the request only asks to load or unload its model.
    pub(crate) fn is_load_order(self, has_prompt: bool) -> bool {
        !has_prompt && self.endpoint().answer_without_prompt.is_some()
    }

    /// The reply to such an order.
    pub(crate) fn answer_without_prompt(
        self,
        model: &str,
        unloaded: bool,
        now: SystemTime,
    ) -> Option<Value> {
        self.endpoint().answer_without_prompt.map(|answer| answer(model, unloaded, now))
    }

    /// Whether this kind of backend can answer it, as it is or translated.
    pub(crate) fn is_served_by(self, engine: Engine, style: ApiStyle) -> bool {
        (self.endpoint().served_by)(engine.quirks(), style)
    }

    /// Whether some kind of backend can go on from a partial reply.
    pub(crate) fn may_resume(self) -> bool {
        self.endpoint().continued_by.is_some()
    }

    pub(crate) fn is_continued_by(self, engine: Engine, style: ApiStyle) -> bool {
        self.endpoint().continued_by.is_some_and(|continues| continues(engine.quirks(), style))
    }

    /// Whether a partial reply reaches the model through a chat template, which may mishandle it.
    pub(super) fn continues_by_template(self) -> bool {
        self != Self::Completions
    }

    /// Whether every engine that generates has this route.
    pub(crate) fn is_universal(self) -> bool {
        self.endpoint().is_universal
    }

    /// Whether its clients may send their key as `x-api-key`.
    pub(crate) fn takes_x_api_key(self) -> bool {
        self.endpoint().takes_x_api_key
    }

    /// Whether it generates, and the gateway knows what a reply looks like.
    pub(crate) fn has_known_replies(self) -> bool {
        self.endpoint().work == Work::Generate && !self.has_unknown_streams()
    }

    /// Whether its streams may come in a form that the gateway does not know.
    pub(crate) fn has_unknown_streams(self) -> bool {
        !self.dialect().marks_its_end
    }
}

impl Envelope {
    pub(crate) fn of_path(path: &str) -> Self {
        let owns = |api: &&Api| api.dialect().path_prefix.is_some_and(|p| path.starts_with(p));
        Api::ALL.iter().find(owns).map_or_else(Self::default, |api| api.envelope())
    }
}

impl Default for Envelope {
    fn default() -> Self {
        openai::DIALECT.envelope
    }
}
