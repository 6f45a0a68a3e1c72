//! Models that were listed and are not now: which are expected back, and which are gone.
//!
//! A model is expected back if it left with its backend, while the config still has the address
//! that the backend was found under, such as a Service whose Pod is being replaced. Clients then
//! get 503, which SDKs retry, and not 404, which they do not.
//!
//! Once every backend under that address has listed its models, the model is forgotten: at once if
//! a new backend has come, and otherwise after a wait. None of this is saved, so a gateway that
//! starts while a Service has no ready Pod answers 503 for any model that it does not know.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use crate::model::{Instant, Millis};
use crate::routing::fleet::backend::Backend;
use crate::routing::pool::Pool;

/// For this long the requests that wait for a model keep their places, whatever made it leave.
const SWAP_TIME: Millis = Millis::seconds(10.0);
/// For this long a model is expected from an address whose other backends all lack it. A successor
/// may be waiting for a node, and is not seen until it has one.
const SUCCESSOR_TIME: Millis = Millis::seconds(600.0);
/// Beyond this many, those that left first are forgotten.
const MOST_ABSENT: usize = 10_000;

/// The backends that were found under one address of the config.
#[derive(Default)]
struct AddressBackends {
    /// Those whose models are known, and those of them that were in the fleet before this change.
    described: usize,
    described_before: usize,
    has_undescribed: bool,
}

/// The fleet after a change, by the addresses of the config.
#[derive(Default)]
pub(crate) struct FleetByAddress {
    by_address: HashMap<String, AddressBackends>,
    numbers: HashSet<usize>,
}

#[derive(Clone)]
pub(crate) struct Absence {
    pub(crate) pool: Arc<Pool>,
    since: Instant,
    /// The addresses that it is expected from, each with the described backends that stayed there.
    expected_from: Vec<(String, usize)>,
}

/// By the model's name.
#[derive(Clone, Default)]
pub(crate) struct Absences(BTreeMap<String, Absence>);

impl FleetByAddress {
    pub(crate) fn add(&mut self, backend: &Backend, is_described: bool, is_new: bool) {
        self.numbers.insert(backend.number());
        let source = self.by_address.entry(address_of(backend)).or_default();
        source.described += usize::from(is_described);
        source.described_before += usize::from(is_described && !is_new);
        source.has_undescribed |= !is_described;
    }

    /// Whether any backend under the same address has said what it serves.
    pub(crate) fn has_described_beside(&self, backend: &Backend) -> bool {
        self.by_address.get(&address_of(backend)).is_some_and(|source| source.described > 0)
    }
}

impl Absence {
    pub(crate) fn is_expected(&self) -> bool {
        !self.expected_from.is_empty()
    }
}

impl Absences {
    /// Call while the pool still has its last replicas.
    pub(crate) fn begin(&mut self, pool: &Arc<Pool>, fleet: &FleetByAddress, now: Instant) {
        self.0.entry(pool.name.to_string()).or_insert_with(|| {
            let replicas = pool.replicas.load();
            // A backend that stays and drops a model has spoken for itself.
            let left = replicas.all.iter().filter(|replica| {
                replica.model.is_some() && !fleet.numbers.contains(&replica.backend.number())
            });
            let addresses = HashSet::<String>::from_iter(left.map(|it| address_of(&it.backend)));
            let expected_from = addresses.into_iter().filter_map(|address| {
                let stayed = fleet.by_address.get(&address)?.described_before;
                Some((address, stayed))
            });
            Absence { pool: pool.clone(), since: now, expected_from: expected_from.collect() }
        });
    }

    /// The pool that the model had, with its waiters and what it has learned.
    pub(crate) fn end(&mut self, name: &str) -> Option<Arc<Pool>> {
        Some(self.0.remove(name)?.pool)
    }

    /// Forgets the models that are gone, and returns their pools. `may_return` keeps a pool for its
    /// waiters, though its model is not expected.
    pub(crate) fn review(
        &mut self,
        fleet: &FleetByAddress,
        may_return: impl Fn(&Pool) -> bool,
        now: Instant,
    ) -> Vec<Arc<Pool>> {
        let is_gone = |_: &String, absence: &mut Absence| {
            let Absence { pool, since, expected_from } = absence;
            expected_from.retain(|(address, stayed)| {
                fleet.by_address.get(address).is_some_and(|source| {
                    let lacks_successor = source.described <= *stayed;
                    source.has_undescribed || (lacks_successor && now < *since + SUCCESSOR_TIME)
                })
            });
            let is_awaited = pool.is_used() && (now < *since + SWAP_TIME || may_return(pool));
            expected_from.is_empty() && !is_awaited
        };
        let mut gone = Vec::from_iter(self.0.extract_if(.., is_gone).map(|(_, it)| it.pool));
        if let excess @ 1.. = self.0.len().saturating_sub(MOST_ABSENT) {
            let mut by_age = Vec::from_iter(self.0.values().map(|it| (it.since, it.pool.clone())));
            by_age.sort_by(|a, b| a.0.since_start().0.total_cmp(&b.0.since_start().0));
            gone.extend(by_age[..excess].iter().filter_map(|(_, pool)| self.end(&pool.name)));
        }
        gone
    }

    /// When time alone may next make [`Self::review`] forget one.
    pub(crate) fn next_review(&self, now: Instant) -> Option<Instant> {
        let ends = self.0.values().flat_map(|it| [it.since + SWAP_TIME, it.since + SUCCESSOR_TIME]);
        ends.filter(|&end| end > now).reduce(Instant::min)
    }

    /// The addresses from which some model is expected.
    pub(crate) fn expected_from(&self) -> HashSet<&str> {
        self.0.values().flat_map(|it| &it.expected_from).map(|(address, _)| &**address).collect()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&String, &Absence)> {
        self.0.iter()
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }
}

pub(crate) fn address_of(backend: &Backend) -> String {
    backend.member().spec.address.to_string()
}
