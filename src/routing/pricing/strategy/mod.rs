//! How backends are ranked. Health, capacity and admission are the same under every strategy.
//!
//! To add one, implement [`Ranking`] in a module here, and name it in [`of`] and in the setting.

mod custom;
mod hashing;
mod nginx;
mod paper;
mod penalties;
mod phased;
pub(crate) mod plain;
mod sample;

use fastrand::Rng;

pub(crate) use self::custom::Customised;
use super::estimate::Estimate;
use super::input::PricingInput;
use super::price::Price;
use crate::config::StrategyName;
use crate::routing::cache::Affinity;

pub(crate) trait Ranking: Sync {
    /// The table of cached prompts that it needs.
    fn affinity(&self) -> Affinity {
        Affinity::None
    }

    /// Whether it predicts by the paper's slopes.
    fn uses_slopes(&self) -> bool {
        false
    }

    fn price(&self, input: &PricingInput<'_>, estimate: &Estimate<'_>) -> Price;

    /// Picks one of `options`, of which at least one is not full. To pick a full one is to wait
    /// for it. It changes nothing, so that a decision can be explained without being made.
    fn choose(
        &self,
        input: &PricingInput<'_>,
        options: &[Estimate<'_>],
        rng: &mut Rng,
    ) -> Option<Selection>;

    /// Remembers a choice that was really made.
    fn chosen(&self, _input: &PricingInput<'_>, _options: &[Estimate<'_>], _choice: Selection) {}

    /// In a large fleet, the replicas that are worth pricing first. `None` is all.
    fn sample(&self, _input: &PricingInput<'_>, _rng: &mut Rng) -> Option<Vec<usize>> {
        None
    }
}

pub(crate) fn of(name: StrategyName) -> &'static dyn Ranking {
    match name {
        StrategyName::Phased => &phased::Phased,
        StrategyName::Nlms => &paper::Paper::Nlms,
        StrategyName::Rls => &paper::Paper::Rls,
        StrategyName::Static => &paper::Paper::Static,
        StrategyName::Ewma => &paper::Ewma,
        StrategyName::RoundRobin => &nginx::RoundRobin,
        StrategyName::LeastLoaded => &nginx::LeastLoaded,
        StrategyName::Sticky => &nginx::Hashed::Consistent,
        StrategyName::Hash => &nginx::Hashed::Plain,
        StrategyName::IpHash => &nginx::Hashed::ByAddress,
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Selection {
    /// An index into the options.
    pub(crate) option: usize,
    pub(crate) reason: Reason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    AllFull,
    Trial,
    LowestCost,
    LowestScore,
    FewestInFlight,
    ItsTurn,
    HashOfKey,
    SessionHome,
    Measurement,
}

impl Reason {
    pub(crate) fn describe(self) -> &'static str {
        match self {
            Self::AllFull => "all are full",
            Self::Trial => "trial of a backend that was out",
            Self::LowestCost => "lowest cost",
            Self::LowestScore => "lowest score",
            Self::FewestInFlight => "fewest in flight",
            Self::ItsTurn => "its turn",
            Self::HashOfKey => "hash of the key",
            Self::SessionHome => "the session's home",
            Self::Measurement => "re-test of an unheard backend",
        }
    }

    fn of(self, option: usize) -> Selection {
        Selection { option, reason: self }
    }
}

/// The options that can take the request now, with their indices.
fn with_room<'a, 'b>(
    options: &'a [Estimate<'b>],
) -> impl Iterator<Item = (usize, &'a Estimate<'b>)> + Clone {
    options.iter().enumerate().filter(|(_, option)| !option.full)
}

/// The index of the lowest score; ties fall at random.
pub(crate) fn lowest<'a, 'b: 'a>(
    options: impl Iterator<Item = (usize, &'a Estimate<'b>)>,
    rng: &mut Rng,
) -> Option<usize> {
    let (mut best, mut ties): (Option<(usize, f64)>, u32) = (None, 0);
    for (index, option) in options {
        let score = option.price.score;
        match best {
            Some((_, best)) if score > best => continue,
            Some((_, best)) if score == best => ties += 1,
            _ => ties = 1,
        }
        if rng.u32(..ties) == 0 {
            best = Some((index, score));
        }
    }
    best.map(|(index, _)| index)
}

/// nginx's `least_conn` measure. Under every strategy it ranks requests that have no prompt.
pub(crate) fn requests_per_weight(estimate: &Estimate<'_>) -> f64 {
    estimate.snapshot.load.all_requests as f64 / f64::from(estimate.snapshot.setup.weight)
}
