//! `dio_engines_needed`, against the fewest simulated engines that hold the budget. In virtual time.

use clap::ValueEnum;
use dio_mock::{Profile, Spec};
use fastrand::Rng;

use super::contender::Kind;
use super::error::BenchError;
use super::measure::{medians, quantile};
use super::scenario::{AGENTS, Scenario};
use super::traffic::Shape;
use super::{Ms, sim};

/// The gateway's own, when none is set.
const BUDGET: Ms = 5000.0;
const DURATION: Ms = 180e3;
const MOST_ENGINES: usize = 64;
const LOADS: [(&str, Shape); 3] = [
    ("60 prompts of 2,000 tokens a second, replies of 60", Shape::unrelated(60.0, 2000.0, 60.0)),
    ("40 prompts of 300 tokens a second, replies of 400", Shape::unrelated(40.0, 300.0, 400.0)),
    ("4 new agent conversations a second", Shape { rate: 4.0, ..AGENTS }),
];

struct FleetTrial {
    first_token_p95: Ms,
    /// Its median over the last two thirds of the arrivals.
    gauge: f64,
}

/// A Markdown table. The gauge is read on the right fleet, and on one that is too small or too large.
pub(crate) fn table() -> Result<String, BenchError> {
    let mut table =
        "| profile | load | fewest that hold it | the gauge there | on two thirds of them \
        | on twice as many |\n|---|---|--:|--:|--:|--:|\n"
            .to_owned();
    for profile in Profile::value_variants() {
        let name =
            profile.to_possible_value().map(|it| it.get_name().to_owned()).unwrap_or_default();
        for (label, shape) in LOADS {
            let [fewest, there, under, over] =
                medians(1..2, |seed| figures(profile.spec(), shape, seed))?;
            table += &format!("| {name} | {label} | {fewest} | {there} | {under} | {over} |\n");
        }
    }
    Ok(table)
}

fn figures(engine: Spec, shape: Shape, seed: u64) -> Result<[f64; 4], BenchError> {
    let conversations = shape.draw(0.0..DURATION, &mut Rng::with_seed(seed));
    let on = |engines: usize| {
        let scenario = Scenario::new(seed, conversations.clone(), vec![engine; engines]);
        let scenario = Scenario { patience: DURATION, ..scenario };
        let run = sim::observe(&scenario, &Kind::Dio { settings: "{}".into(), gateways: 1 }, None)?;
        let first_tokens = run.samples.iter().map(|it| it.first_token.unwrap_or(Ms::INFINITY));
        let seconds = (DURATION / 1e3) as usize;
        let gauge = run.engines_needed.into_iter().take(seconds).skip(seconds / 3);
        Ok::<_, BenchError>(FleetTrial {
            first_token_p95: quantile(first_tokens.collect(), 0.95),
            gauge: quantile(gauge.collect(), 0.5),
        })
    };
    let mut fewest = (on(MOST_ENGINES / 4)?.gauge as usize).clamp(1, MOST_ENGINES);
    while fewest < MOST_ENGINES && on(fewest)?.first_token_p95 > BUDGET {
        fewest += 1;
    }
    while fewest > 1 && on(fewest - 1)?.first_token_p95 <= BUDGET {
        fewest -= 1;
    }
    Ok([
        fewest as f64,
        on(fewest)?.gauge,
        on((fewest * 2 / 3).max(1))?.gauge,
        on(2 * fewest)?.gauge,
    ])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gauge_is_within_one_engine_of_the_fewest_that_hold_the_budget() {
        let shape = Shape::unrelated(6.0, 8000.0, 10.0);
        let [fewest, there, ..] = figures(Profile::TwoH100With32B.spec(), shape, 1).unwrap();
        assert!(fewest > 2.0 && (fewest - there).abs() <= 1.0, "{fewest}, {there}");
    }
}
