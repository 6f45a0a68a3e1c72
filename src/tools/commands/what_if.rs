//! `dio what-if`

use std::error::Error;
use std::fs::File;
use std::io::{BufReader, Read, Write, stderr, stdout};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::bench::within;
use crate::tools::bench::progress_bar;
use crate::tools::what_if::{Questions, load, page, study, text};

#[derive(clap::Args)]
#[command(
    after_help = "The three strategies are always compared. With none of --engines, --memory, \
    --offload, --load and --budget-ms,\na usual set of those is asked too."
)]
pub(crate) struct Args {
    /// A trace from `dio record`
    file: PathBuf,
    /// The model to replay [default: the one with the most requests]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Sizes of the fleet; the slowest engines leave first
    #[arg(long, value_delimiter = ',', value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    engines: Vec<u16>,
    /// Multiples of each engine's KV memory
    #[arg(long, value_delimiter = ',', value_name = "X", value_parser = within(0.01..=100.0))]
    memory: Vec<f64>,
    /// Host memory to offload the cache to, in multiples of each engine's KV memory; 0 is none
    #[arg(long, value_delimiter = ',', value_name = "X", value_parser = within(0.0..=100.0))]
    offload: Vec<f64>,
    /// Multiples of the traffic
    #[arg(long, value_delimiter = ',', value_name = "X", value_parser = within(0.01..=20.0))]
    load: Vec<f64>,
    /// Find the smallest fleet that gives 95% of requests a first token within this
    #[arg(long, value_name = "MS", value_parser = within(1.0..=1e7))]
    budget_ms: Option<f64>,
    /// The HTML report [default: FILE.html]
    #[arg(short, long, value_name = "PATH")]
    out: Option<PathBuf>,
    /// Print JSON in place of the table
    #[arg(long)]
    json: bool,
    /// Replay the scenarios even if the simulation does not match the recording
    #[arg(long)]
    force: bool,
}

pub(crate) fn run(args: Args) -> Result<(), Box<dyn Error>> {
    let Args {
        file,
        model,
        engines,
        memory,
        offload,
        load: loads,
        budget_ms: budget,
        out,
        json,
        force,
    } = args;
    let out = out.unwrap_or_else(|| file.with_added_extension("html"));
    if out.is_file() && !is_page(&out) {
        return Err(
            format!("{} exists, and is no report; name another with --out", out.display()).into()
        );
    }
    let named = |error: &dyn Error| format!("{}: {error}", file.display());
    let progress = progress_bar().with_message("reading");
    progress.enable_steady_tick(Duration::from_millis(250));
    let input =
        BufReader::with_capacity(1 << 20, File::open(&file).map_err(|error| named(&error))?);
    let recording = load(input).map_err(|error| named(&error))?;
    let engines = engines.into_iter().map(usize::from).collect();
    let questions = Questions { model, engines, memory, offload, load: loads, budget, force };
    let study = study(&recording, &questions, &progress);
    progress.finish_and_clear();
    let study = study.map_err(|error| named(&error))?;

    let written = std::fs::write(&out, page(&study));
    writeln!(
        stdout(),
        "{}",
        if json { serde_json::to_string_pretty(&study)? } else { text(&study) }
    )?;
    written.map_err(|error| format!("{}: {error}", out.display()))?;
    writeln!(stderr(), "\nwrote {}", out.display())?;
    if study.doubts.is_empty() || force {
        return Ok(());
    }
    Err("no forecast was made; --force makes one all the same".into())
}

fn is_page(path: &Path) -> bool {
    const START: &[u8] = b"<!doctype html>";
    let mut start = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(START.len() as u64).read_to_end(&mut start));
    read.is_ok() && START.starts_with(&start)
}
