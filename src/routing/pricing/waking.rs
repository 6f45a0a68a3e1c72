//! Whether a request must wait for an engine to be woken, and which engines would do.

use super::estimate::{Estimate, Exclusion};
use super::input::PricingInput;
use crate::model::Millis;
use crate::routing::fleet::backend::{Fitness, WakeObstacle};

pub(crate) enum Waking {
    Needed(Wake),
    Impossible(WakeObstacle),
}

pub(crate) struct Wake {
    /// The keys of the backends, of which one is enough.
    pub(crate) any_of: Vec<u64>,
    pub(crate) ready_in: Millis,
}

/// An engine that could be woken.
struct Wakeable {
    key: u64,
    flaws: Flaws,
    ready_in: Millis,
}

/// They compare in the order of the fields.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Flaws {
    too_small: bool,
    backup: bool,
}

impl PricingInput<'_> {
    /// `None` if no engine that rests would suit the request better than one of the `options`. It
    /// corrects the exclusion of those that have a further one.
    pub(super) fn waking(
        &self,
        options: &[Estimate<'_>],
        excluded: &mut [(usize, Exclusion)],
    ) -> Option<Waking> {
        let is_sound = |it: &&Estimate<'_>| it.drawbacks.serious.condition == Fitness::Up;
        let flaws = |it: &Estimate<'_>| Flaws {
            too_small: !self.fits(it.replica),
            backup: it.snapshot.setup.backup,
        };
        let of_the_awake = options.iter().filter(is_sound).map(flaws).min();
        if of_the_awake == Some(Flaws::default()) || !self.rights.may_wake() || self.tried.comparing
        {
            return None;
        }
        let (mut candidates, mut obstacles) = (Vec::new(), Vec::new());
        for (index, why) in excluded.iter_mut().filter(|(_, why)| *why == Exclusion::Resting) {
            let replica = &self.replicas.all[*index];
            let mut snapshot = replica.snapshot(self.settings, self.now);
            snapshot.condition = Fitness::Up;
            let away = replica.backend.away();
            let obstacle = away.as_ref().and_then(|it| it.obstacle_at(self.now));
            match (self.check(replica, &snapshot), obstacle) {
                (Err(other), _) => *why = other,
                (Ok(()), Some(obstacle)) => obstacles.push(obstacle.clone()),
                (Ok(()), None) => candidates.push(Wakeable {
                    key: replica.backend.key(),
                    flaws: Flaws { too_small: !self.fits(replica), backup: snapshot.setup.backup },
                    ready_in: away.map_or(Millis::ZERO, |it| it.ready_in(self.now)),
                }),
            }
        }
        let Some(least) = candidates.iter().map(|it| it.flaws).min() else {
            let first = obstacles.into_iter().reduce(|a, b| if b.until < a.until { b } else { a });
            return first.filter(|_| of_the_awake.is_none()).map(Waking::Impossible);
        };
        candidates.retain(|it| it.flaws == least);
        of_the_awake.is_none_or(|flaws| least < flaws).then(|| {
            Waking::Needed(Wake {
                any_of: candidates.iter().map(|it| it.key).collect(),
                ready_in: candidates
                    .iter()
                    .map(|it| it.ready_in)
                    .fold(Millis::FOREVER, Millis::min),
            })
        })
    }
}
