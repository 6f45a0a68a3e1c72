//! Who goes when: a request starts at once or joins a line, and free places go to those who wait.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::task::Waker;

use fastrand::Rng;

use super::Router;
use super::assigning::Decided;
use crate::config::Priority;
use crate::model::{Instant, Work};
use crate::routing::fleet::backend::Backend;
use crate::routing::learning::assignment::Assignment;
use crate::routing::line::{Served, Wait};
use crate::routing::peer_lines::Yield;
use crate::routing::pool::{BackendQuery, Pool, QueuePlace, WaitOutcome, Waiter};
use crate::routing::pricing::decide::{Refusal, Standing};
use crate::routing::pricing::holding::HoldReason;
use crate::routing::pricing::input::Ahead;
use crate::routing::request::Sender;

/// Waiters that may decline a free backend, in one pass, before the rest are left for later. It
/// bounds the time for which a line is locked.
const MOST_DECLINING: usize = 64;

pub(crate) enum Routed {
    Go(Box<Assignment>),
    Queued(QueuePlace),
    Refused(Refusal),
}

impl Router {
    pub(crate) fn route(&self, query: &BackendQuery, now: Instant, rng: &mut Rng) -> Routed {
        let (pool, tried) = (&query.pool, &query.tried);
        pool.mark_used();
        if !tried.is_retry && !tried.has_waited && query.request.work != Work::Opaque {
            pool.demand.lock().arrive(now);
        }
        self.start_or_join(query, now, rng)
    }

    fn start_or_join(&self, query: &BackendQuery, now: Instant, rng: &mut Rng) -> Routed {
        let (pool, priority) = (&query.pool, query.request.priority());
        let ahead = Ahead::of_newcomer(query);
        // Room for batch work opens as time passes, and is for whoever waits on any model.
        let is_behind = pool.peer_lines.has_waiters()
            || pool.line(priority).len(Wait::ForRoom) > 0
            || ahead.has_held
            || (priority == Priority::Batch && self.queue.depth(Wait::ForRoom) > 0);
        let standing = if is_behind { Standing::ArrivingBehindOthers } else { Standing::Arriving };
        let (hold, predicted) = match self.decide_and_commit(query, standing, &ahead, now, rng) {
            Decided::Assigned(assignment) => return Routed::Go(assignment),
            Decided::Refused(refusal) => return Routed::Refused(refusal),
            Decided::Held(hold) => (Some(hold), Default::default()),
            Decided::MustWait { predicted, .. } | Decided::AwaitsWake { predicted, .. } => {
                (None, predicted)
            }
        };
        let has_other_models = self.fleet.upstreams().count > 1;
        let place = match self.queue.join(query, hold, has_other_models, now) {
            Some(place) => place,
            // Holding is only a gain, and no reason to refuse.
            None if hold.is_some() => {
                let mut unheld = query.clone();
                unheld.tried.held_until = None;
                return self.start_or_join(&unheld, now, rng);
            }
            None => {
                self.history.count_full_queue();
                return Routed::Refused(Refusal::QueueFull { predicted });
            }
        };
        if pool.has_on_demand() {
            self.switchboard.ring();
        }
        // A place may have come free since the decision, with nobody in line to be given it.
        match priority {
            Priority::Interactive => _ = self.serve_line(pool, priority, usize::MAX, now, rng),
            Priority::Batch => self.serve_waiters(None, now, rng),
        }
        match place.poll(Waker::noop()) {
            Some(WaitOutcome::Go(assignment)) => Routed::Go(assignment),
            Some(WaitOutcome::Refused(refusal)) => Routed::Refused(refusal),
            Some(WaitOutcome::AskAgain) => self.start_or_join(query, now, rng),
            None => Routed::Queued(place),
        }
    }

    /// Hands free places to waiting requests: those on `backend`, or on all.
    pub(crate) fn serve_waiters(&self, backend: Option<&Backend>, now: Instant, rng: &mut Rng) {
        backend.into_iter().for_each(|backend| self.switchboard.note_freed(backend));
        let batch_waits = self.queue.has_any(Priority::Batch);
        if batch_waits && backend.is_some_and(|backend| backend.lock().load.batch.is_owed()) {
            self.serve_lines(backend, Priority::Batch, now, rng);
        }
        for priority in [Priority::Interactive, Priority::Batch] {
            self.serve_lines(backend, priority, now, rng);
        }
    }

    /// A prompt is done there, which may have made room for batch work.
    pub(crate) fn serve_batch(&self, backend: &Backend, now: Instant, rng: &mut Rng) {
        if self.queue.depth_of(Priority::Batch, Wait::ForRoom) > 0 {
            self.serve_waiters(Some(backend), now, rng);
        }
    }

    /// Models that share a backend take turns by the rank of their first waiter.
    fn serve_lines(&self, on: Option<&Backend>, priority: Priority, now: Instant, rng: &mut Rng) {
        let pools = self.queue.pools_waiting_for(on, priority);
        if let [only] = &pools[..] {
            self.serve_line(only, priority, usize::MAX, now, rng);
            return;
        }
        let turn = |at: usize| {
            let shares = pools[at].shares.load();
            let front = pools[at].line(priority).front(|client| shares.served(client, priority));
            Some(Reverse((front?, at)))
        };
        let mut turns = BinaryHeap::from_iter((0..pools.len()).filter_map(turn));
        while let Some(Reverse((rank, at))) = turns.pop() {
            // Its client may have been served in another line meanwhile.
            let has_fallen_back = turn(at).is_some_and(|Reverse((latest, _))| latest > rank);
            if has_fallen_back || self.serve_line(&pools[at], priority, 1, now, rng) > 0 {
                turns.extend(turn(at));
            }
        }
    }

    /// Returns how many were answered, which is at most `most`.
    fn serve_line(
        &self,
        pool: &Pool,
        priority: Priority,
        most: usize,
        now: Instant,
        rng: &mut Rng,
    ) -> usize {
        let (shares, mut answered, mut declined) = (pool.shares.load(), 0, 0);
        let served = |client| shares.served(client, priority);
        let mut ahead = Ahead {
            has_held: priority == Priority::Batch && pool.has_held_before(Priority::Interactive),
            ..Ahead::default()
        };
        pool.line(priority).serve(served, |Waiter { query, since, hold }, wait| {
            let sender = Sender { priority, ..query.request.sender };
            if answered == most {
                return Served::Stop;
            }
            if query.tried.turn.is_some() {
                ahead.has_held |= pool.peer_lines.has_held_before(sender, *since, &shares);
            }
            if wait == Wait::ForRoom && answered + declined == 0 && !query.tried.is_retry {
                match pool.peer_lines.yields(sender, *since, &shares, now) {
                    Yield::Only(keys) if !pool.is_within(&keys) => ahead.left_to_peers = keys,
                    _ => return Served::Stop,
                }
            }
            ahead.waiters = declined;
            let decided =
                self.decide_and_commit(query, Standing::Waiting(now - *since), &ahead, now, rng);
            let answer = match (decided, hold) {
                (Decided::Assigned(assignment), _) => WaitOutcome::Go(assignment),
                (Decided::Refused(refusal), _) => WaitOutcome::Refused(refusal),
                (Decided::Held(_), None) | (Decided::AwaitsWake { .. }, Some(_)) => {
                    WaitOutcome::AskAgain
                }
                // Held turns go strictly in order, so that a large context is not passed over for ever.
                (Decided::Held(why), Some(hold)) => {
                    (*hold, ahead.has_held) = (why, true);
                    return Served::SkipAlike;
                }
                (Decided::MustWait { awaited, .. }, Some(hold)) => {
                    (hold.reason, ahead.has_held) = (HoldReason::ResidentsBusy, true);
                    ahead.reserved = awaited;
                    return Served::SkipAlike;
                }
                (
                    Decided::MustWait { whole_pool_is_full: true, .. }
                    | Decided::AwaitsWake { for_any_engine: true, .. },
                    None,
                ) => {
                    return Served::SkipAlike;
                }
                (Decided::MustWait { .. } | Decided::AwaitsWake { .. }, None)
                    if declined == MOST_DECLINING =>
                {
                    return Served::SkipAlike;
                }
                (Decided::MustWait { .. } | Decided::AwaitsWake { .. }, None) => {
                    declined += 1;
                    return Served::Skipped;
                }
            };
            answered += 1;
            Served::Answered(answer)
        });
        answered
    }
}
