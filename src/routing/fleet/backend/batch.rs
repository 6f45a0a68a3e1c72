//! How a backend's work divides between the priorities.

use super::{PeerLoad, Rates};
use crate::model::{Instant, Millis, Tokens, Work};
use crate::routing::request::Request;

/// Interactive clients count as being about for this long after their last request. Longer than
/// most pauses in a chat.
const SHARED_FOR: Millis = Millis::seconds(120.0);
/// Waiting batch work gets one request in after this many others.
const MOST_PASSING: u32 = 19;
/// What the first chat may find of batch prompts that were sent before it.
const MOST_HIDDEN_ALONE: Millis = Millis::seconds(1.0);
/// The prompt tokens that an engine takes on in one step, which also makes a token of every reply.
/// It is vLLM's usual number.
const PROMPT_TOKENS_IN_A_STEP: Tokens = Tokens(2048.0);

pub(crate) struct BatchLoad {
    requests: usize,
    interactive: usize,
    peers: PeerLoad,
    interactive_at: Instant,
    /// Interactive requests that were sent in a row while batch work waited.
    passed: u32,
    /// When the prompts that show no first token should be done, with the steps that they take.
    hidden_until: Instant,
}

impl Default for BatchLoad {
    fn default() -> Self {
        let (interactive_at, hidden_until) = (Instant::LONG_AGO, Instant::LONG_AGO);
        Self {
            requests: 0,
            interactive: 0,
            peers: PeerLoad::default(),
            interactive_at,
            passed: 0,
            hidden_until,
        }
    }
}

impl BatchLoad {
    pub(super) fn requests(&self) -> usize {
        self.requests + usize::from(self.peers.batch)
    }

    /// This process's batch requests, and its interactive ones.
    pub(super) fn own_counts(&self) -> (usize, usize) {
        (self.requests, self.interactive)
    }

    pub(super) fn set_peers(&mut self, peers: PeerLoad, now: Instant) {
        self.peers = peers;
        self.tick(now);
    }

    pub(super) fn is_shared(&self, now: Instant) -> bool {
        self.interactive > 0 || now - self.interactive_at < SHARED_FOR
    }

    /// Whether batch work goes first here for once, so that it is never starved for good.
    pub(crate) fn is_owed(&self) -> bool {
        self.passed >= MOST_PASSING && self.requests() == 0
    }

    /// Call before [`BatchLoad::add`]. `batch_waits` is said of the gateway's queue.
    pub(crate) fn note_turn(&mut self, request: &Request, batch_waits: bool) {
        let passes = batch_waits && self.requests() == 0 && !request.is_batch();
        self.passed = if passes { self.passed.saturating_add(1) } else { 0 };
    }

    pub(crate) fn add_hidden(
        &mut self,
        work: Tokens,
        rates: Rates,
        load_factor: f64,
        now: Instant,
    ) {
        let steps = rates.decode * Tokens(load_factor * (work / PROMPT_TOKENS_IN_A_STEP));
        self.hidden_until = self.hidden_until.max(now) + rates.prefill * work + steps;
        if !self.is_shared(now) {
            // Nothing waits for it then, so it could run far ahead.
            self.hidden_until = self.hidden_until.min(now + MOST_HIDDEN_ALONE);
        }
    }

    pub(super) fn hidden_backlog(&self, now: Instant) -> Millis {
        (self.hidden_until - now).max(Millis::ZERO)
    }

    pub(super) fn add(&mut self, request: &Request, now: Instant) {
        self.count_of(request).into_iter().for_each(|count| *count += 1);
        self.tick(now);
    }

    pub(super) fn remove(&mut self, request: &Request) {
        self.count_of(request).into_iter().for_each(|count| *count -= 1);
    }

    pub(super) fn tick(&mut self, now: Instant) {
        if self.interactive > 0 || self.peers.interactive > 0 {
            self.interactive_at = now;
        }
    }

    /// A health check that passes through is nobody's work.
    fn count_of(&mut self, request: &Request) -> Option<&mut usize> {
        let count = if request.is_batch() { &mut self.requests } else { &mut self.interactive };
        (request.work != Work::Opaque).then_some(count)
    }
}
