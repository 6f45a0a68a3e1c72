//! Anthropic's Messages API.

mod events;
mod reply;
pub(super) mod request;

use serde_json::{Value, json};

use super::openai::resume::Extension;
use super::{Api, Dialect, Endpoint, Envelope, openai};
use crate::api::allowance::ANTHROPIC_HEADERS;
use crate::api::frames::SSE_COMMENT;
use crate::api::neutral::{RequestFields, Wording};
use crate::api::translate::{Destination, SourceRequest, Translated, Untranslatable};
use crate::api::{Framing, Json, Need, Problem};

const DIALECT: Dialect = Dialect {
    path_prefix: Some("/v1/messages"),
    envelope: Envelope {
        write: error,
        fits: |error| error["type"] == "error",
        quota_headers: ANTHROPIC_HEADERS,
    },
    framing: Framing::Sse,
    read: events::read,
    encoder: reply::encoder,
    marks_its_end: true,
    closing_events: |problem, _| format!("event: error\ndata: {}\n\n", error(problem)),
    has_blocks: true,
    filler: SSE_COMMENT,
    filler_event: None,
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
    codec: |to| to.takes_without(Need::MessagesAsChat).then_some(&request::CODEC),
    translate,
    ..Endpoint::USUAL
};

fn translate(
    api: Api,
    source: &SourceRequest<'_>,
    to: &Destination<'_>,
) -> Result<Option<Translated>, Untranslatable> {
    if to.takes_without(Need::MessagesAsChat) {
        return ask_for_rest(api, source, to);
    }
    let request = request::decode(&RequestFields::of(source.request(), false)?, to)?;
    openai::request::send(request, api, Wording::of(source, to), source, to).map(Some)
}

fn ask_for_rest(
    api: Api,
    source: &SourceRequest<'_>,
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
