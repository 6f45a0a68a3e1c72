//! Anthropic's Messages API.

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::openai::resume::Extension;
use super::{Api, Dialect, Endpoint, Envelope, openai};
use crate::api::allowance::ANTHROPIC_HEADERS;
use crate::api::events::{Counts, Reading, Text, nested, parsed};
use crate::api::frames::SSE_COMMENT;
use crate::api::translate::{Destination, Source, Translated, Untranslatable};
use crate::api::{Framing, Json, Problem};

const DIALECT: Dialect = Dialect {
    path_prefix: Some("/v1/messages"),
    envelope: Envelope {
        write: error,
        fits: |error| error["type"] == "error",
        quota_headers: ANTHROPIC_HEADERS,
    },
    framing: Framing::Sse,
    read,
    marks_its_end: true,
    closing_events: |problem, _| format!("event: error\ndata: {}\n\n", error(problem)),
    has_blocks: true,
    filler: SSE_COMMENT,
    keys_ignore_case: false,
};

pub(super) const MESSAGES: Endpoint = Endpoint {
    dialect: &DIALECT,
    label: "messages",
    paths: &["/v1/messages"],
    prompt_keys: &["messages"],
    takes_x_api_key: true,
    served_by: |_, _| true,
    translated_to: &[Api::Chat],
    continued_by: Some(openai::continues_any_api),
    translate: ask_for_rest,
    ..Endpoint::USUAL
};

fn ask_for_rest(
    api: Api,
    source: &Source<'_>,
    to: &Destination<'_>,
) -> Result<Option<Translated>, Untranslatable> {
    let Some(resume) = to.resume else { return Ok(None) };
    let [messages, limit] = Json::checked_body(source.body).pick(["messages", "max_tokens"]);
    let mut extension = Extension { body: source.body, patch: source.edits.clone() };
    resume.tokens_left.into_iter().for_each(|left| extension.replace(limit, left));
    if !resume.text.is_empty() {
        extension.extend_messages(messages, resume.text, true)?;
    }
    Ok(Some(Translated::new(openai::path(api), extension.patch.applied_to(source.body))))
}

/// An event, or a whole message.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Event<'a> {
    #[serde(borrow, rename = "type")]
    kind: Option<Text<'a>>,
    usage: Option<Counts>,
    stop_reason: Option<Text<'a>>,
    delta: Option<&'a RawValue>,
    message: Option<&'a RawValue>,
}

fn read(payload: &[u8]) -> Option<Reading<'_>> {
    let event: Event<'_> = parsed(payload)?;
    let mut reading = Reading::with_usage(event.usage.as_ref());
    match event.kind.as_ref().map_or("", |kind| &kind.0) {
        "message_start" => {
            let message: Event<'_> = nested(event.message).unwrap_or_default();
            reading = Reading::with_usage(message.usage.as_ref());
        }
        "content_block_delta" => reading.add(nested(event.delta).unwrap_or_default()),
        // vLLM reports an abort as a message with no stop reason.
        "message" => reading.incomplete = Some(event.stop_reason.is_none()),
        "message_delta" => {
            let delta = nested::<Event<'_>>(event.delta);
            reading.incomplete = Some(delta.is_none_or(|delta| delta.stop_reason.is_none()));
        }
        "message_stop" => reading.end_reply(),
        _ => {}
    }
    Some(reading)
}

fn error(problem: &Problem) -> Value {
    let kind = match problem.status {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        400..500 => "invalid_request_error",
        503 => "overloaded_error",
        _ => "api_error",
    };
    json!({"type": "error", "error": {"type": kind, "message": problem.message}})
}
