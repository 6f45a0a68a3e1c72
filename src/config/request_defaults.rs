//! The request fields that an alias fills in. `intake` says where each goes in each API.

use serde_json::{Map, Number, Value as Json};

use super::node::{Entry, Node, NodeKind};
use super::reader::Reader;
use super::value::Value;

/// An output limit's names. It is kept under the one that it was given.
pub(crate) const OUTPUT_LIMITS: [&str; 5] =
    ["max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict", "n_predict"];

/// Each with why it can have no default.
const REFUSED: [(&[&str], &str); 5] = [
    (&["model"], "write it beside `defaults`"),
    (
        &[
            "messages",
            "prompt",
            "input",
            "system",
            "instructions",
            "tools",
            "tool_choice",
            "functions",
            "function_call",
        ],
        "it is a part of the client's conversation",
    ),
    (&["stream", "stream_options", "background", "n"], "the client would not expect such a reply"),
    (&["previous_response_id", "conversation"], "it names one client's stored conversation"),
    (&["cache_salt", "extra_key", "prompt_cache_key"], "it keeps clients' caches apart"),
];
const NUMBERS: [&str; 8] = [
    "temperature",
    "top_p",
    "min_p",
    "typical_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "repeat_penalty",
];
const WHOLE_NUMBERS: [&str; 2] = ["top_k", "num_ctx"];
const STOPS: [&str; 2] = ["stop", "stop_sequences"];

/// Its keys need no escapes in JSON, and no value is null.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct RequestDefaults(Map<String, Json>);

impl RequestDefaults {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn fields(&self) -> &Map<String, Json> {
        &self.0
    }

    pub(super) fn read(node: &Node, reader: &mut Reader) -> Self {
        let fields = Map::from_iter(node.entries(reader).iter().filter_map(|entry| {
            let subject = format!("{}: the default `{}`", reader.subject, shown(&entry.key));
            Some((entry.key.clone(), reader.about(&subject, |reader| field(entry, reader))?))
        }));
        if OUTPUT_LIMITS.iter().filter(|name| fields.contains_key(**name)).count() > 1 {
            reader.error(&node.origin, "give one output limit; each API gets it by its own name");
        }
        Self(fields)
    }
}

fn is_name(key: &str) -> bool {
    key.starts_with(|c: char| c.is_ascii_lowercase())
        && key.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
}

/// What is no name may be a value that ran into it, or a key.
fn shown(key: &str) -> &str {
    key.split(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c)).next().unwrap_or_default()
}

fn field(entry: &Entry, reader: &mut Reader) -> Option<Json> {
    let (key, origin) = (entry.key.as_str(), &entry.origin);
    if let Some((_, why)) = REFUSED.iter().find(|(names, _)| names.contains(&key)) {
        return reader.accept(origin, Err(format!("not allowed, as a request sets it; {why}")));
    } else if !is_name(key) {
        let expected = "expected a field such as `top_p: 0.9`, with a space after the colon";
        return reader.accept(origin, Err(expected));
    } else if entry.value.is_null() {
        return reader.accept(origin, Err("the value is missing"));
    }
    // Engines have fields of their own, so only a near miss can be told from one.
    let mut known = NUMBERS.iter().chain(&OUTPUT_LIMITS).filter(|name| name.len() > 8);
    if let Some(meant) = known.find(|name| strsim::damerau_levenshtein(key, name) == 1) {
        reader.notice(origin, format!("did you mean `{meant}`?"));
    }
    member(entry, reader)
}

fn member(Entry { key, origin, value }: &Entry, reader: &mut Reader) -> Option<Json> {
    match key.as_str() {
        key if NUMBERS.contains(&key) => f64::read(value, reader).map(|number| number.show()),
        key if OUTPUT_LIMITS.contains(&key) => {
            let limit = Some(u32::read(value, reader)?).filter(|&limit| limit > 0);
            reader.accept(origin, limit.ok_or("an output limit is at least 1")).map(Json::from)
        }
        key if WHOLE_NUMBERS.contains(&key) => {
            let number = Some(f64::read(value, reader)?.show()).filter(Json::is_i64);
            reader.accept(origin, number.ok_or("expected a whole number"))
        }
        key if STOPS.contains(&key) => {
            value.items().iter().map(|stop| stop.verbatim(reader).map(Json::from)).collect()
        }
        _ => json(value, reader),
    }
}

fn json(node: &Node, reader: &mut Reader) -> Option<Json> {
    match &node.kind {
        NodeKind::Blank | NodeKind::Null => Some(Json::Null),
        NodeKind::Text(text) if node.is_quoted => Some(text.as_str().into()),
        NodeKind::Text(text) => Some(plain(text)),
        NodeKind::List(items) => items.iter().map(|item| json(item, reader)).collect(),
        NodeKind::Map(entries) => {
            // A schema's property may have any name, so only Ollama's options are known by theirs.
            let read = |entry: &Entry| match entry.value.kind {
                NodeKind::Text(_) | NodeKind::List(_) if reader.subject.ends_with("`options`") => {
                    Some((entry.key.clone(), member(entry, reader)?))
                }
                _ => Some((entry.key.clone(), json(&entry.value, reader)?)),
            };
            entries.iter().map(read).collect::<Option<_>>().map(Json::Object)
        }
    }
}

/// `no` is false, as in the other settings. As text, a chat template would take it for true.
fn plain(text: &str) -> Json {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => true.into(),
        "false" | "no" | "off" => false.into(),
        _ => {
            let fraction = || Number::from_f64(text.parse().ok()?);
            text.parse().ok().or_else(fraction).map_or_else(|| text.into(), Json::Number)
        }
    }
}
