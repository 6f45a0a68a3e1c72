//! A mapping whose keys are known in advance, as the parts of a rule or a location are.

use serde_json::Value as Json;

use crate::config::node::{Entry, Node, NodeKind};
use crate::config::reader::{Reader, unknown_key};
use crate::config::value::Value;

pub(super) struct Fields<'a> {
    whole: &'a Node,
    entries: &'a [Entry],
}

impl<'a> Fields<'a> {
    /// Reports every key that is not `known`.
    pub(super) fn of(whole: &'a Node, known: &[&str], reader: &mut Reader) -> Self {
        let entries = whole.entries(reader);
        for entry in entries.iter().filter(|entry| !known.contains(&entry.key.as_str())) {
            reader.error(&entry.origin, unknown_key(&entry.key, known.iter().copied()));
        }
        Self { whole, entries }
    }

    /// A mapping that must have `key`, or that key's value alone. Gives that value too.
    pub(super) fn led_by(
        key: &str,
        whole: &'a Node,
        others: &[&str],
        reader: &mut Reader,
    ) -> Option<(&'a Node, Self)> {
        if !matches!(whole.kind, NodeKind::Map(_)) {
            return Some((whole, Self { whole, entries: &[] }));
        }
        let fields = Self::of(whole, &[&[key], others].concat(), reader);
        Some((fields.required(key, reader)?, fields))
    }

    pub(super) fn node(&self, key: &str) -> Option<&'a Node> {
        self.entries.iter().find(|entry| entry.key == key).map(|entry| &entry.value)
    }

    pub(super) fn required(&self, key: &str, reader: &mut Reader) -> Option<&'a Node> {
        reader.accept(&self.whole.origin, self.node(key).ok_or(format!("`{key}` is missing")))
    }

    /// `None` for a key that is absent, or whose bad value has been reported.
    pub(super) fn read<T: Value>(&self, key: &str, reader: &mut Reader) -> Option<T> {
        T::read(self.node(key)?, reader)
    }

    /// A list that was left blank inherits, like one that is absent.
    pub(super) fn read_unless_blank<T: Value>(&self, key: &str, reader: &mut Reader) -> Option<T> {
        T::read(self.node(key).filter(|node| !node.is_null())?, reader)
    }

    /// The first of `keys` that is there. They exclude one another.
    pub(super) fn one_of<'k>(
        &self,
        keys: &[&'k str],
        reader: &mut Reader,
    ) -> Option<(&'k str, &'a Node)> {
        let mut present = keys.iter().filter_map(|&key| Some((key, self.node(key)?)));
        let first = present.next()?;
        if let Some((second, node)) = present.next() {
            reader.error(&node.origin, format!("`{second}` does not go with `{}`", first.0));
        }
        Some(first)
    }

    /// Reports each of `keys` that is there although it would have no effect.
    pub(super) fn refuse(&self, keys: &[&str], needed: &str, reader: &mut Reader) {
        for entry in self.entries.iter().filter(|entry| keys.contains(&entry.key.as_str())) {
            reader.error(&entry.origin, format!("`{}` needs {needed}", entry.key));
        }
    }
}

/// A mapping of the fields that have a value.
pub(super) fn shown<'k>(fields: impl IntoIterator<Item = (&'k str, Option<Json>)>) -> Json {
    fields.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
}
