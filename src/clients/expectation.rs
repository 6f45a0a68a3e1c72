//! What a request is expected to take, before any engine has counted it.

use crate::api::{BatchInput, Scan};
use crate::model::{Bill, PromptSize, Tokens};

/// What a quota sets aside for a reply with no limit, and for a stored context.
const LONG_TEXT: u64 = 16_384;

/// What a request will have an engine do.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Expectation {
    /// It runs no model.
    #[default]
    Nothing,
    /// It may run one, which only its reply can tell.
    Unknown,
    Work {
        prompt: PromptSize,
        /// How many it asks for.
        replies: u64,
        /// Of each.
        longest_reply: Option<u64>,
        /// The work goes on unseen, after the request has ended.
        is_background: bool,
    },
}

impl Expectation {
    /// `cap` is the most that the gateway lets one reply ask for.
    pub(crate) fn of(scan: &Scan, prompt: PromptSize, cap: Option<u64>) -> Self {
        let longest_reply = scan.sure_limit.map(|asked| cap.map_or(asked, |cap| asked.min(cap)));
        Self::Work {
            prompt,
            replies: scan.replies(),
            longest_reply,
            is_background: scan.is_background,
        }
    }

    /// A batch whose input is not known may take anything.
    pub(crate) fn of_batch(input: Option<&BatchInput>) -> Self {
        let prompt = input.map(|it| it.prompts).unwrap_or_default();
        Self::Work {
            prompt,
            replies: 1,
            longest_reply: input.map(|it| it.output),
            is_background: true,
        }
    }

    pub(crate) fn of_prompt(prompt: PromptSize) -> Self {
        Self::Work { prompt, replies: 0, longest_reply: None, is_background: false }
    }

    /// The most that it is likely to take. A prompt's size is an estimate, so it counts twice.
    pub(crate) fn at_most(self) -> Option<Bill> {
        let (prompt, output) = match self {
            Self::Nothing => return None,
            Self::Unknown => (LONG_TEXT, LONG_TEXT),
            Self::Work { prompt, replies, longest_reply, .. } => (
                prompt
                    .likely
                    .saturating_mul(2)
                    .saturating_add(LONG_TEXT * u64::from(prompt.is_partial)),
                longest_reply.unwrap_or(LONG_TEXT).saturating_mul(replies),
            ),
        };
        Some(Bill { prompt, output, ..Bill::default() })
    }

    pub(super) fn prompt(self) -> Tokens {
        match self {
            Self::Work { prompt, .. } => prompt.likely.into(),
            _ => Tokens::ZERO,
        }
    }

    /// An estimate of the output, kept to what was asked for.
    pub(super) fn bounded(self, output: Tokens) -> Tokens {
        match self {
            Self::Work { replies: 0, .. } | Self::Nothing | Self::Unknown => Tokens::ZERO,
            Self::Work { replies, longest_reply, .. } => {
                longest_reply.map_or(output, |each| output.min(each.saturating_mul(replies).into()))
            }
        }
    }
}
