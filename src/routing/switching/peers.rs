//! One decision for each device, among several gateways or the two processes of an upgrade.
//!
//! Of those that have an engine of a group, the eldest decides for the group. The others tell it
//! their wants, take over its decisions, and tell it back their versions: it rests an engine only
//! once all have shut that. With a store, the right to decide is a lease that each round renews, and
//! that ends before the others would take its holder for gone.
//!
//! While the store is away nothing is switched, except by hand, for an engine that shares no
//! device, or by a gateway that was the only one.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::life::{EnginePhase, Life, LifeVersion, Managed};
use super::roster::Roster;
use super::wants::{Urgency, Want};
use crate::config::{Priority, Settings};
use crate::model::{Instant, Millis};
use crate::routing::catalog::membership::Membership;

/// These bound a bulletin, and what is kept of one.
const MOST_WANTS: usize = 1024;
const MOST_ENGINES: usize = 65_536;
pub(super) const MOST_SENT: usize = 1024;
const LONGEST_TEXT: usize = 2000;

#[derive(Default)]
pub(super) struct SwitchPeers {
    /// When this process first spoke, and its id.
    seniority: Option<(u64, u64)>,
    /// It is starting or handing over, and another process of the gateway decides.
    pub(super) stands_back: bool,
    pub(super) lease: Option<Lease>,
    others: HashMap<u64, Colleague>,
    told: LastNews,
}

/// What the last bulletin said.
#[derive(Clone, Copy, Default, PartialEq)]
struct LastNews {
    stands_back: bool,
    had_wants: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct NewsSource {
    pub(crate) process: u64,
    pub(crate) is_of_this_gateway: bool,
}

/// What a round with the store has shown.
#[derive(Clone, Copy)]
pub(crate) struct Lease {
    pub(crate) until: Instant,
    /// There was no other gateway, so there is nobody to fight with if the store goes.
    pub(crate) is_sole: bool,
    /// One has lately fallen silent.
    pub(crate) has_silent: bool,
}

#[derive(Default)]
struct Colleague {
    seniority: (u64, u64),
    stands_back: bool,
    is_of_this_gateway: bool,
    /// By the engine's key.
    versions: HashMap<u64, LifeVersion>,
    wants: Vec<Want>,
}

/// A part of the bulletin. A new field needs a default.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct SwitchNews {
    seniority: (u64, u64),
    stands_back: bool,
    /// `versions` has all of its engines, and not only those that have changed.
    is_whole: bool,
    versions: Vec<(u64, u64, bool)>,
    lives: Vec<(u64, Life)>,
    wants: Vec<ToldWant>,
    sent: Vec<SentNote>,
}

#[derive(Serialize, Deserialize)]
struct ToldWant {
    pool: u64,
    urgency: Urgency,
    any_of: Vec<u64>,
    waited_ms: u32,
    requests: u32,
}

/// A request that was sent: its pool's key, its backend's key, its session, the milliseconds for
/// which it was queued, and whether it is batch work.
#[derive(Serialize, Deserialize)]
pub(super) struct SentNote(
    pub(super) u64,
    pub(super) u64,
    pub(super) u64,
    pub(super) u32,
    pub(super) bool,
);

impl SwitchPeers {
    pub(super) fn is_cut_off(&self, settings: &Settings, now: Instant) -> bool {
        self.lease.map_or(settings.cluster_url.is_some(), |it| !it.is_sole && now >= it.until)
    }

    pub(super) fn has_silent(&self) -> bool {
        self.lease.is_some_and(|it| it.has_silent)
    }

    pub(super) fn has_other_process(&self) -> bool {
        self.others.values().any(|it| it.is_of_this_gateway)
    }

    /// Whether no elder has one of these engines, and nobody knows more of them.
    pub(super) fn leads<'a>(&self, mut engines: impl Iterator<Item = &'a Managed>) -> bool {
        let is_elder = |other: &Colleague| {
            !other.stands_back && self.seniority.is_none_or(|own| other.seniority < own)
        };
        let objects = |other: &Colleague, engine: &Managed| {
            let version = other.versions.get(&engine.backend.key());
            version.is_some_and(|it| is_elder(other) || it.version > engine.life.version)
        };
        !self.stands_back && !engines.any(|it| self.others.values().any(|other| objects(other, it)))
    }

    fn versions_of(&self, engine: &Managed) -> impl Iterator<Item = LifeVersion> {
        let key = engine.backend.key();
        self.others.values().filter_map(move |other| other.versions.get(&key).copied())
    }

    pub(super) fn knows(&self, engine: &Managed) -> bool {
        self.versions_of(engine).next().is_some()
    }

    pub(super) fn have_heard(&self, engine: &Managed) -> bool {
        self.versions_of(engine).all(|it| it.version >= engine.life.version)
    }

    pub(super) fn is_switching(&self, engine: &Managed) -> bool {
        self.versions_of(engine).any(|it| it.is_switching)
    }

    pub(super) fn wants(&self) -> impl Iterator<Item = &Want> {
        self.others.values().flat_map(|other| &other.wants)
    }

    pub(super) fn forget(&mut self, process: u64) {
        self.others.remove(&process);
    }

    /// `None` if there is nothing new.
    pub(super) fn compose(
        &mut self,
        roster: &mut Roster,
        (wants, sent): (Vec<Want>, Vec<SentNote>),
        seniority: (u64, u64),
        is_whole: bool,
        now: Instant,
    ) -> Option<SwitchNews> {
        let tell = |want: Want| ToldWant {
            pool: want.pool.key,
            urgency: want.urgency,
            any_of: want.any_of,
            waited_ms: (now - want.since).0 as u32,
            requests: want.requests as u32,
        };
        let mut news = SwitchNews {
            seniority: *self.seniority.get_or_insert(seniority),
            stands_back: self.stands_back,
            is_whole,
            wants: wants.into_iter().take(MOST_WANTS).map(tell).collect(),
            sent,
            ..SwitchNews::default()
        };
        for engine in &mut roster.engines {
            let key = engine.backend.key();
            let told =
                LifeVersion { version: engine.life.version, is_switching: engine.is_switching };
            if engine.told.replace(told) != Some(told) || is_whole {
                news.versions.push((key, told.version, told.is_switching));
            }
            // The new process of an upgrade is told before it has spoken.
            let steps_back = self.stands_back && !self.told.stands_back;
            let may_be_missed =
                told.version > 0 && (steps_back || (is_whole && !self.have_heard(engine)));
            if std::mem::take(&mut engine.has_news) || may_be_missed {
                news.lives.push((key, engine.life.clone()));
            }
        }
        let told = LastNews { stands_back: self.stands_back, had_wants: !news.wants.is_empty() };
        let before = std::mem::replace(&mut self.told, told);
        let is_news = is_whole || before != self.told || self.told.had_wants;
        (is_news || !news.versions.is_empty() || !news.sent.is_empty()).then_some(news)
    }

    pub(super) fn hear(
        &mut self,
        from: NewsSource,
        news: SwitchNews,
        roster: &mut Roster,
        fleet: &Membership,
        now: Instant,
    ) {
        let (other, models) = (self.others.entry(from.process).or_default(), fleet.upstreams());
        (other.seniority, other.stands_back, other.is_of_this_gateway) =
            (news.seniority, news.stands_back, from.is_of_this_gateway);
        if news.is_whole {
            other.versions.clear();
        }
        let versions =
            news.versions.into_iter().take(MOST_ENGINES.saturating_sub(other.versions.len()));
        other.versions.extend(
            versions
                .map(|(key, version, is_switching)| (key, LifeVersion { version, is_switching })),
        );
        let want = |told: ToldWant| {
            Some(Want {
                pool: models.with_key(told.pool)?.clone(),
                urgency: told.urgency,
                any_of: told
                    .any_of
                    .into_iter()
                    .filter(|&key| roster.index_of(key).is_some())
                    .collect(),
                since: now - Millis(told.waited_ms.into()),
                requests: (told.requests as usize).max(1),
            })
        };
        other.wants = news.wants.into_iter().take(MOST_WANTS).filter_map(want).collect();
        for SentNote(pool, key, session, queued, is_batch) in news.sent.into_iter().take(MOST_SENT)
        {
            let priority = if is_batch { Priority::Batch } else { Priority::Interactive };
            if let Some((pool, at)) = models.with_key(pool).zip(roster.index_of(key)) {
                pool.interest.lock()[priority as usize].note(session, Millis(queued.into()), now);
                (roster.engines[at].used_at, roster.engines[at].has_served) = (now, true);
            }
        }
        for (key, life) in news.lives {
            roster.index_of(key).into_iter().for_each(|at| roster.adopt(at, life.clone(), now));
        }
    }
}

impl Roster {
    /// Of two decisions, the later stands.
    fn adopt(&mut self, at: usize, mut life: Life, now: Instant) {
        let engine = &mut self.engines[at];
        let own = &engine.life;
        // Two gateways decide at once only by hand, and then the one that shuts the engine wins.
        let wins_tie = life.version == own.version
            && life.phase == EnginePhase::Draining
            && own.phase == EnginePhase::Awake;
        if life.version <= own.version && !wins_tie {
            return;
        }
        let shorten = |text: &mut String| text.truncate(text.floor_char_boundary(LONGEST_TEXT));
        shorten(&mut life.change);
        if let Some(setback) = &mut life.setback {
            [&mut setback.failure.cause, &mut setback.failure.output].into_iter().for_each(shorten);
            setback.pause = setback.pause.min(engine.how.start_timeout.into()).max(Millis::ZERO);
        }
        if life.setback.is_some() && life.failures != own.failures {
            engine.setback_at = now;
        }
        // A process that joins is told of the past, which is no news.
        if own.phase == EnginePhase::Unknown
            && matches!(life.phase, EnginePhase::Awake | EnginePhase::Resting)
        {
            life.change.clear();
        }
        life.times = life.times.sound();
        engine.needs_look |= engine.backend.facts().is_none() && !engine.backend.member().spec.down;
        engine.needs_look |= engine.recipe.is_some()
            && life.phase != EnginePhase::Draining
            && engine.life.phase != EnginePhase::Draining;
        let before = std::mem::replace(&mut engine.life, life);
        self.entered(at, before.phase, now);
        if before.times != self.engines[at].life.times {
            self.share_switch_time();
        }
    }
}
