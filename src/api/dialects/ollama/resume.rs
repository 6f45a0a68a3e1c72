//! The request for the rest of a reply, for Ollama itself.

use super::fields::OllamaRequest;
use super::messages::{read_prompt, write_message};
use crate::api::Api;
use crate::api::dialects::openai::request::begin;
use crate::api::dialects::openai::resume::{Extension, refuse_any};
use crate::api::json::{Json, Patch};
use crate::api::neutral::Wording;
use crate::api::translate::{
    Decoder, Destination, Resume, SourceRequest, Translated, Translation, Untranslatable,
};

pub(super) fn request(
    api: Api,
    source: &SourceRequest<'_>,
    to: &Destination<'_>,
    resume: Resume<'_>,
) -> Result<Translated, Untranslatable> {
    let json = Json::checked_body(source.body);
    let request = OllamaRequest::read(json);
    let is_chat = api == Api::OllamaChat;
    if !is_chat && request.raw.as_bool() != Some(true) && !resume.text.is_empty() {
        return generate_as_chat(json, &request, source, to, resume);
    }
    let mut extension = Extension { body: source.body, patch: source.edits.clone() };
    spend_limit(&mut extension, request.options, resume);
    match (resume.text, is_chat) {
        ("", _) => {}
        (text, true) => extension.extend_messages(request.messages, text, true)?,
        (text, false) => extension.extend_prompt(request.prompt, text)?,
    }
    let path = if is_chat { "/api/chat" } else { "/api/generate" };
    Ok(Translated::new(path, extension.patch.applied_to(source.body)))
}

/// Only a chat can give a partial answer to a template.
fn generate_as_chat(
    json: Json<'_>,
    request: &OllamaRequest<'_>,
    source: &SourceRequest<'_>,
    to: &Destination<'_>,
    resume: Resume<'_>,
) -> Result<Translated, Untranslatable> {
    const REWRITTEN: [&str; 5] = ["model", "messages", "prompt", "system", "images"];
    let OllamaRequest { template, context, suffix, system, prompt, images, .. } = *request;
    refuse_any([("template", template), ("context", context), ("suffix", suffix)])?;
    let mut out = begin(source, to);
    for (key, value) in json.members() {
        let name = key.name().unwrap_or_default();
        if !REWRITTEN.iter().any(|rewritten| name.eq_ignore_ascii_case(rewritten)) {
            out.member(key, value);
        }
    }
    out.key("messages").raw("[");
    read_prompt(system, prompt, images)?.iter().for_each(|item| write_message(out.item(), item));
    out.raw(r#",{"role":"assistant","content":"#).string(resume.text).raw("}]}");
    let mut body = out.finish()?;
    let mut extension = Extension { body: &body, patch: Patch::default() };
    spend_limit(&mut extension, OllamaRequest::read(Json::checked_body(&body)).options, resume);
    extension.patch.apply_in_place(&mut body);
    let (decoder, wording) = (Decoder::Of(Api::OllamaChat), Wording::of(source, to));
    let reply = Translation::new(Api::OllamaGenerate, decoder, wording, to.engine);
    Ok(Translated { reply: Some(Box::new(reply)), ..Translated::new("/api/chat", body) })
}

fn spend_limit(extension: &mut Extension<'_>, options: Json<'_>, resume: Resume<'_>) {
    if let Some(left) = resume.tokens_left {
        extension.replace(options.get("num_predict"), left);
    }
}
