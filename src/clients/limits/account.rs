//! What one client has used, here and at the other gateways.

use std::sync::Arc;

use super::peers::{Fresh, LimitPeers, PeerUse};
use crate::api::Headroom;
use crate::config::ClientSpec;
use crate::model::{Instant, Millis, Window};

/// The weight of the newest request in a client's usual duration.
const DURATION_STEP: f64 = 0.25;
/// What is left of a long reply's weight after each later one.
const FADING: f64 = 0.97;
/// The weight of the newest reply in the usual length.
const LENGTH_STEP: f64 = 0.25;
/// The longest that a client is made to wait for having gone over its limit.
const LONGEST_DEBT: Millis = Millis::seconds(3600.0);
/// A burst is let in by parts, each once the others have heard of the last. This covers nearly all
/// of a limit.
const UNTIL_BURST_IS_IN: Millis = Millis::seconds(1.5);
/// A request that has ended at another gateway is known to have by then.
const UNTIL_END_IS_KNOWN: Millis = Millis(150.0);
/// An upgrade must refuse nobody who keeps to a limit, even if the other process stalls or its last
/// news is lost. By then it is heard or forgotten.
const UNTIL_UPGRADE_IS_HEARD: Millis = Millis::seconds(3.0);

#[derive(Default)]
pub(super) struct Account {
    /// As it was at its last request here.
    pub(super) client: Option<Arc<ClientSpec>>,
    pub(super) open: u64,
    /// Each counts only while it has a limit.
    pub(super) requests: RateUse,
    pub(super) tokens: RateUse,
    pub(super) peer_uses: Vec<PeerUse>,
    freshly_opened: Fresh,
    usual_duration: Option<Millis>,
    pub(super) replies: Option<ReplyLengths>,
    pub(super) in_debt_until: Instant,
}

#[derive(Default)]
pub(super) struct RateUse {
    pub(super) own: Window,
    pub(super) elsewhere: Window,
    /// For replies under way. It does not leave with the minute.
    pub(super) set_aside: u64,
    /// All that this process has counted or set aside, less what it gave back.
    pub(super) total: u64,
    fresh: Fresh,
}

/// The lengths of one client's replies, in tokens.
#[derive(Clone, Copy)]
pub(super) struct ReplyLengths {
    pub(super) usual: f64,
    pub(super) longest: f64,
    /// Of a prompt and its reply together, which the next turn may go on from.
    pub(super) longest_context: f64,
}

pub(super) enum LimitVerdict {
    Within,
    Over { wait: Millis, patience: Millis },
}

impl Account {
    pub(super) fn judge_opening(
        &self,
        most: u64,
        peers: &LimitPeers,
        now: Instant,
    ) -> LimitVerdict {
        let elsewhere = self.peer_uses.iter().map(|peer| peer.open).fold(0, u64::saturating_add);
        let wait = self.usual_duration.unwrap_or_default() / most.max(1) as f64;
        let (all, fresh) =
            (self.open.saturating_add(elsewhere), self.freshly_opened.amount(peers).min(self.open));
        let is_upgrading = self.peer_uses.iter().any(|peer| peer.is_predecessor && peer.open > 0);
        let patience = match most {
            0 => return LimitVerdict::Within,
            _ if self.open >= peers.part_of(most, now) => Millis::ZERO,
            _ if all >= most && is_upgrading => UNTIL_UPGRADE_IS_HEARD,
            _ if all >= most => UNTIL_END_IS_KNOWN,
            _ if peers.must_hear_first(fresh, 1, most - all, now) => UNTIL_BURST_IS_IN,
            _ => return LimitVerdict::Within,
        };
        LimitVerdict::Over { wait, patience }
    }

    pub(super) fn learn_lengths(&mut self, tokens: f64, context: f64) {
        let lengths = self.replies.get_or_insert(ReplyLengths {
            usual: tokens,
            longest: tokens,
            longest_context: context,
        });
        lengths.usual += LENGTH_STEP * (tokens - lengths.usual);
        lengths.longest = tokens.max(lengths.longest * FADING);
        lengths.longest_context = context.max(lengths.longest_context * FADING);
    }

    /// A reply that has begun is finished, so it can pass the limit. The client then waits for as
    /// long as the limit would have taken to allow the excess.
    pub(super) fn note_debt(&mut self, most: u64, now: Instant) {
        let minutes = self.tokens.own.used(now).saturating_sub(most) as f64 / most.max(1) as f64;
        if minutes > 1.0 {
            let until = now + Millis::seconds(60.0 * minutes).min(LONGEST_DEBT);
            self.in_debt_until = self.in_debt_until.max(until);
        }
    }

    pub(super) fn is_idle(&self, now: Instant) -> bool {
        self.open == 0
            && self.requests.used(now) == 0
            && self.tokens.used(now) == 0
            && self.tokens.set_aside == 0
            && self.in_debt_until <= now
            && self.peer_uses.iter().all(|peer| peer.open == 0)
    }

    pub(super) fn open(&mut self, peers: &LimitPeers) {
        self.open += 1;
        self.freshly_opened.add(1, peers);
    }

    pub(super) fn close(&mut self, took: Option<Millis>) {
        self.open -= 1;
        if let Some(took) = took {
            let usual = self.usual_duration.get_or_insert(took);
            *usual += DURATION_STEP * (took - *usual);
        }
    }
}

impl RateUse {
    /// `amount` is at most `most`.
    pub(super) fn judge(
        &self,
        amount: u64,
        most: u64,
        peers: &LimitPeers,
        now: Instant,
    ) -> LimitVerdict {
        if most == 0 {
            return LimitVerdict::Within;
        }
        let left = most.saturating_sub(self.used(now)).saturating_sub(self.set_aside);
        let own = self.taken(now);
        let part = peers.part_of(most, now).max(amount);
        let (wait, patience) = if left < amount {
            (self.own.time_until_together(&self.elsewhere, most - amount, now), Millis::ZERO)
        } else if own + amount > part {
            (self.own.time_until(part - amount, now), Millis::ZERO)
        } else if peers.must_hear_first(self.fresh.amount(peers), amount, left, now) {
            (Millis::ZERO, UNTIL_BURST_IS_IN)
        } else {
            return LimitVerdict::Within;
        };
        LimitVerdict::Over { wait, patience }
    }

    /// Returns where in the window it is kept.
    pub(super) fn add(&mut self, amount: u64, peers: &LimitPeers, now: Instant) -> Instant {
        self.total = self.total.saturating_add(amount);
        self.fresh.add(amount, peers);
        self.own.add(amount, now)
    }

    pub(super) fn give_back(&mut self, amount: u64, kept_under: Instant) {
        self.total = self.total.saturating_sub(self.own.give_back(amount, kept_under));
    }

    pub(super) fn change_set_aside(&mut self, from: u64, to: u64, peers: &LimitPeers) {
        self.set_aside = self.set_aside.saturating_sub(from).saturating_add(to);
        self.total = self.total.saturating_add(to).saturating_sub(from);
        self.fresh.add(to.saturating_sub(from), peers);
    }

    pub(super) fn fits_but_for_set_aside(&self, amount: u64, most: u64, now: Instant) -> bool {
        self.set_aside > 0 && self.used(now).saturating_add(amount) <= most
    }

    /// How long it takes until `amount` fits beside what is set aside, if time alone can do that.
    pub(super) fn fits_in(&self, amount: u64, most: u64, now: Instant) -> Millis {
        let room = most.checked_sub(amount.saturating_add(self.set_aside));
        let wait = room.map(|room| self.own.time_until_together(&self.elsewhere, room, now));
        wait.filter(|&wait| wait > Millis::ZERO).unwrap_or(Millis::FOREVER)
    }

    /// What this process has used in the last minute, or has set aside.
    pub(super) fn taken(&self, now: Instant) -> u64 {
        self.own.used(now).saturating_add(self.set_aside)
    }

    /// The same, each with its age.
    pub(super) fn amounts(&self, now: Instant) -> Vec<(Millis, u64)> {
        let set_aside = (self.set_aside > 0).then_some((Millis::ZERO, self.set_aside));
        self.own.amounts(now).into_iter().chain(set_aside).collect()
    }

    pub(super) fn headroom(&self, limit: u64, now: Instant) -> Option<Headroom> {
        let full_in = self.own.time_until_together(&self.elsewhere, 0, now);
        (limit > 0).then(|| Headroom {
            limit,
            remaining: limit.saturating_sub(self.used(now)),
            full_in,
        })
    }

    pub(super) fn used(&self, now: Instant) -> u64 {
        self.own.used(now).saturating_add(self.elsewhere.used(now))
    }
}
