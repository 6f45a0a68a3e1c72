//! What watching an engine from outside tells the router.

use serde::{Deserialize, Serialize};

use super::Engine;

/// The result of one health probe.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Probe {
    Up,
    /// It answers, but cannot serve yet.
    Loading,
    /// Connected, but no answer in time. A long prefill does that too.
    Slow,
    /// Refused, reset, unresolvable, or failing its own health check.
    Down(String),
    /// It rejects our key, or is no engine.
    Misconfigured(String),
}

/// What discovery found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct EngineFacts {
    pub(crate) engine: Engine,
    pub(crate) version: Option<String>,
    /// `None` when the backend refuses to list its models; it then accepts any name.
    pub(crate) models: Option<Vec<ModelFacts>>,
    /// Requests that it runs at once, where it says so.
    pub(crate) slots: Option<usize>,
    /// Asked only of a backend whose pools do not say.
    pub(crate) nature: Nature,
    /// It answers 401 for its list, and no key is configured.
    pub(crate) wants_key: bool,
}

/// Whether a server is an engine at all. A pool is the last of these that any of its backends is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Nature {
    /// It has not answered, or shows nothing without a key.
    #[default]
    Unknown,
    /// Such as a chat page or a login service.
    Plain,
    Engine,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ModelFacts {
    pub(crate) name: String,
    /// The name to put in a request, if that is not `name`.
    pub(crate) send_as: Option<String>,
    /// Other names that clients may use.
    pub(crate) aliases: Vec<String>,
    /// In Ollama's words, such as `tools` and `vision`. Empty if the engine does not say.
    pub(crate) capabilities: Vec<String>,
    /// Longest prompt and reply together, in tokens.
    pub(crate) context: Option<u64>,
    /// Whether it is in memory; `None` on engines that do not load on demand.
    pub(crate) loaded: Option<bool>,
    pub(crate) digest: Option<String>,
    /// Its template cannot go on from a partial reply.
    pub(crate) cannot_continue: bool,
    pub(crate) size_bytes: Option<u64>,
    /// The engine's own entry in its model list.
    pub(crate) listing: serde_json::Value,
}

impl Nature {
    pub(crate) fn of_a_pool(self) -> &'static str {
        match self {
            Self::Unknown => "unknown",
            Self::Plain => "plain",
            Self::Engine => "engines",
        }
    }
}

impl EngineFacts {
    /// Whether they differ in more than the fields that an engine fills afresh for every list.
    pub(crate) fn is_news_after(&self, before: &Self) -> bool {
        let Self { engine, version, models, slots, nature, wants_key } = self;
        let same_models = match (models, &before.models) {
            (Some(now), Some(then)) => {
                now.len() == then.len() && now.iter().zip(then).all(|(a, b)| a.is_same_as(b))
            }
            (now, then) => now == then,
        };
        !same_models
            || *wants_key != before.wants_key
            || (engine, version, slots, nature)
                != (&before.engine, &before.version, &before.slots, &before.nature)
    }
}

impl ModelFacts {
    fn is_same_as(&self, other: &Self) -> bool {
        /// vLLM puts the time in the first, and random ids in the second.
        const NOISE: [&str; 2] = ["created", "permission"];
        fn steady(model: &ModelFacts) -> impl Iterator<Item = (&String, &serde_json::Value)> {
            let fields = model.listing.as_object().into_iter().flatten();
            fields.filter(|(key, _)| !NOISE.contains(&key.as_str()))
        }
        fn read(model: &ModelFacts) -> impl PartialEq {
            let ModelFacts {
                name,
                send_as,
                aliases,
                capabilities,
                context,
                loaded,
                digest,
                cannot_continue,
                size_bytes,
                listing: _,
            } = model;
            (
                name,
                send_as,
                aliases,
                capabilities,
                context,
                loaded,
                digest,
                cannot_continue,
                size_bytes,
            )
        }
        read(self) == read(other) && steady(self).eq(steady(other))
    }
}

/// One scrape of an engine's metrics, summed over its ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Gauges {
    pub(crate) running: Option<f64>,
    pub(crate) waiting: Option<f64>,
    /// From 0 to 1.
    pub(crate) kv_usage: Option<f64>,
    pub(crate) kv_capacity_tokens: Option<f64>,
    /// Of the host memory to which the cache is offloaded.
    pub(crate) host_capacity_tokens: Option<f64>,
    /// What a token has taken to come back from there.
    pub(crate) restore_seconds_per_token: Option<f64>,
    /// Lifetime counters, in tokens. The hits are those of every tier.
    pub(crate) prefix_hits: Option<f64>,
    pub(crate) prefix_queries: Option<f64>,
    /// From engines that export a rate and no counters.
    pub(crate) prefix_hit_rate: Option<f64>,
    /// When the engine's process started; a change means a restart.
    pub(crate) started_at: Option<f64>,
    /// It accepts requests, and runs none until it is woken.
    pub(crate) asleep: bool,
}
