//! One pass over the engines on demand: take back what is no longer needed, book what is wanted, and
//! begin the switches that can begin.
//!
//! Engines on one device are switched one at a time. If a reload or somebody else overfills a
//! device, those that were used longest ago rest. A gateway that starts changes nothing until a
//! request needs it.

use std::sync::Arc;

use super::life::{EnginePhase, Managed, Motive};
use super::peers::SwitchPeers;
use super::roster::{ChangeSource, Roster};
use super::rule::{SwitchRule, WakeOption};
use super::wants::{Urgency, Want, Wants, of_lines};
use crate::config::{OnDemand, Settings};
use crate::model::{Instant, Millis};
use crate::routing::fleet::backend::Backend;
use crate::routing::pricer::Pricer;
use crate::routing::queue::Queue;

/// While anybody waits, the plan is made again so many times in the time of one switch.
const PLANS_A_SWITCH: f64 = 20.0;

pub(crate) struct SwitchPlan {
    pub(crate) switches: Vec<Switch>,
    /// The backends whose phase has changed, here or at another gateway.
    pub(crate) changed: Vec<Arc<Backend>>,
    /// When time alone may change it.
    pub(crate) next_at: Instant,
}

/// What the shell is to do, and then to report to `Router::end_switch`.
#[derive(Clone)]
pub(crate) struct Switch {
    pub(crate) backend: Arc<Backend>,
    pub(crate) how: Arc<OnDemand>,
    pub(crate) step: SwitchStep,
    pub(super) version: u64,
    /// `None` if it takes over from one that was begun before, and so says nothing of the time.
    pub(super) began: Option<Instant>,
}

#[derive(Clone)]
pub(crate) enum SwitchStep {
    Wake {
        /// The model that is wanted, by the backend's own name.
        model: Option<Arc<str>>,
        is_asleep: bool,
        /// Those on its devices that are believed to rest.
        neighbours: Vec<Arc<Backend>>,
    },
    Rest {
        /// It died or failed to wake, so only an end of its process makes it sound again.
        is_broken: bool,
        is_by_hand: bool,
    },
}

pub(super) struct Planner<'a> {
    pub(super) roster: &'a mut Roster,
    pub(super) wants: &'a mut Wants,
    pub(super) peers: &'a SwitchPeers,
    pub(super) settings: &'a Settings,
    pub(super) now: Instant,
    pub(super) next_at: Instant,
}

impl Planner<'_> {
    pub(super) fn plan(mut self, queue: &Queue, pricer: Pricer<'_>) -> SwitchPlan {
        let now = self.now;
        let is_frozen = self.peers.is_cut_off(self.settings, now);
        if std::mem::replace(&mut self.roster.is_frozen, is_frozen) != is_frozen {
            self.roster.publish_all(now);
        }
        self.roster.mark_blocked(now);
        let usual = (
            self.roster.usual(Managed::wake_time).unwrap_or_default(),
            self.roster.usual(|it| it.life.times.rest).unwrap_or_default(),
        );
        let wants = self.gather_wants(of_lines(queue, pricer, now), usual.0 + usual.1);
        let mut may_switch = vec![false; self.roster.engines.len()];
        for group in &self.roster.groups {
            let decides = self.decides(group, &wants);
            group.iter().for_each(|&at| may_switch[at] = decides);
        }
        self.take_back(&wants, &may_switch);
        self.book(&wants, &may_switch, usual);
        self.call_off_the_forsaken(&wants, &may_switch);
        self.rest_the_excess(&may_switch);
        self.rest_the_idle(&wants, &may_switch);
        let ours = (0..may_switch.len()).filter(|&at| may_switch[at]);
        let switches = Vec::from_iter(ours.filter_map(|at| self.begin(at, &wants)));
        let is_draining =
            self.roster.engines.iter().any(|it| it.life.phase == EnginePhase::Draining);
        if !wants.is_empty() || is_draining || self.wants.is_any_short() {
            self.next_at = self.next_at.min(now + (usual.0 + usual.1) / PLANS_A_SWITCH);
        }
        SwitchPlan {
            switches,
            changed: std::mem::take(&mut self.roster.changed),
            next_at: self.next_at,
        }
    }

    fn gather_wants(&mut self, of_lines: Vec<Want>, switch: Millis) -> Vec<Want> {
        let now = self.now;
        let mut all = self.wants.own(of_lines, self.roster, now);
        all.extend(self.peers.wants().cloned());
        for engine in &mut self.roster.engines {
            let (requests, sent_at, ended_at) = {
                let load = &engine.backend.lock().load;
                (load.all_requests(), load.last_sent_at(), load.last_end_at())
            };
            let used_at = if requests > 0 { now } else { sent_at.max(ended_at) };
            engine.has_served |= used_at >= engine.since;
            engine.used_at = engine.used_at.max(used_at);
            // An engine that fell asleep by another's hand holds its requests until it wakes.
            let is_holding =
                !engine.life.phase.holds() && engine.life.is_asleep && sent_at < engine.since;
            if let Some(pool) = engine.pools.first().filter(|_| requests > 0 && is_holding) {
                let (pool, any_of) = (pool.clone(), vec![engine.backend.key()]);
                all.push(Want { pool, urgency: Urgency::People, any_of, since: sent_at, requests });
            }
        }
        for backend in &self.roster.changed {
            let engine = self.roster.index_of(backend.key()).map(|at| &self.roster.engines[at]);
            engine
                .filter(|it| it.life.phase == EnginePhase::Awake)
                .inspect(|it| self.wants.met(&it.pools));
        }
        let mut wants = self.wants.in_order(all, switch, now);
        wants.extend(self.wants.crowded(self.settings, self.roster, now));
        wants
    }

    /// Cut off from the store, it does only what an operator asks, and what can harm no other engine.
    fn decides(&self, group: &[usize], wants: &[Want]) -> bool {
        let engines = || group.iter().map(|&at| &self.roster.engines[at]);
        let is_asked = |it: &Managed| {
            let is_under_way = !matches!(it.life.phase, EnginePhase::Resting | EnginePhase::Awake);
            let names_it = |want: &Want| {
                want.urgency == Urgency::ByHand && want.any_of.contains(&it.backend.key())
            };
            (matches!(it.life.motive, Motive::ByHand | Motive::EndOfProcess) && is_under_way)
                || wants.iter().any(names_it)
        };
        self.peers.leads(engines())
            && (!self.roster.is_frozen || group.len() == 1 || engines().any(is_asked))
    }

    fn book(&mut self, wants: &[Want], may_switch: &[bool], usual: (Millis, Millis)) {
        let (now, mut claimed) = (self.now, vec![false; self.roster.devices.len()]);
        let engines_of = |roster: &Roster, want: &Want| {
            Vec::from_iter(want.any_of.iter().filter_map(|&key| roster.index_of(key)))
        };
        let is_up = |roster: &Roster, at: usize| {
            roster.phase(at) == EnginePhase::Awake && !roster.engines[at].is_dead(now)
        };
        let awaited = wants.iter().flat_map(|want| engines_of(self.roster, want));
        let awaited = Vec::from_iter(awaited.filter(|&at| is_up(self.roster, at)));
        for want in wants {
            let mut engines = engines_of(self.roster, want);
            let is_coming = |at: usize| {
                matches!(
                    self.roster.phase(at),
                    EnginePhase::Booked | EnginePhase::Waking | EnginePhase::Unknown
                )
            };
            if engines.iter().any(|&at| is_coming(at) || is_up(self.roster, at)) {
                continue;
            }
            let is_harmless = |at: usize| {
                want.urgency == Urgency::ByHand || self.roster.neighbours(at).next().is_none()
            };
            engines.retain(|&at| {
                may_switch[at]
                    && self.roster.engines[at].obstacle(now).is_none()
                    && (!self.roster.is_frozen || is_harmless(at))
            });
            if let Some(&dead) = engines.iter().find(|&&at| self.roster.engines[at].is_dead(now)) {
                let change = "does not answer, and is stopped to be started again".into();
                self.roster.decide(dead, EnginePhase::Draining, Motive::Restart, change, now);
                continue;
            }
            let roster = &*self.roster;
            let rule = SwitchRule {
                roster,
                wants: self.wants,
                settings: self.settings,
                awaited: &awaited,
                usual,
                now,
            };
            let devices_of = |at: usize| roster.engines[at].needs.iter().map(|&(device, _)| device);
            let is_open = |&at: &usize| {
                roster.phase(at) == EnginePhase::Resting && !devices_of(at).any(|it| claimed[it])
            };
            match rule.best_place(want, engines.iter().copied().filter(is_open)) {
                Some(place) if place.due <= now => self.take(&place, want),
                place => {
                    self.next_at =
                        self.next_at.min(place.as_ref().map_or(Instant::NEVER, |it| it.due));
                    // Or small models could keep a large one out for ever.
                    if want.is_overdue(self.settings, now)
                        && (want.urgency <= Urgency::People || place.is_some())
                    {
                        let engines = place.map_or(engines, |it| vec![it.engine]);
                        engines.into_iter().flat_map(devices_of).for_each(|it| claimed[it] = true);
                    }
                }
            }
        }
    }

    fn take(&mut self, place: &WakeOption, want: &Want) {
        let (model, now) = (&want.pool.name, self.now);
        let (motive, why) = match (want.urgency, want.requests) {
            (Urgency::ByHand, _) => (Motive::ByHand, "by hand".into()),
            (Urgency::Crowding, _) => {
                (Motive::Crowding, format!("as {model} needs another engine"))
            }
            (_, 1) => (Motive::Requests, format!("for a request for {model}")),
            (_, count) => (Motive::Requests, format!("for {count} requests for {model}")),
        };
        let backend = self.roster.engines[place.engine].backend.clone();
        for &other in &place.displaced {
            let change = format!("is to rest, to make room for {}", backend.id);
            self.roster.decide(
                other,
                EnginePhase::Draining,
                Motive::RoomFor(backend.key()),
                change,
                now,
            );
        }
        self.roster.decide(
            place.engine,
            EnginePhase::Booked,
            motive,
            format!("is to wake, {why}"),
            now,
        );
    }

    /// After a reload, or a wake by somebody else. The engine that was used longest ago goes first.
    fn rest_the_excess(&mut self, may_switch: &[bool]) {
        let (roster, now) = (&mut *self.roster, self.now);
        for device in 0..roster.devices.len() {
            roster.devices[device].was_found_full &= roster.is_overfilled(device);
            while !roster.devices[device].was_found_full && roster.is_overfilled(device) {
                let there = roster.devices[device].engines.iter().map(|&(at, _)| at);
                let may_rest = |&at: &usize| {
                    may_switch[at]
                        && roster.phase(at) == EnginePhase::Awake
                        && !roster.engines[at].is_stuck(now)
                };
                let unused_for = |&at: &usize| (now - roster.engines[at].used_at).0;
                let first =
                    there.filter(may_rest).max_by(|a, b| unused_for(a).total_cmp(&unused_for(b)));
                let Some(at) = first else { break };
                let change =
                    format!("is to rest, as {} is overfilled", roster.devices[device].name);
                roster.decide(at, EnginePhase::Draining, Motive::Overfill, change, now);
            }
        }
    }

    fn rest_the_idle(&mut self, wants: &[Want], may_switch: &[bool]) {
        for at in (0..may_switch.len()).filter(|&at| may_switch[at]) {
            let engine = &self.roster.engines[at];
            let is_open = engine.life.phase == EnginePhase::Awake && !self.roster.is_frozen;
            let Some(timeout) = engine.how.idle_timeout.filter(|_| is_open) else { continue };
            let due = (engine.used_at + timeout.into()).max(engine.retry_at());
            let has_waiters = || engine.pools.iter().any(|it| it.has_waiters());
            if due <= self.now && !is_wanted(engine, wants) && !has_waiters() {
                let change = "is to rest, as its idle_timeout has passed".into();
                self.roster.decide(at, EnginePhase::Draining, Motive::Idleness, change, self.now);
            } else if due > self.now {
                self.next_at = self.next_at.min(due);
            }
        }
    }

    /// An engine sizes its cache by the memory that is free while it starts, so nothing else on its
    /// devices is switched meanwhile.
    fn begin(&mut self, at: usize, wants: &[Want]) -> Option<Switch> {
        let (roster, engine, now) = (&*self.roster, &self.roster.engines[at], self.now);
        let is_beside = |phases: &[EnginePhase]| {
            roster.neighbours(at).any(|it| phases.contains(&roster.phase(it)))
        };
        let (phase, is_new) = match engine.life.phase {
            _ if engine.is_switching => return None,
            EnginePhase::Booked
                if !is_beside(&[EnginePhase::Waking, EnginePhase::Stopping])
                    && roster.fits(at, |it| roster.phase(it).holds()) =>
            {
                (EnginePhase::Waking, true)
            }
            EnginePhase::Draining
                if !is_beside(&[EnginePhase::Waking]) && self.is_drained(engine) =>
            {
                (EnginePhase::Stopping, true)
            }
            // Whoever began it may be cut off too, and have woken the engine again.
            EnginePhase::Stopping
                if roster.is_frozen
                    && engine.life.setback.is_none()
                    && engine.life.motive != Motive::EndOfProcess =>
            {
                return None;
            }
            // Whoever began it is gone, or it is a wake that failed and must be undone.
            phase if phase.is_switch() && !self.peers.is_switching(engine) => (phase, false),
            _ => return None,
        };
        let step = match phase {
            EnginePhase::Waking => SwitchStep::Wake {
                model: wanted_model(engine, wants),
                is_asleep: engine.life.is_asleep,
                neighbours: (roster
                    .neighbours(at)
                    .filter(|&it| is_new && !roster.phase(it).holds()))
                .map(|it| roster.engines[it].backend.clone())
                .collect(),
            },
            _ => SwitchStep::Rest {
                is_broken: engine.life.setback.as_ref().is_some_and(|it| !it.is_of_rest)
                    || matches!(engine.life.motive, Motive::Restart | Motive::EndOfProcess),
                is_by_hand: engine.life.motive == Motive::ByHand && is_new,
            },
        };
        if is_new {
            self.roster.enter(at, phase, String::new(), ChangeSource::Decision, now);
        }
        let engine = &mut self.roster.engines[at];
        if !is_new {
            (engine.life.version, engine.has_news) = (engine.life.version.saturating_add(1), true);
        }
        engine.is_switching = true;
        let (backend, how, version) =
            (engine.backend.clone(), engine.how.clone(), engine.life.version);
        Some(Switch { backend, how, step, version, began: is_new.then_some(now) })
    }

    /// Every gateway has shut it, and none has a request there.
    fn is_drained(&self, engine: &Managed) -> bool {
        let state = engine.backend.lock();
        // A gateway that has lost the store may still have some, which only the engine can tell.
        let scrape = state.fresh_scrape(self.settings, self.now);
        let has_strangers = self.peers.has_silent() && scrape.is_some_and(|it| it.others > 0.0);
        state.load.all_requests() == 0 && self.peers.have_heard(engine) && !has_strangers
    }
}

pub(super) fn is_wanted(engine: &Managed, wants: &[Want]) -> bool {
    wants.iter().any(|want| want.any_of.contains(&engine.backend.key()))
}

fn wanted_model(engine: &Managed, wants: &[Want]) -> Option<Arc<str>> {
    let want = wants.iter().find(|want| want.any_of.contains(&engine.backend.key()))?;
    want.pool.replicas.load().all.iter().find(|it| it.backend.is(&engine.backend))?.model.clone()
}
