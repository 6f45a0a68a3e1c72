//! What happened to each request, and the figures of a run.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use super::error::BenchError;
use super::scenario::Scenario;
use crate::tools::bench::Ms;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Fate {
    #[default]
    Served,
    /// Refused with 429 or 503.
    Shed,
    Lost(String),
}

/// One request, as its client saw it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sample {
    pub(crate) conversation: usize,
    /// Known in virtual time only.
    pub(crate) turn: usize,
    pub(crate) fate: Fate,
    /// Since the start of the run; the other times count from here.
    pub(crate) sent: Ms,
    /// Unknown for a real engine's JSON reply.
    pub(crate) first_token: Option<Ms>,
    pub(crate) total: Ms,
    /// For a place in KV memory. Known in virtual time only.
    #[cfg(test)]
    pub(crate) held: Ms,
    /// The router's prediction of `total`, where known.
    pub(crate) predicted: Option<Ms>,
    pub(crate) prompt_tokens: usize,
    pub(crate) cached_tokens: Option<usize>,
    pub(crate) output_tokens: usize,
    pub(crate) engine: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct Spread {
    pub(crate) mean: Ms,
    pub(crate) p50: Ms,
    pub(crate) p99: Ms,
}

impl Spread {
    pub(crate) fn of(values: impl Iterator<Item = Ms>) -> Option<Spread> {
        let mut values: Vec<Ms> = values.collect();
        values.sort_by(Ms::total_cmp);
        let last = values.len().checked_sub(1)?;
        let at = |quantile: f64| {
            let rank = quantile * last as f64;
            let (low, high) = (values[rank.floor() as usize], values[rank.ceil() as usize]);
            low + (high - low) * rank.fract()
        };
        let mean = values.iter().sum::<Ms>() / values.len() as f64;
        Some(Spread { mean, p50: at(0.5), p99: at(0.99) })
    }
}

/// Latencies are those of the requests that were served.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Summary {
    pub(crate) requests: usize,
    pub(crate) served: usize,
    pub(crate) shed: usize,
    pub(crate) lost: usize,
    /// Served with the first token within the budget.
    pub(crate) on_time: usize,
    pub(crate) goodput_per_s: f64,
    /// Of a crowd, after its warm-up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) turns_per_s: Option<f64>,
    /// For a first token, in a crowd.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) longest_wait_ms: Option<Ms>,
    pub(crate) first_token_ms: Option<Spread>,
    pub(crate) per_token_ms: Option<Spread>,
    pub(crate) total_ms: Option<Spread>,
    /// Share of the prompt tokens.
    pub(crate) cache_hits: Option<f64>,
    /// Share of the turns that went to their conversation's first engine.
    pub(crate) stickiness: Option<f64>,
    /// Mean of |predicted − total| / total.
    pub(crate) prediction_error: Option<f64>,
    /// How late the simulated engines' steps ended on average, in a live run.
    pub(crate) engine_lateness_ms: Option<Ms>,
    pub(crate) served_by: BTreeMap<String, usize>,
    pub(crate) first_error: Option<String>,
}

impl Summary {
    /// As [`Summary::of`], with a crowd's figures if the scenario is one.
    pub(crate) fn of_run(scenario: &Scenario, samples: &[Sample], budget: Ms) -> Summary {
        let summary = Summary::of(samples, budget);
        let Some(counted) = scenario.crowd.as_ref().map(|crowd| crowd.counted()) else {
            return summary;
        };
        let is_counted =
            |s: &&Sample| s.fate == Fate::Served && counted.contains(&(s.sent + s.total));
        let turns = samples.iter().filter(is_counted).count() as f64;
        Summary {
            turns_per_s: Some(turns * 1000.0 / (counted.end - counted.start)),
            longest_wait_ms: samples
                .iter()
                .map(|s| s.first_token.unwrap_or(s.total))
                .reduce(Ms::max),
            ..summary
        }
    }

    /// `samples` has each conversation's turns in order.
    pub(crate) fn of(samples: &[Sample], budget: Ms) -> Summary {
        let served = || samples.iter().filter(|sample| sample.fate == Fate::Served);
        let shed = samples.iter().filter(|sample| sample.fate == Fate::Shed).count();
        let on_time = served().filter(|s| s.first_token.unwrap_or(s.total) <= budget).count();
        let span = samples.iter().map(|sample| sample.sent + sample.total).fold(1.0, Ms::max);
        let (cached, prompt) = (served().filter_map(|s| Some((s.cached_tokens?, s.prompt_tokens))))
            .fold((0.0, 0.0), |sum, (cached, all)| (sum.0 + cached as f64, sum.1 + all as f64));
        let per_token = |sample: &Sample| {
            let gaps = sample.output_tokens.checked_sub(1).filter(|gaps| *gaps > 0)?;
            Some((sample.total - sample.first_token?) / gaps as f64)
        };
        let error = |s: &Sample| Some((s.predicted? - s.total).abs() / s.total.max(1.0));
        let (mut served_by, mut first_engines) = (BTreeMap::new(), HashMap::new());
        let stayed = served().filter_map(|sample| {
            let engine = sample.engine.as_ref()?;
            *served_by.entry(engine.clone()).or_default() += 1;
            Some(f64::from(*first_engines.entry(sample.conversation).or_insert(engine) == engine))
        });
        Summary {
            requests: samples.len(),
            served: served().count(),
            shed,
            lost: samples.len() - served().count() - shed,
            on_time,
            goodput_per_s: on_time as f64 * 1000.0 / span,
            turns_per_s: None,
            longest_wait_ms: None,
            first_token_ms: Spread::of(served().filter_map(|sample| sample.first_token)),
            per_token_ms: Spread::of(served().filter_map(per_token)),
            total_ms: Spread::of(served().map(|sample| sample.total)),
            cache_hits: (prompt > 0.0).then(|| cached / prompt),
            stickiness: Spread::of(stayed).map(|spread| spread.mean),
            prediction_error: Spread::of(served().filter_map(error)).map(|spread| spread.mean),
            engine_lateness_ms: None,
            served_by,
            first_error: samples.iter().find_map(|sample| match &sample.fate {
                Fate::Lost(cause) => Some(cause.clone()),
                _ => None,
            }),
        }
    }
}

/// Of each figure, over these seeds.
pub(super) fn medians<const N: usize>(
    seeds: std::ops::Range<u64>,
    figures: impl Fn(u64) -> Result<[f64; N], BenchError> + Sync,
) -> Result<[f64; N], BenchError> {
    let runs = super::parallel::each(&Vec::from_iter(seeds), usize::MAX, |&seed| figures(seed))?;
    Ok(std::array::from_fn(|at| quantile(runs.iter().map(|run| run[at]).collect(), 0.5)))
}

pub(crate) fn quantile(mut values: Vec<f64>, part: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    let rank = (part * values.len() as f64).ceil() as usize;
    values.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_requests_served_in_budget_are_goodput() {
        let sample = |fate, first_token: Ms| Sample {
            fate,
            first_token: Some(first_token),
            total: first_token + 1000.0,
            output_tokens: 11,
            ..Sample::default()
        };
        let samples = [
            sample(Fate::Served, 100.0),
            sample(Fate::Served, 3000.0),
            sample(Fate::Shed, 1.0),
            sample(Fate::Lost("cut".into()), 1.0),
        ];
        let summary = Summary::of(&samples, 2000.0);
        assert_eq!((summary.served, summary.shed, summary.lost, summary.on_time), (2, 1, 1, 1));
        assert_eq!(summary.goodput_per_s, 0.25);
        assert_eq!(summary.first_token_ms.unwrap().p50, 1550.0);
        assert_eq!(summary.per_token_ms.unwrap().mean, 100.0);
    }
}
