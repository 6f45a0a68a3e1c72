//! A request, as far as routing cares.

use std::sync::Arc;

use crate::config::{ClientId, ClientSpec, Priority, Tier};
use crate::model::{Millis, Prompt, Tokens, Work};

#[derive(Debug, Default)]
pub(crate) struct Request {
    pub(crate) id: Arc<str>,
    pub(crate) sender: Sender,
    pub(crate) work: Work,
    /// The label of the client's API.
    pub(crate) api: &'static str,
    pub(crate) prompt: Prompt,
    pub(crate) max_tokens: Option<Tokens>,
    pub(crate) stream: bool,
    pub(crate) tools: bool,
    /// Equal for all turns of a conversation, and on every gateway.
    pub(crate) session: u64,
    /// `session` comes from a header, and stands for this conversation alone.
    pub(crate) names_session: bool,
    /// What the `sticky`, `hash` and `ip_hash` strategies hash; `session` stands in when unset.
    pub(crate) hash_key: Option<Vec<u8>>,
    pub(crate) tier: Option<Tier>,
    pub(crate) budget: RequestedBudget,
}

impl Request {
    /// Whether its first token is seen when it is made. A tool parser holds output back.
    pub(crate) fn shows_first_token(&self) -> bool {
        self.stream && !self.tools
    }

    /// What has no prompt is over in a moment, or of unknown size, so it never waits as batch work.
    pub(crate) fn priority(&self) -> Priority {
        if self.work == Work::Opaque { Priority::Interactive } else { self.sender.priority }
    }

    pub(crate) fn is_batch(&self) -> bool {
        self.priority() == Priority::Batch
    }
}

/// Whose request it is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sender {
    pub(crate) client: ClientId,
    /// Of its conversation and of what it stores: its person, or else its client.
    pub(crate) owner: ClientId,
    pub(crate) priority: Priority,
    pub(crate) share: f64,
}

impl Sender {
    /// `None` is the unnamed client.
    pub(crate) fn of(client: Option<&ClientSpec>) -> Self {
        match client {
            Some(&ClientSpec { id, priority, share, .. }) => {
                Self { client: id, owner: id, priority, share }
            }
            None => Self::default(),
        }
    }
}

impl Default for Sender {
    fn default() -> Self {
        let (client, priority) = (ClientId::UNNAMED, Priority::Interactive);
        Self { client, owner: client, priority, share: 1.0 }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum RequestedBudget {
    #[default]
    Configured,
    Own(Millis),
    /// This, or the configured one if that is less.
    AtMost(Millis),
    Unlimited,
}
