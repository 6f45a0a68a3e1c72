//! The list of backends: mappings, URLs, or a mapping from id to either.

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::Value as Json;

use super::backend::BACKEND_FIELDS;
use super::node::{Entry, Kind, Node};
use super::reader::{Origin, Reader, quote, unknown_key};
use super::value::Value;
use super::{Address, BackendSpec, Tier, valid_backend_id};

const ID_KEYS: [&str; 2] = ["id", "name"];
const URL_KEYS: [&str; 3] = ["url", "base_url", "address"];
/// Fields that DIO 0.4.2 declares and that have no use here.
const UNUSED_KEYS: [&str; 7] = [
    "prior_slope",
    "prior_intercept",
    "timeout_s",
    "chat_path",
    "completions_path",
    "generate_path",
    "models_path",
];

/// Each backend, with where it was written.
pub(super) fn read(node: &Node, reader: &mut Reader) -> Vec<(BackendSpec, Origin)> {
    let written: Vec<(String, &Node)> = match &node.kind {
        Kind::Map(entries) if !entries.iter().any(|e| URL_KEYS.contains(&e.key.as_str())) => {
            entries.iter().map(|entry| (entry.key.clone(), &entry.value)).collect()
        }
        _ => node.items().iter().enumerate().map(|(i, item)| (default_id(i, item), item)).collect(),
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

fn default_id(index: usize, item: &Node) -> String {
    if matches!(item.kind, Kind::Map(_)) { format!("backend-{index}") } else { format!("b{index}") }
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
            Entry::new(key.trim(), Node::new(origin, Kind::Map(names)))
        } else if key.trim().starts_with("model") {
            let names = value.split(',').map(|name| Node::text(origin, name));
            Entry::new(key.trim(), Node::new(origin, Kind::List(names.collect())))
        } else {
            entry(key, value)
        });
    }
    entries
}

fn read_one(default_id: String, node: &Node, reader: &mut Reader) -> Option<BackendSpec> {
    let mut entries = match &node.kind {
        Kind::Text(text) => shorthand(text, &node.origin),
        _ => node.entries(reader).to_vec(),
    };
    // `vram` sets both figures, and either of them beats it.
    entries.sort_by_key(|entry| entry.key != "vram");
    let find = |keys: &[&str]| {
        keys.iter().find_map(|key| entries.iter().find(|e| e.key == *key && !e.value.is_null()))
    };

    let id = find(&ID_KEYS).map_or(Some(default_id), |entry| String::read(&entry.value, reader));
    if id.as_ref().is_some_and(|id| !valid_backend_id(id)) {
        let origin = find(&ID_KEYS).map_or(&node.origin, |entry| &entry.origin);
        reader.error(origin, "a backend's id is up to 128 letters, digits, `.`, `_`, `:` and `-`");
    }
    let url = reader.accept(&node.origin, find(&URL_KEYS).ok_or("this backend has no `url`"));
    let address = url.and_then(|entry| Address::read(&entry.value, reader));

    // The other fields are checked even when the URL is bad.
    let stand_in = || Address::parse("localhost").ok();
    let mut backend = BackendSpec::new(id.unwrap_or_default(), address.clone().or_else(stand_in)?);
    for entry in &entries {
        set(&mut backend, entry, reader);
    }
    if find(&["free_vram_mb", "vram"]).is_none() {
        backend.free_vram_mb = backend.total_vram_mb;
    }
    if let (Some(path), Some(entry)) = (&backend.tls_ca, find(&["tls_ca"])) {
        let pem = reader.read_file(path, &entry.origin)?;
        let authority = CertificateDer::from_pem_slice(pem.as_bytes());
        reader.accept(&entry.origin, authority.map_err(|_| "`tls_ca` holds no PEM certificate"))?;
    }
    address.map(|_| backend)
}

pub(super) fn set(backend: &mut BackendSpec, entry: &Entry, reader: &mut Reader) {
    let key = entry.key.as_str();
    match (key, &entry.value.kind) {
        _ if ID_KEYS.contains(&key) || URL_KEYS.contains(&key) => {}
        _ if UNUSED_KEYS.contains(&key) => {
            reader.notice(&entry.origin, format!("`{key}` has no use here and is ignored"));
        }
        ("vram", Kind::Null) => {}
        ("vram", _) => {
            set(backend, &Entry::new("total_vram_mb", entry.value.clone()), reader);
            backend.free_vram_mb = backend.total_vram_mb;
        }
        // DIO 0.4.2 takes any label.
        ("tier", Kind::Text(label)) if Tier::parse(label.trim()).is_err() => {
            let message = format!("tier {} is not `large`, so it counts as `small`", quote(label));
            reader.notice(&entry.origin, message);
        }
        _ => match BACKEND_FIELDS.iter().find(|field| field.keys.contains(&key)) {
            Some(_) if entry.value.is_null() => {}
            Some(field) => field.apply(backend, &entry.value, reader),
            None => {
                let keys = BACKEND_FIELDS.iter().map(|field| field.key()).chain(["id", "url"]);
                reader.error(&entry.origin, unknown_key(key, keys));
            }
        },
    }
}

/// The backend with those of its fields that are not at their default.
pub(super) fn show(backend: &BackendSpec) -> Json {
    let mut plain = BackendSpec::new("", backend.address.clone());
    plain.free_vram_mb = backend.total_vram_mb;
    let changed = BACKEND_FIELDS
        .iter()
        .filter(|field| (field.show)(backend) != (field.show)(&plain))
        .map(|field| (field.key(), (field.show)(backend)));
    [("id", backend.id.show()), ("url", backend.address.show())]
        .into_iter()
        .chain(changed)
        .collect()
}
