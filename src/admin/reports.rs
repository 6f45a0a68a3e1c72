//! `/health` and the `/debug` reports, under the field names of DIO 0.4.2.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Map, Value, json};

use crate::config::{Ablation, NlmsMode, Settings, StrategyName};
use crate::gateway::Gateway;
use crate::model::{Instant, Millis};
use crate::routing::{AdmissionView, BackendView, DecisionRecord, PredictionRecord, Router};

/// DIO returns no more samples than this, whatever the limit.
const MOST_SAMPLES: usize = 200;

pub(super) struct Reports<'a> {
    router: &'a Router,
    settings: Arc<Settings>,
    views: Vec<BackendView>,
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
            views: gateway.backend_views(),
            now: gateway.now(),
            epoch,
        }
    }

    pub(super) fn can_serve(&self) -> bool {
        let models = self.router.models();
        let all_fail = !models.is_empty() && self.failing_models().len() == models.len();
        self.views.iter().any(|view| view.can_serve) && !all_fail
    }

    /// The models whose backends serve nobody, each with its last failure.
    fn failing_models(&self) -> BTreeMap<Arc<str>, String> {
        let used = self.router.models().into_iter().filter(|pool| pool.is_used());
        used.filter_map(|pool| {
            let cause = pool.unserved().failure(self.now)?.cause.clone();
            Some((pool.name.clone(), cause))
        })
        .collect()
    }

    pub(super) fn health(&self) -> Value {
        let mut out: Vec<_> =
            self.views.iter().filter(|view| !view.can_serve).map(|view| &view.id).collect();
        out.sort();
        let (admission, failing) = (self.admission(), self.failing_models());
        let rounded = |key: &str, scale: f64| {
            admission[key].as_f64().map(|value| (value * scale).round() / scale)
        };
        json!({
            "status": if out.is_empty() && failing.is_empty() && self.can_serve() { "ok" } else { "degraded" },
            "service": "dio",
            "backends": self.views.len(),
            "backends_registered": self.views.len(),
            "backends_unhealthy": out,
            "models_failing": failing,
            "strategy": self.settings.strategy.name(),
            "engine_metrics": self.settings.engine_metrics,
            "slo": {
                "slo_ms": admission["slo_ms"],
                "avg_e2e_ms": rounded("avg_e2e_ms", 1e1),
                "goodput_fraction": rounded("goodput_fraction", 1e4),
                "rejected_slo": admission["rejected_slo"],
                "rejected_slo_suppressed": admission["rejected_slo_suppressed"],
            },
        })
    }

    pub(super) fn metrics(&self) -> Value {
        let decisions: Vec<_> =
            self.router.history.decisions().iter().map(|d| self.decision(d)).collect();
        json!({
            "strategy": self.settings.strategy.name(),
            "nlms_mode": self.settings.nlms_mode.name(),
            "ablation": self.settings.ablation.name(),
            "workers": self.details(),
            "engine_metrics": self.snapshots(),
            "use_engine_metrics": self.settings.engine_metrics,
            "affinity": self.affinity(),
            "admission": self.admission(),
            "last_decision": decisions.last(),
            "decisions": decisions,
            "prediction": self.predictions(MOST_SAMPLES),
        })
    }

    pub(super) fn workers(&self) -> Value {
        json!({
            "worker_count": self.views.len(),
            "workers": self.views.iter().map(|view| &view.id).collect::<Vec<_>>(),
            "strategy": self.settings.strategy.name(),
            "detail": self.details(),
            "engine": self.snapshots(),
        })
    }

    pub(super) fn engine(&self) -> Value {
        json!({
            "enabled": self.settings.engine_metrics,
            "interval_s": self.settings.metrics_interval_s.as_secs_f64(),
            "snapshots": self.snapshots(),
            "affinity": self.affinity(),
        })
    }

    pub(super) fn affinity(&self) -> Value {
        let (counters, table) = (&self.router.history.counters, self.router.affinity());
        let (decisions, hits) = (read(&counters.affinity_decisions), read(&counters.affinity_hits));
        json!({
            "decisions": decisions,
            "hits": hits,
            "hit_rate": share(hits, decisions),
            "evictions": table.evictions,
            "cache_size": table.entries,
            "capacity": table.capacity,
        })
    }

    pub(super) fn admission(&self) -> Value {
        let (c, gate) = (&self.router.history.counters, AdmissionView::of(self.router));
        let (on_time, late, failed) =
            (read(&c.completed_under_slo), read(&c.completed_over_slo), read(&c.failed_total));
        let (would_reject, would_admit) =
            (read(&c.would_reject_absolute), read(&c.would_admit_absolute));
        let (attempts, disagreements) =
            (on_time + late + failed, read(&c.absolute_vs_active_disagree));
        json!({
            "admitted": read(&c.admitted),
            "rejected_slo": read(&c.rejected_slo),
            // A memory block that would rule out every backend is ignored, so it refuses nothing.
            "rejected_vram": 0,
            "rejected_no_worker": read(&c.rejected_no_worker),
            "rejected_queue": read(&c.rejected_queue),
            "rejected_slo_suppressed": read(&c.rejected_slo_suppressed),
            "completed_under_slo": on_time,
            "completed_over_slo": late,
            "completed_total": on_time + late,
            "failed_total": failed,
            "attempts": attempts,
            "failure_rate": share(failed, attempts),
            "goodput_fraction": share(on_time, attempts),
            "avg_e2e_ms": share(read(&c.completed_micros), on_time + late) / 1e3,
            "slo_ms": gate.budget,
            "admission_enabled": gate.enforced,
            "would_reject_absolute": would_reject,
            "would_admit_absolute": would_admit,
            "absolute_vs_active_disagree": disagreements,
            "absolute_disagree_frac": share(disagreements, would_reject + would_admit),
            "admission_mode": gate.mode.name(),
            "empirical_p_ms": gate.latency_tail,
            "recent_e2e_n": gate.samples,
            "queue_depth": self.router.queue_depth(),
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
            "mae_ms": mean(absolute_error),
            "mape_pct": mean(relative_error) * 100.0,
            "samples": recent.map(|sample| self.sample(sample)).collect::<Vec<_>>(),
        })
    }

    fn details(&self) -> Map<String, Value> {
        self.views.iter().map(|view| (view.id.to_string(), self.worker(view))).collect()
    }

    /// DIO has one learner for a backend; that of the most used model stands in for it.
    fn worker(&self, view: &BackendView) -> Value {
        let (settings, main) = (&self.settings, view.models.first());
        let dual = settings.nlms_mode == NlmsMode::Dual && settings.ablation != Ablation::NoDual;
        let models = view.models.iter().map(|model| {
            let learned =
                json!({"rates": model.rates, "samples": model.samples, "loaded": model.loaded});
            (model.name.to_string(), learned)
        });
        json!({
            "fast_slope": main.map_or(settings.initial_slope, |m| m.fast_slope),
            "slow_slope": main.map_or(settings.initial_slope, |m| m.slow_slope),
            "intercept": main.map_or(settings.initial_intercept, |m| m.intercept),
            "avg_latency_ms": main.and_then(|m| m.average_latency).unwrap_or(Millis::ZERO),
            "updates": main.map_or(0, |m| m.updates),
            "clipped_updates": main.map_or(0, |m| m.clipped_updates),
            "contended_updates": main.map_or(0, |m| m.contended_updates),
            "robust": settings.learner_robust,
            "mode": self.mode(dual),
            "mae_ms": main.map_or(0.0, |m| m.mae_ms),
            "mape_pct": main.map_or(0.0, |m| m.mape_pct),
            "pending": view.in_flight + view.foreign,
            "free_vram_mb": view.free_vram_mb,
            "tier": view.member.spec.tier.name(),
            "healthy": view.can_serve,
            "frozen": settings.strategy == StrategyName::Static,
            "state": view.state(),
            "reason": view.reason,
            "warming": view.warming,
            "requests": view.totals.sent,
            "affinity_hits": view.affinity_hits,
            "models": models.collect::<Map<_, _>>(),
        })
    }

    fn mode(&self, dual: bool) -> &'static str {
        match self.settings.strategy {
            StrategyName::Static => "STATIC",
            _ if dual => "DUAL",
            _ => "SINGLE",
        }
    }

    fn snapshots(&self) -> Map<String, Value> {
        let scraped = self.views.iter().filter_map(|view| Some((view, view.scrape.as_ref()?)));
        let snapshots = scraped.map(|(view, scrape)| {
            let gauges = &scrape.gauges;
            let snapshot = json!({
                "kv_cache_usage": gauges.kv_usage.unwrap_or(0.0),
                "num_waiting": gauges.waiting.unwrap_or(0.0),
                "num_running": gauges.running.unwrap_or(0.0),
                "prefix_hit_rate": scrape.hit_rate,
                "prefix_hits": gauges.prefix_hits.unwrap_or(0.0),
                "prefix_queries": gauges.prefix_queries.unwrap_or(0.0),
                "scraped_at": (self.epoch + scrape.at.since_start().0) / 1e3,
                "ok": scrape.fresh,
                "source": "prometheus",
            });
            (view.id.to_string(), snapshot)
        });
        snapshots.collect()
    }

    fn decision(&self, decision: &DecisionRecord) -> Value {
        let mut fields = json!(decision);
        fields["unix_ms"] = json!((self.epoch + decision.at.since_start().0) as u64);
        fields
    }

    fn sample(&self, sample: &PredictionRecord) -> Value {
        json!({
            "unix_ms": (self.epoch + sample.at.since_start().0) as u64,
            "worker_id": sample.backend,
            "tokens": sample.tokens.whole(),
            "predicted": sample.predicted,
            "actual": sample.actual,
            "abs_err": absolute_error(sample),
            "rel_err": relative_error(sample),
            "fast_slope": sample.fast_slope,
            "slow_slope": sample.slow_slope,
            "mode": self.mode(sample.dual),
        })
    }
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
