//! The pools in the status.

use serde::{Deserialize, Serialize};

use crate::engines::Nature;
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
    /// What the operator should look into, if anything.
    pub(crate) problem: Option<String>,
}

impl PoolStatus {
    /// None where there is only one.
    pub(crate) fn all(gateway: &Gateway) -> Vec<Self> {
        let (router, settings, now) = (&gateway.router, gateway.settings(), gateway.now());
        let pools = settings.pools().iter().filter(|_| settings.has_several_pools());
        Vec::from_iter(pools.map(|pool| {
            let (everyone, models) = (router.everyone(pool), router.models_of(pool));
            let replicas = everyone.replicas();
            let status = Self {
                problem: None,
                name: pool.upstream.name.to_string(),
                kind: router.nature_of(pool).of_a_pool().into(),
                backends: replicas.iter().map(|it| it.backend.id.to_string()).collect(),
                serving: replicas
                    .iter()
                    .filter(|it| !it.role.down && it.backend.is_available(now))
                    .count(),
                queued: models.iter().chain([&everyone]).map(|it| it.waiting()).sum(),
                models: models.iter().map(|it| it.name.to_string()).collect(),
            };
            Self { problem: status.find_problem(), ..status }
        }))
    }

    fn find_problem(&self) -> Option<String> {
        let name = &self.name;
        match self.serving {
            0 => Some(format!("no backend of the pool {name} can serve")),
            _ if self.kind == Nature::Unknown.of_a_pool() => Some(format!(
                "the pool {name} shows nothing without a key, so it is treated as engines; \
                 set its `kind` to `engines` or `plain`"
            )),
            _ => None,
        }
    }
}
