//! What pricing is given.

use super::profile::TrafficProfile;
use crate::config::Settings;
use crate::model::{Instant, Tokens};
use crate::routing::cache::{CacheView, LongPrompt};
use crate::routing::fleet::backend::Snapshot;
use crate::routing::fleet::canary::Side;
use crate::routing::fleet::replica::Replica;
use crate::routing::fleet::replicas::Replicas;
use crate::routing::request::Request;
use crate::routing::rights::Rights;
use crate::routing::sizes::Sizes;
use crate::routing::tried::Tried;

/// One request at one moment: all that is the same for every backend.
pub(crate) struct PricingInput<'a> {
    pub(crate) request: &'a Request,
    pub(crate) rights: &'a Rights,
    pub(crate) tried: &'a Tried,
    pub(crate) settings: &'a Settings,
    pub(crate) profile: &'a TrafficProfile,
    pub(crate) replicas: &'a Replicas,
    pub(crate) canary: Side,
    pub(crate) sizes: Sizes,
    pub(crate) cache: CacheView<'a>,
    pub(crate) prompt: Tokens,
    /// The start of the prompt that many conversations share.
    pub(crate) shared: Tokens,
    pub(crate) expected_output: Tokens,
    /// Requests ahead in the gateway's queue, for each backend.
    pub(crate) queued_ahead: f64,
    pub(crate) ahead: &'a Ahead,
    pub(crate) now: Instant,
}

/// What goes before a request.
#[derive(Default)]
pub(crate) struct Ahead {
    /// In its line, for room.
    pub(crate) waiters: usize,
    /// A turn is held, which has the first claim on time and room for rebuilding.
    pub(crate) has_held: bool,
    /// The keys of the backends whose next place is for a waiter at another gateway.
    pub(crate) left_to_peers: Vec<u64>,
    /// The key of one that is making room for a held turn, and takes no other long one till then.
    pub(crate) reserved: Option<u64>,
}

impl<'a> PricingInput<'a> {
    pub(crate) fn long_prompt(&self) -> Option<LongPrompt<'a>> {
        let (request, salt, sizes) = (self.request, self.profile.salt, self.sizes);
        Some(LongPrompt { turn: self.tried.turn.as_ref()?, request, salt, sizes })
    }

    /// The KV memory in use there, with this request.
    pub(crate) fn memory_needed(&self, snapshot: &Snapshot) -> Tokens {
        snapshot.load.memory + self.prompt - self.shared
    }

    /// Whether the prompt, by its estimated size, fits the replica's context.
    pub(crate) fn fits(&self, replica: &Replica) -> bool {
        replica.context.is_none_or(|context| self.prompt < context.into())
    }
}
