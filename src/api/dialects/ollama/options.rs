//! Ollama's `options`, `format`, `think` and `logprobs`, under each engine's own names.

use super::fields::OllamaRequest;
use crate::api::Json;
use crate::api::dialects::tgi;
use crate::api::neutral::{OutputFormat, Sampling};
use crate::api::translate::{Destination, Untranslatable, Warnings};
use crate::config::ApiStyle;

/// The sampling options that some engines lack, each with the values that mean "off" or are
/// Ollama's default. Those ask for no more than leaving the option out does.
const SAMPLERS: [(&str, &[f64]); 7] = [
    ("top_k", &[0.0, -1.0, 40.0]),
    ("min_p", &[0.0]),
    ("typical_p", &[1.0]),
    ("tfs_z", &[1.0]),
    ("repeat_penalty", &[1.0, 1.1]),
    ("repeat_last_n", &[-1.0, 64.0]),
    ("mirostat", &[0.0]),
];
/// They say how Ollama runs a model, and leave the answer as it is.
const RUNNER_OPTIONS: [&str; 10] = [
    "num_batch",
    "num_gpu",
    "main_gpu",
    "num_thread",
    "numa",
    "low_vram",
    "f16_kv",
    "use_mmap",
    "use_mlock",
    "draft_num_predict",
];
const AS_IN_OPENAI: [&str; 6] =
    ["temperature", "top_p", "seed", "stop", "presence_penalty", "frequency_penalty"];

pub(super) struct OllamaOptions<'a> {
    pub(super) sampling: Sampling<'a>,
    pub(super) warnings: Warnings,
}

impl<'a> OllamaOptions<'a> {
    pub(super) fn read(
        request: &OllamaRequest<'a>,
        is_chat: bool,
        to: &Destination<'_>,
    ) -> Result<Self, Untranslatable> {
        if !request.options.is_null() && !request.options.is_object() {
            return Err(Untranslatable::WrongType { field: "options", expected: "an object" });
        }
        let sampling = Sampling { format: format(request.format)?, ..Sampling::default() };
        let mut options = Self { sampling, warnings: Warnings::default() };
        for (option, value) in request.options.members().filter(|(_, value)| !value.is_null()) {
            options.add(&option.name().unwrap_or_default(), value, to)?;
        }
        for (name, value) in
            [("logprobs", request.logprobs), ("top_logprobs", request.top_logprobs)]
        {
            match (value.is_set(), is_chat) {
                (true, true) => options.sampling.set(name, value),
                (true, false) => return Err(Untranslatable::NotWithRaw(name)),
                (false, _) => {}
            }
        }
        options.think(request.think, is_chat, to)?;
        Ok(options)
    }

    fn add(
        &mut self,
        option: &str,
        value: Json<'a>,
        to: &Destination<'_>,
    ) -> Result<(), Untranslatable> {
        let number = value.as_f64().unwrap_or(1.0);
        match (option, name_on(option, to)) {
            ("num_predict", _) => {
                self.sampling.max_tokens = to.output_limit(value).filter(|&n| n > 0)
            }
            ("seed", _) if number < 0.0 => {}
            ("stop", _) if !value.is_set() => {}
            // Zero turns it off in Ollama and is refused by SGLang.
            (_, Some("top_k")) if number <= 0.0 => self.sampling.set("top_k", Json::checked("-1")),
            (_, Some(name)) => self.sampling.set(name, value),
            (_, None) if RUNNER_OPTIONS.contains(&option) => {}
            (_, None) => match SAMPLERS.iter().find(|(name, _)| *name == option) {
                // Ollama holds them as 32-bit floats, which a client may write out in full.
                Some((name, usual)) if !usual.iter().any(|&it| it as f32 == number as f32) => {
                    return Err(Untranslatable::NeedsOllama(name));
                }
                _ => self.warnings.ignored(option),
            },
        }
        Ok(())
    }

    fn think(
        &mut self,
        think: Json<'a>,
        is_chat: bool,
        to: &Destination<'_>,
    ) -> Result<(), Untranslatable> {
        let (on, level) = (think.as_bool(), think.name());
        if think.is_null() {
            return Ok(());
        }
        if on.is_none() && level.is_none() {
            let expected = "true, false or a level such as \"high\"";
            return Err(Untranslatable::WrongType { field: "think", expected });
        }
        let quirks = to.quirks();
        if is_chat && level.is_some() {
            self.sampling.set("reasoning_effort", think);
        }
        let is_carried =
            quirks.takes_template_arguments || (level.is_some() && quirks.takes_reasoning_effort);
        match (is_chat, on) {
            (true, _) if is_carried => {}
            (false, Some(false)) => {}
            // A model that can think does so unasked, and a raw prompt has no template to switch.
            (true, Some(true)) | (false, _) => self.warnings.ignored("think"),
            (true, _) => return Err(Untranslatable::NeedsOllama("think")),
        }
        self.sampling.thinking = is_chat.then_some(on.unwrap_or(true));
        Ok(())
    }
}

fn name_on(option: &str, to: &Destination<'_>) -> Option<&'static str> {
    let of_style = if to.style == ApiStyle::TgiGenerate { tgi::SAMPLING_OPTIONS } else { &[] };
    let mut own = of_style.iter().chain(to.quirks().sampling_options);
    let shared = AS_IN_OPENAI.into_iter().find(|name| *name == option);
    shared.or_else(|| own.find(|(ollamas, _)| *ollamas == option).map(|(_, name)| *name))
}

fn format(format: Json<'_>) -> Result<OutputFormat<'_>, Untranslatable> {
    match format.name().as_deref() {
        _ if format.is_null() => Ok(OutputFormat::Text),
        _ if format.is_object() => Ok(OutputFormat::of_schema(format)),
        Some("") => Ok(OutputFormat::Text),
        Some("json") => Ok(OutputFormat::AnyObject),
        _ => Err(Untranslatable::WrongType {
            field: "format",
            expected: "\"json\" or a JSON schema",
        }),
    }
}
