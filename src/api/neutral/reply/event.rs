//! What a dialect's decoder makes of a reply, or of one event of a stream.

use std::borrow::Cow;
use std::time::Duration;

use crate::api::Json;
use crate::model::Usage;

pub(crate) enum ReplyEvent<'a> {
    /// It counts the first time only.
    Start(ReplyIdentity<'a>),
    /// The next output begins a part, even if it is of the same kind as the last.
    NewPart {
        id: Json<'a>,
    },
    Words(Voice, Cow<'a, str>),
    /// The signature of the reasoning so far, or its encrypted form.
    Seal(Cow<'a, str>),
    Call(Fragment<'a>),
    /// A list, for the next words.
    Logprobs(Json<'a>),
    /// A whole block or item that only its own dialect can say, such as a web search.
    Foreign {
        index: Option<u64>,
        part: Json<'a>,
    },
    /// A field that only its own dialect can say, for the next words.
    Aside {
        place: FieldParent,
        key: Json<'a>,
        value: Json<'a>,
    },
    /// What it leaves unset stays as it was.
    Counts(ReplyCounts),
    Timings(Timings),
    /// There is no more output. Counts may follow.
    Finish(Stop),
    End,
}

/// Each is null if the event does not have it.
#[derive(Default)]
pub(crate) struct ReplyIdentity<'a> {
    pub(crate) id: Json<'a>,
    pub(crate) created: Json<'a>,
    pub(crate) model: Json<'a>,
    /// The object that the dialect's last event repeats.
    pub(crate) object: Json<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Voice {
    Text,
    Refusal,
    Reasoning,
    /// Stands for reasoning that is not shown.
    Summary,
}

/// Part of a tool call. What it does not have is empty.
#[derive(Default)]
pub(crate) struct Fragment<'a> {
    /// Tells apart calls that are under way together. With none, it is of the latest call.
    pub(crate) index: Option<u64>,
    pub(crate) id: Cow<'a, str>,
    pub(crate) name: Cow<'a, str>,
    pub(crate) namespace: Cow<'a, str>,
    pub(crate) arguments: Cow<'a, str>,
    /// The arguments are free text, and not JSON.
    pub(crate) is_custom: bool,
    /// It is all of a call, which may have come in fragments before.
    pub(crate) is_repeat: bool,
}

/// The object of an event in which a field stands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FieldParent {
    Event,
    Choice,
    Message,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct ReplyCounts {
    pub(crate) usage: Usage,
    /// They are part of the output.
    pub(crate) reasoning_tokens: Option<u64>,
}

/// As the engine measured them.
#[derive(Clone, Copy, Default)]
pub(crate) struct Timings {
    pub(crate) prompt: Option<Duration>,
    pub(crate) output: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    /// The model ended its turn, with or without calls.
    Done,
    /// At this stop sequence.
    Sequence(String),
    Length,
    Filtered,
}

impl Voice {
    pub(crate) fn is_reasoning(self) -> bool {
        matches!(self, Self::Reasoning | Self::Summary)
    }
}

impl From<Usage> for ReplyCounts {
    fn from(usage: Usage) -> Self {
        Self { usage, reasoning_tokens: None }
    }
}

impl ReplyCounts {
    pub(crate) fn updated(self, new: Self) -> Self {
        Self {
            usage: self.usage.updated(new.usage),
            reasoning_tokens: new.reasoning_tokens.or(self.reasoning_tokens),
        }
    }
}
