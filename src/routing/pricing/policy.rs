//! Ways for other programs to change the ranking.

use std::sync::Arc;

/// One backend, as an option for one request.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Candidate<'a> {
    /// The backend's id.
    pub backend: &'a str,
    /// The model that was asked for, as the fleet lists it.
    pub model: &'a str,
    /// Requests in flight there.
    pub in_flight: usize,
    /// The prompt's estimated length.
    pub prompt_tokens: f64,
    /// The part of the prompt that this backend should have in its cache.
    pub cached_tokens: f64,
    /// Prompt tokens of earlier requests that it has yet to process.
    pub queued_tokens: f64,
    /// The predicted time to the first token.
    pub first_token_ms: f64,
    /// The cost under the configured strategy, with all added terms.
    pub cost_ms: f64,
}

/// A cost that is added to every backend's, under the strategies that rank by cost.
pub trait CostTerm: Send + Sync + 'static {
    /// Milliseconds; negative is a bonus. Runs once per backend and request, so it must not block.
    fn cost_ms(&self, candidate: &Candidate<'_>) -> f64;
}

/// A ranking that replaces the configured one. Health, capacity and admission still apply.
pub trait Strategy: Send + Sync + 'static {
    /// The lowest score wins; ties fall at random. It must not block.
    fn score(&self, candidate: &Candidate<'_>) -> f64;
}

/// Changes to the ranking; none by default.
#[derive(Clone, Default)]
pub struct Policy {
    pub(crate) terms: Vec<Arc<dyn CostTerm>>,
    pub(crate) strategy: Option<Arc<dyn Strategy>>,
}

impl Policy {
    pub(crate) fn is_empty(&self) -> bool {
        self.terms.is_empty() && self.strategy.is_none()
    }

    /// Adds a cost term.
    #[must_use]
    pub fn with_term(mut self, term: impl CostTerm) -> Self {
        self.terms.push(Arc::new(term));
        self
    }

    /// Replaces the ranking.
    #[must_use]
    pub fn with_strategy(mut self, strategy: impl Strategy) -> Self {
        self.strategy = Some(Arc::new(strategy));
        self
    }
}
