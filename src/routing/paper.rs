//! The DIO paper's predictors of end-to-end latency: `ŷ = slope · tokens + intercept`.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::{Ms, Request};
use crate::config::{Ablation, NlmsMode, Settings, Strategy};

const FLOOR: f64 = 0.1;
const GUARD_WINDOW: usize = 32;
const RLS_FORGETTING: f64 = 0.99;
const RLS_COVARIANCE: f64 = 1000.0;

/// The paper's one feature: prompt and output budget together.
pub(super) fn token_feature(request: &Request, settings: &Settings) -> f64 {
    let tokens = (request.prompt.bytes / 4).max(1).saturating_add(request.max_tokens.unwrap_or(64));
    match settings.token_feature_cap {
        0 => tokens as f64,
        cap => tokens.min(cap) as f64,
    }
}

pub(super) fn is_dual(settings: &Settings) -> bool {
    settings.nlms_mode == NlmsMode::Dual && settings.ablation != Ablation::NoDual
}

pub(super) fn fast_share(settings: &Settings) -> f64 {
    if is_dual(settings) { settings.fast_slow_blend } else { 1.0 }
}

/// All of them train on every success, whichever strategy routes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Predictors {
    pub(super) fast_slope: f64,
    pub(super) slow_slope: f64,
    pub(super) intercept: Ms,
    pub(super) average: Option<Ms>,
    pub(super) ewma: Option<Ms>,
    pub(super) updates: u64,
    pub(super) clipped_updates: u64,
    pub(super) contended_updates: u64,
    recent: VecDeque<Ms>,
    rls: [f64; 2],
    covariance: [[f64; 2]; 2],
}

impl Predictors {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            fast_slope: settings.initial_slope,
            slow_slope: settings.initial_slope,
            intercept: settings.initial_intercept,
            average: None,
            ewma: None,
            updates: 0,
            clipped_updates: 0,
            contended_updates: 0,
            recent: VecDeque::new(),
            rls: [settings.initial_slope, settings.initial_intercept],
            covariance: [[RLS_COVARIANCE, 0.0], [0.0, RLS_COVARIANCE]],
        }
    }

    pub(super) fn predict(&self, tokens: f64, settings: &Settings) -> Ms {
        match settings.strategy {
            Strategy::Rls => self.rls[0] * tokens + self.rls[1],
            Strategy::Static => settings.static_slope * tokens + settings.static_intercept,
            _ => self.predict_nlms(tokens, settings),
        }
    }

    fn predict_nlms(&self, tokens: f64, settings: &Settings) -> Ms {
        let share = fast_share(settings);
        (share * self.fast_slope + (1.0 - share) * self.slow_slope) * tokens + self.intercept
    }

    pub(super) fn observe(
        &mut self,
        tokens: f64,
        latency: Ms,
        contended: bool,
        settings: &Settings,
    ) {
        self.update_nlms(tokens, latency, contended, settings);
        self.update_rls(tokens, latency);
        self.average = Some(self.average.map_or(latency, |mean| 0.9 * mean + 0.1 * latency));
        self.ewma = Some(self.ewma.map_or(latency, |mean| 0.8 * mean + 0.2 * latency));
        self.updates += 1;
        self.contended_updates += u64::from(contended);
        self.recent.truncate(GUARD_WINDOW - 1);
        self.recent.push_front(latency);
    }

    fn update_nlms(&mut self, tokens: f64, latency: Ms, contended: bool, settings: &Settings) {
        let predicted = self.predict_nlms(tokens, settings);
        let mut error = latency - predicted;
        let mut max_step = f64::INFINITY;
        if contended && settings.learner_robust {
            let max_error = settings.learner_err_clip * self.typical_latency(predicted);
            self.clipped_updates += u64::from(error.abs() > max_error);
            error = error.min(max_error).max(-max_error);
            max_step = settings.learner_step_frac * predicted / tokens;
        }
        let stepped = |slope: f64, mu: f64| {
            let step = (mu * error / tokens).min(max_step).max(-max_step);
            (slope + step).min(settings.learner_slope_max).max(FLOOR)
        };
        self.fast_slope = stepped(self.fast_slope, settings.mu_fast);
        self.slow_slope = if is_dual(settings) {
            stepped(self.slow_slope, settings.mu_slow)
        } else {
            self.fast_slope
        };
        self.intercept = (self.intercept + settings.mu_bias * error)
            .min(settings.learner_intercept_max)
            .max(FLOOR);
    }

    /// The lower quartile of recent latencies, which queueing does not inflate.
    fn typical_latency(&self, predicted: Ms) -> Ms {
        if self.recent.len() < 8 {
            return predicted.max(1.0);
        }
        let mut recent = Vec::from_iter(self.recent.iter().copied());
        let quartile = (recent.len() - 1) / 4;
        recent.select_nth_unstable_by(quartile, f64::total_cmp).1.max(1.0)
    }

    fn update_rls(&mut self, tokens: f64, latency: Ms) {
        let p = self.covariance;
        let px = [p[0][0] * tokens + p[0][1], p[1][0] * tokens + p[1][1]];
        let xp = [tokens * p[0][0] + p[1][0], tokens * p[0][1] + p[1][1]];
        let gain = px.map(|v| v / (RLS_FORGETTING + tokens * px[0] + px[1]).max(1e-9));
        let error = latency - (self.rls[0] * tokens + self.rls[1]);
        self.rls = [0, 1].map(|i| (self.rls[i] + gain[i] * error).max(FLOOR));
        // With a constant feature, forgetting would grow the covariance without bound.
        let forgetting =
            if p[0][0] + p[1][1] > 1e3 * RLS_COVARIANCE { 1.0 } else { RLS_FORGETTING };
        self.covariance = [0, 1].map(|i| [0, 1].map(|j| (p[i][j] - gain[i] * xp[j]) / forgetting));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trained(
        samples: impl IntoIterator<Item = (f64, f64)>,
        contended: bool,
    ) -> (Predictors, f64) {
        let settings = Settings::default();
        let mut predictors = Predictors::new(&settings);
        for (tokens, latency) in samples {
            predictors.observe(tokens, latency, contended, &settings);
        }
        let predicted = predictors.predict(100.0, &settings);
        (predictors, predicted)
    }

    #[test]
    fn matches_the_papers_vectors() {
        let cases = [
            (1, false, [2.65, 2.065, 153.25, 406.55]),
            (2, false, [3.24345, 2.124345, 156.21725, 458.18015]),
            (1, true, [2.175, 2.065, 153.25, 368.55]),
        ];
        for (count, contended, expected) in cases {
            let (p, predicted) = trained(vec![(100.0, 1000.0); count], contended);
            let actual = [p.fast_slope, p.slow_slope, p.intercept, predicted];
            assert!(actual.iter().zip(expected).all(|(a, e)| (a - e).abs() < 1e-6), "{actual:?}");
        }
    }

    #[test]
    fn the_guard_holds_against_contended_outliers() {
        let samples = || (0..30).map(|i| (100.0, if i % 2 == 0 { 250.0 } else { 30_000.0 }));
        let (guarded, predicted) = trained(samples(), true);
        assert!((guarded.fast_slope - 2.64).abs() < 0.01 && (predicted - 444.0).abs() < 1.0);
        assert!(trained(samples(), false).1 > 10_000.0);
    }

    #[test]
    fn serial_samples_are_never_clipped() {
        let (p, predicted) =
            trained((0..50).map(|i| (100.0, if i < 30 { 250.0 } else { 2000.0 })), false);
        assert!(p.clipped_updates == 0 && predicted > 500.0);
        let line = (0..60).map(|i| f64::from(40 + i % 40)).map(|n| (n, 4.0 * n + 120.0));
        let (p, _) = trained(line, false);
        assert!((2.5..6.0).contains(&p.fast_slope));
        assert!((p.rls[0] - 4.0).abs() < 0.05 && (p.rls[1] - 120.0).abs() < 3.0, "{:?}", p.rls);
    }

    #[test]
    fn rls_stays_bounded_on_a_constant_feature() {
        let (p, _) = trained(vec![(100.0, 700.0); 100_000], false);
        assert!((p.rls[0] * 100.0 + p.rls[1] - 700.0).abs() < 1.0, "{:?}", p.rls);
    }
}
