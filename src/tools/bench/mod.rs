//! Benchmarks: one set of seeded workloads, run in virtual time ([`sim`]) or over HTTP ([`live`]).

pub(crate) mod chart;
#[cfg(test)]
mod claims;
pub(crate) mod contender;
pub(crate) mod crowd;
#[cfg(test)]
mod crowd_claims;
pub(crate) mod decisions;
pub(crate) mod error;
mod faults;
pub(crate) mod gateways;
pub(crate) mod live;
pub(crate) mod measure;
pub(crate) mod models;
pub(crate) mod parallel;
pub(crate) mod report;
mod rivals;
pub(crate) mod scenario;
pub(crate) mod sim;
pub(crate) mod sizing;
pub(crate) mod suite;
pub(crate) mod swapping;
pub(crate) mod teams;
pub(crate) mod trace;
pub(crate) mod traffic;

use indicatif::{ProgressBar, ProgressStyle};

use contender::Contender;
use error::BenchError;
use live::Live;
use measure::Summary;
use report::Cell;
use scenario::Scenario;

/// Milliseconds in a scenario or a report, where they are plain numbers to draw and to average.
pub(crate) type Ms = f64;

/// A line of the report: a scenario for each seed, and the routers that each get all of them.
pub(crate) struct Row {
    pub(crate) label: String,
    pub(crate) scenarios: Vec<Scenario>,
    pub(crate) contenders: Vec<Contender>,
}

pub(crate) struct Runner {
    /// `None` is virtual time.
    pub(crate) live: Option<Live>,
    /// Runs at once.
    pub(crate) parallel: usize,
    /// For the first token; goodput counts the requests within it.
    pub(crate) budget: Ms,
}

impl Runner {
    pub(crate) fn run(
        &self,
        rows: &[Row],
        progress: &ProgressBar,
    ) -> Result<Vec<Cell>, BenchError> {
        let mut runs = Vec::new();
        for row in rows {
            for scenario in &row.scenarios {
                runs.extend(row.contenders.iter().map(|contender| (row, scenario, contender)));
            }
        }
        progress.set_length(runs.iter().map(|(_, scenario, _)| scenario.requests() as u64).sum());
        let cells = parallel::each(&runs, self.parallel, |(row, scenario, contender)| {
            progress.set_message(row.label.clone());
            let (row, router) = (row.label.clone(), contender.name.clone());
            match self.run_one(scenario, contender, progress) {
                Ok(summary) => Ok(Cell { row, router, seed: scenario.seed, summary }),
                Err(cause) => Err(BenchError::InRunOf { router, cause: Box::new(cause) }),
            }
        });
        progress.finish_and_clear();
        cells
    }

    fn run_one(
        &self,
        scenario: &Scenario,
        contender: &Contender,
        progress: &ProgressBar,
    ) -> Result<Summary, BenchError> {
        if let Some(live) = &self.live {
            return live.run(scenario, contender, self.budget, progress);
        }
        let samples = sim::run(scenario, &contender.kind)?;
        progress.inc(scenario.requests() as u64);
        Ok(Summary::of_run(scenario, &samples, self.budget))
    }
}

/// Drawn on stderr, if that is a terminal.
pub(crate) fn progress_bar() -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:32} {pos}/{len} requests {elapsed} {msg}");
    ProgressBar::new(0).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}
