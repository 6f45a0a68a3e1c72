//! Reading an engine's replies, which may hold anything.

use serde_json::Value;

use super::{EngineReply, ModelFacts};

/// Null unless the reply is a success, and JSON.
pub(crate) fn json(reply: &EngineReply) -> Value {
    let body = reply.status().is_success().then(|| serde_json::from_slice(reply.body()).ok());
    body.flatten().unwrap_or_default()
}

pub(super) fn text(reply: &EngineReply) -> &str {
    str::from_utf8(reply.body()).unwrap_or_default()
}

/// Text from an engine that is fit to show: short, and on one line.
pub(super) fn label(value: &Value, most_bytes: usize) -> Option<String> {
    let fits =
        |text: &&str| (1..=most_bytes).contains(&text.len()) && !text.contains(char::is_control);
    value.as_str().filter(fits).map(String::from)
}

pub(super) fn version(value: &Value) -> Option<String> {
    label(value, 64)
}

pub(super) fn name(value: &Value) -> Option<String> {
    label(value, 1024)
}

/// An entry of a model list, whose name is under `key`.
pub(super) fn model(listing: &Value, key: &str) -> Option<ModelFacts> {
    let name = name(&listing[key])?;
    Some(ModelFacts { name, listing: listing.clone(), ..ModelFacts::default() })
}

pub(super) fn positive(value: &Value) -> Option<u64> {
    value.as_u64().filter(|number| *number > 0)
}
