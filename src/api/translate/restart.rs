//! Catches a continuation that starts the answer again, as some chat templates make it do.

use crate::api::events::Reading;

/// How much of the reply's opening must come again. About six tokens, few enough that a sampled
/// restart often still matches, and too many for most text to repeat by chance.
const OPENING_BYTES: usize = 24;
/// Only this much of the reply is searched for a repeat of its own opening.
const SEARCHED_BYTES: usize = 4096;

/// How a reasoning model opens a turn when the engine does not parse its thoughts out.
pub(in crate::api) const THINKING_TAG: &str = "<think";

/// How models like to open an answer. None of these can go on with a sentence.
const GREETINGS: [&str; 6] =
    ["Sure!", "Sure,", "Certainly!", "Certainly,", "Of course!", "Absolutely!"];

pub(super) struct RestartCheck {
    /// `None` if the reply repeats itself anyway, so that one more time would prove nothing.
    opening: Option<Vec<u8>>,
    is_in_sentence: bool,
    /// The continuation's text so far.
    said: String,
}

#[derive(Debug, PartialEq)]
pub(super) enum Judgement {
    Undecided,
    Continues,
    Restarts,
}

impl RestartCheck {
    pub(super) fn new(text_so_far: &str) -> Self {
        let text = text_so_far.trim().as_bytes();
        let text = &text[..text.len().min(SEARCHED_BYTES)];
        let opening = &text[..text.len().min(OPENING_BYTES)];
        let repeats_at = |at: usize| {
            text[at..].starts_with(opening)
                || (at <= text.len().div_ceil(2) && opening.starts_with(&text[at..]))
        };
        let is_telling = !opening.is_empty() && !(1..text.len()).any(repeats_at);
        let is_in_sentence = text_so_far.trim_end_matches(' ').ends_with(char::is_alphanumeric);
        Self { opening: is_telling.then(|| opening.into()), is_in_sentence, said: String::new() }
    }

    pub(super) fn judge(&mut self, reading: &Reading<'_>) -> Judgement {
        self.said.push_str(if self.said.is_empty() {
            reading.text.trim_start()
        } else {
            &reading.text
        });
        let said = self.said.as_bytes();
        let signs = || {
            let greetings = GREETINGS.into_iter().filter(|_| self.is_in_sentence);
            greetings.chain([THINKING_TAG]).map(str::as_bytes).chain(self.opening.as_deref())
        };
        // Only a reply with no reasoning is resumed, so reasoning opens a new turn.
        if !reading.reasoning.is_empty() || signs().any(|sign| said.starts_with(sign)) {
            return Judgement::Restarts;
        }
        let is_only_text = reading.output_bytes == reading.text.len();
        let goes_on = reading.finished.is_empty() && !reading.last;
        if is_only_text && goes_on && signs().any(|sign| sign.starts_with(said)) {
            Judgement::Undecided
        } else {
            Judgement::Continues
        }
    }
}
