//! The DIO paper's predictors of end-to-end latency: `ŷ = slope · tokens + intercept`.

use std::collections::VecDeque;

use smallvec::SmallVec;

use crate::config::{Ablation, NlmsMode, Settings, StrategyName};
use crate::model::{Millis, Tokens};
use crate::routing::request::Request;

// These values are those of the paper's own implementation.
const FLOOR: f64 = 0.1;
const BYTES_PER_TOKEN: u64 = 4;
const DEFAULT_MAX_TOKENS: u64 = 64;
/// The latencies that the outlier guard looks back on, and the fewest that it trusts.
const GUARD_WINDOW: usize = 32;
const GUARD_FEWEST: usize = 8;
/// The weights of the past and of a new latency, in the two running means.
const AVERAGE_BLEND: (f64, f64) = (0.9, 0.1);
const EWMA_BLEND: (f64, f64) = (0.8, 0.2);
const RLS_FORGETTING: f64 = 0.99;
const RLS_COVARIANCE: f64 = 1000.0;
/// With a constant feature, forgetting would grow the covariance without bound. It stops here.
const LARGEST_COVARIANCE: f64 = 1e3 * RLS_COVARIANCE;
const FIRST_COVARIANCE: [[f64; 2]; 2] = [[RLS_COVARIANCE, 0.0], [0.0, RLS_COVARIANCE]];
/// No request takes a week, so a time beyond this has run away.
const LONGEST_MS: f64 = 6e8;

/// The paper's one feature: prompt and output budget together.
pub(crate) fn token_feature(request: &Request, settings: &Settings) -> Tokens {
    let output = request.max_tokens.map_or(DEFAULT_MAX_TOKENS, Tokens::whole);
    let tokens = (request.prompt.bytes.0 / BYTES_PER_TOKEN).max(1).saturating_add(output);
    match settings.token_feature_cap {
        0 => tokens.into(),
        cap => tokens.min(cap).into(),
    }
}

fn is_dual(settings: &Settings) -> bool {
    settings.nlms_mode == NlmsMode::Dual && settings.ablation != Ablation::NoDual
}

/// The fast copy's part in a prediction.
pub(crate) fn fast_share(settings: &Settings) -> f64 {
    if is_dual(settings) { settings.fast_slow_blend } else { 1.0 }
}

/// What the paper's strategies predict from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Coefficients {
    pub(crate) fast_slope: f64,
    pub(crate) slow_slope: f64,
    pub(crate) intercept: f64,
    /// Least squares' slope and intercept.
    pub(crate) rls: [f64; 2],
    pub(crate) average: Option<Millis>,
    pub(crate) ewma: Option<Millis>,
}

#[derive(Clone, Debug)]
pub(crate) struct Predictors {
    pub(crate) coefficients: Coefficients,
    pub(crate) updates: u64,
    pub(crate) clipped_updates: u64,
    pub(crate) contended_updates: u64,
    /// Latencies, the newest first.
    pub(crate) recent: VecDeque<f64>,
    pub(crate) covariance: [[f64; 2]; 2],
}

impl Coefficients {
    pub(crate) fn nlms(&self, tokens: Tokens, settings: &Settings) -> Millis {
        let share = fast_share(settings);
        let slope = share * self.fast_slope + (1.0 - share) * self.slow_slope;
        Millis(slope * tokens.0 + self.intercept)
    }

    pub(crate) fn rls(&self, tokens: Tokens) -> Millis {
        Millis(self.rls[0] * tokens.0 + self.rls[1])
    }
}

impl Predictors {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            coefficients: Coefficients {
                fast_slope: settings.initial_slope,
                slow_slope: settings.initial_slope,
                intercept: settings.initial_intercept,
                rls: [settings.initial_slope, settings.initial_intercept],
                average: None,
                ewma: None,
            },
            updates: 0,
            clipped_updates: 0,
            contended_updates: 0,
            recent: VecDeque::new(),
            covariance: FIRST_COVARIANCE,
        }
    }

    /// Updates the mean latencies, which the debug routes show under every strategy.
    pub(crate) fn count(&mut self, latency: Millis, contended: bool) {
        let blend = |mean: Option<Millis>, (old, new): (f64, f64)| {
            Some(mean.map_or(latency, |mean| old * mean + new * latency))
        };
        self.coefficients.average = blend(self.coefficients.average, AVERAGE_BLEND);
        self.coefficients.ewma = blend(self.coefficients.ewma, EWMA_BLEND);
        self.updates += 1;
        self.contended_updates += u64::from(contended);
    }

    /// Updates the slopes. A sample is `contended` if another request was in flight at its start.
    pub(crate) fn fit(
        &mut self,
        tokens: Tokens,
        latency: Millis,
        contended: bool,
        settings: &Settings,
    ) {
        self.fit_nlms(tokens, latency, contended, settings);
        // The debug routes show the other slopes under every strategy, and nothing shows this one.
        if settings.strategy == StrategyName::Rls {
            self.fit_rls(tokens, latency);
        }
        self.recent.truncate(GUARD_WINDOW - 1);
        self.recent.push_front(latency.0);
    }

    fn fit_nlms(&mut self, tokens: Tokens, latency: Millis, contended: bool, settings: &Settings) {
        let predicted = self.coefficients.nlms(tokens, settings).0;
        let mut error = latency.0 - predicted;
        let mut max_step = f64::INFINITY;
        if contended && settings.learner_robust {
            let max_error = settings.learner_err_clip * self.typical_latency(predicted);
            self.clipped_updates += u64::from(error.abs() > max_error);
            error = error.min(max_error).max(-max_error);
            max_step = settings.learner_step_frac * predicted / tokens.0;
        }
        let stepped = |slope: f64, mu: f64| {
            let step = (mu * error / tokens.0).min(max_step).max(-max_step);
            (slope + step).min(settings.learner_slope_max).max(FLOOR)
        };
        let Coefficients { fast_slope, slow_slope, intercept, .. } = &mut self.coefficients;
        *fast_slope = stepped(*fast_slope, settings.mu_fast);
        *slow_slope =
            if is_dual(settings) { stepped(*slow_slope, settings.mu_slow) } else { *fast_slope };
        *intercept =
            (*intercept + settings.mu_bias * error).min(settings.learner_intercept_max).max(FLOOR);
    }

    /// The lower quartile of recent latencies, which queueing does not inflate.
    fn typical_latency(&self, predicted: f64) -> f64 {
        if self.recent.len() < GUARD_FEWEST {
            return predicted.max(1.0);
        }
        let mut recent = SmallVec::<[f64; GUARD_WINDOW]>::from_iter(self.recent.iter().copied());
        let quartile = (recent.len() - 1) / 4;
        recent.select_nth_unstable_by(quartile, f64::total_cmp).1.max(1.0)
    }

    /// Prompts of nearly one length leave one direction unmeasured, and rounding errors grow along
    /// it. So the covariance is kept symmetric, and starts again if it is no covariance any more.
    fn fit_rls(&mut self, tokens: Tokens, latency: Millis) {
        let (p, x) = (self.covariance, tokens.0);
        let px = [p[0][0] * x + p[0][1], p[0][1] * x + p[1][1]];
        let variance = RLS_FORGETTING + x * px[0] + px[1];
        let error = (latency - self.coefficients.rls(tokens)).0;
        let [slope, intercept] =
            [0, 1].map(|i| self.coefficients.rls[i] + px[i] / variance * error);
        // What a floor adds to the one is taken from the other, or each step would push both up.
        let fitted = slope * x + intercept;
        let slope = slope.min((fitted - FLOOR) / x).max(FLOOR);
        let rls = [slope, (fitted - slope * x).max(FLOOR)];
        let forgetting = if p[0][0] + p[1][1] > LARGEST_COVARIANCE { 1.0 } else { RLS_FORGETTING };
        let p = [0, 1].map(|i| {
            [0, 1].map(|j| (p[i.min(j)][i.max(j)] - px[i] * px[j] / variance) / forgetting)
        });
        if is_plausible(rls) {
            self.coefficients.rls = rls;
        }
        self.covariance = if is_covariance(p) && is_plausible(rls) { p } else { FIRST_COVARIANCE };
    }

    /// Whether it can be used, after it was read from a file or from another gateway.
    pub(crate) fn is_sound(&self) -> bool {
        let Coefficients { fast_slope, slow_slope, intercept, rls, average, ewma } =
            self.coefficients;
        let means = average.into_iter().chain(ewma).map(|mean| mean.0);
        let all = [fast_slope, slow_slope, intercept].into_iter().chain(rls).chain(means);
        is_covariance(self.covariance) && is_plausible(all.chain(self.recent.iter().copied()))
    }
}

fn is_covariance([[a, b], [_, d]]: [[f64; 2]; 2]) -> bool {
    a > 0.0 && d > 0.0 && a * d >= b * b && a + d <= 2.0 * LARGEST_COVARIANCE
}

fn is_plausible(times: impl IntoIterator<Item = f64>) -> bool {
    times.into_iter().all(|ms| (0.0..LONGEST_MS).contains(&ms))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn under_rls() -> Settings {
        Settings { strategy: StrategyName::Rls, ..Settings::default() }
    }

    fn trained(
        samples: impl IntoIterator<Item = (f64, f64)>,
        contended: bool,
    ) -> (Predictors, f64) {
        let settings = under_rls();
        let mut predictors = Predictors::new(&settings);
        for (tokens, latency) in samples {
            predictors.fit(Tokens(tokens), Millis(latency), contended, &settings);
        }
        let predicted = predictors.coefficients.nlms(Tokens(100.0), &settings).0;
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
            let actual = [
                p.coefficients.fast_slope,
                p.coefficients.slow_slope,
                p.coefficients.intercept,
                predicted,
            ];
            assert!(actual.iter().zip(expected).all(|(a, e)| (a - e).abs() < 1e-6), "{actual:?}");
        }
    }

    #[test]
    fn the_guard_holds_against_contended_outliers() {
        let samples = || (0..30).map(|i| (100.0, if i % 2 == 0 { 250.0 } else { 30_000.0 }));
        let (guarded, predicted) = trained(samples(), true);
        assert!(
            (guarded.coefficients.fast_slope - 2.64).abs() < 0.01
                && (predicted - 444.0).abs() < 1.0
        );
        assert!(trained(samples(), false).1 > 10_000.0);
    }

    #[test]
    fn serial_samples_are_never_clipped() {
        let (p, predicted) =
            trained((0..50).map(|i| (100.0, if i < 30 { 250.0 } else { 2000.0 })), false);
        assert!(p.clipped_updates == 0 && predicted > 500.0);
        let line = (0..60).map(|i| f64::from(40 + i % 40)).map(|n| (n, 4.0 * n + 120.0));
        let (p, _) = trained(line, false);
        assert!((2.5..6.0).contains(&p.coefficients.fast_slope));
        assert!(
            (p.coefficients.rls[0] - 4.0).abs() < 0.05
                && (p.coefficients.rls[1] - 120.0).abs() < 3.0,
            "{:?}",
            p.coefficients.rls
        );
    }

    #[test]
    fn prompts_of_nearly_one_length_never_make_it_diverge() {
        let (settings, mut rng) = (under_rls(), fastrand::Rng::with_seed(1));
        for (tokens, latency) in
            [(65.0, 0.3), (564.0, 1.0), (564.0, 900.0), (8000.0, 50.0), (2e6, 9e4)]
        {
            for odd_one_in in [2, 10, 500] {
                let mut p = Predictors::new(&settings);
                for _ in 0..20_000 {
                    let tokens = Tokens(tokens - f64::from(rng.u32(..odd_one_in) == 0));
                    p.fit(tokens, Millis(latency * (0.5 + rng.f64())), false, &settings);
                    assert!(p.is_sound(), "{tokens:?}, {latency}: {p:?}");
                }
                // The floor on the slope keeps it above a very fast engine's time.
                let (predicted, most) =
                    (p.coefficients.rls(Tokens(tokens)).0, latency + FLOOR * tokens);
                assert!(predicted < 2.0 * most, "{tokens}, {latency}: {predicted}");
            }
        }
    }

    #[test]
    fn rls_stays_bounded_on_a_constant_feature() {
        let (p, _) = trained(vec![(100.0, 700.0); 100_000], false);
        assert!(
            (p.coefficients.rls[0] * 100.0 + p.coefficients.rls[1] - 700.0).abs() < 1.0,
            "{:?}",
            p.coefficients.rls
        );
    }
}
