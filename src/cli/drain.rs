//! `dio drain`

use std::io::{Write, stderr, stdout};
use std::time::{Duration, Instant};

use http::Method;
use serde_json::Value;

use crate::admin::BackendReply;
use crate::server::AdminChoice;
use crate::table::printable;

const PAUSE: Duration = Duration::from_millis(100);
const UNDO_PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The backend, as `dio status` names it
    id: String,
    /// Put the backend back, and wait until it serves
    #[arg(long)]
    undo: bool,
    /// Take it even if it is the last that serves a model
    #[arg(long, conflicts_with = "undo")]
    force: bool,
    /// Fail if it is not idle, or not back, by then; the change stands [default: 10s with --undo]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    admin: AdminChoice,
}

pub(crate) fn run(
    Args { id, undo, force, timeout, admin }: Args,
) -> Result<(), Box<dyn std::error::Error>> {
    let (method, done) =
        if undo { (Method::DELETE, "no longer drained") } else { (Method::PUT, "drained") };
    let mut backend: BackendReply =
        admin.call(method, &format!("backends/{{}}/drain?force={force}"), &id, Value::Null)?;
    let (start, timeout, mut told) =
        (Instant::now(), timeout.or(undo.then_some(UNDO_PATIENCE)), false);
    loop {
        if backend.drained == undo {
            return Err(format!(
                "{id} was {} meanwhile",
                if undo { "drained" } else { "put back" }
            )
            .into());
        }
        let Some(awaited) = backend.waits_for.map(|it| printable(&it, 200)) else { break };
        if timeout.is_some_and(|limit| start.elapsed() >= limit) {
            let verb = if awaited.ends_with("in flight") { "has" } else { "waits for" };
            let why =
                backend.reason.filter(|_| undo).map(|it| format!(": {}", printable(&it, 600)));
            return Err(format!(
                "{id} is {done}, but still {verb} {awaited}{}",
                why.unwrap_or_default()
            )
            .into());
        } else if !undo && !std::mem::replace(&mut told, true) {
            writeln!(stderr(), "{id} gets no new requests; waiting for {awaited}")?;
        }
        std::thread::sleep(PAUSE);
        backend = admin.call(Method::GET, "backends/{}", &id, Value::Null)?;
    }
    for name in backend.silent_gateways.iter().filter(|_| !undo) {
        writeln!(
            stderr(),
            "gateway {} has fallen silent; if it runs, it may still use {id}",
            printable(name, 80)
        )?;
    }
    Ok(writeln!(stdout(), "{id} is {done}{}", if undo { "" } else { " and idle" })?)
}
