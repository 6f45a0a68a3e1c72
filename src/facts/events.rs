//! Events. The journal has them in memory too, and these are for the next process.

use rusqlite::{Connection, Result, params};
use serde_json::json;

use super::{Database, Unavailable};
use crate::journal::{Event, MOST_EVENTS};

impl Database {
    /// One that is there already is not added again.
    pub(crate) fn add_events(&self, events: Vec<Event>) {
        let mut inbox = self.shared.inbox.lock();
        events.into_iter().for_each(|event| inbox.batch.add_event(event));
    }

    /// Those that are committed, the oldest first.
    pub(crate) async fn events(&self) -> Result<Vec<Event>, Unavailable> {
        self.read(|view| {
            let mut select = view.connection.prepare(
                "SELECT json_object('at_ms', at_ms, 'kind', kind, 'level', level,
                 'backend', backend, 'text', text) FROM events ORDER BY at_ms, rowid",
            )?;
            let rows = select.query_map([], |row| row.get(0))?.collect::<Result<Vec<String>>>()?;
            Ok(rows.iter().filter_map(|row| serde_json::from_str(row).ok()).collect())
        })
        .await
    }
}

pub(super) fn add(connection: &Connection, event: &Event) -> Result<()> {
    let Event { at_ms, kind, level, backend, text } = event;
    let (kind, level) = (json!(kind), json!(level));
    let values = params![*at_ms as i64, kind.as_str(), level.as_str(), backend, text];
    let insert = "INSERT INTO events VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING";
    connection.prepare_cached(insert)?.execute(values).map(drop)
}

/// As in the journal, the subject with the most loses its oldest.
pub(super) fn forget_old(connection: &Connection) -> Result<()> {
    let delete = "DELETE FROM events WHERE rowid IN (SELECT rowid FROM events
        ORDER BY row_number() OVER (PARTITION BY backend, kind ORDER BY at_ms DESC), at_ms DESC
        LIMIT -1 OFFSET ?)";
    connection.execute(delete, [MOST_EVENTS as u32]).map(drop)
}
