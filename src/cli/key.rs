//! `dio key`

use std::error::Error;
use std::io::{Write, stderr, stdout};
use std::time::Duration;

use http::Method;
use serde_json::{Value, json};

use crate::admin::{KEY_ID_DIGITS, KeyReply};
use crate::config::{KeyHash, check_client_name, new_client_key};
use crate::server::AdminChoice;
use crate::table::{printable, table};

const COLUMNS: [&str; 5] = ["ID", "CLIENT", "USER", "CREATED", "EXPIRES"];

#[derive(clap::Args)]
#[command(
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    disable_help_subcommand = true
)]
pub(crate) struct Args {
    /// Make a key for this client, and print its entry for dio.yaml to stderr; nothing is stored
    #[arg(required = true)]
    name: Option<String>,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a key that works at once, with no edit and no reload
    Add {
        /// A client that the config lists
        client: String,
        /// The person whose key it is
        #[arg(long, value_name = "NAME")]
        user: Option<String>,
        /// How long it lasts, such as 90d
        #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
        expires: Option<Duration>,
        #[command(flatten)]
        admin: AdminChoice,
    },
    /// List the keys that were added
    #[command(alias = "ls")]
    List {
        /// Print JSON, as /admin/keys does
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        admin: AdminChoice,
    },
    /// Revoke a key that was added
    #[command(aliases = ["delete", "remove", "rm"])]
    Revoke {
        /// As `dio key list` shows it, or the key itself
        id: String,
        #[command(flatten)]
        admin: AdminChoice,
    },
}

pub(crate) fn run(Args { name, action }: Args) -> Result<(), Box<dyn Error>> {
    let text = match action {
        None => return for_the_file(&name.unwrap_or_default()),
        Some(Action::Add { client, user, expires, admin }) => {
            let body = json!({"client": client, "user": user, "expires_in": expires.map(|it| it.as_secs())});
            let KeyReply { id, key, expires_at, .. } =
                admin.call(Method::POST, "keys", "", body)?;
            if let Some(time) = expires_at {
                writeln!(stderr(), "It expires at {}.", printable(&time, 64))?;
            }
            writeln!(stderr(), "The key is not shown again. Its id is {}", printable(&id, 64))?;
            printable(&key.unwrap_or_default(), 200)
        }
        Some(Action::List { json, admin }) => {
            let mut reply: Value = admin.call(Method::GET, "keys", "", Value::Null)?;
            if json {
                serde_json::to_string_pretty(&reply)?
            } else {
                list(serde_json::from_value(reply["keys"].take())?)
            }
        }
        Some(Action::Revoke { id, admin }) => {
            let id = without_key(id.trim());
            let reply: Value = admin.call(Method::DELETE, "keys/{}", &id, Value::Null)?;
            format!("{} was revoked", printable(reply["id"].as_str().unwrap_or(&id), 80))
        }
    };
    Ok(writeln!(stdout(), "{text}")?)
}

/// A key must not be part of a path, which gets logged, so all but an id or a hash is hashed.
fn without_key(given: &str) -> String {
    let is_id = given.len() == KEY_ID_DIGITS && given.bytes().all(|it| it.is_ascii_hexdigit());
    match is_id || given.parse::<KeyHash>().is_ok() {
        true => given.into(),
        false => KeyHash::of(given.as_bytes()).to_string(),
    }
}

fn list(keys: Vec<KeyReply>) -> String {
    let rows = keys.into_iter().map(|it| {
        let cells = [
            it.id,
            it.client,
            it.user.unwrap_or("-".into()),
            it.created_at,
            it.expires_at.unwrap_or("never".into()),
        ];
        cells.map(|cell| printable(&cell, 200)).into()
    });
    table(
        &Vec::from_iter([COLUMNS.map(String::from).into()].into_iter().chain(rows)),
        COLUMNS.len(),
    )
    .join("\n")
}

fn for_the_file(name: &str) -> Result<(), Box<dyn Error>> {
    check_client_name(name)?;
    let key = new_client_key()?;
    writeln!(stdout(), "{key}")?;
    let (name, hash) = (serde_yaml::to_string(name)?, KeyHash::of(key.as_bytes()));
    Ok(writeln!(
        stderr(),
        "\n# Give that key to the client: it is not shown again.\n\
         # Nothing was stored: see `dio key --help` for `add`, `list` and `revoke`.\n\
         # Add this to dio.yaml, and run `dio reload`.\n\
         clients:\n  - name: {}\n    keys: [\"{hash}\"]",
        name.trim_end()
    )?)
}
