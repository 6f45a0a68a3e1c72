//! Asks one backend for its health.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use http::StatusCode;
use parking_lot::Mutex;

use super::call_error::CallError;
use super::client::EngineClient;
use super::inference_probe::probe_inference;
use crate::config::ApiStyle;
use crate::engines::{self, Engine, EngineReply, MODELS_PATH, Probe};

/// SGLang's recovery path generates a token, and takes at least a second.
const RECOVER_EVERY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Prober {
    /// How many of an engine's paths it turned out to lack. LM Studio logs an error for each try.
    lacking: Mutex<Option<(Engine, usize)>>,
    recovery_asked_at: Mutex<Option<Instant>>,
    /// It lacks all the paths, and has shown a route for inference.
    has_inference: AtomicBool,
}

impl Prober {
    /// `None` if the gateway could not ask.
    pub(super) async fn probe(&self, client: &EngineClient, engine: Engine) -> Option<Probe> {
        let probe = verdict(self.first_answer(client, engine).await)?;
        if matches!(probe, Probe::Down(_) | Probe::Misconfigured(_)) {
            *self.lacking.lock() = None;
        }
        Some(probe)
    }

    /// Follows a probe that found the engine loading. The next probe shows whether it helped.
    pub(super) async fn help_recover(&self, client: &EngineClient, engine: Engine) {
        let Some(path) = engine.profile().recovery_path else { return };
        if self.recovery_asked_at.lock().is_none_or(|at| at.elapsed() >= RECOVER_EVERY) {
            let _ = client.get(path).await;
            *self.recovery_asked_at.lock() = Some(Instant::now());
        }
    }

    async fn first_answer(
        &self,
        client: &EngineClient,
        engine: Engine,
    ) -> Result<Probe, CallError> {
        let spec = client.spec();
        let (configured, is_paid) = (spec.health_path.as_deref(), spec.is_marked_paid());
        // Only its list shows that a paid API's URL and key are right.
        let usual = if is_paid { &[] } else { engine.profile().health_paths };
        let paths = configured.iter().chain(usual).chain(&[MODELS_PATH]);
        let known = self.lacking.lock().filter(|(of, _)| *of == engine && configured.is_none());
        let mut status = StatusCode::NOT_FOUND;
        for (index, path) in paths.enumerate().skip(known.map_or(0, |(_, lacking)| lacking)) {
            let reply = client.get(path).await?;
            status = reply.status();
            if is_paid && *path == MODELS_PATH && proves_nothing(&reply) {
                break;
            }
            if let Some(probe) = engines::health(&reply, path, engine, client.has_key()) {
                *self.lacking.lock() = Some((engine, index));
                return Ok(probe);
            }
        }
        *self.lacking.lock() = None;
        let has_no_route = status.is_client_error() || status.is_success();
        if !has_no_route || (spec.models.is_empty() && spec.model_names.is_empty()) {
            let list = client.address().full_path(MODELS_PATH);
            let reason = format!("it has no health route, and {list} answers {status}");
            return Ok(Probe::Misconfigured(reason));
        }
        // Requests would show a wrong URL of these only once they are needed.
        let may_stand_by = is_paid || spec.backup || spec.api_key.is_some();
        if !may_stand_by || spec.api_style != ApiStyle::OpenAi || self.has_inference.load(Relaxed) {
            return Ok(Probe::Up);
        }
        let probe = probe_inference(client).await?;
        self.has_inference.store(probe == Probe::Up, Relaxed);
        Ok(probe)
    }
}

/// For a server that is no engine, and has no route that is known to be safe to ask.
pub(super) async fn connect(client: &EngineClient) -> Option<Probe> {
    verdict(client.connect().await.map(|_| Probe::Up))
}

fn verdict(answer: Result<Probe, CallError>) -> Option<Probe> {
    Some(match answer {
        Ok(probe) => probe,
        Err(CallError::Shortage(_)) => return None,
        Err(CallError::TimedOut) => Probe::Slow,
        Err(CallError::Unreachable(reason)) => Probe::Down(reason),
        Err(error) => Probe::Misconfigured(error.to_string()),
    })
}

/// A web site may answer any path with a page, and an API's front any path with 403.
fn proves_nothing(list: &EngineReply) -> bool {
    let is_page = list.status().is_success() && engines::models(&engines::json(list)).is_none();
    is_page || list.status() == StatusCode::FORBIDDEN
}
