//! A request's waits in the gateway: for room, for KV memory, or for its model to wake.

use super::{Env, Exchange, ExchangeState};
use crate::model::{Instant, Millis};
use crate::routing::{BackendQuery, QueuePlace, Refusal};

impl Exchange {
    pub(super) fn join_line(&mut self, place: QueuePlace, now: Instant) {
        self.query.tried.was_held |= place.is_held();
        self.report.awaited_wake |= self.query.pool.why_asleep(now).is_some();
        self.state = ExchangeState::Queued { place, since: now };
    }

    /// Why it waits, if that is for its model.
    pub(crate) fn why_asleep(&self, now: Instant) -> Option<&'static str> {
        matches!(self.state, ExchangeState::Queued { .. })
            .then(|| self.query.pool.why_asleep(now))?
    }

    pub(super) fn end_of_wait(&self, place: &QueuePlace, since: Instant) -> Instant {
        match self.query.tried.held_until {
            Some(until) if place.is_held() => until,
            _ => since + (self.longest_wait() - self.waited_before()),
        }
    }

    /// Its time in the line is up. A held turn then goes through, and any other is refused.
    pub(super) fn end_wait(&mut self, env: &Env<'_>) {
        let is_held = matches!(&self.state, ExchangeState::Queued { place, .. } if place.is_held());
        let why_asleep = self.why_asleep(env.now);
        let waited = self.waited_before() + self.leave_line(env.now);
        if is_held {
            return;
        }
        if why_asleep.is_some() {
            env.router.ask_to_wake(&self.query.pool, self.query.request.priority(), env.now);
        }
        let refusal = match why_asleep {
            _ if self.budget_in_queue().is_some_and(|budget| waited > budget) => {
                env.router.history.count_shed();
                Refusal::Shed { predicted: waited, retry_after: waited }
            }
            Some(why) => Refusal::NotAwake {
                cause: format!("after {:.1} s, {why}", waited.as_seconds()).into(),
                retry_after: Millis::ZERO,
            },
            None => Refusal::QueueTimeout { waited },
        };
        self.refuse(refusal, env);
    }

    /// Returns how long it has waited there, if it does.
    pub(super) fn leave_line(&mut self, now: Instant) -> Millis {
        let ExchangeState::Queued { place, since } = &self.state else { return Millis::ZERO };
        let waited = now - *since;
        self.report.queued += waited;
        if place.is_held() {
            self.report.held += waited;
        }
        (self.state, self.query.tried.has_waited) = (ExchangeState::NeedsBackend, true);
        waited
    }

    /// A request that was admitted once is never shed.
    fn budget_in_queue(&self) -> Option<Millis> {
        let tried = &self.query.tried;
        self.report.budget.enforced_limit().filter(|_| !tried.is_retry && !tried.was_held)
    }

    /// A wait for memory and the waits for room around it have one timeout.
    fn waited_before(&self) -> Millis {
        let counts = self.report.attempts.is_empty() && self.report.held > Millis::ZERO;
        if counts { self.report.queued } else { Millis::ZERO }
    }

    fn longest_wait(&self) -> Millis {
        let BackendQuery { request, settings, .. } = &self.query;
        let timeout = Millis::from(settings.queue_timeout_of(request.priority()));
        self.budget_in_queue().map_or(timeout, |budget| budget.min(timeout))
    }
}
