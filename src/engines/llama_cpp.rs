//! llama-server.

use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::errors::ErrorSign::MessageStarts;
use super::profile::Rehearsal;
use super::prometheus::MetricsPage;
use super::text::{name, positive, version};
use super::{
    ChatContinuation, DetailsPage, EngineFacts, EngineReply, Gauges, Loading, ModelFacts,
    ModelSleep, Post, Profile, Quirks, Routes, Sleep,
};

pub(super) const PROFILE: Profile = Profile {
    other_names: &["llama-server"],
    owner: Some("llamacpp"),
    server: Some("llama.cpp"),
    describe_model,
    details: Some(DetailsPage { path: "/props", checks_key: true, read: describe }),
    rehearsal: Some(Rehearsal {
        path: "/apply-template",
        body: r#"{"chat_template_kwargs":{"enable_thinking":false},"messages":[
            {"role":"user","content":"Count."},{"role":"assistant","content":"One, two"}]}"#,
        continues: |shown| shown["prompt"].as_str().is_some_and(|it| it.ends_with("One, two")),
    }),
    sleep: Some(Sleep::Models(ModelSleep {
        load: &[Post::to("/models/load")],
        unload: Post::to("/models/unload"),
        state: loading,
        options: "no model of its own, in router mode",
    })),
    gauges,
    started_at,
    // Measured on b9222: scraped every 0.1 s, it stops noticing that a client has left.
    least_scrape_interval: Duration::from_millis(500),
    // Measured on b9222, with `--sleep-idle-seconds`.
    scrapes_keep_it_awake: true,
    model_metrics_path: Some(|model| {
        let model = utf8_percent_encode(model, NON_ALPHANUMERIC);
        format!("/metrics?model={model}&autoload=false")
    }),
    // It answers 500 when a model has no projector for them.
    errors: &[
        (MessageStarts("image input is not supported"), 400),
        (MessageStarts("audio input is not supported"), 400),
    ],
    quirks: Quirks {
        has_partial_routes: true,
        indexes_response_events: false,
        tool_choices: super::ToolChoices::Modes,
        chat_continuation: ChatContinuation::Always,
        repeats_partial_message: true,
        stores_responses: false,
        completes_without_limit: true,
        stops_at_context: true,
        takes_n: true,
        takes_n_cmpl: true,
        counts_in_timings: true,
        sampling_options: &[
            ("top_k", "top_k"),
            ("min_p", "min_p"),
            ("typical_p", "typical_p"),
            ("num_keep", "n_keep"),
            ("repeat_penalty", "repeat_penalty"),
            ("repeat_last_n", "repeat_last_n"),
            ("mirostat", "mirostat"),
            ("mirostat_tau", "mirostat_tau"),
            ("mirostat_eta", "mirostat_eta"),
        ],
        takes_template_arguments: true,
        ..Quirks::USUAL
    },
    routes: ROUTES,
    ..Profile::USUAL
};

const ROUTES: Routes = Routes {
    management: &["/models/load", "/models/unload", "/tools*", "/cors-proxy*"],
    managed_by_writing: &["/slots*", "/props", "/lora-adapters", "/models"],
    settings: &["/props", "/v1/props", "/slots*", "/lora-adapters"],
    inference: &[
        "/apply-template",
        "/audio/*",
        "/v1/chat/completions/control",
        "/v1/chat/completions/input_tokens",
        "/chat/completions/input_tokens",
        "/responses/input_tokens",
    ],
};

/// Adds what `/props` says.
pub(super) fn describe(facts: &mut EngineFacts, props: &Value) {
    facts.version = version(&props["build_info"]);
    facts.slots = positive(&props["total_slots"]).and_then(|slots| slots.try_into().ok());
    // Older builds give a slot's context only here.
    if let Some([only]) = facts.models.as_deref_mut() {
        only.context = only.context.or(positive(&props["default_generation_settings"]["n_ctx"]));
        let tools = ("tools", &props["chat_template_caps"]["supports_tool_calls"]);
        let said = [tools, ("vision", &props["modalities"]["vision"])];
        only.capabilities
            .extend(said.into_iter().filter(|(_, has)| **has == true).map(|(name, _)| name.into()));
    }
}

fn describe_model(model: &mut ModelFacts) {
    let meta = &model.listing["meta"];
    model.context = model.context.or(positive(&meta["n_ctx"]));
    model.size_bytes = positive(&meta["size"]);
    let aliases = model.listing["aliases"].as_array().into_iter().flatten().filter_map(name);
    model.aliases = aliases.filter(|alias| *alias != model.name).collect();
    let inputs = model.listing["architecture"]["input_modalities"].as_array();
    if inputs.is_some_and(|inputs| inputs.iter().any(|input| input == "image")) {
        model.capabilities.push("vision".into());
    }
    // In router mode it loads models on demand.
    model.loaded = model.listing["status"]["value"].as_str().map(|status| status == "loaded");
    let flags = model.listing["status"]["args"].as_array();
    model.cannot_continue = flags.is_some_and(|it| it.contains(&"--no-prefill-assistant".into()));
}

/// A child that sleeps by itself wakes at the next request, so it counts as loaded.
fn loading(model: &ModelFacts) -> Option<Loading> {
    let status = &model.listing["status"];
    Some(match status["value"].as_str()? {
        "loaded" | "sleeping" => Loading::Loaded,
        "loading" => Loading::UnderWay,
        _ if status["failed"] == true => Loading::Failed,
        _ => Loading::NotLoaded,
    })
}

fn gauges(page: &MetricsPage<'_>) -> Gauges {
    Gauges {
        running: page.sum("llamacpp:requests_processing"),
        waiting: page.sum("llamacpp:requests_deferred"),
        ..Gauges::default()
    }
}

fn started_at(metrics: &EngineReply) -> Option<f64> {
    let header = metrics.headers().get("process-start-time-unix")?;
    header.to_str().ok()?.parse::<u64>().ok().map(|time| time as f64)
}
