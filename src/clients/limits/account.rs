//! What one client has used, here and at the other gateways.

use super::sharing::{Company, Fresh, PeerUse};
use crate::api::Quota;
use crate::model::{Instant, Millis, Window};

/// The weight of the newest request in a client's usual duration. A judgement.
const DURATION_STEP: f64 = 0.25;
/// A burst is let in by parts, each once the others have heard of the last. This covers nearly all
/// of a limit.
const UNTIL_BURST_IS_IN: Millis = Millis::seconds(1.5);
/// A request that has ended at another gateway is known to have by then.
const UNTIL_END_IS_KNOWN: Millis = Millis(150.0);

#[derive(Default)]
pub(super) struct Account {
    pub(super) open: u64,
    /// Each counts only while it has a limit.
    pub(super) requests: Meter,
    pub(super) tokens: Meter,
    pub(super) peers: Vec<PeerUse>,
    freshly_opened: Fresh,
    usual_duration: Option<Millis>,
}

#[derive(Default)]
pub(super) struct Meter {
    pub(super) own: Window,
    pub(super) elsewhere: Window,
    /// All that this process has counted, less what it gave back.
    pub(super) total: u64,
    fresh: Fresh,
}

#[derive(Clone, Copy)]
pub(super) struct Reserved {
    pub(super) amount: u64,
    kept_under: Instant,
}

pub(super) enum Verdict {
    Within,
    Over { wait: Millis, patience: Millis },
}

impl Account {
    pub(super) fn judge_opening(&self, most: u64, company: &Company, now: Instant) -> Verdict {
        let elsewhere = self.peers.iter().map(|peer| peer.open).fold(0, u64::saturating_add);
        let wait = self.usual_duration.unwrap_or_default() / most.max(1) as f64;
        let (all, fresh) = (
            self.open.saturating_add(elsewhere),
            self.freshly_opened.amount(company).min(self.open),
        );
        let patience = match most {
            0 => return Verdict::Within,
            _ if self.open >= company.part_of(most, now) => Millis::ZERO,
            _ if all >= most => UNTIL_END_IS_KNOWN,
            _ if company.must_hear_first(fresh, 1, most - all, now) => UNTIL_BURST_IS_IN,
            _ => return Verdict::Within,
        };
        Verdict::Over { wait, patience }
    }

    pub(super) fn open(&mut self, company: &Company) {
        self.open += 1;
        self.freshly_opened.add(1, company);
    }

    pub(super) fn close(&mut self, took: Option<Millis>) {
        self.open -= 1;
        if let Some(took) = took {
            let usual = self.usual_duration.get_or_insert(took);
            *usual += DURATION_STEP * (took - *usual);
        }
    }
}

impl Meter {
    /// `amount` is at most `most`.
    pub(super) fn judge(&self, amount: u64, most: u64, company: &Company, now: Instant) -> Verdict {
        if most == 0 {
            return Verdict::Within;
        }
        let (own, left) = (self.own.used(now), most.saturating_sub(self.used(now)));
        let part = company.part_of(most, now).max(amount);
        let (wait, patience) = if left < amount {
            (self.own.time_until_together(&self.elsewhere, most - amount, now), Millis::ZERO)
        } else if own + amount > part {
            (self.own.time_until(part - amount, now), Millis::ZERO)
        } else if company.must_hear_first(self.fresh.amount(company), amount, left, now) {
            (Millis::ZERO, UNTIL_BURST_IS_IN)
        } else {
            return Verdict::Within;
        };
        Verdict::Over { wait, patience }
    }

    pub(super) fn add(&mut self, amount: u64, company: &Company, now: Instant) -> Reserved {
        self.total = self.total.saturating_add(amount);
        self.fresh.add(amount, company);
        Reserved { amount, kept_under: self.own.add(amount, now) }
    }

    pub(super) fn give_back(&mut self, amount: u64, of: Reserved) {
        self.total = self.total.saturating_sub(self.own.give_back(amount, of.kept_under));
    }

    pub(super) fn quota(&self, limit: u64, now: Instant) -> Option<Quota> {
        let full_in = self.own.time_until_together(&self.elsewhere, 0, now);
        (limit > 0).then(|| Quota {
            limit,
            remaining: limit.saturating_sub(self.used(now)),
            full_in,
        })
    }

    fn used(&self, now: Instant) -> u64 {
        self.own.used(now).saturating_add(self.elsewhere.used(now))
    }
}
