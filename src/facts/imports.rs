//! Taking in what dio 0.5.0 or 0.6.0 has stored.
//!
//! Its files are never changed, so it can be run on them again. What was taken from each is
//! remembered, and of a file that has changed only the difference is taken.

use rusqlite::{Connection, OptionalExtension, Result, params};
use serde_json::json;

use super::usage::Adder;
use super::{Database, FleetFacts, LONG_PATIENCE, Unavailable, events, fleet, notes, owners};
use crate::clients::{Claim, Counts, UsageRow};
use crate::journal::Event;

const IMPORTED_FLEET: &str = "imported fleet";

/// All of it is taken, or nothing.
#[derive(Default)]
pub(crate) struct Import {
    /// The name of the file's note, and its first line, which has its checksum.
    pub(crate) file: Option<(String, String)>,
    /// The id of the record, which becomes the run, and its totals.
    pub(crate) usage: Option<(u64, Vec<UsageRow>)>,
    pub(crate) fleet: Option<FleetFacts>,
    pub(crate) owners: Vec<Claim>,
    pub(crate) events: Vec<Event>,
}

impl Database {
    pub(crate) async fn import(&self, import: Import) -> Result<(), Unavailable> {
        self.write(LONG_PATIENCE, move |connection| {
            if let Some((name, header)) = &import.file {
                notes::set(connection, name, header)?;
            }
            if let Some((run, rows)) = &import.usage {
                add_usage(connection, *run, rows)?;
            }
            if let Some(after) = &import.fleet {
                let before = notes::get(connection, IMPORTED_FLEET)?.unwrap_or_default();
                fleet::change(connection, &before, after)?;
                notes::set(connection, IMPORTED_FLEET, after)?;
            }
            import.owners.iter().try_for_each(|owner| owners::add(connection, owner))?;
            import.events.iter().try_for_each(|event| events::add(connection, event))
        })
        .await
    }

    /// A process that has handed over its totals leaves a file that is behind them. If it is run
    /// again it counts on from that file, and so must the next import. `rows` are those that differ,
    /// as the file has them.
    pub(crate) async fn rewind_import(
        &self,
        run: u64,
        rows: Vec<UsageRow>,
    ) -> Result<(), Unavailable> {
        self.write(LONG_PATIENCE, move |connection| {
            rows.iter().try_for_each(|row| remember(connection, run, row, row.counts))
        })
        .await
    }
}

fn add_usage(connection: &Connection, run: u64, rows: &[UsageRow]) -> Result<()> {
    let mut select = connection.prepare(
        "SELECT counts FROM imported_usage WHERE run = ? AND day = ? AND client = ? AND model = ?",
    )?;
    let mut adder = Adder::new(connection, run);
    for row @ UsageRow { day, client, model, counts } in rows {
        let place = params![run as i64, day, client, model];
        let taken: Option<String> = select.query_row(place, |row| row.get(0)).optional()?;
        let taken = taken.and_then(|text| serde_json::from_str(&text).ok());
        let taken = Counts::from_values(taken.unwrap_or_default());
        let new = counts.beyond(taken);
        if new != Counts::default() {
            adder.add(*day, client, model, new)?;
            remember(connection, run, row, counts.greater(taken))?;
        }
    }
    Ok(())
}

fn remember(connection: &Connection, run: u64, row: &UsageRow, taken: Counts) -> Result<()> {
    let values =
        params![run as i64, row.day, row.client, row.model, json!(taken.values()).to_string()];
    connection
        .prepare_cached("REPLACE INTO imported_usage VALUES (?, ?, ?, ?, ?)")?
        .execute(values)
        .map(drop)
}
