//! The owners of stored things.

use std::sync::LazyLock;

use rusqlite::{Connection, OptionalExtension, Result, Row, params};

use super::{Database, Unavailable};
use crate::clients::{Claim, ObjectKey, Ownership};
use crate::config::ClientId;

/// For each client, of responses and of other things. Beyond it that client's oldest of that kind go.
const MOST_OWNED: u32 = 1_000_000;
/// Where they take up memory.
const MOST_RESPONSES_IN_MEMORY: u32 = 100_000;
const FORGOTTEN_AT_ONCE: u32 = 20_000;
/// [`Claim::replaces`], in SQL. The row moves to the end, where a cursor will find it.
pub(super) const ON_CONFLICT: &str = "UPDATE SET rowid = (SELECT max(rowid) + 1 FROM owners),
    owner = excluded.owner, is_response = excluded.is_response, is_fresh = 1, made_ms = excluded.made_ms
    WHERE excluded.is_fresh AND (NOT is_fresh OR excluded.made_ms > made_ms)";

/// How far a reader has come through the owners, in the order in which they came.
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
    pub(crate) fn add_owners(&self, owners: &[Claim]) {
        let mut inbox = self.shared.inbox.lock();
        owners.iter().for_each(|&owner| inbox.batch.add_owner(owner));
    }

    /// The hundred that have the most.
    pub(crate) async fn owners_of_most_responses(&self) -> Result<Vec<ClientId>, Unavailable> {
        self.read(|view| {
            let select =
                "SELECT owner FROM owner_counts WHERE is_response ORDER BY count DESC LIMIT 100";
            view.connection
                .prepare(select)?
                .query_map([], |row| Ok(ClientId(row.get::<_, i64>(0)? as u64)))?
                .collect()
        })
        .await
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
                let saved = select.query_map([key.0 as i64], claim)?;
                let mut found = saved.collect::<Result<Vec<_>>>()?;
                for (_, new) in view.unsaved.owners.range((key, 0)..=(key, u64::MAX)) {
                    match found.iter_mut().find(|old| old.ownership.holder == new.ownership.holder)
                    {
                        Some(old) if new.replaces(old) => *old = *new,
                        Some(_) => {}
                        None => found.push(*new),
                    }
                }
                if found.is_empty() && !view.is_whole {
                    return Ok(None);
                }
                all.extend(found.into_iter().map(|claim| claim.ownership));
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
    ) -> Result<(Vec<Claim>, OwnerCursor), Unavailable> {
        self.read(move |view| {
            let mut at = view.connection.prepare_cached(
                "SELECT rowid > ?1 OR key = ?2 FROM owners WHERE rowid >= ?1 ORDER BY rowid LIMIT 1",
            )?;
            let fits = at.query_row([cursor.row, cursor.key as i64], |row| row.get(0)).optional()?;
            let mut cursor = if fits == Some(true) { cursor } else { OwnerCursor::default() };
            let mut select = view.connection.prepare_cached(
                "SELECT *, rowid FROM owners WHERE rowid > ? ORDER BY rowid LIMIT ?",
            )?;
            let owners = select.query_map((cursor.row, most), |row| {
                let owner = claim(row)?;
                cursor = OwnerCursor { row: row.get(6)?, key: owner.ownership.key.0 };
                Ok(owner)
            });
            Ok((owners?.collect::<Result<_>>()?, cursor))
        })
        .await
    }
}

pub(super) fn add(connection: &Connection, Claim { ownership, made_ms }: &Claim) -> Result<()> {
    static INSERT: LazyLock<String> = LazyLock::new(|| {
        format!("INSERT INTO owners VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO {ON_CONFLICT}")
    });
    let Ownership { key, holder, owner, is_response, is_fresh } = *ownership;
    let values =
        (key.0 as i64, holder as i64, owner.0 as i64, is_response, is_fresh, *made_ms as i64);
    connection.prepare_cached(&INSERT)?.execute(values).map(drop)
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
         (SELECT rowid FROM owners WHERE owner = ? AND is_response = ? ORDER BY made_ms LIMIT ?)",
    )?;
    delete.execute(params![owner, is_response, count.min(FORGOTTEN_AT_ONCE)]).map(drop)
}

fn claim(row: &Row<'_>) -> Result<Claim> {
    let number = |at| row.get::<_, i64>(at).map(|number| number as u64);
    let ownership = Ownership {
        key: ObjectKey(number(0)?),
        holder: number(1)?,
        owner: ClientId(number(2)?),
        is_response: row.get(3)?,
        is_fresh: row.get(4)?,
    };
    Ok(Claim { ownership, made_ms: number(5)? })
}
