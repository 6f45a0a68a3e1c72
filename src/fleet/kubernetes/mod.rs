//! Follows the Pods of a Service or of an InferencePool.
//!
//! A new Pod starts from its siblings' rates, and inherits no cache from one that had its name or
//! address. If a Service's Pods have several ports, the URL's port chooses among them.

mod endpoints;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use futures_util::StreamExt;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind};
use kube::runtime::watcher::{self, Event};
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::addresses::Host;
use super::call_error::CallError;
use crate::config::{BackendSpec, Discover, Target};
use crate::routing::Pod;

const FIRST_LIST_LIMIT: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// A watch is renewed this often, which bounds the time for which a silent server goes unnoticed.
const WATCH_SECONDS: u32 = 60;

/// The latest list, or why there is none. `None` until either is known.
pub(super) type HostUpdates = watch::Sender<Option<Result<Vec<Host>, CallError>>>;

/// Stands in the fleet for a Service that has no Pods, so that it is shown and its models are kept.
pub(super) fn vacancy(id: &str) -> Host {
    let pod = Pod { uid: String::new(), withdrawn: Some("it has no Pods") };
    Host { id: id.into(), addrs: Vec::new(), pod: Some(pod) }
}

pub(super) async fn list(spec: &BackendSpec) -> Result<Vec<Host>, CallError> {
    let (updates, mut latest) = watch::channel(None);
    let first = tokio::select! {
        never = follow(spec, &updates) => match never {},
        first = timeout(FIRST_LIST_LIMIT, latest.wait_for(Option::is_some)) => first.ok().and_then(|it| it.ok()?.clone()),
    };
    first.unwrap_or_else(|| Err(away(&"it did not answer in time")))
}

pub(super) async fn follow(spec: &BackendSpec, updates: &HostUpdates) -> Infallible {
    // Both are settled when the config is read.
    let Target::Tcp { host, port } = &spec.address.target else {
        return std::future::pending().await;
    };
    let _ = crate::config::crypto().install_default();
    let client = loop {
        match kube::Client::try_default().await {
            Ok(client) => break client,
            Err(error) => tell(spec, updates, Err(away(&error))),
        }
        sleep(RETRY_AFTER).await;
    };
    let mut labels = host.split('.');
    let name = labels.next().unwrap_or_default();
    let namespace = labels.next().unwrap_or(client.default_namespace()).to_owned();
    let source = PodSource { client, namespace, spec, updates };
    match spec.discover {
        Discover::InferencePool => source.follow_pool(name).await,
        Discover::Service | Discover::Dns => source.follow_service(name, *port).await,
    }
}

struct PodSource<'a> {
    client: kube::Client,
    namespace: String,
    spec: &'a BackendSpec,
    updates: &'a HostUpdates,
}

impl PodSource<'_> {
    async fn follow_service(&self, name: &str, port: u16) -> Infallible {
        let kind = GroupVersionKind::gvk("discovery.k8s.io", "v1", "EndpointSlice");
        let which =
            watcher::Config::default().labels(&format!("kubernetes.io/service-name={name}"));
        self.watch(
            kind,
            which,
            |slice| endpoints::of_slice(slice, port),
            |slices| {
                let found = match slices.values().find_map(|slice| slice.as_ref().err()) {
                    _ if slices.is_empty() => {
                        Err(format!("there is no Service {name} in {}", self.namespace))
                    }
                    Some(complaint) => Err(complaint.clone()),
                    None => Ok(endpoints::hosts(
                        &self.spec.id,
                        slices.values().flatten().flatten().cloned(),
                    )),
                };
                tell(self.spec, self.updates, found.map_err(CallError::Misconfigured));
            },
        )
        .await
    }

    async fn follow_pool(&self, name: &str) -> Infallible {
        let (selections, mut latest) = watch::channel(None);
        let kind = GroupVersionKind::gvk("inference.networking.k8s.io", "v1", "InferencePool");
        let which = watcher::Config::default().fields(&format!("metadata.name={name}"));
        let pool = self.watch(kind, which, endpoints::of_pool, |pools| {
            let missing = || Err(format!("there is no InferencePool {name} in {}", self.namespace));
            let selection = Some(pools.values().next().cloned().unwrap_or_else(missing));
            selections.send_if_modified(|old| std::mem::replace(old, selection) != *old);
        });
        let pods = async {
            loop {
                let selection = latest.borrow_and_update().clone();
                match selection {
                    Some(Ok(selection)) => tokio::select! {
                        never = self.follow_pods(&selection) => match never {},
                        _ = latest.changed() => continue,
                    },
                    Some(Err(why)) => {
                        tell(self.spec, self.updates, Err(CallError::Misconfigured(why)))
                    }
                    None => {}
                }
                let _ = latest.changed().await;
            }
        };
        tokio::select! {
            never = pool => never,
            never = pods => never,
        }
    }

    async fn follow_pods(&self, selection: &endpoints::PodSelection) -> Infallible {
        let which = watcher::Config::default().labels(&selection.labels);
        let read = |pod: &Value| endpoints::of_pod(pod, selection);
        self.watch(GroupVersionKind::gvk("", "v1", "Pod"), which, read, |pods| {
            let hosts = endpoints::hosts(&self.spec.id, pods.values().flatten().cloned());
            tell(self.spec, self.updates, Ok(hosts));
        })
        .await
    }

    /// Calls `on_change` with what `read` makes of each object, by name, whenever the list is whole.
    async fn watch<T>(
        &self,
        kind: GroupVersionKind,
        which: watcher::Config,
        read: impl Fn(&Value) -> T,
        on_change: impl Fn(&BTreeMap<String, T>),
    ) -> Infallible {
        let resource = ApiResource::from_gvk(&kind);
        let api =
            Api::<DynamicObject>::namespaced_with(self.client.clone(), &self.namespace, &resource);
        let entry = |object: DynamicObject| {
            let value = read(&serde_json::to_value(&object).unwrap_or_default());
            (object.metadata.name.unwrap_or_default(), value)
        };
        let (mut all, mut listing, mut is_away) = (BTreeMap::new(), BTreeMap::new(), false);
        let mut events = pin!(watcher::watcher(api, which.timeout(WATCH_SECONDS)));
        loop {
            match events.next().await {
                Some(Ok(Event::Init)) => listing.clear(),
                Some(Ok(Event::InitApply(object))) => listing.extend([entry(object)]),
                Some(Ok(event)) => {
                    match event {
                        Event::Apply(object) => all.extend([entry(object)]),
                        Event::Delete(object) => drop(all.remove(&entry(object).0)),
                        _ => all = std::mem::take(&mut listing),
                    }
                    is_away = false;
                    on_change(&all);
                }
                failure => {
                    let error = failure.and_then(Result::err).map(|error| error.to_string());
                    let error = away(&error.unwrap_or_default());
                    if self.updates.borrow().as_ref().is_none_or(Result::is_err) {
                        tell(self.spec, self.updates, Err(error));
                    } else if !std::mem::replace(&mut is_away, true) {
                        log::warn!("backend {} keeps its last list of Pods: {error}", self.spec.id);
                    }
                    sleep(RETRY_AFTER).await;
                }
            }
        }
    }
}

fn tell(spec: &BackendSpec, updates: &HostUpdates, found: Result<Vec<Host>, CallError>) {
    let error = found.as_ref().err().cloned();
    let is_news = updates.send_if_modified(|last| last.replace(found) != *last);
    if let Some(error) = error.filter(|_| is_news) {
        log::warn!("backend {}: {error}", spec.id);
    }
}

fn away(cause: &dyn std::fmt::Display) -> CallError {
    CallError::Unreachable(format!("cannot ask the Kubernetes API: {:.400}", cause.to_string()))
}
