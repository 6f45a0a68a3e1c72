//! Why a request got no reply, and what its client is told.

use std::sync::Arc;

use super::failure::{FailedAnswer, Failure, FailureKind};
use crate::api::{EngineError, Problem};
use crate::model::{Millis, Outcome};
use crate::routing::Refusal;

/// What `Retry-After` says when nothing better is known. A few probes of a backend that is out, and
/// the time for which a 429 counts.
const RETRY_WHEN_DOWN: Millis = Millis::seconds(2.0);
const RETRY_WHEN_BUSY: Millis = Millis::seconds(1.0);

#[derive(Debug)]
pub(crate) enum ExchangeError {
    Refused(Refusal),
    Attempt {
        backend: Arc<str>,
        failure: Failure,
    },
    KillsEngines,
    /// Its client has lost the right to it.
    Forbidden(Problem),
}

impl ExchangeError {
    /// That a later backend is down too does not explain why the first one failed. Nor does a later
    /// failure outweigh a refusal by a backend that `serves_others`.
    pub(super) fn says_more_than(&self, later: &Failure, serves_others: bool) -> bool {
        let Self::Attempt { failure, .. } = self else { return false };
        match (failure.kind(), later.kind()) {
            (FailureKind::Stale | FailureKind::Gateways, _) => false,
            (_, FailureKind::Unreachable) => true,
            _ if matches!(later, Failure::Untranslatable(_)) => true,
            (FailureKind::Refused, _) => serves_others,
            _ => false,
        }
    }

    /// Whether it is the better answer when no further attempt can be made. A request that needs
    /// its own route is not at fault if the backends that have it are only busy.
    pub(super) fn says_more_than_refusal(&self, refusal: &Refusal) -> bool {
        let is_untranslatable =
            matches!(self, Self::Attempt { failure: Failure::Untranslatable(_), .. });
        match refusal {
            Refusal::NotAwake { .. } => false,
            Refusal::NoBackend | Refusal::RouteNotServed => true,
            _ => !is_untranslatable,
        }
    }

    /// What the backend said, in an error reply or inside another.
    pub(super) fn backends_words(&self) -> Option<&EngineError> {
        match self {
            Self::Attempt { failure: Failure::Answered(answer), .. } => Some(&answer.error),
            _ => None,
        }
    }

    /// The backend's own error reply, if that is what the client should get.
    pub(super) fn backends_answer(&self) -> Option<&FailedAnswer> {
        match self {
            Self::Attempt { failure: Failure::Answered(answer), .. } => {
                Some(answer).filter(|answer| answer.reply.is_some())
            }
            _ => None,
        }
    }

    pub(super) fn problem(&self, model: &str) -> Problem {
        match self {
            Self::Refused(refusal) => refused(refusal, model),
            Self::Attempt { backend, failure } => failed(backend, failure),
            Self::Forbidden(problem) => problem.clone(),
            Self::KillsEngines => Problem::new(
                400,
                "request_kills_engines",
                "engines died one after another as they read this request, so it is refused for now",
            ),
        }
    }

    pub(crate) fn outcome(&self) -> Outcome {
        match self {
            Self::Refused(Refusal::NoBackend | Refusal::NotAwake { .. }) => Outcome::NoBackend,
            Self::Refused(
                Refusal::RouteNotServed | Refusal::PaidNotAllowed | Refusal::NothingToWake,
            )
            | Self::KillsEngines => Outcome::ClientError,
            Self::Refused(_) => Outcome::Shed,
            Self::Forbidden(_) => Outcome::ClientError,
            Self::Attempt { failure, .. } => match (failure, failure.status()) {
                (Failure::Unreachable(_) | Failure::Shortage(_), _) => Outcome::NoBackend,
                (Failure::NoMemoryForReply, _) => Outcome::Shed,
                (Failure::TimedOut(_), _) => Outcome::Timeout,
                (Failure::Unsendable(problem) | Failure::Untranslatable(problem), _) => {
                    Outcome::of_status(problem.status)
                }
                (_, Some(status @ 400..500)) => Outcome::of_status(status),
                _ => Outcome::Failed,
            },
        }
    }

    /// For the access log. A 4xx message can quote the request, so it has only its code.
    pub(super) fn cause(&self, model: &str) -> String {
        match (self, self.problem(model)) {
            (Self::Attempt { backend, failure }, _) => format!("{backend}: {}", failure.describe()),
            (_, problem) => problem.cause(),
        }
    }
}

fn refused(refusal: &Refusal, model: &str) -> Problem {
    match *refusal {
        Refusal::NoBackend if model == crate::routing::OTHER => {
            Problem::unavailable("no backend can take requests", RETRY_WHEN_DOWN)
        }
        Refusal::NoBackend => Problem::unavailable(
            format!("no backend of `{model}` can take requests"),
            RETRY_WHEN_DOWN,
        ),
        Refusal::NotAwake { ref cause, retry_after } => Problem::unavailable(
            format!("`{model}` is not awake: {cause}"),
            retry_after.max(RETRY_WHEN_DOWN),
        ),
        Refusal::RouteNotServed => {
            let message = format!("no engine that has `{model}` serves this route");
            Problem::new(404, "route_not_served", message)
        }
        Refusal::NothingToWake => Problem::new(
            404,
            "engines_rest",
            "the engines rest, and only a request that runs a model wakes one",
        ),
        Refusal::PaidNotAllowed => {
            let message =
                format!("`{model}` is on paid backends, and this client has no allow_paid");
            Problem::new(403, "paid_not_allowed", message)
        }
        Refusal::AtRateLimit => Problem::unavailable(
            format!("overloaded: the backends of `{model}` are at their requests_per_minute"),
            Millis::seconds(60.0),
        ),
        Refusal::Shed { predicted: Millis(predicted), retry_after } => {
            let message = format!(
                "overloaded: the request would miss its latency budget (predicted {predicted:.0} ms, \
                 before its wait and the recent errors of predictions are added)"
            );
            Problem::unavailable(message, retry_after)
        }
        Refusal::QueueFull { predicted } => {
            Problem::unavailable("overloaded: the gateway's queue is full", predicted)
        }
        Refusal::QueueTimeout { waited } => {
            let seconds = waited.as_seconds();
            Problem::unavailable(
                format!("overloaded: no backend had room within {seconds:.1} s"),
                waited,
            )
        }
    }
}

fn failed(backend: &str, failure: &Failure) -> Problem {
    let with_cause = |cause: &str| format!("backend `{backend}` failed: {cause}");
    match failure {
        Failure::Unsendable(problem) | Failure::Untranslatable(problem) => problem.clone(),
        Failure::Unreachable(cause) => Problem::unavailable(
            format!("no backend can be reached; `{backend}`: {cause}"),
            RETRY_WHEN_DOWN,
        ),
        Failure::Shortage(cause) => Problem::unavailable(
            format!("the gateway could not send the request: {cause}"),
            RETRY_WHEN_BUSY,
        ),
        Failure::NoMemoryForReply => Problem::unavailable(failure.describe(), RETRY_WHEN_BUSY),
        Failure::TimedOut(_) => {
            Problem::new(504, "backend_timeout", with_cause(&failure.describe()))
        }
        Failure::Answered(FailedAnswer { error, .. }) => match error.status {
            Some(429 | 503) => Problem::unavailable(with_cause(&error.message), RETRY_WHEN_BUSY),
            Some(status @ 400..500) => Problem::new(status, "backend_rejected", &error.message),
            _ => Problem::new(502, "backend_failed", with_cause(&error.message)),
        },
        Failure::StaleConnection | Failure::Broken(_) => {
            Problem::new(502, "backend_failed", with_cause(&failure.describe()))
        }
    }
}
