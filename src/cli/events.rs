//! `dio events`

use std::error::Error;
use std::io::{Write, stderr, stdout};
use std::time::Duration;

use crate::journal::{Event, words};
use crate::routing::is_part_of;
use crate::server::{ControlRequest, GatewayChoice};
use crate::table::printable;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Only those of this last while, such as 12h
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    since: Option<Duration>,
    /// Only those of this backend
    #[arg(long, value_name = "ID")]
    backend: Option<String>,
    /// Print JSON, as /debug/events does
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    gateway: GatewayChoice,
}

pub(crate) fn run(args: Args) -> Result<(), Box<dyn Error>> {
    let mut events: Vec<Event> =
        args.gateway.find()?.ask(&ControlRequest::Events { last: args.since })?;
    if let Some(id) = &args.backend {
        events.retain(|event| event.backend.as_ref().is_some_and(|own| is_part_of(own, id)));
    }
    if events.is_empty() && !args.json {
        writeln!(stderr(), "no such event is kept")?;
    }
    let mut out = stdout().lock();
    if args.json {
        return Ok(writeln!(out, "{}", serde_json::to_string_pretty(&events)?)?);
    }
    for Event { at_ms, level, text, .. } in events {
        let level = log::Level::from(level);
        writeln!(out, "{} {level:5} {}", words::time(at_ms), printable(&text, usize::MAX))?;
    }
    Ok(())
}
