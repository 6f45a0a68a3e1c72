//! Drain marks.

use rusqlite::{Connection, Result, Row, params};

use super::{Database, Unavailable};
use crate::disk;
use crate::routing::DrainMark;

impl Database {
    pub(crate) async fn marks(&self) -> Result<Vec<DrainMark>, Unavailable> {
        self.read(|view| {
            let mark = |row: &Row<'_>| {
                Ok(DrainMark { address: row.get(0)?, id: row.get(1)?, drained: row.get(2)? })
            };
            view.connection
                .prepare("SELECT * FROM drain_marks ORDER BY rowid")?
                .query_map([], mark)?
                .collect()
        })
        .await
    }

    /// Only the difference is written, so that another gateway's rows in the same file stay.
    pub(crate) async fn change_marks(
        &self,
        before: Vec<DrainMark>,
        after: Vec<DrainMark>,
    ) -> Result<(), Unavailable> {
        self.write(disk::PATIENCE, move |transaction| change(transaction, &before, &after)).await
    }
}

pub(super) fn change(
    connection: &Connection,
    before: &[DrainMark],
    after: &[DrainMark],
) -> Result<()> {
    for DrainMark { address, id, .. } in only_in(before, after) {
        connection
            .execute("DELETE FROM drain_marks WHERE address = ? AND id = ?", [address, id])?;
    }
    for DrainMark { address, id, drained } in only_in(after, before) {
        connection
            .execute("REPLACE INTO drain_marks VALUES (?, ?, ?)", params![address, id, drained])?;
    }
    Ok(())
}

pub(super) fn only_in<'a, T: PartialEq>(
    these: &'a [T],
    those: &'a [T],
) -> impl Iterator<Item = &'a T> {
    these.iter().filter(|it| !those.contains(it))
}
