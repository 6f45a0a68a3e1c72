//! What a mock's connections share, and the loop that steps its engine in real time.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::Instant;

use crate::fault::Faults;
use crate::{Config, Engine, Fault, Job, Token};

const REMEMBERED: usize = 1024;

/// Counts since the start. "Requests" leave out probes.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Stats {
    pub connections: u64,
    pub probes: u64,
    pub requests: u64,
    /// Requests open now, queued ones included.
    pub running: u64,
    pub peak_running: u64,
    /// Requests whose client left first.
    pub aborted: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub steps: u64,
    pub sleeps: u64,
    pub wakes: u64,
    /// Requests that came while it slept.
    pub held_asleep: u64,
    /// How long after their deadlines steps ended: the machine's share of any latency.
    pub total_late_ms: f64,
    pub max_late_ms: f64,
}

/// A request as it arrived.
#[derive(Clone, Debug)]
pub struct Seen {
    id: u64,
    pub method: http::Method,
    /// With the query.
    pub path: String,
    pub headers: http::HeaderMap,
    pub body: Bytes,
    pub first_token_ms: Option<f64>,
}

impl Seen {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// `Null` if the body is not JSON.
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }
}

pub(super) struct Shared {
    pub(super) config: Config,
    pub(super) started: SystemTime,
    pub(super) state: Mutex<State>,
    pub(super) asleep: watch::Sender<bool>,
    work: Notify,
    healings: watch::Sender<()>,
}

pub(super) struct State {
    pub(super) engine: Engine,
    pub(super) models: Vec<String>,
    pub(super) faults: Faults,
    pub(super) stubs: HashMap<String, (u16, &'static str, Bytes)>,
    pub(super) stats: Stats,
    pub(super) requests: VecDeque<Seen>,
    pub(super) probes: VecDeque<Seen>,
    listeners: HashMap<u64, mpsc::UnboundedSender<Token>>,
}

impl Shared {
    pub(super) fn new(config: Config) -> Shared {
        let state = State {
            engine: Engine::new(config.spec),
            models: config.models.clone(),
            faults: Faults::default(),
            stubs: HashMap::new(),
            stats: Stats::default(),
            requests: VecDeque::new(),
            probes: VecDeque::new(),
            listeners: HashMap::new(),
        };
        Shared {
            asleep: watch::Sender::new(config.asleep),
            config,
            started: SystemTime::now(),
            state: Mutex::new(state),
            work: Notify::new(),
            healings: watch::Sender::new(()),
        }
    }

    pub(super) fn stats(&self) -> Stats {
        let state = self.state.lock();
        let load = state.engine.load();
        let (prompt_tokens, cached_tokens) = (load.prompt_tokens, load.cached_tokens);
        Stats { prompt_tokens, cached_tokens, ..state.stats }
    }

    pub(super) fn heal(&self) {
        let mut state = self.state.lock();
        state.faults = Faults::default();
        state.stubs.clear();
        self.healings.send_replace(());
    }

    /// Waits while any of `faults` is in force, and says whether it did.
    pub(super) async fn outlast(&self, faults: &[Fault]) -> bool {
        let mut healings = self.healings.subscribe();
        let mut waited = false;
        while faults.iter().any(|fault| self.state.lock().faults.has(*fault)) {
            let _ = healings.changed().await;
            waited = true;
        }
        waited
    }

    pub(super) fn note_probe(&self, head: &http::request::Parts) {
        let mut state = self.state.lock();
        state.stats.probes += 1;
        self.remember(&mut state.probes, 0, head, &Bytes::new());
    }

    pub(super) fn open(self: &Arc<Self>, head: &http::request::Parts, body: &Bytes) -> Open {
        let mut state = self.state.lock();
        let stats = &mut state.stats;
        stats.requests += 1;
        stats.running += 1;
        stats.peak_running = stats.peak_running.max(stats.running);
        let id = stats.requests;
        self.remember(&mut state.requests, id, head, body);
        Open { shared: self.clone(), id, since: Instant::now(), answered: false }
    }

    fn remember(&self, log: &mut VecDeque<Seen>, id: u64, head: &http::request::Parts, b: &Bytes) {
        if !self.config.record {
            return;
        }
        if log.len() == REMEMBERED {
            log.pop_front();
        }
        let (method, path, headers) =
            (head.method.clone(), head.uri.to_string(), head.headers.clone());
        log.push_back(Seen { id, method, path, headers, body: b.clone(), first_token_ms: None });
    }

    /// Each deadline follows from the last, not from the clock, so lateness does not add up.
    pub(super) async fn run_engine(self: Arc<Self>) {
        let mut deadline = Instant::now();
        loop {
            let step = self.state.lock().engine.begin_step();
            let Some(ms) = step else {
                self.work.notified().await;
                deadline = Instant::now();
                continue;
            };
            deadline += Duration::try_from_secs_f64((ms / 1e3).min(1e6)).unwrap_or_default();
            if deadline > Instant::now() {
                tokio::time::sleep_until(deadline).await;
            } else {
                tokio::task::yield_now().await;
            }
            if self.outlast(&[Fault::Hang, Fault::Frozen]).await || ms == 0.0 {
                deadline = Instant::now();
            }
            let State { engine, listeners, stats, .. } = &mut *self.state.lock();
            let late_ms = deadline.elapsed().as_secs_f64() * 1e3;
            stats.steps += 1;
            stats.total_late_ms += late_ms;
            stats.max_late_ms = stats.max_late_ms.max(late_ms);
            engine.finish_step(|token| {
                if let Some(listener) = listeners.get(&token.job) {
                    let _ = listener.send(token);
                }
            });
        }
    }
}

/// An open request. Dropping it, as a hang-up does, takes its work off the engine.
pub(super) struct Open {
    pub(super) shared: Arc<Shared>,
    pub(super) id: u64,
    since: Instant,
    /// The mock ended it, well or by a fault; the client did not.
    pub(super) answered: bool,
}

impl Open {
    pub(super) fn submit(&self, job: Job) -> mpsc::UnboundedReceiver<Token> {
        let (listener, tokens) = mpsc::unbounded_channel();
        let mut state = self.shared.state.lock();
        state.listeners.insert(self.id, listener);
        state.engine.submit(job);
        self.shared.work.notify_one();
        tokens
    }

    pub(super) fn age_ms(&self) -> f64 {
        self.since.elapsed().as_secs_f64() * 1e3
    }

    pub(super) fn note_first_token(&self) -> f64 {
        let ms = self.age_ms();
        let mut state = self.shared.state.lock();
        if let Some(seen) = state.requests.iter_mut().rfind(|seen| seen.id == self.id) {
            seen.first_token_ms = Some(ms);
        }
        ms
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        state.stats.running -= 1;
        state.stats.aborted += u64::from(!self.answered);
        if state.listeners.remove(&self.id).is_some() {
            state.engine.abort(self.id);
        }
    }
}
