//! The gateway at a glance: what `dio status` prints and the dashboard plots.

use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::clients::ClientsStatus;
use super::devices::SwitchingStatus;
use super::pools::PoolStatus;
use crate::cluster::Overlap;
use crate::config::Settings;
use crate::engines::Nature;
use crate::fleet::GpuReading;
use crate::gateway::{ClusterStatus, Gateway, StorageStatus};
use crate::journal::{Trouble, words};
use crate::model::{Millis, Pace, Totals};
use crate::routing::{AdmissionView, BackendView, DecisionRecord, HeldView, LatencyBudget};

const RECENT_DECISIONS: usize = 8;
const HELD_LISTED: usize = 20;
const LACKS_KEY: &str = "it wants a key and has no `api_key`, so its models are not known";
const BUDGETS_LISTED: usize = 4;

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Status {
    pub(crate) version: String,
    pub(crate) pid: u32,
    pub(crate) uptime_s: f64,
    pub(crate) ready: bool,
    /// What is wrong, the worst first.
    pub(crate) troubles: Vec<Trouble>,
    pub(crate) strategy: String,
    /// `None` unless all models have one.
    pub(crate) budget_ms: Option<Millis>,
    /// Every rule by which requests are shed, in words.
    pub(crate) sheds: String,
    pub(crate) first_token_weight: f64,
    pub(crate) queue_depth: usize,
    pub(crate) holding: Holding,
    pub(crate) switching: SwitchingStatus,
    pub(crate) clients: ClientsStatus,
    /// `None` with no store.
    pub(crate) cluster: Option<ClusterStatus>,
    pub(crate) storage: StorageStatus,
    /// A sentence for each alias whose model no backend serves.
    pub(crate) alias_problems: Vec<String>,
    pub(crate) totals: Totals,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) pools: Vec<PoolStatus>,
    pub(crate) backends: Vec<BackendStatus>,
    /// The newest first.
    decisions: Vec<LastDecision>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct BackendStatus {
    pub(crate) id: String,
    pub(crate) url: String,
    pub(crate) engine: String,
    pub(crate) state: String,
    /// Why it gets no new work.
    pub(crate) reason: Option<String>,
    /// Set while it is far slower than it usually is.
    pub(crate) slow: Option<String>,
    pub(crate) gpus: Vec<GpuReading>,
    pub(crate) serving: bool,
    pub(crate) drained: bool,
    /// Some gateway has yet to say that it knows whether it is.
    pub(crate) drain_unconfirmed: bool,
    pub(crate) models: Vec<String>,
    /// The changes that requests for some of its models get, beyond those for all engines of its kind.
    pub(crate) needs: Vec<String>,
    /// The part of new conversations that it gets, if it is a canary.
    pub(crate) traffic_share: Option<f64>,
    /// With those of a process that still drains after an upgrade, and of the other gateways.
    pub(crate) in_flight: usize,
    pub(crate) capacity: Option<usize>,
    pub(crate) kv_usage: Option<f64>,
    /// `None` where the size of its memory is not known.
    pub(crate) residents: Option<ResidentsStatus>,
    /// Per token, for the model that it served most; `None` until something was learned.
    pub(crate) prefill_ms: Option<Pace>,
    pub(crate) decode_ms: Option<Pace>,
    pub(crate) totals: Totals,
}

/// The long conversations that an engine has in its KV memory.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct ResidentsStatus {
    pub(crate) count: usize,
    pub(crate) tokens: u64,
    /// What they may fill.
    pub(crate) capacity_tokens: u64,
}

/// The conversations that wait for a place in KV memory.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Holding {
    pub(crate) count: usize,
    /// The further memory in which all would fit.
    pub(crate) shortfall_tokens: u64,
    pub(crate) longest: Vec<HeldStatus>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct HeldStatus {
    pub(crate) request_id: String,
    pub(crate) model: String,
    pub(crate) tokens: u64,
    pub(crate) waited_ms: Millis,
    pub(crate) reason: String,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct LastDecision {
    request_id: String,
    at_ms: u64,
    reason: String,
    runner_up: Option<(String, Millis)>,
    backend: String,
    model: String,
    tokens: u64,
    affinity_hit: bool,
    cost_ms: Millis,
    terms: Vec<(String, Millis)>,
}

impl Status {
    pub(crate) async fn of(gateway: &Gateway) -> Self {
        let clients = ClientsStatus::of(gateway).await;
        Self { clients, ..Self::without_clients(gateway) }
    }

    fn without_clients(gateway: &Gateway) -> Self {
        let (router, now) = (&gateway.router, gateway.now());
        let settings = gateway.settings();
        let (cluster, views) = (gateway.store.status(), gateway.backend_views());
        let backends = BackendStatus::all(gateway, &views, cluster.as_ref());
        let admission = AdmissionView::of(router);
        let has_budget = settings.slo_ms.is_some() || settings.admission_mode.is_some();
        let budget_ms = (admission.enforced && has_budget).then_some(admission.budget);
        let sent = router.history.flow.attempts.load(Relaxed);
        let alias_problems = gateway.alias_problems(&settings);
        let decisions = router.history.decisions();
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            uptime_s: now.since_start().as_seconds(),
            ready: gateway.ready.load(Relaxed),
            troubles: gateway.troubles_with(&views, &alias_problems),
            strategy: settings.strategy.name().into(),
            budget_ms,
            sheds: sheds(&settings, budget_ms, admission.enforced),
            first_token_weight: settings.first_token_weight,
            queue_depth: router.queue_depth(),
            holding: Holding::of(&router.held_turns(now)),
            switching: SwitchingStatus::of(gateway),
            clients: ClientsStatus::default(),
            storage: gateway.storage_status(),
            alias_problems,
            cluster,
            totals: Totals { sent, ..gateway.telemetry.totals() },
            pools: PoolStatus::all(gateway),
            backends,
            decisions: decisions
                .iter()
                .rev()
                .take(RECENT_DECISIONS)
                .map(|decision| LastDecision::of(decision, gateway))
                .collect(),
        }
    }
}

fn sheds(settings: &Settings, budget: Option<Millis>, budgets_hold: bool) -> String {
    let of_models = settings.model_slo_ms.iter().filter(|_| budgets_hold);
    let mut rules =
        Vec::from_iter(budget.map(|limit| format!("a budget of {}", words::span(limit))));
    for (model, &limit) in of_models.clone().take(BUDGETS_LISTED) {
        rules.push(format!("a budget of {} for {model}", words::span(limit.into())));
    }
    if let more @ 1.. = of_models.count().saturating_sub(BUDGETS_LISTED) {
        rules.push(format!("those of {more} more models"));
    }
    let mut own = settings.clients.all().iter().filter_map(|client| client.slo_ms);
    if LatencyBudget::can_be_enforced(settings) && own.any(|budget| !budget.is_zero()) {
        rules.push("a client's own budget".into());
    }
    rules.push(format!("a queue of {}", settings.queue_size));
    format!("sheds beyond {}", rules.join(", or "))
}

impl BackendStatus {
    pub(super) fn all(
        gateway: &Gateway,
        views: &[BackendView],
        cluster: Option<&ClusterStatus>,
    ) -> Vec<Self> {
        let (overlap, now) = (gateway.overlap(), gateway.now());
        let one = |view: &BackendView| {
            let memory = gateway.router.backend(&view.id).and_then(|it| it.cache_use(now));
            let residents = memory.map(|memory| ResidentsStatus {
                count: memory.live.count,
                tokens: memory.used.whole(),
                capacity_tokens: memory.size.whole(),
            });
            let mut gateways = cluster.iter().flat_map(|cluster| &cluster.gateways);
            Self {
                drain_unconfirmed: gateways
                    .any(|it| it.drained.contains(&view.key) != view.drained),
                slow: gateway.slowness(&view.id),
                gpus: gateway.fleet.gpus.of(&view.id),
                ..Self::of(view, residents, &overlap)
            }
        };
        views.iter().map(one).collect()
    }

    fn of(view: &BackendView, residents: Option<ResidentsStatus>, overlap: &Overlap) -> Self {
        let spec = &view.member.spec;
        let rates = view.models.iter().find(|model| model.samples > 0).map(|model| model.rates);
        let served = view.models.iter().filter(|it| !view.takes_any_model() || it.updates > 0);
        let scrape = view.scrape.as_ref().filter(|scrape| scrape.fresh);
        Self {
            id: view.id.to_string(),
            url: spec.address.to_string(),
            engine: if view.nature == Nature::Plain { "plain" } else { view.engine.name() }.into(),
            state: view.state().into(),
            reason: Some(view.reason.clone())
                .filter(|reason| !reason.is_empty())
                .or_else(|| view.lacks_key().then(|| LACKS_KEY.into())),
            slow: None,
            gpus: Vec::new(),
            serving: view.can_serve,
            drained: view.drained,
            drain_unconfirmed: false,
            models: served.map(|model| view.pool_name(&model.name).into()).collect(),
            needs: view.found_needs.names().map(String::from).collect(),
            traffic_share: spec.traffic_share.map(|share| share.0),
            in_flight: view.in_flight + view.of_peers.max(overlap.misses_mark_on(view).into()),
            capacity: view
                .slots
                .into_iter()
                .chain((spec.max_conns > 0).then_some(spec.max_conns))
                .min(),
            kv_usage: scrape.and_then(|scrape| scrape.gauges.kv_usage),
            residents,
            prefill_ms: rates.map(|rates| rates.prefill),
            decode_ms: rates.map(|rates| rates.decode),
            totals: view.totals,
        }
    }
}

impl Holding {
    fn of(held: &[HeldView]) -> Self {
        let longest = held.iter().take(HELD_LISTED).map(|held| HeldStatus {
            request_id: held.request.to_string(),
            model: held.model.to_string(),
            tokens: held.prompt.whole(),
            waited_ms: held.waited,
            reason: held.reason.name().into(),
        });
        Self {
            count: held.len(),
            shortfall_tokens: held.iter().map(|one| one.memory.whole()).sum(),
            longest: longest.collect(),
        }
    }
}

impl LastDecision {
    fn of(decision: &DecisionRecord, gateway: &Gateway) -> Self {
        let (terms, runner_up) = (&decision.winner.terms, decision.runners_up.first());
        Self {
            request_id: decision.request_id.to_string(),
            at_ms: gateway.unix_ms(decision.at) as u64,
            reason: decision.reason.into(),
            runner_up: runner_up.map(|it| (it.worker_id.to_string(), it.terms.total_ms)),
            backend: decision.winner.worker_id.to_string(),
            model: decision.model.to_string(),
            tokens: decision.tokens,
            affinity_hit: decision.affinity_hit,
            cost_ms: terms.total_ms,
            terms: terms.named().map(|(name, ms)| (name.into(), ms)).into(),
        }
    }
}
