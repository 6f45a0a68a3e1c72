//! Picking one bid.

use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;

use super::cost::{Auction, Bid};
use super::hashing::{self, Ring};
use super::models::Seating;
use super::{Candidate, Ms, Policy, Pool, Work};
use crate::config::Strategy;

const RETEST_AFTER: Ms = 20_000.0;
const REQUESTS_PER_RETEST: u64 = 200;
/// A session goes to its home backend unless that costs this much more.
const HOME_MARGIN: f64 = 1.03;
/// The same when other gateways take turns with this one, and only a common rule keeps a cache.
const SHARED_HOME_MARGIN: f64 = 2.5;

/// Keeps the bids of the best standing. A backup, say, comes in only once the others are full.
pub(super) fn shortlist(bids: &mut Vec<Bid>) {
    let Some(best) = bids.iter().map(|bid| bid.standing.firm()).min() else { return };
    bids.retain(|bid| bid.standing.firm() == best);
    if let Some(best) = bids.iter().filter(|bid| !bid.full).map(|bid| bid.standing).min() {
        bids.retain(|bid| bid.standing == best || (bid.full && bid.standing < best));
    }
}

pub(super) fn apply_policy(
    policy: &Policy,
    auction: &Auction<'_>,
    pool: &Pool,
    seating: &Seating,
    bid: &mut Bid,
) {
    if policy.terms.is_empty() && policy.strategy.is_none() {
        return;
    }
    let mut candidate = Candidate {
        backend: &seating.seats[bid.seat].backend.id,
        model: &pool.name,
        in_flight: bid.in_flight,
        prompt_tokens: auction.prompt_tokens,
        cached_tokens: bid.cached_tokens,
        queued_tokens: bid.queued_tokens,
        first_token_ms: bid.forecast.first_token,
        cost_ms: bid.terms.total_ms,
    };
    let finite = |value: f64| if value.is_nan() { 1e18 } else { value.clamp(-1e18, 1e18) };
    bid.terms.custom_ms = finite(policy.terms.iter().map(|term| term.cost_ms(&candidate)).sum());
    bid.terms.total_ms += bid.terms.custom_ms;
    candidate.cost_ms = bid.terms.total_ms;
    bid.score = match &policy.strategy {
        Some(strategy) => finite(strategy.score(&candidate)),
        None if auction.settings.strategy == Strategy::LeastLoaded => bid.score,
        None => bid.score + bid.terms.custom_ms,
    };
}

pub(super) struct Selection<'a> {
    pub(super) auction: &'a Auction<'a>,
    pub(super) pool: &'a Pool,
    pub(super) seating: &'a Seating,
    pub(super) bids: &'a [Bid],
    pub(super) custom: bool,
    /// A dry run changes nothing.
    pub(super) dry: bool,
}

impl<'a> Selection<'a> {
    /// The winner and the reason for it. A full winner means that waiting is best.
    pub(super) fn winner(&self, rng: &mut Rng) -> Option<(&'a Bid, &'static str)> {
        let request = self.auction.request;
        let open = || self.bids.iter().filter(|bid| !bid.full);
        if open().next().is_none() {
            return Some((cheapest(self.bids.iter(), rng)?, "all are full"));
        }
        if !self.auction.limits.admitted
            && self.has_no_cache_to_lose()
            && let Some(bid) = open().find(|bid| bid.on_trial)
        {
            return Some((bid, "trial of a backend that was out"));
        }
        match self.auction.settings.strategy {
            _ if self.custom => Some((cheapest(open(), rng)?, "lowest score")),
            Strategy::RoundRobin => Some((self.next_in_turn()?, "its turn")),
            Strategy::Sticky | Strategy::Hash | Strategy::IpHash => match self.by_key() {
                Some(bid) => Some((bid, "hash of the key")),
                None => Some((self.next_in_turn()?, "its turn")),
            },
            Strategy::Phased if request.work != Work::Opaque => self.phased(rng),
            Strategy::Phased | Strategy::LeastLoaded => {
                Some((cheapest(open(), rng)?, "fewest in flight"))
            }
            // The paper gives ties to the earliest.
            _ => Some((open().min_by(|a, b| a.score.total_cmp(&b.score))?, "lowest cost")),
        }
    }

    fn phased(&self, rng: &mut Rng) -> Option<(&'a Bid, &'static str)> {
        let best = cheapest(self.bids.iter(), rng)?;
        let since_retest = self.pool.since_retest.fetch_add(u64::from(!self.dry), Relaxed);
        if self.auction.limits.admitted {
            return Some((best, "lowest cost"));
        }
        let shared = self.shares_conversations();
        if !self.has_no_cache_to_lose() {
            return Some(if shared { self.first_home(best) } else { (best, "lowest cost") });
        }
        let open = || self.bids.iter().filter(|bid| !bid.full && !bid.crowded);
        let unheard = |bid: &&Bid| {
            bid.seat != best.seat
                && bid.unheard_for.is_finite()
                && (bid.retest
                    || (since_retest >= REQUESTS_PER_RETEST && bid.unheard_for > RETEST_AFTER))
        };
        if let Some(bid) =
            open().filter(unheard).max_by(|a, b| a.unheard_for.total_cmp(&b.unheard_for))
        {
            if !self.dry {
                self.pool.since_retest.store(0, Relaxed);
            }
            return Some((bid, RETEST));
        }
        if shared {
            return Some(self.first_home(best));
        }
        let request = self.auction.request;
        let home = self.bids.iter().max_by_key(|bid| self.home_rank(bid))?;
        // A conversation that began through another gateway is probably cached at its home.
        let probably_saved =
            if request.prompt.mid_conversation { home.terms.first_token_ms } else { 0.0 };
        if request.session != 0
            && !home.full
            && home.score - probably_saved <= best.score * HOME_MARGIN
        {
            return Some(at_home(home, best));
        }
        Some((best, "lowest cost"))
    }

    /// Whether conversations come to this gateway midway, while the engines run others' requests.
    fn shares_conversations(&self) -> bool {
        let request = self.auction.request;
        let mut strangers = self.pool.strangers.lock();
        if request.prompt.mid_conversation && !self.dry {
            strangers.add(f64::from(self.has_no_cache_to_lose()), 64);
        }
        let others: f64 = self.bids.iter().map(|bid| bid.others).sum();
        let ours: usize = self.bids.iter().map(|bid| bid.in_flight).sum();
        request.session != 0 && strangers.value > 0.03 && others > 0.1 * ours as f64
    }

    /// Of the backends that cost little more than the best, the one that every gateway prefers.
    fn first_home(&self, best: &'a Bid) -> (&'a Bid, &'static str) {
        let near = |bid: &&Bid| !bid.full && bid.score <= best.score * SHARED_HOME_MARGIN;
        let home = self.bids.iter().filter(near).max_by_key(|bid| self.home_rank(bid));
        at_home(home.unwrap_or(best), best)
    }

    fn home_rank(&self, bid: &Bid) -> u64 {
        let address = self.seating.seats[bid.seat].backend.address_hash;
        hashing::rendezvous_rank(self.auction.request.session, address)
    }

    fn has_no_cache_to_lose(&self) -> bool {
        let Auction { matches, sizes, request, shared_tokens, prompt_tokens, .. } = self.auction;
        let own = sizes.tokens_before(&request.prompt.blocks, matches.longest) - shared_tokens;
        own < 16.0 || own < 0.1 * prompt_tokens
    }

    /// nginx's smooth weighted round robin.
    fn next_in_turn(&self) -> Option<&'a Bid> {
        let mut turns = self.seating.turns.lock();
        let open = || self.bids.iter().filter(|bid| !bid.full);
        let winner = open().min_by_key(|bid| -(turns[bid.seat] + i64::from(bid.weight)))?;
        if !self.dry {
            for bid in open() {
                turns[bid.seat] += i64::from(bid.weight);
                turns[winner.seat] -= i64::from(bid.weight);
            }
        }
        Some(winner)
    }

    fn by_key(&self) -> Option<&'a Bid> {
        let (request, seats) = (self.auction.request, &self.seating.seats);
        let session = request.session.to_le_bytes();
        let key = request.hash_key.as_deref().unwrap_or(&session);
        if key.is_empty() {
            return None;
        }
        let bid_of = |seat: usize| self.bids.iter().find(|bid| bid.seat == seat && !bid.full);
        let usable = |seat| bid_of(seat).is_some();
        let weights = || Vec::from_iter(seats.iter().map(|seat| seat.backend.member().spec.weight));
        bid_of(match self.auction.settings.strategy {
            Strategy::Hash => hashing::plain(key, &weights(), usable),
            Strategy::IpHash => hashing::ip(key, &weights(), usable),
            _ => self.seating.ring.get_or_init(|| Ring::new(seats)).find(key, usable),
        }?)
    }
}

pub(super) const RETEST: &str = "re-test of an unheard backend";

fn at_home<'a>(home: &'a Bid, best: &Bid) -> (&'a Bid, &'static str) {
    (home, if home.seat == best.seat { "lowest cost" } else { "the session's home" })
}

fn cheapest<'a>(bids: impl Iterator<Item = &'a Bid>, rng: &mut Rng) -> Option<&'a Bid> {
    let (mut best, mut ties): (Option<&Bid>, u32) = (None, 0);
    for bid in bids {
        match best {
            Some(best) if bid.score > best.score => continue,
            Some(best) if bid.score == best.score => ties += 1,
            _ => ties = 1,
        }
        if rng.u32(..ties) == 0 {
            best = Some(bid);
        }
    }
    best
}
