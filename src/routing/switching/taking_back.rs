//! The part of a plan that undoes decisions whose cause has gone.
//!
//! A late wake whose clients have left is called off once a waiter for that device has had a third
//! of `queue_timeout`.

use super::life::{EnginePhase, Motive};
use super::plan::{Planner, is_wanted};
use super::roster::ChangeSource;
use super::wants::{Urgency, Want};

impl Planner<'_> {
    /// Idle memory is not given up for a client that has left.
    pub(super) fn take_back(&mut self, wants: &[Want], may_switch: &[bool]) {
        let now = self.now;
        for (at, &decides) in may_switch.iter().enumerate() {
            let (roster, engine) = (&*self.roster, &self.roster.engines[at]);
            let is_ours = decides || (roster.is_frozen && self.peers.leads([engine].into_iter()));
            if engine.life.phase == EnginePhase::Booked && is_ours {
                let has_room = roster.fits(at, |other| roster.phase(other).will_hold());
                if !(decides && is_wanted(engine, wants) && has_room) {
                    self.roster.enter(
                        at,
                        EnginePhase::Resting,
                        "is not woken after all".into(),
                        ChangeSource::Decision,
                        now,
                    );
                }
            }
        }
        for (at, &decides) in may_switch.iter().enumerate() {
            let (roster, engine) = (&*self.roster, &self.roster.engines[at]);
            let is_ours = decides || (roster.is_frozen && self.peers.leads([engine].into_iter()));
            let must_end = engine.life.motive == Motive::EndOfProcess;
            if engine.life.phase != EnginePhase::Draining || must_end || !is_ours {
                continue;
            }
            let is_needless = match engine.life.motive {
                Motive::RoomFor(key) => roster.index_of(key).is_none_or(|it| {
                    !matches!(roster.phase(it), EnginePhase::Booked | EnginePhase::Waking)
                }),
                Motive::Idleness => is_wanted(engine, wants) || roster.is_frozen,
                _ => false,
            };
            // Another may have been booked on the memory that it was to free.
            let booked =
                roster.neighbours(at).filter(|&it| roster.phase(it) == EnginePhase::Booked);
            let stays = |other: usize| other == at || roster.phase(other).will_hold();
            let is_counted_on =
                Vec::from_iter(booked).into_iter().any(|it| !roster.fits(it, stays));
            if (is_needless && !is_counted_on) || !decides {
                self.roster.enter(
                    at,
                    EnginePhase::Awake,
                    "stays awake after all".into(),
                    ChangeSource::Decision,
                    now,
                );
            }
        }
    }

    /// A wake that nobody waits for may be hung, so it does not keep others waiting past their patience.
    pub(super) fn call_off_the_forsaken(&mut self, wants: &[Want], may_switch: &[bool]) {
        let now = self.now;
        for want in wants.iter().filter(|it| it.urgency <= Urgency::People) {
            let roster = &*self.roster;
            let engines = || want.any_of.iter().filter_map(|&key| roster.index_of(key));
            let is_served = engines()
                .any(|at| matches!(roster.phase(at), EnginePhase::Waking | EnginePhase::Awake));
            if is_served || !want.is_overdue(self.settings, now) {
                continue;
            }
            let is_forsaken = |&at: &usize| {
                let engine = &roster.engines[at];
                // One that was timed is given twice as long.
                let is_late = engine.wake_time().is_none_or(|it| now - engine.since > 2.0 * it);
                may_switch[at]
                    && roster.phase(at) == EnginePhase::Waking
                    && is_late
                    && !is_wanted(engine, wants)
            };
            let may_wake = |&at: &usize| roster.engines[at].obstacle(now).is_none();
            let found =
                engines().filter(may_wake).flat_map(|at| roster.neighbours(at)).find(is_forsaken);
            if let Some(at) = found {
                self.roster.call_off(at, &format!("to make room for {}", want.pool.name), now);
            }
        }
    }
}
