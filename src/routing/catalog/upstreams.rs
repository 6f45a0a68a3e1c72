//! The models of each pool of the settings. A backend that is in several is in each one's.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::models::{Models, UNNAMED, join_shares};
use crate::config::{PoolPlace, Settings, Upstream, UpstreamId};
use crate::model::Instant;
use crate::routing::fleet::backend::Backend;
use crate::routing::pool::Pool;

pub(crate) struct UpstreamPools {
    by_id: BTreeMap<UpstreamId, Arc<Models>>,
    /// For a pool that has no backends, and has had none.
    none: Arc<Models>,
    by_key: HashMap<u64, Arc<Pool>>,
    names: HashSet<String>,
    /// The models of all pools. One that is in two counts twice.
    pub(crate) count: usize,
    /// When they must be rebuilt even if nothing has changed.
    pub(crate) review_at: Option<Instant>,
}

impl Default for UpstreamPools {
    fn default() -> Self {
        let usual = Arc::new(Models::new(Upstream::default()));
        Self::of(
            BTreeMap::from([(UpstreamId::default(), usual)]),
            Arc::new(Models::new(Upstream::default())),
        )
    }
}

impl UpstreamPools {
    /// With `changed`, the pools that it is not in stay as they are.
    pub(crate) fn rebuilt(
        &self,
        backends: &[Arc<Backend>],
        changed: Option<&Backend>,
        settings: &Settings,
        now: Instant,
    ) -> Self {
        let mut members = BTreeMap::<UpstreamId, Vec<(Arc<Backend>, PoolPlace)>>::new();
        for backend in backends {
            for place in backend.member().spec.all_places() {
                members.entry(place.upstream.id).or_default().push((backend.clone(), place));
            }
        }
        members.extend(Vec::from_iter(
            self.by_id.keys().filter(|id| !members.contains_key(id)).map(|&id| (id, Vec::new())),
        ));
        let mut by_id = BTreeMap::new();
        for (id, mut own) in members {
            let before = self.by_id.get(&id);
            if let Some(same) =
                before.filter(|_| changed.is_some_and(|it| !own.iter().any(|(one, _)| one.is(it))))
            {
                by_id.insert(id, same.clone());
                continue;
            }
            own.sort_by_key(|(_, place)| place.position);
            let fresh = || Some(Arc::new(Models::new(own.first()?.1.upstream.clone())));
            let Some(before) = before.cloned().or_else(fresh) else { continue };
            let models = before.rebuilt(&own, settings, now);
            models.pools().for_each(|pool| pool.assume_rates(settings));
            if !own.is_empty() || models.review_at.is_some() || id == UpstreamId::default() {
                by_id.insert(id, Arc::new(models));
            }
        }
        let all = Self::of(by_id, self.none.clone());
        join_shares(all.listed());
        for replica in all.by_id.values().flat_map(|models| models.unlisted.replicas()) {
            replica.backend.lock().retain_models(|name| name == UNNAMED || all.lists(name));
        }
        all
    }

    fn of(by_id: BTreeMap<UpstreamId, Arc<Models>>, none: Arc<Models>) -> Self {
        let told =
            by_id.values().flat_map(|models| models.listed.values().chain([models.for_others()]));
        Self {
            by_key: told.map(|pool| (pool.key, pool.clone())).collect(),
            names: by_id.values().flat_map(|models| models.listed.keys()).cloned().collect(),
            count: by_id.values().map(|models| models.listed.len()).sum(),
            review_at: by_id.values().filter_map(|models| models.review_at).reduce(Instant::min),
            by_id,
            none,
        }
    }

    pub(crate) fn of_pool(&self, settings: &Settings) -> &Models {
        self.by_id.get(&settings.upstream.id).unwrap_or(&self.none)
    }

    /// Each model's, by pool and then by name.
    pub(crate) fn listed(&self) -> impl Iterator<Item = &Arc<Pool>> {
        self.by_id.values().flat_map(|models| models.listed.values())
    }

    /// Also those for the names that no backend lists.
    pub(crate) fn pools(&self) -> impl Iterator<Item = &Arc<Pool>> {
        self.by_id.values().flat_map(|models| models.pools())
    }

    pub(crate) fn lists(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    pub(crate) fn with_key(&self, key: u64) -> Option<&Arc<Pool>> {
        self.by_key.get(&key)
    }
}
