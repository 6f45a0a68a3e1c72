//! One part of a reply as an item of a response.

use std::borrow::Cow;

use super::custom_input::whole_input;
use crate::api::json::JsonWriter;
use crate::api::neutral::{
    LoweredKind, LoweredTools, NeutralReply, PartKind, ReplyPart, Stop, Voice,
};

pub(super) struct OutputItem<'a> {
    pub(super) part: &'a ReplyPart,
    pub(super) index: usize,
    pub(super) id: Cow<'a, str>,
    /// Of a call, as the client knows its tool.
    pub(super) name: &'a str,
    namespace: &'a str,
    pub(super) is_custom: bool,
    /// Its arguments are those of a function that stood for a custom tool.
    pub(super) is_wrapped: bool,
    is_search: bool,
    is_cut: bool,
}

/// The names of an item's events and fields.
pub(super) struct ItemNames {
    /// Followed by `.delta` and `.done`.
    pub(super) event: &'static str,
    /// The field that has all of the text.
    pub(super) text: &'static str,
    /// Words have a part inside their item.
    pub(super) inner: Option<InnerNames>,
}

#[derive(Clone, Copy)]
pub(super) struct InnerNames {
    /// Followed by `.added` and `.done`.
    pub(super) event: &'static str,
    pub(super) index: &'static str,
    kind: &'static str,
}

impl<'a> OutputItem<'a> {
    pub(super) fn new(
        reply: &NeutralReply,
        index: usize,
        part: &'a ReplyPart,
        tools: &'a LoweredTools,
    ) -> Self {
        let (call, lowered) = (&part.call, tools.get(&part.call.name));
        let is_wrapped =
            !call.is_custom && lowered.is_some_and(|tool| tool.kind == LoweredKind::Custom);
        let is_search = lowered.is_some_and(|tool| tool.kind == LoweredKind::Search);
        let is_custom = call.is_custom || is_wrapped;
        let prefix = match part.kind {
            PartKind::Words(voice) if voice.is_reasoning() => "rs",
            PartKind::Words(_) | PartKind::Foreign => "msg",
            PartKind::Call if is_custom => "ctc",
            PartKind::Call if is_search => "tsc",
            PartKind::Call => "fc",
        };
        // OpenAI checks an id's prefix against the item's type.
        let has_id = !part.id.is_empty() && !is_wrapped && !is_search;
        let made_up = || format!("{prefix}_{:016x}{index:x}", reply.seed);
        Self {
            part,
            index,
            id: if has_id { part.id.as_str().into() } else { made_up().into() },
            name: lowered.map_or(&call.name, |tool| &tool.name),
            namespace: lowered.and_then(|it| it.namespace.as_ref()).unwrap_or(&call.namespace),
            is_custom,
            is_wrapped,
            is_search,
            is_cut: matches!(reply.stop, Some(Stop::Length | Stop::Filtered))
                && index + 1 == reply.parts.all.len(),
        }
    }

    pub(super) fn names(&self) -> ItemNames {
        let content = |kind| {
            Some(InnerNames { event: "response.content_part", index: "content_index", kind })
        };
        let summary = Some(InnerNames {
            event: "response.reasoning_summary_part",
            index: "summary_index",
            kind: "summary_text",
        });
        let (event, text, inner) = match self.part.kind {
            PartKind::Words(Voice::Text) => {
                ("response.output_text", "text", content("output_text"))
            }
            PartKind::Words(Voice::Refusal) => ("response.refusal", "refusal", content("refusal")),
            PartKind::Words(Voice::Reasoning) => {
                ("response.reasoning_text", "text", content("reasoning_text"))
            }
            PartKind::Words(Voice::Summary) => ("response.reasoning_summary_text", "text", summary),
            _ if self.is_custom => ("response.custom_tool_call_input", "input", None),
            _ => ("response.function_call_arguments", "arguments", None),
        };
        ItemNames { event, text, inner }
    }

    /// Whether it has events for its text, and not only those of the item.
    pub(super) fn has_deltas(&self) -> bool {
        self.part.kind != PartKind::Foreign && !self.is_search
    }

    /// All of its words, arguments or input.
    pub(super) fn text(&self) -> Cow<'a, str> {
        if self.is_wrapped { whole_input(&self.part.text).into() } else { (&self.part.text).into() }
    }

    /// With no text, it is as a stream opens it.
    pub(super) fn write(&self, out: &mut JsonWriter, text: Option<&str>) {
        let status = match text {
            None => "in_progress",
            Some(_) if self.is_cut => "incomplete",
            Some(_) => "completed",
        };
        let open = |out: &mut JsonWriter, kind: &str| {
            out.raw("{").key("type").string(kind).key("id").string(&self.id);
            out.key("status").string(status);
        };
        let list = |out: &mut JsonWriter, key: &str, text: Option<&str>| {
            out.key(key).raw("[");
            text.inspect(|text| self.write_inner(out, text));
            out.raw("]");
        };
        match self.part.kind {
            PartKind::Foreign => {
                out.on_one_line(&self.part.foreign);
                return;
            }
            PartKind::Call if self.is_search => {
                open(out, "tool_search_call");
                out.key("call_id").string(&self.part.call.id).field("execution", r#""client""#);
                out.key("arguments")
                    .on_one_line(text.filter(|_| self.part.has_whole_arguments()).unwrap_or("{}"));
            }
            PartKind::Call => {
                open(out, if self.is_custom { "custom_tool_call" } else { "function_call" });
                out.key("call_id").string(&self.part.call.id).key("name").string(self.name);
                if !self.namespace.is_empty() {
                    out.key("namespace").string(self.namespace);
                }
                out.key(self.names().text).string(text.unwrap_or_default());
            }
            PartKind::Words(voice) if voice.is_reasoning() => {
                open(out, "reasoning");
                list(out, "summary", text.filter(|_| voice == Voice::Summary));
                list(out, "content", text.filter(|it| voice == Voice::Reasoning && !it.is_empty()));
                if text.is_some() && !self.part.seal.is_empty() {
                    out.key("encrypted_content").string(&self.part.seal);
                }
            }
            PartKind::Words(_) => {
                open(out, "message");
                list(out.field("role", r#""assistant""#), "content", text);
            }
        }
        out.raw("}");
    }

    pub(super) fn write_inner(&self, out: &mut JsonWriter, text: &str) {
        let ItemNames { text: key, inner: Some(inner), .. } = self.names() else { return };
        out.raw("{").key("type").string(inner.kind).key(key).string(text);
        if self.part.kind == PartKind::Words(Voice::Text) {
            out.raw(r#","annotations":[],"logprobs":[]"#);
        }
        out.raw("}");
    }

    /// The fields by which an event names the item, and the part inside it.
    pub(super) fn write_place<'w>(&self, out: &'w mut JsonWriter) -> &'w mut JsonWriter {
        out.key("item_id").string(&self.id).field("output_index", self.index);
        self.names().inner.into_iter().fold(out, |out, inner| out.field(inner.index, 0))
    }
}
