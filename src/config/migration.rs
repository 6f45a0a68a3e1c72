//! Old spellings, most of them DIO 0.4.2's. This module alone knows them: it turns each into
//! today's before anything else reads it, with a notice that names the new one. So
//! `dio config --changed` prints such a file in today's spellings.
//!
//! Defaults are not carried over: 0.4.2 listened on `0.0.0.0`, routed by `nlms`, and meant `slo_ms`
//! as `slo_target: total` does.

use super::node::{Entry, Node, NodeKind};
use super::reader::{Origin, Reader, not_a_choice, quote};
use super::value::Value;
use super::{Secret, Settings, Tier};
use crate::engines::Engine;

/// An old key and today's, or `None` for one that is ignored. Of two old keys, the first wins.
type Renames = [(&'static str, Option<&'static str>)];

const SETTINGS: &Renames = &[
    ("backend", Some("backends")),
    ("server.request_timeout_s", Some("server.timeout")),
    ("scheduler.slo_ms", Some("admission.slo_ms")),
    ("admission.off", Some("admission.disabled")),
    ("scheduler.tokenizer", None),
    ("scheduler.use_tokenizer", None),
    ("scheduler.log_decisions", None),
    ("security.protect_debug", None),
];

const BACKEND: &Renames = &[
    ("name", Some("id")),
    ("base_url", Some("url")),
    ("address", Some("url")),
    ("type", Some("engine")),
    ("model", Some("models")),
    ("vram", Some("total_vram_mb")),
    ("prior_slope", None),
    ("prior_intercept", None),
    ("timeout_s", None),
    ("chat_path", None),
    ("completions_path", None),
    ("generate_path", None),
    ("models_path", None),
];

const API_KEY: &str = "security.api_key";
const DATA_PLANE_AUTH: &str = "security.data_plane_auth";

/// What `api_key` is depends on `data_plane_auth`, which another source may set.
#[derive(Default)]
pub(super) struct Migration {
    api_key: Option<(Secret, Origin)>,
    data_plane_auth: Option<Origin>,
}

impl Migration {
    /// One source's entries, whose keys include their section.
    pub(super) fn settings(&mut self, entries: Vec<Entry>, reader: &mut Reader) -> Vec<Entry> {
        let mut entries = rename(entries, SETTINGS, reader);
        let is_about_key = |entry: &mut Entry| [API_KEY, DATA_PLANE_AUTH].contains(&&*entry.key);
        for Entry { key, origin, value } in entries.extract_if(.., is_about_key) {
            reader.about(&key, |reader| match key.as_str() {
                _ if value.is_null() => {}
                API_KEY => {
                    self.api_key = Option::read(&value, reader).flatten().zip(Some(origin));
                }
                _ => {
                    let is_on = bool::read(&value, reader) == Some(true);
                    self.data_plane_auth = is_on.then_some(origin);
                }
            });
        }
        entries
    }

    /// Call it once every source is read.
    pub(super) fn finish(self, settings: &mut Settings, reader: &mut Reader) {
        match (self.api_key, self.data_plane_auth) {
            (Some((key, origin)), Some(_)) => {
                let message =
                    "`api_key` with `data_plane_auth` is an old spelling of `client_keys`";
                reader.notice(&origin, message);
                settings.client_keys.push(key);
            }
            (Some((key, origin)), None) => {
                reader.notice(&origin, "`api_key` is an old spelling of `admin_key`");
                settings.admin_key.get_or_insert(key);
            }
            (None, Some(origin)) if !settings.asks_for_keys() => {
                let message = "`data_plane_auth` has no key, so nobody gets in; set `client_keys`";
                reader.notice(&origin, message);
                settings.client_keys.extend(Secret::for_blank(&origin, reader));
            }
            (None, _) => {}
        }
    }
}

/// The old key that a variable stands for. Ignoring these two would open a gateway.
pub(super) fn variable_key(name: &str) -> Option<&'static str> {
    match name {
        "DIO_API_KEY" => Some(API_KEY),
        "DIO_DATA_PLANE_AUTH" => Some(DATA_PLANE_AUTH),
        _ => None,
    }
}

/// Today's name for a key of a backend.
pub(super) fn backend_key(written: &str) -> &str {
    BACKEND.iter().find(|(old, _)| *old == written).and_then(|(_, new)| *new).unwrap_or(written)
}

/// One backend's entries.
pub(super) fn backend(mut entries: Vec<Entry>, reader: &mut Reader) -> Vec<Entry> {
    // Beside `total_vram_mb`, `vram` still says what is free.
    if let Some(vram) = given(&entries, "vram")
        && given(&entries, "free_vram_mb").is_none()
    {
        entries.push(Entry::new("free_vram_mb", vram.value.clone()));
    }
    let mut entries = rename(entries, BACKEND, reader);
    entries.retain_mut(|entry| backend_value(entry, reader));
    entries
}

/// Brings a value up to date, and says whether the entry stays.
fn backend_value(Entry { key, origin, value }: &mut Entry, reader: &mut Reader) -> bool {
    let is_placeholder = |node: &Node| node.as_text() == Some("default");
    let notice = match (key.as_str(), value.as_text()) {
        ("models", _) if value.items().iter().any(is_placeholder) => {
            reader.notice(origin, "`default` is no model's name, and is ignored");
            let models = value.items().iter().filter(|node| !is_placeholder(node));
            value.kind = NodeKind::List(models.cloned().collect());
            return true;
        }
        ("api_style", Some(style)) if is_old_openai_style(style) => {
            format!("{} is an old spelling of `openai`, the default", quote(style))
        }
        ("tier", Some(label)) if Tier::parse(label).is_err() => {
            format!("tier {} is not `large`, so it counts as `small`", quote(label))
        }
        ("engine", Some(label)) if !label.is_empty() && Engine::named(label).is_none() => {
            format!("engine: left to discovery, as {}", not_a_choice(label, Engine::NAMES))
        }
        _ => return true,
    };
    reader.notice(origin, notice);
    false
}

fn is_old_openai_style(style: &str) -> bool {
    ["openai_chat", "openai_completions"].contains(&&*style.to_ascii_lowercase().replace('-', "_"))
}

/// Today's key beats an old one.
fn rename(mut entries: Vec<Entry>, renames: &Renames, reader: &mut Reader) -> Vec<Entry> {
    for &(old, new) in renames {
        let found: Vec<_> = entries.extract_if(.., |entry| entry.key == old).collect();
        for entry in found {
            let Some(new) = new else {
                reader.notice(&entry.origin, format!("`{old}` has no use here and is ignored"));
                continue;
            };
            reader.notice(&entry.origin, format!("`{old}` is an old spelling of `{new}`"));
            if given(&entries, new).is_none() {
                entries.push(Entry { key: new.into(), ..entry });
            }
        }
    }
    entries
}

fn given<'a>(entries: &'a [Entry], key: &str) -> Option<&'a Entry> {
    entries.iter().find(|entry| entry.key == key && !entry.value.is_null())
}
