//! `dio drain`

use std::io::{Write, stderr, stdout};
use std::time::{Duration, Instant};

use crate::admin::{BackendStatus, Status};
use crate::routing::is_part_of;
use crate::server::{ControlRequest, GatewayChoice};
use crate::table::printable;

const PAUSE: Duration = Duration::from_millis(100);
/// By then the other gateways have heard, or are taken to be gone.
const UNDO_PATIENCE: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The backend, as `dio status` names it
    id: String,
    /// Put the backend back
    #[arg(long)]
    undo: bool,
    /// Fail if it is not idle by then; it stays drained
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration, conflicts_with = "undo")]
    timeout: Option<Duration>,
    #[command(flatten)]
    gateway: GatewayChoice,
}

pub(crate) fn run(args: Args) -> Result<(), Box<dyn std::error::Error>> {
    let (id, gateway) = (&args.id, args.gateway.find()?);
    gateway.ask::<()>(&ControlRequest::Drain { id: id.clone(), drained: !args.undo })?;
    if args.undo {
        let start = Instant::now();
        let is_news = |it: &BackendStatus| is_part_of(&it.id, id) && it.drain_unconfirmed;
        while start.elapsed() < UNDO_PATIENCE
            && gateway.ask::<Status>(&ControlRequest::Status)?.backends.iter().any(is_news)
        {
            std::thread::sleep(PAUSE);
        }
        return Ok(writeln!(stdout(), "{id} is no longer drained")?);
    }
    let (start, mut told) = (Instant::now(), false);
    loop {
        let status: Status = gateway.ask(&ControlRequest::Status)?;
        let parts = Vec::from_iter(status.backends.iter().filter(|it| is_part_of(&it.id, id)));
        if parts.is_empty() {
            return Err(format!("{id} was removed meanwhile, and may still have requests").into());
        } else if parts.iter().any(|part| !part.drained) {
            return Err(format!("{id} was put back meanwhile").into());
        }
        let awaited =
            match (parts.iter().map(|part| part.in_flight).sum::<usize>(), &status.cluster) {
                (0, Some(cluster)) if !cluster.shared => {
                    "the store, to hear from the other gateways".into()
                }
                (0, Some(_)) if parts.iter().any(|part| part.drain_unconfirmed) => {
                    "the other gateways".into()
                }
                (0, cluster) => {
                    for name in cluster.iter().flat_map(|cluster| &cluster.silent) {
                        let name = printable(name, 80);
                        writeln!(
                            stderr(),
                            "gateway {name} has fallen silent; if it runs, it may still use {id}"
                        )?;
                    }
                    return Ok(writeln!(stdout(), "{id} is drained and idle")?);
                }
                (open, _) => format!("{open} in flight"),
            };
        if args.timeout.is_some_and(|limit| start.elapsed() >= limit) {
            let verb = if awaited.ends_with("in flight") { "has" } else { "waits for" };
            return Err(format!("{id} is drained, but still {verb} {awaited}").into());
        }
        if !std::mem::replace(&mut told, true) {
            writeln!(stderr(), "{id} gets no new requests; waiting for {awaited}")?;
        }
        std::thread::sleep(PAUSE);
    }
}
