//! Writes a reply as a message.

use crate::api::Api;
use crate::api::json::JsonWriter;
use crate::api::neutral::{
    Encoder, NeutralReply, PartChange, PartKind, ReplyPart, ReplyStep, Stop, Stream, Wording,
    writer,
};
use crate::api::translate::BadReply;

struct MessagesEncoder;

pub(super) fn encoder(_: Api, _: Wording<'_>) -> Box<dyn Encoder> {
    Box::new(MessagesEncoder)
}

impl Encoder for MessagesEncoder {
    fn step(
        &mut self,
        step: ReplyStep,
        reply: &NeutralReply,
        out: &mut Stream,
    ) -> Result<(), BadReply> {
        match step {
            ReplyStep::Begin => out.named("message_start", 0, |event| {
                open_message(event.key("message"), reply);
                event.raw(r#"],"stop_reason":null,"stop_sequence":null"#);
                write_usage(event, reply).raw("}");
            }),
            ReplyStep::Part(change) => write_change(change, reply, out),
            ReplyStep::Remark | ReplyStep::Finish => Ok(()),
            // The counts come after the finish reason, and belong in the same event.
            ReplyStep::End => {
                out.named("message_delta", 0, |event| {
                    write_stop(event.key("delta").raw("{"), reply).raw("}");
                    write_usage(event, reply);
                })?;
                out.named("message_stop", 0, |_| {})
            }
        }
    }

    fn whole(&mut self, reply: &NeutralReply) -> Result<Vec<u8>, BadReply> {
        let mut out = writer(reply.size());
        open_message(&mut out, reply);
        for part in &reply.parts.all {
            if part.kind != PartKind::Call || reply.can_give_as_object(part)? {
                write_block(out.item(), part, true);
            }
        }
        write_usage(write_stop(out.raw("]"), reply), reply).raw("}");
        Ok(out.finish()?)
    }
}

fn write_change(
    change: PartChange,
    reply: &NeutralReply,
    out: &mut Stream,
) -> Result<(), BadReply> {
    let mut delta = |index: usize, kind: &str, key: &str, text: &str| {
        out.named("content_block_delta", text.len(), |event| {
            event.field("index", index).key("delta").raw("{").key("type").string(kind);
            event.key(key).string(text).raw("}");
        })
    };
    match change {
        PartChange::Opened(at) => {
            let part = reply.part(at)?;
            out.named("content_block_start", part.foreign.len(), |event| {
                write_block(event.field("index", at).key("content_block"), part, false)
            })
        }
        PartChange::Grown(at, from) => {
            let part = reply.part(at)?;
            let (kind, key) = match part.kind {
                PartKind::Words(voice) if voice.is_reasoning() => ("thinking_delta", "thinking"),
                PartKind::Words(_) => ("text_delta", "text"),
                PartKind::Call | PartKind::Foreign => ("input_json_delta", "partial_json"),
            };
            delta(at, kind, key, part.text.get(from..).unwrap_or_default())
        }
        PartChange::Closed(at) => {
            let part = reply.part(at)?;
            if part.kind == PartKind::Call {
                reply.can_give_as_object(part)?;
            }
            let seal = &part.seal;
            if !seal.is_empty() {
                delta(at, "signature_delta", "signature", seal)?;
            }
            out.named("content_block_stop", 0, |event| _ = event.field("index", at))
        }
    }
}

/// Up to the inside of its list of blocks.
fn open_message(out: &mut JsonWriter, reply: &NeutralReply) {
    out.raw("{").field("id", reply.id("msg_")).raw(r#","type":"message","role":"assistant""#);
    out.field("model", &reply.model).key("content").raw("[");
}

/// One that is not whole is as a stream opens it.
fn write_block(out: &mut JsonWriter, part: &ReplyPart, is_whole: bool) {
    let (text, seal) = if is_whole { (&*part.text, &*part.seal) } else { ("", "") };
    match part.kind {
        PartKind::Words(voice) if voice.is_reasoning() => {
            out.raw(r#"{"type":"thinking""#).key("thinking").string(text);
            out.key("signature").string(seal).raw("}")
        }
        PartKind::Words(_) => out.raw(r#"{"type":"text""#).key("text").string(text).raw("}"),
        PartKind::Call => {
            out.raw(r#"{"type":"tool_use""#).key("id").string(&part.call.id);
            out.key("name").string(&part.call.name);
            out.field("input", if is_whole { text } else { "{}" }).raw("}")
        }
        PartKind::Foreign => out.on_one_line(&part.foreign),
    };
}

fn write_stop<'w>(out: &'w mut JsonWriter, reply: &NeutralReply) -> &'w mut JsonWriter {
    let (reason, sequence) = match &reply.stop {
        Some(Stop::Length) => ("max_tokens", None),
        Some(Stop::Filtered) => ("refusal", None),
        _ if reply.parts.has_calls() => ("tool_use", None),
        Some(Stop::Sequence(sequence)) => ("stop_sequence", Some(sequence)),
        _ => ("end_turn", None),
    };
    out.key("stop_reason").string(reason).key("stop_sequence");
    match sequence {
        Some(sequence) => out.string(sequence),
        None => out.raw("null"),
    }
}

/// `input_tokens` leaves out what came from the cache.
fn write_usage<'w>(out: &'w mut JsonWriter, reply: &NeutralReply) -> &'w mut JsonWriter {
    let ((prompt, output), cached) = (reply.tokens_or_estimate(), reply.cached_tokens());
    out.key("usage").raw("{").field("input_tokens", prompt - cached.unwrap_or(0));
    out.field_if_some("cache_creation_input_tokens", cached.map(|_| 0));
    out.field_if_some("cache_read_input_tokens", cached).field("output_tokens", output).raw("}")
}
