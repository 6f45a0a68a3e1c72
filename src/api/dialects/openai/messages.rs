//! A chat's messages, from and to neutral items.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;

use crate::api::Need;
use crate::api::json::{Json, JsonWalk, JsonWriter, Span, TooMany};
use crate::api::neutral::{
    Arguments, BLANK_LINE, Content, Image, Item, Part, Reasoning, Role, ToolCall, ToolName,
    ToolResult, tool_reference, write_joined,
};
use crate::api::repair::write_content;
use crate::api::translate::{Destination, Untranslatable};

/// A tool message takes text alone, so its images go in a user message after the results.
const IMAGE_FOLLOWS: &str = "(The image follows.)";
const REASONING_KEYS: [&str; 2] = ["reasoning", "reasoning_content"];

pub(super) fn read_message<'a>(walk: &mut JsonWalk<'a>) -> Result<Item<'a>, TooMany> {
    let (mut parts, mut calls) = (Vec::new(), Vec::new());
    let names = ["role", "tool_call_id", REASONING_KEYS[0], REASONING_KEYS[1]];
    let (raw, [role, call_id, thoughts @ ..]) = walk.object(names, |walk, name| {
        match name {
            "content" => parts = Part::read_all(walk, |walk| Ok(read_part(walk)))?,
            "tool_calls" => calls = walk.list(|walk| Ok(read_call(walk)))?,
            _ => {}
        }
        Ok(())
    })?;
    let role = role.name().unwrap_or_default();
    if matches!(&*role, "tool" | "function") {
        let call_id = call_id.raw().into();
        let result = ToolResult { call_id, parts, is_error: false, is_of_function: true };
        return Ok(Item::new(Role::User, vec![Content::Result(result).into()], raw));
    }
    let role = Role::named(&role);
    if role == Role::Assistant {
        if let Some(thought) = thoughts.into_iter().find(|thought| thought.is_string()) {
            parts.insert(0, Content::Reasoning(Reasoning::plain(thought.escaped())).into());
        }
        parts.append(&mut calls);
    }
    Ok(Item::new(role, parts, raw))
}

/// Only text is ever taken out of a chat.
fn read_part<'a>(walk: &mut JsonWalk<'a>) -> Part<'a> {
    let (raw, [kind, text]) = walk.pick(["type", "text"]);
    let is_text = text.is_string();
    Part::new(if is_text { Content::Text(text.escaped()) } else { Content::Other(kind) }, raw)
}

fn read_call<'a>(walk: &mut JsonWalk<'a>) -> Part<'a> {
    let (raw, [id, function]) = walk.pick(["id", "function"]);
    let [name, arguments] = function.pick(["name", "arguments"]);
    Part::new(Content::call(id.raw().into(), ToolName::of(name), Arguments::Json(arguments)), raw)
}

/// A chat's own message that a repair has changed. The assistant's keeps its words.
pub(super) fn write_repaired(out: &mut JsonWriter, item: &Item<'_>) {
    if let Some(result) = item.results().next() {
        out.open_without(item.raw, &["tool_call_id", "content"]);
        out.field_if_some("tool_call_id", Some(&result.call_id).filter(|id| *id != "null"));
        write_content(out.key("content"), &result.parts, "text", |_, _| {});
    } else if item.role == Role::Assistant {
        let lost: &[_] = if item.reasonings().next().is_none() { &REASONING_KEYS } else { &[] };
        let rewritten: &[_] = if item.has_calls() { &["tool_calls"] } else { &[] };
        out.open_without(item.raw, &[lost, rewritten].concat());
        if item.has_calls() {
            out.key("tool_calls").raw("[");
            for part in &item.parts {
                if let Content::Call(call) = &part.content {
                    let id = Some(&call.id).filter(|id| *id != "null");
                    out.item().open_without(part.raw, &["id"]).field_if_some("id", id).raw("}");
                }
            }
            out.raw("]");
        }
    } else {
        out.open_without(item.raw, &["role", "content"]);
        out.key("role").string(&item.role_name().unwrap_or_default());
        write_content(out.key("content"), &item.parts, "text", |_, _| {});
    }
    out.raw("}");
}

/// Writes the items of another API into a list of messages.
pub(super) struct MessageWriter<'w> {
    out: &'w mut JsonWriter,
    reasoning_field: &'static str,
    alternates_roles: bool,
    /// Where the last message's content lies, if the model could go on with it.
    pub(super) open_content: Option<Span>,
}

impl<'w> MessageWriter<'w> {
    pub(super) fn new(out: &'w mut JsonWriter, to: &Destination<'_>) -> Self {
        let (reasoning_field, alternates_roles) =
            (to.quirks().reasoning_field, to.needs.has(Need::AlternatingRoles));
        Self { out, reasoning_field, alternates_roles, open_content: None }
    }

    /// The assistant's items become one message, and nothing stands between that and its results.
    pub(super) fn write_turn(&mut self, turn: &[Item<'_>]) -> Result<(), Untranslatable> {
        let is_said = |item: &&Item<'_>| item.role == Role::Assistant;
        if turn.iter().any(|item| is_said(&item)) {
            self.write_message("assistant", turn.iter().filter(is_said))?;
        }
        let results = || turn.iter().flat_map(Item::results);
        results().try_for_each(|result| self.write_result(result))?;
        let shown = results().flat_map(|result| &result.parts).flat_map(Part::leaves);
        let mut images = shown.filter_map(image).peekable();
        if images.peek().is_some() {
            if self.alternates_roles {
                self.out
                    .item()
                    .raw(r#"{"role":"assistant","content":"#)
                    .string(IMAGE_FOLLOWS)
                    .raw("}");
            }
            self.out.item().raw(r#"{"role":"user","content":["#);
            images.for_each(|image| write_image(self.out, image));
            self.out.raw("]}");
        }
        for item in turn.iter().filter(|item| !is_said(item)) {
            if item.has_results() && !item.parts.iter().any(is_content) {
                continue;
            }
            // Many templates know no `developer`.
            let role = if item.role.instructs() { Some("system".into()) } else { item.role_name() };
            let role = role.ok_or_else(|| match item.parts.first().map(|part| &part.content) {
                Some(Content::Other(kind)) => Untranslatable::not_in_chat(*kind),
                _ => Untranslatable::NoRole,
            })?;
            self.write_message(&role, std::iter::once(item))?;
        }
        Ok(())
    }

    fn write_message<'i, 'a: 'i>(
        &mut self,
        role: &str,
        items: impl Iterator<Item = &'i Item<'a>> + Clone,
    ) -> Result<(), Untranslatable> {
        let out = self.out.item().raw(r#"{"role":"#).string(role).key("content");
        let start = out.position();
        let parts = |item: &'i Item<'a>| {
            item.parts.iter().filter(|part| is_content(part)).flat_map(Part::leaves)
        };
        if items.clone().flat_map(parts).any(|part| image(part).is_some()) {
            write_parts(out, items.clone().flat_map(parts))?;
        } else {
            let mut text = Paragraphs::open(out);
            for item in items.clone() {
                text.end_paragraph();
                for part in parts(item) {
                    text.add_part(part)?;
                    // The blocks of one reply were cut from one text.
                    if item.role != Role::Assistant {
                        text.end_paragraph();
                    }
                }
            }
            text.close();
        }
        let content = start..out.position();
        let thoughts = items.clone().flat_map(Item::reasonings).flat_map(|it| &it.texts);
        let mut thoughts = thoughts.copied().filter(|text| !text.is_empty()).peekable();
        if thoughts.peek().is_some() {
            write_joined(out.key(self.reasoning_field), thoughts);
        }
        let is_finished = items.clone().last().is_none_or(|last| last.is_finished);
        let has_calls = items.clone().any(Item::has_calls);
        if has_calls {
            out.key("tool_calls").raw("[");
            items.flat_map(Item::calls).for_each(|call| write_call(out.item(), call));
            out.raw("]");
        }
        out.raw("}");
        self.open_content = (role == "assistant" && !has_calls && !is_finished).then_some(content);
        Ok(())
    }

    fn write_result(&mut self, result: &ToolResult<'_>) -> Result<(), Untranslatable> {
        let mut text = Paragraphs::open(self.out.item().raw(r#"{"role":"tool","content":"#));
        if result.is_error {
            text.add("Error: ");
        }
        for part in result.parts.iter().flat_map(Part::leaves) {
            text.add_part(part)?;
            text.end_paragraph();
        }
        text.close();
        self.out.key("tool_call_id").raw(&result.call_id).raw("}");
        self.open_content = None;
        Ok(())
    }
}

fn is_content(part: &Part<'_>) -> bool {
    !matches!(part.content, Content::Reasoning(_) | Content::Call(_) | Content::Result(_))
}

fn image<'a>(part: &Part<'a>) -> Option<Image<'a>> {
    match part.content {
        Content::Image(image) => Some(image),
        _ => None,
    }
}

fn write_call(out: &mut JsonWriter, call: &ToolCall<'_>) {
    out.raw(r#"{"id":"#).raw(&call.id).raw(r#","type":"function","function":{"name":"#);
    call.arguments.write(out.string(&call.tool.name).key("arguments")).raw("}}");
}

fn write_parts<'p, 'a: 'p>(
    out: &mut JsonWriter,
    parts: impl Iterator<Item = &'p Part<'a>>,
) -> Result<(), Untranslatable> {
    out.raw("[");
    for part in parts.filter(|part| part.text() != Some("")) {
        if let Some(image) = image(part) {
            write_image(out, image);
        } else {
            let mut text = Paragraphs::open(out.item().raw(r#"{"type":"text","text":"#));
            text.add_part(part)?;
            text.close();
            out.raw("}");
        }
    }
    out.raw("]");
    Ok(())
}

fn write_image(out: &mut JsonWriter, image: Image<'_>) {
    out.item().raw(r#"{"type":"image_url","image_url":{"url":""#);
    match image {
        Image::Url { url, detail } => {
            // Chat has no other levels, and `auto` is its default.
            let detail = Some(detail).filter(|detail| detail.is("low") || detail.is("high"));
            out.raw(url).raw("\"").field_if_some("detail", detail);
        }
        Image::Base64 { media_type, mut data } => {
            out.raw("data:").raw(media_type).raw(";base64,");
            // Some encoders break their lines, and some engines refuse that.
            while let Some((before, escape)) = data.split_once('\\') {
                let (letter, after) = escape.split_at_checked(1).unwrap_or_default();
                out.raw(before);
                if !matches!(letter, "n" | "r") {
                    out.raw("\\").raw(letter);
                }
                data = after;
            }
            out.raw(data).raw("\"");
        }
    }
    out.raw("}}");
}

/// A string that is being written, of paragraphs. Every template takes a string, and not all a list.
struct Paragraphs<'w> {
    out: &'w mut JsonWriter,
    is_empty: bool,
    owes_blank_line: bool,
}

impl<'w> Paragraphs<'w> {
    fn open(out: &'w mut JsonWriter) -> Self {
        Self { out: out.raw("\""), is_empty: true, owes_blank_line: false }
    }

    fn add(&mut self, escaped: &str) {
        if !escaped.is_empty() {
            self.go_on().raw(escaped);
        }
    }

    fn go_on(&mut self) -> &mut JsonWriter {
        self.is_empty = false;
        self.out.raw(if std::mem::take(&mut self.owes_blank_line) { BLANK_LINE } else { "" })
    }

    fn add_part(&mut self, part: &Part<'_>) -> Result<(), Untranslatable> {
        match &part.content {
            Content::Text(text) => self.add(text),
            Content::Image(_) => self.add(IMAGE_FOLLOWS),
            Content::ToolReference(name) => _ = self.go_on().in_string(&tool_reference(name)),
            Content::File(base64) => {
                let letters = base64.contains('\\').then(|| {
                    Json::unescape(base64).filter(|c| !c.is_whitespace()).collect::<String>()
                });
                let bytes = BASE64_STANDARD.decode(letters.as_deref().unwrap_or(base64));
                drop(letters);
                let text = bytes.ok().and_then(|bytes| String::from_utf8(bytes).ok());
                let expected = "UTF-8 text in base64";
                let text =
                    text.ok_or(Untranslatable::WrongType { field: "file_data", expected })?;
                self.go_on().in_string(&text);
            }
            Content::Other(kind) | Content::Hosted(kind) => {
                return Err(Untranslatable::not_in_chat(*kind));
            }
            _ => return Err(Untranslatable::not_in_chat(part.raw.get("type"))),
        }
        Ok(())
    }

    fn end_paragraph(&mut self) {
        self.owes_blank_line = !self.is_empty;
    }

    fn close(self) {
        self.out.raw("\"");
    }
}
