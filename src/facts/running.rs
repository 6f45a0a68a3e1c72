//! What replies under way have taken so far, so that a crash does not lose a long stream.
//!
//! It is no part of usage while its process lives, which writes it anew with each commit. Rows that
//! nobody has renewed for a while are a dead process's, and are booked as they are.

use std::collections::HashMap;

use rusqlite::{Connection, Result, params};
use serde_json::json;

use super::Database;
use super::adder::Adder;
use super::batch::FactBatch;
use super::bills::{estimate, now};
use crate::clients::UsageRow;

/// Five times as long as a living process may take to renew its rows.
const DEAD_AFTER_S: i64 = 5;

/// By a number that no other open request has.
pub(super) type Running = HashMap<usize, UsageRow>;

impl Database {
    pub(crate) fn note_running(&self, request: usize, so_far: UsageRow) {
        self.shared.inbox.lock().running.insert(request, so_far);
    }

    /// Books the whole in place of what was noted, in one commit.
    pub(crate) fn book_ended(&self, request: usize, row: UsageRow) {
        let mut inbox = self.shared.inbox.lock();
        inbox.running.remove(&request);
        inbox.batch.add_usage(row);
    }
}

pub(super) fn summed(running: &Running) -> FactBatch {
    let mut sums = FactBatch::default();
    running.values().for_each(|row| sums.add_usage(row.clone()));
    sums
}

pub(super) fn replace(connection: &Connection, run: u64, sums: &FactBatch) -> Result<()> {
    connection.prepare_cached("DELETE FROM running WHERE run = ?")?.execute([run as i64])?;
    let mut insert =
        connection.prepare_cached("INSERT INTO running VALUES (?, ?, ?, ?, ?, ?, ?)")?;
    sums.usage.iter().try_for_each(|(key, counts)| {
        let counts = json!(counts.values()).to_string();
        insert
            .execute(params![key.day, key.client, key.model, counts, run as i64, now(), key.user])
            .map(drop)
    })
}

pub(super) fn has_dead(connection: &Connection, run: u64) -> Result<bool> {
    let select = "SELECT 1 FROM running WHERE run != ? AND noted_s < ?";
    connection.prepare_cached(select)?.exists([run as i64, now() - DEAD_AFTER_S])
}

pub(super) fn book_dead(connection: &Connection, run: u64) -> Result<()> {
    let mut delete =
        connection.prepare("DELETE FROM running WHERE run != ? AND noted_s < ? RETURNING *")?;
    let dead = delete.query_map([run as i64, now() - DEAD_AFTER_S], estimate)?;
    let (dead, mut adder) = (dead.collect::<Result<Vec<_>>>()?, Adder::new(connection, run));
    dead.iter().try_for_each(|it| adder.add(it))
}
