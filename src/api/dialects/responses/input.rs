//! The items of a Responses request's `input`, from and to neutral ones.

use super::tools::{TOOL_SEARCH, read_tools};
use crate::api::json::{Json, JsonWalk, JsonWriter, TooMany};
use crate::api::neutral::{
    Arguments, Content, Image, Item, Part, Reasoning, Role, ToolName, ToolResult, write_joined,
};
use crate::api::repair::write_content;

/// Enough of a text to tell words from a cipher.
const TELLING_BYTES: usize = 64;

/// `is_stored` is false if the request says that nothing of its conversation is stored.
pub(super) fn read_item<'a>(walk: &mut JsonWalk<'a>, is_stored: bool) -> Result<Item<'a>, TooMany> {
    let (mut parts, mut summary, mut tools) = (Vec::new(), Vec::new(), Vec::new());
    let names = [
        "type",
        "role",
        "id",
        "status",
        "call_id",
        "name",
        "namespace",
        "arguments",
        "input",
        "encrypted_content",
        "execution",
    ];
    let (raw, found) = walk.object(names, |walk, name| {
        match name {
            "content" | "output" => parts = Part::read_all(walk, |walk| Ok(read_part(walk)))?,
            "summary" => summary = walk.list(|walk| Ok(read_part(walk)))?,
            "tools" => tools = read_tools(walk)?,
            _ => {}
        }
        Ok(())
    })?;
    let [kind, role, id, status, call_id, name, namespace, arguments, input, seal, execution] =
        found;
    let item = |role, parts| Item {
        has_id: !id.is_null(),
        is_finished: !status.is("incomplete") && !status.is("in_progress"),
        ..Item::new(role, parts, raw)
    };
    let only = |role, content| item(role, vec![Part::new(content, raw)]);
    let call = |name, arguments| {
        only(
            Role::Assistant,
            Content::call(call_id.raw().into(), ToolName::within(namespace, name), arguments),
        )
    };
    let result = |parts, is_of_function| {
        let call_id = call_id.raw().into();
        only(
            Role::User,
            Content::Result(ToolResult { call_id, parts, is_error: false, is_of_function }),
        )
    };
    let is_clients = execution.is("client");
    Ok(match &*kind.name().unwrap_or_default() {
        "" if role.is_null() => {
            only(Role::Other, Content::Other(Json::checked(r#""item_reference""#)))
        }
        "" | "message" => item(Role::named(&role.name().unwrap_or_default()), parts),
        "agent_message" => item(Role::Agent, parts),
        "reasoning" => {
            let reasoning = read_reasoning(&parts, &summary, seal, is_stored && id.is_set());
            only(Role::Assistant, Content::Reasoning(reasoning))
        }
        "function_call" => call(name, Arguments::Json(arguments)),
        "custom_tool_call" => call(name, Arguments::Input(input)),
        "tool_search_call" if is_clients => {
            call(Json::checked(TOOL_SEARCH), Arguments::Search(arguments))
        }
        "function_call_output" => result(parts, true),
        "custom_tool_call_output" => result(parts, false),
        "tool_search_output" if is_clients => result(vec![Content::Tools(tools).into()], false),
        "tool_search_output" | "additional_tools" => only(Role::Developer, Content::Tools(tools)),
        name if name.ends_with("_call") || name == "mcp_list_tools" => {
            only(Role::Assistant, Content::Hosted(kind))
        }
        name if name.ends_with("_call_output") => only(Role::Other, Content::Hosted(kind)),
        _ => only(Role::Other, Content::Other(kind)),
    })
}

fn read_part<'a>(walk: &mut JsonWalk<'a>) -> Part<'a> {
    let names = [
        "type",
        "text",
        "refusal",
        "image_url",
        "detail",
        "file_data",
        "filename",
        "encrypted_content",
    ];
    let (raw, [kind, text, refusal, url, detail, file, filename, sealed]) = walk.pick(names);
    let content = match &*kind.name().unwrap_or_default() {
        _ if text.is_string() => Some(Content::Text(text.escaped())),
        "refusal" => Some(Content::Text(refusal.escaped())),
        "input_image" if url.is_set() => {
            let url = if url.is_object() { url.get("url") } else { url };
            Some(Content::Image(Image::Url { url: url.escaped(), detail }))
        }
        "input_file" => {
            let data =
                file.escaped().strip_prefix("data:text").and_then(|it| it.split_once(";base64,"));
            data.map(|(_, base64)| {
                let parts = [Content::Text(filename.escaped()), Content::File(base64)];
                Content::Document(parts.map(Part::from).into())
            })
        }
        // Codex passes on what one agent says to another here, which only OpenAI would encrypt.
        "encrypted_content" if sealed.escaped().len() < TELLING_BYTES || !is_cipher(sealed) => {
            Some(Content::Text(sealed.escaped()))
        }
        _ => None,
    };
    Part::new(content.unwrap_or(Content::Other(kind)), raw)
}

fn read_reasoning<'a>(
    content: &[Part<'a>],
    summary: &[Part<'a>],
    seal: Json<'a>,
    may_be_stored: bool,
) -> Reasoning<'a> {
    let [content, summary] = [content, summary].map(|parts| {
        parts.iter().filter_map(Part::text).filter(|text| !text.is_empty()).collect::<Vec<_>>()
    });
    // Ollama puts the text itself there, and in the summary.
    let is_encrypted = is_cipher(seal) && summary != [seal.escaped()];
    Reasoning {
        is_sealed: is_encrypted || (may_be_stored && content.is_empty() && !seal.is_set()),
        is_plain: !content.is_empty() && !seal.is_set(),
        texts: match (content.is_empty(), summary.is_empty()) {
            (false, _) => content,
            (true, true) if !is_encrypted => vec![seal.escaped()],
            (true, _) => summary,
        },
    }
}

fn is_cipher(text: Json<'_>) -> bool {
    let is_base64 = |c: char| c.is_ascii_alphanumeric() || "+/=_-.:".contains(c);
    text.is_set() && text.chars().take(TELLING_BYTES).all(is_base64)
}

/// An item that has changed is not the one that its id names, so only reasoning, which engines
/// refuse without one, keeps it.
pub(super) fn write_item(out: &mut JsonWriter, item: &Item<'_>) {
    let changed = item.parts.first().filter(|part| part.is_changed).map(|part| &part.content);
    match changed {
        Some(Content::Reasoning(reasoning)) => {
            out.open_without(item.raw, &["encrypted_content", "summary", "content"]);
            out.field("summary", "[]").field("content", r#"[{"type":"reasoning_text","text":"#);
            write_joined(out, reasoning.texts.iter().copied()).raw("}]");
        }
        Some(Content::Call(call)) if call.is_lowered => {
            let rewritten =
                ["type", "id", "call_id", "name", "namespace", "arguments", "input", "execution"];
            out.open_without(item.raw, &rewritten).key("type").string("function_call");
            out.field("call_id", &call.id);
            call.arguments.write(out.key("name").string(&call.tool.name).key("arguments"));
        }
        Some(Content::Call(call)) => {
            out.open_without(item.raw, &["call_id"]).field("call_id", &call.id);
        }
        // A list of tools that a search has found is in a field of its own.
        Some(Content::Result(result))
            if result.parts.iter().any(|it| matches!(it.content, Content::Tools(_))) =>
        {
            out.open_without(item.raw, &["call_id"]).field("call_id", &result.call_id);
        }
        Some(Content::Result(result)) => {
            if result.is_of_function {
                out.open_without(
                    item.raw,
                    &["type", "id", "call_id", "output", "tools", "execution"],
                );
                out.key("type").string("function_call_output");
            } else {
                out.open_without(item.raw, &["id", "call_id", "output"]);
            }
            out.field("call_id", &result.call_id);
            write_content(out.key("output"), &result.parts, "input_text", |_, _| {});
        }
        _ if item.role == Role::Assistant => _ = out.open_without(item.raw, &["id"]),
        _ => {
            out.open_without(item.raw, &["type", "id", "role", "content"]);
            out.key("type").string("message");
            out.key("role").string(&item.role_name().unwrap_or_default());
            write_content(out.key("content"), &item.parts, "input_text", |_, _| {});
        }
    }
    out.raw("}");
}
