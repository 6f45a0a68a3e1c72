//! Booking usage, and reading it back a page at a time, since there may be millions of rows.

use std::cmp::Ordering;
use std::collections::VecDeque;

use super::Gateway;
use super::store::{SharedUsage, StoreError};
use crate::clients::{Day, UsageRow};
use crate::facts::{RunRow, Unavailable};

/// The most rows that are returned in one piece.
const MOST_AT_ONCE: usize = 500_000;

#[derive(Debug, thiserror::Error)]
pub(crate) enum UsageError {
    #[error("the database cannot be read: {0}")]
    Database(#[from] Unavailable),
    #[error("the store failed ({0}); `dio usage --local` shows this gateway's own")]
    Store(#[from] StoreError),
    #[error("there are over {MOST_AT_ONCE} rows; narrow `from` and `to`, or use `dio usage`")]
    TooMany,
}

/// Gives rows in order of day, client and model.
pub(crate) struct UsageReader<'a> {
    gateway: &'a Gateway,
    from: Day,
    to: Day,
    /// The rest of the database's current page, and the last row of that page while more may follow.
    page: VecDeque<RunRow>,
    page_end: Option<RunRow>,
    shared: Option<SharedUsage>,
    /// The first part of the next row.
    ahead: Option<UsageRow>,
}

impl Gateway {
    /// It never waits. The row is on disk within a fifth of a second.
    pub(crate) fn book(&self, row: UsageRow) {
        self.facts.book(row);
    }

    /// Of every gateway that has used the store, or of this one if there is none.
    pub(crate) async fn usage(
        &self,
        from: Option<Day>,
        to: Option<Day>,
    ) -> Result<Vec<UsageRow>, UsageError> {
        // Counted first, so that refusing too many takes no memory.
        let (mut reader, mut count) = (UsageReader::open(self, from, to, false).await?, 0);
        while reader.next().await?.is_some() {
            count += 1;
            if count > MOST_AT_ONCE {
                return Err(UsageError::TooMany);
            }
        }
        let (mut reader, mut rows) = (UsageReader::open(self, from, to, false).await?, Vec::new());
        while let Some(row) = reader.next().await? {
            rows.push(row);
        }
        Ok(rows)
    }
}

impl<'a> UsageReader<'a> {
    /// Both days are included. With `is_local`, the other gateways' usage is left out.
    pub(crate) async fn open(
        gateway: &'a Gateway,
        from: Option<Day>,
        to: Option<Day>,
        is_local: bool,
    ) -> Result<Self, UsageError> {
        let (from, to) = (from.unwrap_or(Day::FIRST), to.unwrap_or(Day::LAST));
        let shared = if is_local { None } else { SharedUsage::open(gateway, from..=to).await? };
        let page = VecDeque::from(gateway.facts.usage_after(from, to, None).await?);
        let page_end = page.back().cloned();
        let mut reader = Self { gateway, from, to, page, page_end, shared, ahead: None };
        reader.ahead = reader.next_part().await?;
        Ok(reader)
    }

    pub(crate) async fn next(&mut self) -> Result<Option<UsageRow>, UsageError> {
        let Some(mut row) = self.ahead.take() else { return Ok(None) };
        loop {
            match self.next_part().await? {
                Some(part)
                    if (part.day, &part.client, &part.model)
                        == (row.day, &row.client, &row.model) =>
                {
                    row.counts.add(part.counts);
                }
                next => {
                    self.ahead = next;
                    return Ok(Some(row));
                }
            }
        }
    }

    /// One run's part of a row. Where both the database and the store have it, the greater counts.
    async fn next_part(&mut self) -> Result<Option<UsageRow>, UsageError> {
        if self.page.is_empty()
            && let Some(end) = self.page_end.take()
        {
            self.page =
                self.gateway.facts.usage_after(self.from, self.to, Some(&end)).await?.into();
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
