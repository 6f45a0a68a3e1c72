//! Whether an engine's template renders earlier turns anew, which costs them their cache.
//!
//! Most templates drop reasoning once the user speaks again. So the turn that closes a round of
//! calls is expected to hit only up to that round, unless the backend found the last such round.
//! Some put deferred tools at the front once a search finds them. That turn is expected to hit in
//! full, unless the backend lost the last such one.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::replies::{CountedReply, Replies};
use crate::model::{ByteCount, Prompt, Rewrite};

/// Each says whether a conversation survived the last such turn.
pub(crate) struct Templates {
    keeps_reasoning: AtomicBool,
    defers_tools: AtomicBool,
}

impl Default for Templates {
    fn default() -> Self {
        Self { keeps_reasoning: AtomicBool::new(false), defers_tools: AtomicBool::new(true) }
    }
}

impl Templates {
    /// The start of a prompt that the engine renders as it did on the turn before.
    pub(crate) fn unchanged_part(&self, prompt: &Prompt) -> ByteCount {
        let rewrite = prompt.rewrite.filter(|&(cause, _)| !self.survives(cause).load(Relaxed));
        rewrite.map_or(prompt.bytes, |(_, from)| from)
    }

    pub(super) fn learn(&self, reply: &CountedReply<'_>, earlier: &Replies) {
        if let Some((cause, from)) = reply.prompt.rewrite
            && let Some(survived) = earlier.survived(reply, from)
        {
            self.survives(cause).store(survived, Relaxed);
        }
    }

    fn survives(&self, cause: Rewrite) -> &AtomicBool {
        match cause {
            Rewrite::ReasoningDropped => &self.keeps_reasoning,
            Rewrite::ToolsAdded => &self.defers_tools,
        }
    }
}
