//! Runs a scenario in virtual time: the gateway's own exchanges and router, over the engine model.
//!
//! They are told what the proxy and the fleet watcher would tell them, and nothing more.

mod calls;
mod node;
mod prompt;
mod script;
mod store;
mod switching;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use dio_mock::{Engine, Spec};
use fastrand::Rng;

use self::calls::Calls;
pub(crate) use self::node::Habits;
use self::node::{Fault, Node};
pub(crate) use self::prompt::prompt;
pub(crate) use self::script::{Ask, Place, Script};
use self::store::Store;
use super::Ms;
use super::contender::{self, Kind};
use super::error::BenchError;
use super::measure::Sample;
use super::rivals::Swapper;
use super::scenario::{Becomes, Scenario};
use crate::cluster::ROUND;
use crate::config::Settings;
use crate::exchange::Env;
use crate::model::{Instant, Millis};
use crate::routing::{Policy, Router, Switch};

/// As the gateway's ticker and watcher have them.
const TICK: Ms = 100.0;
const PROBE_WHILE_OUT: Ms = 500.0;

pub(super) struct Run {
    /// One a request, in the order in which they were sent.
    pub(super) samples: Vec<Sample>,
    /// What all gateways wrote to the store.
    pub(super) store_bytes: usize,
    /// The first gateway's `dio_engines_needed`, once a second.
    pub(super) engines_needed: Vec<f64>,
}

pub(crate) fn run(scenario: &Scenario, kind: &Kind) -> Result<Vec<Sample>, BenchError> {
    Ok(observe(scenario, kind, None)?.samples)
}

/// With `store_delay`, the gateways share a store that takes this long to pass a message on.
pub(super) fn observe(
    scenario: &Scenario,
    kind: &Kind,
    store_delay: Option<Ms>,
) -> Result<Run, BenchError> {
    let habits = vec![Habits::of(scenario); scenario.engines.len()];
    play(scenario, scenario, habits, kind, store_delay)
}

/// Plays a script through one gateway with this text of a settings file.
pub(crate) fn replay(
    script: &dyn Script,
    fleet: Vec<(Spec, Habits)>,
    settings: &str,
) -> Result<Vec<Sample>, BenchError> {
    let (engines, habits) = fleet.into_iter().unzip();
    let kind = Kind::Dio { settings: settings.into(), gateways: 1 };
    Ok(play(&Scenario::new(1, Vec::new(), engines), script, habits, &kind, None)?.samples)
}

fn play(
    scenario: &Scenario,
    script: &dyn Script,
    habits: Vec<Habits>,
    kind: &Kind,
    store_delay: Option<Ms>,
) -> Result<Run, BenchError> {
    let (settings, policy, gateways) = match kind {
        Kind::Dio { settings, gateways } => {
            (contender::load(settings)?, Policy::default(), *gateways)
        }
        Kind::Custom(policy) => (Settings::default(), policy.clone(), 1),
        // Its engines are a fixed fleet to a gateway that only passes requests on.
        Kind::Swapper(..) => {
            (Settings { hold: false, ..Settings::default() }, Policy::default(), 1)
        }
        _ => return Err(BenchError::LiveOnly),
    };
    let settings = Arc::new(settings);
    let joins_later = |engine| {
        scenario
            .changes
            .iter()
            .any(|change| change.engine == engine && change.to == Becomes::Joined)
    };
    let nodes = scenario
        .engines
        .iter()
        .copied()
        .zip(habits)
        .enumerate()
        .map(|(at, engine)| Node::new(at, engine, !joins_later(at)));
    let mut nodes = nodes.collect::<Result<Vec<_>, _>>()?;
    let mut swapper = None;
    if let Some(swapping) = &scenario.swapping {
        if let Kind::Swapper(rival, placement) = kind {
            swapper = Some(Swapper::new(*rival, placement));
            nodes.truncate(swapping.models);
        }
        for (node, (model, device)) in nodes.iter_mut().zip(swapping.engines()) {
            node.serve(model, swapper.is_none().then_some(device));
        }
    }
    let mut openings = script.openings();
    openings.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.cmp(&a.1)));
    let routers: Vec<_> =
        (0..gateways).map(|_| Router::new(settings.clone(), policy.clone(), 0)).collect();
    let mut world = World {
        scenario,
        script,
        openings,
        routers: &routers,
        store: store_delay.map(|delay| Store::new(&routers, Millis(delay))),
        engines_needed: Vec::new(),
        nodes,
        swapper,
        switches: Vec::new(),
        plan_at: Ms::INFINITY,
        events: BinaryHeap::new(),
        calls: Calls::default(),
        steps: 0,
        scrape_at: 0.0,
        probed_at: vec![0.0; scenario.engines.len()],
        rng: Rng::with_seed(scenario.seed),
        now: 0.0,
    };
    world.play();
    let (store_bytes, engines_needed) =
        (world.store.map_or(0, |it| it.written_bytes), world.engines_needed);
    Ok(Run { samples: world.calls.into_samples(), store_bytes, engines_needed })
}

struct World<'a> {
    scenario: &'a Scenario,
    script: &'a dyn Script,
    /// The latest first. Only the last is among the events, which keeps those few.
    openings: Vec<(Ms, Place)>,
    routers: &'a [Router],
    store: Option<Store>,
    engines_needed: Vec<f64>,
    nodes: Vec<Node>,
    swapper: Option<Swapper>,
    /// All that were begun, each with its gateway.
    switches: Vec<(usize, Switch)>,
    plan_at: Ms,
    /// By the bits of the time, which sort as non-negative numbers do.
    events: BinaryHeap<Reverse<(u64, Event)>>,
    calls: Calls,
    steps: u64,
    scrape_at: Ms,
    probed_at: Vec<Ms>,
    rng: Rng,
    now: Ms,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Change(usize),
    StepEnd { node: usize, step: u64 },
    Tick,
    Round(usize),
    Send(Place),
    Plan,
    SwitchEnd(usize),
    Swapped(usize),
}

impl World<'_> {
    fn play(&mut self) {
        self.announce_fleet();
        for (index, change) in self.scenario.changes.iter().enumerate() {
            self.schedule(change.at, Event::Change(index));
        }
        self.schedule_opening();
        self.tick();
        while let Some(Reverse((at, event))) = self.events.pop() {
            self.now = Ms::from_bits(at);
            match event {
                Event::Change(index) => self.change(index),
                Event::StepEnd { node, step } if self.nodes[node].step == Some(step) => {
                    self.end_step(node)
                }
                Event::StepEnd { .. } => {}
                Event::Tick => self.tick(),
                Event::Round(gateway) => self.round(gateway),
                Event::Send(place) => {
                    if self.openings.pop_if(|(_, opening)| *opening == place).is_some() {
                        self.schedule_opening();
                    }
                    self.arrive(place);
                }
                Event::Plan => self.plan(),
                Event::SwitchEnd(index) => self.end_switch(index),
                Event::Swapped(device) => {
                    let moves = self.swapper.as_mut().map(|it| it.swapped(device));
                    self.carry_out(moves.unwrap_or_default());
                }
            }
            self.ask_for_plans();
        }
    }

    fn instant(&self) -> Instant {
        Instant::START + Millis(self.now)
    }

    fn schedule(&mut self, after: Ms, event: Event) {
        self.events.push(Reverse(((self.now + after).to_bits(), event)));
    }

    fn schedule_opening(&mut self) {
        if let Some(&(at, place)) = self.openings.last() {
            self.events.push(Reverse((at.to_bits(), Event::Send(place))));
        }
    }

    fn announce_fleet(&self) {
        let nodes = self.nodes.iter().filter(|node| node.joined);
        for router in self.routers {
            router.set_backends(
                nodes.clone().map(|node| node.member.clone()).collect(),
                self.instant(),
            );
            for (backend, node) in router.backends().iter().zip(nodes.clone()) {
                router.report_facts(backend, node.facts());
                node.report_to(router, backend, self.instant());
            }
        }
    }

    fn change(&mut self, index: usize) {
        let change = self.scenario.changes[index];
        let (node, spec) = (&mut self.nodes[change.engine], self.scenario.engines[change.engine]);
        match change.to {
            Becomes::Slower(factor) => node.engine.set_slowdown(spec.slowdown * factor),
            Becomes::Joined => {
                node.joined = true;
                self.announce_fleet();
            }
            Becomes::Dead => {
                (node.fault, node.step, node.engine) = (Some(Fault::Dead), None, Engine::new(spec));
                self.break_connections(change.engine);
            }
            Becomes::Hung => node.fault = Some(Fault::Hung),
            Becomes::Refusing(status) => node.fault = Some(Fault::Refusing(status)),
            Becomes::Healthy => {
                node.fault = None;
                self.begin_step(change.engine);
            }
        }
    }

    fn tick(&mut self) {
        if self.now >= self.scrape_at && !self.scenario.ollama {
            self.scrape();
        }
        self.probe();
        self.check_deadlines();
        let now = self.instant();
        self.routers.iter().for_each(|router| router.tick(now, &mut self.rng));
        self.collect_released();
        let next = self.events.peek().map(|Reverse((at, _))| Ms::from_bits(*at) - self.now);
        match (self.calls.any_open(), next) {
            (false, None) => {}
            // Nothing happens in an idle fleet, and one scenario is idle for hours.
            (false, Some(next)) => self.schedule(TICK.max(next - TICK), Event::Tick),
            (true, _) => self.schedule(TICK, Event::Tick),
        }
        // The gateways' rounds are spread evenly until the next tick.
        let gateways = if self.store.is_some() { self.routers.len() } else { 0 };
        for turn in 0..gateways * (TICK / ROUND.0) as usize {
            self.schedule(ROUND.0 * turn as f64 / gateways as f64, Event::Round(turn % gateways));
        }
    }

    fn round(&mut self, gateway: usize) {
        let now = self.instant();
        if let Some(store) = &mut self.store {
            store.round(gateway, &self.routers[gateway], now, &mut self.rng);
        }
        self.collect_released();
    }

    fn scrape(&mut self) {
        let needed =
            self.routers.iter().take(1).flat_map(|router| router.engines_needed(self.instant()));
        self.engines_needed.extend(Vec::from_iter(needed.map(|(_, count)| count)));
        for router in self.routers.iter().filter(|router| router.settings().engine_metrics) {
            self.scrape_at = self.now + Millis::from(router.settings().metrics_interval_s).0;
            let nodes = self.nodes.iter().filter(|node| node.joined);
            for (backend, node) in router.backends().iter().zip(nodes) {
                node.gauges()
                    .inspect(|&gauges| router.report_gauges(backend, gauges, self.instant()));
            }
        }
    }

    fn probe(&mut self) {
        let (now, mut probed) = (self.instant(), Vec::new());
        for router in self.routers {
            let usual = Millis::from(router.settings().health_interval_s).0;
            let nodes = self.nodes.iter().enumerate().filter(|(_, node)| node.joined);
            for (backend, (index, node)) in router.backends().iter().zip(nodes) {
                let interval = if backend.is_in_doubt(now) && !node.is_asleep {
                    PROBE_WHILE_OUT
                } else {
                    usual
                };
                if self.now - self.probed_at[index] >= interval {
                    node.report_to(router, backend, now);
                    probed.push(index);
                }
            }
        }
        probed.into_iter().for_each(|index| self.probed_at[index] = self.now);
    }

    fn begin_step(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        if node.step.is_none()
            && !node.is_stopped()
            && let Some(duration) = node.engine.begin_step()
        {
            self.steps += 1;
            node.step = Some(self.steps);
            self.schedule(duration, Event::StepEnd { node: index, step: self.steps });
        }
    }

    fn end_step(&mut self, index: usize) {
        let (mut finished, now) = (Vec::new(), self.instant());
        self.nodes[index].engine.finish_step(|token| {
            let router = &self.routers[token.job as usize % self.routers.len()];
            self.calls.deliver(token, &Env { router, now, rng: &mut self.rng });
            if token.last {
                finished.push(token);
            }
        });
        self.nodes[index].step = None;
        // The engine begins its next step before any request that this one released can reach it.
        self.begin_step(index);
        finished.into_iter().for_each(|token| self.finish(token));
        self.collect_released();
    }
}
