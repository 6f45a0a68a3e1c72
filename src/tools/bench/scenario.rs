//! The named workloads: traffic, and the simulated fleet that it meets.
//!
//! Outside crowds, arrivals are Poisson and sizes exponential. Every request has `max_tokens` 2048,
//! so no router knows a reply's length. As in vLLM on its defaults, the engines count cache hits in
//! their metrics and report none in `usage`.

use std::ops::Range;

use dio_mock::{Profile, Spec, SpecFlags};
use fastrand::Rng;

use super::crowd::{Crowd, made_up_session};
use super::swapping::Swapping;
use super::trace::Trace;
use super::traffic::{Conversation, MAX_TOKENS, Shape, mix};
use crate::tools::bench::Ms;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(crate) enum Workload {
    /// Agent conversations under one long system prompt, on equal engines
    Agents,
    /// The same on engines that are 1, 1, 2 and 3 times slower
    AgentsMixed,
    /// The same with JSON replies
    AgentsMixedJson,
    /// Agents, with one engine throttled 8 times for 20 s
    AgentsThrottled,
    /// A stretch of the file given with --trace; by default on engines of 1,500,000 KV tokens
    Trace,
    /// Short unrelated prompts
    Short,
    /// Short turns and long replies under 20 system prompts
    Chat,
    /// Questions on 200 long documents, a few of them popular
    Documents,
    /// Agent conversations of 100,000 tokens; by default on engines of 1,500,000 KV tokens
    LongContext,
    /// More prompt tokens than two engines can prefill
    PrefillOverload,
    /// The same with JSON replies
    PrefillOverloadJson,
    /// More long replies than two engines can hold
    MemoryOverload,
    /// A fixed crowd of made-up agents; by default 42, on three 2xh100-32b engines
    Crowd,
    /// A fixed crowd that replays the sessions in --trace; by default 36, on four h100-8b engines
    CrowdTrace,
    /// The same on engines that are 1, 2, 2 and 3 times slower
    CrowdTraceMixed,
}

/// What can be varied in any workload.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Variant {
    pub(crate) seed: u64,
    /// Multiplies the arrival rate.
    pub(crate) load: f64,
    /// Traffic grows with the fleet.
    pub(crate) engines: Option<usize>,
    /// For how long conversations start.
    pub(crate) duration: Option<Ms>,
    /// Multiplies the workload's own duration, when none is given.
    pub(crate) length: f64,
    /// The size of a crowd, which `load` multiplies too.
    pub(crate) agents: Option<usize>,
    /// What these leave out is the workload's own.
    pub(crate) engine: SpecFlags,
    pub(crate) reports_cached: bool,
    /// Divides the engines' KV memory, in a row whose label says so.
    pub(crate) cache_divisor: usize,
}

impl Default for Variant {
    fn default() -> Variant {
        Variant {
            seed: 1,
            load: 1.0,
            engines: None,
            duration: None,
            length: 1.0,
            agents: None,
            engine: SpecFlags::default(),
            reports_cached: false,
            cache_divisor: 1,
        }
    }
}

impl Variant {
    /// The engine of a row that is no named workload.
    pub(crate) fn spec(self) -> Spec {
        self.engine.over(Spec::GPU)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Scenario {
    pub(crate) seed: u64,
    pub(crate) conversations: Vec<Conversation>,
    /// Without one, every conversation is played, each from its own start.
    pub(crate) crowd: Option<Crowd>,
    /// Set if there are several models, whose engines take turns on devices.
    pub(crate) swapping: Option<Swapping>,
    /// The conversations of each named client. Virtual time only.
    pub(crate) teams: Vec<(&'static str, Range<usize>)>,
    pub(crate) stream: bool,
    /// The conversations that get whole replies even so. Virtual time only.
    pub(crate) unstreamed: Range<usize>,
    /// Requests have tools, so a first token tells the router less. Virtual time only.
    pub(crate) tools: bool,
    pub(crate) max_tokens: usize,
    pub(crate) engines: Vec<Spec>,
    /// The engines report neither metrics nor cached tokens. Virtual time only.
    pub(crate) ollama: bool,
    /// Replies have their cached tokens, which on vLLM takes an option.
    pub(crate) reports_cached: bool,
    /// The engines say that they have this many times their KV memory. Virtual time only.
    pub(crate) reported_memory: f64,
    /// In order of time.
    pub(crate) changes: Vec<Change>,
    /// How long a client waits for its reply before it hangs up. Virtual time only.
    pub(crate) patience: Ms,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Change {
    pub(crate) at: Ms,
    pub(crate) engine: usize,
    pub(crate) to: Becomes,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Becomes {
    /// This many times slower than its spec.
    Slower(f64),
    /// A member of the fleet, which it was not before. Virtual time only.
    Joined,
    /// Its connections break, and new ones are refused. This and the rest are for virtual time only.
    Dead,
    /// It takes requests and passes its health check, but makes no token.
    Hung,
    /// It passes its health check, and answers every new request with this status.
    Refusing(u16),
    /// It works again; after a death, with an empty cache.
    Healthy,
}

pub(crate) const AGENTS: Shape = Shape {
    system_prompts: 1,
    system_tokens: 4096,
    most_turns: 13,
    pause: 600.0,
    ..Shape::unrelated(3.0, 1400.0, 100.0)
};

const DURATION: Ms = 35_000.0;
const TRACE_REQUESTS: f64 = 1200.0;
/// The trace's long prompts need larger engines.
const LARGE_MEMORY: usize = 1_500_000;

impl Workload {
    pub(crate) fn name(self) -> String {
        clap::ValueEnum::to_possible_value(&self).map_or(String::new(), |v| v.get_name().into())
    }

    pub(crate) fn needs_trace(self) -> bool {
        matches!(self, Workload::Trace | Workload::CrowdTrace | Workload::CrowdTraceMixed)
    }

    pub(crate) fn is_crowd(self) -> bool {
        matches!(self, Workload::Crowd | Workload::CrowdTrace | Workload::CrowdTraceMixed)
    }

    pub(crate) fn scenario(self, variant: Variant, trace: Option<&Trace>) -> Scenario {
        let (usual_engines, usual_duration) = match self {
            Workload::PrefillOverload | Workload::PrefillOverloadJson => (2, DURATION),
            Workload::MemoryOverload => (2, 120_000.0),
            Workload::LongContext => (4, 240_000.0),
            Workload::Crowd => (3, 1200e3),
            Workload::CrowdTrace | Workload::CrowdTraceMixed => (4, 1800e3),
            _ => (4, DURATION),
        };
        let count = variant.engines.unwrap_or(usual_engines);
        let size = count as f64 / usual_engines as f64;
        let duration = variant.duration.unwrap_or(usual_duration * variant.length);
        let engines = (0..count).map(|index| self.engine(variant, index)).collect();
        if self.is_crowd() {
            let usual = size * if self == Workload::Crowd { 42.0 } else { 36.0 };
            let agents = variant.agents.map_or(usual, |count| count as f64) * variant.load;
            let (seed, agents) = (variant.seed, agents.ceil() as usize);
            let recorded = trace.filter(|_| self.needs_trace()).and_then(Trace::sessions);
            return Scenario::of_crowd(seed, agents, duration, engines, |rng| match &recorded {
                Some(sessions) => sessions.draw(seed, rng),
                None => made_up_session(seed, rng),
            });
        }
        let conversations = match self.shape() {
            Some(shape) => Shape { rate: shape.rate * variant.load * size, ..shape }
                .draw(0.0..duration, &mut Rng::with_seed(variant.seed)),
            None => trace.map_or(Vec::new(), |trace| {
                let requests = TRACE_REQUESTS * size.max(1.0);
                let mut all =
                    trace.stretch(variant.seed, requests as usize, 1.1 * variant.load * size);
                let end = variant.duration.unwrap_or(Ms::MAX);
                all.retain(|request| request.turns.iter().all(|turn| turn.pause < end));
                all
            }),
        };
        let mut scenario = Scenario::new(variant.seed, conversations, engines);
        scenario.stream =
            !matches!(self, Workload::AgentsMixedJson | Workload::PrefillOverloadJson);
        if self == Workload::AgentsThrottled {
            for (at, factor) in [(10_000.0, 8.0), (30_000.0, 1.0)] {
                let at = at * duration / DURATION;
                let change = |engine| Change { at, engine, to: Becomes::Slower(factor) };
                scenario.changes.extend((0..count).step_by(4).map(change));
            }
        }
        scenario
    }

    /// The load at which an overload's engines are just full, at the default constants.
    pub(crate) fn capacity(self) -> f64 {
        if self == Workload::MemoryOverload { 0.6 } else { 0.56 }
    }

    fn shape(self) -> Option<Shape> {
        use Workload::*;
        Some(match self {
            Trace | Crowd | CrowdTrace | CrowdTraceMixed => return None,
            Agents => AGENTS,
            AgentsMixed | AgentsMixedJson | AgentsThrottled => Shape { rate: 2.0, ..AGENTS },
            Short => Shape::unrelated(20.0, 400.0, 100.0),
            Chat => Shape {
                system_prompts: 20,
                system_tokens: 1000,
                most_turns: 6,
                pause: 3000.0,
                ..Shape::unrelated(8.0, 150.0, 300.0)
            },
            Documents => Shape {
                system_prompts: 200,
                system_tokens: 8000,
                ..Shape::unrelated(8.0, 100.0, 60.0)
            },
            LongContext => Shape { rate: 0.15, opening_tokens: 90_000, ..AGENTS },
            PrefillOverload | PrefillOverloadJson => Shape::unrelated(30.0, 2000.0, 60.0),
            MemoryOverload => Shape::unrelated(22.0, 200.0, 600.0),
        })
    }

    fn engine(self, variant: Variant, index: usize) -> Spec {
        use Workload::*;
        let spec = variant.engine.over(match self {
            Trace | LongContext => Spec { kv_tokens: LARGE_MEMORY, ..Spec::GPU },
            Crowd => Profile::TwoH100With32B.spec(),
            CrowdTrace | CrowdTraceMixed => Profile::H100With8B.spec(),
            _ => Spec::GPU,
        });
        let slower = match self {
            AgentsMixed | AgentsMixedJson => [1.0, 1.0, 2.0, 3.0][index % 4],
            CrowdTraceMixed => [1.0, 2.0, 2.0, 3.0][index % 4],
            _ => 1.0,
        };
        let kv_tokens = spec.kv_tokens / variant.cache_divisor;
        Spec { slowdown: spec.slowdown * slower, kv_tokens, ..spec }
    }
}

impl Scenario {
    /// Streamed, on a fleet that does not change.
    pub(crate) fn new(seed: u64, conversations: Vec<Conversation>, engines: Vec<Spec>) -> Scenario {
        let (changes, ollama) = (Vec::new(), false);
        Scenario {
            seed,
            conversations,
            crowd: None,
            swapping: None,
            teams: Vec::new(),
            stream: true,
            unstreamed: 0..0,
            tools: false,
            max_tokens: MAX_TOKENS,
            engines,
            ollama,
            reports_cached: false,
            reported_memory: 1.0,
            changes,
            patience: Ms::INFINITY,
        }
    }

    /// The same for a crowd of agents, whose conversations `session` draws.
    pub(crate) fn of_crowd(
        seed: u64,
        agents: usize,
        duration: Ms,
        engines: Vec<Spec>,
        session: impl FnMut(&mut Rng) -> Conversation,
    ) -> Scenario {
        let (crowd, conversations) = Crowd::draw(seed, agents, duration, &engines, session);
        Scenario { crowd: Some(crowd), ..Scenario::new(seed, conversations, engines) }
    }

    /// `None` if there is only one.
    pub(crate) fn model_of(&self, conversation: usize) -> Option<usize> {
        self.swapping.as_ref().map(|it| it.model_of[conversation])
    }

    pub(crate) fn team_of(&self, conversation: usize) -> Option<&'static str> {
        self.teams.iter().find(|(_, own)| own.contains(&conversation)).map(|(name, _)| *name)
    }

    /// The runs of conversations that one client plays, each after the one before.
    pub(crate) fn clients(&self) -> Vec<Range<usize>> {
        match &self.crowd {
            Some(crowd) => crowd.agents.clone(),
            None => (0..self.conversations.len()).map(|index| index..index + 1).collect(),
        }
    }

    /// The conversation and turn that the same client sends next.
    pub(crate) fn turn_after(&self, conversation: usize, turn: usize) -> Option<(usize, usize)> {
        if turn + 1 < self.conversations[conversation].turns.len() {
            return Some((conversation, turn + 1));
        }
        let agents = &self.crowd.as_ref()?.agents;
        let is_last = agents.iter().any(|agent| agent.end == conversation + 1);
        (!is_last).then_some((conversation + 1, 0))
    }

    /// The agents of a crowd name their sessions, as Claude Code and Codex do.
    pub(crate) fn session_name(&self, conversation: usize) -> Option<u64> {
        self.crowd.as_ref().map(|_| mix(self.seed, conversation as u64))
    }

    /// Whether a turn that is due at this time is still sent.
    pub(crate) fn goes_on_at(&self, at: Ms) -> bool {
        self.crowd.as_ref().is_none_or(|crowd| at < crowd.until)
    }

    /// A crowd sends fewer, since its time runs out.
    pub(crate) fn requests(&self) -> usize {
        self.conversations.iter().map(|conversation| conversation.turns.len()).sum()
    }
}
