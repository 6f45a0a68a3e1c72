//! Read-only pictures of the router, for the debug routes, metrics and the terminal.

use std::sync::Arc;

use crate::api::Needs;
use crate::config::{AdmissionMode, Settings, untagged};
use crate::engines::{Engine, EngineFacts, Gauges, Nature};
use crate::model::{Instant, Millis, Totals};
use crate::routing::catalog::models::UNNAMED;
use crate::routing::fleet::backend::{
    Backend, ContextCost, Fitness, Member, ModelState, Rates, fast_share,
};
use crate::routing::pool::OTHER;
use crate::routing::pricing::admission::{self, LatencyBudget};
use crate::routing::request::Request;
use crate::routing::router::Router;

pub(crate) struct BackendView {
    pub(crate) id: Arc<str>,
    pub(crate) key: u64,
    pub(crate) member: Arc<Member>,
    pub(crate) engine: Engine,
    pub(crate) nature: Nature,
    pub(crate) facts: Option<Arc<EngineFacts>>,
    pub(crate) condition: Fitness,
    /// Why it gets no new work; empty when it does.
    pub(crate) reason: String,
    /// Its state, if it runs on demand and is not awake.
    pub(crate) away: Option<&'static str>,
    /// Now, or once a request has woken it.
    pub(crate) can_serve: bool,
    pub(crate) drained: bool,
    pub(crate) warming: bool,
    pub(crate) in_flight: usize,
    /// Sent by other gateways.
    pub(crate) of_peers: usize,
    pub(crate) slots: Option<usize>,
    pub(crate) totals: Totals,
    pub(crate) affinity_hits: u64,
    pub(crate) free_vram_mb: f64,
    pub(crate) scrape: Option<ScrapeView>,
    /// Of any of its models, and not known from its kind of engine.
    pub(crate) found_needs: Needs,
    /// The most used first.
    pub(crate) models: Vec<ModelView>,
}

pub(crate) struct ScrapeView {
    pub(crate) gauges: Gauges,
    pub(crate) hit_rate: f64,
    pub(crate) at: Instant,
    pub(crate) fresh: bool,
}

/// What was learned about one model on one backend.
pub(crate) struct ModelView {
    pub(crate) name: Arc<str>,
    pub(crate) loaded: bool,
    /// On some route.
    pub(crate) needs: Needs,
    pub(crate) rates: Rates,
    pub(crate) context_cost: ContextCost,
    pub(crate) samples: u64,
    pub(crate) fast_slope: f64,
    pub(crate) slow_slope: f64,
    pub(crate) intercept: f64,
    pub(crate) average_latency: Option<Millis>,
    pub(crate) updates: u64,
    pub(crate) clipped_updates: u64,
    pub(crate) contended_updates: u64,
    /// Of the active strategy's predictions, over the process's life.
    pub(crate) mae_ms: f64,
    pub(crate) mape_pct: f64,
}

pub(crate) struct AdmissionView {
    pub(crate) mode: AdmissionMode,
    pub(crate) enforced: bool,
    pub(crate) budget: Millis,
    /// The configured percentile of recent latencies, for the model where it is highest.
    pub(crate) latency_tail: Option<Millis>,
    pub(crate) samples: usize,
}

impl BackendView {
    pub(crate) fn all(router: &Router, now: Instant) -> Vec<Self> {
        Self::of_each(router, |_| true, now)
    }

    /// With only the models that have served. Of thousands of adapters most have not, so this is
    /// the one to take several times a second.
    pub(crate) fn measured(router: &Router, now: Instant) -> Vec<Self> {
        Self::of_each(router, |model| model.learner.samples() > 0, now)
    }

    fn of_each(router: &Router, shows: fn(&ModelState) -> bool, now: Instant) -> Vec<Self> {
        let views = router.backends().iter().map(|it| Self::of(router, it, shows, now)).collect();
        // Whoever is shown a backend may send a request for it next, so a change that is under
        // way must have reached the pools.
        drop(router.fleet.change());
        views
    }

    /// Its condition, unless the operator has taken it out.
    pub(crate) fn state(&self) -> &'static str {
        match self {
            _ if self.drained => "drained",
            _ if self.member.spec.down => "disabled",
            _ => self.away.unwrap_or(self.condition.name()),
        }
    }

    /// An engine that then works only for clients who send it its own key.
    pub(crate) fn lacks_key(&self) -> bool {
        self.nature == Nature::Engine
            && self.member.spec.set_headers.is_empty()
            && self.facts.as_ref().is_some_and(|facts| facts.wants_key)
    }

    /// Neither it nor the config names its models, so it is offered every request.
    pub(crate) fn takes_any_model(&self) -> bool {
        let spec = &self.member.spec;
        spec.models.is_empty()
            && spec.model_names.is_empty()
            && self.facts.as_ref().is_some_and(|facts| facts.models.is_none())
    }

    /// What clients call a model that it lists as `own`.
    pub(crate) fn pool_name<'a>(&'a self, own: &'a str) -> &'a str {
        let renamed = self.member.spec.model_names.iter().find(|(_, name)| untagged(name) == own);
        renamed.map_or(own, |(pool, _)| pool)
    }

    fn of(
        router: &Router,
        backend: &Backend,
        shows: fn(&ModelState) -> bool,
        now: Instant,
    ) -> Self {
        let (settings, pools) = (router.settings(), router.fleet.upstreams());
        let state = backend.lock();
        let (mut models, mut slots) = (Vec::new(), None);
        let mut found_needs = Needs::default();
        for (name, model) in state.models() {
            let model = model.lock();
            let found = model.findings.found(now);
            found_needs = found_needs.and(found);
            slots = slots.max(state.slots(&model, now).map(|slots| slots.count));
            let is_renamed = || state.spec().model_names.values().any(|it| untagged(it) == &**name);
            if shows(&model) && (pools.lists(name) || is_renamed() || model.paper.updates > 0) {
                let name = if &**name == UNNAMED { OTHER.into() } else { name.clone() };
                let needs = state.needs(&model.findings, &settings, now).and(found);
                models.push(ModelView::of(name, &model, needs, &settings));
            }
        }
        models.sort_by_key(|model| std::cmp::Reverse(model.updates));
        Self {
            id: backend.id.clone(),
            key: backend.key(),
            member: state.member().clone(),
            engine: state.engine(),
            nature: state.nature(),
            facts: state.facts().cloned(),
            condition: state.health.condition(now),
            reason: state.reason(now),
            away: state.away.as_ref().map(|it| it.state),
            can_serve: state.is_available(now),
            drained: state.drained,
            warming: state.health.is_warming(now),
            in_flight: state.load.requests() + state.visits,
            of_peers: state.load.peers.requests.into(),
            slots,
            totals: Totals { sent: state.load.sent() + state.totals.sent, ..state.totals },
            affinity_hits: state.load.affinity_hits(),
            free_vram_mb: state.free_vram_mb,
            scrape: state.scrape().map(|scrape| ScrapeView {
                gauges: scrape.gauges,
                hit_rate: scrape.hit_rate,
                at: scrape.at,
                fresh: scrape.is_fresh(&settings, now),
            }),
            found_needs,
            models,
        }
    }
}

impl ModelView {
    /// Output tokens a second, for one stream.
    pub(crate) fn speed(&self) -> f64 {
        1000.0 / self.rates.decode.0
    }

    fn of(name: Arc<str>, model: &ModelState, needs: Needs, settings: &Settings) -> Self {
        let (paper, coefficients) = (&model.paper, model.paper.coefficients);
        Self {
            name,
            loaded: model.loaded,
            needs,
            rates: model.learner.rates(fast_share(settings)),
            context_cost: model.learner.context_cost(),
            samples: model.learner.samples(),
            fast_slope: coefficients.fast_slope,
            slow_slope: coefficients.slow_slope,
            intercept: coefficients.intercept,
            average_latency: coefficients.average,
            updates: paper.updates,
            clipped_updates: paper.clipped_updates,
            contended_updates: paper.contended_updates,
            mae_ms: model.absolute_error.value,
            mape_pct: model.relative_error.value * 100.0,
        }
    }
}

impl AdmissionView {
    pub(crate) fn of(router: &Router) -> Self {
        let settings = router.settings();
        let mut view = Self {
            mode: admission::mode(&settings),
            enforced: false,
            budget: admission::configured_budget(&settings),
            latency_tail: None,
            samples: 0,
        };
        for pool in router.fleet.upstreams().pools() {
            let settings = settings.of_pool(pool.upstream.id);
            view.enforced |= LatencyBudget::of(&Request::default(), &pool.name, settings).enforced;
            let recent = pool.profile.latencies.lock();
            let tail = recent.observed.percentile(settings.admission_percentile).map(Millis);
            view.latency_tail = view.latency_tail.into_iter().chain(tail).reduce(Millis::max);
            view.samples += recent.observed.len();
        }
        view
    }
}
