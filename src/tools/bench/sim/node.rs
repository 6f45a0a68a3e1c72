//! One simulated engine, and what the gateway's watcher would find out about it.

use std::sync::Arc;

use dio_mock::{Engine, Spec};

use crate::config::{Address, BackendSpec, BadAddress, OnDemand};
use crate::engines::{self, EngineFacts, Gauges, ModelFacts, Probe};
use crate::model::Instant;
use crate::routing::{Backend, Member, Router, Sight};
use crate::tools::bench::Ms;
use crate::tools::bench::scenario::Scenario;
use crate::tools::bench::swapping::Swapping;

pub(super) const MODEL: &str = "model";

pub(super) struct Node {
    pub(super) member: Member,
    pub(super) engine: Engine,
    pub(super) habits: Habits,
    model: String,
    pub(super) joined: bool,
    pub(super) is_asleep: bool,
    pub(super) fault: Option<Fault>,
    /// The number of the step under way. A step that a fault cut short never ends.
    pub(super) step: Option<u64>,
}

/// How an engine is set up, and what it tells of itself.
#[derive(Clone, Copy)]
pub(crate) struct Habits {
    pub(crate) engine: engines::Engine,
    pub(crate) weight: u32,
    pub(crate) max_conns: usize,
    pub(crate) slots: Option<usize>,
    pub(crate) has_metrics: bool,
    /// The share of its KV memory that its metrics show.
    pub(crate) reported_memory: Option<f64>,
    pub(crate) reports_cached: bool,
    /// What a request spends on the network and in a tokenizer, which holds up no other.
    pub(crate) overhead: Ms,
}

impl Habits {
    pub(crate) fn of(scenario: &Scenario) -> Self {
        Self {
            engine: if scenario.ollama { engines::Engine::Ollama } else { engines::Engine::Vllm },
            weight: 1,
            max_conns: 0,
            slots: None,
            has_metrics: !scenario.ollama,
            reported_memory: Some(scenario.reported_memory),
            reports_cached: scenario.reports_cached && !scenario.ollama,
            overhead: 0.0,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fault {
    Dead,
    Hung,
    Refusing(u16),
}

impl Node {
    pub(super) fn new(
        index: usize,
        (spec, habits): (Spec, Habits),
        joined: bool,
    ) -> Result<Self, BadAddress> {
        let address = Address::parse(&format!("http://engine-{index}:8000"))?;
        let Habits { weight, max_conns, slots, .. } = habits;
        let plain = BackendSpec::new(format!("e{index}"), address);
        let member = Member::new(BackendSpec { weight, max_conns, slots, ..plain }, Vec::new());
        Ok(Self {
            member,
            engine: Engine::new(spec),
            habits,
            model: MODEL.into(),
            joined,
            is_asleep: false,
            fault: None,
            step: None,
        })
    }

    /// One of several models. With a `device`, it is on demand there.
    pub(super) fn serve(&mut self, model: usize, device: Option<usize>) {
        (self.model, self.is_asleep) = (Swapping::model_name(model), device.is_some());
        let spec = &mut self.member.spec;
        spec.devices.extend(device.map(|device| format!("gpu-{device}")));
        spec.on_demand = device.map(|_| Arc::new(OnDemand { sleep: true, ..OnDemand::default() }));
    }

    /// As a probe, or a look, would find it.
    pub(super) fn report_to(&self, router: &Router, backend: &Backend, now: Instant) {
        if self.member.spec.on_demand.is_some() {
            router.switcher().report_sight(
                backend,
                if self.is_asleep { Sight::Asleep } else { Sight::Awake },
                now,
                now,
            );
        }
        router.report_probe(backend, self.probe(), now);
    }

    pub(super) fn is_stopped(&self) -> bool {
        matches!(self.fault, Some(Fault::Dead | Fault::Hung))
    }

    fn probe(&self) -> Probe {
        match self.fault {
            Some(Fault::Dead) => Probe::Down("connection refused".into()),
            _ => Probe::Up,
        }
    }

    pub(super) fn gauges(&self) -> Option<Gauges> {
        let load = self.engine.load();
        let spec = self.engine.spec();
        let (memory, restore_ms) = (spec.kv_tokens as f64, spec.restore_ms * spec.slowdown);
        (self.habits.has_metrics && self.fault != Some(Fault::Dead) && !self.is_asleep).then(|| {
            Gauges {
                running: Some(load.running as f64),
                waiting: Some(load.waiting as f64),
                kv_usage: Some(load.kv_usage),
                kv_capacity_tokens: self.habits.reported_memory.map(|share| memory * share),
                host_capacity_tokens: (spec.host_tokens > 0).then_some(spec.host_tokens as f64),
                restore_seconds_per_token: (load.restored_tokens > 0).then_some(restore_ms / 1e3),
                prefix_hits: Some(load.cached_tokens as f64),
                prefix_queries: Some(load.prompt_tokens as f64),
                ..Gauges::default()
            }
        })
    }

    pub(super) fn facts(&self) -> EngineFacts {
        EngineFacts {
            engine: self.habits.engine,
            models: Some(vec![ModelFacts { name: self.model.clone(), ..ModelFacts::default() }]),
            ..EngineFacts::default()
        }
    }
}
