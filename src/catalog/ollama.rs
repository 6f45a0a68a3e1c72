//! `/api/tags`, `/api/show`, `/api/ps` and `/api/version`.
//!
//! A model on an Ollama host is described in that host's words. For any other, what its engine
//! does not say is left out, or empty where Ollama's clients need the field.

use std::collections::HashSet;

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::{BackendCalls, FactsIndex, Model, is_ollama, not_found, resolve};
use crate::api::{Json, Problem};
use crate::fleet::client::EngineCall;
use crate::gateway::Gateway;
use crate::intake::Permissions;
use crate::model::Millis;
use crate::routing::Replica;

/// The release whose API is translated for other engines, and tested against.
const TRANSLATED_VERSION: &str = "0.24.0";

pub(super) async fn tags(permissions: Permissions<'_>, gateway: &Gateway) -> Value {
    let (models, mut index) = (Model::all(permissions, gateway).await, FactsIndex::default());
    json!({"models": models.iter().map(|model| tag(model, &mut index)).collect::<Value>()})
}

pub(super) async fn running(permissions: Permissions<'_>, calls: BackendCalls<'_>) -> Value {
    let now = calls.gateway.now();
    let backends = permissions.backends();
    let hosts = backends.iter().filter(|b| is_ollama(b) && b.condition(now).can_serve());
    let mut entries =
        join_all(hosts.map(|host| calls.list(host, "/api/ps", "models"))).await.concat();
    // A host's `models` setting may hide some of what it runs, and so may the client's.
    let is_seen = |name: &str| {
        permissions.pool_as_written(name).is_some_and(|it| permissions.sees(name, &it))
    };
    entries.retain(|entry| entry["name"].as_str().is_some_and(is_seen));
    let index = &mut FactsIndex::default();
    for mut model in Model::listed(permissions) {
        model
            .replicas
            .retain(|replica| !is_ollama(&replica.backend) && replica.backend.can_serve(now));
        if !model.replicas.is_empty() && model.facts(index).loaded != Some(false) {
            let mut entry = tag(&model, index);
            if let Some(context) = model.context() {
                entry["context_length"] = context.into();
            }
            entries.push(entry);
        }
    }
    let mut seen = HashSet::new();
    entries.retain(|entry| seen.insert(entry["name"].to_string()));
    json!({"models": entries})
}

pub(super) async fn show(
    permissions: Permissions<'_>,
    calls: BackendCalls<'_>,
    body: &[u8],
) -> Result<Value, Problem> {
    let request = Json::parse(body).map_err(|e| Problem::invalid(format!("invalid JSON: {e}")))?;
    let [model, name, verbose] = request.pick_in_any_case(["model", "name", "verbose"]);
    // The `ollama` command sends both, and one is empty.
    let name = [model, name].into_iter().find(|name| name.is_set()).and_then(Json::text);
    let name = &*name.ok_or_else(|| Problem::invalid("model is required"))?;
    let pool = resolve(permissions, calls.gateway, name).await?;
    let takes_any_name = || pool.replicas().iter().any(|replica| !is_ollama(&replica.backend));
    let Some(model) = Model::of(&pool) else {
        let unknown = Model { name: name.into(), replicas: Vec::new() };
        return if takes_any_name() { Ok(description(&unknown)) } else { Err(not_found(name)) };
    };
    let mut hosts: Vec<_> =
        model.replicas.iter().filter(|replica| is_ollama(&replica.backend)).collect();
    let only_on_ollama = hosts.len() == model.replicas.len();
    let now = calls.gateway.now();
    // One that only rests may have a process to ask, and is not woken for this if it has none.
    let rests = |host: &Replica| host.backend.away().is_some();
    let only_on_ollama = only_on_ollama && !hosts.iter().any(|host| rests(host));
    hosts.retain(|host| host.backend.condition(now).can_serve() || rests(host));
    let mut failure = format!("no backend with model '{}' is up", model.name);
    for host in hosts {
        let body = json!({"model": host.model, "verbose": verbose.as_bool()}).to_string();
        match calls.ask(&host.backend, EngineCall::post("/api/show", body.as_bytes())).await {
            Ok(shown) => return Ok(shown),
            Err(cause) => failure = cause.to_string(),
        }
    }
    if only_on_ollama {
        return Err(Problem::unavailable(failure, Millis::ZERO));
    }
    Ok(description(&model))
}

/// The oldest Ollama's, since clients choose features by it.
pub(super) fn version(permissions: Permissions<'_>) -> Value {
    let numbers = |version: &String| -> Vec<u64> {
        version.split(['.', '-']).map_while(|part| part.parse().ok()).collect()
    };
    let backends = permissions.backends();
    let hosts = backends.iter().filter(|backend| is_ollama(backend));
    let oldest = hosts.filter_map(|host| host.facts()?.version.clone()).min_by_key(numbers);
    json!({"version": oldest.as_deref().unwrap_or(TRANSLATED_VERSION)})
}

fn tag(model: &Model, index: &mut FactsIndex) -> Value {
    let facts = model.facts(index);
    let mut tag = match facts.digest {
        Some(_) => facts.listing,
        // `ollama list` crashes on a digest shorter than 12 characters.
        None => {
            json!({"size": facts.size_bytes.unwrap_or(0), "digest": "0".repeat(64), "details": no_details()})
        }
    };
    tag["name"] = model.name.as_ref().into();
    tag["model"] = model.name.as_ref().into();
    tag
}

fn description(model: &Model) -> Value {
    let index = &mut FactsIndex::default();
    let meta = &model.facts(index).listing["meta"];
    // Clients look a model's figures up under the name of its architecture.
    let figures = [
        ("general.parameter_count", meta["n_params"].as_u64()),
        ("unknown.context_length", model.context()),
        ("unknown.embedding_length", meta["n_embd"].as_u64()),
    ];
    let mut info = json!({"general.architecture": "unknown"});
    for (name, figure) in figures.into_iter().filter(|(_, figure)| figure.is_some()) {
        info[name] = figure.into();
    }
    json!({"details": no_details(), "model_info": info, "capabilities": capabilities(model, index)})
}

/// What every backend of the model can do, of those for which that is configured or known.
fn capabilities(model: &Model, index: &mut FactsIndex) -> Vec<String> {
    const COMPLETION: &str = "completion";
    let of = |replica: &Replica| {
        let configured =
            Some(replica.backend.member().spec.capabilities.clone()).filter(|c| !c.is_empty());
        configured.or_else(|| {
            let known = &index.of(replica)?.capabilities;
            (!known.is_empty()).then(|| [&[COMPLETION.into()], &known[..]].concat())
        })
    };
    let common = model.replicas.iter().filter_map(of).reduce(|mut common, other| {
        common.retain(|capability| other.contains(capability));
        common
    });
    common.unwrap_or_else(|| vec![COMPLETION.into()])
}

fn no_details() -> Value {
    json!({"parent_model": "", "format": "", "family": "", "families": [], "parameter_size": "", "quantization_level": ""})
}
