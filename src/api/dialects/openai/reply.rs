//! Writes a reply as a chat or a completion.

use super::DONE;
use crate::api::Api;
use crate::api::json::JsonWriter;
use crate::api::neutral::{
    Encoder, FieldParent, NeutralReply, PartChange, PartKind, ReplyPart, ReplyStep, Stop, Stream,
    Voice, Wording, writer,
};
use crate::api::translate::BadReply;

struct OpenAiEncoder {
    is_chat: bool,
    wants_usage: bool,
    has_sent_role: bool,
}

pub(super) fn encoder(api: Api, wording: Wording<'_>) -> Box<dyn Encoder> {
    let (is_chat, wants_usage) = (api == Api::Chat, wording.wants_usage);
    Box::new(OpenAiEncoder { is_chat, wants_usage, has_sent_role: false })
}

impl Encoder for OpenAiEncoder {
    fn step(
        &mut self,
        step: ReplyStep,
        reply: &NeutralReply,
        out: &mut Stream,
    ) -> Result<(), BadReply> {
        let (part, text) = match step {
            ReplyStep::Begin | ReplyStep::Part(PartChange::Closed(_)) => return Ok(()),
            ReplyStep::Part(PartChange::Opened(at)) if reply.part(at)?.kind != PartKind::Call => {
                return Ok(());
            }
            ReplyStep::Part(PartChange::Opened(at)) => (Some(reply.part(at)?), None),
            ReplyStep::Part(PartChange::Grown(at, from)) => {
                let part = reply.part(at)?;
                (Some(part), part.text.get(from..))
            }
            ReplyStep::Remark | ReplyStep::Finish => (None, None),
            ReplyStep::End => return self.end(reply, out),
        };
        let mut event = writer(text.map_or(0, str::len) + reply.remarks_size());
        self.open(event.raw("data: "), reply, "chat.completion.chunk");
        reply.write_asides(FieldParent::Event, &mut event).key("choices").raw(r#"[{"index":0"#);
        if self.is_chat {
            event.key("delta").raw("{");
            if !std::mem::replace(&mut self.has_sent_role, true) {
                event.field("role", r#""assistant""#);
            }
            part.inspect(|part| write_delta(&mut event, part, text));
            reply.write_asides(FieldParent::Message, &mut event).raw("}");
        } else {
            event.key("text").string(text.unwrap_or_default());
        }
        close_choice(&mut event, reply, step == ReplyStep::Finish).raw("}\n\n");
        out.push(event)
    }

    fn whole(&mut self, reply: &NeutralReply) -> Result<Vec<u8>, BadReply> {
        let mut out = writer(reply.size());
        self.open(&mut out, reply, "chat.completion").key("choices").raw(r#"[{"index":0"#);
        let text = reply.words(|voice| voice == Voice::Text);
        if self.is_chat {
            out.key("message").raw(r#"{"role":"assistant""#).key("content").string(&text);
            for voice in [Voice::Reasoning, Voice::Refusal] {
                let words = reply.words(|it| it == voice);
                if !words.is_empty() {
                    write_words(&mut out, voice, &words);
                }
            }
            if reply.parts.has_calls() {
                out.key("tool_calls").raw("[");
                reply.calls().for_each(|call| write_call(out.item(), call, &call.text));
                out.raw("]");
            }
            out.raw("}");
        } else {
            out.key("text").string(&text);
        }
        write_usage(close_choice(&mut out, reply, true), reply).raw("}");
        Ok(out.finish()?)
    }
}

impl OpenAiEncoder {
    fn open<'w>(
        &self,
        out: &'w mut JsonWriter,
        reply: &NeutralReply,
        chat_object: &str,
    ) -> &'w mut JsonWriter {
        let (prefix, object) =
            if self.is_chat { ("chatcmpl-", chat_object) } else { ("cmpl-", "text_completion") };
        out.raw("{").field("id", reply.id(prefix)).key("object").string(object);
        out.field("created", reply.created()).field("model", &reply.model)
    }

    fn end(&self, reply: &NeutralReply, out: &mut Stream) -> Result<(), BadReply> {
        let mut events = writer(0);
        if self.wants_usage && reply.counts.usage.output_tokens.is_some() {
            self.open(events.raw("data: "), reply, "chat.completion.chunk").field("choices", "[]");
            write_usage(&mut events, reply).raw("}\n\n");
        }
        events.raw(DONE);
        out.push(events)
    }
}

/// With no text, it opens a call.
fn write_delta(out: &mut JsonWriter, part: &ReplyPart, text: Option<&str>) {
    match (part.kind, text) {
        (PartKind::Words(voice), Some(text)) => write_words(out, voice, text),
        (PartKind::Call, Some(text)) => {
            out.key("tool_calls").raw("[{").field("index", part.call.number);
            out.key("function").raw("{").key("arguments").string(text).raw("}}]");
        }
        (PartKind::Call, None) => {
            write_call(out.key("tool_calls").raw("["), part, "");
            out.raw("]");
        }
        _ => {}
    }
}

fn write_words(out: &mut JsonWriter, voice: Voice, words: &str) {
    match voice {
        Voice::Text => out.key("content").string(words),
        Voice::Refusal => out.key("refusal").string(words),
        // Engines disagree on the name, and a client knows its own engine's.
        _ => out.key("reasoning").string(words).key("reasoning_content").string(words),
    };
}

fn write_call(out: &mut JsonWriter, ReplyPart { call, .. }: &ReplyPart, arguments: &str) {
    out.raw("{").field("index", call.number).key("id").string(&call.id);
    out.raw(r#","type":"function","function":{"#).key("name").string(&call.name);
    out.key("arguments").string(arguments).raw("}}");
}

fn close_choice<'w>(
    out: &'w mut JsonWriter,
    reply: &NeutralReply,
    is_last: bool,
) -> &'w mut JsonWriter {
    if !reply.logprobs.is_empty() {
        out.key("logprobs").raw(r#"{"content":["#).on_one_line(&reply.logprobs).raw("]}");
    }
    let reason = match reply.stop {
        _ if !is_last => "null",
        Some(Stop::Length) => r#""length""#,
        Some(Stop::Filtered) => r#""content_filter""#,
        _ if reply.parts.has_calls() => r#""tool_calls""#,
        _ => r#""stop""#,
    };
    reply.write_asides(FieldParent::Choice, out).field("finish_reason", reason).raw("}]")
}

fn write_usage<'w>(out: &'w mut JsonWriter, reply: &NeutralReply) -> &'w mut JsonWriter {
    let (prompt, output) = reply.tokens();
    if reply.counts.usage.output_tokens.is_none() {
        return out;
    }
    out.key("usage").raw("{").field("prompt_tokens", prompt).field("completion_tokens", output);
    out.field("total_tokens", prompt.saturating_add(output));
    if let Some(cached) = reply.cached_tokens() {
        out.key("prompt_tokens_details").raw("{").field("cached_tokens", cached).raw("}");
    }
    if let Some(tokens) = reply.counts.reasoning_tokens {
        out.key("completion_tokens_details").raw("{").field("reasoning_tokens", tokens).raw("}");
    }
    out.raw("}")
}
