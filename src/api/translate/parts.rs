//! The parts of a request, as they pass from one dialect to another.

use super::Untranslatable;
use crate::api::Json;

/// What the model is to answer or go on from.
#[derive(Clone, Copy)]
pub(crate) enum Prompt<'a> {
    Messages(Json<'a>),
    /// One turn of a user.
    Turn {
        system: Json<'a>,
        text: Json<'a>,
        images: Json<'a>,
    },
    /// It passes through no chat template.
    Plain(Json<'a>),
}

#[derive(Clone, Copy, Default)]
pub(crate) enum Format<'a> {
    #[default]
    Text,
    AnyObject,
    Schema(Json<'a>),
}

/// How the reply is to be generated.
#[derive(Default)]
pub(crate) struct Sampling<'a> {
    pub(crate) max_tokens: Option<u64>,
    pub(crate) format: Format<'a>,
    /// Under the names that an OpenAI request to the backend would have.
    pub(crate) options: Vec<(&'static str, Json<'a>)>,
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

/// A field that is a string, which null is read as.
pub(crate) fn text<'a>(field: &'static str, value: Json<'a>) -> Result<Json<'a>, Untranslatable> {
    match value {
        _ if value.is_string() => Ok(value),
        _ if value.is_null() => Ok(Json::checked(r#""""#)),
        _ => Err(Untranslatable::WrongType { field, expected: "a string" }),
    }
}

/// A field that is a list, or null.
pub(crate) fn list<'a>(field: &'static str, value: Json<'a>) -> Result<Json<'a>, Untranslatable> {
    let is_list = value.is_array() || value.is_null();
    is_list.then_some(value).ok_or(Untranslatable::WrongType { field, expected: "an array" })
}

/// Lines for a response header: few, short and plain, whatever the client sent.
#[derive(Default)]
pub(crate) struct Warnings(pub(crate) Vec<String>);

impl Warnings {
    const MOST: usize = 16;
    const LONGEST_NAME: usize = 40;

    pub(crate) fn ignored(&mut self, option: &str) {
        let plain = |c: char| if c.is_ascii_alphanumeric() || c == '_' { c } else { '?' };
        let option: String = option.chars().take(Self::LONGEST_NAME).map(plain).collect();
        if self.0.len() < Self::MOST {
            self.0.push(format!("{option} is not supported by this backend and was ignored"));
        }
    }
}
