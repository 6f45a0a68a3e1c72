//! The background service. Each backend's probes, discovery and scrapes run side by side, so one
//! that hangs delays nothing else.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::{join, join_all, join3, join4};
use pingora::server::ShutdownWatch;
use pingora::services::background::BackgroundService;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use super::group::Group;
use super::observer::Observer;
use super::scraper::Scrape;
use super::{Fleet, addresses, gpus, kubernetes};
use crate::config::{BackendSpec, Discover, Target};
use crate::engines::Probe;

const PROBE_WHILE_OUT: Duration = Duration::from_millis(500);
/// Also how often an engine that loads on demand is asked what it has loaded.
const DISCOVERY_STEP: Duration = Duration::from_secs(1);
const SCRAPE_WHILE_UNSUPPORTED: Duration = Duration::from_secs(30);
/// A paid API counts every call.
const PROBE_OF_PAID: Duration = Duration::from_secs(300);
const PROBE_OF_PAID_WHILE_OUT: Duration = Duration::from_secs(30);
const RESOLVE_LIMIT: Duration = Duration::from_secs(15);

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
                let start = || tokio::spawn(Watch::new(self.fleet.clone(), observer).run());
                tasks.insert(key, left.remove(&key).unwrap_or_else(start));
            }
            left.values().for_each(JoinHandle::abort);
            fleet.members_changed.notified().await;
        }
    }

    async fn resolve_names(&self) {
        let has_name = |group: &Group| match &group.spec.address.target {
            Target::Tcp { host, .. } => {
                group.spec.discover == Discover::Dns && host.parse::<IpAddr>().is_err()
            }
            Target::Unix(_) => false,
        };
        let mut resolved_all_at = Instant::now();
        loop {
            sleep(DISCOVERY_STEP).await;
            let all_due =
                resolved_all_at.elapsed() >= self.fleet.router.settings().health_interval_s;
            let mut groups = self.fleet.groups.lock().clone();
            groups.retain(|group| has_name(group) && (all_due || !group.is_resolved()));
            join_all(groups.into_iter().map(|group| self.resolve(group))).await;
            if all_due {
                resolved_all_at = Instant::now();
            }
        }
    }

    async fn resolve(&self, group: Group) {
        let answer = addresses::resolve(&group.spec.address, RESOLVE_LIMIT).await;
        regroup(&self.fleet, group, |group, timeout| group.update(answer, timeout, false)).await;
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
                regroup(&fleet, group, |group, timeout| group.set_hosts(pods, timeout, false))
                    .await;
            }
        }
    };
    join(kubernetes::follow(&spec, &news), apply).await;
}

/// `update` is handed the time to connect, and returns whether it changed the group.
async fn regroup(
    fleet: &Fleet,
    mut group: Group,
    update: impl FnOnce(&mut Group, Duration) -> bool,
) {
    let before = group.observers.clone();
    if !update(&mut group, fleet.router.settings().connect_timeout) {
        return;
    }
    let serving =
        group.observers.iter().filter(|it| !it.client.spec().down && it.unresolved.is_none());
    log::info!("backend {} now has {} member(s)", group.spec.id, serving.count());
    let is_new = |new: &&Arc<Observer>| !before.iter().any(|old| Arc::ptr_eq(old, new));
    let looks = super::first_looks(group.observers.iter().filter(is_new).cloned().collect()).await;
    fleet.change(looks, |current| {
        if let Some(same) = current.iter_mut().find(|old| old.spec == group.spec) {
            same.observers = group.observers;
        }
    });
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
        join4(self.watch_members(), self.resolve_names(), self.follow_kubernetes(), gpus).await;
    }
}

/// The three loops of one backend.
struct Watch {
    fleet: Arc<Fleet>,
    observer: Arc<Observer>,
    discover_now: Notify,
    scrape_now: Notify,
}

impl Watch {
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
            let Some(probe) = observer.probe().await else {
                sleep(PROBE_WHILE_OUT).await;
                continue;
            };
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
            if is_loading {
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
                {
                    break;
                }
            }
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
            let mut interval = fleet.router.settings().health_interval_s;
            if observer.may_be_swapping_models() {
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
                && let Some(on_demand) = observer.on_demand()
            {
                // A failure here is the probes' to judge.
                let _ =
                    join(observer.refresh_loaded(on_demand), observer.inspect_builds(on_demand))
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
            let settings = fleet.router.settings();
            let mut pause = settings.metrics_interval_s;
            if settings.engine_metrics {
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
