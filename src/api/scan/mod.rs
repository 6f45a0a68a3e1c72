//! One pass over a request body, which finds what routing and editing need.
//!
//! It refuses only a body that cannot be routed or clamped; the rest is the engine's to judge. Of
//! duplicate keys the last counts, as in every engine's parser, but all are edited.

mod outline;
mod prompt;
#[cfg(test)]
mod prompt_tests;
mod resumable;
mod section;
mod size;
mod template;
#[cfg(test)]
pub(super) mod tests;
mod vocabulary;

use std::borrow::Cow;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

#[cfg(any(test, feature = "tools"))]
pub(crate) use self::prompt::PromptHasher;
use self::prompt::{digest, size};
use self::resumable::{ResumeObstacle, obstacle};
use self::section::{Holds, Section, changed_by};
use self::size::Sizer;
use self::template::TemplateInputs;
use super::dialects::tgi;
use super::engine_controls::{NESTED_KEYS, SALT_KEYS, has_engine_controls, is_engine_control};
use super::json::{Cursor, Json, Malformed, MemberSpans, Span};
use super::objects::{ATTACHING_KEYS, CONTINUING_KEYS};
use super::relay::Withholding;
use super::repair::changed_with_field;
use super::translate::Carriers;
use super::{Api, Choices, Needs, Problem};
use crate::model::{Prompt, PromptSize};

/// A longer `user` labels nothing.
const LONGEST_USER: usize = 200;
/// Most specific first.
const LIMIT_KEYS: [&str; 7] = [
    "max_completion_tokens",
    "max_tokens",
    "max_output_tokens",
    "max_new_tokens",
    "n_predict",
    "num_predict",
    "maxoutputtokens",
];
/// Objects, or lists of them, that may hold output limits: Ollama's, TGI's, SGLang's and Vertex's.
const OPTION_KEYS: [&str; 5] =
    ["options", "parameters", "sampling_params", "instances", "generationconfig"];
/// In the order in which an engine renders them; the conversation comes after.
const CONTEXT_KEYS: [(&str, Holds); 6] = [
    ("tools", Holds::Tools),
    ("functions", Holds::Tools),
    ("system", Holds::System),
    ("instructions", Holds::System),
    ("images", Holds::Images),
    ("query", Holds::Messages),
];
/// These choose an adapter, which is a model of its own.
const ADAPTER_KEYS: [&str; 2] = ["lora_path", "adapter_id"];
/// Bounds the places that are edited. A batch may have a limit for each prompt.
const MOST_EDITS: usize = 10_000;
/// A longer value is taken for a part of the prompt.
const LONGEST_SETTING: usize = 256;
const MOST_OTHER_MODELS: usize = 64;
/// The places of more members than this are not kept.
const MOST_MEMBERS: usize = 64;
/// Bounds a model's name or a response's id. A path on disk fits.
pub(super) const LONGEST_NAME: usize = 4096;

#[derive(Debug, Default)]
pub(crate) struct Scan {
    pub(crate) model: Option<String>,
    /// Named in a second `model`, or as adapters.
    pub(super) other_models: Vec<String>,
    /// The output limit that the client asks for, from the most specific field that gives one.
    /// `None` is no limit. An engine may heed another field or none, so this bounds nothing.
    pub(crate) max_tokens: Option<u64>,
    /// The output that no reply exceeds, whichever field its engine heeds: the greatest limit
    /// given. `None` if one is endless, or if none is in the API's own field. Quotas and routing
    /// count on this. A chat with `max_completion_tokens: 1` and `max_tokens: 600` asks for 1, and
    /// has a sure limit of 600.
    pub(crate) sure_limit: Option<u64>,
    pub(crate) choices: Choices,
    /// The replies that an engine makes for each prompt, where `choices` does not tell.
    pub(super) samples: u64,
    pub(crate) stream: bool,
    pub(crate) tools: bool,
    /// It asks for a format, or forces a tool call.
    pub(crate) constrains_reply: bool,
    pub(crate) resumable: bool,
    pub(crate) withholding: Withholding,
    pub(crate) carriers: Carriers,
    /// The needs that would change this request, if its backend had them.
    pub(crate) changed_by: Needs,
    /// It has `store: false`.
    declines_storing: bool,
    /// The worst that its fields give.
    obstacle: Option<ResumeObstacle>,
    /// Ollama takes a request with no prompt as an order to load or unload.
    pub(crate) has_prompt: bool,
    /// The engine answers at once, and goes on working.
    pub(crate) is_background: bool,
    pub(crate) size: PromptSize,
    pub(crate) has_engine_controls: bool,
    /// It has a key under which a stored thing may be named.
    pub(crate) may_name_objects: bool,
    /// Of an agent's request, which may be translated. Otherwise empty.
    pub(super) members: Vec<MemberSpans>,
    pub(crate) session: u64,
    /// Whom it says it is for.
    pub(crate) user: Option<String>,
    pub(crate) prompt: Prompt,
    /// `prompt.bytes`, and what only some engines render. Limits go by this.
    pub(crate) prompt_bytes: u64,
    /// Ollama's `raw`, or a `suffix`: the prompt passes through no chat template.
    pub(super) raw_prompt: bool,
    /// Stands for the salts that the client gave.
    pub(crate) salt: Option<u64>,
    pub(crate) has_salt_field: bool,
    /// The values of `model`, in any spelling of that key.
    pub(super) model_spans: Vec<Span>,
    /// Whether one of those keys is spelled so that every engine reads it.
    pub(super) has_model_key: bool,
    pub(super) limits: Vec<OutputLimit>,
    /// The values of `stream` that some engine might read otherwise than the gateway has.
    pub(super) odd_streams: Vec<Span>,
    pub(super) stream_options: Vec<Span>,
    /// Whether one of those keys is spelled so that every engine reads it.
    pub(super) has_stream_options: bool,
    /// The client has asked for a stream's usage itself.
    pub(super) includes_usage: bool,
}

#[derive(Debug)]
pub(super) struct OutputLimit {
    pub(super) key: &'static str,
    pub(super) span: Span,
    /// `None` is unlimited.
    pub(super) tokens: Option<u64>,
}

impl Scan {
    /// The session of a request that names its own, in a header for instance.
    pub(crate) fn session_named(&self, name: &[u8]) -> u64 {
        self.salted(xxh3_64(name))
    }

    fn salted(&self, hash: u64) -> u64 {
        self.salt.map_or(hash, |salt| xxh3_64_with_seed(&hash.to_le_bytes(), salt))
    }
}

#[derive(Default)]
struct ScannedFields<'a> {
    scan: Scan,
    context: [Option<Section>; CONTEXT_KEYS.len()],
    conversation: Option<Section>,
    model: Json<'a>,
    /// The limit is given in the field that the API itself defines for it.
    has_own_limit: bool,
    /// A chat gives it in its second such field.
    has_max_completion_tokens: bool,
    limits: Vec<(&'static str, Span)>,
    salts: [Json<'a>; SALT_KEYS.len()],
    stream: Option<bool>,
    cache_key: Option<u64>,
    sizer: Sizer,
    template: TemplateInputs,
    /// It goes on from something that the engine has stored.
    continues: bool,
    /// Some field asks for what TGI's `/generate` cannot do.
    beyond_tgi: bool,
    /// A key that was given more often than can be edited.
    overused: Option<&'static str>,
}

pub(crate) fn scan(api: Api, body: &[u8], seed: u64) -> Result<Scan, Problem> {
    scan_salted(api, body, seed, None)
}

/// Whether some server might read it as a JSON object, in whatever encoding.
pub(crate) fn may_be_object(body: &[u8]) -> bool {
    body.iter().find(|byte| byte.is_ascii_graphic()) == Some(&b'{')
}

/// For a body that had `salt` before it was taken out.
pub(crate) fn scan_salted(
    api: Api,
    body: &[u8],
    seed: u64,
    salt: Option<u64>,
) -> Result<Scan, Problem> {
    let malformed =
        |error: Malformed| Problem::invalid(format!("the body is not valid JSON: {error}"));
    let mut cursor = Cursor::new(body).map_err(malformed)?.watching(&ATTACHING_KEYS);
    if cursor.peek() != Some(b'{') {
        cursor.value().and_then(|_| cursor.end()).map_err(malformed)?;
        return Err(Problem::invalid("the body must be a JSON object"));
    }
    let mut fields =
        ScannedFields { scan: Scan { salt, ..Scan::default() }, ..ScannedFields::default() };
    let mut members = Vec::new();
    let member = |cursor: &mut _, key| {
        let start = Cursor::position(cursor);
        fields.member(api, cursor, &key)?;
        if api.is_for_agents() && members.len() <= MOST_MEMBERS {
            members.push(MemberSpans { key, value: start..cursor.position() });
        }
        Ok(())
    };
    cursor.object(member).and_then(|()| cursor.end()).map_err(malformed)?;
    if members.len() <= MOST_MEMBERS {
        fields.scan.members = members;
    }
    fields.scan.may_name_objects |= cursor.seen.watched_key;
    let beyond_tgi = fields.beyond_tgi;
    let mut scan = fields.finish(api, &cursor, seed)?;
    scan.carriers = (api.endpoint().carriers)(api, body);
    scan.carriers.excludes_tgi_generate = beyond_tgi || scan.tools;
    Ok(scan)
}

impl<'a> ScannedFields<'a> {
    fn member(&mut self, api: Api, cursor: &mut Cursor<'a>, key: &Span) -> Result<(), Malformed> {
        let written = cursor.json(key).name().unwrap_or_default();
        let key = canonical(&written, api.dialect().keys_ignore_case);
        self.scan.changed_by = self.scan.changed_by.and(changed_with_field(api, &key));
        if api.endpoint().prompt_keys.contains(&&*key) && cursor.peek() != Some(b'n') {
            self.conversation = Some(Section::read(cursor, Holds::Messages)?);
            return Ok(());
        }
        if let Some(index) = CONTEXT_KEYS.iter().position(|(name, _)| *name == key) {
            self.context[index] = Some(Section::read(cursor, CONTEXT_KEYS[index].1)?);
            return Ok(());
        }
        if OPTION_KEYS.contains(&&*key) {
            let start = cursor.position();
            self.options(cursor)?;
            if key == "options" && matches!(api, Api::OllamaChat | Api::OllamaGenerate) {
                self.has_own_limit =
                    !cursor.json(&(start..cursor.position())).get("num_predict").is_null();
            }
            let is_nested = NESTED_KEYS.contains(&&*key);
            self.scan.has_engine_controls |=
                is_nested && has_engine_controls(cursor.json(&(start..cursor.position())));
            return Ok(());
        }
        let span = cursor.value()?;
        let value = cursor.json(&span);
        let obstacle = obstacle(api, &key, value);
        self.scan.obstacle = self.scan.obstacle.max(obstacle);
        self.scan.constrains_reply |= obstacle == Some(ResumeObstacle::Format);
        self.scan.has_engine_controls |=
            is_engine_control(&key, value, matches!(api, Api::Responses | Api::Native))
                || (NESTED_KEYS.contains(&&*key) && has_engine_controls(value));
        self.beyond_tgi |= tgi::request::lacks(&key, value);
        // A template may render any field.
        if span.len() > LONGEST_SETTING {
            self.sizer.attachment(value.raw());
        }
        self.template.read(&key, value);
        if CONTINUING_KEYS.contains(&&*key) {
            self.scan.may_name_objects = true;
            self.continues |= value.is_set();
        }
        match (api, &*written) {
            (Api::Chat | Api::Completions | Api::Messages, "max_tokens")
            | (Api::Responses, "max_output_tokens") => self.has_own_limit = !value.is_null(),
            (Api::Chat, "max_completion_tokens") => {
                self.has_max_completion_tokens = !value.is_null()
            }
            _ => {}
        }
        let count = || value.lenient_number().map(|count| count as u32);
        match &*key {
            "model" => self.model(value, span, written == "model"),
            "stream" => {
                self.stream(value, span, written == "stream" || api.dialect().keys_ignore_case)
            }
            "background" => self.scan.is_background = value.is_on(),
            "stream_options" if self.scan.stream_options.len() == MOST_EDITS => {
                self.overused = Some("stream_options")
            }
            "stream_options" => {
                self.scan.stream_options.push(span);
                self.scan.has_stream_options |= written == "stream_options";
                let is_plain = written == "stream_options" && self.scan.stream_options.len() == 1;
                self.scan.includes_usage = is_plain && value.get("include_usage").is_on();
            }
            "raw" | "suffix" => self.scan.raw_prompt |= value.is_set(),
            "store" => self.scan.declines_storing = value.as_bool() == Some(false),
            "n" => self.scan.choices.n = count(),
            "n_cmpl" => self.scan.choices.n_cmpl = count(),
            "prompt_embeds" => {
                self.scan.choices.embedded_prompts =
                    (value.items().count() as u32).max(value.is_string().into());
            }
            "user" if span.len() <= LONGEST_USER => {
                self.scan.user = value
                    .text()
                    .filter(|it| !it.is_empty() && !it.contains(char::is_control))
                    .map(Into::into)
            }
            "prompt_cache_key" => self.cache_key = value.text().map(|key| xxh3_64(key.as_bytes())),
            key => match SALT_KEYS.iter().position(|name| *name == key) {
                Some(index) => (self.salts[index], self.scan.has_salt_field) = (value, true),
                None => self.option(key, value, span),
            },
        }
        Ok(())
    }

    fn options(&mut self, cursor: &mut Cursor<'a>) -> Result<(), Malformed> {
        match cursor.peek() {
            Some(b'[') => cursor.array(|cursor| self.options(cursor)),
            Some(b'{') => cursor.object(|cursor, key| {
                let written = cursor.json(&key).name().unwrap_or_default();
                match &*canonical(&written, false) {
                    key if OPTION_KEYS.contains(&key) => self.options(cursor),
                    key => cursor.value().map(|span| self.option(key, cursor.json(&span), span)),
                }
            }),
            _ => cursor.value().map(drop),
        }
    }

    fn model(&mut self, value: Json<'a>, span: Span, is_spelled_right: bool) {
        let is_main = is_spelled_right || !self.scan.has_model_key;
        let other = if is_main { std::mem::replace(&mut self.model, value) } else { value };
        self.other_model(other);
        self.scan.has_model_key |= is_spelled_right;
        if self.scan.model_spans.len() < MOST_EDITS {
            self.scan.model_spans.push(span);
        } else {
            self.overused = Some("model");
        }
    }

    fn other_model(&mut self, value: Json<'_>) {
        let Some(name) = value.text().filter(|name| !name.is_empty()) else { return };
        if name.len() > LONGEST_NAME || self.scan.other_models.len() == MOST_OTHER_MODELS {
            self.overused = Some("model");
        } else if !self.scan.other_models.iter().any(|known| *known == name) {
            self.scan.other_models.push(name.into());
        }
    }

    fn stream(&mut self, value: Json<'a>, span: Span, counts: bool) {
        if counts {
            self.stream = (!value.is_null()).then(|| value.is_on());
        }
        if self.scan.odd_streams.len() == MOST_EDITS {
            self.overused = Some("stream");
        } else if !counts || (value.is_on() && value.raw() != "true") {
            self.scan.odd_streams.push(span);
        }
    }

    /// A member of the request, or of an object of options in it.
    fn option(&mut self, key: &str, value: Json<'_>, span: Span) {
        match key {
            "n" | "best_of" | "candidatecount" => {
                let count = value.lenient_number().unwrap_or_default() as u64;
                self.scan.samples = self.scan.samples.max(count);
            }
            _ if ADAPTER_KEYS.contains(&key) => {
                value.items().chain([value]).for_each(|it| self.other_model(it))
            }
            _ => self.limit(key, span),
        }
    }

    fn limit(&mut self, key: &str, value: Span) {
        match LIMIT_KEYS.iter().find(|name| **name == key) {
            Some(key) if self.limits.len() < MOST_EDITS => self.limits.push((key, value)),
            Some(key) => self.overused = Some(key),
            None => {}
        }
    }

    fn finish(self, api: Api, cursor: &Cursor<'_>, seed: u64) -> Result<Scan, Problem> {
        let Self { mut scan, context, conversation, limits, .. } = self;
        if let Some(key) = self.overused {
            return Err(Problem::invalid(format!("`{key}` is given too many times")));
        }
        if self.model.raw().len() > LONGEST_NAME {
            return Err(Problem::invalid(format!("`model` is over {LONGEST_NAME} bytes")));
        }
        scan.model = self.model.text().map(Into::into);
        let read =
            |(key, span): &(&'static str, Span)| OutputLimit::read(key, span, cursor.json(span));
        let last_given = |key: &&str| limits.iter().rfind(|(name, _)| name == key);
        scan.limits = limits.iter().filter_map(read).collect();
        scan.max_tokens =
            LIMIT_KEYS.iter().filter_map(last_given).find_map(read).and_then(|limit| limit.tokens);
        let is_heeded = api == Api::Native || self.has_own_limit || self.has_max_completion_tokens;
        if scan.max_tokens.is_some() && is_heeded {
            scan.sure_limit = scan.limits.iter().try_fold(0, |most, it| Some(it.tokens?.max(most)));
        }
        scan.stream = self.stream.unwrap_or(api.endpoint().streams_by_default);
        scan.tools =
            context[..2].iter().flatten().any(|tools| tools.items.is_some_and(|count| count > 0));
        let conversation = conversation.unwrap_or_default();
        scan.tools |= conversation.outline.has_tools;
        if api == Api::Native {
            // Its own routes take a list of prompts, or of samples for each.
            let asked = scan.choices.n.max(scan.choices.n_cmpl).unwrap_or(0);
            let prompts = cursor
                .json(&conversation.span)
                .items()
                .filter(|it| it.is_string() || it.is_array());
            scan.samples =
                scan.samples.max(asked.into()).max(1).saturating_mul(prompts.count().max(1) as u64);
        }
        scan.choices = (api.endpoint().choices)(scan.choices, cursor.json(&conversation.span));
        let several_prompts = api == Api::Completions && conversation.items.is_some();
        scan.resumable = scan.stream && scan.obstacle.is_none() && !several_prompts;
        scan.has_prompt = !conversation.is_empty();
        scan.salt = scan.salt.or(salt(self.salts));
        let sections: Vec<&Section> = context.iter().flatten().chain([&conversation]).collect();
        scan.size =
            PromptSize { is_partial: self.continues, ..size(cursor, &sections, self.sizer) };
        let (prompt, first_message) = digest(cursor, &sections, self.template, scan.salted(seed));
        scan.session = scan.salted(self.cache_key.unwrap_or(first_message));
        let unhashed: usize = sections.iter().map(|section| section.unhashed_bytes).sum();
        (scan.prompt_bytes, scan.prompt) = (prompt.bytes.0 + unhashed as u64, prompt);
        scan.changed_by = scan.changed_by.and(changed_by(&sections));
        Ok(scan)
    }
}

impl OutputLimit {
    /// `None` if the value sets no limit, or is one that the engine will refuse.
    fn read(key: &'static str, span: &Span, value: Json<'_>) -> Option<Self> {
        let tokens = match value.lenient_number()? {
            number if number >= 0.0 => Some(number.ceil() as u64),
            -1.0 => None,
            _ if key.ends_with("_predict") => None,
            _ => return None,
        };
        Some(Self { key, span: span.clone(), tokens })
    }
}

/// The key as Ollama reads it, which is in any case. In other APIs that matters only for keys by
/// which a request could get around routing or clamping there.
fn canonical(key: &str, always: bool) -> Cow<'_, str> {
    if key.bytes().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase()) {
        return key.into();
    }
    let folded: String =
        key.chars().flat_map(char::to_uppercase).flat_map(char::to_lowercase).collect();
    let mut guarded = LIMIT_KEYS.iter().chain(&OPTION_KEYS).chain(&[
        "model",
        "stream",
        "stream_options",
        "candidatecount",
    ]);
    if always || guarded.any(|name| *name == folded) { folded.into() } else { key.into() }
}

/// `None` for a request with no salt, whose hashes depend on nothing but its text.
fn salt(salts: [Json<'_>; SALT_KEYS.len()]) -> Option<u64> {
    let mix = |hash, salt: &Json<'_>| {
        xxh3_64_with_seed(salt.text().unwrap_or(salt.raw().into()).as_bytes(), hash)
    };
    salts.iter().any(|salt| !salt.is_null()).then(|| salts.iter().fold(0, mix))
}
