//! Usage in the store. Each ledger writes its own counts whole, and a reader adds them up.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use redis::Pipeline;

use super::link::{Link, Place, StoreError, bytes};
use crate::clients::{Counts, Day, Ledger, UsageRow};
use crate::gateway::Gateway;

/// Rows that one round writes.
const MOST_WRITTEN: usize = 1000;
const KEPT_SECONDS: u64 = 400 * 86_400;
/// Days that one call reads.
const DAYS_AT_ONCE: usize = 10;

/// What this gateway has written, and has yet to.
#[derive(Default)]
pub(super) struct UsageWriter {
    /// The ledger's count of changes when it was last looked at.
    looked_at: Option<u64>,
    /// Of the last two days, since no earlier one changes.
    written: HashMap<(Day, Arc<str>, Arc<str>), Counts>,
    due: Vec<UsageRow>,
}

impl UsageWriter {
    /// Finds the rows that have changed, which at first are all.
    pub(super) fn look(&mut self, ledger: &Ledger) {
        let changes = Some(ledger.changes());
        if self.looked_at == changes || !self.due.is_empty() {
            return;
        }
        let yesterday = Day::of(SystemTime::now()).and_earlier().nth(1);
        let from = std::mem::replace(&mut self.looked_at, changes).and(yesterday);
        self.due = ledger.rows(from, None);
        self.due.retain(|row| {
            self.written.insert((row.day, row.client.clone(), row.model.clone()), row.counts)
                != Some(row.counts)
        });
        self.written.retain(|(day, ..), _| Some(*day) >= yesterday);
    }

    pub(super) fn write(&mut self, ledger: &Ledger, link: &Link, commands: &mut Pipeline) {
        let rows = self.due.split_off(self.due.len().saturating_sub(MOST_WRITTEN));
        for rows in rows.chunk_by(|a, b| a.day == b.day) {
            let key = format!("usage:{}", rows[0].day);
            let mut set = link.command("HSET", &key);
            for row in rows {
                let field = serde_json::json!([ledger.id(), row.client, row.model]);
                set.arg(field.to_string()).arg(serde_json::json!(row.counts).to_string());
            }
            commands.add_command(set).ignore();
            commands.add_command(link.command("EXPIRE", &key)).arg(KEPT_SECONDS).ignore();
        }
    }
}

impl Gateway {
    /// Of every gateway that has used the store, or of this one if there is none.
    pub(crate) async fn usage(
        &self,
        from: Option<Day>,
        to: Option<Day>,
    ) -> Result<Vec<UsageRow>, StoreError> {
        let (own, all) = (&self.clients.usage, Ledger::default());
        let Some(place) = Place::of(&self.settings()) else { return Ok(own.rows(from, to)) };
        own.rows(from, to).into_iter().for_each(|row| all.add(row));
        let is_wanted =
            |&day: &Day| from.is_none_or(|from| day >= from) && to.is_none_or(|to| day <= to);
        let days = Vec::from_iter(Day::of(SystemTime::now()).and_earlier().filter(is_wanted));
        let mut link = Link::open(&place).await?;
        for days in days.chunks(DAYS_AT_ONCE) {
            let mut commands = redis::pipe();
            for day in days {
                commands.add_command(link.command("HGETALL", &format!("usage:{day}")));
            }
            for (&day, answer) in days.iter().zip(link.run(&commands).await?) {
                let rows =
                    answer.as_map_iter().into_iter().flatten().filter_map(|(field, counts)| {
                        let (ledger, client, model): (u64, _, _) =
                            serde_json::from_slice(bytes(field)?).ok()?;
                        let counts = serde_json::from_slice(bytes(counts)?).ok()?;
                        (ledger != own.id()).then_some(UsageRow { day, client, model, counts })
                    });
                rows.for_each(|row| all.add(row));
            }
        }
        Ok(all.rows(None, None))
    }
}
