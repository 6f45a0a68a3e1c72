//! The metrics summed up by backend, for readers that are not Prometheus.

use std::collections::HashMap;

use prometheus::proto::{Metric, MetricFamily};
use serde::{Deserialize, Serialize};

use crate::model::Millis;

#[derive(Clone, Copy, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Totals {
    /// Attempts that began. The router counts these.
    pub(crate) sent: u64,
    /// Requests that ended.
    pub(crate) requests: u64,
    pub(crate) failed: u64,
    pub(crate) shed: u64,
    /// Attempts that failed and were followed by another.
    pub(crate) retried: u64,
    /// Requests that ended well.
    pub(crate) served: u64,
    /// Successful replies to interactive requests, and the sum of their times.
    pub(crate) replies: u64,
    pub(crate) reply_ms: Millis,
    pub(crate) first_tokens: u64,
    pub(crate) first_token_ms: Millis,
    pub(crate) prompt_tokens: u64,
    pub(crate) cached_tokens: u64,
    pub(crate) output_tokens: u64,
}

/// The totals of the whole gateway, and of each backend.
pub(super) fn sum(families: &[MetricFamily]) -> (Totals, HashMap<String, Totals>) {
    let (mut all, mut by_backend) = (Totals::default(), HashMap::<String, Totals>::new());
    for family in families {
        for metric in family.get_metric() {
            all.add(family.name(), metric);
            by_backend
                .entry(label(metric, "backend").into())
                .or_default()
                .add(family.name(), metric);
        }
    }
    (all, by_backend)
}

impl Totals {
    fn add(&mut self, family: &str, metric: &Metric) {
        let add_count = |total: &mut u64| {
            *total = total.saturating_add(metric.get_counter().get_value() as u64)
        };
        let add_times = |count: &mut u64, ms: &mut Millis| {
            *count += metric.get_histogram().get_sample_count();
            *ms += Millis::seconds(metric.get_histogram().get_sample_sum());
        };
        match (family, label(metric, "kind")) {
            ("dio_requests_total", _) => {
                add_count(&mut self.requests);
                match label(metric, "outcome") {
                    "ok" => add_count(&mut self.served),
                    "shed" => add_count(&mut self.shed),
                    "failed" | "timeout" | "no_backend" => add_count(&mut self.failed),
                    _ => {}
                }
            }
            ("dio_retries_total", _) => add_count(&mut self.retried),
            ("dio_request_duration_seconds", _) => add_times(&mut self.replies, &mut self.reply_ms),
            ("dio_first_token_seconds", _) => {
                add_times(&mut self.first_tokens, &mut self.first_token_ms)
            }
            ("dio_tokens_total", "prompt") => add_count(&mut self.prompt_tokens),
            ("dio_tokens_total", "cached") => add_count(&mut self.cached_tokens),
            ("dio_tokens_total", "output") => add_count(&mut self.output_tokens),
            _ => {}
        }
    }
}

fn label<'a>(metric: &'a Metric, name: &str) -> &'a str {
    metric.get_label().iter().find(|label| label.name() == name).map_or("", |label| label.value())
}
