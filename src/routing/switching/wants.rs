//! Who needs an engine woken: requests that wait, an operator, or a model that is crowded.

use std::collections::HashMap;
use std::sync::Arc;

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::life::EnginePhase;
use super::roster::Roster;
use crate::config::{Priority, Settings};
use crate::model::{Instant, Millis};
use crate::routing::fleet::replica::Replica;
use crate::routing::line::{Served, Wait};
use crate::routing::pool::Pool;
use crate::routing::pricer::Pricer;
use crate::routing::pricing::decide::{Standing, decide};
use crate::routing::pricing::input::Ahead;
use crate::routing::queue::Queue;

/// How far down a line to look for waiters that need other engines than those before them.
const MOST_LOOKED_AT: usize = 16;
/// Whether a model is crowded is asked so many times in the time of one wake.
const CHECKS_A_WAKE: f64 = 4.0;

/// The most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Urgency {
    ByHand,
    People,
    Batch,
    Crowding,
}

#[derive(Clone)]
pub(super) struct Want {
    pub(super) pool: Arc<Pool>,
    pub(super) urgency: Urgency,
    /// The keys of the engines, of which one is enough.
    pub(super) any_of: Vec<u64>,
    pub(super) since: Instant,
    pub(super) requests: usize,
}

/// What is remembered of wants from one plan to the next.
#[derive(Default)]
pub(super) struct Wants {
    /// Those of operators, and of requests that were turned away while their model rested, each with
    /// the time at which it lapses. Nobody waits in a line for these.
    pub(super) standing: Vec<(Want, Instant)>,
    /// By pool: since when it has been wanted, and when last. A client that gives up and asks again
    /// has then not waited in vain.
    seen: HashMap<(u64, Urgency), (Instant, Instant)>,
    crowds: HashMap<u64, Crowd>,
}

#[derive(Clone, Copy)]
struct Crowd {
    /// The engines that its demand needs.
    needed: usize,
    checked_at: Instant,
    /// Since when it has had fewer.
    since: Option<Instant>,
}

impl From<Priority> for Urgency {
    fn from(priority: Priority) -> Self {
        match priority {
            Priority::Interactive => Self::People,
            Priority::Batch => Self::Batch,
        }
    }
}

impl Want {
    /// For any of the pool's engines that may be used.
    pub(super) fn for_pool(pool: &Arc<Pool>, urgency: Urgency, since: Instant) -> Self {
        let replicas = pool.replicas.load();
        let usable = replicas.all.iter().map(|it| &it.backend).filter(|it| {
            let state = it.lock();
            state.spec().on_demand.is_some() && !state.is_withdrawn()
        });
        Self {
            pool: pool.clone(),
            urgency,
            any_of: usable.map(|it| it.key()).collect(),
            since,
            requests: 1,
        }
    }

    pub(super) fn timeout(&self, settings: &Settings) -> Millis {
        let is_batch = self.urgency == Urgency::Batch;
        settings
            .queue_timeout_of(if is_batch { Priority::Batch } else { Priority::Interactive })
            .into()
    }
}

impl Wants {
    pub(super) fn add_standing(&mut self, want: Want, lapses_at: Instant) {
        let is_same = |it: &Want| (it.pool.key, it.urgency) == (want.pool.key, want.urgency);
        match self.standing.iter_mut().find(|(it, _)| is_same(it)) {
            Some((_, lapses)) => *lapses = lapses_at,
            None => self.standing.push((want, lapses_at)),
        }
    }

    /// Those of this gateway, but for crowding.
    pub(super) fn own(&mut self, of_lines: Vec<Want>, roster: &Roster, now: Instant) -> Vec<Want> {
        self.standing.retain(|(want, lapses_at)| {
            let engines = || {
                want.any_of.iter().filter_map(|&key| Some(&roster.engines[roster.index_of(key)?]))
            };
            let is_met =
                engines().any(|it| it.life.phase == EnginePhase::Awake && !it.is_dead(now));
            // A wake goes on by itself, and is not to be delayed for a client that has been refused.
            let is_begun = want.urgency != Urgency::ByHand
                && engines().any(|it| it.life.phase == EnginePhase::Waking);
            now < *lapses_at
                && !is_met
                && !is_begun
                && engines().any(|it| it.obstacle(now).is_none())
        });
        self.standing.iter().map(|(want, _)| want.clone()).chain(of_lines).collect()
    }

    /// Joins those that are alike, gives them their age, and puts the first to be served first.
    pub(super) fn in_order(&mut self, all: Vec<Want>, switch: Millis, now: Instant) -> Vec<Want> {
        self.seen.retain(|(key, _), (since, last)| {
            let is_still = all.iter().any(|it| it.pool.key == *key);
            is_still || now - *last <= switch.max(*last - *since)
        });
        let mut joined: Vec<Want> = Vec::new();
        for mut want in all {
            let seen = self.seen.entry((want.pool.key, want.urgency)).or_insert((want.since, now));
            *seen = (seen.0.min(want.since), now);
            want.since = seen.0;
            let is_alike =
                |it: &&mut Want| (it.urgency, &it.any_of) == (want.urgency, &want.any_of);
            match joined.iter_mut().find(is_alike) {
                Some(alike) => {
                    (alike.since, alike.requests) =
                        (alike.since.min(want.since), alike.requests + want.requests);
                }
                None => joined.push(want),
            }
        }
        let age = |want: &Want| want.since.since_start().0;
        joined.sort_by(|a, b| a.urgency.cmp(&b.urgency).then(age(a).total_cmp(&age(b))));
        joined
    }

    /// The model has an engine again, so its next wait is a new one.
    pub(super) fn met(&mut self, pools: &[Arc<Pool>]) {
        self.seen.retain(|(key, _), _| pools.iter().all(|it| it.key != *key));
    }

    /// The models that have had too few engines for as long as it takes to wake another.
    pub(super) fn crowded(
        &mut self,
        settings: &Settings,
        roster: &Roster,
        now: Instant,
    ) -> Vec<Want> {
        let (mut wants, mut crowds) = (Vec::new(), HashMap::new());
        let usual = roster.usual(|it| it.wake_time());
        for engine in roster.engines.iter().filter(|it| it.life.phase != EnginePhase::Resting) {
            let wake = engine.wake_time().or(usual).unwrap_or_default();
            for pool in engine.pools.iter().filter(|it| it.replicas.load().all.len() > 1) {
                if crowds.contains_key(&pool.key) || !pool.profile.is_measured() {
                    continue;
                }
                let known = self.crowds.get(&pool.key).copied();
                let crowd = known
                    .filter(|it| now - it.checked_at < wake / CHECKS_A_WAKE)
                    .unwrap_or_else(|| {
                        let needed = pool.engines_needed(settings, now) as usize;
                        let is_short = (1..needed).contains(&serving(pool, now));
                        let since = is_short.then(|| known.and_then(|it| it.since).unwrap_or(now));
                        Crowd { needed, checked_at: now, since }
                    });
                if let Some(since) = crowd.since.filter(|&since| now - since >= wake) {
                    let mut want = Want::for_pool(pool, Urgency::Crowding, since);
                    want.any_of.retain(|&key| {
                        roster
                            .index_of(key)
                            .is_some_and(|at| roster.phase(at) != EnginePhase::Awake)
                    });
                    wants.extend((serving(pool, now) < crowd.needed).then_some(want));
                }
                crowds.insert(pool.key, crowd);
            }
        }
        self.crowds = crowds;
        wants
    }

    pub(super) fn engines_needed(&self, pool: &Pool) -> usize {
        self.crowds.get(&pool.key).map_or(1, |it| it.needed.max(1))
    }

    pub(super) fn is_any_short(&self) -> bool {
        self.crowds.values().any(|it| it.since.is_some())
    }
}

/// The replicas that may get its requests now, backups aside.
pub(super) fn serving(pool: &Pool, now: Instant) -> usize {
    let serves = |it: &&Replica| {
        let state = it.backend.lock();
        state.can_serve(now) && !state.spec().backup && !state.spec().is_marked_paid()
    };
    pool.replicas.load().all.iter().filter(serves).count()
}

pub(super) fn of_lines(queue: &Queue, pricer: Pricer<'_>, now: Instant) -> Vec<Want> {
    let mut wants = Vec::new();
    for priority in [Priority::Interactive, Priority::Batch] {
        let pools = queue.pools_waiting_for(None, priority);
        for pool in pools.iter().filter(|it| it.has_on_demand()) {
            wants.extend(of_line(pricer, pool, priority, now));
        }
    }
    wants
}

fn of_line(pricer: Pricer<'_>, pool: &Arc<Pool>, priority: Priority, now: Instant) -> Vec<Want> {
    let (shares, replicas, line) = (pool.shares.load(), pool.replicas.load(), pool.line(priority));
    let (mut wants, mut looked_at) = (Vec::<Want>::new(), 0);
    line.serve(
        |client| shares.served(client, priority),
        |waiter, _| {
            let (query, ahead) = (&waiter.query, Ahead::default());
            let input = pricer.input(query, &replicas, &ahead, now);
            let ranking = pricer.ranking(&query.settings);
            // Chance only breaks ties.
            let decision =
                decide(&input, &ranking, Standing::ArrivingBehindOthers, &mut Rng::with_seed(0));
            let is_as_all =
                decision.wake.as_ref().is_some_and(|it| it.any_of.len() == replicas.all.len());
            let behind = line.len(Wait::ForRoom).saturating_sub(looked_at + 1);
            looked_at += 1;
            let is_last = is_as_all || looked_at == MOST_LOOKED_AT;
            wants.extend(decision.wake.map(|wake| Want {
                pool: pool.clone(),
                urgency: priority.into(),
                any_of: wake.any_of,
                since: waiter.since,
                requests: 1 + if is_last { behind } else { 0 },
            }));
            if is_last { Served::Stop } else { Served::Skipped }
        },
    );
    wants
}
