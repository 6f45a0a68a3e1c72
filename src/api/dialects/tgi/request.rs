//! A request for TGI's `/generate`.

use serde_json::{Value, json};

use super::reply::TgiReply;
use crate::api::dialects::openai::resume::{is_open_turn, only_prompt};
use crate::api::json::{Json, Writer};
use crate::api::translate::{
    Destination, Format, Prompt, ReplyTranslator, Sampling, Source, Translated, Untranslatable,
    Warnings,
};

/// TGI's default for `--max-stop-sequences`.
const USUAL_MOST_STOPS: usize = 4;
/// Bounds what is kept for the reply. A judgement: far more than a server is set to take.
const MOST_STOPS: usize = 256;
/// What TGI has a parameter for, under OpenAI's names.
const OPTIONS: [&str; 8] = [
    "temperature",
    "top_p",
    "typical_p",
    "top_k",
    "repetition_penalty",
    "frequency_penalty",
    "seed",
    "stop",
];
/// What it has none for.
const LACKED: [&str; 10] = [
    "tools",
    "functions",
    "suffix",
    "echo",
    "images",
    "presence_penalty",
    "logit_bias",
    "logprobs",
    "min_p",
    "reasoning_effort",
];

/// Whether this field of a request asks for what `/generate` cannot do.
pub(crate) fn lacks(field: &str, value: Json<'_>) -> bool {
    match field {
        "n" => value.as_u64() > Some(1),
        _ => LACKED.contains(&field) && value.is_set(),
    }
}

pub(crate) struct TgiRequest<'a> {
    pub(crate) prompt: Prompt<'a>,
    pub(crate) sampling: Sampling<'a>,
    pub(crate) stream: bool,
    pub(crate) wants_usage: bool,
    pub(crate) warnings: Warnings,
}

impl<'a> TgiRequest<'a> {
    pub(crate) fn from_openai(
        request: Json<'a>,
        is_chat: bool,
        to: &Destination<'_>,
    ) -> Result<Self, Untranslatable> {
        let [messages, prompt, n, stream, stream_options, format] = request.pick([
            "messages",
            "prompt",
            "n",
            "stream",
            "stream_options",
            "response_format",
        ]);
        if lacks("n", n) {
            return Err(Untranslatable::NotOnTgi("`n` above 1"));
        }
        let limits = request.pick(["max_completion_tokens", "max_tokens", "max_new_tokens"]);
        let options = OPTIONS.into_iter().zip(request.pick(OPTIONS));
        let sampling = Sampling {
            max_tokens: limits.into_iter().find_map(|limit| to.output_limit(limit)),
            format: match format.get("type").name().as_deref() {
                Some("json_schema") => Format::Schema(format.get("json_schema").get("schema")),
                Some("json_object") => Format::AnyObject,
                _ => Format::Text,
            },
            options: options.chain(LACKED.into_iter().zip(request.pick(LACKED))).collect(),
        };
        Ok(Self {
            prompt: if is_chat { Prompt::Messages(messages) } else { Prompt::Plain(prompt) },
            sampling,
            stream: stream.as_bool() == Some(true),
            wants_usage: stream_options.get("include_usage").as_bool() == Some(true),
            warnings: Warnings::default(),
        })
    }

    /// The reply comes back as OpenAI's, and then passes through `next`, if there is one.
    pub(crate) fn send(
        self,
        source: &Source<'_>,
        to: &Destination<'_>,
        next: Option<Box<dyn ReplyTranslator>>,
    ) -> Result<Translated, Untranslatable> {
        let is_set = |name: &&str| self.sampling.get(name).is_set();
        if let Some(field) = LACKED.into_iter().find(is_set) {
            return Err(Untranslatable::FieldNotOnTgi(field));
        }
        let is_chat = !matches!(self.prompt, Prompt::Plain(_));
        let mut stops = stops(self.sampling.get("stop"))?;
        if is_chat && stops.len() < USUAL_MOST_STOPS {
            stops.push("\nuser:".into());
        }
        let mut out = Writer::for_source(source.body.len());
        out.raw(r#"{"inputs":""#);
        let partial = Value::from(to.resume.map_or("", |resume| resume.text)).to_string();
        write_inputs(&mut out, self.prompt, Json::checked(&partial))?;
        out.raw(r#"","parameters":{"#);
        let tokens_left = to.resume.and_then(|resume| resume.tokens_left);
        out.field_if_some("max_new_tokens", tokens_left.or(self.sampling.max_tokens));
        write_parameters(out.field("stop", json!(stops)), &self.sampling);
        out.raw("}}");
        let reply =
            TgiReply::new(is_chat, to.client_model, stops, self.wants_usage, next, source.now);
        let path = if self.stream { "/generate_stream" } else { "/generate" };
        Ok(Translated {
            warnings: self.warnings,
            reply: Some(Box::new(reply)),
            ..Translated::new(path, out.finish()?)
        })
    }
}

fn stops(given: Json<'_>) -> Result<Vec<String>, Untranslatable> {
    let given = given.items().chain([given]).filter(|stop| stop.is_string() && stop.is_set());
    let stops: Option<Vec<_>> =
        given.take(MOST_STOPS + 1).map(|s| s.name().map(Into::into)).collect();
    let stops = stops.filter(|stops| stops.len() <= MOST_STOPS);
    stops.ok_or(Untranslatable::NotOnTgi("stop sequences so many or so long"))
}

/// `/generate` applies no chat template, so the turns become lines. `partial` is the reply so far.
fn write_inputs(
    out: &mut Writer,
    prompt: Prompt<'_>,
    partial: Json<'_>,
) -> Result<(), Untranslatable> {
    const NOT_TEXT: Untranslatable = Untranslatable::NotOnTgi("content that is not text");
    let mut said = Json::default();
    match prompt {
        Prompt::Plain(prompt) => {
            let prompt = only_prompt(prompt);
            let prompt =
                prompt.ok_or(Untranslatable::NotOnTgi("anything but one prompt of text"))?;
            out.raw(prompt.escaped()).raw(partial.escaped());
            return Ok(());
        }
        Prompt::Turn { images, .. } if images.is_set() => return Err(NOT_TEXT),
        Prompt::Turn { system, text, .. } => {
            if system.is_set() {
                out.raw("system: ").raw(system.escaped()).raw("\\n");
            }
            out.raw("user: ").raw(text.escaped()).raw("\\n");
        }
        Prompt::Messages(messages) => {
            let mut messages = messages.items().peekable();
            while let Some(message) = messages.next() {
                let [role, content, images] =
                    message.pick_in_any_case(["role", "content", "images"]);
                if images.is_set() || content.items().any(|part| !part.get("text").is_string()) {
                    return Err(NOT_TEXT);
                }
                if messages.peek().is_none() && is_open_turn(message) {
                    said = content;
                } else {
                    write_content(out.raw(role.escaped()).raw(": "), content).raw("\\n");
                }
            }
        }
    }
    // A partial reply may already begin with the space that the model put after the colon.
    let first_part = said.items().next().map_or(said, |part| part.get("text"));
    let first = first_part.chars().chain(partial.chars()).next();
    out.raw(if first.is_none_or(char::is_whitespace) { "assistant:" } else { "assistant: " });
    write_content(out, said).raw(partial.escaped());
    Ok(())
}

fn write_content<'w>(out: &'w mut Writer, content: Json<'_>) -> &'w mut Writer {
    for (index, part) in content.items().enumerate() {
        out.raw(if index > 0 { "\\n" } else { "" }).raw(part.get("text").escaped());
    }
    out.raw(content.escaped())
}

fn write_parameters(out: &mut Writer, sampling: &Sampling<'_>) {
    let number = |name: &str| sampling.get(name).as_f64().filter(|number| number.is_finite());
    let samples = number("temperature").is_none_or(|temperature| temperature > 0.0);
    // TGI refuses the values that mean "off", and any of these four turns sampling on.
    let below_one = |name: &str| number(name).filter(|p| samples && *p > 0.0 && *p < 1.0);
    out.field("details", true)
        .field("do_sample", samples)
        .field_if_some("temperature", number("temperature").filter(|_| samples))
        .field_if_some("top_p", below_one("top_p"))
        .field_if_some("typical_p", below_one("typical_p"))
        .field_if_some("top_k", sampling.get("top_k").as_u64().filter(|k| samples && *k > 0))
        .field_if_some("repetition_penalty", number("repetition_penalty"))
        .field_if_some("frequency_penalty", number("frequency_penalty"))
        .field_if_some("seed", sampling.get("seed").as_u64());
    let schema = match sampling.format {
        Format::Text => return,
        Format::AnyObject => r#"{"type":"object","properties":{},"additionalProperties":true}"#,
        Format::Schema(schema) => schema.raw(),
    };
    out.key("grammar").raw(r#"{"type":"json","value":"#).raw(schema).raw("}");
}
