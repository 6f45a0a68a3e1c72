//! Any other server of the OpenAI API, and the model list that all engines share with it.

use std::collections::HashMap;

use serde_json::Value;

use super::errors::ErrorSign::MessageStarts;
use super::text::{model, positive};
use super::{Engine, ModelFacts, Profile, Quirks, Routes};

pub(crate) const MODELS_PATH: &str = "/v1/models";

pub(super) const PROFILE: Profile = Profile {
    // LM Studio says so, with status 200, for a route that it lacks.
    errors: &[(MessageStarts("Unexpected endpoint or method"), 404)],
    routes: ROUTES,
    quirks: Quirks { takes_suffix: true, sends_finish_reasons: false, ..Quirks::USUAL },
    ..Profile::USUAL
};

const ROUTES: Routes = Routes {
    management: &[],
    managed_by_writing: &[
        // LM Studio
        "/api/v1/models/*",
        // TensorRT-LLM
        "/steady_clock_offset",
        "/kv_cache_events",
    ],
    settings: &["/config", "/v1/config", "/v1/metadata"],
    inference: &[
        "/v1/responses/*",
        "/v1/responses/compact",
        "/v1/responses/input_tokens",
        "/v1/moderations",
        "/v1/audio/speech",
        "/v1/audio/transcriptions",
        "/v1/audio/translations",
        "/v1/images/generations",
        "/v1/images/edits",
        "/v1/images/variations",
        "/v1/videos",
        "/v1/realtime",
        // LM Studio
        "/api/v0/embeddings",
    ],
};

/// `None` when this is no model list.
pub(crate) fn models(list: &Value) -> Option<Vec<ModelFacts>> {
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
        // The list is read before the engine is known, and a proxy may pass another engine's on.
        Engine::ALL.iter().for_each(|engine| (engine.profile().describe_model)(&mut model));
        Some(model)
    };
    Some(entries.iter().filter_map(read).collect())
}
