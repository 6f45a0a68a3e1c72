//! Whether a backend should get new work, and why not. Sick is not busy.

use super::{Ms, Probe};

const SLOW_PROBES_UNTIL_OUT: u32 = 3;
/// A backend that produced tokens this recently is working, whatever its probes say.
const PROGRESS_VOUCHES_FOR: Ms = 10_000.0;
const FIRST_REST: Ms = 1000.0;
const LONGEST_REST: Ms = 4000.0;
const FULL_FOR: Ms = 1000.0;
const WARM_UP: Ms = 10_000.0;
const FIRST_WINDOW: usize = 4;

/// From best to worst: with nothing better, the first is tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Condition {
    Up,
    Full,
    Starting,
    Unresponsive,
    Failing,
    Misconfigured,
    Hung,
    Loading,
    Dead,
}

impl Condition {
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
        }
    }

    pub(crate) fn can_serve(self) -> bool {
        self <= Self::Full
    }

    /// One that is out for failures may have recovered, and it takes no time to find out.
    pub(super) fn may_answer(self) -> bool {
        self.can_serve() || self == Self::Failing
    }
}

pub(super) struct Health {
    probed: Condition,
    probe_reason: String,
    slow_probes: u32,
    /// What requests showed and a probe cannot: only a request that works clears it.
    suspicion: Option<Suspicion>,
    pub(super) failure_streak: u32,
    full_until: Ms,
    pub(super) progress_at: Ms,
    warming: Option<(Ms, usize)>,
}

struct Suspicion {
    condition: Condition,
    reason: String,
    rest: Ms,
    trial_at: Ms,
}

impl Default for Health {
    fn default() -> Self {
        Self {
            probed: Condition::Starting,
            probe_reason: "not probed yet".into(),
            slow_probes: 0,
            suspicion: None,
            failure_streak: 0,
            full_until: Ms::NEG_INFINITY,
            progress_at: Ms::NEG_INFINITY,
            warming: None,
        }
    }
}

impl Health {
    pub(super) fn condition(&self, now: Ms) -> Condition {
        match &self.suspicion {
            Some(suspicion) => self.probed.max(suspicion.condition),
            None if now < self.full_until => self.probed.max(Condition::Full),
            None => self.probed,
        }
    }

    pub(super) fn reason(&self, now: Ms) -> &str {
        match (self.condition(now), &self.suspicion) {
            (Condition::Up, _) => "",
            (Condition::Full, _) => "it answered 429 or 503",
            (condition, Some(suspicion)) if condition == suspicion.condition => &suspicion.reason,
            _ => &self.probe_reason,
        }
    }

    /// Whether a suspect has rested, so that one request may test it.
    pub(super) fn is_due_a_trial(&self, now: Ms) -> bool {
        self.probed == Condition::Up && self.suspicion.as_ref().is_some_and(|s| now >= s.trial_at)
    }

    /// A backend that joins or returns takes four requests at once, and one more for each that works.
    pub(super) fn is_overtaxed(&self, in_flight: usize, now: Ms) -> bool {
        self.warming.is_some_and(|(since, window)| now - since < WARM_UP && in_flight >= window)
    }

    pub(super) fn is_warming(&self, now: Ms) -> bool {
        self.is_overtaxed(usize::MAX, now)
    }

    /// Returns whether the engine has probably restarted.
    pub(super) fn probed(&mut self, probe: Probe, now: Ms) -> bool {
        let before = self.probed;
        self.slow_probes =
            if probe == Probe::Slow { self.slow_probes.saturating_add(1) } else { 0 };
        (self.probed, self.probe_reason) = match probe {
            Probe::Up => (Condition::Up, String::new()),
            Probe::Loading => (Condition::Loading, "it is loading its model".into()),
            Probe::Down(reason) => (Condition::Dead, reason),
            Probe::Misconfigured(reason) => (Condition::Misconfigured, reason),
            Probe::Slow
                if self.slow_probes >= SLOW_PROBES_UNTIL_OUT
                    && now - self.progress_at > PROGRESS_VOUCHES_FOR =>
            {
                (Condition::Unresponsive, "it answers neither probes nor requests".into())
            }
            Probe::Slow => return false,
        };
        let restarted = self.probed == Condition::Up && before >= Condition::Loading;
        if restarted {
            (self.suspicion, self.failure_streak) = (None, 0);
        }
        if self.probed == Condition::Up && before != Condition::Up {
            self.warming = Some((now, FIRST_WINDOW));
        }
        restarted
    }

    pub(super) fn dispatched(&mut self, now: Ms) {
        if let Some(suspicion) = &mut self.suspicion {
            suspicion.trial_at = now + suspicion.rest;
        }
    }

    /// Tokens arrived.
    pub(super) fn progressed(&mut self, now: Ms) {
        self.progress_at = now;
        if self.probed == Condition::Unresponsive {
            self.probed = Condition::Up;
        }
        if self.suspicion.as_ref().is_some_and(|s| s.condition == Condition::Hung) {
            self.acquit(now);
        }
    }

    /// A request got its first token, or its whole reply.
    pub(super) fn answered(&mut self) {
        if let Some((_, window)) = &mut self.warming {
            *window += 1;
        }
    }

    pub(super) fn succeeded(&mut self, now: Ms) {
        self.failure_streak = 0;
        self.progressed(now);
        self.acquit(now);
    }

    pub(super) fn unreachable(&mut self, reason: &str) {
        (self.probed, self.probe_reason) = (Condition::Dead, reason.into());
    }

    pub(super) fn refused(&mut self, now: Ms) {
        self.full_until = now + FULL_FOR;
    }

    pub(super) fn failed(&mut self, reason: &str, max_fails: u32, fail_timeout: Ms, now: Ms) {
        self.failure_streak = self.failure_streak.saturating_add(1);
        if max_fails > 0 && self.failure_streak >= max_fails {
            let reason = format!("{} failures in a row, the last: {reason}", self.failure_streak);
            self.suspect(Condition::Failing, reason, fail_timeout, now);
        }
    }

    pub(super) fn suspect(
        &mut self,
        condition: Condition,
        reason: String,
        fail_timeout: Ms,
        now: Ms,
    ) {
        let rest = self.suspicion.as_ref().map_or(FIRST_REST, |s| s.rest * 2.0);
        let rest = rest.min(LONGEST_REST).min(fail_timeout);
        self.suspicion = Some(Suspicion { condition, reason, rest, trial_at: now + rest });
    }

    /// Takes over an earlier process's verdict, until the next probe or trial.
    pub(super) fn inherit(&mut self, condition: Condition, reason: String, now: Ms) {
        if self.probed != Condition::Starting {
            return;
        }
        match condition {
            Condition::Up | Condition::Full => self.probed = Condition::Up,
            Condition::Failing | Condition::Hung => {
                self.probed = Condition::Up;
                self.suspect(condition, reason, LONGEST_REST, now);
            }
            _ => (self.probed, self.probe_reason) = (condition, reason),
        }
    }

    fn acquit(&mut self, now: Ms) {
        if self.suspicion.take().is_some() {
            self.warming = Some((now, FIRST_WINDOW));
        }
    }
}
