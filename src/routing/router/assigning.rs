//! Asks for a decision, and carries it out.

use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;

use super::Router;
use crate::config::Priority;
use crate::model::{Instant, Millis, Work};
use crate::routing::learning::assignment::{Assignment, Dropped, NewAssignment};
use crate::routing::pool::BackendQuery;
use crate::routing::pricing::decide::{Refusal, Standing, decide};
use crate::routing::pricing::holding::Hold;
use crate::routing::pricing::input::Ahead;
use crate::routing::pricing::strategy::{Ranking, Reason};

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
        let (replicas, ranking) =
            (query.pool.replicas.load(), self.pricer().ranking(&query.settings));
        let input = self.pricer().input(query, &replicas, ahead, now);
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
                query.pool.profile.latencies.lock().last_shed_at = Some(now);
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
            let new = NewAssignment {
                request: &query.request,
                settings: &query.settings,
                profile: &query.pool.profile,
                shares: &query.pool.shares,
                input: &input,
                winner,
                reason,
                has_alternative,
                queued,
                is_from_line: matches!(standing, Standing::Waiting(_)),
                batch_waits: self.queue.has_any(Priority::Batch),
                uses_slopes,
            };
            let mut assignment = Assignment::start(&new)?;
            self.history.flow.attempts.fetch_add(1, Relaxed);
            if replicas.has_on_demand {
                self.switchboard.note_interest(
                    query,
                    &winner.replica.backend,
                    queued,
                    self.outbox.is_open(),
                    now,
                );
            }
            if query.request.work != Work::Opaque {
                let expected = self.note_in_cache(&input, winner, input.prompt - winner.cached);
                assignment.expect(expected);
                query.pool.demand.lock().note_size(&input, winner);
                self.outbox.sent(query, &assignment, now);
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
}
