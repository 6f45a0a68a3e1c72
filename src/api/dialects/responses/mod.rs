//! OpenAI's Responses API.

use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::openai::resume::{Extension, is_open_turn};
use super::{Api, Dialect, Endpoint, Position, openai};
use crate::api::events::{Counts, Reading, Text, nested, parsed};
use crate::api::translate::{Destination, Source, Translated, Untranslatable};
use crate::api::{EngineError, Json, Problem};
use crate::config::ApiStyle;

const DIALECT: Dialect = Dialect { read, closing_events, has_blocks: true, ..openai::DIALECT };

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
    translate: ask_for_rest,
    ..Endpoint::USUAL
};

fn ask_for_rest(
    api: Api,
    source: &Source<'_>,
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

/// An event, or a whole response.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Event<'a> {
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    #[serde(rename = "type")]
    kind: Option<Text<'a>>,
    sequence_number: Option<u64>,
    status: Option<Text<'a>>,
    background: Option<bool>,
    usage: Option<Counts>,
    delta: Option<&'a RawValue>,
    response: Option<&'a RawValue>,
}

fn read(payload: &[u8]) -> Option<Reading<'_>> {
    let event: Event<'_> = parsed(payload)?;
    let inner = nested::<Event<'_>>(event.response);
    let response = inner.as_ref().unwrap_or(&event);
    let mut reading = Reading::with_usage(response.usage.as_ref().or(event.usage.as_ref()));
    reading.response_id = nested(response.id);
    reading.sequence_number = event.sequence_number;
    // Only a background response can be cancelled by its client. Any other was aborted.
    if let Some(status @ ("cancelled" | "failed")) = response.status.as_ref().map(|s| &*s.0)
        && response.background != Some(true)
    {
        reading.error = Some(EngineError::broken(format!("the reply ended as `{status}`")));
    }
    match event.kind.as_ref().map_or("", |kind| &kind.0) {
        "response.completed" | "response.incomplete" | "response.cancelled" => reading.end_reply(),
        "response.failed" => {
            let response = event.response.map_or("", RawValue::get);
            reading.error = Some(EngineError::in_band(response.as_bytes()));
        }
        kind if kind.ends_with(".delta") => {
            let text = nested::<Text<'_>>(event.delta).map(|text| text.0).unwrap_or_default();
            reading.output_bytes = text.len();
            if kind == "response.output_text.delta" {
                reading.text = text;
            } else if kind.starts_with("response.reasoning") {
                reading.reasoning = text;
            }
        }
        "" if event.background == Some(false) => {
            reading.incomplete = event.status.as_ref().map(|status| status.0 == "in_progress");
        }
        _ => {}
    }
    Some(reading)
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
    let code =
        if matches!(problem.status, 400 | 413 | 422) { "invalid_prompt" } else { "server_error" };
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
