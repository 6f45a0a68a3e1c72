//! The router: the state that decisions read, and lookups in it. The modules here are the
//! operations that need several parts of that state.

mod assigning;
pub(super) mod dispatch;
pub(super) mod explain;
mod reports;
mod saving;
mod switches;
mod turns;
pub(super) mod visits;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arc_swap::ArcSwap;

use crate::config::{Alias, Priority, Settings};
use crate::model::Instant;
use crate::routing::cache::{Caches, TableUse};
use crate::routing::catalog::membership::Membership;
use crate::routing::catalog::models::ModelError;
use crate::routing::catalog::undescribed::Undescribed;
use crate::routing::faults::{Killers, RetryBudget};
use crate::routing::fleet::backend::{Backend, is_part_of};
use crate::routing::held::HeldView;
use crate::routing::history::History;
use crate::routing::line::Wait;
use crate::routing::outbox::Outbox;
use crate::routing::pool::Pool;
use crate::routing::pricer::Pricer;
use crate::routing::pricing::policy::Policy;
use crate::routing::pricing::strategy::Ranking;
use crate::routing::queue::Queue;
use crate::routing::saved::Unclaimed;
use crate::routing::switching::Switchboard;

pub(crate) struct Router {
    pub(crate) history: History,
    pub(crate) retry_budget: RetryBudget,
    pub(crate) killers: Killers,
    pub(crate) outbox: Outbox,
    pub(super) fleet: Membership,
    pub(super) caches: Caches,
    /// Saved state that waits for its backends and models to appear.
    unclaimed: Unclaimed,
    settings: ArcSwap<Settings>,
    policy: Policy,
    pub(super) queue: Queue,
    pub(super) switchboard: Switchboard,
}

impl Router {
    pub(crate) fn new(settings: Arc<Settings>, policy: Policy, seed: u64) -> Self {
        Self {
            history: History::default(),
            retry_budget: RetryBudget::default(),
            killers: Killers::default(),
            outbox: Outbox::default(),
            fleet: Membership::default(),
            caches: Caches::new(&settings, seed),
            unclaimed: Unclaimed::default(),
            settings: ArcSwap::new(settings),
            policy,
            queue: Queue::default(),
            switchboard: Switchboard::default(),
        }
    }

    /// `host` differs between hosts, and keeps their loopback backends apart in the store.
    pub(crate) fn on_host(mut self, host: u64) -> Self {
        self.fleet.own_host = host;
        self
    }

    pub(crate) fn settings(&self) -> Arc<Settings> {
        self.settings.load_full()
    }

    /// Applies all but `backends`, which go through [`Router::set_backends`].
    pub(crate) fn reconfigure(&self, settings: Arc<Settings>) {
        self.caches.resize(&settings);
        self.settings.store(settings);
        self.switchboard.ring();
    }

    pub(crate) fn seed(&self) -> u64 {
        self.caches.seed.load(Relaxed)
    }

    /// Takes the seed that the other gateways use. What was hashed with another is of no use.
    pub(crate) fn adopt_seed(&self, seed: u64) {
        if self.caches.seed.swap(seed, Relaxed) != seed {
            self.caches.clear();
        }
    }

    pub(crate) fn backends(&self) -> Arc<Vec<Arc<Backend>>> {
        self.fleet.backends()
    }

    pub(crate) fn backend(&self, id: &str) -> Option<Arc<Backend>> {
        self.backends().iter().find(|backend| &*backend.id == id).cloned()
    }

    /// Returns whether there is such a backend.
    pub(crate) fn set_drained(&self, id: &str, drained: bool) -> bool {
        let backends = self.backends();
        let called = backends.iter().filter(|backend| backend.is_called(id));
        called.map(|backend| backend.set_drained(drained)).count() > 0
    }

    /// The models that backends list or are expected to list again, in all upstreams.
    pub(crate) fn models(&self) -> Vec<Arc<Pool>> {
        self.fleet.upstreams().listed().cloned().collect()
    }

    /// The same in the upstream that `settings` are for, to which all that takes them keeps.
    pub(crate) fn models_of(&self, settings: &Settings) -> Vec<Arc<Pool>> {
        self.fleet.upstreams().of_pool(settings).listed.values().cloned().collect()
    }

    pub(crate) fn backends_of(&self, settings: &Settings) -> Vec<Arc<Backend>> {
        self.everyone(settings).replicas.load().all.iter().map(|it| it.backend.clone()).collect()
    }

    pub(crate) fn undescribed(&self, settings: &Settings) -> Undescribed {
        self.fleet.upstreams().of_pool(settings).undescribed.clone()
    }

    pub(crate) fn resolve(
        &self,
        model: Option<&str>,
        settings: &Settings,
    ) -> Result<Arc<Pool>, ModelError> {
        self.fleet.upstreams().of_pool(settings).resolve(model, settings)
    }

    /// As [`Self::resolve`], without the cost of saying why there is none.
    pub(crate) fn find(&self, model: Option<&str>, settings: &Settings) -> Option<Arc<Pool>> {
        self.fleet.upstreams().of_pool(settings).pool_for(model, settings).cloned()
    }

    /// The alias that a request for `model` goes by.
    pub(crate) fn alias<'a>(
        &self,
        model: Option<&str>,
        settings: &'a Settings,
    ) -> Option<&'a Arc<Alias>> {
        self.fleet.upstreams().of_pool(settings).alias(model, settings)
    }

    /// The name of the model that is asked for, after the default and the aliases.
    pub(crate) fn unaliased<'a>(
        &self,
        model: Option<&'a str>,
        settings: &'a Settings,
    ) -> Option<&'a str> {
        self.fleet.upstreams().of_pool(settings).unaliased(model, settings)
    }

    /// The aliases whose model no backend serves, once all have listed theirs.
    pub(crate) fn aliases_to_nothing<'a>(&self, settings: &'a Settings) -> Vec<&'a Arc<Alias>> {
        self.fleet.upstreams().of_pool(settings).aliases_to_nothing(settings)
    }

    /// For each of [`Self::models`], the backends that may get its requests.
    pub(crate) fn backends_by_model(&self, now: Instant) -> Vec<(Arc<Pool>, usize)> {
        let count = |pool: &Pool| {
            let replicas = pool.replicas.load();
            replicas.all.iter().filter(|it| it.is_serving(now)).count()
        };
        self.models().iter().map(|pool| (pool.clone(), count(pool))).collect()
    }

    /// For each model, in servers like those that it has now.
    pub(crate) fn engines_needed(&self, now: Instant) -> Vec<(Arc<Pool>, f64)> {
        let settings = self.settings();
        let needed =
            |pool: &Pool| if pool.is_used() { pool.engines_needed(&settings, now) } else { 0.0 };
        // With no engine to measure by, zero would tell an autoscaler that there is no demand.
        let pools = self.models().into_iter().filter(|pool| !pool.is_empty());
        pools.map(|pool| (pool.clone(), needed(&pool))).collect()
    }

    /// The pool for requests that name no model.
    pub(crate) fn everyone(&self, settings: &Settings) -> Arc<Pool> {
        self.fleet.upstreams().of_pool(settings).everyone.clone()
    }

    /// Those that this process has on backends.
    pub(crate) fn own_requests(&self) -> usize {
        self.backends().iter().map(|backend| backend.lock().load.requests()).sum()
    }

    /// What would have no backend of the operator's own without the one called `id`: models, or pools.
    pub(crate) fn served_only_by(&self, id: &str, now: Instant) -> Vec<String> {
        let needs_it = |pool: &Pool| {
            let replicas = pool.replicas();
            let serving = || replicas.iter().filter(|it| it.is_serving(now)).map(|it| &it.backend);
            serving().any(|it| is_part_of(&it.id, id))
                && serving().all(|it| is_part_of(&it.id, id) || it.member().spec.is_marked_paid())
        };
        let settings = self.settings();
        let bare = settings
            .pools()
            .iter()
            .filter(|it| self.models_of(it).is_empty() && needs_it(&self.everyone(it)));
        let models = self.models();
        let models = models.iter().filter(|it| needs_it(it)).map(|it| it.full_name().to_string());
        models.chain(bare.map(|it| format!("the pool {}", it.upstream.name))).collect()
    }

    pub(crate) fn queue_depth(&self) -> usize {
        self.queue.depth(Wait::ForRoom)
    }

    /// The turns that wait for memory.
    pub(crate) fn held(&self) -> usize {
        self.queue.depth(Wait::ForMemory)
    }

    /// The one that has waited longest comes first.
    pub(crate) fn held_turns(&self, now: Instant) -> Vec<HeldView> {
        let models = self.fleet.upstreams();
        let pools = models.pools().filter(|pool| pool.has_waiters());
        let mut held = Vec::from_iter(pools.flat_map(|pool| pool.held_turns(now)));
        held.sort_by(|a, b| b.waited.0.total_cmp(&a.waited.0));
        held
    }

    pub(crate) fn queue_depth_of(&self, priority: Priority) -> usize {
        self.queue.depth_of(priority, Wait::ForRoom)
    }

    pub(super) fn pricer(&self) -> Pricer<'_> {
        Pricer { caches: &self.caches, policy: &self.policy }
    }

    /// The table that the active strategy uses.
    pub(crate) fn affinity(&self) -> TableUse {
        let settings = self.settings();
        self.caches.usage(self.pricer().ranking(&settings).affinity(), &settings)
    }

    /// Clears counters, histories, affinity and failure streaks. Learned rates stay.
    pub(crate) fn reset_stats(&self) {
        self.history.reset();
        self.caches.clear();
        self.backends().iter().for_each(|backend| backend.lock().health.forget_failures());
    }
}
