//! An Ollama request for a backend of another kind.

use super::embeddings::EmbeddingsReply;
use super::fields::OllamaRequest;
use super::messages::{read_messages, read_prompt, read_tools};
use super::options::OllamaOptions;
use crate::api::dialects::openai::request::{begin, send};
use crate::api::dialects::{openai, tgi};
use crate::api::neutral::{NeutralRequest, Turns, Wording};
use crate::api::translate::{Destination, SourceRequest, Translated, Untranslatable, text};
use crate::api::{Api, Json};
use crate::config::ApiStyle;
use crate::engines::Quirks;

impl<'a> OllamaRequest<'a> {
    /// For `/api/chat` or `/api/generate`.
    pub(super) fn generation(
        &self,
        api: Api,
        source: &SourceRequest<'_>,
        to: &Destination<'_>,
    ) -> Result<Translated, Untranslatable> {
        let plain_prompt = self.plain_prompt(api, to.quirks())?;
        let OllamaOptions { mut sampling, warnings } =
            OllamaOptions::read(self, plain_prompt.is_none(), to)?;
        // Ollama generates until the model stops. Most completions stop after a few tokens.
        if plain_prompt.is_some() && !to.quirks().completes_without_limit {
            let spent = to.resume.map_or(0, |resume| resume.tokens);
            sampling
                .max_tokens
                .get_or_insert(to.bounds.longest_reply().saturating_sub(spent).max(1));
        }
        let suffix = if api == Api::OllamaChat { Json::default() } else { self.suffix };
        // The salts are not Ollama's own, but without them tenants would share the engine's cache.
        let passed =
            [("suffix", suffix), ("cache_salt", self.cache_salt), ("extra_key", self.extra_key)];
        sampling.options.extend(passed.into_iter().filter(|(_, value)| value.is_set()));
        let (turns, tools) = match api {
            Api::OllamaChat => (read_messages(self.messages)?, read_tools(self.tools)?),
            _ if plain_prompt.is_some() => Default::default(),
            _ => {
                let items = read_prompt(self.system, self.prompt, self.images)?;
                (Turns::new::<Untranslatable>(None, items.into_iter().map(Ok)), Vec::new())
            }
        };
        let request = NeutralRequest {
            turns,
            plain_prompt,
            tools,
            sampling,
            stream: self.stream.as_bool() != Some(false),
            warnings,
            ..NeutralRequest::default()
        };
        send(request, api, Wording::of(source, to), source, to)
    }

    /// Whether [`Self::generation`] could say all that shapes the reply. It writes nothing.
    pub(super) fn is_carried_to(&self, api: Api, to: &Destination<'_>) -> bool {
        self.plain_prompt(api, to.quirks()).is_ok_and(|plain_prompt| {
            let options = OllamaOptions::read(self, plain_prompt.is_none(), to);
            options.is_ok_and(|OllamaOptions { sampling, .. }| {
                let fields =
                    [("tools", self.tools), ("suffix", self.suffix), ("images", self.images)];
                let mut fields = fields.into_iter().chain(sampling.options);
                to.style != ApiStyle::TgiGenerate
                    || !fields.any(|(name, value)| tgi::request::lacks(name, value))
            })
        })
    }

    /// For `/api/embed` or `/api/embeddings`.
    pub(super) fn embedding(
        &self,
        api: Api,
        source: &SourceRequest<'_>,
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

    /// The prompt, if it is to pass through no chat template.
    fn plain_prompt(&self, api: Api, quirks: &Quirks) -> Result<Option<Json<'a>>, Untranslatable> {
        if api == Api::OllamaChat {
            return Ok(None);
        }
        let suffix = if quirks.takes_suffix { Json::default() } else { self.suffix };
        let ollamas_own =
            [("template", self.template), ("context", self.context), ("suffix", suffix)];
        if let Some((field, _)) = ollamas_own.into_iter().find(|(_, value)| value.is_set()) {
            return Err(Untranslatable::NeedsOllama(field));
        }
        let prompt = text("prompt", self.prompt)?;
        if self.raw.as_bool() != Some(true) && !self.suffix.is_set() {
            return Ok(None);
        }
        let for_a_template = [("images", self.images), ("system", self.system)];
        match for_a_template.into_iter().find(|(_, value)| value.is_set()) {
            Some((field, _)) => Err(Untranslatable::NotWithRaw(field)),
            None => Ok(Some(prompt)),
        }
    }
}
