//! `pools` and `sites`: each entry is the top of the file, with some settings overridden. A flag or
//! a variable beats the entry's own value.

use std::collections::HashMap;
use std::sync::Arc;

use super::field::Field;
use super::node::{Entry, Node, NodeKind};
use super::reader::{Origin, Reader, unknown_key};
use super::sections::with_sections;
use super::settings::{FIELDS, Scope};
use super::value::Value;
use super::{PoolKind, Settings, Upstream, backend_list, blanks};

const LONGEST_POOL_NAME: usize = 128;

/// What one pool or site has set.
#[derive(Clone)]
pub(super) struct Layer {
    pub(super) origin: Origin,
    pub(super) values: Settings,
    /// For each field, where it was set, and the number of that source. A later one is stronger.
    pub(super) set: HashMap<&'static str, (Origin, usize)>,
    pub(super) backend_origins: Vec<Origin>,
    pub(super) kind: Option<PoolKind>,
}

impl Layer {
    pub(super) fn new(origin: &Origin) -> Self {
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
    pub(super) fn over(&self, top: &Settings, sources: &HashMap<&str, usize>) -> Settings {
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
pub(super) fn site_key(field: &Field<Settings>) -> &'static str {
    field.key.rsplit('.').next().unwrap_or_default()
}

pub(super) fn fields_of(scope: Scope) -> impl Iterator<Item = &'static Field<Settings>> + Clone {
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

/// A pool that an earlier source has is changed, and not replaced.
pub(super) fn read_pools(node: &Node, source: usize, pools: &mut Vec<Layer>, reader: &mut Reader) {
    for Entry { key: name, origin, value } in node.entries(reader) {
        let is_plain = |c: char| c.is_ascii_graphic() && !"$\"\\".contains(c);
        if name.is_empty() || name.len() > LONGEST_POOL_NAME || !name.chars().all(is_plain) {
            reader
                .error(origin, "a pool's name is up to 128 letters, digits and marks such as `-`");
            continue;
        }
        let upstream = Upstream::new(name, PoolKind::Auto);
        let at =
            pools.iter().position(|it| it.values.upstream.id == upstream.id).unwrap_or_else(|| {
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
                (_, Some(field)) => pool.apply(field, &entry, source, reader),
                ("backends", _) => {
                    let backends = backend_list::read(&entry.value, Some(name), reader);
                    (pool.values.backends, pool.backend_origins) = backends.into_iter().unzip();
                }
                ("kind", _) if entry.value.is_null() => {}
                ("kind", _) => pool.kind = PoolKind::read(&entry.value, reader),
                (key, None) => {
                    let own = fields_of(Scope::Pool).map(|it| it.key).chain(["backends", "kind"]);
                    reader.error(&entry.origin, misplaced(key, "pool", own));
                }
            }
        }
    }
}

pub(super) fn read_sites(node: &Node, source: usize, reader: &mut Reader) -> Vec<Layer> {
    let read = |item: &Node| {
        let mut site = Layer::new(&item.origin);
        for entry in item.entries(reader) {
            let own = Arc::make_mut(&mut site.values.site);
            match (entry.key.as_str(), fields_of(Scope::Site).find(|it| site_key(it) == entry.key))
            {
                (_, Some(field)) => site.apply(field, entry, source, reader),
                ("names", _) => own.names = Vec::read(&entry.value, reader).unwrap_or_default(),
                ("tls_reject", _) => {
                    own.tls_reject = bool::read(&entry.value, reader) == Some(true)
                }
                (key, None) => {
                    let own = fields_of(Scope::Site).map(site_key).chain(["names", "tls_reject"]);
                    reader.error(&entry.origin, misplaced(key, "site", own));
                }
            }
        }
        site
    };
    node.items().iter().map(read).collect()
}
