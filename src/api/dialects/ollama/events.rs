//! Reads a line of a chat or a generation.

use std::time::Duration;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::api::Json;
use crate::api::events::{Delta, Reading, Text, nested, parsed};
use crate::api::neutral::{ReplyEvent, ReplyIdentity, Stop, Timings};
use crate::model::{Millis, Tokens, Usage};

/// A longer load, of about three hours, is taken for a wrong figure.
const LONGEST_LOAD_MS: f64 = 1e7;

#[derive(Default, Deserialize)]
#[serde(default)]
struct OllamaLine<'a> {
    #[serde(borrow)]
    message: Option<&'a RawValue>,
    response: Option<&'a RawValue>,
    thinking: Option<Text<'a>>,
    done: Option<bool>,
    prompt_eval_count: Option<u64>,
    eval_count: Option<u64>,
    load_duration: Option<f64>,
}

pub(super) fn read<'a>(payload: &'a [u8], reading: &mut Reading<'a>) -> Option<()> {
    let line: OllamaLine<'_> = parsed(payload)?;
    let [model, created, logprobs, reason, times @ ..] = match reading.is_decoding() {
        true => Json::checked_body(payload).pick([
            "model",
            "created_at",
            "logprobs",
            "done_reason",
            "prompt_eval_duration",
            "eval_duration",
        ]),
        false => Default::default(),
    };
    if reading.is_for_own_dialect() {
        reading.tell(|| {
            ReplyEvent::Start(ReplyIdentity { model, created, ..ReplyIdentity::default() })
        });
    }
    reading.tell(|| ReplyEvent::Logprobs(logprobs));
    reading.add(match (line.message, line.response) {
        (None, None) => Delta::default(),
        (None, text) => Delta::of_text(Some(nested(text)?), line.thinking),
        (message, _) => nested(message)?,
    });
    reading.count(Usage {
        prompt_tokens: line.prompt_eval_count.map(Tokens::from),
        output_tokens: line.eval_count.map(Tokens::from),
        cached_tokens: None,
        load_ms: line.load_duration.map(|nanos| Millis((nanos / 1e6).clamp(0.0, LONGEST_LOAD_MS))),
    });
    reading.incomplete = line.done.map(|done| !done);
    if line.done == Some(true) {
        let [prompt, output] = times.map(|nanos| nanos.as_u64().map(Duration::from_nanos));
        reading.tell(|| ReplyEvent::Timings(Timings { prompt, output }));
        reading.tell(|| {
            ReplyEvent::Finish(if reason.is("length") { Stop::Length } else { Stop::Done })
        });
        reading.end_reply();
    }
    Some(())
}
