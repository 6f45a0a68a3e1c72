//! The ways in which a backend needs a request changed.

/// One change. It is made only for a backend that is known to need it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    /// It has no `/v1/messages`.
    MessagesAsChat,
    /// It has no `/v1/responses`.
    ResponsesAsChat,
    /// Its template takes one system message, which must be first, and no `developer` role.
    OneSystemMessage,
    /// It would render Claude Code's billing line, which differs between sessions.
    NoBillingLine,
    /// Of the kinds of tool, it has plain functions alone.
    PlainFunctions,
    /// It cannot read reasoning that a paid API has encrypted or signed.
    NoSealedReasoning,
    /// It takes no reasoning but what it has sealed itself.
    NoOpenReasoning,
    /// It takes OpenAI's current fields, and none that only engines have.
    StandardFields,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Needs(u16);

impl Needs {
    pub(crate) fn has(self, need: Need) -> bool {
        self.0 & (1 << need as u16) != 0
    }

    pub(crate) fn with(self, need: Need) -> Self {
        Self(self.0 | 1 << need as u16)
    }

    /// Those that are in both.
    pub(crate) fn among(self, others: Self) -> Self {
        Self(self.0 & others.0)
    }

    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }
}

impl FromIterator<Need> for Needs {
    fn from_iter<I: IntoIterator<Item = Need>>(needs: I) -> Self {
        needs.into_iter().fold(Self::default(), Self::with)
    }
}
