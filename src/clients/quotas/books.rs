//! One quota in one period, as one process keeps it.
//!
//! A request sets aside the most that it is likely to take, out of what the process was granted.
//! To be granted more, the process saves a larger [`Stake`] where all others read it, and then reads
//! theirs. Of two that do so at once the later sees the earlier, so their grants never add up to
//! more than the quota.

use serde::{Deserialize, Serialize};

use crate::model::{Instant, Millis};

/// A block is at most this part of a quota. It is what a crash can cost.
const BLOCKS: u64 = 100;
/// This part is asked for beyond the need, so that few requests wait for a trade.
const HEADROOMS: u64 = 20;
/// Neither is more than this part of what is left, so that nothing lies unused at the end.
const PARTS_OF_REST: u64 = 8;
/// What a stake sets aside counts for this long, so it ends with its process.
const HOLDS_FOR_MS: u64 = 10_000;
const RENEW_EVERY: Millis = Millis::seconds(2.0);
/// The same while there is not enough for all.
const RENEW_WHILE_SHORT: Millis = Millis(100.0);
/// An unused block is then given back.
const IDLE_AFTER: Millis = Millis::seconds(60.0);

/// One process's part of a quota.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Stake {
    pub(crate) holder: u64,
    /// What it has spent, and a block ahead. It stands if the process dies.
    pub(crate) owed: u64,
    /// That, and what its open requests may still take.
    pub(crate) claimed: u64,
    /// Since 1970. Of two copies, the later counts.
    pub(crate) at_ms: u64,
}

#[derive(Debug, PartialEq)]
pub(super) enum QuotaVerdict {
    Granted,
    /// A trade may bring more.
    Unsettled,
    /// Open requests have set the rest aside.
    Short,
    Spent,
}

#[derive(Default)]
pub(super) struct QuotaBooks {
    pub(super) most: u64,
    pub(super) spent: u64,
    pub(super) set_aside: u64,
    /// The last that was offered.
    own: Stake,
    /// What the saved stake owes.
    pub(super) covered: u64,
    granted: u64,
    /// By the requests that were turned down since the last trade.
    wanted: u64,
    /// `None` until they have been read.
    others: Option<Others>,
    /// Its part of what was left when the store went away.
    ceiling: Option<u64>,
    used_at: Instant,
    pub(super) traded_at: Option<Instant>,
}

#[derive(Default)]
struct Others {
    stakes: Vec<Stake>,
    owed: u64,
    claimed: u64,
}

impl QuotaBooks {
    pub(super) fn new(most: u64, holder: u64) -> Self {
        Self {
            most,
            own: Stake { holder, ..Stake::default() },
            used_at: Instant::LONG_AGO,
            ..Self::default()
        }
    }

    /// After a reload. A grant under the old quota is void.
    pub(super) fn set_most(&mut self, most: u64) {
        if std::mem::replace(&mut self.most, most) != most {
            (self.granted, self.ceiling, self.traded_at) = (0, None, None);
        }
    }

    /// By all processes, with the blocks of the others.
    pub(super) fn used(&self) -> Option<u64> {
        Some(self.others.as_ref()?.owed.saturating_add(self.spent))
    }

    /// The last request that gets in may take more than is left.
    pub(super) fn take(&mut self, need: u64, now: Instant) -> QuotaVerdict {
        let (in_use, is_all) =
            (self.in_use(), self.traded_at.is_some() && self.granted >= self.room());
        self.used_at = now;
        if self.used().is_some_and(|used| used >= self.most) {
            return QuotaVerdict::Spent;
        } else if in_use.saturating_add(need) <= self.granted || (is_all && in_use < self.granted) {
            self.set_aside = self.set_aside.saturating_add(need);
            return QuotaVerdict::Granted;
        }
        self.wanted = self.wanted.saturating_add(need);
        if is_all { QuotaVerdict::Short } else { QuotaVerdict::Unsettled }
    }

    /// Whether the next save should come at once, before a reply has to wait for it.
    pub(super) fn runs_low(&self) -> bool {
        self.spent.saturating_add(self.block().min(self.set_aside) / 2) > self.covered
    }

    /// `None` once it has no more to tell or to learn.
    pub(super) fn is_due(&self, now: Instant) -> Option<bool> {
        let Some(since) = self.traded_at.map(|at| now - at) else { return Some(true) };
        let is_short = self.granted >= self.room()
            || self.own.claimed > self.granted.max(self.in_use()).max(self.own.owed);
        let every =
            if is_short && self.used() < Some(self.most) { RENEW_WHILE_SHORT } else { RENEW_EVERY };
        let holds = self.own.claimed > self.own.owed || self.set_aside > 0;
        let was_used = now - self.used_at < since;
        if self.runs_low() || (self.wanted > 0 && self.granted < self.room()) {
            Some(true)
        } else if holds || was_used {
            Some(since >= every)
        } else {
            (self.own.owed > self.spent).then_some(now - self.used_at >= IDLE_AFTER)
        }
    }

    /// The stake to save. With `is_last` it keeps nothing ahead.
    pub(super) fn offer(&mut self, is_last: bool, now: Instant, unix_ms: u64) -> Stake {
        let idle = if self.set_aside > 0 { Millis::ZERO } else { now - self.used_at };
        let block = if is_last || idle >= IDLE_AFTER { 0 } else { self.block() };
        let headroom =
            if is_last || idle >= RENEW_EVERY { block } else { self.part_of_rest(HEADROOMS) };
        let wish =
            self.in_use().saturating_add(std::mem::take(&mut self.wanted)).saturating_add(headroom);
        let owed = self.spent.saturating_add(block);
        let claimed = wish.min(self.room().max(self.granted)).max(self.in_use()).max(owed);
        self.own = Stake { owed, claimed, at_ms: unix_ms.max(self.own.at_ms + 1), ..self.own };
        (self.granted, self.covered) = (self.granted.min(claimed), self.covered.min(owed));
        self.own
    }

    /// The offer is saved, and `read` were read after that. While the store is away, `alone_among`
    /// is the number of gateways.
    pub(super) fn hear(
        &mut self,
        read: Option<&[Stake]>,
        alone_among: Option<u64>,
        now: Instant,
        unix_ms: u64,
    ) {
        (self.covered, self.traded_at) = (self.own.owed, Some(now));
        if read.is_none() && self.others.is_none() {
            self.traded_at = None;
            return;
        }
        let others = self.others.get_or_insert_default();
        for new in read.unwrap_or_default().iter().filter(|it| it.holder != self.own.holder) {
            match others.stakes.iter_mut().find(|it| it.holder == new.holder) {
                Some(known) if known.at_ms < new.at_ms => *known = *new,
                Some(_) => {}
                None => others.stakes.push(*new),
            }
        }
        let claim = |it: &Stake| {
            if unix_ms.saturating_sub(it.at_ms) < HOLDS_FOR_MS { it.claimed } else { it.owed }
        };
        others.owed = others.stakes.iter().map(|it| it.owed).fold(0, u64::saturating_add);
        others.claimed = others.stakes.iter().map(claim).fold(0, u64::saturating_add);
        let left =
            self.most.saturating_sub(others.claimed).saturating_sub(self.granted.max(self.spent));
        let part = |gateways: u64| self.granted.max(self.spent) + left / gateways.max(1);
        self.ceiling = alone_among.map(|gateways| self.ceiling.unwrap_or_else(|| part(gateways)));
        self.granted = self.granted.max(self.own.claimed.min(self.room()));
        self.granted = self
            .granted
            .min(self.most.saturating_sub(self.others.as_ref().map_or(0, |it| it.owed)));
    }

    fn in_use(&self) -> u64 {
        self.spent.saturating_add(self.set_aside)
    }

    /// The most that this process can be granted, as far as it knows.
    fn room(&self) -> u64 {
        let room = self.most.saturating_sub(self.others.as_ref().map_or(0, |it| it.claimed));
        room.min(self.ceiling.unwrap_or(u64::MAX))
    }

    fn block(&self) -> u64 {
        self.part_of_rest(BLOCKS)
    }

    fn part_of_rest(&self, parts: u64) -> u64 {
        let Some(used) = self.used() else { return 0 };
        (self.most / parts).min(self.most.saturating_sub(used) / PARTS_OF_REST)
    }
}
