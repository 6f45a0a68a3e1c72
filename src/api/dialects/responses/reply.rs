//! Writes a reply as a response.

use std::time::UNIX_EPOCH;

use super::custom_input::CustomInput;
use super::item::OutputItem;
use super::settings;
use crate::api::json::JsonWriter;
use crate::api::neutral::{
    Encoder, LoweredTools, NeutralReply, PartChange, PartKind, ReplyStep, Stop, Stream, Voice,
    Wording, writer,
};
use crate::api::translate::BadReply;
use crate::api::{Api, Json};

struct ResponsesEncoder {
    /// `None` until an engine's own opening gives them, if the request is not at hand.
    settings: Option<String>,
    tools: LoweredTools,
    /// Of the call that is open.
    input: CustomInput,
}

pub(super) fn encoder(_: Api, wording: Wording<'_>) -> Box<dyn Encoder> {
    let settings = wording.request.map(settings::of_request);
    Box::new(ResponsesEncoder { settings, tools: wording.tools, input: CustomInput::default() })
}

impl Encoder for ResponsesEncoder {
    fn step(
        &mut self,
        step: ReplyStep,
        reply: &NeutralReply,
        out: &mut Stream,
    ) -> Result<(), BadReply> {
        let (events, is_whole): (&[&str], _) = match step {
            ReplyStep::Begin => (&["response.created", "response.in_progress"], false),
            ReplyStep::Part(change) => return self.change(change, reply, out),
            ReplyStep::Remark | ReplyStep::Finish => return Ok(()),
            ReplyStep::End if why_incomplete(reply).is_some() => (&["response.incomplete"], true),
            ReplyStep::End => (&["response.completed"], true),
        };
        let size = self.size(reply);
        events.iter().try_for_each(|kind| {
            out.numbered(kind, size, |event| self.write(event.key("response"), reply, is_whole))
        })
    }

    fn whole(&mut self, reply: &NeutralReply) -> Result<Vec<u8>, BadReply> {
        let mut out = writer(self.size(reply));
        self.write(&mut out, reply, true);
        Ok(out.finish()?)
    }

    fn repeats_words(&self) -> bool {
        true
    }

    fn buffered_bytes(&self) -> usize {
        self.settings.as_ref().map_or(0, String::len)
    }
}

impl ResponsesEncoder {
    fn size(&self, reply: &NeutralReply) -> usize {
        self.buffered_bytes() + reply.size()
    }

    fn change(
        &mut self,
        change: PartChange,
        reply: &NeutralReply,
        out: &mut Stream,
    ) -> Result<(), BadReply> {
        let (PartChange::Opened(at) | PartChange::Grown(at, _) | PartChange::Closed(at)) = change;
        let item = OutputItem::new(reply, at, reply.part(at)?, &self.tools);
        match change {
            PartChange::Opened(_) => {
                self.input = CustomInput::default();
                write_item(&item, "added", None, out)?;
                write_inner(&item, "added", "", out)
            }
            PartChange::Grown(..) if item.is_wrapped => {
                write_delta(&item, &self.input.next(&item.part.text), reply, out)
            }
            PartChange::Grown(_, from) => {
                write_delta(&item, item.part.text.get(from..).unwrap_or_default(), reply, out)
            }
            PartChange::Closed(_) => {
                let text = item.text();
                if item.is_wrapped && !self.input.has_begun() {
                    write_delta(&item, &text, reply, out)?;
                }
                write_done(&item, &text, out)?;
                write_inner(&item, "done", &text, out)?;
                write_item(&item, "done", Some(&text), out)
            }
        }
    }

    fn write(&mut self, out: &mut JsonWriter, reply: &NeutralReply, is_whole: bool) {
        let reason = why_incomplete(reply).filter(|_| is_whole);
        let status = match reason {
            _ if !is_whole => "in_progress",
            Some(_) => "incomplete",
            None => "completed",
        };
        out.raw("{").field("id", reply.id("resp_")).field("object", r#""response""#);
        out.field("created_at", reply.created()).key("completed_at");
        match status {
            "completed" => out.value(completed_at(reply)),
            _ => out.raw("null"),
        };
        out.key("status").string(status).field("error", "null").key("incomplete_details");
        match reason {
            Some(reason) => out.raw("{").key("reason").string(reason).raw("}"),
            None => out.raw("null"),
        };
        out.field("model", &reply.model).key("output").raw("[");
        for (index, part) in reply.parts.all.iter().enumerate().filter(|_| is_whole) {
            let item = OutputItem::new(reply, index, part, &self.tools);
            item.write(out.item(), Some(&item.text()));
        }
        match is_whole {
            true => write_usage(out.raw("]").key("usage"), reply),
            false => _ = out.raw("]").field("usage", "null"),
        }
        let opening = Json::checked(reply.given.as_ref().map_or("null", |given| &given.object));
        let settings = self.settings.get_or_insert_with(|| settings::of_response(opening));
        if !settings.is_empty() {
            out.item().raw(settings);
        }
        out.raw("}");
    }
}

fn write_item(
    item: &OutputItem<'_>,
    stage: &str,
    text: Option<&str>,
    out: &mut Stream,
) -> Result<(), BadReply> {
    let size = text.map_or(0, str::len) + item.part.foreign.len() + item.part.seal.len();
    out.numbered(&format!("response.output_item.{stage}"), size, |event| {
        item.write(event.field("output_index", item.index).key("item"), text)
    })
}

fn write_inner(
    item: &OutputItem<'_>,
    stage: &str,
    text: &str,
    out: &mut Stream,
) -> Result<(), BadReply> {
    let Some(inner) = item.names().inner else { return Ok(()) };
    out.numbered(&format!("{}.{stage}", inner.event), text.len(), |event| {
        item.write_inner(item.write_place(event).key("part"), text)
    })
}

fn write_delta(
    item: &OutputItem<'_>,
    text: &str,
    reply: &NeutralReply,
    out: &mut Stream,
) -> Result<(), BadReply> {
    if text.is_empty() || !item.has_deltas() {
        return Ok(());
    }
    let size = text.len() + reply.logprobs.len();
    out.numbered(&format!("{}.delta", item.names().event), size, |event| {
        item.write_place(event).key("delta").string(text);
        if item.part.kind == PartKind::Words(Voice::Text) {
            event.key("logprobs").raw("[").on_one_line(&reply.logprobs).raw("]");
        }
    })
}

fn write_done(item: &OutputItem<'_>, text: &str, out: &mut Stream) -> Result<(), BadReply> {
    if !item.has_deltas() {
        return Ok(());
    }
    let names = item.names();
    out.numbered(&format!("{}.done", names.event), text.len(), |event| {
        item.write_place(event).key(names.text).string(text);
        match item.part.kind {
            PartKind::Words(Voice::Text) => event.field("logprobs", "[]"),
            PartKind::Call if !item.is_custom => event.key("name").string(item.name),
            _ => event,
        };
    })
}

fn why_incomplete(reply: &NeutralReply) -> Option<&'static str> {
    match reply.stop {
        Some(Stop::Length) => Some("max_output_tokens"),
        Some(Stop::Filtered) => Some("content_filter"),
        _ => None,
    }
}

fn completed_at(reply: &NeutralReply) -> u64 {
    let sent_at = reply.sent_at.duration_since(UNIX_EPOCH).unwrap_or_default();
    let created: f64 = reply.created().parse().unwrap_or_default();
    (sent_at.as_secs_f64().max(created) + reply.elapsed.as_secs_f64()) as u64
}

fn write_usage(out: &mut JsonWriter, reply: &NeutralReply) {
    let (prompt, output) = reply.tokens_or_estimate();
    out.raw("{").field("input_tokens", prompt).key("input_tokens_details").raw("{");
    out.field("cached_tokens", reply.cached_tokens().unwrap_or(0));
    out.field("cache_write_tokens", 0).raw("}");
    out.field("output_tokens", output).key("output_tokens_details").raw("{");
    out.field("reasoning_tokens", reply.counts.reasoning_tokens.unwrap_or(0)).raw("}");
    out.field("total_tokens", prompt.saturating_add(output)).raw("}");
}
