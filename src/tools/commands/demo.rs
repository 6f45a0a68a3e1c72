//! `dio demo`: four strategies side by side, on real gateways over simulated engines.

use std::error::Error;

use fastrand::Rng;
use indicatif::ProgressBar;

use dio_mock::{Profile, Spec};

use crate::config::Settings;
use crate::tools::bench::Ms;
use crate::tools::bench::contender::Contender;
use crate::tools::bench::live::{Live, MODEL, Stack};
use crate::tools::bench::models::{self, Cast};
use crate::tools::bench::report::{self, Report};
use crate::tools::bench::scenario::{AGENTS, Becomes, Change, Scenario, Variant, Workload};
use crate::tools::bench::swapping::Swapping;
use crate::tools::bench::traffic::Shape;
use crate::tools::bench::{Row, Runner, progress_bar, suite};

const THROTTLE: f64 = 6.0;
const CROWD_AGENTS: usize = 16;
const CROWD_SPEED: f64 = 20.0;
const MODELS_SPEED: f64 = 40.0;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Seconds for which conversations start
    #[arg(short = 't', long, value_name = "S", default_value_t = 20.0, value_parser = super::bench::within(1.0..=3600.0))]
    duration: f64,
    /// Show more agents than KV memory holds, with and without holding
    #[arg(long, conflicts_with = "duration")]
    crowd: bool,
    /// Show more models than the GPUs hold, beside two other rules for swapping them
    #[arg(long, conflicts_with_all = ["duration", "crowd"])]
    models: bool,
    /// Then keep a gateway and its fleet up, under traffic, until Ctrl-C
    #[arg(long)]
    keep: bool,
    /// The port of the gateway that is kept [default: 8085, or a free one]
    #[arg(short, long)]
    port: Option<u16>,
}

pub(crate) fn run(args: Args) -> Result<(), Box<dyn Error>> {
    if args.crowd {
        compare_holding()?;
    } else if args.models {
        compare_swapping()?;
    } else {
        compare_strategies(args.duration * 1e3)?;
    }
    if !args.keep {
        println!("\n`dio demo --keep` leaves a gateway up, to try with curl and the dashboard.");
        if !args.crowd {
            println!("`dio demo --crowd` shows agents whose contexts outgrow KV memory.");
        }
        if !args.models {
            println!("`dio demo --models` shows more models than the GPUs hold.");
        }
        return Ok(());
    }
    let port = args.port.unwrap_or_else(|| Stack::port_near(Settings::default().port));
    if args.crowd {
        return keep(port, "its agents outgrow KV memory", CROWD_SPEED / 4.0, |seed| {
            crowd(seed, 3600e3)
        });
    }
    if args.models {
        return keep(port, "six models take turns on three GPUs", MODELS_SPEED / 10.0, |seed| {
            many_models(seed, 3600e3)
        });
    }
    const CYCLE: Ms = 50e3;
    let cycles = (0..12).map(|cycle| f64::from(cycle) * CYCLE);
    let throttles: Vec<_> = cycles.map(|start| start + 15e3..start + 35e3).collect();
    let traffic = |seed| scenario(seed, CYCLE * throttles.len() as f64, &throttles);
    keep(port, "engine e0 is throttled for 20 s in every 50", 1.0, traffic)
}

fn compare_holding() -> Result<(), Box<dyn Error>> {
    println!(
        "Two gateways, each with one simulated 32B engine, serve {CROWD_AGENTS} agents for 15 minutes,\n\
         played {CROWD_SPEED} times faster. The agents' contexts soon outgrow the engine's KV memory.\n"
    );
    let without = Contender::parse(suite::NOT_HOLDING)?.named("without holding");
    let contenders = vec![Contender::parse("phased")?.named("default"), without];
    let runner = Runner { live: Some(Live::at_speed(CROWD_SPEED)), parallel: 2, budget: 2000.0 };
    let row = Row { label: "crowd".into(), scenarios: vec![crowd(1, 900e3)], contenders };
    let report = Report {
        method: "Measured, and scaled back to the engine's own time".into(),
        budget_ms: runner.budget,
        cells: runner.run(&[row], &progress_bar())?,
    };
    super::bench::print(&report, report::CROWD)?;
    println!(
        "\nWithout holding, each agent finds its context evicted, and rebuilding it evicts the next.\n\
         By default, agents take turns in memory, and those that are in it keep their cache."
    );
    Ok(())
}

fn compare_swapping() -> Result<(), Box<dyn Error>> {
    println!(
        "Three simulated GPUs hold one model each, and people use six. A switch takes 40 s.\n\
         The same 20 minutes are played {MODELS_SPEED} times faster, through a gateway and under two other rules.\n"
    );
    let row =
        models::Row { label: "3 GPUs, 6 models, 40 s", scenarios: vec![many_models(1, 1200e3)] };
    let runner = models::Runner { live: Some(Live::at_speed(MODELS_SPEED)), parallel: 3 };
    print!("{}", runner.table(&[row], &progress_bar())?);
    println!(
        "\nThe other rules keep each model on one GPU, the best one in hindsight. dio wakes a model\n\
         wherever nobody is expected back, and lets one that is in use stay for a while."
    );
    Ok(())
}

fn many_models(seed: u64, duration: Ms) -> Scenario {
    Cast::new(seed, (3, 6), 40e3, duration, Profile::H100With8B.spec())
        .people(50e3, 0..6)
        .scenario()
}

fn crowd(seed: u64, duration: Ms) -> Scenario {
    let (engines, agents, duration) = (Some(1), Some(CROWD_AGENTS), Some(duration));
    Workload::Crowd
        .scenario(Variant { seed, engines, agents, duration, ..Variant::default() }, None)
}

fn compare_strategies(duration: Ms) -> Result<(), Box<dyn Error>> {
    let scenario = scenario(1, duration, &[duration * 0.4..duration * 1.1]);
    println!(
        "Four gateways, each with its own strategy and four simulated engines, get the same {} \
         requests\nof agent conversations. Midway, engine 0 becomes {THROTTLE} times slower for a while.\n",
        scenario.requests()
    );
    let contenders = suite::parse(&["phased", "nlms", "sticky", "round_robin"])?;
    let runner = Runner { live: Some(Live::at_speed(1.0)), parallel: 4, budget: 2000.0 };
    let row = Row { label: "demo".into(), scenarios: vec![scenario], contenders };
    let report = Report {
        method: "Measured over all of those requests".into(),
        budget_ms: runner.budget,
        cells: runner.run(&[row], &progress_bar())?,
    };
    use report::{CACHE_HITS, FIRST_MEAN, FIRST_P99, TOTAL_MEAN, TOTAL_P99};
    super::bench::print(&report, &[FIRST_MEAN, FIRST_P99, TOTAL_MEAN, TOTAL_P99, CACHE_HITS])?;
    println!(
        "\nround_robin scatters each conversation, so engines compute its history again.\n\
         sticky keeps the cache, but stays on the slow engine.\n\
         nlms learns speed, but sees only the opening of a prompt.\n\
         phased, the default, prices both the cache and the speed."
    );
    Ok(())
}

fn keep(
    port: u16,
    about: &str,
    speed: f64,
    traffic: impl Fn(u64) -> Scenario,
) -> Result<(), Box<dyn Error>> {
    let first = traffic(0);
    let mut stack = Stack::start(&first, &Contender::parse("phased")?.kind, speed, Some(port))?;
    let model = first.swapping.map_or(MODEL.into(), |it| Swapping::model_name(it.models - 1));
    println!(
        "\nA gateway is up, with traffic; {about}. Ctrl-C ends it.\n\n  \
         curl -i {}/v1/chat/completions -H 'Content-Type: application/json' \\\n    \
         -d '{{\"model\": \"{model}\", \"messages\": [{{\"role\": \"user\", \"content\": \"Hello\"}}]}}'\n",
        stack.url
    );
    if let Some(admin) = stack.admin_url() {
        println!("  Dashboard: {admin}/dashboard\n  Also try: dio status, dio events, dio explain");
    }
    for seed in 0.. {
        Live::at_speed(speed).run_on(&stack, &traffic(seed), &ProgressBar::hidden())?;
        if let Some(reason) = stack.has_stopped() {
            return Err(reason.into());
        }
    }
    Ok(())
}

fn scenario(seed: u64, duration: Ms, throttles: &[std::ops::Range<Ms>]) -> Scenario {
    let shape = Shape { rate: 2.5, most_turns: 9, reply_tokens: 60.0, pause: 400.0, ..AGENTS };
    let traffic = shape.draw(0.0..duration, &mut Rng::with_seed(seed));
    let changes = throttles.iter().flat_map(|span| [(span.start, THROTTLE), (span.end, 1.0)]);
    let changes = changes.map(|(at, factor)| Change { at, engine: 0, to: Becomes::Slower(factor) });
    Scenario { changes: changes.collect(), ..Scenario::new(seed, traffic, vec![Spec::GPU; 4]) }
}
