//! `dio explain`

use std::error::Error;
use std::io::{Write, stdout};
use std::time::{Duration, SystemTime};

use crate::journal::{Story, StoryFilter, words};
use crate::server::{ControlRequest, GatewayChoice};
use crate::table::{printable, table};

const COLUMNS: [&str; 7] = ["TIME", "REQUEST", "TROUBLE", "CLIENT", "MODEL", "BACKENDS", "TOOK"];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The request's X-Request-Id [default: list the latest that were slow or failed]
    #[arg(conflicts_with_all = ["open", "since", "client", "backend"])]
    id: Option<String>,
    /// List those that have not ended, the overdue first
    #[arg(long)]
    open: bool,
    /// Only those of this last while, such as 12h
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    since: Option<Duration>,
    /// Only those of this client or person
    #[arg(long, value_name = "NAME")]
    client: Option<String>,
    /// Only those that went to this backend
    #[arg(long, value_name = "ID")]
    backend: Option<String>,
    /// Print JSON, as /debug/requests does
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    gateway: GatewayChoice,
}

pub(crate) fn run(
    Args { id, open, since, client, backend, json, gateway }: Args,
) -> Result<(), Box<dyn Error>> {
    let is_filtered = since.is_some() || client.is_some() || backend.is_some();
    let since = SystemTime::UNIX_EPOCH.elapsed()?.saturating_sub(since.unwrap_or(Duration::MAX));
    let filter =
        StoryFilter { open, since: since.as_millis() as u64, until: None, client, backend };
    let stories: Vec<Story> =
        gateway.find()?.ask(&ControlRequest::Explain { id: id.clone(), filter })?;
    let text = match &id {
        Some(id) if stories.is_empty() => {
            let kept = "it keeps the latest requests, and for a day those that were slow or failed";
            return Err(format!("this gateway has no story of {id:?}: {kept}").into());
        }
        _ if json => serde_json::to_string_pretty(&stories)?,
        Some(_) => Vec::from_iter(stories.iter().map(tell)).join("\n\n"),
        None if stories.is_empty() && is_filtered => "There is no such request.".into(),
        None if stories.is_empty() && open => "No request is open.".into(),
        None if stories.is_empty() => "No request was slow or failed in the last day.".into(),
        None => list(&stories),
    };
    Ok(writeln!(stdout(), "{text}")?)
}

fn tell(story: &Story) -> String {
    Vec::from_iter(story.lines.iter().map(|line| printable(line, usize::MAX))).join("\n")
}

fn list(stories: &[Story]) -> String {
    let rows = stories.iter().map(|story| {
        let [trouble, client, model] =
            [&story.trouble, &story.client, &story.model].map(|it| it.as_deref().unwrap_or("-"));
        let (time, took) = (words::time(story.at_ms), words::span(story.total_ms));
        let client =
            story.user.as_ref().map_or(client.into(), |user| format!("{user} of {client}"));
        let cells = [&time, &story.id, trouble, &client, model, &story.backends.join(","), &took];
        cells.map(|cell| printable(cell, 200)).into()
    });
    let rows = Vec::from_iter([COLUMNS.map(String::from).into()].into_iter().chain(rows));
    table(&rows, COLUMNS.len() - 1).join("\n")
}
