//! Lowers an nginx configuration into settings.
//!
//! With one pool, the gateway takes nginx's place, `listen` and all, and refuses whatever it would
//! not enforce. With `--upstream` it takes that pool alone, and nginx keeps the rest.

mod audit;
mod constants;
mod excerpt;
mod handover;
mod headers;
mod include;
mod limits;
mod locations;
mod pool;
mod routes;
mod rules;
mod site;
mod syntax;
#[cfg(test)]
mod tests;
mod units;
mod variables;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use handover::Handover;
use routes::Route;
use syntax::{Directive, named};
use variables::Definitions;

use super::node::{Entry, Kind, Node};
use super::reader::{Origin, Reader, quote};

#[derive(Default)]
pub(super) struct Import {
    pub(super) entries: Vec<Entry>,
    pub(super) handover: Option<Handover>,
}

pub(super) fn import(path: &Path, upstream: Option<&str>, reader: &mut Reader) -> Import {
    let Some(tree) = include::read(path, reader) else { return Import::default() };
    lower(tree, path, upstream, reader)
}

/// Parses and lowers one file's text, without following its `include`s.
#[cfg(any(test, fuzzing))]
pub(crate) fn lower_text(text: &str, upstream: Option<&str>) -> bool {
    let (path, mut reader) = (Path::new("fuzzed/nginx.conf"), Reader::default());
    if let Some(directives) = syntax::parse(text, path, &mut reader) {
        lower(include::Tree { directives, prefix: "fuzzed".into() }, path, upstream, &mut reader);
    }
    !reader.failed()
}

fn lower(
    mut tree: include::Tree,
    path: &Path,
    upstream: Option<&str>,
    reader: &mut Reader,
) -> Import {
    // Behind nginx, the advice quotes the file as it is.
    if upstream.is_none() {
        excerpt::complete(&mut tree.directives, reader);
        constants::write_out(&mut tree.directives);
    }
    let main = named(&tree.directives, "http").next();
    let http = main.map_or(&tree.directives[..], Directive::children);
    let mut routes = routes::collect(http, reader);
    let pool = pool::choose(pool::collect(http, &routes, reader), upstream);
    let Some(pool) = reader.accept(&Origin::whole(path), pool) else { return Import::default() };

    let mut lowering = Lowering {
        reader,
        prefix: &tree.prefix,
        entries: BTreeMap::new(),
        definitions: Definitions::default(),
        backend_key: None,
        ignored: BTreeSet::new(),
        refused: false,
    };
    let mut handover = None;
    if upstream.is_some() {
        let is_ours = |name| pool.is_called(name) || name == pool.gateway_name();
        // A variable may name the pool, which counts when no `proxy_pass` does so plainly.
        let is_named = routes.iter().any(|route| route.target.is_some_and(is_ours));
        routes.retain(|route| route.target.map_or(!is_named, is_ours));
        handover = Handover::new(&pool, &routes);
    } else {
        let outside = tree.directives.iter().filter(|d| main.is_some() && d.name != "http");
        outside.for_each(|directive| lowering.ignore(directive));
        let including = tree.prefix.join("nginx.conf");
        if main.is_none() && !routes.is_empty() && including.is_file() {
            let message = "is not read, so any access rule in it does not apply";
            lowering.reader.notice(&Origin::whole(&including), message);
        }
        lowering.site(http, &routes);
    }
    lowering.limits(&routes);
    lowering.pool(&pool, &routes);
    // nginx passes on any model's name.
    lowering.set("models.unknown", pool.origin, "forward");
    if lowering.refused && upstream.is_none() {
        let hint =
            format!("with --upstream {}, nginx stays in front and keeps doing this", pool.name);
        lowering.reader.error(&Origin::whole(path), hint);
    }
    Import { entries: lowering.finish(), handover }
}

fn mapping<'k>(origin: &Origin, parts: impl IntoIterator<Item = (&'k str, Node)>) -> Node {
    let entries = parts.into_iter().map(|(key, value)| Entry::new(key, value));
    Node::new(origin, Kind::Map(entries.collect()))
}

fn list(origin: &Origin, items: impl IntoIterator<Item = Node>) -> Node {
    Node::new(origin, Kind::List(items.into_iter().collect()))
}

struct Lowering<'a> {
    reader: &'a mut Reader,
    prefix: &'a Path,
    entries: BTreeMap<String, Node>,
    definitions: Definitions<'a>,
    /// The field that `proxy_set_header Authorization` gives every backend.
    backend_key: Option<Entry>,
    ignored: BTreeSet<(Origin, String)>,
    refused: bool,
}

impl Lowering<'_> {
    fn set(&mut self, key: &str, origin: &Origin, text: impl Into<String>) {
        self.set_node(key, Node::text(origin, text));
    }

    fn set_node(&mut self, key: &str, value: Node) {
        self.entries.insert(key.into(), value);
    }

    fn path(&self, written: &str) -> String {
        self.prefix.join(written).display().to_string()
    }

    fn ignore(&mut self, directive: &Directive) {
        self.ignored.insert((directive.origin.clone(), directive.name.clone()));
    }

    fn refuse(&mut self, directive: &Directive, reason: &str) {
        self.refused = true;
        self.reader.error(&directive.origin, format!("{} {reason}", quote(&directive.name)));
    }

    /// What `read` gives for the first route. The gateway has one `what`, so the rest must match.
    fn agreed<'r, 'd: 'r, T: PartialEq>(
        &mut self,
        routes: impl IntoIterator<Item = &'r Route<'d>>,
        what: &str,
        mut read: impl FnMut(&mut Self, &Route<'d>) -> T,
    ) -> Option<T> {
        let mut routes = routes.into_iter();
        let first = routes.next()?;
        let value = read(self, first);
        for route in routes {
            if read(self, route) != value {
                self.refuse(route.pass, &format!("differs in {what} from {}", first.pass.origin));
            }
        }
        Some(value)
    }

    /// One notice a file says what was ignored in it.
    fn finish(self) -> Vec<Entry> {
        let mut files: BTreeMap<&Path, Vec<String>> = BTreeMap::new();
        for (origin, name) in &self.ignored {
            if let Origin::Line(file, line) = origin {
                files.entry(file).or_default().push(format!("{name} (line {line})"));
            }
        }
        for (file, names) in files {
            self.reader.notice(&Origin::whole(file), format!("ignored: {}", names.join(", ")));
        }
        self.entries.into_iter().map(|(key, value)| Entry::new(&key, value)).collect()
    }
}
