//! Writes a reply as Ollama's chat or generation.

use std::time::SystemTime;

use crate::api::json::JsonWriter;
use crate::api::neutral::{
    Encoder, NeutralReply, PartChange, PartKind, ReplyPart, ReplyStep, Stop, Stream, Wording,
    writer,
};
use crate::api::translate::BadReply;
use crate::api::{Api, Json};
use crate::model::Tokens;

struct OllamaEncoder {
    is_chat: bool,
}

/// What one line, or a whole reply, says.
#[derive(Default)]
struct LineContent<'a> {
    text: &'a str,
    thinking: &'a str,
    calls: &'a [&'a ReplyPart],
}

pub(super) fn encoder(api: Api, _: Wording<'_>) -> Box<dyn Encoder> {
    Box::new(OllamaEncoder { is_chat: api == Api::OllamaChat })
}

impl Encoder for OllamaEncoder {
    fn step(
        &mut self,
        step: ReplyStep,
        reply: &NeutralReply,
        out: &mut Stream,
    ) -> Result<(), BadReply> {
        let mut line = match step {
            ReplyStep::Part(PartChange::Grown(at, from)) => {
                let part = reply.part(at)?;
                let text = part.text.get(from..).unwrap_or_default();
                match part.kind {
                    PartKind::Words(voice) if voice.is_reasoning() => {
                        self.begin(reply, LineContent { thinking: text, ..LineContent::default() })
                    }
                    PartKind::Words(_) => {
                        self.begin(reply, LineContent { text, ..LineContent::default() })
                    }
                    PartKind::Call | PartKind::Foreign => return Ok(()),
                }
            }
            // A call is sent once, whole.
            ReplyStep::Part(PartChange::Closed(at)) => {
                let part = reply.part(at)?;
                if part.kind != PartKind::Call || !reply.can_give_as_object(part)? {
                    return Ok(());
                }
                self.begin(reply, LineContent { calls: &[part], ..LineContent::default() })
            }
            ReplyStep::Remark | ReplyStep::End => self.begin(reply, LineContent::default()),
            ReplyStep::Begin | ReplyStep::Part(PartChange::Opened(_)) | ReplyStep::Finish => {
                return Ok(());
            }
        };
        match step {
            ReplyStep::End => close(&mut line, reply).raw("\n"),
            _ => line.field("done", false).raw("}\n"),
        };
        out.push(line)
    }

    fn whole(&mut self, reply: &NeutralReply) -> Result<Vec<u8>, BadReply> {
        let mut calls = Vec::new();
        for call in reply.calls() {
            calls.extend(reply.can_give_as_object(call)?.then_some(call));
        }
        let text = &reply.words(|voice| !voice.is_reasoning());
        let thinking = &reply.words(|voice| voice.is_reasoning());
        let mut out = self.begin(reply, LineContent { text, thinking, calls: &calls });
        close(&mut out, reply);
        Ok(out.finish()?)
    }
}

impl OllamaEncoder {
    /// Writes all of a line but its closing fields.
    fn begin(
        &self,
        reply: &NeutralReply,
        LineContent { text, thinking, calls }: LineContent<'_>,
    ) -> JsonWriter {
        let arguments: usize = calls.iter().map(|call| call.text.len()).sum();
        let mut out = writer(text.len() + thinking.len() + arguments + reply.remarks_size());
        let at = humantime::format_rfc3339_nanos(began(reply) + reply.elapsed);
        out.raw("{").field("model", &reply.model).field("created_at", format_args!("\"{at}\""));
        match self.is_chat {
            true => out.raw(r#","message":{"role":"assistant","content":"#),
            false => out.raw(r#","response":"#),
        };
        out.string(text);
        if !thinking.is_empty() {
            out.key("thinking").string(thinking);
        }
        if !calls.is_empty() {
            out.key("tool_calls").raw("[");
            for ReplyPart { call, text, .. } in calls {
                out.item().raw("{").key("id").string(&call.id).key("function").raw("{");
                out.field("index", call.number).key("name").string(&call.name);
                out.key("arguments").on_one_line(text).raw("}}");
            }
            out.raw("]");
        }
        if self.is_chat {
            out.raw("}");
        }
        if !reply.logprobs.is_empty() {
            out.key("logprobs").raw("[").on_one_line(&reply.logprobs).raw("]");
        }
        out
    }
}

/// A reply that is resumed takes its time from the line that the client has.
fn began(reply: &NeutralReply) -> SystemTime {
    // The parser takes nothing but UTC, and a formatter fails after the year 9999.
    let given = reply.given.as_ref().map(|given| Json::checked(&given.created).escaped());
    let given = given.filter(|time| time.starts_with('2'));
    given.and_then(|time| humantime::parse_rfc3339(time).ok()).unwrap_or(reply.sent_at)
}

/// The closing fields. What the engine did not say and the gateway could not measure is left out.
fn close<'w>(out: &'w mut JsonWriter, reply: &NeutralReply) -> &'w mut JsonWriter {
    let (usage, first_output) = (reply.counts.usage, reply.first_output);
    let prompt_time = reply.timings.prompt.or(first_output);
    let output_time =
        reply.timings.output.or(first_output.map(|first| reply.elapsed.saturating_sub(first)));
    let reason = if reply.stop == Some(Stop::Length) { "length" } else { "stop" };
    out.field("done", true).key("done_reason").string(reason);
    out.field("total_duration", reply.elapsed.as_nanos())
        .field_if_some("load_duration", usage.load_ms.map(|it| it.as_duration().as_nanos()))
        .field_if_some("prompt_eval_count", usage.prompt_tokens.map(Tokens::whole))
        .field_if_some("prompt_eval_duration", prompt_time.map(|time| time.as_nanos()))
        .field_if_some("eval_count", usage.output_tokens.map(Tokens::whole))
        .field_if_some("eval_duration", output_time.map(|time| time.as_nanos()))
        .raw("}")
}
