//! The router's state, and how it takes in what is known about the fleet.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use arc_swap::ArcSwap;
use fastrand::Rng;
use hashlink::LruCache;
use parking_lot::Mutex;

use super::identity::Identity;
use super::learner::Rates;
use super::ledger::Ledger;
use super::models::Models;
use super::paper::fast_share;
use super::prefix::{CacheClock, PrefixIndex};
use super::queue::Queue;
use super::resend::Resends;
use super::*;
use crate::config::Settings;

const RESPONSES_KEPT: usize = 100_000;

pub(crate) struct Router {
    pub(crate) ledger: Ledger,
    pub(super) settings: ArcSwap<Settings>,
    pub(super) policy: Policy,
    pub(super) models: ArcSwap<Models>,
    pub(super) index: PrefixIndex,
    pub(super) queue: Arc<Queue>,
    pub(super) seed: AtomicU64,
    /// The paper's affinity: a prompt's opening to a backend's slot.
    pub(super) openings: Mutex<LruCache<u64, usize>>,
    pub(super) opening_evictions: AtomicU64,
    /// The hash of a stored response's id, to the address hash of the backend that made it.
    pub(super) responses: Mutex<LruCache<u64, u64>>,
    /// Saved state of backends that have not joined yet.
    pub(super) inheritance: Mutex<Option<saved::Inheritance>>,
    backends: ArcSwap<Vec<Arc<Backend>>>,
    /// Held while the fleet changes. The value is past every stamp of a removed backend.
    changing: Mutex<u64>,
    resends: Mutex<Resends>,
    has_suspects: AtomicBool,
}

impl Router {
    /// `seed` keys the prefix hashes.
    pub(crate) fn new(settings: Arc<Settings>, policy: Policy, seed: u64) -> Self {
        Self {
            ledger: Ledger::default(),
            policy,
            models: ArcSwap::default(),
            index: PrefixIndex::new(settings.prefix_index_blocks),
            queue: Arc::default(),
            seed: AtomicU64::new(seed),
            openings: Mutex::new(LruCache::new(settings.affinity_cache_size.max(16))),
            opening_evictions: AtomicU64::default(),
            responses: Mutex::new(LruCache::new(RESPONSES_KEPT)),
            inheritance: Mutex::default(),
            backends: ArcSwap::default(),
            changing: Mutex::default(),
            resends: Mutex::default(),
            has_suspects: AtomicBool::default(),
            settings: ArcSwap::new(settings),
        }
    }

    pub(crate) fn settings(&self) -> Arc<Settings> {
        self.settings.load_full()
    }

    /// Applies all but `backends`, which go through [`Router::set_backends`].
    pub(crate) fn reconfigure(&self, settings: Arc<Settings>) {
        self.index.resize(settings.prefix_index_blocks);
        self.openings.lock().set_capacity(settings.affinity_cache_size.max(16));
        self.settings.store(settings);
    }

    pub(crate) fn seed(&self) -> u64 {
        self.seed.load(Relaxed)
    }

    pub(crate) fn backends(&self) -> Arc<Vec<Arc<Backend>>> {
        self.backends.load_full()
    }

    pub(crate) fn backend(&self, id: &str) -> Option<Arc<Backend>> {
        self.backends.load().iter().find(|backend| &*backend.id == id).cloned()
    }

    /// The models that backends list, by name.
    pub(crate) fn models(&self) -> Vec<Arc<Pool>> {
        self.models.load().listed.values().cloned().collect()
    }

    pub(crate) fn resolve(&self, model: Option<&str>) -> Result<Arc<Pool>, ModelError> {
        self.models.load().resolve(model, &self.settings.load())
    }

    /// The pool for requests that name no model.
    pub(crate) fn everyone(&self) -> Arc<Pool> {
        self.models.load().everyone.clone()
    }

    pub(crate) fn queue_depth(&self) -> usize {
        self.queue.depth()
    }

    /// A backend with the same address keeps its state; a removed one finishes its requests.
    pub(crate) fn set_backends(&self, members: Vec<Member>, now: Ms) {
        let mut retired_clock = self.changing.lock();
        let before = self.backends();
        let places = identity::pair(
            &Vec::from_iter(members.iter().map(Identity::of)),
            &Vec::from_iter(before.iter().map(|backend| Identity::of(&backend.member()))),
        );
        *retired_clock =
            before.iter().map(|backend| backend.cache.now()).fold(*retired_clock, u64::max);
        let taken: std::collections::HashSet<_> =
            before.iter().map(|backend| backend.cache.slot()).collect();
        let mut free_slots = (0..=u16::MAX).filter(|&slot| !taken.contains(&usize::from(slot)));
        let mut backends = Vec::new();
        for (member, place) in members.into_iter().zip(places) {
            if let Some(old) = place.map(|at| &before[at]) {
                let backend = if *old.id == member.spec.id {
                    old.clone()
                } else {
                    Arc::new(old.renamed(&member.spec.id))
                };
                let mut state = backend.state.lock();
                if state.spec().free_vram_mb != member.spec.free_vram_mb {
                    state.free_vram_mb = member.spec.free_vram_mb;
                }
                let found = state.facts.as_ref().map(|facts| facts.engine);
                state.engine = member.spec.engine.or(found).unwrap_or_default();
                state.member = Arc::new(member);
                drop(state);
                backends.push(backend);
            } else if let Some(slot) = free_slots.next() {
                backends
                    .push(Arc::new(Backend::new(member, CacheClock::new(slot, *retired_clock))));
            }
        }
        self.backends.store(Arc::new(backends));
        self.inherit_backends(now);
        self.rebuild_models();
        self.assume_rates();
    }

    pub(super) fn rebuild_models(&self) {
        self.models
            .store(Arc::new(self.models.load().rebuilt(&self.backends(), &self.settings.load())));
        self.inherit_sizes();
    }

    pub(crate) fn report_probe(&self, backend: &Backend, probe: Probe, now: Ms) {
        if matches!(probe, Probe::Down(_) | Probe::Loading) {
            self.note_death(backend, now);
        }
        if backend.state.lock().health.probed(probe, now) {
            backend.cache.forget_all();
        }
    }

    pub(crate) fn report_facts(&self, backend: &Backend, facts: Facts) {
        let _changing = self.changing.lock();
        let mut state = backend.state.lock();
        // A request marks its model as loaded, so an unchanged "not loaded" can still be news.
        let unloaded = |model: &ModelFacts| model.loaded == Some(false);
        if state.facts.as_deref() == Some(&facts) && !facts.models.iter().flatten().any(unloaded) {
            return;
        }
        state.engine = state.spec().engine.unwrap_or(facts.engine);
        state.facts = Some(Arc::new(facts));
        drop(state);
        self.rebuild_models();
        self.assume_rates();
    }

    pub(crate) fn report_gauges(&self, backend: &Backend, gauges: Gauges, now: Ms) {
        let mut state = backend.state.lock();
        if state.scraped(gauges, now) {
            backend.cache.forget_all();
        }
        if let Some(tokens) = state.kv_capacity {
            backend.cache.set_capacity(tokens as u64);
        }
    }

    /// Returns whether there is such a backend, as do the next two.
    pub(crate) fn set_drained(&self, id: &str, drained: bool) -> bool {
        self.backend(id).map(|backend| backend.state.lock().drained = drained).is_some()
    }

    /// Requests that the process being replaced still has there.
    pub(crate) fn set_foreign_load(&self, id: &str, requests: usize) -> bool {
        self.backend(id).map(|backend| backend.state.lock().foreign = requests).is_some()
    }

    pub(crate) fn set_free_vram(&self, id: &str, megabytes: f64) -> bool {
        self.backend(id).map(|backend| backend.state.lock().free_vram_mb = megabytes).is_some()
    }

    /// Clears counters, histories, affinity and failure streaks. Learned rates stay.
    pub(crate) fn reset_stats(&self) {
        self.ledger.reset();
        self.index.clear();
        self.openings.lock().clear();
        self.opening_evictions.store(0, Relaxed);
        self.backends().iter().for_each(|backend| backend.state.lock().health.failure_streak = 0);
    }

    /// Call about ten times a second.
    pub(crate) fn tick(&self, now: Ms, rng: &mut Rng) {
        self.backends().iter().for_each(|backend| backend.state.lock().watch(now));
        let settings = self.settings.load();
        self.models.load().pools().for_each(|pool| pool.window.lock().age(&settings, now));
        self.assume_rates();
        let mut resends = self.resends.lock();
        self.has_suspects.store(resends.age(now), Relaxed);
        drop(resends);
        self.expire(now);
        self.pump(now, rng);
    }

    /// A backend with no samples takes the median rates of the others, scaled by its weight.
    fn assume_rates(&self) {
        let share = fast_share(&self.settings.load());
        let scaled = |rates: Rates, by: f64| Rates {
            prefill: rates.prefill * by,
            decode: rates.decode * by,
            ..rates
        };
        for pool in self.models.load().pools() {
            let seating = pool.seating.load();
            let (mut heard, mut unheard) = (Vec::new(), Vec::new());
            for seat in &seating.seats {
                let state = seat.backend.state.lock();
                let (learner, weight) =
                    (&state.lanes[seat.lane].learner, f64::from(state.spec().weight.max(1)));
                match learner.samples {
                    0 => unheard.push((seat, weight)),
                    _ => heard.push(scaled(learner.rates(share), weight)),
                }
            }
            pool.measured.store(!heard.is_empty(), Relaxed);
            let typical = Rates::median(&heard).unwrap_or(Rates::PRIOR);
            for (seat, weight) in unheard {
                seat.backend.state.lock().lanes[seat.lane]
                    .learner
                    .assume(scaled(typical, 1.0 / weight));
            }
        }
    }

    pub(crate) fn remember_response(&self, id: &str, backend: &Backend) {
        self.responses
            .lock()
            .insert(xxhash_rust::xxh3::xxh3_64(id.as_bytes()), backend.address_hash);
    }

    /// The backend that made a stored response, if it is still in the fleet.
    pub(crate) fn maker_of_response(&self, id: &str) -> Option<Arc<Backend>> {
        let maker = *self.responses.lock().get(&xxhash_rust::xxh3::xxh3_64(id.as_bytes()))?;
        self.backends.load().iter().find(|backend| backend.address_hash == maker).cloned()
    }

    /// Spends one re-send of the fleet's budget.
    pub(crate) fn may_resend(&self, now: Ms) -> bool {
        self.resends.lock().spend(self.ledger.counters.affinity_decisions.load(Relaxed), now)
    }

    /// An attempt with this body failed after the backend had taken it.
    pub(crate) fn note_failed_body(&self, body: u64, backend: &Backend, now: Ms) {
        let already_dead = backend.condition(now) >= health::Condition::Loading;
        let mut resends = self.resends.lock();
        resends.body_failed(body, backend.cache.slot(), now);
        if already_dead {
            resends.backend_died(backend.cache.slot(), now);
        }
        self.has_suspects.store(true, Relaxed);
    }

    pub(crate) fn note_served_body(&self, body: u64) {
        self.resends.lock().body_succeeded(body);
    }

    pub(super) fn note_death(&self, backend: &Backend, now: Ms) {
        self.resends.lock().backend_died(backend.cache.slot(), now);
    }

    /// Whether any body is under suspicion, so that hashing one is worth it.
    pub(crate) fn has_suspect_bodies(&self) -> bool {
        self.has_suspects.load(Relaxed)
    }

    /// Whether this body was in flight at two engines' deaths.
    pub(crate) fn is_poison(&self, body: u64, now: Ms) -> bool {
        self.resends.lock().is_poison(body, now)
    }
}
