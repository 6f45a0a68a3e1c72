//! What an engine's metrics said, and what follows from the change since the last reading.

use super::load::Load;
use crate::config::Settings;
use crate::engines::Gauges;
use crate::model::{Instant, Millis};

/// A reading counts for this many scrape intervals and then [`SLOW_SCRAPE`].
const INTERVALS_FRESH: f64 = 3.0;
const SLOW_SCRAPE: Millis = Millis::seconds(2.0);
/// The weights of earlier scrapes and of the newest in the hit rate.
const HIT_RATE_BLEND: (f64, f64) = (0.8, 0.2);
/// A process's start time is derived from the uptime, and so wobbles by a second or so.
const START_TIME_WOBBLE_SECONDS: f64 = 2.0;

#[derive(Clone, Copy)]
pub(crate) struct LastScrape {
    pub(crate) gauges: Gauges,
    pub(crate) at: Instant,
    /// Over recent scrapes, not the engine's lifetime.
    pub(crate) hit_rate: f64,
    /// Requests there that are neither this gateway's nor its peers'.
    pub(crate) others: f64,
    ours: usize,
}

impl LastScrape {
    pub(super) fn after(before: Option<&Self>, gauges: Gauges, load: &Load, now: Instant) -> Self {
        let there = gauges.running.unwrap_or(0.0) + gauges.waiting.unwrap_or(0.0);
        // Gauges lag, so requests that ended since the last scrape may still be in them.
        let ours = load.all_requests().max(before.map_or(0, |scrape| scrape.ours));
        Self {
            gauges,
            at: now,
            hit_rate: hit_rate(before, &gauges).clamp(0.0, 1.0),
            others: (there - ours as f64).max(0.0),
            ours: load.all_requests(),
        }
    }

    pub(crate) fn is_fresh(&self, settings: &Settings, now: Instant) -> bool {
        let lasts = INTERVALS_FRESH * Millis::from(settings.metrics_interval_s) + SLOW_SCRAPE;
        settings.engine_metrics && now - self.at < lasts
    }

    pub(super) fn shows_restart_since(&self, before: &Self) -> bool {
        let (now, then) = (&self.gauges, &before.gauges);
        let counter_fell = gain(now.prefix_queries, then.prefix_queries).is_some_and(|n| n < 0.0);
        let starts = now.started_at.zip(then.started_at);
        counter_fell || starts.is_some_and(|(a, b)| (a - b).abs() > START_TIME_WOBBLE_SECONDS)
    }
}

fn gain(now: Option<f64>, then: Option<f64>) -> Option<f64> {
    Some(now? - then.unwrap_or(0.0))
}

fn hit_rate(before: Option<&LastScrape>, gauges: &Gauges) -> f64 {
    let then = before.map(|scrape| scrape.gauges).unwrap_or_default();
    let last_rate = before.map(|scrape| scrape.hit_rate);
    let queries = gain(gauges.prefix_queries, then.prefix_queries).unwrap_or(0.0);
    let (old, new) = HIT_RATE_BLEND;
    match gain(gauges.prefix_hits, then.prefix_hits) {
        Some(hits) if queries > 0.0 => {
            last_rate.map_or(hits / queries, |rate| old * rate + new * hits / queries)
        }
        _ => gauges.prefix_hit_rate.or(last_rate).unwrap_or(0.0),
    }
}
