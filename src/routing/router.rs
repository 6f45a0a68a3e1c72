//! The router: the state that decisions read, and the carrying out of what they decide.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use arc_swap::ArcSwap;
use fastrand::Rng;

use super::cache::{Caches, TableUse};
use super::faults::{Killers, RetryBudget};
use super::history::History;
use super::peers::Outbox;
use crate::routing::fleet::membership::{Change, Membership};
use crate::routing::learning::assignment::Order;
use crate::routing::learning::saved::Unclaimed;
use crate::routing::pool::Replicas;
use crate::routing::pricing::decide::{Standing, decide};
use crate::routing::pricing::estimate::{Ahead, Question};

use super::pricing::holding::Hold;
use super::queue::line::Wait;
use super::*;
use crate::config::{Alias, Priority, Settings, untagged};
use crate::engines::{Facts, Gauges, Probe};
use crate::model::{Instant, Millis, Work};
use crate::routing::pricing::strategy::{self, Customised, Ranking, Reason};
use crate::routing::queue::waiting::Queue;

pub(crate) struct Router {
    pub(crate) history: History,

    pub(crate) retry_budget: RetryBudget,
    pub(crate) killers: Killers,
    pub(crate) outbox: Outbox,
    pub(super) fleet: Membership,
    pub(super) caches: Caches,
    /// Saved state that waits for its backends and models to appear.
    pub(super) unclaimed: Unclaimed,
    /// Keys the prefix hashes.
    pub(super) seed: AtomicU64,
    /// In tokens. A shorter prompt is no long conversation's, and none is while no cache's size is known.
    pub(super) shortest_followed: AtomicU64,
    settings: ArcSwap<Settings>,
    policy: Policy,
    pub(super) queue: Queue,
}

/// What came of one decision.
pub(super) enum Decided {
    Assigned(Box<Assignment>),
    Refused(Refusal),
    Held(Hold),
    /// `awaited` is the key of the backend that it would choose.
    MustWait {
        whole_pool_is_full: bool,
        awaited: Option<u64>,
        predicted: Millis,
    },
}

/// Settings and lookups.
impl Router {
    pub(crate) fn new(settings: Arc<Settings>, policy: Policy, seed: u64) -> Self {
        Self {
            history: History::default(),

            retry_budget: RetryBudget::default(),
            killers: Killers::default(),
            shortest_followed: AtomicU64::new(u64::MAX),
            outbox: Outbox::default(),
            fleet: Membership::default(),
            caches: Caches::new(&settings),
            unclaimed: Unclaimed::default(),
            seed: AtomicU64::new(seed),
            settings: ArcSwap::new(settings),
            policy,
            queue: Queue::default(),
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
    }

    pub(crate) fn seed(&self) -> u64 {
        self.seed.load(Relaxed)
    }

    /// Takes the seed that the other gateways use. What was hashed with another is of no use.
    pub(crate) fn adopt_seed(&self, seed: u64) {
        if self.seed.swap(seed, Relaxed) != seed {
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

    /// The models that backends list or are expected to list again, by name.
    pub(crate) fn models(&self) -> Vec<Arc<Pool>> {
        self.fleet.models().listed.values().cloned().collect()
    }

    pub(crate) fn resolve(
        &self,
        model: Option<&str>,
        settings: &Settings,
    ) -> Result<Arc<Pool>, ModelError> {
        self.fleet.models().resolve(model, settings)
    }

    /// As [`Self::resolve`], without the cost of saying why there is none.
    pub(crate) fn find(&self, model: Option<&str>, settings: &Settings) -> Option<Arc<Pool>> {
        self.fleet.models().pool_for(model, settings).cloned()
    }

    /// The alias that a request for `model` goes by.
    pub(crate) fn alias<'a>(
        &self,
        model: Option<&str>,
        settings: &'a Settings,
    ) -> Option<&'a Arc<Alias>> {
        self.fleet.models().alias(model, settings)
    }

    /// The name of the model that is asked for, after the default and the aliases.
    pub(crate) fn unaliased<'a>(
        &self,
        model: Option<&'a str>,
        settings: &'a Settings,
    ) -> Option<&'a str> {
        self.fleet.models().unaliased(model, settings)
    }

    /// The aliases whose model no backend serves, once all have listed theirs.
    pub(crate) fn aliases_to_nothing<'a>(&self, settings: &'a Settings) -> Vec<&'a Arc<Alias>> {
        self.fleet.models().aliases_to_nothing(settings)
    }

    /// For each of [`Self::models`], the backends that may get its requests.
    pub(crate) fn backends_by_model(&self, now: Instant) -> Vec<(Arc<str>, usize)> {
        let count = |pool: &Pool| {
            pool.replicas.load().all.iter().filter(|it| it.backend.can_serve(now)).count()
        };
        self.models().iter().map(|pool| (pool.name.clone(), count(pool))).collect()
    }

    pub(crate) fn is_listed(&self, pool: &Arc<Pool>) -> bool {
        self.fleet.models().is_listed(pool)
    }

    /// The pool for requests that name no model.
    pub(crate) fn everyone(&self) -> Arc<Pool> {
        self.fleet.models().everyone.clone()
    }

    /// Those that this process has on backends.
    pub(crate) fn own_requests(&self) -> usize {
        self.backends().iter().map(|backend| backend.lock().load.requests()).sum()
    }

    pub(crate) fn is_in_flight(&self, request_id: &str) -> bool {
        let has_it =
            |it: &Arc<Backend>| it.lock().load.iter().any(|one| *one.request.id == *request_id);
        self.backends().iter().any(has_it)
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
        let models = self.fleet.models();
        let pools = models.pools().filter(|pool| pool.has_waiters());
        let mut held = Vec::from_iter(pools.flat_map(|pool| pool.held_turns(now)));
        held.sort_by(|a, b| b.waited.0.total_cmp(&a.waited.0));
        held
    }

    pub(crate) fn queue_depth_of(&self, priority: Priority) -> usize {
        self.queue.depth_of(priority, Wait::ForRoom)
    }

    /// The table that the active strategy uses.
    pub(crate) fn affinity(&self) -> TableUse {
        let settings = self.settings();
        self.caches.usage(self.ranking(&settings).affinity(), &settings)
    }

    /// Clears counters, histories, affinity and failure streaks. Learned rates stay.
    pub(crate) fn reset_stats(&self) {
        self.history.reset();
        self.caches.clear();
        self.backends().iter().for_each(|backend| backend.lock().health.forget_failures());
    }
}

/// What is found out about the fleet.
impl Router {
    pub(crate) fn set_backends(&self, members: Vec<Member>, now: Instant) {
        self.swap_backends(members, Vec::new(), now);
    }

    /// The newcomers join with what is known of them, so that no request finds its model between
    /// the backend that has left and the one that replaces it.
    pub(crate) fn swap_backends(&self, members: Vec<Member>, looks: Vec<FirstLook>, now: Instant) {
        self.fleet.set_time(now);
        let mut change = self.fleet.change();
        change.set_backends(members);
        self.unclaimed.give_to_backends(self, now);
        for FirstLook { id, facts, probe } in looks {
            let Some(backend) = self.backend(&id) else { continue };
            facts.into_iter().for_each(|facts| backend.lock().set_facts(facts));
            probe.into_iter().for_each(|probe| self.report_probe(&backend, probe, now));
        }
        self.rebuild_pools(&mut change);
    }

    pub(crate) fn report_probe(&self, backend: &Backend, probe: Probe, now: Instant) {
        match probe {
            Probe::Down(_) | Probe::Loading => self.killers.backend_died(backend.slot(), now),
            Probe::Up => self.killers.backend_is_up(backend.slot()),
            Probe::Slow | Probe::Misconfigured(_) => {}
        }
        let has_restarted = backend.lock().health.probed(probe, now);
        if has_restarted {
            backend.lock().forget_needs();
            backend.cache.forget_all();
        }
    }

    /// A request could not connect.
    pub(crate) fn report_unreachable(&self, backend: &Backend, cause: &str, now: Instant) {
        self.killers.backend_died(backend.slot(), now);
        let mut state = backend.lock();
        if state.spec().max_fails > 0 {
            state.health.unreachable(cause);
        }
    }

    pub(crate) fn report_facts(&self, backend: &Backend, facts: Facts) {
        let mut change = self.fleet.change();
        if backend.facts().is_some_and(|before| !facts.is_news_after(&before)) {
            let unloaded =
                facts.models.iter().flatten().filter(|model| model.loaded == Some(false));
            let mut state = backend.lock();
            return unloaded.for_each(|model| state.mark_unloaded(untagged(&model.name)));
        }
        backend.lock().set_facts(Arc::new(facts));
        self.rebuild_pools(&mut change);
    }

    pub(crate) fn report_gauges(&self, backend: &Backend, gauges: Gauges, now: Instant) {
        let mut state = backend.lock();
        if state.scraped(gauges, now) {
            state.forget_needs();
            backend.cache.forget_all();
        }
        drop(state);
        backend.cache.read_gauges(&gauges);
    }

    /// Call about ten times a second.
    pub(crate) fn tick(&self, now: Instant, rng: &mut Rng) {
        self.fleet.set_time(now);
        if self.fleet.models().review_at.is_some_and(|at| at <= now) {
            self.rebuild_pools(&mut self.fleet.change());
        }
        let backends = self.backends();
        let progress = backends.iter().map(|backend| backend.lock().health.progress_at());
        let progress_at = progress.fold(Instant::LONG_AGO, Instant::max);
        backends.iter().for_each(|backend| backend.lock().tick(progress_at, now));
        let settings = self.settings();
        for pool in self.fleet.models().pools().filter(|pool| pool.is_used()) {
            pool.latencies.lock().tick(&settings, now);
            pool.assume_rates(&settings);
            if self.queue_depth() + self.held() == 0 && pool.peer_lines.is_empty() {
                pool.shares.load().forget();
            }
        }
        self.killers.tick(now);
        self.tick_caches(&settings, now);
        self.serve_waiters(None, now, rng);
    }

    fn rebuild_pools(&self, change: &mut Change<'_>) {
        change.rebuild_pools(&self.settings());
        self.unclaimed.give_to_pools(&self.fleet.models());
    }
}

/// Decisions.
impl Router {
    /// Frees the place of an attempt that gave no whole reply.
    pub(crate) fn drop_attempt(&self, assignment: Assignment, why: Dropped, now: Instant) {
        assignment.abandon(why, &self.caches, now);
    }

    pub(super) fn decide_and_commit(
        &self,
        inquiry: &Inquiry,
        standing: Standing,
        ahead: &Ahead,
        now: Instant,
        rng: &mut Rng,
    ) -> Decided {
        let (replicas, ranking) = (inquiry.pool.replicas.load(), self.ranking(&inquiry.settings));
        let question = self.question(inquiry, &replicas, ahead, now);
        let decision = decide(&question, &ranking, standing, rng);
        if decision.waits_for_successor(&question, standing) {
            return Decided::MustWait {
                whole_pool_is_full: false,
                awaited: None,
                predicted: Millis::ZERO,
            };
        }
        if let Some(hold) = decision.hold {
            return Decided::Held(hold);
        }
        self.history.count_decision(&decision, standing, inquiry.tried.is_retry);
        if let Some(refusal) = decision.refusal {
            if matches!(refusal, Refusal::Shed { .. }) {
                inquiry.pool.latencies.lock().last_shed_at = Some(now);
            }
            return Decided::Refused(refusal);
        }
        if let Some(choice) = decision.choice
            && !matches!(choice.reason, Reason::AllFull | Reason::Trial)
        {
            ranking.chosen(&question, &decision.options, choice);
        }
        let assigned = decision.winner().and_then(|(winner, reason)| {
            let queued =
                if let Standing::Waiting(waited) = standing { waited } else { Millis::ZERO };
            let uses_slopes = ranking.uses_slopes();
            let has_alternative = decision.has_healthy_option() || inquiry.tried.has_fallback;
            let order = Order {
                inquiry,
                question: &question,
                winner,
                reason,
                has_alternative,
                queued,
                is_from_line: matches!(standing, Standing::Waiting(_)),
                batch_waits: self.queue_depth_of(Priority::Batch) > 0,
                uses_slopes,
            };
            let mut assignment = Assignment::start(&order)?;
            self.history.flow.attempts.fetch_add(1, Relaxed);
            if inquiry.request.work != Work::Opaque {
                let expected =
                    self.note_in_cache(&question, winner, question.prompt - winner.cached);
                assignment.expect(expected);
                inquiry.pool.demand.lock().note_size(&question, winner);
                self.outbox.sent(&order, &assignment);
                let name = if ranking.replaces_ranking() {
                    "custom"
                } else {
                    inquiry.settings.strategy.name()
                };
                let (options, choice) = (&decision.options, (winner, reason));
                assignment.backend.decision =
                    Some(self.history.record_dispatch(&question, options, choice, name));
            }
            Some(Decided::Assigned(assignment))
        });
        assigned.unwrap_or_else(|| Decided::MustWait {
            whole_pool_is_full: decision.whole_pool_is_full(),
            awaited: decision.choice.map(|it| decision.options[it.option].replica.backend.key()),
            predicted: decision.earliest_first_token(),
        })
    }

    pub(super) fn ranking(&self, settings: &Settings) -> Customised<'_> {
        Customised { built_in: strategy::of(settings.strategy), policy: &self.policy }
    }

    pub(super) fn question<'a>(
        &'a self,
        Inquiry { request, pool, settings, rights, tried }: &'a Inquiry,
        replicas: &'a Replicas,
        ahead: &'a Ahead,
        now: Instant,
    ) -> Question<'a> {
        let clocks = replicas.all.iter().map(|replica| &*replica.backend.cache);
        let affinity = self.ranking(settings).affinity();
        let needs_forecast =
            LatencyBudget::of(request, &pool.name, settings).enforced || !self.policy.is_empty();
        let mut cache = self.caches.look_up(request, pool.salt, affinity, needs_forecast, clocks);
        let sizes = *pool.sizes.lock();
        if tried.turn.is_some_and(|turn| turn.extends(&request.prompt, cache.longest())) {
            cache.ignore_fork();
        }
        let shared = sizes.prompt_tokens(cache.shared());
        Question {
            canary: replicas.canaries.for_request(request, &replicas.all, &cache),
            request,
            rights,
            tried,
            settings,
            pool,
            replicas,
            sizes,
            prompt: sizes.prompt_tokens(request.prompt.bytes),
            shared,
            expected_output: sizes.expected_output(request),
            cache,
            ahead,
            queued_ahead: ahead.waiters as f64 / replicas.all.len().max(1) as f64,
            now,
        }
    }
}
