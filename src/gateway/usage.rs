//! Booking usage, and reading it back a page at a time, since there may be millions of rows.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::time::SystemTime;

use super::Gateway;
use super::store::{SharedUsage, StoreError};
use crate::clients::{Column, Day, Sum, Summer, UsageQuery, UsageRow};
use crate::facts::{Grain, RunRow, Unavailable, UsageSelection};

/// The most sums that are in memory at once.
const MOST_AT_ONCE: usize = 500_000;

#[derive(Debug, thiserror::Error)]
pub(crate) enum UsageError {
    #[error("the database cannot be read: {0}")]
    Database(#[from] Unavailable),
    #[error("the store failed ({0}); `dio usage --local` shows this gateway's own")]
    Store(#[from] StoreError),
    #[error(
        "there are over {MOST_AT_ONCE} rows; narrow the days, or use `dio usage` with `day` among its columns"
    )]
    TooMany,
}

pub(crate) struct UsageReader<'a> {
    gateway: &'a Gateway,
    selection: UsageSelection,
    /// The rest of the database's current page, and the last row of that page while more may follow.
    page: VecDeque<RunRow>,
    page_end: Option<RunRow>,
    shared: Option<SharedUsage>,
    /// `None` at the end.
    summer: Option<Summer>,
}

impl Gateway {
    /// It never waits. The row is on disk within a fifth of a second.
    pub(crate) fn book(&self, row: UsageRow) {
        self.facts.book(row);
    }

    pub(crate) async fn usage(&self, query: &UsageQuery) -> Result<Vec<Sum>, UsageError> {
        // Counted first where there may be millions, so that refusing too many takes no memory.
        let (mut reader, mut count) = (UsageReader::open(self, query).await?, 0);
        while query.from.is_none_or(|from| Some(from) != query.to)
            && query.by.contains(&Column::Day)
            && let Some(sums) = reader.next().await?
        {
            count += sums.len();
            if count > MOST_AT_ONCE {
                return Err(UsageError::TooMany);
            }
        }
        if count > 0 {
            reader = UsageReader::open(self, query).await?;
        }
        let mut all = Vec::new();
        while let Some(sums) = reader.next().await? {
            all.extend(sums);
            if all.len() > MOST_AT_ONCE {
                return Err(UsageError::TooMany);
            }
        }
        Ok(all)
    }
}

impl<'a> UsageReader<'a> {
    /// Of every gateway that has used the store, unless the query is `local`.
    pub(crate) async fn open(gateway: &'a Gateway, query: &UsageQuery) -> Result<Self, UsageError> {
        let days = query.from.unwrap_or(Day::FIRST)..=query.to.unwrap_or(Day::LAST);
        let shared = if query.local { None } else { SharedUsage::open(gateway, days).await? };
        let grain = match shared {
            // Only a run's own rows can be matched with the store's.
            Some(_) => Grain::Runs,
            None if !query.needs_users() => Grain::Days,
            None if query.is_by_months(Day::of(SystemTime::now())) => Grain::Months,
            None => Grain::Runs,
        };
        let selection = UsageSelection { query: query.clone(), grain };
        let page = VecDeque::from(gateway.facts.usage_after(&selection, None).await?);
        let (page_end, summer) = (page.back().cloned(), Some(Summer::new(&query.by)));
        Ok(Self { gateway, selection, page, page_end, shared, summer })
    }

    /// The next sums, in order.
    pub(crate) async fn next(&mut self) -> Result<Option<Vec<Sum>>, UsageError> {
        loop {
            let part = self.next_part().await?;
            let Some((summer, row)) = self.summer.as_mut().zip(part) else {
                return Ok(self.summer.take().map(|mut it| it.finish()));
            };
            if summer.open_sums() > MOST_AT_ONCE {
                return Err(UsageError::TooMany);
            }
            let sums = if self.selection.query.wants(&row) { summer.add(row) } else { Vec::new() };
            if !sums.is_empty() {
                return Ok(Some(sums));
            }
        }
    }

    /// One run's part of a row. Where both the database and the store have it, the greater counts.
    async fn next_part(&mut self) -> Result<Option<UsageRow>, UsageError> {
        if self.page.is_empty()
            && let Some(end) = self.page_end.take()
        {
            self.page = self.gateway.facts.usage_after(&self.selection, Some(&end)).await?.into();
            self.page_end = self.page.back().cloned();
        }
        let Some(shared) = &mut self.shared else {
            return Ok(self.page.pop_front().map(|it| it.row));
        };
        let shared = shared.next_rows().await?;
        let order = match (self.page.front(), shared.front()) {
            (Some(own), Some(other)) => own.cmp_place(other),
            (Some(_), None) => Ordering::Less,
            (None, _) => Ordering::Greater,
        };
        let parts =
            [self.page.pop_front_if(|_| order.is_le()), shared.pop_front_if(|_| order.is_ge())];
        let greater =
            |a: UsageRow, b: UsageRow| UsageRow { counts: a.counts.greater(b.counts), ..a };
        Ok(parts.into_iter().flatten().map(|it| it.row).reduce(greater))
    }
}
