//! Routes that describe the fleet's models, as one engine would describe its own.

mod facts_index;
mod ollama;
mod openai;
mod residency;
mod usage;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, Response};
use serde_json::Value;

use self::facts_index::FactsIndex;
pub(crate) use self::residency::residency;
pub(crate) use self::usage::{USAGE, usage};
use crate::access;
use crate::api::{Envelope, Problem};
use crate::config::Settings;
use crate::engines::{self, ModelFacts, OLLAMA_GREETING};
use crate::fleet::CallError;
use crate::fleet::client::EngineCall;
use crate::gateway::Gateway;
use crate::intake::{Permissions, why_not_found};
use crate::model::Millis;
use crate::routing::{Backend, ModelError, Pool, Replica};

/// The longest that a list waits for one backend's part of it.
const LIST_TIMEOUT: Duration = Duration::from_secs(2);

enum CatalogRoute<'a> {
    Greeting,
    Models,
    Model(&'a str),
    Tags,
    Show,
    Running,
    Version,
}

fn route<'a>(method: &Method, path: &'a str) -> Option<CatalogRoute<'a>> {
    if !matches!(*method, Method::GET | Method::HEAD) {
        return (method == Method::POST && path == "/api/show").then_some(CatalogRoute::Show);
    }
    Some(match path {
        "/" => CatalogRoute::Greeting,
        "/v1/models" | "/v1/models/" | "/models" => CatalogRoute::Models,
        "/api/tags" => CatalogRoute::Tags,
        "/api/ps" => CatalogRoute::Running,
        "/api/version" => CatalogRoute::Version,
        _ => CatalogRoute::Model(path.strip_prefix("/v1/models/")?),
    })
}

pub(crate) fn owns(method: &Method, path: &str) -> bool {
    route(method, path).is_some()
}

/// `path` is decoded and normalised.
pub(crate) async fn answer(
    gateway: &Gateway,
    permissions: Permissions<'_>,
    request: &Parts,
    path: &str,
    body: Bytes,
) -> Response<Bytes> {
    let none = HeaderMap::new();
    let passes = credentials_pass(&request.headers, permissions.settings);
    let calls =
        BackendCalls { gateway, credentials: if passes { &request.headers } else { &none } };
    let answered = match route(&request.method, path) {
        Some(CatalogRoute::Greeting) => return greeting(permissions),
        Some(CatalogRoute::Models) => Ok(openai::list(permissions, calls).await),
        Some(CatalogRoute::Model(name)) => openai::one(permissions, calls, name).await,
        Some(CatalogRoute::Tags) => Ok(ollama::tags(permissions, gateway).await),
        Some(CatalogRoute::Show) => ollama::show(permissions, calls, &body).await,
        Some(CatalogRoute::Running) => Ok(ollama::running(permissions, calls).await),
        Some(CatalogRoute::Version) => Ok(ollama::version(permissions)),
        None => Err(Problem::new(404, "not_found", "no such route")),
    };
    let envelope = Envelope::of_path(path);
    answered.map_or_else(|problem| problem.response(envelope), |value| json_response(&value))
}

/// The gateway's own keys never reach an engine.
fn credentials_pass(headers: &HeaderMap, settings: &Settings) -> bool {
    !settings.asks_for_keys() && !access::presents_key(headers, &settings.admin_key)
}

#[derive(Debug, thiserror::Error)]
enum Unanswered {
    #[error("backend {backend}: {cause}")]
    Call { backend: String, cause: CallError },
    #[error("backend {backend}: {path} answers {status}")]
    Status { backend: String, path: String, status: http::StatusCode },
}

/// Asks backends on a client's behalf.
#[derive(Clone, Copy)]
struct BackendCalls<'a> {
    gateway: &'a Gateway,
    credentials: &'a HeaderMap,
}

impl BackendCalls<'_> {
    async fn ask(self, backend: &Backend, call: EngineCall<'_>) -> Result<Value, Unanswered> {
        let call = EngineCall { client: Some(self.credentials), ..call };
        let reply = self.gateway.fleet.call(&backend.id, &call).await;
        let backend = backend.id.to_string();
        let reply = reply.map_err(|cause| Unanswered::Call { backend: backend.clone(), cause })?;
        let answer = Some(engines::json(&reply)).filter(|answer| !answer.is_null());
        answer.ok_or(Unanswered::Status { backend, path: call.path.into(), status: reply.status() })
    }

    /// The entries under `key`, or none if the backend does not give them in time.
    async fn list(self, backend: &Backend, path: &str, key: &str) -> Vec<Value> {
        let answer =
            self.ask(backend, EngineCall { timeout: LIST_TIMEOUT, ..EngineCall::get(path) }).await;
        answer.ok().and_then(|answer| answer[key].as_array().cloned()).unwrap_or_default()
    }
}

/// A model, and the backends that list it.
struct Model {
    /// As its first backend spells it, or as `model_names` does.
    name: Arc<str>,
    replicas: Vec<Replica>,
}

impl Model {
    fn of(pool: &Pool) -> Option<Self> {
        let mut replicas = pool.replicas();
        replicas.retain(|replica| replica.model.is_some());
        replicas.sort_by_key(|replica| !is_ollama(&replica.backend));
        let first = replicas.first()?;
        let name = if first.is_renamed { pool.name.clone() } else { first.model.clone()? };
        Some(Self { name, replicas })
    }

    /// The models that the client sees.
    fn listed(permissions: Permissions<'_>) -> Vec<Self> {
        let pools = permissions.router.models_of(permissions.settings).into_iter();
        pools
            .filter(|pool| permissions.sees(&pool.name, pool))
            .filter_map(|pool| Self::of(&pool))
            .collect()
    }

    /// The same, and again under each of their aliases that is no pattern.
    async fn all(permissions: Permissions<'_>, gateway: &Gateway) -> Vec<Self> {
        if permissions.router.models_of(permissions.settings).iter().all(|pool| pool.is_empty()) {
            gateway.fleet.refresh_models().await;
        }
        let mut models = Self::listed(permissions);
        let listed: HashSet<_> = models.iter().map(|model| model.name.clone()).collect();
        let aliases = permissions.settings.model_aliases.iter().filter(|alias| !alias.is_pattern());
        for alias in aliases.map(|alias| &alias.name).filter(|it| !listed.contains(it.as_str())) {
            let pool = gateway.router.find(Some(alias), permissions.settings);
            let pool = pool.filter(|pool| permissions.sees(alias, pool));
            let model = pool.and_then(|pool| Self::of(&pool));
            models.extend(model.map(|model| Self { name: alias.as_str().into(), ..model }));
        }
        models
    }

    /// What its first backend says about it.
    fn facts(&self, index: &mut FactsIndex) -> ModelFacts {
        self.replicas.iter().find_map(|replica| index.of(replica).cloned()).unwrap_or_default()
    }

    /// The context that every backend which states one has.
    fn context(&self) -> Option<u64> {
        self.replicas.iter().filter_map(|replica| replica.context).min()
    }
}

async fn resolve(
    permissions: Permissions<'_>,
    gateway: &Gateway,
    name: &str,
) -> Result<Arc<Pool>, Problem> {
    if permissions.router.resolve(Some(name), permissions.settings).is_err() {
        gateway.fleet.refresh_models().await;
    }
    let pool =
        permissions.router.resolve(Some(name), permissions.settings).map_err(
            |error| match error {
                ModelError::Undiscovered => {
                    Problem::unavailable("a backend has not listed its models yet", Millis::ZERO)
                }
                ModelError::Unknown { .. } | ModelError::Ambiguous { .. } => {
                    let mut problem = not_found(name);
                    problem.message += &why_not_found(permissions, Some(name));
                    problem
                }
            },
        )?;
    if pool.is_empty() && permissions.may_use(Some(name), Some(&pool)) {
        return Err(Problem::unavailable("the model's backends are away", Millis::seconds(5.0)));
    }
    if permissions.sees(name, &pool) { Ok(pool) } else { Err(not_found(name)) }
}

fn not_found(name: &str) -> Problem {
    Problem::new(404, "model_not_found", format!("model '{name:.200}' not found"))
}

fn is_ollama(backend: &Backend) -> bool {
    backend.engine().quirks().speaks_ollama
}

/// Some Ollama clients check the very words.
fn greeting(permissions: Permissions<'_>) -> Response<Bytes> {
    let any_ollama = permissions.backends().iter().any(|backend| is_ollama(backend));
    let text = if any_ollama { OLLAMA_GREETING } else { "dio is running" };
    response("text/plain; charset=utf-8", text.into())
}

fn json_response(value: &Value) -> Response<Bytes> {
    response("application/json", value.to_string().into())
}

fn response(content_type: &'static str, body: Bytes) -> Response<Bytes> {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
