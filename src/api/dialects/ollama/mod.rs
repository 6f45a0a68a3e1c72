//! Ollama's API. Other engines serve it through a translation to OpenAI's.

mod embeddings;
mod events;
mod fields;
mod messages;
mod options;
mod reply;
mod request;
mod resume;

use std::time::SystemTime;

use serde_json::{Value, json};

use self::fields::OllamaRequest;
use super::{Api, Dialect, Endpoint, Envelope, openai};
use crate::api::allowance::OPENAI_HEADERS;
use crate::api::translate::{Carriers, Destination, SourceRequest, Translated, Untranslatable};
use crate::api::{Framing, Json, Problem};
use crate::config::ApiStyle;
use crate::model::Work;

const DIALECT: Dialect = Dialect {
    path_prefix: Some("/api/"),
    envelope: Envelope {
        write: error,
        fits: |error| error["error"].is_string(),
        quota_headers: OPENAI_HEADERS,
    },
    framing: Framing::Ndjson,
    read: events::read,
    encoder: reply::encoder,
    marks_its_end: true,
    closing_events: |problem, _| format!("{}\n", error(problem)),
    has_blocks: false,
    // Its Go and Python clients fail on a blank line. A space leads the next line's JSON instead.
    filler: " ",
    filler_event: None,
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
    codec: |to| is_native(to).then_some(&messages::CODEC),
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
    source: &SourceRequest<'_>,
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
