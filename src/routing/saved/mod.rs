//! What survives an upgrade or a restart: taking it from a router, and giving it to the next.

mod format;
mod learned;
mod marks;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use parking_lot::Mutex;

pub(crate) use self::format::Saved;
use self::format::{SavedBackend, SavedFacts, SavedModel, SavedSizes};
pub(crate) use self::learned::Learned;
pub(crate) use self::marks::DrainMark;
use crate::config::Settings;
use crate::model::{ByteCount, Instant, Millis};
use crate::routing::cache::{Caches, LastPrompt};
use crate::routing::catalog::membership::Membership;
use crate::routing::catalog::upstreams::UpstreamPools;
use crate::routing::fleet::backend::identity::{self, BackendIdentity};
use crate::routing::fleet::backend::{Backend, Fitness, SwitchTimes};

/// Changes whenever prompts are cut into blocks or hashed differently.
const INDEX_SCHEME: u32 = 2;
/// Schemes from this one on hash plain messages, tools and calls alike. Their other blocks match
/// nothing, and expire.
const OLDEST_USEFUL_SCHEME: u32 = 1;
/// A block's record, little-endian: key (8 bytes), successor (4), forks (4), age in tokens (4).
const RECORD_BYTES: usize = 20;

/// Saved state that waits for its backends and models to appear.
#[derive(Default)]
pub(crate) struct Unclaimed(Mutex<Saved>);

impl Saved {
    pub(in crate::routing) fn taken_from(
        fleet: &Membership,
        caches: &Caches,
        now: Instant,
    ) -> Self {
        let backends = fleet.backends();
        let mut records: HashMap<usize, (&Backend, Vec<u8>)> = backends
            .iter()
            .map(|backend| (backend.cache.number(), (&**backend, Vec::new())))
            .collect();
        caches.index.export(|key, successor, forks, holders| {
            for (number, stamp) in holders {
                let Some((backend, records)) = records.get_mut(&number) else { continue };
                if stamp >= backend.cache.oldest() {
                    let age = backend.cache.now().saturating_sub(stamp) as u32;
                    records.extend(key.to_le_bytes());
                    records.extend([successor, forks, age].map(u32::to_le_bytes).as_flattened());
                }
            }
        });
        let save = |backend: &Arc<Backend>| {
            let records =
                records.get(&backend.cache.number()).map_or(&[][..], |(_, records)| records);
            save_backend(caches, backend, records, now)
        };
        let pools = fleet.upstreams();
        Self {
            marks: Vec::new(),
            index_scheme: INDEX_SCHEME,
            seed: caches.seed.load(Relaxed),
            backends: backends.iter().map(save).collect(),
            models: pools
                .listed()
                .map(|pool| (pool.full_name(), SavedSizes::of(*pool.profile.sizes.lock()).into()))
                .collect(),
        }
    }

    /// These take the place of the marks that it was saved with.
    pub(crate) fn set_marks(&mut self, marks: Vec<DrainMark>) {
        self.backends.iter_mut().for_each(|backend| backend.drained = false);
        self.marks = marks;
    }

    /// Takes its seed, and leaves the rest to be claimed. Returns notices.
    pub(in crate::routing) fn leave_in(
        mut self,
        unclaimed: &Unclaimed,
        caches: &Caches,
    ) -> Vec<String> {
        let mut notices = Vec::new();
        if (OLDEST_USEFUL_SCHEME..=INDEX_SCHEME).contains(&self.index_scheme) {
            caches.seed.store(self.seed, Relaxed);
        } else if !self.backends.is_empty() {
            notices.push(
                "the saved prefix index has another scheme and is dropped; the rest is loaded"
                    .into(),
            );
            for backend in &mut self.backends {
                (backend.blocks, backend.openings) = Default::default();
            }
        }
        *unclaimed.0.lock() = self;
        notices
    }
}

impl Unclaimed {
    pub(crate) fn give_to_backends(
        &self,
        fleet: &Membership,
        caches: &Caches,
        settings: &Settings,
        now: Instant,
    ) {
        let (mut saved, backends) = (self.0.lock(), fleet.backends());
        let identity = |one: &SavedBackend| BackendIdentity {
            id: one.id.clone(),
            address: one.address.clone(),
        };
        let places = identity::pair(
            &Vec::from_iter(saved.backends.iter().map(identity)),
            &Vec::from_iter(backends.iter().map(|backend| BackendIdentity::of(&backend.member()))),
        );
        for (one, place) in std::mem::take(&mut saved.backends).into_iter().zip(places) {
            match place {
                Some(at) => restore_backend(caches, settings, &backends[at], one, now),
                None => saved.backends.push(one),
            }
        }
        DrainMark::give_to_backends(&mut saved.marks, fleet);
    }

    pub(crate) fn give_to_pools(&self, upstreams: &UpstreamPools) {
        let mut saved = self.0.lock();
        if saved.models.is_empty() {
            return;
        }
        for pool in upstreams.listed() {
            if let Some(sizes) =
                saved.models.remove(&pool.full_name()).and_then(|saved| saved.0?.restore())
            {
                *pool.profile.sizes.lock() = sizes;
            }
        }
    }
}

fn save_backend(caches: &Caches, backend: &Backend, records: &[u8], now: Instant) -> SavedBackend {
    let openings = caches.openings.keys_of(backend.cache.number());
    let blocks = BASE64_STANDARD.encode(records);
    let state = backend.lock();
    SavedBackend {
        id: backend.id.to_string(),
        address: BackendIdentity::of(state.member()).address,
        drained: state.drained,
        condition: state.health.condition(now).name().into(),
        reason: state.health.reason(now).into(),
        facts: state.facts().map(|facts| SavedFacts::of(facts)),
        models: state
            .models()
            .map(|(name, model)| (name.to_string(), SavedModel::of(&model.lock()).into()))
            .collect(),
        cache_tokens: backend.cache.size(),
        blocks,
        openings,
        switch_ms: state.spec().on_demand.as_ref().map(|_| {
            let SwitchTimes { from_sleep, from_stop, rest } = state.switch_times;
            [from_sleep, from_stop, rest].map(|time| time.map(|it| it.0))
        }),
    }
}

fn restore_backend(
    caches: &Caches,
    settings: &Settings,
    backend: &Backend,
    saved: SavedBackend,
    now: Instant,
) {
    let cache = &backend.cache;
    let mut state = backend.lock();
    state.drained |= saved.drained;
    if let Some(times) = saved.switch_ms {
        let [from_sleep, from_stop, rest] = times.map(|time| time.map(Millis));
        state.switch_times = SwitchTimes { from_sleep, from_stop, rest }.sound();
    }
    state.health.inherit(condition_named(&saved.condition), saved.reason, now);
    if let (None, Some(facts)) = (state.facts(), saved.facts) {
        state.set_facts(Arc::new(facts.restore()));
    }
    for (name, model) in saved.models.into_iter().filter_map(|(name, it)| Some((name, it.0?))) {
        model.restore(&mut state.model(&name, settings).lock());
    }
    drop(state);
    if saved.cache_tokens > 0 {
        cache.set_size(saved.cache_tokens);
    }
    cache.advance(cache.size() + 1);
    let records = BASE64_STANDARD.decode(saved.blocks).unwrap_or_default();
    for record in records.as_chunks::<RECORD_BYTES>().0 {
        let word = |index: usize| u32::from_le_bytes(record.as_chunks().0[index]);
        let key = u64::from(word(0)) | u64::from(word(1)) << 32;
        caches.index.import(key, word(2), word(3), cache, word(4).into());
    }
    for key in saved.openings {
        caches.openings.record(key, LastPrompt { number: cache.number(), prompt: ByteCount::ZERO });
    }
}

fn condition_named(name: &str) -> Fitness {
    use Fitness::*;
    let all = [Up, Full, Unresponsive, Failing, Misconfigured, Hung, Loading, Dead];
    all.into_iter().find(|condition| condition.name() == name).unwrap_or(Starting)
}
