//! `dio config`

use std::error::Error;
use std::io::{self, Write};

use crate::config::{Settings, Sources};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print JSON instead of YAML
    #[arg(long)]
    json: bool,
    /// Leave out the settings that are at their default
    #[arg(long)]
    changed: bool,
    #[command(flatten)]
    sources: Sources,
}

pub(crate) fn run(args: Args) -> Result<(), Box<dyn Error>> {
    let document = load(&args.sources)?.document(!args.changed);
    let text =
        if args.json { format!("{document:#}\n") } else { serde_yaml::to_string(&document)? };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

/// Loads the settings and prints the notices.
pub(super) fn load(sources: &Sources) -> Result<Settings, Box<dyn Error>> {
    let loaded = sources.load()?;
    for notice in &loaded.notices {
        writeln!(io::stderr(), "notice: {notice}")?;
    }
    Ok(loaded.settings)
}
