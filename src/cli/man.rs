//! `dio man FOLDER`, for packaging: `dio.1` and a page per command.

use std::error::Error;
use std::path::PathBuf;

use clap::CommandFactory;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where to write the pages
    folder: PathBuf,
}

pub(crate) fn run(args: Args) -> Result<(), Box<dyn Error>> {
    clap_mangen::generate_to(super::Cli::command(), &args.folder)
        .map_err(|error| format!("cannot write to {}: {error}", args.folder.display()).into())
}
