//! What a strategy charges for a backend, and the parts of that as reports show them.

use serde::Serialize;

use crate::model::Millis;

#[derive(Clone, Copy, Default)]
pub(crate) struct Price {
    pub(crate) terms: Terms,
    /// The lowest is the best.
    pub(crate) score: f64,
    /// `score` is a count of requests, so that milliseconds cannot be added to it.
    pub(crate) counts_requests: bool,
    /// A hard limit of the strategy rules the backend out, unless it rules out all.
    pub(crate) blocked: bool,
    /// The strategy's own prediction of the whole request.
    pub(crate) predicted: Millis,
}

/// Under DIO's field names where it has them. They add up to `total_ms`, with `cache_bonus_ms`
/// subtracted. The last four only explain the others.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct Terms {
    pub(crate) wait_ms: Millis,
    /// Under `phased`, `first_token_ms` and `reply_ms` together.
    pub(crate) exec_ms: Millis,
    pub(crate) caused_ms: Millis,
    /// What the choice costs later turns, of this conversation and of those that it displaces.
    pub(crate) later_ms: Millis,
    pub(crate) cold_load_ms: Millis,
    pub(crate) tier_cost_ms: Millis,
    pub(crate) vram_cost_ms: Millis,
    pub(crate) engine_kv_cost_ms: Millis,
    pub(crate) engine_queue_cost_ms: Millis,
    pub(crate) custom_ms: Millis,
    pub(crate) cache_bonus_ms: Millis,
    pub(crate) total_ms: Millis,

    pub(crate) first_token_ms: Millis,
    pub(crate) reply_ms: Millis,
    pub(crate) engine_prefix_bonus_ms: Millis,
    pub(crate) bonus_clamped_ms: Millis,
}

impl Terms {
    /// In plain words. They add up to `total_ms`.
    pub(crate) fn named(&self) -> [(&'static str, Millis); 11] {
        // The paper's strategies do not split it.
        let is_split = self.first_token_ms + self.reply_ms > Millis::ZERO;
        [
            ("wait", self.wait_ms),
            ("first token", self.first_token_ms),
            ("reply", self.reply_ms),
            ("delay to others", self.caused_ms),
            ("engine load", self.engine_kv_cost_ms + self.engine_queue_cost_ms),
            ("model load", self.cold_load_ms),
            ("tier and memory", self.tier_cost_ms + self.vram_cost_ms),
            ("execution", if is_split { Millis::ZERO } else { self.exec_ms }),
            ("custom", self.custom_ms),
            ("cache bonus", -1.0 * self.cache_bonus_ms),
            ("later turns", self.later_ms),
        ]
    }

    pub(super) fn summed(mut self) -> Self {
        let work = self.wait_ms + self.exec_ms + self.caused_ms + self.later_ms + self.cold_load_ms;
        let engine = self.engine_kv_cost_ms + self.engine_queue_cost_ms;
        let sum = work + engine + self.tier_cost_ms + self.vram_cost_ms - self.cache_bonus_ms;
        self.total_ms = sum.max(Millis::ZERO);
        self
    }
}
