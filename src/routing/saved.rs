//! What survives an upgrade or a restart. Later releases must keep reading it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

use super::health::Condition;
use super::identity::{self, Identity};
use super::learner::{Learner, Mean};
use super::models::Sizes;
use super::paper::Predictors;
use super::{Backend, Facts, Ms, Router};

/// Changes whenever prompts are cut into blocks or hashed differently.
const INDEX_SCHEME: u32 = 1;
/// Little-endian: key (8 bytes), successor (4), forks (4), age in tokens (4).
const RECORD_BYTES: usize = 20;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Saved {
    index_scheme: u32,
    seed: u64,
    backends: Vec<SavedBackend>,
    models: BTreeMap<String, Sizes>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct SavedBackend {
    id: String,
    address: String,
    drained: bool,
    condition: String,
    reason: String,
    facts: Option<Facts>,
    models: BTreeMap<String, SavedLane>,
    cache_tokens: u64,
    /// Base64 of its blocks' records.
    blocks: String,
    openings: Vec<u64>,
    responses: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
struct SavedLane {
    learner: Learner,
    paper: Predictors,
    cold_load: Mean,
    parallel: usize,
}

/// Saved state that waits for its backends and models to appear.
pub(super) type Inheritance = Saved;

impl Router {
    pub(crate) fn save(&self, now: Ms) -> Saved {
        let backends = self.backends();
        let mut blocks: HashMap<usize, (&Backend, Vec<u8>)> = backends
            .iter()
            .map(|backend| (backend.cache.slot(), (&**backend, Vec::new())))
            .collect();
        self.index.export(|key, successor, forks, holders| {
            for (slot, stamp) in holders {
                let Some((backend, records)) = blocks.get_mut(&slot) else { continue };
                if stamp >= backend.cache.oldest() {
                    let age = backend.cache.now().saturating_sub(stamp) as u32;
                    records.extend(key.to_le_bytes());
                    records.extend([successor, forks, age].map(u32::to_le_bytes).as_flattened());
                }
            }
        });
        let records = |backend: &Backend| {
            blocks.get(&backend.cache.slot()).map_or(&[][..], |(_, records)| records)
        };
        let models = self.models.load();
        Saved {
            index_scheme: INDEX_SCHEME,
            seed: self.seed(),
            backends: backends
                .iter()
                .map(|backend| self.save_backend(backend, records(backend), now))
                .collect(),
            models: models
                .listed
                .iter()
                .map(|(name, pool)| (name.clone(), *pool.sizes.lock()))
                .collect(),
        }
    }

    fn save_backend(&self, backend: &Backend, records: &[u8], now: Ms) -> SavedBackend {
        let slot = backend.cache.slot();
        let openings = self
            .openings
            .lock()
            .iter()
            .filter(|(_, owner)| **owner == slot)
            .map(|(&key, _)| key)
            .collect();
        let responses = self
            .responses
            .lock()
            .iter()
            .filter(|(_, maker)| **maker == backend.address_hash)
            .map(|(&key, _)| key)
            .collect();
        let blocks = BASE64_STANDARD.encode(records);
        let state = backend.state.lock();
        let lanes = state.lanes.iter().map(|lane| {
            let (learner, paper) = (lane.learner.clone(), lane.paper.clone());
            (
                lane.model.to_string(),
                SavedLane { learner, paper, cold_load: lane.cold_load, parallel: lane.parallel },
            )
        });
        SavedBackend {
            id: backend.id.to_string(),
            address: Identity::of(&state.member).address,
            drained: state.drained,
            condition: state.health.condition(now).name().into(),
            reason: state.health.reason(now).into(),
            facts: state.facts.as_deref().cloned(),
            models: lanes.collect(),
            cache_tokens: backend.cache.size(),
            blocks,
            openings,
            responses,
        }
    }

    /// Call before any request, and before or after the backends are set. Returns notices.
    pub(crate) fn restore(&self, mut saved: Saved, now: Ms) -> Vec<String> {
        let mut notices = Vec::new();
        if saved.index_scheme == INDEX_SCHEME {
            self.seed.store(saved.seed, Relaxed);
        } else {
            notices.push(
                "the saved prefix index has another scheme and is dropped; the rest is loaded"
                    .into(),
            );
            for backend in &mut saved.backends {
                (backend.blocks, backend.openings) = Default::default();
            }
        }
        *self.inheritance.lock() = Some(saved);
        self.set_backends(
            self.backends().iter().map(|backend| (*backend.member()).clone()).collect(),
            now,
        );
        notices
    }

    pub(super) fn inherit_backends(&self, now: Ms) {
        let Some(saved) = &mut *self.inheritance.lock() else { return };
        let backends = self.backends();
        let known = |saved: &SavedBackend| Identity {
            id: saved.id.clone(),
            address: saved.address.clone(),
        };
        let places = identity::pair(
            &Vec::from_iter(saved.backends.iter().map(known)),
            &Vec::from_iter(backends.iter().map(|backend| Identity::of(&backend.member()))),
        );
        for (one, place) in std::mem::take(&mut saved.backends).into_iter().zip(places) {
            match place {
                Some(at) => self.inherit(&backends[at], one, now),
                None => saved.backends.push(one),
            }
        }
    }

    pub(super) fn inherit_sizes(&self) {
        let Some(saved) = &mut *self.inheritance.lock() else { return };
        for (name, pool) in &self.models.load().listed {
            if let Some(sizes) = saved.models.remove(name).filter(Sizes::is_sane) {
                *pool.sizes.lock() = sizes;
            }
        }
    }

    fn inherit(&self, backend: &Backend, saved: SavedBackend, now: Ms) {
        let settings = self.settings.load();
        let mut state = backend.state.lock();
        state.drained = saved.drained;
        state.health.inherit(condition_named(&saved.condition), saved.reason, now);
        if let (None, Some(facts)) = (&state.facts, saved.facts) {
            state.engine = state.spec().engine.unwrap_or(facts.engine);
            state.facts = Some(Arc::new(facts));
        }
        for (model, saved) in saved.models {
            let lane = state.lane_of(&model, &settings);
            let lane = &mut state.lanes[lane];
            (lane.learner, lane.paper) = (saved.learner.bounded(), saved.paper);
            lane.cold_load =
                Mean { value: saved.cold_load.value.clamp(0.0, 1e7), ..saved.cold_load };
            lane.parallel = saved.parallel.clamp(1, 1 << 16);
        }
        drop(state);
        if saved.cache_tokens > 0 {
            backend.cache.set_size(saved.cache_tokens);
        }
        backend.cache.advance(backend.cache.size() + 1);
        let records = BASE64_STANDARD.decode(saved.blocks).unwrap_or_default();
        for record in records.as_chunks::<RECORD_BYTES>().0 {
            let word = |at: usize| {
                u32::from_le_bytes([record[at], record[at + 1], record[at + 2], record[at + 3]])
            };
            let key = u64::from(word(0)) | u64::from(word(4)) << 32;
            self.index.import(key, word(8), word(12), &backend.cache, word(16).into());
        }
        self.openings
            .lock()
            .extend(saved.openings.into_iter().map(|key| (key, backend.cache.slot())));
        self.responses
            .lock()
            .extend(saved.responses.into_iter().map(|key| (key, backend.address_hash)));
    }
}

fn condition_named(name: &str) -> Condition {
    use Condition::*;
    let all = [Up, Full, Unresponsive, Failing, Misconfigured, Hung, Loading, Dead];
    all.into_iter().find(|condition| condition.name() == name).unwrap_or(Starting)
}
