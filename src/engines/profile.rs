//! The form that each engine's module fills in.

use std::time::Duration;

use serde_json::Value;

use super::errors::ErrorSign;
use super::prometheus::MetricsPage;
use super::{EngineFacts, EngineReply, Gauges, ModelFacts, Probe, Quirks, Sleep};

pub(crate) struct Profile {
    /// What else the `engine` setting may call it.
    pub(super) other_names: &'static [&'static str],

    /// The `owned_by` of its models.
    pub(super) owner: Option<&'static str>,
    /// Its `Server` header.
    pub(super) server: Option<&'static str>,
    /// A page that gives it away when its model list does not.
    pub(crate) telltale: Option<Telltale>,
    /// How its metrics' names begin, if that page stays open when a key guards the model list.
    pub(super) open_metrics_prefix: Option<&'static str>,

    /// Tried in turn, until one exists.
    pub(crate) health_paths: &'static [&'static str],
    /// Reads the health replies that mean something special on this engine.
    pub(super) read_health: fn(path: &str, reply: &EngineReply) -> Option<Probe>,
    /// A path that must be asked now and then before it stops saying that it is loading.
    pub(crate) recovery_path: Option<&'static str>,

    /// Used in place of `/v1/models`.
    pub(crate) own_list: Option<OwnList>,
    /// Reads the fields that it adds to an entry of `/v1/models`.
    pub(super) describe_model: fn(&mut ModelFacts),
    /// Adds the names by which it knows its models, beside the listed ones.
    pub(crate) add_names: fn(&mut [ModelFacts]),
    pub(crate) details: Option<DetailsPage>,
    pub(crate) self_loading: Option<SelfLoading>,
    pub(crate) sleep: Option<Sleep>,
    /// Set if it depends on how it was started whether it goes on with a partial reply.
    pub(crate) rehearsal: Option<Rehearsal>,

    /// `None` if it has no metrics.
    pub(crate) metrics_path: Option<&'static str>,
    /// All `None` if the page is another engine's.
    pub(super) gauges: fn(&MetricsPage<'_>) -> Gauges,
    /// When its process started, if it says so outside the page.
    pub(super) started_at: fn(metrics: &EngineReply) -> Option<f64>,
    pub(crate) least_scrape_interval: Duration,
    /// A scrape counts as use, and so would keep it from sleeping.
    pub(crate) scrapes_keep_it_awake: bool,
    /// Where models load on demand and each has a page of metrics: the path of that page.
    pub(crate) model_metrics_path: Option<fn(model: &str) -> String>,

    /// Errors of its own, and the status that each stands for.
    pub(super) errors: &'static [(ErrorSign, u16)],
    pub(crate) routes: Routes,
    pub(super) rank_label: Option<RankLabel>,
    pub(super) quirks: Quirks,
}

impl Profile {
    /// What is assumed of a server that says nothing else.
    pub(super) const USUAL: Self = Self {
        other_names: &[],
        owner: None,
        server: None,
        telltale: None,
        open_metrics_prefix: None,
        health_paths: &["/health"],
        read_health: |_, _| None,
        recovery_path: None,
        own_list: None,
        add_names: |_| {},
        describe_model: |_| {},
        details: None,
        self_loading: None,
        sleep: None,
        rehearsal: None,
        metrics_path: Some("/metrics"),
        gauges: |_| Gauges::default(),
        started_at: |_| None,
        least_scrape_interval: Duration::ZERO,
        scrapes_keep_it_awake: false,
        model_metrics_path: None,
        errors: &[],
        routes: Routes { management: &[], managed_by_writing: &[], settings: &[], inference: &[] },
        rank_label: None,
        quirks: Quirks::USUAL,
    };
}

/// Its paths beyond those of the dialects. A `*` stands for any text.
pub(crate) struct Routes {
    /// These change or expose the engine itself, whatever the method.
    pub(crate) management: &'static [&'static str],
    /// These can be read, and change the engine when written to.
    pub(crate) managed_by_writing: &'static [&'static str],
    /// These show how the engine is set up, or what it is doing for others.
    pub(crate) settings: &'static [&'static str],
    /// These run a model or its tokenizer, or follow up on such a request.
    pub(crate) inference: &'static [&'static str],
}

pub(crate) struct Telltale {
    pub(crate) path: &'static str,
    pub(crate) matches: fn(&EngineReply) -> bool,
}

pub(crate) struct OwnList {
    pub(crate) path: &'static str,
    /// `None` when the reply is no model list.
    pub(crate) read: fn(&Value) -> Option<Vec<ModelFacts>>,
}

/// Where an engine's metrics tell its data-parallel ranks apart.
#[derive(Clone, Copy)]
pub(super) struct RankLabel {
    /// One that each rank has.
    pub(super) series: &'static str,
    pub(super) label: &'static str,
}

/// A page with the version, slots or context.
pub(crate) struct DetailsPage {
    pub(crate) path: &'static str,
    /// Whether a 401 here shows that the configured key is wrong.
    pub(crate) checks_key: bool,
    pub(crate) read: fn(&mut EngineFacts, &Value),
}

/// A call that shows how a partial reply would reach the model, and does not run the model.
pub(crate) struct Rehearsal {
    pub(crate) path: &'static str,
    pub(crate) body: &'static str,
    /// Whether the answer shows that the reply would go on.
    pub(crate) continues: fn(&Value) -> bool,
}

/// How to follow an engine whose models come and go.
pub(crate) struct SelfLoading {
    /// Lists the models that are in memory.
    pub(crate) loaded_path: &'static str,
    pub(crate) mark_loaded: fn(&mut [ModelFacts], &Value),
    /// Takes `{"model": NAME}`, and describes that model.
    pub(crate) build_path: &'static str,
    pub(crate) read_build: fn(&Value) -> Build,
}

/// What decides whether a model can take over a reply.
#[derive(Debug, PartialEq)]
pub(crate) struct Build {
    /// Of its weights and prompts. A listed digest also covers local paths, so it differs between
    /// hosts that made the model from the same files.
    pub(crate) digest: Option<String>,
    /// Whether it goes on with a trailing assistant message.
    pub(crate) continues: bool,
}
