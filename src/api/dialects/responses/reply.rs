//! Writes a reply as a response.

use std::time::UNIX_EPOCH;

use super::custom_input::CustomInput;
use super::item::Item;
use super::settings;
use crate::api::json::Writer;
use crate::api::neutral::{
    Change, Encoder, LoweredTools, PartKind, Reply, Step, Stop, Stream, Voice, Wording, writer,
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
    fn step(&mut self, step: Step, reply: &Reply, out: &mut Stream) -> Result<(), BadReply> {
        let (events, is_whole): (&[&str], _) = match step {
            Step::Begin => (&["response.created", "response.in_progress"], false),
            Step::Part(change) => return self.change(change, reply, out),
            Step::Remark | Step::Finish => return Ok(()),
            Step::End if why_incomplete(reply).is_some() => (&["response.incomplete"], true),
            Step::End => (&["response.completed"], true),
        };
        let size = self.size(reply);
        events.iter().try_for_each(|kind| {
            out.numbered(kind, size, |event| self.write(event.key("response"), reply, is_whole))
        })
    }

    fn whole(&mut self, reply: &Reply) -> Result<Vec<u8>, BadReply> {
        let mut out = writer(self.size(reply));
        self.write(&mut out, reply, true);
        Ok(out.finish()?)
    }

    fn repeats_words(&self) -> bool {
        true
    }

    fn held_bytes(&self) -> usize {
        self.settings.as_ref().map_or(0, String::len)
    }
}

impl ResponsesEncoder {
    fn size(&self, reply: &Reply) -> usize {
        self.held_bytes() + reply.size()
    }

    fn change(&mut self, change: Change, reply: &Reply, out: &mut Stream) -> Result<(), BadReply> {
        let (Change::Opened(at) | Change::Grown(at, _) | Change::Closed(at)) = change;
        let item = Item::new(reply, at, reply.part(at)?, &self.tools);
        match change {
            Change::Opened(_) => {
                self.input = CustomInput::default();
                write_item(&item, "added", None, out)?;
                write_inner(&item, "added", "", out)
            }
            Change::Grown(..) if item.is_wrapped => {
                write_delta(&item, &self.input.next(&item.part.text), reply, out)
            }
            Change::Grown(_, from) => {
                write_delta(&item, item.part.text.get(from..).unwrap_or_default(), reply, out)
            }
            Change::Closed(_) => {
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

    fn write(&mut self, out: &mut Writer, reply: &Reply, is_whole: bool) {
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
            let item = Item::new(reply, index, part, &self.tools);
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
    item: &Item<'_>,
    stage: &str,
    text: Option<&str>,
    out: &mut Stream,
) -> Result<(), BadReply> {
    let size = text.map_or(0, str::len) + item.part.foreign.len() + item.part.seal.len();
    out.numbered(&format!("response.output_item.{stage}"), size, |event| {
        item.write(event.field("output_index", item.index).key("item"), text)
    })
}

fn write_inner(item: &Item<'_>, stage: &str, text: &str, out: &mut Stream) -> Result<(), BadReply> {
    let Some(inner) = item.names().inner else { return Ok(()) };
    out.numbered(&format!("{}.{stage}", inner.event), text.len(), |event| {
        item.write_inner(item.write_place(event).key("part"), text)
    })
}

fn write_delta(
    item: &Item<'_>,
    text: &str,
    reply: &Reply,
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

fn write_done(item: &Item<'_>, text: &str, out: &mut Stream) -> Result<(), BadReply> {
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

fn why_incomplete(reply: &Reply) -> Option<&'static str> {
    match reply.stop {
        Some(Stop::Length) => Some("max_output_tokens"),
        Some(Stop::Filtered) => Some("content_filter"),
        _ => None,
    }
}

fn completed_at(reply: &Reply) -> u64 {
    let sent_at = reply.sent_at.duration_since(UNIX_EPOCH).unwrap_or_default();
    let created: f64 = reply.created().parse().unwrap_or_default();
    (sent_at.as_secs_f64().max(created) + reply.elapsed.as_secs_f64()) as u64
}

fn write_usage(out: &mut Writer, reply: &Reply) {
    let (prompt, output) = reply.tokens_or_estimate();
    out.raw("{").field("input_tokens", prompt).key("input_tokens_details").raw("{");
    out.field("cached_tokens", reply.cached_tokens().unwrap_or(0));
    out.field("cache_write_tokens", 0).raw("}");
    out.field("output_tokens", output).key("output_tokens_details").raw("{");
    out.field("reasoning_tokens", reply.counts.reasoning_tokens.unwrap_or(0)).raw("}");
    out.field("total_tokens", prompt.saturating_add(output)).raw("}");
}
