//! The ways in which a backend needs a request changed.

mod order_check;

use std::fmt;

pub(crate) use self::order_check::OrderCheck;
use super::{Api, EngineError};
use crate::config::ApiStyle;
use crate::engines::{Engine, SystemOrder};

/// One change. It is made only for a backend that is known to need it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    /// It has no `/v1/messages`.
    MessagesAsChat,
    /// It has no `/v1/responses`.
    ResponsesAsChat,
    /// It has no `/v1/messages/count_tokens`, so the gateway answers.
    EstimatedCount,
    /// It refuses `stream_options`.
    NoStreamOptions,
    /// The output limit is more than the context or the API allows. It holds for one request.
    FittedLimit,
    /// Its template wants the user and the assistant to take turns, tools' results aside.
    AlternatingRoles,
    /// It refuses the ids that another server gave to tool calls.
    PlainCallIds,
    /// Its template takes one system message, which must be first, and no `developer` role.
    OneSystemMessage,
    /// It would render Claude Code's billing line, which differs between sessions.
    NoBillingLine,
    /// Of the kinds of tool, it has plain functions alone.
    PlainFunctions,
    /// It cannot read reasoning that a paid API has encrypted or signed.
    NoSealedReasoning,
    /// It takes no reasoning but what it has sealed itself.
    NoOpenReasoning,
    /// It refuses `max_tokens` in a chat, as OpenAI's reasoning models do.
    NewLimitName,
    /// It refuses `max_completion_tokens`.
    OldLimitName,
    /// It refuses the `reasoning_effort` that a translation would give it.
    NoReasoningEffort,
    /// It takes no field that only engines have.
    StandardFields,
}

impl Need {
    /// With their names in headers and reports. Of two that a refusal names, the first is tried first.
    const ALL: [(Self, &str); 16] = [
        (Self::MessagesAsChat, "messages_as_chat"),
        (Self::ResponsesAsChat, "responses_as_chat"),
        (Self::EstimatedCount, "estimated_count"),
        (Self::NoReasoningEffort, "no_reasoning_effort"),
        (Self::NoStreamOptions, "no_stream_options"),
        (Self::FittedLimit, "fitted_limit"),
        (Self::AlternatingRoles, "alternating_roles"),
        (Self::PlainCallIds, "plain_call_ids"),
        (Self::OneSystemMessage, "one_system_message"),
        (Self::NoBillingLine, "no_billing_line"),
        (Self::PlainFunctions, "plain_functions"),
        (Self::NoSealedReasoning, "no_sealed_reasoning"),
        (Self::NoOpenReasoning, "no_open_reasoning"),
        (Self::NewLimitName, "new_limit_name"),
        (Self::OldLimitName, "old_limit_name"),
        (Self::StandardFields, "standard_fields"),
    ];

    /// That of a backend which lacks this route, if the gateway can make up for it.
    pub(crate) fn without_route(api: Api) -> Option<Self> {
        match api {
            Api::Messages => Some(Self::MessagesAsChat),
            Api::Responses => Some(Self::ResponsesAsChat),
            Api::CountTokens => Some(Self::EstimatedCount),
            _ => None,
        }
    }

    /// Whether the words of a refusal point to it.
    pub(crate) fn is_named_in(self, refusal: &EngineError) -> bool {
        /// From validators, some of which do not name the field.
        const UNKNOWN_FIELD: &[&str] = &[
            "unknown field",
            "unknown parameter",
            "unknown name",
            "extra inputs",
            "extra fields",
            "extra_forbidden",
            "unrecognized",
        ];
        let says = |words| refusal.says(words);
        let says_field_is_unknown =
            || says(&["unsupported parameter", "is unsupported"]) || says(UNKNOWN_FIELD);
        match self {
            Self::MessagesAsChat | Self::ResponsesAsChat | Self::EstimatedCount => {
                refusal.lacks_route()
            }
            Self::NoStreamOptions => {
                says(&["stream_options", "include_usage", "stream options"]) || says(UNKNOWN_FIELD)
            }
            Self::FittedLimit => {
                let is_too_large =
                    says(&["max_tokens", "max_completion_tokens", "max_output_tokens"])
                        && says(&[
                            "too large",
                            "range",
                            "at most",
                            "less than",
                            "maximum",
                            "exceed",
                        ]);
                refusal.is_overflow() || (is_too_large && matches!(refusal.status, Some(400 | 422)))
            }
            Self::NoReasoningEffort => {
                says(&["reasoning_effort"]) && (says_field_is_unknown() || says(&["not support"]))
            }
            Self::AlternatingRoles => says(&["alternate", "role 'user' after"]),
            Self::PlainCallIds => {
                says(&["ids must be unique", "tool_use.id", "tool call id"])
                    || (says(&["call"]) && says(&["string too long"]))
            }
            Self::OneSystemMessage => says(&["system message", "role", "developer", "jinja"]),
            Self::NoBillingLine => says(&["x-anthropic-billing-header"]),
            Self::PlainFunctions => says(&["tool", "namespace"]),
            Self::NoSealedReasoning => says(&["encrypted", "signature", "redacted"]),
            // OpenAI looks a reasoning item up by its id, and wants its `content` empty.
            Self::NoOpenReasoning => {
                says(&["reasoning", "thinking", "item with id", "array too long"])
            }
            Self::NewLimitName => says(&["max_completion_tokens"]),
            Self::OldLimitName => says(&["max_completion_tokens"]) && says_field_is_unknown(),
            Self::StandardFields => says_field_is_unknown(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Needs(u32);

impl Needs {
    /// Those that the setting `repair` turns off.
    pub(crate) const REPAIRS: Self = Self::HARMLESS
        .and(Self::OF_FIELDS)
        .with(Need::NoReasoningEffort)
        .with(Need::AlternatingRoles)
        .with(Need::PlainCallIds)
        .with(Need::NoSealedReasoning)
        .with(Need::NoOpenReasoning);
    /// The repairs of a request's settings, which no recognised engine needs.
    pub(crate) const OF_FIELDS: Self =
        Self(0).with(Need::NewLimitName).with(Need::OldLimitName).with(Need::StandardFields);
    /// The repairs that every engine can take.
    pub(crate) const HARMLESS: Self =
        Self(0).with(Need::OneSystemMessage).with(Need::NoBillingLine).with(Need::PlainFunctions);

    /// What is known of this kind of backend beforehand. Most of it would cause no error.
    pub(crate) fn of_engine(engine: Engine, style: ApiStyle, is_paid: bool) -> Self {
        let quirks = engine.quirks();
        let has_only_chat = quirks.only_chat_and_completions || style == ApiStyle::TgiGenerate;
        let known = [
            (Need::MessagesAsChat, has_only_chat),
            (Need::ResponsesAsChat, has_only_chat),
            (Need::EstimatedCount, has_only_chat || !quirks.has_native_routes),
            (Need::OneSystemMessage, quirks.system_order == SystemOrder::Hoisted),
            // Anthropic's API reads the line.
            (Need::NoBillingLine, !quirks.drops_billing_line && !is_paid),
            (Need::PlainFunctions, quirks.has_partial_routes),
            // An unrecognised server may be a proxy for the API that sealed it.
            (Need::NoSealedReasoning, engine.is_recognised()),
        ];
        known.into_iter().filter_map(|(need, has)| has.then_some(need)).collect()
    }

    pub(crate) fn has(self, need: Need) -> bool {
        self.0 & (1 << need as u32) != 0
    }

    pub(crate) const fn with(self, need: Need) -> Self {
        Self(self.0 | 1 << need as u32)
    }

    /// Those that are in both.
    pub(crate) fn among(self, others: Self) -> Self {
        Self(self.0 & others.0)
    }

    pub(crate) const fn and(self, others: Self) -> Self {
        Self(self.0 | others.0)
    }

    pub(crate) fn except(self, others: impl Into<Self>) -> Self {
        Self(self.0 & !others.into().0)
    }

    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = Need> {
        Need::ALL.into_iter().map(|(need, _)| need).filter(move |&need| self.has(need))
    }

    pub(crate) fn names(self) -> impl Iterator<Item = &'static str> {
        Need::ALL.into_iter().filter_map(move |(need, name)| self.has(need).then_some(name))
    }
}

impl fmt::Display for Needs {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&Vec::from_iter(self.names()).join(", "))
    }
}

impl From<Need> for Needs {
    fn from(need: Need) -> Self {
        Self::default().with(need)
    }
}

impl FromIterator<Need> for Needs {
    fn from_iter<I: IntoIterator<Item = Need>>(needs: I) -> Self {
        needs.into_iter().fold(Self::default(), Self::with)
    }
}
