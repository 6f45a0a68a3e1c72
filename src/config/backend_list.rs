//! The list of backends: mappings, URLs, or a mapping from id to either.

use serde_json::Value as Json;

use super::backend::BACKEND_FIELDS;
use super::certificate::check_authorities;
use super::node::{Entry, Node, NodeKind};
use super::on_demand::ON_DEMAND_FIELDS;
use super::reader::{Origin, Reader, unknown_key};
use super::value::Value;
use super::{Address, BackendSpec, migration, valid_backend_id};

/// Fields that hold something back. Shutting a backend for a blank one would take it from everybody.
const LIMITS: [&str; 2] = ["max_conns", "requests_per_minute"];

/// Each backend, with where it was written. `pool` is `None` at the top of the file.
pub(super) fn read(
    node: &Node,
    pool: Option<&str>,
    reader: &mut Reader,
) -> Vec<(BackendSpec, Origin)> {
    let written: Vec<(String, &Node)> = match &node.kind {
        NodeKind::Map(entries)
            if !entries.iter().any(|e| migration::backend_key(&e.key) == "url") =>
        {
            entries.iter().map(|entry| (entry.key.clone(), &entry.value)).collect()
        }
        _ => node
            .items()
            .iter()
            .enumerate()
            .map(|(i, item)| (default_id(pool, i, item), item))
            .collect(),
    };
    let mut backends: Vec<(BackendSpec, Origin)> = Vec::new();
    for (id, item) in written {
        let Some(backend) = read_one(id, item, reader) else { continue };
        let Some(earlier) = backends.iter_mut().find(|(other, _)| other.id == backend.id) else {
            backends.push((backend, item.origin.clone()));
            continue;
        };
        let message = format!("replaces the backend at {}, also `{}`", earlier.1, backend.id);
        reader.notice(&item.origin, message);
        *earlier = (backend, item.origin.clone());
    }
    backends
}

/// One backend, by the rules of a config file. It sees no variable.
pub(crate) fn from_json(fields: &Json) -> Result<BackendSpec, String> {
    fn node(value: &Json, origin: &Origin) -> Node {
        let kind = match value {
            Json::String(text) => return Node::text(origin, text),
            Json::Array(items) => NodeKind::List(items.iter().map(|it| node(it, origin)).collect()),
            Json::Object(all) => NodeKind::Map(
                all.iter().map(|(key, it)| Entry::new(key, node(it, origin))).collect(),
            ),
            other => return Node::text(origin, other.to_string()),
        };
        Node::new(origin, kind)
    }
    let mut reader = Reader::new(Default::default());
    let backend =
        read_one(String::new(), &node(fields, &Origin::Named("backend".into())), &mut reader);
    backend.filter(|_| !reader.failed()).ok_or_else(|| reader.complaints())
}

fn default_id(pool: Option<&str>, index: usize, item: &Node) -> String {
    match (pool, &item.kind) {
        (Some(pool), _) => {
            let is_unfit = |c: char| !c.is_ascii_alphanumeric() && !"._:".contains(c);
            format!("{:.100}-{index}", pool.replace(is_unfit, "-"))
        }
        (None, NodeKind::Map(_)) => format!("backend-{index}"),
        (None, _) => format!("b{index}"),
    }
}

/// The fields of `[ID=]URL[;KEY=VALUE]...`.
fn shorthand(text: &str, origin: &Origin) -> Vec<Entry> {
    let entry = |key: &str, value: &str| Entry::new(key.trim(), Node::text(origin, value));
    let mut parts = text.split(';');
    let first = parts.next().unwrap_or_default();
    let mut entries = match first.split_once('=').filter(|(id, _)| !id.contains(['/', '?'])) {
        Some((id, url)) => vec![entry("id", id), entry("url", url)],
        None => vec![entry("url", first)],
    };
    for part in parts.filter(|part| !part.trim().is_empty()) {
        let (key, value) = part.split_once('=').unwrap_or((part, "true"));
        entries.push(if key.trim() == "model_names" {
            let pairs = value.split(',').map(|pair| pair.split_once('=').unwrap_or((pair, "")));
            let names = pairs.map(|(name, own)| entry(name, own)).collect();
            Entry::new(key.trim(), Node::new(origin, NodeKind::Map(names)))
        } else if key.trim().starts_with("model") {
            let names = value.split(',').map(|name| Node::text(origin, name));
            Entry::new(key.trim(), Node::new(origin, NodeKind::List(names.collect())))
        } else {
            entry(key, value)
        });
    }
    entries
}

fn read_one(default_id: String, node: &Node, reader: &mut Reader) -> Option<BackendSpec> {
    let entries = match &node.kind {
        NodeKind::Text(text) => shorthand(text, &node.origin),
        _ => node.entries(reader).to_vec(),
    };
    let entries = migration::backend(entries, reader);
    let find = |key: &str| entries.iter().find(|entry| entry.key == key && !entry.value.is_null());

    let id = find("id").map_or(Some(default_id), |entry| String::read(&entry.value, reader));
    if id.as_ref().is_some_and(|id| !valid_backend_id(id)) {
        let origin = find("id").map_or(&node.origin, |entry| &entry.origin);
        reader.error(origin, "a backend's id is up to 128 letters, digits, `.`, `_`, `:` and `-`");
    }
    let url = reader.accept(&node.origin, find("url").ok_or("this backend has no `url`"));
    let address = url.and_then(|entry| Address::read(&entry.value, reader));

    // The other fields are checked even when the URL is bad.
    let stand_in = || Address::parse("localhost").ok();
    let mut backend = BackendSpec::new(id.unwrap_or_default(), address.clone().or_else(stand_in)?);
    for entry in entries.iter().filter(|entry| entry.key != "id" && entry.key != "url") {
        set(&mut backend, entry, reader);
    }
    // Its ranks sleep and wake together.
    backend.route_to_ranks &= backend.on_demand.is_none();
    if find("free_vram_mb").is_none() {
        backend.free_vram_mb = backend.total_vram_mb;
    }
    if let (Some(path), Some(entry)) = (&backend.tls_ca, find("tls_ca")) {
        let pem = reader.read_file(path, &entry.origin)?;
        reader.accept(&entry.origin, check_authorities(&pem))?;
    }
    address.map(|_| backend)
}

fn set(backend: &mut BackendSpec, Entry { key, origin, value }: &Entry, reader: &mut Reader) {
    match BACKEND_FIELDS.iter().find(|field| field.key == key) {
        Some(_) if key == "paid" && (value.is_null() || value.as_text() == Some("")) => {
            backend.paid = Some(true);
            reader.notice_blank(key, origin, "this backend is taken to be paid");
        }
        Some(_) if key == "quota" && value.is_null() => {
            reader.error(origin, "`quota` is empty; give it a value, or delete the line");
        }
        Some(field) if !value.is_null() => field.apply(backend, value, reader),
        Some(field) if LIMITS.contains(&field.key) => {
            reader.notice_blank(key, origin, "its default applies");
        }
        Some(_) => {}
        None if ON_DEMAND_FIELDS.iter().any(|field| field.key == key) => {
            reader.error(origin, format!("`{key}` belongs under `on_demand`"));
        }
        None => {
            let keys = BACKEND_FIELDS.iter().map(|field| field.key).chain(["id", "url"]);
            reader.error(origin, unknown_key(key, keys));
        }
    }
}

/// The backend with those of its fields that are not at their default.
pub(super) fn show(backend: &BackendSpec) -> Json {
    let mut plain = BackendSpec::new("", backend.address.clone());
    (plain.free_vram_mb, plain.route_to_ranks) =
        (backend.total_vram_mb, backend.on_demand.is_none());
    let changed = BACKEND_FIELDS
        .iter()
        .filter(|field| (field.show)(backend) != (field.show)(&plain))
        .map(|field| (field.key, (field.show)(backend)));
    [("id", backend.id.show()), ("url", backend.address.show())]
        .into_iter()
        .chain(changed)
        .collect()
}
