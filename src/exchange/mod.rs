//! A request's life, as a state machine with no I/O.
//!
//! Events and the time go in: the backend connected, made progress, finished or failed, the client
//! left, a deadline passed. What to do comes out: send, wait, or end. [`Exchange`] alone owns
//! attempts, retries, resumes and deadlines, and knows nothing of bytes, so the simulator drives it
//! directly. [`HttpExchange`] puts HTTP replies in and takes writes to the client out.
//!
//! ```text
//!                 ┌───────────── another attempt ─────────────┐
//! Arrived ──> NeedsBackend ──> Queued ──> Attempting: Awaiting, Streaming, Closing ──> Ended
//! ```

mod attempt;
mod blame;
mod error;
mod failure;
mod fallback;
mod glance;
mod http;
mod report;
mod retry;
mod route_kind;
mod waiting;

use std::sync::Arc;
use std::task::Waker;

use fastrand::Rng;

use self::attempt::Attempt;
pub(crate) use self::attempt::{Progress, Stage};
use self::blame::{Blame, FailedAttempt};
pub(crate) use self::error::ExchangeError;
pub(crate) use self::failure::Failure;
use self::failure::FailureKind;
pub(crate) use self::fallback::Fallbacks;
pub(crate) use self::glance::{Glance, RequestPhase};
pub(crate) use self::http::{
    AdmittedRequest, ClientProgram, Fact, Flow, Head, HttpExchange, Inference, Payload,
    StoredThing, Subject, Write,
};
use self::report::AttemptRecord;
pub(crate) use self::report::Report;
use self::retry::Retries;
pub(crate) use self::route_kind::RouteKind;
use crate::api::Problem;
use crate::clients::Meter;
use crate::model::{Bill, Generated, Instant, Millis, Outcome, Usage, Work};
use crate::routing::{
    AssignedBackend, Assignment, BackendQuery, Completion, Dropped, EngineSet, LatencyBudget,
    Lesson, OpenTurn, Pool, QueuePlace, Refusal, Routed, Router, WaitOutcome,
};

/// What every event is handed.
pub(crate) struct Env<'a> {
    pub(crate) router: &'a Router,
    pub(crate) now: Instant,
    pub(crate) rng: &'a mut Rng,
}

/// What the driver must do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Send the request to [`Exchange::backend`]. Any earlier attempt's connection is to be closed.
    Send,
    /// Nothing, until the next event, the waker or [`Exchange::deadline`].
    Wait,
    /// It is over; [`Exchange::end`] says how.
    Done,
}

/// How much of a reply the client has, which decides what a further attempt can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Delivered {
    /// An attempt can be dropped unseen.
    Nothing,
    /// Reasoning alone, which any backend's new answer can follow.
    Reasoning,
    /// Text that these kinds of backend can go on from.
    Resumable(EngineSet),
    Unresumable,
}

pub(crate) enum End {
    Served,
    Failed(ExchangeError),
    ClientLeft,
}

enum ExchangeState {
    Arrived,
    NeedsBackend,
    Queued {
        place: QueuePlace,
        since: Instant,
    },
    /// Between two attempts, while the gateway is short of something or others are re-sent first.
    Pausing {
        until: Instant,
    },
    Attempting(Attempt),
    /// It was refused, and keeps its place there to be sent again in another form.
    Repeating(Box<Assignment>),
    Ended(End),
}

pub(crate) struct Exchange {
    query: BackendQuery,
    state: ExchangeState,
    /// Of a long conversation, until [`Exchange::finish`].
    turn: Option<OpenTurn>,
    delivered: Delivered,
    retries: Retries,
    blame: Blame,
    fallbacks: Fallbacks,
    /// What the client is told if no further attempt works.
    error: Option<KeptError>,
    /// From the attempt that was served, until [`Exchange::finish`].
    lesson: Option<Box<Lesson>>,
    meter: Meter,
    report: Report,
}

/// Of the failed attempts so far, the error that says most.
struct KeptError {
    error: ExchangeError,
    /// The backend that gave it was serving others.
    serves_others: bool,
}

impl Exchange {
    pub(crate) fn new(query: BackendQuery, route: RouteKind, now: Instant) -> Self {
        let budget = LatencyBudget::of(&query.request, &query.pool.name, &query.settings);
        Self {
            report: Report::new(budget, query.settings.slo_target, now),
            query,
            state: ExchangeState::Arrived,
            turn: None,
            delivered: Delivered::Nothing,
            retries: Retries::new(route),
            blame: Blame::new(route),
            fallbacks: Fallbacks::default(),
            error: None,
            lesson: None,
            meter: Meter::default(),
        }
    }

    pub(crate) fn with_fallbacks(self, fallbacks: Fallbacks) -> Self {
        Self { fallbacks, ..self }
    }

    pub(crate) fn with_meter(self, meter: Meter) -> Self {
        Self { meter, ..self }
    }

    pub(crate) fn bill(&self) -> Bill {
        self.meter.bill()
    }

    /// Once it has ended, gives what is to be booked, the first time only. `goes_on` says that the
    /// engine has yet to finish the work.
    fn close_meter(&mut self, goes_on: bool, now: Instant) -> Option<Bill> {
        if goes_on {
            self.meter.expect_more();
        }
        self.meter.close(now).filter(|_| !self.report.attempts.is_empty())
    }

    pub(crate) fn query(&self) -> &BackendQuery {
        &self.query
    }

    pub(crate) fn report(&self) -> &Report {
        &self.report
    }

    /// The backend of the attempt under way.
    pub(crate) fn backend(&self) -> Option<&AssignedBackend> {
        match &self.state {
            ExchangeState::Attempting(attempt) => Some(&attempt.assignment.backend),
            _ => None,
        }
    }

    pub(crate) fn end(&self) -> Option<&End> {
        match &self.state {
            ExchangeState::Ended(end) => Some(end),
            _ => None,
        }
    }

    /// Finds a backend if one is needed. While the request is queued, `waker` is woken when it is
    /// worth calling again.
    pub(crate) fn poll(&mut self, env: &mut Env<'_>, waker: &Waker) -> Action {
        loop {
            let action = self.find_backend(env, waker);
            // It has fallen back to another model, or must wait for something else.
            if !matches!(self.state, ExchangeState::Arrived | ExchangeState::NeedsBackend) {
                return action;
            }
        }
    }

    fn find_backend(&mut self, env: &mut Env<'_>, waker: &Waker) -> Action {
        if let Some(assignment) = self.take_repeat() {
            return self.begin_attempt(assignment, env.now);
        }
        if let ExchangeState::Arrived = self.state {
            self.turn = env.router.begin_turn(&mut self.query, env.now);
            self.state = ExchangeState::NeedsBackend;
        }
        if let ExchangeState::NeedsBackend = self.state {
            if self.report.attempts.is_empty() && !self.query.tried.has_waited {
                env.router.retry_budget.count_request();
            }
            self.query.tried.has_fallback = self.delivered == Delivered::Nothing
                && self.fallbacks.stand_ready(&self.query, env.now);
            match env.router.route(&self.query, env.now, env.rng) {
                Routed::Go(assignment) => return self.begin_attempt(assignment, env.now),
                Routed::Refused(refusal) => self.refuse(refusal, env),
                Routed::Queued(place) => self.join_line(place, env.now),
            }
        }
        if let ExchangeState::Queued { place, .. } = &self.state
            && let Some(answer) = place.poll(waker)
        {
            self.leave_line(env.now);
            match answer {
                WaitOutcome::Go(assignment) => return self.begin_attempt(assignment, env.now),
                WaitOutcome::Refused(refusal) => self.refuse(refusal, env),
                WaitOutcome::AskAgain => {}
            }
        }
        if self.end().is_some() { Action::Done } else { Action::Wait }
    }

    /// When [`Exchange::on_time`] must be called next.
    pub(crate) fn deadline(&self) -> Instant {
        match &self.state {
            ExchangeState::Queued { place, since } => self.end_of_wait(place, *since),
            ExchangeState::Pausing { until } => *until,
            ExchangeState::Attempting(attempt) => attempt
                .deadline
                .min(self.blame.accepted_at(&attempt.assignment.backend, attempt.sent_at)),
            ExchangeState::Arrived
            | ExchangeState::NeedsBackend
            | ExchangeState::Repeating(_)
            | ExchangeState::Ended(_) => Instant::NEVER,
        }
    }

    /// Acts on a deadline, if one has passed.
    pub(crate) fn on_time(&mut self, env: &mut Env<'_>) {
        if env.now <= self.deadline() {
            return;
        }
        match &self.state {
            ExchangeState::Queued { .. } => self.end_wait(env),
            ExchangeState::Pausing { .. } => self.state = ExchangeState::NeedsBackend,
            ExchangeState::Attempting(attempt) => match self.timeout(env.now) {
                Some(failure) => self.on_failure(failure, env),
                None => self.blame.accepted(&attempt.assignment.backend, env),
            },
            ExchangeState::Arrived
            | ExchangeState::NeedsBackend
            | ExchangeState::Repeating(_)
            | ExchangeState::Ended(_) => {}
        }
    }

    /// How the attempt under way fails, if its time is up.
    fn timeout(&self, now: Instant) -> Option<Failure> {
        match &self.state {
            ExchangeState::Attempting(attempt) if now > attempt.deadline => Some(attempt.timeout()),
            _ => None,
        }
    }

    /// Part of the reply has come.
    pub(crate) fn on_progress(&mut self, progress: Progress, env: &Env<'_>) {
        let ExchangeState::Attempting(attempt) = &mut self.state else { return };
        let before = attempt.assignment.reported_output();
        let is_first_output = attempt.progress(progress, &self.query, env.now);
        env.router.history.flow.generated(before, attempt.assignment.reported_output());
        self.delivered = progress.delivered;
        self.meter.flow(progress.usage, progress.generated.tokens(), env.now);
        if progress.stage == Stage::Closing {
            self.meter.release(env.now);
        }
        if is_first_output {
            self.report.note_first_output(env.now);
            self.blame.served(&attempt.assignment.backend, &self.query, env);
            let backend = &attempt.assignment.backend.replica.backend;
            env.router.serve_batch(backend, env.now, &mut env.rng.clone());
        }
    }

    /// The client holds up a write, and has done so for `waited` more. The backend is not read
    /// meanwhile, so its silence is not its fault.
    pub(crate) fn on_slow_client(&mut self, waited: Millis) {
        if let ExchangeState::Attempting(attempt) = &mut self.state {
            attempt.assignment.mark_client_slow();
            attempt.deadline += waited;
            attempt.heard_at += waited;
        }
    }

    /// The backend has sent all of its reply, of which `output` is generated text. Its place is
    /// freed now, however long the client takes to read.
    pub(crate) fn on_reply(&mut self, usage: Usage, generated: Generated, env: &mut Env<'_>) {
        let output = generated.bytes;
        let Some(attempt) = self.take_attempt(ExchangeState::Ended(End::Served)) else { return };
        self.blame.finished(&attempt.assignment.backend, &self.query, env);
        self.meter.finish_attempt(usage, generated.tokens(), self.query.tried.resuming);
        let flowed = attempt.assignment.reported_output();
        let lesson = attempt.assignment.finish(usage, output, env.now);
        let usage = lesson.usage();
        let streamed = || Some(self.query.pool.output_tokens(output)).filter(|n| n.0 > 0.0);
        self.report.usage = Usage { output_tokens: usage.output_tokens.or_else(streamed), ..usage };
        env.router
            .history
            .flow
            .generated(flowed, self.report.usage.output_tokens.unwrap_or(flowed));
        let first_token = attempt.sent_at - self.report.arrived + lesson.inferred_first_token();
        self.report.first_token.get_or_insert(first_token);
        self.lesson = Some(Box::new(lesson));
    }

    /// The reply sends the client elsewhere, as a redirect does. The backend may know better, but
    /// it must not win the traffic for being quick.
    pub(crate) fn on_meaningless_reply(&mut self, env: &Env<'_>) {
        if let ExchangeState::Attempting(attempt) = &self.state {
            self.blame.lost_by(&attempt.assignment.backend, env);
        }
    }

    /// The attempt under way gave no whole reply. Call [`Exchange::poll`] next.
    pub(crate) fn on_failure(&mut self, failure: Failure, env: &mut Env<'_>) {
        if self.finish_if_closing(env) {
            return;
        }
        let Some(attempt) = self.take_attempt(ExchangeState::NeedsBackend) else { return };
        let (on, had_output) = (attempt.assignment.backend.clone(), attempt.has_output());
        // The client pays for what it was given, and not for what an engine lost.
        if self.delivered != Delivered::Nothing && attempt.has_counts() {
            self.meter.cut_attempt(attempt.usage, attempt.generated.tokens());
        }
        let why = if failure.kind() == FailureKind::TimedOut {
            Dropped::TimedOut
        } else {
            Dropped::Failed
        };
        env.router.drop_attempt(*attempt.assignment, why, env.now);
        let failed =
            FailedAttempt { failure: &failure, on: &on, sent_at: attempt.sent_at, had_output };
        self.blame.failed(&failed, &self.query, env);
        self.hand_on_place(env);
        if self.blame.kills_engines(&self.query, env) {
            return self.give_up(ExchangeError::KillsEngines, env);
        }
        let next =
            self.retries.next(&failed, self.delivered, &mut self.blame, &mut self.query, env);
        self.report.note_failure(&failure, next.is_some(), env.now);
        let kept = match self.error.take() {
            Some(earlier) if earlier.error.says_more_than(&failure, earlier.serves_others) => {
                earlier
            }
            _ => KeptError {
                error: ExchangeError::Attempt { backend: on.replica.backend.id.clone(), failure },
                serves_others: on.serves_others,
            },
        };
        let Some(until) = next else { return self.give_up(kept.error, env) };
        self.error = Some(kept);
        if until > env.now {
            self.state = ExchangeState::Pausing { until };
        }
    }

    /// In place of [`Exchange::on_failure`], if it returns true: the request is sent there again, in
    /// a form that may suit the backend. That is no retry, and nobody is blamed.
    fn repeat(&mut self, failure: &Failure, env: &Env<'_>) -> bool {
        let ExchangeState::Attempting(attempt) = &self.state else { return false };
        if attempt.has_output()
            || self.delivered == Delivered::Unresumable
            || !self.retries.has_body()
            || !attempt.assignment.take_further_call(env.now)
        {
            return false;
        }
        let Some(Attempt { assignment, sent_at, .. }) =
            self.take_attempt(ExchangeState::NeedsBackend)
        else {
            return false;
        };
        let failed = FailedAttempt { failure, on: &assignment.backend, sent_at, had_output: false };
        self.blame.note_possible_killer(&failed, &self.query, env);
        self.report.note_failure(failure, true, env.now);
        self.state = ExchangeState::Repeating(assignment);
        true
    }

    /// The gateway has answered in the backend's place, which shows nothing about the backend.
    fn on_own_reply(&mut self, env: &Env<'_>) {
        if let Some(attempt) = self.take_attempt(ExchangeState::Ended(End::Served)) {
            env.router.drop_attempt(*attempt.assignment, Dropped::ClientLeft, env.now);
        }
    }

    pub(crate) fn on_client_left(&mut self, env: &mut Env<'_>) {
        self.stop(End::ClientLeft, env);
    }

    /// Its client has lost the right to it.
    pub(crate) fn on_refused(&mut self, problem: Problem, env: &mut Env<'_>) {
        self.stop(End::Failed(ExchangeError::Forbidden(problem)), env);
    }

    /// Keeps only those of its rights that its client still has.
    pub(crate) fn narrow(
        &mut self,
        may_use_paid: bool,
        may_use: impl Fn(&Arc<Pool>) -> bool,
        env: &Env<'_>,
    ) {
        self.fallbacks.retain(may_use);
        if !may_use_paid && self.query.rights.may_use_paid() {
            self.query.rights.forbid_paid();
            self.drop_repeat(env);
            // Its entry in the queue has the rights that it had.
            self.leave_line(env.now);
        }
    }

    /// Ends it for a reason that is no backend's fault.
    fn stop(&mut self, end: End, env: &mut Env<'_>) {
        // Clients hang up at the last event, without waiting for the stream's end.
        if self.finish_if_closing(env) || self.end().is_some() {
            return;
        }
        self.drop_repeat(env);
        self.leave_line(env.now);
        if let Some(attempt) = self.take_attempt(ExchangeState::NeedsBackend) {
            if attempt.assignment.has_stalled(env.now) {
                self.blame.lost_by(&attempt.assignment.backend, env);
            }
            self.meter.cut_attempt(attempt.usage, attempt.output_so_far(env.now));
            env.router.drop_attempt(*attempt.assignment, Dropped::ClientLeft, env.now);
        }
        self.blame.conclude(&self.query, env);
        self.state = ExchangeState::Ended(end);
    }

    /// Gives the place that the last attempt has freed to a request that waits.
    pub(crate) fn hand_on_place(&self, env: &mut Env<'_>) {
        if let Some(attempt) = self.report.attempts.last() {
            env.router.serve_waiters(Some(&attempt.backend.replica.backend), env.now, env.rng);
        }
    }

    /// The client has had all that it will get. Learns from the reply, and counts the request.
    pub(crate) fn finish(&mut self, outcome: Outcome, env: &mut Env<'_>) {
        self.on_client_left(env);
        if let Some(lesson) = self.lesson.take() {
            self.report.cache_check = lesson.learn(&env.router.history);
        }
        if let Some(turn) = self.turn.take() {
            env.router.end_turn(turn, env.now);
        }
        self.hand_on_place(env);
        if self.query.request.work != Work::Opaque && !self.report.attempts.is_empty() {
            env.router.history.record_completion(match outcome {
                Outcome::Ok => Completion::Served {
                    total: env.now - self.report.arrived,
                    over_budget: self.report.is_over_budget(env.now),
                },
                _ => Completion::Failed,
            });
        }
    }

    /// Tells the exchange the hash of the request's body, by which it is known when it comes again.
    pub(crate) fn identify(&mut self, fingerprint: impl FnOnce() -> Option<u64>, env: &Env<'_>) {
        self.blame.identify(fingerprint);
        if self.report.attempts.is_empty() && self.blame.kills_engines(&self.query, env) {
            self.state = ExchangeState::Ended(End::Failed(ExchangeError::KillsEngines));
        }
    }

    /// The body was dropped to free memory, so no further attempt can be made.
    pub(crate) fn on_body_dropped(&mut self) {
        self.retries.stop();
    }

    /// Whether the attempt under way must not use a pooled connection, which may just have died.
    pub(crate) fn needs_fresh_connection(&self) -> bool {
        self.retries.needs_fresh_connection()
    }

    fn begin_attempt(&mut self, assignment: Box<Assignment>, now: Instant) -> Action {
        let tried = &mut self.query.tried;
        tried.is_retry = true;
        tried.used_last_resort |= assignment.backend.last_resort;
        self.meter.begin_attempt(self.query.settings.prices.of(&self.query.pool.name));
        self.report.note_attempt(AttemptRecord::new(&assignment, now));
        self.state = ExchangeState::Attempting(Attempt::new(assignment, &self.query, now));
        Action::Send
    }

    fn refuse(&mut self, refusal: Refusal, env: &Env<'_>) {
        self.report.note_refusal(&refusal);
        // After a failed attempt, that failure says more than "no other backend".
        let error = self
            .error
            .take()
            .map(|kept| kept.error)
            .filter(|error| error.says_more_than_refusal(&refusal));
        let error = error.unwrap_or(ExchangeError::Refused(refusal));
        self.give_up(error, env);
    }

    fn give_up(&mut self, error: ExchangeError, env: &Env<'_>) {
        let is_the_requests = self.blame.conclude(&self.query, env);
        self.report.is_hopeless = is_the_requests && error.backends_answer().is_some();
        // What all of a fallback's backends refuse may still suit another model.
        let was_fallback = self.query.tried.is_fallback;
        let suits_another = !self.report.is_hopeless || was_fallback;
        let may_fall_back = self.delivered == Delivered::Nothing && suits_another;
        let seemed_too_long =
            self.report.attempts.last().is_some_and(|it| it.backend.context_too_small);
        let fallen_back = match may_fall_back && self.retries.has_body() {
            true => self.fallbacks.next(error, seemed_too_long, &mut self.query),
            false => Err(error),
        };
        self.report.is_hopeless &=
            fallen_back.is_err() && self.query.tried.is_fallback == was_fallback;
        match fallen_back {
            Ok(()) => self.begin_again(),
            Err(error) => self.state = ExchangeState::Ended(End::Failed(error)),
        }
    }

    /// On another model, which owes nothing to what happened on the last.
    fn begin_again(&mut self) {
        let BackendQuery { request, pool, settings, .. } = &self.query;
        self.report.budget = LatencyBudget::of(request, &pool.name, settings);
        let route = self.retries.route();
        (self.retries, self.blame) = (Retries::new(route), Blame::new(route));
        (self.state, self.turn, self.error) = (ExchangeState::Arrived, None, None);
    }

    /// A reply whose finish reason has come is whole, whatever becomes of its last framing.
    fn finish_if_closing(&mut self, env: &mut Env<'_>) -> bool {
        let ExchangeState::Attempting(attempt) = &self.state else { return false };
        let Some((usage, generated)) = attempt.finished_reply() else { return false };
        self.on_reply(usage, generated, env);
        true
    }

    fn take_attempt(&mut self, next: ExchangeState) -> Option<Attempt> {
        match std::mem::replace(&mut self.state, next) {
            ExchangeState::Attempting(attempt) => Some(attempt),
            other => {
                self.state = other;
                None
            }
        }
    }

    fn take_repeat(&mut self) -> Option<Box<Assignment>> {
        match std::mem::replace(&mut self.state, ExchangeState::NeedsBackend) {
            ExchangeState::Repeating(assignment) => Some(assignment),
            other => {
                self.state = other;
                None
            }
        }
    }

    fn drop_repeat(&mut self, env: &Env<'_>) {
        if let Some(assignment) = self.take_repeat() {
            env.router.drop_attempt(*assignment, Dropped::Failed, env.now);
        }
    }

    fn is_repeating(&self) -> bool {
        matches!(self.state, ExchangeState::Repeating(_))
    }
}
