//! A Messages request, from and to the neutral one.

use crate::api::json::{Json, JsonWalk, JsonWriter, TooMany};
use crate::api::neutral::{
    Arguments, Content, Image, Item, NeutralRequest, OutputFormat, Part, Reasoning, RequestFields,
    Role, Tool, ToolChoice, ToolKind, ToolName, ToolResult, Turns, write_joined,
};
use crate::api::repair::{ConversationCodec, write_content};
use crate::api::translate::{Destination, KnownFields, Untranslatable, list};

pub(crate) const CODEC: ConversationCodec = ConversationCodec {
    read,
    system_key: Some("system"),
    items_key: "messages",
    write_item: write_message,
    // A repair only ever takes its tools away.
    write_tool: |_, _| {},
    write_choice: |_, _| {},
};

const KNOWN: KnownFields = KnownFields {
    settled: &[
        "messages",
        "system",
        "tools",
        "tool_choice",
        "stop_sequences",
        "thinking",
        "output_config",
        "output_format",
        "metadata",
        "cache_control",
        "context_management",
        "service_tier",
        "speed",
        "inference_geo",
        "betas",
    ],
    refused: &["mcp_servers", "container"],
};

/// All of it, for a translation.
pub(super) fn decode<'a>(
    fields: &RequestFields<'a>,
    to: &Destination<'_>,
) -> Result<NeutralRequest<'a>, Untranslatable> {
    if !fields.get("messages").is_array() {
        return Err(Untranslatable::WrongType { field: "messages", expected: "an array" });
    }
    let mut request = read(fields)?;
    let [effort, format] = fields.get("output_config").pick(["effort", "format"]);
    let [thinking, budget] = fields.get("thinking").pick(["type", "budget_tokens"]);
    request.think("thinking", thinking.name().map(|kind| kind != "disabled"), effort, to);
    if budget.is_set() {
        request.warnings.ignored("thinking.budget_tokens");
    }
    if memchr::memmem::find(fields.get("tools").raw().as_bytes(), br#""input_examples""#).is_some()
    {
        request.warnings.ignored("input_examples");
    }
    request.read_settings(fields, &KNOWN, to)?;
    if let Some(stops) = Some(fields.get("stop_sequences")).filter(|stops| stops.is_set()) {
        request.sampling.set("stop", stops);
    }
    let format = if format.is_null() { fields.get("output_format") } else { format };
    request.sampling.format = match format.pick(["type", "schema"]) {
        _ if format.is_null() => OutputFormat::Text,
        [kind, schema] if kind.is("json_schema") && schema.is_object() => {
            OutputFormat::of_schema(schema)
        }
        _ => return Err(Untranslatable::NotInChat("output_config.format".into())),
    };
    Ok(request)
}

fn read<'a>(fields: &RequestFields<'a>) -> Result<NeutralRequest<'a>, Untranslatable> {
    let system = read_blocks(&mut JsonWalk::over(fields.get("system")))?;
    let messages = JsonWalk::over(list("messages", fields.get("messages"))?).each(read_message);
    let choice = fields.get("tool_choice");
    let [kind, name, one_call] = choice.pick(["type", "name", "disable_parallel_tool_use"]);
    Ok(NeutralRequest {
        turns: Turns::new(Item::of_field(Role::System, system), messages),
        tools: JsonWalk::over(list("tools", fields.get("tools"))?)
            .list(|walk| Ok(read_tool(walk)))?,
        tool_choice: match kind.name().as_deref() {
            _ if choice.is_null() => ToolChoice::Unsaid,
            Some("auto") => ToolChoice::Auto,
            Some("none") => ToolChoice::Never,
            Some("any") => ToolChoice::Required,
            Some("tool") => ToolChoice::Named(ToolName::of(name)),
            Some(_) => ToolChoice::Other(kind),
            None => {
                let expected = "an object with a `type`";
                return Err(Untranslatable::WrongType { field: "tool_choice", expected });
            }
        },
        parallel_calls: one_call.as_bool().map(|one_call| !one_call),
        ..NeutralRequest::default()
    })
}

fn read_tool<'a>(walk: &mut JsonWalk<'a>) -> Tool<'a> {
    let (raw, [kind, name, description, schema, strict, defer]) =
        walk.pick(["type", "name", "description", "input_schema", "strict", "defer_loading"]);
    let is_function = kind.is_null() || kind.is("custom") || schema.is_object();
    let kind = if is_function { ToolKind::Function } else { ToolKind::Hosted(kind) };
    Tool {
        strict: strict.as_bool(),
        is_deferred: defer.as_bool() == Some(true),
        ..Tool::new(kind, name, description, schema, raw)
    }
}

fn read_message<'a>(walk: &mut JsonWalk<'a>) -> Result<Item<'a>, TooMany> {
    let mut parts = Vec::new();
    let (raw, [role]) = walk.object(["role"], |walk, name| {
        if name == "content" {
            parts = read_blocks(walk)?;
        }
        Ok(())
    })?;
    Ok(Item::new(Role::named(&role.name().unwrap_or_default()), parts, raw))
}

fn read_blocks<'a>(walk: &mut JsonWalk<'a>) -> Result<Vec<Part<'a>>, TooMany> {
    Part::read_all(walk, read_block)
}

fn read_block<'a>(walk: &mut JsonWalk<'a>) -> Result<Part<'a>, TooMany> {
    let (mut parts, mut source) = (Vec::new(), MediaSource::default());
    let names = [
        "type",
        "text",
        "id",
        "name",
        "input",
        "tool_use_id",
        "is_error",
        "thinking",
        "signature",
        "tool_name",
        "title",
        "context",
    ];
    let (raw, found) = walk.object(names, |walk, name| {
        match name {
            "content" => parts = read_blocks(walk)?,
            "source" => source = MediaSource::read(walk)?,
            _ => {}
        }
        Ok(())
    })?;
    let [kind, text, id, name, input, call_id, is_error, thinking, signature, tool, title, context] =
        found;
    let document = |heads: [Json<'a>; 2], body: Vec<Part<'a>>| {
        let heads = heads.into_iter().filter(|head| head.is_string());
        Content::Document(heads.map(|it| Content::Text(it.escaped()).into()).chain(body).collect())
    };
    let content = match &*kind.name().unwrap_or_default() {
        "text" if text.is_string() => Content::Text(text.escaped()),
        "image" => source.image().map_or(Content::Other(kind), Content::Image),
        "document" if source.kind.is("content") => document([title, context], source.parts),
        "document" if source.kind.is("text") => {
            document([title, context], vec![Content::Text(source.data.escaped()).into()])
        }
        "search_result" => document([title, source.raw], parts),
        "tool_use" => Content::call(id.raw().into(), ToolName::of(name), Arguments::Json(input)),
        "tool_result" => Content::Result(ToolResult {
            call_id: call_id.raw().into(),
            parts,
            is_error: is_error.as_bool() == Some(true),
            is_of_function: true,
        }),
        "tool_reference" => Content::ToolReference(tool.name().unwrap_or_default()),
        kind @ ("thinking" | "redacted_thinking") => {
            // An engine signs with nothing, or with a random id.
            let is_id = signature.escaped().bytes().all(|it| it.is_ascii_hexdigit() || it == b'-');
            let is_sealed = kind != "thinking" || !is_id;
            Content::Reasoning(Reasoning {
                texts: vec![thinking.escaped()],
                is_sealed,
                is_plain: !is_sealed,
            })
        }
        name if name.ends_with("_tool_use") || name.ends_with("_tool_result") => {
            Content::Hosted(kind)
        }
        _ => Content::Other(kind),
    };
    Ok(Part::new(content, raw))
}

/// Where an image or a document comes from.
#[derive(Default)]
struct MediaSource<'a> {
    raw: Json<'a>,
    kind: Json<'a>,
    media_type: Json<'a>,
    data: Json<'a>,
    url: Json<'a>,
    parts: Vec<Part<'a>>,
}

impl<'a> MediaSource<'a> {
    fn read(walk: &mut JsonWalk<'a>) -> Result<Self, TooMany> {
        let mut parts = Vec::new();
        let names = ["type", "media_type", "data", "url"];
        let (raw, [kind, media_type, data, url]) = walk.object(names, |walk, name| {
            if name == "content" {
                parts = read_blocks(walk)?;
            }
            Ok(())
        })?;
        Ok(Self { raw, kind, media_type, data, url, parts })
    }

    /// `None` for a file that Anthropic has stored.
    fn image(&self) -> Option<Image<'a>> {
        match &*self.kind.name()? {
            "url" => Some(Image::Url { url: self.url.escaped(), detail: Json::default() }),
            "base64" => Some(Image::Base64 {
                media_type: self.media_type.escaped(),
                data: self.data.escaped(),
            }),
            _ => None,
        }
    }
}

fn write_message(out: &mut JsonWriter, item: &Item<'_>) {
    out.open_without(item.raw, &["role", "content"]);
    out.key("role").string(&item.role_name().unwrap_or_default());
    write_content(out.key("content"), &item.parts, "text", write_block);
    out.raw("}");
}

fn write_block(out: &mut JsonWriter, part: &Part<'_>) {
    match &part.content {
        Content::Call(call) => _ = out.open_without(part.raw, &["id"]).field("id", &call.id),
        Content::Result(result) => {
            out.open_without(part.raw, &["tool_use_id", "content"]);
            out.field("tool_use_id", &result.call_id).key("content");
            write_content(out, &result.parts, "text", write_block);
        }
        Content::Reasoning(reasoning) => {
            out.raw(r#"{"type":"thinking","signature":"","thinking":"#);
            write_joined(out, reasoning.texts.iter().copied());
        }
        _ => _ = out.open_without(part.raw, &[]),
    }
    out.raw("}");
}
