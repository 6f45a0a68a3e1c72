//! Reads one backend's metrics, without changing what the engine does: a scrape keeps llama-server
//! awake, so that is scraped only from a request until it is idle again.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::call_error::CallError;
use super::client::{EngineCall, EngineClient};
use crate::engines::{self, Engine, EngineFacts, Gauges};

/// llama-server answers a scrape only between batches, and a prefill can be long.
const TIMEOUT: Duration = Duration::from_secs(30);
/// Bounds the calls of one scrape. Llama-server loads four models by default.
const MOST_MODEL_PAGES: usize = 16;

pub(super) enum Scrape {
    /// Of each data-parallel rank, or of the whole server. Never empty.
    Read(Vec<Gauges>),
    /// It failed, or was left out so that the engine may sleep.
    Missed,
    /// It exports nothing that we know.
    Unsupported,
}

#[derive(Default)]
pub(super) struct Scraper {
    /// The last scrape showed requests.
    busy: AtomicBool,
    asleep: AtomicBool,
}

impl Scraper {
    pub(super) fn is_asleep(&self) -> bool {
        self.asleep.load(Relaxed)
    }

    /// Forgets what the last scrape showed.
    pub(super) fn reset(&self) {
        self.note(&[]);
    }

    /// `in_use` says that the backend was sent a request a moment ago.
    pub(super) async fn scrape(
        &self,
        client: &EngineClient,
        engine: Engine,
        facts: Option<&EngineFacts>,
        in_use: bool,
    ) -> Scrape {
        if engine.profile().scrapes_keep_it_awake && !in_use && !self.busy.load(Relaxed) {
            return Scrape::Missed;
        }
        let mut total = Scrape::Missed;
        let Some(paths) = paths(client, engine, facts) else { return Scrape::Unsupported };
        for path in paths {
            total = match (total, read(client, &path).await) {
                (Scrape::Read(earlier), Scrape::Read(gauges)) => Scrape::Read(vec![
                    earlier.into_iter().chain(gauges).fold(Gauges::default(), summed),
                ]),
                (earlier @ Scrape::Read(_), _) => earlier,
                (_, scrape) => scrape,
            };
        }
        // A model's process starts when it is loaded, which is no restart of the backend.
        if let (Scrape::Read(all), true) = (&mut total, loads_on_demand(facts)) {
            all.iter_mut().for_each(|gauges| gauges.started_at = None);
        }
        match &total {
            Scrape::Read(gauges) => self.note(gauges),
            Scrape::Unsupported => self.reset(),
            Scrape::Missed => {}
        }
        total
    }

    fn note(&self, all: &[Gauges]) {
        self.busy
            .store(all.iter().any(|it| it.running > Some(0.0) || it.waiting > Some(0.0)), Relaxed);
        self.asleep.store(all.iter().any(|it| it.asleep), Relaxed);
    }
}

/// `None` if it has no metrics.
fn paths(
    client: &EngineClient,
    engine: Engine,
    facts: Option<&EngineFacts>,
) -> Option<Vec<String>> {
    if let Some(configured) = &client.spec().metrics_path {
        return Some(vec![configured.clone()]);
    }
    let models = facts.and_then(|facts| facts.models.as_deref()).unwrap_or_default();
    match engine.profile().model_metrics_path {
        Some(path_of) if loads_on_demand(facts) => {
            let loaded = models.iter().filter(|model| model.loaded == Some(true));
            Some(loaded.take(MOST_MODEL_PAGES).map(|model| path_of(&model.name)).collect())
        }
        _ => Some(vec![engine.profile().metrics_path?.into()]),
    }
}

fn loads_on_demand(facts: Option<&EngineFacts>) -> bool {
    facts.iter().flat_map(|facts| facts.models.iter().flatten()).any(|m| m.loaded.is_some())
}

async fn read(client: &EngineClient, path: &str) -> Scrape {
    match client.call(&EngineCall { timeout: TIMEOUT, ..EngineCall::get(path) }).await {
        Ok(reply) if reply.status().is_success() => {
            let all = engines::gauges_by_rank(&reply, client.spec().route_to_ranks);
            if all.is_empty() { Scrape::Unsupported } else { Scrape::Read(all) }
        }
        Ok(reply) if reply.status().as_u16() <= 501 => Scrape::Unsupported,
        Err(CallError::TooLarge) => Scrape::Unsupported,
        _ => Scrape::Missed,
    }
}

/// Each model's page is a process of its own, so only the counts of requests add up.
fn summed(a: Gauges, b: Gauges) -> Gauges {
    let sum = |a: Option<f64>, b: Option<f64>| a.into_iter().chain(b).reduce(|a, b| a + b);
    Gauges {
        running: sum(a.running, b.running),
        waiting: sum(a.waiting, b.waiting),
        ..Gauges::default()
    }
}
