//! Drain marks that reach every gateway. Of two marks on one backend, the later stands.

use std::collections::{HashMap, HashSet};

use crate::routing::Router;

/// Bounds the marks on backends that this gateway does not have.
const MOST_KEPT: usize = 4096;

#[derive(Default)]
pub(super) struct Marks {
    /// By the backend's key.
    all: HashMap<u64, DatedMark>,
    /// What each backend here was last seen to be, so that a change shows.
    seen: HashMap<u64, bool>,
}

/// Of two, the greater stands.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct DatedMark {
    /// In Unix milliseconds.
    at: u64,
    is_drained: bool,
}

impl Marks {
    /// Takes in the marks that were set here, and gives the backends those that were set elsewhere.
    /// Returns whether a backend's has changed.
    pub(super) fn reconcile(&mut self, router: &Router, unix_ms: u64) -> bool {
        let (backends, mut has_changed) = (router.backends(), false);
        for backend in backends.iter() {
            let (key, is_drained) = (backend.key(), backend.is_drained());
            let seen = self.seen.get(&key).copied();
            match self.all.get(&key).copied() {
                mark if seen.is_some_and(|seen| seen != is_drained) => {
                    let after = mark.map_or(0, |it| it.at.saturating_add(1));
                    self.all.insert(key, DatedMark { at: unix_ms.max(after), is_drained });
                }
                Some(mark) if mark.is_drained != is_drained => backend.set_drained(mark.is_drained),
                // From a state file, and so older than any other.
                None if is_drained => _ = self.all.insert(key, DatedMark { at: 0, is_drained }),
                _ if seen.is_some() => continue,
                _ => {}
            }
            has_changed |= self.all.contains_key(&key);
            self.seen.insert(key, self.all.get(&key).is_some_and(|it| it.is_drained));
        }
        if self.seen.len() > backends.len() || self.all.len() > MOST_KEPT + backends.len() {
            let present = HashSet::<u64>::from_iter(backends.iter().map(|backend| backend.key()));
            self.seen.retain(|key, _| present.contains(key));
            self.all.retain(|key, _| present.contains(key));
        }
        has_changed
    }

    pub(super) fn hear(&mut self, marks: &[(u64, u64, bool)]) {
        for &(key, at, is_drained) in marks.iter().take(MOST_KEPT) {
            let heard = DatedMark { at, is_drained };
            let mark = self.all.entry(key).or_insert(heard);
            *mark = heard.max(*mark);
        }
    }

    /// Those on this gateway's backends.
    pub(super) fn told(&self) -> Vec<(u64, u64, bool)> {
        let own = self.all.iter().filter(|(key, _)| self.seen.contains_key(key));
        own.map(|(&key, it)| (key, it.at, it.is_drained)).collect()
    }
}
