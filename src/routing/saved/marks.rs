//! How facts about a backend name it, so that they find it again in another process.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::Unclaimed;
use crate::routing::catalog::membership::Membership;
use crate::routing::fleet::backend::Backend;
use crate::routing::fleet::backend::identity::{self, BackendIdentity};

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct DrainMark {
    pub(crate) address: String,
    pub(crate) id: String,
    /// False for a backend that only shares its address with a drained one, and must not be taken
    /// for it.
    pub(crate) drained: bool,
}

impl DrainMark {
    /// Those of the backends, and those that still wait for theirs.
    pub(in crate::routing) fn among(fleet: &Membership, unclaimed: &Unclaimed) -> Vec<Self> {
        // Under this lock no mark is on its way from the one list to the other.
        let unclaimed = unclaimed.0.lock();
        let of = |backend: &Backend| {
            let BackendIdentity { id, address } = BackendIdentity::of(&backend.member());
            Self { address, id, drained: backend.is_drained() }
        };
        let backends = fleet.backends();
        Self::telling(backends.iter().map(|it| of(it)).chain(unclaimed.marks.clone()).collect())
    }

    /// Leaves out the marks of addresses at which nothing is drained.
    pub(crate) fn telling(mut marks: Vec<Self>) -> Vec<Self> {
        let drained = Vec::from_iter(marks.iter().filter(|it| it.drained).cloned());
        marks.retain(|mark| drained.iter().any(|it| it.address == mark.address));
        marks
    }

    /// What [`Backend::holder`] is for the backend that it names.
    pub(crate) fn holder(&self) -> u64 {
        holder_at(&self.identity())
    }

    /// Leaves in `marks` those whose backend has not come yet.
    pub(super) fn give_to_backends(marks: &mut Vec<Self>, fleet: &Membership) {
        let backends = fleet.backends();
        let places = identity::pair(
            &Vec::from_iter(marks.iter().map(Self::identity)),
            &Vec::from_iter(backends.iter().map(|backend| BackendIdentity::of(&backend.member()))),
        );
        for (mark, place) in std::mem::take(marks).into_iter().zip(places) {
            match place {
                Some(at) => backends[at].set_drained(mark.drained),
                // Left waiting, it would go to a backend that only shares its address.
                None if backends.iter().any(|it| it.holder() == mark.holder()) => {}
                None => marks.push(mark),
            }
        }
    }

    fn identity(&self) -> BackendIdentity {
        BackendIdentity { id: self.id.clone(), address: self.address.clone() }
    }
}

impl Backend {
    /// Stands for it as the place of stored things. It outlasts a new id, and a new answer from DNS.
    pub(crate) fn holder(&self) -> u64 {
        holder_at(&BackendIdentity::of(&self.member()))
    }
}

/// This is stored, so it must not change.
fn holder_at(BackendIdentity { id, address }: &BackendIdentity) -> u64 {
    match id.split('@').nth(1) {
        Some(one_of_several) => xxh3_64(format!("{address}@{one_of_several}").as_bytes()),
        None => xxh3_64(address.as_bytes()),
    }
}
