//! Requests that wait in the gateway, and choose their backend when one has room.
//!
//! Each model has a line for each priority, with its own lock. When a backend frees a place, only
//! the lines of the models on that backend are looked at.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::config::Priority;
use crate::model::Instant;
use crate::routing::queue::line::{Line, SharedRoom, Ticket};
use crate::routing::{Assignment, Backend, Inquiry, Pool, Refusal};

pub(crate) struct Waiter {
    pub(crate) inquiry: Inquiry,
    pub(crate) since: Instant,
}

pub(crate) type ModelLine = Line<Waiter, Result<Box<Assignment>, Refusal>>;
pub(crate) type QueuePlace = Ticket<Waiter, Result<Box<Assignment>, Refusal>>;

#[derive(Default)]
pub(crate) struct Queue {
    /// One for each priority, so that batch work cannot take the places of interactive work.
    rooms: [Arc<SharedRoom>; 2],
    /// The pools that may have waiters. No other lock is taken while this one is held.
    pools: Mutex<Vec<Arc<Pool>>>,
}

impl Queue {
    pub(crate) fn depth(&self) -> usize {
        self.rooms.iter().map(|room| room.waiting()).sum()
    }

    pub(crate) fn depth_of(&self, priority: Priority) -> usize {
        self.rooms[priority as usize].waiting()
    }

    /// `None` if there is no room. `has_other_models` is said of the fleet.
    pub(crate) fn join(
        &self,
        inquiry: &Inquiry,
        has_other_models: bool,
        now: Instant,
    ) -> Option<QueuePlace> {
        let Inquiry { request, pool, settings, tried, .. } = inquiry;
        let (client, priority) = (request.sender.client, request.priority());
        let line = pool.line(priority);
        let own = line.waiting_of(client);
        let take = |holds| {
            let is_let_in = tried.is_retry || tried.was_held;
            self.rooms[priority as usize].take(holds, settings.queue_size, is_let_in)
        };
        // Each client leaves room for the others, and without clients each model does.
        let room = take(match settings.clients.is_empty() {
            false => own,
            true if has_other_models => line.len(),
            true => 0,
        })?;
        if own == 0 {
            pool.shares.load().begin_waiting(client, priority);
        }
        let place = line.join(client, Waiter { inquiry: inquiry.clone(), since: now }, room);
        let mut pools = self.pools.lock();
        if !pools.iter().any(|other| Arc::ptr_eq(other, pool)) {
            pools.push(pool.clone());
        }
        Some(place)
    }

    /// The pools with waiters of this priority, on `backend` or on any.
    pub(crate) fn pools_waiting_for(
        &self,
        backend: Option<&Backend>,
        priority: Priority,
    ) -> Vec<Arc<Pool>> {
        if self.depth_of(priority) == 0 {
            return Vec::new();
        }
        let mut pools = {
            let mut pools = self.pools.lock();
            pools.retain(|pool| pool.waiting() > 0);
            pools.clone()
        };
        pools.retain(|pool| {
            pool.line(priority).len() > 0 && backend.is_none_or(|backend| pool.has(backend))
        });
        pools
    }
}
