//! What each engine says about itself, and where. A file per engine.

mod llama_cpp;
pub(super) mod ollama;
mod openai;
mod sglang;
#[cfg(test)]
mod tests;
mod tgi;
mod vllm;

use http::StatusCode;
use serde_json::Value;

use super::client::{CallError, Client, Reply};
use super::prometheus::Page;
use crate::config::Engine;
use crate::routing::{Facts, Gauges, ModelFacts, Probe};

const KEY_REJECTED: &str = "it rejects the configured key";

/// Asks for the backend's health on the first path that it has.
pub(super) async fn probe(client: &Client, engine: Engine) -> Probe {
    let own_paths: &[&str] = match engine {
        Engine::Ollama => &["/"],
        // Its `/health` generates a token, except in releases that have no `/ready`.
        Engine::Sglang => &["/ready", "/health"],
        _ => &["/health"],
    };
    let configured = client.spec().health_path.as_deref();
    let mut status = StatusCode::NOT_FOUND;
    for path in configured.iter().chain(own_paths).chain(&[openai::MODELS]) {
        let reply = match client.get(path).await {
            Ok(reply) => reply,
            Err(error) => return error.into(),
        };
        status = reply.status();
        if let Some(probe) = health(&reply, path, engine, client.has_key()) {
            return probe;
        }
    }
    if status.is_client_error() && !client.spec().models.is_empty() {
        return Probe::Up;
    }
    Probe::Misconfigured(format!("it has no health route, and /v1/models answers {status}"))
}

/// `None` when the backend has no such route.
fn health(reply: &Reply, path: &str, engine: Engine, has_key: bool) -> Option<Probe> {
    let says_loading = || text(reply).to_ascii_lowercase().contains("loading");
    Some(match reply.status().as_u16() {
        401 if has_key => Probe::Misconfigured(KEY_REJECTED.into()),
        403 if engine == Engine::Ollama && reply.body().is_empty() => Probe::Misconfigured(
            "Ollama refuses this host name; use its IP address or localhost".into(),
        ),
        // With no key of ours, it is waiting for the client's own.
        200..=299 | 401 | 403 | 429 => Probe::Up,
        503 if engine == Engine::Sglang && path == "/ready" || says_loading() => Probe::Loading,
        501 | ..=499 => return None,
        status => Probe::Down(format!("{path} answers {status}")),
    })
}

impl From<CallError> for Probe {
    fn from(error: CallError) -> Self {
        match error {
            CallError::TimedOut => Self::Slow,
            CallError::Unreachable(reason) => Self::Down(reason),
            CallError::Misconfigured(_) | CallError::TooLarge => {
                Self::Misconfigured(error.to_string())
            }
        }
    }
}

/// Finds the engine and its models. `before` saves asking again what kind of engine it is.
pub(super) async fn discover(client: &Client, before: Option<&Facts>) -> Result<Facts, CallError> {
    let configured = client.spec().engine;
    let known = configured.or(before.map(|facts| facts.engine));
    if known == Some(Engine::Ollama)
        && let Some(facts) = ollama::discover(client).await?
    {
        return Ok(facts);
    }
    let reply = client.get(openai::MODELS).await?;
    let models = openai::models(&json(&reply));
    check_key(client, &reply)?;
    let had_list = before.is_some_and(|facts| facts.models.is_some());
    let status = reply.status();
    if matches!(status.as_u16(), 429 | 502..=504) || status.is_server_error() && had_list {
        return Err(CallError::Unreachable(format!("/v1/models answers {status}")));
    }
    let known = known.filter(|engine| *engine != Engine::Ollama);
    let engine = match configured.or(signature(&reply, models.as_deref())).or(known) {
        Some(engine) => engine,
        None => fingerprint(client, models.is_some()).await?,
    };
    let mut facts = Facts { engine, models, ..Facts::default() };
    match engine {
        Engine::Ollama => facts = ollama::discover(client).await?.unwrap_or(facts),
        Engine::Vllm => facts.version = version(&fetch(client, "/version").await?["version"]),
        Engine::LlamaCpp => llama_cpp::describe(&mut facts, &fetch(client, "/props").await?),
        Engine::Tgi => tgi::describe(&mut facts, &json(&client.get("/info").await?)),
        Engine::Sglang | Engine::OpenAi => {}
    }
    Ok(facts)
}

/// The engine that a model list gives away.
fn signature(reply: &Reply, models: Option<&[ModelFacts]>) -> Option<Engine> {
    let owner = models.and_then(<[_]>::first).and_then(|model| model.listing["owned_by"].as_str());
    match owner.unwrap_or_default() {
        "vllm" => Some(Engine::Vllm),
        "sglang" => Some(Engine::Sglang),
        "llamacpp" => Some(Engine::LlamaCpp),
        // Another gateway, which also answers as Ollama does.
        owner if owner.starts_with("dio/") => Some(Engine::OpenAi),
        _ if reply.headers().get("server").is_some_and(|s| s == "llama.cpp") => {
            Some(Engine::LlamaCpp)
        }
        _ => None,
    }
}

async fn fingerprint(client: &Client, lists_models: bool) -> Result<Engine, CallError> {
    if text(&client.get("/").await?).trim() == ollama::GREETING {
        return Ok(Engine::Ollama);
    }
    if json(&client.get("/info").await?)["router"].is_string() {
        return Ok(Engine::Tgi);
    }
    // These two keep their metrics open when a key guards the model list.
    if !lists_models && let Ok(reply) = client.get("/metrics").await {
        let page = Page::parse(text(&reply));
        for (prefix, engine) in [("vllm:", Engine::Vllm), ("sglang:", Engine::Sglang)] {
            if page.has_prefix(prefix) {
                return Ok(engine);
            }
        }
    }
    Ok(Engine::OpenAi)
}

/// The gauges on a metrics page, by whichever engine's names it uses.
pub(crate) fn gauges(reply: &Reply) -> Option<Gauges> {
    let page = Page::parse(text(reply));
    let dialects = [vllm::gauges, sglang::gauges, tgi::gauges, llama_cpp::gauges];
    let mut gauges = dialects.iter().map(|read| read(&page)).find(|g| *g != Gauges::default())?;
    for share in [&mut gauges.kv_usage, &mut gauges.prefix_hit_rate] {
        *share = share.map(|share| share.min(1.0));
    }
    let started = page.series("process_start_time_seconds").next().map(|sample| sample.value);
    gauges.started_at = started.or_else(|| llama_cpp::started_at(reply));
    Some(gauges)
}

async fn fetch(client: &Client, path: &str) -> Result<Value, CallError> {
    let reply = client.get(path).await?;
    check_key(client, &reply).map(|()| json(&reply))
}

fn check_key(client: &Client, reply: &Reply) -> Result<(), CallError> {
    if reply.status() == StatusCode::UNAUTHORIZED && client.has_key() {
        return Err(CallError::Misconfigured(KEY_REJECTED.into()));
    }
    Ok(())
}

/// Null unless the reply is a success, and JSON.
pub(crate) fn json(reply: &Reply) -> Value {
    let body = reply.status().is_success().then(|| serde_json::from_slice(reply.body()).ok());
    body.flatten().unwrap_or_default()
}

fn text(reply: &Reply) -> &str {
    str::from_utf8(reply.body()).unwrap_or_default()
}

/// Text from an engine that is fit to show: short, and on one line.
fn label(value: &Value, most_bytes: usize) -> Option<String> {
    let fits =
        |text: &&str| (1..=most_bytes).contains(&text.len()) && !text.contains(char::is_control);
    value.as_str().filter(fits).map(String::from)
}

fn version(value: &Value) -> Option<String> {
    label(value, 64)
}

/// An entry of a model list, whose name is under `key`.
fn model(listing: &Value, key: &str) -> Option<ModelFacts> {
    let name = label(&listing[key], 1024)?;
    Some(ModelFacts { name, listing: listing.clone(), ..ModelFacts::default() })
}

fn positive(value: &Value) -> Option<u64> {
    value.as_u64().filter(|number| *number > 0)
}
