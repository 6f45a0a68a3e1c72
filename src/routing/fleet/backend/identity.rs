//! Which backend of a new list is which of an earlier one.
//!
//! Unnamed backends get their ids from the list's order, so taking one out renames the rest. The
//! address decides, and the id only among backends that share one.

use super::Member;
use crate::config::Target;

pub(crate) struct BackendIdentity {
    pub(crate) id: String,
    pub(crate) address: String,
}

impl BackendIdentity {
    pub(crate) fn of(member: &Member) -> Self {
        let address = &member.spec.address;
        let target = match &address.target {
            Target::Unix(path) => format!("unix:{}", path.display()),
            Target::Tcp { host, port } => format!("{host}:{port}"),
        };
        Self {
            id: member.spec.id.clone(),
            address: target + &address.base_path + &member.distinction(),
        }
    }

    /// The backends behind one host name are called `ID@ADDRESS`.
    fn is_same_engine(&self, other: &Self) -> bool {
        self.address == other.address && self.id.split('@').nth(1) == other.id.split('@').nth(1)
    }
}

/// For each of `now`, its place in `before`. No place is given twice.
pub(crate) fn pair(now: &[BackendIdentity], before: &[BackendIdentity]) -> Vec<Option<usize>> {
    let (mut places, mut taken) = (vec![None; now.len()], vec![false; before.len()]);
    for any_id in [false, true] {
        for (new, place) in now.iter().zip(&mut places).filter(|(_, place)| place.is_none()) {
            *place = before.iter().zip(&taken).position(|(old, taken)| {
                !taken && (any_id || old.id == new.id) && old.is_same_engine(new)
            });
            place.inspect(|&at| taken[at] = true);
        }
    }
    places
}
