//! What happened to a request, for its reply's headers, the metrics and the log.

use super::Failure;
use crate::config::SloTarget;
use crate::model::{Instant, Millis, Usage};
use crate::routing::{AssignedBackend, Assignment, CacheCheck, LatencyBudget, Refusal};

pub(crate) struct Report {
    /// When the whole request had been read.
    pub(crate) arrived: Instant,
    pub(crate) budget: LatencyBudget,
    budget_covers: SloTarget,
    pub(crate) attempts: Vec<AttemptRecord>,
    pub(crate) resumes: u32,
    pub(crate) queued: Millis,
    /// The part of `queued` for which it waited for a place in KV memory.
    pub(crate) held: Millis,
    /// It has found its model resting.
    pub(crate) awaited_wake: bool,
    /// From arrival. For a whole reply it is inferred.
    pub(crate) first_token: Option<Millis>,
    /// Of what the budget covers.
    pub(crate) predicted: Option<Millis>,
    pub(crate) usage: Usage,
    pub(crate) cache_check: CacheCheck,
    /// It failed, and sending it again would be no use.
    pub(crate) is_hopeless: bool,
}

pub(crate) struct AttemptRecord {
    pub(crate) backend: AssignedBackend,
    pub(crate) sent_at: Instant,
    /// The strategy's own prediction of the whole attempt.
    #[cfg_attr(not(feature = "tools"), allow(dead_code, reason = "the simulator reads it"))]
    pub(crate) predicted: Millis,
    /// The kind of its failure, if another attempt was allowed after it.
    pub(crate) retried_for: Option<&'static str>,
    /// When it failed, and how.
    pub(crate) failure: Option<(Instant, String)>,
}

impl AttemptRecord {
    pub(super) fn new(assignment: &Assignment, now: Instant) -> Self {
        let (backend, predicted) = (assignment.backend.clone(), assignment.predicted());
        Self { backend, sent_at: now, predicted, retried_for: None, failure: None }
    }
}

impl Report {
    pub(super) fn new(budget: LatencyBudget, budget_covers: SloTarget, now: Instant) -> Self {
        Self {
            arrived: now,
            budget,
            budget_covers,
            attempts: Vec::with_capacity(1),
            resumes: 0,
            queued: Millis::ZERO,
            held: Millis::ZERO,
            awaited_wake: false,
            first_token: None,
            predicted: None,
            usage: Usage::default(),
            cache_check: CacheCheck::default(),
            is_hopeless: false,
        }
    }

    /// The latency that the budget covers, once it is known.
    pub(crate) fn spent(&self, now: Instant) -> Option<Millis> {
        match self.budget_covers {
            SloTarget::FirstToken => self.first_token,
            SloTarget::Total => Some(now - self.arrived),
        }
    }

    pub(crate) fn is_over_budget(&self, now: Instant) -> bool {
        self.spent(now).zip(self.budget.limit).is_some_and(|(spent, limit)| spent > limit)
    }

    pub(super) fn note_attempt(&mut self, attempt: AttemptRecord) {
        let (waited, backend) = (attempt.sent_at - self.arrived, &attempt.backend);
        self.predicted = Some(match self.budget_covers {
            SloTarget::Total => backend.score.unwrap_or(waited + backend.forecast.total()),
            SloTarget::FirstToken => waited + backend.forecast.first_token,
        });
        self.attempts.push(attempt);
    }

    /// An attempt's stream has begun. If an earlier one's had, this one goes on from it.
    pub(super) fn note_first_output(&mut self, now: Instant) {
        match self.first_token {
            Some(_) => self.resumes += 1,
            None => self.first_token = Some(now - self.arrived),
        }
    }

    pub(super) fn note_failure(&mut self, failure: &Failure, again: bool, now: Instant) {
        if let Some(attempt) = self.attempts.last_mut() {
            attempt.retried_for = again.then(|| failure.label());
            attempt.failure = Some((now, failure.describe()));
        }
    }

    pub(super) fn note_refusal(&mut self, refusal: &Refusal) {
        if let Refusal::Shed { predicted, .. } | Refusal::QueueFull { predicted } = *refusal {
            self.predicted = Some(predicted);
        }
    }
}
