//! Prefill work that was sent to a backend and is not yet done.
//!
//! Engines prefill first come, first served, so the work is a line with one front. Between
//! sightings of that front, it moves at the learned rate. Work is counted in tokens with no
//! context, so a token far into a prompt counts for several.

use crate::model::{Instant, Millis, Pace, Tokens};

/// A queue that a scrape showed is believed for this long: three scrapes at the usual interval.
const QUEUE_LASTS: Millis = Millis::seconds(3.0);
/// How far back the share of time spent on prefill looks. Tuned in virtual time.
const DUTY_MEMORY: Millis = Millis::seconds(5.0);

#[derive(Default)]
pub(crate) struct PrefillClock {
    /// What was left to do at `at`.
    backlog: Tokens,
    at: Instant,
    /// All that was sent since the backend was last idle, and the part that is known to be done.
    sent: Tokens,
    done: Tokens,
    /// When a first token showed `done`, if one did.
    done_at: Option<Instant>,
    /// The prompt tokens that `sent` stands for.
    sent_tokens: Tokens,
    queue: Option<SeenQueue>,
    /// If the last scrape showed that nothing waits: when, and `sent` then.
    no_queue: Option<(Instant, Tokens)>,
    /// Tokens sent lately, fading, and when the last were.
    recent: Tokens,
    recent_at: Instant,
}

#[derive(Clone, Copy)]
struct SeenQueue {
    front: Tokens,
    seen_at: Instant,
    tokens_per_ms: Option<f64>,
}

impl PrefillClock {
    pub(crate) fn sent(&self) -> Tokens {
        self.sent
    }

    pub(crate) fn backlog(&self, learned: Pace, now: Instant) -> Tokens {
        let done_since = (now - self.at).max(Millis::ZERO) / self.pace(learned, now);
        (self.backlog - done_since).max(Tokens::ZERO)
    }

    /// As learned, or as slowly as a standing queue is seen to move.
    pub(super) fn pace(&self, learned: Pace, now: Instant) -> Pace {
        let seen = self.queue(now).and_then(|queue| queue.tokens_per_ms);
        seen.map_or(learned, |speed| learned.max(Pace(1.0 / speed)))
    }

    pub(crate) fn has_queue(&self, now: Instant) -> bool {
        self.queue(now).is_some()
    }

    /// The recent share of the engine's time that went on prefill.
    pub(super) fn duty(&self, learned: Pace, now: Instant) -> f64 {
        (learned * self.recent_tokens(now) / DUTY_MEMORY).min(1.0)
    }

    pub(crate) fn add(&mut self, tokens: Tokens, work: Tokens, learned: Pace, now: Instant) {
        (self.backlog, self.at) = (self.backlog(learned, now) + work, now);
        (self.recent, self.recent_at) = (self.recent_tokens(now) + work, now);
        self.sent += work;
        self.sent_tokens += tokens;
    }

    pub(super) fn tokens_per_work(&self) -> f64 {
        self.sent_tokens / self.sent.max(Tokens(1.0))
    }

    /// A first token shows that everything up to `sent` is done, and the rest is not.
    pub(crate) fn reached(&mut self, sent: Tokens, now: Instant) {
        if sent > self.done {
            (self.done, self.backlog, self.at) = (sent, self.sent - sent, now);
            self.done_at = Some(now);
        }
    }

    /// When the prompt that ends at `sent` gave its first token, unless a later one has.
    pub(crate) fn reached_at(&self, sent: Tokens) -> Option<Instant> {
        self.done_at.filter(|_| (self.done - sent).0.abs() < 0.5)
    }

    /// A whole reply shows only that everything up to `sent` is done.
    pub(crate) fn passed(&mut self, sent: Tokens, learned: Pace, now: Instant) {
        if sent > self.done {
            (self.done, self.done_at) = (sent, None);
        }
        (self.backlog, self.at) = (self.backlog(learned, now).min(self.sent - self.done), now);
    }

    /// A scrape shows that everything after `front` still waits.
    pub(super) fn saw_queue(&mut self, front: Tokens, now: Instant) {
        let front = front.max(self.done);
        let tokens_per_ms = self.queue(now).and_then(|before| {
            let speed = (front - before.front).0 / (now - before.seen_at).0;
            match before.tokens_per_ms {
                known if !(speed > 0.0 && speed.is_finite()) => known,
                known => Some(known.map_or(speed, |known| known.midpoint(speed))),
            }
        });
        self.queue = Some(SeenQueue { front, seen_at: now, tokens_per_ms });
        (self.backlog, self.at) = (self.sent - front, now);
    }

    pub(super) fn scraped(&mut self, has_waiters: bool, now: Instant) {
        self.no_queue = (!has_waiters).then_some((now, self.sent));
    }

    /// It bounds the backlog where the learned rate is too slow.
    pub(super) fn left_since_no_queue(&self, learned: Pace, now: Instant) -> Tokens {
        self.no_queue.map_or(self.sent, |(at, sent)| self.sent - sent - (now - at) / learned)
    }

    fn queue(&self, now: Instant) -> Option<SeenQueue> {
        self.queue.filter(|queue| now - queue.seen_at < QUEUE_LASTS)
    }

    fn recent_tokens(&self, now: Instant) -> Tokens {
        // Of a large fleet most are idle, and each is priced.
        if self.recent == Tokens::ZERO {
            return Tokens::ZERO;
        }
        self.recent * (-((now - self.recent_at).max(Millis::ZERO) / DUTY_MEMORY)).exp()
    }
}
