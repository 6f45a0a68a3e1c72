//! A dry run: the decision for a request that is not sent, with every backend's cost terms.

use std::sync::Arc;

use fastrand::Rng;
use serde::Serialize;

use super::Router;
use crate::model::{Instant, Millis};
use crate::routing::fleet::backend::{Fitness, Rates};
use crate::routing::history::CostRecord;
use crate::routing::pool::BackendQuery;
use crate::routing::pricer::latest_start;
use crate::routing::pricing::decide::{Standing, budget_of, decide};
use crate::routing::pricing::input::Ahead;

#[derive(Debug, Serialize)]
pub(crate) struct Explanation {
    pub(crate) model: Arc<str>,
    pub(crate) strategy: &'static str,
    pub(crate) prompt_tokens: u64,
    pub(crate) expected_output_tokens: u64,
    pub(crate) chosen: Option<Arc<str>>,
    pub(crate) reason: Option<&'static str>,
    pub(crate) would_queue: bool,
    pub(crate) budget_ms: Option<Millis>,
    /// Whether it would pass admission, were that enforced.
    pub(crate) admissible: bool,
    pub(crate) enforced: bool,
    /// The cheapest first.
    pub(crate) candidates: Vec<PricedBackend>,
    pub(crate) excluded: Vec<ExcludedBackend>,
}

#[derive(Debug, Serialize)]
pub(crate) struct PricedBackend {
    #[serde(flatten)]
    pub(crate) cost: CostRecord,
    pub(crate) rates: Rates,
    pub(crate) healthy: bool,
    pub(crate) full: bool,
    /// Why another backend is preferred, whatever the cost.
    pub(crate) held_back: Option<&'static str>,
}

#[derive(Debug, Serialize)]
pub(crate) struct ExcludedBackend {
    pub(crate) worker_id: Arc<str>,
    pub(crate) reason: &'static str,
}

pub(crate) fn explain(
    router: &Router,
    query: &BackendQuery,
    now: Instant,
    rng: &mut Rng,
) -> Explanation {
    let query = &mut query.clone();
    query.tried.turn =
        router.caches.conversations.preview(&query.request, query.pool.profile.salt, now);
    query.tried.held_until = latest_start(query, now);
    let (replicas, ranking) =
        (query.pool.replicas.load(), router.pricer().ranking(&query.settings));
    let ahead = Ahead::of_newcomer(query);
    let input = router.pricer().input(query, &replicas, &ahead, now);
    let decision = decide(&input, &ranking, Standing::DryRun, rng);
    let priced = decision.options.iter().chain(&decision.passed_over).map(|one| PricedBackend {
        cost: CostRecord::of(one),
        rates: one.snapshot.speed.rates,
        healthy: one.drawbacks.serious.condition == Fitness::Up,
        full: one.full,
        held_back: one.drawbacks.describe(),
    });
    let mut candidates: Vec<_> = priced.collect();
    candidates.sort_by(|a, b| a.cost.terms.total_ms.0.total_cmp(&b.cost.terms.total_ms.0));
    let excluded = decision.excluded.iter().map(|&(index, why)| ExcludedBackend {
        worker_id: replicas.all[index].backend.id.clone(),
        reason: why.describe(),
    });
    let chosen = decision.choice.map(|choice| &decision.options[choice.option]);
    let budget = budget_of(&input);
    Explanation {
        model: query.pool.name.clone(),
        strategy: query.settings.strategy.name(),
        prompt_tokens: input.prompt.whole(),
        expected_output_tokens: input.expected_output.whole(),
        chosen: chosen.map(|one| one.replica.backend.id.clone()),
        reason: decision.choice.map(|choice| choice.reason.describe()),
        would_queue: chosen.is_some_and(|one| one.full) || decision.waits_for_wake(),
        budget_ms: budget.limit,
        admissible: (chosen.is_some() || decision.waits_for_wake())
            && decision.admission.as_ref().is_none_or(|a| a.excess.is_none()),
        enforced: budget.enforced,
        candidates,
        excluded: excluded.collect(),
    }
}
