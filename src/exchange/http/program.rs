//! The clients that read a Responses stream in a way of their own.

use http::HeaderMap;

use crate::api::Api;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ClientProgram {
    /// OpenAI's libraries fail on an event before the one that opens the reply, and on one that
    /// does not say which item it belongs to.
    OfficialSdk,
    /// It reads an error's code only from a `response.failed` event. It takes comments for silence,
    /// and leaves after 300 s of them.
    Codex,
    /// And every client of another API.
    Other,
}

impl ClientProgram {
    pub(crate) fn of(api: Api, headers: &HeaderMap) -> Self {
        let names_codex =
            |name| headers.get(name).is_some_and(|it| it.as_bytes().starts_with(b"codex"));
        match api {
            Api::Responses if headers.contains_key("x-stainless-lang") => Self::OfficialSdk,
            Api::Responses if names_codex("originator") || names_codex("user-agent") => Self::Codex,
            _ => Self::Other,
        }
    }
}
