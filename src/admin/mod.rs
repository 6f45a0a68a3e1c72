//! The gateway's own routes: health, metrics, the dashboard, `/debug` and `/admin`.

mod app;
mod backends;
mod changes;
mod clients;
pub(crate) mod dashboard;
mod devices;
mod dry_run;
mod exposition;
mod history;
mod keys;
mod pools;
mod query;
mod reports;
mod routes;
mod status;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::header::{self, HeaderValue};
use http::request::Parts;
use http::{Method, Response, StatusCode};
use serde_json::{Value, json};

use crate::access::{self, WebOrigin};
pub(crate) use crate::config::Port;
use crate::config::{Settings, UpstreamId};
use crate::gateway::{Gateway, UsageError};
pub(crate) use app::App;
pub(crate) use backends::BackendReply;
pub(crate) use history::{explain, list_stories};
pub(crate) use keys::{KEY_ID_DIGITS, KeyReply};
pub(crate) use pools::PoolStatus;
use query::Query;
use reports::Reports;
pub(crate) use routes::owns;
use routes::{AdminEndpoint, AdminRoute};
pub(crate) use status::{BackendStatus, Status};

/// Checks who asks, and answers. `path` is the normalised one. Health is that of `pool`, if the
/// path leads to one.
pub(crate) async fn answer(
    gateway: &Arc<Gateway>,
    port: Port,
    request: &Parts,
    path: &str,
    pool: Option<&Settings>,
    body: Bytes,
) -> Response<Bytes> {
    let answered = match authorize(&gateway.settings(), port, request, path) {
        Ok(()) => route(gateway, port, request, path, pool, body).await,
        Err(rejection) => Err(rejection),
    };
    answered.unwrap_or_else(Rejection::into_response)
}

/// For the control socket, whose permissions stand in for the key.
pub(crate) async fn answer_trusted(
    gateway: &Arc<Gateway>,
    request: &Parts,
    body: Bytes,
) -> Response<Bytes> {
    let path = percent_encoding::percent_decode_str(request.uri.path()).decode_utf8_lossy();
    route(gateway, Port::Admin, request, &path, None, body)
        .await
        .unwrap_or_else(Rejection::into_response)
}

fn authorize(
    settings: &Settings,
    port: Port,
    request: &Parts,
    path: &str,
) -> Result<(), Rejection> {
    let endpoint = routes::find(path).map(|route| route.endpoint);
    let is_health = endpoint.is_some_and(AdminEndpoint::is_health);
    // On the data port the location has judged who may ask for health.
    let is_judged = port == Port::Data && is_health;
    let origin = access::web_origin(request, settings);
    if !is_judged && matches!(origin, WebOrigin::Foreign | WebOrigin::DesktopApp(_)) {
        return Err(Rejection::new(StatusCode::FORBIDDEN, "this Origin is not in allowed_origins"));
    }
    let only_reads = matches!(request.method, Method::GET | Method::HEAD);
    let why = match port {
        Port::Metrics if endpoint == Some(AdminEndpoint::Metrics) => return Ok(()),
        Port::Metrics => {
            return Err(Rejection::new(StatusCode::NOT_FOUND, "this port serves /metrics alone"));
        }
        _ if is_health => return Ok(()),
        Port::Admin if request.uri.path().starts_with("/v1/") => {
            let why = "this is the admin port; clients use the port that dio is `listening on`";
            return Err(Rejection::new(StatusCode::NOT_FOUND, why));
        }
        _ if !only_reads => "this method needs the admin key",
        Port::Admin
            if settings.admin_key.is_some() || endpoint.is_some_and(AdminEndpoint::needs_key) =>
        {
            "this route needs the admin key"
        }
        Port::Admin if access::has_loopback_host(request) => return Ok(()),
        Port::Admin => "a Host other than loopback needs the admin key",
        // Behind a local nginx, every client looks like loopback.
        Port::Data => "this route needs the admin key on the data port",
    };
    match &settings.admin_key {
        Some(key) if access::presents_key(&request.headers, [key]) => Ok(()),
        Some(_) => Err(Rejection {
            asks_for_key: endpoint == Some(AdminEndpoint::Dashboard) && is_from_browser(request),
            ..Rejection::new(StatusCode::UNAUTHORIZED, why)
        }),
        None => Err(Rejection::new(
            StatusCode::UNAUTHORIZED,
            format!("{why}; no admin_key is set, so only admin_listen may be read"),
        )),
    }
}

fn is_from_browser(request: &Parts) -> bool {
    let accepted = request.headers.get(header::ACCEPT).and_then(|value| value.to_str().ok());
    accepted.is_some_and(|types| types.contains("text/html"))
}

async fn route(
    gateway: &Arc<Gateway>,
    port: Port,
    request: &Parts,
    path: &str,
    pool: Option<&Settings>,
    body: Bytes,
) -> Result<Response<Bytes>, Rejection> {
    let Some(AdminRoute { endpoint, methods: allowed, argument }) = routes::find(path) else {
        return Err(Rejection::new(StatusCode::NOT_FOUND, "no such route"));
    };
    if !allowed.split(", ").any(|method| method == request.method) {
        let rejection = Rejection::new(StatusCode::METHOD_NOT_ALLOWED, format!("use {allowed}"));
        let mut response = rejection.into_response();
        response.headers_mut().insert(header::ALLOW, HeaderValue::from_static(allowed));
        return Ok(response);
    }
    let (query, reports) =
        (Query(request.uri.query().unwrap_or_default()), || Reports::of(gateway));
    let report = match endpoint {
        AdminEndpoint::Health => {
            let reports = reports().for_health(pool);
            return Ok(verdict(reports.can_serve(), &reports.health()));
        }
        AdminEndpoint::Ready => {
            let ready = gateway.ready.load(Relaxed);
            return Ok(verdict(ready, &json!({"status": if ready { "ok" } else { "stopping" }})));
        }
        AdminEndpoint::Live => json!({"status": "ok"}),
        AdminEndpoint::Dashboard => return Ok(dashboard::page(StatusCode::OK)),
        AdminEndpoint::Metrics => {
            let mut text = exposition::render(gateway).map_err(|error| {
                Rejection::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
            })?;
            let is_admin = access::presents_key(&request.headers, &gateway.settings().admin_key);
            if port == Port::Metrics && !is_admin {
                text = without_clients(&text);
            }
            return Ok(respond(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", text));
        }
        AdminEndpoint::Status => json!(Status::of(gateway).await),
        AdminEndpoint::Usage => {
            let failed = |error: UsageError| {
                Rejection::new(StatusCode::SERVICE_UNAVAILABLE, error.to_string())
            };
            let rows = gateway.usage(&query.of_usage()?).await.map_err(failed)?;
            let text = serde_json::to_string(&rows).unwrap_or_default();
            return Ok(respond(StatusCode::OK, "application/json", text));
        }
        AdminEndpoint::Events => history::events(gateway, &query)?,
        AdminEndpoint::Charts => history::charts(gateway, &query)?,
        AdminEndpoint::Stories => history::stories(gateway, &query)?,
        AdminEndpoint::DebugMetrics => reports().metrics(),
        AdminEndpoint::Workers => reports().workers(),
        AdminEndpoint::Engine => reports().engine(),
        AdminEndpoint::Affinity => reports().affinity(),
        AdminEndpoint::Admission => reports().admission(),
        AdminEndpoint::Predictions => {
            reports().predictions(query.number("limit")?.unwrap_or(usize::MAX))
        }
        AdminEndpoint::Explain if request.method == Method::POST => {
            dry_run::of_body(gateway, request, &query, body).await?
        }
        AdminEndpoint::Explain => dry_run::of_size(gateway, &query)?,
        AdminEndpoint::ClearRefused => {
            json!({"cleared": gateway.router.killers.clear_all()})
        }
        AdminEndpoint::Refused => reports::refused(&gateway.router),
        AdminEndpoint::ResetStats => {
            gateway.router.reset_stats();
            json!({"status": "ok"})
        }
        AdminEndpoint::OriginalAdd => backends::add_as_original(gateway, &body).await?,
        AdminEndpoint::OriginalRemove => backends::remove_as_original(gateway, argument).await?,
        AdminEndpoint::Description => {
            return Ok(respond(
                StatusCode::OK,
                "application/json",
                include_str!("openapi.json").into(),
            ));
        }
        AdminEndpoint::Keys if request.method == Method::POST => {
            return Ok(created(&keys::add(gateway, &body).await?));
        }
        AdminEndpoint::Keys => keys::list(gateway),
        AdminEndpoint::Key => keys::revoke(gateway, argument).await?,
        AdminEndpoint::Backends if request.method == Method::POST => {
            return Ok(created(&json!(backends::add(gateway, &body).await?)));
        }
        AdminEndpoint::Backends => backends::list(gateway),
        AdminEndpoint::Backend if request.method == Method::DELETE => {
            backends::remove(gateway, argument, &query).await?
        }
        AdminEndpoint::Backend => json!(backends::one(gateway, argument)?),
        AdminEndpoint::Drain => {
            json!(backends::drain(gateway, argument, request.method == Method::PUT, &query).await?)
        }
    };
    Ok(verdict(true, &report))
}

/// Without a name, the only pool or the default one.
fn pool_named<'a>(
    settings: &'a Arc<Settings>,
    name: Option<&str>,
) -> Result<&'a Arc<Settings>, Rejection> {
    let pool = name.map_or(settings.usual_pool(), |name| settings.pool(UpstreamId::of(name)));
    pool.ok_or_else(|| {
        let names = Vec::from_iter(settings.pools().iter().map(|pool| &*pool.upstream.name));
        let unknown = name.map(|name| format!("no pool {name:?}; ")).unwrap_or_default();
        Rejection::bad(format!("{unknown}name a `pool`: {}", names.join(", ")))
    })
}

/// `metrics_listen` is open to the network, so it names no client to a scraper without the key.
fn without_clients(page: &str) -> String {
    page.split_inclusive('\n').filter(|series| !series.contains("client_name=\"")).collect()
}

struct Rejection {
    status: StatusCode,
    message: String,
    /// It is answered with the dashboard, which holds no figure until it is given the key.
    asks_for_key: bool,
}

impl Rejection {
    fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), asks_for_key: false }
    }

    fn bad(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    fn not_found(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    fn conflict(message: impl Into<String>) -> Self {
        Self::new(StatusCode::CONFLICT, message)
    }

    fn into_response(self) -> Response<Bytes> {
        let (kind, code) = match self.status {
            StatusCode::BAD_REQUEST => ("dio_bad_request", None),
            StatusCode::UNAUTHORIZED => ("dio_unauthorized", Some("unauthorized")),
            status if status.is_server_error() => ("server_error", None),
            _ => ("invalid_request_error", None),
        };
        let body = json!({"error": {"message": self.message, "type": kind, "code": code}});
        let mut response = match self.asks_for_key {
            true => dashboard::page(self.status),
            false => respond(self.status, "application/json", body.to_string()),
        };
        if self.status == StatusCode::UNAUTHORIZED {
            response
                .headers_mut()
                .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

fn created(body: &Value) -> Response<Bytes> {
    respond(StatusCode::CREATED, "application/json", body.to_string())
}

fn verdict(is_good: bool, body: &Value) -> Response<Bytes> {
    let status = if is_good { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    respond(status, "application/json", body.to_string())
}

fn respond(status: StatusCode, content_type: &'static str, body: String) -> Response<Bytes> {
    let length = HeaderValue::from(body.len());
    let mut response = Response::new(Bytes::from(body));
    *response.status_mut() = status;
    response.headers_mut().extend([
        (header::CONTENT_TYPE, HeaderValue::from_static(content_type)),
        (header::CONTENT_LENGTH, length),
        (header::CACHE_CONTROL, HeaderValue::from_static("no-store")),
        (header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff")),
    ]);
    response
}
