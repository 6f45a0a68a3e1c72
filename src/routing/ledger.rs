//! What the router did, kept for those who ask.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use serde::Serialize;

use super::Ms;
use super::cost::Terms;
use crate::config::Settings;

#[derive(Default)]
pub(crate) struct Ledger {
    pub(crate) counters: Counters,
    decisions: Mutex<VecDeque<Decision>>,
    samples: Mutex<VecDeque<Sample>>,
}

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        #[derive(Default)]
        pub(crate) struct Counters { $($(#[$doc])* pub(crate) $name: AtomicU64,)* }

        impl Counters {
            fn reset(&self) { $(self.$name.store(0, Relaxed);)* }
        }
    };
}

counters! {
    /// Requests, not attempts.
    admitted,
    rejected_slo,
    rejected_no_worker,
    rejected_queue,
    /// Refusals that were not enforced.
    rejected_slo_suppressed,
    completed_under_slo,
    completed_over_slo,
    failed_total,
    completed_micros,
    would_reject_absolute,
    would_admit_absolute,
    absolute_vs_active_disagree,
    affinity_decisions,
    affinity_hits,
}

/// How an admitted request ended, over all its attempts.
pub(crate) enum Completion {
    Served { total: Ms, over_budget: bool },
    Failed,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Decision {
    /// On the router's clock.
    #[serde(skip)]
    pub(crate) at: Ms,
    pub(crate) request_id: String,
    pub(crate) model: Arc<str>,
    pub(crate) strategy: &'static str,
    pub(crate) reason: &'static str,
    pub(crate) tokens: u64,
    pub(crate) affinity_hit: bool,
    #[serde(flatten)]
    pub(crate) winner: Offer,
    /// The cheapest of the others.
    pub(crate) runners_up: Vec<Offer>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Offer {
    pub(crate) worker_id: Arc<str>,
    pub(crate) pending: usize,
    pub(crate) cached_tokens: u64,
    pub(crate) predicted_first_token_ms: Ms,
    pub(crate) predicted_total_ms: Ms,
    #[serde(flatten)]
    pub(crate) terms: Terms,
}

/// The strategy's prediction of one request, beside what happened.
#[derive(Clone, Debug)]
pub(crate) struct Sample {
    pub(crate) at: Ms,
    pub(crate) backend: Arc<str>,
    pub(crate) tokens: f64,
    pub(crate) predicted: Ms,
    pub(crate) actual: Ms,
    pub(crate) fast_slope: f64,
    pub(crate) slow_slope: f64,
    pub(crate) dual: bool,
}

impl Ledger {
    pub(crate) fn record_completion(&self, completion: Completion) {
        let counters = &self.counters;
        match completion {
            Completion::Failed => count(&counters.failed_total),
            Completion::Served { total, over_budget } => {
                count(if over_budget {
                    &counters.completed_over_slo
                } else {
                    &counters.completed_under_slo
                });
                counters.completed_micros.fetch_add((total * 1e3) as u64, Relaxed);
            }
        }
    }

    /// Oldest first.
    pub(crate) fn decisions(&self) -> Vec<Decision> {
        self.decisions.lock().iter().cloned().collect()
    }

    /// Oldest first.
    pub(crate) fn samples(&self) -> Vec<Sample> {
        self.samples.lock().iter().cloned().collect()
    }

    pub(super) fn count_shed(&self) {
        count(&self.counters.rejected_slo);
    }

    pub(super) fn record_decision(&self, decision: Decision, settings: &Settings) {
        push_bounded(&self.decisions, decision, settings.decision_log_size);
    }

    pub(super) fn record_sample(&self, sample: Sample, settings: &Settings) {
        push_bounded(&self.samples, sample, settings.pred_history_size);
    }

    pub(super) fn reset(&self) {
        self.counters.reset();
        self.decisions.lock().clear();
        self.samples.lock().clear();
    }
}

pub(super) fn count(counter: &AtomicU64) {
    counter.fetch_add(1, Relaxed);
}

fn push_bounded<T>(ring: &Mutex<VecDeque<T>>, item: T, size: usize) {
    let mut ring = ring.lock();
    ring.push_back(item);
    while ring.len() > size {
        ring.pop_front();
    }
}
