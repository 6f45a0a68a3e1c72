//! nginx's methods. None chooses by cost, but reports still show what `phased` would charge.

use fastrand::Rng;

use super::{Ranking, Reason, Selection, hashing, lowest, phased, requests_per_weight, with_room};
use crate::routing::fleet::replicas::Replicas;
use crate::routing::fleet::rotation::{Ring, Rotation};
use crate::routing::pricing::estimate::Estimate;
use crate::routing::pricing::input::PricingInput;
use crate::routing::pricing::price::Price;

/// Smooth weighted round robin.
pub(super) struct RoundRobin;

/// `least_conn`.
pub(super) struct LeastLoaded;

/// A hash of the request's key. Without a key, or a usable backend for it, round robin.
pub(super) enum Hashed {
    Consistent,
    Plain,
    ByAddress,
}

impl Rotation {
    /// Chooses among the replicas at `open`, and remembers that.
    pub(super) fn take_turn(
        &self,
        replicas: &Replicas,
        open: impl Iterator<Item = usize> + Clone,
    ) -> Option<usize> {
        let mut credit = self.credit.lock();
        let next = next_in_turn(&credit, replicas, open.clone())?;
        pass_turn(&mut credit, replicas, open, next);
        Some(next)
    }
}

fn next_in_turn(
    credit: &[i64],
    replicas: &Replicas,
    open: impl Iterator<Item = usize>,
) -> Option<usize> {
    open.min_by_key(|&index| -(credit.get(index).unwrap_or(&0) + weight(replicas, index)))
}

fn pass_turn(
    credit: &mut Vec<i64>,
    replicas: &Replicas,
    open: impl Iterator<Item = usize>,
    chosen: usize,
) {
    credit.resize(replicas.all.len(), 0);
    for index in open {
        credit[index] += weight(replicas, index);
        credit[chosen] -= weight(replicas, index);
    }
}

impl Ranking for RoundRobin {
    fn price(&self, input: &PricingInput<'_>, estimate: &Estimate<'_>) -> Price {
        for_reports(input, estimate)
    }

    fn choose(
        &self,
        input: &PricingInput<'_>,
        options: &[Estimate<'_>],
        _: &mut Rng,
    ) -> Option<Selection> {
        let credit = input.replicas.rotation.credit.lock();
        let next =
            next_in_turn(&credit, input.replicas, with_room(options).map(|(_, it)| it.index))?;
        Some(Reason::ItsTurn.of(options.iter().position(|it| it.index == next)?))
    }

    fn chosen(&self, input: &PricingInput<'_>, options: &[Estimate<'_>], choice: Selection) {
        let (replicas, open) = (input.replicas, with_room(options).map(|(_, it)| it.index));
        pass_turn(
            &mut replicas.rotation.credit.lock(),
            replicas,
            open,
            options[choice.option].index,
        );
    }
}

impl Ranking for LeastLoaded {
    fn price(&self, input: &PricingInput<'_>, estimate: &Estimate<'_>) -> Price {
        let score = requests_per_weight(estimate);
        Price { score, counts_requests: true, ..for_reports(input, estimate) }
    }

    fn choose(
        &self,
        _: &PricingInput<'_>,
        options: &[Estimate<'_>],
        rng: &mut Rng,
    ) -> Option<Selection> {
        Some(Reason::FewestInFlight.of(lowest(with_room(options), rng)?))
    }
}

impl Ranking for Hashed {
    fn price(&self, input: &PricingInput<'_>, estimate: &Estimate<'_>) -> Price {
        for_reports(input, estimate)
    }

    fn choose(
        &self,
        input: &PricingInput<'_>,
        options: &[Estimate<'_>],
        rng: &mut Rng,
    ) -> Option<Selection> {
        self.by_key(input, options).or_else(|| RoundRobin.choose(input, options, rng))
    }

    fn chosen(&self, input: &PricingInput<'_>, options: &[Estimate<'_>], choice: Selection) {
        if choice.reason == Reason::ItsTurn {
            RoundRobin.chosen(input, options, choice);
        }
    }
}

impl Hashed {
    fn by_key(&self, input: &PricingInput<'_>, options: &[Estimate<'_>]) -> Option<Selection> {
        let (request, replicas) = (input.request, input.replicas);
        let session = request.session.to_le_bytes();
        let key = request.hash_key.as_deref().unwrap_or(&session);
        // A key waits while its backend is short of memory, which may still have its context on the host.
        let has_place = |it: &Estimate<'_>| {
            let load = &it.snapshot.load;
            !it.full
                || !(load.at_max_conns || load.slots.is_some_and(|slots| slots.are_exhausted()))
        };
        let option_of = |index: usize| {
            options.iter().enumerate().find(|(_, it)| it.index == index && has_place(it))
        };
        let index = self.find(replicas, key, |index| option_of(index).is_some());
        Some(Reason::HashOfKey.of(option_of(index?)?.0))
    }

    /// The index of the replica for a key.
    pub(super) fn find(
        &self,
        replicas: &Replicas,
        key: &[u8],
        usable: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        let weights = || Vec::from_iter(replicas.all.iter().map(|it| it.role.weight));
        let ring = || replicas.rotation.ring.get_or_init(|| Ring::new(&replicas.all));
        match self {
            _ if key.is_empty() => None,
            Self::Consistent => ring().find(key, usable),
            Self::Plain => hashing::plain(key, &weights(), usable),
            Self::ByAddress => hashing::ip(key, &weights(), usable),
        }
    }
}

fn for_reports(input: &PricingInput<'_>, estimate: &Estimate<'_>) -> Price {
    let terms = phased::terms(input, estimate);
    Price {
        terms,
        score: terms.total_ms.0,
        predicted: estimate.forecast.total(),
        ..Price::default()
    }
}

fn weight(replicas: &Replicas, index: usize) -> i64 {
    replicas.all[index].role.weight.max(1).into()
}
