//! Ollama's API. Other engines serve it through a translation to OpenAI's.

mod echo;
mod embeddings;
mod messages;
mod options;
mod reply;
mod request;
mod resume;
mod tool_calls;

use std::time::SystemTime;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use self::request::OllamaRequest;
use super::{Api, Dialect, Endpoint, Envelope, openai};
use crate::api::allowance::OPENAI_HEADERS;
use crate::api::events::{Delta, Reading, Text, nested, parsed};
use crate::api::translate::{Carriers, Destination, Source, Translated, Untranslatable};
use crate::api::{Framing, Json, Problem};
use crate::config::ApiStyle;
use crate::model::{Millis, Tokens, Usage, Work};

/// A longer load is taken for a wrong figure. A judgement: about three hours.
const LONGEST_LOAD_MS: f64 = 1e7;

const DIALECT: Dialect = Dialect {
    path_prefix: Some("/api/"),
    envelope: Envelope {
        write: error,
        fits: |error| error["error"].is_string(),
        quota_headers: OPENAI_HEADERS,
    },
    framing: Framing::Ndjson,
    read,
    marks_its_end: true,
    closing_events: |problem, _| format!("{}\n", error(problem)),
    has_blocks: false,
    // Its Go and Python clients fail on a blank line. A space leads the next line's JSON instead.
    filler: " ",
    keys_ignore_case: true,
};

pub(super) const CHAT: Endpoint = Endpoint {
    label: "ollama_chat",
    paths: &["/api/chat"],
    prompt_keys: &["messages"],
    is_universal: true,
    translated_to: &[Api::Chat],
    answer_without_prompt: Some(|model, unloaded, now| {
        loaded(model, unloaded, now, ("message", json!({"role": "assistant", "content": ""})))
    }),
    ..GENERATE
};

pub(super) const GENERATE: Endpoint = Endpoint {
    dialect: &DIALECT,
    label: "ollama_generate",
    paths: &["/api/generate"],
    prompt_keys: &["prompt"],
    unlimited_by_default: true,
    streams_by_default: true,
    answer_without_prompt: Some(|model, unloaded, now| {
        loaded(model, unloaded, now, ("response", "".into()))
    }),
    served_by: |_, _| true,
    translated_to: &[Api::Chat, Api::Completions],
    continued_by: Some(openai::continues_chat),
    carriers,
    translate,
    ..Endpoint::USUAL
};

pub(super) const EMBED: Endpoint = Endpoint {
    dialect: &DIALECT,
    label: "ollama_embed",
    paths: &["/api/embed"],
    work: Work::Encode,
    prompt_keys: &["input"],
    translated_to: &[Api::Embeddings],
    answer_without_prompt: Some(|model, _, _| json!({"model": model, "embeddings": []})),
    translate,
    ..Endpoint::USUAL
};

/// The older form, with one prompt.
pub(super) const EMBEDDINGS: Endpoint = Endpoint {
    paths: &["/api/embeddings"],
    prompt_keys: &["prompt"],
    answer_without_prompt: Some(|_, _, _| json!({"embedding": []})),
    ..EMBED
};

fn is_native(to: &Destination<'_>) -> bool {
    to.quirks().speaks_ollama && to.style == ApiStyle::OpenAi
}

fn carriers(api: Api, body: &[u8]) -> Carriers {
    let request = OllamaRequest::read(Json::checked_body(body));
    Carriers::matching(|to| is_native(to) || request.is_carried_to(api, to))
}

fn translate(
    api: Api,
    source: &Source<'_>,
    to: &Destination<'_>,
) -> Result<Option<Translated>, Untranslatable> {
    let generates = api.endpoint().work == Work::Generate;
    if is_native(to) {
        let partial = to.resume.filter(|_| generates);
        return partial.map(|partial| resume::request(api, source, to, partial)).transpose();
    }
    let request = OllamaRequest::read(Json::checked_body(source.body));
    let translate = if generates { OllamaRequest::generation } else { OllamaRequest::embedding };
    translate(&request, api, source, to).map(Some)
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event<'a> {
    #[serde(borrow)]
    message: Option<&'a RawValue>,
    response: Option<&'a RawValue>,
    thinking: Option<Text<'a>>,
    done: Option<bool>,
    prompt_eval_count: Option<u64>,
    eval_count: Option<u64>,
    load_duration: Option<f64>,
}

fn read(payload: &[u8]) -> Option<Reading<'_>> {
    let event: Event<'_> = parsed(payload)?;
    let mut reading = Reading::default();
    reading.add(match (event.message, event.response) {
        (None, None) => Delta::default(),
        (None, text) => Delta::of_text(Some(nested(text)?), event.thinking),
        (message, _) => nested(message)?,
    });
    reading.incomplete = event.done.map(|done| !done);
    if event.done == Some(true) {
        reading.end_reply();
    }
    reading.usage = Usage {
        prompt_tokens: event.prompt_eval_count.map(Tokens::from),
        output_tokens: event.eval_count.map(Tokens::from),
        cached_tokens: None,
        load_ms: event.load_duration.map(|nanos| Millis((nanos / 1e6).clamp(0.0, LONGEST_LOAD_MS))),
    };
    Some(reading)
}

fn error(problem: &Problem) -> Value {
    json!({"error": problem.message})
}

fn loaded(model: &str, unloaded: bool, now: SystemTime, (key, nothing): (&str, Value)) -> Value {
    json!({
        "model": model,
        "created_at": humantime::format_rfc3339_nanos(now).to_string(),
        "done": true,
        "done_reason": if unloaded { "unload" } else { "load" },
        key: nothing,
    })
}
