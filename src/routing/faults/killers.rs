//! Request bodies that kill the engines which they are sent to.
//!
//! Being in flight at a death proves little: in a restart every request is. A body is refused only
//! if it is singled out: engines died just after they took it, it has not been seen to be harmless
//! since, and no other body has as much against it. After two such deaths it is refused while those
//! engines are down, to save the rest. It then gets another chance, and after a third it is refused
//! for [`MARK_LASTS`].

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use hashlink::LruCache;
use parking_lot::Mutex;

use crate::model::{Instant, Millis};

const MARK_LASTS: Millis = Millis::seconds(300.0);
/// A failure this close to its backend's death was in flight at it. It covers one slow probe.
const DEATH_WINDOW: Millis = Millis::seconds(6.0);
const DEATHS_TO_SAVE_THE_REST: usize = 2;
const DEATHS_TO_REFUSE: usize = 3;
const MOST_BODIES: usize = 4096;
const MOST_DEATHS: usize = 256;

pub(crate) struct Killers {
    evidence: Mutex<Suspects>,
    /// While it is false, no request needs the lock or a hash of its body.
    has_suspects: AtomicBool,
}

/// What an operator sees of a mark.
#[derive(Debug, PartialEq)]
pub(crate) struct RefusedBody {
    pub(crate) fingerprint: u64,
    pub(crate) deaths: usize,
    /// The id of the last request that had this body.
    pub(crate) request_id: String,
}

struct Suspects {
    bodies: LruCache<u64, Body>,
    deaths: VecDeque<Death>,
}

#[derive(Default)]
struct Body {
    failures: Vec<SuspectAttempt>,
    last_request_id: String,
    /// When an engine was last seen to live with it.
    harmless_at: Option<Instant>,
}

struct SuspectAttempt {
    number: usize,
    sent_at: Instant,
    at: Instant,
}

#[derive(PartialEq)]
struct Death {
    number: usize,
    at: Instant,
    is_back: bool,
}

impl Default for Killers {
    fn default() -> Self {
        let evidence = Suspects { bodies: LruCache::new(MOST_BODIES), deaths: VecDeque::new() };
        Self { evidence: Mutex::new(evidence), has_suspects: AtomicBool::new(false) }
    }
}

impl Killers {
    pub(crate) fn has_suspects(&self) -> bool {
        self.has_suspects.load(Relaxed)
    }

    /// The backend in `number` was healthy when it was sent the body, and failed soon after.
    pub(crate) fn suspect(
        &self,
        fingerprint: u64,
        request_id: &str,
        number: usize,
        sent_at: Instant,
        now: Instant,
    ) {
        let mut evidence = self.evidence.lock();
        let mut body = evidence.bodies.remove(&fingerprint).unwrap_or_default();
        let is_known = |other: &SuspectAttempt| other.number == number && sent_at <= other.at;
        if body.harmless_at.is_none_or(|at| now - at > DEATH_WINDOW)
            && !body.failures.iter().any(is_known)
        {
            body.failures.retain(|old| old.number != number || evidence.death_at(old).is_some());
            body.failures.push(SuspectAttempt { number, sent_at, at: now });
            body.last_request_id = request_id.into();
        }
        evidence.bodies.insert(fingerprint, body);
        self.has_suspects.store(true, Relaxed);
    }

    /// An engine served the body, or worked on it for a good while.
    pub(crate) fn clear(&self, fingerprint: u64) {
        if self.has_suspects() {
            self.evidence.lock().bodies.remove(&fingerprint);
        }
    }

    /// As [`Killers::clear`], for a request that has just failed: its twins may fail with it.
    pub(crate) fn clear_at_failure(&self, fingerprint: u64, now: Instant) {
        self.evidence
            .lock()
            .bodies
            .insert(fingerprint, Body { harmless_at: Some(now), ..Body::default() });
        self.has_suspects.store(true, Relaxed);
    }

    /// Returns how many were refused.
    pub(crate) fn clear_all(&self) -> usize {
        let refused = self.refused().len();
        self.evidence.lock().bodies.clear();
        refused
    }

    pub(crate) fn backend_died(&self, number: usize, now: Instant) {
        let deaths = &mut self.evidence.lock().deaths;
        if !deaths.iter().any(|death| death.number == number && !death.is_back) {
            deaths.truncate(MOST_DEATHS - 1);
            deaths.push_front(Death { number, at: now, is_back: false });
        }
    }

    pub(crate) fn backend_is_up(&self, number: usize) {
        let deaths = &mut self.evidence.lock().deaths;
        deaths
            .iter_mut()
            .filter(|death| death.number == number)
            .for_each(|death| death.is_back = true);
    }

    /// `has_survivors` says that some backend is left for the body to kill.
    pub(crate) fn refuses(&self, fingerprint: u64, has_survivors: impl FnOnce() -> bool) -> bool {
        let deaths =
            self.has_suspects().then(|| self.evidence.lock().deaths_against(fingerprint)).flatten();
        deaths.is_some_and(|deaths| deaths >= DEATHS_TO_REFUSE || has_survivors())
    }

    pub(crate) fn refused(&self) -> Vec<RefusedBody> {
        let evidence = self.evidence.lock();
        let refused = evidence.bodies.iter().filter_map(|(&fingerprint, body)| {
            let deaths = evidence.deaths_against(fingerprint)?;
            Some(RefusedBody { fingerprint, deaths, request_id: body.last_request_id.clone() })
        });
        refused.collect()
    }

    /// Drops what no longer matters.
    pub(crate) fn tick(&self, now: Instant) {
        let mut evidence = self.evidence.lock();
        // A backend that is still down must not seem to die again.
        evidence.deaths.retain(|death| now - death.at < MARK_LASTS || !death.is_back);
        let matters = |failure: &SuspectAttempt| match evidence.death_at(failure) {
            Some(_) => now - failure.at < MARK_LASTS,
            None => now - failure.at < DEATH_WINDOW,
        };
        let is_stale = |body: &Body| {
            !body.failures.iter().any(matters)
                && body.harmless_at.is_none_or(|at| now - at > DEATH_WINDOW)
        };
        let stale = evidence.bodies.iter().filter(|(_, body)| is_stale(body));
        for fingerprint in Vec::from_iter(stale.map(|(&fingerprint, _)| fingerprint)) {
            evidence.bodies.remove(&fingerprint);
        }
        self.has_suspects.store(!evidence.bodies.is_empty(), Relaxed);
    }
}

impl Suspects {
    /// The death that the failure was in flight at.
    fn death_at(&self, failure: &SuspectAttempt) -> Option<&Death> {
        self.deaths.iter().rev().find(|death| {
            death.number == failure.number
                && death.at >= failure.sent_at
                && death.at - failure.at < DEATH_WINDOW
        })
    }

    fn deaths_of(&self, body: &Body) -> Vec<&Death> {
        let mut deaths = Vec::new();
        for death in body.failures.iter().filter_map(|failure| self.death_at(failure)) {
            if !deaths.contains(&death) {
                deaths.push(death);
            }
        }
        deaths
    }

    /// Their number, if they are reason to refuse the body.
    fn deaths_against(&self, fingerprint: u64) -> Option<usize> {
        let deaths = self.deaths_of(self.bodies.peek(&fingerprint)?);
        let are_enough = deaths.len() >= DEATHS_TO_REFUSE
            || (deaths.len() >= DEATHS_TO_SAVE_THE_REST
                && deaths.iter().all(|death| !death.is_back));
        let was_at_all = |other: &Body| {
            other.failures.len() >= deaths.len() && {
                let theirs = self.deaths_of(other);
                deaths.iter().all(|death| theirs.contains(death))
            }
        };
        let mut others = self.bodies.iter().filter(|(other, _)| **other != fingerprint);
        (are_enough && !others.any(|(_, other)| was_at_all(other))).then_some(deaths.len())
    }
}
