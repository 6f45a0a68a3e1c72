//! What a request asks of an engine, without its text.

use serde::{Deserialize, Serialize};

use super::ByteCount;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Work {
    #[default]
    Generate,
    /// A prompt and no reply, as for embeddings.
    Encode,
    /// Counts as load, and bypasses the index, the learner and admission.
    Opaque,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Prompt {
    pub(crate) blocks: Vec<Block>,
    /// Its size, with each image at a fixed guess.
    pub(crate) bytes: ByteCount,
    /// The paper's affinity key: a hash of the first 256 characters.
    pub(crate) opening: u64,
    /// It holds an earlier reply, so some backend has probably seen its start.
    pub(crate) mid_conversation: bool,
    pub(crate) has_media: bool,
    /// Why, and from where on, a template may render it otherwise than on the turn before.
    pub(crate) rewrite: Option<(Rewrite, ByteCount)>,
    pub(crate) layout: Layout,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Rewrite {
    /// Its last user message closes a round of calls, whose reasoning most templates then leave out.
    ReasoningDropped,
    /// A search has just found tools. Some templates show them there, and the rest in the list.
    ToolsAdded,
}

/// Where the parts of a prompt end.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Layout {
    pub(crate) tools_end: ByteCount,
    /// The system prompt follows the tools, and may be among the messages.
    pub(crate) system_end: ByteCount,
    pub(crate) message_ends: Vec<ByteCount>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Block {
    /// Covers this block and all before it.
    pub(crate) hash: u64,
    /// The prompt's size up to the end of this block.
    pub(crate) end: ByteCount,
}

/// A prompt's size in tokens, before any engine has counted them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct PromptSize {
    pub(crate) likely: u64,
    pub(crate) least: u64,
    /// The engine adds what it has stored, such as an earlier response.
    pub(crate) is_partial: bool,
}
