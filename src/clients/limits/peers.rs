//! The other gateways that share the limits, and how much this one may take beside them.
//!
//! Until the others can have heard, a gateway takes only its part of what is left. Without the
//! store it takes its part of the limit.

use std::collections::HashSet;

use crate::config::{ClientId, ClientSpec};
use crate::model::{Instant, Millis};

/// After this many rounds with the store, the others have heard this gateway and it has heard them.
const ROUNDS_UNTIL_HEARD: usize = 4;
/// With no round for this long, the gateway is alone.
const ALONE_AFTER: Millis = Millis(300.0);

/// The gateways that share the limits.
#[derive(Default)]
pub(super) struct LimitPeers {
    /// With this one. It is 0 while there is neither a store nor an upgrade.
    pub(super) gateways: u64,
    pub(super) rounds: usize,
    pub(super) last_round_at: Instant,
    pub(super) untold: HashSet<ClientId>,
}

/// What was taken in the last rounds.
#[derive(Default)]
pub(super) struct Fresh([TakenInRound; ROUNDS_UNTIL_HEARD]);

#[derive(Default)]
struct TakenInRound {
    round: usize,
    sum: u64,
}

/// What one other gateway last told of one client.
pub(super) struct PeerUse {
    pub(super) gateway: u64,
    pub(super) open: u64,
    /// It is the other process of an upgrade.
    pub(super) is_predecessor: bool,
    /// In the order of the bulletin: requests, then tokens.
    pub(super) totals: [u64; 2],
    pub(super) at: Instant,
}

impl LimitPeers {
    pub(super) fn note_change(&mut self, client: &ClientSpec) {
        let limits = [client.requests_per_minute, client.tokens_per_minute, client.max_concurrent];
        if self.gateways > 0 && limits != [0; 3] {
            self.untold.insert(client.id);
        }
    }

    /// The most of a limit that this gateway may take.
    pub(super) fn part_of(&self, limit: u64, now: Instant) -> u64 {
        if self.is_in_touch(now) { limit } else { (limit / self.gateways.max(1)).max(1) }
    }

    /// Whether taking `amount` beside `fresh` could pass the limit, if the others did the same.
    pub(super) fn must_hear_first(&self, fresh: u64, amount: u64, left: u64, now: Instant) -> bool {
        self.gateways > 1
            && self.is_in_touch(now)
            && fresh > 0
            && fresh.saturating_add(amount) > left.saturating_add(fresh) / self.gateways
    }

    fn is_in_touch(&self, now: Instant) -> bool {
        now - self.last_round_at < ALONE_AFTER
    }
}

impl Fresh {
    pub(super) fn add(&mut self, amount: u64, peers: &LimitPeers) {
        let TakenInRound { round, sum } = &mut self.0[peers.rounds % ROUNDS_UNTIL_HEARD];
        *sum = amount.saturating_add(if *round == peers.rounds { *sum } else { 0 });
        *round = peers.rounds;
    }

    pub(super) fn amount(&self, peers: &LimitPeers) -> u64 {
        let recent = self.0.iter().filter(|it| peers.rounds - it.round < ROUNDS_UNTIL_HEARD);
        recent.map(|it| it.sum).fold(0, u64::saturating_add)
    }
}
