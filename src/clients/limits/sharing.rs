//! What gateways tell each other of their clients' use.
//!
//! Each tells its running totals, so a lost message costs nothing.

use serde::{Deserialize, Serialize};

use super::account::RateUse;
use super::peers::PeerUse;
use super::{LimitBooks, Limits};
use crate::config::ClientId;
use crate::model::{Instant, Millis};

/// What a gateway that is gone has told is kept this long, in case it comes back.
const PEER_KEPT: Millis = Millis::seconds(120.0);

/// Other gateways tell of people too, whom this one cannot know from its settings.
const MOST_HEARD_OF: usize = 200_000;

/// A part of the bulletin.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct ClientUse {
    client: u64,
    open: u32,
    /// Of requests and of tokens: all that the process has counted, and that of the last minute.
    used: [(u64, u64); 2],
}

impl Limits {
    /// A round with the store has ended, and there are so many gateways. Zero ends the sharing.
    pub(crate) fn note_round(&self, gateways: usize, now: Instant) {
        let LimitBooks { peers, waiting, .. } = &mut *self.0.lock();
        (peers.gateways, peers.last_round_at) = (gateways as u64, now);
        peers.rounds += 1;
        waiting.values().for_each(|waiters| waiters.wake());
    }

    /// Has all that is in use told again, for a gateway that may have missed it.
    pub(crate) fn tell_again(&self, now: Instant) {
        let LimitBooks { accounts, peers, .. } = &mut *self.0.lock();
        let in_use = accounts.iter().filter(|(_, it)| {
            it.open > 0 || it.requests.own.used(now) > 0 || it.tokens.own.used(now) > 0
        });
        peers.untold.extend(in_use.map(|(&id, _)| id));
    }

    pub(crate) fn take_untold(&self, most: usize, now: Instant) -> Vec<ClientUse> {
        let LimitBooks { accounts, peers, .. } = &mut *self.0.lock();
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
        peers.untold.extract_if(|_| true).take(most).filter_map(of).collect()
    }

    /// `is_predecessor` says that its use so far was handed over already.
    pub(crate) fn hear(&self, gateway: u64, told: &ClientUse, is_predecessor: bool, now: Instant) {
        let LimitBooks { accounts, waiting, .. } = &mut *self.0.lock();
        waiting.get(&told.client()).inspect(|waiters| waiters.wake());
        if accounts.len() >= MOST_HEARD_OF && !accounts.contains_key(&told.client()) {
            return;
        }
        let account = accounts.entry(told.client()).or_default();
        let before = account.peer_uses.extract_if(.., |peer| peer.gateway == gateway).next();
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
        account.peer_uses.retain(|peer| peer.open > 0 || now - peer.at < PEER_KEPT);
        let totals = told.used.map(|(total, _)| total);
        let open = told.open.into();
        account.peer_uses.push(PeerUse { gateway, open, is_predecessor, totals, at: now });
    }

    /// Its requests are over. What they used leaves the count by itself.
    pub(crate) fn forget_gateway(&self, gateway: u64) {
        for account in self.0.lock().accounts.values_mut() {
            let its = account.peer_uses.iter_mut().filter(|peer| peer.gateway == gateway);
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
    use crate::config::ClientSpec;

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
