//! `dio events`

use std::collections::HashSet;
use std::error::Error;
use std::io::{Write, stderr, stdout};
use std::time::{Duration, Instant, SystemTime};

use crate::journal::{Event, words};
use crate::routing::is_part_of;
use crate::server::{ControlRequest, GatewayChoice};
use crate::table::printable;

const PAUSE: Duration = Duration::from_millis(500);
/// Each look goes this far back, since an event of another process comes late.
const LOOK_BACK: Duration = Duration::from_secs(120);
/// An upgrade or a restart leaves the socket silent for a while.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Only those of this last while, such as 12h
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    since: Option<Duration>,
    /// Only those of this backend
    #[arg(long, value_name = "ID")]
    backend: Option<String>,
    /// Go on printing them as they come; with --json, one on each line
    #[arg(long, short)]
    follow: bool,
    /// Print JSON, as /debug/events does
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    gateway: GatewayChoice,
}

pub(crate) fn run(args: Args) -> Result<(), Box<dyn Error>> {
    let gateway = args.gateway.find()?;
    let ask = |last| {
        let is_wanted = |event: &Event| {
            args.backend
                .as_ref()
                .is_none_or(|id| event.backend.as_ref().is_some_and(|own| is_part_of(own, id)))
        };
        gateway
            .ask(&ControlRequest::Events { last })
            .map(|all: Vec<Event>| Vec::from_iter(all.into_iter().filter(is_wanted)))
    };
    let mut events = ask(args.since)?;
    if args.json && !args.follow {
        return Ok(writeln!(stdout(), "{}", serde_json::to_string_pretty(&events)?)?);
    } else if events.is_empty() && !args.follow {
        writeln!(stderr(), "no such event is kept")?;
    }
    let first =
        SystemTime::UNIX_EPOCH.elapsed()?.saturating_sub(args.since.unwrap_or(Duration::MAX));
    let (mut printed, mut answered) = (HashSet::new(), Instant::now());
    for event in &events {
        print(event, args.json)?;
    }
    if !args.follow {
        return Ok(());
    }
    loop {
        printed.clear();
        printed.extend(events.iter().map(|it| (it.at_ms, it.text.clone())));
        std::thread::sleep(PAUSE);
        match ask(Some(LOOK_BACK)) {
            Ok(latest) => (events, answered) = (latest, Instant::now()),
            Err(error) if answered.elapsed() > PATIENCE => return Err(error.into()),
            Err(_) => {}
        }
        let is_new = |it: &&Event| {
            u128::from(it.at_ms) >= first.as_millis()
                && !printed.contains(&(it.at_ms, it.text.clone()))
        };
        events.iter().filter(is_new).try_for_each(|it| print(it, args.json))?;
    }
}

fn print(event: &Event, as_json: bool) -> std::io::Result<()> {
    let (time, level) = (words::time(event.at_ms), log::Level::from(event.level));
    match as_json {
        true => writeln!(stdout(), "{}", serde_json::to_string(event)?),
        false => writeln!(stdout(), "{time} {level:5} {}", printable(&event.text, usize::MAX)),
    }
}
