//! The DIO paper's tier, VRAM, KV and queue terms, and its hard limits. The constants are its own.
//!
//! The KV and queue terms count only for load that does not come from this gateway.

use crate::config::{Ablation, Tier};
use crate::model::{Millis, Tokens};
use crate::routing::fleet::backend::Snapshot;
use crate::routing::pricing::input::PricingInput;
use crate::routing::pricing::price::Terms;

/// The cost of VRAM that is all in use.
const FULL_VRAM_COST: Millis = Millis(1000.0);
/// A larger request is kept off a backend below `vram_hard_limit_mb`.
const LARGE_FOR_VRAM: Tokens = Tokens(1000.0);
/// A larger request is kept off a backend whose KV cache is this full.
const LARGE_FOR_KV: Tokens = Tokens(500.0);
const KV_FULL: f64 = 0.95;

pub(super) struct Penalties<'a> {
    pub(super) input: &'a PricingInput<'a>,
    pub(super) snapshot: &'a Snapshot,
    pub(super) free_vram_mb: f64,
}

impl Penalties<'_> {
    /// `share` scales the two terms that come from the engine's gauges.
    pub(super) fn terms(&self, share: f64) -> Terms {
        let (settings, Snapshot { setup, reported, .. }) = (self.input.settings, self.snapshot);
        let mut terms = Terms {
            engine_kv_cost_ms: share
                * Millis(settings.kv_cache_cost_ms)
                * reported.kv_usage.unwrap_or(0.0),
            engine_queue_cost_ms: share * Millis(settings.engine_queue_cost_ms) * reported.waiting,
            ..Terms::default()
        };
        let mismatched = self.input.request.tier == Some(Tier::Small) && setup.tier == Tier::Large;
        if mismatched && settings.ablation != Ablation::NoTier {
            terms.tier_cost_ms = Millis(settings.tier_mismatch_ms);
        }
        if self.free_vram_mb < settings.vram_soft_limit_mb && settings.ablation != Ablation::NoVram
        {
            let used = (1.0 - self.free_vram_mb / setup.total_vram_mb.max(1.0)).max(0.0);
            terms.vram_cost_ms = FULL_VRAM_COST * used;
        }
        terms
    }

    /// Whether a request of `size` is kept off the backend. `kv_is_priced` says that the cost
    /// already accounts for a full KV cache.
    pub(super) fn block(&self, size: Tokens, kv_is_priced: bool) -> bool {
        let (settings, free) = (self.input.settings, self.free_vram_mb);
        let lacks_vram = free > 0.0 && free < settings.vram_hard_limit_mb && size > LARGE_FOR_VRAM;
        let kv_is_full = self.snapshot.reported.kv_usage.is_some_and(|usage| usage > KV_FULL);
        let lacks_kv = kv_is_full && size > LARGE_FOR_KV && !kv_is_priced;
        let too_weak =
            self.input.request.tier == Some(Tier::Large) && self.snapshot.setup.tier != Tier::Large;
        let minds_memory = !matches!(settings.ablation, Ablation::NoVram | Ablation::NoVramHard);
        ((lacks_vram || lacks_kv) && minds_memory)
            || (too_weak && settings.ablation != Ablation::NoTier)
    }
}
