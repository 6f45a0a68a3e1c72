//! What a look at an engine starts from, and what comes of its findings.

use super::board::SwitchState;
use super::life::EnginePhase;
use super::reports::Sight;
use super::switcher::Switcher;
use crate::model::Instant;
use crate::routing::fleet::backend::Backend;

pub(crate) struct BeingSwitched;

impl Switcher<'_> {
    /// What a look should start from: whether it is believed to sleep. `None` if that is not known.
    /// The error says that it is being switched, and is to be left alone.
    pub(crate) fn before_look(
        &self,
        backend: &Backend,
        now: Instant,
    ) -> Result<Option<bool>, BeingSwitched> {
        let SwitchState { roster, peers, .. } = &mut *self.switchboard.state.lock();
        roster.sync(self.fleet, self.settings(), now);
        let Some(engine) = roster.index_of(backend.key()).map(|at| &roster.engines[at]) else {
            return Ok(None);
        };
        match engine.life.phase {
            _ if engine.is_switching || peers.is_switching(engine) => Err(BeingSwitched),
            EnginePhase::Awake | EnginePhase::Draining => Ok(Some(false)),
            EnginePhase::Resting | EnginePhase::Booked if engine.life.is_asleep => Ok(Some(true)),
            _ => Ok(None),
        }
    }

    /// `began` is when the look did, since what it found may have been changed meanwhile. Returns
    /// whether it still counts.
    pub(crate) fn report_sight(
        &self,
        backend: &Backend,
        sight: Sight,
        began: Instant,
        now: Instant,
    ) -> bool {
        let SwitchState { roster, peers, .. } = &mut *self.switchboard.state.lock();
        roster.sync(self.fleet, self.settings(), now);
        let at = roster.index_of(backend.key());
        let Some(at) = at.filter(|&at| began >= roster.engines[at].since) else { return false };
        let changes = roster.changed.len();
        let is_abandoned = roster.is_frozen && !peers.is_switching(&roster.engines[at]);
        let is_wrong = matches!(sight, Sight::Outdated | Sight::OtherModel);
        roster.see(at, sight, is_abandoned, now);
        let engine = &mut roster.engines[at];
        if !engine.is_switching && std::mem::replace(&mut engine.needs_look, is_wrong) != is_wrong {
            engine.publish(roster.is_frozen, now);
            roster.changed.push(engine.backend.clone());
        }
        if roster.changed.len() > changes {
            self.switchboard.ring();
        }
        true
    }
}
