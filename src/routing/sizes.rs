//! What a model's traffic looks like: how bytes turn into tokens, and how long replies are.

use crate::model::{ByteCount, Tokens, Usage, Work};
use crate::routing::mean::Mean;
use crate::routing::request::Request;

/// Until the first reply tells. About right for English text and for chat.
const BYTES_PER_TOKEN_GUESS: f64 = 4.0;
const REPLY_GUESS: Tokens = Tokens(128.0);
/// Replies that the means look back on.
const MEMORY: u32 = 64;
/// A shorter prompt is mostly chat template, and a shorter reply mostly rounding.
const SHORTEST_TELLING_PROMPT: ByteCount = ByteCount(512);
const SHORTEST_TELLING_REPLY: Tokens = Tokens(8.0);
/// No tokenizer lies outside these, so a sample that does is an engine's mistake.
const FEWEST_BYTES_PER_TOKEN: f64 = 0.5;
const MOST_BYTES_PER_TOKEN: f64 = 16.0;
const LONGEST_REPLY: Tokens = Tokens(1e6);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    pub(crate) prompt_bytes_per_token: Mean,
    pub(crate) output_bytes_per_token: Mean,
    pub(crate) reply_tokens: Mean,
}

impl Default for Sizes {
    fn default() -> Self {
        Self {
            prompt_bytes_per_token: Mean::guess(BYTES_PER_TOKEN_GUESS),
            output_bytes_per_token: Mean::guess(BYTES_PER_TOKEN_GUESS),
            reply_tokens: Mean::guess(REPLY_GUESS.0),
        }
    }
}

impl Sizes {
    pub(crate) fn prompt_tokens(&self, bytes: ByteCount) -> Tokens {
        Tokens(bytes.as_f64() / self.prompt_bytes_per_token.value)
    }

    pub(crate) fn output_tokens(&self, bytes: ByteCount) -> Tokens {
        Tokens(bytes.as_f64() / self.output_bytes_per_token.value)
    }

    pub(crate) fn expected_output(&self, request: &Request) -> Tokens {
        let usual = Tokens(self.reply_tokens.value);
        match request.work {
            Work::Encode => Tokens::ZERO,
            _ => request.max_tokens.map_or(usual, |limit| usual.min(limit)),
        }
    }

    /// `generated` is the reply's tokens, as reported or else as estimated from `output`.
    pub(crate) fn learn(
        &mut self,
        request: &Request,
        usage: Usage,
        output: ByteCount,
        generated: Tokens,
    ) {
        let ratio = |bytes: ByteCount, tokens: Tokens| {
            (bytes.as_f64() / tokens.0).clamp(FEWEST_BYTES_PER_TOKEN, MOST_BYTES_PER_TOKEN)
        };
        let prompt = &request.prompt;
        if let Some(tokens) = usage.prompt_tokens.filter(|&tokens| tokens > Tokens::ZERO)
            && prompt.bytes >= SHORTEST_TELLING_PROMPT
            && !prompt.has_media
        {
            self.prompt_bytes_per_token.add(ratio(prompt.bytes, tokens), MEMORY);
        }
        if request.work != Work::Generate {
            return;
        }
        if let Some(tokens) = usage.output_tokens.filter(|&n| n >= SHORTEST_TELLING_REPLY)
            && output > ByteCount::ZERO
        {
            self.output_bytes_per_token.add(ratio(output, tokens), MEMORY);
        }
        let longest = request.max_tokens.unwrap_or(LONGEST_REPLY).min(LONGEST_REPLY);
        self.reply_tokens.add(generated.min(longest).0.max(1.0), MEMORY);
    }
}
