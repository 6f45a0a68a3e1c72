//! `/debug/explain`: every backend's cost terms for a request that is not sent.

use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use http::{Method, StatusCode};
use serde_json::{Value, json};

use super::{Query, Rejection};
use crate::api::{Problem, Route};
use crate::gateway::Gateway;
use crate::intake::{Asker, Prepared};
use crate::model::{ByteCount, Prompt, Tokens};
use crate::routing::{self, Inquiry, ModelError, Request};

pub(super) async fn of_body(
    gateway: &Gateway,
    request: &Parts,
    query: &Query<'_>,
    body: Bytes,
) -> Result<Value, Rejection> {
    let path = query.text("path").unwrap_or_else(|| "/v1/chat/completions".into());
    let Route::Inference(api) = Route::of(&Method::POST, &path) else {
        return Err(Rejection::bad(format!("{path} is not an inference route")));
    };
    let settings = gateway.settings();
    let refused = |problem: Problem| {
        let status = StatusCode::from_u16(problem.status).unwrap_or(StatusCode::BAD_REQUEST);
        Rejection::new(status, problem.message)
    };
    let asker = Asker { gateway, settings: &settings, client: None };
    let prepared = Prepared::inference(asker, api, &request.headers, &body).await;
    let Prepared { request, pool, rights, tried, .. } = prepared.map_err(refused)?;
    Ok(explain(gateway, &Inquiry { request: Arc::new(request), pool, settings, rights, tried }))
}

/// For a prompt that no backend has seen. Unlike a real one, it tells nothing about the prompts of
/// others, so it counts as a read.
pub(super) fn of_size(gateway: &Gateway, query: &Query<'_>) -> Result<Value, Rejection> {
    let bytes = ByteCount(query.number::<u32>("prompt_bytes")?.unwrap_or(0).into());
    let request = Request {
        prompt: Prompt { bytes, ..Prompt::default() },
        max_tokens: query.number::<u32>("max_tokens")?.map(|tokens| Tokens(tokens.into())),
        stream: true,
        ..Request::default()
    };
    let pool = gateway.resolve(query.text("model").as_deref()).map_err(unresolved)?;
    Ok(explain(gateway, &Inquiry::new(Arc::new(request), pool, gateway.settings())))
}

fn explain(gateway: &Gateway, inquiry: &Inquiry) -> Value {
    json!(routing::explain(&gateway.router, inquiry, gateway.now(), &mut fastrand::Rng::new()))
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
