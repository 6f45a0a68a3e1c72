//! Lines of waiters under one limit for all of them. In a line each client has a lane for each kind
//! of wait, and the client that has been served least goes first.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::task::Waker;

use parking_lot::Mutex;

use crate::config::ClientId;
use crate::model::Instant;

/// Where there are several models or clients, one may have this many times the places that are
/// left: nine tenths of the whole when it is alone.
const LONGEST_LINE_PER_FREE_PLACE: usize = 9;
/// After this many of a lane's waiters have declined in one pass, the other lanes go first.
const SKIPS_IN_A_ROW: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Wait {
    /// On a backend that can start it, which may have to be woken first.
    ForRoom,
    /// For an engine's time or room to rebuild its context.
    ForMemory,
}

/// What all lines share for one kind of wait. It has no lock.
#[derive(Default)]
pub(crate) struct SharedRoom {
    waiting: AtomicUsize,
    arrivals: AtomicU64,
}

/// The lowest is served first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LinePosition {
    /// A retry has waited once already, so it goes before these.
    is_first_attempt: bool,
    /// In microseconds.
    since: u64,
    arrival: u64,
}

/// A waiter's standing among all lanes. The lowest is served first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    is_first_attempt: bool,
    /// What its client has been served, over its share.
    served: u64,
    position: LinePosition,
}

/// One of the shared places, given back when dropped.
pub(crate) struct Taken(Arc<SharedRoom>);

/// Waiters of type `W`, each of which gets one answer `A`.
pub(crate) struct Line<W, A> {
    /// Taken before any backend's lock.
    lanes: Mutex<Lanes<W, A>>,
    /// By the kind of wait.
    lengths: [AtomicUsize; 2],
}

type Lanes<W, A> = BTreeMap<(Wait, ClientId), Lane<W, A>>;
/// Never empty.
type Lane<W, A> = BTreeMap<LinePosition, LineEntry<W, A>>;

struct LineEntry<W, A> {
    waiter: W,
    mailbox: Arc<Mutex<Mailbox<A>>>,
    _taken: Taken,
}

struct Mailbox<A> {
    answer: Option<A>,
    waker: Option<Waker>,
}

/// A waiter's end of its entry. Dropping it leaves the line.
pub(crate) struct Ticket<W, A> {
    line: Arc<Line<W, A>>,
    lane: (Wait, ClientId),
    position: LinePosition,
    mailbox: Arc<Mutex<Mailbox<A>>>,
}

/// What became of one waiter in [`Line::serve`].
pub(crate) enum Served<A> {
    Answered(A),
    Skipped,
    /// It waits on, and so do all behind it that wait for the same.
    SkipAlike,
    /// It waits on, and so do all behind it.
    Stop,
}

impl SharedRoom {
    pub(crate) fn waiting(&self) -> usize {
        self.waiting.load(SeqCst)
    }

    /// A place out of `size` in all, for a model or client that `holds` so many while others may
    /// want some. A retry always gets one, since its request was let in already.
    pub(crate) fn take(
        self: &Arc<Self>,
        holds: usize,
        size: usize,
        is_retry: bool,
        since: Instant,
    ) -> Option<(Taken, LinePosition)> {
        let fits = |waiting: usize| {
            let free = size.saturating_sub(waiting);
            let leaves_room = free > 1 && holds < free * LONGEST_LINE_PER_FREE_PLACE;
            is_retry || (free > 0 && (holds == 0 || leaves_room))
        };
        self.waiting.fetch_update(SeqCst, SeqCst, |n| fits(n).then_some(n + 1)).ok()?;
        let arrival = self.arrivals.fetch_add(1, SeqCst);
        let since = (1e3 * since.since_start().0) as u64;
        Some((Taken(self.clone()), LinePosition { is_first_attempt: !is_retry, since, arrival }))
    }
}

impl Drop for Taken {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, SeqCst);
    }
}

impl<W, A> Default for Line<W, A> {
    fn default() -> Self {
        Self { lanes: Mutex::default(), lengths: Default::default() }
    }
}

impl<W, A> Line<W, A> {
    pub(crate) fn len(&self, wait: Wait) -> usize {
        self.lengths[wait as usize].load(SeqCst)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.lengths.iter().all(|length| length.load(SeqCst) == 0)
    }

    pub(crate) fn waiting_of(&self, client: ClientId, wait: Wait) -> usize {
        self.lanes.lock().get(&(wait, client)).map_or(0, Lane::len)
    }

    pub(crate) fn has_any_of(&self, client: ClientId) -> bool {
        [Wait::ForRoom, Wait::ForMemory].into_iter().any(|wait| self.waiting_of(client, wait) > 0)
    }

    /// Of those that wait for room, if the lanes took turns.
    pub(crate) fn waiting_before(&self, client: ClientId) -> usize {
        let lanes = self.lanes.lock();
        let own = lanes.get(&(Wait::ForRoom, client)).map_or(0, Lane::len);
        (own * lanes.len()).max(lanes.len()).min(self.len(Wait::ForRoom))
    }

    pub(crate) fn front(&self, served: impl Fn(ClientId) -> u64) -> Option<Rank> {
        let lanes = self.lanes.lock();
        fronts(&lanes).map(|((_, client), position)| position.rank(served(client))).min()
    }

    pub(crate) fn join(
        self: &Arc<Self>,
        client: ClientId,
        wait: Wait,
        waiter: W,
        room: (Taken, LinePosition),
    ) -> Ticket<W, A> {
        let (taken, position) = room;
        let mailbox = Arc::new(Mutex::new(Mailbox { answer: None, waker: None }));
        let (entry, mut lanes) =
            (LineEntry { waiter, mailbox: mailbox.clone(), _taken: taken }, self.lanes.lock());
        lanes.entry((wait, client)).or_default().insert(position, entry);
        self.lengths[wait as usize].fetch_add(1, SeqCst);
        Ticket { line: self.clone(), lane: (wait, client), position, mailbox }
    }

    /// Offers each waiter to `serve`, by [`Rank`]. `served` is asked again after each offer.
    pub(crate) fn serve(
        &self,
        served: impl Fn(ClientId) -> u64,
        mut serve: impl FnMut(&mut W, Wait) -> Served<A>,
    ) {
        let mut lanes = self.lanes.lock();
        let turn = |lane: (Wait, ClientId), position: LinePosition, skips: usize| {
            Reverse((skips / SKIPS_IN_A_ROW, position.rank(served(lane.1)), lane, skips))
        };
        let mut turns =
            BinaryHeap::from_iter(fronts(&lanes).map(|(lane, front)| turn(lane, front, 0)));
        while let Some(Reverse((_, Rank { position, .. }, key, mut skips))) = turns.pop() {
            let Some(entry) = lanes.get_mut(&key).and_then(|lane| lane.get_mut(&position)) else {
                return;
            };
            match serve(&mut entry.waiter, key.0) {
                Served::Stop => return,
                Served::Skipped => skips += 1,
                Served::SkipAlike => {
                    turns.retain(|Reverse((_, _, other, _))| other.0 != key.0);
                    continue;
                }
                Served::Answered(answer) => {
                    entry.mailbox.lock().deliver(answer);
                    self.remove(&mut lanes, key, position);
                }
            }
            let behind =
                |lane: &Lane<W, A>| Some(*lane.range((Excluded(position), Unbounded)).next()?.0);
            turns.extend(lanes.get(&key).and_then(behind).map(|next| turn(key, next, skips)));
        }
    }

    fn remove(&self, lanes: &mut Lanes<W, A>, key: (Wait, ClientId), at: LinePosition) {
        let Some(lane) = lanes.get_mut(&key) else { return };
        if lane.remove(&at).is_some() {
            self.lengths[key.0 as usize].fetch_sub(1, SeqCst);
        }
        if lane.is_empty() {
            lanes.remove(&key);
        }
    }
}

fn fronts<W, A>(lanes: &Lanes<W, A>) -> impl Iterator<Item = ((Wait, ClientId), LinePosition)> {
    lanes.iter().filter_map(|(&key, lane)| Some((key, *lane.keys().next()?)))
}

impl LinePosition {
    fn rank(self, served: u64) -> Rank {
        Rank { is_first_attempt: self.is_first_attempt, served, position: self }
    }
}

impl<A> Mailbox<A> {
    fn deliver(&mut self, answer: A) {
        self.answer = Some(answer);
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}

impl<W, A> Ticket<W, A> {
    pub(crate) fn is_held(&self) -> bool {
        self.lane.0 == Wait::ForMemory
    }

    /// Takes the answer if there is one. Otherwise `waker` is woken when there is.
    pub(crate) fn poll(&self, waker: &Waker) -> Option<A> {
        let mut mailbox = self.mailbox.lock();
        mailbox.waker = Some(waker.clone());
        mailbox.answer.take()
    }
}

impl<W, A> Drop for Ticket<W, A> {
    fn drop(&mut self) {
        self.line.remove(&mut self.line.lanes.lock(), self.lane, self.position);
    }
}
