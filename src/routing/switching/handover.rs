//! Who may decide, and what the processes that share engines tell each other.

use super::board::SwitchState;
use super::life::{EnginePhase, Motive};
use super::peers::{Lease, NewsSource, SwitchNews};
use super::switcher::Switcher;
use super::wants::of_lines;
use crate::model::Instant;
use crate::routing::fleet::backend::Backend;

impl Switcher<'_> {
    /// For a gateway that stops: has the others shut an engine whose process it keeps. Returns
    /// whether that process may end now.
    pub(crate) fn withdraw_engine(&self, backend: &Backend, now: Instant) -> bool {
        self.change_switching(now, |SwitchState { roster, peers, .. }| {
            let is_shared = |&at: &usize| peers.knows(&roster.engines[at]);
            let Some(at) = roster.index_of(backend.key()).filter(is_shared) else { return true };
            let engine = &roster.engines[at];
            match engine.life.phase {
                EnginePhase::Draining if engine.life.motive == Motive::EndOfProcess => {
                    peers.have_heard(engine) && backend.lock().load.all_requests() == 0
                }
                EnginePhase::Awake | EnginePhase::Draining => {
                    let change = "is to stop, with the gateway that runs it".into();
                    roster.decide(at, EnginePhase::Draining, Motive::EndOfProcess, change, now);
                    false
                }
                _ => !engine.is_switching,
            }
        })
    }

    /// While it is set, another process of the gateway decides.
    pub(crate) fn stand_back(&self, stands_back: bool) {
        self.switchboard.state.lock().peers.stands_back = stands_back;
        self.switchboard.ring();
    }

    /// For a process that was replaced. If its successor is gone, it must serve its own waiters.
    pub(crate) fn stand_back_for_successor(&self) {
        let peers = &mut self.switchboard.state.lock().peers;
        peers.stands_back = peers.has_other_process();
    }

    /// `None` says that the gateway has no store.
    pub(crate) fn set_lease(&self, lease: Option<Lease>, now: Instant) {
        let before = std::mem::replace(&mut self.switchboard.state.lock().peers.lease, lease);
        if before.is_none_or(|it| it.until <= now) {
            self.switchboard.ring();
        }
    }

    /// For a bulletin, before its loads are read. `seniority` counts only the first time.
    pub(crate) fn switch_news(
        &self,
        seniority: (u64, u64),
        is_whole: bool,
        now: Instant,
    ) -> Option<SwitchNews> {
        if !self.switchboard.is_used() {
            return None;
        }
        let sent = std::mem::take(&mut self.switchboard.inbox.lock().sent);
        let state = &mut *self.switchboard.state.lock();
        self.take_in(state, now);
        let wants = state.wants.own(of_lines(self.queue, self.pricer, now), &state.roster, now);
        state.peers.compose(&mut state.roster, (wants, sent), seniority, is_whole, now)
    }

    /// Call once the loads of the same bulletin count.
    pub(crate) fn hear_switch_news(&self, from: NewsSource, news: SwitchNews, now: Instant) {
        self.change_switching(now, |state| {
            state.peers.hear(from, news, &mut state.roster, self.fleet, now)
        });
    }

    pub(crate) fn forget_process(&self, process: u64, now: Instant) {
        self.change_switching(now, |state| state.peers.forget(process));
    }
}
