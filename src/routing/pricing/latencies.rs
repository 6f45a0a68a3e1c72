//! One model's recent latencies, and how far they were from the predictions.

use std::collections::VecDeque;

use crate::config::Settings;
use crate::model::{Instant, Millis};

/// A percentile of fewer samples is noise.
const FEWEST_SAMPLES: usize = 8;
/// Samples age out, so that admission cannot lock shut. Tuned in virtual time, for recovery
/// within 5 s of an overload's end.
const LATENCY_LASTS: Millis = Millis::seconds(4.0);
const RATIO_LASTS: Millis = Millis::seconds(30.0);

#[derive(Default)]
pub(crate) struct RecentLatencies {
    /// In milliseconds, of what the budget covers.
    pub(crate) observed: Samples,
    /// Observed over predicted.
    pub(crate) ratios: Samples,
    pub(crate) last_shed_at: Option<Instant>,
}

#[derive(Default)]
pub(crate) struct Samples {
    recent: VecDeque<LatencySample>,
    /// The configured percentile, as of the last tick.
    pub(super) tail: Option<f64>,
}

struct LatencySample {
    value: f64,
    /// When the measured time ended. A JSON reply tells of its first token only later.
    ended_at: Instant,
    reported_at: Instant,
}

impl RecentLatencies {
    pub(crate) fn tick(&mut self, settings: &Settings, now: Instant) {
        self.observed.age(LATENCY_LASTS, now, settings.admission_percentile);
        self.ratios.age(RATIO_LASTS, now, settings.admission_percentile);
    }
}

impl Samples {
    pub(crate) fn add(&mut self, value: f64, ended_at: Instant, settings: &Settings, now: Instant) {
        self.recent.truncate(settings.recent_latency_window.max(FEWEST_SAMPLES) - 1);
        self.recent.push_front(LatencySample { value, ended_at, reported_at: now });
    }

    pub(crate) fn len(&self) -> usize {
        self.recent.len()
    }

    pub(crate) fn percentile(&self, percent: f64) -> Option<f64> {
        let mut sorted = Vec::from_iter(self.recent.iter().map(|sample| sample.value));
        sorted.sort_unstable_by(f64::total_cmp);
        let rank = (percent / 100.0).clamp(0.0, 1.0) * sorted.len().checked_sub(1)? as f64;
        let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
        Some(below + (above - below) * rank.fract())
    }

    /// A long reply can bring news of an overload that later requests have shown to be over.
    fn age(&mut self, lasts: Millis, now: Instant, percent: f64) {
        let latest =
            self.recent.iter().map(|one| one.ended_at).fold(Instant::LONG_AGO, Instant::max);
        self.recent.retain(|one| now - one.reported_at <= lasts && latest - one.ended_at <= lasts);
        self.tail = self.percentile(percent).filter(|_| self.len() >= FEWEST_SAMPLES);
    }
}
