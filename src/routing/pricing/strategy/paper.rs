//! The DIO paper's score, `wait + ŷ + penalties − bonuses`, and its baseline of mean latency.

use fastrand::Rng;

use super::penalties::Penalties;
use super::{Ranking, Reason, Selection, with_room};
use crate::config::{Ablation, Settings};
use crate::model::Millis;
use crate::routing::cache::Affinity;
use crate::routing::fleet::backend::{Snapshot, token_feature};
use crate::routing::pricing::estimate::Estimate;
use crate::routing::pricing::input::PricingInput;
use crate::routing::pricing::price::{Price, Terms};

// Both as in the paper's implementation.
const DEFAULT_BATCH_SIZE: f64 = 8.0;
const UNKNOWN_LATENCY: Millis = Millis(5000.0);
/// Puts a backend that has no mean latency yet before all that have one.
const UNTRIED_FIRST: f64 = -1e12;

/// Which predictor gives ŷ.
pub(super) enum Paper {
    Nlms,
    Rls,
    Static,
}

/// Mean latency and requests in flight.
pub(super) struct Ewma;

impl Ranking for Paper {
    fn affinity(&self) -> Affinity {
        Affinity::Openings
    }

    fn uses_slopes(&self) -> bool {
        true
    }

    fn price(&self, input: &PricingInput<'_>, estimate: &Estimate<'_>) -> Price {
        let (settings, snapshot) = (input.settings, &estimate.snapshot);
        let (paper, size) = (&snapshot.speed.paper, token_feature(input.request, settings));
        let exec_ms = match self {
            Self::Nlms => paper.nlms(size, settings),
            Self::Rls => paper.rls(size),
            Self::Static => Millis(settings.static_slope * size.0 + settings.static_intercept),
        };
        let batches = snapshot.load.all_requests as f64 / batch_size(settings);
        let wait_ms = match settings.ablation {
            Ablation::NoQueue => Millis::ZERO,
            _ => batches * paper.average.unwrap_or(exec_ms),
        };
        let (mut opening_bonus, mut prefix_bonus) = (Millis::ZERO, Millis::ZERO);
        if settings.ablation != Ablation::NoCache {
            prefix_bonus = Millis(settings.engine_prefix_hit_bonus_ms) * snapshot.reported.hit_rate;
            if input.cache.is_hit(&estimate.replica.backend.cache) {
                opening_bonus = Millis(settings.cache_bonus_ms);
            }
        }
        let bonus = opening_bonus + prefix_bonus;
        let applied = bonus.min(wait_ms + exec_ms);
        let applied_share = if bonus > Millis::ZERO { applied / bonus } else { 0.0 };
        let penalties = Penalties { input, snapshot, free_vram_mb: free_vram_mb(snapshot) };
        let terms = Terms {
            wait_ms,
            exec_ms,
            cache_bonus_ms: applied,
            engine_prefix_bonus_ms: prefix_bonus * applied_share,
            bonus_clamped_ms: bonus - applied,
            ..penalties.terms(1.0)
        }
        .summed();
        let blocked = penalties.block(size, false);
        Price { terms, score: terms.total_ms.0, blocked, predicted: exec_ms, ..Price::default() }
    }

    fn choose(
        &self,
        _: &PricingInput<'_>,
        options: &[Estimate<'_>],
        _: &mut Rng,
    ) -> Option<Selection> {
        first_of_the_lowest(options)
    }
}

impl Ranking for Ewma {
    fn price(&self, input: &PricingInput<'_>, estimate: &Estimate<'_>) -> Price {
        let (mean, in_flight) =
            (estimate.snapshot.speed.paper.ewma, estimate.snapshot.load.all_requests as f64);
        let exec_ms = mean.unwrap_or(UNKNOWN_LATENCY);
        let wait_ms = exec_ms * in_flight / batch_size(input.settings);
        let terms = Terms { exec_ms, wait_ms, ..Terms::default() }.summed();
        let score = if mean.is_some() { terms.total_ms.0 } else { in_flight + UNTRIED_FIRST };
        Price { terms, score, predicted: exec_ms, ..Price::default() }
    }

    fn choose(
        &self,
        _: &PricingInput<'_>,
        options: &[Estimate<'_>],
        _: &mut Rng,
    ) -> Option<Selection> {
        first_of_the_lowest(options)
    }
}

/// The paper gives ties to the earliest backend.
fn first_of_the_lowest(options: &[Estimate<'_>]) -> Option<Selection> {
    let best = with_room(options).min_by(|(_, a), (_, b)| a.price.score.total_cmp(&b.price.score));
    Some(Reason::LowestCost.of(best?.0))
}

fn batch_size(settings: &Settings) -> f64 {
    if settings.batch_size > 0.0 { settings.batch_size } else { DEFAULT_BATCH_SIZE }
}

/// The paper takes KV use for VRAM use.
fn free_vram_mb(snapshot: &Snapshot) -> f64 {
    let by_kv = snapshot.reported.kv_usage.map(|used| snapshot.setup.total_vram_mb * (1.0 - used));
    by_kv.map_or(snapshot.free_vram_mb, |free| free.min(snapshot.free_vram_mb))
}
