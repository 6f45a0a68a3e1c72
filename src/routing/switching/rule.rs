//! Where a model wakes, what rests for it, and when. It changes nothing.
//!
//! ```text
//! gap      = the other's rest and wake + its own rest and wake + the caches that it must rebuild
//! hits     = the requests that it would get in that gap, and those that wait for it now
//! harm     = WAIT_OF_A_HIT × hits × gap + the caches
//! patience = PATIENCE × gap × (hits − FREE_HITS) / the requests that wait
//! cost     = the requests that wait × the time until the model would be up + harm
//! ```
//!
//! The cheapest place is taken once its patience has run out. So an engine that nobody is about to
//! use rests at once, and a busy one only once the others have waited about as long as its own
//! clients will. The constants were tuned in virtual time.

use super::life::{EnginePhase, Managed};
use super::roster::Roster;
use super::wants::{Urgency, Want, Wants, serving};
use crate::config::{Priority, Settings};
use crate::model::{Instant, Millis};
use crate::routing::line::Wait;

/// Up to so many hits, an engine rests at once. Beyond, each adds this share of the gap to the wait.
const FREE_HITS: f64 = 1.5;
const PATIENCE: f64 = 0.3;
/// A busy engine stays awake for at least this share of the gap.
const LEAST_STAY: f64 = 0.5;
/// The share of the gap that a hit is taken to wait.
const WAIT_OF_A_HIT: f64 = 0.2;
/// Of the queue's timeout: the longest patience, and the share by which the model must be up.
const SHARE_OF_PATIENCE: f64 = 1.0 / 3.0;
const SHARE_OF_DEADLINE: f64 = 0.8;
/// An engine is in use while so many sessions are present, or so many requests would hit the gap.
const IN_USE: f64 = 0.2;
/// Beside a person's request, where it is people who wait.
const BATCH_WEIGHT: f64 = 0.01;

pub(super) struct SwitchRule<'a> {
    pub(super) roster: &'a Roster,
    pub(super) wants: &'a Wants,
    pub(super) settings: &'a Settings,
    /// Engines that others have just been woken for, and that they have yet to reach.
    pub(super) awaited: &'a [usize],
    /// For an engine whose own were never timed: a wake, and a rest.
    pub(super) usual: (Millis, Millis),
    pub(super) now: Instant,
}

/// One way to meet a want.
pub(super) struct WakeOption {
    pub(super) engine: usize,
    /// Those that must rest for it.
    pub(super) displaced: Vec<usize>,
    pub(super) due: Instant,
    cost: Millis,
}

/// What it takes to rest one engine for a want.
#[derive(Clone, Copy)]
struct Loss {
    engine: usize,
    due: Instant,
    /// Until its memory is free.
    takes: Millis,
    harm: Millis,
}

/// An engine's demand, of one priority.
#[derive(Clone, Copy, Default)]
struct Use {
    running: usize,
    present: f64,
    hits: f64,
}

impl Use {
    fn is_any(self) -> bool {
        self.running > 0 || self.present >= IN_USE || self.hits >= IN_USE
    }
}

impl Want {
    /// It has waited so long that no later want may take its devices.
    pub(super) fn is_overdue(&self, settings: &Settings, now: Instant) -> bool {
        self.urgency == Urgency::ByHand || now - self.since >= self.longest_patience(settings)
    }

    fn longest_patience(&self, settings: &Settings) -> Millis {
        SHARE_OF_PATIENCE * self.timeout(settings)
    }
}

impl SwitchRule<'_> {
    pub(super) fn best_place(
        &self,
        want: &Want,
        engines: impl Iterator<Item = usize>,
    ) -> Option<WakeOption> {
        let places = engines.filter_map(|engine| self.place(want, engine));
        places.min_by(|a, b| a.cost.0.total_cmp(&b.cost.0))
    }

    fn times(&self, engine: &Managed) -> (Millis, Millis) {
        (engine.wake_time().unwrap_or(self.usual.0), engine.life.times.rest.unwrap_or(self.usual.1))
    }

    fn place(&self, want: &Want, engine: usize) -> Option<WakeOption> {
        let (roster, (wake, rest)) = (self.roster, self.times(&self.roster.engines[engine]));
        let will_hold = |other: usize| roster.phase(other).will_hold();
        let mut losses = Vec::new();
        if !roster.fits(engine, will_hold) {
            let mut awake = Vec::from_iter(
                roster.neighbours(engine).filter(|&it| roster.phase(it) == EnginePhase::Awake),
            );
            awake.sort_unstable();
            awake.dedup();
            losses.extend(awake.into_iter().filter_map(|other| self.loss(want, other, wake, rest)));
        }
        let fits_without = |losses: &[Loss]| {
            roster.fits(engine, |other| {
                will_hold(other) && losses.iter().all(|it| it.engine != other)
            })
        };
        if !fits_without(&losses) {
            return None;
        }
        // All that may rest would make room. The dearest are spared, while the others still do.
        let price = |it: &Loss| {
            want.requests as f64 * ((it.due - self.now).max(Millis::ZERO) + it.takes) + it.harm
        };
        losses.sort_by(|a, b| price(a).0.total_cmp(&price(b).0));
        for at in (0..losses.len()).rev() {
            let spared = losses.remove(at);
            if !fits_without(&losses) {
                losses.insert(at, spared);
            }
        }
        let due = losses.iter().map(|it| it.due).fold(self.now, Instant::max);
        let until_free = losses.iter().map(|it| it.takes).fold(Millis::ZERO, Millis::max);
        // Engines on one device are switched one at a time.
        let in_line = roster.neighbours(engine).map(|other| self.time_left(other)).sum::<Millis>();
        let until_up = (due - self.now) + until_free + in_line + wake;
        Some(WakeOption {
            engine,
            due,
            cost: want.requests as f64 * until_up + losses.iter().map(|it| it.harm).sum(),
            displaced: losses.iter().map(|it| it.engine).collect(),
        })
    }

    fn time_left(&self, at: usize) -> Millis {
        let engine = &self.roster.engines[at];
        let ((wake, rest), spent) = (self.times(engine), self.now - engine.since);
        match engine.life.phase {
            EnginePhase::Booked => wake,
            EnginePhase::Waking => (wake - spent).max(Millis::ZERO),
            EnginePhase::Stopping => (rest - spent).max(Millis::ZERO),
            _ => Millis::ZERO,
        }
    }

    /// `None` if it may not rest for this want. The times are those of the engine that would wake.
    fn loss(&self, want: &Want, at: usize, its_wake: Millis, its_rest: Millis) -> Option<Loss> {
        let (engine, now) = (&self.roster.engines[at], self.now);
        if engine.is_stuck(now) || self.awaited.contains(&at) {
            return None;
        }
        let ((wake, rest), rebuild) = (self.times(engine), rebuild_time(engine));
        let takes = engine.backend.lock().load.time_until_idle(now) + rest;
        if !engine.backend.can_serve(now) {
            return Some(Loss { engine: at, due: now, takes, harm: Millis::ZERO });
        }
        let gap = its_wake + its_rest + wake + rest + rebuild;
        let [people, batch] =
            [Priority::Interactive, Priority::Batch].map(|it| self.use_of(engine, it, gap));
        let others =
            engine.pools.iter().map(|pool| serving(pool, now).saturating_sub(1)).min().unwrap_or(0);
        let is_spare = others > 0
            && engine.pools.iter().all(|pool| serving(pool, now) > self.wants.engines_needed(pool));
        let (hits, weighed) = match want.urgency {
            _ if is_spare => (0.0, 0.0),
            Urgency::Crowding if people.is_any() || batch.is_any() => return None,
            Urgency::Batch if people.is_any() => return None,
            Urgency::Batch | Urgency::Crowding => (batch.hits, batch.hits + people.hits),
            Urgency::People | Urgency::ByHand => {
                (people.hits, people.hits + BATCH_WEIGHT * batch.hits)
            }
        };
        // While its model has another replica, nobody waits for this one.
        let excess = if others > 0 { 0.0 } else { (hits - FREE_HITS).max(0.0) };
        let patience = gap * (PATIENCE * excess / want.requests as f64);
        let deadline =
            want.since + SHARE_OF_DEADLINE * want.timeout(self.settings) - takes - its_wake;
        let stayed = engine.since + gap * (LEAST_STAY * excess.min(1.0));
        let due = (want.since + patience.min(want.longest_patience(self.settings)))
            .max(stayed)
            .min(deadline);
        let due = match want.urgency {
            Urgency::ByHand => now,
            // Whoever it was woken for may be about to ask again.
            _ if !engine.has_served => due.max(engine.since + wake),
            _ => due,
        };
        let harm = gap * (WAIT_OF_A_HIT * weighed / (others + 1) as f64) + rebuild;
        Some(Loss { engine: at, due, takes, harm })
    }

    fn use_of(&self, engine: &Managed, priority: Priority, gap: Millis) -> Use {
        let mut all =
            Use { running: engine.backend.lock().load.requests_of(priority), ..Use::default() };
        for pool in &engine.pools {
            let outlook = pool.interest.lock()[priority as usize].outlook(self.now);
            let line = pool.line(priority);
            all.present += outlook.present;
            all.hits +=
                outlook.rate * gap.0 + (line.len(Wait::ForRoom) + line.len(Wait::ForMemory)) as f64;
        }
        all
    }
}

/// Of the contexts that a rest would drop, and whose sessions are expected back.
fn rebuild_time(Managed { backend, how, .. }: &Managed) -> Millis {
    let is_kept = how.sleep && backend.cache.has_host_tier();
    backend.cache.usage().filter(|_| !is_kept).map_or(Millis::ZERO, |it| it.live.rebuild)
}
