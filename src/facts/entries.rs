//! What the admin API has made: keys and backends.

use rusqlite::{Connection, Result, Row, params};
use serde::{Deserialize, Serialize};

use super::{Database, Unavailable};
use crate::disk;

/// Of two with one name, the greater stands.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub(crate) struct RegisterEntry {
    /// `key ID` or `backend ID`.
    pub(crate) name: String,
    /// Since 1970.
    pub(crate) at_ms: u64,
    /// As JSON. One that was removed has none, so that an older copy cannot bring it back.
    pub(crate) value: Option<String>,
}

/// How far they have been read, and in which file.
#[derive(Clone, Copy, Default)]
pub(crate) struct EntryCursor {
    run: u64,
    row: i64,
}

impl Database {
    /// Those that any process has saved since.
    pub(crate) async fn entries_after(
        &self,
        cursor: EntryCursor,
    ) -> Result<(Vec<RegisterEntry>, EntryCursor), Unavailable> {
        self.read(move |view| {
            let mut last = if cursor.run == view.run { cursor.row } else { 0 };
            let mut select = view
                .connection
                .prepare_cached("SELECT *, rowid FROM entries WHERE rowid > ? ORDER BY rowid")?;
            let after = [last];
            let entry = |row: &Row<'_>| {
                last = row.get(3)?;
                Ok(RegisterEntry {
                    name: row.get(0)?,
                    at_ms: row.get::<_, i64>(1)? as u64,
                    value: row.get(2)?,
                })
            };
            let all = select.query_map(after, entry)?.collect::<Result<_>>()?;
            Ok((all, EntryCursor { run: view.run, row: last }))
        })
        .await
    }

    pub(crate) async fn save_entries(
        &self,
        entries: Vec<RegisterEntry>,
    ) -> Result<(), Unavailable> {
        self.write(disk::PATIENCE, move |transaction| {
            entries.iter().try_for_each(|it| save(transaction, it))
        })
        .await
    }
}

/// A changed row goes to the end, where the other processes look.
pub(super) const ON_CONFLICT: &str = "UPDATE SET at_ms = excluded.at_ms, value = excluded.value, \
    rowid = (SELECT max(rowid) + 1 FROM entries) \
    WHERE (excluded.at_ms, coalesce(excluded.value, '')) > (at_ms, coalesce(value, ''))";

pub(super) fn save(
    connection: &Connection,
    RegisterEntry { name, at_ms, value }: &RegisterEntry,
) -> Result<()> {
    let insert = format!("INSERT INTO entries VALUES (?, ?, ?) ON CONFLICT DO {ON_CONFLICT}");
    connection.prepare_cached(&insert)?.execute(params![name, *at_ms as i64, value]).map(drop)
}
