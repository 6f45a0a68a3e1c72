//! Checks of a request's fields, and warnings of what is left out.

use super::errors::{Untranslatable, plain};
use crate::api::Json;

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

/// A completion's prompt, if it is one string, alone or in a list.
pub(crate) fn only_prompt(prompt: Json<'_>) -> Option<Json<'_>> {
    let mut listed = prompt.items();
    let only = listed.next().unwrap_or(prompt);
    (only.is_string() && listed.next().is_none()).then_some(only)
}

/// Lines for a response header: few, short and plain, whatever the client sent.
#[derive(Default)]
pub(crate) struct Warnings(pub(crate) Vec<String>);

impl Warnings {
    const MOST: usize = 16;

    pub(crate) fn ignored(&mut self, option: &str) {
        self.add(format!("{} is not supported by this backend and was ignored", plain(option)));
    }

    /// `kind` is the `type` of a tool, or of its call.
    pub(crate) fn left_out(&mut self, kind: Json<'_>) {
        let kind = plain(&kind.name().unwrap_or_default());
        self.add(format!("{kind} is a tool that this backend cannot run and was left out"));
    }

    pub(crate) fn add(&mut self, line: String) {
        if self.0.len() < Self::MOST && !self.0.contains(&line) {
            self.0.push(line);
        }
    }
}
