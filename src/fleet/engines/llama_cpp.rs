//! llama-server.

use serde_json::Value;

use super::{Page, Reply, positive, version};
use crate::routing::{Facts, Gauges, ModelFacts};

/// Adds what `/props` says.
pub(super) fn describe(facts: &mut Facts, props: &Value) {
    facts.version = version(&props["build_info"]);
    facts.slots = positive(&props["total_slots"]).and_then(|slots| slots.try_into().ok());
    // Older builds give a slot's context only here.
    if let Some([only]) = facts.models.as_deref_mut() {
        only.context = only.context.or(positive(&props["default_generation_settings"]["n_ctx"]));
    }
}

pub(super) fn describe_model(model: &mut ModelFacts) {
    let meta = &model.listing["meta"];
    model.context = model.context.or(positive(&meta["n_ctx"]));
    model.size_bytes = positive(&meta["size"]);
    // In router mode it loads models on demand.
    model.loaded = model.listing["status"]["value"].as_str().map(|status| status == "loaded");
}

pub(super) fn gauges(page: &Page<'_>) -> Gauges {
    Gauges {
        running: page.sum("llamacpp:requests_processing"),
        waiting: page.sum("llamacpp:requests_deferred"),
        ..Gauges::default()
    }
}

pub(super) fn started_at(metrics: &Reply) -> Option<f64> {
    let header = metrics.headers().get("process-start-time-unix")?;
    header.to_str().ok()?.parse::<u64>().ok().map(|time| time as f64)
}
