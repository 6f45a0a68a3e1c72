//! `dio key`

use std::io::{Write, stderr, stdout};

use crate::config::{KeyHash, check_client_name, unguessable};

#[derive(clap::Args)]
#[command(
    after_help = "The key goes to stdout, and the entry for dio.yaml to stderr. Nothing is stored."
)]
pub(crate) struct Args {
    /// The client's name
    name: String,
}

pub(crate) fn run(Args { name }: Args) -> Result<(), Box<dyn std::error::Error>> {
    check_client_name(&name)?;
    let key = format!("dio-{}", unguessable()?);
    writeln!(stdout(), "{key}")?;
    let (name, hash) = (serde_yaml::to_string(&name)?, KeyHash::of(key.as_bytes()));
    Ok(writeln!(
        stderr(),
        "\n# Give that key to the client: it is not shown again.\n\
         # Add this to dio.yaml, and run `dio reload`.\n\
         clients:\n  - name: {}\n    keys: [\"{hash}\"]",
        name.trim_end()
    )?)
}
