//! Usage.
//!
//! Each process counts under a run of its own, and a run's counts only rise. So of two copies of a
//! row the greater is right, wherever they have been, and a client's usage is the sum over runs.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::Arc;

use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{Connection, Result, Row, ToSql, params};

use super::adder::Adder;
use super::batch::FactBatch;
use super::bills::{self, BillChange};
use super::{Database, Unavailable};
use crate::clients::{Counts, Day, UsageQuery, UsageRow};
use crate::config::Period;

/// Rows that one query reads, so that a commit or a request's look-up waits only a moment.
const PAGE: u32 = 2000;

/// One run's part of a row of usage.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RunRow {
    pub(crate) run: u64,
    pub(crate) row: UsageRow,
}

/// One run's rows of one day.
#[derive(Clone, Copy)]
pub(crate) struct Sheet {
    pub(crate) day: Day,
    pub(crate) run: u64,
    /// It rises with each commit that changes them.
    pub(crate) version: i64,
}

/// How finely usage is read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Grain {
    /// Each run's own rows.
    Runs,
    /// Summed over runs and people.
    Days,
    /// Summed over runs and a month's days, under the first of those.
    Months,
}

#[derive(Clone)]
pub(crate) struct UsageSelection {
    pub(crate) query: UsageQuery,
    pub(crate) grain: Grain,
}

/// A row's place in its table. The fields are in the order of the table's key.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct RowKey {
    day: Day,
    client: Arc<str>,
    user: Arc<str>,
    model: Arc<str>,
    run: i64,
}

impl Grain {
    fn table(self) -> &'static str {
        ["usage", "usage_days", "usage_months"][self as usize]
    }

    fn place(self, row: UsageRow, run: u64) -> RowKey {
        let UsageRow { day, client, user, model, .. } = row;
        match self {
            Self::Runs => RowKey { day, client, user, model, run: run as i64 },
            Self::Days => RowKey { day, client, user: Arc::default(), model, run: 0 },
            Self::Months => {
                RowKey { day: day.period(Period::Month).0, client, user, model, run: 0 }
            }
        }
    }
}

impl Database {
    pub(crate) fn book(&self, row: UsageRow) {
        self.shared.inbox.lock().batch.add_usage(row);
    }

    /// The next rows, committed or not and with the open bills, in order of their places. There are
    /// none at the end.
    pub(crate) async fn usage_after(
        &self,
        selection: &UsageSelection,
        after: Option<&RunRow>,
    ) -> Result<Vec<RunRow>, Unavailable> {
        let UsageSelection { query, grain } = selection.clone();
        let (from, to) = (query.from.unwrap_or(Day::FIRST), query.to.unwrap_or(Day::LAST));
        let after = after.map_or_else(|| before(from), RunRow::place);
        self.read(move |view| {
            let mut select = view.connection.prepare_cached(&format!(
                "SELECT * FROM {} WHERE (day, client, user, model, run) > (?1, ?2, ?3, ?4, ?5)
                 AND day <= ?6 AND client = coalesce(?7, client) AND user = coalesce(?8, user)
                 ORDER BY day, client, user, model, run LIMIT ?9",
                grain.table()
            ))?;
            let values = params![
                after.day,
                after.client,
                after.user,
                after.model,
                after.run,
                to,
                query.client,
                query.user,
                PAGE
            ];
            let saved = select.query_map(values, run_row)?.collect::<Result<Vec<_>>>()?;
            let last = saved.get(PAGE as usize - 1).map(RunRow::place);
            let last_day =
                last.as_ref().filter(|_| grain != Grain::Months).map_or(to, |last| last.day);
            let mut unbooked = bills::open_between(view.connection, after.day, last_day)?;
            unbooked.extend(view.unsaved.bills.iter().filter_map(BillChange::estimate).cloned());
            unbooked.extend(view.unsaved.usage.iter().map(|(key, &counts)| key.with(counts)));
            unbooked.retain(|row| (from..=to).contains(&row.day) && query.wants(row));
            if unbooked.is_empty() {
                return Ok(saved);
            }
            let mut all = BTreeMap::from_iter(saved.iter().map(|it| (it.place(), it.row.counts)));
            for (counts, place) in
                unbooked.into_iter().map(|it| (it.counts, grain.place(it, view.run)))
            {
                if place > after && last.as_ref().is_none_or(|last| place <= *last) {
                    all.entry(place).or_default().add(counts);
                }
            }
            let row = |(RowKey { day, client, user, model, run }, counts)| RunRow {
                run: run as u64,
                row: UsageRow { day, client, user, model, counts },
            };
            Ok(all.into_iter().map(row).collect())
        })
        .await
    }

    /// Of `from` and later, the newest first.
    pub(crate) async fn sheets(&self, from: Day) -> Result<Vec<Sheet>, Unavailable> {
        self.read(move |view| {
            let select = "SELECT * FROM sheets WHERE day >= ? ORDER BY day DESC";
            let sheet = |row: &Row<'_>| {
                Ok(Sheet {
                    day: row.get(0)?,
                    run: row.get::<_, i64>(1)? as u64,
                    version: row.get(2)?,
                })
            };
            view.connection.prepare_cached(select)?.query_map([from], sheet)?.collect()
        })
        .await
    }

    /// The next committed rows of a sheet that have changed since a version of it.
    pub(crate) async fn changes_after(
        &self,
        since: Sheet,
        after: Option<&RunRow>,
    ) -> Result<Vec<RunRow>, Unavailable> {
        let Sheet { day, run, version } = since;
        let RowKey { client, user, model, run: last_run, .. } =
            after.map_or_else(|| before(day), RunRow::place);
        self.read(move |view| {
            let mut select = view.connection.prepare_cached(
                "SELECT * FROM usage WHERE day = ? AND (client, user, model, run) > (?, ?, ?, ?)
                 AND run = ? AND version > ? ORDER BY client, user, model, run LIMIT ?",
            )?;
            let values = params![day, client, user, model, last_run, run as i64, version, PAGE];
            select.query_map(values, run_row)?.collect()
        })
        .await
    }
}

impl RunRow {
    /// The order in which the database gives them.
    pub(crate) fn cmp_place(&self, other: &Self) -> Ordering {
        let (a, b) = (&self.row, &other.row);
        (a.day, &a.client, &a.user, &a.model, self.run as i64).cmp(&(
            b.day,
            &b.client,
            &b.user,
            &b.model,
            other.run as i64,
        ))
    }

    fn place(&self) -> RowKey {
        Grain::Runs.place(self.row.clone(), self.run)
    }
}

/// No row has this place, since a client has a name.
fn before(day: Day) -> RowKey {
    RowKey { day, client: "".into(), user: "".into(), model: "".into(), run: i64::MIN }
}

pub(super) fn add_batch(connection: &Connection, run: u64, batch: &FactBatch) -> Result<()> {
    let mut adder = Adder::new(connection, run);
    batch.usage.iter().try_for_each(|(key, &counts)| adder.add(&key.with(counts)))
}

fn run_row(row: &Row<'_>) -> Result<RunRow> {
    let mut values = [0; Counts::NAMES.len()];
    for (at, value) in values.iter_mut().enumerate() {
        *value = row.get::<_, i64>(5 + at)?.max(0) as u64;
    }
    let (day, client, user, model) = (row.get(0)?, row.get(1)?, row.get(2)?, row.get(3)?);
    let counts = Counts::from_values(&values);
    Ok(RunRow {
        run: row.get::<_, i64>(4)? as u64,
        row: UsageRow { day, client, user, model, counts },
    })
}

impl ToSql for Day {
    fn to_sql(&self, assign: Assign) -> Result<()> {
        self.to_string().to_sql(assign)
    }
}

impl FromSql for Day {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        value.as_str()?.parse().map_err(|error| FromSqlError::Other(Box::new(error)))
    }
}
