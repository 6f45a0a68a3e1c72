//! OpenAI's chat, completions and embeddings, which other APIs are translated into.

mod events;
mod messages;
mod reply;
pub(super) mod request;
pub(super) mod resume;

use serde_json::{Value, json};

use self::resume::Extension;
use super::{Api, Dialect, Endpoint, Envelope, tgi};
use crate::api::allowance::OPENAI_HEADERS;
use crate::api::frames::SSE_COMMENT;
use crate::api::neutral::{NeutralRequest, RequestFields, Wording};
use crate::api::repair::ConversationCodec;
use crate::api::translate::{Destination, SourceRequest, Translated, Untranslatable};
use crate::api::{Choices, Framing, Json, Problem};
use crate::config::ApiStyle;
use crate::engines::{ChatContinuation, Quirks};
use crate::model::Work;

/// The `stream_options` that make a stream report its usage.
pub(in crate::api) const ASK_FOR_USAGE: &str = r#"{"include_usage":true}"#;

pub(crate) const DONE: &str = "data: [DONE]\n\n";

pub(super) const DIALECT: Dialect = Dialect {
    path_prefix: None,
    envelope: Envelope {
        write: |problem| error(problem, error_type(problem.status)),
        fits: Value::is_object,
        quota_headers: OPENAI_HEADERS,
    },
    framing: Framing::Sse,
    read: events::read,
    encoder: reply::encoder,
    marks_its_end: true,
    closing_events: |problem, _| format!("data: {}\n\n{DONE}", stream_error(problem)),
    has_blocks: false,
    filler: SSE_COMMENT,
    filler_event: None,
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
    codec,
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
    codec,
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

fn codec(to: &Destination<'_>) -> Option<&'static ConversationCodec> {
    (to.style == ApiStyle::OpenAi).then_some(&request::CODEC)
}

fn translate(
    api: Api,
    source: &SourceRequest<'_>,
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
    source: &SourceRequest<'_>,
    to: &Destination<'_>,
) -> Result<Translated, Untranslatable> {
    let fields = RequestFields::of(source.request(), false)?;
    if tgi::request::lacks("n", fields.get("n")) {
        return Err(Untranslatable::NotOnTgi("`n` above 1"));
    }
    let mut request = match api {
        Api::Chat => request::read(&fields)?,
        _ => {
            NeutralRequest { plain_prompt: Some(fields.get("prompt")), ..NeutralRequest::default() }
        }
    };
    request.sampling = request::read_sampling(&fields, tgi::request::options(), to);
    request.stream = fields.get("stream").as_bool() == Some(true);
    let wants_usage = fields.get("stream_options").get("include_usage").as_bool() == Some(true);
    tgi::request::send(request, api, Wording { wants_usage, ..Wording::of(source, to) }, source, to)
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
