//! One engine on demand, and the phases that it goes through.
//!
//! ```text
//! Unknown ─> Resting ─> Booked ─> Waking ─> Awake ─> Draining ─> Stopping ─> Resting
//!                                    └────────── it failed ─────────┘
//! ```
//!
//! After a failed wake it pauses for `fail_timeout`, or for as long as the attempt took. The pause
//! doubles, up to `start_timeout`. One that dies is started again at once the first time.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::config::OnDemand;
use crate::engines::Probe;
use crate::model::{Instant, Millis};
use crate::routing::fleet::backend::{Away, Backend, Fitness, SwitchTimes, WakeObstacle};
use crate::routing::pool::Pool;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum EnginePhase {
    #[default]
    Unknown,
    Resting,
    /// It is to wake, once others have made room.
    Booked,
    Waking,
    Awake,
    /// It is to rest, once its requests have ended.
    Draining,
    Stopping,
}

/// Why an engine is booked or drained.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) enum Motive {
    #[default]
    Requests,
    ByHand,
    Crowding,
    Idleness,
    /// For the backend with this key.
    RoomFor(u64),
    Restart,
    /// Its wake was called off, its `run` has changed, or the gateway that keeps it is stopping.
    EndOfProcess,
    Overfill,
}

/// What all gateways agree on. It is a part of the bulletin, so a new field needs a default.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Life {
    /// Counts the decisions. What a look finds, each gateway finds for itself.
    pub(super) version: u64,
    pub(super) phase: EnginePhase,
    /// Its process was there when it last rested.
    pub(super) is_asleep: bool,
    pub(super) motive: Motive,
    /// What the last change was, for the timeline. It goes on from "backend ID".
    pub(super) change: String,
    pub(super) setback: Option<Setback>,
    /// In a row.
    pub(super) failures: u32,
    pub(super) times: SwitchTimes,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Setback {
    pub(super) is_of_rest: bool,
    pub(super) failure: SwitchFailure,
    /// Before it is tried again.
    pub(super) pause: Millis,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SwitchFailure {
    /// Clients are told this, so it has none of the engine's words.
    pub(crate) cause: String,
    /// The last that the engine or the command said.
    pub(crate) output: String,
}

pub(super) struct Managed {
    pub(super) backend: Arc<Backend>,
    pub(super) how: Arc<OnDemand>,
    /// Its devices by index, each with what it takes there.
    pub(super) needs: Vec<(usize, u64)>,
    pub(super) pools: Vec<Arc<Pool>>,
    pub(super) life: Life,
    /// When its phase began, when it last woke, and when its setback came.
    pub(super) since: Instant,
    pub(super) woke_at: Instant,
    pub(super) setback_at: Instant,
    pub(super) used_at: Instant,
    /// It has had a request since it woke.
    pub(super) has_served: bool,
    /// This process is carrying out a switch.
    pub(super) is_switching: bool,
    pub(super) recipe: Option<u64>,
    /// A reload has added it.
    pub(super) came_later: bool,
    /// Another has woken it or its recipe has changed, so this gateway cannot tell yet what runs there.
    pub(super) needs_look: bool,
    /// It has no room, for a neighbour that would not stop.
    pub(super) blocked_by: Option<WakeObstacle>,
    /// Its version, and whether it was being switched, as the other gateways last heard.
    pub(super) told: Option<LifeVersion>,
    /// The last decision on it was made here, and they have yet to hear.
    pub(super) has_news: bool,
}

/// How far one process is with an engine.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct LifeVersion {
    pub(super) version: u64,
    /// That process is switching it.
    pub(super) is_switching: bool,
}

impl EnginePhase {
    /// Whether it takes memory now.
    pub(super) fn holds(self) -> bool {
        !matches!(self, Self::Resting | Self::Booked)
    }

    /// Whether it will, once all that was decided has happened.
    pub(super) fn will_hold(self) -> bool {
        !matches!(self, Self::Resting | Self::Draining | Self::Stopping)
    }

    pub(super) fn is_switch(self) -> bool {
        matches!(self, Self::Waking | Self::Stopping)
    }
}

impl SwitchFailure {
    pub(crate) fn new(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), output: String::new() }
    }

    pub(super) fn describe(&self) -> String {
        match self.output.as_str() {
            "" => self.cause.clone(),
            output => format!("{}; its last output: {output}", self.cause),
        }
    }
}

impl Managed {
    pub(super) fn new(backend: Arc<Backend>, how: Arc<OnDemand>, now: Instant) -> Self {
        // A reload may put an engine on demand while it serves.
        let (phase, times) = {
            let state = backend.lock();
            let is_up = state.away.is_none() && state.health.condition(now).is_running();
            (if is_up { EnginePhase::Awake } else { EnginePhase::Unknown }, state.switch_times)
        };
        let recipe = backend.member().spec.recipe();
        Self {
            recipe,
            came_later: false,
            backend,
            how,
            needs: Vec::new(),
            pools: Vec::new(),
            life: Life { phase, times, ..Life::default() },
            since: Instant::LONG_AGO,
            woke_at: Instant::LONG_AGO,
            setback_at: Instant::LONG_AGO,
            used_at: now,
            has_served: true,
            is_switching: false,
            needs_look: recipe.is_some(),
            blocked_by: None,
            told: None,
            has_news: false,
        }
    }

    pub(super) fn is_dead(&self, now: Instant) -> bool {
        self.life.phase == EnginePhase::Awake && self.backend.condition(now) == Fitness::Dead
    }

    pub(super) fn retry_at(&self) -> Instant {
        self.life.setback.as_ref().map_or(Instant::LONG_AGO, |it| self.setback_at + it.pause)
    }

    /// It would not stop, and is not to be asked again yet.
    pub(super) fn is_stuck(&self, now: Instant) -> bool {
        self.life.setback.as_ref().is_some_and(|it| it.is_of_rest) && now < self.retry_at()
    }

    /// From where it is now, or would be once it has rested.
    pub(super) fn wake_time(&self) -> Option<Millis> {
        let has_rested = matches!(
            self.life.phase,
            EnginePhase::Resting | EnginePhase::Booked | EnginePhase::Waking
        );
        let is_asleep = if has_rested { self.life.is_asleep } else { self.how.sleep };
        if is_asleep { self.life.times.from_sleep } else { self.life.times.from_stop }
    }

    /// The pause starts at what the failed switch has taken, and doubles. `None` is an exit.
    pub(super) fn set_back(&mut self, failure: SwitchFailure, took: Option<Millis>, now: Instant) {
        let least = Millis::from(self.backend.member().spec.fail_timeout);
        let (is_exit, cost) = (took.is_none(), took.unwrap_or_default());
        let longest = Millis::from(self.how.start_timeout).max(least);
        if is_exit && now - self.woke_at > longest {
            self.life.failures = 0;
        }
        let doubled = 2_f64.powi(self.life.failures.min(30) as i32);
        // An engine that ran well until it exited is started again at once, the first time.
        let pause = (cost.max(least) * (doubled - f64::from(is_exit))).min(longest);
        let is_of_rest = self.life.phase == EnginePhase::Stopping && !is_exit;
        self.life.failures = self.life.failures.saturating_add(1);
        (self.life.setback, self.setback_at) = (Some(Setback { is_of_rest, failure, pause }), now);
    }

    /// Has the backend's health and cache follow a change from the phase `before`.
    pub(super) fn follow(&mut self, before: EnginePhase, now: Instant) {
        let (phase, is_asleep) = (self.life.phase, self.life.is_asleep);
        let mut state = self.backend.lock();
        state.switch_times = self.life.times;
        match phase {
            EnginePhase::Unknown | EnginePhase::Draining => {}
            EnginePhase::Awake if matches!(before, EnginePhase::Awake | EnginePhase::Draining) => {}
            EnginePhase::Awake => {
                state.health.probed(Probe::Up, now);
                (self.woke_at, self.used_at, self.has_served) =
                    (now, now, before != EnginePhase::Waking);
            }
            EnginePhase::Resting
            | EnginePhase::Booked
            | EnginePhase::Waking
            | EnginePhase::Stopping => state.health.rest(),
        }
        // A gateway that was not listening may have missed the rest, and hears only of the wake.
        let has_rested = !phase.holds() || phase == EnginePhase::Waking;
        if has_rested && !is_asleep {
            state.forget_process();
        }
        drop(state);
        if has_rested && !(is_asleep && self.backend.cache.has_host_tier()) {
            self.backend.cache.forget_all();
        }
    }

    /// Opens or shuts the backend for requests. `is_frozen` says that nobody may switch it.
    pub(super) fn publish(&self, is_frozen: bool, now: Instant) {
        let away = self.away(is_frozen, now).map(Arc::new);
        let trouble = self.life.setback.as_ref().filter(|it| it.is_of_rest);
        let mut state = self.backend.lock();
        state.away = away;
        state.stuck = trouble.map(|it| format!("it would not rest: {}", it.failure.describe()));
    }

    pub(super) fn state(&self) -> &'static str {
        match self.life.phase {
            EnginePhase::Unknown => "starting",
            EnginePhase::Resting if self.life.setback.is_some() => "failed",
            EnginePhase::Resting if self.life.is_asleep => "asleep",
            EnginePhase::Resting if self.how.can_start() => "stopped",
            EnginePhase::Resting => "dead",
            EnginePhase::Booked | EnginePhase::Waking => "waking",
            EnginePhase::Awake => "awake",
            EnginePhase::Draining => "draining",
            EnginePhase::Stopping => "stopping",
        }
    }

    /// Why no request should wait for it.
    pub(super) fn obstacle(&self, now: Instant) -> Option<WakeObstacle> {
        let (id, life) = (&self.backend.id, &self.life);
        if matches!(life.phase, EnginePhase::Unknown | EnginePhase::Booked | EnginePhase::Waking) {
            return None;
        }
        let own = life.setback.as_ref().filter(|_| now < self.retry_at()).map(|it| WakeObstacle {
            cause: format!("backend `{id}` failed: {}", it.failure.cause).into(),
            until: self.retry_at(),
        });
        let is_gone =
            life.phase == EnginePhase::Resting && !life.is_asleep && !self.how.can_start();
        let gone = is_gone.then(|| WakeObstacle {
            cause: format!("backend `{id}` does not answer, and has no `start`").into(),
            until: Instant::NEVER,
        });
        gone.or(own).or_else(|| self.blocked_by.clone())
    }

    fn away(&self, is_frozen: bool, now: Instant) -> Option<Away> {
        let why_wait = match self.life.phase {
            EnginePhase::Unknown => return Some(Away::unknown()),
            EnginePhase::Awake if self.needs_look => return Some(Away::unknown()),
            EnginePhase::Awake if !(self.is_stuck(now) && self.is_dead(now)) => return None,
            EnginePhase::Waking => "the model is being loaded",
            _ if is_frozen => "the model rests, and no engine is woken while the store is away",
            EnginePhase::Booked => "other models are making room for this one",
            _ => "the model rests, and waits for its turn in memory",
        };
        let obstacle = self.obstacle(now);
        let reason = match (&self.life.setback, &obstacle, self.life.phase) {
            (_, _, EnginePhase::Waking) if self.life.change.is_empty() => String::new(),
            (_, _, EnginePhase::Booked | EnginePhase::Waking | EnginePhase::Draining) => {
                format!("it {}", self.life.change)
            }
            (Some(setback), ..) => setback.failure.describe(),
            (None, Some(obstacle), _) => obstacle.cause.to_string(),
            (None, None, _) => String::new(),
        };
        Some(Away {
            state: if self.life.phase == EnginePhase::Awake { "failed" } else { self.state() },
            reason,
            why_wait,
            obstacle,
            takes: self.wake_time().unwrap_or_default(),
            waking_since: (self.life.phase == EnginePhase::Waking).then_some(self.since),
        })
    }
}
