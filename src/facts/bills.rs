//! Bills that stay open, for output that a client fetches later, such as a batch's.
//!
//! Usage only rises, so an estimate is kept apart from it until the engine's count replaces it.

use std::time::{Duration, SystemTime};

use rusqlite::{Connection, OptionalExtension, Result, Row, params};
use serde_json::json;

use super::Database;
use super::adder::Adder;
use crate::clients::{Counts, Day, ObjectKey, UsageRow};
use crate::config::Prices;
use crate::disk;

/// Beyond either bound, the oldest are booked as they were estimated.
const OPEN_FOR: Duration = Duration::from_secs(2 * 86_400);
pub(super) const MOST_OPEN: usize = 100_000;

/// The thing whose output is owed for, and its backend.
#[derive(Clone, Copy)]
pub(super) struct BillKey {
    key: i64,
    holder: i64,
}

pub(super) enum BillChange {
    Open(BillKey, UsageRow),
    Move { from: BillKey, to: BillKey },
}

impl BillKey {
    fn new(key: ObjectKey, holder: u64) -> Self {
        Self { key: key.0 as i64, holder: holder as i64 }
    }
}

impl Database {
    /// Until it is settled, usage shows the estimate.
    pub(crate) fn open_bill(&self, key: ObjectKey, holder: u64, estimate: UsageRow) {
        let change = BillChange::Open(BillKey::new(key, holder), estimate);
        self.shared.inbox.lock().batch.add_bill_change(change);
    }

    pub(crate) fn move_bill(&self, from: ObjectKey, to: ObjectKey, holder: u64) {
        let (from, to) = (BillKey::new(from, holder), BillKey::new(to, holder));
        self.shared.inbox.lock().batch.add_bill_change(BillChange::Move { from, to });
    }

    /// If the bill is open, books `reported` in its place and gives what that is beyond its estimate. That happens even
    /// if the future is dropped. While the disk takes nothing, the bill stays open.
    pub(crate) fn settle_bill(
        &self,
        key: ObjectKey,
        holder: u64,
        reported: Counts,
        prices: Prices,
    ) -> impl Future<Output = Option<Counts>> + Send + use<> {
        let bill = BillKey::new(key, holder);
        let settled = self.ask(disk::PATIENCE, move |writer| {
            let may_be_open = writer.read(|view| {
                let mut find = view
                    .connection
                    .prepare_cached("SELECT 1 FROM bills WHERE key = ? AND holder = ?")?;
                Ok(!view.unsaved.bills.is_empty() || find.exists([bill.key, bill.holder])?)
            });
            if !may_be_open? {
                return Ok(None);
            }
            writer.commit()?;
            writer.write(|transaction, run| {
                let Some(open) = take(transaction, bill)? else { return Ok(None) };
                let (estimate, counts) = (open.counts, reported.priced(prices.of(&open.model)));
                Adder::new(transaction, run).add(&UsageRow { counts, ..open })?;
                Ok(Some(counts.beyond(estimate)))
            })
        });
        async { settled.await.ok().flatten() }
    }
}

impl BillChange {
    /// The estimate of a bill that it opens.
    pub(super) fn estimate(&self) -> Option<&UsageRow> {
        if let Self::Open(_, estimate) = self { Some(estimate) } else { None }
    }

    pub(super) fn apply(&self, connection: &Connection, run: u64) -> Result<()> {
        let (bill, estimate) = match self {
            Self::Open(bill, estimate) => (*bill, Some(estimate.clone())),
            Self::Move { from, to } => (*to, take(connection, *from)?),
        };
        let Some(UsageRow { day, client, user, model, counts }) = estimate else { return Ok(()) };
        // The engine has given the id out again, so nobody will fetch the earlier output.
        if let Some(old) = take(connection, bill)? {
            Adder::new(connection, run).add(&old)?;
        }
        let counts = json!(counts.values()).to_string();
        let values = params![day, client, model, counts, bill.key, bill.holder, now(), user];
        connection
            .prepare_cached("INSERT INTO bills VALUES (?, ?, ?, ?, ?, ?, ?, ?)")?
            .execute(values)
            .map(drop)
    }
}

/// The estimates of the committed bills of these days.
pub(super) fn open_between(connection: &Connection, from: Day, to: Day) -> Result<Vec<UsageRow>> {
    let mut select = connection.prepare_cached("SELECT * FROM bills WHERE day BETWEEN ? AND ?")?;
    select.query_map([from, to], estimate)?.collect()
}

pub(super) fn close_old(connection: &Connection, run: u64) -> Result<()> {
    let mut delete = connection.prepare(
        "DELETE FROM bills WHERE opened_s < ? OR rowid IN
         (SELECT rowid FROM bills ORDER BY rowid DESC LIMIT -1 OFFSET ?) RETURNING *",
    )?;
    let bounds = [now() - OPEN_FOR.as_secs() as i64, MOST_OPEN as i64];
    let old = delete.query_map(bounds, estimate)?.collect::<Result<Vec<_>>>()?;
    let mut adder = Adder::new(connection, run);
    old.iter().try_for_each(|it| adder.add(it))
}

fn take(connection: &Connection, bill: BillKey) -> Result<Option<UsageRow>> {
    let delete = "DELETE FROM bills WHERE key = ? AND holder = ? RETURNING *";
    connection.prepare_cached(delete)?.query_one([bill.key, bill.holder], estimate).optional()
}

pub(super) fn estimate(row: &Row<'_>) -> Result<UsageRow> {
    let values: Vec<u64> = serde_json::from_str(&row.get::<_, String>(3)?).unwrap_or_default();
    let counts = Counts::from_values(&values);
    Ok(UsageRow {
        day: row.get(0)?,
        client: row.get(1)?,
        user: row.get("user")?,
        model: row.get(2)?,
        counts,
    })
}

pub(super) fn now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64
}
