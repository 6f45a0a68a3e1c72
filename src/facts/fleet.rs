//! What an operator has done to the fleet: drain marks, and backends that were added over HTTP.

use rusqlite::{Connection, Result, Row, params};
use serde::{Deserialize, Serialize};

use super::{Database, Unavailable};
use crate::disk;
use crate::routing::DrainMark;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct FleetFacts {
    pub(crate) marks: Vec<DrainMark>,
    pub(crate) added: Vec<AddedRow>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct AddedRow {
    pub(crate) id: String,
    /// As JSON.
    pub(crate) backend: String,
}

impl Database {
    pub(crate) async fn fleet(&self) -> Result<FleetFacts, Unavailable> {
        self.read(|view| {
            let mark = |row: &Row<'_>| {
                Ok(DrainMark { address: row.get(0)?, id: row.get(1)?, drained: row.get(2)? })
            };
            let added = |row: &Row<'_>| Ok(AddedRow { id: row.get(0)?, backend: row.get(1)? });
            let all =
                |table| view.connection.prepare(&format!("SELECT * FROM {table} ORDER BY rowid"));
            Ok(FleetFacts {
                marks: all("drain_marks")?.query_map([], mark)?.collect::<Result<_>>()?,
                added: all("added_backends")?.query_map([], added)?.collect::<Result<_>>()?,
            })
        })
        .await
    }

    /// Only the difference is written, so that another gateway's rows in the same file stay.
    pub(crate) async fn change_fleet(
        &self,
        before: FleetFacts,
        after: FleetFacts,
    ) -> Result<(), Unavailable> {
        self.write(disk::PATIENCE, move |transaction| change(transaction, &before, &after)).await
    }
}

pub(super) fn change(
    connection: &Connection,
    before: &FleetFacts,
    after: &FleetFacts,
) -> Result<()> {
    for DrainMark { address, id, .. } in only_in(&before.marks, &after.marks) {
        connection
            .execute("DELETE FROM drain_marks WHERE address = ? AND id = ?", [address, id])?;
    }
    for DrainMark { address, id, drained } in only_in(&after.marks, &before.marks) {
        connection
            .execute("REPLACE INTO drain_marks VALUES (?, ?, ?)", params![address, id, drained])?;
    }
    for AddedRow { id, .. } in only_in(&before.added, &after.added) {
        connection.execute("DELETE FROM added_backends WHERE id = ?", [id])?;
    }
    for AddedRow { id, backend } in only_in(&after.added, &before.added) {
        connection.execute("REPLACE INTO added_backends VALUES (?, ?)", [id, backend])?;
    }
    Ok(())
}

fn only_in<'a, T: PartialEq>(these: &'a [T], those: &'a [T]) -> impl Iterator<Item = &'a T> {
    these.iter().filter(|it| !those.contains(it))
}
