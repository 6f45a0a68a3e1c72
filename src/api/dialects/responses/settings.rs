//! The fields in which a response repeats its request. Strict clients need every one of them.

use crate::api::json::{Json, JsonWalk, JsonWriter, Object};
use crate::api::neutral::writer;

/// Each with the value that it has if the request leaves it out.
const REPEATED: [(&str, &str); 14] = [
    ("instructions", "null"),
    ("tool_choice", r#""auto""#),
    ("parallel_tool_calls", "true"),
    ("temperature", "1"),
    ("top_p", "1"),
    ("presence_penalty", "0"),
    ("frequency_penalty", "0"),
    ("top_logprobs", "0"),
    ("max_output_tokens", "null"),
    ("max_tool_calls", "null"),
    ("truncation", r#""disabled""#),
    ("metadata", "{}"),
    ("safety_identifier", "null"),
    ("prompt_cache_key", "null"),
];
/// No engine that is asked in another API keeps the response.
const FIXED: &str =
    r#""previous_response_id":null,"store":false,"background":false,"service_tier":"default""#;
/// What the encoder writes itself.
const OF_THE_REPLY: [&str; 10] = [
    "id",
    "object",
    "created_at",
    "completed_at",
    "model",
    "status",
    "error",
    "incomplete_details",
    "output",
    "usage",
];

/// Members of a JSON object, on one line.
pub(super) fn of_request(request: Object<'_>) -> String {
    let mut given = [Json::default(); REPEATED.len()];
    let [mut tools, mut text, mut reasoning] = [Json::default(); 3];
    let mut size = 0;
    for (key, value) in request.members() {
        let key = key.name().unwrap_or_default();
        *match (&*key, REPEATED.iter().position(|(name, _)| *name == key)) {
            ("tools", _) => &mut tools,
            ("text", _) => &mut text,
            ("reasoning", _) => &mut reasoning,
            (_, Some(at)) => &mut given[at],
            (_, None) => continue,
        } = value;
        size += value.raw().len();
    }
    let mut out = writer(size);
    out.raw(FIXED);
    for ((name, usual), value) in REPEATED.into_iter().zip(given) {
        out.key(name).on_one_line(if value.is_null() { usual } else { value.raw() });
    }
    write_tools(out.key("tools"), tools);
    write_text(out.key("text"), text);
    match reasoning.is_object() {
        true => {
            write_with(out.key("reasoning"), reasoning, &[("effort", "null"), ("summary", "null")])
        }
        false => _ = out.field("reasoning", "null"),
    }
    finished(out)
}

/// The same, from the response with which an engine opened the stream.
pub(super) fn of_response(response: Json<'_>) -> String {
    let mut out = writer(response.raw().len());
    for (key, value) in response.members() {
        if !OF_THE_REPLY.iter().any(|name| key.is(name)) {
            out.item().raw(key.raw()).raw(":").on_one_line(value.raw());
        }
    }
    finished(out)
}

/// Settings that are too large to repeat are left out.
fn finished(out: JsonWriter) -> String {
    out.finish().ok().and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or(FIXED.into())
}

fn write_tools(out: &mut JsonWriter, tools: Json<'_>) {
    const NAMES: [&str; 4] = ["type", "description", "parameters", "strict"];
    out.raw("[");
    for (tool, [kind, given @ ..]) in JsonWalk::over(tools).each(|walk| walk.pick(NAMES)) {
        let members = tool.raw().strip_suffix('}').unwrap_or("{");
        out.item().on_one_line(members.trim_ascii_end());
        for (name, value) in NAMES[1..].iter().zip(given).filter(|_| kind.is("function")) {
            if value.span_in(members.as_bytes()).is_none() {
                out.key(name).raw("null");
            }
        }
        out.raw("}");
    }
    out.raw("]");
}

fn write_text(out: &mut JsonWriter, text: Json<'_>) {
    let [format, verbosity] = text.pick(["format", "verbosity"]);
    let usual: &[_] = match format.get("type").is("json_schema") {
        true => &[("description", "null"), ("strict", "false")],
        false => &[("type", r#""text""#)],
    };
    write_with(out.raw("{").key("format"), format, usual);
    out.field_if_some("verbosity", verbosity.is_string().then_some(verbosity)).raw("}");
}

/// An object, with these members too where it lacks them.
fn write_with(out: &mut JsonWriter, object: Json<'_>, usual: &[(&str, &str)]) {
    let mut lacking = Vec::from(usual);
    out.raw("{");
    for (key, value) in object.members() {
        lacking.retain(|(name, _)| !key.is(name));
        out.item().raw(key.raw()).raw(":").on_one_line(value.raw());
    }
    lacking.into_iter().fold(out, |out, (name, value)| out.field(name, value)).raw("}");
}
