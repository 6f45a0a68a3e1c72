//! Raising the counts in the table of usage.

use std::collections::HashMap;
use std::sync::LazyLock;

use rusqlite::{Connection, Result, ToSql, params};

use crate::clients::{Counts, Day, UsageRow};

/// Adds to one run's rows, within one transaction.
pub(super) struct Adder<'a> {
    connection: &'a Connection,
    run: i64,
    /// Of the sheets that it has changed.
    versions: HashMap<Day, i64>,
}

impl<'a> Adder<'a> {
    pub(super) fn new(connection: &'a Connection, run: u64) -> Self {
        Self { connection, run: run as i64, versions: HashMap::new() }
    }

    pub(super) fn add(
        &mut self,
        UsageRow { day, client, user, model, counts }: &UsageRow,
    ) -> Result<()> {
        static ADD: LazyLock<String> = LazyLock::new(|| {
            // A sum that overflows is a float to SQLite, and larger than the largest integer.
            let sum = |name| format!("{name} = min({name} + excluded.{name}, {})", i64::MAX);
            format!(
                "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
                 ON CONFLICT DO UPDATE SET version = excluded.version, {}",
                Counts::NAMES.map(sum).join(", ")
            )
        });
        let version = self.version(*day)?;
        let counts = counts.values().map(|count| i64::try_from(count).unwrap_or(i64::MAX));
        let place: [&dyn ToSql; 5] = [day, client, user, model, &self.run];
        let rest = counts.iter().chain([&version]).map(|value| value as &dyn ToSql);
        let values = rusqlite::params_from_iter(place.into_iter().chain(rest));
        self.connection.prepare_cached(&ADD)?.execute(values).map(drop)
    }

    fn version(&mut self, day: Day) -> Result<i64> {
        if let Some(&version) = self.versions.get(&day) {
            return Ok(version);
        }
        let mut raise = self.connection.prepare_cached(
            "INSERT INTO sheets VALUES (?, ?, 1)
             ON CONFLICT DO UPDATE SET version = version + 1 RETURNING version",
        )?;
        let version = raise.query_one(params![day, self.run], |row| row.get(0))?;
        self.versions.insert(day, version);
        Ok(version)
    }
}
