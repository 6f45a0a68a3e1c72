//! The shell's way to the [`Switcher`], where each of these calls is described.

use std::sync::Arc;
use std::task::Waker;

use fastrand::Rng;

use super::Router;
use crate::config::Priority;
use crate::model::Instant;
use crate::routing::fleet::backend::Backend;
use crate::routing::pool::Pool;
use crate::routing::switching::{
    BeingSwitched, Lease, LifeChange, NewsSource, Sight, Switch, SwitchEnd, SwitchNews, SwitchPlan,
    Switcher, SwitchingView, WaitView, Wish, WishProgress,
};

impl Router {
    fn switcher(&self) -> Switcher<'_> {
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

    pub(crate) fn is_plan_due(&self, waker: &Waker) -> bool {
        self.switcher().is_plan_due(waker)
    }

    pub(crate) fn has_room_for(&self, switch: &Switch) -> bool {
        self.switcher().has_room_for(switch)
    }

    pub(crate) fn is_called_off(&self, switch: &Switch) -> bool {
        self.switcher().is_called_off(switch)
    }

    pub(crate) fn is_switching(&self) -> bool {
        self.switcher().is_switching()
    }

    pub(crate) fn before_look(
        &self,
        backend: &Backend,
        now: Instant,
    ) -> Result<Option<bool>, BeingSwitched> {
        self.switcher().before_look(backend, now)
    }

    pub(crate) fn report_sight(
        &self,
        backend: &Backend,
        sight: Sight,
        began: Instant,
        now: Instant,
    ) -> bool {
        self.switcher().report_sight(backend, sight, began, now)
    }

    pub(crate) fn withdraw_engine(&self, backend: &Backend, now: Instant) -> bool {
        self.switcher().withdraw_engine(backend, now)
    }

    pub(crate) fn stand_back(&self, stands_back: bool) {
        self.switcher().stand_back(stands_back);
    }

    pub(crate) fn stand_back_for_successor(&self) {
        self.switcher().stand_back_for_successor();
    }

    pub(crate) fn set_lease(&self, lease: Option<Lease>, now: Instant) {
        self.switcher().set_lease(lease, now);
    }

    pub(crate) fn switch_news(
        &self,
        seniority: (u64, u64),
        is_whole: bool,
        now: Instant,
    ) -> Option<SwitchNews> {
        self.switcher().switch_news(seniority, is_whole, now)
    }

    pub(crate) fn hear_switch_news(&self, from: NewsSource, news: SwitchNews, now: Instant) {
        self.switcher().hear_switch_news(from, news, now);
    }

    pub(crate) fn forget_process(&self, process: u64, now: Instant) {
        self.switcher().forget_process(process, now);
    }

    pub(crate) fn wish(
        &self,
        pool: &Arc<Pool>,
        wish: Wish,
        begins: bool,
        now: Instant,
    ) -> WishProgress {
        self.switcher().wish(pool, wish, begins, now)
    }

    pub(crate) fn switching_view(&self, now: Instant) -> SwitchingView {
        self.switcher().switching_view(now)
    }

    pub(crate) fn take_changes(&self) -> Vec<LifeChange> {
        self.switcher().take_changes()
    }

    pub(crate) fn wait_of(&self, id: &str, now: Instant) -> Option<WaitView> {
        self.switcher().wait_of(id, now)
    }
}
