//! The sections of a `dio.yaml`, which are part of each key in them.

use super::node::{Entry, Node};
use super::reader::Reader;

pub(super) const SECTIONS: [&str; 6] =
    ["server", "models", "scheduler", "admission", "cluster", "security"];

/// A mapping's entries, with those in sections under keys such as `server.port`.
pub(super) fn with_sections(mapping: &Node, reader: &mut Reader) -> Vec<Entry> {
    let mut entries = Vec::new();
    for top in mapping.entries(reader) {
        if SECTIONS.contains(&top.key.as_str()) {
            let inside = |entry: &Entry| Entry {
                key: format!("{}.{}", top.key, entry.key),
                ..entry.clone()
            };
            entries.extend(top.value.entries(reader).iter().map(inside));
        } else if !top.key.starts_with("x-") {
            entries.push(top.clone());
        }
    }
    entries
}
