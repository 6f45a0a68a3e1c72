//! `dio version`

use std::error::Error;
use std::io::{self, Write};

#[derive(clap::Args)]
pub(crate) struct Args {}

pub(crate) fn run(_: Args) -> Result<(), Box<dyn Error>> {
    Ok(writeln!(io::stdout(), "dio {}", env!("CARGO_PKG_VERSION"))?)
}
