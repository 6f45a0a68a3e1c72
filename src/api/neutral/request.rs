//! A request for a reply. It borrows from the client's body, so that a translation writes one copy.

use std::borrow::Cow;

use super::{Tool, ToolChoice, Turns};
use crate::api::json::{Json, MOST_ELEMENTS, Object, TooMany};
use crate::api::neutral::Warnings;

#[derive(Default)]
pub(crate) struct NeutralRequest<'a> {
    pub(crate) turns: Turns<'a>,
    /// In place of turns, a prompt that passes through no chat template.
    pub(crate) plain_prompt: Option<Json<'a>>,
    /// Its turns go on from a conversation that the server has stored.
    pub(crate) follows_stored: bool,
    pub(crate) tools: Vec<Tool<'a>>,
    pub(crate) tool_choice: ToolChoice<'a>,
    pub(crate) parallel_calls: Option<bool>,
    pub(crate) sampling: Sampling<'a>,
    pub(crate) stream: bool,
    pub(crate) warnings: Warnings,
}

/// How the reply is to be generated.
#[derive(Default)]
pub(crate) struct Sampling<'a> {
    pub(crate) max_tokens: Option<u64>,
    pub(crate) format: OutputFormat<'a>,
    /// Whether the template is to let the model think.
    pub(crate) thinking: Option<bool>,
    /// Under the names that an OpenAI request to the backend would have.
    pub(crate) options: Vec<(&'static str, Json<'a>)>,
}

#[derive(Clone, Copy, Default)]
pub(crate) enum OutputFormat<'a> {
    #[default]
    Text,
    AnyObject,
    Schema(Schema<'a>),
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Schema<'a> {
    pub(crate) schema: Json<'a>,
    pub(crate) name: Json<'a>,
    pub(crate) description: Json<'a>,
    pub(crate) strict: Option<bool>,
}

/// The members of a request's object, in the client's order.
pub(crate) struct RequestFields<'a>(pub(crate) Vec<RequestField<'a>>);

pub(crate) struct RequestField<'a> {
    pub(crate) name: Cow<'a, str>,
    pub(crate) key: Json<'a>,
    pub(crate) value: Json<'a>,
}

impl NeutralRequest<'_> {
    /// Leaves out the other options, and warns of them.
    pub(crate) fn keep_options(&mut self, is_taken: impl Fn(&str) -> bool) {
        for (name, _) in self.sampling.options.extract_if(.., |(name, _)| !is_taken(name)) {
            self.warnings.ignored(name);
        }
    }
}

impl<'a> Sampling<'a> {
    pub(crate) fn get(&self, name: &str) -> Json<'a> {
        self.options
            .iter()
            .find(|(key, _)| *key == name)
            .map(|(_, value)| *value)
            .unwrap_or_default()
    }

    pub(crate) fn set(&mut self, name: &'static str, value: Json<'a>) {
        self.options.retain(|(key, _)| *key != name);
        self.options.push((name, value));
    }
}

impl<'a> OutputFormat<'a> {
    pub(crate) fn of_schema(schema: Json<'a>) -> Self {
        Self::Schema(Schema { schema, ..Schema::default() })
    }
}

impl<'a> RequestFields<'a> {
    /// With `any_case`, the names are in lower case.
    pub(crate) fn of(request: Object<'a>, any_case: bool) -> Result<Self, TooMany> {
        let field = |(key, value): (Json<'a>, _)| {
            let name = key.name().unwrap_or_default();
            let name = if any_case { name.to_ascii_lowercase().into() } else { name };
            RequestField { name, key, value }
        };
        let fields: Vec<_> = request.members().take(MOST_ELEMENTS + 1).map(field).collect();
        if fields.len() > MOST_ELEMENTS { Err(TooMany) } else { Ok(Self(fields)) }
    }

    pub(crate) fn get(&self, name: &str) -> Json<'a> {
        self.0.iter().rfind(|field| field.name == name).map(|field| field.value).unwrap_or_default()
    }
}
