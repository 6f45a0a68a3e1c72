//! The gateway and its simulator, for other programs.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use clap::ValueEnum;
use pingora::server::Server;

use crate::bench::contender::{Contender, Kind};
use crate::bench::scenario::{Variant, Workload};
use crate::bench::{Row, Runner};
use crate::gateway::Gateway;
use crate::routing::Policy;

/// Why the gateway could not be mounted, or a simulation not be run.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

fn error(cause: impl ToString) -> Error {
    Error(cause.to_string())
}

/// Adds the gateway to a Pingora server: its listeners, and the services that watch the fleet.
///
/// `config` is the text of a `dio.yaml`; `DIO_*` variables are not read. The server's own threads,
/// signals and shutdown apply, so `dio reload`, `dio upgrade` and the state file do not.
pub fn mount(server: &mut Server, config: &str, policy: Policy) -> Result<(), Error> {
    let loaded = crate::config::from_yaml(config, "config").map_err(error)?;
    loaded.notices.iter().for_each(|notice| log::warn!("{notice}"));
    let gateway = Gateway::new(Arc::new(loaded.settings), policy).map_err(error)?;
    crate::lifecycle::mount(server, &gateway).map_err(error)?;
    gateway.ready.store(true, Relaxed);
    Ok(())
}

/// Latencies on simulated engines, in milliseconds.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Simulation {
    /// Mean time to the first token.
    pub first_token_mean_ms: f64,
    /// Its 99th percentile.
    pub first_token_p99_ms: f64,
    /// Mean time to the end of the reply.
    pub total_mean_ms: f64,
    /// Its 99th percentile.
    pub total_p99_ms: f64,
}

/// Runs a workload of `dio bench`, such as `agents` or `agents-mixed`, in virtual time.
pub fn simulate(policy: &Policy, workload: &str, seed: u32) -> Result<Simulation, Error> {
    let known =
        Workload::from_str(workload, true).ok().filter(|&workload| workload != Workload::Trace);
    let known = known.ok_or_else(|| {
        error(format!("there is no workload {workload:?} that runs without a file"))
    })?;
    let row = Row {
        label: workload.into(),
        scenarios: vec![known.scenario(Variant { seed: seed.into(), ..Variant::default() }, None)],
        contenders: vec![Contender { name: "policy".into(), kind: Kind::Custom(policy.clone()) }],
    };
    let runner = Runner { live: None, parallel: 1, budget: f64::INFINITY };
    let cells = runner.run(&[row], &indicatif::ProgressBar::hidden()).map_err(error)?;
    let spreads =
        cells.first().and_then(|cell| cell.summary.first_token_ms.zip(cell.summary.total_ms));
    let (first_token, total) = spreads.ok_or_else(|| error("no request was served"))?;
    Ok(Simulation {
        first_token_mean_ms: first_token.mean,
        first_token_p99_ms: first_token.p99,
        total_mean_ms: total.mean,
        total_p99_ms: total.p99,
    })
}
