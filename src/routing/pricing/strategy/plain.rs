//! nginx's methods for a pool that is not made of engines, where nothing is priced.

use fastrand::Rng;

use super::nginx::Hashed;
use crate::config::PlainMethod;
use crate::routing::fleet::replicas::Replicas;

/// A backend that may get the request.
#[derive(Clone, Copy)]
pub(crate) struct PlainCandidate {
    /// Among the replicas.
    pub(crate) index: usize,
    pub(crate) requests: usize,
}

/// Gives the index of one of `open`. Without a key, or an open backend for it, they take turns.
pub(crate) fn choose(
    method: PlainMethod,
    replicas: &Replicas,
    open: &[PlainCandidate],
    key: &[u8],
    rng: &mut Rng,
) -> Option<usize> {
    if let [only] = open {
        return Some(only.index);
    }
    let weight = |one: &PlainCandidate| replicas.all[one.index].role.weight.max(1) as usize;
    let by_key = |hashed: Hashed| {
        hashed.find(replicas, key, |index| open.iter().any(|it| it.index == index))
    };
    let mut least = None;
    let chosen = match method {
        PlainMethod::RoundRobin => None,
        PlainMethod::Sticky => by_key(Hashed::Consistent),
        PlainMethod::Hash => by_key(Hashed::Plain),
        PlainMethod::IpHash => by_key(Hashed::ByAddress),
        PlainMethod::LeastLoaded => {
            least =
                open.iter().min_by(|a, b| (a.requests * weight(b)).cmp(&(b.requests * weight(a))));
            None
        }
        PlainMethod::Random => {
            let mut left = rng.usize(..open.iter().map(weight).sum::<usize>().max(1));
            open.iter()
                .find(|it| left.checked_sub(weight(it)).map(|rest| left = rest).is_none())
                .map(|it| it.index)
        }
    };
    let is_tied = |one: &&PlainCandidate| {
        least.is_none_or(|it| one.requests * weight(it) == it.requests * weight(one))
    };
    chosen.or_else(|| {
        replicas.rotation.take_turn(replicas, open.iter().filter(is_tied).map(|it| it.index))
    })
}
