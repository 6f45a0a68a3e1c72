//! Where ended requests wait for `dio record` to fetch them.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::Gateway;
use crate::config::{PoolKind, SloTarget};
use crate::routing::{BackendView, LatencyBudget, Request};
use crate::trace::{Ended, TraceBatch, TracedFleet, TracedReplica};

#[derive(Default)]
pub(crate) struct Tap {
    is_open: AtomicBool,
    batch: Mutex<TraceBatch>,
}

/// Dropping it closes the tap.
pub(crate) struct OpenTap<'a>(&'a Tap);

impl Tap {
    /// `None` while another recording has it.
    pub(crate) fn open(&self) -> Option<OpenTap<'_>> {
        (!self.is_open.swap(true, Relaxed)).then(|| OpenTap(self))
    }

    pub(crate) fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    pub(crate) fn add(&self, request: &Ended<'_>) {
        self.batch.lock().add(request);
    }
}

impl OpenTap<'_> {
    pub(crate) fn take(&self) -> TraceBatch {
        std::mem::take(&mut self.0.batch.lock())
    }
}

impl Drop for OpenTap<'_> {
    fn drop(&mut self) {
        self.0.is_open.store(false, Relaxed);
        self.take();
    }
}

impl Gateway {
    pub(crate) fn fleet_for_recording(&self) -> TracedFleet {
        let (settings, models) = (self.settings(), self.router.models());
        let budgets = models.iter().filter_map(|pool| {
            let own = Some(settings.of_pool(pool.upstream.id))
                .filter(|it| it.slo_target == SloTarget::FirstToken)?;
            let budget = LatencyBudget::of(&Request::default(), &pool.name, own);
            Some((pool.full_name(), budget.enforced_limit()?.0))
        });
        TracedFleet {
            strategy: settings.strategy.name().into(),
            gateways: self.store.status().map_or(1, |cluster| cluster.gateways.len().max(1)),
            budgets_ms: budgets.collect(),
            replicas: self.backend_views().iter().flat_map(replicas).collect(),
        }
    }
}

fn replicas(view: &BackendView) -> impl Iterator<Item = TracedReplica> {
    let (spec, gauges) = (&view.member.spec, view.scrape.as_ref().map(|scrape| scrape.gauges));
    let places =
        spec.all_places().into_iter().filter(|place| place.upstream.kind != PoolKind::Plain);
    let each = places.flat_map(|place| view.models.iter().map(move |model| (place.clone(), model)));
    each.map(move |(place, model)| TracedReplica {
        backend: view.id.to_string(),
        model: place.upstream.qualify(view.pool_name(&model.name)),
        engine: view.engine.name().into(),
        weight: place.role.weight,
        max_conns: spec.max_conns,
        slots: view.slots,
        has_metrics: gauges.is_some(),
        kv_tokens: gauges.and_then(|gauges| gauges.kv_capacity_tokens).map(|tokens| tokens as u64),
        host_tokens: gauges.and_then(|it| it.host_capacity_tokens).map(|tokens| tokens as u64),
        restore_ms: gauges.and_then(|it| it.restore_seconds_per_token).map(|time| 1e3 * time),
        fixed_ms: model.rates.fixed.0,
        prefill_ms: model.rates.prefill.0,
        decode_ms: model.rates.decode.0,
        prefill_doubling: model.context_cost.prefill.0.round(),
        decode_doubling: model.context_cost.decode.0.round(),
    })
}
