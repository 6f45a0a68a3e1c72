//! An Ollama request for a backend of another kind.

use super::echo::Echo;
use super::embeddings::EmbeddingsReply;
use super::messages::{write_content, write_messages};
use super::options::Options;
use super::reply::OllamaReply;
use crate::api::Api;
use crate::api::dialects::openai::{self, resume};
use crate::api::dialects::tgi::request::{self as tgi, TgiRequest};
use crate::api::edit::ASK_FOR_USAGE;
use crate::api::json::{Json, Patch, Writer};
use crate::api::translate::{
    Destination, Format, Prompt, Source, Translated, Untranslatable, list, text,
};
use crate::config::ApiStyle;
use crate::engines::Quirks;

macro_rules! request {
    ($($field:ident)*) => {
        /// The fields that a translation reads.
        pub(super) struct OllamaRequest<'a> { $(pub(super) $field: Json<'a>,)* }

        impl<'a> OllamaRequest<'a> {
            pub(super) fn read(request: Json<'a>) -> Self {
                let [$($field),*] = request.pick_in_any_case([$(stringify!($field)),*]);
                Self { $($field),* }
            }
        }
    };
}

request! {
    messages tools prompt system images suffix raw template context
    stream options format think logprobs top_logprobs
    input dimensions truncate
    cache_salt extra_key
}

impl<'a> OllamaRequest<'a> {
    /// For `/api/chat` or `/api/generate`.
    pub(super) fn generation(
        &self,
        api: Api,
        source: &Source<'_>,
        to: &Destination<'_>,
    ) -> Result<Translated, Untranslatable> {
        let prompt = self.prompt(api, to.quirks())?;
        let is_chat = !matches!(prompt, Prompt::Plain(_));
        let mut options = Options::read(self, is_chat, to)?;
        // Ollama generates until the model stops. Most completions stop after a few tokens.
        if !is_chat && !to.quirks().completes_without_limit {
            let spent = to.resume.map_or(0, |resume| resume.tokens);
            options
                .sampling
                .max_tokens
                .get_or_insert(to.bounds.longest_reply().saturating_sub(spent).max(1));
        }
        let (tools, suffix) = match api {
            Api::OllamaChat => (list("tools", self.tools)?, Json::default()),
            _ => (Json::default(), self.suffix),
        };
        if suffix.is_set() {
            options.sampling.set("suffix", suffix);
        }
        let stream = self.stream.as_bool() != Some(false);
        let reply = |echo| Box::new(OllamaReply::new(api, to, echo, source.now));
        if to.style == ApiStyle::TgiGenerate {
            let Options { mut sampling, warnings, .. } = options;
            sampling.set("tools", tools);
            let request = TgiRequest { prompt, sampling, stream, wants_usage: true, warnings };
            return request.send(source, to, Some(reply(None)));
        }

        let asked_usage = stream && to.ask_usage;
        let mut out = begin(source, to);
        let last_message = write_prompt(&mut out, prompt, to.quirks())?;
        let open_turn = last_message.filter(|message| resume::is_open_turn(*message));
        let repeated = open_turn.filter(|_| !stream && to.quirks().repeats_partial_message);
        let reply =
            reply(repeated.map(|message| Echo::of(message.pick_in_any_case(["content"])[0])));
        write_tools(&mut out, tools);
        write_options(&mut out, &options);
        // Not Ollama's own, but without them tenants would share the engine's cache.
        for (name, salt) in [("cache_salt", self.cache_salt), ("extra_key", self.extra_key)] {
            out.field_if_some(name, Some(salt).filter(|salt| salt.is_set()));
        }
        for (name, value) in resume::fields_that_continue(to.quirks()) {
            out.field_if_some(name, open_turn.map(|_| value));
        }
        out.field("stream", stream)
            .field_if_some("stream_options", asked_usage.then_some(ASK_FOR_USAGE));
        out.raw("}");
        let mut body = out.finish()?;
        let sent_as = if is_chat { Api::Chat } else { Api::Completions };
        if let Some(partial) = to.resume {
            let mut extension = resume::Extension { body: &body, patch: Patch::default() };
            extension.ask_for_rest(sent_as, Json::checked_body(&body), partial, to.quirks())?;
            extension.patch.apply_in_place(&mut body);
        }
        let translated = Translated::new(openai::path(sent_as), body);
        Ok(Translated { warnings: options.warnings, asked_usage, reply: Some(reply), ..translated })
    }

    /// Whether [`Self::generation`] could say all that shapes the reply. It writes nothing.
    pub(super) fn is_carried_to(&self, api: Api, to: &Destination<'_>) -> bool {
        self.prompt(api, to.quirks()).is_ok_and(|prompt| {
            let options = Options::read(self, !matches!(prompt, Prompt::Plain(_)), to);
            options.is_ok_and(|Options { sampling, .. }| {
                let fields =
                    [("tools", self.tools), ("suffix", self.suffix), ("images", self.images)];
                let mut fields = fields.into_iter().chain(sampling.options);
                to.style != ApiStyle::TgiGenerate
                    || !fields.any(|(name, value)| tgi::lacks(name, value))
            })
        })
    }

    /// For `/api/embed` or `/api/embeddings`.
    pub(super) fn embedding(
        &self,
        api: Api,
        source: &Source<'_>,
        to: &Destination<'_>,
    ) -> Result<Translated, Untranslatable> {
        // Ollama cuts a long input to the context unless told not to. Other engines refuse it.
        let truncates = to.quirks().truncates_on_request && self.truncate.as_bool() != Some(false);
        let mut out = begin(source, to);
        out.field("input", if api == Api::OllamaEmbed { self.input } else { self.prompt })
            .field("encoding_format", r#""float""#)
            .field_if_some("dimensions", Some(self.dimensions).filter(|given| given.is_set()))
            .field_if_some("truncate_prompt_tokens", truncates.then_some(-1))
            .raw("}");
        let dimensions = self
            .dimensions
            .as_u64()
            .filter(|&count| count > 0)
            .map_or(usize::MAX, |count| count as usize);
        let reply = Box::new(EmbeddingsReply { api, model: to.client_model.into(), dimensions });
        let translated = Translated::new(openai::path(Api::Embeddings), out.finish()?);
        Ok(Translated { reply: Some(reply), ..translated })
    }

    fn prompt(&self, api: Api, quirks: &Quirks) -> Result<Prompt<'a>, Untranslatable> {
        if api == Api::OllamaChat {
            return Ok(Prompt::Messages(list("messages", self.messages)?));
        }
        let suffix = if quirks.takes_suffix { Json::default() } else { self.suffix };
        let ollamas_own =
            [("template", self.template), ("context", self.context), ("suffix", suffix)];
        if let Some((field, _)) = ollamas_own.into_iter().find(|(_, value)| value.is_set()) {
            return Err(Untranslatable::NeedsOllama(field));
        }
        let prompt = text("prompt", self.prompt)?;
        if self.raw.as_bool() != Some(true) && !self.suffix.is_set() {
            let system = text("system", self.system)?;
            return Ok(Prompt::Turn { system, text: prompt, images: self.images });
        }
        let for_a_template = [("images", self.images), ("system", self.system)];
        match for_a_template.into_iter().find(|(_, value)| value.is_set()) {
            Some((field, _)) => Err(Untranslatable::NotWithRaw(field)),
            None => Ok(Prompt::Plain(prompt)),
        }
    }
}

/// Opens the new request's object, and names the model.
pub(super) fn begin(source: &Source<'_>, to: &Destination<'_>) -> Writer {
    let mut out = Writer::for_source(source.body.len());
    out.raw("{");
    if let Some(model) = to.model {
        out.key("model").string(model);
    }
    out
}

/// Returns the client's last message, if it sent messages.
fn write_prompt<'a>(
    out: &mut Writer,
    prompt: Prompt<'a>,
    quirks: &Quirks,
) -> Result<Option<Json<'a>>, Untranslatable> {
    let mut last = None;
    match prompt {
        Prompt::Plain(prompt) => out.field("prompt", prompt),
        Prompt::Messages(messages) => {
            last = write_messages(out.key("messages").raw("["), messages, quirks)?;
            out.raw("]")
        }
        Prompt::Turn { system, text, images } => {
            write_system(out.key("messages").raw("["), system);
            write_content(out.item().raw(r#"{"role":"user""#), text, images)?;
            out.raw("}]")
        }
    };
    Ok(last)
}

pub(super) fn write_system(out: &mut Writer, system: Json<'_>) {
    if system.is_set() {
        out.raw(r#"{"role":"system""#).field("content", system).raw("}");
    }
}

/// Ollama lets a tool leave its `type` out.
fn write_tools(out: &mut Writer, tools: Json<'_>) {
    if tools.is_set() {
        out.key("tools").raw("[");
        for [function] in tools.items().map(|tool| tool.pick_in_any_case(["function"])) {
            out.item().raw(r#"{"type":"function""#).field("function", function).raw("}");
        }
        out.raw("]");
    }
}

fn write_options(out: &mut Writer, options: &Options<'_>) {
    out.field_if_some("max_tokens", options.sampling.max_tokens);
    out.field_if_some("chat_template_kwargs", options.template_arguments.as_ref());
    for (name, value) in &options.sampling.options {
        out.field(name, value);
    }
    match options.sampling.format {
        Format::Text => out,
        Format::AnyObject => out.field("response_format", r#"{"type":"json_object"}"#),
        Format::Schema(schema) => out
            .field("response_format", r#"{"type":"json_schema","json_schema":{"name":"format""#)
            .field("schema", schema)
            .raw("}}"),
    };
}
