//! Everything that is asked of one backend, and what it last answered.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::addresses::Host;
use super::call_error::CallError;
use super::client::EngineClient;
use super::discovery;
use super::prober::{self, Prober};
use super::scraper::{Scrape, Scraper};
use crate::config::{BackendSpec, PoolKind, PoolPlace};
use crate::engines::{Build, Engine, EngineFacts, Nature, Probe, SelfLoading};
use crate::routing::Member;

/// An engine that may sleep is scraped for this long after a request is sent. Long enough for the
/// request to show in a scrape.
const IN_USE_FOR: Duration = Duration::from_secs(2);
/// The time after a request within which its model is loaded.
const LONGEST_LOAD: Duration = Duration::from_secs(60);

/// How long a server that was found plain is trusted to be no engine.
const PLAIN_FOR: Duration = Duration::from_secs(1);

pub(super) struct Observer {
    pub(super) client: EngineClient,
    pub(super) host: Host,
    /// Why it has no address.
    pub(super) unresolved: Option<CallError>,
    /// Its data-parallel ranks, each of which is a member of the fleet.
    pub(super) ranks: AtomicUsize,
    prober: Prober,
    pub(super) scraper: Scraper,
    /// These two are of an engine on demand. The first is notified when its phase has changed.
    pub(super) switched: Notify,
    pub(super) is_found_sleepless: AtomicBool,
    used_at: Mutex<Option<Instant>>,
    /// Requests that come during a second look wait for it here.
    looked_again_at: tokio::sync::Mutex<Option<Instant>>,
    seen: Mutex<Observed>,
}

#[derive(Default)]
struct Observed {
    facts: Option<Arc<EngineFacts>>,
    /// It went away since `facts`, so another kind of engine may have the port now.
    stale: bool,
    /// Health routes are open, so a wrong key shows only in discovery.
    misconfigured: Option<String>,
    /// Of models that load on demand, by their listed digest.
    builds: HashMap<String, Build>,
}

impl Observer {
    pub(super) fn new(
        spec: &BackendSpec,
        host: Host,
        unresolved: Option<CallError>,
        connect_timeout: Duration,
    ) -> Self {
        let down = spec.down || host.pod.as_ref().is_some_and(|pod| pod.withdrawn.is_some());
        let spec = BackendSpec { id: host.id.clone(), down, ..spec.clone() };
        let addrs = unresolved.clone().map_or(Ok(host.addrs.as_slice()), Err);
        let client = EngineClient::new(spec, addrs, connect_timeout);
        Self {
            client,
            host,
            unresolved,
            ranks: AtomicUsize::new(1),
            prober: Prober::default(),
            scraper: Scraper::default(),
            switched: Notify::new(),
            is_found_sleepless: AtomicBool::new(false),
            used_at: Mutex::default(),
            looked_again_at: tokio::sync::Mutex::default(),
            seen: Mutex::default(),
        }
    }

    pub(super) fn id(&self) -> &str {
        &self.host.id
    }

    /// By rank. The first has the server's own.
    pub(super) fn member_ids(&self) -> impl ExactSizeIterator<Item = String> {
        let id =
            |rank| if rank == 0 { self.id().into() } else { format!("{}@rank{rank}", self.id()) };
        (0..self.ranks.load(Relaxed)).map(id)
    }

    pub(super) fn members(&self, places: &[PoolPlace]) -> Vec<Member> {
        let mut addrs = self.host.addrs.clone();
        let answering = self.client.answered_last().min(addrs.len());
        addrs.rotate_left(answering);
        let (spec, ids) = (self.client.spec(), self.member_ids());
        let ranks = ids.len();
        // The operator's limits are the whole server's.
        let part = |all: usize| if all == 0 { 0 } else { (all / ranks).max(1) };
        let (max_conns, slots) = (part(spec.max_conns), spec.slots.map(part));
        let member = |(rank, id)| Member {
            spec: BackendSpec {
                id,
                address: self.client.address().clone(),
                places: places.into(),
                max_conns,
                slots,
                ..spec.clone()
            },
            addrs: addrs.clone(),
            pod: self.host.pod.clone(),
            rank: (ranks > 1).then_some(rank),
        };
        ids.enumerate().map(member).collect()
    }

    /// `None` until it is configured or found.
    pub(super) fn engine(&self) -> Option<Engine> {
        self.client.spec().engine.or(self.seen.lock().facts.as_ref().map(|facts| facts.engine))
    }

    /// It is then asked nothing, but now and then whether it has become an engine.
    pub(super) fn is_plain(&self) -> bool {
        self.client.spec().nature(self.seen.lock().facts.as_deref()) == Nature::Plain
    }

    /// An ingress answers for an engine that is not there yet, and looks plain until it is.
    pub(super) async fn look_again(&self) {
        let mut last = self.looked_again_at.lock().await;
        if !self.is_plain() || last.is_some_and(|at| at.elapsed() < PLAIN_FOR) {
            return;
        }
        if discovery::seems_no_longer_plain(&self.client).await {
            // If this fails, so does the request.
            let _ = self.discover().await;
        }
        *last = Some(Instant::now());
    }

    pub(super) fn self_loading(&self) -> Option<&'static SelfLoading> {
        self.engine()?.profile().self_loading.as_ref()
    }

    pub(super) fn facts(&self) -> Option<Arc<EngineFacts>> {
        let seen = self.seen.lock();
        let mut facts = seen.facts.clone()?;
        if facts.engine.profile().self_loading.is_some() {
            for model in Arc::make_mut(&mut facts).models.iter_mut().flatten() {
                let build = model.digest.as_ref().and_then(|digest| seen.builds.get(digest));
                model.cannot_continue = !build.is_some_and(|build| build.continues);
                model.digest = build.and_then(|build| build.digest.clone()).or(model.digest.take());
            }
        }
        Some(facts)
    }

    /// Whether only its list says what is loaded, and a recent request may have evicted a model.
    pub(super) fn may_be_swapping_models(&self) -> bool {
        let facts = self.seen.lock().facts.clone().unwrap_or_default();
        self.self_loading().is_none()
            && self.was_used_within(LONGEST_LOAD)
            && facts.models.iter().flatten().any(|model| model.loaded == Some(false))
    }

    /// A request is on its way to the backend.
    pub(super) fn note_use(&self) {
        *self.used_at.lock() = Some(Instant::now());
    }

    pub(super) fn was_used_within(&self, span: Duration) -> bool {
        self.used_at.lock().is_some_and(|at| at.elapsed() < span)
    }

    /// `None` if the gateway could not ask.
    pub(super) async fn probe(&self) -> Option<Probe> {
        // What it is decides how it is probed. If this fails, so does the probe.
        if self.client.spec().kind == PoolKind::Auto && self.is_stale() {
            let _ = self.discover().await;
        }
        let probe = if self.is_plain() {
            prober::connect(&self.client).await?
        } else {
            self.client.check_address().await;
            self.prober.probe(&self.client, self.engine().unwrap_or_default()).await?
        };
        let mut seen = self.seen.lock();
        if matches!(probe, Probe::Down(_) | Probe::Misconfigured(_)) {
            seen.stale = true;
            self.scraper.reset();
        }
        Some(match (probe, &seen.misconfigured) {
            (Probe::Up, Some(reason)) => Probe::Misconfigured(reason.clone()),
            // Its health route stays green.
            (Probe::Up, None) if self.scraper.is_asleep() && !self.may_sleep() => {
                Probe::Down("it is asleep".into())
            }
            (probe, _) => probe,
        })
    }

    fn may_sleep(&self) -> bool {
        self.client.spec().on_demand.as_ref().is_some_and(|it| it.sleep)
    }

    /// Whether it must be discovered before its kind and models are trusted.
    pub(super) fn is_stale(&self) -> bool {
        let seen = self.seen.lock();
        seen.stale || seen.facts.is_none()
    }

    pub(super) fn note_stopped(&self) {
        self.seen.lock().stale = true;
        self.scraper.reset();
    }

    pub(super) async fn help_recover(&self) {
        self.prober.help_recover(&self.client, self.engine().unwrap_or_default()).await;
    }

    /// On an error, the last facts stand.
    pub(super) async fn discover(&self) -> Result<(), CallError> {
        if self.client.spec().kind == PoolKind::Plain {
            self.seen.lock().facts.get_or_insert_default();
            return Ok(());
        }
        self.client.check_address().await;
        let (before, stale) = {
            let seen = self.seen.lock();
            (seen.facts.clone(), seen.stale)
        };
        let found = discovery::discover(&self.client, before.as_deref().filter(|_| !stale)).await;
        let found = found.map(|mut found| {
            // An engine that answers oddly for a moment must not be opened to all.
            let spec = self.client.spec();
            if spec.kind == PoolKind::Auto && spec.nature(before.as_deref()) == Nature::Engine {
                found.nature = Nature::Engine;
            }
            before.filter(|before| !found.is_news_after(before)).unwrap_or_else(|| Arc::new(found))
        });
        let mut seen = self.seen.lock();
        match &found {
            Err(CallError::Shortage(_)) => {}
            Err(CallError::Misconfigured(reason)) => seen.misconfigured = Some(reason.clone()),
            _ => seen.misconfigured = None,
        }
        (seen.facts, seen.stale) = (Some(found?), false);
        Ok(())
    }

    /// Asks what is loaded now.
    pub(super) async fn refresh_loaded(&self, self_loading: &SelfLoading) -> Result<(), CallError> {
        let running = discovery::fetch(&self.client, self_loading.loaded_path).await?;
        if let Some(models) =
            self.seen.lock().facts.as_mut().and_then(|f| Arc::make_mut(f).models.as_mut())
        {
            (self_loading.mark_loaded)(models, &running);
        }
        Ok(())
    }

    /// Reads the templates of a few models that are new to us, loaded ones first.
    pub(super) async fn inspect_builds(&self, self_loading: &SelfLoading) -> Result<(), CallError> {
        const AT_A_TIME: usize = 4;
        let mut models = {
            let Observed { facts, builds, .. } = &mut *self.seen.lock();
            let models = || facts.iter().flat_map(|facts| facts.models.iter().flatten());
            let listed: HashSet<_> = models().filter_map(|model| model.digest.as_ref()).collect();
            builds.retain(|digest, _| listed.contains(digest));
            let is_new = |digest: &String| !builds.contains_key(digest);
            models().filter(|m| m.digest.as_ref().is_some_and(is_new)).cloned().collect::<Vec<_>>()
        };
        models.sort_by_key(|model| model.loaded != Some(true));
        for model in models.into_iter().take(AT_A_TIME) {
            let build = discovery::build_of(&self.client, self_loading, &model.name).await?;
            self.seen.lock().builds.extend(model.digest.map(|digest| (digest, build)));
        }
        Ok(())
    }

    pub(super) async fn scrape(&self) -> Scrape {
        // Until the engine is known, a scrape might wake it.
        let Some(engine) = self.engine().filter(|_| !self.is_plain()) else {
            return Scrape::Missed;
        };
        let facts = self.seen.lock().facts.clone();
        let in_use = self.was_used_within(IN_USE_FOR);
        self.scraper.scrape(&self.client, engine, facts.as_deref(), in_use).await
    }
}
