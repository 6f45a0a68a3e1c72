//! Which backends serve which model, and what a name means. Never another model.
//!
//! A name is, in this order: a listed model, a plain alias, another spelling of a listed model, a
//! model that the config names, or the match of the pattern with the most fixed characters and
//! then the fewest `*`. A backend that refuses to list its models accepts any name.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::absences::{Absences, FleetByAddress, address_of};
use super::undescribed::Undescribed;
use crate::config::{Alias, PoolPlace, Settings, UnknownModel, Upstream, untagged};
use crate::engines::{ModelFacts, Nature};
use crate::model::Instant;
use crate::routing::fleet::backend::{Backend, BackendState};
use crate::routing::fleet::replica::Replica;
use crate::routing::pool::Pool;

/// The name under which a backend keeps what it learns from models that it does not list.
pub(crate) const UNNAMED: &str = "";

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

/// Those of one upstream.
pub(crate) struct Models {
    upstream: Upstream,
    pub(crate) nature: Nature,
    /// With the models that are expected back, whose pools may be empty.
    pub(crate) listed: BTreeMap<String, Arc<Pool>>,
    absences: Absences,
    /// When the pools must be rebuilt even if nothing has changed.
    pub(crate) review_at: Option<Instant>,
    /// Other names that engines accept, with the listed name for each.
    engine_aliases: HashMap<String, String>,
    /// The same for names in lower case, on engines that ignore case, and for names without their
    /// organisation.
    by_lower_case: HashMap<String, String>,
    by_last_part: HashMap<String, String>,
    /// Backends that do not list their models.
    pub(super) unlisted: Arc<Pool>,
    pub(crate) everyone: Arc<Pool>,
    pub(crate) undescribed: Undescribed,
    undiscovered: bool,
}

impl Models {
    pub(super) fn new(upstream: Upstream) -> Self {
        Self {
            nature: Nature::Unknown,
            listed: BTreeMap::new(),
            absences: Absences::default(),
            review_at: None,
            by_lower_case: HashMap::new(),
            by_last_part: HashMap::new(),
            engine_aliases: HashMap::new(),
            unlisted: Pool::new(None, &upstream),
            everyone: Pool::new(None, &upstream),
            undescribed: Undescribed::default(),
            undiscovered: false,
            upstream,
        }
    }

    /// Pools whose model is still served, or may soon be again, are kept with their waiters and
    /// what they have learned.
    pub(crate) fn rebuilt(
        &self,
        members: &[(Arc<Backend>, PoolPlace)],
        settings: &Settings,
        now: Instant,
    ) -> Self {
        let mut by_name: BTreeMap<String, Vec<Replica>> = BTreeMap::new();
        let (mut unlisted, mut everyone, mut undiscovered) = (Vec::new(), Vec::new(), false);
        let (mut sources, mut unready) = (FleetByAddress::default(), Vec::new());
        let before = self.everyone.replicas.load();
        let before = HashSet::<usize>::from_iter(before.all.iter().map(|it| it.backend.number()));
        let (mut nature, mut undescribed) = (Nature::Unknown, Vec::new());
        for (backend, place) in members {
            let (mut state, mut is_described) = (backend.lock(), true);
            nature = nature.max(state.nature());
            undescribed.extend(state.facts().is_none().then(|| backend.clone()));
            let any = Replica {
                backend: backend.clone(),
                role: place.role,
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
                None => {
                    is_described = false;
                    undiscovered |= !state.spec().down && !place.role.down;
                    unready.extend(state.member().is_withdrawn_pod().then_some(backend));
                }
            }
            drop(state);
            sources.add(backend, is_described, !before.contains(&backend.number()));
            everyone.push(any);
        }
        let mut absences = self.absences.clone();
        for (_, pool) in self.listed.iter().filter(|(name, _)| !by_name.contains_key(*name)) {
            absences.begin(pool, &sources, now);
        }
        let mut pool_of = |name: &String| {
            let known = absences.end(name).or_else(|| self.listed.get(name).cloned());
            (name.clone(), known.unwrap_or_else(|| Pool::new(Some(name), &self.upstream)))
        };
        let mut listed = BTreeMap::from_iter(by_name.keys().map(&mut pool_of));
        // Pods that were never ready may have any model, unless their forerunners said which.
        let known = absences.expected_from();
        undiscovered |= unready.into_iter().any(|backend| {
            !sources.has_described_beside(backend) && !known.contains(&*address_of(backend))
        });
        let may_return = |pool: &Pool| pool.waiting() > 0 && (undiscovered || !unlisted.is_empty());
        absences.review(&sources, may_return, now).iter().for_each(|pool| pool.close());
        by_name.extend(absences.iter().map(|(name, _)| (name.clone(), Vec::new())));
        for any in &unlisted {
            let mut state = any.backend.lock();
            for (name, replicas) in &mut by_name {
                replicas.push(Replica { state: state.model(name, settings), ..any.clone() });
            }
        }
        for (name, absence) in absences.iter() {
            absence.pool.set_replicas(by_name.remove(name).unwrap_or_default());
        }
        listed.values().zip(by_name.into_values()).for_each(|(pool, all)| pool.set_replicas(all));
        let expected = absences.iter().filter(|(_, absence)| absence.is_expected());
        listed.extend(expected.map(|(name, absence)| (name.clone(), absence.pool.clone())));
        for (pool, replicas) in [(&self.unlisted, unlisted), (&self.everyone, everyone)] {
            if replicas.is_empty() { pool.close() } else { pool.set_replicas(replicas) }
        }
        let ignores_case = |pool: &Pool| pool.replicas.load().all.iter().any(|it| it.ignores_case);
        let caseless = listed.iter().filter(|(_, pool)| ignores_case(pool)).map(|(name, _)| name);
        let last_part = |name: &str| name.rsplit('/').next().unwrap_or_default().to_owned();
        Self {
            upstream: self.upstream.clone(),
            nature,
            by_lower_case: unambiguous(caseless.map(|it| (it.to_ascii_lowercase(), it.clone()))),
            by_last_part: unambiguous(listed.keys().map(|it| (last_part(it), it.clone()))),
            listed,
            review_at: absences.next_review(now),
            absences,
            engine_aliases: engine_aliases(members.iter().map(|(backend, _)| backend)),
            unlisted: self.unlisted.clone(),
            everyone: self.everyone.clone(),
            undescribed: Undescribed(undescribed.into()),
            undiscovered,
        }
    }

    pub(crate) fn resolve(
        &self,
        name: Option<&str>,
        settings: &Settings,
    ) -> Result<Arc<Pool>, ModelError> {
        self.pool_for(name, settings).cloned().ok_or_else(|| {
            let mut present = self.present();
            let is_ambiguous = self.meant(name, settings).is_none() && present.nth(1).is_some();
            match is_ambiguous {
                true => ModelError::Ambiguous { on_offer: self.names() },
                false if self.undiscovered => ModelError::Undiscovered,
                false => ModelError::Unknown { on_offer: self.names() },
            }
        })
    }

    pub(crate) fn pool_for(&self, name: Option<&str>, settings: &Settings) -> Option<&Arc<Pool>> {
        let forwards = settings.unknown_model == UnknownModel::Forward;
        let found = match self.meant(name, settings) {
            Some(name) => self.listed.get(name).or_else(|| {
                self.find(self.alias(Some(name), settings).map_or(name, |alias| &alias.model))
            }),
            None => match self.present().take(2).collect::<Vec<_>>()[..] {
                [(_, only)] => Some(only),
                [] => self.listed.values().next().filter(|_| self.listed.len() == 1),
                _ => return forwards.then_some(&self.everyone),
            },
        };
        match found {
            // A backend that is about to list its models may have this one.
            Some(pool) => Some(pool).filter(|pool| !(self.undiscovered && pool.is_empty())),
            None if forwards => Some(&self.everyone),
            None => Some(&self.unlisted).filter(|pool| !pool.is_empty()),
        }
    }

    /// The alias that a request for `name` goes by. Nothing else chooses one.
    pub(crate) fn alias<'a>(
        &self,
        name: Option<&str>,
        settings: &'a Settings,
    ) -> Option<&'a Arc<Alias>> {
        let aliases = Some(&settings.model_aliases).filter(|all| !all.is_empty())?;
        let name = self.meant(name, settings)?;
        if let Some(exact) = aliases.named(name).filter(|_| !self.listed.contains_key(name)) {
            return Some(exact);
        }
        let own = aliases.named(untagged(name));
        match self.find(name) {
            // It can only add its defaults.
            Some(pool) => {
                own.filter(|own| self.find(&own.model).is_some_and(|it| Arc::ptr_eq(it, pool)))
            }
            // A model that the settings speak of is itself, also while its backends are away.
            None => {
                own.or_else(|| aliases.matching(name).filter(|_| !settings.mentions_model(name)))
            }
        }
    }

    /// The name of the model that is asked for, after the default and the aliases.
    pub(crate) fn unaliased<'a>(
        &self,
        name: Option<&'a str>,
        settings: &'a Settings,
    ) -> Option<&'a str> {
        self.alias(name, settings).map(|alias| &*alias.model).or(self.meant(name, settings))
    }

    /// None while a backend has yet to list its models.
    pub(crate) fn aliases_to_nothing<'a>(&self, settings: &'a Settings) -> Vec<&'a Arc<Alias>> {
        let can_tell = !self.undiscovered && !self.everyone.is_empty();
        let is_unserved = |alias: &Alias| self.pool_for(Some(&alias.name), settings).is_none();
        settings.model_aliases.iter().filter(|alias| can_tell && is_unserved(alias)).collect()
    }

    /// The pool that gets the names which no backend lists.
    pub(super) fn for_others(&self) -> &Arc<Pool> {
        if self.unlisted.is_empty() { &self.everyone } else { &self.unlisted }
    }

    pub(crate) fn pools(&self) -> impl Iterator<Item = &Arc<Pool>> {
        self.listed.values().chain([&self.unlisted, &self.everyone])
    }

    /// The name that was given, or else the default. `None` asks for the only model.
    fn meant<'a>(&self, name: Option<&'a str>, settings: &'a Settings) -> Option<&'a str> {
        let given = name.filter(|&name| !is_default(name) || self.listed.contains_key(name));
        given.or(settings.default_model.as_deref())
    }

    fn find(&self, name: &str) -> Option<&Arc<Pool>> {
        let name = untagged(name);
        (self.listed.get(name))
            .or_else(|| self.listed.get(self.engine_aliases.get(name)?))
            .or_else(|| self.listed.get(self.by_lower_case.get(&name.to_ascii_lowercase())?))
            .or_else(|| self.listed.get(self.by_last_part.get(name)?))
    }

    /// The models that some backend lists now.
    fn present(&self) -> impl Iterator<Item = (&String, &Arc<Pool>)> {
        self.listed.iter().filter(|(name, _)| !self.absences.contains(name))
    }

    fn names(&self) -> Vec<String> {
        self.present().map(|(name, _)| name.clone()).collect()
    }
}

pub(crate) fn is_default(name: &str) -> bool {
    matches!(name, "" | "default" | "dio-default")
}

/// Pools that have a backend in common, be it by way of others, count clients' shares together.
pub(super) fn join_shares<'a>(pools: impl Iterator<Item = &'a Arc<Pool>>) {
    let mut groups: Vec<(HashSet<usize>, Vec<&Pool>)> = Vec::new();
    for pool in pools.filter(|pool| !pool.is_empty()) {
        let numbers: HashSet<_> =
            pool.replicas.load().all.iter().map(|it| it.backend.number()).collect();
        let touched = groups.extract_if(.., |(others, _)| !others.is_disjoint(&numbers));
        let joined = touched.reduce(|mut all, (numbers, pools)| {
            all.0.extend(numbers);
            all.1.extend(pools);
            all
        });
        let mut group = joined.unwrap_or_default();
        group.0.extend(numbers);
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

fn engine_aliases<'a>(backends: impl Iterator<Item = &'a Arc<Backend>>) -> HashMap<String, String> {
    let mut meanings = Vec::new();
    let mut add = |alias: &str, name: &str| meanings.push((untagged(alias).into(), name.into()));
    for backend in backends {
        for model in backend.facts().iter().flat_map(|facts| facts.models.iter().flatten()) {
            let aliases = model.aliases.iter().chain(&model.send_as);
            aliases.for_each(|alias| add(alias, untagged(&model.name)));
        }
        backend.member().spec.model_names.iter().for_each(|(name, own)| add(own, untagged(name)));
    }
    unambiguous(meanings)
}

/// Listed names by another name for them. One that means different models is left out.
fn unambiguous(meanings: impl IntoIterator<Item = (String, String)>) -> HashMap<String, String> {
    let mut all: HashMap<String, Option<String>> = HashMap::new();
    for (alias, name) in meanings {
        all.entry(alias).or_insert_with(|| Some(name.clone())).take_if(|other| *other != name);
    }
    all.into_iter().filter_map(|(alias, name)| Some((alias, name?))).collect()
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
