//! The pools in the status.

use serde::{Deserialize, Serialize};

use crate::gateway::Gateway;

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct PoolStatus {
    pub(crate) name: String,
    /// `engines`, `plain`, or `unknown` until a backend has shown which.
    pub(crate) kind: String,
    pub(crate) backends: Vec<String>,
    /// Those of them that may get its requests.
    pub(crate) serving: usize,
    pub(crate) models: Vec<String>,
    pub(crate) queued: usize,
}

impl PoolStatus {
    /// None where there is only one.
    pub(crate) fn all(gateway: &Gateway) -> Vec<Self> {
        let (router, settings, now) = (&gateway.router, gateway.settings(), gateway.now());
        let pools = settings.pools().iter().filter(|_| settings.has_several_pools());
        Vec::from_iter(pools.map(|pool| {
            let (everyone, models) = (router.everyone(pool), router.models_of(pool));
            let replicas = everyone.replicas();
            Self {
                name: pool.upstream.name.to_string(),
                kind: router.nature_of(pool).of_a_pool().into(),
                backends: replicas.iter().map(|it| it.backend.id.to_string()).collect(),
                serving: replicas.iter().filter(|it| it.is_serving(now)).count(),
                queued: models.iter().chain([&everyone]).map(|it| it.waiting()).sum(),
                models: models.iter().map(|it| it.name.to_string()).collect(),
            }
        }))
    }
}
