//! The state of switching, and what requests leave there for the next plan.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use parking_lot::Mutex;

use super::peers::{MOST_SENT, SentNote, SwitchPeers};
use super::roster::Roster;
use super::wants::Wants;
use crate::config::Priority;
use crate::model::{Instant, Millis};
use crate::routing::fleet::backend::Backend;
use crate::routing::pool::{BackendQuery, Pool};

#[derive(Default)]
pub(crate) struct Switchboard {
    /// Some backend has `on_demand`. Until then none of this costs anything.
    is_used: AtomicBool,
    /// Taken before any line's lock.
    pub(super) state: Mutex<SwitchState>,
    /// Nothing is taken under this lock.
    pub(super) inbox: Mutex<SwitchInbox>,
}

#[derive(Default)]
pub(super) struct SwitchState {
    pub(super) roster: Roster,
    pub(super) wants: Wants,
    pub(super) peers: SwitchPeers,
}

/// What requests leave for the next plan and the next bulletin.
#[derive(Default)]
pub(super) struct SwitchInbox {
    pub(super) is_plan_due: bool,
    pub(super) waker: Option<Waker>,
    /// At most one for each pool and priority.
    pub(super) asked_for: Vec<WakeRequest>,
    pub(super) sent: Vec<SentNote>,
}

pub(super) struct WakeRequest {
    pub(super) pool: Arc<Pool>,
    pub(super) priority: Priority,
    pub(super) at: Instant,
}

impl Switchboard {
    pub(crate) fn is_used(&self) -> bool {
        self.is_used.load(Relaxed)
    }

    /// Call when the backends have changed.
    pub(crate) fn note_fleet(&self, backends: &[Arc<Backend>]) {
        if backends.iter().any(|it| it.member().spec.on_demand.is_some()) {
            self.is_used.store(true, Relaxed);
        }
        self.ring();
    }

    /// Asks for a plan.
    pub(crate) fn ring(&self) {
        if self.is_used() {
            let mut inbox = self.inbox.lock();
            inbox.is_plan_due = true;
            inbox.waker.take().into_iter().for_each(Waker::wake);
        }
    }

    /// For a request that does not wait: it is refused or goes to a backup because its model rests,
    /// or it only asks for the model to be loaded.
    pub(crate) fn ask_to_wake(&self, pool: &Arc<Pool>, priority: Priority, now: Instant) {
        let mut inbox = self.inbox.lock();
        if !inbox.asked_for.iter().any(|it| (it.pool.key, it.priority) == (pool.key, priority)) {
            inbox.asked_for.push(WakeRequest { pool: pool.clone(), priority, at: now });
        }
        drop(inbox);
        self.ring();
    }

    /// A request has ended there, for which a rest may have been waiting.
    pub(crate) fn note_freed(&self, backend: &Backend) {
        if self.is_used() && backend.away().is_some() {
            self.ring();
        }
    }

    /// A request is sent to a backend of a pool that has engines on demand. `is_told` says that
    /// other gateways are to hear of it.
    pub(crate) fn note_interest(
        &self,
        query: &BackendQuery,
        to: &Backend,
        queued: Millis,
        is_told: bool,
        now: Instant,
    ) {
        let BackendQuery { request, pool, .. } = query;
        pool.interest.lock()[request.priority() as usize].note(request.session, queued, now);
        if is_told {
            let sent = &mut self.inbox.lock().sent;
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
}
