//! Ollama. It has no metrics, and loads models on demand.
//!
//! A model's context is never reported: each request may set its own `num_ctx`, so the one in
//! `/api/ps` says nothing about the next request.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::profile::Telltale;
use super::text::{label, model, positive, text, version};
use super::{
    Build, ChatContinuation, DetailsPage, EngineReply, Loading, ModelFacts, ModelSleep, OwnList,
    Post, Probe, Profile, Quirks, Routes, SelfLoading, Sleep, SystemOrder,
};

pub(crate) const GREETING: &str = "Ollama is running";

pub(super) const PROFILE: Profile = Profile {
    telltale: Some(Telltale { path: "/", matches: |reply| text(reply).trim() == GREETING }),
    health_paths: &["/"],
    read_health,
    own_list: Some(OwnList { path: "/api/tags", read: models }),
    details: Some(DetailsPage {
        path: "/api/version",
        checks_key: true,
        read: |facts, page| facts.version = version(&page["version"]),
    }),
    self_loading: Some(SelfLoading {
        loaded_path: "/api/ps",
        mark_loaded,
        build_path: "/api/show",
        read_build: build,
    }),
    sleep: Some(Sleep::Models(ModelSleep {
        // An embedding model refuses the first.
        load: &[
            Post { path: "/api/generate", body: r#"{"keep_alive":-1,"stream":false}"# },
            Post { path: "/api/embed", body: r#"{"keep_alive":-1}"# },
        ],
        unload: Post { path: "/api/generate", body: r#"{"keep_alive":0,"stream":false}"# },
        state: |model| Some(if model.loaded? { Loading::Loaded } else { Loading::NotLoaded }),
        options: "its usual routes",
    })),
    metrics_path: None,
    quirks: Quirks {
        checks_model_name: true,
        system_order: SystemOrder::Hoisted,
        has_partial_routes: true,
        searches_the_web: true,
        tool_choices: super::ToolChoices::None,
        chat_options: Some(&[
            "temperature",
            "top_p",
            "seed",
            "stop",
            "presence_penalty",
            "frequency_penalty",
            "reasoning_effort",
        ]),
        reasoning_field: "reasoning",
        slots_per_model: true,
        model_names_ignore_case: true,
        adds_latest_tag: true,
        loads_on_request: true,
        speaks_ollama: true,
        has_native_routes: false,
        reranks: false,
        stores_responses: false,
        chat_continuation: ChatContinuation::Always,
        // It puts a completion's prompt into the chat template, as a user's message.
        continues_completions: false,
        ..Quirks::USUAL
    },
    routes: ROUTES,
    ..Profile::USUAL
};

const ROUTES: Routes = Routes {
    management: &[
        "/api/pull",
        "/api/push",
        "/api/create",
        "/api/copy",
        "/api/delete",
        "/api/blobs*",
        "/api/signout",
        "/api/user*",
        "/api/me",
        "/api/experimental/web_*",
    ],
    managed_by_writing: &[],
    settings: &["/api/status"],
    inference: &["/api/show"],
};

fn read_health(_path: &str, reply: &EngineReply) -> Option<Probe> {
    let reason = "Ollama refuses this host name; use its IP address or localhost";
    (reply.status() == 403 && reply.body().is_empty()).then(|| Probe::Misconfigured(reason.into()))
}

pub(super) fn build(shown: &Value) -> Build {
    let modelfile = shown["modelfile"].as_str().unwrap_or_default().lines();
    let files = modelfile.filter(|line| line.starts_with("FROM ") || line.starts_with("ADAPTER "));
    let blobs: Vec<_> = files.filter_map(|line| Some(line.rsplit_once("sha256-")?.1)).collect();
    let contents = json!([blobs, shown["template"], shown["system"]]).to_string();
    let digest = format!("{:032x}", xxhash_rust::xxh3::xxh3_128(contents.as_bytes()));
    Build { digest: (!blobs.is_empty()).then_some(digest), continues: leaves_last_turn_open(shown) }
}

pub(super) fn models(tags: &Value) -> Option<Vec<ModelFacts>> {
    let read = |entry: &Value| {
        Some(ModelFacts {
            digest: label(&entry["digest"], 128),
            size_bytes: positive(&entry["size"]),
            ..model(entry, "name")?
        })
    };
    Some(tags["models"].as_array()?.iter().filter_map(read).collect())
}

pub(super) fn mark_loaded(models: &mut [ModelFacts], running: &Value) {
    let Some(running) = running["models"].as_array() else { return };
    let keys = |key| running.iter().filter_map(|entry| entry[key].as_str()).collect::<HashSet<_>>();
    let (names, digests) = (keys("name"), keys("digest"));
    for model in models {
        let by_digest = model.digest.as_deref().is_some_and(|digest| digests.contains(digest));
        model.loaded = Some(by_digest || names.contains(model.name.as_str()));
    }
}

/// A template that closes every turn would start the answer again, and repeat it to the client.
fn leaves_last_turn_open(shown: &Value) -> bool {
    // A built-in renderer replaces the template, and cannot be read from here.
    if shown["modelfile"].as_str().is_some_and(|file| file.contains("\nRENDERER ")) {
        return false;
    }
    let template: String =
        shown["template"].as_str().unwrap_or_default().split_whitespace().collect();
    if template.contains("{%") {
        // Jinja, which newer releases show for a model that uses its own. It closes every turn.
        false
    } else if template.contains(".Messages") {
        let tests = ["not$last", "not(eq(len(slice$.Messages"];
        // Text after the last action would follow every conversation, and open a new turn.
        template.ends_with("}}") && tests.iter().any(|test| template.contains(test))
    } else {
        // Ollama cuts this older form right after the last response.
        template.contains(".Prompt")
    }
}
