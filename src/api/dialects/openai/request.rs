//! Chat completions and completions, from and to the neutral request.

use super::ASK_FOR_USAGE;
use super::messages::{MessageWriter, read_message, write_repaired};
use super::resume::{self, Extension};
use crate::api::Api;
use crate::api::dialects::tgi;
use crate::api::json::{Json, JsonWalk, JsonWriter, Patch};
use crate::api::neutral::{
    NeutralRequest, OutputFormat, RequestFields, Sampling, Tool, ToolChoice, Turns, Wording,
    write_joined,
};
use crate::api::repair::{ConversationCodec, Repairs, limit_field};
use crate::api::translate::{
    Decoder, Destination, Echo, SourceRequest, Translated, Translation, Untranslatable, list,
};
use crate::config::ApiStyle;
use crate::engines::{ChatContinuation, ToolChoices};

const TEMPLATE_ARGUMENTS: &str = "chat_template_kwargs";
/// Some engines and templates fail on a function without a schema.
const NO_PARAMETERS: &str = r#"{"type":"object","properties":{}}"#;

/// A chat's tools are never read, and so never changed.
pub(crate) const CODEC: ConversationCodec = ConversationCodec {
    read,
    system_key: None,
    items_key: "messages",
    write_item: write_repaired,
    write_tool,
    write_choice,
};

/// A chat's messages.
pub(super) fn read<'a>(fields: &RequestFields<'a>) -> Result<NeutralRequest<'a>, Untranslatable> {
    let messages = JsonWalk::over(list("messages", fields.get("messages"))?);
    Ok(NeutralRequest {
        turns: Turns::new(None, messages.each(read_message)),
        ..NeutralRequest::default()
    })
}

/// `kept` names the options that are of use.
pub(super) fn read_sampling<'a>(
    fields: &RequestFields<'a>,
    kept: impl Iterator<Item = &'static str>,
    to: &Destination<'_>,
) -> Sampling<'a> {
    let limits = ["max_completion_tokens", "max_tokens", "max_new_tokens"];
    let [kind, schema] = fields.get("response_format").pick(["type", "json_schema"]);
    Sampling {
        max_tokens: limits.into_iter().find_map(|name| to.output_limit(fields.get(name))),
        format: match kind.name().as_deref() {
            Some("json_schema") => OutputFormat::of_schema(schema.get("schema")),
            Some("json_object") => OutputFormat::AnyObject,
            _ => OutputFormat::Text,
        },
        thinking: None,
        options: kept.map(|name| (name, fields.get(name))).collect(),
    }
}

/// Makes a request of another API one that the backend takes. `api` is the client's.
pub(crate) fn send(
    mut request: NeutralRequest<'_>,
    api: Api,
    wording: Wording<'_>,
    source: &SourceRequest<'_>,
    to: &Destination<'_>,
) -> Result<Translated, Untranslatable> {
    if to.style == ApiStyle::TgiGenerate {
        return tgi::request::send(request, api, wording, source, to);
    }
    let quirks = to.quirks();
    let mut repairs = Repairs::for_translation(&mut request, to)?;
    let mut out = begin(source, to);
    let mut open_message = None;
    if let Some(prompt) = request.plain_prompt {
        out.field("prompt", prompt);
    } else {
        let mut messages = MessageWriter::new(out.key("messages").raw("["), to);
        while let Some(turn) = repairs.next_turn(&mut request)? {
            messages.write_turn(&turn)?;
        }
        open_message = messages.open_content;
        out.raw("]");
    }
    let wording = Wording { tools: repairs.finish(&mut request)?, ..wording };
    if api.is_for_agents() && request.tools.iter().any(|tool| tool.name.name.is_empty()) {
        return Err(Untranslatable::WrongType {
            field: "tools",
            expected: "tools that each have a `name`",
        });
    }
    fit_choice(&mut request, quirks.tool_choices);
    if let Some(taken) = quirks.chat_options {
        request.keep_options(|name| taken.contains(&name));
    }
    if open_message.is_some() && quirks.chat_continuation == ChatContinuation::Unknown {
        request.warnings.add("this backend may not continue a last assistant message".into());
    }
    write_tools(&mut out, &request);
    let limit = if request.plain_prompt.is_some() { "max_tokens" } else { limit_field(to.needs) };
    out.field_if_some(limit, request.sampling.max_tokens);
    write_sampling(&mut out, &request.sampling, to);
    for (name, value) in resume::fields_that_continue(quirks) {
        out.field_if_some(name, open_message.as_ref().map(|_| value));
    }
    let asked_usage = request.stream && to.ask_usage;
    out.field("stream", request.stream)
        .field_if_some("stream_options", asked_usage.then_some(ASK_FOR_USAGE))
        .raw("}");
    let mut body = out.finish()?;
    let repeated = open_message.filter(|_| !request.stream && quirks.repeats_partial_message);
    let echo = repeated.and_then(|span| body.get(span)).map(Json::checked_body).map(Echo::of);
    let sent_as = if request.plain_prompt.is_some() { Api::Completions } else { Api::Chat };
    if let Some(partial) = to.resume {
        let mut extension = Extension { body: &body, patch: Patch::default() };
        extension.ask_for_rest(sent_as, Json::checked_body(&body), partial, quirks)?;
        extension.patch.apply_in_place(&mut body);
    }
    let reply = Translation::new(api, Decoder::Of(sent_as), wording, to.engine).without(echo);
    let translated = Translated::new(super::path(sent_as), body);
    Ok(Translated {
        warnings: request.warnings,
        asked_usage,
        reply: Some(Box::new(reply)),
        ..translated
    })
}

/// Opens a new request's object, and names the model.
pub(crate) fn begin(source: &SourceRequest<'_>, to: &Destination<'_>) -> JsonWriter {
    let mut out = JsonWriter::for_source(source.body.len());
    out.raw("{");
    if let Some(model) = to.model {
        out.key("model").string(model);
    }
    out
}

/// Where an engine would pass over the choice, its list of tools comes as near to it as it can.
fn fit_choice(request: &mut NeutralRequest<'_>, obeyed: ToolChoices) {
    if let ToolChoice::Named(name) = &request.tool_choice
        && obeyed != ToolChoices::All
    {
        request.tools.retain(|tool| tool.name == *name);
        request.tool_choice = ToolChoice::Required;
    }
    match request.tool_choice {
        _ if obeyed != ToolChoices::None => {}
        ToolChoice::Never => request.tools.clear(),
        ToolChoice::Required => request.warnings.ignored("tool_choice"),
        _ => {}
    }
}

fn write_tools(out: &mut JsonWriter, request: &NeutralRequest<'_>) {
    if request.tools.is_empty() {
        return;
    }
    out.key("tools").raw("[");
    // Deferred tools come and go, so they stand last.
    for is_deferred in [false, true] {
        let tools = request.tools.iter().filter(|tool| tool.is_deferred == is_deferred);
        tools.for_each(|tool| write_tool(out.item(), tool));
    }
    out.raw("]").field_if_some("parallel_tool_calls", request.parallel_calls);
    write_choice(out, &request.tool_choice);
}

fn write_tool(out: &mut JsonWriter, tool: &Tool<'_>) {
    write_function(out.raw(r#"{"type":"function","function":{"#), tool).raw("}}");
}

/// The members that define a function, which the Responses API has too.
pub(crate) fn write_function<'w>(out: &'w mut JsonWriter, tool: &Tool<'_>) -> &'w mut JsonWriter {
    out.key("name").string(&tool.name.name);
    if !tool.description.is_empty() {
        write_joined(out.key("description"), tool.description.iter().copied());
    }
    let parameters = if tool.parameters.is_null() { NO_PARAMETERS } else { tool.parameters.raw() };
    out.key("parameters").raw(parameters).field_if_some("strict", tool.strict)
}

fn write_choice(out: &mut JsonWriter, choice: &ToolChoice<'_>) {
    match choice {
        ToolChoice::Named(tool) => {
            out.field("tool_choice", r#"{"type":"function","function":{"name":"#);
            out.string(&tool.name).raw("}}");
        }
        mode => write_mode(out, mode),
    }
}

pub(crate) fn write_mode(out: &mut JsonWriter, choice: &ToolChoice<'_>) {
    let mode = match choice {
        ToolChoice::Auto => "auto",
        ToolChoice::Never => "none",
        ToolChoice::Required => "required",
        _ => return,
    };
    out.key("tool_choice").string(mode);
}

fn write_sampling(out: &mut JsonWriter, sampling: &Sampling<'_>, to: &Destination<'_>) {
    write_template_arguments(out, sampling, to);
    for (name, value) in sampling.options.iter().filter(|(name, _)| *name != TEMPLATE_ARGUMENTS) {
        out.field(name, value);
    }
    match sampling.format {
        OutputFormat::Text => {}
        OutputFormat::AnyObject => _ = out.field("response_format", r#"{"type":"json_object"}"#),
        OutputFormat::Schema(format) => {
            let name = if format.name.is_set() { format.name.raw() } else { r#""format""# };
            out.field("response_format", r#"{"type":"json_schema","json_schema":{"#)
                .field("name", name)
                .field_if_some("description", Some(format.description).filter(|it| it.is_set()))
                .field_if_some("strict", format.strict)
                .field("schema", format.schema)
                .raw("}}");
        }
    }
}

/// The client's own arguments win over those that say how to think.
fn write_template_arguments(out: &mut JsonWriter, sampling: &Sampling<'_>, to: &Destination<'_>) {
    let given = sampling.get(TEMPLATE_ARGUMENTS);
    let thinking = sampling.thinking.filter(|_| to.quirks().takes_template_arguments);
    if thinking.is_none() && !given.is_set() {
        return;
    }
    out.key(TEMPLATE_ARGUMENTS).raw("{");
    // Templates disagree on the name of the switch, and ignore the one they don't know.
    let [enable, think, effort] = given.pick(["enable_thinking", "thinking", "reasoning_effort"]);
    let thinking = thinking.filter(|_| enable.is_null() && think.is_null());
    let level = Some(sampling.get("reasoning_effort"))
        .filter(|level| level.is_set() && effort.is_null() && thinking == Some(true));
    out.field_if_some("enable_thinking", thinking)
        .field_if_some("thinking", thinking)
        .field_if_some("reasoning_effort", level);
    for (key, value) in given.members() {
        out.member(key, value);
    }
    out.raw("}");
}
