//! What one event of a reply, or a whole reply, says in each API.
//!
//! Each dialect has one reader. A relay needs only its summary, which allocates nothing. A reply
//! that is encoded anew needs its neutral events too.

use std::borrow::Cow;
use std::sync::LazyLock;

use memchr::memmem::Finder;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use smallvec::SmallVec;

use super::json::{Json, Malformed};
use super::neutral::{FieldParent, Fragment, ReplyCounts, ReplyEvent, Voice};
use super::{Api, Choices, EngineError};
use crate::engines::Engine;
use crate::model::{Tokens, Usage};

/// An event that is not understood counts as this much output: about one token.
pub(super) const UNKNOWN_EVENT_BYTES: usize = 4;

#[derive(Default)]
pub(crate) struct Reading<'a> {
    /// Plain text of the answer.
    pub(super) text: Cow<'a, str>,
    /// The size of all that was generated: text, reasoning and tool calls.
    pub(crate) output_bytes: usize,
    pub(super) reasoning: Cow<'a, str>,
    /// The indexes of the choices that this event finishes.
    pub(super) finished: SmallVec<[u32; 2]>,
    /// The highest choice that it speaks of, plus one.
    pub(super) choices_seen: u32,
    /// The length of its list of choices, if it has one.
    pub(super) choices_listed: Option<usize>,
    /// Whether the reply is unfinished as of now, if it says.
    pub(super) incomplete: Option<bool>,
    /// It tells how far the prompt has been read, and nothing else.
    pub(super) is_progress: bool,
    pub(super) sequence_number: Option<u64>,
    /// Nothing follows it.
    pub(super) last: bool,
    pub(super) usage_only: bool,
    /// A whole reply that has nothing of what its API gives.
    pub(crate) is_meaningless: bool,
    pub(crate) usage: Usage,
    pub(crate) response_id: Option<String>,
    pub(crate) error: Option<EngineError>,
    pub(super) boundary: Option<Boundary>,
    /// `None` if only the summary is wanted.
    decoded: Option<Decoded<'a>>,
}

struct Decoded<'a> {
    events: Vec<ReplyEvent<'a>>,
    /// The client speaks the same dialect, so it keeps the engine's ids and unknown fields.
    is_for_own_dialect: bool,
}

/// What an event does to the parts of a reply, in an API with blocks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Boundary {
    Opens,
    /// Or does anything else after which no words can be added to the part.
    Closes,
}

#[derive(Deserialize)]
pub(super) struct Text<'a>(#[serde(borrow)] pub(super) Cow<'a, str>);

/// The marks of an error, in any API.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ErrorMarks<'a> {
    #[serde(borrow)]
    error: Option<&'a RawValue>,
    object: Option<Text<'a>>,
    #[serde(rename = "type")]
    kind: Option<Text<'a>>,
}

/// What an event adds to a message of OpenAI's or Ollama's. Their names for its parts do not clash.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Delta<'a> {
    #[serde(borrow, alias = "text")]
    content: Option<Text<'a>>,
    reasoning: Option<Text<'a>>,
    reasoning_content: Option<Text<'a>>,
    thinking: Option<Text<'a>>,
    refusal: Option<Text<'a>>,
    tool_calls: Option<&'a RawValue>,
    function_call: Option<&'a RawValue>,
    audio: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct UsageFields {
    prompt_tokens: Option<u64>,
    completion_tokens: Option<u64>,
    prompt_tokens_details: Option<TokenDetails>,
    completion_tokens_details: Option<TokenDetails>,
    input_tokens: Option<u64>,
    output_tokens: Option<u64>,
    input_tokens_details: Option<TokenDetails>,
    output_tokens_details: Option<TokenDetails>,
    cache_read_input_tokens: Option<u64>,
    cache_creation_input_tokens: Option<u64>,
}

#[derive(Deserialize)]
struct TokenDetails {
    cached_tokens: Option<u64>,
    reasoning_tokens: Option<u64>,
}

/// `None` if the event is not understood.
pub(super) fn read_event(api: Api, payload: &[u8]) -> Option<Reading<'_>> {
    read_into(Reading::default(), api, payload)
}

/// The same, with the neutral events.
pub(super) fn decode(api: Api, payload: &[u8], is_for_own_dialect: bool) -> Option<Reading<'_>> {
    read_into(Reading::decoding(is_for_own_dialect), api, payload)
}

fn read_into<'a>(mut reading: Reading<'a>, api: Api, payload: &'a [u8]) -> Option<Reading<'a>> {
    if payload == b"[DONE]" {
        reading.last = true;
        reading.tell(|| ReplyEvent::End);
    } else if let Some(error) = read_error(payload) {
        reading.error = Some(error);
    } else {
        (api.dialect().read)(payload, &mut reading)?;
    }
    Some(reading)
}

/// Whether it is the start of some JSON, and no more.
pub(super) fn is_cut_off(payload: &[u8]) -> bool {
    payload.starts_with(b"{")
        && serde_json::from_slice::<IgnoredAny>(payload).is_err_and(|error| error.is_eof())
}

/// The error that an event or a reply reports, if it does.
pub(super) fn read_error(payload: &[u8]) -> Option<EngineError> {
    static ERROR: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(br#""error""#));
    ERROR.find(payload)?;
    let marks: ErrorMarks<'_> = serde_json::from_slice(payload).ok()?;
    let says_error = |kind: Option<Text<'_>>| kind.is_some_and(|kind| kind.0 == "error");
    (marks.error.is_some() || says_error(marks.object) || says_error(marks.kind))
        .then(|| EngineError::in_band(payload))
}

/// Reads a reply that was not streamed. An error means that it is not whole JSON.
pub(crate) fn read_whole(
    api: Api,
    body: &[u8],
    asked: Choices,
    engine: Engine,
) -> Result<Reading<'_>, Malformed> {
    let Some(mut reading) = read_event(api, body) else {
        return Json::parse(body).map(|json| Reading {
            is_meaningless: !json.is_set() || (api.has_known_replies() && !json.is_object()),
            ..Reading::default()
        });
    };
    let least = asked.least(engine) as usize;
    let shortfall = match reading.choices_listed {
        _ if reading.incomplete == Some(true) => Some("its reply has no stop reason".into()),
        Some(listed) if listed < least && !api.has_unknown_streams() => {
            Some(format!("its reply has {listed} of {least} choices"))
        }
        Some(listed)
            if reading.finished.len() < listed
                && engine.quirks().sends_finish_reasons
                && !api.has_unknown_streams()
                && has_unfinished_choice(body) =>
        {
            Some("its reply has no finish reason".into())
        }
        _ => None,
    };
    reading.error = reading.error.or(shortfall.map(EngineError::broken));
    reading.is_meaningless = match api {
        _ if api.has_known_replies() => reading.says_nothing(),
        Api::Embeddings => {
            reading.says_nothing()
                && reading.usage.prompt_tokens.is_none()
                && memchr::memmem::find(body, br#""embedding""#).is_none()
        }
        _ => !Json::checked_body(body).is_set(),
    };
    Ok(reading)
}

/// Whether a whole reply says of a choice that it has no finish reason.
pub(super) fn has_unfinished_choice(reply: &[u8]) -> bool {
    let choices = Json::parse(reply).unwrap_or_default().get("choices");
    let mut fields = choices.items().flat_map(Json::members);
    fields.any(|(key, value)| key.is("finish_reason") && value.is_null())
}

/// Checking all of the text at once is faster than string by string. But a string that is skipped
/// need not be UTF-8, so a payload that fails that check gets a second try.
pub(super) fn parsed<'a, T: Deserialize<'a>>(payload: &'a [u8]) -> Option<T> {
    match simdutf8::basic::from_utf8(payload) {
        Ok(text) => serde_json::from_str(text).ok(),
        Err(_) => serde_json::from_slice(payload).ok(),
    }
}

pub(super) fn nested<'a, T: Deserialize<'a>>(raw: Option<&'a RawValue>) -> Option<T> {
    serde_json::from_str(raw?.get()).ok()
}

pub(super) fn json(raw: Option<&RawValue>) -> Json<'_> {
    raw.map_or_else(Json::default, |raw| Json::checked(raw.get()))
}

impl<'a> Reading<'a> {
    pub(super) fn decoding(is_for_own_dialect: bool) -> Self {
        Self {
            decoded: Some(Decoded { events: Vec::new(), is_for_own_dialect }),
            ..Self::default()
        }
    }

    pub(super) fn is_decoding(&self) -> bool {
        self.decoded.is_some()
    }

    pub(super) fn is_for_own_dialect(&self) -> bool {
        self.decoded.as_ref().is_some_and(|decoded| decoded.is_for_own_dialect)
    }

    pub(super) fn take_events(&mut self) -> Vec<ReplyEvent<'a>> {
        self.decoded.take().map(|decoded| decoded.events).unwrap_or_default()
    }

    /// Adds a neutral event, if those are wanted.
    pub(super) fn tell(&mut self, event: impl FnOnce() -> ReplyEvent<'a>) {
        if let Some(decoded) = &mut self.decoded {
            decoded.events.push(event());
        }
    }

    /// Adds the members of `object` that are not `known`.
    pub(super) fn tell_asides(&mut self, place: FieldParent, object: Json<'a>, known: &[&str]) {
        for (key, value) in object.members().filter(|(_, value)| !value.is_null()) {
            if !known.iter().any(|name| key.is(name)) {
                self.tell(|| ReplyEvent::Aside { place, key, value });
            }
        }
    }

    pub(super) fn say(&mut self, voice: Voice, words: Cow<'a, str>) {
        if words.is_empty() {
            return;
        }
        self.output_bytes += words.len();
        self.tell(|| ReplyEvent::Words(voice, words.clone()));
        match voice {
            Voice::Text => self.text = words,
            Voice::Reasoning | Voice::Summary => self.reasoning = words,
            Voice::Refusal => {}
        }
    }

    pub(super) fn count(&mut self, counts: impl Into<ReplyCounts>) {
        let counts = counts.into();
        self.usage = counts.usage;
        self.tell(|| ReplyEvent::Counts(counts));
    }

    fn says_nothing(&self) -> bool {
        self.output_bytes == 0
            && self.finished.is_empty()
            && self.incomplete.is_none()
            && self.response_id.is_none()
    }

    /// For an API whose reply has one choice, and ends with this event.
    pub(super) fn end_reply(&mut self) {
        self.finished.push(0);
        self.last = true;
        self.boundary = Some(Boundary::Closes);
        self.tell(|| ReplyEvent::End);
    }

    pub(super) fn add(&mut self, delta: Delta<'a>) {
        let length = |text: &Option<Text<'_>>| text.as_ref().map_or(0, |text| text.0.len());
        let reasoning = [delta.reasoning, delta.reasoning_content, delta.thinking]
            .into_iter()
            .max_by_key(length);
        for (voice, words) in [
            (Voice::Reasoning, reasoning.flatten()),
            (Voice::Text, delta.content),
            (Voice::Refusal, delta.refusal),
        ] {
            words.into_iter().for_each(|Text(words)| self.say(voice, words));
        }
        let structured = [delta.tool_calls, delta.function_call, delta.audio].into_iter().flatten();
        self.output_bytes += structured.map(|raw| generated_in(json(Some(raw)))).sum::<usize>();
        if let Some(decoded) = &mut self.decoded {
            // Older TGI streams a call by itself, and not in a list.
            let calls = json(delta.tool_calls);
            let calls = calls.items().chain(calls.is_object().then_some(calls));
            decoded.events.extend((0..).zip(calls).map(call_fragment));
            let legacy = Some(json(delta.function_call))
                .filter(|call| call.is_set() && !json(delta.tool_calls).is_set());
            decoded.events.extend(legacy.map(|call| call_fragment((0, call))));
        }
    }
}

fn call_fragment((position, call): (u64, Json<'_>)) -> ReplyEvent<'_> {
    let [index, id, function] = call.pick(["index", "id", "function"]);
    let [name, arguments] =
        (if function.is_null() { call } else { function }).pick(["name", "arguments"]);
    // Ollama gives the arguments as an object.
    let as_written = || if arguments.is_null() { "" } else { arguments.raw() }.into();
    ReplyEvent::Call(Fragment {
        index: index.as_u64().or(Some(position)),
        id: id.text().unwrap_or_default(),
        name: name.text().unwrap_or_default(),
        arguments: arguments.text().unwrap_or_else(as_written),
        ..Fragment::default()
    })
}

/// The bytes of a tool call, or of a fragment of one, that the model has written. Engines wrap them
/// in more or less.
fn generated_in(part: Json<'_>) -> usize {
    let of_member = |(key, value): (Json<'_>, Json<'_>)| match &*key.name().unwrap_or_default() {
        "function" | "custom" => generated_in(value),
        "name" | "arguments" | "input" | "transcript" if value.is_string() => {
            value.chars().map(char::len_utf8).sum()
        }
        // Ollama gives the arguments whole, as an object.
        "arguments" if !value.is_null() => value.raw().len(),
        // Sound is not text, but it shows that the reply has begun.
        "data" => usize::from(value.is_set()),
        _ => 0,
    };
    match part.is_array() {
        true => part.items().map(|call| generated_in(call).max(1)).sum(),
        false => part.members().map(of_member).sum(),
    }
}

impl<'a> Delta<'a> {
    pub(super) fn of_text(content: Option<Text<'a>>, thinking: Option<Text<'a>>) -> Self {
        Self { content, thinking, ..Self::default() }
    }
}

impl UsageFields {
    pub(super) fn counts(&self) -> ReplyCounts {
        let details =
            self.completion_tokens_details.as_ref().or(self.output_tokens_details.as_ref());
        ReplyCounts {
            usage: self.usage(),
            reasoning_tokens: details.and_then(|it| it.reasoning_tokens),
        }
    }

    fn usage(&self) -> Usage {
        let details = self.prompt_tokens_details.as_ref().or(self.input_tokens_details.as_ref());
        // Anthropic's `input_tokens` leaves out what came from the cache, and what went into it.
        let rest = [self.cache_read_input_tokens, self.cache_creation_input_tokens];
        let input = self
            .input_tokens
            .map(|tokens| rest.into_iter().flatten().fold(tokens, u64::saturating_add));
        Usage {
            prompt_tokens: self
                .prompt_tokens
                .or(input)
                .filter(|&tokens| tokens > 0)
                .map(Tokens::from),
            cached_tokens: details
                .and_then(|details| details.cached_tokens)
                .or(self.cache_read_input_tokens)
                .map(Tokens::from),
            output_tokens: self
                .completion_tokens
                .or(self.output_tokens)
                .filter(|&tokens| tokens > 0)
                .map(Tokens::from),
            load_ms: None,
        }
    }
}
