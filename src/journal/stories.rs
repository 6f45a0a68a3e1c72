//! The stories that are kept: those of the latest requests, and for a day those in trouble.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::fair_store::FairStore;
use super::story::{Story, StoryFacts};
use super::{DAY, UnixMs};
use crate::model::Outcome;
use crate::routing::is_part_of;

const MOST_RECENT: usize = 2000;
/// About 3 MB.
const MOST_IN_TROUBLE: usize = 2000;
/// Stories of one kind of trouble within this span compete for room only with each other.
const SPELL: UnixMs = 1_800_000;
/// Clients choose ids, and may use one again.
const MOST_FOUND: usize = 10;
const SHORTEST_START: usize = 8;

#[derive(Clone)]
#[expect(clippy::large_enum_variant, reason = "nearly all are fresh, and a box costs each request")]
pub(super) enum KeptStory {
    Fresh(StoryFacts),
    Told(Arc<Story>),
}

/// Which stories are listed.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct StoryFilter {
    /// Those that have not ended, in place of those that were in trouble.
    pub(crate) open: bool,
    pub(crate) since: UnixMs,
    pub(crate) until: Option<UnixMs>,
    /// Or a person.
    pub(crate) client: Option<String>,
    pub(crate) backend: Option<String>,
}

impl StoryFilter {
    pub(crate) fn takes(&self, story: &Story) -> bool {
        (self.since..self.until.unwrap_or(UnixMs::MAX)).contains(&story.at_ms)
            && (self.client.is_none() || self.client == story.client || self.client == story.user)
            && self
                .backend
                .as_ref()
                .is_none_or(|id| story.backends.iter().any(|it| is_part_of(it, id)))
    }
}

#[derive(Default)]
pub(crate) struct Stories {
    recent: VecDeque<KeptStory>,
    in_trouble: FairStore<(UnixMs, Option<String>), Arc<Story>, MOST_IN_TROUBLE>,
    /// How many of the most recent have not been taken as news.
    news: usize,
}

impl Stories {
    pub(super) fn add(&mut self, facts: StoryFacts) {
        match facts.trouble() {
            Some(_) => self.add_told(facts.tell()),
            None => self.push(KeptStory::Fresh(facts)),
        }
    }

    pub(super) fn add_told(&mut self, story: Story) {
        let story = Arc::new(story);
        if story.trouble.is_some() {
            self.in_trouble.add((story.at_ms / SPELL, story.trouble.clone()), story.clone());
        }
        self.push(KeptStory::Told(story));
    }

    /// The last `most` that were slow or failed, the newest first. Those that were their own client's
    /// fault come after the rest.
    pub(crate) fn in_trouble(&self, filter: &StoryFilter, most: usize) -> Vec<Story> {
        let mut all = Vec::from_iter(self.in_trouble.iter().filter(|it| filter.takes(it)));
        let is_own_fault = |it: &Story| {
            [Outcome::ClientError, Outcome::Limited].map(Outcome::name).contains(&&*it.outcome)
        };
        all.sort_by_key(|story| (is_own_fault(story), Reverse(story.at_ms)));
        all.into_iter().take(most).map(|story| Story::clone(story)).collect()
    }

    /// By the whole id, or else by a long enough start of it.
    pub(super) fn find(&self, id: &str) -> Vec<Story> {
        match self.matching(|own| own == id) {
            none if none.is_empty() && id.len() >= SHORTEST_START => {
                self.matching(|own| own.starts_with(id))
            }
            found => found,
        }
    }

    fn matching(&self, is_it: impl Fn(&str) -> bool) -> Vec<Story> {
        let recent = self.recent.iter().rev().filter(|entry| is_it(entry.id())).take(MOST_FOUND);
        let kept = self.in_trouble.iter().filter(|story| is_it(&story.id)).cloned();
        let mut kept = Vec::from_iter(kept);
        kept.sort_by_key(|story| Reverse(story.at_ms));
        let kept = kept.into_iter().take(MOST_FOUND).map(KeptStory::Told);
        told(recent.cloned().chain(kept).collect()).into_iter().rev().take(MOST_FOUND).collect()
    }

    pub(super) fn all(&self) -> Vec<KeptStory> {
        self.in_trouble.iter().cloned().map(KeptStory::Told).chain(self.recent.clone()).collect()
    }

    pub(super) fn hand_over(&mut self) -> Vec<KeptStory> {
        self.news = 0;
        self.all()
    }

    pub(super) fn take_news(&mut self) -> Vec<KeptStory> {
        let known = self.recent.len().saturating_sub(std::mem::take(&mut self.news));
        self.recent.range(known..).cloned().collect()
    }

    pub(super) fn forget_old(&mut self, now: UnixMs) {
        self.in_trouble.retain(|story| now.saturating_sub(story.at_ms) < DAY);
    }

    fn push(&mut self, entry: KeptStory) {
        if self.recent.len() == MOST_RECENT {
            self.recent.pop_front();
        }
        self.recent.push_back(entry);
        self.news += 1;
    }
}

impl KeptStory {
    fn id(&self) -> &str {
        match self {
            Self::Fresh(facts) => &facts.id,
            Self::Told(story) => &story.id,
        }
    }
}

/// Oldest first, and each once.
pub(super) fn told(entries: Vec<KeptStory>) -> Vec<Story> {
    let mut stories = Vec::from_iter(entries.into_iter().map(|entry| match entry {
        KeptStory::Fresh(facts) => facts.tell(),
        KeptStory::Told(story) => Arc::unwrap_or_clone(story),
    }));
    stories.sort_by(|a, b| (a.at_ms, &a.id, &a.lines).cmp(&(b.at_ms, &b.id, &b.lines)));
    stories.dedup();
    stories
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ended(id: &str, arrived: UnixMs, outcome: Outcome) -> StoryFacts {
        StoryFacts { id: id.into(), arrived, outcome, ..StoryFacts::default() }
    }

    #[test]
    fn a_failure_outlasts_a_flood_of_successes_and_refusals_but_not_a_day() {
        let mut stories = Stories::default();
        stories.add(ended("fine", 0, Outcome::Ok));
        stories.add(ended("broken", 0, Outcome::Failed));
        assert_eq!([stories.find("fine").len(), stories.find("broken").len()], [1, 1]);
        for at in 0..10_000 {
            stories.add(ended("flood", at, Outcome::Ok));
            stories.add(ended("flood", at, Outcome::Shed));
        }
        assert_eq!(["fine", "broken", "flood"].map(|id| stories.find(id).len()), [0, 1, 10]);
        assert_eq!(stories.all().len(), MOST_RECENT + MOST_IN_TROUBLE);
        stories.forget_old(DAY);
        assert_eq!(stories.find("broken"), []);
    }
}
