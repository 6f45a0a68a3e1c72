//! The repairs of a request's fields for a paid API, which refuses those that it does not know.
//!
//! A field that constrains the reply, such as `grammar`, stays, for that API to refuse by name.

use crate::api::neutral::{NeutralRequest, RequestFields, is_engines_tuning};
use crate::api::translate::Warnings;
use crate::api::{Api, Json, Need, Needs};

const OLD_LIMIT: &str = "max_tokens";
const NEW_LIMIT: &str = "max_completion_tokens";

/// The name of a chat's output limit.
pub(crate) fn limit_field(needs: Needs) -> &'static str {
    if needs.has(Need::NewLimitName) { NEW_LIMIT } else { OLD_LIMIT }
}

/// The needs that might change a request with this field, as it is or translated.
pub(crate) fn changed_with_field(api: Api, field: &str) -> Needs {
    match (api, field) {
        (Api::Chat | Api::Messages, OLD_LIMIT) | (Api::Responses, "max_output_tokens") => {
            Need::NewLimitName.into()
        }
        (Api::Chat, NEW_LIMIT) => Need::OldLimitName.into(),
        (Api::OllamaChat | Api::OllamaGenerate, "options") => {
            Needs::from(Need::NewLimitName).with(Need::StandardFields)
        }
        (Api::Messages, "output_config" | "reasoning_effort")
        | (Api::Responses, "reasoning" | "reasoning_effort")
        | (Api::OllamaChat | Api::OllamaGenerate, "think") => Need::NoReasoningEffort.into(),
        (Api::Messages, "top_k") => Need::StandardFields.into(),
        _ => Needs::from_iter(is_engines_own(api, field).then_some(Need::StandardFields)),
    }
}

fn is_engines_own(api: Api, field: &str) -> bool {
    match field {
        "top_k" => api != Api::Messages,
        "seed" | "presence_penalty" | "frequency_penalty" => {
            matches!(api, Api::Messages | Api::CountTokens | Api::Responses)
        }
        _ => is_engines_tuning(field),
    }
}

/// Of a request that is translated.
pub(super) fn keep_standard_options(request: &mut NeutralRequest<'_>) {
    request.keep_options(|name| !is_engines_tuning(name));
    request.sampling.thinking = None;
}

/// Of a request that stays in its own API. Returns whether any was changed.
pub(super) fn repair(
    api: Api,
    needs: Needs,
    fields: &mut RequestFields<'_>,
    warnings: &mut Warnings,
) -> bool {
    let count = fields.0.len();
    if needs.has(Need::StandardFields) {
        for field in fields.0.extract_if(.., |field| is_engines_own(api, &field.name)) {
            warnings.ignored(&field.name);
        }
    }
    let is_renamed = match api {
        Api::Chat if needs.has(Need::NewLimitName) => {
            name_limit(fields, r#""max_completion_tokens""#)
        }
        Api::Chat if needs.has(Need::OldLimitName) => name_limit(fields, r#""max_tokens""#),
        _ => false,
    };
    is_renamed || fields.0.len() < count
}

/// Leaves one output limit, under `key`. Where there are both, engines go by the newer.
fn name_limit(fields: &mut RequestFields<'_>, key: &'static str) -> bool {
    let beaten = if fields.get(NEW_LIMIT).is_null() { NEW_LIMIT } else { OLD_LIMIT };
    fields.0.retain(|field| field.name != beaten);
    let mut is_renamed = false;
    for field in fields.0.iter_mut().filter(|it| it.name == OLD_LIMIT || it.name == NEW_LIMIT) {
        is_renamed |= std::mem::replace(&mut field.key, Json::checked(key)).raw() != key;
    }
    is_renamed
}
