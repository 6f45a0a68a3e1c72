//! A Responses request, from and to the neutral one.

use super::input::{read_item, write_item};
use super::tools::read_tools;
use crate::api::dialects::openai::request::{write_function, write_mode};
use crate::api::json::{Json, JsonWalk, JsonWriter, TooMany};
use crate::api::neutral::{
    Content, Item, NeutralRequest, OutputFormat, RequestFields, Role, Schema, ToolChoice, ToolName,
    Turns,
};
use crate::api::repair::ConversationCodec;
use crate::api::translate::{Destination, KnownFields, Untranslatable, list, text};

pub(crate) const CODEC: ConversationCodec = ConversationCodec {
    read,
    system_key: Some("instructions"),
    items_key: "input",
    write_item,
    write_tool: |out, tool| _ = write_function(out.raw(r#"{"type":"function""#), tool).raw("}"),
    write_choice,
};

const KNOWN: KnownFields = KnownFields {
    settled: &[
        "input",
        "instructions",
        "tools",
        "tool_choice",
        "parallel_tool_calls",
        "reasoning",
        "text",
        "include",
        "truncation",
        "store",
        "metadata",
        "client_metadata",
        "user",
        "safety_identifier",
        "service_tier",
        "stream_options",
        "max_tool_calls",
        "context_management",
        "prompt_cache_key",
        "prompt_cache_retention",
        "prompt_cache_options",
    ],
    refused: &["previous_response_id", "conversation", "background", "prompt", "top_logprobs"],
};

/// All of it, for a translation.
pub(super) fn decode<'a>(
    fields: &RequestFields<'a>,
    to: &Destination<'_>,
) -> Result<NeutralRequest<'a>, Untranslatable> {
    const LOGPROBS: &str = "message.output_text.logprobs";
    let mut request = read(fields)?;
    let effort = fields.get("reasoning").get("effort");
    request.think("reasoning.effort", effort.is_set().then_some(true), effort, to);
    request.read_settings(fields, &KNOWN, to)?;
    if fields.get("input").is_null() && !fields.get("instructions").is_set() {
        return Err(NO_INPUT);
    }
    if fields.get("include").items().any(|wanted| wanted.is(LOGPROBS)) {
        return Err(Untranslatable::NotInChat(LOGPROBS.into()));
    }
    if fields.get("truncation").is("auto") {
        request.warnings.ignored("truncation");
    }
    let format = fields.get("text").get("format");
    let [kind, schema, name, description, strict] =
        format.pick(["type", "schema", "name", "description", "strict"]);
    request.sampling.format = match kind.name().as_deref() {
        None | Some("text") => OutputFormat::Text,
        Some("json_object") => OutputFormat::AnyObject,
        Some("json_schema") if schema.is_object() => {
            OutputFormat::Schema(Schema { schema, name, description, strict: strict.as_bool() })
        }
        Some(_) => return Err(Untranslatable::NotInChat("text.format".into())),
    };
    Ok(request)
}

const NO_INPUT: Untranslatable =
    Untranslatable::WrongType { field: "input", expected: "a string or an array" };

fn read<'a>(fields: &RequestFields<'a>) -> Result<NeutralRequest<'a>, Untranslatable> {
    let as_parts = |text: Json<'a>| vec![Content::Text(text.escaped()).into()];
    let system = as_parts(text("instructions", fields.get("instructions"))?);
    let system = Item::of_field(Role::System, system);
    let (input, is_stored) = (fields.get("input"), fields.get("store").as_bool() != Some(false));
    let turns = if input.is_string() {
        let user = Item::new(Role::User, as_parts(input), Json::default());
        Turns::new::<TooMany>(system, std::iter::once(Ok(user)))
    } else {
        let items = JsonWalk::over(list("input", input).map_err(|_| NO_INPUT)?);
        Turns::new(system, items.each(move |walk| read_item(walk, is_stored)))
    };
    Ok(NeutralRequest {
        turns,
        follows_stored: ["previous_response_id", "conversation"]
            .iter()
            .any(|it| fields.get(it).is_set()),
        tools: read_tools(&mut JsonWalk::over(list("tools", fields.get("tools"))?))?,
        tool_choice: read_choice(fields.get("tool_choice"))?,
        parallel_calls: fields.get("parallel_tool_calls").as_bool(),
        ..NeutralRequest::default()
    })
}

fn read_choice(choice: Json<'_>) -> Result<ToolChoice<'_>, TooMany> {
    fn named(tool: Json<'_>) -> ToolName<'_> {
        let [kind, namespace, name] = tool.pick(["type", "namespace", "name"]);
        ToolName::within(namespace, if name.is_null() { kind } else { name })
    }
    let [kind, mode, tools] = choice.pick(["type", "mode", "tools"]);
    Ok(match kind.name().as_deref() {
        Some("function" | "custom" | "tool_search") => ToolChoice::Named(named(choice)),
        Some("allowed_tools") if mode.is("none") => ToolChoice::Never,
        Some("allowed_tools") => ToolChoice::Among {
            tools: JsonWalk::over(tools).list(|walk| Ok(named(walk.value())))?,
            is_required: mode.is("required"),
        },
        Some(_) => ToolChoice::Other(kind),
        None => match choice.name().as_deref() {
            _ if choice.is_null() => ToolChoice::Unsaid,
            Some("auto") => ToolChoice::Auto,
            Some("none") => ToolChoice::Never,
            Some("required") => ToolChoice::Required,
            _ => ToolChoice::Other(choice),
        },
    })
}

fn write_choice(out: &mut JsonWriter, choice: &ToolChoice<'_>) {
    match choice {
        ToolChoice::Named(tool) => {
            out.field("tool_choice", r#"{"type":"function","name":"#).string(&tool.name).raw("}");
        }
        mode => write_mode(out, mode),
    }
}
