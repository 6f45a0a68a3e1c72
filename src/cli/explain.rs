//! `dio explain`

use std::error::Error;
use std::io::{Write, stdout};

use crate::journal::{Story, words};
use crate::server::{ControlRequest, GatewayChoice};
use crate::table::{printable, table};

const COLUMNS: [&str; 6] = ["TIME", "REQUEST", "TROUBLE", "MODEL", "BACKENDS", "TOOK"];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The request's X-Request-Id [default: list the latest that were slow or failed]
    id: Option<String>,
    /// Print JSON, as /debug/requests does
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    gateway: GatewayChoice,
}

pub(crate) fn run(Args { id, json, gateway }: Args) -> Result<(), Box<dyn Error>> {
    let stories: Vec<Story> = gateway.find()?.ask(&ControlRequest::Explain { id: id.clone() })?;
    let text = match &id {
        Some(id) if stories.is_empty() => {
            let kept = "it keeps the latest requests, and for a day those that were slow or failed";
            return Err(format!("this gateway has no story of {id:?}: {kept}").into());
        }
        _ if json => serde_json::to_string_pretty(&stories)?,
        Some(_) => Vec::from_iter(stories.iter().map(tell)).join("\n\n"),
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
        let [trouble, model] =
            [&story.trouble, &story.model].map(|it| it.as_deref().unwrap_or("-"));
        let (time, took) = (words::time(story.at_ms), words::span(story.total_ms));
        let cells = [&time, &story.id, trouble, model, &story.backends.join(","), &took];
        cells.map(|cell| printable(cell, 200)).into()
    });
    let rows = Vec::from_iter([COLUMNS.map(String::from).into()].into_iter().chain(rows));
    table(&rows, COLUMNS.len() - 1).join("\n")
}
