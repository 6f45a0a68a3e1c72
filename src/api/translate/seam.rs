//! Makes a second engine's events read as the rest of the first one's.

use super::BadReply;
use super::restart::{Judgement, RestartCheck};
use crate::api::events::Reading;
use crate::api::neutral::{ReplyCounts, ReplyEvent, Voice};
use crate::model::Tokens;

/// Between the reasoning that was cut and the new.
const BLANK_LINE: &str = "\n\n";
/// Text that may be a restart is withheld for at most this many events.
const MOST_SUSPECT: usize = 256;

/// What the client has of a reply, when another engine takes it over.
pub(crate) struct ReplySoFar<'a> {
    /// The payloads of its events, up to the first that had words.
    pub(in crate::api) opening: &'a [Vec<u8>],
    /// All of its words, which are one part.
    pub(in crate::api) words: &'a str,
    pub(in crate::api) next_sequence_number: u64,
    pub(in crate::api) seam: Seam,
}

pub(in crate::api) struct Seam {
    kind: SeamKind,
    /// The second engine has output. Its first joins the open part, if that is of the same kind.
    has_output: bool,
}

enum SeamKind {
    /// The second engine goes on with the text.
    InText(Box<InText>),
    /// It answers the request anew.
    AfterReasoning,
}

struct InText {
    /// Whitespace that the client has and the new engine was not given, so it may come again.
    overlap: String,
    earlier_tokens: u64,
    /// The output limit was spent: the continuation serves only to end the reply properly.
    is_muted: bool,
    /// Until the continuation is known not to start again.
    check: Option<RestartCheck>,
    suspect: Vec<String>,
    /// As the new engine gave them.
    counts: ReplyCounts,
}

impl Seam {
    pub(in crate::api) fn after_reasoning() -> Self {
        Self { kind: SeamKind::AfterReasoning, has_output: false }
    }

    /// `by_template` says that `text` reaches the model through a chat template.
    pub(in crate::api) fn in_text(text: &str, spent: OutputSoFar, by_template: bool) -> Self {
        let overlap = if by_template { &text[text.trim_end().len()..] } else { "" };
        let seam = InText {
            overlap: overlap.into(),
            earlier_tokens: spent.tokens,
            is_muted: spent.is_all,
            check: (by_template && !spent.is_all).then(|| RestartCheck::new(text)),
            suspect: Vec::new(),
            counts: ReplyCounts::default(),
        };
        Self { kind: SeamKind::InText(Box::new(seam)), has_output: false }
    }

    /// The events that the client's reply gets for those of one of the new engine's.
    pub(super) fn join<'a>(
        &mut self,
        mut reading: Reading<'a>,
    ) -> Result<Vec<ReplyEvent<'a>>, BadReply> {
        let mut events = reading.take_events();
        if let SeamKind::InText(seam) = &mut self.kind {
            seam.hold_if_suspect(&reading, &mut events)?;
        }
        events.retain_mut(|event| self.mend(event));
        Ok(events)
    }

    /// Returns whether the event is kept.
    fn mend(&mut self, event: &mut ReplyEvent<'_>) -> bool {
        match (&mut self.kind, &mut *event) {
            (_, ReplyEvent::NewPart { .. }) => return self.has_output,
            (SeamKind::InText(seam), ReplyEvent::Counts(counts)) => *counts = seam.recount(*counts),
            (SeamKind::InText(seam), ReplyEvent::Words(..) | ReplyEvent::Call(_))
                if seam.is_muted =>
            {
                return false;
            }
            (SeamKind::InText(seam), ReplyEvent::Words(Voice::Text, text)) => {
                seam.mend(text.to_mut())
            }
            (SeamKind::AfterReasoning, ReplyEvent::Words(voice, text))
                if voice.is_reasoning() && !self.has_output =>
            {
                text.to_mut().insert_str(0, BLANK_LINE)
            }
            _ => {}
        }
        self.has_output |= matches!(event, ReplyEvent::Words(..) | ReplyEvent::Call(_));
        true
    }
}

/// The output that the client has, against the request's limit.
#[derive(Clone, Copy, Default)]
pub(in crate::api) struct OutputSoFar {
    pub(in crate::api) tokens: u64,
    pub(in crate::api) is_all: bool,
}

impl InText {
    /// Holds the first text for as long as it may be the reply's opening again.
    fn hold_if_suspect(
        &mut self,
        reading: &Reading<'_>,
        events: &mut Vec<ReplyEvent<'_>>,
    ) -> Result<(), BadReply> {
        let Some(check) = &mut self.check else { return Ok(()) };
        match check.judge(reading) {
            Judgement::Restarts => return Err(BadReply::Restarted),
            Judgement::Undecided if self.suspect.len() < MOST_SUSPECT => {
                self.suspect.extend((!reading.text.is_empty()).then(|| reading.text.to_string()));
                events.retain(|event| !matches!(event, ReplyEvent::Words(..)));
            }
            _ => {
                self.check = None;
                let withheld =
                    self.suspect.drain(..).map(|it| ReplyEvent::Words(Voice::Text, it.into()));
                events.splice(..0, withheld);
            }
        }
        Ok(())
    }

    fn mend(&mut self, text: &mut String) {
        let same = self.overlap.chars().zip(text.chars()).take_while(|(a, b)| a == b);
        let repeated: usize = same.map(|(c, _)| c.len_utf8()).sum();
        text.drain(..repeated);
        if repeated < self.overlap.len() {
            // The words are apart already, if by other whitespace than this engine's.
            text.drain(..text.len() - text.trim_start_matches(' ').len());
        }
        self.overlap.drain(..if text.is_empty() { repeated } else { self.overlap.len() });
    }

    /// The new engine counted the earlier text as prompt.
    fn recount(&mut self, new: ReplyCounts) -> ReplyCounts {
        self.counts = self.counts.updated(new);
        let (mut counts, earlier) = (self.counts, self.earlier_tokens);
        let usage = &mut counts.usage;
        if usage.prompt_tokens.or(usage.output_tokens).is_some() {
            let output = usage.output_tokens.filter(|_| !self.is_muted).map_or(0, Tokens::whole);
            usage.output_tokens = Some(earlier.saturating_add(output).into());
        }
        if let Some(prompt) = &mut usage.prompt_tokens {
            *prompt = prompt.whole().saturating_sub(earlier).max(1).into();
            usage.cached_tokens = usage.cached_tokens.map(|cached| cached.min(*prompt));
        }
        counts
    }
}
