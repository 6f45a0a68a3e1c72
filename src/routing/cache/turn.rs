//! A turn of a long conversation, and what is remembered of the one before it.

use super::residents::ResidentId;
use crate::model::{ByteCount, Instant, Millis, Prompt};

/// An idle resident is expected back for this many times what its context takes to rebuild. Tuned
/// in virtual time. It cannot be learned from the pauses seen, as an ended session has none.
const LEASE: f64 = 20.0;

/// A turn that repeats this share of the last has edited only its end. In recorded sessions 95% of
/// turns repeat 95%, and a block is up to 6% of a prompt.
const UNEDITED_SHARE: f64 = 0.88;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ConversationId(pub(crate) u64);

/// One request of a long conversation, with what was known of that when it arrived.
#[derive(Clone, Copy)]
pub(crate) struct Turn {
    pub(crate) conversation: ConversationId,
    /// Among all turns, so that the late end of one cannot close the next.
    pub(super) number: u64,
    pub(crate) last: Option<LastTurn>,
    /// It came soon enough after the last for the context to have been worth keeping.
    pub(crate) is_returning: bool,
    /// Of one that returns, where that is known.
    pub(super) pause: Option<Millis>,
    pub(super) idle_since: Instant,
    /// The recent share of long prompts that go on with a conversation.
    pub(crate) goes_on: f64,
    /// Its client may have given up and asked again, and has then not waited in vain.
    pub(crate) waiting_since: Instant,
}

/// The last turn that was sent to a backend.
#[derive(Clone, Copy)]
pub(crate) struct LastTurn {
    /// Its number in the fleet.
    pub(crate) backend: usize,
    pub(super) resident: ResidentId,
    pub(super) prompt: ByteCount,
    /// The place and the hash of its last block but one. The last ends with the prompt, and so
    /// differs whenever the text there grows.
    pub(super) settled_block: Option<(usize, u64)>,
    /// What its context takes to compute again.
    pub(crate) rebuild: Millis,
}

impl Turn {
    /// Whether its prompt adds to the last, and changes at most the end of it.
    pub(crate) fn extends(&self, prompt: &Prompt, matched: ByteCount) -> bool {
        self.last.is_some_and(|last| {
            prompt.bytes > last.prompt && matched.as_f64() >= UNEDITED_SHARE * last.prompt.as_f64()
        })
    }

    pub(super) fn lease(&self, rebuild: Millis) -> Millis {
        (if self.is_returning { 1.0 } else { self.goes_on }) * LEASE * rebuild
    }
}

impl LastTurn {
    pub(super) fn is_repeated_by(&self, prompt: &Prompt) -> bool {
        let is_here =
            |(at, hash): (usize, u64)| prompt.blocks.get(at).is_some_and(|it| it.hash == hash);
        self.settled_block.is_some_and(is_here) && prompt.bytes > self.prompt
    }
}
