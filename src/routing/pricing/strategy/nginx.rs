//! nginx's methods. None chooses by cost, but reports still show what `phased` would charge.

use fastrand::Rng;
use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use super::hashing::{self, Ring};
use super::{Price, Ranking, Reason, Selection, lowest, phased, requests_per_weight, with_room};
use crate::routing::pricing::estimate::{Estimate, Question};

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

/// What these methods remember about one list of replicas.
#[derive(Default)]
pub(crate) struct Rotation {
    /// Round robin's running scores, by replica.
    credit: Mutex<Vec<i64>>,
    ring: OnceCell<Ring>,
}

impl Rotation {
    /// For the same backends, whose weights may have changed.
    pub(crate) fn carried_on(&self) -> Self {
        Self { credit: Mutex::new(self.credit.lock().clone()), ring: OnceCell::new() }
    }
}

impl Ranking for RoundRobin {
    fn price(&self, question: &Question<'_>, estimate: &Estimate<'_>) -> Price {
        for_reports(question, estimate)
    }

    fn choose(
        &self,
        question: &Question<'_>,
        options: &[Estimate<'_>],
        _: &mut Rng,
    ) -> Option<Selection> {
        let credit = question.replicas.rotation.credit.lock();
        let owed = |option: &Estimate<'_>| credit.get(option.index).unwrap_or(&0) + weight(option);
        let (next, _) = with_room(options).min_by_key(|(_, option)| -owed(option))?;
        Some(Reason::ItsTurn.of(next))
    }

    fn chosen(&self, question: &Question<'_>, options: &[Estimate<'_>], choice: Selection) {
        let mut credit = question.replicas.rotation.credit.lock();
        credit.resize(question.replicas.all.len(), 0);
        for (_, option) in with_room(options) {
            credit[option.index] += weight(option);
            credit[options[choice.option].index] -= weight(option);
        }
    }
}

impl Ranking for LeastLoaded {
    fn price(&self, question: &Question<'_>, estimate: &Estimate<'_>) -> Price {
        let score = requests_per_weight(estimate);
        Price { score, counts_requests: true, ..for_reports(question, estimate) }
    }

    fn choose(
        &self,
        _: &Question<'_>,
        options: &[Estimate<'_>],
        rng: &mut Rng,
    ) -> Option<Selection> {
        Some(Reason::FewestInFlight.of(lowest(with_room(options), rng)?))
    }
}

impl Ranking for Hashed {
    fn price(&self, question: &Question<'_>, estimate: &Estimate<'_>) -> Price {
        for_reports(question, estimate)
    }

    fn choose(
        &self,
        question: &Question<'_>,
        options: &[Estimate<'_>],
        rng: &mut Rng,
    ) -> Option<Selection> {
        self.by_key(question, options).or_else(|| RoundRobin.choose(question, options, rng))
    }

    fn chosen(&self, question: &Question<'_>, options: &[Estimate<'_>], choice: Selection) {
        if choice.reason == Reason::ItsTurn {
            RoundRobin.chosen(question, options, choice);
        }
    }
}

impl Hashed {
    fn by_key(&self, question: &Question<'_>, options: &[Estimate<'_>]) -> Option<Selection> {
        let (request, replicas) = (question.request, question.replicas);
        let session = request.session.to_le_bytes();
        let key = request.hash_key.as_deref().unwrap_or(&session);
        if key.is_empty() {
            return None;
        }
        // A key waits while its backend is short of memory, which may still have its context on the host.
        let has_place = |it: &Estimate<'_>| {
            let load = &it.snapshot.load;
            !it.full
                || !(load.at_max_conns || load.slots.is_some_and(|slots| slots.are_exhausted()))
        };
        let option_of = |index: usize| {
            options.iter().enumerate().find(|(_, it)| it.index == index && has_place(it))
        };
        let usable = |index| option_of(index).is_some();
        let weights =
            || Vec::from_iter(replicas.all.iter().map(|r| r.backend.member().spec.weight));
        let ring = || replicas.rotation.ring.get_or_init(|| Ring::new(&replicas.all));
        let index = match self {
            Self::Consistent => ring().find(key, usable),
            Self::Plain => hashing::plain(key, &weights(), usable),
            Self::ByAddress => hashing::ip(key, &weights(), usable),
        };
        Some(Reason::HashOfKey.of(option_of(index?)?.0))
    }
}

fn for_reports(question: &Question<'_>, estimate: &Estimate<'_>) -> Price {
    let terms = phased::terms(question, estimate);
    Price {
        terms,
        score: terms.total_ms.0,
        predicted: estimate.forecast.total(),
        ..Price::default()
    }
}

fn weight(option: &Estimate<'_>) -> i64 {
    option.snapshot.setup.weight.into()
}
