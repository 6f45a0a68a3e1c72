//! Taking in what dio 0.5.0 or 0.6.0 has stored.
//!
//! Its files are never changed, so it can be run on them again. What was taken from each is
//! remembered, and of a file that has changed only the difference is taken.

use rusqlite::{Connection, OptionalExtension, Result, params};
use serde_json::json;

use super::adder::Adder;
use super::{
    Database, LONG_PATIENCE, RegisterEntry, Unavailable, entries, events, marks, notes, owners,
};
use crate::clients::{Claim, Counts, UsageRow};
use crate::journal::Event;
use crate::routing::DrainMark;

const IMPORTED_MARKS: &str = "imported marks";
const IMPORTED_BACKENDS: &str = "imported backends";

/// All of it is taken, or nothing.
#[derive(Default)]
pub(crate) struct Import {
    /// The name of the file's note, and its first line, which has its checksum.
    pub(crate) file: Option<(String, String)>,
    /// The id of the record, which becomes the run, and its totals.
    pub(crate) usage: Option<(u64, Vec<UsageRow>)>,
    pub(crate) marks: Option<Vec<DrainMark>>,
    /// The name and the value of each added backend's entry.
    pub(crate) backends: Option<Vec<(String, String)>>,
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
            if let Some(after) = &import.marks {
                let before: Vec<_> = notes::get(connection, IMPORTED_MARKS)?.unwrap_or_default();
                marks::change(connection, &before, after)?;
                notes::set(connection, IMPORTED_MARKS, after)?;
            }
            if let Some(after) = &import.backends {
                add_backends(connection, after)?;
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

fn add_backends(connection: &Connection, after: &[(String, String)]) -> Result<()> {
    let before: Vec<(String, String)> =
        notes::get(connection, IMPORTED_BACKENDS)?.unwrap_or_default();
    let at_ms = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
    let removed = marks::only_in(&before, after).map(|(name, _)| (name, None));
    for (name, value) in
        removed.chain(marks::only_in(after, &before).map(|(name, it)| (name, Some(it.clone()))))
    {
        entries::save(connection, &RegisterEntry { name: name.clone(), at_ms, value })?;
    }
    notes::set(connection, IMPORTED_BACKENDS, &after)
}

fn add_usage(connection: &Connection, run: u64, rows: &[UsageRow]) -> Result<()> {
    let mut select = connection.prepare(
        "SELECT counts FROM imported_usage WHERE run = ? AND day = ? AND client = ? AND model = ?",
    )?;
    let mut adder = Adder::new(connection, run);
    for row @ UsageRow { day, client, model, counts, .. } in rows {
        let place = params![run as i64, day, client, model];
        let taken: Option<String> = select.query_row(place, |row| row.get(0)).optional()?;
        let taken: Option<Vec<u64>> = taken.and_then(|text| serde_json::from_str(&text).ok());
        let taken = Counts::from_values(&taken.unwrap_or_default());
        let new = counts.beyond(taken);
        if new != Counts::default() {
            adder.add(&UsageRow { counts: new, ..row.clone() })?;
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
