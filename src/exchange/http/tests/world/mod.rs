//! Many exchanges, one router and scripted engines on one virtual clock. It does what the proxy and
//! the prober do, with no socket.

mod client;
mod engine;

use std::collections::HashMap;

pub(super) use self::client::{Ask, Nature, Received, Shape};
pub(super) use self::engine::Habit;
use self::engine::{Script, Step};
use super::*;
use crate::journal::{self, Journal, RequestUnderWay, Trouble};
use crate::routing::{BackendView, Fitness};

/// The router's tick. An engine does one thing in each.
const STEP: Millis = Millis(100.0);
/// A death this soon after a failure may have been its cause.
const JUST_AFTER: Millis = Millis::seconds(6.0);
const STEPS_BETWEEN_PROBES: u64 = 50;
const STEPS_BETWEEN_PROBES_IN_DOUBT: u64 = 5;

pub(super) struct World<'a> {
    fleet: &'a Fleet,
    pub(super) habits: Vec<Habit>,
    /// The gateway has no descriptor for a connection.
    pub(super) is_short: bool,
    /// The attempts that each engine was sent.
    pub(super) attempts: Vec<usize>,
    pub(super) ended: Vec<Ended>,
    /// Whether each backend was ever taken out.
    pub(super) was_out: Vec<bool>,
    /// By the id of a request, how often an engine was found dead just after it failed the request
    /// with no output. From outside, that is what killing it looks like.
    pub(super) deaths_seen: HashMap<u32, usize>,
    /// When such a failure was, by the id of the request and the engine.
    failed_at: HashMap<(u32, usize), Instant>,
    journal: Journal,
    visits: Vec<Visit<'a>>,
    steps: u64,
    rng: Rng,
}

/// A client that waits for its reply.
struct Visit<'a> {
    ask: Ask,
    call: Call<'a>,
    leaves_at: Instant,
    script: Option<Script>,
}

#[derive(Debug)]
pub(super) struct Ended {
    pub(super) ask: Ask,
    pub(super) outcome: Outcome,
    pub(super) has_left: bool,
    pub(super) received: Received,
}

impl<'a> World<'a> {
    pub(super) fn new(fleet: &'a Fleet, seed: u64) -> Self {
        let engines = fleet.router.backends().len();
        Self {
            fleet,
            habits: vec![Habit::Sound; engines],
            is_short: false,
            attempts: vec![0; engines],
            ended: Vec::new(),
            was_out: vec![false; engines],
            deaths_seen: HashMap::new(),
            failed_at: HashMap::new(),
            journal: Journal::default(),
            visits: Vec::new(),
            steps: 0,
            rng: Rng::with_seed(seed),
        }
    }

    pub(super) fn now(&self) -> Instant {
        Instant::START + WARMED_UP + self.steps as f64 * STEP
    }

    pub(super) fn condition(&self, engine: usize) -> Fitness {
        self.fleet.router.backends()[engine].condition(self.now())
    }

    pub(super) fn backends(&self) -> Vec<BackendView> {
        BackendView::all(&self.fleet.router, self.now())
    }

    /// Whether `/health` names the model as failing.
    pub(super) fn model_fails(&self) -> bool {
        self.fleet.router.models()[0].unserved().failure(self.now()).is_some()
    }

    /// What the operator is told of the requests, both ended and open.
    pub(super) fn troubles(&self) -> Vec<Trouble> {
        let open = Vec::from_iter(self.visits.iter().filter_map(|visit| {
            let glance = visit.call.http.exchange().glance(self.now())?;
            let id = visit.ask.id.to_string().into();
            Some(RequestUnderWay { id, arrived: 0, model: "m".into(), backend: None, glance })
        }));
        let ended = self.journal.troubles_of_requests(unix_ms(self.now()));
        [ended, Trouble::of_open(open.iter())].concat()
    }

    pub(super) fn send(&mut self, ask: Ask) {
        let priority = if ask.is_batch { "batch" } else { "interactive" };
        let head = http::Request::post(ask.shape.api().path()).header("x-dio-priority", priority);
        let (head, ()) = head.body(()).unwrap().into_parts();
        let mut call = self.fleet.arrive(&head, ask.body().to_string(), &[], self.now()).unwrap();
        call.rng = self.rng.fork();
        let mut visit = Visit { ask, call, leaves_at: self.now() + ask.patience, script: None };
        self.route(&mut visit);
        self.visits.push(visit);
    }

    /// Sends one request, and waits for every client's end.
    pub(super) fn ask(&mut self, ask: Ask) -> &Ended {
        self.send(ask);
        self.settle();
        self.ended.iter().rfind(|ended| ended.ask.id == ask.id).unwrap()
    }

    pub(super) fn run(&mut self, seconds: f64) {
        (0..(Millis::seconds(seconds) / STEP).round() as u64).for_each(|_| self.step());
    }

    pub(super) fn settle(&mut self) {
        let limit = self.now() + Millis::seconds(3600.0);
        while !self.visits.is_empty() {
            assert!(self.now() < limit, "a request never ends: {:?}", self.visits[0].ask);
            self.step();
        }
    }

    pub(super) fn step(&mut self) {
        self.steps += 1;
        self.probe();
        self.fleet.router.tick(self.now(), &mut self.rng);
        for mut visit in std::mem::take(&mut self.visits) {
            visit.call.now = self.now();
            let has_left = self.now() >= visit.leaves_at;
            if has_left {
                visit.call.drive(HttpExchange::on_client_left);
            } else {
                self.advance(&mut visit);
            }
            if visit.call.http.exchange().end().is_none() {
                self.visits.push(visit);
                continue;
            }
            let (outcome, received) = (visit.call.finish(), Received::by(&visit.call.client));
            self.journal.ended(visit.facts(outcome));
            self.ended.push(Ended { ask: visit.ask, outcome, has_left, received });
        }
        for engine in 0..self.habits.len() {
            self.was_out[engine] |= !self.condition(engine).can_serve();
        }
        self.count_deaths();
    }

    fn count_deaths(&mut self) {
        let now = self.now();
        self.failed_at.retain(|&(id, engine), &mut at| {
            let is_dead = self.habits[engine] == Habit::Dead;
            *self.deaths_seen.entry(id).or_default() += usize::from(is_dead);
            !is_dead && now - at < JUST_AFTER
        });
    }

    fn probe(&self) {
        let (router, now) = (&self.fleet.router, self.now());
        for (backend, habit) in router.backends().iter().zip(&self.habits) {
            let is_in_doubt = backend.is_in_doubt(now);
            let period =
                if is_in_doubt { STEPS_BETWEEN_PROBES_IN_DOUBT } else { STEPS_BETWEEN_PROBES };
            if self.steps.is_multiple_of(period) {
                let is_dead = *habit == Habit::Dead;
                let probe = if is_dead { Probe::Down("refused".into()) } else { Probe::Up };
                router.report_probe(backend, probe, now);
            }
        }
    }

    fn advance(&mut self, visit: &mut Visit<'_>) {
        if visit.call.drive(HttpExchange::on_time) == Flow::Abort {
            visit.script = None;
        }
        if let Some(script) = &mut visit.script {
            let (call, habit) = (&mut visit.call, &mut self.habits[script.engine]);
            if visit.ask.nature == Nature::Poison && *habit != Habit::Hung {
                *habit = Habit::Dead;
            }
            let reads_on = match script.next(*habit) {
                Step::Silence => true,
                Step::Head(status, kind) => call.head(status, &[kind]) == Flow::Continue,
                Step::Chunk(chunk) => call.chunk(&chunk) == Flow::Continue,
                Step::LastChunk(chunk) => {
                    call.last_chunk(&chunk);
                    false
                }
                Step::Break => {
                    call.break_connection();
                    false
                }
            };
            if !reads_on {
                if !script.has_output() {
                    self.failed_at.insert((visit.ask.id, script.engine), call.now);
                }
                visit.script = None;
            }
        }
        self.route(visit);
    }

    /// Makes attempts until one is connected, or the request waits or is over.
    fn route(&mut self, Visit { ask, call, script, .. }: &mut Visit<'_>) {
        while script.is_none() && call.poll() == Action::Send {
            let exchange = call.http.exchange();
            let engine: usize =
                exchange.backend().unwrap().replica.backend.id[1..].parse().unwrap();
            let is_pooled = !exchange.needs_fresh_connection() && self.rng.bool();
            let failure = match self.habits[engine] {
                _ if self.is_short => Failure::Shortage("too many open files".into()),
                Habit::Dead if is_pooled => {
                    self.failed_at.insert((ask.id, engine), call.now);
                    Failure::StaleConnection
                }
                Habit::Dead => Failure::Unreachable("refused".into()),
                habit => {
                    self.attempts[engine] += 1;
                    let request = call.write_request().body;
                    *script = Some(Script::new(engine, habit, ask, &request, &mut self.rng));
                    return;
                }
            };
            call.drive(|http, env| http.on_failure(failure, env));
        }
    }
}

fn unix_ms(moment: Instant) -> u64 {
    (moment - Instant::START).0 as u64
}

impl Visit<'_> {
    fn facts(&self, outcome: Outcome) -> journal::StoryFacts {
        let (exchange, now) = (self.call.http.exchange(), self.call.now);
        let arrived = exchange.report().arrived;
        let mut facts = journal::StoryFacts {
            arrived: unix_ms(arrived),
            total: now - arrived,
            model: Some("m".into()),
            is_batch: self.ask.is_batch,
            status: self.call.client.status.unwrap_or(0),
            outcome,
            ..journal::StoryFacts::default()
        };
        facts.add_exchange(exchange, now);
        facts
    }
}

impl Ended {
    /// The client has exactly the reply that a sound engine gives.
    pub(super) fn is_served(&self) -> bool {
        self.received.looks_whole() && self.received.is_all_of(&self.ask)
    }
}
