//! What has become of a request on its model so far, which rules out more backends.

use std::sync::Arc;

use crate::model::Instant;
use crate::routing::cache::Turn;
use crate::routing::fleet::backend::Backend;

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
