//! The ways in which an attempt fails.

use bytes::Bytes;
use http::Response;

use crate::api::{EngineError, Problem};

#[derive(Debug)]
pub(crate) enum Failure {
    /// The gateway lacked something of its own, such as a file descriptor.
    Shortage(String),
    /// The reply must be buffered whole and there is no memory for it. Asking again would only make
    /// the engine do the work twice.
    NoMemoryForReply,
    /// The request cannot be put in the form that this backend needs.
    Unsendable(Problem),
    /// The backend lacks the request's route, and no translation can carry the request.
    Untranslatable(Problem),
    /// No connection was made, so the backend has seen nothing.
    Unreachable(String),
    /// A pooled connection turned out to be closed.
    StaleConnection,
    /// It said that it failed, or its stream ended unfinished.
    Answered(FailedAnswer),
    /// The connection broke, or what came was no reply.
    Broken(String),
    TimedOut(Timeout),
}

#[derive(Debug)]
pub(crate) struct FailedAnswer {
    pub(crate) error: EngineError,
    /// `None` if the error came inside a reply of status 200.
    pub(crate) reply: Option<Box<Response<Bytes>>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Timeout {
    BeforeFirstToken,
    MidStream,
    BeforeReply,
}

/// What a failure means, whatever its form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FailureKind {
    /// The backend had no part in it.
    Gateways,
    Unreachable,
    Stale,
    /// It has no room now.
    Busy,
    /// It has no such route or model.
    RouteMissing,
    /// It says that the request is wrong.
    Refused,
    /// It says that it failed.
    Failed,
    Broken,
    TimedOut,
}

impl Failure {
    pub(super) fn kind(&self) -> FailureKind {
        match self {
            Self::Shortage(_)
            | Self::NoMemoryForReply
            | Self::Unsendable(_)
            | Self::Untranslatable(_) => FailureKind::Gateways,
            Self::Unreachable(_) => FailureKind::Unreachable,
            Self::StaleConnection => FailureKind::Stale,
            Self::Broken(_) => FailureKind::Broken,
            Self::TimedOut(_) => FailureKind::TimedOut,
            Self::Answered(answer) => match answer.error.status {
                Some(429 | 503) => FailureKind::Busy,
                Some(404 | 405 | 501) => FailureKind::RouteMissing,
                Some(400..=499) => FailureKind::Refused,
                _ => FailureKind::Failed,
            },
        }
    }

    /// Whether the reply broke off, or failed after its header, as when an engine dies.
    pub(super) fn is_cut(&self) -> bool {
        matches!(self, Self::Broken(_) | Self::Answered(FailedAnswer { reply: None, .. }))
    }

    pub(crate) fn in_band(error: EngineError) -> Self {
        Self::Answered(FailedAnswer { error, reply: None })
    }

    /// The status that the backend's answer stands for.
    pub(super) fn status(&self) -> Option<u16> {
        match self {
            Self::Answered(answer) => answer.error.status,
            _ => None,
        }
    }

    /// Never an engine's own words, which may quote the prompt.
    pub(super) fn describe(&self) -> String {
        match self {
            Self::Answered(answer) => match &answer.reply {
                Some(reply) => format!("it answered {}", reply.status().as_u16()),
                None => "its stream failed or ended unfinished".into(),
            },
            Self::Unsendable(problem) | Self::Untranslatable(problem) => problem.code.into(),
            Self::NoMemoryForReply => "buffered_bytes_cap leaves no room for the reply".into(),
            Self::StaleConnection => "the connection closed".into(),
            Self::TimedOut(Timeout::BeforeFirstToken) => "it sent no first token in time".into(),
            Self::TimedOut(Timeout::MidStream) => "its stream stalled".into(),
            Self::TimedOut(Timeout::BeforeReply) => "it sent no reply in time".into(),
            Self::Shortage(cause) | Self::Unreachable(cause) | Self::Broken(cause) => cause.clone(),
        }
    }

    /// A metric label.
    pub(super) fn label(&self) -> &'static str {
        match self {
            _ if self.kind() == FailureKind::Busy => "busy",
            Self::Answered(FailedAnswer { reply: Some(_), .. }) | Self::Untranslatable(_) => {
                "status"
            }
            Self::Unreachable(_) | Self::Shortage(_) => "connect",
            Self::StaleConnection => "stale_connection",
            Self::TimedOut(_) => "timeout",
            _ => "broken",
        }
    }
}
