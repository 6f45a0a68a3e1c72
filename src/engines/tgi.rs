//! Text Generation Inference.

use serde_json::Value;

use super::errors::ErrorSign::{MessageStarts, Status};
use super::profile::Telltale;
use super::prometheus::MetricsPage;
use super::text::{json, model, positive, version};
use super::{ChatContinuation, DetailsPage, EngineFacts, Gauges, Profile, Quirks, Routes};

pub(super) const PROFILE: Profile = Profile {
    other_names: &["text-generation-inference"],
    telltale: Some(Telltale { path: "/info", matches: |reply| json(reply)["router"].is_string() }),
    details: Some(DetailsPage { path: "/info", checks_key: false, read: describe }),
    gauges,
    // It answers 424 when generation fails, and labels every error inside a stream 422.
    errors: &[
        (Status(424), 500),
        (MessageStarts("Request failed during generation"), 500),
        (MessageStarts("Incomplete generation"), 500),
        (MessageStarts("Model is overloaded"), 429),
    ],
    quirks: Quirks {
        only_chat_and_completions: true,
        chat_continuation: ChatContinuation::Always,
        takes_reasoning_effort: false,
        ..Quirks::USUAL
    },
    routes: ROUTES,
    ..Profile::USUAL
};

const ROUTES: Routes = Routes {
    management: &[],
    managed_by_writing: &[],
    settings: &["/info"],
    inference: &["/chat_tokenize", "/v2/models/*/infer"],
};

/// Adds what `/info` says. Old releases name their model only there.
pub(super) fn describe(facts: &mut EngineFacts, info: &Value) {
    facts.version = version(&info["version"]);
    if facts.models.is_none() {
        facts.models = model(info, "model_id").map(|model| vec![model]);
    }
    for model in facts.models.iter_mut().flatten() {
        model.context = positive(&info["max_total_tokens"]);
    }
    // Its guides call the model so, whatever it is.
    if let Some([base, ..]) = facts.models.as_deref_mut() {
        base.aliases.push("tgi".into());
    }
}

fn gauges(page: &MetricsPage<'_>) -> Gauges {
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
