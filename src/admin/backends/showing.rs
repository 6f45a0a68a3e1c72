//! What the routes say of a backend.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::admin::Rejection;
use crate::admin::status::BackendStatus;
use crate::gateway::{BACKEND, ClusterStatus, Gateway};
use crate::routing::is_part_of;

/// One backend, with all its addresses and ranks together.
#[derive(Deserialize, Serialize)]
pub(crate) struct BackendReply {
    pub(crate) id: String,
    url: String,
    source: String,
    pub(crate) state: String,
    pub(crate) reason: Option<String>,
    pub(crate) serving: bool,
    pub(crate) drained: bool,
    in_flight: usize,
    models: Vec<String>,
    /// What keeps it from being idle if it is drained, or else from serving, on every gateway.
    pub(crate) waits_for: Option<String>,
    /// Gateways that have fallen silent, and may still use it.
    pub(crate) silent_gateways: Vec<String>,
}

impl BackendReply {
    fn of(
        gateway: &Gateway,
        id: &str,
        all: &[BackendStatus],
        cluster: Option<&ClusterStatus>,
    ) -> Option<Self> {
        let parts = Vec::from_iter(all.iter().filter(|it| is_part_of(&it.id, id)));
        let worst = parts.iter().min_by_key(|it| it.serving)?;
        let drained = parts.iter().all(|it| it.drained);
        let in_flight = parts.iter().map(|it| it.in_flight).sum();
        let is_alone = cluster.is_some_and(|it| !it.shared);
        let waits_for = match drained {
            true if in_flight > 0 => Some(format!("{in_flight} in flight")),
            true if is_alone => Some("the store, to hear from the other gateways".into()),
            false if !worst.serving => Some(format!("it to serve, as it is {}", worst.state)),
            _ => parts.iter().any(|it| it.drain_unconfirmed).then(|| "the other gateways".into()),
        };
        Some(Self {
            id: id.into(),
            url: worst.url.clone(),
            source: if gateway.register.has(BACKEND, id) { "api" } else { "file" }.into(),
            state: worst.state.clone(),
            reason: worst.reason.clone(),
            serving: worst.serving,
            models: worst.models.clone(),
            silent_gateways: cluster.map(|it| it.silent.clone()).unwrap_or_default(),
            drained,
            in_flight,
            waits_for,
        })
    }
}

fn statuses(gateway: &Gateway) -> (Vec<BackendStatus>, Option<ClusterStatus>) {
    let cluster = gateway.store.status();
    (BackendStatus::all(gateway, &gateway.backend_views(), cluster.as_ref()), cluster)
}

pub(in crate::admin) fn list(gateway: &Gateway) -> Value {
    let (all, cluster) = statuses(gateway);
    let (settings, added) = (gateway.settings(), gateway.fleet.added());
    let ids = settings.backends.iter().chain(&added).map(|it| &it.id);
    let replies = ids.filter_map(|id| BackendReply::of(gateway, id, &all, cluster.as_ref()));
    json!({"backends": Vec::from_iter(replies)})
}

pub(in crate::admin) fn one(gateway: &Gateway, id: &str) -> Result<BackendReply, Rejection> {
    let (all, cluster) = statuses(gateway);
    BackendReply::of(gateway, id, &all, cluster.as_ref()).ok_or_else(|| {
        let known = Vec::from_iter(all.iter().map(|it| &*it.id)).join(", ");
        Rejection::not_found(format!("no backend {id:?}; there are: {known}"))
    })
}
