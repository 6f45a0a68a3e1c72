//! `/debug/explain`: every backend's cost terms for a request that is not sent.

use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use http::{Method, StatusCode};
use serde_json::{Value, json};

use super::{Query, Rejection};
use crate::api::{Problem, Route};
use crate::config::Settings;
use crate::gateway::{Gateway, off_thread_if_large};
use crate::intake::{Admitted, Arrival, ContentReader, Permissions, RequestPath, take_in};
use crate::model::{ByteCount, Prompt, Tokens};
use crate::routing::{self, BackendQuery, ModelError, Request, Tried};

pub(super) async fn of_body(
    gateway: &Gateway,
    request: &Parts,
    query: &Query<'_>,
    body: Bytes,
) -> Result<Value, Rejection> {
    let path = query.text("path").unwrap_or_else(|| "/v1/chat/completions".into());
    let route @ Route::Inference(_) = Route::of(&Method::POST, &path) else {
        return Err(Rejection::bad(format!("{path} is not an inference route")));
    };
    let (settings, request_path) =
        (pool_of(gateway, query)?, RequestPath { only: None, path: path.to_string(), route });
    let refused = |problem: Problem| {
        let status = StatusCode::from_u16(problem.status).unwrap_or(StatusCode::BAD_REQUEST);
        Rejection::new(status, problem.message)
    };
    let permissions =
        Permissions { router: &gateway.router, settings: &settings, client: None, person: None };
    let (reader, charge) =
        (ContentReader::new(permissions, request, &request_path), gateway.memory.empty_charge());
    let mut content = off_thread_if_large(body.len(), move || reader.read(body, charge))
        .await
        .map_err(refused)?;
    if let Some(alias) = content.alias_with_defaults(permissions) {
        let (reader, size) =
            (ContentReader::new(permissions, request, &request_path), content.body.len());
        let charge = gateway.memory.empty_charge();
        let add = move || reader.add_defaults(content, &alias, charge);
        content = off_thread_if_large(size, add).await.map_err(refused)?;
    }
    let owners = &gateway.owners_of(&content.object_keys()).await.unwrap_or_default();
    let arrival = Arrival {
        head: request,
        request_path: &request_path,
        forbids_translation: false,
        content,
        owners,
        batch_input: None,
    };
    let admitted = take_in(permissions, arrival, gateway.now(), &mut fastrand::Rng::new());
    let Admitted { request, pool, rights, is_fallback, .. } = admitted.map_err(refused)?;
    let tried = Tried { is_fallback, ..Tried::default() };
    Ok(explain(
        gateway,
        &BackendQuery { request: Arc::new(request), pool, settings, rights, tried },
    ))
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
    let settings = pool_of(gateway, query)?;
    let pool =
        gateway.router.resolve(query.text("model").as_deref(), &settings).map_err(unresolved)?;
    Ok(explain(gateway, &BackendQuery::new(Arc::new(request), pool, settings)))
}

/// The pool that the query names, or else the first that lists its model.
fn pool_of(gateway: &Gateway, query: &Query<'_>) -> Result<Arc<Settings>, Rejection> {
    let by_model = || Some(gateway.listed_model(&query.text("model")?)?.upstream.name.to_string());
    super::pool_named(&gateway.settings(), query.text("pool").or_else(by_model).as_deref()).cloned()
}

fn explain(gateway: &Gateway, query: &BackendQuery) -> Value {
    json!(routing::explain(&gateway.router, query, gateway.now(), &mut fastrand::Rng::new()))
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
