//! `dio bench`: compares routers on seeded workloads.

use std::error::Error;
use std::fs::File;
use std::io::{self, BufReader, Write};
use std::ops::{Range, RangeInclusive};
use std::path::{Path, PathBuf};

use dio_mock::{Profile, SpecFlags};

use crate::tools::bench::contender::Contender;
use crate::tools::bench::live::Live;
use crate::tools::bench::report::{self, Column, Report};
use crate::tools::bench::scenario::{Variant, Workload};
use crate::tools::bench::suite::{Plan, Suite};
use crate::tools::bench::trace::Trace;
use crate::tools::bench::{
    Runner, chart, decisions, gateways, models, parallel, progress_bar, sizing, teams,
};
use crate::trace::BadTrace;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  \
    dio bench                                 the routing code in virtual time\n  \
    dio bench crowds                          agents whose contexts outgrow KV memory\n  \
    dio bench --live -w agents                real gateways on simulated engines\n  \
    dio bench --url http://localhost:8085     your own fleet")]
pub(crate) struct Args {
    #[arg(value_enum, default_value_t = Suite::Routing)]
    suite: Suite,
    /// Workloads to run in place of the suite's [default with --url: agents, or the trace]
    #[arg(short, long, value_enum, value_delimiter = ',', value_name = "NAME")]
    workload: Vec<Workload>,
    /// A strategy, as NAME[,SECTION.KEY=VALUE]...; or lmetric or cache_aware. Repeat for more
    #[arg(short, long, value_name = "NAME", value_parser = Contender::parse)]
    router: Vec<Contender>,
    /// A Mooncake-format trace, for the workloads that replay one
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Multiples of each workload's arrival rate
    #[arg(long, value_delimiter = ',', value_name = "X", value_parser = within(0.001..=100.0))]
    load: Vec<f64>,
    /// Sizes of a crowd [default: the workload's]
    #[arg(long, value_delimiter = ',', value_name = "N", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    agents: Vec<u32>,
    /// Seconds for which conversations start [default: the workload's]
    #[arg(long, value_name = "S", value_parser = within(0.1..=86_400.0))]
    duration: Option<f64>,
    /// The first seed [default: 1; with --url a random one, so that caches start cold]
    #[arg(long, value_name = "N")]
    seed: Option<u32>,
    /// How many seeds to take the median of [default: 3; with --url 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1000))]
    seeds: Option<u32>,
    /// The first token's budget, for goodput and the admission suite
    #[arg(long, value_name = "MS", default_value_t = 2000.0, value_parser = within(1.0..=1e7))]
    budget_ms: f64,
    /// Write NAME.json and NAME.svg [default with --url: dio-bench]
    #[arg(short, long, value_name = "NAME")]
    out: Option<PathBuf>,
    /// Runs at once [default: one a core; live, one for each router; with --url, one]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=256))]
    parallel: Option<u32>,
    /// Only time how long the router takes to choose among many backends
    #[arg(long, exclusive = true)]
    decisions: bool,
    /// Only measure priority and shares among named clients, in virtual time
    #[arg(long, exclusive = true)]
    teams: bool,
    /// Only compare several gateways with one, in virtual time: 3 on a few engines, or 16 on 512
    #[arg(long, exclusive = true, value_name = "N", value_parser = ["3", "16"])]
    gateways: Option<String>,
    /// Only compare rules for more models than the GPUs hold. It takes --trace, --speed, the seeds and the engines' flags
    #[arg(long, conflicts_with_all = ["workload", "router", "load", "agents", "duration", "out", "exec", "url", "engines"])]
    models: bool,
    /// Only hold dio_engines_needed against the fewest engines that suffice, in virtual time
    #[arg(long, exclusive = true)]
    sizing: bool,

    /// Run real gateways on simulated engines, in real time
    #[arg(long, help_heading = "Live")]
    live: bool,
    /// Run a router that COMMAND starts on $PORT for the URLs in $BACKENDS; it also gets $SPEED, and the first engine's constants in $ENGINE
    #[arg(long, value_name = "NAME=COMMAND", value_parser = Contender::command, help_heading = "Live")]
    exec: Vec<Contender>,
    /// Send the workload to this OpenAI URL; repeat to compare
    #[arg(long, value_parser = Contender::url, conflicts_with_all = ["router", "exec", "speed"], help_heading = "Live")]
    url: Vec<Contender>,
    /// The model to ask for [default: the first that the URL lists]
    #[arg(long, value_name = "NAME", requires = "url", help_heading = "Live")]
    model: Option<String>,
    /// The bearer token for --url
    #[arg(long, value_name = "KEY", help_heading = "Live")]
    api_key: Option<String>,
    /// Set each reply's length with max_tokens and ignore_eos, which a router can read too
    #[arg(long, requires = "url", help_heading = "Live")]
    exact_lengths: bool,
    /// Run engines and arrivals this many times faster, and scale the figures back
    #[arg(long, value_name = "X", value_parser = within(0.1..=100.0), help_heading = "Live")]
    speed: Option<f64>,

    /// Engines in the fleet; traffic grows with it [default: the workload's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1024), help_heading = "Simulated engines")]
    engines: Option<u32>,
    /// Have replies say their cached tokens, as vLLM's do with --enable-prompt-tokens-details
    #[arg(long, help_heading = "Simulated engines")]
    report_cached_tokens: bool,
    #[command(flatten, next_help_heading = "Simulated engines")]
    engine: SpecFlags,
}

#[derive(Debug, thiserror::Error)]
enum CommandError {
    #[error("{}: {}", .0.display(), .1)]
    File(PathBuf, io::Error),
    #[error("{}: {}", .0.display(), .1)]
    Trace(PathBuf, BadTrace),
    #[error("the {} workload needs --trace FILE", .0.name())]
    NoTrace(Workload),
    #[error("no line of the trace has a `session`, so it cannot be replayed turn by turn")]
    NoSessions,
    #[error("--agents is for crowds, as in `dio bench crowds -w crowd`")]
    NoCrowd,
    #[error("a run would have no request: raise --duration or --load")]
    NoRequests,
    #[error("{0} served no request")]
    NoneServed(String),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
}

#[derive(Debug, thiserror::Error)]
#[error("not a number from {} to {}", .0.start(), .0.end())]
pub(super) struct OutOfRange(RangeInclusive<f64>);

pub(crate) fn run(mut args: Args) -> Result<(), Box<dyn Error>> {
    if args.suite == Suite::Routing
        && !args.workload.is_empty()
        && args.workload.iter().all(|w| w.is_crowd())
    {
        args.suite = Suite::Crowds;
    }
    if args.decisions {
        return Ok(write!(io::stdout(), "{}", decisions::table()?)?);
    }
    if let Some(count) = &args.gateways {
        return Ok(write!(io::stdout(), "{}", gateways::table(count == "16")?)?);
    }
    if args.sizing {
        return Ok(write!(io::stdout(), "{}", sizing::table()?)?);
    }
    if args.teams {
        return Ok(write!(io::stdout(), "{}", teams::tables(&progress_bar())?)?);
    }
    let own_fleet = !args.url.is_empty();
    let plan = plan(&args)?;
    if args.models {
        return compare_swapping(&args, &plan);
    }
    let rows = args.suite.rows(&plan, args.budget_ms)?;
    if rows.iter().flat_map(|row| &row.scenarios).any(|scenario| scenario.requests() == 0) {
        return Err(CommandError::NoRequests.into());
    }
    let speed = args.speed.unwrap_or(1.0);
    let (method, usual_parallel) = match (own_fleet, plan.live) {
        (true, _) => ("Live".to_owned(), 1),
        (false, true) => (
            format!("Simulated engines, over HTTP at {speed}x speed"),
            rows.first().map_or(1, |row| row.contenders.len()),
        ),
        (false, false) => ("Simulated engines, in virtual time".to_owned(), parallel::cores()),
    };
    let method = match (plan.seeds.start, plan.seeds.end - 1) {
        (first, last) if first == last => format!("{method}; seed {first}"),
        (first, last) => format!("{method}; median of seeds {first} to {last}"),
    };
    let Args { model, api_key: key, exact_lengths, .. } = args;
    let runner = Runner {
        live: plan.live.then_some(Live { speed, model, key, exact_lengths }),
        parallel: args.parallel.map_or(usual_parallel, |count| count as usize),
        budget: args.budget_ms,
    };
    let out = args.out.or(own_fleet.then(|| "dio-bench".into()));
    // Found out before the run, not after it.
    if let Some(folder) = out.as_deref().and_then(Path::parent) {
        std::fs::create_dir_all(folder)
            .map_err(|cause| CommandError::File(folder.into(), cause))?;
    }
    let cells = runner.run(&rows, &progress_bar())?;
    let report = Report { method, budget_ms: args.budget_ms, cells };
    let columns = match args.suite {
        Suite::Crowds => report::CROWD,
        _ if own_fleet => report::EVERYTHING,
        suite => suite.columns(),
    };
    let saved = out.map(|out| save(&report, args.suite, &out)).transpose();
    print(&report, columns)?;
    Ok(saved.map(drop)?)
}

fn compare_swapping(args: &Args, plan: &Plan) -> Result<(), Box<dyn Error>> {
    let recorded =
        plan.trace.as_ref().map(|it| it.sessions().ok_or(CommandError::NoSessions)).transpose()?;
    let engine = args.engine.over(Profile::H100With8B.spec());
    let rows = models::rows(plan.seeds.clone(), engine, recorded.as_ref());
    let speed = args.speed.unwrap_or(1.0);
    let (live, method, usual_parallel) = match plan.live {
        true => (Some(Live::at_speed(speed)), format!("over HTTP at {speed}x speed"), 9),
        false => (None, "in virtual time".into(), parallel::cores()),
    };
    let runner = models::Runner {
        live,
        parallel: args.parallel.map_or(usual_parallel, |count| count as usize),
    };
    let (table, Range { start, end }) = (runner.table(&rows, &progress_bar())?, &plan.seeds);
    Ok(write!(
        io::stdout(),
        "Simulated engines, {method}; median of seeds {start} to {}.\n\n{table}",
        end - 1
    )?)
}

/// Fails if a run lost requests and served none, as with a wrong URL.
pub(super) fn print(report: &Report, columns: &[Column]) -> Result<(), Box<dyn Error>> {
    write!(io::stdout(), "{}. Times in ms.\n\n{}", report.method, report.table(columns))?;
    match report.cells.iter().find(|cell| cell.summary.served == 0 && cell.summary.lost > 0) {
        Some(cell) => Err(CommandError::NoneServed(cell.router.clone()).into()),
        None => Ok(()),
    }
}

fn plan(args: &Args) -> Result<Plan, CommandError> {
    let own_fleet = !args.url.is_empty();
    let read = |path: &PathBuf| {
        let file = File::open(path).map_err(|cause| CommandError::File(path.clone(), cause))?;
        Trace::read(BufReader::new(file)).map_err(|cause| CommandError::Trace(path.clone(), cause))
    };
    let trace = args.trace.as_ref().map(read).transpose()?;
    let mut workloads = args.workload.clone();
    if own_fleet && workloads.is_empty() {
        workloads.push(match (args.suite, trace.is_some()) {
            (Suite::Crowds, true) => Workload::CrowdTrace,
            (Suite::Crowds, false) => Workload::Crowd,
            (_, true) => Workload::Trace,
            (_, false) => Workload::Agents,
        });
    }
    if let (None, Some(workload)) = (&trace, workloads.iter().find(|w| w.needs_trace())) {
        return Err(CommandError::NoTrace(*workload));
    }
    let replays_sessions = match workloads.is_empty() {
        true => args.suite == Suite::Crowds,
        false => workloads.iter().any(|w| w.is_crowd() && w.needs_trace()),
    };
    if replays_sessions && trace.as_ref().is_some_and(|trace| trace.sessions().is_none()) {
        return Err(CommandError::NoSessions);
    }
    if !args.agents.is_empty()
        && (args.suite != Suite::Crowds || !workloads.iter().all(|w| w.is_crowd()))
    {
        return Err(CommandError::NoCrowd);
    }
    let contenders = [&args.router[..], &args.exec, &args.url].concat();
    let first = u64::from(args.seed.unwrap_or(if own_fleet { fastrand::u32(..) } else { 1 }));
    Ok(Plan {
        workloads,
        contenders,
        loads: args.load.clone(),
        agents: args.agents.iter().map(|&count| count as usize).collect(),
        seeds: first..first + u64::from(args.seeds.unwrap_or(if own_fleet { 1 } else { 3 })),
        variant: Variant {
            engines: args.engines.map(|count| count as usize),
            duration: args.duration.map(|seconds| seconds * 1e3),
            engine: args.engine,
            reports_cached: args.report_cached_tokens,
            ..Variant::default()
        },
        trace,
        live: args.live || own_fleet || !args.exec.is_empty() || args.speed.is_some(),
    })
}

fn save(report: &Report, suite: Suite, name: &Path) -> Result<(), CommandError> {
    let json = serde_json::to_string_pretty(report)?;
    let stem = match name.extension().and_then(|extension| extension.to_str()) {
        Some("json" | "svg") => name.with_extension(""),
        _ => name.into(),
    };
    for (extension, text) in [(".json", json), (".svg", chart::svg(report, suite.charted()))] {
        let mut path = stem.clone().into_os_string();
        path.push(extension);
        std::fs::write(&path, text)
            .map_err(|cause| CommandError::File(path.clone().into(), cause))?;
        eprintln!("wrote {}", path.display());
    }
    Ok(())
}

pub(super) fn within(
    range: RangeInclusive<f64>,
) -> impl Fn(&str) -> Result<f64, OutOfRange> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| OutOfRange(range.clone()))
    }
}
