//! The background service. Each backend's probes, discovery and scrapes run side by side, so one
//! that hangs delays nothing else.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::{join, join_all, join3, join5};
use pingora::server::ShutdownWatch;
use pingora::services::background::BackgroundService;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use super::observer::Observer;
use super::scraper::Scrape;
use super::{Fleet, gpus, kubernetes, switching};
use crate::config::{BackendSpec, Discover, Settings};
use crate::engines::Probe;

const PROBE_WHILE_OUT: Duration = Duration::from_millis(500);
/// Also how often an engine that loads on demand is asked what it has loaded.
const DISCOVERY_STEP: Duration = Duration::from_secs(1);
const SCRAPE_WHILE_UNSUPPORTED: Duration = Duration::from_secs(30);
/// A server that is no engine logs each path that it lacks.
const DISCOVERY_OF_PLAIN: Duration = Duration::from_secs(300);
/// A paid API counts every call.
const PROBE_OF_PAID: Duration = Duration::from_secs(300);
const PROBE_OF_PAID_WHILE_OUT: Duration = Duration::from_secs(30);

pub(crate) struct Watcher {
    fleet: Arc<Fleet>,
}

impl Watcher {
    pub(crate) fn new(fleet: Arc<Fleet>) -> Self {
        Self { fleet }
    }

    async fn watch_members(&self) {
        let fleet = &self.fleet;
        // A task holds its observer, so that address is not reused while it is a key.
        let mut tasks: HashMap<usize, JoinHandle<()>> = HashMap::new();
        loop {
            let mut left = std::mem::take(&mut tasks);
            for observer in fleet.watched() {
                let key = Arc::as_ptr(&observer).addr();
                let start = || tokio::spawn(BackendWatch::new(self.fleet.clone(), observer).run());
                tasks.insert(key, left.remove(&key).unwrap_or_else(start));
            }
            left.values().for_each(JoinHandle::abort);
            fleet.members_changed.notified().await;
        }
    }

    async fn resolve_names(&self) {
        let mut resolved_all_at = Instant::now();
        loop {
            sleep(DISCOVERY_STEP).await;
            self.fleet.drop_idle_pools();
            let all_due =
                resolved_all_at.elapsed() >= self.fleet.router.settings().health_interval_s;
            let mut groups = self.fleet.groups.lock().clone();
            groups.retain(|group| group.has_name() && (all_due || !group.is_resolved()));
            join_all(groups.into_iter().map(|group| self.fleet.resolve(group))).await;
            if all_due {
                resolved_all_at = Instant::now();
            }
        }
    }

    /// Keeps one task for each name in Kubernetes.
    async fn follow_kubernetes(&self) {
        let mut tasks: Vec<(BackendSpec, JoinHandle<()>)> = Vec::new();
        loop {
            let specs = Vec::from_iter(self.fleet.groups.lock().iter().map(|it| it.spec.clone()));
            tasks.extract_if(.., |(spec, _)| !specs.contains(spec)).for_each(|(_, it)| it.abort());
            for spec in specs.into_iter().filter(|spec| spec.discover != Discover::Dns) {
                if tasks.iter().all(|(followed, _)| *followed != spec) {
                    tasks.push((spec.clone(), tokio::spawn(follow(self.fleet.clone(), spec))));
                }
            }
            sleep(PROBE_WHILE_OUT).await;
        }
    }
}

async fn follow(fleet: Arc<Fleet>, spec: BackendSpec) {
    let (news, mut latest) = tokio::sync::watch::channel(None);
    let apply = async {
        loop {
            // Also without news, since a reload may have put an older list back.
            let _ = timeout(DISCOVERY_STEP, latest.changed()).await;
            let pods = latest.borrow_and_update().clone();
            let group = fleet.groups.lock().iter().find(|group| group.spec == spec).cloned();
            if let Some((pods, group)) = pods.zip(group) {
                fleet.regroup(group, |group, timeout| group.set_hosts(pods, timeout, false)).await;
            }
        }
    };
    join(kubernetes::follow(&spec, &news), apply).await;
}

#[async_trait]
impl BackgroundService for Watcher {
    /// Runs past a shutdown: requests that are still draining need a true picture of the fleet.
    async fn start(&self, _shutdown: ShutdownWatch) {
        let fleet = &self.fleet;
        if fleet.groups.lock().is_empty() {
            fleet.apply(&fleet.router.settings()).await;
        }
        let gpus = gpus::watch(fleet.clone());
        join5(
            self.watch_members(),
            self.resolve_names(),
            self.follow_kubernetes(),
            gpus,
            switching::run(fleet.clone()),
        )
        .await;
    }
}

/// The three loops of one backend.
struct BackendWatch {
    fleet: Arc<Fleet>,
    observer: Arc<Observer>,
    discover_now: Notify,
    scrape_now: Notify,
}

impl BackendWatch {
    fn new(fleet: Arc<Fleet>, observer: Arc<Observer>) -> Self {
        Self { fleet, observer, discover_now: Notify::new(), scrape_now: Notify::new() }
    }

    async fn run(self) {
        match self.observer.client.spec().is_marked_paid() {
            true => self.rare_probes().await,
            false => _ = join3(self.probes(), self.discovery(), self.scrapes()).await,
        }
    }

    async fn rare_probes(&self) {
        // It asks the backend for no list of models.
        let _ = self.observer.discover().await;
        let mut probed_at: Option<Instant> = None;
        loop {
            if probed_at.is_none_or(|at| at.elapsed() >= PROBE_OF_PAID) || self.is_in_doubt() {
                probed_at = Some(Instant::now());
                self.fleet.report(&self.observer, self.observer.probe().await);
            }
            sleep(PROBE_OF_PAID_WHILE_OUT).await;
        }
    }

    async fn probes(&self) {
        let (fleet, observer) = (&self.fleet, &self.observer);
        let (mut was_up, mut answering) = (true, 0);
        loop {
            let switched = observer.switched.notified();
            let probe = match observer.client.spec().on_demand {
                Some(_) => fleet.look_and_report(observer).await,
                None => observer.probe().await,
            };
            let Some(probe) = probe else {
                let _ = timeout(PROBE_WHILE_OUT, switched).await;
                continue;
            };
            if self.rests() {
                let interval = fleet.router.settings().health_interval_s;
                let _ = timeout(interval, switched).await;
                continue;
            }
            let is_loading = probe == Probe::Loading;
            let up = probe == Probe::Up;
            if up && !was_up {
                self.discover_now.notify_one();
                self.scrape_now.notify_one();
            }
            was_up = up;
            if std::mem::replace(&mut answering, observer.client.answered_last()) != answering {
                fleet.change(Vec::new(), |_| {});
            }
            fleet.report(observer, Some(probe));
            if is_loading && !self.is_away() {
                observer.help_recover().await;
            }
            let probed_at = Instant::now();
            loop {
                let interval = fleet.router.settings().health_interval_s;
                sleep(interval.min(PROBE_WHILE_OUT)).await;
                if !up
                    || probed_at.elapsed() >= interval
                    || self.is_in_doubt()
                    || observer.scraper.is_asleep()
                    || (observer.client.spec().on_demand.is_some()
                        && fleet.processes.has_exited(observer.client.spec()))
                {
                    break;
                }
            }
        }
    }

    /// The state of an engine on demand that is not awake.
    fn away(&self) -> Option<&'static str> {
        self.observer.client.spec().on_demand.as_ref()?;
        Some(self.fleet.router.backend(self.observer.id())?.away()?.state)
    }

    /// One that drains still has requests to show.
    fn is_away(&self) -> bool {
        self.away().is_some_and(|state| state != "draining")
    }

    /// Hundreds may, so they are left alone but for a look now and then.
    fn rests(&self) -> bool {
        matches!(self.away(), Some("asleep" | "stopped" | "failed"))
    }

    async fn until_awake(&self) {
        loop {
            let switched = self.observer.switched.notified();
            if !self.is_away() {
                return;
            }
            // A backend that a reload renames is not told.
            let _ = timeout(SCRAPE_WHILE_UNSUPPORTED, switched).await;
        }
    }

    /// Requests find a backend failing too, between two probes.
    fn is_in_doubt(&self) -> bool {
        self.fleet.backends_of(&self.observer).any(|it| it.is_in_doubt(self.fleet.clock.now()))
    }

    async fn discovery(&self) {
        let (fleet, observer) = (&self.fleet, &self.observer);
        let mut listed_at: Option<Instant> = None;
        loop {
            self.until_awake().await;
            let mut interval = fleet.router.settings().health_interval_s;
            if observer.is_plain() {
                interval = interval.max(DISCOVERY_OF_PLAIN);
            } else if observer.may_be_swapping_models() {
                interval = interval.min(DISCOVERY_STEP);
            }
            let due = listed_at.is_none_or(|at| at.elapsed() >= interval);
            if due {
                let was_known = observer.engine().is_some();
                listed_at = observer.discover().await.ok().map(|()| Instant::now());
                if !was_known && listed_at.is_some() {
                    self.scrape_now.notify_one();
                }
                fleet.report(observer, None);
            }
            if listed_at.is_some()
                && let Some(self_loading) = observer.self_loading()
            {
                // A failure here is the probes' to judge.
                let _ = join(
                    observer.refresh_loaded(self_loading),
                    observer.inspect_builds(self_loading),
                )
                .await;
                fleet.report(observer, None);
            }
            if timeout(interval.min(DISCOVERY_STEP), self.discover_now.notified()).await.is_ok() {
                listed_at = None;
            }
        }
    }

    async fn scrapes(&self) {
        let (fleet, observer) = (&self.fleet, &self.observer);
        loop {
            self.until_awake().await;
            let Settings { metrics_interval_s: mut pause, engine_metrics, .. } =
                *fleet.router.settings();
            if engine_metrics {
                match observer.scrape().await {
                    Scrape::Read(gauges) => fleet.report_gauges(observer, gauges),
                    Scrape::Unsupported => pause = pause.max(SCRAPE_WHILE_UNSUPPORTED),
                    Scrape::Missed => {}
                }
            } else {
                observer.scraper.reset();
            }
            pause =
                pause.max(observer.engine().unwrap_or_default().profile().least_scrape_interval);
            let _ = timeout(pause, self.scrape_now.notified()).await;
        }
    }
}
