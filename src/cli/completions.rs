//! `dio completions SHELL`

use std::error::Error;
use std::io::{self, Write};

use clap::CommandFactory;

#[derive(clap::Args)]
pub(crate) struct Args {
    shell: clap_complete::Shell,
}

pub(crate) fn run(args: Args) -> Result<(), Box<dyn Error>> {
    // Through a buffer, because the generator panics when a write fails.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut super::Cli::command(), "dio", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
