//! The repair of a request's fields for a paid API, which refuses those that it does not know.
//!
//! A field that constrains the reply, such as `grammar`, stays, for that API to refuse by name.

use crate::api::neutral::{Fields, Request};
use crate::api::translate::Warnings;
use crate::api::{Api, Json, Need, Needs};

/// The name of a chat's output limit. OpenAI's reasoning models refuse the older one.
pub(crate) fn limit_field(needs: Needs) -> &'static str {
    if needs.has(Need::StandardFields) { "max_completion_tokens" } else { "max_tokens" }
}

/// Whether a request with this field might be changed, as it is or translated.
pub(crate) fn may_be_nonstandard(api: Api, field: &str) -> bool {
    match (api, field) {
        (Api::Chat | Api::Messages, "max_tokens") | (Api::Responses, "max_output_tokens") => true,
        (Api::OllamaChat | Api::OllamaGenerate, "options") | (Api::Messages, "top_k") => true,
        _ => is_engines_own(api, field),
    }
}

fn is_engines_own(api: Api, field: &str) -> bool {
    match field {
        "top_k" => api != Api::Messages,
        "seed" | "presence_penalty" | "frequency_penalty" => {
            matches!(api, Api::Messages | Api::CountTokens | Api::Responses)
        }
        "min_p"
        | "typical_p"
        | "top_n_sigma"
        | "repetition_penalty"
        | "repeat_penalty"
        | "repeat_last_n"
        | "length_penalty"
        | "mirostat"
        | "mirostat_tau"
        | "mirostat_eta"
        | "min_tokens"
        | "ignore_eos"
        | "stop_token_ids"
        | "skip_special_tokens"
        | "chat_template_kwargs"
        | "cache_prompt"
        | "n_keep"
        | "cache_salt"
        | "extra_key"
        | "priority" => true,
        _ => false,
    }
}

/// Of a request that is translated.
pub(super) fn keep_standard_options(request: &mut Request<'_>) {
    let Request { sampling, warnings, .. } = request;
    for (name, _) in sampling.options.extract_if(.., |(name, _)| is_engines_own(Api::Chat, name)) {
        warnings.ignored(name);
    }
    sampling.thinking = None;
}

/// Of a request that stays in its own API. Returns whether any was changed.
pub(super) fn keep_standard(api: Api, fields: &mut Fields<'_>, warnings: &mut Warnings) -> bool {
    let has_newer_limit = !fields.get("max_completion_tokens").is_null();
    let mut has_changed = false;
    fields.0.retain_mut(|field| match &*field.name {
        "max_tokens" if api == Api::Chat => {
            (field.key, has_changed) = (Json::checked(r#""max_completion_tokens""#), true);
            !has_newer_limit
        }
        "max_completion_tokens" => !field.value.is_null(),
        name if is_engines_own(api, name) => {
            warnings.ignored(name);
            has_changed = true;
            false
        }
        _ => true,
    });
    has_changed
}
