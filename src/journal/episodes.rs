//! Tells of each trouble once when it begins, and once when it is over, however it flickers.

use serde::{Deserialize, Serialize};

use super::trouble::{Trouble, TroubleKind};
use super::words::between;
use super::{Event, EventKind, Level, UnixMs};

/// What is over sooner is not told.
const BEGINS_AFTER: UnixMs = 2000;
/// By then a gateway that has lost its store has also missed the others, and knows who is to tell.
const STORE_BEGINS_AFTER: UnixMs = 4000;
/// It is over once it has been gone this long. Each return makes that longer.
const FIRST_CALM: UnixMs = 10_000;
const CALM_GROWS_BY: u64 = 6;
const LONGEST_CALM: UnixMs = 1_800_000;
const REMEMBERED_FOR: UnixMs = 3_600_000;
const MOST: usize = 2000;

#[derive(Clone, Default, Deserialize, Serialize)]
pub(super) struct Episodes(Vec<Episode>);

#[derive(Clone, Deserialize, Serialize)]
struct Episode {
    trouble: Trouble,
    /// `None` while it is away, and nobody has been told otherwise.
    since: Option<UnixMs>,
    seen_at: UnixMs,
    is_told: bool,
    calm: UnixMs,
}

/// The beginning of a trouble, or its end.
pub(crate) struct EpisodeEdge {
    pub(crate) trouble: Trouble,
    pub(crate) is_over: bool,
    pub(crate) event: Event,
}

impl Episodes {
    pub(super) fn look(&mut self, troubles: &[Trouble], now: UnixMs) -> Vec<EpisodeEdge> {
        for trouble in troubles {
            let is_it = |it: &&mut Episode| {
                (it.trouble.kind, &it.trouble.subject) == (trouble.kind, &trouble.subject)
            };
            let has_room = self.0.len() < MOST;
            if let Some(episode) = self.0.iter_mut().find(is_it) {
                (episode.seen_at, episode.since) = (now, episode.since.or(Some(now)));
                if !episode.is_told {
                    episode.trouble = trouble.clone();
                }
            } else if has_room {
                self.0.push(Episode {
                    trouble: trouble.clone(),
                    since: Some(now),
                    seen_at: now,
                    is_told: false,
                    calm: FIRST_CALM,
                });
            }
        }
        self.0.retain(|it| it.is_told || now.saturating_sub(it.seen_at) < REMEMBERED_FOR);
        self.0.iter_mut().filter_map(|episode| episode.turn(now)).collect()
    }
}

impl Episode {
    fn turn(&mut self, now: UnixMs) -> Option<EpisodeEdge> {
        let (since, gone_for) = (self.since?, now.saturating_sub(self.seen_at));
        let begins_after =
            if self.trouble.kind == TroubleKind::Store { STORE_BEGINS_AFTER } else { BEGINS_AFTER };
        let (level, text) = match self.is_told {
            false if gone_for > 0 => {
                self.since = None;
                return None;
            }
            false if now.saturating_sub(since) >= begins_after => {
                (self.trouble.level, format!("trouble: {}", self.trouble.text))
            }
            true if gone_for >= self.calm => {
                (self.since, self.calm) = (None, LONGEST_CALM.min(self.calm * CALM_GROWS_BY));
                (
                    Level::Info,
                    format!("over, after {}: {}", between(since, self.seen_at), self.trouble.text),
                )
            }
            _ => return None,
        };
        self.is_told = !self.is_told;
        let is_of_backend = matches!(
            self.trouble.kind,
            TroubleKind::BackendOut | TroubleKind::BackendSlow | TroubleKind::Stuck
        );
        let backend = is_of_backend.then(|| self.trouble.subject.clone());
        let event = Event { backend, ..Event::new(now, EventKind::Trouble, level, &text) };
        Some(EpisodeEdge { trouble: self.trouble.clone(), is_over: !self.is_told, event })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With a look each second, for two hours.
    fn told(is_wrong: impl Fn(u64) -> bool) -> Vec<(u64, bool)> {
        let (mut episodes, dead) =
            (Episodes::default(), [Trouble::new(TroubleKind::BackendOut, "a", "dead")]);
        let look = |second| {
            let turns = episodes.look(&dead[..is_wrong(second).into()], second * 1000);
            turns.into_iter().map(move |turn| (second, turn.is_over))
        };
        (0..7200).flat_map(look).collect()
    }

    #[test]
    fn trouble_is_told_twice_a_blip_never_and_an_hour_of_flapping_four_times() {
        assert_eq!(told(|second| (100..200).contains(&second)), [(102, false), (209, true)]);
        assert_eq!(told(|second| second % 60 == 0), []);
        assert_eq!(told(|second| second < 3600 && second % 40 < 10).len(), 4);
    }
}
