//! The form of a stream's usual event. Nearly all of its events differ only in their words, so they
//! need not be parsed.

use std::borrow::Cow;

use memchr::memmem;

use crate::api::events::Reading;
use crate::api::neutral::Voice;
use crate::model::Usage;

/// A longer event has more to say than its words.
const LONGEST_EVENT: usize = 1024;
/// Some engines number or date every event. After so many misses in a row, few are learned from.
const MOST_MISSES: u32 = 4;

#[derive(Default)]
pub(super) struct EventPattern {
    usual: Option<Usual>,
    misses: u32,
}

struct Usual {
    /// The event around its words, with their quotes.
    before: Box<[u8]>,
    after: Box<[u8]>,
    voice: Voice,
    choices_seen: u32,
    incomplete: Option<bool>,
}

impl EventPattern {
    /// `None` unless `event` is the usual one, with other words that have no escape.
    pub(super) fn read<'a>(&mut self, event: &'a [u8]) -> Option<Reading<'a>> {
        let usual = self.usual.as_ref()?;
        let words = event.strip_prefix(&*usual.before)?.strip_suffix(&*usual.after)?;
        if words.is_empty() || words.iter().any(|byte| matches!(byte, b'"' | b'\\' | ..b' ')) {
            return None;
        }
        let mut reading = Reading::default();
        reading.say(usual.voice, str::from_utf8(words).ok()?.into());
        (reading.choices_seen, reading.incomplete) = (usual.choices_seen, usual.incomplete);
        self.misses = 0;
        Some(reading)
    }

    /// `reading` is what a parser has made of `event`.
    pub(super) fn learn(&mut self, event: &[u8], reading: &Reading<'_>) {
        self.misses = self.misses.saturating_add(1);
        if (self.misses < MOST_MISSES || self.misses.is_power_of_two())
            && let Some(usual) = Usual::of(event, reading)
        {
            self.usual = Some(usual);
        }
    }
}

impl Usual {
    fn of(event: &[u8], reading: &Reading<'_>) -> Option<Self> {
        let (voice, words) = match (&reading.text, &reading.reasoning) {
            (Cow::Borrowed(words), other) if other.is_empty() => (Voice::Text, *words),
            (other, Cow::Borrowed(words)) if other.is_empty() => (Voice::Reasoning, *words),
            _ => return None,
        };
        let says_more = reading.output_bytes != words.len()
            || reading.usage != Usage::default()
            || !reading.finished.is_empty()
            || reading.last
            || reading.boundary.is_some()
            || reading.sequence_number.is_some()
            || reading.response_id.is_some()
            || reading.error.is_some();
        if says_more || event.len() > LONGEST_EVENT {
            return None;
        }
        let start = event.element_offset(words.as_bytes().first()?)?;
        let (before, after) = (&event[..start], event.get(start + words.len()..)?);
        // Some engines give the words under two names, of which the longer counts.
        let quoted = event.get(start.checked_sub(1)?..=start + words.len())?;
        let is_repeated = [before, after].iter().any(|it| memmem::find(it, quoted).is_some());
        (!is_repeated).then(|| Self {
            before: before.into(),
            after: after.into(),
            voice,
            choices_seen: reading.choices_seen,
            incomplete: reading.incomplete,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::api::Api;
    use crate::api::events::read_event;

    const FORMS: [(Api, &str); 4] = [
        (Api::Chat, r#"{"id":"a","choices":[{"index":1,"delta":{"content":"WORDS"}}]}"#),
        (Api::Chat, r#"{"choices":[{"delta":{"reasoning":"WORDS"},"finish_reason":null}]}"#),
        (Api::Messages, r#"{"type":"content_block_delta","delta":{"text":"WORDS"}}"#),
        (Api::OllamaChat, r#"{"message":{"content":"WORDS"},"done":false}"#),
    ];

    fn learned_from(api: Api, event: &str) -> EventPattern {
        let mut pattern = EventPattern::default();
        pattern.learn(event.as_bytes(), &read_event(api, event.as_bytes()).unwrap());
        pattern
    }

    #[test]
    fn an_event_that_says_more_than_its_words_is_no_pattern() {
        for event in [
            r#"{"choices":[{"delta":{"content":"x"},"finish_reason":"stop"}]}"#,
            r#"{"choices":[{"delta":{"content":"x"}}],"usage":{"completion_tokens":1}}"#,
            r#"{"choices":[{"delta":{"content":"x","tool_calls":[{}]}}]}"#,
            r#"{"choices":[{"delta":{"reasoning":"x","reasoning_content":"x"}}]}"#,
            r#"{"choices":[{"delta":{"content":""}}]}"#,
        ] {
            assert!(learned_from(Api::Chat, event).usual.is_none(), "{event}");
        }
    }

    proptest! {
        #![proptest_config(crate::api::seeded(1000))]

        #[test]
        fn it_reads_what_the_parser_would(
            form in 0..FORMS.len(),
            words in r#"( a|é|error|\\n|\\|"|\n|\},\{|","x":"){0,3}"#,
        ) {
            let (api, form) = FORMS[form];
            let event = form.replace("WORDS", &words);
            let read = learned_from(api, &form.replace("WORDS", "Hi")).read(event.as_bytes());
            prop_assert_eq!(read.is_some(), !words.is_empty() && !words.contains(['"', '\\', '\n']));
            if let Some(read) = read {
                let said = |it: Reading<'_>| {
                    let words = [it.text, it.reasoning].map(String::from);
                    (words, it.output_bytes, it.choices_seen, it.incomplete, it.error.is_some())
                };
                prop_assert_eq!(said(read), said(read_event(api, event.as_bytes()).unwrap()));
            }
        }
    }
}
