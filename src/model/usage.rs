//! What an engine says that a request took.

use super::{ByteCount, Millis, Tokens};

const BYTES_PER_TOKEN: f64 = 4.0;
/// Pieces that are longer than this on average have several tokens each.
const MOST_BYTES_PER_TOKEN: f64 = 6.5;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Usage {
    pub(crate) prompt_tokens: Option<Tokens>,
    pub(crate) cached_tokens: Option<Tokens>,
    pub(crate) output_tokens: Option<Tokens>,
    /// Time spent loading the model, where the engine tells.
    pub(crate) load_ms: Option<Millis>,
}

impl Usage {
    /// With what a later event of the same reply says. Some engines first give a part of the
    /// prompt's tokens.
    pub(crate) fn updated(self, new: Self) -> Self {
        let prompts = new.prompt_tokens.into_iter().chain(self.prompt_tokens);
        Self {
            prompt_tokens: prompts.reduce(Tokens::max),
            cached_tokens: new.cached_tokens.or(self.cached_tokens),
            output_tokens: new.output_tokens.or(self.output_tokens),
            load_ms: new.load_ms.or(self.load_ms),
        }
    }
}

/// The text, reasoning and tool calls of a reply, as far as they were seen.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Generated {
    pub(crate) bytes: ByteCount,
    pieces: u64,
}

impl Generated {
    pub(crate) fn whole(bytes: ByteCount) -> Self {
        let mut generated = Self::default();
        generated.add(bytes);
        generated
    }

    /// What one event has.
    pub(crate) fn add(&mut self, bytes: ByteCount) {
        self.bytes += bytes;
        self.pieces += u64::from(bytes > ByteCount::ZERO);
    }

    /// Most engines send each token in an event of its own.
    pub(crate) fn tokens(self) -> Tokens {
        match self.bytes.as_f64() <= MOST_BYTES_PER_TOKEN * self.pieces as f64 {
            true => self.pieces.into(),
            false => Tokens(self.bytes.as_f64() / BYTES_PER_TOKEN),
        }
    }
}

/// The tokens that a request's client is charged for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Bill {
    pub(crate) prompt: u64,
    /// The part of `prompt` that the engine says it had.
    pub(crate) cached: u64,
    pub(crate) output: u64,
    /// The parts of `prompt` and `output` that no engine reported.
    pub(crate) estimated_prompt: u64,
    pub(crate) estimated_output: u64,
}

impl Bill {
    pub(crate) fn total(self) -> u64 {
        self.prompt.saturating_add(self.output)
    }

    pub(crate) fn is_estimated(self) -> bool {
        self.estimated_prompt > 0 || self.estimated_output > 0
    }

    /// The prompt counts once, however many engines read it.
    pub(crate) fn set_prompt(&mut self, reported: Option<Tokens>, estimate: Tokens) {
        (self.prompt, self.estimated_prompt) = (0, 0);
        add(&mut self.prompt, &mut self.estimated_prompt, reported, estimate);
    }

    pub(crate) fn add_output(&mut self, reported: Option<Tokens>, estimate: Tokens) {
        add(&mut self.output, &mut self.estimated_output, reported, estimate);
    }
}

fn add(total: &mut u64, estimated: &mut u64, reported: Option<Tokens>, estimate: Tokens) {
    let count = reported.unwrap_or(Tokens(estimate.0.ceil())).whole();
    *total = total.saturating_add(count);
    if reported.is_none() {
        *estimated = estimated.saturating_add(count);
    }
}
