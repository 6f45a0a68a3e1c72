//! One decision: collect the bids, apply admission, pick a winner and record it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;

use super::admission::{self, Allowance, Gate};
use super::cost::{Auction, Bid, UNSUPPORTED};
use super::ledger::{Decision, Offer, count};
use super::models::Seating;
use super::select::{Selection, apply_policy, shortlist};
use super::{Flight, Limits, Ms, Pool, Request, Router, Ticket, Work, sample};
use crate::config::{AdmissionMode, Settings, Strategy};

const RUNNERS_UP: usize = 3;

pub(crate) enum Routed {
    Go(Box<Flight>),
    Queued(Ticket),
    Refused(Refusal),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Refusal {
    NoBackend,
    /// No engine that has the model serves this route.
    Unsupported,
    Shed {
        predicted: Ms,
        retry_after: Ms,
    },
    QueueFull {
        predicted: Ms,
    },
    QueueTimeout {
        waited: Ms,
    },
}

pub(super) struct Attempt<'a> {
    pub(super) request: &'a Arc<Request>,
    pub(super) pool: &'a Arc<Pool>,
    pub(super) limits: &'a Limits,
    /// Requests before it in the queue.
    pub(super) ahead: usize,
    /// `None` until it has joined the queue.
    pub(super) waited: Option<Ms>,
    pub(super) may_launch: bool,
}

pub(super) struct Waiting {
    pub(super) all_full: bool,
    predicted: Ms,
}

impl Router {
    pub(crate) fn route(
        &self,
        request: &Arc<Request>,
        pool: &Arc<Pool>,
        limits: &Limits,
        now: Ms,
        rng: &mut Rng,
    ) -> Routed {
        let waiters = self.queue.depth_of(pool);
        let ahead = if limits.admitted { 0 } else { waiters };
        // A newcomer must not take the place that a waiter is about to be given.
        let attempt =
            Attempt { request, pool, limits, ahead, waited: None, may_launch: waiters == 0 };
        let waiting = match self.decide(&attempt, now, rng) {
            Ok(Ok(flight)) => return Routed::Go(Box::new(flight)),
            Ok(Err(waiting)) => waiting,
            Err(refusal) => return Routed::Refused(refusal),
        };
        let Some(ticket) = self.queue.join(&attempt, self.settings.load().queue_size, now) else {
            count(&self.ledger.counters.rejected_queue);
            return Routed::Refused(Refusal::QueueFull { predicted: waiting.predicted });
        };
        self.pump(now, rng);
        match ticket.take() {
            Some(Ok(flight)) => Routed::Go(Box::new(flight)),
            Some(Err(refusal)) => Routed::Refused(refusal),
            None => Routed::Queued(ticket),
        }
    }

    pub(super) fn auction<'a>(
        &self,
        attempt: &Attempt<'a>,
        seating: &Seating,
        settings: &'a Settings,
        now: Ms,
    ) -> Auction<'a> {
        let (request, pool) = (&**attempt.request, attempt.pool);
        let slots =
            seating.seats.iter().map(|seat| seat.backend.cache.slot() + 1).max().unwrap_or(0);
        let mut oldest = vec![u64::MAX; slots];
        seating
            .seats
            .iter()
            .for_each(|seat| oldest[seat.backend.cache.slot()] = seat.backend.cache.oldest());
        let matches = self.index.lookup(&request.prompt.blocks, pool.salt, &oldest);
        let sizes = *pool.sizes.lock();
        Auction {
            request,
            limits: attempt.limits,
            settings,
            prompt_tokens: sizes.prompt_tokens(request.prompt.bytes as f64),
            shared_tokens: sizes.tokens_before(&request.prompt.blocks, matches.shared),
            output_tokens: sizes.expected_output(request),
            sizes,
            matches,
            opening_owner: uses_openings(settings, request)
                .then(|| self.openings.lock().peek(&(request.prompt.opening ^ pool.salt)).copied())
                .flatten(),
            queued_ahead: attempt.ahead as f64 / seating.seats.len().max(1) as f64,
            now,
        }
    }

    pub(super) fn decide(
        &self,
        attempt: &Attempt<'_>,
        now: Ms,
        rng: &mut Rng,
    ) -> Result<Result<Flight, Waiting>, Refusal> {
        let (settings, seating) = (self.settings(), attempt.pool.seating.load());
        let auction = self.auction(attempt, &seating, &settings, now);
        let (mut bids, unsupported) =
            self.sampled_bids(attempt, &auction, &seating, rng).map_or_else(
                || self.bids(attempt, &auction, &seating, 0..seating.seats.len()),
                |bids| (bids, 0),
            );
        // Another waiter may be free to use a backend that this one is not.
        let all_full = bids.len() == seating.seats.len() && bids.iter().all(|bid| bid.full);
        shortlist(&mut bids);
        if bids.is_empty() {
            if unsupported > 0 && unsupported == seating.seats.len() {
                return Err(Refusal::Unsupported);
            }
            if !attempt.limits.admitted {
                count(&self.ledger.counters.rejected_no_worker);
            }
            return Err(Refusal::NoBackend);
        }
        self.admit(attempt, &settings, &mut bids, now)?;
        let predicted = bids.iter().map(|bid| bid.forecast.first_token).fold(Ms::INFINITY, Ms::min);
        let waiting = Waiting { all_full, predicted };
        if !attempt.may_launch {
            return Ok(Err(waiting));
        }
        let custom = self.policy.strategy.is_some();
        let selection = Selection {
            auction: &auction,
            pool: attempt.pool,
            seating: &seating,
            bids: &bids,
            custom,
            dry: false,
        };
        let Some((bid, reason)) = selection.winner(rng).filter(|(bid, _)| !bid.full) else {
            return Ok(Err(waiting));
        };
        let handles = (attempt.request, attempt.pool, &settings);
        let Some(mut flight) =
            Flight::launch(&auction, handles, &seating.seats[bid.seat], (bid, reason))
        else {
            return Ok(Err(waiting));
        };
        flight.queued = attempt.waited.unwrap_or(0.0);
        if attempt.request.work != Work::Opaque {
            self.record_dispatch(attempt, &selection, (bid, reason), &flight);
        }
        Ok(Ok(flight))
    }

    /// Also counts the backends that do not serve the route.
    fn bids(
        &self,
        attempt: &Attempt<'_>,
        auction: &Auction<'_>,
        seating: &Seating,
        seats: impl ExactSizeIterator<Item = usize>,
    ) -> (Vec<Bid>, usize) {
        let (mut bids, mut unsupported) = (Vec::with_capacity(seats.len()), 0);
        for index in seats {
            match auction.bid(index, &seating.seats[index]) {
                Ok(mut bid) => {
                    apply_policy(&self.policy, auction, attempt.pool, seating, &mut bid);
                    bids.push(bid);
                }
                Err(reason) => unsupported += usize::from(reason == UNSUPPORTED),
            }
        }
        (bids, unsupported)
    }

    /// Bids from part of a large fleet, if one of them can take the request at once.
    fn sampled_bids(
        &self,
        attempt: &Attempt<'_>,
        auction: &Auction<'_>,
        seating: &Seating,
        rng: &mut Rng,
    ) -> Option<Vec<Bid>> {
        let settings = auction.settings;
        // A custom ranking may want one backend in particular.
        if settings.strategy != Strategy::Phased
            || self.policy.strategy.is_some()
            || !self.policy.terms.is_empty()
        {
            return None;
        }
        let seats = sample::draw(auction, &seating.seats, rng)?;
        let (bids, _) = self.bids(attempt, auction, seating, seats.into_iter());
        let allowance = Allowance::of(attempt.request, attempt.pool, settings);
        let gate = allowance.budget.filter(|_| allowance.enforced).map(|budget| {
            Gate::new(&attempt.pool.window.lock(), attempt.request, budget, settings, auction.now)
        });
        let would_do = |bid: &Bid| {
            bid.standing.reason().is_none()
                && !bid.full
                && !bid.crowded
                && gate
                    .as_ref()
                    .is_none_or(|gate| gate.excess(admission::mode(settings), bid).is_none())
        };
        bids.iter().any(would_do).then_some(bids)
    }

    /// Refuses the request, or keeps the bids that meet its budget.
    fn admit(
        &self,
        attempt: &Attempt<'_>,
        settings: &Settings,
        bids: &mut Vec<Bid>,
        now: Ms,
    ) -> Result<(), Refusal> {
        let allowance = Allowance::of(attempt.request, attempt.pool, settings);
        let Some(budget) = allowance.budget.filter(|_| !attempt.limits.admitted) else {
            return Ok(());
        };
        let mode = admission::mode(settings);
        // A waiter is judged again on what is left of its budget, but counted once.
        if attempt.waited.is_some() && !(allowance.enforced && mode == AdmissionMode::Empirical) {
            return Ok(());
        }
        let left = (budget - attempt.waited.unwrap_or(0.0)).max(1.0);
        let gate = Gate::new(&attempt.pool.window.lock(), attempt.request, left, settings, now);
        let least_excess = |mode| {
            bids.iter()
                .try_fold(Ms::INFINITY, |least, bid| Some(gate.excess(mode, bid)?.min(least)))
        };
        let (excess, counters) = (least_excess(mode), &self.ledger.counters);
        if attempt.waited.is_none() {
            let absolute = least_excess(AdmissionMode::Absolute).is_some();
            count(if absolute {
                &counters.would_reject_absolute
            } else {
                &counters.would_admit_absolute
            });
            if absolute != (excess.is_some() && allowance.enforced) {
                count(&counters.absolute_vs_active_disagree);
            }
        }
        match excess {
            Some(retry_after) if allowance.enforced => {
                self.ledger.count_shed();
                attempt.pool.window.lock().shed_at = Some(now);
                let predicted =
                    bids.iter().map(|bid| gate.predicted(bid)).fold(Ms::INFINITY, Ms::min);
                return Err(Refusal::Shed { predicted, retry_after });
            }
            Some(_) => count(&counters.rejected_slo_suppressed),
            None if allowance.enforced => bids.retain(|bid| gate.excess(mode, bid).is_none()),
            None => {}
        }
        Ok(())
    }

    fn record_dispatch(
        &self,
        attempt: &Attempt<'_>,
        selection: &Selection<'_>,
        (bid, reason): (&Bid, &'static str),
        flight: &Flight,
    ) {
        let Selection { auction, pool, seating, bids, .. } = *selection;
        let (request, settings, cache) =
            (auction.request, auction.settings, &flight.seat.backend.cache);
        let gained = auction.prompt_tokens - bid.cached_tokens + auction.output_tokens;
        self.index.record(
            &request.prompt.blocks,
            pool.salt,
            &auction.matches,
            cache,
            gained as u64,
        );
        if uses_openings(settings, request) {
            let mut openings = self.openings.lock();
            let was_full = openings.len() == openings.capacity();
            let is_new =
                openings.insert(request.prompt.opening ^ pool.salt, cache.slot()).is_none();
            self.opening_evictions.fetch_add(u64::from(was_full && is_new), Relaxed);
        }
        let counters = &self.ledger.counters;
        counters.admitted.fetch_add(u64::from(!attempt.limits.admitted), Relaxed);
        counters.affinity_hits.fetch_add(u64::from(flight.affinity_hit), Relaxed);
        count(&counters.affinity_decisions);
        let mut others: Vec<&Bid> = bids.iter().filter(|other| other.seat != bid.seat).collect();
        if others.len() > RUNNERS_UP {
            others.select_nth_unstable_by(RUNNERS_UP, |a, b| a.score.total_cmp(&b.score));
            others.truncate(RUNNERS_UP);
        }
        others.sort_by(|a, b| a.score.total_cmp(&b.score));
        let decision = Decision {
            at: auction.now,
            request_id: request.id.clone(),
            model: pool.name.clone(),
            strategy: if selection.custom { "custom" } else { settings.strategy.name() },
            reason,
            tokens: (auction.prompt_tokens + auction.output_tokens) as u64,
            affinity_hit: flight.affinity_hit,
            winner: offer(seating, bid),
            runners_up: others.into_iter().map(|bid| offer(seating, bid)).collect(),
        };
        self.ledger.record_decision(decision, settings);
    }
}

fn uses_openings(settings: &Settings, request: &Request) -> bool {
    matches!(settings.strategy, Strategy::Nlms | Strategy::Rls | Strategy::Static)
        && request.work != Work::Opaque
}

pub(super) fn offer(seating: &Seating, bid: &Bid) -> Offer {
    Offer {
        worker_id: seating.seats[bid.seat].backend.id.clone(),
        pending: bid.in_flight,
        cached_tokens: bid.cached_tokens as u64,
        predicted_first_token_ms: bid.forecast.first_token,
        predicted_total_ms: bid.forecast.total(),
        terms: bid.terms,
    }
}
