//! Whether a backend should get new work, and why not. One that is only busy is healthy.
//!
//! A good probe does not clear what requests found, unless the engine has restarted. Only a trial
//! does: one real request with no cache to lose, which keeps its re-send if it fails.
//!
//! The constants are checked by the tests with faults.

use super::losses::Losses;
use super::record::{Reliability, TrackRecord};
use crate::engines::Probe;
use crate::model::{Instant, Millis};

const SLOW_PROBES_UNTIL_OUT: u32 = 3;
/// A backend that produced tokens this recently is working, whatever its probes say.
const PROGRESS_COUNTS_FOR: Millis = Millis::seconds(10.0);
/// The wait before a backend that is out gets a trial. It doubles with each that fails, up to the
/// backend's `fail_timeout`.
const FIRST_REST: Millis = Millis::seconds(1.0);
/// How long a 429 or 503 keeps a backend behind the others.
const FULL_FOR: Millis = Millis::seconds(1.0);
/// For this long after it joins or returns, a backend's requests at once are limited, at first
/// to [`FIRST_WARM_UP_LIMIT`].
const WARM_UP: Millis = Millis::seconds(10.0);
const FIRST_WARM_UP_LIMIT: usize = 4;

/// From best to worst: with nothing better, the first is tried.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fitness {
    #[default]
    Up,
    Full,
    Starting,
    Unresponsive,
    Failing,
    Misconfigured,
    Hung,
    Loading,
    Dead,
    /// It runs on demand, and is not awake. Nothing but a wake changes that.
    Resting,
}

impl Fitness {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Up => "up",
            Self::Full => "full",
            Self::Starting => "starting",
            Self::Unresponsive => "unresponsive",
            Self::Failing => "failing",
            Self::Misconfigured => "misconfigured",
            Self::Hung => "hung",
            Self::Loading => "loading",
            Self::Dead => "dead",
            Self::Resting => "resting",
        }
    }

    pub(crate) fn can_serve(self) -> bool {
        self <= Self::Full
    }

    /// Whether its process is known to have started up.
    pub(crate) fn is_running(self) -> bool {
        !matches!(self, Self::Starting | Self::Loading | Self::Dead | Self::Resting)
    }

    /// One that is out for failures may have recovered, and it takes no time to find out.
    pub(crate) fn may_answer(self) -> bool {
        self.can_serve() || self == Self::Failing
    }
}

pub(crate) struct Health {
    probed: Fitness,
    probe_reason: String,
    slow_probes: u32,
    /// What requests showed and a probe cannot: only a request that works clears it.
    outage: Option<Outage>,
    pub(super) record: TrackRecord,
    pub(super) losses: Losses,
    full_until: Instant,
    progress_at: Instant,
    warming: Option<(Instant, usize)>,
}

struct Outage {
    condition: Fitness,
    reason: String,
    rest: Millis,
    trial_at: Instant,
    /// A request has been sent to it since it was last taken out.
    is_on_trial: bool,
    failed_trials: u32,
}

impl Default for Health {
    fn default() -> Self {
        Self {
            probed: Fitness::Starting,
            probe_reason: "not probed yet".into(),
            slow_probes: 0,
            outage: None,
            record: TrackRecord::default(),
            losses: Losses::default(),
            full_until: Instant::LONG_AGO,
            progress_at: Instant::LONG_AGO,
            warming: None,
        }
    }
}

impl Health {
    pub(crate) fn condition(&self, now: Instant) -> Fitness {
        match &self.outage {
            Some(outage) => self.probed.max(outage.condition),
            None if now < self.full_until => self.probed.max(Fitness::Full),
            None => self.probed,
        }
    }

    pub(crate) fn progress_at(&self) -> Instant {
        self.progress_at
    }

    pub(crate) fn forget_failures(&mut self) {
        self.record.forget_blame();
    }

    /// Whether it works for requests in general, so that one which it fails stands out.
    pub(crate) fn serves_others(&self, now: Instant) -> bool {
        now - self.progress_at < PROGRESS_COUNTS_FOR && !self.record.has_failed_several()
    }

    pub(super) fn reliability(&self) -> Reliability {
        if self.record.has_failed_varied_requests() {
            Reliability::FailedVariedRequests
        } else if self.record.has_failed() {
            Reliability::Failed
        } else if self.progress_at == Instant::LONG_AGO {
            Reliability::NeverServed
        } else {
            Reliability::Served
        }
    }

    pub(super) fn is_out(&self) -> bool {
        self.outage.is_some()
    }

    pub(crate) fn failed_trials(&self) -> u32 {
        self.outage.as_ref().map_or(0, |outage| outage.failed_trials)
    }

    pub(crate) fn reason(&self, now: Instant) -> &str {
        match (self.condition(now), &self.outage) {
            (Fitness::Up, _) if self.losses.stand_out(0.0, now) => "it loses replies",
            (Fitness::Up, _) => "",
            (Fitness::Full, _) => "it answered 429 or 503",
            (condition, Some(outage)) if condition == outage.condition => &outage.reason,
            _ => &self.probe_reason,
        }
    }

    /// Whether a backend that is out has rested, so that one request may test it.
    pub(crate) fn is_due_a_trial(&self, now: Instant) -> bool {
        self.probed == Fitness::Up && self.outage.as_ref().is_some_and(|s| now >= s.trial_at)
    }

    /// A backend that joins or returns takes four requests at once, and one more for each that works.
    pub(crate) fn is_at_warm_up_limit(&self, in_flight: usize, now: Instant) -> bool {
        self.warming.is_some_and(|(since, limit)| now - since < WARM_UP && in_flight >= limit)
    }

    pub(crate) fn is_warming(&self, now: Instant) -> bool {
        self.is_at_warm_up_limit(usize::MAX, now)
    }

    /// Returns whether the engine has probably restarted.
    pub(crate) fn probed(&mut self, probe: Probe, now: Instant) -> bool {
        let before = self.probed;
        self.slow_probes =
            if probe == Probe::Slow { self.slow_probes.saturating_add(1) } else { 0 };
        (self.probed, self.probe_reason) = match probe {
            Probe::Up => (Fitness::Up, String::new()),
            Probe::Loading => (Fitness::Loading, "it is loading its model".into()),
            Probe::Down(reason) => (Fitness::Dead, reason),
            Probe::Misconfigured(reason) => (Fitness::Misconfigured, reason),
            Probe::Slow
                if self.slow_probes >= SLOW_PROBES_UNTIL_OUT
                    && now - self.progress_at > PROGRESS_COUNTS_FOR =>
            {
                (Fitness::Unresponsive, "it answers neither probes nor requests".into())
            }
            Probe::Slow => return false,
        };
        let restarted = self.probed == Fitness::Up && before >= Fitness::Loading;
        if restarted {
            (self.outage, self.losses) = (None, Losses::default());
            self.record.clear(now);
        }
        if self.probed == Fitness::Up && before != Fitness::Up {
            self.warming = Some((now, FIRST_WARM_UP_LIMIT));
        }
        restarted
    }

    pub(crate) fn dispatched(&mut self, now: Instant) {
        if let Some(outage) = &mut self.outage {
            (outage.trial_at, outage.is_on_trial) = (now + outage.rest, true);
        }
    }

    /// Tokens arrived.
    pub(crate) fn progressed(&mut self, now: Instant) {
        self.progress_at = now;
        if self.probed == Fitness::Unresponsive {
            self.probed = Fitness::Up;
        }
        if self.outage.as_ref().is_some_and(|s| s.condition == Fitness::Hung) {
            self.end_outage(now);
        }
    }

    /// A request got its first token, or its whole reply.
    pub(crate) fn answered(&mut self) {
        if let Some((_, limit)) = &mut self.warming {
            *limit += 1;
        }
    }

    pub(crate) fn succeeded(&mut self, now: Instant) {
        self.record.clear(now);
        self.losses.served();
        self.progressed(now);
        self.end_outage(now);
    }

    pub(crate) fn unreachable(&mut self, reason: &str) {
        if self.probed != Fitness::Resting {
            (self.probed, self.probe_reason) = (Fitness::Dead, reason.into());
        }
    }

    pub(crate) fn rest(&mut self) {
        (self.probed, self.probe_reason) = (Fitness::Resting, String::new());
    }

    pub(crate) fn refused(&mut self, now: Instant) {
        self.full_until = now + FULL_FOR;
    }

    pub(crate) fn take_out(
        &mut self,
        condition: Fitness,
        reason: String,
        longest_rest: Millis,
        now: Instant,
    ) {
        // Requests that were already there fail one after another, and are no new trial.
        let (rest, failed_trials) = match &self.outage {
            None => (FIRST_REST, 0),
            Some(last) if last.is_on_trial => {
                (last.rest * 2.0, last.failed_trials.saturating_add(1))
            }
            Some(last) => (last.rest, last.failed_trials),
        };
        let rest = rest.min(longest_rest);
        self.outage = Some(Outage {
            condition,
            reason,
            rest,
            trial_at: now + rest,
            is_on_trial: false,
            failed_trials,
        });
    }

    /// Takes over an earlier process's finding, until the next probe or trial.
    pub(crate) fn inherit(&mut self, condition: Fitness, reason: String, now: Instant) {
        if self.probed != Fitness::Starting {
            return;
        }
        match condition {
            Fitness::Up | Fitness::Full => self.probed = Fitness::Up,
            Fitness::Failing | Fitness::Hung => {
                self.probed = Fitness::Up;
                self.take_out(condition, reason, FIRST_REST, now);
            }
            _ => (self.probed, self.probe_reason) = (condition, reason),
        }
    }

    fn end_outage(&mut self, now: Instant) {
        if self.outage.take().is_some() {
            self.warming = Some((now, FIRST_WARM_UP_LIMIT));
        }
    }
}
