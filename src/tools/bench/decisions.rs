//! How long the router takes to choose a backend, with hashing left out.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use fastrand::Rng;

use super::error::BenchError;
use super::measure::Spread;
use crate::api::PromptHasher;
use crate::config::{Address, BackendSpec, Settings};
use crate::engines::Probe;
use crate::model::{self, ByteCount, Millis, Usage};
use crate::routing::*;

const DECISIONS: usize = 20_000;
const OPEN_PER_BACKEND: usize = 4;
const TURNS: usize = 5;

/// A Markdown table, at a tenth of, at, and at ten times the usual size.
pub(crate) fn table() -> Result<String, BenchError> {
    let mut table =
        "| backends | prompt, KB | mean, µs | p50 | p99 |\n|--:|--:|--:|--:|--:|\n".to_owned();
    for (backends, kilobytes) in [(26, 100), (256, 100), (2560, 100), (256, 10), (256, 1000)] {
        let Spread { mean, p50, p99 } = microseconds(backends, kilobytes * 1000)?;
        table += &format!("| {backends} | {kilobytes} | {mean:.1} | {p50:.1} | {p99:.1} |\n");
    }
    Ok(table)
}

/// Conversations whose first fifth is one system prompt, which every backend comes to hold.
fn microseconds(backends: usize, bytes: usize) -> Result<Spread, BenchError> {
    let router = fleet(backends)?;
    let pool = router.resolve(None, &router.settings()).map_err(|_| BenchError::NotRouted)?;
    let (mut rng, mut open, mut times) = (Rng::with_seed(1), VecDeque::new(), Vec::new());
    let mut text = vec![0; bytes];
    for index in 0..2 * DECISIONS {
        let (now, turn) = (
            model::Instant::START + Millis(60e3 + index as f64 * 1000.0 / backends as f64),
            index % TURNS,
        );
        if turn == 0 {
            rng.fill(&mut text[bytes / 5..][..8]);
        }
        let mut hasher = PromptHasher::new(0);
        hasher.text(&text[..bytes - (TURNS - 1 - turn) * bytes / 50]);
        let request = Arc::new(Request { prompt: hasher.finish(), ..Request::default() });
        let (pool, settings) = (pool.clone(), router.settings());
        let query = BackendQuery::new(request, pool, settings);
        let began = Instant::now();
        let routed = router.route(&query, now, &mut rng);
        times.push(began.elapsed().as_secs_f64() * 1e6);
        let Routed::Go(assignment) = routed else { return Err(BenchError::NotRouted) };
        open.push_back(assignment);
        if open.len() > OPEN_PER_BACKEND * backends
            && let Some(assignment) = open.pop_front()
        {
            assignment.finish(Usage::default(), ByteCount(400), now).learn(&router.history);
        }
    }
    Spread::of(times.into_iter().skip(DECISIONS)).ok_or(BenchError::NotRouted)
}

fn fleet(backends: usize) -> Result<Router, BenchError> {
    let router = Router::new(Arc::new(Settings::default()), Policy::default(), 0);
    let member = |index| {
        let spec = BackendSpec::new(format!("e{index}"), Address::parse(&format!("e{index}:80"))?);
        Ok(Member::new(BackendSpec { models: vec!["model".into()], ..spec }, Vec::new()))
    };
    router.set_backends(
        (0..backends).map(member).collect::<Result<_, BenchError>>()?,
        model::Instant::START,
    );
    router
        .backends()
        .iter()
        .for_each(|backend| router.report_probe(backend, Probe::Up, model::Instant::START));
    Ok(router)
}
