//! Who is in the fleet, and which models each backend has.

use std::collections::HashSet;
use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;

use super::upstreams::UpstreamPools;
use crate::config::Settings;
use crate::engines::{EngineFacts, Probe};
use crate::model::Instant;
use crate::routing::cache::EngineCache;
use crate::routing::fleet::backend::identity::{self, BackendIdentity};
use crate::routing::fleet::backend::{Backend, Member};

/// What a backend said before it joined.
pub(crate) struct FirstLook {
    pub(crate) id: String,
    pub(crate) facts: Option<Arc<EngineFacts>>,
    pub(crate) probe: Option<Probe>,
}

/// Requests read it without a lock.
#[derive(Default)]
pub(crate) struct Membership {
    /// Stands for the host that the gateway runs on.
    pub(crate) own_host: u64,
    backends: ArcSwap<Vec<Arc<Backend>>>,
    upstreams: ArcSwap<UpstreamPools>,
    /// Locked while the fleet changes. The value is past every cache stamp of a removed backend.
    changing: Mutex<u64>,
    /// The latest time that it was told, for changes that bring none.
    now: Mutex<Instant>,
}

/// The right to change the membership, which one caller has at a time.
pub(crate) struct MembershipChange<'a> {
    of: &'a Membership,
    retired_stamp: parking_lot::MutexGuard<'a, u64>,
}

impl Membership {
    pub(crate) fn backends(&self) -> Arc<Vec<Arc<Backend>>> {
        self.backends.load_full()
    }

    pub(crate) fn upstreams(&self) -> Guard<Arc<UpstreamPools>> {
        self.upstreams.load()
    }

    pub(crate) fn set_time(&self, now: Instant) {
        let mut latest = self.now.lock();
        *latest = latest.max(now);
    }

    pub(crate) fn change(&self) -> MembershipChange<'_> {
        MembershipChange { of: self, retired_stamp: self.changing.lock() }
    }
}

impl MembershipChange<'_> {
    /// A backend with the same address keeps its state; a removed one finishes its requests.
    pub(crate) fn set_backends(&mut self, members: Vec<Member>) {
        let before = self.of.backends();
        let places = identity::pair(
            &Vec::from_iter(members.iter().map(BackendIdentity::of)),
            &Vec::from_iter(before.iter().map(|backend| BackendIdentity::of(&backend.member()))),
        );
        *self.retired_stamp =
            before.iter().map(|backend| backend.cache.now()).fold(*self.retired_stamp, u64::max);
        let taken: HashSet<_> = before.iter().map(|backend| backend.cache.number()).collect();
        let mut free_numbers =
            (0..=u16::MAX).filter(|&number| !taken.contains(&usize::from(number)));
        let mut backends = Vec::new();
        for (member, place) in members.into_iter().zip(places) {
            if let Some(old) = place.map(|at| &before[at]) {
                let id = &member.spec.id;
                backends.push(if *old.id == **id {
                    old.clone()
                } else {
                    Arc::new(old.renamed(id))
                });
                old.lock().set_member(member);
            } else if let Some(number) = free_numbers.next() {
                let cache = EngineCache::new(number, *self.retired_stamp);
                backends.push(Arc::new(Backend::new(member, cache, self.of.own_host)));
            }
        }
        Backend::mark_twins(&mut backends);
        self.of.backends.store(Arc::new(backends));
    }

    /// Sorts the backends into pools again, by what is now known of their models, or of one's.
    pub(crate) fn rebuild_pools(&mut self, changed: Option<&Backend>, settings: &Settings) {
        let now = *self.of.now.lock();
        let upstreams = self.of.upstreams().rebuilt(&self.of.backends(), changed, settings, now);
        self.of.upstreams.store(Arc::new(upstreams));
    }
}
