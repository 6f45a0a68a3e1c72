//! Other names for models, and patterns of names.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value as Json, json};

use super::node::{Entry, Node, NodeKind};
use super::reader::{Reader, unknown_key};
use super::request_defaults::RequestDefaults;
use super::value::{Shape, Value};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Aliases {
    by_name: BTreeMap<String, Arc<Alias>>,
    /// Those with a `*`, the most specific first.
    patterns: Vec<Arc<Alias>>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Alias {
    /// A `*` in it stands for any text.
    pub(crate) name: String,
    pub(crate) model: String,
    pub(crate) defaults: RequestDefaults,
}

impl Aliases {
    pub(crate) fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Arc<Alias>> {
        self.by_name.values()
    }

    /// The one that is spelled so.
    pub(crate) fn named(&self, name: &str) -> Option<&Arc<Alias>> {
        self.by_name.get(name)
    }

    /// The most specific pattern that fits.
    pub(crate) fn matching(&self, name: &str) -> Option<&Arc<Alias>> {
        self.patterns.iter().find(|it| fits(&it.name, name) || fits(&it.name, untagged(name)))
    }

    /// What to tell the operator about an alias whose model is not served.
    pub(crate) fn complaint(&self, Alias { name, model, .. }: &Alias) -> String {
        let why = match self.named(model) {
            Some(_) if name != model => "; one alias does not lead on to another",
            _ if model.contains('*') => "; a `*` stands for any text only in an alias's own name",
            _ => "",
        };
        format!("the alias `{name}` points to `{model}`, which no backend serves{why}")
    }
}

impl FromIterator<Alias> for Aliases {
    fn from_iter<T: IntoIterator<Item = Alias>>(all: T) -> Self {
        let by_name =
            BTreeMap::from_iter(all.into_iter().map(|it| (it.name.clone(), Arc::new(it))));
        let mut patterns = Vec::from_iter(by_name.values().filter(|it| it.is_pattern()).cloned());
        patterns.sort_by_key(|it| {
            let stars = it.name.matches('*').count();
            (Reverse(it.name.len() - stars), stars, Reverse(it.name.find('*')))
        });
        Self { by_name, patterns }
    }
}

impl Alias {
    pub(crate) fn is_pattern(&self) -> bool {
        self.name.contains('*')
    }

    fn read(Entry { key, origin, value }: &Entry, reader: &mut Reader) -> Option<Self> {
        if key.starts_with('^') || key.contains("-.*") {
            reader.notice(origin, "a pattern is no regular expression; only `*` is special");
        }
        let (mut model, mut defaults) = (Some(value), RequestDefaults::default());
        if let NodeKind::Map(fields) = &value.kind {
            model = None;
            for field in fields {
                match field.key.as_str() {
                    "model" => model = Some(&field.value),
                    "defaults" => defaults = RequestDefaults::read(&field.value, reader),
                    other => {
                        let unknown = unknown_key(other, ["model", "defaults"].into_iter());
                        let message = format!("{unknown} (request fields go under `defaults`)");
                        reader.error(&field.origin, message);
                    }
                }
            }
        }
        let model = reader.accept(origin, model.ok_or("this alias has no `model`"))?;
        Some(Self { name: key.clone(), model: String::read(model, reader)?, defaults })
    }

    fn show(&self) -> Json {
        match self.defaults.is_empty() {
            true => self.model.show(),
            false => json!({"model": self.model, "defaults": self.defaults.fields()}),
        }
    }
}

impl Value for Aliases {
    const SHAPE: Shape = Shape::Map;
    const HINT: &'static str = "NAME=MODEL";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        Some(node.entries(reader).iter().filter_map(|entry| Alias::read(entry, reader)).collect())
    }

    fn show(&self) -> Json {
        self.iter().map(|alias| (&alias.name, alias.show())).collect()
    }
}

/// A model's name without Ollama's default tag.
pub(crate) fn untagged(name: &str) -> &str {
    match name.rsplit_once(':') {
        Some((model, tag)) if tag.eq_ignore_ascii_case("latest") => model,
        _ => name,
    }
}

/// It never backtracks, so a client's long name costs one pass.
fn fits(pattern: &str, name: &str) -> bool {
    let mut pieces = pattern.split('*');
    let (first, last) = (pieces.next().unwrap_or_default(), pieces.next_back().unwrap_or_default());
    let middle = name.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    middle
        .and_then(|it| pieces.try_fold(it, |rest, piece| Some(rest.split_once(piece)?.1)))
        .is_some()
}
