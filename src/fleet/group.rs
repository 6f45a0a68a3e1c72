//! One configured backend, and the engines that its name stands for.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::addresses::{self, Host};
use super::client::CallError;
use super::observer::Observer;
use crate::config::BackendSpec;

pub(super) type Answer = Result<Vec<SocketAddr>, CallError>;

#[derive(Clone)]
pub(super) struct Group {
    pub(super) spec: BackendSpec,
    /// It came over HTTP, and outlives a reload.
    pub(super) added: bool,
    pub(super) observers: Vec<Arc<Observer>>,
}

impl Group {
    pub(super) fn new(spec: BackendSpec, added: bool) -> Self {
        Self { spec, added, observers: Vec::new() }
    }

    /// Looks its name up. If `before` has the same id and name, ids and addresses carry over.
    pub(super) async fn resolved(mut self, before: &[Self], connect_timeout: Duration) -> Self {
        let answer = addresses::resolve(&self.spec.address, super::PATIENCE).await;
        let old = before
            .iter()
            .find(|old| old.spec.id == self.spec.id && old.spec.address == self.spec.address);
        self.observers = old.map(|old| old.observers.clone()).unwrap_or_default();
        // A reload also picks up a new file of authorities under the old name.
        let renew = self.spec.tls_ca.is_some() || old.is_none_or(|old| old.spec != self.spec);
        self.update(answer, connect_timeout, renew);
        self
    }

    pub(super) fn is_resolved(&self) -> bool {
        self.observers.first().is_some_and(|observer| observer.unresolved.is_none())
    }

    /// Takes a DNS answer, and returns whether anything changed. An error keeps the last set.
    pub(super) fn update(
        &mut self,
        answer: Answer,
        connect_timeout: Duration,
        renew: bool,
    ) -> bool {
        let before: Vec<_> = self.observers.iter().map(|observer| observer.host.clone()).collect();
        let (hosts, unresolved) = match answer {
            Ok(addrs) => (addresses::hosts(&self.spec.id, &addrs, &before), None),
            Err(CallError::Unreachable(_)) if self.is_resolved() => (before.clone(), None),
            Err(error) => (vec![Host { id: self.spec.id.clone(), addrs: Vec::new() }], Some(error)),
        };
        let mut changed = hosts != before;
        let observer = |host: Host| {
            let same = |old: &&Arc<Observer>| old.host == host && old.unresolved == unresolved;
            self.observers.iter().find(same).filter(|_| !renew).cloned().unwrap_or_else(|| {
                changed = true;
                Arc::new(Observer::new(&self.spec, host, unresolved.clone(), connect_timeout))
            })
        };
        self.observers = hosts.into_iter().map(observer).collect();
        changed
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
