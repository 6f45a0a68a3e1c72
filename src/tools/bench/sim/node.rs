//! One simulated engine, and what the gateway's watcher would find out about it.

use dio_mock::{Engine, Spec};

use crate::config::{Address, BackendSpec, BadAddress};
use crate::engines::{self, Facts, Gauges, ModelFacts, Probe};
use crate::routing::Member;

pub(super) const MODEL: &str = "model";

pub(super) struct Node {
    pub(super) member: Member,
    pub(super) engine: Engine,
    pub(super) joined: bool,
    pub(super) fault: Option<Fault>,
    /// The number of the step under way. A step that a fault cut short never ends.
    pub(super) step: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fault {
    Dead,
    Hung,
    Refusing(u16),
}

impl Node {
    pub(super) fn new(index: usize, spec: Spec, joined: bool) -> Result<Self, BadAddress> {
        let address = Address::parse(&format!("http://engine-{index}:8000"))?;
        let member = Member::new(BackendSpec::new(format!("e{index}"), address), Vec::new());
        Ok(Self { member, engine: Engine::new(spec), joined, fault: None, step: None })
    }

    pub(super) fn is_stopped(&self) -> bool {
        matches!(self.fault, Some(Fault::Dead | Fault::Hung))
    }

    pub(super) fn probe(&self) -> Probe {
        match self.fault {
            Some(Fault::Dead) => Probe::Down("connection refused".into()),
            _ => Probe::Up,
        }
    }

    pub(super) fn gauges(&self, reported_memory: f64) -> Option<Gauges> {
        let load = self.engine.load();
        (self.fault != Some(Fault::Dead)).then(|| Gauges {
            running: Some(load.running as f64),
            waiting: Some(load.waiting as f64),
            kv_usage: Some(load.kv_usage),
            kv_capacity_tokens: Some(self.engine.spec().kv_tokens as f64 * reported_memory),
            prefix_hits: Some(load.cached_tokens as f64),
            prefix_queries: Some(load.prompt_tokens as f64),
            ..Gauges::default()
        })
    }
}

pub(super) fn facts(is_ollama: bool) -> Facts {
    Facts {
        engine: if is_ollama { engines::Engine::Ollama } else { engines::Engine::Vllm },
        models: Some(vec![ModelFacts { name: MODEL.into(), ..ModelFacts::default() }]),
        ..Facts::default()
    }
}
