//! Finds out whether an engine moves later system messages to the front. vLLM and SGLang do so
//! under some versions and templates without saying it, and each new system message then loses the
//! conversation's cache.
//!
//! The check counts the tokens of a small chat with such messages, and of the same chat with their
//! text at the front. A message that stays in its place has role markers of its own, so it counts
//! for more. The answer stands until the engine restarts. The check follows vLLM's source, and is
//! tested against simulated engines only.

use serde_json::{Value, json};

use crate::api::Api;
use crate::engines::{self, EngineReply};

/// Two calls that run no model.
pub(crate) struct OrderCheck {
    pub(crate) path: &'static str,
    pub(crate) as_sent: String,
    pub(crate) as_hoisted: String,
}

impl OrderCheck {
    pub(crate) fn new(api: Api, model: Option<&str>) -> Self {
        let message = |role: &str, text: &str| json!({"role": role, "content": text});
        let (path, role) = match api {
            Api::Responses => ("/tokenize", "developer"),
            _ => (Api::CountTokens.path(), "system"),
        };
        let body = |system: &str, mut messages: Vec<Value>| {
            let mut body = json!({"model": model});
            match api {
                Api::Responses => messages.insert(0, message("system", system)),
                _ => body["system"] = system.into(),
            }
            body["messages"] = messages.into();
            body.to_string()
        };
        let turns =
            [message("user", "One."), message("assistant", "Two."), message("user", "Three.")];
        let mut with_later = turns.to_vec();
        with_later.insert(1, message(role, "Be kind."));
        with_later.push(message(role, "Be exact."));
        Self {
            path,
            as_sent: body("Be brief.", with_later),
            as_hoisted: body("Be brief.\n\nBe kind.\n\nBe exact.", turns.into()),
        }
    }

    /// `None` if the engine could not answer just now. One that refuses the chat, or cannot count
    /// it, is taken to hoist: a needless repair costs far less than a lost cache.
    pub(crate) fn shows_hoisting(as_sent: &EngineReply, as_hoisted: &EngineReply) -> Option<bool> {
        let statuses = [as_sent.status(), as_hoisted.status()];
        if statuses.iter().any(|status| matches!(status.as_u16(), 429 | 502..=504)) {
            return None;
        }
        let count = |reply| {
            let counted = engines::json(reply);
            counted["input_tokens"].as_u64().or(counted["count"].as_u64())
        };
        let is_no_longer = count(as_sent).zip(count(as_hoisted)).is_some_and(|(a, b)| a <= b);
        Some(is_no_longer || !statuses.iter().all(|status| status.is_success()))
    }
}
