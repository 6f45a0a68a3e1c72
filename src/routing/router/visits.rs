//! Requests that are proxied plainly. They share the fleet's health and drain marks, and nothing else.

use std::sync::Arc;

use fastrand::Rng;
use smallvec::SmallVec;

use super::Router;
use crate::config::{PoolKind, Settings};
use crate::engines::Nature;
use crate::model::Instant;
use crate::routing::fleet::backend::Backend;
use crate::routing::pricing::strategy::plain::{self, PlainCandidate};

/// One request on one backend, which counts as its load until it is dropped.
pub(crate) struct Visit(Arc<Backend>);

impl Router {
    /// What the pool is made of, as far as is known.
    pub(crate) fn nature_of(&self, pool: &Settings) -> Nature {
        match pool.upstream.kind {
            PoolKind::Engines => Nature::Engine,
            PoolKind::Plain => Nature::Plain,
            PoolKind::Auto => self.fleet.upstreams().of_pool(pool).nature,
        }
    }

    /// `None` if every backend of the pool is full, withdrawn or `tried`. One that is out is used
    /// before a request is refused, since it may be back.
    pub(crate) fn visit(
        &self,
        pool: &Settings,
        key: &[u8],
        tried: &[Arc<Backend>],
        now: Instant,
        rng: &mut Rng,
    ) -> Option<Visit> {
        let upstreams = self.fleet.upstreams();
        let models = upstreams.of_pool(pool);
        let replicas = models.everyone.replicas.load();
        // One that has not answered yet may be an engine.
        let needs_proof = pool.upstream.kind == PoolKind::Auto && models.nature == Nature::Plain;
        let (mut open, mut best) = (SmallVec::<[PlainCandidate; 8]>::new(), (true, true));
        for (index, replica) in replicas.all.iter().enumerate() {
            let state = replica.backend.lock();
            let is_full = state.spec().max_conns > 0 && state.visits >= state.spec().max_conns;
            let is_barred = state.is_withdrawn()
                || replica.role.down
                || (needs_proof && state.nature() != Nature::Plain);
            let drawbacks = (!state.can_serve(now), replica.role.backup);
            if is_full
                || is_barred
                || drawbacks > best
                || tried.iter().any(|it| it.is(&replica.backend))
            {
                continue;
            }
            if std::mem::replace(&mut best, drawbacks) > drawbacks {
                open.clear();
            }
            open.push(PlainCandidate { index, requests: state.visits });
        }
        let backend = &replicas.all
            [plain::choose(pool.method_if_plain(), &replicas, &open, key, rng)?]
        .backend;
        let mut state = backend.lock();
        state.visits += 1;
        state.totals.sent += 1;
        Some(Visit(backend.clone()))
    }
}

impl Visit {
    pub(crate) fn backend(&self) -> &Arc<Backend> {
        &self.0
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.0.lock().visits -= 1;
    }
}
