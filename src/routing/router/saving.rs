//! Taking a router's state, and giving it to another.

use super::Router;
use crate::model::Instant;
use crate::routing::saved::{DrainMark, Learned, Saved};

impl Saved {
    pub(crate) fn of(router: &Router, now: Instant) -> Self {
        Self::taken_from(&router.fleet, &router.caches, now)
    }

    /// Call before any request, and before or after the backends are set. Returns notices.
    pub(crate) fn restore(self, router: &Router, now: Instant) -> Vec<String> {
        let notices = self.leave_in(&router.unclaimed, &router.caches);
        let members = router.backends().iter().map(|backend| (*backend.member()).clone()).collect();
        router.set_backends(members, now);
        notices
    }
}

impl Learned {
    /// `None` if nothing was.
    pub(crate) fn of(router: &Router) -> Option<Self> {
        Self::taken_from(&router.fleet)
    }

    /// Fills in what this gateway has not measured itself.
    pub(crate) fn lend(self, router: &Router) {
        self.give_to(&router.fleet, &router.unclaimed, &router.settings());
    }
}

impl DrainMark {
    /// Those of the backends, and those that still wait for theirs.
    pub(crate) fn all(router: &Router) -> Vec<Self> {
        Self::among(&router.fleet, &router.unclaimed)
    }
}
