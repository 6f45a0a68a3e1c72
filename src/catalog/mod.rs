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
use crate::fleet::client::{Call, CallError};
use crate::gateway::Gateway;
use crate::intake::{Asker, why_not_found};
use crate::model::Millis;
use crate::routing::{Backend, ModelError, Pool, Replica};

/// The longest that a list waits for one backend's part of it.
const LIST_TIMEOUT: Duration = Duration::from_secs(2);

enum Route<'a> {
    Greeting,
    Models,
    Model(&'a str),
    Tags,
    Show,
    Running,
    Version,
}

fn route<'a>(method: &Method, path: &'a str) -> Option<Route<'a>> {
    if !matches!(*method, Method::GET | Method::HEAD) {
        return (method == Method::POST && path == "/api/show").then_some(Route::Show);
    }
    Some(match path {
        "/" => Route::Greeting,
        "/v1/models" | "/v1/models/" | "/models" => Route::Models,
        "/api/tags" => Route::Tags,
        "/api/ps" => Route::Running,
        "/api/version" => Route::Version,
        _ => Route::Model(path.strip_prefix("/v1/models/")?),
    })
}

pub(crate) fn owns(method: &Method, path: &str) -> bool {
    route(method, path).is_some()
}

/// `path` is decoded and normalised.
pub(crate) async fn answer(
    gateway: &Gateway,
    asker: Asker<'_>,
    request: &Parts,
    path: &str,
    body: Bytes,
) -> Response<Bytes> {
    let none = HeaderMap::new();
    let passes = credentials_pass(&request.headers, asker.settings);
    let caller = Caller { gateway, credentials: if passes { &request.headers } else { &none } };
    let answered = match route(&request.method, path) {
        Some(Route::Greeting) => return greeting(asker),
        Some(Route::Models) => Ok(openai::list(asker, caller).await),
        Some(Route::Model(name)) => openai::one(asker, caller, name).await,
        Some(Route::Tags) => Ok(ollama::tags(asker, gateway).await),
        Some(Route::Show) => ollama::show(asker, caller, &body).await,
        Some(Route::Running) => Ok(ollama::running(asker, caller).await),
        Some(Route::Version) => Ok(ollama::version(asker)),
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
struct Caller<'a> {
    gateway: &'a Gateway,
    credentials: &'a HeaderMap,
}

impl Caller<'_> {
    async fn ask(self, backend: &Backend, call: Call<'_>) -> Result<Value, Unanswered> {
        let call = Call { client: Some(self.credentials), ..call };
        let reply = self.gateway.fleet.call(&backend.id, &call).await;
        let backend = backend.id.to_string();
        let reply = reply.map_err(|cause| Unanswered::Call { backend: backend.clone(), cause })?;
        let answer = Some(engines::json(&reply)).filter(|answer| !answer.is_null());
        answer.ok_or(Unanswered::Status { backend, path: call.path.into(), status: reply.status() })
    }

    /// The entries under `key`, or none if the backend does not give them in time.
    async fn list(self, backend: &Backend, path: &str, key: &str) -> Vec<Value> {
        let answer = self.ask(backend, Call { timeout: LIST_TIMEOUT, ..Call::get(path) }).await;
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
    fn listed(asker: Asker<'_>) -> Vec<Self> {
        let pools = asker.router.models_of(asker.settings).into_iter();
        pools
            .filter(|pool| asker.sees(&pool.name, pool))
            .filter_map(|pool| Self::of(&pool))
            .collect()
    }

    /// The same, and again under each of their aliases that is no pattern.
    async fn all(asker: Asker<'_>, gateway: &Gateway) -> Vec<Self> {
        if asker.router.models_of(asker.settings).iter().all(|pool| pool.is_empty()) {
            gateway.fleet.refresh_models().await;
        }
        let mut models = Self::listed(asker);
        let listed: HashSet<_> = models.iter().map(|model| model.name.clone()).collect();
        let aliases = asker.settings.model_aliases.iter().filter(|alias| !alias.is_pattern());
        for alias in aliases.map(|alias| &alias.name).filter(|it| !listed.contains(it.as_str())) {
            let pool = gateway.router.find(Some(alias), asker.settings);
            let pool = pool.filter(|pool| asker.sees(alias, pool));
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

async fn resolve(asker: Asker<'_>, gateway: &Gateway, name: &str) -> Result<Arc<Pool>, Problem> {
    if asker.router.resolve(Some(name), asker.settings).is_err() {
        gateway.fleet.refresh_models().await;
    }
    let pool = asker.router.resolve(Some(name), asker.settings).map_err(|error| match error {
        ModelError::Undiscovered => {
            Problem::unavailable("a backend has not listed its models yet", Millis::ZERO)
        }
        ModelError::Unknown { .. } | ModelError::Ambiguous { .. } => {
            let mut problem = not_found(name);
            problem.message += &why_not_found(asker, Some(name));
            problem
        }
    })?;
    if pool.is_empty() && asker.may_use(Some(name), Some(&pool)) {
        return Err(Problem::unavailable("the model's backends are away", Millis::seconds(5.0)));
    }
    if asker.sees(name, &pool) { Ok(pool) } else { Err(not_found(name)) }
}

fn not_found(name: &str) -> Problem {
    Problem::new(404, "model_not_found", format!("model '{name:.200}' not found"))
}

fn is_ollama(backend: &Backend) -> bool {
    backend.engine().quirks().speaks_ollama
}

/// Some Ollama clients check the very words.
fn greeting(asker: Asker<'_>) -> Response<Bytes> {
    let any_ollama = asker.backends().iter().any(|backend| is_ollama(backend));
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
