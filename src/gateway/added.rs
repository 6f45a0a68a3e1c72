//! A backend that was added over HTTP.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::config::{
    Address, BackendSpec, BadAddress, BadValue, PoolKind, Settings, Tier, Upstream, UpstreamId,
    valid_backend_id,
};
use crate::facts::AddedRow;

/// The body of `POST /debug/backends`. The database keeps it too. It has no place for a key.
#[derive(Deserialize, Serialize)]
pub(crate) struct AddedBackend {
    pub(crate) id: String,
    base_url: String,
    /// Where there are several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) pool: Option<String>,
    tier: Option<String>,
    model: Option<String>,
    total_vram_mb: Option<f64>,
    free_vram_mb: Option<f64>,
    /// An error in a request, and ignored in what is saved, which a later release may have written.
    #[serde(flatten, skip_serializing)]
    pub(crate) unknown: serde_json::Map<String, Value>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum BadBackend {
    #[error("id takes up to 128 letters, digits and `._:-`")]
    Id,
    #[error("base_url: {0}")]
    Url(BadAddress),
    #[error("tier: {0}")]
    Tier(BadValue),
    #[error("total_vram_mb must be above 0, and free_vram_mb not below")]
    Vram,
}

impl AddedBackend {
    pub(crate) fn row(&self) -> AddedRow {
        AddedRow { id: self.id.clone(), backend: json!(self).to_string() }
    }

    pub(crate) fn spec(&self, settings: &Arc<Settings>) -> Result<BackendSpec, BadBackend> {
        if !valid_backend_id(&self.id) {
            return Err(BadBackend::Id);
        }
        let address = Address::parse(&self.base_url).map_err(BadBackend::Url)?;
        let mut spec = BackendSpec::new(&self.id, address);
        // One whose pool is gone is kept, and serves again if that comes back.
        let name = self.pool.as_deref().or(settings.usual_pool().map(|pool| &*pool.upstream.name));
        let upstream =
            name.map_or_else(Upstream::default, |name| match settings.pool(UpstreamId::of(name)) {
                Some(pool) => pool.upstream.clone(),
                None => Upstream::new(name, PoolKind::Auto),
            });
        (spec.kind, spec.places) = (upstream.kind, vec![spec.place_in(&upstream, usize::MAX)]);
        if let Some(tier) = &self.tier {
            spec.tier = Tier::parse(tier).map_err(BadBackend::Tier)?;
        }
        spec.models.extend(self.model.clone().filter(|name| !crate::routing::is_default(name)));
        spec.total_vram_mb = self.total_vram_mb.unwrap_or(spec.total_vram_mb);
        spec.free_vram_mb = self.free_vram_mb.unwrap_or(spec.total_vram_mb);
        if spec.total_vram_mb <= 0.0 || spec.free_vram_mb < 0.0 {
            return Err(BadBackend::Vram);
        }
        Ok(spec)
    }
}

impl From<&BackendSpec> for AddedBackend {
    fn from(spec: &BackendSpec) -> Self {
        Self {
            id: spec.id.clone(),
            base_url: spec.address.to_string(),
            pool: spec
                .places
                .iter()
                .map(|it| &it.upstream)
                .find(|it| it.id != UpstreamId::default())
                .map(|it| it.name.to_string()),
            tier: Some(spec.tier.name().into()),
            model: spec.models.first().cloned(),
            total_vram_mb: Some(spec.total_vram_mb),
            free_vram_mb: Some(spec.free_vram_mb),
            unknown: serde_json::Map::new(),
        }
    }
}
