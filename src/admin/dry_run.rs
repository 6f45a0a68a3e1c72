//! `/debug/explain`: every backend's cost terms for a request that is not sent.

use std::sync::Arc;

use bytes::Bytes;
use http::StatusCode;
use http::request::Parts;
use serde_json::{Value, json};

use super::{Query, Rejection};
use crate::gateway::Gateway;
use crate::routing::{Limits, ModelError, Prompt, Request};

pub(super) async fn of_body(
    gateway: &Gateway,
    request: &Parts,
    query: &Query<'_>,
    body: Bytes,
) -> Result<Value, Rejection> {
    let path = query.text("path").unwrap_or_else(|| "/v1/chat/completions".into());
    match crate::proxy::explain(gateway, &path, &request.headers, body).await {
        Ok(explanation) => Ok(json!(explanation)),
        Err(problem) => {
            let status = StatusCode::from_u16(problem.status).unwrap_or(StatusCode::BAD_REQUEST);
            Err(Rejection::new(status, problem.message))
        }
    }
}

/// For a prompt that no backend has seen. Unlike a real one, it tells nothing about the prompts of
/// others, so it needs no key.
pub(super) fn of_size(gateway: &Gateway, query: &Query<'_>) -> Result<Value, Rejection> {
    let bytes = query.number::<u32>("prompt_bytes")?.unwrap_or(0).into();
    let request = Request {
        prompt: Prompt { bytes, ..Prompt::default() },
        max_tokens: query.number::<u32>("max_tokens")?.map(u64::from),
        stream: true,
        ..Request::default()
    };
    let pool = gateway.router.resolve(query.text("model").as_deref()).map_err(unresolved)?;
    let (limits, mut rng) = (Limits::default(), fastrand::Rng::new());
    Ok(json!(gateway.router.explain(&Arc::new(request), &pool, &limits, gateway.now(), &mut rng)))
}

fn unresolved(error: ModelError) -> Rejection {
    match error {
        ModelError::Undiscovered => {
            Rejection::new(StatusCode::SERVICE_UNAVAILABLE, "no backend has listed that model yet")
        }
        ModelError::Unknown { on_offer } => Rejection::new(
            StatusCode::NOT_FOUND,
            format!("no such model; there are: {}", on_offer.join(", ")),
        ),
        ModelError::Ambiguous { on_offer } => {
            Rejection::bad(format!("name a model: {}", on_offer.join(", ")))
        }
    }
}
