//! The owners of stored things.

use rusqlite::{Connection, OptionalExtension, Result, Row, params};

use super::{Database, Unavailable};
use crate::clients::{ObjectKey, Ownership};
use crate::config::ClientId;

/// For each client, of responses and of other things. Beyond it that client's oldest of that kind go.
const MOST_OWNED: u32 = 1_000_000;
/// Where they take up memory.
const MOST_RESPONSES_IN_MEMORY: u32 = 100_000;
const FORGOTTEN_AT_ONCE: u32 = 20_000;

/// How far a reader has come through the owners, in the order of their making.
#[derive(Clone, Copy, Default, PartialEq, serde::Deserialize, serde::Serialize)]
pub(crate) struct OwnerCursor {
    row: i64,
    /// That of the row, which shows if the file has been replaced by another.
    key: u64,
}

pub(super) struct Excess {
    owner: i64,
    is_response: bool,
    count: u32,
}

pub(crate) fn most_owned(is_response: bool, is_on_disk: bool) -> u32 {
    if is_response && !is_on_disk { MOST_RESPONSES_IN_MEMORY } else { MOST_OWNED }
}

impl Database {
    /// They can be looked up at once. [`Database::committed`] tells when they are safe.
    pub(crate) fn add_owners(&self, owners: &[Ownership]) {
        let mut inbox = self.shared.inbox.lock();
        owners.iter().for_each(|&owner| inbox.batch.add_owner(owner));
    }

    pub(crate) async fn owners_of(
        &self,
        keys: &[ObjectKey],
    ) -> Result<Vec<Ownership>, Unavailable> {
        let keys = keys.to_vec();
        let found = self.read(move |view| {
            let mut select =
                view.connection.prepare_cached("SELECT * FROM owners WHERE key = ?")?;
            let mut all = Vec::new();
            for &key in &keys {
                let saved = select.query_map([key.0 as i64], ownership)?;
                let mut found = saved.collect::<Result<Vec<_>>>()?;
                for (_, new) in view.unsaved.owners.range((key, 0)..=(key, u64::MAX)) {
                    if found.iter().all(|old| old.holder != new.holder) {
                        found.push(*new);
                    }
                }
                if found.is_empty() && !view.is_whole {
                    return Ok(None);
                }
                all.extend(found);
            }
            Ok(Some(all))
        });
        found.await?.ok_or_else(|| Unavailable("its file cannot be opened".into()))
    }

    /// Up to `most` committed owners, and the cursor after them.
    pub(crate) async fn owners_after(
        &self,
        cursor: OwnerCursor,
        most: u32,
    ) -> Result<(Vec<Ownership>, OwnerCursor), Unavailable> {
        self.read(move |view| {
            let mut at =
                view.connection.prepare_cached("SELECT key FROM owners WHERE rowid = ?")?;
            let key: Option<i64> = at.query_row([cursor.row], |row| row.get(0)).optional()?;
            let mut cursor =
                if key == Some(cursor.key as i64) { cursor } else { OwnerCursor::default() };
            let mut select = view.connection.prepare_cached(
                "SELECT *, rowid FROM owners WHERE rowid > ? ORDER BY rowid LIMIT ?",
            )?;
            let owners = select.query_map((cursor.row, most), |row| {
                let owner = ownership(row)?;
                cursor = OwnerCursor { row: row.get(4)?, key: owner.key.0 };
                Ok(owner)
            });
            Ok((owners?.collect::<Result<_>>()?, cursor))
        })
        .await
    }
}

pub(super) fn add(connection: &Connection, new: &Ownership) -> Result<()> {
    let values = params![new.key.0 as i64, new.holder as i64, new.owner.0 as i64, new.is_response];
    let insert = "INSERT INTO owners VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING";
    connection.prepare_cached(insert)?.execute(values).map(drop)
}

/// The client and kind that is furthest beyond its bound.
pub(super) fn excess(connection: &Connection, is_on_disk: bool) -> Result<Option<Excess>> {
    let mut select = connection.prepare_cached(
        "SELECT owner, is_response, count - iif(is_response, ?, ?) AS excess FROM owner_counts
         WHERE excess > 0 ORDER BY excess DESC LIMIT 1",
    )?;
    let bounds = [true, false].map(|is_response| most_owned(is_response, is_on_disk));
    let excess = |row: &Row<'_>| {
        Ok(Excess { owner: row.get(0)?, is_response: row.get(1)?, count: row.get(2)? })
    };
    select.query_row(bounds, excess).optional()
}

pub(super) fn forget_excess(connection: &Connection, is_on_disk: bool) -> Result<()> {
    let Some(Excess { owner, is_response, count }) = excess(connection, is_on_disk)? else {
        return Ok(());
    };
    let mut delete = connection.prepare_cached(
        "DELETE FROM owners WHERE rowid IN
         (SELECT rowid FROM owners WHERE owner = ? AND is_response = ? ORDER BY rowid LIMIT ?)",
    )?;
    delete.execute(params![owner, is_response, count.min(FORGOTTEN_AT_ONCE)]).map(drop)
}

fn ownership(row: &Row<'_>) -> Result<Ownership> {
    let hash = |at| row.get::<_, i64>(at).map(|hash| hash as u64);
    Ok(Ownership {
        key: ObjectKey(hash(0)?),
        holder: hash(1)?,
        owner: ClientId(hash(2)?),
        is_response: row.get(3)?,
    })
}
