//! OpenAI's chat, completions and embeddings, which other APIs are translated into.

mod messages;
pub(super) mod request;
pub(super) mod resume;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use self::resume::Extension;
use super::{Api, Dialect, Endpoint, Envelope, tgi};
use crate::api::allowance::OPENAI_HEADERS;
use crate::api::edit::ASK_FOR_USAGE;
use crate::api::events::{Counts, Delta, Reading, Text, nested, parsed};
use crate::api::frames::SSE_COMMENT;
use crate::api::neutral::{Fields, Request};
use crate::api::translate::{Destination, Source, Translated, Untranslatable};
use crate::api::{Choices, EngineError, Framing, Json, Problem};
use crate::config::ApiStyle;
use crate::engines::{ChatContinuation, Quirks};
use crate::model::{Tokens, Usage, Work};

pub(crate) const DONE: &str = "data: [DONE]\n\n";

pub(super) const DIALECT: Dialect = Dialect {
    path_prefix: None,
    envelope: Envelope {
        write: |problem| error(problem, error_type(problem.status)),
        fits: Value::is_object,
        quota_headers: OPENAI_HEADERS,
    },
    framing: Framing::Sse,
    read,
    marks_its_end: true,
    closing_events: |problem, _| format!("data: {}\n\n{DONE}", stream_error(problem)),
    has_blocks: false,
    filler: SSE_COMMENT,
    keys_ignore_case: false,
};

pub(super) const CHAT: Endpoint = Endpoint {
    label: "chat",
    paths: &["/v1/chat/completions", "/chat/completions"],
    upstream_path: Some("/v1/chat/completions"),
    prompt_keys: &["messages"],
    usage_on_request: true,
    choices: |asked, _| Choices { embedded_prompts: 0, ..asked },
    unlimited_by_default: true,
    is_universal: true,
    served_by: |_, _| true,
    continued_by: Some(continues_chat),
    translate,
    ..Endpoint::USUAL
};

pub(super) const COMPLETIONS: Endpoint = Endpoint {
    label: "completions",
    paths: &["/v1/completions"],
    prompt_keys: &["prompt"],
    choices: |asked, prompt| Choices { prompts: count_prompts(prompt), ..asked },
    usage_on_request: true,
    served_by: |_, _| true,
    continued_by: Some(|quirks, _| quirks.continues_completions),
    translate,
    ..Endpoint::USUAL
};

pub(super) const EMBEDDINGS: Endpoint = Endpoint {
    label: "embeddings",
    paths: &["/v1/embeddings"],
    work: Work::Encode,
    ..Endpoint::USUAL
};

/// Whether it goes on with a last assistant message unasked, and so in every API that it has.
pub(super) fn continues_any_api(quirks: &Quirks, style: ApiStyle) -> bool {
    quirks.chat_continuation == ChatContinuation::Always
        && !quirks.only_chat_and_completions
        && style == ApiStyle::OpenAi
}

pub(super) fn continues_chat(quirks: &Quirks, style: ApiStyle) -> bool {
    quirks.chat_continuation != ChatContinuation::Unknown || style == ApiStyle::TgiGenerate
}

/// A list that has a number in it is one prompt, of token ids.
fn count_prompts(prompt: Json<'_>) -> u32 {
    let is_prompt = |item: Json<'_>| item.is_string() || item.is_array() || item.is_object();
    let listed = prompt.items().try_fold(0, |count, item| is_prompt(item).then_some(count + 1));
    listed.unwrap_or(1).max(prompt.is_string().into())
}

/// Where a translated request goes.
pub(super) fn path(api: Api) -> &'static str {
    api.endpoint().paths.first().unwrap_or(&"/")
}

fn translate(
    api: Api,
    source: &Source<'_>,
    to: &Destination<'_>,
) -> Result<Option<Translated>, Untranslatable> {
    if to.style == ApiStyle::TgiGenerate {
        return for_tgi(api, source, to).map(Some);
    }
    let Some(resume) = to.resume else { return Ok(None) };
    let request = Json::checked_body(source.body);
    let mut extension = Extension { body: source.body, patch: source.edits.clone() };
    extension.ask_for_rest(api, request, resume, to.quirks())?;
    let [stream, options] = request.pick(["stream", "stream_options"]);
    let has_usage = options.get("include_usage").as_bool() == Some(true);
    let asked_usage = to.ask_usage && stream.as_bool() == Some(true) && !has_usage;
    if asked_usage {
        extension.patch.set(source.body, "stream_options", options, ASK_FOR_USAGE);
    }
    let body = extension.patch.applied_to(source.body);
    Ok(Some(Translated { asked_usage, ..Translated::new(path(api), body) }))
}

fn for_tgi(
    api: Api,
    source: &Source<'_>,
    to: &Destination<'_>,
) -> Result<Translated, Untranslatable> {
    let fields = Fields::of(source.body, false)?;
    if tgi::request::lacks("n", fields.get("n")) {
        return Err(Untranslatable::NotOnTgi("`n` above 1"));
    }
    let mut request = match api {
        Api::Chat => request::read(&fields)?,
        _ => Request { plain_prompt: Some(fields.get("prompt")), ..Request::default() },
    };
    request.sampling = request::read_sampling(&fields, tgi::request::options(), to);
    request.stream = fields.get("stream").as_bool() == Some(true);
    let wants_usage = fields.get("stream_options").get("include_usage").as_bool() == Some(true);
    tgi::request::send(request, wants_usage, source, to, None)
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event<'a> {
    #[serde(borrow)]
    choices: Option<Vec<ReplyChoice<'a>>>,
    usage: Option<Counts>,
    /// These two are llama.cpp's.
    timings: Option<&'a RawValue>,
    prompt_progress: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Timings {
    cache_n: Option<u64>,
    /// It leaves out what came from the cache.
    prompt_n: u64,
    predicted_n: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ReplyChoice<'a> {
    index: Option<u32>,
    #[serde(borrow, alias = "message")]
    delta: Option<Delta<'a>>,
    text: Option<Text<'a>>,
    finish_reason: Option<Text<'a>>,
}

fn read(payload: &[u8]) -> Option<Reading<'_>> {
    let event: Event<'_> = parsed(payload)?;
    let mut reading = Reading::with_usage(event.usage.as_ref());
    reading.usage_only = event.usage.is_some() && event.choices.as_ref().is_none_or(Vec::is_empty);
    if let Some(timings) = nested::<Timings>(event.timings).filter(|_| event.usage.is_none()) {
        reading.usage = Usage {
            prompt_tokens: timings
                .cache_n
                .map(|cached| cached.saturating_add(timings.prompt_n).into()),
            cached_tokens: timings.cache_n.map(Tokens::from),
            output_tokens: Some(timings.predicted_n).filter(|&tokens| tokens > 0).map(Tokens::from),
            load_ms: None,
        };
    }
    reading.choices_listed = event.choices.as_ref().map(Vec::len);
    for choice in event.choices.into_iter().flatten() {
        let index = choice.index.unwrap_or(0);
        reading.choices_seen = reading.choices_seen.max(index.saturating_add(1));
        reading.add(choice.delta.unwrap_or(Delta::of_text(choice.text, None)));
        match choice.finish_reason.as_ref().map(|reason| &*reason.0) {
            None | Some("") => {}
            Some(reason @ ("abort" | "error")) => {
                reading.error =
                    Some(EngineError::broken(format!("the reply ended with `{reason}`")));
            }
            Some(_) => reading.finished.push(index),
        }
    }
    reading.is_progress =
        event.prompt_progress.is_some() && reading.output_bytes == 0 && reading.finished.is_empty();
    Some(reading)
}

/// Whether a whole reply says of a choice that it has no finish reason.
pub(crate) fn has_unfinished_choice(reply: &[u8]) -> bool {
    let choices = Json::parse(reply).unwrap_or_default().get("choices");
    let mut fields = choices.items().flat_map(Json::members);
    fields.any(|(key, value)| key.is("finish_reason") && value.is_null())
}

/// What is left of a usage event that the client did not ask for. Asked for usage, llama.cpp moves
/// its `timings` there.
pub(crate) fn timings_without_usage(api: Api, payload: &[u8]) -> Option<String> {
    memchr::memmem::find(payload, br#""timings""#)?;
    let mut event: serde_json::Map<String, Value> = serde_json::from_slice(payload).ok()?;
    event.shift_remove("usage");
    // Such a client may count on every event having a choice.
    let (key, nothing) = if api == Api::Chat { ("delta", json!({})) } else { ("text", json!("")) };
    event.insert("choices".into(), json!([{"index": 0, key: nothing, "finish_reason": null}]));
    Some(Value::Object(event).to_string())
}

pub(super) fn stream_error(problem: &Problem) -> Value {
    error(problem, "dio_stream_error")
}

fn error(problem: &Problem, kind: &str) -> Value {
    json!({"error": {"message": problem.message, "type": kind, "code": problem.code}})
}

fn error_type(status: u16) -> &'static str {
    match status {
        401 => "dio_unauthorized",
        429 => "rate_limit_error",
        400..500 => "invalid_request_error",
        503 => "dio_admission_rejected",
        _ => "server_error",
    }
}
