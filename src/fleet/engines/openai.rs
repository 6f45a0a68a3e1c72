//! `/v1/models`, with the fields that engines add to it.

use std::collections::HashMap;

use serde_json::Value;

use super::{llama_cpp, model, positive};
use crate::routing::ModelFacts;

pub(super) const MODELS: &str = "/v1/models";

/// `None` when this is no model list.
pub(super) fn models(list: &Value) -> Option<Vec<ModelFacts>> {
    let entries = list["data"].as_array().or(list.as_array())?;
    let contexts: HashMap<_, _> = entries
        .iter()
        .filter_map(|entry| Some((entry["id"].as_str()?, positive(&entry["max_model_len"])?)))
        .collect();
    let context = |name: &Value| contexts.get(name.as_str()?).copied();
    let read = |entry: &Value| {
        let mut model = model(entry, "id")?;
        // A LoRA adapter has its parent's context.
        model.context = context(&entry["id"]).or_else(|| context(&entry["parent"]));
        llama_cpp::describe_model(&mut model);
        Some(model)
    };
    Some(entries.iter().filter_map(read).collect())
}
