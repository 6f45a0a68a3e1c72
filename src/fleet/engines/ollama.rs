//! Ollama. It has no metrics, and loads models on demand.
//!
//! A model's context is never reported: each request may set its own `num_ctx`, so the one in
//! `/api/ps` says nothing about the next request.

use serde_json::{Value, json};

use super::{fetch, label, model, positive, version};
use crate::config::Engine;
use crate::fleet::client::{Call, CallError, Client};
use crate::routing::{Facts, ModelFacts};

pub(crate) const GREETING: &str = "Ollama is running";

/// `None` when the backend has no `/api/tags`.
pub(super) async fn discover(client: &Client) -> Result<Option<Facts>, CallError> {
    let tags = client.get("/api/tags").await?;
    if tags.status().is_server_error() {
        return Err(CallError::Unreachable(format!("/api/tags answers {}", tags.status())));
    }
    let Some(mut models) = models(&super::json(&tags)) else {
        return Ok(None);
    };
    mark_loaded(&mut models, &running(client).await?);
    let version = version(&fetch(client, "/api/version").await?["version"]);
    Ok(Some(Facts { engine: Engine::Ollama, version, models: Some(models), ..Facts::default() }))
}

pub(crate) async fn running(client: &Client) -> Result<Value, CallError> {
    fetch(client, "/api/ps").await
}

/// What decides whether a model can take over a reply.
#[derive(Debug, PartialEq)]
pub(crate) struct Build {
    /// Of its weights and prompts. The digest in `/api/tags` also covers local paths, so it
    /// differs between hosts that ran `ollama create` on the same files.
    pub(crate) digest: Option<String>,
    /// Whether it goes on with a trailing assistant message.
    pub(crate) continues: bool,
}

pub(crate) async fn inspect(client: &Client, model: &str) -> Result<Build, CallError> {
    let body = json!({"model": model}).to_string();
    let shown = client.call(&Call::post("/api/show", body.as_bytes())).await?;
    if shown.status().is_server_error() {
        return Err(CallError::Unreachable(format!("/api/show answers {}", shown.status())));
    }
    Ok(build(&super::json(&shown)))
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

pub(crate) fn mark_loaded(models: &mut [ModelFacts], running: &Value) {
    let Some(running) = running["models"].as_array() else { return };
    for model in models {
        let is_it = |entry: &Value| {
            entry["name"] == model.name
                || model.digest.as_ref().is_some_and(|digest| entry["digest"] == *digest)
        };
        model.loaded = Some(running.iter().any(is_it));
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
    if template.contains(".Messages") {
        ["not$last", "not(eq(len(slice$.Messages"].iter().any(|test| template.contains(test))
    } else {
        // Ollama cuts this older form right after the last response.
        template.contains(".Prompt")
    }
}
