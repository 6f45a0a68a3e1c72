//! One configured backend, and the engines that its name stands for.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::addresses::{self, Host};
use super::call_error::CallError;
use super::kubernetes;
use super::observer::Observer;
use crate::config::{BackendSpec, Discover, PoolPlace, Target};
use crate::routing::Member;

pub(super) type Resolved = Result<Vec<SocketAddr>, CallError>;

#[derive(Clone)]
pub(super) struct Group {
    /// Without its places, which change nothing in how it is watched.
    pub(super) spec: BackendSpec,
    pub(super) places: Vec<PoolPlace>,
    /// It came over HTTP, and outlives a reload.
    pub(super) added: bool,
    pub(super) observers: Vec<Arc<Observer>>,
}

impl Group {
    pub(super) fn new(spec: BackendSpec, added: bool) -> Self {
        let places = spec.all_places();
        Self {
            spec: BackendSpec { places: Vec::new(), ..spec },
            places,
            added,
            observers: Vec::new(),
        }
    }

    pub(super) fn members(&self) -> impl Iterator<Item = Member> {
        self.observers.iter().flat_map(|observer| observer.members(&self.places))
    }

    /// Looks its name up. If `before` has the same id and name, ids and addresses carry over.
    pub(super) async fn resolved(mut self, before: &[Self], connect_timeout: Duration) -> Self {
        let is_same = |old: &&Self| {
            let (old, new) = (&old.spec, &self.spec);
            (&old.id, &old.address, old.discover) == (&new.id, &new.address, new.discover)
        };
        let old = before.iter().find(is_same);
        self.observers = old.map(|old| old.observers.clone()).unwrap_or_default();
        // A reload also picks up a new file of authorities under the old name.
        let renew = self.spec.tls_ca.is_some() || old.is_none_or(|old| old.spec != self.spec);
        if self.spec.discover == Discover::Dns {
            let answer = addresses::resolve(&self.spec.address, super::PATIENCE).await;
            self.update(answer, connect_timeout, renew);
        } else {
            let pods = match old {
                Some(old) if old.is_resolved() => Ok(old.hosts()),
                _ => kubernetes::list(&self.spec).await,
            };
            self.set_hosts(pods, connect_timeout, renew);
        }
        self
    }

    /// Whether DNS says where it is.
    pub(super) fn has_name(&self) -> bool {
        matches!(&self.spec.address.target, Target::Tcp { host, .. } if host.parse::<IpAddr>().is_err())
            && self.spec.discover == Discover::Dns
    }

    pub(super) fn is_resolved(&self) -> bool {
        let first = self.observers.first();
        first.map_or(self.spec.discover != Discover::Dns, |it| it.unresolved.is_none())
    }

    /// Takes a DNS answer, and returns whether anything changed.
    pub(super) fn update(
        &mut self,
        answer: Resolved,
        connect_timeout: Duration,
        renew: bool,
    ) -> bool {
        let hosts = answer.map(|addrs| match self.spec.on_demand {
            // Its commands and its memory are those of one engine.
            Some(_) => vec![Host { id: self.spec.id.clone(), addrs, pod: None }],
            None => addresses::hosts(&self.spec.id, &addrs, &self.hosts()),
        });
        self.set_hosts(hosts, connect_timeout, renew)
    }

    /// Returns whether anything changed. If nobody answered, the last set stands.
    pub(super) fn set_hosts(
        &mut self,
        hosts: Result<Vec<Host>, CallError>,
        connect_timeout: Duration,
        renew: bool,
    ) -> bool {
        let before = self.hosts();
        let (hosts, unresolved) = match hosts {
            Ok(hosts) if hosts.is_empty() => (vec![kubernetes::vacancy(&self.spec.id)], None),
            Ok(hosts) => (hosts, None),
            Err(CallError::Unreachable(_)) if !before.is_empty() && self.is_resolved() => {
                (before.clone(), None)
            }
            Err(error) => {
                (vec![Host { id: self.spec.id.clone(), addrs: Vec::new(), pod: None }], Some(error))
            }
        };
        let mut changed = hosts != before;
        let observer = |host: Host| {
            let old = self.observers.iter().find(|old| old.host.id == host.id);
            if let Some(old) =
                old.filter(|old| !renew && old.host == host && old.unresolved == unresolved)
            {
                return old.clone();
            }
            changed = true;
            let new = Observer::new(&self.spec, host, unresolved.clone(), connect_timeout);
            if let Some(old) = old.filter(|_| self.spec.route_to_ranks) {
                new.ranks.store(old.ranks.load(Relaxed), Relaxed);
            }
            Arc::new(new)
        };
        self.observers = hosts.into_iter().map(observer).collect();
        changed
    }

    fn hosts(&self) -> Vec<Host> {
        self.observers.iter().map(|observer| observer.host.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Address;

    #[test]
    fn a_dns_error_keeps_the_last_set_and_a_refusal_does_not() {
        let address = Address::parse("pool:80").unwrap();
        let mut group = Group::new(BackendSpec::new("pool", address), false);
        let mut update = |answer| {
            let changed = group.update(answer, Duration::MAX, false);
            (changed, group.observers.iter().map(|o| o.host.addrs.len()).collect::<Vec<_>>())
        };
        let failure = || Err(CallError::Unreachable("no answer".into()));
        let two = || Ok(vec![([127, 0, 0, 1], 80).into(), ([127, 0, 0, 2], 80).into()]);
        assert_eq!(update(failure()), (true, vec![0]));
        assert_eq!(update(two()), (true, vec![1, 1]));
        assert_eq!(update(two()), (false, vec![1, 1]));
        assert_eq!(update(failure()), (false, vec![1, 1]));
        assert_eq!(update(Err(CallError::Misconfigured("refused".into()))), (true, vec![0]));
    }
}
