//! Booking usage, and reading it back.

use super::Gateway;
use crate::clients::UsageRow;

impl Gateway {
    /// It never waits. The row is on disk within a fifth of a second.
    pub(crate) fn book(&self, row: UsageRow) {
        self.clients.usage.add(row.clone());
        self.facts.book(row);
    }
}
