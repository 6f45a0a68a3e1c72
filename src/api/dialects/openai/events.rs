//! Reads a chat or a completion, or an event of one.

use std::time::Duration;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::api::events::{Delta, Reading, Text, UsageFields, json, nested, parsed};
use crate::api::neutral::{FieldParent, ReplyEvent, ReplyIdentity, Stop, Timings};
use crate::api::{EngineError, Json};
use crate::model::{Tokens, Usage};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Chunk<'a> {
    #[serde(borrow)]
    choices: Option<Vec<Choice<'a>>>,
    usage: Option<UsageFields>,
    /// These two are llama.cpp's.
    timings: Option<&'a RawValue>,
    prompt_progress: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Choice<'a> {
    index: Option<u32>,
    #[serde(borrow, alias = "message")]
    delta: Option<Delta<'a>>,
    text: Option<Text<'a>>,
    logprobs: Option<&'a RawValue>,
    finish_reason: Option<Text<'a>>,
    /// The stop sequence, as vLLM and SGLang name it.
    stop_reason: Option<&'a RawValue>,
    matched_stop: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct CountsInTimings {
    cache_n: Option<u64>,
    /// It leaves out what came from the cache.
    prompt_n: u64,
    predicted_n: u64,
}

pub(super) fn read<'a>(payload: &'a [u8], reading: &mut Reading<'a>) -> Option<()> {
    let chunk: Chunk<'_> = parsed(payload)?;
    if reading.is_for_own_dialect() {
        read_own_fields(Json::checked_body(payload), reading);
    }
    reading.usage_only = chunk.usage.is_some() && chunk.choices.as_ref().is_none_or(Vec::is_empty);
    match chunk.usage {
        Some(usage) => reading.count(usage.counts()),
        None => nested(chunk.timings).into_iter().for_each(|it| reading.count(counts_in(it))),
    }
    if chunk.timings.is_some() {
        let span = |ms: Json<'_>| Duration::try_from_secs_f64(ms.as_f64()? / 1e3).ok();
        reading.tell(|| {
            let [prompt, output] =
                json(chunk.timings).pick(["prompt_ms", "predicted_ms"]).map(span);
            ReplyEvent::Timings(Timings { prompt, output })
        });
    }
    reading.choices_listed = chunk.choices.as_ref().map(Vec::len);
    // A reply that is encoded anew has one choice.
    let most = if reading.is_decoding() { 1 } else { usize::MAX };
    chunk.choices.into_iter().flatten().take(most).for_each(|it| read_choice(it, reading));
    reading.is_progress =
        chunk.prompt_progress.is_some() && reading.output_bytes == 0 && reading.finished.is_empty();
    Some(())
}

fn read_choice<'a>(choice: Choice<'a>, reading: &mut Reading<'a>) {
    let index = choice.index.unwrap_or(0);
    reading.choices_seen = reading.choices_seen.max(index.saturating_add(1));
    if choice.logprobs.is_some() {
        reading.tell(|| ReplyEvent::Logprobs(json(choice.logprobs).get("content")));
    }
    reading.add(choice.delta.unwrap_or(Delta::of_text(choice.text, None)));
    let sequence = || json(choice.stop_reason.or(choice.matched_stop)).text();
    match choice.finish_reason.as_ref().map(|reason| &*reason.0) {
        None | Some("") => {}
        Some(reason @ ("abort" | "error")) => {
            reading.error = Some(EngineError::broken(format!("the reply ended with `{reason}`")));
        }
        Some(reason) => {
            reading.finished.push(index);
            reading.tell(|| {
                ReplyEvent::Finish(match reason {
                    "length" | "model_length" | "max_tokens" => Stop::Length,
                    "content_filter" => Stop::Filtered,
                    _ => sequence().map_or(Stop::Done, |it| Stop::Sequence(it.into())),
                })
            });
        }
    }
}

fn read_own_fields<'a>(chunk: Json<'a>, reading: &mut Reading<'a>) {
    let [id, created, model, choices] = chunk.pick(["id", "created", "model", "choices"]);
    reading.tell(|| {
        ReplyEvent::Start(ReplyIdentity { id, created, model, ..ReplyIdentity::default() })
    });
    let choice = choices.items().next().unwrap_or_default();
    // `timings` describe one engine's part alone.
    let known = ["id", "object", "created", "model", "choices", "usage", "timings"];
    reading.tell_asides(FieldParent::Event, chunk, &known);
    let known = ["index", "delta", "text", "logprobs", "finish_reason"];
    reading.tell_asides(FieldParent::Choice, choice, &known);
    let known = ["role", "content", "reasoning", "reasoning_content", "refusal", "tool_calls"];
    reading.tell_asides(FieldParent::Message, choice.get("delta"), &known);
}

fn counts_in(timings: CountsInTimings) -> Usage {
    let CountsInTimings { cache_n, prompt_n, predicted_n } = timings;
    Usage {
        prompt_tokens: cache_n.map(|cached| cached.saturating_add(prompt_n).into()),
        cached_tokens: cache_n.map(Tokens::from),
        output_tokens: Some(predicted_n).filter(|&tokens| tokens > 0).map(Tokens::from),
        load_ms: None,
    }
}
