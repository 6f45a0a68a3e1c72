//! The gateway at a glance: what `dio status` prints and the dashboard plots.

use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::clients::ClientsStatus;
use crate::gateway::{ClusterStatus, Gateway};
use crate::model::{Millis, Pace};
use crate::routing::{AdmissionView, BackendView, DecisionRecord, WorkingSetView, untagged};
use crate::telemetry::Totals;

const RECENT_DECISIONS: usize = 8;
const HELD_LISTED: usize = 20;

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Status {
    pub(crate) version: String,
    pub(crate) pid: u32,
    pub(crate) uptime_s: f64,
    pub(crate) ready: bool,
    pub(crate) strategy: String,
    /// `None` while nothing is shed.
    pub(crate) budget_ms: Option<Millis>,
    pub(crate) queue_depth: usize,
    pub(crate) holding: Holding,
    pub(crate) clients: ClientsStatus,
    /// `None` with no store.
    pub(crate) cluster: Option<ClusterStatus>,
    pub(crate) totals: Totals,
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
    pub(crate) serving: bool,
    pub(crate) drained: bool,
    /// Some gateway has yet to say that it knows.
    pub(crate) drain_unconfirmed: bool,
    pub(crate) models: Vec<String>,
    /// The part of new conversations that it gets, if it is a canary.
    pub(crate) traffic_share: Option<f64>,
    /// With those of a process that still drains after an upgrade, and of the other gateways.
    pub(crate) in_flight: usize,
    pub(crate) capacity: Option<usize>,
    pub(crate) kv_usage: Option<f64>,
    /// `None` where the size of its memory is not known.
    pub(crate) residents: Option<Residents>,
    /// Per token, for the model that it served most; `None` until something was learned.
    pub(crate) prefill_ms: Option<Pace>,
    pub(crate) decode_ms: Option<Pace>,
    pub(crate) totals: Totals,
}

/// The long conversations that an engine has in its KV memory.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Residents {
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
    pub(crate) longest: Vec<Held>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Held {
    pub(crate) request_id: String,
    pub(crate) model: String,
    pub(crate) tokens: u64,
    pub(crate) waited_ms: Millis,
    pub(crate) reason: String,
}

#[derive(Deserialize, Serialize)]
struct LastDecision {
    backend: String,
    model: String,
    tokens: u64,
    affinity_hit: bool,
    cost_ms: Millis,
    terms: Vec<(String, Millis)>,
}

impl Status {
    pub(crate) fn of(gateway: &Gateway) -> Self {
        let (router, now) = (&gateway.router, gateway.now());
        let (totals, mut by_backend) = gateway.telemetry.totals();
        let (working_set, cluster) = (WorkingSetView::of(router, now), gateway.store.status());
        let backends = gateway.backend_views().into_iter().map(|view| {
            let totals = by_backend.remove(&*view.id).unwrap_or_default();
            let residents = working_set.memories.get(&view.id).map(|memory| Residents {
                count: memory.residents,
                tokens: memory.used.whole(),
                capacity_tokens: memory.size.whole(),
            });
            let mut gateways = cluster.iter().flat_map(|cluster| &cluster.gateways);
            BackendStatus {
                drain_unconfirmed: view.drained
                    && gateways.any(|it| !it.drained.contains(&view.key)),
                ..BackendStatus::of(&view, residents, Totals { sent: view.requests, ..totals })
            }
        });
        let backends: Vec<_> = backends.collect();
        let admission = AdmissionView::of(router);
        let decisions = router.history.decisions();
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            uptime_s: now.since_start().as_seconds(),
            ready: gateway.ready.load(Relaxed),
            strategy: gateway.settings().strategy.name().into(),
            budget_ms: admission.enforced.then_some(admission.budget),
            queue_depth: router.queue_depth(),
            holding: Holding::of(&working_set),
            clients: ClientsStatus::of(gateway),
            cluster,
            totals: Totals { sent: backends.iter().map(|b| b.totals.sent).sum(), ..totals },
            backends,
            decisions: decisions
                .iter()
                .rev()
                .take(RECENT_DECISIONS)
                .map(LastDecision::of)
                .collect(),
        }
    }
}

/// A backend's condition, unless the operator has taken it out.
pub(super) fn state_of(view: &BackendView) -> &'static str {
    match view {
        _ if view.drained => "drained",
        _ if view.member.spec.down => "disabled",
        _ => view.condition.name(),
    }
}

impl BackendStatus {
    fn of(view: &BackendView, residents: Option<Residents>, totals: Totals) -> Self {
        let spec = &view.member.spec;
        let rates = view.models.iter().find(|model| model.samples > 0).map(|model| model.rates);
        let pool_name = |own: &str| {
            let renamed = spec.model_names.iter().find(|(_, name)| untagged(name) == own);
            renamed.map_or(own, |(pool, _)| pool).to_owned()
        };
        let scrape = view.scrape.as_ref().filter(|scrape| scrape.fresh);
        Self {
            id: view.id.to_string(),
            url: spec.address.to_string(),
            engine: view.engine.name().into(),
            state: state_of(view).into(),
            reason: Some(view.reason.clone()).filter(|reason| !reason.is_empty()),
            serving: view.can_serve,
            drained: view.drained,
            drain_unconfirmed: false,
            models: view.models.iter().map(|model| pool_name(&model.name)).collect(),
            traffic_share: spec.traffic_share.map(|share| share.0),
            in_flight: view.in_flight + view.foreign + view.of_peers,
            capacity: view
                .slots
                .into_iter()
                .chain((spec.max_conns > 0).then_some(spec.max_conns))
                .min(),
            kv_usage: scrape.and_then(|scrape| scrape.gauges.kv_usage),
            residents,
            prefill_ms: rates.map(|rates| rates.prefill),
            decode_ms: rates.map(|rates| rates.decode),
            totals,
        }
    }
}

impl Holding {
    fn of(view: &WorkingSetView) -> Self {
        let longest = view.held.iter().take(HELD_LISTED).map(|held| Held {
            request_id: held.request.to_string(),
            model: held.model.to_string(),
            tokens: held.prompt.whole(),
            waited_ms: held.waited,
            reason: held.reason.name().into(),
        });
        Self {
            count: view.held.len(),
            shortfall_tokens: view.shortfall.whole(),
            longest: longest.collect(),
        }
    }
}

impl LastDecision {
    fn of(decision: &DecisionRecord) -> Self {
        let t = &decision.winner.terms;
        let terms = [
            ("wait", t.wait_ms),
            ("first token", t.first_token_ms),
            ("reply", t.reply_ms),
            ("delay to others", t.caused_ms),
            ("engine load", t.engine_kv_cost_ms + t.engine_queue_cost_ms),
            ("model load", t.cold_load_ms),
            ("tier and memory", t.tier_cost_ms + t.vram_cost_ms),
            // The paper's strategies do not split it.
            (
                "execution",
                if t.first_token_ms + t.reply_ms > Millis::ZERO { Millis::ZERO } else { t.exec_ms },
            ),
            ("custom", t.custom_ms),
            ("cache bonus", -1.0 * t.cache_bonus_ms),
            ("later turns", t.later_ms),
        ];
        Self {
            backend: decision.winner.worker_id.to_string(),
            model: decision.model.to_string(),
            tokens: decision.tokens,
            affinity_hit: decision.affinity_hit,
            cost_ms: t.total_ms,
            terms: terms.map(|(name, ms)| (name.into(), ms)).into(),
        }
    }
}
