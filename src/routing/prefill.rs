//! Prefill work that was sent to a backend and is not yet done, in tokens.
//!
//! Engines prefill first come, first served, so the work is a line with one front. Between
//! sightings of that front, it moves at the learned rate.

use super::Ms;

/// A queue that a scrape showed is believed for this long.
const QUEUE_LASTS: Ms = 3000.0;
/// How far back the share of time spent on prefill looks.
const DUTY_MEMORY: Ms = 5000.0;

#[derive(Default)]
pub(super) struct PrefillClock {
    backlog: f64,
    at: Ms,
    pub(super) sent: f64,
    done: f64,
    queue: Option<StandingQueue>,
    /// Tokens sent lately, fading, and when the last were.
    recent: (f64, Ms),
}

#[derive(Clone, Copy)]
struct StandingQueue {
    front: f64,
    seen_at: Ms,
    tokens_per_ms: Option<f64>,
}

impl PrefillClock {
    pub(super) fn backlog(&self, ms_per_token: f64, now: Ms) -> f64 {
        (self.backlog - (now - self.at).max(0.0) / self.pace(ms_per_token, now)).max(0.0)
    }

    /// Milliseconds a token: as learned, or as slowly as a standing queue is seen to move.
    pub(super) fn pace(&self, ms_per_token: f64, now: Ms) -> Ms {
        let seen = self.queue(now).and_then(|queue| queue.tokens_per_ms);
        seen.map_or(ms_per_token, |speed| ms_per_token.max(1.0 / speed))
    }

    pub(super) fn has_queue(&self, now: Ms) -> bool {
        self.queue(now).is_some()
    }

    /// The recent share of the engine's time that went on prefill.
    pub(super) fn duty(&self, ms_per_token: f64, now: Ms) -> f64 {
        (self.recent_tokens(now) * ms_per_token / DUTY_MEMORY).min(1.0)
    }

    pub(super) fn add(&mut self, tokens: f64, ms_per_token: f64, now: Ms) {
        (self.backlog, self.at) = (self.backlog(ms_per_token, now) + tokens, now);
        self.recent = (self.recent_tokens(now) + tokens, now);
        self.sent += tokens;
    }

    /// A first token shows that everything up to `sent` is done, and the rest is not.
    pub(super) fn reached(&mut self, sent: f64, now: Ms) {
        if sent > self.done {
            (self.done, self.backlog, self.at) = (sent, self.sent - sent, now);
        }
    }

    /// A whole reply shows only that everything up to `sent` is done.
    pub(super) fn passed(&mut self, sent: f64, ms_per_token: f64, now: Ms) {
        self.done = self.done.max(sent);
        (self.backlog, self.at) = (self.backlog(ms_per_token, now).min(self.sent - self.done), now);
    }

    /// A scrape shows that everything after `front` still waits.
    pub(super) fn saw_queue(&mut self, front: f64, now: Ms) {
        let front = front.max(self.done);
        let tokens_per_ms = self.queue(now).and_then(|before| {
            let speed = (front - before.front) / (now - before.seen_at);
            match before.tokens_per_ms {
                known if !(speed > 0.0 && speed.is_finite()) => known,
                known => Some(known.map_or(speed, |known| known.midpoint(speed))),
            }
        });
        self.queue = Some(StandingQueue { front, seen_at: now, tokens_per_ms });
        (self.backlog, self.at) = (self.sent - front, now);
    }

    fn queue(&self, now: Ms) -> Option<StandingQueue> {
        self.queue.filter(|queue| now - queue.seen_at < QUEUE_LASTS)
    }

    fn recent_tokens(&self, now: Ms) -> f64 {
        let (tokens, at) = self.recent;
        tokens * (-(now - at).max(0.0) / DUTY_MEMORY).exp()
    }
}
