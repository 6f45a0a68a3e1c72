//! One try at a request on one backend, and how long it may be silent.

use super::Delivered;
use super::failure::{Failure, Timeout};
use crate::model::{ByteCount, Generated, Instant, Millis, Tokens, Usage};
use crate::routing::{Assignment, BackendQuery};

/// How long to wait for usage and the closing event after the finish reason.
const CLOSING_PATIENCE: Millis = Millis::seconds(5.0);

/// What has come of a reply so far.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Progress {
    /// The text, reasoning and tool calls that this backend has generated.
    pub(crate) output: ByteCount,
    /// The same, or what was seen of it in a reply that flows on unread.
    pub(crate) generated: Generated,
    pub(crate) usage: Usage,
    pub(crate) delivered: Delivered,
    pub(crate) stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// There is no output yet.
    Awaiting,
    /// An event of a stream that has output has just come.
    Streaming,
    /// Bytes of a reply that the gateway does not read have just come.
    Flowing,
    /// Every choice has its finish reason.
    Closing,
}

pub(super) struct Attempt {
    /// Dropping it frees the backend's place.
    pub(super) assignment: Box<Assignment>,
    pub(super) sent_at: Instant,
    pub(super) deadline: Instant,
    /// When it was sent, or last had output.
    pub(super) heard_at: Instant,
    is_stream: bool,
    stage: Stage,
    output: ByteCount,
    pub(super) generated: Generated,
    pub(super) usage: Usage,
}

impl Attempt {
    pub(super) fn new(assignment: Box<Assignment>, query: &BackendQuery, now: Instant) -> Self {
        let (settings, is_stream) = (&query.settings, query.request.stream);
        let limit =
            if is_stream { settings.first_token_timeout } else { settings.request_timeout_s };
        let limit =
            Millis::from(limit).min(assignment.backend.trial_patience.unwrap_or(Millis::FOREVER));
        Self {
            assignment,
            sent_at: now,
            heard_at: now,
            deadline: now + limit,
            is_stream,
            stage: Stage::Awaiting,
            output: ByteCount::ZERO,
            generated: Generated::default(),
            usage: Usage::default(),
        }
    }

    /// Returns whether this is the attempt's first output.
    pub(super) fn progress(
        &mut self,
        progress: Progress,
        query: &BackendQuery,
        now: Instant,
    ) -> bool {
        let settings = &query.settings;
        self.assignment.progress(progress.output, now);
        (self.output, self.generated, self.usage) =
            (progress.output, progress.generated, progress.usage);
        let patience = match progress.stage {
            Stage::Awaiting => return false,
            Stage::Streaming if query.request.tools => settings.tool_stall_timeout.into(),
            Stage::Streaming => settings.stall_timeout.into(),
            Stage::Flowing => settings.request_timeout_s.into(),
            Stage::Closing => CLOSING_PATIENCE,
        };
        (self.deadline, self.heard_at) = (now + patience, now);
        let before = std::mem::replace(&mut self.stage, progress.stage);
        before == Stage::Awaiting && progress.stage != Stage::Flowing
    }

    pub(super) fn has_output(&self) -> bool {
        self.output > ByteCount::ZERO
    }

    pub(super) fn has_counts(&self) -> bool {
        self.generated.bytes > ByteCount::ZERO || self.usage.output_tokens.is_some()
    }

    /// A reply that is not streamed shows nothing, so it is taken to have kept the engine's pace.
    pub(super) fn output_so_far(&self, now: Instant) -> Tokens {
        match self.is_stream {
            true => self.generated.tokens(),
            false => self.generated.tokens().max(self.assignment.output_so_far(now)),
        }
    }

    /// The reply's counts, if only its last framing is missing.
    pub(super) fn finished_reply(&self) -> Option<(Usage, Generated)> {
        (self.stage == Stage::Closing).then_some((self.usage, self.generated))
    }

    pub(super) fn timeout(&self) -> Failure {
        Failure::TimedOut(match self.stage {
            Stage::Awaiting if self.is_stream => Timeout::BeforeFirstToken,
            Stage::Awaiting | Stage::Flowing => Timeout::BeforeReply,
            Stage::Streaming | Stage::Closing => Timeout::MidStream,
        })
    }
}
