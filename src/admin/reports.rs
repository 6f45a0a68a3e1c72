//! `/health` and the `/debug` reports on routing. Names follow those of `/debug/status`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Map, Value, json};

use crate::cluster::Overlap;
use crate::config::Settings;
use crate::engines::Nature;
use crate::gateway::Gateway;
use crate::model::Instant;
use crate::routing::{AdmissionView, BackendView, DecisionRecord, Pool, PredictionRecord, Router};

/// Whatever the limit that is asked for.
const MOST_SAMPLES: usize = 200;

pub(super) struct Reports<'a> {
    router: &'a Router,
    settings: Arc<Settings>,
    overlap: Overlap,
    views: Vec<BackendView>,
    models: Vec<Arc<Pool>>,
    now: Instant,
    /// The Unix time at which the router's clock began, in milliseconds.
    epoch: f64,
}

impl<'a> Reports<'a> {
    pub(super) fn of(gateway: &'a Gateway) -> Self {
        let (router, epoch) = (&gateway.router, gateway.unix_ms(Instant::START));
        Self {
            router,
            settings: gateway.settings(),
            overlap: gateway.overlap(),
            views: gateway.backend_views(),
            models: router.models(),
            now: gateway.now(),
            epoch,
        }
    }

    /// Leaves one pool, or else the engines of all. A chat page that is up serves no model.
    pub(super) fn for_health(mut self, pool: Option<&Settings>) -> Self {
        if let Some(pool) = pool {
            let own = self.router.backends_of(pool);
            self.views.retain(|view| own.iter().any(|it| it.id == view.id));
            self.models = self.router.models_of(pool);
        } else if self.views.iter().any(|view| view.nature != Nature::Plain) {
            self.views.retain(|view| view.nature != Nature::Plain);
        }
        self
    }

    pub(super) fn can_serve(&self) -> bool {
        let all_fail = !self.models.is_empty() && self.failing_models().len() == self.models.len();
        self.views.iter().any(|view| view.can_serve) && !all_fail
    }

    /// The models whose backends serve nobody, each with its last failure.
    fn failing_models(&self) -> BTreeMap<String, String> {
        let used = self.models.iter().filter(|pool| pool.is_used());
        used.filter_map(|pool| {
            let cause = pool.unserved().failure(self.now)?.cause.clone();
            Some((pool.full_name(), cause))
        })
        .collect()
    }

    pub(super) fn health(&self) -> Value {
        let mut out: Vec<_> =
            self.views.iter().filter(|view| !view.can_serve).map(|view| &view.id).collect();
        out.sort();
        let failing = self.failing_models();
        json!({
            "status": if out.is_empty() && failing.is_empty() && self.can_serve() { "ok" } else { "degraded" },
            "backends": self.views.len(),
            "backends_unhealthy": out,
            "models_failing": failing,
        })
    }

    pub(super) fn metrics(&self) -> Value {
        let decisions: Vec<_> =
            self.router.history.decisions().iter().map(|d| self.decision(d)).collect();
        json!({
            "strategy": self.settings.strategy.name(),
            "backends": self.backends(),
            "engines": self.scrapes(),
            "affinity": self.affinity(),
            "admission": self.admission(),
            "predictions": self.predictions(MOST_SAMPLES),
            "decisions": decisions,
        })
    }

    pub(super) fn workers(&self) -> Value {
        json!({"backends": self.backends()})
    }

    pub(super) fn engine(&self) -> Value {
        json!({"backends": self.scrapes()})
    }

    pub(super) fn affinity(&self) -> Value {
        let (counters, table) = (&self.router.history.counters, self.router.affinity());
        let (decisions, hits) = (read(&counters.affinity_decisions), read(&counters.affinity_hits));
        json!({
            "decisions": decisions,
            "hits": hits,
            "hit_rate": share(hits, decisions),
            "evictions": table.evictions,
            "entries": table.entries,
            "capacity": table.capacity,
        })
    }

    pub(super) fn admission(&self) -> Value {
        let (c, gate) = (&self.router.history.counters, AdmissionView::of(self.router));
        let (on_time, late, failed) =
            (read(&c.completed_under_slo), read(&c.completed_over_slo), read(&c.failed_total));
        json!({
            "mode": gate.mode.name(),
            "enforced": gate.enforced,
            "budget_ms": gate.budget,
            "tail_ms": gate.latency_tail,
            "tail_samples": gate.samples,
            "queue_depth": self.router.queue_depth(),
            "admitted": read(&c.admitted),
            "shed": read(&c.rejected_slo),
            "would_shed": read(&c.rejected_slo_suppressed),
            "queue_full": read(&c.rejected_queue),
            "no_backend": read(&c.rejected_no_worker),
            "in_budget": on_time,
            "late": late,
            "failed": failed,
            "goodput_fraction": share(on_time, on_time + late + failed),
            "mean_total_ms": share(read(&c.completed_micros), on_time + late) / 1e3,
        })
    }

    pub(super) fn predictions(&self, limit: usize) -> Value {
        let samples = self.router.history.predictions();
        let mean = |of: fn(&PredictionRecord) -> f64| {
            samples.iter().map(of).fold(0.0, |a, b| a + b) / samples.len().max(1) as f64
        };
        let recent = samples.iter().skip(samples.len().saturating_sub(limit.min(MOST_SAMPLES)));
        json!({
            "count": samples.len(),
            "error_ms": mean(absolute_error),
            "error_ratio": mean(relative_error),
            "samples": recent.map(|sample| self.sample(sample)).collect::<Vec<_>>(),
        })
    }

    fn backends(&self) -> Map<String, Value> {
        self.views.iter().map(|view| (view.id.to_string(), backend(view, &self.overlap))).collect()
    }

    fn scrapes(&self) -> Map<String, Value> {
        let scraped = self.views.iter().filter_map(|view| Some((view, view.scrape.as_ref()?)));
        let scrapes = scraped.map(|(view, scrape)| {
            let gauges = &scrape.gauges;
            let fields = json!({
                "unix_ms": self.unix_ms(scrape.at),
                "fresh": scrape.fresh,
                "kv_usage": gauges.kv_usage,
                "waiting": gauges.waiting,
                "running": gauges.running,
                "prefix_hit_rate": scrape.hit_rate,
                "prefix_hits": gauges.prefix_hits,
                "prefix_queries": gauges.prefix_queries,
            });
            (view.id.to_string(), fields)
        });
        scrapes.collect()
    }

    fn unix_ms(&self, at: Instant) -> u64 {
        (self.epoch + at.since_start().0) as u64
    }

    fn decision(&self, decision: &DecisionRecord) -> Value {
        let mut fields = json!(decision);
        fields["unix_ms"] = self.unix_ms(decision.at).into();
        fields
    }

    fn sample(&self, sample: &PredictionRecord) -> Value {
        json!({
            "unix_ms": self.unix_ms(sample.at),
            "backend": sample.backend,
            "tokens": sample.tokens.whole(),
            "predicted_ms": sample.predicted,
            "actual_ms": sample.actual,
            "nlms": {"fast_slope": sample.fast_slope, "slow_slope": sample.slow_slope, "dual": sample.dual},
        })
    }
}

fn backend(view: &BackendView, overlap: &Overlap) -> Value {
    let models = view.models.iter().map(|model| {
        let learned = json!({
            "rates": model.rates,
            "samples": model.samples,
            "loaded": model.loaded,
            "needs": Vec::from_iter(model.needs.names()),
            "error_ms": model.mae_ms,
            "error_ratio": model.mape_pct / 100.0,
            "nlms": {
                "fast_slope": model.fast_slope,
                "slow_slope": model.slow_slope,
                "intercept": model.intercept,
                "mean_total_ms": model.average_latency,
                "updates": model.updates,
                "clipped_updates": model.clipped_updates,
                "contended_updates": model.contended_updates,
            },
        });
        (model.name.to_string(), learned)
    });
    json!({
        "state": view.state(),
        "reason": view.reason,
        "can_serve": view.can_serve,
        "warming": view.warming,
        "in_flight": view.in_flight + overlap.requests_on(view),
        "requests": view.totals.sent,
        "affinity_hits": view.affinity_hits,
        "tier": view.member.spec.tier.name(),
        "free_vram_mb": view.free_vram_mb,
        "models": models.collect::<Map<_, _>>(),
    })
}

fn read(counter: &AtomicU64) -> u64 {
    counter.load(Relaxed)
}

fn share(part: u64, whole: u64) -> f64 {
    part as f64 / whole.max(1) as f64
}

fn absolute_error(sample: &PredictionRecord) -> f64 {
    (sample.actual - sample.predicted).0.abs()
}

fn relative_error(sample: &PredictionRecord) -> f64 {
    absolute_error(sample) / sample.actual.0.max(1.0)
}

/// The request bodies that are refused for killing engines.
pub(super) fn refused(router: &Router) -> Value {
    let bodies = router.killers.refused().into_iter().map(|body| {
        let hash = format!("{:016x}", body.fingerprint);
        json!({"body_hash": hash, "deaths": body.deaths, "last_request_id": body.request_id})
    });
    json!({"refused": bodies.collect::<Vec<_>>()})
}
