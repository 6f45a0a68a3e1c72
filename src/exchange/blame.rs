//! Whose fault a failure is: the request's, the backend's, or nobody's.
//!
//! A status does not tell. Engines answer 500 to a bad image, and 400 to everything when they are
//! set up wrongly. So there is one rule, which is to compare:
//!
//! - A backend that fails what another then serves is at fault.
//! - A request that fails alike on two backends, while they serve others, is at fault.
//! - A fleet that serves none of many different requests is at fault.
//!
//! A failure stays undecided until a comparison decides it, or the request ends. One in mid-reply
//! counts only once another backend has finished that reply. A paid API is not asked for a second
//! opinion, and a 400, 413 or 422 never takes a backend out in its favour. Where no comparison
//! decides, a failure counts against a backend that timed out or failed several different requests
//! in a row, if a sound one could take its work.
//!
//! What needs no comparing is told to the router at once. A refused connection is the backend's
//! fault. Being busy is not, nor is the gateway's own shortage, a client that leaves, a prompt that
//! is too long, or an error on a route that is passed through.

use super::Env;
use super::failure::{Failure, FailureKind};
use super::route_kind::RouteKind;
use crate::model::{Instant, Millis, Work};
use crate::routing::{AssignedBackend, Backend, BackendQuery, Fitness, ModelFailure};

/// When no backend is known to serve others, so many must fail alike.
pub(super) const MOST_COMPARED: usize = 3;
/// An engine refuses a request as it reads it. So one that has had it for this long, and so many
/// times as long as the other took to refuse, has accepted it.
const ACCEPTED_AFTER: Millis = Millis::seconds(1.0);
const ACCEPTED_AFTER_REFUSALS: f64 = 4.0;
/// A body that kills an engine does so within this time, beyond so many times its forecast first
/// token.
const KILLS_WITHIN: Millis = Millis::seconds(3.0);
const KILLS_WITHIN_FORECASTS: f64 = 3.0;

/// A failed attempt, as evidence.
pub(super) struct FailedAttempt<'a> {
    pub(super) failure: &'a Failure,
    pub(super) on: &'a AssignedBackend,
    pub(super) sent_at: Instant,
    pub(super) had_output: bool,
}

/// A failure that is not yet decided.
struct UndecidedFailure {
    on: AssignedBackend,
    kind: FailureKind,
    status: Option<u16>,
    cause: String,
    at: Instant,
    took: Millis,
    /// The reply had begun, so only a whole one from another backend decides it.
    had_output: bool,
}

/// The comparison for one request.
pub(super) struct Blame {
    route: RouteKind,
    /// The hash of the request's body, once it was needed.
    fingerprint: Option<u64>,
    open: Vec<UndecidedFailure>,
    /// Comparisons that the retry budget has paid for.
    paid: u8,
}

impl Blame {
    pub(super) fn new(route: RouteKind) -> Self {
        Self { route, fingerprint: None, open: Vec::new(), paid: 0 }
    }

    pub(super) fn identify(&mut self, fingerprint: impl FnOnce() -> Option<u64>) {
        self.fingerprint = self.fingerprint.or_else(fingerprint);
    }

    pub(super) fn kills_engines(&self, query: &BackendQuery, env: &Env<'_>) -> bool {
        let has_survivors = || query.pool.has_healthy(|_| true, env.now);
        self.fingerprint.is_some_and(|body| env.router.killers.refuses(body, has_survivors))
    }

    pub(super) fn note_paid_comparison(&mut self) {
        self.paid += 1;
    }

    pub(super) fn failed(
        &mut self,
        attempt: &FailedAttempt<'_>,
        query: &BackendQuery,
        env: &Env<'_>,
    ) {
        let FailedAttempt { failure, on, sent_at, had_output } = *attempt;
        let (backend, kind) = (&on.replica.backend, failure.kind());
        if kind == FailureKind::Unreachable {
            return env.router.report_unreachable(backend, &failure.describe(), env.now);
        }
        if query.request.work == Work::Opaque {
            return;
        }
        self.note_possible_killer(attempt, query, env);
        match kind {
            FailureKind::Busy => backend.note_busy(env.now),
            FailureKind::TimedOut if on.trial_patience.is_some() => {
                backend.blame_silence(failure.describe(), env.now)
            }
            // An engine that lacks a side route is not sick.
            FailureKind::RouteMissing if self.route != RouteKind::Main => {}
            FailureKind::Refused if on.context_too_small => {}
            FailureKind::RouteMissing
            | FailureKind::Refused
            | FailureKind::Failed
            | FailureKind::Broken
            | FailureKind::TimedOut => {
                backend.note_failure(self.fingerprint, env.now);
                let (status, cause) = (failure.status(), failure.describe());
                self.open.push(UndecidedFailure {
                    on: on.clone(),
                    kind,
                    status,
                    cause,
                    at: env.now,
                    took: env.now - sent_at,
                    had_output,
                });
            }
            FailureKind::Gateways | FailureKind::Unreachable | FailureKind::Stale => {}
        }
    }

    /// When the attempt that was sent at `sent_at` has shown, by not failing, that the request is
    /// acceptable. A reply that is not streamed may take minutes to show it otherwise. A hung
    /// backend does not fail either, so only one that serves others can show it.
    pub(super) fn accepted_at(&self, on: &AssignedBackend, sent_at: Instant) -> Instant {
        let is_refusal = |open: &&UndecidedFailure| open.status.is_some() && !open.had_output;
        match self.open.last().filter(|open| is_refusal(open) && on.serves_others) {
            Some(open) => sent_at + ACCEPTED_AFTER.max(ACCEPTED_AFTER_REFUSALS * open.took),
            None => Instant::NEVER,
        }
    }

    /// A backend has accepted the request, so the others that failed to begin it are at fault.
    pub(super) fn accepted(&mut self, by: &AssignedBackend, env: &Env<'_>) {
        for _ in 0..std::mem::take(&mut self.paid) {
            env.router.retry_budget.refund();
        }
        self.charge_others(|open| !open.had_output, by, env);
    }

    fn charge_others(
        &mut self,
        is_decided: fn(&UndecidedFailure) -> bool,
        by: &AssignedBackend,
        env: &Env<'_>,
    ) {
        let decided = self.open.extract_if(.., |open| is_decided(open));
        for open in decided.filter(|open| !open.on.replica.backend.is(&by.replica.backend)) {
            // The client has sat through the whole timeout.
            if open.kind == FailureKind::TimedOut {
                open.on.replica.backend.note_loss(self.fingerprint, env.now);
            }
            let (own, other) = (open.on.replica.context, by.replica.context);
            let may_have_been_too_long =
                own.is_some_and(|own| other.is_some_and(|other| own < other));
            if !(open.kind == FailureKind::Refused && may_have_been_too_long) {
                open.charge_backend(env.now);
            }
        }
    }

    /// A backend has produced output for the request.
    pub(super) fn served(&mut self, by: &AssignedBackend, query: &BackendQuery, env: &Env<'_>) {
        self.accepted(by, env);
        self.fingerprint.inspect(|&body| env.router.killers.clear(body));
        if query.request.work != Work::Opaque {
            query.pool.unserved().served(env.now);
        }
    }

    /// A backend has given the whole reply.
    pub(super) fn finished(&mut self, by: &AssignedBackend, query: &BackendQuery, env: &Env<'_>) {
        self.served(by, query, env);
        self.charge_others(|_| true, by, env);
    }

    /// The client is left without its reply, although no attempt failed.
    pub(super) fn lost_by(&self, backend: &AssignedBackend, env: &Env<'_>) {
        backend.replica.backend.note_loss(self.fingerprint, env.now);
    }

    /// Whether the failures so far show that the request is at fault.
    pub(super) fn is_the_requests(&self, query: &BackendQuery, now: Instant) -> bool {
        let healthy = || self.open.iter().filter(|open| !open.on.was_out);
        healthy().any(|one| {
            let mut alike: Vec<&UndecidedFailure> = Vec::new();
            for other in
                healthy().filter(|other| (other.kind, other.status) == (one.kind, one.status))
            {
                if !alike.iter().any(|known| known.on.replica.backend.is(&other.on.replica.backend))
                {
                    alike.push(other);
                }
            }
            let serve_others = alike.iter().any(|open| open.on.serves_others);
            alike.len() >= 2
                && (serve_others
                    || alike.len() >= MOST_COMPARED
                    || !self.has_untried_peer(|_| true, query, now))
        })
    }

    /// The request has ended unserved. Returns whether that is its own fault, so that sending it
    /// again would be no use.
    pub(super) fn conclude(&mut self, query: &BackendQuery, env: &Env<'_>) -> bool {
        let is_the_requests = self.is_the_requests(query, env.now);
        let has_better_peer = !self.open.is_empty()
            && self.has_untried_peer(|peer| !peer.has_failed_lately(), query, env.now);
        let open = std::mem::take(&mut self.open);
        let Some(last) = open.last() else { return false };
        let mut unserved = query.pool.unserved();
        if let Some(fingerprint) = self.fingerprint {
            let names_the_request = last.names_the_request();
            unserved.failed(
                fingerprint,
                ModelFailure { cause: last.cause.clone(), names_the_request },
                env.now,
            );
        }
        if is_the_requests {
            unserved.request_blamed(env.now);
            return unserved.failure(env.now).is_none();
        }
        // Nothing decided it. A backend that keeps failing different requests must not win them
        // all for that, unless no other would do better, or bad requests are known to be about.
        let is_suspicious = has_better_peer && !unserved.expects_bad_requests(env.now);
        drop(unserved);
        for open in open {
            let backend = &open.on.replica.backend;
            backend.note_loss(self.fingerprint, env.now);
            if is_suspicious
                && (backend.has_failed_varied_requests() || open.kind == FailureKind::TimedOut)
            {
                open.charge_backend(env.now);
            }
        }
        false
    }

    /// A paid backend is no peer for what may well be bad requests: they would only cost money.
    fn has_untried_peer(
        &self,
        is_fit: fn(&Backend) -> bool,
        query: &BackendQuery,
        now: Instant,
    ) -> bool {
        let may_be_bad = self.open.iter().any(UndecidedFailure::names_the_request);
        let is_peer = |backend: &Backend| {
            let is_tried = self.open.iter().any(|open| open.on.replica.backend.is(backend));
            !(is_tried || (may_be_bad && backend.is_paid())) && is_fit(backend)
        };
        query.pool.has_healthy(is_peer, now)
    }

    pub(super) fn note_possible_killer(
        &self,
        attempt: &FailedAttempt<'_>,
        query: &BackendQuery,
        env: &Env<'_>,
    ) {
        let FailedAttempt { failure, on, sent_at, had_output } = *attempt;
        let may_have_died = matches!(
            failure.kind(),
            FailureKind::Failed | FailureKind::Broken | FailureKind::Stale
        );
        let Some(body) = self.fingerprint.filter(|_| may_have_died && !on.was_out) else { return };
        if had_output
            || env.now - sent_at > KILLS_WITHIN + KILLS_WITHIN_FORECASTS * on.forecast.first_token
        {
            env.router.killers.clear_at_failure(body, env.now);
        } else {
            env.router.killers.suspect(
                body,
                &query.request.id,
                on.replica.backend.number(),
                sent_at,
                env.now,
            );
        }
    }
}

impl UndecidedFailure {
    fn names_the_request(&self) -> bool {
        matches!(self.status, Some(400 | 413 | 422))
    }

    fn charge_backend(self, now: Instant) {
        let backend = &self.on.replica.backend;
        match self.kind {
            FailureKind::TimedOut => backend.blame_silence(self.cause, now),
            FailureKind::Refused | FailureKind::RouteMissing => {
                backend.blame(Fitness::Misconfigured, &self.cause, self.at, now)
            }
            _ => backend.blame(Fitness::Failing, &self.cause, self.at, now),
        }
    }
}
