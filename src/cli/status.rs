//! `dio status`

use std::io::{Write, stdout};
use std::time::Duration;

use crate::admin::{BackendStatus, PoolStatus, Status};
use crate::config::MemorySize;
use crate::gateway::ClusterStatus;
use crate::journal::{Level, words};
use crate::server::{ControlRequest, GatewayChoice};
use crate::table::{printable, table};

const COLUMNS: [&str; 12] = [
    "BACKEND",
    "STATE",
    "ENGINE",
    "IN FLIGHT",
    "SERVED",
    "FAILED",
    "PREFILL/S",
    "DECODE/S",
    "KV",
    "RESIDENTS",
    "MODELS",
    "ADDRESS",
];
const NAMES_SHOWN: usize = 2;
const RESTING_SHOWN: usize = 4;
const CHANGES_SHOWN: usize = 8;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print JSON, as /debug/status does
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    gateway: GatewayChoice,
}

#[derive(Debug, thiserror::Error)]
#[error("something is wrong")]
pub(super) struct InTrouble;

pub(crate) fn run(args: Args) -> Result<(), Box<dyn std::error::Error>> {
    let status: Status = args.gateway.find()?.ask(&ControlRequest::Status)?;
    let text = if args.json { serde_json::to_string_pretty(&status)? } else { describe(&status) };
    let written = writeln!(stdout(), "{text}");
    if status.troubles.is_empty() { Ok(written?) } else { Err(InTrouble.into()) }
}

fn describe(status: &Status) -> String {
    let Status { version, pid, strategy, queue_depth, totals, backends, .. } = status;
    let uptime = humantime::format_duration(Duration::from_secs(status.uptime_s as u64));
    let sheds = printable(&status.sheds, 400);
    let stopping = if status.ready { "" } else { ", stopping" };
    let mut lines = vec![
        format!("dio {version}, pid {pid}, up {uptime}, {strategy} routing, {sheds}{stopping}"),
        format!(
            "{}, {} failed, {} shed, {queue_depth} queued",
            words::count(totals.requests, "request"),
            totals.failed,
            totals.shed
        ),
    ];
    lines.extend(status.troubles.iter().map(|it| {
        format!(
            "{}: {}",
            if it.level == Level::Error { "ERROR" } else { "WARNING" },
            printable(&it.text, 600)
        )
    }));
    lines.extend(describe_pools(&status.pools));
    lines.push(String::new());
    let rows = [COLUMNS.map(String::from)].into_iter().chain(backends.iter().map(row));
    lines.extend(table(&Vec::from_iter(rows.map(Vec::from)), COLUMNS.len()));
    let reasons = backends.iter().filter_map(|b| {
        Some(format!("{}: {}", b.id, printable(b.reason.as_ref().or(b.slow.as_ref())?, 600)))
    });
    let needs = backends.iter().filter(|it| !it.needs.is_empty());
    let needs = needs.map(|it| format!("{} needs {}", it.id, printable(&it.needs.join(", "), 300)));
    let reasons: Vec<_> = reasons.chain(needs).collect();
    if !reasons.is_empty() {
        lines.push(String::new());
        lines.extend(reasons);
    }
    lines.extend(describe_switching(status));
    lines.extend(describe_holding(status));
    lines.extend(status.cluster.iter().flat_map(describe_cluster));
    lines.join("\n")
}

fn describe_pools(pools: &[PoolStatus]) -> Vec<String> {
    if pools.is_empty() {
        return Vec::new();
    }
    let head =
        ["POOL", "KIND", "SERVING", "QUEUED", "MODELS", "BACKENDS"].map(String::from).to_vec();
    let rows =
        pools.iter().map(|PoolStatus { name, kind, backends, serving, models, queued, .. }| {
            let serving = format!("{serving}/{}", backends.len());
            vec![
                printable(name, 48),
                printable(kind, 12),
                serving,
                queued.to_string(),
                some_of(models),
                some_of(backends),
            ]
        });
    [String::new()]
        .into_iter()
        .chain(table(&Vec::from_iter([head].into_iter().chain(rows)), usize::MAX))
        .collect()
}

fn some_of(names: &[String]) -> String {
    let mut shown: Vec<_> =
        names.iter().take(NAMES_SHOWN).map(|name| printable(name, 48)).collect();
    if let more @ 1.. = names.len().saturating_sub(NAMES_SHOWN) {
        shown.push(format!("+{more}"));
    }
    if shown.is_empty() { "-".into() } else { shown.join(",") }
}

fn describe_cluster(cluster: &ClusterStatus) -> Vec<String> {
    let state = match (cluster.shared, &cluster.reason) {
        (true, _) => match &cluster.warning {
            Some(warning) => format!("shared, but {}", printable(warning, 300)),
            None => "shared".into(),
        },
        (false, Some(reason)) => format!("ALONE, as the store failed: {}", printable(reason, 300)),
        (false, None) => "connecting".into(),
    };
    let head = ["GATEWAY", "VERSION", "IN FLIGHT", "QUEUED"].map(String::from).to_vec();
    let rows = cluster.gateways.iter().map(|it| {
        let name = printable(&it.name, 80) + if it.this { " (this one)" } else { "" };
        vec![name, printable(&it.version, 20), it.in_flight.to_string(), it.queued.to_string()]
    });
    let title = [String::new(), format!("cluster {}: {state}", cluster.name)];
    title.into_iter().chain(table(&Vec::from_iter([head].into_iter().chain(rows)), 2)).collect()
}

fn describe_switching(Status { switching, .. }: &Status) -> Vec<String> {
    let mut rows = vec![["DEVICE", "USED", "IN MEMORY", "RESTING"].map(String::from).to_vec()];
    for device in &switching.devices {
        let list = |is_active: bool, most: usize| {
            let engines = device.engines.iter().filter(|it| it.active == is_active);
            let mut names = Vec::from_iter(engines.clone().take(most).map(|it| {
                let name = printable(it.models.first().unwrap_or(&it.backend), 48);
                if matches!(&*it.state, "awake" | "asleep" | "stopped") {
                    name
                } else {
                    format!("{name} ({})", it.state)
                }
            }));
            names.extend(
                engines.count().checked_sub(most).filter(|&n| n > 0).map(|n| format!("+{n}")),
            );
            if names.is_empty() { "-".into() } else { names.join(", ") }
        };
        let size =
            device.size_bytes.map(|size| format!(" of {}", MemorySize(size))).unwrap_or_default();
        let (name, used) = match &device.name {
            Some(name) => (printable(name, 48), format!("{:.0}%{size}", device.used * 100.0)),
            None => ("(none)".into(), "-".into()),
        };
        rows.push(vec![name, used, list(true, usize::MAX), list(false, RESTING_SHOWN)]);
    }
    if rows.len() == 1 {
        return Vec::new();
    }
    let mut lines = Vec::from_iter([String::new()].into_iter().chain(table(&rows, usize::MAX)));
    lines.extend(
        switching.frozen.then(|| "WARNING: no engine is switched until the store answers".into()),
    );
    lines.extend(switching.waiting.iter().map(|it| {
        let (model, kind) = (printable(&it.model, 48), if it.batch { " batch" } else { "" });
        format!(
            "{}{kind} waiting for {model}, the longest for {}: {}",
            it.requests,
            words::span(it.longest_ms),
            it.reason
        )
    }));
    let news = switching.timeline.iter().rev().filter(|it| !it.text.is_empty()).take(CHANGES_SHOWN);
    let news = Vec::from_iter(news.map(|it| {
        format!("{}  {} {}", words::time(it.at_ms), it.backend, printable(&it.text, 500))
    }));
    lines.extend((!news.is_empty()).then(String::new).into_iter().chain(news.into_iter().rev()));
    lines
}

fn describe_holding(Status { holding, .. }: &Status) -> Vec<String> {
    if holding.count == 0 {
        return Vec::new();
    }
    let (count, tokens) = (holding.count, holding.shortfall_tokens);
    let head = format!("{count} held, who would fit in {tokens} more tokens of KV memory:");
    let held = holding.longest.iter().map(|held| {
        let (id, seconds) = (printable(&held.request_id, 64), held.waited_ms.as_seconds());
        let (model, reason) = (printable(&held.model, 48), held.reason.replace('_', " "));
        format!("  {id}: {} tokens for {model}, {seconds:.0} s, {reason}", held.tokens)
    });
    [String::new(), head].into_iter().chain(held).collect()
}

fn row(backend: &BackendStatus) -> [String; COLUMNS.len()] {
    let per_second = |ms: Option<f64>| ms.map_or("-".into(), |ms| format!("{:.0}", 1e3 / ms));
    [
        backend.id.clone(),
        backend.state.clone(),
        backend.engine.clone(),
        backend.in_flight.to_string()
            + &backend.capacity.map(|most| format!("/{most}")).unwrap_or_default(),
        backend.totals.served.max(backend.totals.replies).to_string(),
        backend.totals.failed.to_string(),
        per_second(backend.prefill_ms.map(|pace| pace.0)),
        per_second(backend.decode_ms.map(|pace| pace.0)),
        backend.kv_usage.map_or("-".into(), |usage| format!("{:.0}%", usage * 100.0)),
        backend.residents.as_ref().map_or("-".into(), |residents| residents.count.to_string()),
        some_of(&backend.models),
        printable(&backend.url, 200),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_engine_cannot_write_to_the_terminal() {
        let mut status = Status::default();
        status.backends.push(BackendStatus {
            id: "gpu0".into(),
            models: vec!["\x1b[2Jmodel".into()],
            reason: Some("bad\r\nnews\u{202e}".into()),
            ..BackendStatus::default()
        });
        let text = describe(&status);
        assert!(
            text.contains(r"\u{1b}[2Jmodel") && text.contains(r"gpu0: bad\r\nnews\u{202e}"),
            "{text}"
        );
    }
}
