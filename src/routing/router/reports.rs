//! What the router is told of the fleet, and its upkeep.

use std::sync::Arc;

use fastrand::Rng;

use super::Router;
use crate::config::untagged;
use crate::engines::{EngineFacts, Gauges, Probe};
use crate::model::Instant;
use crate::routing::catalog::membership::{FirstLook, MembershipChange};
use crate::routing::fleet::backend::{Backend, Fitness, Member};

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
        self.unclaimed.give_to_backends(&self.fleet, &self.caches, &self.settings(), now);
        for FirstLook { id, facts, probe } in looks {
            let Some(backend) = self.backend(&id) else { continue };
            facts.into_iter().for_each(|facts| backend.lock().set_facts(facts));
            probe.into_iter().for_each(|probe| self.report_probe(&backend, probe, now));
        }
        self.rebuild_pools(&mut change, None);
        self.switchboard.note_fleet(&self.backends());
    }

    pub(crate) fn report_probe(&self, backend: &Backend, probe: Probe, now: Instant) {
        if backend.condition(now) == Fitness::Resting {
            return;
        }
        match probe {
            Probe::Down(_) | Probe::Loading => self.killers.backend_died(backend.number(), now),
            Probe::Up => self.killers.backend_is_up(backend.number()),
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
        self.killers.backend_died(backend.number(), now);
        let mut state = backend.lock();
        if state.spec().max_fails > 0 {
            state.health.unreachable(cause);
        }
    }

    pub(crate) fn report_facts(&self, backend: &Backend, facts: EngineFacts) {
        let mut change = self.fleet.change();
        if backend.facts().is_some_and(|before| !facts.is_news_after(&before)) {
            let unloaded =
                facts.models.iter().flatten().filter(|model| model.loaded == Some(false));
            let mut state = backend.lock();
            return unloaded.for_each(|model| state.mark_unloaded(untagged(&model.name)));
        }
        backend.lock().set_facts(Arc::new(facts));
        self.rebuild_pools(&mut change, Some(backend));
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
        if self.fleet.upstreams().review_at.is_some_and(|at| at <= now) {
            self.rebuild_pools(&mut self.fleet.change(), None);
        }
        let backends = self.backends();
        let progress = backends.iter().map(|backend| backend.lock().health.progress_at());
        let progress_at = progress.fold(Instant::LONG_AGO, Instant::max);
        backends.iter().for_each(|backend| backend.lock().tick(progress_at, now));
        let settings = self.settings();
        for pool in self.fleet.upstreams().pools().filter(|pool| pool.is_used()) {
            pool.profile.latencies.lock().tick(settings.of_pool(pool.upstream.id), now);
            pool.assume_rates(&settings);
            if self.queue_depth() + self.held() == 0 && pool.peer_lines.is_empty() {
                pool.shares.load().forget();
            }
        }
        self.killers.tick(now);
        self.tick_caches(&settings, now);
        self.serve_waiters(None, now, rng);
    }

    fn rebuild_pools(&self, change: &mut MembershipChange<'_>, changed: Option<&Backend>) {
        change.rebuild_pools(changed, &self.settings());
        self.unclaimed.give_to_pools(&self.fleet.upstreams());
    }
}
