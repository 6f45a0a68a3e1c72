//! Which code answers a request, and the faults that come before any answer.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use http::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use http::request::Parts;
use http::{Method, Request, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::body::{Frame, Incoming};
use serde::Deserialize;
use serde_json::{Value, json};

use super::dialect::Api;
use super::state::{Open, Shared};
use super::{inference, probes, sleep};
use crate::Fault;

pub(super) type Response = http::Response<UnsyncBoxBody<Bytes, io::Error>>;

const BODY_LIMIT: usize = 1 << 30;

/// An error closes the connection with no answer.
pub(super) async fn answer(
    shared: Arc<Shared>,
    request: Request<Incoming>,
) -> io::Result<Response> {
    let (head, body) = request.into_parts();
    let body = Limited::new(body, BODY_LIMIT).collect().await.map_err(io::Error::other)?.to_bytes();
    let mut response = if head.uri.path() == "/mock" {
        unauthorized(&shared, &head).unwrap_or_else(|| control(&shared, &head, &body))
    } else if shared.config.wake_ms.is_some() && sleep::PATHS.contains(&head.uri.path()) {
        shared.note_probe(&head);
        shared.outlast(&[Fault::Frozen]).await;
        match refusal(&shared, &head) {
            Some(refused) => refused,
            None => sleep::answer(&shared, &head).await,
        }
    } else if probes::PATHS.contains(&head.uri.path()) {
        shared.note_probe(&head);
        delay(&shared, |fault| if let Fault::SlowProbes(ms) = fault { Some(ms) } else { None })
            .await;
        refusal(&shared, &head).unwrap_or_else(|| probes::answer(&shared, head.uri.path()))
    } else {
        work(shared.open(&head, &body), &head, body).await?
    };
    if let Ok(name) = HeaderValue::from_str(&shared.config.name) {
        response.headers_mut().insert("x-mock-name", name);
    }
    Ok(response)
}

async fn work(mut open: Open, head: &Parts, body: Bytes) -> io::Result<Response> {
    let shared = open.shared.clone();
    if *shared.asleep.borrow() {
        shared.state.lock().stats.held_asleep += 1;
        let _ = shared.asleep.subscribe().wait_for(|is_asleep| !is_asleep).await;
    }
    delay(&shared, |fault| if let Fault::DelayHeaders(ms) = fault { Some(ms) } else { None }).await;
    let refused = refusal(&shared, head).map(Ok).or_else(|| {
        shared.state.lock().faults.take(|fault| match fault {
            Fault::Status(status) => Some(Ok(error(status, "injected fault"))),
            Fault::Reset => Some(Err(io::ErrorKind::ConnectionReset.into())),
            _ => None,
        })
    });
    let response = match (refused, Api::at(head.uri.path())) {
        (Some(refused), _) => refused,
        (None, Some(api)) if head.method == Method::POST => {
            return inference::answer(open, api, &body).await;
        }
        (None, _) if head.method == Method::GET && is_another_engines(head.uri.path()) => {
            Ok(json_reply(404, &json!({"detail": "Not Found"})))
        }
        (None, _) => Ok(echo(head, body).await),
    };
    open.answered = true;
    response
}

/// Discovery tells engines apart by these paths, so they must not echo.
fn is_another_engines(path: &str) -> bool {
    path.starts_with("/api/")
        || ["/", "/props", "/slots", "/info", "/model_info", "/get_model_info", "/ready"]
            .contains(&path)
}

async fn delay(shared: &Shared, pick: fn(Fault) -> Option<u64>) {
    shared.outlast(&[Fault::Frozen]).await;
    let ms = shared.state.lock().faults.take(pick);
    if let Some(ms) = ms {
        tokio::time::sleep(Duration::from_millis(ms)).await;
    }
}

fn refusal(shared: &Shared, head: &Parts) -> Option<Response> {
    unauthorized(shared, head).or_else(|| {
        let mut state = shared.state.lock();
        if state.faults.take_one(Fault::Loading) {
            return Some(error(503, "Loading model"));
        }
        let (status, kind, body) = state.stubs.get(head.uri.path())?;
        Some(reply(*status, kind, body.clone()))
    })
}

fn unauthorized(shared: &Shared, head: &Parts) -> Option<Response> {
    let key = shared.config.api_key.as_deref()?;
    let given = head.headers.get(AUTHORIZATION).and_then(|v| v.as_bytes().strip_prefix(b"Bearer "));
    (given != Some(key.as_bytes())).then(|| json_reply(401, &json!({"error": "Unauthorized"})))
}

/// Returns the body, after the milliseconds in a `delay_ms` query parameter.
async fn echo(head: &Parts, body: Bytes) -> Response {
    let mut query = head.uri.query().unwrap_or("").split('&');
    if let Some(ms) = query.find_map(|pair| pair.strip_prefix("delay_ms=")?.parse::<u32>().ok()) {
        tokio::time::sleep(Duration::from_millis(ms.into())).await;
    }
    reply(200, "application/octet-stream", body)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Change {
    slowdown: Option<f64>,
    /// Replaces those in force; an empty list heals.
    faults: Option<Vec<String>>,
    times: Option<u32>,
}

/// `GET /mock` gives the counts; `POST /mock` applies a [`Change`] first.
fn control(shared: &Shared, head: &Parts, body: &[u8]) -> Response {
    let apply = || {
        let change: Change = serde_json::from_slice(body)?;
        let slowdown = change.slowdown.map(|n| crate::spec::non_negative(&n.to_string()));
        let slowdown = slowdown.transpose()?;
        if let Some(faults) = change.faults {
            let faults: Vec<Fault> = faults.iter().map(|f| f.parse()).collect::<Result<_, _>>()?;
            shared.heal();
            faults.iter().for_each(|fault| shared.state.lock().faults.add(*fault, change.times));
        }
        if let Some(slowdown) = slowdown {
            shared.state.lock().engine.set_slowdown(slowdown);
        }
        Ok::<(), Box<dyn std::error::Error>>(())
    };
    match (head.method == Method::POST).then(apply) {
        Some(Err(cause)) => error(400, &cause.to_string()),
        _ => json_reply(200, &json!(shared.stats())),
    }
}

pub(super) fn error(status: u16, message: &str) -> Response {
    json_reply(status, &error_body(status, message))
}

pub(super) fn error_body(status: u16, message: &str) -> Value {
    let kind = match status {
        404 => "NotFoundError",
        ..500 => "BadRequestError",
        _ => "InternalServerError",
    };
    json!({"error": {"message": message, "type": kind, "param": null, "code": status}})
}

pub(super) fn json_reply(status: u16, body: &Value) -> Response {
    reply(status, "application/json", body.to_string().into())
}

pub(super) fn reply(status: u16, kind: &'static str, body: Bytes) -> Response {
    let mut response = Response::new(Full::new(body).map_err(|e| match e {}).boxed_unsync());
    *response.status_mut() = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

pub(super) fn chunked(
    kind: &'static str,
    chunks: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
) -> Response {
    let body = StreamBody::new(chunks.map(|chunk| chunk.map(Frame::data)));
    reply(200, kind, Bytes::new()).map(|_| body.boxed_unsync())
}
