//! `dio usage`

use std::error::Error;
use std::io::{Write, stdout};

use clap::ValueEnum;

use crate::clients::{Column, Counts, Day, Sum, UsageQuery};
use crate::config::{NANOS, Period};
use crate::server::{ControlRequest, GatewayChoice};
use crate::table::{printable, table};

const COUNTS: [&str; 7] =
    ["REQUESTS", "LIMITED", "PROMPT", "CACHED", "OUTPUT", "ESTIMATED", "COST"];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The first day, in UTC, as 2026-01-31
    #[arg(long, value_name = "DAY")]
    from: Option<Day>,
    /// The last day
    #[arg(long, value_name = "DAY")]
    to: Option<Day>,
    /// A whole month, as 2026-01
    #[arg(long, value_parser = first_day_of, conflicts_with_all = ["from", "to"])]
    month: Option<Day>,
    /// The columns to sum by
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',', default_value = "day,client,model")]
    by: Vec<Column>,
    /// Only this person
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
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

fn first_day_of(month: &str) -> Result<Day, &'static str> {
    format!("{month}-01").parse().map_err(|_| "a month is written as 2026-01")
}

pub(crate) fn run(
    Args { from, to, month, by, user, client, local, json, csv, gateway }: Args,
) -> Result<(), Box<dyn Error>> {
    let (from, to) = (from.or(month), to.or(month.map(|day| day.period(Period::Month).1.before())));
    if from.zip(to).is_some_and(|(from, to)| from > to) {
        return Err("--from is after --to".into());
    }
    if by.iter().enumerate().any(|(at, column)| by[..at].contains(column)) {
        return Err("--by names a column twice".into());
    }
    let query = UsageQuery { from, to, client, user, by: by.clone(), local };
    let mut sums: Vec<Sum> = gateway.find()?.ask(&ControlRequest::Usage(query.clone()))?;
    // The gateway may be of a release that neither filters nor sums, until it is upgraded.
    if sums.iter().any(|it| it.cost.is_none()) {
        if query.user.is_some() || by != UsageQuery::default().by {
            return Err(
                "the running gateway knows no --by or --user; run `dio upgrade` first".into()
            );
        }
        sums.retain(|it| {
            query.client.is_none() || it.heading.client.as_deref() == query.client.as_deref()
        });
    }
    let text = match (json, csv) {
        (true, _) => serde_json::to_string_pretty(&sums)? + "\n",
        (_, true) => as_csv(&sums, &by)?,
        _ => as_table(&sums, &by).join("\n") + "\n",
    };
    Ok(stdout().write_all(text.as_bytes())?)
}

fn as_table(sums: &[Sum], by: &[Column]) -> Vec<String> {
    let head = by.iter().map(|it| name(*it).to_uppercase()).chain(COUNTS.map(String::from));
    let (mut lines, mut total) = (vec![Vec::from_iter(head)], Counts::default());
    let line = |keys: Vec<String>, it: Counts| {
        let estimated = it.estimated_prompt_tokens.saturating_add(it.estimated_output_tokens);
        let counts = [
            it.requests,
            it.limited,
            it.prompt_tokens,
            it.cached_tokens,
            it.output_tokens,
            estimated,
        ];
        let cost = format!("{:.4}", it.cost_nanos as f64 / NANOS);
        keys.into_iter().chain(counts.map(|count| count.to_string())).chain([cost]).collect()
    };
    for Sum { heading, counts, .. } in sums {
        let cell = |text: String| if text.is_empty() { "-".into() } else { printable(&text, 128) };
        lines.push(line(by.iter().map(|it| cell(heading.text(*it))).collect(), *counts));
        total.add(*counts);
    }
    lines.push(line(
        (0..by.len()).map(|at| if at == 0 { "total" } else { "" }.into()).collect(),
        total,
    ));
    table(&lines, by.len())
}

fn name(column: Column) -> String {
    column.to_possible_value().map(|it| it.get_name().into()).unwrap_or_default()
}

fn as_csv(sums: &[Sum], by: &[Column]) -> Result<String, Box<dyn Error>> {
    // A spreadsheet that splits at `;` would make a new cell of what follows one outside quotes.
    let mut csv =
        csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(Vec::new());
    // The last of the counts is the cost in billionths.
    let ([names @ .., _], keys) = (Counts::NAMES, by.iter().map(|it| name(*it)));
    csv.write_record(keys.chain(names.map(String::from)).chain(["cost".into()]))?;
    for Sum { heading, counts, .. } in sums {
        let ([counts @ .., nanos], keys) =
            (counts.values(), by.iter().map(|it| as_text(&heading.text(*it))));
        csv.write_record(
            keys.chain(counts.map(|count| count.to_string()))
                .chain([(nanos as f64 / NANOS).to_string()]),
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
        let row =
            serde_json::json!({"day": "2026-01-31", "client": "=cmd(\"a\"),b", "model": "\x1b[2J"});
        let (rows, by) = ([serde_json::from_value(row).unwrap()], UsageQuery::default().by);
        let csv = as_csv(&rows, &by).unwrap();
        assert!(
            csv.lines().nth(1).unwrap().starts_with(r#""2026-01-31","'=cmd(""a""),b","#),
            "{csv}"
        );
        assert!(as_table(&rows, &by)[1].contains(r"\u{1b}[2J"));
    }
}
