//! Why a translation fails.

use crate::api::json::{Json, Malformed, TooLarge, TooMany};
use crate::api::{EngineError, Problem};

/// A request that cannot be put into a backend's API. It is the client's error.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Untranslatable {
    #[error("`{field}` must be {expected}")]
    WrongType { field: &'static str, expected: &'static str },
    #[error("each message must be an object with a `role`")]
    NoRole,
    #[error("`{0}` needs an Ollama backend for this model")]
    NeedsOllama(&'static str),
    #[error("with a raw prompt, `{0}` needs an Ollama backend for this model")]
    NotWithRaw(&'static str),
    #[error("`{0}` cannot be sent to a `tgi_generate` backend")]
    FieldNotOnTgi(&'static str),
    #[error("{0} cannot be sent to a `tgi_generate` backend")]
    NotOnTgi(&'static str),
    #[error("a request with `{0}` cannot be continued")]
    NotContinued(&'static str),
    #[error("only a single prompt of text can be continued")]
    NotOnePrompt,
    #[error("`{0}` cannot be translated to chat completions, which is all that the backend has")]
    NotInChat(String),
    #[error("`tool_choice` demands `{0}`, which is no tool that the backend can call")]
    Demands(String),
    #[error("the request {0}")]
    TooLarge(#[from] TooLarge),
    #[error("the request {0}")]
    TooMany(#[from] TooMany),
}

impl Untranslatable {
    pub(crate) fn demands(tool: &str) -> Self {
        Self::Demands(plain(tool))
    }

    /// `kind` is the `type` of an item or a part.
    pub(crate) fn not_in_chat(kind: Json<'_>) -> Self {
        Self::NotInChat(kind.name().map_or("content".into(), |kind| plain(&kind)))
    }
}

impl From<Untranslatable> for Problem {
    fn from(error: Untranslatable) -> Self {
        match error {
            Untranslatable::TooLarge(_) | Untranslatable::TooMany(_) => {
                Self::new(413, "request_too_large", error.to_string())
            }
            _ => Self::invalid(error.to_string()),
        }
    }
}

/// A reply that cannot be put into the client's API. It is the backend's error.
#[derive(Debug, thiserror::Error)]
pub(crate) enum BadReply {
    #[error("the backend's reply is not JSON: {0}")]
    Json(#[from] Malformed),
    /// In the engine's own words.
    #[error("{0}")]
    Reported(EngineError),
    #[error("the backend's reply has no {0}")]
    Lacks(&'static str),
    #[error("the backend's reply has a field of the wrong type")]
    Misshapen,
    #[error("it started the answer again")]
    Restarted,
    #[error("the backend's reply is over 16 MiB")]
    TooLong,
    #[error("the backend's tool call has arguments that are no JSON object")]
    ToolArguments,
    #[error("the backend changed the name of a tool call")]
    ToolName,
    #[error("the backend's reply {0}")]
    TooLarge(#[from] TooLarge),
}

impl From<BadReply> for EngineError {
    fn from(error: BadReply) -> Self {
        match error {
            BadReply::Reported(error) => error,
            _ => Self::broken(error),
        }
    }
}

/// A name that a client gave, fit for a header or a message.
pub(super) fn plain(name: &str) -> String {
    const LONGEST: usize = 40;
    let plain = |c: char| if c.is_ascii_alphanumeric() || "_.".contains(c) { c } else { '?' };
    name.chars().take(LONGEST).map(plain).collect()
}
