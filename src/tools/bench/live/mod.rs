//! Runs a scenario over HTTP, in real time.

mod client;
mod gate;
mod process;
mod stack;

use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use tokio::task::{JoinSet, LocalSet};

use super::contender::{Contender, Kind};
use super::error::BenchError;
use super::measure::{Sample, Summary};
use super::scenario::{Becomes, Scenario};
use crate::tools::bench::Ms;
use client::{Client, since};
use gate::Gate;
pub(crate) use stack::{MODEL, Stack};

#[derive(Clone, Debug)]
pub(crate) struct Live {
    /// Arrivals and simulated engines run this many times faster, and figures are scaled back.
    pub(crate) speed: f64,
    pub(crate) model: Option<String>,
    pub(crate) key: Option<String>,
    /// For engines at a URL that pay no heed to the length that a prompt asks for.
    pub(crate) exact_lengths: bool,
}

impl Live {
    pub(crate) fn at_speed(speed: f64) -> Live {
        Live { speed, model: None, key: None, exact_lengths: false }
    }

    pub(crate) fn run(
        &self,
        scenario: &Scenario,
        contender: &Contender,
        budget: Ms,
        progress: &ProgressBar,
    ) -> Result<Summary, BenchError> {
        if let Kind::Url(url) = &contender.kind {
            let mut client =
                Client::new(url, self.key.clone(), self.model.as_deref().unwrap_or(""))?;
            client.exact_lengths = self.exact_lengths;
            if self.model.is_none() {
                client.model = block_on(client.first_model())??;
            }
            return Ok(Summary::of_run(
                scenario,
                &self.drive(scenario, [client].into(), None, progress)?,
                budget,
            ));
        }
        let stack = Stack::start(scenario, &contender.kind, self.speed, None)?;
        let samples = self.run_on(&stack, scenario, progress)?;
        let engine_lateness_ms = Some(stack.lateness() * self.speed);
        let cache_hits = Some(stack.cache_hits());
        Ok(Summary {
            engine_lateness_ms,
            cache_hits,
            ..Summary::of_run(scenario, &samples, budget)
        })
    }

    /// On a fleet of its own.
    pub(crate) fn play(
        &self,
        scenario: &Scenario,
        kind: &Kind,
        progress: &ProgressBar,
    ) -> Result<Vec<Sample>, BenchError> {
        self.run_on(&Stack::start(scenario, kind, self.speed, None)?, scenario, progress)
    }

    pub(crate) fn run_on(
        &self,
        stack: &Stack,
        scenario: &Scenario,
        progress: &ProgressBar,
    ) -> Result<Vec<Sample>, BenchError> {
        self.drive(scenario, stack.clients(scenario)?, Some(stack), progress)
    }

    fn drive(
        &self,
        scenario: &Scenario,
        clients: Rc<[Client]>,
        stack: Option<&Stack>,
        progress: &ProgressBar,
    ) -> Result<Vec<Sample>, BenchError> {
        let (speed, start, progress) = (self.speed, Instant::now(), progress.clone());
        let gate =
            stack.and_then(Stack::swapper).map(|swapper| Gate::new(swapper, clients.clone()));
        let run =
            Rc::new(Run { scenario: scenario.clone(), clients, gate, speed, start, progress });
        let changes = async {
            for change in &scenario.changes {
                run.sleep_until(change.at).await;
                if let (Some(stack), Becomes::Slower(factor)) = (stack, change.to) {
                    stack.throttle(change.engine, factor);
                }
            }
            std::future::pending().await
        };
        let conversations = async {
            let mut tasks = JoinSet::new();
            for client in scenario.clients() {
                tasks.spawn_local(run.clone().converse(client));
            }
            tasks.join_all().await.concat()
        };
        block_on(async {
            tokio::select! {
                samples = conversations => samples,
                never = changes => never,
            }
        })
    }
}

struct Run {
    scenario: Scenario,
    /// By model.
    clients: Rc<[Client]>,
    gate: Option<Rc<Gate>>,
    speed: f64,
    start: Instant,
    progress: ProgressBar,
}

impl Run {
    async fn converse(self: Rc<Run>, conversations: Range<usize>) -> Vec<Sample> {
        let (mut samples, mut at) = (Vec::new(), 0.0);
        let turns = conversations.flat_map(|conversation| {
            let talk = &self.scenario.conversations[conversation];
            talk.turns
                .iter()
                .enumerate()
                .map(move |(index, turn)| (conversation, talk, index, turn))
        });
        for (conversation, talk, index, turn) in turns {
            self.progress.inc(1);
            if !self.scenario.goes_on_at(at + turn.pause) {
                at = Ms::INFINITY;
                continue;
            }
            self.sleep_until(at + turn.pause).await;
            let model = self.scenario.model_of(conversation).unwrap_or(0);
            let body = self.clients[model].body(&self.scenario, talk, index);
            let (sent, mut gated) = (since(self.start) * self.speed, 0.0);
            if let Some(gate) = &self.gate {
                gate.enter(conversation, model).await;
                gated = since(self.start) * self.speed - sent;
            }
            let sample =
                self.clients[model].ask(body, self.scenario.session_name(conversation)).await;
            self.gate.iter().for_each(|gate| gate.leave(model));
            let first_token = sample.first_token.map(|ms| gated + ms * self.speed);
            let total = gated + sample.total * self.speed;
            samples.push(Sample { conversation, sent, first_token, total, ..sample });
            at = sent + total;
        }
        samples
    }

    async fn sleep_until(&self, at: Ms) {
        let seconds = (at / self.speed - since(self.start)) / 1e3;
        if let Ok(left) = Duration::try_from_secs_f64(seconds) {
            tokio::time::sleep(left).await;
        }
    }
}

fn block_on<T>(future: impl Future<Output = T>) -> Result<T, BenchError> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    Ok(LocalSet::new().block_on(&runtime.map_err(BenchError::cannot("start a runtime"))?, future))
}
