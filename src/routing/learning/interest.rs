//! Who is likely to ask for a model soon: sessions that may come back, and newcomers.
//!
//! ```text
//! present = Σ over sessions  p·e^(−age/gap) / (1 − p + p·e^(−age/gap))
//! rate    = present / gap + newcomers a second, as the mean of a short and a long average
//! ```
//!
//! `p` is the share of requests that go on with a session, and `gap` the usual time between two of
//! one session. Both are learned, and the averages look back on so many switches' time.

use hashlink::LinkedHashMap;

use crate::model::{Instant, Millis};
use crate::routing::mean::Mean;

/// Among more sessions than this, the model is in demand whatever the rest do.
const MOST_SESSIONS: usize = 64;
/// In switches, and in requests. Tuned in virtual time.
const NEWCOMERS_MEMORY: [f64; 2] = [8.0, 256.0];
const HABITS_MEMORY: u32 = 64;
/// Every session ends some time.
const SUREST_RETURN: f64 = 0.95;

pub(crate) struct Interest {
    /// When each was last served, the earliest first.
    sessions: LinkedHashMap<u64, Instant>,
    gap: Mean,
    returns: Mean,
    /// Fading, as of `at`.
    newcomers: [f64; 2],
    at: Instant,
    /// What a switch takes in the fleet, once one was timed.
    pub(crate) switch_time: Option<Millis>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Outlook {
    /// Sessions that have not ended.
    pub(crate) present: f64,
    /// Requests a millisecond.
    pub(crate) rate: f64,
}

impl Default for Interest {
    fn default() -> Self {
        Self {
            sessions: LinkedHashMap::new(),
            gap: Mean::guess(0.0),
            // As if of two earlier requests one had come back.
            returns: Mean { value: 0.5, samples: 2 },
            newcomers: [0.0; 2],
            at: Instant::START,
            switch_time: None,
        }
    }
}

impl Interest {
    /// A request is sent, after it was `queued`. Session 0 is none.
    pub(crate) fn note(&mut self, session: u64, queued: Millis, now: Instant) {
        let before = self.sessions.remove(&session);
        self.returns.add(f64::from(before.is_some()), HABITS_MEMORY);
        match before {
            Some(at) if now - queued > at => self.gap.add((now - queued - at).0, HABITS_MEMORY),
            Some(_) => {}
            None => {
                (self.newcomers, self.at) = (self.faded(now).map(|it| it + 1.0), now.max(self.at))
            }
        }
        if session != 0 {
            self.sessions.insert(session, now);
        }
        if self.sessions.len() > MOST_SESSIONS {
            self.sessions.pop_front();
        }
    }

    pub(crate) fn outlook(&self, now: Instant) -> Outlook {
        let gap = if self.gap.samples > 0 { Millis(self.gap.value) } else { self.scale(now) };
        let returns = self.returns.value.min(SUREST_RETURN);
        let is_present = |at: &Instant| {
            let still_to_come = returns * (-((now - *at) / gap).max(0.0)).exp();
            still_to_come / (1.0 - returns + still_to_come)
        };
        let present: f64 = self.sessions.values().map(is_present).sum();
        let rate = |(count, memory): (f64, Millis)| {
            let age = now.since_start().max(self.scale(now));
            count / (memory.0 * (1.0 - (-(age / memory)).exp()))
        };
        let newcomers: f64 = self.faded(now).into_iter().zip(self.memories(now)).map(rate).sum();
        Outlook { present, rate: present / gap.0 + newcomers / 2.0 }
    }

    fn scale(&self, now: Instant) -> Millis {
        self.switch_time.unwrap_or(now.since_start()).max(Millis(f64::EPSILON))
    }

    fn memories(&self, now: Instant) -> [Millis; 2] {
        NEWCOMERS_MEMORY.map(|switches| switches * self.scale(now))
    }

    fn faded(&self, now: Instant) -> [f64; 2] {
        let (memories, age) = (self.memories(now), (now - self.at).max(Millis::ZERO));
        [0, 1].map(|at| self.newcomers[at] * (-(age / memories[at])).exp())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_is_expected_back_for_a_few_of_its_gaps_and_a_wait_is_no_gap() {
        let mut interest = Interest { switch_time: Some(Millis(1e3)), ..Interest::default() };
        let at = |seconds| Instant::START + Millis::seconds(seconds);
        for turn in 1..=8 {
            interest.note(7, Millis::seconds(90.0), at(100.0 * f64::from(turn)));
        }
        let [soon, late] = [805.0, 900.0].map(|seconds| interest.outlook(at(seconds)));
        assert!(soon.present > 0.6 && (soon.rate * 1e4 - soon.present).abs() < 0.01, "{soon:?}");
        assert!(late.present < 0.01, "{late:?}");
    }
}
