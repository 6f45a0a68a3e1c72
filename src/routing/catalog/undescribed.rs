//! The backends that a pool's models were sorted without, since they had told nothing yet.

use std::sync::Arc;

use crate::model::Instant;
use crate::routing::fleet::backend::{Backend, Fitness};

/// Take it before looking at the models or the nature of the pool: those then hold all that the
/// other backends have told. A backend's own facts cannot show that, as they come in earlier.
#[derive(Clone, Default)]
pub(crate) struct Undescribed(pub(super) Arc<[Arc<Backend>]>);

impl Undescribed {
    /// Those that are about to list their models, and so are worth waiting for.
    pub(crate) fn listing(&self, now: Instant) -> impl Iterator<Item = &Arc<Backend>> {
        self.0.iter().filter(move |backend| {
            let is_alive = matches!(backend.condition(now), Fitness::Up | Fitness::Starting);
            let spec = &backend.member().spec;
            is_alive && !backend.is_drained() && !spec.down && !spec.is_marked_paid()
        })
    }

    pub(crate) fn is_any_listing(&self, now: Instant) -> bool {
        self.listing(now).next().is_some()
    }
}
