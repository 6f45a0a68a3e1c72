//! How many choices a request asks for, and whether a reply has finished them all. Only vLLM,
//! SGLang and llama.cpp must give all `n`, since other engines may ignore it.

use std::collections::BTreeSet;

use crate::engines::Engine;

/// Choices beyond this many are counted as the last one. It bounds what is kept for a stream.
const MOST: u32 = 1 << 16;

/// What a request asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Choices {
    /// The length of a completion's list of prompts; otherwise 0.
    pub(super) prompts: u32,
    /// vLLM's `prompt_embeds`, which are answered beside the prompts.
    pub(super) embedded_prompts: u32,
    pub(super) n: Option<u32>,
    /// llama.cpp's own name for `n`.
    pub(super) n_cmpl: Option<u32>,
}

impl Choices {
    /// What an engine that honours every field gives.
    pub(super) fn most(self) -> u32 {
        let prompts = self.prompts.saturating_add(self.embedded_prompts).max(1);
        prompts.saturating_mul(self.n.max(self.n_cmpl).unwrap_or(1)).clamp(1, MOST)
    }

    /// What `engine` is sure to give. Some ignore `n`, and their one choice is a whole reply.
    pub(super) fn least(self, engine: Engine) -> u32 {
        let quirks = engine.quirks();
        let each =
            self.n_cmpl.filter(|_| quirks.takes_n_cmpl).or(self.n.filter(|_| quirks.takes_n));
        self.prompts.max(1).saturating_mul(each.unwrap_or(1)).clamp(1, MOST)
    }
}

/// The choices of one stream.
pub(super) struct ChoiceProgress {
    pub(super) asked: Choices,
    /// The highest index so far, plus one.
    seen: u32,
    finished: BTreeSet<u32>,
}

impl ChoiceProgress {
    pub(super) fn new(asked: Choices) -> Self {
        Self { asked, seen: 0, finished: BTreeSet::new() }
    }

    pub(super) fn note(&mut self, seen: u32, finished: &[u32]) {
        self.seen = self.seen.max(seen.min(MOST));
        self.finished.extend(finished.iter().map(|&index| index.min(MOST - 1)));
    }

    /// Whether no choice can be left, whatever the engine.
    pub(super) fn is_complete(&self) -> bool {
        self.finished.len() as u32 >= self.asked.most().max(self.seen)
    }

    /// Whether `engine` is believed when it says that the stream is over.
    pub(super) fn may_end(&self, engine: Engine) -> bool {
        let least = self.asked.least(engine);
        if self.finished.is_empty() && !engine.quirks().sends_finish_reasons {
            return self.seen >= least;
        }
        self.finished.len() as u32 >= least.max(self.seen)
    }
}
