//! Text Generation Inference.

use serde_json::Value;

use super::{Page, model, positive, version};
use crate::routing::{Facts, Gauges};

/// Adds what `/info` says. Old releases name their model only there.
pub(super) fn describe(facts: &mut Facts, info: &Value) {
    facts.version = version(&info["version"]);
    if facts.models.is_none() {
        facts.models = model(info, "model_id").map(|model| vec![model]);
    }
    for model in facts.models.iter_mut().flatten() {
        model.context = positive(&info["max_total_tokens"]);
    }
}

pub(super) fn gauges(page: &Page<'_>) -> Gauges {
    let capacity = page.sum("tgi_batch_max_total_tokens").filter(|tokens| *tokens > 0.0);
    let reserved = page.sum("tgi_batch_current_max_tokens");
    Gauges {
        running: page.sum("tgi_batch_current_size"),
        waiting: page.sum("tgi_queue_size"),
        kv_usage: reserved.zip(capacity).map(|(reserved, capacity)| reserved / capacity),
        kv_capacity_tokens: capacity,
        ..Gauges::default()
    }
}
