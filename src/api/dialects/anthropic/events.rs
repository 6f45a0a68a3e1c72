//! Reads a message, or an event of one.

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::api::Json;
use crate::api::events::{Boundary, Reading, Text, UsageFields, json, nested, parsed};
use crate::api::neutral::{Fragment, ReplyEvent, ReplyIdentity, Stop, Voice};

/// An event, or a whole message.
#[derive(Default, Deserialize)]
#[serde(default)]
struct MessagesPayload<'a> {
    #[serde(borrow, rename = "type")]
    kind: Option<Text<'a>>,
    index: Option<u64>,
    usage: Option<UsageFields>,
    stop_reason: Option<Text<'a>>,
    stop_sequence: Option<&'a RawValue>,
    delta: Option<&'a RawValue>,
    message: Option<&'a RawValue>,
    content_block: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct BlockDelta<'a> {
    #[serde(borrow)]
    text: Option<Text<'a>>,
    thinking: Option<Text<'a>>,
    signature: Option<Text<'a>>,
    partial_json: Option<Text<'a>>,
}

pub(super) fn read<'a>(payload: &'a [u8], reading: &mut Reading<'a>) -> Option<()> {
    let event: MessagesPayload<'_> = parsed(payload)?;
    event.usage.iter().for_each(|usage| reading.count(usage.counts()));
    match event.kind.as_ref().map_or("", |kind| &kind.0) {
        "message_start" => {
            if reading.is_for_own_dialect() {
                let [id, model] = json(event.message).pick(["id", "model"]);
                reading.tell(|| {
                    ReplyEvent::Start(ReplyIdentity { id, model, ..ReplyIdentity::default() })
                });
            }
            let message: MessagesPayload<'_> = nested(event.message).unwrap_or_default();
            message.usage.iter().for_each(|usage| reading.count(usage.counts()));
        }
        "content_block_start" => {
            reading.boundary = Some(Boundary::Opens);
            if reading.is_decoding() {
                read_block(event.index, json(event.content_block), reading);
            }
        }
        "content_block_delta" => {
            read_delta(event.index, nested(event.delta).unwrap_or_default(), reading)
        }
        // vLLM reports an abort as a message with no stop reason.
        "message" => reading.incomplete = Some(event.stop_reason.is_none()),
        "message_delta" => {
            let delta: MessagesPayload<'_> = nested(event.delta).unwrap_or_default();
            reading.incomplete = Some(delta.stop_reason.is_none());
            reading.boundary = Some(Boundary::Closes);
            if let Some(Text(reason)) = delta.stop_reason {
                reading.tell(|| ReplyEvent::Finish(stop(&reason, json(delta.stop_sequence))));
            }
        }
        "message_stop" => reading.end_reply(),
        "ping" => {}
        _ => reading.boundary = Some(Boundary::Closes),
    }
    Some(())
}

fn read_block<'a>(index: Option<u64>, block: Json<'a>, reading: &mut Reading<'a>) {
    let [kind, id, name, input] = block.pick(["type", "id", "name", "input"]);
    reading.tell(|| ReplyEvent::NewPart { id: Json::default() });
    match kind.name().as_deref() {
        Some("text" | "thinking") => {}
        Some("tool_use") => reading.tell(|| {
            let [id, name] = [id, name].map(|it| it.text().unwrap_or_default());
            let arguments = if input.is_set() { input.raw() } else { "" }.into();
            ReplyEvent::Call(Fragment { index, id, name, arguments, ..Fragment::default() })
        }),
        _ if reading.is_for_own_dialect() => {
            reading.tell(|| ReplyEvent::Foreign { index, part: block })
        }
        _ => {}
    }
}

fn read_delta<'a>(index: Option<u64>, delta: BlockDelta<'a>, reading: &mut Reading<'a>) {
    match delta {
        BlockDelta { text: Some(Text(text)), .. } => reading.say(Voice::Text, text),
        BlockDelta { thinking: Some(Text(text)), .. } => reading.say(Voice::Reasoning, text),
        BlockDelta { partial_json: Some(Text(arguments)), .. } => {
            reading.output_bytes += arguments.len();
            reading.tell(|| ReplyEvent::Call(Fragment { index, arguments, ..Fragment::default() }));
        }
        BlockDelta { signature, .. } => {
            reading.boundary = Some(Boundary::Closes);
            if let Some(Text(seal)) = signature.filter(|it| !it.0.is_empty()) {
                reading.tell(|| ReplyEvent::Seal(seal));
            }
        }
    }
}

fn stop(reason: &str, sequence: Json<'_>) -> Stop {
    match reason {
        "max_tokens" | "model_context_window_exceeded" => Stop::Length,
        "refusal" => Stop::Filtered,
        _ => sequence.text().map_or(Stop::Done, |sequence| Stop::Sequence(sequence.into())),
    }
}
