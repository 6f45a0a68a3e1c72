//! The text of a stream so far, from which another engine can go on.

use crate::api::events::Reading;
use crate::api::translate::THINKING_TAG;

/// About a million tokens, which is more than any context takes back.
const LONGEST: usize = 4 << 20;
/// Whitespace before a thinking tag is looked past for this long.
const TAG_WITHIN: usize = 16;

#[derive(Default)]
pub(super) struct Transcript {
    pub(super) text: String,
    events: u64,
}

impl Transcript {
    /// Returns false if no engine could go on after this event.
    pub(super) fn add(&mut self, reading: &Reading<'_>) -> bool {
        if reading.output_bytes == 0 {
            return true;
        }
        let is_early = self.text.len() < TAG_WITHIN;
        self.text.push_str(&reading.text);
        self.events += 1;
        let opens_thinking = is_early && self.text.trim_start().starts_with(THINKING_TAG);
        reading.output_bytes == reading.text.len() && !opens_thinking && self.text.len() <= LONGEST
    }

    /// Most engines send one token an event; `estimate` gives the count from the text's size, for
    /// those that pack several.
    pub(super) fn tokens(&self, estimate: impl Fn(usize) -> u64) -> u64 {
        let by_size = estimate(self.text.len());
        if by_size > 2 * self.events { by_size } else { self.events }
    }
}
