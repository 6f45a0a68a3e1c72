//! What happened, for the operator who asks later: events, a day of charts, and requests' stories.

mod charts;
mod episodes;
mod events;
mod fair_store;
mod lost_hits;
mod outcomes;
mod spells;
mod stories;
mod story;
mod trouble;
mod watch;
pub(crate) mod words;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::charts::Charts;
pub(crate) use self::charts::{BackendSums, Point, Range, Sums};
pub(crate) use self::episodes::EpisodeEdge;
use self::episodes::Episodes;
use self::events::Events;
pub(crate) use self::events::{Event, EventKind, Level, MOST_EVENTS};
pub(crate) use self::lost_hits::Checked;
use self::lost_hits::LostHits;
use self::outcomes::Outcomes;
use self::spells::Spells;
use self::stories::Stories;
pub(crate) use self::stories::StoryFilter;
pub(crate) use self::story::{Story, StoryFacts};
pub(crate) use self::trouble::{RequestUnderWay, Trouble, TroubleKind};
pub(crate) use self::watch::{ModelSpeed, Sighting};
use self::watch::{Speeds, Watch};
use crate::model::Lenient;

/// Milliseconds since 1970. The router's own clock starts again with each process.
pub(crate) type UnixMs = u64;

const DAY: UnixMs = 86_400_000;
/// An event this long before a request may still explain it.
const BEFORE_A_STORY: UnixMs = 600_000;
const EVENTS_WITH_A_STORY: usize = 5;

/// No other lock is taken under one of these.
#[derive(Default)]
pub(crate) struct Journal {
    pub(crate) stories: Mutex<Stories>,
    pub(crate) charts: Mutex<Charts>,
    watch: Mutex<Watch>,
    spells: Mutex<Spells>,
    outcomes: Mutex<Outcomes>,
    episodes: Mutex<Episodes>,
    lost_hits: Mutex<LostHits>,
    events: Mutex<Events>,
}

/// The form in which it outlives a process.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct SavedJournal {
    /// Only in what an upgrade hands over. They are facts, which the database keeps.
    pub(crate) events: Vec<Event>,
    stories: Vec<Story>,
    charts: Charts,
    speeds: Lenient<Speeds>,
    spells: Spells,
    episodes: Lenient<Episodes>,
}

impl Journal {
    /// Keeps an event, and writes it to the log.
    pub(crate) fn note(&self, event: Event) {
        log::log!(event.level.into(), "{}", event.text);
        let mut events = self.events.lock();
        events.add(event.clone());
        if events.unsaved.len() < MOST_EVENTS {
            events.unsaved.push(event);
        }
    }

    pub(crate) fn ended(&self, request: StoryFacts) {
        let now = request.arrived + request.total.0 as UnixMs;
        self.outcomes.lock().add(&request, now);
        if let Some(kind) = spells::kind_of(request.outcome) {
            let cause = request.cause.as_deref().unwrap_or(request.outcome.name());
            let begun = self.spells.lock().count(kind, cause, now);
            begun.into_iter().for_each(|event| self.note(event));
        }
        self.stories.lock().add(request);
    }

    pub(crate) fn cache_checked(&self, request: &Checked<'_>, now: UnixMs) {
        let event = self.lost_hits.lock().count(request, now);
        event.into_iter().for_each(|event| self.note(event));
    }

    /// Notes what has changed since the last look.
    pub(crate) fn look(&self, fleet: &[Sighting], now: UnixMs) {
        let mut events = self.watch.lock().look(fleet, now);
        events.extend(self.spells.lock().end(now));
        events.into_iter().for_each(|event| self.note(event));
    }

    pub(crate) fn troubles_of_requests(&self, now: UnixMs) -> Vec<Trouble> {
        self.outcomes.lock().troubles(now)
    }

    /// Notes the troubles that have begun or ended, and gives them.
    pub(crate) fn follow(&self, troubles: &[Trouble], now: UnixMs) -> Vec<EpisodeEdge> {
        let turns = self.episodes.lock().look(troubles, now);
        turns.iter().for_each(|turn| self.note(turn.event.clone()));
        turns
    }

    /// Says how slow a backend is, if it is.
    pub(crate) fn slowness(&self, backend: &str) -> Option<String> {
        self.watch.lock().slowness(backend)
    }

    /// The events that were noted since the last call.
    pub(crate) fn take_unsaved(&self) -> Vec<Event> {
        std::mem::take(&mut self.events.lock().unsaved)
    }

    /// Whether the last process that it knows of never began to stop.
    pub(crate) fn shows_a_crash(&self) -> bool {
        let is_telling =
            |it: &Event| matches!(it.kind, EventKind::Start | EventKind::Upgrade | EventKind::Stop);
        self.events(0)
            .into_iter()
            .rfind(is_telling)
            .is_some_and(|last| last.kind != EventKind::Stop)
    }

    /// Oldest first.
    pub(crate) fn events(&self, since: UnixMs) -> Vec<Event> {
        self.events.lock().since(since)
    }

    /// The requests that had this id, the newest first, each with what befell its backends.
    pub(crate) fn explain(&self, id: &str) -> Vec<Story> {
        let mut stories = self.stories.lock().find(id);
        for story in &mut stories {
            let mut events = self.events(story.at_ms.saturating_sub(BEFORE_A_STORY));
            events.retain(|event| story.is_touched_by(event));
            let latest = events.iter().skip(events.len().saturating_sub(EVENTS_WITH_A_STORY));
            story.lines.extend(
                latest.map(|event| format!("At {}, {}.", words::time(event.at_ms), event.text)),
            );
        }
        stories
    }

    pub(crate) fn forget_old(&self, now: UnixMs) {
        self.events.lock().forget_old(now);
        self.stories.lock().forget_old(now);
        self.charts.lock().forget_old(now);
    }

    pub(crate) fn saved(&self) -> SavedJournal {
        let stories = self.stories.lock().all();
        self.saved_with(stories)
    }

    /// For the process that takes over. The stories that end from now on are news for it.
    pub(crate) fn hand_over(&self) -> SavedJournal {
        let stories = self.stories.lock().hand_over();
        SavedJournal { events: self.events(0), ..self.saved_with(stories) }
    }

    fn saved_with(&self, stories: Vec<stories::KeptStory>) -> SavedJournal {
        let charts = self.charts.lock().clone();
        let speeds = self.watch.lock().speeds.clone().into();
        let spells = self.spells.lock().clone();
        let episodes = self.episodes.lock().clone().into();
        SavedJournal {
            events: Vec::new(),
            stories: stories::told(stories),
            charts,
            speeds,
            spells,
            episodes,
        }
    }

    pub(crate) fn restore(&self, saved: SavedJournal) {
        saved.events.into_iter().for_each(|event| self.events.lock().add(event));
        self.add_stories(saved.stories);
        *self.charts.lock() = saved.charts;
        self.watch.lock().speeds = saved.speeds.0.unwrap_or_default();
        *self.spells.lock() = saved.spells;
        *self.episodes.lock() = saved.episodes.0.unwrap_or_default();
    }

    /// Those of another process.
    pub(crate) fn add_stories(&self, stories: Vec<Story>) {
        stories.into_iter().for_each(|story| self.stories.lock().add_told(story));
    }

    /// The stories that have ended since the last call.
    pub(crate) fn take_news(&self) -> Vec<Story> {
        let news = self.stories.lock().take_news();
        stories::told(news)
    }
}
