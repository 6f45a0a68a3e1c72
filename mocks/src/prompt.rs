//! From a request body to the prompt that an engine would see, and the reply that it gets.

use std::borrow::Cow;
use std::ops::Range;

use serde_json::Value;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{Config, text};

/// The mock's whole tokenizer.
pub const BYTES_PER_TOKEN: usize = 4;

const LONGEST_REPLY: usize = 10_000_000;

/// The text that a healthy mock with the default `reply_tokens` gives for this request body.
pub fn expected_text(request: &Value) -> String {
    Prompt::read(request, Config::instant().reply_tokens).map(|p| p.reply()).unwrap_or_default()
}

pub(crate) struct Prompt {
    rendered: String,
    seed: u64,
    /// What a partial reply lacks of its last token.
    trimmed: &'static str,
    /// Positions in the whole reply; a continuation starts past zero.
    pub(crate) positions: Range<usize>,
    /// Whether the request's limit ends the reply.
    pub(crate) cut_short: bool,
}

impl Prompt {
    pub(crate) fn read(request: &Value, mean_reply: usize) -> Result<Prompt, &'static str> {
        let (mut rendered, partial) = render(request)?;
        let mut seed = xxh3_64(rendered.as_bytes());
        let length = (number(request, &["mock_tokens"]).or_else(|| asked_length(&rendered)))
            .unwrap_or(mean_reply / 2 + (seed % mean_reply.max(1) as u64) as usize)
            .clamp(1, LONGEST_REPLY);
        // A damaged partial reply gets other text, so that a bad seam cannot pass for a good one.
        let text::Seam { tokens: start, trimmed } =
            text::seam(seed, &partial).unwrap_or_else(|| {
                seed = xxh3_64_with_seed(partial.as_bytes(), seed);
                text::Seam::default()
            });
        rendered.push_str(&partial);
        let limit = number(request, &["max_completion_tokens", "max_tokens", "max_output_tokens"]);
        if limit == Some(0) {
            return Err("max_tokens must be at least 1, got 0.");
        }
        let end = length.min(start.saturating_add(limit.unwrap_or(usize::MAX))).max(start);
        Ok(Prompt { rendered, seed, trimmed, positions: start..end, cut_short: end < length })
    }

    pub(crate) fn tokens(&self) -> usize {
        self.rendered.len().div_ceil(BYTES_PER_TOKEN).max(1)
    }

    pub(crate) fn blocks(&self, model: &str, block_tokens: usize) -> Vec<u64> {
        let mut hash = xxh3_64(model.as_bytes());
        let chain = |block| {
            hash = xxh3_64_with_seed(block, hash);
            hash
        };
        self.rendered.as_bytes().chunks_exact(block_tokens * BYTES_PER_TOKEN).map(chain).collect()
    }

    /// Token `index` of what this request generates; empty past the end.
    pub(crate) fn token(&self, index: usize) -> Cow<'static, str> {
        let token = self.positions.clone().nth(index).map_or("", |at| text::token(self.seed, at));
        match self.trimmed {
            trimmed if index == 0 && !trimmed.is_empty() => [trimmed, token].concat().into(),
            _ => token.into(),
        }
    }

    pub(crate) fn reply(&self) -> String {
        (0..self.positions.len()).map(|index| self.token(index)).collect()
    }
}

/// The conversation, and the start of a reply that is to be continued.
fn render(request: &Value) -> Result<(String, String), &'static str> {
    let (mut out, mut partial) = (String::new(), String::new());
    if !request["tools"].is_null() {
        out.push_str(&request["tools"].to_string());
    }
    push_text(&mut out, &request["system"]);
    push_text(&mut out, &request["instructions"]);
    if let Some(mut messages) = request["messages"].as_array().map(Vec::as_slice) {
        if request["continue_final_message"] == true {
            if request["add_generation_prompt"] != false {
                return Err(
                    "Cannot set both `continue_final_message` and `add_generation_prompt` to True.",
                );
            }
            if let Some((last, earlier)) = messages.split_last() {
                push_text(&mut partial, &last["content"]);
                messages = earlier;
            }
        }
        for message in messages {
            out.extend(["<|", message["role"].as_str().unwrap_or(""), "|>"]);
            push_text(&mut out, &message["content"]);
        }
    } else if !request["prompt"].is_null() {
        push_text(&mut out, &request["prompt"]);
        if let Some(at) = out.rfind(text::OPENER) {
            partial = out.split_off(at);
        }
    } else if let Some([earlier @ .., last]) = request["input"].as_array().map(Vec::as_slice)
        && last["status"] == "incomplete"
    {
        earlier.iter().for_each(|item| push_text(&mut out, item));
        push_text(&mut partial, last);
    } else if !request["input"].is_null() || !request["documents"].is_null() {
        ["input", "query", "documents"].iter().for_each(|key| push_text(&mut out, &request[key]));
    } else {
        return Err("Field required: messages, prompt or input");
    }
    Ok((out, partial))
}

fn push_text(out: &mut String, content: &Value) {
    match content {
        Value::String(text) => out.push_str(text),
        Value::Array(parts) => parts.iter().for_each(|part| push_text(out, part)),
        Value::Object(_) => {
            ["text", "content"].iter().for_each(|key| push_text(out, &content[key]))
        }
        Value::Number(token) => out.push_str(&format!("{token:>4}")),
        Value::Null | Value::Bool(_) => {}
    }
}

fn number(request: &Value, keys: &[&str]) -> Option<usize> {
    keys.iter().find_map(|key| request[key].as_u64()).map(|number| number as usize)
}

/// In the prompt, because some routers drop the fields that they do not know.
fn asked_length(prompt: &str) -> Option<usize> {
    prompt.strip_suffix(" words.")?.rsplit_once("Reply in ")?.1.parse().ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_partial_reply_is_continued_at_every_token() {
        let question = "Hello. Reply in 200 words.";
        let user = json!({"role": "user", "content": question});
        let chat = |partial: &str| {
            json!({"messages": [user, {"role": "assistant", "content": partial}],
                "continue_final_message": true, "add_generation_prompt": false})
        };
        let completion = |partial: &str| json!({"prompt": format!("{question}{partial}")});
        assert_eq!(expected_text(&chat("")), expected_text(&json!({"messages": [user]})));
        for request in [&chat as &dyn Fn(&str) -> Value, &completion] {
            let whole = Prompt::read(&request(""), 24).unwrap();
            assert_eq!(whole.positions, 0..200);
            let mut partial = String::new();
            for index in 0..200 {
                partial += &whole.token(index);
                assert_eq!(partial.clone() + &expected_text(&request(&partial)), whole.reply());
            }
            assert!(!whole.reply().ends_with(&expected_text(&request("Ok, wrong"))));
        }
    }
}
