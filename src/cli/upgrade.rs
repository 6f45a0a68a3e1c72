//! `dio upgrade`

use std::io::{Write, stdout};

use crate::server::{ControlRequest, GatewayChoice, Upgraded};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    gateway: GatewayChoice,
}

pub(crate) fn run(args: Args) -> Result<(), Box<dyn std::error::Error>> {
    let reply = args.gateway.find()?.ask(&ControlRequest::Upgrade);
    let Upgraded { old_pid, pid, version } = reply.map_err(|why| format!("not upgraded: {why}"))?;
    let old = format!("pid {old_pid} exits when its requests end");
    Ok(writeln!(stdout(), "upgraded: pid {pid} runs dio {version}; {old}")?)
}
