//! Whether a backend's URL leads to its API.
//!
//! Where its path has a version in it, and ends in neither `/v1` nor `/chat/completions`, the model
//! list is asked for once in both places, since `/llm/v2` may also be a prefix. A paid API with no
//! model list is posted `{}`, which runs no model, and is `misconfigured` unless a route exists.

use http::StatusCode;

use super::client::{CallError, EngineCall, EngineClient};
use crate::config::{Address, ApiRoot};
use crate::engines::{self, EngineReply, MODELS_PATH, Probe};

/// A server that has none of these runs no model for anyone.
const INFERENCE_PATHS: [&str; 8] = [
    "/v1/chat/completions",
    "/v1/messages",
    "/v1/responses",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/rerank",
    "/v1/audio/transcriptions",
    "/v1/audio/speech",
];

/// A version in a URL may be the API's own, or a part of a prefix. The model list shows which.
pub(super) async fn find_api_root(
    client: &EngineClient,
    guess: &Address,
) -> Result<ApiRoot, CallError> {
    let call = EngineCall::get(MODELS_PATH);
    let under_v1 = client.call_at(&guess.with_api_root(ApiRoot::UnderV1), &call).await?;
    let at_base = client.call_at(&guess.with_api_root(ApiRoot::AtBase), &call).await?;
    let models = engines::models(&engines::json(&under_v1));
    // llama.cpp has its list in both places, and other routes only under /v1.
    let is_engine =
        models.is_some() && engines::by_model_list(&under_v1, models.as_deref()).is_some();
    let statuses = [under_v1.status(), at_base.status()];
    match statuses.map(|status| status == StatusCode::NOT_FOUND) {
        _ if is_engine => Ok(ApiRoot::UnderV1),
        // A proxy whose engine is away says nothing about the engine's routes.
        _ if statuses.iter().all(StatusCode::is_server_error) => {
            Err(CallError::Unreachable(format!("{MODELS_PATH} answers {}", under_v1.status())))
        }
        [true, false] => Ok(ApiRoot::AtBase),
        [false, true] => Ok(ApiRoot::UnderV1),
        _ => Ok(guess.api_root),
    }
}

/// For a backend with no health route and no model list. An empty request runs no model.
pub(super) async fn probe_inference(client: &EngineClient) -> Result<Probe, CallError> {
    let mut first = None;
    for path in INFERENCE_PATHS {
        let reply = client.call(&EngineCall::post(path, b"{}")).await?;
        if shows_a_route(&reply, client.has_key()) {
            return Ok(Probe::Up);
        }
        first.get_or_insert_with(|| {
            format!("{} answers {}", client.address().full_path(path), reply.status())
        });
    }
    Ok(Probe::Misconfigured(format!(
        "no API answers at its `url`: {}; write the whole URL, up to /chat/completions",
        first.unwrap_or_default()
    )))
}

fn shows_a_route(reply: &EngineReply, has_key: bool) -> bool {
    match reply.status().as_u16() {
        // A web site may answer any path with a page.
        200..=299 => !engines::json(reply).is_null(),
        401 | 403 => !has_key,
        // Some servers say so of the model that the request lacks.
        404 => engines::json(reply)["error"]["code"] == "model_not_found",
        300..=399 | 405 | 501 => false,
        _ => true,
    }
}
