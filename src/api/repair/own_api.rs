//! Repairs a request that stays in its own API. Each field, item, part and tool that no repair
//! touches keeps the client's bytes, so what the gateway does not know is not lost.

use super::{Repairs, fields};
use crate::api::json::{Json, JsonWriter};
use crate::api::neutral::{
    Content, Item, LoweredTools, NeutralRequest, Part, RequestFields, Role, Tool, ToolChoice,
    tool_reference, write_joined,
};
use crate::api::translate::{Destination, SourceRequest, Untranslatable, Warnings};
use crate::api::{Api, Needs};

const TOOL_KEYS: [&str; 3] = ["tools", "tool_choice", "parallel_tool_calls"];

/// How a dialect reads a conversation, and writes what has changed in it.
pub(crate) struct ConversationCodec {
    pub(crate) read: for<'a> fn(&RequestFields<'a>) -> Result<NeutralRequest<'a>, Untranslatable>,
    /// The field for a system message that stands outside the list.
    pub(crate) system_key: Option<&'static str>,
    pub(crate) items_key: &'static str,
    pub(crate) write_item: fn(&mut JsonWriter, &Item<'_>),
    pub(crate) write_tool: fn(&mut JsonWriter, &Tool<'_>),
    /// Writes the whole member, if there is to be one.
    pub(crate) write_choice: fn(&mut JsonWriter, &ToolChoice<'_>),
}

pub(crate) struct Repaired {
    /// It has the source's edits too.
    pub(crate) body: Vec<u8>,
    pub(crate) warnings: Warnings,
    pub(crate) lowered: LoweredTools,
}

/// `None` if nothing changes, or if the request is so odd that its engine must judge it.
pub(crate) fn in_own_api(
    api: Api,
    codec: &ConversationCodec,
    source: &SourceRequest<'_>,
    needs: Needs,
    to: &Destination<'_>,
) -> Result<Option<Repaired>, Untranslatable> {
    match rewrite(api, codec, source, needs, to) {
        Err(refusal @ Untranslatable::Demands(_)) => Err(refusal),
        repaired => Ok(repaired.ok().flatten()),
    }
}

fn rewrite(
    api: Api,
    codec: &ConversationCodec,
    source: &SourceRequest<'_>,
    needs: Needs,
    to: &Destination<'_>,
) -> Result<Option<Repaired>, Untranslatable> {
    let mut fields = RequestFields::of(source.request(), api.dialect().keys_ignore_case)?;
    let mut request = (codec.read)(&fields)?;
    let has_changed_fields = fields::repair(api, needs, &mut fields, &mut request.warnings);
    let mut repairs = Repairs::begin(&mut request, needs, Some(api), to)?;
    let mut out = JsonWriter::for_source(source.body.len());
    let edits = source.edits.clone().settled();
    edits.write_added(out.raw("{"));

    let has_list = fields.get(codec.items_key).is_array();
    let system = write_items(&mut out, codec, has_list, &mut request, &mut repairs)?;
    if let Some((key, system)) = codec.system_key.zip(system) {
        match system.is_changed {
            true => write_content(out.key(key), &system.parts, "text", |_, _| {}),
            false => _ = out.field(key, fields.get(key)),
        }
    }
    let has_changed_tools = repairs.functions.as_ref().is_some_and(|it| it.has_changed_tools);
    if !(has_changed_fields || repairs.has_changed_items || has_changed_tools) {
        return Ok(None);
    }
    if api == Api::Messages && repairs.is_in_round_without_reasoning {
        // With thinking on, Anthropic insists that such a round begins with its own.
        fields.0.retain(|field| field.name != "thinking");
    }
    let mut lowered = LoweredTools::default();
    if has_changed_tools {
        lowered = repairs.finish(&mut request)?;
        write_tools(&mut out, codec, &request, &fields);
    }
    for field in &fields.0 {
        let is_written = (has_list && field.name == codec.items_key)
            || codec.system_key == Some(&field.name)
            || (has_changed_tools && TOOL_KEYS.contains(&&*field.name));
        if !is_written {
            edits.write_value(out.item().raw(field.key.raw()).raw(":"), source.body, field.value);
        }
    }
    out.raw("}");
    Ok(Some(Repaired { body: out.finish()?, warnings: request.warnings, lowered }))
}

/// Returns the system message that stands outside the list.
fn write_items<'a>(
    out: &mut JsonWriter,
    codec: &ConversationCodec,
    has_list: bool,
    request: &mut NeutralRequest<'a>,
    repairs: &mut Repairs<'a>,
) -> Result<Option<Item<'a>>, Untranslatable> {
    let mut system = None;
    if has_list {
        out.key(codec.items_key).raw("[");
    }
    while let Some(turn) = repairs.next_turn(request)? {
        for item in turn {
            match item.is_changed {
                _ if item.role == Role::System && item.raw.is_null() => system = Some(item),
                _ if !has_list => {}
                true => (codec.write_item)(out.item(), &item),
                false => _ = out.item().raw(item.raw.raw()),
            }
        }
    }
    out.raw(if has_list { "]" } else { "" });
    Ok(system)
}

/// Engines refuse an empty list of tools, and a choice among none.
fn write_tools(
    out: &mut JsonWriter,
    codec: &ConversationCodec,
    request: &NeutralRequest<'_>,
    fields: &RequestFields<'_>,
) {
    if request.tools.is_empty() {
        return;
    }
    out.key("tools").raw("[");
    for tool in &request.tools {
        match tool.raw.is_null() {
            true => (codec.write_tool)(out.item(), tool),
            false => _ = out.item().raw(tool.raw.raw()),
        }
    }
    let given = |key| Some(fields.get(key)).filter(|value| !value.is_null());
    out.raw("]").field_if_some("parallel_tool_calls", given("parallel_tool_calls"));
    let before = out.position();
    (codec.write_choice)(out, &request.tool_choice);
    if out.position() == before {
        out.field_if_some("tool_choice", given("tool_choice"));
    }
}

/// Writes content that has changed: a string if it was one, and otherwise a list.
///
/// Text that was moved here joins the text before it. A client may send one message now as a string
/// and now as a list, and engines put different things between the parts of a list.
pub(crate) fn write_content(
    out: &mut JsonWriter,
    parts: &[Part<'_>],
    text_type: &str,
    write_other: impl Fn(&mut JsonWriter, &Part<'_>),
) {
    let is_loose = |part: &Part<'_>| part.text().is_some() && part.raw.is_null();
    if parts.iter().all(is_loose) {
        write_joined(out, parts.iter().filter_map(Part::text));
        return;
    }
    out.raw("[");
    for run in parts.chunk_by(|before, part| before.text().is_some() && is_loose(part)) {
        let Some(first) = run.first() else { continue };
        let open_text = |out: &mut JsonWriter, raw: Json<'_>| {
            out.open_without(raw, &["type", "text"]).key("type").string(text_type).key("text");
        };
        out.item();
        match &first.content {
            _ if run.len() == 1 && !first.is_changed && !first.raw.is_null() => {
                out.raw(first.raw.raw());
            }
            Content::Text(_) => {
                open_text(out, first.raw);
                write_joined(out, run.iter().filter_map(Part::text)).raw("}");
            }
            Content::ToolReference(name) => {
                open_text(out, Json::default());
                out.string(&tool_reference(name)).raw("}");
            }
            Content::Call(_) | Content::Result(_) | Content::Reasoning(_) if first.is_changed => {
                write_other(out, first)
            }
            _ => _ = out.raw(first.raw.raw()),
        }
    }
    out.raw("]");
}
