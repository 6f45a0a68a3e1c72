//! Which backends serve which model, and what a name means. Never another model.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::backend::BackendState;
use super::{Backend, Pool, Replica};
use crate::config::{Settings, UnknownModel};
use crate::engines::ModelFacts;

/// The name under which models that no backend lists are counted.
const OTHER: &str = "other";
/// The name under which a backend keeps what it learns from them.
pub(super) const UNNAMED: &str = "";

#[derive(Debug, PartialEq)]
pub(crate) enum ModelError {
    /// A backend has not told its models yet.
    Undiscovered,
    Unknown {
        on_offer: Vec<String>,
    },
    /// No name was given, and there are several models.
    Ambiguous {
        on_offer: Vec<String>,
    },
}

pub(super) struct Models {
    pub(super) listed: BTreeMap<String, Arc<Pool>>,
    by_salt: HashMap<u64, Arc<Pool>>,
    /// Other names that engines accept, with the listed name for each.
    engine_aliases: HashMap<String, String>,
    /// Backends that do not list their models.
    unlisted: Arc<Pool>,
    pub(super) everyone: Arc<Pool>,
    undiscovered: bool,
}

impl Default for Models {
    fn default() -> Self {
        Self {
            listed: BTreeMap::new(),
            by_salt: HashMap::new(),
            engine_aliases: HashMap::new(),
            unlisted: Pool::new(OTHER),
            everyone: Pool::new(OTHER),
            undiscovered: false,
        }
    }
}

impl Models {
    /// Pools whose model is still served are kept, with what they have learned.
    pub(super) fn rebuilt(&self, backends: &[Arc<Backend>], settings: &Settings) -> Self {
        let mut by_name: BTreeMap<String, Vec<Replica>> = BTreeMap::new();
        let (mut unlisted, mut everyone, mut undiscovered) = (Vec::new(), Vec::new(), false);
        for backend in backends {
            let mut state = backend.lock();
            let any = Replica {
                backend: backend.clone(),
                model: None,
                is_renamed: false,
                send_as: None,
                context: None,
                digest: None,
                cannot_continue: false,
                ignores_case: state.engine().quirks().model_names_ignore_case,
                state: state.model(UNNAMED, settings),
            };
            match named_replicas(&any, &mut state, settings) {
                Some(named) => {
                    for (name, replica) in named {
                        by_name.entry(name).or_default().push(replica);
                    }
                }
                None if state.facts().is_some() => unlisted.push(any.clone()),
                None => undiscovered |= !state.spec().down,
            }
            everyone.push(any);
        }
        for (_, pool) in self.listed.iter().filter(|(name, _)| !by_name.contains_key(*name)) {
            pool.set_replicas(Vec::new());
        }
        for any in &unlisted {
            let mut state = any.backend.lock();
            state.retain_models(|name| name == UNNAMED || by_name.contains_key(name));
            for (name, replicas) in &mut by_name {
                replicas.push(Replica { state: state.model(name, settings), ..any.clone() });
            }
        }
        let listed = by_name.into_iter().map(|(name, replicas)| {
            let pool = self.listed.get(&name).cloned().unwrap_or_else(|| Pool::new(&name));
            pool.set_replicas(replicas);
            (name, pool)
        });
        let listed: BTreeMap<_, _> = listed.collect();
        join_shares(&listed);
        self.unlisted.set_replicas(unlisted);
        self.everyone.set_replicas(everyone);
        let for_others = if self.unlisted.is_empty() { &self.everyone } else { &self.unlisted };
        Self {
            by_salt: listed.values().chain([for_others]).map(|it| (it.salt, it.clone())).collect(),
            listed,
            engine_aliases: engine_aliases(backends),
            unlisted: self.unlisted.clone(),
            everyone: self.everyone.clone(),
            undiscovered,
        }
    }

    pub(super) fn resolve(
        &self,
        name: Option<&str>,
        settings: &Settings,
    ) -> Result<Arc<Pool>, ModelError> {
        let name = match name {
            Some(name) if !is_default(name) || self.listed.contains_key(name) => name,
            _ => match &settings.default_model {
                Some(name) => name,
                None => return self.only_model(settings),
            },
        };
        let aliased = || self.find(settings.model_aliases.get(name)?);
        let exact = self.listed.get(name);
        let by_name = || self.find(name).filter(|_| !settings.model_aliases.contains_key(name));
        match exact.or_else(aliased).or_else(by_name) {
            Some(pool) => Ok(pool.clone()),
            None if settings.unknown_model == UnknownModel::Forward => Ok(self.everyone.clone()),
            None if !self.unlisted.is_empty() => Ok(self.unlisted.clone()),
            None if self.undiscovered => Err(ModelError::Undiscovered),
            None => Err(ModelError::Unknown { on_offer: self.names() }),
        }
    }

    /// Whether the pool is one model's, and not the one for any name that no backend lists.
    pub(super) fn is_listed(&self, pool: &Arc<Pool>) -> bool {
        !Arc::ptr_eq(pool, &self.unlisted) && !Arc::ptr_eq(pool, &self.everyone)
    }

    pub(super) fn with_salt(&self, salt: u64) -> Option<&Arc<Pool>> {
        self.by_salt.get(&salt)
    }

    pub(super) fn pools(&self) -> impl Iterator<Item = &Arc<Pool>> {
        self.listed.values().chain([&self.unlisted, &self.everyone])
    }

    fn only_model(&self, settings: &Settings) -> Result<Arc<Pool>, ModelError> {
        let mut pools = self.listed.values();
        match (pools.next(), pools.next()) {
            (Some(pool), None) => Ok(pool.clone()),
            _ if settings.unknown_model == UnknownModel::Forward => Ok(self.everyone.clone()),
            (Some(_), Some(_)) => Err(ModelError::Ambiguous { on_offer: self.names() }),
            _ if !self.unlisted.is_empty() => Ok(self.unlisted.clone()),
            _ if self.undiscovered => Err(ModelError::Undiscovered),
            _ => Err(ModelError::Unknown { on_offer: Vec::new() }),
        }
    }

    fn find(&self, name: &str) -> Option<&Arc<Pool>> {
        let name = untagged(name);
        let unique = |matches: &dyn Fn(&str, &Pool) -> bool| {
            let mut found = self.listed.iter().filter(|(key, pool)| matches(key, pool));
            found.next().filter(|_| found.next().is_none()).map(|(_, pool)| pool)
        };
        let ignores_case =
            |pool: &Pool| pool.replicas.load().all.iter().any(|one| one.ignores_case);
        (self.listed.get(name))
            .or_else(|| self.listed.get(self.engine_aliases.get(name)?))
            .or_else(|| unique(&|key, pool| key.eq_ignore_ascii_case(name) && ignores_case(pool)))
            .or_else(|| unique(&|key, _| key.rsplit('/').next() == Some(name)))
    }

    fn names(&self) -> Vec<String> {
        self.listed.keys().cloned().collect()
    }
}

pub(crate) fn is_default(name: &str) -> bool {
    matches!(name, "" | "default" | "dio-default")
}

pub(crate) fn untagged(name: &str) -> &str {
    match name.rsplit_once(':') {
        Some((model, tag)) if tag.eq_ignore_ascii_case("latest") => model,
        _ => name,
    }
}

/// Pools that have a backend in common, be it by way of others, count clients' shares together.
fn join_shares(pools: &BTreeMap<String, Arc<Pool>>) {
    let mut groups: Vec<(HashSet<usize>, Vec<&Pool>)> = Vec::new();
    for pool in pools.values() {
        let slots: HashSet<_> =
            pool.replicas.load().all.iter().map(|it| it.backend.slot()).collect();
        let touched = groups.extract_if(.., |(others, _)| !others.is_disjoint(&slots));
        let joined = touched.reduce(|mut all, (slots, pools)| {
            all.0.extend(slots);
            all.1.extend(pools);
            all
        });
        let mut group = joined.unwrap_or_default();
        group.0.extend(slots);
        group.1.push(pool);
        groups.push(group);
    }
    let mut kept = HashSet::new();
    for (_, pools) in groups {
        let before = pools.first().map(|pool| pool.shares.load_full());
        let shares = before.filter(|shares| kept.insert(Arc::as_ptr(shares))).unwrap_or_default();
        pools.iter().for_each(|pool| pool.shares.store(shares.clone()));
    }
}

/// A name that means different models on different backends is left out.
fn engine_aliases(backends: &[Arc<Backend>]) -> HashMap<String, String> {
    let mut meanings: HashMap<String, Option<String>> = HashMap::new();
    let mut add = |alias: &str, name: &str| {
        let meaning = meanings.entry(untagged(alias).into()).or_insert_with(|| Some(name.into()));
        meaning.take_if(|other| other != name);
    };
    for backend in backends {
        for model in backend.facts().iter().flat_map(|facts| facts.models.iter().flatten()) {
            let aliases = model.aliases.iter().chain(&model.send_as);
            aliases.for_each(|alias| add(alias, untagged(&model.name)));
        }
        backend.member().spec.model_names.iter().for_each(|(name, own)| add(own, untagged(name)));
    }
    meanings.into_iter().filter_map(|(alias, name)| Some((alias, name?))).collect()
}

/// A backend's replicas by their pool's name, or `None` if it names no models. What it kept for
/// other models is dropped.
fn named_replicas(
    any: &Replica,
    state: &mut BackendState,
    settings: &Settings,
) -> Option<Vec<(String, Replica)>> {
    let (member, facts) = (state.member().clone(), state.facts().cloned());
    let found = facts.as_ref().and_then(|facts| facts.models.as_deref());
    let renamed = &member.spec.model_names;
    let names: Vec<&String> = match (member.spec.models.as_slice(), found) {
        ([], Some(found)) => found.iter().map(|model| &model.name).collect(),
        ([], None) if renamed.is_empty() => return None,
        ([], None) => renamed.values().collect(),
        (configured, _) => {
            configured.iter().map(|name| renamed.get(name).unwrap_or(name)).collect()
        }
    };
    // In reverse, so that the first of two spellings counts.
    let described: HashMap<&str, &ModelFacts> =
        found.into_iter().flatten().rev().map(|model| (untagged(&model.name), model)).collect();
    let (mut seen, mut replicas) = (HashSet::new(), Vec::new());
    for name in names.into_iter().filter(|name| seen.insert(untagged(name))) {
        let key = untagged(name);
        let facts = described.get(key);
        let replica = Replica {
            model: Some(name.as_str().into()),
            send_as: facts.and_then(|model| model.send_as.as_deref()).map(Arc::from),
            context: facts.and_then(|model| model.context).filter(|&tokens| tokens > 0),
            digest: facts.and_then(|model| model.digest.as_deref()).map(Arc::from),
            cannot_continue: facts.is_some_and(|model| model.cannot_continue),
            state: state.model(key, settings),
            ..any.clone()
        };
        replica.state.lock().loaded = facts.and_then(|model| model.loaded).unwrap_or(true);
        let mut pools = renamed.iter().filter(|(_, own)| untagged(own) == key).peekable();
        if pools.peek().is_none() && !renamed.contains_key(key) {
            replicas.push((key.to_owned(), replica.clone()));
        }
        let replica = Replica { is_renamed: true, ..replica };
        replicas.extend(pools.map(|(pool, _)| (untagged(pool).to_owned(), replica.clone())));
    }
    state.retain_models(|name| name == UNNAMED || seen.contains(name));
    Some(replicas)
}
