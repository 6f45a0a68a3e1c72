//! Ollama requests with nothing to answer, which load or unload a model.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::future::join_all;
use http::{HeaderMap, Response};
use serde_json::json;

use super::{BackendCalls, is_ollama, json_response};
use crate::api::{Api, Json, Problem};
use crate::config::Priority;
use crate::fleet::client::EngineCall;
use crate::gateway::Gateway;
use crate::routing::{Pool, Replica};

const UNLOAD_TIMEOUT: Duration = Duration::from_secs(30);

/// Takes a request with no prompt, messages or input. `None` leaves it to an Ollama host.
pub(crate) async fn residency(
    gateway: &Gateway,
    api: Api,
    (pool, priority): (&Arc<Pool>, Priority),
    client_model: &str,
    body: &[u8],
) -> Option<Response<Bytes>> {
    let [keep_alive] = Json::parse(body).ok()?.pick_in_any_case(["keep_alive"]);
    let (hosts, others): (Vec<_>, Vec<_>) =
        pool.replicas().into_iter().partition(|replica| is_ollama(&replica.backend));
    let unloads = is_zero(keep_alive);
    if unloads {
        if let Err(problem) = unload(gateway, &hosts, client_model).await {
            return Some(problem.response(api.envelope()));
        }
    } else if !others.iter().any(|replica| replica.backend.is_available(gateway.now())) {
        return None;
    } else if pool.why_asleep(gateway.now()).is_some() {
        gateway.router.ask_to_wake(pool, priority, gateway.now());
    }
    let answer = api.answer_without_prompt(client_model, unloads, SystemTime::now())?;
    Some(json_response(&answer))
}

/// Goes to every live host with the model: one may have loaded it since it was last polled, and
/// on the others this does nothing.
async fn unload(gateway: &Gateway, hosts: &[Replica], client_model: &str) -> Result<(), Problem> {
    let calls = BackendCalls { gateway, credentials: &HeaderMap::new() };
    let mut live = Vec::new();
    for host in hosts {
        if host.backend.condition(gateway.now()).can_serve() {
            live.push(unload_from(calls, host, host.model.as_deref().unwrap_or(client_model)));
        }
    }
    let failures: Vec<_> = join_all(live).await.into_iter().flatten().collect();
    if failures.is_empty() {
        Ok(())
    } else {
        Err(Problem::new(502, "bad_gateway", format!("cannot unload: {}", failures.join("; "))))
    }
}

/// Returns why it failed.
async fn unload_from(calls: BackendCalls<'_>, host: &Replica, model: &str) -> Option<String> {
    let body = json!({"model": model, "keep_alive": 0, "stream": false}).to_string();
    let call = EngineCall {
        timeout: UNLOAD_TIMEOUT,
        ..EngineCall::post("/api/generate", body.as_bytes())
    };
    calls.ask(&host.backend, call).await.err().map(|error| error.to_string())
}

/// A number of seconds, or one of Go's durations.
fn is_zero(keep_alive: Json<'_>) -> bool {
    let Some(text) = keep_alive.name() else {
        return keep_alive.as_f64() == Some(0.0);
    };
    text.contains('0') && text.chars().all(|c| "0.+-hmnsuµ".contains(c))
}

#[test]
fn only_a_zero_keep_alive_unloads() {
    let unloads = |value: &str| is_zero(Json::parse(value.as_bytes()).unwrap());
    assert!(["0", "0.0", r#""0""#, r#""0s""#, r#""0h0m0s""#].into_iter().all(unloads));
    assert!(!["null", "-1", r#""""#, r#""10m""#, r#""0.5s""#].into_iter().any(unloads));
}
