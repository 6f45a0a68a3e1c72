//! What the router did, kept for those who ask.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use serde::{Serialize, Serializer};
use smallvec::SmallVec;

use crate::config::Settings;
use crate::model::{Instant, Millis, Tokens};
use crate::routing::pricing::decide::{Decision, Refusal, Standing};
use crate::routing::pricing::estimate::Estimate;
use crate::routing::pricing::input::PricingInput;
use crate::routing::pricing::price::Terms;
use crate::routing::pricing::strategy::Reason;

/// The cheapest backends that are recorded beside the winner.
const RUNNERS_UP: usize = 3;

#[derive(Default)]
pub(crate) struct History {
    pub(crate) counters: Counters,
    pub(crate) flow: FlowCounts,
    decisions: Mutex<VecDeque<Arc<DecisionRecord>>>,
    predictions: Mutex<VecDeque<PredictionRecord>>,
}

/// Counted as it happens, and never reset.
#[derive(Default)]
pub(crate) struct FlowCounts {
    pub(crate) attempts: AtomicU64,
    /// A stream's are estimated from its text until it ends.
    pub(crate) generated_tokens: AtomicU64,
}

impl FlowCounts {
    /// A reply has grown from `before` to `after`.
    pub(crate) fn generated(&self, before: Tokens, after: Tokens) {
        if after > before {
            self.generated_tokens.fetch_add(after.whole() - before.whole(), Relaxed);
        }
    }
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
    affinity_decisions,
    affinity_hits,
}

/// How an admitted request ended, over all its attempts.
pub(crate) enum Completion {
    Served { total: Millis, over_budget: bool },
    Failed,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct DecisionRecord {
    #[serde(skip)]
    pub(crate) at: Instant,
    pub(crate) request_id: Arc<str>,
    pub(crate) model: Arc<str>,
    pub(crate) strategy: &'static str,
    pub(crate) reason: &'static str,
    /// Of the prompt and of the expected reply.
    pub(crate) tokens: u64,
    pub(crate) prompt_tokens: u64,
    /// If the costs weigh the time before the first token.
    #[serde(skip)]
    pub(crate) first_token_weight: Option<f64>,
    pub(crate) affinity_hit: bool,
    #[serde(flatten)]
    pub(crate) winner: CostRecord,
    /// The cheapest of the others.
    #[serde(serialize_with = "as_list")]
    pub(crate) runners_up: SmallVec<[CostRecord; RUNNERS_UP]>,
}

fn as_list<S: Serializer>(costs: &[CostRecord], serializer: S) -> Result<S::Ok, S::Error> {
    costs.serialize(serializer)
}

impl DecisionRecord {
    /// The time that the winner should take for a reply of this length.
    pub(crate) fn predicted_for(&self, output_tokens: u64) -> Millis {
        let CostRecord { predicted_first_token_ms: first, predicted_total_ms: total, .. } =
            self.winner;
        let expected = self.tokens.saturating_sub(self.prompt_tokens).max(1);
        first + (total - first) * (output_tokens as f64 / expected as f64)
    }
}

/// What a request would cost on one backend.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct CostRecord {
    pub(crate) worker_id: Arc<str>,
    pub(crate) pending: usize,
    pub(crate) cached_tokens: u64,
    pub(crate) predicted_first_token_ms: Millis,
    pub(crate) predicted_total_ms: Millis,
    #[serde(flatten)]
    pub(crate) terms: Terms,
}

/// The strategy's prediction of one request, beside what happened.
#[derive(Clone, Debug)]
pub(crate) struct PredictionRecord {
    pub(crate) at: Instant,
    pub(crate) backend: Arc<str>,
    pub(crate) tokens: Tokens,
    pub(crate) predicted: Millis,
    pub(crate) actual: Millis,
    pub(crate) fast_slope: f64,
    pub(crate) slow_slope: f64,
    pub(crate) dual: bool,
}

impl History {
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
                counters.completed_micros.fetch_add((total.0 * 1e3) as u64, Relaxed);
            }
        }
    }

    /// Oldest first.
    pub(crate) fn decisions(&self) -> Vec<Arc<DecisionRecord>> {
        self.decisions.lock().iter().cloned().collect()
    }

    /// Oldest first.
    pub(crate) fn predictions(&self) -> Vec<PredictionRecord> {
        self.predictions.lock().iter().cloned().collect()
    }

    pub(crate) fn count_shed(&self) {
        count(&self.counters.rejected_slo);
    }

    pub(super) fn count_full_queue(&self) {
        count(&self.counters.rejected_queue);
    }

    /// Counts a refusal, and what admission said. A waiter is judged often, and counted once.
    pub(super) fn count_decision(&self, decision: &Decision<'_>, stage: Standing, is_retry: bool) {
        let counters = &self.counters;
        match decision.refusal {
            Some(Refusal::Shed { .. }) => self.count_shed(),
            Some(Refusal::NoBackend | Refusal::NotAwake { .. }) if !is_retry => {
                count(&counters.rejected_no_worker)
            }
            _ => {}
        }
        let is_new = !matches!(stage, Standing::Waiting(_));
        let Some(admission) = decision.admission.as_ref().filter(|_| is_new) else { return };
        if admission.excess.is_some() && !admission.enforced {
            count(&counters.rejected_slo_suppressed);
        }
    }

    /// Records that a request was sent to `winner`, one of `options`.
    pub(super) fn record_dispatch(
        &self,
        input: &PricingInput<'_>,
        options: &[Estimate<'_>],
        (winner, reason): (&Estimate<'_>, Reason),
        strategy: &'static str,
    ) -> Arc<DecisionRecord> {
        let affinity_hit = input.cache.is_hit(&winner.replica.backend.cache);
        self.counters.admitted.fetch_add(u64::from(!input.tried.is_retry), Relaxed);
        self.counters.affinity_hits.fetch_add(u64::from(affinity_hit), Relaxed);
        count(&self.counters.affinity_decisions);
        let mut others = SmallVec::<[&Estimate<'_>; RUNNERS_UP + 1]>::new();
        for one in options.iter().filter(|one| one.index != winner.index) {
            let cheaper = others.iter().rposition(|it| it.price.score <= one.price.score);
            others.insert(cheaper.map_or(0, |at| at + 1), one);
            others.truncate(RUNNERS_UP);
        }
        let is_weighted = winner.price.terms.first_token_ms > Millis::ZERO;
        let record = Arc::new(DecisionRecord {
            at: input.now,
            request_id: input.request.id.clone(),
            model: input.profile.name.clone(),
            strategy,
            reason: reason.describe(),
            tokens: (input.prompt + input.expected_output).whole(),
            prompt_tokens: input.prompt.whole(),
            first_token_weight: is_weighted.then_some(input.settings.first_token_weight),
            affinity_hit,
            winner: CostRecord::of(winner),
            runners_up: others.into_iter().map(CostRecord::of).collect(),
        });
        push_bounded(&self.decisions, record.clone(), input.settings.decision_log_size);
        record
    }

    pub(crate) fn record_prediction(&self, prediction: PredictionRecord, settings: &Settings) {
        push_bounded(&self.predictions, prediction, settings.pred_history_size);
    }

    pub(super) fn reset(&self) {
        self.counters.reset();
        self.decisions.lock().clear();
        self.predictions.lock().clear();
    }
}

impl CostRecord {
    pub(super) fn of(estimate: &Estimate<'_>) -> Self {
        Self {
            worker_id: estimate.replica.backend.id.clone(),
            pending: estimate.snapshot.load.all_requests,
            cached_tokens: estimate.cached.whole(),
            predicted_first_token_ms: estimate.forecast.first_token,
            predicted_total_ms: estimate.forecast.total(),
            terms: estimate.price.terms,
        }
    }
}

fn count(counter: &AtomicU64) {
    counter.fetch_add(1, Relaxed);
}

fn push_bounded<T>(ring: &Mutex<VecDeque<T>>, item: T, size: usize) {
    let mut ring = ring.lock();
    ring.push_back(item);
    while ring.len() > size {
        ring.pop_front();
    }
}
