//! A fresh simulated fleet with a real router in front of it, all on loopback.

use std::net::TcpListener;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use dio_mock::{Config, Mock, Spec};
use serde_json::json;

use super::block_on;
use super::client::Client;
use super::process::Process;
use crate::tools::bench::Ms;
use crate::tools::bench::contender::{self, Kind};
use crate::tools::bench::error::BenchError;
use crate::tools::bench::measure::Fate;
use crate::tools::bench::rivals::{Rival, Swapper};
use crate::tools::bench::scenario::{Becomes, Scenario};
use crate::tools::bench::swapping::Swapping;

pub(crate) const MODEL: &str = "mock-model";

const START_LIMIT: Duration = Duration::from_secs(120);
/// Some routers answer as soon as they know one engine.
const SETTLE: Duration = Duration::from_secs(3);
/// Below the ports that the kernel hands out, one of which could be taken while a router starts.
const COMMAND_PORTS: Range<u16> = 20_000..26_000;

const SERVE: &str = r#"printf %s "$SETTINGS" >"$SCRATCH/dio.yaml" &&
exec "$@" -c "$SCRATCH/dio.yaml" ${HIDDEN:+--runtime-dir "$SCRATCH"} --access-log off"#;

pub(crate) struct Stack {
    pub(crate) url: String,
    /// `None` under a rival's rule for swapping, which the clients apply.
    router: Option<Process>,
    rival: Option<(Rival, Vec<usize>)>,
    engines: Vec<(Mock, Spec)>,
}

impl Stack {
    /// A gateway with a `port` is one that `dio status` finds. 0 takes a free one.
    pub(crate) fn start(
        scenario: &Scenario,
        kind: &Kind,
        speed: f64,
        port: Option<u16>,
    ) -> Result<Stack, BenchError> {
        if scenario.changes.iter().any(|change| !matches!(change.to, Becomes::Slower(_))) {
            return Err(BenchError::FleetChanges);
        }
        let engine = |(index, spec): (usize, &Spec)| {
            let spec = Spec { slowdown: spec.slowdown / speed, ..*spec };
            let config = Config {
                record: false,
                hide_cached_tokens: !scenario.reports_cached,
                ..Config::new(spec)
            };
            let config = match &scenario.swapping {
                Some(it) => (config.serving(&[&Swapping::model_name(index % it.models)]))
                    .sleeping(it.wake_time() / speed, it.sleep_time() / speed),
                None => config.serving(&[MODEL]),
            };
            let mock = Mock::start(config.named(&format!("e{index}")));
            Ok((mock.map_err(BenchError::cannot("start an engine"))?, spec))
        };
        let engines: Vec<_> =
            scenario.engines.iter().enumerate().map(engine).collect::<Result<_, BenchError>>()?;
        let urls: Vec<String> = engines.iter().map(|(mock, _)| mock.url()).collect();
        let (router, url) = match kind {
            Kind::Dio { settings, gateways: 1 } => {
                (start_gateway(settings, &backends(scenario, &urls), speed, port)?, None)
            }
            Kind::Swapper(rival, placement) => {
                let rival = Some((*rival, placement.clone()));
                return Ok(Stack { url: String::new(), router: None, rival, engines });
            }
            Kind::Command(command) => {
                let port = port_for_command().ok_or(BenchError::NoPort)?;
                let engine = json!(engines.first().map(|(_, spec)| spec)).to_string();
                let variables = [
                    ("PORT", port.to_string()),
                    ("BACKENDS", urls.join(" ")),
                    ("ENGINE", engine),
                    ("SPEED", speed.to_string()),
                ];
                (
                    Process::start(command, &[], &variables)?,
                    Some(format!("http://127.0.0.1:{port}")),
                )
            }
            _ => return Err(BenchError::VirtualOnly),
        };
        let settle = url.is_some();
        let mut stack =
            Stack { url: url.unwrap_or_default(), router: Some(router), rival: None, engines };
        block_on(stack.wait_until_it_serves(scenario))??;
        if settle {
            std::thread::sleep(SETTLE);
        }
        Ok(stack)
    }

    /// `preferred` if nothing listens there, or else any free port.
    pub(crate) fn port_near(preferred: u16) -> u16 {
        free_port(preferred).unwrap_or(0)
    }

    pub(crate) fn admin_url(&self) -> Option<String> {
        self.router.as_ref()?.printed("admin on ")
    }

    pub(crate) fn has_stopped(&mut self) -> Option<BenchError> {
        let router = self.router.as_mut()?;
        router.has_exited().then(|| BenchError::RouterStopped { output: router.output() })
    }

    /// One for each model.
    pub(super) fn clients(&self, scenario: &Scenario) -> Result<Rc<[Client]>, BenchError> {
        let Some(swapping) = &scenario.swapping else {
            return Ok([Client::new(&self.url, None, MODEL)?].into());
        };
        let client = |model: usize| {
            let own = self.rival.as_ref().map(|(_, devices)| {
                self.engines[swapping.engine_of(model, devices[model])].0.url()
            });
            Client::new(own.as_ref().unwrap_or(&self.url), None, &Swapping::model_name(model))
        };
        (0..swapping.models).map(client).collect()
    }

    pub(super) fn swapper(&self) -> Option<Swapper> {
        self.rival.as_ref().map(|(rival, placement)| Swapper::new(*rival, placement))
    }

    pub(super) fn throttle(&self, engine: usize, factor: f64) {
        if let Some((mock, spec)) = self.engines.get(engine) {
            mock.set_slowdown(spec.slowdown * factor);
        }
    }

    /// The share of all prompt tokens that the engines had cached.
    pub(super) fn cache_hits(&self) -> f64 {
        let stats = || self.engines.iter().map(|(mock, _)| mock.stats());
        let all: u64 = stats().map(|stats| stats.prompt_tokens).sum();
        stats().map(|stats| stats.cached_tokens).sum::<u64>() as f64 / all.max(1) as f64
    }

    /// How late the engines' steps ended, on average.
    pub(super) fn lateness(&self) -> Ms {
        let stats = || self.engines.iter().map(|(mock, _)| mock.stats());
        let steps: u64 = stats().map(|stats| stats.steps).sum();
        stats().map(|stats| stats.total_late_ms).sum::<Ms>() / steps.max(1) as f64
    }

    async fn wait_until_it_serves(&mut self, scenario: &Scenario) -> Result<(), BenchError> {
        let started = Instant::now();
        let hello = json!({"model": MODEL, "max_tokens": 1,
            "messages": [{"role": "user", "content": "Hello"}]});
        while started.elapsed() < START_LIMIT {
            tokio::time::sleep(Duration::from_millis(100)).await;
            if let Some(reason) = self.has_stopped() {
                return Err(reason);
            }
            if self.url.is_empty() {
                let Some(url) = self.router.as_ref().and_then(|it| it.printed("listening on "))
                else {
                    continue;
                };
                self.url = url;
            }
            let client = &self.clients(scenario)?[0];
            // A request would wake a model before the run has begun.
            if scenario.swapping.is_some() {
                match client.first_model().await {
                    Ok(_) => return Ok(()),
                    Err(_) => continue,
                }
            }
            let reply =
                tokio::time::timeout(START_LIMIT / 10, client.ask(hello.to_string(), None)).await;
            if reply.is_ok_and(|sample| sample.fate == Fate::Served) {
                return Ok(());
            }
        }
        let output = self.router.as_ref().map(Process::output).unwrap_or_default();
        Err(BenchError::RouterNotReady { limit: START_LIMIT, output })
    }
}

/// As `--backend` takes them.
fn backends(scenario: &Scenario, urls: &[String]) -> Vec<String> {
    let Some(swapping) = &scenario.swapping else {
        return urls.iter().enumerate().map(|(index, url)| format!("e{index}={url}")).collect();
    };
    let backend = |(url, (model, device)): (&String, (usize, usize))| {
        let (id, model) = (format!("m{model}-gpu{device}"), Swapping::model_name(model));
        json!({"id": id, "url": url, "models": [model], "devices": [format!("gpu{device}")], "on_demand": {"sleep": true}})
    };
    vec![json!(Vec::from_iter(urls.iter().zip(swapping.engines()).map(backend))).to_string()]
}

fn start_gateway(
    settings: &str,
    backends: &[String],
    speed: f64,
    port: Option<u16>,
) -> Result<Process, BenchError> {
    let binary = std::env::current_exe().map_err(BenchError::cannot("find dio"))?;
    let mut arguments =
        vec![binary.display().to_string(), "serve".into(), format!("--port={}", port.unwrap_or(0))];
    arguments.extend(backends.iter().map(|backend| format!("--backend={backend}")));
    if let Ok(at) = contender::load(settings) {
        // The bounds on a wait run as fast as the engines do.
        for (flag, time) in [("max-hold", at.max_hold), ("queue-timeout", at.queue_timeout)] {
            arguments.push(format!("--{flag}={:.0}ms", (time.as_secs_f64() * 1e3 / speed).ceil()));
        }
    }
    let hidden = if port.is_none() { "yes" } else { "" };
    Process::start(SERVE, &arguments, &[("SETTINGS", settings.into()), ("HIDDEN", hidden.into())])
}

/// Ports are taken in turn, so that routers which start together never get the same one.
fn port_for_command() -> Option<u16> {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let count = COMMAND_PORTS.len() as u32;
    (0..count).find_map(|_| {
        let turn =
            std::process::id().wrapping_mul(97).wrapping_add(TAKEN.fetch_add(1, Ordering::Relaxed));
        free_port(COMMAND_PORTS.start + (turn % count) as u16)
    })
}

fn free_port(wanted: u16) -> Option<u16> {
    Some(TcpListener::bind(("127.0.0.1", wanted)).ok()?.local_addr().ok()?.port())
}
