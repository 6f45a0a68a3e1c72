//! The way to the [`Switcher`], and those of its calls after which waiters are served.

use std::sync::Arc;

use fastrand::Rng;

use super::Router;
use crate::config::Priority;
use crate::model::Instant;
use crate::routing::pool::Pool;
use crate::routing::switching::{Switch, SwitchEnd, SwitchPlan, Switcher};

impl Router {
    pub(crate) fn switcher(&self) -> Switcher<'_> {
        let Self { switchboard, fleet, queue, settings, .. } = self;
        Switcher { switchboard, fleet, queue, pricer: self.pricer(), settings }
    }

    pub(crate) fn plan_switches(&self, now: Instant, rng: &mut Rng) -> SwitchPlan {
        let plan = self.switcher().plan_switches(now);
        if !plan.changed.is_empty() {
            self.serve_waiters(None, now, rng);
            // Those that waited for room on an engine that is now shut need another.
            self.switchboard.ring();
        }
        plan
    }

    pub(crate) fn end_switch(&self, switch: &Switch, end: SwitchEnd, now: Instant, rng: &mut Rng) {
        self.switcher().end_switch(switch, end, now);
        self.serve_waiters(None, now, rng);
    }

    pub(crate) fn ask_to_wake(&self, pool: &Arc<Pool>, priority: Priority, now: Instant) {
        self.switchboard.ask_to_wake(pool, priority, now);
    }
}
