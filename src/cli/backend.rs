//! `dio backend`

use std::error::Error;
use std::io::{Write, read_to_string, stdin, stdout};

use http::Method;
use serde_json::{Value, json};

use crate::admin::BackendReply;
use crate::server::AdminChoice;
use crate::table::printable;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Add a backend to the running gateway, and to all that share its store
    Add {
        /// The engine's address
        url: String,
        /// Its name [default: its host and port]
        #[arg(long)]
        id: Option<String>,
        /// Its pool, where there are several
        #[arg(long, value_name = "NAME")]
        pool: Option<String>,
        /// A model that it serves [default: those that it lists]
        #[arg(long = "model", value_name = "NAME")]
        models: Vec<String>,
        /// It is a paid API
        #[arg(long)]
        paid: bool,
        /// Read its API key from stdin
        #[arg(long)]
        key_stdin: bool,
        #[command(flatten)]
        admin: AdminChoice,
    },
    /// Remove a backend that was added; its open requests finish
    Remove {
        /// The backend, as `dio status` names it
        id: String,
        /// Take it even if it is the last that serves a model
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        admin: AdminChoice,
    },
}

pub(crate) fn run(Args { action }: Args) -> Result<(), Box<dyn Error>> {
    let text = match action {
        Action::Add { url, id, pool, models, paid, key_stdin, admin } => {
            let (key, models) = (
                key_stdin.then(|| read_to_string(stdin())).transpose()?,
                Some(models).filter(|it| !it.is_empty()),
            );
            let body = json!({"url": url, "id": id, "pool": pool, "models": models, "paid": paid.then_some(true), "api_key": key});
            let BackendReply { id, state, reason, .. } =
                admin.call(Method::POST, "backends", "", body)?;
            format!(
                "{id} was added, and is {state}{}",
                reason.map(|it| format!(": {it}")).unwrap_or_default()
            )
        }
        Action::Remove { id, force, admin } => {
            admin.call::<Value>(
                Method::DELETE,
                &format!("backends/{{}}?force={force}"),
                &id,
                Value::Null,
            )?;
            format!("{id} was removed")
        }
    };
    Ok(writeln!(stdout(), "{}", printable(&text, 800))?)
}
