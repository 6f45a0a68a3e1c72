//! Asks for a decision, and carries it out.

use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;

use super::learning::assignment::NewAssignment;
use super::pool::Replicas;
use super::pricing::decide::{Standing, decide};
use super::pricing::estimate::{Ahead, PricingInput};
use super::pricing::holding::Hold;
use super::pricing::strategy::{Ranking, Reason};
use super::{Assignment, BackendQuery, Dropped, LatencyBudget, Refusal, Router};
use crate::config::Priority;
use crate::model::{Instant, Millis, Work};

/// What came of one decision.
pub(super) enum Decided {
    Assigned(Box<Assignment>),
    Refused(Refusal),
    Held(Hold),
    /// `for_any_engine` says that each of its pool's would do.
    AwaitsWake {
        for_any_engine: bool,
        predicted: Millis,
    },
    /// `awaited` is the key of the backend that it would choose.
    MustWait {
        whole_pool_is_full: bool,
        awaited: Option<u64>,
        predicted: Millis,
    },
}

impl Router {
    /// Frees the place of an attempt that gave no whole reply.
    pub(crate) fn drop_attempt(&self, assignment: Assignment, why: Dropped, now: Instant) {
        assignment.abandon(why, &self.caches, now);
    }

    pub(super) fn decide_and_commit(
        &self,
        query: &BackendQuery,
        standing: Standing,
        ahead: &Ahead,
        now: Instant,
        rng: &mut Rng,
    ) -> Decided {
        let (replicas, ranking) = (query.pool.replicas.load(), self.ranking(&query.settings));
        let input = self.input(query, &replicas, ahead, now);
        let decision = decide(&input, &ranking, standing, rng);
        if let Some(wake) = &decision.wake {
            if decision.waits_for_wake() {
                let for_any_engine = wake.any_of.len() == replicas.all.len();
                return Decided::AwaitsWake { for_any_engine, predicted: wake.ready_in };
            }
            self.ask_to_wake(&query.pool, query.request.priority(), now);
        }
        if decision.waits_for_successor(&input, standing) {
            return Decided::MustWait {
                whole_pool_is_full: false,
                awaited: None,
                predicted: Millis::ZERO,
            };
        }
        if let Some(hold) = decision.hold {
            return Decided::Held(hold);
        }
        self.history.count_decision(&decision, standing, query.tried.is_retry);
        if let Some(refusal) = decision.refusal {
            if matches!(refusal, Refusal::Shed { .. }) {
                query.pool.latencies.lock().last_shed_at = Some(now);
            }
            return Decided::Refused(refusal);
        }
        if let Some(choice) = decision.choice
            && !matches!(choice.reason, Reason::AllFull | Reason::Trial)
        {
            ranking.chosen(&input, &decision.options, choice);
        }
        let assigned = decision.winner().and_then(|(winner, reason)| {
            let queued =
                if let Standing::Waiting(waited) = standing { waited } else { Millis::ZERO };
            let uses_slopes = ranking.uses_slopes();
            let has_alternative = decision.has_healthy_option() || query.tried.has_fallback;
            let order = NewAssignment {
                query,
                input: &input,
                winner,
                reason,
                has_alternative,
                queued,
                is_from_line: matches!(standing, Standing::Waiting(_)),
                batch_waits: self.queue.has_any(Priority::Batch),
                uses_slopes,
            };
            let mut assignment = Assignment::start(&order)?;
            self.history.flow.attempts.fetch_add(1, Relaxed);
            if replicas.has_on_demand {
                self.note_interest(query, &winner.replica.backend, queued, now);
            }
            if query.request.work != Work::Opaque {
                let expected = self.note_in_cache(&input, winner, input.prompt - winner.cached);
                assignment.expect(expected);
                query.pool.demand.lock().note_size(&input, winner);
                self.outbox.sent(&order, &assignment);
                let name = if ranking.replaces_ranking() {
                    "custom"
                } else {
                    query.settings.strategy.name()
                };
                let (options, choice) = (&decision.options, (winner, reason));
                assignment.backend.decision =
                    Some(self.history.record_dispatch(&input, options, choice, name));
            }
            Some(Decided::Assigned(assignment))
        });
        assigned.unwrap_or_else(|| Decided::MustWait {
            whole_pool_is_full: decision.whole_pool_is_full(),
            awaited: decision.choice.map(|it| decision.options[it.option].replica.backend.key()),
            predicted: decision.earliest_first_token(),
        })
    }

    pub(super) fn input<'a>(
        &'a self,
        BackendQuery { request, pool, settings, rights, tried }: &'a BackendQuery,
        replicas: &'a Replicas,
        ahead: &'a Ahead,
        now: Instant,
    ) -> PricingInput<'a> {
        let clocks = replicas.all.iter().map(|replica| &*replica.backend.cache);
        let affinity = self.ranking(settings).affinity();
        let needs_forecast =
            LatencyBudget::of(request, &pool.name, settings).enforced || !self.policy.is_empty();
        let mut cache = self.caches.look_up(request, pool.salt, affinity, needs_forecast, clocks);
        let sizes = *pool.sizes.lock();
        if tried.turn.is_some_and(|turn| turn.extends(&request.prompt, cache.longest())) {
            cache.ignore_fork();
        }
        let shared = sizes.prompt_tokens(cache.shared());
        PricingInput {
            canary: replicas.canaries.for_request(request, &replicas.all, &cache),
            request,
            rights,
            tried,
            settings,
            pool,
            replicas,
            sizes,
            prompt: sizes.prompt_tokens(request.prompt.bytes),
            shared,
            expected_output: sizes.expected_output(request),
            cache,
            ahead,
            queued_ahead: ahead.waiters as f64 / replicas.all.len().max(1) as f64,
            now,
        }
    }
}
