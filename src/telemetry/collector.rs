//! What every request counts, as plain numbers under one lock. They reach Prometheus's series, which
//! take a look-up by labels each, only when those are read.

use std::collections::BTreeMap;

use prometheus::HistogramVec;
use prometheus::local::LocalHistogram;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::RequestRecord;
use super::metrics::Metrics;
use crate::model::{Millis, Outcome, Totals};

#[derive(Default)]
pub(super) struct Collector {
    /// Kept apart from the series, which leave with their backends.
    pub(super) totals: Totals,
    /// By a hash of the backend, the model and the pool.
    pending: BTreeMap<u64, Pending>,
}

/// What one model on one backend has to add to its series.
#[derive(Default)]
struct Pending {
    backend: String,
    model: String,
    pool: String,
    /// By route and outcome.
    requests: Vec<((&'static str, Outcome), u64)>,
    prompt_tokens: Option<u64>,
    cached_tokens: Option<u64>,
    output_tokens: Option<u64>,
    hits: u64,
    misses: u64,
    resumes: u64,
    fallbacks: u64,
    queue_wait: Option<LocalHistogram>,
    first_token: Option<LocalHistogram>,
    duration: Option<LocalHistogram>,
    per_token: Option<LocalHistogram>,
    prediction: Option<LocalHistogram>,
}

impl Collector {
    pub(super) fn add(&mut self, record: &RequestRecord<'_>, metrics: &Metrics) {
        record.add_to(&mut self.totals);
        let (backend, model) = (record.backend.unwrap_or(""), record.model.unwrap_or(""));
        let key = xxh3_64_with_seed(model.as_bytes(), xxh3_64(backend.as_bytes()));
        let key = record.pool.map_or(key, |pool| xxh3_64_with_seed(pool.as_bytes(), key));
        let pool = record.pool.unwrap_or("");
        let new = || Pending {
            backend: backend.into(),
            model: model.into(),
            pool: pool.into(),
            ..Pending::default()
        };
        let pending = self.pending.entry(key).or_insert_with(new);
        pending.count(record);
        // The histograms show what people wait for, and batch work is meant to wait.
        if !record.is_batch {
            pending.time(record, metrics);
        }
    }

    pub(super) fn flush(&mut self, metrics: &Metrics) {
        std::mem::take(&mut self.pending).into_values().for_each(|it| it.flush(metrics));
    }
}

impl Pending {
    fn count(&mut self, r: &RequestRecord<'_>) {
        match self.requests.iter_mut().find(|(kind, _)| *kind == (r.route, r.outcome)) {
            Some((_, count)) => *count += 1,
            None => self.requests.push(((r.route, r.outcome), 1)),
        }
        for (sum, count) in [
            (&mut self.prompt_tokens, r.prompt_tokens),
            (&mut self.cached_tokens, r.cached_tokens),
            (&mut self.output_tokens, r.output_tokens),
        ] {
            *sum = count.map(|count| count.saturating_add(sum.unwrap_or(0))).or(*sum);
        }
        self.hits += u64::from(r.affinity_hit == Some(true));
        self.misses += u64::from(r.affinity_hit == Some(false));
        self.resumes += u64::from(r.resumes);
        self.fallbacks += u64::from(r.is_fallback);
    }

    fn time(&mut self, r: &RequestRecord<'_>, metrics: &Metrics) {
        let labels = [&self.backend, &self.model, &self.pool];
        let observe = |own: &mut Option<LocalHistogram>, all: &HistogramVec, value: f64| {
            if value.is_finite() {
                own.get_or_insert_with(|| all.with_label_values(&labels).local()).observe(value);
            }
        };
        if r.queue_ms > Millis::ZERO {
            observe(&mut self.queue_wait, &metrics.queue_wait, r.queue_ms.as_seconds());
        }
        if let Some(ms) = r.first_token_ms {
            observe(&mut self.first_token, &metrics.first_token, ms.as_seconds());
        }
        if r.outcome != Outcome::Ok || r.backend.is_none() {
            return;
        }
        observe(&mut self.duration, &metrics.duration, r.total_ms.as_seconds());
        if let (Some(first), Some(tokens @ 2..)) = (r.first_token_ms, r.output_tokens) {
            let each = (r.total_ms - first).as_seconds() / (tokens - 1) as f64;
            observe(&mut self.per_token, &metrics.per_token, each);
        }
        if let (Some(predicted), 1) = (r.predicted_ms, r.attempts) {
            let observed = r.first_token_ms.unwrap_or(r.total_ms) - r.queue_ms;
            observe(&mut self.prediction, &metrics.prediction, observed / predicted);
        }
    }

    /// The histograms add theirs as they are dropped.
    fn flush(self, metrics: &Metrics) {
        let (backend, model, pool) = (&*self.backend, &*self.model, &*self.pool);
        for &((route, outcome), count) in &self.requests {
            let labels = [backend, model, pool, route, outcome.name()];
            metrics.requests.with_label_values(&labels).inc_by(count);
            if outcome == Outcome::Shed {
                metrics.shed.with_label_values(&[model, pool]).inc_by(count);
            }
        }
        for (kind, count) in [
            ("prompt", self.prompt_tokens),
            ("cached", self.cached_tokens),
            ("output", self.output_tokens),
        ] {
            if let Some(count) = count {
                metrics.tokens.with_label_values(&[backend, model, pool, kind]).inc_by(count);
            }
        }
        for (series, labels, count) in [
            (&metrics.affinity, &[backend, "hit"][..], self.hits),
            (&metrics.affinity, &[backend, "miss"], self.misses),
            (&metrics.resumes, &[model, pool], self.resumes),
            (&metrics.fallbacks, &[model, pool], self.fallbacks),
        ] {
            if count > 0 {
                series.with_label_values(labels).inc_by(count);
            }
        }
    }
}
