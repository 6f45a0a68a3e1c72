//! `dio check-config`

use std::error::Error;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::config::Sources;

/// systemd makes it when the packaged service starts.
const SERVICE_FOLDER: &str = "/var/lib/dio";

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
    let settings = super::config::load(&sources)?;
    if let Err(error) = crate::server::check_state_file(&settings) {
        let is_of_service = settings.state_file.as_deref().and_then(Path::parent)
            == Some(Path::new(SERVICE_FOLDER));
        // The gateway may run as another user.
        if !is_of_service && error.kind() != io::ErrorKind::PermissionDenied {
            return Err(error.into());
        }
    }
    let mut text = format!("Config OK: {}", counted(settings.backends.len(), "backend"));
    for (count, what) in
        [(settings.upstreams.listed().len(), "pool"), (settings.sites.all().len(), "site")]
    {
        text.extend((count > 1).then(|| format!(", {}", counted(count, what))));
    }
    Ok(writeln!(io::stdout(), "{text}")?)
}

fn counted(count: usize, what: &str) -> String {
    crate::journal::words::count(count as u64, what)
}
