//! The admin API's keys and backends in the store: one hash, and a stamp that changes with it.

use std::collections::HashMap;

use redis::from_redis_value;

use super::Store;
use super::link::{StoreError, text};
use crate::cluster::{decode, encode};
use crate::facts::RegisterEntry;

/// By then every gateway has noticed the same thing.
const TOLD_FOR_SECONDS: u64 = 600;

impl Store {
    /// All of them, unless `stamp` is still theirs. It is then set to the new one.
    pub(in crate::gateway) async fn entries_unless(
        &self,
        stamp: &mut Option<String>,
    ) -> Result<Option<Vec<RegisterEntry>>, StoreError> {
        let Some(mut link) = self.link.lock().clone() else {
            *stamp = None;
            return Ok(None);
        };
        let found = link.run_one(link.command("GET", "entries:stamp")).await?;
        let found = text(&found).unwrap_or_default();
        if stamp.as_deref() == Some(found) {
            return Ok(None);
        }
        let all = link.run_one(link.command("HGETALL", "entries")).await?;
        let all: HashMap<Vec<u8>, Vec<u8>> =
            from_redis_value(all).map_err(|_| StoreError::Nonsense)?;
        *stamp = Some(found.into());
        Ok(Some(all.values().filter_map(|it| decode(it).ok()).collect()))
    }

    /// One may overwrite a later copy. Whoever has that sees the new stamp, and writes it again.
    pub(in crate::gateway) async fn write_entries(
        &self,
        entries: &[RegisterEntry],
    ) -> Result<(), StoreError> {
        let Some(mut link) = self.link.lock().clone().filter(|_| !entries.is_empty()) else {
            return Ok(());
        };
        let (mut commands, fields) =
            (redis::pipe(), entries.iter().map(|it| (&it.name, encode(it))));
        commands.add_command(link.command("HSET", "entries")).arg(Vec::from_iter(fields));
        commands.add_command(link.command("SET", "entries:stamp")).arg(fastrand::u64(..));
        link.run(&commands).await.map(drop)
    }

    /// Whether no other gateway has just told the webhook the same. With no store, none has.
    pub(in crate::gateway) async fn is_first_to_tell(&self, topic: &str, state: &str) -> bool {
        let Some(mut link) = self.link.lock().clone() else { return true };
        let mut set = link
            .command("SET", &format!("told:{:016x}", xxhash_rust::xxh3::xxh3_64(topic.as_bytes())));
        set.arg((state, "EX", TOLD_FOR_SECONDS, "GET"));
        !link.run_one(set).await.is_ok_and(|before| text(&before) == Some(state))
    }
}
