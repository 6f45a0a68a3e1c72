//! The requests that are open, so that the operator can find one that hangs.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use slab::Slab;

use crate::journal::{RequestUnderWay, StoryFacts};

/// So that threads seldom meet at one lock.
const SHELVES: usize = 16;

pub(crate) trait Watchable: Send + Sync {
    /// `None` if it is about to end.
    fn glance(&self) -> Option<RequestUnderWay>;

    fn facts(&self) -> StoryFacts;
}

#[derive(Default)]
pub(crate) struct Watched([Mutex<Slab<Weak<dyn Watchable>>>; SHELVES]);

/// A shelf, and a place on it.
#[derive(Clone, Copy)]
pub(crate) struct WatchKey(usize, usize);

impl Watched {
    pub(crate) fn add(&self, request: Weak<dyn Watchable>) -> WatchKey {
        thread_local!(static SHELF: usize = fastrand::usize(..SHELVES));
        SHELF.with(|&shelf| WatchKey(shelf, self.0[shelf].lock().insert(request)))
    }

    pub(crate) fn remove(&self, WatchKey(shelf, place): WatchKey) {
        self.0[shelf].lock().try_remove(place);
    }

    pub(crate) fn glances(&self) -> Vec<(RequestUnderWay, Weak<dyn Watchable>)> {
        let all = self
            .0
            .iter()
            .flat_map(|shelf| Vec::from_iter(shelf.lock().iter().map(|(_, it)| it.clone())));
        all.filter_map(|it| Some((Arc::as_ref(&it.upgrade()?).glance()?, it))).collect()
    }
}
