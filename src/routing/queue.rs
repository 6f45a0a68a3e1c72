//! Requests that wait in the gateway, and choose their backend when one has room.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Waker};

use fastrand::Rng;
use parking_lot::Mutex;

use super::admission::Allowance;
use super::decide::Attempt;
use super::{Flight, Limits, Ms, Pool, Refusal, Request, Router, ms};

/// Waiters that may decline a free backend, in one pass, before the rest are left for later.
const LOOK_AHEAD: usize = 64;

#[derive(Default)]
pub(super) struct Queue {
    /// Taken before any backend's lock.
    lines: Mutex<Lines>,
    depth: AtomicUsize,
}

#[derive(Default)]
struct Lines {
    /// One for each pool that has waiters.
    by_pool: Vec<(Arc<Pool>, BTreeMap<Place, Waiter>)>,
    arrivals: u64,
}

/// Requests that were already admitted once come first; then by arrival.
type Place = (bool, u64);

struct Waiter {
    request: Arc<Request>,
    limits: Limits,
    since: Ms,
    mailbox: Arc<Mutex<Mailbox>>,
}

#[derive(Default)]
struct Mailbox {
    answer: Option<Result<Flight, Refusal>>,
    waker: Option<Waker>,
}

/// A place in the queue. Dropping it leaves the queue.
pub(crate) struct Ticket {
    queue: Arc<Queue>,
    place: Place,
    mailbox: Arc<Mutex<Mailbox>>,
}

impl Ticket {
    pub(crate) fn take(&self) -> Option<Result<Flight, Refusal>> {
        self.mailbox.lock().answer.take()
    }
}

impl Future for Ticket {
    type Output = Result<Flight, Refusal>;

    fn poll(self: std::pin::Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.mailbox.lock().waker = Some(context.waker().clone());
        self.take().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut lines = self.queue.lines.lock();
        if lines.by_pool.iter_mut().any(|(_, line)| line.remove(&self.place).is_some()) {
            self.queue.depth.fetch_sub(1, SeqCst);
        }
    }
}

impl Queue {
    pub(super) fn depth(&self) -> usize {
        self.depth.load(SeqCst)
    }

    pub(super) fn depth_of(&self, pool: &Arc<Pool>) -> usize {
        if self.depth() == 0 {
            return 0;
        }
        let lines = self.lines.lock();
        lines
            .by_pool
            .iter()
            .find(|(other, _)| Arc::ptr_eq(other, pool))
            .map_or(0, |(_, line)| line.len())
    }

    /// `None` when `size` requests wait already.
    pub(super) fn join(
        self: &Arc<Self>,
        attempt: &Attempt<'_>,
        size: usize,
        now: Ms,
    ) -> Option<Ticket> {
        let mut lines = self.lines.lock();
        if self.depth() >= size && !attempt.limits.admitted {
            return None;
        }
        lines.arrivals += 1;
        let place = (!attempt.limits.admitted, lines.arrivals);
        let mailbox = Arc::<Mutex<Mailbox>>::default();
        let waiter = Waiter {
            request: attempt.request.clone(),
            limits: attempt.limits.clone(),
            since: now,
            mailbox: mailbox.clone(),
        };
        match lines.by_pool.iter_mut().find(|(pool, _)| Arc::ptr_eq(pool, attempt.pool)) {
            Some((_, line)) => drop(line.insert(place, waiter)),
            None => lines.by_pool.push((attempt.pool.clone(), BTreeMap::from([(place, waiter)]))),
        }
        self.depth.fetch_add(1, SeqCst);
        Some(Ticket { queue: self.clone(), place, mailbox })
    }

    fn answer(&self, waiter: &Waiter, answer: Result<Flight, Refusal>) {
        self.depth.fetch_sub(1, SeqCst);
        let mut mailbox = waiter.mailbox.lock();
        mailbox.answer = Some(answer);
        if let Some(waker) = mailbox.waker.take() {
            waker.wake();
        }
    }
}

impl Router {
    /// Hands free places to waiting requests. Call it whenever a [`Flight`] has ended.
    pub(crate) fn pump(&self, now: Ms, rng: &mut Rng) {
        if self.queue.depth() == 0 {
            return;
        }
        let mut lines = self.queue.lines.lock();
        lines.by_pool.retain(|(_, line)| !line.is_empty());
        // Models that share a backend take turns by who has waited longest.
        lines.by_pool.sort_by_key(|(_, line)| line.first_key_value().map(|(&place, _)| place));
        for (pool, line) in &mut lines.by_pool {
            let mut served = Vec::new();
            let mut declined = 0;
            for (&place, waiter) in line.iter() {
                let attempt = Attempt {
                    request: &waiter.request,
                    pool,
                    limits: &waiter.limits,
                    ahead: declined,
                    waited: Some(now - waiter.since),
                    may_launch: true,
                };
                match self.decide(&attempt, now, rng) {
                    Ok(Err(waiting)) if waiting.all_full || declined == LOOK_AHEAD => break,
                    Ok(Err(_)) => declined += 1,
                    Ok(Ok(flight)) => {
                        self.queue.answer(waiter, Ok(flight));
                        served.push(place);
                    }
                    Err(refusal) => {
                        self.queue.answer(waiter, Err(refusal));
                        served.push(place);
                    }
                }
            }
            served.iter().for_each(|place| drop(line.remove(place)));
        }
    }

    /// Refuses the waiters whose time is up.
    pub(super) fn expire(&self, now: Ms) {
        let settings = self.settings.load();
        for (pool, line) in &mut self.queue.lines.lock().by_pool {
            line.retain(|_, waiter| {
                let waited = now - waiter.since;
                let allowance = Allowance::of(&waiter.request, pool, &settings);
                let budget =
                    allowance.budget.filter(|_| allowance.enforced && !waiter.limits.admitted);
                let refusal = if budget.is_some_and(|budget| waited > budget) {
                    self.ledger.count_shed();
                    Refusal::Shed { predicted: waited, retry_after: waited }
                } else if waited > ms(settings.queue_timeout) {
                    Refusal::QueueTimeout { waited }
                } else {
                    return true;
                };
                self.queue.answer(waiter, Err(refusal));
                false
            });
        }
    }
}
