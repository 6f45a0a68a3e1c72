//! The requests that are in flight on a backend, and their totals.

use std::sync::Arc;

use slab::Slab;

use super::batch::BatchLoad;
use super::context::{ContextCost, decoding_context};
use super::model::SharedModel;
use super::peers::PeerLoad;
use super::prefill::PrefillClock;
use super::silence::Silence;
use crate::config::Priority;
use crate::model::{Instant, Millis, Tokens, Work};
use crate::routing::request::Request;

/// Fewer waiting requests than this are a passing moment, not a queue. Tuned in virtual time.
const SHORTEST_QUEUE: usize = 3;
/// Among more requests than this, one is about to end whatever their ages.
const MOST_TIMED_ONE_BY_ONE: usize = 8;
/// A reply that has outlived its forecast is taken to have this share of it still to go.
const SHARE_LEFT_WHEN_LATE: f64 = 0.3;

/// One request on a backend.
pub(crate) struct InFlight {
    pub(crate) request: Arc<Request>,
    pub(crate) model: SharedModel,
    pub(crate) sent_at: Instant,
    /// It has had its first token.
    pub(crate) started: bool,
    /// Its client reads slower than the engine writes, so its timing says nothing.
    pub(crate) client_slow: bool,
    /// When it should have shown progress, at the latest.
    pub(crate) due: Instant,
    pub(crate) ends_at: Instant,
    pub(crate) context: Tokens,
    /// As `context`, with a shared prefix left out.
    pub(crate) memory: Tokens,
    /// Where its prompt begins on the prefill clock.
    pub(crate) prefill_from: Tokens,
    /// The prefill work that its first token will show to be done; zero if that is hidden.
    pub(crate) shown_work: Tokens,
}

impl InFlight {
    fn time_left(&self, now: Instant) -> Millis {
        (self.ends_at - now).max(SHARE_LEFT_WHEN_LATE * (self.ends_at - self.sent_at))
    }
}

pub(crate) struct Load {
    in_flight: Slab<InFlight>,
    pub(crate) peers: PeerLoad,
    streaming: usize,
    context: Tokens,
    memory: Tokens,
    /// The `shown_work` of the requests that have not started.
    unstarted: Tokens,
    last_sent_at: Instant,
    last_end_at: Instant,
    overdue: Millis,
    longest_unstarted: Millis,
    pub(crate) prefill: PrefillClock,
    pub(crate) silence: Silence,
    pub(crate) batch: BatchLoad,
    /// Requests since the process began, and those of them that found their prefix.
    sent: u64,
    affinity_hits: u64,
}

impl Default for Load {
    fn default() -> Self {
        Self {
            in_flight: Slab::new(),
            peers: PeerLoad::default(),
            streaming: 0,
            context: Tokens::ZERO,
            memory: Tokens::ZERO,
            unstarted: Tokens::ZERO,
            last_sent_at: Instant::LONG_AGO,
            last_end_at: Instant::LONG_AGO,
            overdue: Millis::ZERO,
            longest_unstarted: Millis::ZERO,
            prefill: PrefillClock::default(),
            silence: Silence::default(),
            batch: BatchLoad::default(),
            sent: 0,
            affinity_hits: 0,
        }
    }
}

impl Load {
    /// This process's requests.
    pub(crate) fn requests(&self) -> usize {
        self.in_flight.len()
    }

    /// Those of other processes, that this one has been told of.
    pub(crate) fn foreign(&self) -> usize {
        self.peers.requests.into()
    }

    pub(crate) fn all_requests(&self) -> usize {
        self.requests() + self.foreign()
    }

    /// This process's part, for the other gateways.
    pub(crate) fn for_peers(&self) -> PeerLoad {
        let (batch, interactive) = self.batch.own_counts();
        PeerLoad::new(
            [self.requests(), self.streaming, batch, interactive],
            self.context,
            self.memory,
        )
    }

    pub(crate) fn set_peers(&mut self, peers: PeerLoad, now: Instant) {
        if peers.requests < self.peers.requests {
            self.note_end(now);
        }
        self.peers = peers;
        self.batch.set_peers(peers, now);
        if self.all_requests() == 0 {
            self.prefill = PrefillClock::default();
        }
    }

    /// Requests of all gateways that have had their first token.
    pub(crate) fn streaming(&self) -> usize {
        self.streaming + usize::from(self.peers.streaming)
    }

    /// How many times longer a token takes than on the idle backend.
    pub(crate) fn factor(&self, cost: ContextCost) -> f64 {
        1.0 + cost.added_load(self.all_requests(), self.context + self.peers.context())
    }

    /// The context that slows decoding, or `None` while a prompt may still be being computed.
    pub(crate) fn decoding_context(&self) -> Option<Tokens> {
        let (streaming, context) = (self.streaming(), self.context + self.peers.context());
        (streaming == self.all_requests()).then(|| decoding_context(streaming, context))
    }

    pub(crate) fn memory(&self) -> Tokens {
        self.memory + self.peers.memory()
    }

    pub(super) fn unstarted(&self) -> Tokens {
        self.unstarted
    }

    /// Of all gateways.
    pub(crate) fn requests_of(&self, priority: Priority) -> usize {
        let batch = self.batch.requests();
        if priority == Priority::Batch { batch } else { self.all_requests().saturating_sub(batch) }
    }

    /// Until the last of this process's requests ends.
    pub(crate) fn time_until_idle(&self, now: Instant) -> Millis {
        self.iter().map(|one| one.time_left(now)).fold(Millis::ZERO, Millis::max)
    }

    pub(crate) fn last_sent_at(&self) -> Instant {
        self.last_sent_at
    }

    pub(crate) fn last_end_at(&self) -> Instant {
        self.last_end_at
    }

    /// How far past due its requests are, while nothing progresses.
    pub(crate) fn overdue(&self) -> Millis {
        self.overdue
    }

    /// The age of the oldest stream that has no first token.
    pub(crate) fn longest_unstarted(&self) -> Millis {
        self.longest_unstarted
    }

    pub(crate) fn sent(&self) -> u64 {
        self.sent
    }

    pub(crate) fn affinity_hits(&self) -> u64 {
        self.affinity_hits
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &InFlight> {
        self.in_flight.iter().map(|(_, request)| request)
    }

    /// The mean time until a request in flight ends, if there are few.
    pub(super) fn mean_time_left(&self, now: Instant) -> Option<Millis> {
        let left = |one: &InFlight| one.time_left(now);
        (1..=MOST_TIMED_ONE_BY_ONE)
            .contains(&self.requests())
            .then(|| self.iter().map(left).sum::<Millis>() / self.requests() as f64)
    }

    /// Returns the request's key.
    pub(crate) fn add(&mut self, request: InFlight, affinity_hit: bool) -> usize {
        self.context += request.context;
        self.memory += request.memory;
        self.unstarted += request.shown_work;
        self.batch.add(&request.request, request.sent_at);
        (self.sent, self.last_sent_at) = (self.sent + 1, request.sent_at);
        self.affinity_hits += u64::from(affinity_hit);
        self.in_flight.insert(request)
    }

    pub(crate) fn mark_started(&mut self, key: usize) {
        if let Some(request) = self.in_flight.get_mut(key).filter(|request| !request.started) {
            request.started = true;
            self.streaming += 1;
            self.unstarted -= std::mem::take(&mut request.shown_work);
        }
    }

    pub(crate) fn mark_client_slow(&mut self, key: usize) {
        if let Some(request) = self.in_flight.get_mut(key) {
            request.client_slow = true;
        }
    }

    /// A stream has `gained` more tokens, and new expectations.
    pub(crate) fn grow(&mut self, key: usize, gained: Tokens, due: Instant, ends_at: Instant) {
        let Some(request) = self.in_flight.get_mut(key) else { return };
        (request.due, request.ends_at) = (due, ends_at);
        request.context += gained;
        request.memory += gained;
        self.context += gained;
        self.memory += gained;
    }

    /// The engine made progress, so nothing is overdue.
    pub(crate) fn progressed(&mut self) {
        self.overdue = Millis::ZERO;
        self.silence.end();
    }

    pub(crate) fn note_end(&mut self, now: Instant) {
        self.last_end_at = now;
    }

    pub(crate) fn remove(&mut self, key: usize) {
        let Some(request) = self.in_flight.try_remove(key) else { return };
        self.streaming -= usize::from(request.started);
        self.context -= request.context;
        self.memory -= request.memory;
        self.unstarted -= request.shown_work;
        self.batch.remove(&request.request);
        if self.all_requests() == 0 {
            self.prefill = PrefillClock::default();
        }
        if self.in_flight.is_empty() {
            // Rounding must not leave an idle backend with a trace of load.
            self.in_flight.clear();
            (self.context, self.memory, self.unstarted) = Default::default();
            (self.overdue, self.longest_unstarted) = (Millis::ZERO, Millis::ZERO);
        }
    }

    /// A scrape shows that this many of our requests wait. Whole replies hide their first token,
    /// but the requests that wait in an engine are its newest.
    pub(super) fn saw_waiting(&mut self, waiting: usize, now: Instant) {
        self.prefill.scraped(waiting > 0, now);
        let may_wait = |one: &&InFlight| !one.started && one.request.work != Work::Opaque;
        let mut newest: Vec<&InFlight> = self.iter().filter(may_wait).collect();
        newest.sort_unstable_by(|a, b| b.prefill_from.0.total_cmp(&a.prefill_from.0));
        newest.truncate(waiting);
        if newest.len() >= SHORTEST_QUEUE
            && newest.iter().any(|one| !one.request.shows_first_token())
            && let Some(front) = newest.last().map(|one| one.prefill_from)
        {
            self.prefill.saw_queue(front, now);
        }
    }

    /// Updates [`Load::overdue`], and returns how long the most overdue request was allowed to be
    /// silent from its start.
    pub(super) fn measure_lateness(&mut self, progress_at: Instant, now: Instant) -> Millis {
        let (mut due, mut allowed, mut oldest) = (Instant::NEVER, Millis::ZERO, now);
        for one in self.iter().filter(|one| !one.client_slow) {
            if one.due < due {
                due = one.due;
                allowed = if one.started { Millis::ZERO } else { one.due - one.sent_at };
            }
            if !one.started && one.request.shows_first_token() {
                oldest = oldest.min(one.sent_at);
            }
        }
        self.longest_unstarted = now - oldest;
        self.overdue = (now - due.max(progress_at)).max(Millis::ZERO);
        allowed
    }
}
