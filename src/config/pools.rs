//! Each pool's [`Settings`]: the process's, with its backends and what it overrides.
//!
//! A pool is of engines if it is the only one or `default`, or if a backend is configured or found
//! to be an engine. One that is down, or answers only 401, is treated so too, which keeps
//! management routes shut. Before a pool that was found plain gets a request that an engine would
//! know, it is asked for `/v1/models` again, at most once a second.

use std::collections::HashMap;
use std::sync::Arc;

use super::backend::BACKEND_FIELDS;
use super::reader::{Origin, Reader};
use super::settings::Upstreams;
use super::untagged;
use super::{BackendSpec, PoolKind, PoolPlace, PoolRole, Settings, Target, Upstream, UpstreamId};
use crate::engines::{EngineFacts, Nature};

/// What an engine may have one of in each of its pools.
const OF_A_PLACE: [&str; 3] = ["weight", "backup", "down"];
/// Pools that disagree on these do no harm.
const RECONCILED: [&str; 4] = ["max_conns", "max_fails", "fail_timeout", "probe_key"];

impl Upstreams {
    pub(super) fn new(all: Vec<Arc<Settings>>) -> Self {
        Self { by_id: all.iter().map(|it| it.upstream.id).zip(0..).collect(), all }
    }

    pub(crate) fn listed(&self) -> &[Arc<Settings>] {
        &self.all
    }

    fn get(&self, id: UpstreamId) -> Option<&Arc<Settings>> {
        self.all.get(*self.by_id.get(&id)?)
    }
}

impl Settings {
    /// The settings of each pool.
    pub(crate) fn pools(self: &Arc<Self>) -> &[Arc<Self>] {
        if self.upstreams.all.is_empty() { std::slice::from_ref(self) } else { &self.upstreams.all }
    }

    pub(crate) fn pool(self: &Arc<Self>, id: UpstreamId) -> Option<&Arc<Self>> {
        match self.upstreams.all.is_empty() {
            true => (id == self.upstream.id).then_some(self),
            false => self.upstreams.get(id),
        }
    }

    /// The one that a request goes to if its site names none.
    pub(crate) fn usual_pool(self: &Arc<Self>) -> Option<&Arc<Self>> {
        match self.pools() {
            [only] => Some(only),
            _ => self.pool(UpstreamId::default()),
        }
    }

    /// That pool's settings. One that has been removed gets the process's.
    pub(crate) fn of_pool(&self, id: UpstreamId) -> &Self {
        self.upstreams.get(id).map_or(self, |it| it)
    }

    pub(crate) fn has_several_pools(&self) -> bool {
        self.upstreams.all.len() > 1
    }
}

impl BackendSpec {
    pub(crate) fn role(&self) -> PoolRole {
        PoolRole { weight: self.weight, backup: self.backup, down: self.down }
    }

    pub(crate) fn place_in(&self, upstream: &Upstream, position: usize) -> PoolPlace {
        PoolPlace { upstream: upstream.clone(), position, role: self.role(), is_leaving: false }
    }

    /// With no `places`, it is in the default pool.
    pub(crate) fn all_places(&self) -> Vec<PoolPlace> {
        match self.places.is_empty() {
            true => vec![self.place_in(&Upstream::default(), 0)],
            false => self.places.clone(),
        }
    }

    /// If the server lists models, and none of the configured ones: the first of each.
    pub(crate) fn lists_other_models<'a>(
        &'a self,
        facts: &'a EngineFacts,
    ) -> Option<(&'a str, &'a str)> {
        let listed = facts.models.as_deref()?;
        let own_name = |name: &'a String| self.model_names.get(name).unwrap_or(name);
        let is_listed = |name: &String| {
            let all =
                listed.iter().flat_map(|it| it.aliases.iter().chain([&it.name]).chain(&it.send_as));
            all.map(|it| untagged(it)).any(|it| it.eq_ignore_ascii_case(untagged(name)))
        };
        let (wanted, found) = (own_name(self.models.first()?), &listed.first()?.name);
        (!self.models.iter().map(own_name).any(is_listed)).then_some((wanted, found))
    }

    /// As its pools say, or else as it was found to be.
    pub(crate) fn nature(&self, facts: Option<&EngineFacts>) -> Nature {
        match (self.kind, facts) {
            (PoolKind::Engines, _) => Nature::Engine,
            (PoolKind::Plain, _) => Nature::Plain,
            (PoolKind::Auto, Some(facts))
                if facts.engine.is_recognised() || facts.models.is_some() =>
            {
                Nature::Engine
            }
            (PoolKind::Auto, facts) => facts.map(|facts| facts.nature).unwrap_or_default(),
        }
    }

    /// Whether it has a setting that only an engine has.
    fn is_stated_engine(&self) -> bool {
        self.engine.is_some()
            || self.on_demand.is_some()
            || self.api_key.is_some()
            || self.is_marked_paid()
            || !self.models.is_empty()
            || !self.model_names.is_empty()
    }

    /// Equal for two entries that mean one server.
    pub(crate) fn server(&self) -> String {
        let mut address = self.address.clone();
        if let Target::Tcp { host, .. } = &mut address.target
            && host == "localhost"
        {
            *host = "127.0.0.1".into();
        }
        format!("{} {address}", self.discover.name())
    }
}

/// What a pool is if it does not say.
pub(super) fn usual_kind(backends: &[BackendSpec], is_alone: bool) -> PoolKind {
    let has_engine = backends.iter().any(BackendSpec::is_stated_engine);
    if is_alone || has_engine { PoolKind::Engines } else { PoolKind::Auto }
}

/// Each server once, with its places in all pools. One that a pool lists twice stays two.
pub(super) fn merge<'a>(
    pools: impl Iterator<Item = (&'a Settings, &'a [Origin])>,
    reader: &mut Reader,
) -> Vec<(BackendSpec, Origin)> {
    let (mut all, mut by_server) = (Vec::<(BackendSpec, Origin)>::new(), HashMap::new());
    let mut ids = HashMap::new();
    for (pool, origins) in pools {
        let mut repeats = HashMap::<String, usize>::new();
        for (position, (spec, origin)) in pool.backends.iter().zip(origins).enumerate() {
            let repeat = *repeats.entry(spec.server()).and_modify(|it| *it += 1).or_default();
            let at = *by_server.entry((spec.server(), repeat)).or_insert(all.len());
            match all.get_mut(at) {
                Some((first, there)) => reconcile(first, spec, there, origin, reader),
                None => {
                    if let Some(there) = ids.insert(spec.id.clone(), origin.clone()) {
                        reader
                            .error(origin, format!("the backend at {there} is also `{}`", spec.id));
                    }
                    all.push((spec.clone(), origin.clone()));
                }
            }
            all[at].0.places.push(spec.place_in(&pool.upstream, position));
        }
    }
    for (spec, _) in &mut all {
        let is_any = |kind| spec.places.iter().any(|place| place.upstream.kind == kind);
        let kind = [PoolKind::Engines, PoolKind::Auto].into_iter().find(|&kind| is_any(kind));
        spec.kind = kind.unwrap_or(PoolKind::Plain);
    }
    all
}

fn reconcile(
    first: &mut BackendSpec,
    again: &BackendSpec,
    there: &Origin,
    origin: &Origin,
    reader: &mut Reader,
) {
    let must_agree = BACKEND_FIELDS
        .iter()
        .filter(|it| !OF_A_PLACE.contains(&it.key) && !RECONCILED.contains(&it.key));
    for field in must_agree.filter(|field| !(field.is_same)(first, again)) {
        let key = field.key;
        reader.error(
            origin,
            format!(
                "this is the server at {there} again, with another `{key}`; give both the same"
            ),
        );
    }
    let limits = [first.max_conns, again.max_conns].into_iter().filter(|&most| most > 0);
    first.max_conns = limits.min().unwrap_or(0);
    first.probe_key = first.probe_key.take().or_else(|| again.probe_key.clone());
    first.backup &= again.backup;
    first.down &= again.down;
}
