//! Gateways that take requests in turn, with a store and without, beside one. In virtual time.
//!
//! Each gateway reads all that is written, so the store's traffic grows with their number.

use super::contender::Kind;
use super::error::BenchError;
use super::measure::{Spread, Summary, medians};
use super::scenario::{Variant, Workload};
use super::{Ms, sim};

/// The store's delay: none for no store, then one in the same zone, and a far or slow one.
const DELAYS: [Option<Ms>; 3] = [None, Some(1.0), Some(50.0)];

/// A Markdown table, each figure over that of one gateway.
pub(crate) fn table(is_large: bool) -> Result<String, BenchError> {
    let mut table =
        "| workload | engines | gateways | store's delay, ms | mean | p99 | turns a second \
        | bytes written a request | MB a minute |\n|---|--:|--:|--:|--:|--:|--:|--:|--:|\n"
            .to_owned();
    let rows: &[_] = match is_large {
        true => &[(Workload::AgentsMixed, 512, 16)],
        false => {
            &[(Workload::Agents, 4, 3), (Workload::AgentsMixed, 4, 3), (Workload::Crowd, 3, 3)]
        }
    };
    for &(workload, engines, gateways) in rows {
        let all: [f64; 15] = medians(if is_large { 1..2 } else { 1..4 }, |seed| {
            let scenario = workload
                .scenario(Variant { seed, engines: Some(engines), ..Variant::default() }, None);
            let figures = |gateways, delay| {
                let run =
                    sim::observe(&scenario, &Kind::Dio { settings: "{}".into(), gateways }, delay)?;
                let total = Spread::of(run.samples.iter().map(|it| it.total)).unwrap_or_default();
                let turns =
                    Summary::of_run(&scenario, &run.samples, 0.0).turns_per_s.unwrap_or(f64::NAN);
                let minutes =
                    run.samples.iter().map(|it| it.sent + it.total).fold(0.0, Ms::max) / 60e3;
                let bytes = run.store_bytes as f64;
                Ok::<_, BenchError>([
                    total.mean,
                    total.p99,
                    turns,
                    bytes / run.samples.len() as f64,
                    bytes / 1e6 / minutes,
                ])
            };
            let (one, mut all) = (figures(1, None)?, [0.0; 15]);
            for (delay, row) in DELAYS.into_iter().zip(all.as_chunks_mut::<5>().0) {
                *row = figures(gateways, delay)?;
                row.iter_mut().zip(&one[..3]).for_each(|(figure, of_one)| *figure /= of_one);
            }
            Ok(all)
        })?;
        for (delay, [mean, p99, turns, bytes, megabytes]) in
            DELAYS.into_iter().zip(all.as_chunks::<5>().0)
        {
            let (name, delay) =
                (workload.name(), delay.map_or("no store".into(), |ms| ms.to_string()));
            let turns = if turns.is_nan() { String::new() } else { format!("{turns:.2}") };
            table += &format!(
                "| {name} | {engines} | {gateways} | {delay} | {mean:.2} | {p99:.2} | {turns} | {bytes:.0} | {megabytes:.1} |\n"
            );
        }
    }
    Ok(table)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn three_gateways_with_a_store_route_as_one_does() {
        let scenario = Workload::AgentsMixed.scenario(Variant::default(), None);
        let [one, alone, shared] =
            [(1, None), (3, None), (3, Some(1.0))].map(|(gateways, delay)| {
                let run =
                    sim::observe(&scenario, &Kind::Dio { settings: "{}".into(), gateways }, delay)
                        .unwrap();
                Spread::of(run.samples.iter().map(|it| it.total)).unwrap().mean
            });
        assert!(shared < 1.08 * one && shared < alone, "{one} {alone} {shared}");
    }
}
