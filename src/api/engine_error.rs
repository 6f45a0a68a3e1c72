//! What a backend's error really means, which is not always what its status says.

use super::Json;
use crate::engines::Engine;

/// Enough for a stack trace's gist, and short enough for a log line.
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
        self.says(&["context", "too long", "`inputs`"])
    }

    /// Whether it surely means that.
    pub(crate) fn is_overflow(&self) -> bool {
        matches!(self.status, Some(400 | 413 | 422))
            && self.says(&[
                "context length",
                "context size",
                "context window",
                "maximum model length",
                "maximum allowed length",
                "prompt is too long",
                "`inputs` tokens +",
                "`inputs` must have less",
            ])
    }

    /// Whether it may mean that the server has no such route, and not that it has no such model or
    /// stored thing. A bare 403 is somebody's rule, which is not to be got round.
    pub(super) fn lacks_route(&self) -> bool {
        let names_a_route = self.says(&["endpoint", "route", "/v1/messages", "/v1/responses"]);
        let names_a_thing = self.says(&["model", " id", "_id", "resp_", "http://", "https://"]);
        let is_unsupported =
            self.says(&["unsupported", "not support", "not implemented", "unknown", "not found"]);
        match self.status {
            Some(404) => names_a_route || !names_a_thing || self.message.starts_with('<'),
            Some(405 | 501) => true,
            Some(400 | 403) => names_a_route && is_unsupported,
            _ => false,
        }
    }

    /// `words` are in lower case.
    pub(super) fn says(&self, words: &[&str]) -> bool {
        let message = self.message.to_ascii_lowercase();
        words.iter().any(|words| message.contains(words))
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
    use crate::api::Need;
    use crate::recordings;

    #[test]
    fn real_errors_give_their_message() {
        for engine in ["vllm", "llama.cpp"] {
            let body = recordings::body(&format!("{engine}/error-context-overflow-stream"));
            let error = EngineError::in_band(&body);
            assert!(
                error.says_too_long() && error.is_overflow() && !error.message.starts_with('{')
            );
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
            let refusal = EngineError::read(status, body.as_bytes(), Engine::OpenAi);
            Need::NoStreamOptions.is_named_in(&refusal)
        };
        assert!(refuses(422, r#"{"detail":[{"loc":["body","stream_options"]}]}"#));
        assert!(refuses(400, r#"{"error":"Extra inputs are not permitted"}"#));
        assert!(!refuses(400, r#"{"error":"cannot extract the image"}"#));
    }

    #[test]
    fn a_missing_route_is_told_from_a_missing_thing() {
        let lacks_route = |(status, body): (u16, &str)| {
            EngineError::read(status, body.as_bytes(), Engine::OpenAi).lacks_route()
        };
        for missing in [
            (404, r#"{"detail":"Not Found"}"#),
            (404, "404 page not found"),
            (404, r#"{"error":{"message":"File Not Found","code":404}}"#),
            (404, r#"<html xmlns="http://www.w3.org/1999/xhtml"><h1>404 Not Found</h1></html>"#),
            (404, ""),
            (404, r#"{"error":{"message":"Invalid URL (POST /v1/messages)"}}"#),
            (405, "Method Not Allowed"),
            (501, "Unsupported method ('POST')"),
            (200, r#"{"error":"Unexpected endpoint or method. (POST /v1/messages)"}"#),
            (400, r#"{"error":"This endpoint is not supported for this model"}"#),
        ] {
            assert!(lacks_route(missing), "{missing:?}");
        }
        for other in [
            (404, r#"{"error":{"message":"The model `x` does not exist."}}"#),
            (404, r#"{"error":{"message":"Response with id 'a' not found."}}"#),
            (404, r#"{"error":"Not Found, url='https://example.com/a.png'"}"#),
            (403, "<html>403 Forbidden</html>"),
            (400, r#"{"error":"`n` is not supported"}"#),
            (500, "Not Found"),
        ] {
            assert!(!lacks_route(other), "{other:?}");
        }
    }
}
