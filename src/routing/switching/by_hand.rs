//! `dio wake` and `dio rest`.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::board::SwitchState;
use super::life::{EnginePhase, Managed, Motive};
use super::roster::{ChangeSource, Roster};
use super::switcher::Switcher;
use super::wants::{Urgency, Want};
use crate::model::Instant;
use crate::routing::pool::Pool;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Wish {
    Wake,
    Rest,
}

/// Each has a sentence for the operator.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum WishProgress {
    UnderWay(String),
    Done(String),
    Failed(String),
}

impl Switcher<'_> {
    /// With `begins` it makes the wish. Without, it only says how far that has come.
    pub(crate) fn wish(
        &self,
        pool: &Arc<Pool>,
        wish: Wish,
        begins: bool,
        now: Instant,
    ) -> WishProgress {
        self.change_switching(now, |state| {
            let replicas = pool.replicas.load();
            let keys = replicas.all.iter().map(|it| it.backend.key());
            let engines = Vec::from_iter(keys.filter_map(|key| state.roster.index_of(key)));
            match wish {
                _ if engines.is_empty() => {
                    WishProgress::Failed(format!("no backend of {} has `on_demand`", pool.name))
                }
                Wish::Wake => state.wake(pool, &engines, begins, now),
                Wish::Rest => state.rest(pool, &engines, begins, now),
            }
        })
    }
}

impl SwitchState {
    fn wake(
        &mut self,
        pool: &Arc<Pool>,
        engines: &[usize],
        begins: bool,
        now: Instant,
    ) -> WishProgress {
        let (roster, model) = (&mut self.roster, &pool.name);
        let serves = |&&at: &&usize| {
            roster.phase(at) == EnginePhase::Awake && roster.engines[at].backend.can_serve(now)
        };
        if let Some(&at) = engines.iter().find(serves) {
            return WishProgress::Done(format!(
                "{model} is awake on {}",
                roster.engines[at].backend.id
            ));
        }
        if begins {
            // The operator may have mended what failed, here or in a neighbour that would not rest.
            let near = engines.iter().flat_map(|&at| {
                roster.neighbours(at).filter(|&it| roster.engines[it].is_stuck(now))
            });
            for at in Vec::from_iter(near.chain(engines.iter().copied())) {
                if let Some(setback) =
                    roster.engines[at].life.setback.as_mut().filter(|it| it.pause.0 > 0.0)
                {
                    setback.pause = Default::default();
                    if !roster.phase(at).is_switch() {
                        roster.enter(
                            at,
                            roster.phase(at),
                            String::new(),
                            ChangeSource::Decision,
                            now,
                        );
                    }
                }
            }
            roster.mark_blocked(now);
            self.wants.add_standing(Want::for_pool(pool, Urgency::ByHand, now), Instant::NEVER);
        }
        let is_ours = |want: &Want| want.urgency == Urgency::ByHand && want.pool.key == pool.key;
        if self.wants.standing.iter().any(|(want, _)| is_ours(want)) {
            return WishProgress::UnderWay(
                pool.why_asleep(now).unwrap_or("it is being started").into(),
            );
        }
        let why = |it: &Managed| {
            let reason = it.backend.lock().reason(now);
            format!(
                "{}: {}",
                it.backend.id,
                if reason.is_empty() { "it rests again" } else { &reason }
            )
        };
        let whys = Vec::from_iter(engines.iter().map(|&at| why(&roster.engines[at])));
        WishProgress::Failed(format!("{model} is not awake; {}", whys.join("; ")))
    }

    fn rest(&mut self, pool: &Pool, engines: &[usize], begins: bool, now: Instant) -> WishProgress {
        let (roster, model) = (&mut self.roster, &pool.name);
        let find = |roster: &Roster, phases: &[EnginePhase]| {
            engines.iter().copied().find(|&at| phases.contains(&roster.phase(at)))
        };
        if begins {
            if let Some(at) = find(roster, &[EnginePhase::Unknown]) {
                let id = &roster.engines[at].backend.id;
                return WishProgress::Failed(format!(
                    "{id} has not been looked at yet; ask again in a moment"
                ));
            }
            self.wants.standing.retain(|(want, _)| want.pool.key != pool.key);
            for &at in engines {
                if roster.phase(at) == EnginePhase::Waking {
                    roster.call_off(at, "by hand", now);
                } else if matches!(roster.phase(at), EnginePhase::Awake | EnginePhase::Draining) {
                    roster.decide(
                        at,
                        EnginePhase::Draining,
                        Motive::ByHand,
                        "is to rest, by hand".into(),
                        now,
                    );
                }
            }
        }
        if let Some(at) = find(roster, &[EnginePhase::Draining, EnginePhase::Stopping]) {
            let backend = &roster.engines[at].backend;
            return WishProgress::UnderWay(match backend.lock().load.all_requests() {
                0 => format!("{} is stopping", backend.id),
                _ => format!("{} is finishing its requests", backend.id),
            });
        }
        let stuck = engines.iter().map(|&at| &roster.engines[at].backend);
        match stuck
            .into_iter()
            .find_map(|it| Some(format!("{}: {}", it.id, it.lock().stuck.as_ref()?)))
        {
            Some(why) => WishProgress::Failed(why),
            None if find(
                roster,
                &[EnginePhase::Booked, EnginePhase::Waking, EnginePhase::Awake],
            )
            .is_some() =>
            {
                WishProgress::Done(format!(
                    "{model} has rested, but requests are waking it again; `dio drain` keeps them away"
                ))
            }
            None => WishProgress::Done(format!("{model} rests")),
        }
    }
}
