//! Reads a response, or an event of one.

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::api::events::{Boundary, Reading, Text, UsageFields, json, nested, parsed};
use crate::api::neutral::{Fragment, ReplyEvent, ReplyIdentity, Stop, Voice};
use crate::api::{EngineError, Json};

/// An event, or a whole response.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ResponsesPayload<'a> {
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    #[serde(rename = "type")]
    kind: Option<Text<'a>>,
    sequence_number: Option<u64>,
    output_index: Option<u64>,
    summary_index: Option<u64>,
    status: Option<Text<'a>>,
    incomplete_details: Option<&'a RawValue>,
    background: Option<bool>,
    usage: Option<UsageFields>,
    delta: Option<&'a RawValue>,
    logprobs: Option<&'a RawValue>,
    item: Option<&'a RawValue>,
    output: Option<&'a RawValue>,
    response: Option<&'a RawValue>,
}

pub(super) fn read<'a>(payload: &'a [u8], reading: &mut Reading<'a>) -> Option<()> {
    let event: ResponsesPayload<'_> = parsed(payload)?;
    let inner = nested::<ResponsesPayload<'_>>(event.response);
    let response = inner.as_ref().unwrap_or(&event);
    let usage = response.usage.as_ref().or(event.usage.as_ref());
    let (kind, status) = (text(&event.kind), text(&response.status));
    if reading.is_for_own_dialect() && matches!(kind, "" | "response.created") {
        let object =
            event.response.map_or_else(|| Json::checked_body(payload), |it| json(Some(it)));
        let [id, created, model] = object.pick(["id", "created_at", "model"]);
        reading.tell(|| ReplyEvent::Start(ReplyIdentity { id, created, model, object }));
    }
    usage.into_iter().for_each(|usage| reading.count(usage.counts()));
    reading.response_id = nested(response.id);
    reading.sequence_number = event.sequence_number;
    // Only a background response can be cancelled by its client. Any other was aborted.
    if matches!(status, "cancelled" | "failed") && response.background != Some(true) {
        reading.error = Some(EngineError::broken(format!("the reply ended as `{status}`")));
    }
    match kind.strip_prefix("response.").unwrap_or(kind) {
        "completed" | "incomplete" | "cancelled" => {
            reading.tell(|| ReplyEvent::Finish(stop(response)));
            reading.end_reply();
        }
        "failed" => {
            reading.error = Some(EngineError::in_band(json(event.response).raw().as_bytes()))
        }
        "output_item.added" => {
            reading.boundary = Some(Boundary::Opens);
            read_item(json(event.item), event.output_index, ItemSource::Added, reading);
        }
        "output_item.done" => {
            reading.boundary = Some(Boundary::Closes);
            read_item(json(event.item), event.output_index, ItemSource::Done, reading);
        }
        "reasoning_summary_part.added" if event.summary_index > Some(0) => {
            reading.tell(|| ReplyEvent::Words(Voice::Summary, BLANK_LINE.into()))
        }
        "" => {
            if event.background == Some(false) && !status.is_empty() {
                reading.incomplete = Some(status == "in_progress");
            }
            if reading.is_decoding() && matches!(status, "completed" | "incomplete") {
                json(event.output)
                    .items()
                    .for_each(|it| read_item(it, None, ItemSource::Whole, reading));
                reading.tell(|| ReplyEvent::Finish(stop(response)));
            }
        }
        "created" | "in_progress" | "queued" | "keepalive" => {}
        kind if kind.ends_with("_part.added") => {}
        kind => match kind.strip_suffix(".delta") {
            Some(subject) => read_delta(subject, &event, reading),
            None => reading.boundary = Some(Boundary::Closes),
        },
    }
    Some(())
}

/// Between two parts of a summary.
const BLANK_LINE: &str = "\n\n";

/// Where an item was met.
#[derive(Clone, Copy, PartialEq)]
enum ItemSource {
    Added,
    Done,
    /// In a reply that is not streamed.
    Whole,
}

fn text<'t>(text: &'t Option<Text<'_>>) -> &'t str {
    text.as_ref().map_or("", |text| &text.0)
}

fn read_delta<'a>(subject: &str, event: &ResponsesPayload<'a>, reading: &mut Reading<'a>) {
    let Some(Text(delta)) = nested(event.delta) else { return };
    if event.logprobs.is_some() {
        reading.tell(|| ReplyEvent::Logprobs(json(event.logprobs)));
    }
    match subject {
        "output_text" => reading.say(Voice::Text, delta),
        "refusal" => reading.say(Voice::Refusal, delta),
        "reasoning_summary_text" => reading.say(Voice::Summary, delta),
        _ if subject.starts_with("reasoning") => reading.say(Voice::Reasoning, delta),
        _ => {
            reading.output_bytes += delta.len();
            if matches!(subject, "function_call_arguments" | "custom_tool_call_input") {
                let (index, arguments) = (event.output_index, delta);
                reading.tell(|| {
                    ReplyEvent::Call(Fragment { index, arguments, ..Fragment::default() })
                });
            }
        }
    }
}

fn read_item<'a>(item: Json<'a>, index: Option<u64>, seen: ItemSource, reading: &mut Reading<'a>) {
    if !reading.is_decoding() {
        return;
    }
    let [kind, id, seal] = item.pick(["type", "id", "encrypted_content"]);
    if seen != ItemSource::Done {
        let id = if reading.is_for_own_dialect() { id } else { Json::default() };
        reading.tell(|| ReplyEvent::NewPart { id });
    }
    match &*kind.name().unwrap_or_default() {
        "message" | "reasoning" => {
            if seen == ItemSource::Whole {
                read_words(item, reading);
            }
            if let Some(seal) = seal.text().filter(|it| seen != ItemSource::Added && !it.is_empty())
            {
                reading.tell(|| ReplyEvent::Seal(seal));
            }
        }
        kind @ ("function_call" | "custom_tool_call") => {
            let is_custom = kind == "custom_tool_call";
            let keys =
                ["call_id", "name", "namespace", if is_custom { "input" } else { "arguments" }];
            let [id, name, namespace, all] =
                item.pick(keys).map(|it| it.text().unwrap_or_default());
            let arguments = if seen == ItemSource::Added { "".into() } else { all };
            let is_repeat = seen == ItemSource::Done;
            let call = Fragment { index, id, name, namespace, arguments, is_custom, is_repeat };
            reading.tell(|| ReplyEvent::Call(call));
        }
        _ if seen != ItemSource::Added && reading.is_for_own_dialect() => {
            reading.tell(|| ReplyEvent::Foreign { index, part: item })
        }
        _ => {}
    }
}

fn read_words<'a>(item: Json<'a>, reading: &mut Reading<'a>) {
    let [summary, content] = item.pick(["summary", "content"]);
    for (number, part) in summary.items().enumerate() {
        reading.say(Voice::Summary, if number > 0 { BLANK_LINE } else { "" }.into());
        reading.say(Voice::Summary, part.get("text").text().unwrap_or_default());
    }
    for [kind, text, refusal] in content.items().map(|it| it.pick(["type", "text", "refusal"])) {
        let voice = if kind.is("reasoning_text") { Voice::Reasoning } else { Voice::Text };
        reading.say(voice, text.text().unwrap_or_default());
        reading.say(Voice::Refusal, refusal.text().unwrap_or_default());
    }
}

fn stop(response: &ResponsesPayload<'_>) -> Stop {
    match text(&response.status) {
        _ if json(response.incomplete_details).get("reason").is("content_filter") => Stop::Filtered,
        "incomplete" => Stop::Length,
        _ => Stop::Done,
    }
}
