//! Makes the settings from a draft that has every source: its sites, its pools, and then the checks.
//!
//! `-p` or `--listen` puts all sites on one listener, which is refused beyond loopback if they are
//! guarded differently.

use std::sync::Arc;

use super::draft::Draft;
use super::layers::Layer;
use super::reader::{ConfigErrors, Origin, quote};
use super::settings::Upstreams;
use super::upstream::DEFAULT_POOL;
use super::{
    Listener, Loaded, PoolKind, Settings, Site, Sites, Upstream, blanks, consistency, pools,
    site_checks,
};

/// A site's own value of one of these lets in whom the top of the file keeps out.
const GUARDS: [&str; 5] = ["rules", "address_rules", "auth_basic", "auth_request", "verify_client"];

/// Who can reach a site on its own listeners.
#[derive(PartialEq)]
struct Exposure {
    is_local: bool,
    has_access_rules: bool,
}

impl Draft {
    pub(super) fn finish(mut self) -> Result<Loaded, ConfigErrors> {
        std::mem::take(&mut self.migration).finish(&mut self.settings, &mut self.reader);
        // Only now, since any source may give the value.
        for entry in &self.blanks {
            blanks::shut(entry, &mut self.settings, &mut self.reader);
        }
        self.reader.check_variables();
        let mut sites = self.finish_sites();
        site_checks::read_certificates(&mut sites, &mut self);
        self.set_sites(sites);
        self.finish_pools();
        site_checks::check(&mut self);
        consistency::check(&mut self);
        self.reader.verdict()?;
        Ok(Loaded {
            settings: self.settings,
            notices: self.reader.notices,
            inputs: self.reader.inputs,
        })
    }

    /// Each with where it is written. Call it once every source is read.
    fn finish_sites(&mut self) -> Vec<(Site, Origin)> {
        let whole = self.origin_of(&["locations", "listen", "backends", "auth_request"]);
        let moved_by = ["listen", "host", "port"]
            .iter()
            .filter_map(|it| Some((self.sources.get(it)?, it)))
            .max();
        let (mut sites, mut before, mut notices) = (Vec::new(), Vec::new(), Vec::new());
        for (mut site, layer) in self.layered_sites() {
            let Some(layer) = layer else {
                sites.push((site, whole.clone()));
                continue;
            };
            for name in GUARDS.iter().filter(|name| self.origins.contains_key(*name)) {
                let own =
                    layer.set.get(name).filter(|(_, own)| Some(own) >= self.sources.get(name));
                let own = own.map(|(origin, _)| origin.clone());
                notices.extend(
                    own.map(|at| {
                        (at, format!("this replaces the `{name}` at the top of the file"))
                    }),
                );
            }
            let own_source = layer.set.get("listen").map(|(_, source)| source);
            if moved_by.zip(own_source).is_some_and(|((by, _), own)| by > own) {
                site.listen = self.settings.site.listen.clone();
                if !site.proxies() {
                    notices.push((
                        layer.origin.clone(),
                        "this site proxies nothing, and is left out".into(),
                    ));
                    continue;
                }
                before.push(Exposure {
                    is_local: layer.values.site.listen.iter().all(Listener::is_local),
                    has_access_rules: site.has_access_rules(),
                });
            }
            sites.push((site, layer.origin.clone()));
        }
        if let Some(at) =
            moved_by.and_then(|(_, name)| self.origins.get(name)).filter(|_| !before.is_empty())
        {
            self.reader.notice(at, "replaces the listeners of every site");
            let is_local =
                self.settings.listeners_of(&self.settings.site).iter().all(Listener::is_local);
            if !is_local && before.iter().any(|it| *it != before[0]) {
                let why =
                    "would put sites that are guarded differently on one address, beyond loopback";
                self.reader.error(at, why);
            }
        }
        notices.into_iter().for_each(|(at, text)| self.reader.notice(&at, text));
        sites
    }

    fn set_sites(&mut self, sites: Vec<(Site, Origin)>) {
        let (all, origins): (Vec<_>, Vec<_>) = sites.into_iter().unzip();
        let are_listed = !self.sites.is_empty();
        self.settings.sites =
            Arc::new(Sites::new(all, are_listed, &self.settings, &origins, &mut self.reader));
        self.site_origins = origins;
    }

    /// Call it last, since each pool gets a copy of the settings.
    fn finish_pools(&mut self) {
        let mut layers = std::mem::take(&mut self.pools);
        if layers.is_empty() {
            return;
        }
        let backends = std::mem::take(&mut self.settings.backends);
        if let Some(origin) = self.origins.get("backends").filter(|_| !backends.is_empty()) {
            if let Some(other) =
                layers.iter().find(|it| it.values.upstream.id == Upstream::default().id)
            {
                self.reader.error(
                    &other.origin,
                    format!("the pool `{DEFAULT_POOL}` is the top-level `backends`"),
                );
            }
            let values = Settings { backends, ..Settings::default() };
            let (backend_origins, kind) =
                (std::mem::take(&mut self.backend_origins), Some(PoolKind::Engines));
            layers.insert(0, Layer { values, backend_origins, kind, ..Layer::new(origin) });
        }
        let (is_alone, top) = (
            layers.len() == 1,
            Settings { file_text: Default::default(), ..self.settings.clone() },
        );
        let mut pools = Vec::new();
        for layer in &layers {
            let Settings { backends, upstream, .. } = &layer.values;
            if backends.is_empty() && !self.reader.failed() {
                self.reader.error(
                    &layer.origin,
                    format!("the pool {} has no `backends`", quote(&upstream.name)),
                );
            }
            let usual = || pools::usual_kind(backends, is_alone);
            let kind = layer.kind.filter(|&kind| kind != PoolKind::Auto).unwrap_or_else(usual);
            let upstream = Upstream { kind, is_one_of_several: !is_alone, ..upstream.clone() };
            pools.push(Arc::new(Settings {
                backends: backends.clone(),
                upstream,
                ..layer.over(&top, &self.sources)
            }));
        }
        let lists =
            pools.iter().zip(&layers).map(|(pool, layer)| (&**pool, &layer.backend_origins[..]));
        (self.settings.backends, self.backend_origins) =
            pools::merge(lists, &mut self.reader).into_iter().unzip();
        self.settings.upstreams = Upstreams::new(pools);
        self.pools = layers;
    }
}
