//! Where a conversation's system prompt ends, and what a template may render anew on its last turn.

use super::vocabulary::{RoleTag, TypeTag};

#[derive(Default)]
pub(super) struct Outline {
    /// The messages at its start that hold tools, as Codex's first does.
    pub(super) leading_tools: usize,
    /// Those, and the system messages after them.
    pub(super) leading_system: usize,
    pub(super) has_tools: bool,
    pub(super) has_reply: bool,
    /// The first piece of a round of calls with reasoning, which a new user message has just closed.
    pub(super) closed_round: Option<usize>,
    /// A search has found tools since the assistant last spoke.
    pub(super) has_new_tools: bool,
    /// Something stands on the user's side since the assistant last spoke.
    has_user_spoken: bool,
    /// The first piece with reasoning since the user last spoke.
    reasoning_from: Option<usize>,
    /// A result has followed that reasoning, so an earlier prompt had it.
    reasoning_was_sent: bool,
}

/// One element of a conversation.
#[derive(Default)]
pub(super) struct ItemOutline {
    pub(super) role: RoleTag,
    pub(super) kind: TypeTag,
    pub(super) has_reasoning: bool,
    pub(super) loads_tools: bool,
    pub(super) results: usize,
    /// Its other parts.
    pub(super) parts: usize,
    /// In its parts.
    pub(super) housekeeping_bytes: usize,
}

impl Outline {
    /// Whether `item` has the user speak after a message or a result of the user's own.
    pub(super) fn is_users_again(&self, item: &ItemOutline) -> bool {
        match item.results {
            0 => item.role == RoleTag::User && self.has_user_spoken,
            _ => item.parts > 0,
        }
    }

    /// `item` has `before` messages before it, and `first` is its first piece.
    pub(super) fn add(&mut self, item: &ItemOutline, before: usize, first: usize) {
        let (is_tools, is_system) = (
            item.kind == TypeTag::Tools,
            matches!(item.role, RoleTag::System | RoleTag::Developer),
        );
        self.has_tools |= is_tools;
        self.leading_tools += usize::from(is_tools && self.leading_tools == before);
        self.leading_system +=
            usize::from((is_tools || is_system) && self.leading_system == before);
        let is_reply =
            item.role == RoleTag::Assistant || item.kind == TypeTag::Call || item.has_reasoning;
        self.has_new_tools = !is_reply && (self.has_new_tools || item.loads_tools);
        // A later system message may become the user's.
        self.has_user_spoken = !is_reply && self.leading_system <= before;
        if is_reply {
            (self.has_reply, self.closed_round) = (true, None);
            self.reasoning_from = self.reasoning_from.or(item.has_reasoning.then_some(first));
        } else if item.role == RoleTag::User && (item.results == 0 || item.parts > 0) {
            let was_sent = std::mem::take(&mut self.reasoning_was_sent);
            let round = self.reasoning_from.take().filter(|_| was_sent);
            self.closed_round = self.closed_round.or(round);
        } else if !is_system {
            self.reasoning_was_sent = self.reasoning_from.is_some();
        }
    }
}
