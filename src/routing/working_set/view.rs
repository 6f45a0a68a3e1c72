//! A read-only picture of the working set, for the status, the metrics and the dashboard.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{HoldReason, Prompted};
use crate::model::{Instant, Millis, Tokens};
use crate::routing::Router;

pub(crate) struct WorkingSetView {
    /// By the backend's id, where its capacity is known.
    pub(crate) memories: BTreeMap<Arc<str>, MemoryView>,
    /// The one that has waited longest comes first.
    pub(crate) held: Vec<HeldView>,
    /// The further KV memory in which all those would fit.
    pub(crate) shortfall: Tokens,
}

pub(crate) struct MemoryView {
    /// The residents that are expected back.
    pub(crate) residents: usize,
    pub(crate) used: Tokens,
    pub(crate) size: Tokens,
}

pub(crate) struct HeldView {
    pub(crate) request: Arc<str>,
    pub(crate) model: Arc<str>,
    pub(crate) prompt: Tokens,
    pub(crate) waited: Millis,
    pub(crate) reason: HoldReason,
}

impl WorkingSetView {
    pub(crate) fn of(router: &Router, now: Instant) -> Self {
        let (backends, ledger) = (router.backends(), router.working_set.ledger.lock());
        let memories = backends.iter().filter_map(|backend| {
            let memory = ledger.engines.get(&backend.cache.slot())?;
            let (residents, used) = (memory.residents.live(None, now).0, memory.residents.used());
            let view = MemoryView { residents, used: used.max(Tokens::ZERO), size: memory.size()? };
            Some((backend.id.clone(), view))
        });
        let mut shortfall = Tokens::ZERO;
        let held = ledger.held.iter().map(|one| {
            let turn = Prompted::of(&one.inquiry);
            shortfall += ledger.memory_for(one);
            HeldView {
                request: turn.request.id.clone(),
                model: one.inquiry.pool.name.clone(),
                prompt: turn.prompt(),
                waited: now - one.since,
                reason: one.reason,
            }
        });
        Self { memories: memories.collect(), held: held.collect(), shortfall }
    }
}
