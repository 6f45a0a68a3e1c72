//! Fits a request's output limit to the gateway's cap and to the model's context.
//!
//! SGLang, TGI and older vLLM refuse a prompt and a limit that together exceed the context. So an
//! endless limit, or one that reaches the context, becomes the context on llama.cpp, and `null` in
//! a chat or a response elsewhere. Where no limit would mean a short reply or an error, it becomes
//! the context less an estimate of the prompt, which can be too low for digits or rare characters.
//!
//! Claude Code asks for 128,000 tokens whatever the context. So on Messages and Responses a limit
//! is also changed if it surely cannot fit, and once more if the backend refuses it as too long.

/// For a prompt's size in tokens, on the high side. English takes about four bytes a token, and
/// code about three.
const DENSE_BYTES_PER_TOKEN: u64 = 3;
const USUAL_BYTES_PER_TOKEN: u64 = 4;
/// What a chat template adds, with a default system prompt.
const TEMPLATE_TOKENS: u64 = 64;
/// Ollama's default context.
const REPLY_IN_UNKNOWN_CONTEXT: u64 = 4096;

#[derive(Clone, Copy, Default)]
pub(super) struct Bounds {
    pub(super) cap: Option<u64>,
    pub(super) context: Option<u64>,
    pub(super) prompt_bytes: u64,
    /// A limit that does not fit beside so many tokens is fitted.
    pub(super) least_prompt_tokens: u64,
    /// The engine has said that the limit does not fit.
    pub(super) is_refused: bool,
    /// The engine stops at the end of its context. Others refuse a prompt and a limit that
    /// together exceed it.
    pub(super) engine_stops_at_context: bool,
    /// With no limit, the reply runs to the end of the context.
    pub(super) unlimited_by_default: bool,
}

/// What takes the place of a limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Lowered {
    To(u64),
    /// No limit: the engine knows the prompt's length, and so the room in this context.
    ToContext(u64),
}

impl Bounds {
    /// `asked` is `None` for no limit. Gives `None` if the limit can stay as it is.
    pub(super) fn lower(&self, asked: Option<u64>) -> Option<Lowered> {
        let asked = asked.unwrap_or(u64::MAX);
        let capped = self.cap.filter(|&cap| cap < asked);
        let wanted = capped.unwrap_or(asked);
        let Some(context) = self.context else {
            return match self.is_refused {
                true if self.unlimited_by_default => Some(Lowered::ToContext(wanted)),
                true => Some(Lowered::To(wanted.div_ceil(2).min(REPLY_IN_UNKNOWN_CONTEXT))),
                false => capped.map(Lowered::To),
            };
        };
        if self.engine_stops_at_context {
            return Some(wanted.min(context)).filter(|&fitted| fitted < asked).map(Lowered::To);
        }
        let is_over =
            self.is_refused || wanted > context.saturating_sub(self.least_prompt_tokens.max(1));
        if is_over && self.unlimited_by_default {
            return Some(Lowered::ToContext(context.min(wanted)));
        }
        // The room that was refused may have been this estimate.
        let fitted = wanted.min(self.room(context)).div_ceil(if self.is_refused { 2 } else { 1 });
        // Whether any other limit fits beside the prompt is for the engine to say.
        (is_over || capped.is_some()).then_some(Lowered::To(fitted))
    }

    /// The limit that stands for none, where an engine would otherwise stop after a few tokens.
    pub(super) fn longest_reply(&self) -> u64 {
        let room = self.context.map_or(REPLY_IN_UNKNOWN_CONTEXT, |context| {
            // An engine may refuse too high a guess, and digits take a token for each byte.
            let surely = context.saturating_sub(self.prompt_bytes + TEMPLATE_TOKENS);
            surely.max(self.room(context).div_ceil(2))
        });
        self.cap.map_or(room, |cap| cap.min(room))
    }

    /// The tokens that are likely to fit after the prompt.
    fn room(&self, context: u64) -> u64 {
        let left = |bytes_per_token| context.saturating_sub(self.prompt_bytes / bytes_per_token);
        let surely = left(DENSE_BYTES_PER_TOKEN).saturating_sub(TEMPLATE_TOKENS);
        // In a nearly full context the margin would leave nothing, so half of the likely room.
        surely.max(left(USUAL_BYTES_PER_TOKEN) / 2).max(1)
    }
}

impl Lowered {
    pub(super) fn tokens(self) -> Option<u64> {
        match self {
            Self::To(tokens) => Some(tokens),
            Self::ToContext(_) => None,
        }
    }

    /// The most that the reply can now have.
    pub(super) fn ceiling(self) -> u64 {
        let (Self::To(tokens) | Self::ToContext(tokens)) = self;
        tokens
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_context_binds_with_or_without_a_cap() {
        for cap in [None, Some(131_072)] {
            let bounds =
                Bounds { cap, context: Some(4096), prompt_bytes: 300, ..Bounds::default() };
            let chat = Bounds { unlimited_by_default: true, ..bounds };
            let llama_cpp = Bounds { engine_stops_at_context: true, ..chat };
            for asked in [None, Some(4097)] {
                assert_eq!(bounds.lower(asked), Some(Lowered::To(3932)));
                assert_eq!(chat.lower(asked), Some(Lowered::ToContext(4096)));
                assert_eq!(llama_cpp.lower(asked), Some(Lowered::To(4096)));
            }
            assert_eq!(chat.lower(Some(4000)), None);
        }
        assert_eq!(Bounds::default().lower(None), None);
    }

    proptest! {
        #![proptest_config(crate::api::seeded(512))]

        #[test]
        fn a_lowered_limit_is_under_the_cap_and_leaves_room(
            asked in prop::option::of(1..9000u64),
            cap in prop::option::of(1..9000u64),
            prompt_tokens in 0..4000u64,
            unlimited_by_default: bool,
        ) {
            let (context, prompt_bytes) = (Some(4096), 4 * prompt_tokens);
            let bounds = Bounds { cap, context, prompt_bytes, unlimited_by_default, ..Bounds::default() };
            let lowered = bounds.lower(asked);
            let ceiling = lowered.map(Lowered::ceiling).or(asked).unwrap();
            prop_assert!([asked, cap, context].iter().flatten().all(|bound| ceiling <= *bound));
            prop_assert!(lowered.and_then(Lowered::tokens).is_none_or(|t| t + prompt_tokens <= 4096));
        }
    }
}
