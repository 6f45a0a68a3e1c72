//! Other processes that use the same backends: after an upgrade the old process drains beside the
//! new one. Each must count the other's requests, and the old one must heed a new drain mark.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::server::control::Load;

/// A process that stopped reporting was killed, and its requests with it.
const EXPIRY: Duration = Duration::from_secs(3);

struct Report {
    load: Load,
    /// The backends to which it is known to send nothing new.
    drained: BTreeSet<String>,
    at: Instant,
}

/// By process id.
#[derive(Default)]
pub(in crate::server) struct Overlap(BTreeMap<u32, Report>);

impl Overlap {
    pub(in crate::server) fn report(
        &mut self,
        pid: u32,
        load: Load,
        drained: BTreeSet<String>,
        now: Instant,
    ) {
        self.0.insert(pid, Report { load, drained, at: now });
    }

    pub(super) fn has(&self, pid: u32) -> bool {
        self.0.contains_key(&pid)
    }

    pub(in crate::server) fn expire(&mut self, now: Instant) {
        self.0.retain(|_, report| now.duration_since(report.at) < EXPIRY);
    }

    pub(in crate::server) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(in crate::server) fn by_process(&self) -> Vec<(u32, Load)> {
        self.0.iter().map(|(pid, report)| (*pid, report.load.clone())).collect()
    }

    /// `base` plus the load of every process but `except`.
    pub(in crate::server) fn sum(&self, mut base: Load, except: Option<u32>) -> Load {
        let others = self.0.iter().filter(|(pid, _)| Some(**pid) != except);
        for (id, count) in others.flat_map(|(_, report)| &report.load) {
            let total = base.entry(id.clone()).or_default();
            *total = total.saturating_add(*count);
        }
        base
    }

    /// The load of all the others. A backend that is `drained` is not idle while one of them has
    /// yet to hear of that, since it may still send the requests in its queue.
    pub(in crate::server) fn foreign_load(&self, drained: &BTreeSet<String>) -> Load {
        let mut load = self.sum(Load::new(), None);
        for id in self.0.values().flat_map(|report| drained.difference(&report.drained)) {
            let count = load.entry(id.clone()).or_default();
            *count = (*count).max(1);
        }
        load
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(count: usize) -> Load {
        Load::from([("a".to_owned(), count)])
    }

    #[test]
    fn loads_add_up_until_their_process_goes_silent() {
        let (mut overlap, start) = (Overlap::default(), Instant::now());
        overlap.report(1, load(2), BTreeSet::new(), start);
        overlap.report(2, load(3), BTreeSet::new(), start + EXPIRY);
        assert_eq!(overlap.sum(Load::new(), None), load(5));
        assert_eq!(overlap.sum(load(10), Some(2)), load(12));
        overlap.expire(start + EXPIRY);
        assert_eq!(overlap.sum(Load::new(), None), load(3));
    }

    #[test]
    fn a_drained_backend_is_idle_only_once_every_process_knows_the_mark() {
        let (mut overlap, now) = (Overlap::default(), Instant::now());
        let drained = BTreeSet::from(["a".to_owned()]);
        overlap.report(1, Load::new(), BTreeSet::new(), now);
        assert_eq!(overlap.foreign_load(&drained), load(1));
        overlap.report(1, Load::new(), drained.clone(), now);
        assert_eq!(overlap.foreign_load(&drained), Load::new());
    }
}
