//! What a backend's error really means, which is not always what its status says.

use super::Json;
use crate::engines::{Engine, STREAM_OPTIONS_REFUSALS};

/// A judgement: enough for a stack trace's gist, and short enough for a log line.
const LONGEST_MESSAGE: usize = 2000;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub(crate) struct EngineError {
    pub(crate) message: String,
    /// The HTTP status that it stands for. `None` is a failure of the engine that has no status.
    pub(crate) status: Option<u16>,
}

impl EngineError {
    /// Reads an error reply, or an error that came inside a reply of status 200.
    ///
    /// Engines have many shapes of error, and some send plain text.
    pub(crate) fn read(status: u16, body: &[u8], engine: Engine) -> Self {
        let whole = Json::parse(body).unwrap_or_default();
        let error = Some(whole.get("error")).filter(|error| error.is_object()).unwrap_or(whole);
        let [message, text, detail, http_code, code, error_type, kind] = error.pick([
            "message",
            "error",
            "detail",
            "http_status_code",
            "code",
            "error_type",
            "type",
        ]);
        let message: String = match [message, text, detail].into_iter().find(|m| m.is_string()) {
            Some(message) => message.chars().take(LONGEST_MESSAGE).collect(),
            None => String::from_utf8_lossy(&body[..body.len().min(LONGEST_MESSAGE)]).into(),
        };
        let message = message.trim();
        let is_error = |status: &u16| (400..600).contains(status);
        let inner = [http_code, code].into_iter().find_map(|code| code.as_u64()?.try_into().ok());
        let stated = Some(status).filter(is_error).or(inner.filter(is_error)).or_else(|| {
            status_of_kind(&error_type.name().or(kind.name()).unwrap_or_default(), message)
        });
        Self {
            status: engine.meaning_of_error(stated, message).or(stated),
            message: message.into(),
        }
    }

    /// An error inside a reply of status 200.
    pub(super) fn in_band(body: &[u8]) -> Self {
        Self::read(200, body, Engine::default())
    }

    /// A failure of the engine that comes with no status.
    pub(super) fn broken(message: impl ToString) -> Self {
        Self { message: message.to_string(), status: None }
    }

    /// Whether it speaks of a prompt that does not fit the model's context.
    pub(crate) fn says_too_long(&self) -> bool {
        let message = self.message.to_ascii_lowercase();
        ["context", "too long", "`inputs`"].iter().any(|words| message.contains(words))
    }

    /// Whether a request may have been refused for having `stream_options`.
    pub(crate) fn refuses_stream_options(&self) -> bool {
        let message = self.message.to_ascii_lowercase();
        matches!(self.status, Some(400 | 422))
            && STREAM_OPTIONS_REFUSALS.iter().any(|words| message.contains(words))
    }
}

fn status_of_kind(kind: &str, message: &str) -> Option<u16> {
    match kind {
        "validation" => Some(422),
        "invalid_request_error" | "BadRequestError" => Some(400),
        "overloaded_error" | "rate_limit_error" => Some(429),
        _ => message.contains("overloaded").then_some(429),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recordings;

    #[test]
    fn real_errors_give_their_message() {
        for engine in ["vllm", "llama.cpp"] {
            let body = recordings::body(&format!("{engine}/error-context-overflow-stream"));
            let error = EngineError::in_band(&body);
            assert!(error.says_too_long() && !error.message.starts_with('{'));
            assert_eq!(error.status, Some(400));
        }
    }

    #[test]
    fn a_status_gives_way_to_what_the_engine_means() {
        let in_stream =
            |words| format!(r#"{{"error":{{"message":"{words}","http_status_code":422}}}}"#);
        let plain = |words| format!(r#"{{"error":"{words}"}}"#);
        for (status, body, engine, means) in [
            (424, plain("CUDA out of memory"), Engine::Tgi, 500),
            (200, in_stream("Request failed during generation: CUDA"), Engine::Tgi, 500),
            (200, in_stream("Incomplete generation stream"), Engine::Tgi, 500),
            (200, in_stream("Incomplete generation"), Engine::OpenAi, 500),
            (200, in_stream("Model is overloaded"), Engine::Tgi, 429),
            (200, in_stream("Input validation error: too long"), Engine::Tgi, 422),
            (200, plain("Unexpected endpoint or method. (POST /v1/rerank)"), Engine::OpenAi, 404),
            (400, plain("bad value: 'Incomplete generation, overloaded'"), Engine::Vllm, 400),
            (502, "<html>".into(), Engine::Vllm, 502),
        ] {
            assert_eq!(
                EngineError::read(status, body.as_bytes(), engine).status,
                Some(means),
                "{body}"
            );
        }
    }

    #[test]
    fn a_refusal_of_stream_options_is_told_from_other_refusals() {
        let refuses = |status, body: &str| {
            EngineError::read(status, body.as_bytes(), Engine::OpenAi).refuses_stream_options()
        };
        assert!(refuses(422, r#"{"detail":[{"loc":["body","stream_options"]}]}"#));
        assert!(refuses(400, r#"{"error":"Extra inputs are not permitted"}"#));
        assert!(!refuses(400, r#"{"error":"cannot extract the image"}"#));
        assert!(!refuses(500, "stream_options"));
    }
}
