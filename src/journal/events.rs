//! Changes, each with its time and its reason.

use serde::{Deserialize, Serialize};

use super::fair_store::FairStore;
use super::{DAY, UnixMs, words};

pub(crate) const MOST_EVENTS: usize = 5000;
const KEPT_FOR: UnixMs = 7 * DAY;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Event {
    pub(crate) at_ms: UnixMs,
    pub(crate) kind: EventKind,
    pub(crate) level: Level,
    pub(crate) backend: Option<String>,
    /// One line.
    pub(crate) text: String,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum EventKind {
    State,
    Speed,
    Cache,
    Drain,
    Switch,
    Shedding,
    Failures,
    Store,
    Storage,
    Trouble,
    Quota,
    Admin,
    Reload,
    Upgrade,
    Start,
    Stop,
    /// Of a later release.
    #[serde(other)]
    Other,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Level {
    Info,
    Warn,
    Error,
}

impl From<Level> for log::Level {
    fn from(level: Level) -> Self {
        match level {
            Level::Info => Self::Info,
            Level::Warn => Self::Warn,
            Level::Error => Self::Error,
        }
    }
}

impl Event {
    pub(crate) fn new(at_ms: UnixMs, kind: EventKind, level: Level, text: &str) -> Self {
        Self { at_ms, kind, level, backend: None, text: words::one_line(text) }
    }

    /// `text` goes on from "backend ID".
    pub(crate) fn of_backend(
        id: &str,
        at: UnixMs,
        kind: EventKind,
        level: Level,
        text: &str,
    ) -> Self {
        let event = Self::new(at, kind, level, &format!("backend {id} {text}"));
        Self { backend: Some(id.into()), ..event }
    }
}

/// Grouped by subject, so that a backend that flaps all night pushes out only its own.
#[derive(Default)]
pub(super) struct Events {
    all: FairStore<(Option<String>, EventKind), (u64, Event), MOST_EVENTS>,
    /// Orders those of one millisecond.
    added: u64,
    /// Those that have yet to go to the database.
    pub(super) unsaved: Vec<Event>,
}

impl Events {
    pub(super) fn add(&mut self, event: Event) {
        self.added += 1;
        self.all.add((event.backend.clone(), event.kind), (self.added, event));
    }

    pub(super) fn since(&self, since: UnixMs) -> Vec<Event> {
        let mut events = Vec::from_iter(self.all.iter().filter(|(_, it)| it.at_ms >= since));
        events.sort_by_key(|(number, event)| (event.at_ms, *number));
        events.into_iter().map(|(_, event)| event.clone()).collect()
    }

    pub(super) fn forget_old(&mut self, now: UnixMs) {
        self.all.retain(|(_, event)| now.saturating_sub(event.at_ms) < KEPT_FOR);
    }
}
