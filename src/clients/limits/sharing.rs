//! One limit across several gateways.
//!
//! Each tells its running totals, so a lost message costs nothing. Until the others can have heard,
//! a gateway takes only its part of what is left. Without the store it takes its part of the limit.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::account::RateUse;
use super::{LimitBooks, Limits};
use crate::config::{ClientId, ClientSpec};
use crate::model::{Instant, Millis};

/// After this many rounds with the store, the others have heard this gateway and it has heard them.
const ROUNDS_UNTIL_HEARD: usize = 4;
/// With no round for this long, the gateway is alone.
const ALONE_AFTER: Millis = Millis(300.0);
/// What a gateway that is gone has told is kept this long, in case it comes back.
const PEER_KEPT: Millis = Millis::seconds(120.0);

/// Other gateways tell of people too, whom this one cannot know from its settings.
const MOST_HEARD_OF: usize = 200_000;

/// The gateways that share the limits.
#[derive(Default)]
pub(super) struct LimitPeers {
    /// With this one. It is 0 while there is neither a store nor an upgrade.
    gateways: u64,
    rounds: usize,
    last_round_at: Instant,
    untold: HashSet<ClientId>,
}

/// What was taken in the last rounds.
#[derive(Default)]
pub(super) struct Fresh([(usize, u64); ROUNDS_UNTIL_HEARD]);

/// What one other gateway last told of one client.
pub(super) struct PeerUse {
    gateway: u64,
    pub(super) open: u64,
    /// It is the other process of an upgrade.
    pub(super) is_predecessor: bool,
    totals: [u64; 2],
    at: Instant,
}

/// A part of the bulletin.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct ClientUse {
    client: u64,
    open: u32,
    /// Of requests and of tokens: all that the process has counted, and that of the last minute.
    used: [(u64, u64); 2],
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
    pub(super) fn add(&mut self, amount: u64, company: &LimitPeers) {
        let (round, sum) = &mut self.0[company.rounds % ROUNDS_UNTIL_HEARD];
        *sum = amount.saturating_add(if *round == company.rounds { *sum } else { 0 });
        *round = company.rounds;
    }

    pub(super) fn amount(&self, company: &LimitPeers) -> u64 {
        let recent = self.0.iter().filter(|(round, _)| company.rounds - round < ROUNDS_UNTIL_HEARD);
        recent.map(|(_, sum)| *sum).fold(0, u64::saturating_add)
    }
}

impl Limits {
    /// A round with the store has ended, and there are so many gateways. Zero ends the sharing.
    pub(crate) fn note_round(&self, gateways: usize, now: Instant) {
        let LimitBooks { company, waiting, .. } = &mut *self.0.lock();
        (company.gateways, company.last_round_at) = (gateways as u64, now);
        company.rounds += 1;
        waiting.values().for_each(|waiters| waiters.wake());
    }

    /// Has all that is in use told again, for a gateway that may have missed it.
    pub(crate) fn tell_again(&self, now: Instant) {
        let LimitBooks { accounts, company, .. } = &mut *self.0.lock();
        let in_use = accounts.iter().filter(|(_, it)| {
            it.open > 0 || it.requests.own.used(now) > 0 || it.tokens.own.used(now) > 0
        });
        company.untold.extend(in_use.map(|(&id, _)| id));
    }

    pub(crate) fn take_untold(&self, most: usize, now: Instant) -> Vec<ClientUse> {
        let LimitBooks { accounts, company, .. } = &mut *self.0.lock();
        // What a predecessor handed over, it has told itself.
        let told = |rate: &RateUse| (rate.total, rate.taken(now).min(rate.total));
        let of = |id: ClientId| {
            let it = accounts.get(&id)?;
            Some(ClientUse {
                client: id.0,
                open: it.open as u32,
                used: [told(&it.requests), told(&it.tokens)],
            })
        };
        company.untold.extract_if(|_| true).take(most).filter_map(of).collect()
    }

    /// `is_predecessor` says that its use so far was handed over already.
    pub(crate) fn hear(&self, gateway: u64, told: &ClientUse, is_predecessor: bool, now: Instant) {
        let LimitBooks { accounts, waiting, .. } = &mut *self.0.lock();
        waiting.get(&told.client()).inspect(|waiters| waiters.wake());
        if accounts.len() >= MOST_HEARD_OF && !accounts.contains_key(&told.client()) {
            return;
        }
        let account = accounts.entry(told.client()).or_default();
        let before = account.peers.extract_if(.., |peer| peer.gateway == gateway).next();
        for (at, rate) in [&mut account.requests, &mut account.tokens].into_iter().enumerate() {
            let (total, recent) = told.used[at];
            let known =
                before.as_ref().map_or(if is_predecessor { total } else { 0 }, |it| it.totals[at]);
            match total.checked_sub(known) {
                Some(0) => {}
                Some(more) => _ = rate.elsewhere.add(more.min(recent), now),
                // It has forgotten an idle person, and counts from zero.
                None if total == recent && total > 0 && rate.elsewhere.used(now) == 0 => {
                    _ = rate.elsewhere.add(total, now)
                }
                None => rate.elsewhere.give_back_latest(known - total),
            }
        }
        account.peers.retain(|peer| peer.open > 0 || now - peer.at < PEER_KEPT);
        let totals = told.used.map(|(total, _)| total);
        let open = told.open.into();
        account.peers.push(PeerUse { gateway, open, is_predecessor, totals, at: now });
    }

    /// Its requests are over. What they used leaves the count by itself.
    pub(crate) fn forget_gateway(&self, gateway: u64) {
        for account in self.0.lock().accounts.values_mut() {
            let its = account.peers.iter_mut().filter(|peer| peer.gateway == gateway);
            its.for_each(|peer| peer.open = 0);
        }
    }
}

impl ClientUse {
    pub(crate) fn client(&self) -> ClientId {
        ClientId(self.client)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    /// Requests that three gateways let in within 10 s, of so many that each is offered in a round.
    fn admitted(offered: [usize; 3], has_store: bool) -> usize {
        let client = Arc::new(ClientSpec { requests_per_minute: 60, ..ClientSpec::new("a") });
        let (gateways, mut admitted): ([Arc<Limits>; 3], _) = (Default::default(), 0);
        gateways.iter().for_each(|limits| limits.note_round(3, Instant::START));
        let mut on_their_way: Vec<(usize, ClientUse)> = Vec::new();
        for round in 20..520 {
            let (now, arrived) = (
                Instant::START + Millis(20.0 * f64::from(round)),
                std::mem::take(&mut on_their_way),
            );
            for (id, limits) in gateways.iter().enumerate() {
                if has_store {
                    on_their_way.extend(limits.take_untold(9, now).into_iter().map(|it| (id, it)));
                    let others = arrived.iter().filter(|(from, _)| *from != id);
                    others.for_each(|(from, told)| limits.hear(*from as u64, told, false, now));
                    limits.note_round(3, now);
                }
                admitted += (0..offered[id]).filter(|_| limits.admit(&client, now).is_ok()).count();
            }
        }
        admitted
    }

    #[test]
    fn a_place_that_the_old_process_has_is_waited_for_until_it_would_be_forgotten() {
        let client = Arc::new(ClientSpec { max_concurrent: 1, ..ClientSpec::new("a") });
        let (limits, now) = (Arc::<Limits>::default(), Instant::START);
        let told = |open| ClientUse { client: client.id.0, open, ..ClientUse::default() };
        limits.note_round(1, now);
        limits.hear(7, &told(1), true, now);
        assert!(limits.admit(&client, now).is_err_and(|it| it.patience >= Millis::seconds(3.0)));
        limits.hear(7, &told(0), true, now);
        assert!(limits.admit(&client, now).is_ok());
    }

    #[test]
    fn a_limit_does_not_multiply_by_the_gateways_with_the_store_or_without() {
        for offered in [[1, 1, 1], [100, 100, 100], [100, 0, 0], [100, 1, 0]] {
            assert!((60..=62).contains(&admitted(offered, true)), "{offered:?}");
        }
        assert_eq!([admitted([100; 3], false), admitted([100, 0, 0], false)], [60, 20]);
    }
}
