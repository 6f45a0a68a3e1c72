//! OpenAI's Responses API.

mod custom_input;
mod events;
mod input;
mod item;
mod reply;
mod request;
mod settings;
mod tools;

use serde_json::json;

use super::openai::resume::{Extension, is_open_turn};
use super::{Api, Dialect, Endpoint, Position, openai};
use crate::api::neutral::{RequestFields, Wording};
use crate::api::translate::{Destination, SourceRequest, Translated, Untranslatable};
use crate::api::{Json, Need, Problem};
use crate::config::ApiStyle;

const DIALECT: Dialect = Dialect {
    read: events::read,
    encoder: reply::encoder,
    closing_events,
    has_blocks: true,
    filler_event: Some("event: keepalive\ndata: {\"type\":\"keepalive\"}\n\n"),
    ..openai::DIALECT
};

pub(super) const RESPONSES: Endpoint = Endpoint {
    dialect: &DIALECT,
    label: "responses",
    paths: &["/v1/responses", "/responses"],
    upstream_path: Some("/v1/responses"),
    prompt_keys: &["input"],
    unlimited_by_default: true,
    served_by: |_, _| true,
    translated_to: &[Api::Chat],
    continued_by: Some(|quirks, style| {
        openai::continues_any_api(quirks, style)
            || (quirks.continues_incomplete_item && style == ApiStyle::OpenAi)
    }),
    codec: |to| to.takes_without(Need::ResponsesAsChat).then_some(&request::CODEC),
    translate,
    ..Endpoint::USUAL
};

fn translate(
    api: Api,
    source: &SourceRequest<'_>,
    to: &Destination<'_>,
) -> Result<Option<Translated>, Untranslatable> {
    if to.takes_without(Need::ResponsesAsChat) {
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
    let [input, limit] = Json::checked_body(source.body).pick(["input", "max_output_tokens"]);
    let mut extension = Extension { body: source.body, patch: source.edits.clone() };
    resume
        .tokens_left
        .filter(|_| !limit.is_null())
        .into_iter()
        .for_each(|left| extension.replace(limit, left));
    let said = json!({
        "type": "message",
        "id": "msg_resumed",
        "role": "assistant",
        "status": "incomplete",
        "content": [{"type": "output_text", "text": resume.text, "annotations": []}],
    });
    if resume.text.is_empty() {
        // The client has only whitespace, so the reply begins afresh.
    } else if let Some(span) = input.span_in(source.body).filter(|_| input.is_string()) {
        extension.patch.replace(span.start..span.start, r#"[{"role":"user","content":"#);
        extension.patch.replace(span.end..span.end, format_args!("}},{said}]"));
    } else if input.items().last().is_some_and(|last| !is_open_turn(last)) {
        extension.append(input, said);
    } else {
        return Err(Untranslatable::NotOnePrompt);
    }
    Ok(Some(Translated::new(openai::path(api), extension.patch.applied_to(source.body))))
}

/// The API defines the error's flat fields, and the official client raises only on the nested one.
/// Codex passes over that event, and goes by the code in `response.failed`.
fn closing_events(problem: &Problem, position: &Position) -> String {
    let error = json!({
        "type": "error",
        "sequence_number": position.next_sequence_number,
        "code": problem.code,
        "message": problem.message,
        "param": null,
        "error": openai::stream_error(problem)["error"],
    });
    let code = match problem.status {
        // On this one, Codex shortens the conversation.
        _ if problem.code == "context_length_exceeded" => problem.code,
        400 | 413 | 422 => "invalid_prompt",
        _ => "server_error",
    };
    let failed = json!({
        "type": "response.failed",
        "sequence_number": position.next_sequence_number.saturating_add(1),
        "response": {
            "id": position.response_id.as_deref().unwrap_or("resp_failed"),
            "object": "response",
            "status": "failed",
            "output": [],
            "error": {"code": code, "message": problem.message},
        },
    });
    format!("event: error\ndata: {error}\n\nevent: response.failed\ndata: {failed}\n\n")
}
