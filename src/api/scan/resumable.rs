//! The fields of a request that bear on saving its reply when the engine dies.

use super::Scan;
use crate::api::relay::Withholding;
use crate::api::{Api, Json};

/// Why a second engine could not faithfully go on from the text so far. A later one rules out more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ResumeObstacle {
    /// What the client gets would not line up, but the request can be sent again.
    Mismatch,
    /// The same, for a grammar, which would start again.
    Format,
    /// The reply must be one engine's, from its first event.
    NoSeam,
    /// The request depends on one engine's state.
    OneEngine,
}

pub(super) fn obstacle(api: Api, key: &str, value: Json<'_>) -> Option<ResumeObstacle> {
    use ResumeObstacle::{Format, Mismatch, NoSeam, OneEngine};
    let is_format = |format: Json<'_>| format.is_set() && !format.get("type").is("text");
    let is_free = |choice: Json<'_>| choice.is("auto") || choice.is("none");
    let (obstacle, applies) = match key {
        "logprobs" | "prompt_logprobs" => {
            (Mismatch, !value.is_null() && value.as_bool() != Some(false))
        }
        "top_logprobs" | "n_probs" | "echo" | "return_token_ids" => (Mismatch, value.is_set()),
        // The model may have reasoned, unseen.
        "include_reasoning" => (Mismatch, value.as_bool() == Some(false)),
        // The engine would not read the text that is added.
        "input_ids" | "prompt_embeds" => (Mismatch, value.is_set()),
        "response_format" | "output_format" => (Format, is_format(value)),
        "text" | "output_config" => (Format, is_format(value.get("format"))),
        "tool_choice" => (Format, value.is_set() && !is_free(value) && !is_free(value.get("type"))),
        "format" | "structured_outputs" | "guided_json" | "guided_regex" | "guided_choice"
        | "guided_grammar" | "grammar" | "json_schema" | "regex" | "ebnf" => {
            (Format, !matches!(value.raw(), "null" | "false" | r#""""#))
        }
        // There is more than one text.
        "n" | "n_cmpl" | "best_of" => (NoSeam, value.is_set() && value.as_u64() != Some(1)),
        "use_beam_search" => (NoSeam, value.is_set()),
        // It is asked for later by an id, which only the engine that began it would know.
        "store" => (NoSeam, api == Api::Responses && value.is_set()),
        "previous_response_id" | "background" | "conversation" => {
            (OneEngine, api == Api::Responses && value.is_set())
        }
        "session_params" | "kv_transfer_params" => (OneEngine, value.is_set()),
        _ => return None,
    };
    applies.then_some(obstacle)
}

impl Scan {
    /// A response is stored unless its request says otherwise.
    pub(crate) fn asks_to_store(&self, api: Api) -> bool {
        api == Api::Responses && !self.declines_storing
    }

    /// Has as much of the reply withheld as it takes to send the request again.
    pub(crate) fn withhold_for_resuming(&mut self, api: Api) {
        self.withholding = match self.obstacle {
            _ if !self.stream || !api.has_known_replies() || api == Api::Completions => {
                Withholding::Nothing
            }
            Some(ResumeObstacle::OneEngine) => Withholding::Nothing,
            Some(ResumeObstacle::NoSeam) if self.tools => Withholding::Everything,
            Some(ResumeObstacle::NoSeam) => Withholding::Nothing,
            Some(ResumeObstacle::Format) => Withholding::AllButReasoning,
            _ if self.tools => Withholding::AllButReasoning,
            Some(ResumeObstacle::Mismatch) | None => Withholding::IfItReasons,
        };
    }
}
