//! `/v1/models`.

use std::collections::HashSet;
use std::time::{Duration, UNIX_EPOCH};

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::{BackendCalls, FactsIndex, Model, is_ollama, not_found, resolve};
use crate::api::Problem;
use crate::intake::Permissions;

/// The end of the year 9999.
const LAST_RFC_3339_SECOND: u64 = 253_402_300_799;

pub(super) async fn list(permissions: Permissions<'_>, calls: BackendCalls<'_>) -> Value {
    let (models, mut index) = (Model::all(permissions, calls.gateway).await, FactsIndex::default());
    let mut entries: Vec<_> = models.iter().map(|model| entry(model, &mut index)).collect();
    let unlisted = behind_the_clients_key(permissions, calls).await.into_iter();
    let is_allowed = |id: &str| permissions.may_use(Some(id), None) && permissions.may_name(id);
    entries.extend(unlisted.filter(|entry| entry["id"].as_str().is_some_and(is_allowed)));
    let mut seen = HashSet::new();
    entries.retain(|entry| entry["id"].as_str().is_some_and(|id| seen.insert(id.to_owned())));
    // The last three are Anthropic's, whose clients call the same path.
    let [first, last] = [entries.first(), entries.last()].map(|entry| Some(&entry?["id"]));
    let mut list = json!({"object": "list", "data": [], "has_more": false, "first_id": first, "last_id": last});
    list["data"] = entries.into();
    list
}

pub(super) async fn one(
    permissions: Permissions<'_>,
    calls: BackendCalls<'_>,
    name: &str,
) -> Result<Value, Problem> {
    let pool = resolve(permissions, calls.gateway, name).await?;
    match Model::of(&pool) {
        Some(model) => Ok(entry(&model, &mut FactsIndex::default())),
        None => {
            let mut entries = behind_the_clients_key(permissions, calls).await.into_iter();
            let id = permissions.router.unaliased(Some(name), permissions.settings).unwrap_or(name);
            entries.find(|entry| entry["id"] == id).ok_or_else(|| not_found(name))
        }
    }
}

/// The models of backends that would not list them for the gateway.
async fn behind_the_clients_key(
    permissions: Permissions<'_>,
    calls: BackendCalls<'_>,
) -> Vec<Value> {
    let (backends, now) = (permissions.backends(), calls.gateway.now());
    let silent = backends.iter().filter(|backend| {
        backend.can_serve(now)
            && backend.member().spec.models.is_empty()
            && backend.member().spec.model_names.is_empty()
            && backend.facts().is_some_and(|facts| facts.models.is_none())
    });
    join_all(silent.map(|backend| calls.list(backend, "/v1/models", "data"))).await.concat()
}

/// The engine's own entry, with what is true of the whole fleet put over it.
fn entry(model: &Model, index: &mut FactsIndex) -> Value {
    let listing = model.facts(index).listing;
    let modified = listing["modified_at"].as_str().and_then(|at| humantime::parse_rfc3339(at).ok());
    let modified = modified.and_then(|at| at.duration_since(UNIX_EPOCH).ok());
    let created = listing["created"].as_u64().or(modified.map(|at| at.as_secs()));
    let in_openai_form =
        listing["id"].is_string() && !model.replicas.iter().any(|s| is_ollama(&s.backend));
    let mut entry = if in_openai_form { listing } else { json!({}) };
    entry["id"] = model.name.as_ref().into();
    entry["object"] = "model".into();
    // Typed clients insist on a number.
    entry["created"] = created.unwrap_or(0).into();
    // Anthropic's clients read these three.
    entry["type"] = "model".into();
    if !entry["display_name"].is_string() {
        entry["display_name"] = model.name.as_ref().into();
    }
    let created_at =
        UNIX_EPOCH + Duration::from_secs(created.unwrap_or(0).min(LAST_RFC_3339_SECOND));
    entry["created_at"] = humantime::format_rfc3339_seconds(created_at).to_string().into();
    entry["owned_by"] = match model.replicas.as_slice() {
        [only] => format!("dio/{}", only.backend.id).into(),
        _ => "dio/config".into(),
    };
    if let Some(context) = model.context() {
        entry["max_model_len"] = context.into();
    }
    entry
}
