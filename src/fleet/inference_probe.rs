//! The probe of a backend with no health route and no model list, such as a paid API.
//!
//! It is posted `{}`, which runs no model, and is `misconfigured` unless a route exists.

use super::call_error::CallError;
use super::client::{EngineCall, EngineClient};
use crate::engines::{self, EngineReply, Probe};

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
