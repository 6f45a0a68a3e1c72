//! Usage in the store: a hash for each day, with a field for each run, client, model and person.
//!
//! Beside a run's rows stands the version of them that the store has. It is lost or rolled back with
//! them, so any gateway that has a later version in its database can tell what to write again.

use std::collections::{HashMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use redis::{Value, from_redis_value};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::link::{Link, StoreAddress, StoreError, bytes, text};
use super::mirror_error::MirrorError;
use crate::clients::{Counts, Day, UsageRow};
use crate::facts::{RunRow, Sheet};
use crate::gateway::Gateway;

pub(super) const DAYS_KEPT: usize = 400;
/// So many days before those are deleted, which leaves none behind while some gateway runs.
const DAYS_CLEARED: usize = 31;
const FIELDS_AT_ONCE: usize = 2000;

/// A run, a client, a model and a person. With no person it is as dio 0.6.0 writes it.
#[derive(Deserialize, Serialize)]
struct UsageField(
    u64,
    Arc<str>,
    Arc<str>,
    #[serde(default, skip_serializing_if = "str::is_empty")] Arc<str>,
);

/// The store's rows, read one day at a time.
pub(in crate::gateway) struct SharedUsage {
    link: Link,
    /// Those that are still to be read, the latest first.
    days: Vec<Day>,
    rows: VecDeque<RunRow>,
}

impl SharedUsage {
    /// `None` with no store.
    pub(in crate::gateway) async fn open(
        gateway: &Gateway,
        wanted: RangeInclusive<Day>,
    ) -> Result<Option<Self>, StoreError> {
        let Some(address) = StoreAddress::of(&gateway.settings()) else { return Ok(None) };
        let (mut link, mut commands) = (Link::open(&address).await?, redis::pipe());
        let days = Vec::from_iter(latest_days().take(DAYS_KEPT).filter(|day| wanted.contains(day)));
        days.iter().for_each(|&day| _ = commands.add_command(link.command("EXISTS", &key(day))));
        let found = if days.is_empty() { Vec::new() } else { link.run(&commands).await? };
        let days = days.into_iter().zip(found).filter(|(_, found)| *found == Value::Int(1));
        Ok(Some(Self { link, days: days.map(|(day, _)| day).collect(), rows: VecDeque::new() }))
    }

    /// In the database's order. There are none at the end.
    pub(in crate::gateway) async fn next_rows(
        &mut self,
    ) -> Result<&mut VecDeque<RunRow>, StoreError> {
        while self.rows.is_empty()
            && let Some(day) = self.days.pop()
        {
            self.rows = self.read(day).await?.into();
        }
        Ok(&mut self.rows)
    }

    async fn read(&mut self, day: Day) -> Result<Vec<RunRow>, StoreError> {
        let (mut rows, mut cursor) = (Vec::new(), 0_u64);
        loop {
            let mut scan = self.link.command("HSCAN", &key(day));
            scan.arg((cursor, "COUNT", FIELDS_AT_ONCE));
            let answer = from_redis_value(self.link.run_one(scan).await?);
            let (next, fields): (u64, HashMap<Vec<u8>, Vec<u8>>) =
                answer.map_err(|_| StoreError::Nonsense)?;
            rows.extend(fields.iter().filter_map(|(field, counts)| {
                let UsageField(run, client, model, user) = serde_json::from_slice(field).ok()?;
                let counts = serde_json::from_slice(counts).ok()?;
                Some(RunRow { run, row: UsageRow { day, client, user, model, counts } })
            }));
            cursor = next;
            if cursor == 0 {
                break;
            }
        }
        rows.sort_unstable_by(RunRow::cmp_place);
        // A scan may give a field twice.
        rows.dedup_by(|a, b| a.cmp_place(b).is_eq());
        Ok(rows)
    }
}

/// Writes what the store lacks of the last `days`. Returns whether that was done by `deadline`.
pub(super) async fn mirror(
    gateway: &Gateway,
    link: &mut Link,
    days: usize,
    deadline: Instant,
) -> Result<bool, MirrorError> {
    let sheets =
        gateway.facts.sheets(latest_days().take(days).last().unwrap_or(Day::FIRST)).await?;
    for sheets in sheets.chunks(FIELDS_AT_ONCE) {
        let mut commands = redis::pipe();
        for sheet in sheets {
            commands
                .add_command(link.command("HGET", &key(sheet.day)))
                .arg(version_field(sheet.run));
        }
        for (&sheet, stored) in sheets.iter().zip(link.run(&commands).await?) {
            let stored = text(&stored).and_then(|text| text.parse().ok()).unwrap_or(0);
            if stored < sheet.version {
                write_changes(gateway, link, sheet, stored).await?;
                if Instant::now() >= deadline {
                    return Ok(false);
                }
            }
        }
    }
    Ok(true)
}

/// No count is lowered, since the store may be ahead of a database that came from a backup.
async fn write_changes(
    gateway: &Gateway,
    link: &mut Link,
    sheet: Sheet,
    stored: i64,
) -> Result<(), MirrorError> {
    let (key, version_field) = (key(sheet.day), version_field(sheet.run));
    let since = Sheet { version: stored, ..sheet };
    let (mut rows, mut expects_version) =
        (gateway.facts.changes_after(since, None).await?, stored > 0);
    loop {
        let field = |RunRow { run, row }: &RunRow| {
            json!(UsageField(*run, row.client.clone(), row.model.clone(), row.user.clone()))
                .to_string()
        };
        let fields = Vec::from_iter(rows.iter().map(field));
        let mut get = link.command("HMGET", &key);
        get.arg(&fields).arg(&version_field);
        let found = link.run_one(get).await?.into_sequence().map_err(|_| StoreError::Nonsense)?;
        // The day has been evicted meanwhile, and the next pass begins it anew.
        if expects_version && found.last() == Some(&Value::Nil) {
            return Ok(());
        }
        let mut set = link.command("HSET", &key);
        for ((field, own), found) in fields.iter().zip(&rows).zip(&found) {
            let found: Option<Counts> = bytes(found).and_then(|it| serde_json::from_slice(it).ok());
            let counts = own.row.counts.greater(found.unwrap_or_default());
            set.arg(field).arg(serde_json::to_string(&counts).unwrap_or_default());
        }
        if !rows.is_empty() {
            rows = gateway.facts.changes_after(since, rows.last()).await?;
        }
        set.arg(&version_field).arg(if rows.is_empty() { sheet.version } else { stored });
        let missing = found.iter().filter(|it| **it == Value::Nil).count() as i64;
        if matches!(link.run_one(set).await?, Value::Int(added) if added > missing) {
            let mut forget = link.command("HDEL", &key);
            forget.arg(&version_field);
            return Ok(link.run_one(forget).await.map(drop)?);
        } else if rows.is_empty() {
            return Ok(());
        }
        expects_version = true;
    }
}

/// Deletes old days. The others must have no expiry, as dio 0.6.0 gives them: a full store evicts
/// just such keys, unless it is told otherwise.
pub(super) async fn tidy(link: &mut Link) -> Result<(), StoreError> {
    let mut commands = redis::pipe();
    for (age, day) in latest_days().take(DAYS_KEPT + DAYS_CLEARED).enumerate() {
        commands
            .add_command(link.command(if age < DAYS_KEPT { "PERSIST" } else { "DEL" }, &key(day)));
    }
    link.run(&commands).await.map(drop)
}

fn latest_days() -> impl Iterator<Item = Day> {
    Day::of(SystemTime::now()).and_earlier()
}

fn key(day: Day) -> String {
    format!("usage:{day}")
}

fn version_field(run: u64) -> String {
    format!("version {run}")
}
