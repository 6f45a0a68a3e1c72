//! `pools` and `sites`: each entry is the top of the file, with some settings overridden.
//!
//! A flag or a variable beats each entry's own value. `-p` or `--listen` puts all sites on one
//! listener, which is refused beyond loopback if they are guarded differently.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value as Json;

use super::draft::{Draft, with_sections};
use super::field::Field;
use super::node::{Entry, Node, NodeKind};
use super::reader::{Origin, Reader, quote, unknown_key};
use super::settings::{FIELDS, Scope};
use super::upstream::{self, DEFAULT_POOL, Upstreams};
use super::value::Value;
use super::{Listener, PoolKind, Settings, Site, Sites, Upstream, backend_list, blanks};

const LONGEST_POOL_NAME: usize = 128;
/// A site's own value of one of these lets in whom the top of the file keeps out.
const GUARDS: [&str; 5] = ["rules", "address_rules", "auth_basic", "auth_request", "verify_client"];

/// What one pool or site has set.
#[derive(Clone)]
pub(super) struct Layer {
    pub(super) origin: Origin,
    values: Settings,
    /// For each field, where it was set, and the number of that source. A later one is stronger.
    pub(super) set: HashMap<&'static str, (Origin, usize)>,
    backend_origins: Vec<Origin>,
    kind: Option<PoolKind>,
}

impl Layer {
    fn new(origin: &Origin) -> Self {
        let (values, set) = (Settings::default(), HashMap::new());
        Self { origin: origin.clone(), values, set, backend_origins: Vec::new(), kind: None }
    }

    fn apply(
        &mut self,
        field: &Field<Settings>,
        entry: &Entry,
        source: usize,
        reader: &mut Reader,
    ) {
        if !entry.value.is_null() {
            field.apply(&mut self.values, &entry.value, reader);
        } else if !blanks::shut(
            &Entry { key: field.key.into(), ..entry.clone() },
            &mut self.values,
            reader,
        ) {
            return;
        }
        self.set.insert(field.name, (entry.origin.clone(), source));
    }

    /// `top` with what this sets, but for what a stronger source has set there.
    fn over(&self, top: &Settings, sources: &HashMap<&str, usize>) -> Settings {
        let mut settings = top.clone();
        for field in FIELDS {
            if self.set.get(field.name).is_some_and(|(_, own)| Some(own) >= sources.get(field.name))
            {
                (field.copy)(&mut settings, &self.values);
            }
        }
        settings
    }
}

/// A site has no sections, since its keys differ without them.
fn site_key(field: &Field<Settings>) -> &'static str {
    field.key.rsplit('.').next().unwrap_or_default()
}

fn fields_of(scope: Scope) -> impl Iterator<Item = &'static Field<Settings>> + Clone {
    FIELDS.iter().filter(move |field| Scope::of(field.name) == scope)
}

fn misplaced(key: &str, what: &str, own: impl Iterator<Item = &'static str>) -> String {
    match FIELDS.iter().find(|field| field.key == key || site_key(field) == key) {
        Some(field) if what == "pool" && Scope::of(field.name) == Scope::Pool => {
            format!("write `{key}` in its section, as at the top of the file: `{}`", field.key)
        }
        Some(field) => format!("`{}` is not a setting of a {what}", field.key),
        None => unknown_key(key, own),
    }
}

impl Draft {
    /// A pool that an earlier source has is changed, and not replaced.
    pub(super) fn read_pools(&mut self, node: &Node) {
        let Self { reader, pools, source, .. } = self;
        for Entry { key: name, origin, value } in node.entries(reader) {
            let is_plain = |c: char| c.is_ascii_graphic() && !"$\"\\".contains(c);
            if name.is_empty() || name.len() > LONGEST_POOL_NAME || !name.chars().all(is_plain) {
                reader.error(
                    origin,
                    "a pool's name is up to 128 letters, digits and marks such as `-`",
                );
                continue;
            }
            let upstream = Upstream::new(name, PoolKind::Auto);
            let at = pools
                .iter()
                .position(|it| it.values.upstream.id == upstream.id)
                .unwrap_or_else(|| {
                    pools.push(Layer {
                        values: Settings { upstream, ..Settings::default() },
                        ..Layer::new(origin)
                    });
                    pools.len() - 1
                });
            let entries = match value.kind {
                NodeKind::Map(_) => with_sections(value, reader),
                _ => vec![Entry::new("backends", value.clone())],
            };
            for entry in entries {
                let pool = &mut pools[at];
                match (entry.key.as_str(), fields_of(Scope::Pool).find(|it| it.key == entry.key)) {
                    (_, Some(field)) => pool.apply(field, &entry, *source, reader),
                    ("backends", _) => {
                        let backends = backend_list::read(&entry.value, Some(name), reader);
                        (pool.values.backends, pool.backend_origins) = backends.into_iter().unzip();
                    }
                    ("kind", _) if entry.value.is_null() => {}
                    ("kind", _) => pool.kind = PoolKind::read(&entry.value, reader),
                    (key, None) => {
                        let own =
                            fields_of(Scope::Pool).map(|it| it.key).chain(["backends", "kind"]);
                        reader.error(&entry.origin, misplaced(key, "pool", own));
                    }
                }
            }
        }
    }

    pub(super) fn read_sites(&mut self, node: &Node) {
        let Self { reader, source, .. } = self;
        let read = |item: &Node| {
            let mut site = Layer::new(&item.origin);
            for entry in item.entries(reader) {
                let own = Arc::make_mut(&mut site.values.site);
                match (
                    entry.key.as_str(),
                    fields_of(Scope::Site).find(|it| site_key(it) == entry.key),
                ) {
                    (_, Some(field)) => site.apply(field, entry, *source, reader),
                    ("names", _) => own.names = Vec::read(&entry.value, reader).unwrap_or_default(),
                    ("tls_reject", _) => {
                        own.tls_reject = bool::read(&entry.value, reader) == Some(true)
                    }
                    (key, None) => {
                        let own =
                            fields_of(Scope::Site).map(site_key).chain(["names", "tls_reject"]);
                        reader.error(&entry.origin, misplaced(key, "site", own));
                    }
                }
            }
            site
        };
        self.sites = node.items().iter().map(read).collect();
    }

    /// The sites as the sources so far have them, each with its layer. Without `sites` there is one.
    pub(super) fn layered_sites(&self) -> Vec<(Site, Option<&Layer>)> {
        if self.sites.is_empty() {
            return vec![((*self.settings.site).clone(), None)];
        }
        let top = Settings { site: self.settings.site.clone(), ..Settings::default() };
        let site = |layer: &Layer| {
            let Site { names, tls_reject, .. } = &*layer.values.site;
            let site = Arc::unwrap_or_clone(layer.over(&top, &self.sources).site);
            Site { names: names.clone(), tls_reject: *tls_reject, ..site }
        };
        self.sites.iter().map(|layer| (site(layer), Some(layer))).collect()
    }

    /// Each with where it is written. Call it once every source is read.
    pub(super) fn finish_sites(&mut self) -> Vec<(Site, Origin)> {
        let whole = ["locations", "listen", "backends", "auth_request"]
            .iter()
            .find_map(|it| self.origins.get(it));
        let whole = whole.cloned().unwrap_or_else(|| Origin::Named("settings".into()));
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
                before.push((
                    layer.values.site.listen.iter().all(Listener::is_local),
                    site.has_access_rules(),
                ));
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

    pub(super) fn set_sites(&mut self, sites: Vec<(Site, Origin)>) {
        let (all, origins): (Vec<_>, Vec<_>) = sites.into_iter().unzip();
        let are_listed = !self.sites.is_empty();
        self.settings.sites =
            Arc::new(Sites::new(all, are_listed, &self.settings, &origins, &mut self.reader));
        self.site_origins = origins;
    }

    /// Call it last, since each pool gets a copy of the settings.
    pub(super) fn finish_pools(&mut self) {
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
            let usual = || upstream::usual_kind(backends, is_alone);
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
            upstream::merge(lists, &mut self.reader).into_iter().unzip();
        self.settings.upstreams = Upstreams::new(pools);
        self.pools = layers;
    }
}

impl Settings {
    /// The settings as a `dio.yaml` holds them, with keys hidden.
    pub(crate) fn document(&self, with_defaults: bool) -> Json {
        let mut document = serde_json::json!({});
        if self.upstreams.listed().is_empty() {
            document["backends"] = self.backends.iter().map(backend_list::show).collect();
        }
        let defaults = Self::default();
        self.write(
            FIELDS.iter(),
            (!with_defaults).then_some(&defaults),
            |it| it.key,
            &mut document,
        );
        for pool in self.upstreams.listed() {
            let shown = &mut document["pools"][&*pool.upstream.name];
            shown["backends"] = pool.backends.iter().map(backend_list::show).collect();
            if pool.upstream.kind != upstream::usual_kind(&pool.backends, !self.has_several_pools())
            {
                shown["kind"] = pool.upstream.kind.show();
            }
            pool.write(fields_of(Scope::Pool), Some(self), |it| it.key, shown);
        }
        let site = |site: &Arc<Site>| {
            let mut shown = serde_json::json!({});
            if !site.names.is_empty() {
                shown["names"] = site.names.show();
            }
            if site.tls_reject {
                shown["tls_reject"] = true.into();
            }
            Self { site: site.clone(), ..Self::default() }.write(
                fields_of(Scope::Site),
                Some(self),
                site_key,
                &mut shown,
            );
            shown
        };
        if self.sites.are_listed {
            document["sites"] = self.sites.all().iter().map(site).collect();
        }
        document
    }

    /// Writes those of `fields` that are not as in `base`.
    fn write<'a>(
        &self,
        fields: impl Iterator<Item = &'a Field<Self>>,
        base: Option<&Self>,
        key: fn(&Field<Self>) -> &'static str,
        document: &mut Json,
    ) {
        for field in fields.filter(|field| base.is_none_or(|base| !(field.is_same)(self, base))) {
            *key(field).split('.').fold(&mut *document, |at, part| &mut at[part]) =
                (field.show)(self);
        }
    }
}
