//! The request for the rest of a reply: the text so far, as each engine wants it.
//!
//! A chat's text goes without its trailing whitespace, which some templates drop. The output limit
//! and `min_tokens` are lowered by the tokens so far, as is a completion's default limit of 16.

use serde_json::{Value, json};

use crate::api::Api;
use crate::api::json::{Json, Patch};
use crate::api::neutral::only_prompt;
use crate::api::translate::{Resume, Untranslatable};
use crate::engines::{ChatContinuation, Quirks};

/// Changes to one request, which make it ask for the rest of its reply.
pub(crate) struct Extension<'a> {
    pub(crate) body: &'a [u8],
    pub(crate) patch: Patch,
}

impl Extension<'_> {
    /// `request` is the body's, a chat or a completion.
    pub(crate) fn ask_for_rest(
        &mut self,
        api: Api,
        request: Json<'_>,
        resume: Resume<'_>,
        quirks: &Quirks,
    ) -> Result<(), Untranslatable> {
        // One pass finds them all, since a pass over a large body is slow.
        let [echo, beam_search, prompt, messages, asked_to_continue, least, limits @ ..] = request
            .pick([
                "echo",
                "use_beam_search",
                "prompt",
                "messages",
                "continue_final_message",
                "min_tokens",
                "max_tokens",
                "max_completion_tokens",
                "max_new_tokens",
                "n_predict",
            ]);
        refuse_any([("echo", echo), ("use_beam_search", beam_search)])?;
        let default_limit = quirks.default_completion_tokens.filter(|_| api == Api::Completions);
        self.spend_limits(&limits, resume, default_limit);
        if let Some(tokens) = least.as_u64() {
            self.replace(least, tokens.saturating_sub(resume.tokens));
        }
        if api == Api::Completions {
            return self.extend_prompt(prompt, resume.text);
        }
        if resume.text.is_empty() {
            return Ok(());
        }
        let fields = fields_that_continue(quirks);
        let turn_was_open = fields.is_empty() || asked_to_continue.as_bool() == Some(true);
        for (name, value) in fields {
            self.patch.set(self.body, name, request.get(name), value);
        }
        self.extend_messages(messages, resume.text, turn_was_open)
    }

    fn spend_limits(
        &mut self,
        limits: &[Json<'_>],
        resume: Resume<'_>,
        default_limit: Option<u64>,
    ) {
        if let Some(left) = resume.tokens_left {
            limits
                .iter()
                .filter(|limit| !limit.is_null())
                .for_each(|limit| self.replace(*limit, left));
        }
        // An explicit null asks for no limit, and so does a reply that has passed the default.
        let has_no_limit = limits.iter().all(|limit| limit.span_in(self.body).is_none());
        let default_left = default_limit.and_then(|limit| limit.checked_sub(resume.tokens));
        if let Some(left) = default_left.filter(|_| has_no_limit) {
            self.patch.add("max_tokens", left.max(1));
        }
    }

    pub(crate) fn extend_prompt(
        &mut self,
        prompt: Json<'_>,
        text: &str,
    ) -> Result<(), Untranslatable> {
        self.append_text(only_prompt(prompt).ok_or(Untranslatable::NotOnePrompt)?, text);
        Ok(())
    }

    pub(crate) fn extend_messages(
        &mut self,
        messages: Json<'_>,
        text: &str,
        turn_was_open: bool,
    ) -> Result<(), Untranslatable> {
        if !messages.is_array() {
            return Err(Untranslatable::WrongType { field: "messages", expected: "an array" });
        }
        match messages.items().last().filter(|last| turn_was_open && is_open_turn(*last)) {
            Some(last) => self.extend_content(last, text),
            None => self.append(messages, json!({"role": "assistant", "content": text})),
        }
        Ok(())
    }

    fn extend_content(&mut self, message: Json<'_>, text: &str) {
        let [content] = message.pick_in_any_case(["content"]);
        // Engines put a line break between parts, so the text joins the last one.
        let said = content.items().last().map_or(content, |part| part.get("text"));
        if said.is_string() {
            self.append_text(said, text);
        } else if content.is_array() {
            self.append(content, json!({"type": "text", "text": text}));
        } else if content.span_in(self.body).is_some() {
            self.replace(content, Value::from(text));
        } else {
            self.append(message, format_args!(r#""content":{}"#, Value::from(text)));
        }
    }

    pub(crate) fn replace(&mut self, value: Json<'_>, new: impl ToString) {
        if let Some(span) = value.span_in(self.body) {
            self.patch.replace(span, new);
        }
    }

    /// To a list or an object.
    pub(crate) fn append(&mut self, container: Json<'_>, item: impl std::fmt::Display) {
        let comma = if container.is_set() { "," } else { "" };
        self.insert_at_end(container, format!("{comma}{item}"));
    }

    fn append_text(&mut self, string: Json<'_>, text: &str) {
        self.insert_at_end(string, Json::checked(&Value::from(text).to_string()).escaped());
    }

    fn insert_at_end(&mut self, value: Json<'_>, text: impl ToString) {
        if let Some(span) = value.span_in(self.body) {
            self.patch.replace(span.end - 1..span.end - 1, text);
        }
    }
}

/// Whether the model is meant to go on with this message, if it is the last.
pub(crate) fn is_open_turn(message: Json<'_>) -> bool {
    let [role, tool_calls] = message.pick_in_any_case(["role", "tool_calls"]);
    role.name().is_some_and(|role| role.eq_ignore_ascii_case("assistant")) && !tool_calls.is_set()
}

/// What a chat must say for the engine to go on with its last message.
pub(crate) fn fields_that_continue(quirks: &Quirks) -> &'static [(&'static str, bool)] {
    match quirks.chat_continuation {
        ChatContinuation::WhenAsked(fields) => fields,
        ChatContinuation::Always | ChatContinuation::Unknown => &[],
    }
}

pub(crate) fn refuse_any<const N: usize>(
    fields: [(&'static str, Json<'_>); N],
) -> Result<(), Untranslatable> {
    let found = fields.into_iter().find(|(_, value)| value.is_set());
    found.map_or(Ok(()), |(name, _)| Err(Untranslatable::NotContinued(name)))
}
