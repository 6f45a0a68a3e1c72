//! Whether to try again after a failed attempt, and where.
//!
//! After a refused connection, 429 or 503 no work began, so each backend may be tried once. Any
//! other failure gets one re-send, which a resume uses up. A JSON reply that times out gets none.
//! A re-send avoids a backend whose context is too small. A `POST` or `PATCH` that is passed
//! through may have had an effect, so it goes on a fresh connection, and elsewhere only if it
//! could not be sent or the backend lacks what it names.

use super::blame::{Blame, FailedAttempt, MOST_COMPARED};
use super::failure::{Failure, FailureKind};
use super::route_kind::RouteKind;
use super::{Delivered, Env};
use crate::config::ApiStyle;
use crate::model::{Instant, Millis};
use crate::routing::{Backend, BackendQuery, Purpose};

/// Failures of backends that were known to be out, which do not count as the one re-send.
const MOST_TRIALS: u8 = 2;
/// Engines on demand that were found gone, and that the request then waits for.
const MOST_RESTARTS: u8 = 2;
/// Further backends that are asked for what one does not have, such as a job.
const MOST_SEARCHED: u8 = 7;
/// When the gateway is short of descriptors, a request tries again this often, and this many times.
const SHORTAGE_PAUSE: Millis = Millis(100.0);
const MOST_PAUSES: u8 = 100;

/// What can follow a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Remedy {
    None,
    /// The gateway's own shortage may pass.
    Pause,
    /// The backend started no work, and is still a candidate.
    Reconnect,
    /// Nothing was sent, and a backend that has the route may take the request as it is.
    OwnRoute,
    /// The backend started no work; each is tried once.
    Elsewhere,
    /// The backend refused the request. Another shows whose fault that is.
    Compare,
    /// The backend does not have what is asked for, so it did nothing, and another may have it.
    Search,
    /// Work may have begun. This happens once.
    Resend,
}

/// What a request has used up.
pub(super) struct Retries {
    route: RouteKind,
    pauses: u8,
    reconnects: u8,
    comparisons: u8,
    trials: u8,
    resends: u8,
    restarts: u8,
    body_is_gone: bool,
}

impl Retries {
    pub(super) fn new(route: RouteKind) -> Self {
        Self {
            route,
            pauses: 0,
            reconnects: 0,
            comparisons: 0,
            trials: 0,
            resends: 0,
            restarts: 0,
            body_is_gone: false,
        }
    }

    pub(super) fn stop(&mut self) {
        self.body_is_gone = true;
    }

    pub(super) fn has_body(&self) -> bool {
        !self.body_is_gone
    }

    pub(super) fn route(&self) -> RouteKind {
        self.route
    }

    /// What cannot be sent twice must not meet a pooled connection that has just died, and after
    /// one such, the others are likely dead too.
    pub(super) fn needs_fresh_connection(&self) -> bool {
        self.route == RouteKind::Once || self.reconnects > 0
    }

    /// When to make another attempt, if at all. `query` then says where it may go.
    pub(super) fn next(
        &mut self,
        attempt: &FailedAttempt<'_>,
        delivered: Delivered,
        blame: &mut Blame,
        query: &mut BackendQuery,
        env: &Env<'_>,
    ) -> Option<Instant> {
        let remedy = self.remedy(attempt, query.request.stream);
        let is_retry = !matches!(remedy, Remedy::Pause | Remedy::Reconnect | Remedy::OwnRoute);
        if self.body_is_gone
            || delivered == Delivered::Unresumable
            || (is_retry && !query.settings.retries)
        {
            return None;
        }
        let (replica, tried) = (&attempt.on.replica, &mut query.tried);
        if let (Delivered::Resumable(engines), false) = (delivered, tried.resuming) {
            query.rights.narrow_to_engines(engines);
            tried.resuming = true;
            tried.digest = replica.digest.clone();
        }
        let is_allowed = match remedy {
            Remedy::None => false,
            Remedy::Pause => {
                return take(&mut self.pauses, MOST_PAUSES).then(|| env.now + SHORTAGE_PAUSE);
            }
            Remedy::Reconnect => take(&mut self.reconnects, 1),
            Remedy::OwnRoute => {
                tried.never.push(replica.backend.clone());
                // That style carries less than a chat does.
                if attempt.on.member.spec.api_style != ApiStyle::TgiGenerate {
                    query.rights.require_route();
                }
                true
            }
            // An engine that dio can start again is worth waiting for.
            Remedy::Elsewhere
                if replica.backend.needs_waking(env.now)
                    && take(&mut self.restarts, MOST_RESTARTS) =>
            {
                true
            }
            Remedy::Elsewhere => {
                tried.never.push(replica.backend.clone());
                true
            }
            Remedy::Search => {
                tried.never.push(replica.backend.clone());
                let is_untried =
                    |backend: &Backend| !tried.never.iter().any(|other| other.is(backend));
                !query.rights.is_pinned()
                    && query.pool.has_healthy(is_untried, env.now)
                    && take(&mut self.comparisons, MOST_SEARCHED)
            }
            Remedy::Compare => self.compare(attempt, blame, query, env),
            Remedy::Resend => return self.resend(attempt, blame, query, env),
        };
        is_allowed.then_some(env.now)
    }

    fn remedy(&self, attempt: &FailedAttempt<'_>, is_stream: bool) -> Remedy {
        let is_inference = matches!(self.route, RouteKind::Main | RouteKind::Side);
        match attempt.failure.kind() {
            FailureKind::Gateways if matches!(attempt.failure, Failure::Shortage(_)) => {
                Remedy::Pause
            }
            FailureKind::Gateways if matches!(attempt.failure, Failure::Untranslatable(_)) => {
                Remedy::OwnRoute
            }
            // That backend's quota is spent.
            FailureKind::Gateways if matches!(attempt.failure, Failure::Unsendable(it) if it.is_limit()) => {
                Remedy::Elsewhere
            }
            FailureKind::Gateways => Remedy::None,
            FailureKind::Unreachable => Remedy::Elsewhere,
            FailureKind::RouteMissing if !is_inference => Remedy::Search,
            _ if self.route == RouteKind::Once => Remedy::None,
            FailureKind::Stale => Remedy::Reconnect,
            FailureKind::Busy => Remedy::Elsewhere,
            FailureKind::Refused | FailureKind::Failed if !is_inference => Remedy::None,
            FailureKind::Refused if attempt.on.context_too_small => Remedy::None,
            FailureKind::RouteMissing | FailureKind::Refused => Remedy::Compare,
            // The engine has had all the time that the client would give it.
            FailureKind::TimedOut if !is_stream && attempt.on.trial_patience.is_none() => {
                Remedy::None
            }
            FailureKind::Failed | FailureKind::Broken | FailureKind::TimedOut => Remedy::Resend,
        }
    }

    fn compare(
        &mut self,
        attempt: &FailedAttempt<'_>,
        blame: &mut Blame,
        query: &mut BackendQuery,
        env: &Env<'_>,
    ) -> bool {
        query.tried.never.push(attempt.on.replica.backend.clone());
        query.tried.never.extend(query.tried.just_failed.take());
        // Looking for the route or the model is no work, so a paid backend may be asked too.
        let is_looking = attempt.failure.kind() == FailureKind::RouteMissing;
        let never = &query.tried.never;
        let is_witness = |backend: &Backend| {
            !never.iter().any(|other| other.is(backend)) && (is_looking || !backend.is_paid())
        };
        let is_allowed = !query.rights.is_pinned()
            && (is_looking || !blame.is_the_requests(query, env.now))
            && query.pool.has_healthy(is_witness, env.now)
            && take(&mut self.comparisons, MOST_COMPARED as u8 - 1 - self.resends)
            && (is_looking || env.router.retry_budget.spend(Purpose::Comparison, env.now));
        if is_allowed && !is_looking {
            query.tried.comparing = true;
            blame.note_paid_comparison();
        }
        is_allowed
    }

    fn resend(
        &mut self,
        attempt: &FailedAttempt<'_>,
        blame: &mut Blame,
        query: &mut BackendQuery,
        env: &Env<'_>,
    ) -> Option<Instant> {
        let backend = attempt.on.replica.backend.clone();
        if attempt.on.was_out && take(&mut self.trials, MOST_TRIALS) {
            // The gateway chose to try a backend that was out, and the request must not pay for it.
            query.tried.never.push(backend);
        } else if take(&mut self.resends, 1) {
            query.tried.just_failed = Some(backend);
        } else {
            // An error status has cost little and harmed nothing, so it may be compared further.
            let is_status = attempt.failure.status().is_some() && !query.tried.resuming;
            return (is_status && self.compare(attempt, blame, query, env)).then_some(env.now);
        }
        let budget = &env.router.retry_budget;
        if attempt.had_output || attempt.failure.is_cut() {
            let longest = query.settings.queue_timeout_of(query.request.priority());
            return budget.take_turn(longest.into(), env.now);
        }
        budget.spend(Purpose::Recovery, env.now).then_some(env.now)
    }
}

/// Uses up one of `most`, if any is left.
fn take(used: &mut u8, most: u8) -> bool {
    let is_left = *used < most;
    *used += u8::from(is_left);
    is_left
}
