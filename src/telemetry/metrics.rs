//! Prometheus counters and histograms. Labels hold only backend ids, pools' names, listed models and constants.

use std::collections::HashMap;

use prometheus::core::{Collector, MetricVec, MetricVecBuilder};
use prometheus::proto::MetricFamily;
use prometheus::{HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry};

const LATENCY_SECONDS: &[f64] = &[
    0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 3.0, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0,
    320.0, 900.0,
];
const TOKEN_SECONDS: &[f64] =
    &[0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.2, 0.5, 1.0, 2.5];
const RATIOS: &[f64] = &[0.125, 0.25, 0.5, 0.67, 0.8, 0.9, 1.0, 1.1, 1.25, 1.5, 2.0, 4.0, 8.0];

/// A label's name, and whether what a value of it names still exists.
pub(crate) type LabelTest<'a> = (&'a str, &'a dyn Fn(&str) -> bool);

pub(super) struct Metrics {
    registry: Registry,
    pub(super) requests: IntCounterVec,
    pub(super) tokens: IntCounterVec,
    pub(super) affinity: IntCounterVec,
    retries: IntCounterVec,
    pub(super) resumes: IntCounterVec,
    pub(super) shed: IntCounterVec,
    pub(super) fallbacks: IntCounterVec,
    changes: IntCounterVec,
    dropped_lines: IntCounter,
    pub(super) first_token: HistogramVec,
    pub(super) per_token: HistogramVec,
    pub(super) duration: HistogramVec,
    pub(super) queue_wait: HistogramVec,
    pub(super) prediction: HistogramVec,
}

impl Metrics {
    pub(super) fn new() -> prometheus::Result<Self> {
        let registry = Registry::new();
        super::console::lost_lines().map(|counter| registered(&registry, counter)).transpose()?;
        let counter = |name: &str, help: &str, labels: &[&str]| {
            registered(&registry, IntCounterVec::new(Opts::new(name, help), labels)?)
        };
        let histogram = |name: &str, help: &str, buckets: &[f64]| {
            let opts = HistogramOpts::new(name, help).buckets(buckets.to_vec());
            registered(&registry, HistogramVec::new(opts, &["backend", "model", "pool"])?)
        };
        let metrics = Self {
            requests: counter(
                "dio_requests_total",
                "Requests that ended: `ok`, `client_error`, `client_left`, `shed`, `limited`, \
                 `no_backend`, `failed` or `timeout`.",
                &["backend", "model", "pool", "route", "outcome"],
            )?,
            tokens: counter(
                "dio_tokens_total",
                "Tokens: `prompt`, `cached` or `output`.",
                &["backend", "model", "pool", "kind"],
            )?,
            affinity: counter(
                "dio_affinity_total",
                "Requests whose backend had seen their prefix (`hit`), or had not (`miss`).",
                &["backend", "result"],
            )?,
            retries: counter(
                "dio_retries_total",
                "Failed attempts after which another was allowed: `connect`, `stale_connection`, \
                 `busy`, `status`, `timeout` or `broken`.",
                &["backend", "reason"],
            )?,
            resumes: counter(
                "dio_resumes_total",
                "Streams continued on another backend.",
                &["model", "pool"],
            )?,
            shed: counter(
                "dio_shed_total",
                "Requests refused by admission or a full queue.",
                &["model", "pool"],
            )?,
            fallbacks: counter(
                "dio_fallbacks_total",
                "Requests that went to this model for want of another.",
                &["model", "pool"],
            )?,
            changes: counter(
                "dio_changes_total",
                "Each `reload` and `upgrade`: `ok` or `failed`.",
                &["kind", "result"],
            )?,
            dropped_lines: registered(
                &registry,
                IntCounter::new(
                    "dio_access_log_dropped_total",
                    "Lines of the access log that were dropped, or could not be written.",
                )?,
            )?,
            first_token: histogram(
                "dio_first_token_seconds",
                "From arrival to a stream's first token.",
                LATENCY_SECONDS,
            )?,
            per_token: histogram(
                "dio_time_per_token_seconds",
                "A stream's mean time per token after the first.",
                TOKEN_SECONDS,
            )?,
            duration: histogram(
                "dio_request_duration_seconds",
                "From arrival to the end of a successful reply.",
                LATENCY_SECONDS,
            )?,
            queue_wait: histogram(
                "dio_queue_wait_seconds",
                "Time in the gateway's queue, of requests that waited.",
                LATENCY_SECONDS,
            )?,
            prediction: histogram(
                "dio_prediction_ratio",
                "Observed over predicted latency.",
                RATIOS,
            )?,
            registry,
        };
        // `increase()` misses the first step of a series that did not start at zero.
        for kind in ["reload", "upgrade"] {
            for result in ["ok", "failed"] {
                metrics.changes.with_label_values(&[kind, result]);
            }
        }
        Ok(metrics)
    }

    pub(super) fn count_retry(&self, backend: &str, reason: &str) {
        self.retries.with_label_values(&[backend, reason]).inc();
    }

    pub(super) fn count_change(&self, kind: &str, succeeded: bool) {
        self.changes.with_label_values(&[kind, if succeeded { "ok" } else { "failed" }]).inc();
    }

    pub(super) fn dropped_lines(&self) -> IntCounter {
        self.dropped_lines.clone()
    }

    pub(super) fn retain(&self, is_current: &[LabelTest<'_>]) {
        for counters in [
            &self.requests,
            &self.tokens,
            &self.affinity,
            &self.retries,
            &self.resumes,
            &self.shed,
            &self.fallbacks,
        ] {
            retain(counters, is_current);
        }
        for histograms in
            [&self.first_token, &self.per_token, &self.duration, &self.queue_wait, &self.prediction]
        {
            retain(histograms, is_current);
        }
    }

    pub(super) fn gather(&self) -> Vec<MetricFamily> {
        self.registry.gather()
    }
}

fn registered<C: Collector + Clone + 'static>(registry: &Registry, c: C) -> prometheus::Result<C> {
    registry.register(Box::new(c.clone()))?;
    Ok(c)
}

fn retain<T: MetricVecBuilder>(series: &MetricVec<T>, is_current: &[LabelTest<'_>]) {
    for metric in series.collect().iter().flat_map(MetricFamily::get_metric) {
        let labels: HashMap<_, _> =
            metric.get_label().iter().map(|label| (label.name(), label.value())).collect();
        let is_gone = |(label, exists): &LabelTest<'_>| {
            labels.get(label).is_some_and(|value| !value.is_empty() && !exists(value))
        };
        if is_current.iter().any(is_gone) {
            // It fails only when a concurrent scrape removed the series first.
            let _ = series.remove(&labels);
        }
    }
}
