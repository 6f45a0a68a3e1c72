//! Pools that a reload has removed. Their backends stay until the last of their requests has ended.

use std::collections::HashSet;
use std::sync::{Arc, Weak};

use super::Fleet;
use super::group::Group;
use crate::config::{BackendSpec, PoolPlace, Settings, UpstreamId};

/// The settings that each pool has had. A request holds its own, so these say whether there is any.
#[derive(Default)]
pub(super) struct Past(Vec<(UpstreamId, Weak<Settings>)>);

impl Past {
    pub(super) fn add(&mut self, settings: &Arc<Settings>) {
        self.0.extend(settings.pools().iter().map(|pool| (pool.upstream.id, Arc::downgrade(pool))));
    }

    fn in_use(&mut self) -> HashSet<UpstreamId> {
        self.0.retain(|(_, settings)| settings.strong_count() > 0);
        self.0.iter().map(|(id, _)| *id).collect()
    }
}

/// The backends of `settings`, with the places that those `before` had in pools which it lacks.
pub(super) fn with_leaving(settings: &Arc<Settings>, before: &[Group]) -> Vec<BackendSpec> {
    let placed = |spec: &BackendSpec| BackendSpec { places: spec.all_places(), ..spec.clone() };
    let mut all = Vec::from_iter(settings.backends.iter().map(placed));
    for old in before.iter().filter(|group| !group.added) {
        let gone = old.places.iter().filter(|place| settings.pool(place.upstream.id).is_none());
        let places =
            Vec::from_iter(gone.map(|place| PoolPlace { is_leaving: true, ..place.clone() }));
        if places.is_empty() {
            continue;
        }
        let is_taken = all.iter().any(|spec| spec.id == old.spec.id);
        match all.iter_mut().find(|spec| spec.server() == old.spec.server()) {
            Some(same) => same.places.extend(places),
            None => {
                let id = format!("{}{}", old.spec.id, if is_taken { "-removed" } else { "" });
                all.push(BackendSpec { id, places, ..old.spec.clone() });
            }
        }
    }
    all
}

impl Fleet {
    pub(super) fn drop_idle_pools(&self) {
        let in_use = self.past.lock().in_use();
        let has_left = |place: &PoolPlace| place.is_leaving && !in_use.contains(&place.upstream.id);
        if self.groups.lock().iter().any(|group| group.places.iter().any(has_left)) {
            self.change(Vec::new(), |groups| {
                groups.iter_mut().for_each(|group| group.places.retain(|place| !has_left(place)));
                groups.retain(|group| !group.places.is_empty());
            });
        }
    }
}
