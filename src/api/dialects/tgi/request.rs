//! A request for TGI's `/generate`, which applies no chat template: a chat becomes `role: text`
//! lines. TGI does not count the prompt of a reply that is not streamed, so that reports 0.

use serde_json::{Value, json};

use super::events::TgiDecoder;
use crate::api::Api;
use crate::api::json::{Json, JsonWriter};
use crate::api::neutral::{
    Content, Item, NeutralRequest, OutputFormat, Part, Role, Sampling, Wording, only_prompt,
};
use crate::api::repair::Repairs;
use crate::api::translate::{
    Decoder, Destination, SourceRequest, Translated, Translation, Untranslatable,
};

/// TGI's default for `--max-stop-sequences`.
const USUAL_MOST_STOPS: usize = 4;
/// Bounds what is kept for the reply. Far more than a server is set to take.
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

/// The fields of an OpenAI request that are sent or refused.
pub(crate) fn options() -> impl Iterator<Item = &'static str> {
    OPTIONS.into_iter().chain(LACKED)
}

/// `api` is the client's.
pub(crate) fn send(
    mut request: NeutralRequest<'_>,
    api: Api,
    wording: Wording<'_>,
    source: &SourceRequest<'_>,
    to: &Destination<'_>,
) -> Result<Translated, Untranslatable> {
    let is_set = |name: &&str| request.sampling.get(name).is_set();
    if let Some(field) = LACKED.into_iter().find(is_set) {
        return Err(Untranslatable::FieldNotOnTgi(field));
    }
    let mut repairs = Repairs::for_translation(&mut request, to)?;
    let is_chat = request.plain_prompt.is_none();
    let mut stops = stops(request.sampling.get("stop"))?;
    if is_chat && stops.len() < USUAL_MOST_STOPS {
        stops.push("\nuser:".into());
    }
    let mut out = JsonWriter::for_source(source.body.len());
    out.raw(r#"{"inputs":""#);
    let partial = Value::from(to.resume.map_or("", |resume| resume.text)).to_string();
    write_inputs(&mut out, &mut request, &mut repairs, Json::checked(&partial).escaped())?;
    repairs.finish(&mut request)?;
    if !request.tools.is_empty() {
        return Err(Untranslatable::FieldNotOnTgi("tools"));
    }
    out.raw(r#"","parameters":{"#);
    let tokens_left = to.resume.and_then(|resume| resume.tokens_left);
    out.field_if_some("max_new_tokens", tokens_left.or(request.sampling.max_tokens));
    write_parameters(out.field("stop", json!(stops)), &request.sampling);
    out.raw("}}");
    let reply =
        Translation::new(api, Decoder::Own(Box::new(TgiDecoder::new(stops))), wording, to.engine);
    let path = if request.stream { "/generate_stream" } else { "/generate" };
    Ok(Translated {
        warnings: request.warnings,
        reply: Some(Box::new(reply)),
        ..Translated::new(path, out.finish()?)
    })
}

fn stops(given: Json<'_>) -> Result<Vec<String>, Untranslatable> {
    let given = given.items().chain([given]).filter(|stop| stop.is_string() && stop.is_set());
    let stops: Option<Vec<_>> =
        given.take(MOST_STOPS + 1).map(|s| s.name().map(Into::into)).collect();
    let stops = stops.filter(|stops| stops.len() <= MOST_STOPS);
    stops.ok_or(Untranslatable::NotOnTgi("stop sequences so many or so long"))
}

/// `/generate` applies no chat template, so the turns become lines. `partial` is the reply so far.
fn write_inputs<'a>(
    out: &mut JsonWriter,
    request: &mut NeutralRequest<'a>,
    repairs: &mut Repairs<'a>,
    partial: &str,
) -> Result<(), Untranslatable> {
    if let Some(prompt) = request.plain_prompt {
        let prompt = only_prompt(prompt);
        let prompt = prompt.ok_or(Untranslatable::NotOnTgi("anything but one prompt of text"))?;
        out.raw(prompt.escaped()).raw(partial);
        return Ok(());
    }
    let mut said = Vec::new();
    while let Some(mut turn) = repairs.next_turn(request)? {
        let may_be_open = request.turns.are_over();
        let is_open = |last: &mut Item<'_>| {
            last.role == Role::Assistant && !last.has_calls() && !last.is_finished
        };
        if let Some(last) = turn.pop_if(|last| may_be_open && is_open(last)) {
            said = texts(&last.parts)?;
        }
        turn.iter().try_for_each(|item| write_item(out, item))?;
    }
    // A partial reply may already begin with the space that the model put after the colon.
    let first = said.first().filter(|text| !text.is_empty()).unwrap_or(&partial);
    let is_spaced = Json::unescape(first).next().is_none_or(char::is_whitespace);
    write_texts(out.raw(if is_spaced { "assistant:" } else { "assistant: " }), &said).raw(partial);
    Ok(())
}

fn write_item(out: &mut JsonWriter, item: &Item<'_>) -> Result<(), Untranslatable> {
    for result in item.results() {
        write_texts(out.raw("tool: "), &texts(&result.parts)?).raw("\\n");
    }
    let texts = texts(&item.parts)?;
    if !texts.is_empty() || item.parts.is_empty() || item.has_calls() {
        let role = item.role_name().ok_or(Untranslatable::NoRole)?;
        write_texts(out.in_string(&role).raw(": "), &texts).raw("\\n");
    }
    Ok(())
}

fn texts<'a>(parts: &[Part<'a>]) -> Result<Vec<&'a str>, Untranslatable> {
    let text = |part: &Part<'a>| match part.content {
        Content::Text(text) => Some(Ok(text)),
        Content::Reasoning(_) | Content::Call(_) | Content::Result(_) => None,
        _ => Some(Err(Untranslatable::NotOnTgi("content that is not text"))),
    };
    parts.iter().flat_map(Part::leaves).filter_map(text).collect()
}

fn write_texts<'w>(out: &'w mut JsonWriter, texts: &[&str]) -> &'w mut JsonWriter {
    for (index, text) in texts.iter().enumerate() {
        out.raw(if index > 0 { "\\n" } else { "" }).raw(text);
    }
    out
}

fn write_parameters(out: &mut JsonWriter, sampling: &Sampling<'_>) {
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
        OutputFormat::Text => return,
        OutputFormat::AnyObject => {
            r#"{"type":"object","properties":{},"additionalProperties":true}"#
        }
        OutputFormat::Schema(format) => format.schema.raw(),
    };
    out.key("grammar").raw(r#"{"type":"json","value":"#).raw(schema).raw("}");
}
