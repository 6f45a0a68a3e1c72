//! Ollama's messages and tools, from and to neutral ones.

use std::borrow::Cow;
use std::collections::VecDeque;

use crate::api::dialects::openai;
use crate::api::json::{Json, JsonWalk, JsonWriter, MOST_ELEMENTS, TooMany};
use crate::api::neutral::{
    Arguments, Content, Image, Item, NeutralRequest, Part, Reasoning, Role, Tool, ToolCall,
    ToolKind, ToolName, ToolResult, Turns, write_joined,
};
use crate::api::repair::ConversationCodec;
use crate::api::translate::{Untranslatable, list, text};

/// Bounds the calls of one message that are paired with results.
const MOST_OPEN_CALLS: usize = 4096;
/// Results come in about the order of their calls, so a short look keeps pairing linear.
const LOOK_AHEAD: usize = 256;

pub(super) const CODEC: ConversationCodec = ConversationCodec {
    read: |fields| {
        Ok(NeutralRequest {
            turns: read_messages(fields.get("messages"))?,
            ..NeutralRequest::default()
        })
    },
    write_item: write_message,
    ..openai::request::CODEC
};

pub(super) fn read_messages(messages: Json<'_>) -> Result<Turns<'_>, Untranslatable> {
    let mut calls = OpenCalls::default();
    let messages = JsonWalk::over(list("messages", messages)?).in_any_case();
    Ok(Turns::new(None, messages.each(move |walk| read_message(walk, &mut calls))))
}

fn read_message<'a>(
    walk: &mut JsonWalk<'a>,
    calls: &mut OpenCalls<'a>,
) -> Result<Item<'a>, Untranslatable> {
    let names =
        ["role", "content", "images", "thinking", "tool_calls", "tool_call_id", "tool_name"];
    let (raw, [role, content, images, thinking, tool_calls, call_id, tool_name]) = walk.pick(names);
    let role = role.name().filter(|role| !role.is_empty()).ok_or(Untranslatable::NoRole)?;
    let role = role.to_lowercase();
    let mut parts = read_content(text("content", content)?, images)?;
    if role == "tool" {
        let call_id = calls.close(call_id, tool_name);
        let result = ToolResult { call_id, parts, is_error: false, is_of_function: true };
        return Ok(Item::new(Role::User, vec![Content::Result(result).into()], raw));
    }
    if thinking.is_set() {
        parts.insert(0, Content::Reasoning(Reasoning::plain(thinking.escaped())).into());
    }
    if tool_calls.is_set() {
        parts.extend(calls.open(list("tool_calls", tool_calls)?)?);
    }
    Ok(Item::new(Role::named(&role), parts, raw))
}

/// The system message and the user's that `/api/generate` stands for.
pub(super) fn read_prompt<'a>(
    system: Json<'a>,
    prompt: Json<'a>,
    images: Json<'a>,
) -> Result<Vec<Item<'a>>, Untranslatable> {
    let system = vec![Content::Text(text("system", system)?.escaped()).into()];
    let user =
        Item::new(Role::User, read_content(text("prompt", prompt)?, images)?, Json::default());
    Ok(Item::of_field(Role::System, system).into_iter().chain([user]).collect())
}

fn read_content<'a>(text: Json<'a>, images: Json<'a>) -> Result<Vec<Part<'a>>, Untranslatable> {
    const SIGNATURES: [(&str, &str); 3] =
        [("iVBOR", "image/png"), ("R0lGOD", "image/gif"), ("UklGR", "image/webp")];
    let mut parts = Vec::with_capacity(1);
    for image in list("images", images)?.items() {
        if !image.is_string() {
            return Err(Untranslatable::WrongType { field: "images", expected: "base64 strings" });
        }
        if parts.len() == MOST_ELEMENTS {
            return Err(TooMany.into());
        }
        let data = image.escaped();
        let known = SIGNATURES.iter().find(|(signature, _)| data.starts_with(signature));
        let media_type = known.map_or("image/jpeg", |(_, media_type)| media_type);
        parts.push(Part::new(Content::Image(Image::Base64 { media_type, data }), image));
    }
    parts.push(Content::Text(text.escaped()).into());
    Ok(parts)
}

/// Ollama lets a tool leave its `type` out.
pub(super) fn read_tools(tools: Json<'_>) -> Result<Vec<Tool<'_>>, Untranslatable> {
    Ok(JsonWalk::over(list("tools", tools)?).in_any_case().list(|walk| {
        let (raw, [function]) = walk.pick(["function"]);
        let [name, description, parameters, strict] =
            function.pick_in_any_case(["name", "description", "parameters", "strict"]);
        let tool = Tool::new(ToolKind::Function, name, description, parameters, raw);
        Ok(Tool { strict: strict.as_bool(), ..tool })
    })?)
}

/// Its role, text and images are written anew, and the rest is as the client wrote it.
pub(super) fn write_message(out: &mut JsonWriter, item: &Item<'_>) {
    let (role, parts) = match item.results().next() {
        Some(result) => ("tool".into(), &result.parts),
        None => (item.role_name().unwrap_or_default(), &item.parts),
    };
    out.open_without(item.raw, &["role", "content", "images"]).key("role").string(&role);
    write_joined(out.key("content"), parts.iter().filter_map(Part::text));
    let mut images = parts.iter().filter(|it| matches!(it.content, Content::Image(_))).peekable();
    if images.peek().is_some() {
        out.key("images").raw("[");
        images.for_each(|image| _ = out.item().raw(image.raw.raw()));
        out.raw("]");
    }
    out.raw("}");
}

/// Tool calls that wait for a result. OpenAI pairs the two by id; Ollama by name, or by order.
#[derive(Default)]
struct OpenCalls<'a> {
    /// Each one's id and name, as JSON.
    waiting: VecDeque<(Cow<'a, str>, Json<'a>)>,
    ids_made: u64,
}

impl<'a> OpenCalls<'a> {
    fn open(&mut self, calls: Json<'a>) -> Result<Vec<Part<'a>>, TooMany> {
        self.waiting.clear();
        JsonWalk::over(calls).in_any_case().list(|walk| {
            let (raw, [id, function]) = walk.pick(["id", "function"]);
            let [name, arguments] = function.pick_in_any_case(["name", "arguments"]);
            let id = if id.is_set() { id.raw().into() } else { self.new_id() };
            if self.waiting.len() < MOST_OPEN_CALLS {
                self.waiting.push_back((id.clone(), name));
            }
            Ok(Part::new(Content::call(id, ToolName::of(name), Arguments::Json(arguments)), raw))
        })
    }

    fn close(&mut self, id: Json<'a>, name: Json<'_>) -> Cow<'a, str> {
        let matches = |(call_id, call_name): &(Cow<'_, str>, Json<'_>)| {
            if id.is_set() { call_id == id.raw() } else { call_name.escaped() == name.escaped() }
        };
        let at = self.waiting.iter().take(LOOK_AHEAD).position(matches);
        match self.waiting.remove(at.unwrap_or(0)) {
            _ if id.is_set() => id.raw().into(),
            Some((id, _)) => id,
            None => self.new_id(),
        }
    }

    fn new_id(&mut self) -> Cow<'a, str> {
        self.ids_made += 1;
        ToolCall::numbered_id(self.ids_made)
    }
}
