//! `dio usage`

use std::error::Error;
use std::io::{Write, stdout};

use crate::clients::{Counts, Day, UsageRow};
use crate::server::{ControlRequest, GatewayChoice};
use crate::table::{printable, table};

const KEY_COLUMNS: [&str; 3] = ["day", "client", "model"];
const COLUMNS: [&str; 9] =
    ["DAY", "CLIENT", "MODEL", "REQUESTS", "LIMITED", "PROMPT", "CACHED", "OUTPUT", "ESTIMATED"];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The first day, in UTC, as 2026-01-31
    #[arg(long, value_name = "DAY")]
    from: Option<Day>,
    /// The last day
    #[arg(long, value_name = "DAY")]
    to: Option<Day>,
    /// Only this client
    #[arg(long, value_name = "NAME")]
    client: Option<String>,
    /// Only this gateway's, where several share a store
    #[arg(long)]
    local: bool,
    /// Print JSON, as /debug/usage does
    #[arg(long)]
    json: bool,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    gateway: GatewayChoice,
}

pub(crate) fn run(args: Args) -> Result<(), Box<dyn Error>> {
    let Args { from, to, local, .. } = args;
    if from.zip(to).is_some_and(|(from, to)| from > to) {
        return Err("--from is after --to".into());
    }
    let request = ControlRequest::Usage { from, to, local, client: args.client.clone() };
    let mut rows: Vec<UsageRow> = args.gateway.find()?.ask(&request)?;
    // The gateway may be of a release that does not filter, until it is upgraded.
    rows.retain(|row| args.client.as_ref().is_none_or(|name| *row.client == **name));
    let text = match args {
        Args { json: true, .. } => serde_json::to_string_pretty(&rows)? + "\n",
        Args { csv: true, .. } => as_csv(&rows)?,
        _ => as_table(&rows).join("\n") + "\n",
    };
    Ok(stdout().write_all(text.as_bytes())?)
}

fn as_table(rows: &[UsageRow]) -> Vec<String> {
    let (mut lines, mut total) = (vec![COLUMNS.map(String::from).to_vec()], Counts::default());
    let line = |keys: [String; 3], it: Counts| {
        let estimated = it.estimated_prompt_tokens.saturating_add(it.estimated_output_tokens);
        let counts = [
            it.requests,
            it.limited,
            it.prompt_tokens,
            it.cached_tokens,
            it.output_tokens,
            estimated,
        ];
        keys.into_iter().chain(counts.map(|count| count.to_string())).collect()
    };
    for UsageRow { day, client, model, counts } in rows {
        let model = if model.is_empty() { "-".into() } else { printable(model, 64) };
        lines.push(line([day.to_string(), printable(client, 128), model], *counts));
        total.add(*counts);
    }
    lines.push(line(["total", "", ""].map(String::from), total));
    table(&lines, KEY_COLUMNS.len())
}

fn as_csv(rows: &[UsageRow]) -> Result<String, Box<dyn Error>> {
    // A spreadsheet that splits at `;` would make a new cell of what follows one outside quotes.
    let mut csv =
        csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(Vec::new());
    csv.write_record(KEY_COLUMNS.iter().chain(&Counts::NAMES))?;
    for row in rows {
        let keys = [row.day.to_string(), as_text(&row.client), as_text(&row.model)];
        csv.write_record(
            keys.into_iter().chain(row.counts.values().map(|count| count.to_string())),
        )?;
    }
    Ok(String::from_utf8(csv.into_inner()?)?)
}

/// A spreadsheet takes a cell that starts with one of these for a formula, unless `'` comes first.
fn as_text(name: &str) -> String {
    let is_formula = name.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    if is_formula || name.starts_with(['\t', '\r', '\n']) {
        format!("'{name}")
    } else {
        name.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text() {
        let (day, counts) =
            ("2026-01-31".parse().unwrap(), Counts { requests: 7, ..Counts::default() });
        let rows =
            [UsageRow { day, client: "=cmd(\"a\"),b".into(), model: "\x1b[2J".into(), counts }];
        let csv = as_csv(&rows).unwrap();
        assert!(
            csv.lines().nth(1).unwrap().starts_with(r#""2026-01-31","'=cmd(""a""),b","#),
            "{csv}"
        );
        assert!(as_table(&rows)[1].contains(r"\u{1b}[2J"));
    }
}
