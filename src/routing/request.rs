//! A request, as far as routing cares.

use std::sync::Arc;

use super::cache::Turn;
use super::{Backend, Pool, Rights};
use crate::config::{ClientId, ClientSpec, Priority, Settings, Tier};

use crate::model::{Instant, Millis, Prompt, Tokens, Work};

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

/// What the router is asked for one attempt.
#[derive(Clone)]
pub(crate) struct BackendQuery {
    pub(crate) request: Arc<Request>,
    pub(crate) pool: Arc<Pool>,
    /// As they were when the request arrived, whatever is reloaded meanwhile.
    pub(crate) settings: Arc<Settings>,
    pub(crate) rights: Rights,
    pub(crate) tried: Tried,
}

impl BackendQuery {
    /// For a first attempt, which may go to any backend that costs no money.
    pub(crate) fn new(request: Arc<Request>, pool: Arc<Pool>, settings: Arc<Settings>) -> Self {
        Self { request, pool, settings, rights: Rights::default(), tried: Tried::default() }
    }
}

/// What has become of a request on its model so far, which rules out more backends.
#[derive(Clone, Default)]
pub(crate) struct Tried {
    /// A backend with another known digest of the model is ruled out.
    pub(crate) digest: Option<Arc<str>>,
    /// The attempt goes on from a partial reply.
    pub(crate) resuming: bool,
    pub(crate) never: Vec<Arc<Backend>>,
    /// Used again only when there is no other; so are the others on its host.
    pub(crate) just_failed: Option<Arc<Backend>>,
    /// A backend that looked bad was tried for want of another; the dead and the hung are now out.
    pub(crate) used_last_resort: bool,
    /// The attempt is made to see whose fault a refusal was, so it needs a healthy backend that
    /// costs no money.
    pub(crate) comparing: bool,
    /// A further attempt: it is not shed, and waits at the head of the queue.
    pub(crate) is_retry: bool,
    /// Of a long conversation.
    pub(crate) turn: Option<Turn>,
    /// Until then it may be held.
    pub(crate) held_until: Option<Instant>,
    /// It has left the line, and is routed anew.
    pub(crate) has_waited: bool,
    /// It has waited for a place in KV memory, and is not shed after that.
    pub(crate) was_held: bool,
    /// Another model stands ready, so a backend that is out is no last resort.
    pub(crate) has_fallback: bool,
    /// The pool is not the one that the client asked for.
    pub(crate) is_fallback: bool,
}
