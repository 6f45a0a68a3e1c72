//! What the shell reports: how an engine looks, and how a switch has ended.

use super::life::{EnginePhase, Motive, SwitchFailure};
use super::plan::{Switch, SwitchStep};
use super::roster::{ChangeSource, Roster};
use crate::engines::Probe;
use crate::model::Instant;
use crate::routing::fleet::backend::SwitchTimes;

/// What a look at an engine has found.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Sight {
    Awake,
    Asleep,
    /// It takes memory, and cannot serve yet.
    Starting,
    /// Nothing answers, or a stranger does. It may still have a process.
    Silent,
    /// The process that dio kept has ended.
    Exited(SwitchFailure),
    /// It is there, and does not say whether it sleeps.
    Unclear,
    /// The process that dio keeps is of another recipe than the config's.
    Outdated,
    /// Another gateway, whose config differs, runs another model there.
    OtherModel,
}

pub(crate) enum SwitchEnd {
    Awake,
    Asleep,
    Stopped,
    /// Its process had ended unasked.
    Exited(SwitchFailure),
    /// A look found a neighbour awake, so the wake was not begun.
    NoRoom,
    /// The wake was given up, as the router had decided otherwise.
    CalledOff,
    Failed {
        failure: SwitchFailure,
        /// It would not rest, and is as fit for requests as before.
        still_serves: bool,
    },
}

impl Roster {
    /// `is_abandoned` says that nobody will tell how a switch under way ends.
    pub(super) fn see(&mut self, at: usize, sight: Sight, is_abandoned: bool, now: Instant) {
        let engine = &mut self.engines[at];
        let (phase, was_asleep) = (engine.life.phase, engine.life.is_asleep);
        let is_in_use = matches!(phase, EnginePhase::Awake | EnginePhase::Draining);
        let was_a_strangers = engine.is_stuck(now) && engine.how.stop.is_none();
        // The first look is no news.
        let found = |text: &str| {
            if phase == EnginePhase::Unknown { String::new() } else { format!("was found {text}") }
        };
        let rested = if phase == EnginePhase::Booked { phase } else { EnginePhase::Resting };
        let (next, is_asleep, change) = match sight {
            _ if engine.is_switching || (phase.is_switch() && !is_abandoned) => return,
            Sight::Outdated if phase.is_switch() => return,
            Sight::Outdated
                if phase == EnginePhase::Draining && engine.life.motive == Motive::EndOfProcess =>
            {
                return;
            }
            Sight::Outdated => {
                let change = "is to stop, as its command or its model has changed".into();
                return self.decide(at, EnginePhase::Draining, Motive::EndOfProcess, change, now);
            }
            Sight::Awake if !is_in_use => (EnginePhase::Awake, false, found("awake")),
            Sight::Unclear | Sight::OtherModel if phase == EnginePhase::Unknown => {
                (EnginePhase::Awake, false, String::new())
            }
            Sight::Starting if !is_in_use && !phase.is_switch() => {
                (EnginePhase::Waking, false, "was found starting".into())
            }
            Sight::Awake | Sight::Unclear | Sight::Starting | Sight::OtherModel => return,
            _ if phase == EnginePhase::Waking => return,
            Sight::Asleep => (rested, true, found("asleep")),
            Sight::Exited(failure) if is_in_use || was_asleep => {
                let change = format!("has exited: {}", failure.describe());
                engine.set_back(failure, None, now);
                engine.life.is_asleep = false;
                return self.enter(at, EnginePhase::Resting, change, ChangeSource::Decision, now);
            }
            // Only its `stop` makes sure that its memory is free.
            Sight::Silent if is_in_use && engine.how.can_stop() && !was_a_strangers => return,
            Sight::Silent | Sight::Exited(_) => (rested, false, found("stopped")),
        };
        if (next, is_asleep) != (phase, was_asleep) {
            engine.life.setback.take_if(|it| it.is_of_rest || next == EnginePhase::Awake);
            engine.life.is_asleep = is_asleep;
            self.enter(at, next, change, ChangeSource::Look, now);
        }
    }

    pub(super) fn end(&mut self, at: usize, switch: &Switch, end: SwitchEnd, now: Instant) {
        let engine = &mut self.engines[at];
        engine.is_switching = false;
        // It was called off, or another gateway took this one for gone and has gone on.
        if engine.life.version != switch.version {
            return;
        }
        let took = switch.began.map(|began| now - began);
        let after = took.map(|it| format!(", after {:.1} s", it.as_seconds())).unwrap_or_default();
        let is_wake = matches!(switch.step, SwitchStep::Wake { .. });
        let mut is_dead = None;
        let has_died = engine.life.motive == Motive::Restart && engine.life.setback.is_none();
        let end = match end {
            SwitchEnd::Stopped if has_died => {
                SwitchEnd::Exited(SwitchFailure::new("it stopped answering"))
            }
            end => end,
        };
        let (phase, change) = match end {
            SwitchEnd::Exited(failure) => {
                let change = format!("has exited: {}", failure.describe());
                engine.set_back(failure, None, now);
                engine.life.is_asleep = false;
                (EnginePhase::Resting, change)
            }
            SwitchEnd::Awake => {
                let times = &mut engine.life.times;
                let time = if engine.life.is_asleep {
                    &mut times.from_sleep
                } else {
                    &mut times.from_stop
                };
                took.into_iter().for_each(|took| SwitchTimes::learn(time, took));
                (engine.life.setback, engine.life.is_asleep) = (None, false);
                (EnginePhase::Awake, format!("is awake{after}"))
            }
            SwitchEnd::Asleep | SwitchEnd::Stopped => {
                let life = &mut engine.life;
                life.setback.take_if(|it| it.is_of_rest);
                life.is_asleep = matches!(end, SwitchEnd::Asleep);
                if matches!(switch.step, SwitchStep::Rest { is_broken: false, .. }) {
                    took.into_iter()
                        .for_each(|took| SwitchTimes::learn(&mut life.times.rest, took));
                    life.failures = 0;
                }
                (
                    EnginePhase::Resting,
                    format!("is {}{after}", if life.is_asleep { "asleep" } else { "stopped" }),
                )
            }
            SwitchEnd::CalledOff => return,
            SwitchEnd::NoRoom => {
                (EnginePhase::Resting, "is not woken yet, as another engine was found awake".into())
            }
            SwitchEnd::Failed { failure, still_serves } => {
                let (text, cause) = (failure.describe(), failure.cause.clone());
                engine.set_back(failure, Some(took.unwrap_or_default()), now);
                is_dead = (!is_wake && !still_serves).then_some(cause);
                match is_wake {
                    true => (EnginePhase::Stopping, format!("failed to wake: {text}")),
                    false => (
                        EnginePhase::Awake,
                        format!("would not rest, and still fills its devices: {text}"),
                    ),
                }
            }
        };
        self.enter(at, phase, change, ChangeSource::Decision, now);
        if let Some(cause) = is_dead {
            self.engines[at].backend.lock().health.probed(Probe::Down(cause), now);
        }
        self.share_switch_time();
        self.mark_blocked(now);
    }
}
