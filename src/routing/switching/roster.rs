//! The engines on demand, the devices that they share, and what has changed lately.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::Arc;

use super::life::{EnginePhase, Managed, Motive};
use crate::config::{MemorySize, Settings};
use crate::model::{Instant, Millis};
use crate::routing::catalog::membership::Membership;
use crate::routing::catalog::upstreams::UpstreamPools;
use crate::routing::fleet::backend::{Backend, WakeObstacle};

const MOST_CHANGES: usize = 300;

type RosterInputs = (Arc<Vec<Arc<Backend>>>, Arc<UpstreamPools>, Arc<Settings>);

#[derive(Default)]
pub(super) struct Roster {
    pub(super) engines: Vec<Managed>,
    pub(super) devices: Vec<Device>,
    /// Engines that share a device, be it by way of others. One gateway decides for each group.
    pub(super) groups: Vec<Vec<usize>>,
    by_key: HashMap<u64, usize>,
    built_from: Option<RosterInputs>,
    /// The store is away, and with it the right to switch.
    pub(super) is_frozen: bool,
    pub(super) timeline: VecDeque<LifeChange>,
    /// The newest so many of those are not in the journal yet.
    pub(super) unjournalled: usize,
    /// The engines whose phase has changed since the last plan.
    pub(super) changed: Vec<Arc<Backend>>,
}

pub(super) struct Device {
    pub(super) name: String,
    pub(super) size: Option<MemorySize>,
    pub(super) capacity: u64,
    /// It was overfilled when the gateway started, and so evidently holds what is there.
    pub(super) was_found_full: bool,
    /// The backends that are always up, and then the engines by index, each with what it takes.
    pub(super) fixed: Vec<(Arc<Backend>, u64)>,
    pub(super) engines: Vec<(usize, u64)>,
}

#[derive(Clone)]
pub(crate) struct LifeChange {
    pub(crate) at: Instant,
    pub(crate) backend: Arc<str>,
    pub(crate) state: &'static str,
    /// It goes on from "backend ID". Empty for a step that is no news.
    pub(crate) text: String,
    pub(crate) is_failure: bool,
}

/// Whether a change is told to the other gateways.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ChangeSource {
    Decision,
    Look,
}

impl Roster {
    /// Follows the fleet, its models and the settings.
    pub(super) fn sync(&mut self, fleet: &Membership, settings: Arc<Settings>, now: Instant) {
        let backends = fleet.backends();
        let models = Arc::clone(&fleet.upstreams());
        let before = self.built_from.replace((backends.clone(), models.clone(), settings.clone()));
        let is_same = before.as_ref().map_or([false; 2], |(a, b, c)| {
            [Arc::ptr_eq(a, &backends) && Arc::ptr_eq(c, &settings), Arc::ptr_eq(b, &models)]
        });
        if !is_same[0] {
            self.lay_out(&backends, &settings, now);
            self.publish_all(now);
        }
        if is_same != [true; 2] {
            self.engines.iter_mut().for_each(|it| it.pools.clear());
            for pool in models.listed().filter(|it| it.has_on_demand()) {
                for replica in &pool.replicas.load().all {
                    let at = self.index_of(replica.backend.key());
                    at.into_iter().for_each(|at| self.engines[at].pools.push(pool.clone()));
                }
            }
            self.share_switch_time();
        }
    }

    fn lay_out(&mut self, backends: &[Arc<Backend>], settings: &Settings, now: Instant) {
        let found_full = self.devices.iter().filter(|it| it.was_found_full);
        let found_full = HashSet::<_>::from_iter(found_full.map(|it| it.name.clone()));
        let came_later = self.engines.iter().any(|it| it.life.phase != EnginePhase::Unknown);
        let before = std::mem::take(&mut self.engines).into_iter();
        let mut before = HashMap::<_, _>::from_iter(before.map(|it| (it.backend.number(), it)));
        let (mut devices, mut outdated) = (BTreeMap::<String, Device>::new(), Vec::new());
        for backend in backends {
            let member = backend.member();
            let (spec, index) = (&member.spec, self.engines.len());
            // A server's other ranks are on the same devices, and counted with its first.
            for name in spec.devices.iter().filter(|_| member.rank.is_none_or(|rank| rank == 0)) {
                let device =
                    devices.entry(name.clone()).or_insert_with(|| Device::new(name, settings));
                let need = settings.devices.need(name, spec);
                match spec.on_demand {
                    Some(_) => device.engines.push((index, need)),
                    None => device.fixed.push((backend.clone(), need)),
                }
            }
            let Some(how) = spec.on_demand.clone() else { continue };
            let backend = backend.clone();
            self.engines.push(match before.remove(&backend.number()) {
                Some(mut old) if old.backend.is(&backend) => {
                    // Saved state may have come since.
                    old.life.times = backend.lock().switch_times;
                    let recipe = spec.recipe();
                    old.needs_look |= recipe != old.recipe;
                    let is_waking = old.life.phase == EnginePhase::Waking && old.is_switching;
                    outdated.extend((is_waking && recipe != old.recipe).then_some(index));
                    Managed { backend, how, recipe, needs: Vec::new(), ..old }
                }
                _ => Managed { came_later, ..Managed::new(backend, how, now) },
            });
        }
        self.devices = devices.into_values().collect();
        for (at, device) in self.devices.iter().enumerate() {
            device
                .engines
                .iter()
                .for_each(|&(engine, need)| self.engines[engine].needs.push((at, need)));
        }
        self.by_key =
            self.engines.iter().enumerate().map(|(at, it)| (it.backend.key(), at)).collect();
        self.groups = self.find_groups();
        self.devices.iter_mut().for_each(|it| it.was_found_full = found_full.contains(&it.name));
        outdated.into_iter().for_each(|at| self.call_off(at, "as its command has changed", now));
    }

    /// By the engines that are known to be awake.
    pub(super) fn is_overfilled(&self, device: usize) -> bool {
        self.devices[device].lacks_room(|at| self.phase(at) == EnginePhase::Awake)
    }

    fn find_groups(&self) -> Vec<Vec<usize>> {
        let (mut groups, mut is_found) = (Vec::new(), vec![false; self.engines.len()]);
        for first in 0..self.engines.len() {
            let (mut group, mut open) = (Vec::new(), vec![first]);
            while let Some(at) = open.pop() {
                if !std::mem::replace(&mut is_found[at], true) {
                    group.push(at);
                    open.extend(self.neighbours(at));
                }
            }
            groups.extend((!group.is_empty()).then_some(group));
        }
        groups
    }

    pub(super) fn index_of(&self, key: u64) -> Option<usize> {
        self.by_key.get(&key).copied()
    }

    pub(super) fn phase(&self, at: usize) -> EnginePhase {
        self.engines[at].life.phase
    }

    /// Those on the same devices; one that shares several comes as often.
    pub(super) fn neighbours(&self, at: usize) -> impl Iterator<Item = usize> {
        let all =
            self.engines[at].needs.iter().flat_map(|&(device, _)| &self.devices[device].engines);
        all.map(|&(other, _)| other).filter(move |&other| other != at)
    }

    /// The devices that have no room for an engine, beside the others that `stay`.
    pub(super) fn short_of_room(
        &self,
        at: usize,
        stays: impl Fn(usize) -> bool,
    ) -> impl Iterator<Item = usize> {
        self.engines[at].needs.iter().map(|&(device, _)| device).filter(move |&device| {
            self.devices[device].lacks_room(|other| other == at || stays(other))
        })
    }

    pub(super) fn fits(&self, at: usize, stays: impl Fn(usize) -> bool) -> bool {
        self.short_of_room(at, stays).next().is_none()
    }

    /// The median of what was timed, which stands in for what was not.
    pub(super) fn usual(&self, time: impl Fn(&Managed) -> Option<Millis>) -> Option<Millis> {
        let mut all = Vec::from_iter(self.engines.iter().filter_map(time));
        all.sort_by(|a, b| a.0.total_cmp(&b.0));
        all.get(all.len() / 2).copied()
    }

    /// The pools' memory of their demand goes by it.
    pub(super) fn share_switch_time(&self) {
        let usual = self.usual(Managed::wake_time);
        for engine in &self.engines {
            let wake = engine.wake_time().or(usual);
            let switch = wake.map(|it| it + engine.life.times.rest.unwrap_or_default());
            for pool in &engine.pools {
                pool.interest.lock().iter_mut().for_each(|it| it.switch_time = switch);
            }
        }
    }

    /// `change` goes on from "backend ID".
    pub(super) fn enter(
        &mut self,
        at: usize,
        phase: EnginePhase,
        change: String,
        source: ChangeSource,
        now: Instant,
    ) {
        let engine = &mut self.engines[at];
        let before = std::mem::replace(&mut engine.life.phase, phase);
        engine.life.change = change;
        if source == ChangeSource::Decision {
            (engine.life.version, engine.has_news) = (engine.life.version.saturating_add(1), true);
        }
        self.entered(at, before, now);
    }

    pub(super) fn decide(
        &mut self,
        at: usize,
        phase: EnginePhase,
        motive: Motive,
        change: String,
        now: Instant,
    ) {
        self.engines[at].life.motive = motive;
        self.enter(at, phase, change, ChangeSource::Decision, now);
    }

    /// Gives up a wake that is under way. `why` goes on from a comma.
    pub(super) fn call_off(&mut self, at: usize, why: &str, now: Instant) {
        let change = format!("is not woken after all, {why}");
        self.decide(at, EnginePhase::Stopping, Motive::EndOfProcess, change, now);
    }

    /// Call once an engine's life has changed.
    pub(super) fn entered(&mut self, at: usize, before: EnginePhase, now: Instant) {
        let is_first_look = before == EnginePhase::Unknown && !self.engines[at].came_later;
        for &(device, _) in self.engines[at].needs.iter().filter(|_| is_first_look) {
            self.devices[device].was_found_full |= self.is_overfilled(device);
        }
        let engine = &mut self.engines[at];
        engine.since = now;
        // A backend that is about to serve is healthy first, and one that is not is shut first.
        if engine.life.phase != EnginePhase::Awake {
            engine.publish(self.is_frozen, now);
        }
        engine.follow(before, now);
        engine.publish(self.is_frozen, now);
        self.changed.push(engine.backend.clone());
        self.timeline.push_back(LifeChange {
            at: now,
            backend: engine.backend.id.clone(),
            state: engine.state(),
            text: engine.life.change.clone(),
            is_failure: engine.life.setback.is_some() && engine.setback_at == now,
        });
        if self.timeline.len() > MOST_CHANGES {
            self.timeline.pop_front();
        }
        self.unjournalled = (self.unjournalled + 1).min(MOST_CHANGES);
    }

    pub(super) fn publish_all(&self, now: Instant) {
        self.engines.iter().for_each(|it| it.publish(self.is_frozen, now));
    }

    /// Marks the engines that have no room for as long as a neighbour will not stop.
    pub(super) fn mark_blocked(&mut self, now: Instant) {
        let is_any = |it: &Managed| it.life.setback.is_some() || it.blocked_by.is_some();
        if !self.engines.iter().any(is_any) {
            return;
        }
        for at in 0..self.engines.len() {
            let is_stuck =
                |other: usize| self.phase(other).holds() && self.engines[other].is_stuck(now);
            let stuck =
                self.neighbours(at).find(|&other| is_stuck(other) && !self.fits(at, is_stuck));
            let blocked_by = stuck.map(|other| &self.engines[other]).map(|it| WakeObstacle {
                cause: format!("there is no room, as backend `{}` would not rest", it.backend.id)
                    .into(),
                until: it.retry_at(),
            });
            let engine = &mut self.engines[at];
            if engine.blocked_by != blocked_by || engine.life.setback.is_some() {
                engine.blocked_by = blocked_by;
                engine.publish(self.is_frozen, now);
            }
        }
    }
}

impl Device {
    fn new(name: &str, settings: &Settings) -> Self {
        let (size, capacity) = (settings.devices.size(name), settings.devices.capacity(name));
        Self {
            name: name.into(),
            size,
            capacity,
            was_found_full: false,
            fixed: Vec::new(),
            engines: Vec::new(),
        }
    }

    fn lacks_room(&self, is_there: impl Fn(usize) -> bool) -> bool {
        let there = self.engines.iter().filter(|&&(at, _)| is_there(at));
        let needs = there.map(|(_, need)| *need).chain(self.fixed.iter().map(|it| it.1));
        needs.fold(0, u64::saturating_add) > self.capacity
    }
}
