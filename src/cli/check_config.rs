//! `dio check-config`

use std::error::Error;
use std::io::{self, Write};
use std::path::PathBuf;

use crate::config::Sources;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The settings file; the same as --config
    #[arg(conflicts_with = "config")]
    file: Option<PathBuf>,
    #[command(flatten)]
    sources: Sources,
}

pub(crate) fn run(Args { file, mut sources }: Args) -> Result<(), Box<dyn Error>> {
    sources.config = sources.config.or(file);
    let count = super::config::load(&sources)?.backends.len();
    Ok(writeln!(io::stdout(), "Config OK: {count} backend{}", if count == 1 { "" } else { "s" })?)
}
