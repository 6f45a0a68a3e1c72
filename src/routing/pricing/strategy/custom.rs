//! A built-in strategy with the changes of another program's [`Policy`].

use fastrand::Rng;

use super::{Ranking, Reason, Selection, lowest, requests_per_weight, with_room};
use crate::model::{Millis, Work};
use crate::routing::cache::Affinity;
use crate::routing::pricing::estimate::Estimate;
use crate::routing::pricing::input::PricingInput;
use crate::routing::pricing::policy::{Candidate, Policy};
use crate::routing::pricing::price::Price;

/// What a policy's infinite or undefined number becomes, so that scores can still be compared.
const HUGE: f64 = 1e18;

/// With the default policy it is the built-in strategy.
pub(crate) struct Customised<'a> {
    pub(in crate::routing) built_in: &'static dyn Ranking,
    pub(in crate::routing) policy: &'a Policy,
}

impl Customised<'_> {
    pub(crate) fn replaces_ranking(&self) -> bool {
        self.policy.strategy.is_some()
    }

    fn is_changed(&self) -> bool {
        self.replaces_ranking() || !self.policy.terms.is_empty()
    }
}

impl Ranking for Customised<'_> {
    fn affinity(&self) -> Affinity {
        self.built_in.affinity()
    }

    fn uses_slopes(&self) -> bool {
        self.built_in.uses_slopes()
    }

    fn price(&self, input: &PricingInput<'_>, estimate: &Estimate<'_>) -> Price {
        let mut price = self.built_in.price(input, estimate);
        if input.request.work == Work::Opaque {
            price.score = requests_per_weight(estimate);
        }
        if !self.is_changed() {
            return price;
        }
        let mut candidate = Candidate {
            backend: &estimate.replica.backend.id,
            model: &input.profile.name,
            in_flight: estimate.snapshot.load.all_requests,
            prompt_tokens: input.prompt.0,
            cached_tokens: estimate.cached.0,
            queued_tokens: estimate.snapshot.load.backlog.0
                * estimate.snapshot.load.tokens_per_work,
            first_token_ms: estimate.forecast.first_token.0,
            cost_ms: price.terms.total_ms.0,
        };
        let added = finite(self.policy.terms.iter().map(|term| term.cost_ms(&candidate)).sum());
        price.terms.custom_ms = Millis(added);
        price.terms.total_ms += Millis(added);
        candidate.cost_ms = price.terms.total_ms.0;
        price.score = match &self.policy.strategy {
            Some(strategy) => finite(strategy.score(&candidate)),
            None if price.counts_requests => price.score,
            None => price.score + added,
        };
        price
    }

    fn choose(
        &self,
        input: &PricingInput<'_>,
        options: &[Estimate<'_>],
        rng: &mut Rng,
    ) -> Option<Selection> {
        if self.replaces_ranking() {
            return Some(Reason::LowestScore.of(lowest(with_room(options), rng)?));
        }
        self.built_in.choose(input, options, rng)
    }

    fn chosen(&self, input: &PricingInput<'_>, options: &[Estimate<'_>], choice: Selection) {
        if !self.replaces_ranking() {
            self.built_in.chosen(input, options, choice);
        }
    }

    /// A policy may want one backend in particular, so it sees all.
    fn sample(&self, input: &PricingInput<'_>, rng: &mut Rng) -> Option<Vec<usize>> {
        if self.is_changed() { None } else { self.built_in.sample(input, rng) }
    }
}

fn finite(value: f64) -> f64 {
    if value.is_nan() { HUGE } else { value.clamp(-HUGE, HUGE) }
}
