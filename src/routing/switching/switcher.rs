//! Makes plans, and follows their switches to the end.

use std::sync::Arc;
use std::task::Waker;

use arc_swap::ArcSwap;

use super::board::{SwitchState, Switchboard, WakeRequest};
use super::life::EnginePhase;
use super::plan::{Planner, Switch, SwitchPlan};
use super::reports::SwitchEnd;
use super::wants::Want;
use crate::config::Settings;
use crate::model::Instant;
use crate::routing::catalog::membership::Membership;
use crate::routing::pricer::Pricer;
use crate::routing::queue::Queue;

/// The switchboard, with the parts of the router that it follows.
pub(crate) struct Switcher<'a> {
    pub(crate) switchboard: &'a Switchboard,
    pub(crate) fleet: &'a Membership,
    pub(crate) queue: &'a Queue,
    pub(in crate::routing) pricer: Pricer<'a>,
    pub(crate) settings: &'a ArcSwap<Settings>,
}

impl Switcher<'_> {
    /// Whether something has happened since the last plan. If not, `waker` is woken when it has.
    pub(crate) fn is_plan_due(&self, waker: &Waker) -> bool {
        let mut inbox = self.switchboard.inbox.lock();
        inbox.waker = Some(waker.clone());
        inbox.is_plan_due
    }

    pub(crate) fn plan_switches(&self, now: Instant) -> SwitchPlan {
        self.switchboard.inbox.lock().is_plan_due = false;
        let (mut guard, settings) = (self.switchboard.state.lock(), self.settings());
        self.take_in(&mut guard, now);
        let SwitchState { roster, wants, peers } = &mut *guard;
        let planner =
            Planner { roster, wants, peers, settings: &settings, now, next_at: Instant::NEVER };
        planner.plan(self.queue, self.pricer)
    }

    /// Whether the engine of a wake still fits, now that its neighbours have been looked at.
    pub(crate) fn has_room_for(&self, switch: &Switch) -> bool {
        let roster = &self.switchboard.state.lock().roster;
        let fits = |at| roster.fits(at, |other| roster.phase(other).holds());
        roster.index_of(switch.backend.key()).is_some_and(fits)
    }

    pub(crate) fn is_called_off(&self, switch: &Switch) -> bool {
        let roster = &self.switchboard.state.lock().roster;
        let life = roster.index_of(switch.backend.key()).map(|at| &roster.engines[at].life);
        life.is_some_and(|it| it.version != switch.version && it.phase == EnginePhase::Stopping)
    }

    pub(crate) fn end_switch(&self, switch: &Switch, end: SwitchEnd, now: Instant) {
        self.change_switching(now, |SwitchState { roster, .. }| {
            if let Some(at) = roster.engines.iter().position(|it| it.backend.is(&switch.backend)) {
                roster.end(at, switch, end, now);
            }
        });
    }

    /// Whether this process is carrying out a switch.
    pub(crate) fn is_switching(&self) -> bool {
        self.switchboard.state.lock().roster.engines.iter().any(|it| it.is_switching)
    }

    pub(super) fn settings(&self) -> Arc<Settings> {
        self.settings.load_full()
    }

    pub(super) fn take_in(&self, state: &mut SwitchState, now: Instant) {
        state.roster.sync(self.fleet, self.settings(), now);
        let asked_for = std::mem::take(&mut self.switchboard.inbox.lock().asked_for);
        for WakeRequest { pool, priority, at } in asked_for {
            let want = Want::for_pool(&pool, priority.into(), at);
            let lapses_at = at + want.timeout(&self.settings());
            state.wants.add_standing(want, lapses_at);
        }
    }

    pub(super) fn change_switching<T>(
        &self,
        now: Instant,
        change: impl FnOnce(&mut SwitchState) -> T,
    ) -> T {
        let mut state = self.switchboard.state.lock();
        state.roster.sync(self.fleet, self.settings(), now);
        let result = change(&mut state);
        self.switchboard.ring();
        result
    }
}
