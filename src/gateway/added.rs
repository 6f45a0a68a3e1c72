//! Backends that were added over HTTP, and keeping the fleet in step with their entries.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::register::BACKEND;
use super::{Gateway, sealing};
use crate::config::{
    Address, BackendSpec, PoolKind, Settings, Upstream, UpstreamId, backend_from_json,
};

const TRY_AGAIN_EVERY: Duration = Duration::from_secs(5);

/// As it is stored, and as dio 0.6.0 hands it over.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub(crate) struct AddedBackend {
    pub(crate) id: String,
    pub(crate) base_url: String,
    /// Where there are several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) pool: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) sealed_key: Option<String>,
    /// As a config file writes them. Only those in [`AddedBackend::FIELDS`] count.
    #[serde(flatten)]
    pub(crate) fields: serde_json::Map<String, Value>,
}

impl AddedBackend {
    /// None of these can name a file, a variable or a command.
    const FIELDS: [&str; 12] = [
        "model",
        "models",
        "tier",
        "total_vram_mb",
        "free_vram_mb",
        "weight",
        "max_conns",
        "backup",
        "paid",
        "requests_per_minute",
        "quota",
        "engine",
    ];

    /// Returns false if there is no secret to seal it under.
    pub(crate) fn set_key(&mut self, key: &str, settings: &Settings) -> bool {
        self.sealed_key = sealing::seal(key, &self.base_url, settings);
        self.sealed_key.is_some()
    }

    pub(crate) fn spec(&self, settings: &Arc<Settings>) -> Result<BackendSpec, String> {
        Address::parse(&self.base_url).map_err(|error| format!("url: {error}"))?;
        let mut written = json!({"id": self.id, "url": self.base_url});
        for (key, value) in self
            .fields
            .iter()
            .filter(|(key, it)| Self::FIELDS.contains(&key.as_str()) && !it.is_null())
        {
            written[key] = value.clone();
        }
        let mut spec = backend_from_json(&written)?;
        spec.models.retain(|name| !crate::routing::is_default(name));
        if let Some(sealed) = &self.sealed_key {
            let key = sealing::open(sealed, &self.base_url, settings);
            spec.api_key =
                Some(key.ok_or("its key was stored under another `storage_key` or `admin_key`")?);
        }
        // One whose pool is gone is kept, and serves again if that comes back.
        let name = self.pool.as_deref().or(settings.usual_pool().map(|pool| &*pool.upstream.name));
        let upstream =
            name.map_or_else(Upstream::default, |name| match settings.pool(UpstreamId::of(name)) {
                Some(pool) => pool.upstream.clone(),
                None => Upstream::new(name, PoolKind::Auto),
            });
        (spec.kind, spec.places) = (upstream.kind, vec![spec.place_in(&upstream, usize::MAX)]);
        Ok(spec)
    }
}

impl Gateway {
    pub(crate) fn added_backends(&self) -> Vec<AddedBackend> {
        self.register.all(BACKEND).into_iter().map(|(_, it)| it).collect()
    }

    /// For what a running dio 0.6.0 has, which its last file may not.
    pub(crate) async fn set_added_backends(&self, wanted: &[AddedBackend]) {
        let known = self.added_backends();
        // A failure shows in the status.
        for gone in known.iter().filter(|it| wanted.iter().all(|other| other.id != it.id)) {
            let _ = self.enter(BACKEND, &gone.id, None::<()>).await;
        }
        for new in wanted.iter().filter(|it| !known.contains(it)) {
            let _ = self.enter(BACKEND, &new.id, Some(new)).await;
        }
    }

    pub(super) async fn keep_added_backends(&self) {
        loop {
            let changed = self.register.backends_changed.notified();
            if self.register.problems().is_empty() {
                changed.await;
            } else {
                let _ = tokio::time::timeout(TRY_AGAIN_EVERY, changed).await;
            }
            self.apply_added_backends().await;
        }
    }

    async fn apply_added_backends(&self) {
        let _turn = self.register.applying.lock().await;
        let (settings, mut wanted, present) =
            (self.settings(), self.added_backends(), self.fleet.added());
        let is_configured = |id: &str| settings.backends.iter().any(|it| it.id == id);
        // It is the file's from now on, and goes when the file drops it.
        for listed in Vec::from_iter(wanted.extract_if(.., |it| is_configured(&it.id))) {
            let _ = self.enter(BACKEND, &listed.id, None::<()>).await;
        }
        for gone in present
            .iter()
            .filter(|it| !is_configured(&it.id) && wanted.iter().all(|other| other.id != it.id))
        {
            self.fleet.remove(&gone.id);
        }
        let (settings, present) = (&settings, &present);
        let additions = wanted.into_iter().map(|backend| async move {
            let failure = match backend.spec(settings) {
                Ok(spec) if present.contains(&spec) => return None,
                Ok(spec) => self.fleet.add(spec).await.err()?.to_string(),
                Err(why) => why,
            };
            Some(format!("the added backend {} cannot be used: {failure}", backend.id))
        });
        let problems = join_all(Vec::from_iter(additions)).await;
        *self.register.problems.lock() = problems.into_iter().flatten().collect();
    }
}
