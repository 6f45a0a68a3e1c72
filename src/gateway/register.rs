//! The keys and backends that the admin API has made. Each process has all of them, and keeps them
//! in step with its database and with the store.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::Gateway;
use crate::access::IssuedKey;
use crate::facts::{EntryCursor, RegisterEntry, Unavailable};
use crate::journal::{EventKind, Level};

const KEY: &str = "key ";
pub(crate) const BACKEND: &str = "backend ";
/// With those that were removed.
const MOST_ENTRIES: usize = 500_000;
const LOOK_EVERY: Duration = Duration::from_millis(200);
/// An entry from the store that is older is no news.
const NEWS_FOR_MS: u64 = 60_000;

#[derive(Default)]
pub(crate) struct Register {
    entries: Mutex<HashMap<String, RegisterEntry>>,
    /// Those that the database has yet to take.
    unsaved: Mutex<Vec<RegisterEntry>>,
    cursor: Mutex<EntryCursor>,
    /// Of the store's entries, when this process had compared them with its own.
    stamp: tokio::sync::Mutex<Option<String>>,
    pub(super) backends_changed: Notify,
    /// Locked while the fleet is made to agree.
    pub(crate) applying: tokio::sync::Mutex<()>,
    /// Why some backends are not in the fleet.
    pub(super) problems: Mutex<Vec<String>>,
}

impl Register {
    pub(crate) fn is_full(&self) -> bool {
        self.entries.lock().len() >= MOST_ENTRIES
    }

    pub(crate) fn keys(&self) -> Vec<(String, IssuedKey)> {
        self.all(KEY)
    }

    pub(crate) fn has(&self, kind: &str, id: &str) -> bool {
        self.entries.lock().get(&[kind, id].concat()).is_some_and(|it| it.value.is_some())
    }

    pub(super) fn problems(&self) -> Vec<String> {
        self.problems.lock().clone()
    }

    /// By id, the oldest first.
    pub(super) fn all<T: DeserializeOwned>(&self, kind: &str) -> Vec<(String, T)> {
        let mut all = Vec::from_iter(
            self.entries
                .lock()
                .values()
                .filter(|it| it.name.starts_with(kind) && it.value.is_some())
                .cloned(),
        );
        all.sort_by(|a, b| (a.at_ms, &a.name).cmp(&(b.at_ms, &b.name)));
        all.iter().filter_map(|it| Some((it.name.strip_prefix(kind)?.into(), value(it)?))).collect()
    }
}

fn value<T: DeserializeOwned>(entry: &RegisterEntry) -> Option<T> {
    serde_json::from_str(entry.value.as_ref()?).ok()
}

impl Gateway {
    pub(crate) async fn issue_key(&self, id: &str, key: &IssuedKey) -> Result<(), Unavailable> {
        self.enter(KEY, id, Some(key)).await
    }

    /// `None` if there is no such key.
    pub(crate) async fn revoke_key(&self, id: &str) -> Option<Result<(), Unavailable>> {
        Some(self.register.has(KEY, id).then(|| self.enter(KEY, id, None::<()>))?.await)
    }

    /// It holds here at once, whether or not it can be saved. With no value, it is removed.
    pub(crate) async fn enter(
        &self,
        kind: &str,
        id: &str,
        value: Option<impl Serialize>,
    ) -> Result<(), Unavailable> {
        let name = [kind, id].concat();
        let after = self.register.entries.lock().get(&name).map_or(0, |it| it.at_ms + 1);
        let value = value.map(|it| serde_json::json!(it).to_string());
        let news = self
            .take_in(vec![RegisterEntry { name, at_ms: self.unix_now().max(after), value }], true);
        self.register.unsaved.lock().extend(news.clone());
        let saved = self.facts.save_entries(news.clone()).await;
        let mut stamp = self.register.stamp.lock().await;
        if self.store.write_entries(&news).await.is_err() {
            *stamp = None;
        }
        saved
    }

    /// Takes in what the database has that is new, which another process may have put there.
    pub(crate) async fn load_entries(&self) -> Vec<RegisterEntry> {
        let cursor = *self.register.cursor.lock();
        let Ok((entries, cursor)) = self.facts.entries_after(cursor).await else {
            return Vec::new();
        };
        *self.register.cursor.lock() = cursor;
        self.take_in(entries, false)
    }

    pub(super) async fn keep_register(&self) {
        loop {
            let news = self.load_entries().await;
            let mut stamp = self.register.stamp.lock().await;
            stamp.take_if(|_| !news.is_empty());
            match self.store.entries_unless(&mut stamp).await {
                Ok(Some(shared)) if self.compare_entries(&shared).await => {}
                Ok(None) => {}
                _ => *stamp = None,
            }
            drop(stamp);
            let unsaved = std::mem::take(&mut *self.register.unsaved.lock());
            if !unsaved.is_empty() && self.facts.save_entries(unsaved.clone()).await.is_err() {
                self.register.unsaved.lock().extend(unsaved);
            }
            sleep(LOOK_EVERY).await;
        }
    }

    /// Returns whether the store has all.
    async fn compare_entries(&self, shared: &[RegisterEntry]) -> bool {
        let news = self.take_in(shared.into(), true);
        self.register.unsaved.lock().extend(news);
        let shared = HashMap::<_, _>::from_iter(shared.iter().map(|it| (&it.name, it)));
        let lacks = |own: &&RegisterEntry| shared.get(&own.name).is_none_or(|it| it < own);
        let lacking = Vec::from_iter(self.register.entries.lock().values().filter(lacks).cloned());
        self.store.write_entries(&lacking).await.is_ok()
    }

    /// Returns those that are later than this process's own.
    fn take_in(&self, mut entries: Vec<RegisterEntry>, are_events: bool) -> Vec<RegisterEntry> {
        let (mut texts, mut has_revoked, now) = (Vec::new(), false, self.unix_now());
        let mut all = self.register.entries.lock();
        entries.retain(|new| {
            let is_later = all.get(&new.name).map_or(all.len() < 2 * MOST_ENTRIES, |old| old < new);
            let Some(old) = is_later.then(|| all.insert(new.name.clone(), new.clone())) else {
                return false;
            };
            if new.name.starts_with(KEY) {
                let mut issued = self.credentials.issued.write();
                has_revoked |= old
                    .as_ref()
                    .and_then(value)
                    .is_some_and(|it: IssuedKey| issued.remove(&it.hash).is_some());
                issued.extend(value(new).map(|it: IssuedKey| (it.hash, it)));
            } else {
                self.register.backends_changed.notify_one();
            }
            texts.extend(
                (are_events && now.saturating_sub(new.at_ms) < NEWS_FOR_MS)
                    .then(|| describe(new, old.as_ref())),
            );
            true
        });
        drop(all);
        if has_revoked {
            self.review_rights();
        }
        for text in texts.iter().filter(|_| self.ready.load(Relaxed)) {
            self.note(EventKind::Admin, Level::Info, text);
        }
        entries
    }
}

fn describe(new: &RegisterEntry, old: Option<&RegisterEntry>) -> String {
    let (name, is_made) = (&new.name, new.value.is_some());
    let subject: serde_json::Value = value(new).or_else(|| value(old?)).unwrap_or_default();
    let part = |key: &str, lead: &str| {
        subject[key].as_str().map(|it| format!(" {lead} {it}")).unwrap_or_default()
    };
    match name.starts_with(KEY) {
        true => format!(
            "{name}{}{} was {}",
            part("user", "for"),
            part("client", "of"),
            if is_made { "issued" } else { "revoked" }
        ),
        false => format!(
            "{name}{} was {}",
            part("base_url", "at"),
            if is_made { "added" } else { "removed" }
        ),
    }
}
