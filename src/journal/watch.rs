//! Turns what the gateway looks like from moment to moment into events.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::spells::SPELL_ENDS_AFTER;
use super::words::between;
use super::{Event, EventKind, Level, UnixMs};

/// A speed has changed at this factor, and is back within the second. The learned rate of a steady
/// engine wanders by up to a third.
const CHANGED: f64 = 2.0;
const BACK: f64 = 1.4;
/// The first samples move a rate too far to call anything usual.
const SAMPLES_UNTIL_KNOWN: u64 = 30;
/// The usual speed looks back on this many readings, at up to four a second.
const MEMORY: u32 = 2000;
const SLOW_BECOMES_USUAL: UnixMs = 6 * 3_600_000;

/// One backend, now.
#[derive(Clone, Default)]
pub(crate) struct Sighting {
    pub(crate) id: Arc<str>,
    pub(crate) state: &'static str,
    pub(crate) reason: String,
    pub(crate) speeds: Vec<ModelSpeed>,
    /// What its GPUs say that could make it slow.
    pub(crate) gpu_note: Option<String>,
}

#[derive(Clone)]
pub(crate) struct ModelSpeed {
    pub(crate) model: Arc<str>,
    /// Output tokens a second, as learned.
    pub(crate) speed: f64,
    /// The replies that it was learned from.
    pub(crate) samples: u64,
}

#[derive(Default)]
pub(crate) struct Watch {
    /// `None` before the first look.
    states: Option<BTreeMap<Arc<str>, WatchedState>>,
    pub(super) speeds: Speeds,
}

/// By backend and model.
pub(super) type Speeds = BTreeMap<Arc<str>, BTreeMap<Arc<str>, Speed>>;

#[derive(Clone, Copy)]
struct WatchedState {
    name: &'static str,
    since: UnixMs,
    seen_at: UnixMs,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Speed {
    usual: f64,
    readings: u32,
    now: f64,
    samples: u64,
    /// The last reading was off too, so this one is no outlier.
    was_off: bool,
    slow_since: Option<UnixMs>,
}

impl Watch {
    pub(crate) fn look(&mut self, fleet: &[Sighting], now: UnixMs) -> Vec<Event> {
        let (mut before, mut states) = (self.states.take(), BTreeMap::new());
        let mut events = Vec::new();
        for backend in fleet {
            let known = before.as_mut().and_then(|states| states.remove(&backend.id));
            let (state, event) = backend.state_after(known, before.is_some(), now);
            states.insert(backend.id.clone(), state);
            events.extend(event);
            events.extend(self.time(backend, now));
        }
        for id in before.into_iter().flat_map(BTreeMap::into_keys) {
            events.push(Event::of_backend(
                &id,
                now,
                EventKind::State,
                Level::Info,
                "has left the fleet",
            ));
        }
        self.speeds.retain(|id, _| states.contains_key(id));
        self.states = Some(states);
        events
    }

    /// Says how slow a backend is, if it is.
    pub(crate) fn slowness(&self, id: &str) -> Option<String> {
        let slow = self.speeds.get(id)?.values().find(|speed| speed.slow_since.is_some());
        slow.map(Speed::describe)
    }

    fn time(&mut self, backend: &Sighting, now: UnixMs) -> Vec<Event> {
        let speeds = self.speeds.entry(backend.id.clone()).or_default();
        // A backend that is out may list no model.
        if !backend.speeds.is_empty() {
            let listed = HashSet::<_>::from_iter(backend.speeds.iter().map(|it| &it.model));
            speeds.retain(|model, _| listed.contains(model));
        }
        let changes =
            backend.speeds.iter().filter_map(|ModelSpeed { model, speed: reading, samples }| {
                let speed = speeds.entry(model.clone()).or_default();
                let (level, mut text) = speed.read(*reading, *samples, now)?;
                text.extend((backend.speeds.len() > 1).then(|| format!(", for {model}")));
                let gpus = backend.gpu_note.iter().filter(|_| level == Level::Warn);
                text.extend(gpus.map(|note| format!("; {note}")));
                Some(Event::of_backend(&backend.id, now, EventKind::Speed, level, &text))
            });
        changes.collect()
    }
}

impl Sighting {
    fn state_after(
        &self,
        known: Option<WatchedState>,
        joins: bool,
        now: UnixMs,
    ) -> (WatchedState, Option<Event>) {
        let name = self.state;
        let mut text = match known {
            Some(known) if known.name == name => {
                return (WatchedState { seen_at: now, ..known }, None);
            }
            Some(known)
                if (known.name, name) == ("full", "up")
                    && now.saturating_sub(known.seen_at) < SPELL_ENDS_AFTER =>
            {
                return (known, None);
            }
            Some(known) => {
                format!("is {name}, after {} as {}", between(known.since, now), known.name)
            }
            None if joins => format!("has joined, and is {name}"),
            None => format!("is {name}"),
        };
        text.extend((!self.reason.is_empty()).then(|| format!(": {}", self.reason)));
        let is_drain = name == "drained" || known.is_some_and(|known| known.name == "drained");
        let kind = if is_drain { EventKind::Drain } else { EventKind::State };
        let is_intended = matches!(name, "up" | "starting" | "drained" | "disabled");
        let level = if is_intended { Level::Info } else { Level::Warn };
        let is_news = known.is_some() || joins || !matches!(name, "up" | "starting");
        let event = is_news.then(|| Event::of_backend(&self.id, now, kind, level, &text));
        (WatchedState { name, since: now, seen_at: now }, event)
    }
}

impl Speed {
    fn read(&mut self, speed: f64, samples: u64, now: UnixMs) -> Option<(Level, String)> {
        // The rate of an idle backend drifts back by itself, which shows nothing.
        let is_measured = std::mem::replace(&mut self.samples, samples) != samples;
        if !is_measured || (self.readings == 0 && samples < SAMPLES_UNTIL_KNOWN) {
            return None;
        }
        self.now = speed;
        let slower = if self.readings == 0 { 1.0 } else { self.usual / speed };
        let is_off = match self.slow_since {
            Some(since) => slower < BACK || now.saturating_sub(since) > SLOW_BECOMES_USUAL,
            None => !(1.0 / CHANGED..=CHANGED).contains(&slower),
        };
        if !is_off && self.slow_since.is_none() {
            self.readings = (self.readings + 1).min(MEMORY);
            self.usual += (speed - self.usual) / f64::from(self.readings);
        }
        if !(std::mem::replace(&mut self.was_off, is_off) && is_off) {
            return None;
        }
        self.was_off = false;
        let usual = self.usual;
        Some(match self.slow_since.take() {
            None if slower > 1.0 => {
                self.slow_since = Some(now);
                (Level::Warn, format!("is {}", self.describe()))
            }
            Some(since) if slower < BACK => {
                (Level::Info, format!("is back at its usual speed, after {}", between(since, now)))
            }
            _ => {
                (self.usual, self.readings) = (speed, 1);
                (
                    Level::Info,
                    format!("has a new usual speed: {speed:.0} tokens a second, from {usual:.0}"),
                )
            }
        })
    }

    fn describe(&self) -> String {
        format!("slow: {:.0} tokens a second, where {:.0} are usual", self.now, self.usual)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One look a second.
    fn texts(looks: impl IntoIterator<Item = Vec<Sighting>>) -> Vec<String> {
        let mut watch = Watch::default();
        let events =
            looks.into_iter().zip(0..).flat_map(|(fleet, at)| watch.look(&fleet, at * 1000));
        events.map(|event| event.text).collect()
    }

    fn backend(state: &'static str, reason: &str) -> Vec<Sighting> {
        vec![Sighting { id: "a".into(), state, reason: reason.into(), ..Sighting::default() }]
    }

    #[test]
    fn each_change_of_state_is_one_event_and_a_flicker_of_full_is_one_spell() {
        let (up, full) = (backend("up", ""), backend("full", "it answered 429"));
        let mut looks = vec![up.clone(), backend("dead", "re\nfused"), backend("dead", "again")];
        looks.extend([&full, &up, &full].map(Vec::clone));
        looks.extend(vec![up; 12].into_iter().chain([Vec::new()]));
        assert_eq!(
            texts(looks),
            [
                "backend a is dead, after 1.00 s as up: re fused",
                "backend a is full, after 2.00 s as dead: it answered 429",
                "backend a is up, after 12.0 s as full",
                "backend a has left the fleet"
            ]
        );
    }

    #[test]
    fn a_slowdown_is_an_event_but_an_outlier_and_an_idle_drift_are_none() {
        let at = |(speed, samples)| {
            let (speeds, gpu_note) =
                (vec![ModelSpeed { model: "m".into(), speed, samples }], Some("it is hot".into()));
            vec![Sighting { speeds, gpu_note, ..backend("up", "").remove(0) }]
        };
        let start = [(5.0, 1), (80.0, 40), (10.0, 41), (80.0, 42), (10.0, 43), (10.0, 44)];
        let rest = [(80.0, 44), (80.0, 44), (70.0, 45), (70.0, 46)];
        assert_eq!(
            texts(start.into_iter().chain(rest).map(at)),
            [
                "backend a is slow: 10 tokens a second, where 80 are usual; it is hot",
                "backend a is back at its usual speed, after 4.00 s"
            ]
        );
    }
}
