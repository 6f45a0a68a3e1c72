//! Stored things are their owners' alone, and are found only on the backend that made them.
//!
//! Where there are named clients, a thing whose owner is unknown may be anybody's, so nobody has it.

use std::sync::Arc;

use super::Permissions;
use crate::api::{Mention, Problem};
use crate::clients::{ObjectKey, Ownership};
use crate::model::Millis;
use crate::routing::{Backend, Pool, Rights};

pub(super) struct Objects<'a> {
    permissions: Permissions<'a>,
    /// One for each mention, in their order.
    pub(super) mentioned: Vec<Mentioned>,
}

pub(super) struct Mentioned {
    pub(super) key: ObjectKey,
    is_certain: bool,
    /// The backends on which the client has a thing with this id.
    holders: Vec<u64>,
    /// Those on which another client has one.
    others: Vec<u64>,
}

impl<'a> Objects<'a> {
    /// Refuses a request for what is not the client's, as if there were no such thing.
    pub(super) fn check(
        permissions: Permissions<'a>,
        mentions: &[Mention],
        owners: &[Ownership],
    ) -> Result<Self, Problem> {
        let judge = |&Mention { ref id, is_certain }: &Mention| {
            let key = ObjectKey::of(id);
            let known = owners.iter().filter(|it| it.key == key);
            let holders_where = |is_own| {
                Vec::from_iter(
                    known
                        .clone()
                        .filter(|it| (it.owner == permissions.owner()) == is_own)
                        .map(|it| it.holder),
                )
            };
            let (holders, others) = (holders_where(true), holders_where(false));
            if holders.is_empty()
                && (!others.is_empty() || (is_certain && permissions.is_guarded()))
            {
                let message = format!("this client has stored nothing with the id `{id:.200}`");
                return Err(Problem::new(404, "not_found", message));
            }
            Ok(Mentioned { key, is_certain, holders, others })
        };
        Ok(Self { permissions, mentioned: mentions.iter().map(judge).collect::<Result<_, _>>()? })
    }

    /// Whether `pool` has a backend with the first of its things.
    pub(super) fn are_on(&self, pool: &Pool) -> bool {
        let first = self.mentioned.iter().find(|it| it.is_own());
        first.is_some_and(|first| pool.replicas().iter().any(|it| first.is_on(&it.backend)))
    }

    /// Keeps the request to the backends of `pool` that hold all of its things.
    pub(super) fn narrow(&self, rights: &mut Rights, pool: &Pool) -> Result<(), Problem> {
        let Some(first) = self.mentioned.iter().find(|it| it.is_own()) else { return Ok(()) };
        let own = || self.mentioned.iter().filter(|it| it.is_own());
        let holding = |holds: &dyn Fn(&Backend) -> bool| -> Vec<Arc<Backend>> {
            let backends = pool.replicas().into_iter().map(|replica| replica.backend);
            backends.filter(|backend| rights.includes(backend) && holds(backend)).collect()
        };
        let mut holders = holding(&|backend| own().all(|it| it.is_on(backend)));
        if holders.is_empty() {
            // Engines may share their storage.
            let is_anothers =
                |backend: &Backend| own().any(|it| it.others.contains(&backend.holder()));
            holders = holding(&|backend| first.is_on(backend) && !is_anothers(backend));
        }
        if holders.is_empty() && !self.permissions.is_guarded() {
            return Ok(());
        }
        if holders.is_empty() {
            return Err(self.out_of_reach());
        }
        rights.pin_to(holders);
        Ok(())
    }

    fn out_of_reach(&self) -> Problem {
        let fleet = self.permissions.router.backends();
        let is_away = |it: &Mentioned| it.is_own() && !fleet.iter().any(|one| it.is_on(one));
        if self.mentioned.iter().any(is_away) {
            let message = "the backend that holds what this request names is not in the fleet";
            return Problem::unavailable(message, Millis::seconds(5.0));
        }
        let message =
            "what this request names is stored on a backend that does not have this model";
        Problem::new(404, "not_found", message)
    }
}

impl Mentioned {
    pub(super) fn is_id(&self) -> bool {
        self.is_certain || self.is_own()
    }

    pub(super) fn is_own(&self) -> bool {
        !self.holders.is_empty()
    }

    fn is_on(&self, backend: &Backend) -> bool {
        self.holders.contains(&backend.holder())
    }
}
