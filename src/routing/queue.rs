//! Requests that wait in the gateway, and choose their backend when one has room.
//!
//! Each model has a line for each priority, with its own lock. When a backend frees a place, only
//! the lines of the models on that backend are looked at.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::config::Priority;
use crate::model::Instant;
use crate::routing::fleet::backend::Backend;
use crate::routing::line::{SharedRoom, Wait};
use crate::routing::pool::{BackendQuery, Pool, QueuePlace, Waiter};
use crate::routing::pricing::holding::Hold;

#[derive(Default)]
pub(crate) struct Queue {
    /// By priority and kind of wait, so that none can take the places of another.
    rooms: [[Arc<SharedRoom>; 2]; 2],
    /// The pools that may have waiters. Nothing is taken under this lock.
    pools: Mutex<Vec<Arc<Pool>>>,
}

impl Queue {
    pub(crate) fn depth(&self, wait: Wait) -> usize {
        self.rooms.iter().map(|rooms| rooms[wait as usize].waiting()).sum()
    }

    pub(crate) fn depth_of(&self, priority: Priority, wait: Wait) -> usize {
        self.rooms[priority as usize][wait as usize].waiting()
    }

    /// Whether any request of this priority waits, for whatever.
    pub(crate) fn has_any(&self, priority: Priority) -> bool {
        self.rooms[priority as usize].iter().any(|room| room.waiting() > 0)
    }

    /// `None` if there is no room. `has_other_models` is said of the fleet.
    pub(crate) fn join(
        &self,
        query: &BackendQuery,
        hold: Option<Hold>,
        has_other_models: bool,
        now: Instant,
    ) -> Option<QueuePlace> {
        let BackendQuery { request, pool, settings, tried, .. } = query;
        let (client, priority) = (request.sender.client, request.priority());
        let (line, wait) = (pool.line(priority), hold.map_or(Wait::ForRoom, |_| Wait::ForMemory));
        let since = tried.turn.filter(|_| hold.is_some()).map_or(now, |turn| turn.waiting_since);
        let is_let_in = tried.is_retry || (tried.was_held && hold.is_none());
        // Each client leaves room for the others, and without clients each model does.
        let holds = match settings.clients.is_empty() {
            false => line.waiting_of(client, wait),
            true if has_other_models => line.len(wait),
            true => 0,
        };
        let room = self.rooms[priority as usize][wait as usize].take(
            holds,
            settings.queue_size,
            is_let_in,
            since,
        )?;
        if !line.has_any_of(client) {
            pool.shares.load().begin_waiting(client, priority);
        }
        let mut query = query.clone();
        query.tried.was_held |= hold.is_some();
        let place = line.join(client, wait, Waiter { query, since, hold }, room);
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
        if !self.has_any(priority) {
            return Vec::new();
        }
        let mut pools = {
            let mut pools = self.pools.lock();
            pools.retain(|pool| pool.has_waiters());
            pools.clone()
        };
        pools.retain(|pool| {
            !pool.line(priority).is_empty() && backend.is_none_or(|backend| pool.has(backend))
        });
        pools
    }
}
