//! Who is in the fleet, and what each backend says about itself.
//!
//! pingora-load-balancing checks and updates a whole set in rounds, and knows only healthy or
//! not. Here each backend has tasks of its own, and the router hears why one is out.

mod addresses;
mod call_error;
pub(crate) mod client;
mod discovery;
mod gpus;
mod group;
mod inference_probe;
mod kubernetes;
mod leaving;
mod observer;
mod prober;
mod scraper;
mod switching;
mod watcher;
pub(crate) mod web;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use futures_util::future::{join, join_all};
use http::HeaderValue;
use parking_lot::Mutex;
use pingora::http::RequestHeader;
use pingora::upstreams::peer::HttpPeer;
use tokio::sync::Notify;
use tokio::time::timeout;

pub(crate) use self::call_error::CallError;
use self::client::{EngineCall, EngineClient};
pub(crate) use self::gpus::GpuReading;
use self::gpus::Gpus;
use self::group::Group;
use self::leaving::Past;
use self::observer::Observer;
use self::prober::Prober;
use self::switching::Processes;
pub(crate) use self::watcher::Watcher;
use crate::api::OrderCheck;
use crate::clock::Clock;
use crate::config::{Address, BackendSpec, Discover, Secret, Settings};
use crate::engines::{Engine, EngineFacts, EngineReply, Gauges, Nature, Probe};
use crate::routing::{Backend, FirstLook, Router};
use crate::waiters::Waiters;

/// How long a change of members waits for DNS, and then for the newcomers. The watcher does the rest.
const PATIENCE: Duration = Duration::from_secs(2);
/// Nearly every request has ended by then.
const LONGEST_REQUEST: Duration = Duration::from_secs(600);
const RESOLVE_LIMIT: Duration = Duration::from_secs(15);
const REFRESH_EVERY: Duration = Duration::from_secs(1);
const REFRESH_LIMIT: Duration = Duration::from_secs(1);

pub(crate) struct Fleet {
    pub(crate) gpus: Gpus,
    pub(crate) processes: Arc<Processes>,
    /// Woken by each probe, list of models and change of members.
    pub(crate) waiters: Waiters,
    router: Arc<Router>,
    clock: Clock,
    groups: Mutex<Vec<Group>>,
    /// The groups' observers by id, for the proxy to read without a lock.
    by_id: ArcSwap<HashMap<String, Arc<Observer>>>,
    /// Those that have just left, for a request that had chosen one a moment before.
    retired: Mutex<Vec<(Instant, Arc<Observer>)>>,
    /// Saved additions that the next `apply` takes in.
    restored: Mutex<Vec<BackendSpec>>,
    past: Mutex<Past>,
    members_changed: Notify,
    refreshed_at: tokio::sync::Mutex<Option<Instant>>,
}

impl Fleet {
    pub(crate) fn new(router: Arc<Router>, clock: Clock) -> Self {
        Self {
            gpus: Gpus::default(),
            processes: Arc::default(),
            waiters: Waiters::default(),
            router,
            clock,
            groups: Mutex::default(),
            by_id: ArcSwap::default(),
            retired: Mutex::default(),
            restored: Mutex::default(),
            past: Mutex::default(),
            members_changed: Notify::new(),
            refreshed_at: tokio::sync::Mutex::default(),
        }
    }

    /// Makes the backends of `settings` the members, beside those added over HTTP.
    pub(crate) async fn apply(&self, settings: &Arc<Settings>) {
        let is_needed = settings.backends.iter().any(|it| it.on_demand.is_some());
        let processes = self.processes.clone();
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || processes.open(is_needed)).await
        {
            log::error!("no engine can be run, as there is no folder for its files: {error}");
        }
        let before = self.groups.lock().clone();
        let is_configured = |id: &str| settings.backends.iter().any(|spec| spec.id == id);
        let restored = std::mem::take(&mut *self.restored.lock());
        let restored = restored.into_iter().filter(|spec| !is_configured(&spec.id));
        self.past.lock().add(settings);
        let configured = leaving::with_leaving(settings, &before)
            .into_iter()
            .map(|spec| Group::new(spec, false));
        let mut resolving = Vec::new();
        for group in configured.chain(restored.map(|spec| Group::new(spec, true))) {
            resolving.push(group.resolved(&before, settings.connect_timeout));
        }
        let groups = join_all(resolving).await;
        // At the start nothing serves yet, so waiting for a slow backend would help nobody.
        let newcomers = observers(&groups).filter(|new| {
            !before.is_empty() && !observers(&before).any(|old| Arc::ptr_eq(old, new))
        });
        // But saved state may put a backend to work before its first probe.
        let in_use = observers(&groups).filter(|it| before.is_empty() && !it.client.spec().down);
        let checks = Vec::from_iter(in_use.map(|it| it.client.check_address()));
        let _ = timeout(PATIENCE, join_all(checks)).await;
        let looks = first_looks(newcomers.cloned().collect()).await;
        self.change(looks, |current| {
            current.retain(|old| old.added && groups.iter().all(|new| new.spec.id != old.spec.id));
            current.splice(..0, groups);
        });
    }

    /// Adds a backend, in place of any with the same id.
    pub(crate) async fn add(&self, spec: BackendSpec) -> Result<(), CallError> {
        let addrs = addresses::resolve(&spec.address, PATIENCE).await?;
        let mut group = Group::new(spec, true);
        group.update(Ok(addrs), self.router.settings().connect_timeout, true);
        let looks = first_looks(group.observers.clone()).await;
        self.change(looks, |current| {
            current.retain(|old| old.spec.id != group.spec.id);
            current.push(group);
        });
        Ok(())
    }

    /// A configured backend comes back at the next reload.
    pub(crate) fn remove(&self, id: &str) -> bool {
        self.change(Vec::new(), |current| {
            current.extract_if(.., |group| group.spec.id == id).count() > 0
        })
    }

    pub(crate) fn added(&self) -> Vec<BackendSpec> {
        let groups = self.groups.lock();
        let added = groups
            .iter()
            .filter(|group| group.added)
            .map(|group| BackendSpec { places: group.places.clone(), ..group.spec.clone() });
        added.chain(self.restored.lock().iter().cloned()).collect()
    }

    pub(crate) fn restore_added(&self, specs: Vec<BackendSpec>) {
        *self.restored.lock() = specs;
    }

    /// Lists every backend's models now. Callers that come together share one round.
    pub(crate) async fn refresh_models(&self) {
        let mut refreshed_at = self.refreshed_at.lock().await;
        if refreshed_at.is_some_and(|at| at.elapsed() < REFRESH_EVERY) {
            return;
        }
        // Also set beforehand, because the caller may hang up halfway.
        *refreshed_at = Some(Instant::now());
        let mut refreshes = Vec::new();
        for observer in self.watched().into_iter().filter(|it| !it.is_plain()) {
            refreshes.push(self.refresh(observer));
        }
        let _ = timeout(REFRESH_LIMIT, join_all(refreshes)).await;
        *refreshed_at = Some(Instant::now());
    }

    async fn refresh(&self, observer: Arc<Observer>) {
        if observer.discover().await.is_ok() {
            self.report(&observer, None);
        }
    }

    /// Where the proxy reaches a backend, and its `Host` header. Ask for each attempt: it also tells
    /// that the backend is in use.
    pub(crate) fn peer(&self, backend: &Backend) -> Option<(Box<HttpPeer>, HeaderValue)> {
        let (by_id, member) = (self.by_id.load(), backend.member());
        // A reload may have given its id to another server since it was chosen.
        let is_it =
            |it: &&Arc<Observer>| it.client.spec().address.target == member.spec.address.target;
        let retired = || {
            let all = self.retired.lock();
            let lately = all.iter().filter(|(at, _)| at.elapsed() < PATIENCE).map(|(_, it)| it);
            lately.filter(is_it).find(|it| it.member_ids().any(|id| id == *backend.id)).cloned()
        };
        let current =
            [&*backend.id, &member.spec.id].into_iter().find_map(|id| by_id.get(id).filter(is_it));
        let observer = current.cloned().or_else(retired)?;
        observer.note_use();
        let client = &observer.client;
        Some((Box::new(client.peer().ok()?.clone()), client.host.clone()?))
    }

    /// One call to one backend.
    pub(crate) async fn call(
        &self,
        id: &str,
        call: &EngineCall<'_>,
    ) -> Result<EngineReply, CallError> {
        self.observer(id).ok_or_else(gone)?.client.call(call).await
    }

    /// The same for a request that is written already, and gets no key.
    pub(crate) async fn send(
        &self,
        id: &str,
        head: RequestHeader,
        body: &[u8],
        timeout: Duration,
    ) -> Result<EngineReply, CallError> {
        self.observer(id).ok_or_else(gone)?.client.send(head, body, timeout).await
    }

    /// Probes a backend now, since it may just have been restarted.
    pub(crate) async fn probe(&self, id: &str) {
        let is_it = |it: &Arc<Observer>| {
            crate::routing::is_part_of(it.id(), id) && it.client.spec().on_demand.is_none()
        };
        for observer in self.watched().into_iter().filter(is_it) {
            if let Ok(probe @ Some(_)) = timeout(PATIENCE, observer.probe()).await {
                self.report(&observer, probe);
            }
        }
    }

    /// Asks the backends of a pool that was found plain whether they still are.
    pub(crate) async fn look_again(&self, pool: &Settings) {
        let backends = self.router.backends_of(pool);
        let serving = backends.iter().filter(|it| it.is_available(self.clock.now()));
        let looks = serving.filter_map(|it| self.observer(&it.id)).map(async |observer| {
            observer.look_again().await;
            self.report(&observer, None);
        });
        join_all(Vec::from_iter(looks)).await;
    }

    /// Whether a backend moves later system messages to the front. `None` if it gave no answer.
    pub(crate) async fn hoists(&self, id: &str, check: &OrderCheck) -> Option<bool> {
        let count = async |body: &str| {
            let call =
                EngineCall { timeout: PATIENCE, ..EngineCall::post(check.path, body.as_bytes()) };
            self.call(id, &call).await.ok()
        };
        let (as_sent, as_hoisted) = join(count(&check.as_sent), count(&check.as_hoisted)).await;
        OrderCheck::shows_hoisting(&as_sent?, &as_hoisted?)
    }

    /// Resolves a backend's name now.
    async fn look_up_again(&self, id: &str) {
        let group = self.groups.lock().iter().find(|it| it.spec.id == id && it.has_name()).cloned();
        if let Some(group) = group {
            self.resolve(group).await;
        }
    }

    async fn resolve(&self, group: Group) {
        let answer = addresses::resolve(&group.spec.address, RESOLVE_LIMIT).await;
        self.regroup(group, |group, timeout| group.update(answer, timeout, false)).await;
    }

    /// `update` is handed the time to connect, and returns whether it changed the group.
    async fn regroup(&self, mut group: Group, update: impl FnOnce(&mut Group, Duration) -> bool) {
        let before = group.observers.clone();
        if !update(&mut group, self.router.settings().connect_timeout) {
            return;
        }
        let serving =
            group.observers.iter().filter(|it| !it.client.spec().down && it.unresolved.is_none());
        log::info!("backend {} now has {} member(s)", group.spec.id, serving.count());
        let is_new = |new: &&Arc<Observer>| !before.iter().any(|old| Arc::ptr_eq(old, new));
        let looks = first_looks(group.observers.iter().filter(is_new).cloned().collect()).await;
        self.change(looks, |current| {
            if let Some(same) = current.iter_mut().find(|old| old.spec == group.spec) {
                same.observers = group.observers;
            }
        });
    }

    fn observer(&self, id: &str) -> Option<Arc<Observer>> {
        self.by_id.load().get(id).cloned()
    }

    fn watched(&self) -> Vec<Arc<Observer>> {
        observers(&self.groups.lock()).filter(|o| !o.client.spec().down).cloned().collect()
    }

    /// Edits the members, and hands them to the router with what is known of the newcomers.
    fn change<T>(&self, looks: Vec<Look>, edit: impl FnOnce(&mut Vec<Group>) -> T) -> T {
        let mut groups = self.groups.lock();
        let before = Vec::from_iter(observers(&groups).cloned());
        let result = edit(&mut groups);
        let (staying, mut retired) =
            (HashSet::<_>::from_iter(observers(&groups).map(Arc::as_ptr)), self.retired.lock());
        retired.retain(|(at, _)| at.elapsed() < PATIENCE);
        let gone = before.into_iter().filter(|it| !staying.contains(&Arc::as_ptr(it)));
        retired.extend(gone.map(|it| (Instant::now(), it)));
        drop(retired);
        let by_id = observers(&groups).flat_map(|o| o.member_ids().map(|id| (id, o.clone())));
        self.by_id.store(Arc::new(by_id.collect()));
        let members = groups.iter().flat_map(Group::members);
        let mut first_looks = Vec::new();
        for (observer, probe) in looks {
            let facts = observer.facts();
            let look = |id| FirstLook { id, facts: facts.clone(), probe: probe.clone() };
            first_looks.extend(observer.member_ids().map(look));
        }
        self.router.swap_backends(members.collect(), first_looks, self.clock.now());
        self.members_changed.notify_one();
        self.waiters.wake();
        result
    }

    /// Passes on a probe, or else the facts, unless the backend was replaced in the meantime.
    fn report(&self, observer: &Arc<Observer>, probe: Option<Probe>) {
        if observer.client.take_has_moved() {
            self.change(Vec::new(), |_| {});
        }
        let _unchanging = self.groups.lock();
        if self.observer(observer.id()).is_some_and(|member| Arc::ptr_eq(&member, observer)) {
            self.backends_of(observer).for_each(|it| self.tell_of(&it, observer, probe.clone()));
            self.waiters.wake();
        }
    }

    /// `all` has those of each rank. A server whose ranks have changed is split again first.
    fn report_gauges(&self, observer: &Arc<Observer>, all: Vec<Gauges>) {
        let before = observer.ranks.swap(all.len(), Relaxed);
        if before != all.len() {
            log::info!("backend {} has {} data-parallel rank(s)", observer.id(), all.len());
            let first = self.router.backend(observer.id());
            let is_up = first.as_ref().is_some_and(|it| it.condition(self.clock.now()).can_serve());
            self.change(vec![(observer.clone(), is_up.then_some(Probe::Up))], |_| {});
            if first.is_some_and(|first| first.is_drained()) {
                self.router.set_drained(observer.id(), true);
            }
        }
        for (backend, gauges) in self.backends_of(observer).zip(all) {
            self.router.report_gauges(&backend, gauges, self.clock.now());
        }
    }

    /// The names in Kubernetes whose Pods could not be listed, each with the reason.
    pub(crate) fn unlisted(&self) -> Vec<String> {
        let groups = self.groups.lock();
        let all = observers(&groups).filter(|it| it.client.spec().discover != Discover::Dns);
        all.filter_map(|it| Some(format!("{}: {}", it.id(), it.unresolved.as_ref()?))).collect()
    }

    fn backends_of(&self, observer: &Observer) -> impl Iterator<Item = Arc<Backend>> {
        observer.member_ids().map_while(|id| self.router.backend(&id))
    }

    fn tell_of(&self, backend: &Backend, observer: &Observer, probe: Option<Probe>) {
        let known = backend.facts();
        // The router takes a model that it has sent a request for as loaded, so after one, an
        // unchanged "not loaded" is news.
        let is_news = |facts: &Arc<EngineFacts>| {
            let has_unloaded = || facts.models.iter().flatten().any(|m| m.loaded == Some(false));
            known.as_ref() != Some(facts)
                || (observer.was_used_within(LONGEST_REQUEST) && has_unloaded())
        };
        let was_plain = known.as_ref().is_some_and(|it| it.nature == Nature::Plain);
        let is_due = probe.is_none() || known.is_none() || was_plain;
        if let Some(facts) = is_due.then(|| observer.facts()).flatten().filter(is_news) {
            self.router.report_facts(backend, Arc::unwrap_or_clone(facts));
        }
        if let Some(probe) = probe {
            self.router.report_probe(backend, probe, self.clock.now());
        }
    }
}

type Look = (Arc<Observer>, Option<Probe>);

fn gone() -> CallError {
    CallError::Unreachable("it has left the fleet".into())
}

fn observers(groups: &[Group]) -> impl Iterator<Item = &Arc<Observer>> {
    groups.iter().flat_map(|group| &group.observers)
}

async fn first_looks(newcomers: Vec<Arc<Observer>>) -> Vec<Look> {
    let mut looks = Vec::new();
    for observer in newcomers {
        // A probe alone cannot tell whether an engine on demand is awake.
        if !observer.client.spec().down && observer.client.spec().on_demand.is_none() {
            looks.push(first_look(observer));
        }
    }
    join_all(looks).await
}

async fn first_look(observer: Arc<Observer>) -> Look {
    let asked = join(timeout(PATIENCE, observer.probe()), timeout(PATIENCE, observer.discover()));
    let probe = match asked.await {
        (Ok(Some(Probe::Up)), Ok(Err(CallError::Misconfigured(reason)))) => {
            Some(Probe::Misconfigured(reason))
        }
        (probe, _) => probe.ok().flatten(),
    };
    (observer, probe)
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Unidentified {
    #[error(transparent)]
    Call(#[from] CallError),
    #[error("it answers, but lists no models and is no engine that dio knows")]
    NoEngine,
    #[error("it wants a key; name a variable that holds it with --api-key-env")]
    WantsKey,
}

/// What runs at `address`, for `dio init`. An engine that is still loading has no models yet.
pub(crate) async fn identify(
    address: Address,
    key: Option<Secret>,
) -> Result<EngineFacts, Unidentified> {
    let client = EngineClient::to(address, key).await?;
    match discovery::discover(&client, None).await {
        Ok(facts) if facts.models.is_some() || facts.engine.is_recognised() => Ok(facts),
        Ok(facts) if facts.wants_key => Err(Unidentified::WantsKey),
        Ok(_) => Err(Unidentified::NoEngine),
        Err(CallError::Unreachable(_))
            if Prober::default().probe(&client, Engine::default()).await
                == Some(Probe::Loading) =>
        {
            Ok(EngineFacts::default())
        }
        Err(error) => Err(error.into()),
    }
}
