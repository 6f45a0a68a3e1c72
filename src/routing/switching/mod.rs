//! More models than the devices hold: which engines on demand are awake, and when that changes.
//!
//! The shell calls [`Router::plan_switches`] whenever its waker is woken, carries out the switches,
//! and reports their ends and what its looks find. Requests never come here: they see only whether
//! a backend is away, and wait in their line like any other.

mod by_hand;
mod company;
mod life;
mod plan;
mod reports;
mod roster;
mod rule;
mod taking_back;
mod view;
mod wants;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use fastrand::Rng;
use parking_lot::Mutex;

pub(crate) use self::by_hand::{Wish, WishProgress};
pub(crate) use self::company::{Lease, SwitchNews};
use self::company::{MOST_SENT, SentNote, SwitchPeers};
pub(crate) use self::life::SwitchFailure;
use self::life::{EnginePhase, Motive};
use self::plan::{Planner, SwitchPlan};
pub(crate) use self::plan::{Switch, SwitchStep};
pub(crate) use self::reports::{Sight, SwitchEnd};
pub(crate) use self::roster::LifeChange;
use self::roster::Roster;
pub(crate) use self::view::{DeviceView, SwitchingView, WaitView};
use self::wants::{Want, Wants};
use super::{Backend, BackendQuery, Pool, Router};
use crate::config::Priority;
use crate::model::{Instant, Millis};

#[derive(Default)]
pub(crate) struct Switchboard {
    /// Some backend has `on_demand`. Until then none of this costs anything.
    is_used: AtomicBool,
    /// Taken before any line's lock.
    state: Mutex<SwitchState>,
    /// Nothing is taken under this lock.
    inbox: Mutex<SwitchInbox>,
}

#[derive(Default)]
struct SwitchState {
    roster: Roster,
    wants: Wants,
    company: SwitchPeers,
}

/// What requests leave for the next plan and the next bulletin.
#[derive(Default)]
struct SwitchInbox {
    is_plan_due: bool,
    waker: Option<Waker>,
    /// At most one for each pool and priority.
    asked_for: Vec<(Arc<Pool>, Priority, Instant)>,
    sent: Vec<SentNote>,
}

impl Switchboard {
    pub(super) fn is_used(&self) -> bool {
        self.is_used.load(Relaxed)
    }

    /// Call when the backends have changed.
    pub(super) fn note_fleet(&self, backends: &[Arc<Backend>]) {
        if backends.iter().any(|it| it.member().spec.on_demand.is_some()) {
            self.is_used.store(true, Relaxed);
        }
        self.ring();
    }

    /// Asks for a plan.
    pub(super) fn ring(&self) {
        if self.is_used() {
            let mut inbox = self.inbox.lock();
            inbox.is_plan_due = true;
            inbox.waker.take().into_iter().for_each(Waker::wake);
        }
    }
}

impl Router {
    /// Whether something has happened since the last plan. If not, `waker` is woken when it has.
    pub(crate) fn is_plan_due(&self, waker: &Waker) -> bool {
        let mut inbox = self.switchboard.inbox.lock();
        inbox.waker = Some(waker.clone());
        inbox.is_plan_due
    }

    pub(crate) fn plan_switches(&self, now: Instant, rng: &mut Rng) -> SwitchPlan {
        self.switchboard.inbox.lock().is_plan_due = false;
        let (mut guard, settings) = (self.switchboard.state.lock(), self.settings());
        self.take_in(&mut guard, now);
        let SwitchState { roster, wants, company } = &mut *guard;
        let planner =
            Planner { roster, wants, company, settings: &settings, now, next_at: Instant::NEVER };
        let plan = planner.plan(self);
        drop(guard);
        if !plan.changed.is_empty() {
            self.serve_waiters(None, now, rng);
            // Those that waited for room on an engine that is now shut need another.
            self.switchboard.ring();
        }
        plan
    }

    /// `began` is when the look did, since what it found may have been changed meanwhile. Returns
    /// whether it still counts.
    pub(crate) fn report_sight(
        &self,
        backend: &Backend,
        sight: Sight,
        began: Instant,
        now: Instant,
    ) -> bool {
        let SwitchState { roster, company, .. } = &mut *self.switchboard.state.lock();
        roster.sync(self, now);
        let at = roster.index_of(backend.key());
        let Some(at) = at.filter(|&at| began >= roster.engines[at].since) else { return false };
        let changes = roster.changed.len();
        let is_abandoned = roster.is_frozen && !company.is_switching(&roster.engines[at]);
        let is_wrong = matches!(sight, Sight::Outdated | Sight::OtherModel);
        roster.see(at, sight, is_abandoned, now);
        let engine = &mut roster.engines[at];
        if !engine.is_switching && std::mem::replace(&mut engine.needs_look, is_wrong) != is_wrong {
            engine.publish(roster.is_frozen, now);
            roster.changed.push(engine.backend.clone());
        }
        if roster.changed.len() > changes {
            self.switchboard.ring();
        }
        true
    }

    /// What a look should start from: whether it is believed to sleep. `None` if that is not known.
    /// The error says that it is being switched, and is to be left alone.
    pub(crate) fn before_look(
        &self,
        backend: &Backend,
        now: Instant,
    ) -> Result<Option<bool>, BeingSwitched> {
        let SwitchState { roster, company, .. } = &mut *self.switchboard.state.lock();
        roster.sync(self, now);
        let Some(engine) = roster.index_of(backend.key()).map(|at| &roster.engines[at]) else {
            return Ok(None);
        };
        match engine.life.phase {
            _ if engine.is_switching || company.is_switching(engine) => Err(BeingSwitched),
            EnginePhase::Awake | EnginePhase::Draining => Ok(Some(false)),
            EnginePhase::Resting | EnginePhase::Booked if engine.life.is_asleep => Ok(Some(true)),
            _ => Ok(None),
        }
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

    pub(crate) fn end_switch(&self, switch: &Switch, end: SwitchEnd, now: Instant, rng: &mut Rng) {
        self.change_switching(now, |SwitchState { roster, .. }| {
            if let Some(at) = roster.engines.iter().position(|it| it.backend.is(&switch.backend)) {
                roster.end(at, switch, end, now);
            }
        });
        self.serve_waiters(None, now, rng);
    }

    /// For a gateway that stops: has the others shut an engine whose process it keeps. Returns
    /// whether that process may end now.
    pub(crate) fn withdraw_engine(&self, backend: &Backend, now: Instant) -> bool {
        self.change_switching(now, |SwitchState { roster, company, .. }| {
            let is_shared = |&at: &usize| company.knows(&roster.engines[at]);
            let Some(at) = roster.index_of(backend.key()).filter(is_shared) else { return true };
            let engine = &roster.engines[at];
            match engine.life.phase {
                EnginePhase::Draining if engine.life.motive == Motive::EndOfProcess => {
                    company.have_heard(engine) && backend.lock().load.all_requests() == 0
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

    /// Whether this process is carrying out a switch.
    pub(crate) fn is_switching(&self) -> bool {
        self.switchboard.state.lock().roster.engines.iter().any(|it| it.is_switching)
    }

    /// While it is set, another process of the gateway decides.
    pub(crate) fn stand_back(&self, stands_back: bool) {
        self.switchboard.state.lock().company.stands_back = stands_back;
        self.switchboard.ring();
    }

    /// For a process that was replaced. If its successor is gone, it must serve its own waiters.
    pub(crate) fn stand_back_for_successor(&self) {
        let company = &mut self.switchboard.state.lock().company;
        company.stands_back = company.has_other_process();
    }

    /// `None` says that the gateway has no store.
    pub(crate) fn set_lease(&self, lease: Option<Lease>, now: Instant) {
        let before = std::mem::replace(&mut self.switchboard.state.lock().company.lease, lease);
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
        let wants = state.wants.own(self, &state.roster, now);
        state.company.compose(&mut state.roster, (wants, sent), seniority, is_whole, now)
    }

    /// Call once the loads of the same bulletin count. `from` is the process's id, and whether it is
    /// one of this gateway.
    pub(crate) fn hear_switch_news(&self, from: (u64, bool), news: SwitchNews, now: Instant) {
        self.change_switching(now, |state| {
            state.company.hear(from, news, &mut state.roster, self, now)
        });
    }

    pub(crate) fn forget_process(&self, process: u64, now: Instant) {
        self.change_switching(now, |state| state.company.forget(process));
    }

    /// For a request that does not wait: it is refused or goes to a backup because its model rests,
    /// or it only asks for the model to be loaded.
    pub(crate) fn ask_to_wake(&self, pool: &Arc<Pool>, priority: Priority, now: Instant) {
        let mut inbox = self.switchboard.inbox.lock();
        if !inbox.asked_for.iter().any(|it| (it.0.key, it.1) == (pool.key, priority)) {
            inbox.asked_for.push((pool.clone(), priority, now));
        }
        drop(inbox);
        self.switchboard.ring();
    }

    /// A request has ended there, for which a rest may have been waiting.
    pub(super) fn note_freed(&self, backend: &Backend) {
        if self.switchboard.is_used() && backend.away().is_some() {
            self.switchboard.ring();
        }
    }

    /// A request is sent to a backend of a pool that has engines on demand.
    pub(super) fn note_interest(
        &self,
        query: &BackendQuery,
        to: &Backend,
        queued: Millis,
        now: Instant,
    ) {
        let BackendQuery { request, pool, .. } = query;
        pool.interest.lock()[request.priority() as usize].note(request.session, queued, now);
        if self.outbox.is_open() {
            let sent = &mut self.switchboard.inbox.lock().sent;
            if sent.len() < MOST_SENT {
                sent.push(SentNote(
                    pool.key,
                    to.key(),
                    request.session,
                    queued.0 as u32,
                    request.is_batch(),
                ));
            }
        }
    }

    fn take_in(&self, state: &mut SwitchState, now: Instant) {
        state.roster.sync(self, now);
        let asked_for = std::mem::take(&mut self.switchboard.inbox.lock().asked_for);
        for (pool, priority, at) in asked_for {
            let want = Want::for_pool(&pool, priority.into(), at);
            let lapses_at = at + want.timeout(&self.settings());
            state.wants.add_standing(want, lapses_at);
        }
    }

    fn change_switching<T>(&self, now: Instant, change: impl FnOnce(&mut SwitchState) -> T) -> T {
        let mut state = self.switchboard.state.lock();
        state.roster.sync(self, now);
        let result = change(&mut state);
        self.switchboard.ring();
        result
    }
}

pub(crate) struct BeingSwitched;
