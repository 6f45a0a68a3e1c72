//! `dio reload`

use std::io::{Write, stderr, stdout};

use crate::server::{ControlRequest, GatewayChoice, Reloaded};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    gateway: GatewayChoice,
}

pub(crate) fn run(args: Args) -> Result<(), Box<dyn std::error::Error>> {
    let reply = args.gateway.find()?.ask(&ControlRequest::Reload);
    let Reloaded { summary, notices } = reply.map_err(|why| format!("not reloaded: {why}"))?;
    for notice in notices {
        writeln!(stderr(), "notice: {notice}")?;
    }
    Ok(writeln!(stdout(), "reloaded: {summary}")?)
}
