//! What is on each device, who waits, and what has changed, for the status and the metrics.

use std::sync::Arc;

use super::life::EnginePhase;
use super::roster::LifeChange;
use super::switcher::Switcher;
use super::wants::{Urgency, of_lines};
use crate::config::{MemorySize, Priority};
use crate::model::{Instant, Millis};
use crate::routing::fleet::backend::Backend;
use crate::routing::line::Served;

#[derive(Default)]
pub(crate) struct SwitchingView {
    pub(crate) devices: Vec<DeviceView>,
    /// At this gateway, the longest first.
    pub(crate) waits: Vec<WaitView>,
    /// The earliest first.
    pub(crate) timeline: Vec<LifeChange>,
    /// The store is away, so nothing is switched.
    pub(crate) is_frozen: bool,
}

pub(crate) struct DeviceView {
    /// `None` stands for the engines that name no device.
    pub(crate) name: Option<String>,
    pub(crate) size: Option<MemorySize>,
    /// Of its capacity.
    pub(crate) used_share: f64,
    pub(crate) engines: Vec<EngineView>,
}

pub(crate) struct EngineView {
    pub(crate) backend: Arc<Backend>,
    pub(crate) state: &'static str,
    /// It takes memory, or is about to.
    pub(crate) is_active: bool,
    pub(crate) models: Vec<Arc<str>>,
}

pub(crate) struct WaitView {
    pub(crate) model: Arc<str>,
    pub(crate) is_batch: bool,
    pub(crate) requests: usize,
    pub(crate) longest: Millis,
    pub(crate) why: &'static str,
}

impl Switcher<'_> {
    pub(crate) fn switching_view(&self, now: Instant) -> SwitchingView {
        if !self.switchboard.is_used() {
            return SwitchingView::default();
        }
        let state = &mut *self.switchboard.state.lock();
        state.roster.sync(self.fleet, self.settings(), now);
        let roster = &state.roster;
        let engine = |at: usize| {
            let it = &roster.engines[at];
            EngineView {
                backend: it.backend.clone(),
                state: it.state(),
                is_active: it.life.phase != EnginePhase::Resting,
                models: it.pools.iter().map(|pool| pool.name.clone()).collect(),
            }
        };
        let models = self.fleet.upstreams();
        let fixed = |(backend, _): &(Arc<Backend>, u64)| EngineView {
            backend: backend.clone(),
            state: "always up",
            is_active: true,
            models: models
                .listed()
                .filter(|it| it.has(backend))
                .map(|it| it.name.clone())
                .collect(),
        };
        let mut devices = Vec::from_iter(roster.devices.iter().map(|device| {
            let active = device.engines.iter().filter(|&&(at, _)| roster.phase(at).holds());
            let used = active.map(|it| it.1).chain(device.fixed.iter().map(|it| it.1));
            DeviceView {
                name: Some(device.name.clone()),
                size: device.size,
                used_share: used.map(|it| it as f64).fold(0.0, |a, b| a + b)
                    / device.capacity as f64,
                engines: device
                    .fixed
                    .iter()
                    .map(fixed)
                    .chain(device.engines.iter().map(|it| engine(it.0)))
                    .collect(),
            }
        }));
        let placeless = (0..roster.engines.len()).filter(|&at| roster.engines[at].needs.is_empty());
        let engines = Vec::from_iter(placeless.map(engine));
        devices.extend((!engines.is_empty()).then_some(DeviceView {
            name: None,
            size: None,
            used_share: 0.0,
            engines,
        }));
        let mut waits = Vec::<WaitView>::new();
        for want in of_lines(self.queue, self.pricer, now) {
            let (is_batch, longest) = (want.urgency == Urgency::Batch, now - want.since);
            match waits
                .iter_mut()
                .find(|it| (&it.model, it.is_batch) == (&want.pool.name, is_batch))
            {
                Some(wait) => {
                    (wait.requests, wait.longest) =
                        (wait.requests + want.requests, wait.longest.max(longest))
                }
                None => {
                    let why = want.pool.why_asleep(now).unwrap_or("its own engine rests");
                    waits.push(WaitView {
                        model: want.pool.name.clone(),
                        is_batch,
                        requests: want.requests,
                        longest,
                        why,
                    });
                }
            }
        }
        waits.sort_by(|a, b| b.longest.0.total_cmp(&a.longest.0));
        let timeline = roster.timeline.iter().cloned().collect();
        SwitchingView { devices, waits, timeline, is_frozen: roster.is_frozen }
    }

    /// Those that the journal has not had.
    pub(crate) fn take_changes(&self) -> Vec<LifeChange> {
        let roster = &mut self.switchboard.state.lock().roster;
        let first = roster.timeline.len() - std::mem::take(&mut roster.unjournalled);
        roster.timeline.range(first..).filter(|it| !it.text.is_empty()).cloned().collect()
    }

    /// Of the request with this id, if it waits for its model to wake.
    pub(crate) fn wait_of(&self, id: &str, now: Instant) -> Option<WaitView> {
        let mut found = None;
        for priority in [Priority::Interactive, Priority::Batch] {
            for pool in self.queue.pools_waiting_for(None, priority) {
                let Some(why) = pool.why_asleep(now) else { continue };
                pool.line(priority).serve(
                    |_| 0,
                    |waiter, _| {
                        if *waiter.query.request.id != *id {
                            return Served::Skipped;
                        }
                        let (model, is_batch) = (pool.name.clone(), priority == Priority::Batch);
                        found = Some(WaitView {
                            model,
                            is_batch,
                            requests: 1,
                            longest: now - waiter.since,
                            why,
                        });
                        Served::Stop
                    },
                );
            }
        }
        found
    }
}
