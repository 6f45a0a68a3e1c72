//! Lowers an nginx configuration into settings.
//!
//! The gateway takes nginx's place, `listen` and all, and refuses whatever it would not enforce.
//! With `--upstream` it takes that pool alone, and nginx keeps the rest.

mod audit;
mod branches;
mod checks;
mod constants;
mod enclosing;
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

use handover::NginxHandover;
use pool::NginxPool;
use routes::ProxyPass;
use syntax::{Directive, named};
use variables::Definitions;

use super::node::{Entry, Node, NodeKind};
use super::reader::{Origin, Reader, quote};

#[derive(Default)]
pub(super) struct NginxImport {
    pub(super) entries: Vec<Entry>,
    pub(super) handover: Option<NginxHandover>,
}

pub(super) fn import(path: &Path, upstream: Option<&str>, reader: &mut Reader) -> NginxImport {
    let Some(tree) = include::read(path, upstream.is_none(), reader) else {
        return NginxImport::default();
    };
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
) -> NginxImport {
    // Behind nginx, the advice quotes the file as it is.
    if upstream.is_none() {
        excerpt::complete(&mut tree.directives, reader);
        constants::write_out(&mut tree.directives);
        branches::to_variables(&mut tree.directives, &mut 0);
    }
    let main = named(&tree.directives, "http").next();
    let http = main.map_or(&tree.directives[..], Directive::children);
    let routes = routes::collect(http, reader);
    let mut lowering = Lowering {
        reader,
        prefix: &tree.prefix,
        entries: BTreeMap::new(),
        definitions: Definitions::default(),
        backend_key: None,
        backend_ids: BTreeMap::new(),
        ignored: BTreeSet::new(),
        refused: false,
    };
    let whole = Origin::whole(path);
    let handover = match upstream {
        Some(name) => lowering.one_pool(http, routes, name, &whole),
        None => {
            let outside = tree.directives.iter().filter(|d| main.is_some() && d.name != "http");
            outside.for_each(|directive| lowering.ignore(directive));
            lowering.whole_file(http, &routes, &whole);
            None
        }
    };
    NginxImport { entries: lowering.finish(), handover }
}

/// The keys and values of one mapping.
type MapEntries = Vec<(&'static str, Node)>;

fn mapping<'k>(origin: &Origin, parts: impl IntoIterator<Item = (&'k str, Node)>) -> Node {
    let entries = parts.into_iter().map(|(key, value)| Entry::new(key, value));
    Node::new(origin, NodeKind::Map(entries.collect()))
}

fn list(origin: &Origin, items: impl IntoIterator<Item = Node>) -> Node {
    Node::new(origin, NodeKind::List(items.into_iter().collect()))
}

struct Lowering<'a> {
    reader: &'a mut Reader,
    prefix: &'a Path,
    entries: BTreeMap<String, Node>,
    definitions: Definitions<'a>,
    /// The field that `proxy_set_header Authorization` gives every backend.
    backend_key: Option<Entry>,
    /// The URL of each, and which of a pool's entries for that URL it is.
    backend_ids: BTreeMap<String, (String, usize)>,
    ignored: BTreeSet<(Origin, String)>,
    refused: bool,
}

impl<'a> Lowering<'a> {
    fn one_pool(
        &mut self,
        http: &'a [Directive],
        mut routes: Vec<ProxyPass<'a>>,
        name: &str,
        whole: &Origin,
    ) -> Option<NginxHandover> {
        let pool = pool::choose(pool::collect(http, &routes, self.reader), Some(name));
        let pool = self.reader.accept(whole, pool)?;
        let is_ours = |name: &str| pool.is_called(name) || name == pool.gateway_name();
        // A variable may name the pool, which counts when no `proxy_pass` does so plainly.
        let is_named = routes.iter().any(|route| route.target.as_deref().is_some_and(is_ours));
        routes.retain(|route| route.target.as_deref().map_or(!is_named, is_ours));
        self.client_timeout(&routes);
        self.pool(&pool, &routes, false);
        self.set("models.unknown", pool.origin, "forward");
        NginxHandover::new(&pool, &routes)
    }

    fn whole_file(
        &mut self,
        http: &'a [Directive],
        routes: &[ProxyPass<'a>],
        whole: &Origin,
    ) -> Option<()> {
        let servers = self.servers(http, routes);
        self.definitions = Definitions::collect(http, &servers);
        let reached = Vec::from_iter(routes.iter().flat_map(|route| self.choices(route, http)));
        let mut pools = Vec::new();
        for pool in pool::collect(http, &reached, self.reader) {
            let leads_there =
                |route: &&ProxyPass<'_>| route.target.as_ref().is_some_and(|it| pool.is_called(it));
            let own = Vec::from_iter(reached.iter().filter(leads_there).cloned());
            if own.is_empty() && !routes.is_empty() {
                let text =
                    format!("nothing is proxied to {}, so it is left out", quote(&pool.name));
                self.reader.notice(pool.origin, text);
            } else {
                pools.push((pool, own));
            }
        }
        let names_pools =
            routes.iter().any(|it| it.target.is_none()) || (pools.len() > 1 && !routes.is_empty());
        self.find_backend_key(routes, names_pools);
        self.sites(http, &servers, routes, names_pools);
        self.client_timeout(routes);
        let names = Vec::from_iter(pools.iter().map(|(pool, _)| pool.name.clone()));
        if names_pools {
            self.named_pools(&pools, whole);
        } else {
            let pool = pool::choose(pools.into_iter().map(|(pool, _)| pool).collect(), None);
            let pool = self.reader.accept(whole, pool)?;
            self.pool(&pool, routes, false);
        }
        // nginx passes on any model's name.
        self.set("models.unknown", whole, "forward");
        if self.refused && !names.is_empty() {
            let name = if let [only] = &names[..] { only } else { "NAME" };
            self.reader.error(
                whole,
                format!("with --upstream {name}, nginx stays in front and keeps doing this"),
            );
        }
        Some(())
    }

    fn named_pools(&mut self, pools: &[(NginxPool<'_>, Vec<ProxyPass<'_>>)], whole: &Origin) {
        let (top, mut all) = (std::mem::take(&mut self.entries), Vec::new());
        for (pool, routes) in pools {
            self.find_backend_key(routes, true);
            self.pool(pool, routes, true);
            let own = std::mem::take(&mut self.entries);
            all.push((
                &*pool.name,
                mapping(pool.origin, own.iter().map(|(key, it)| (&**key, it.clone()))),
            ));
        }
        self.entries = top;
        self.set_node("pools", mapping(whole, all));
    }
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

    /// What `read` gives for the first route. A pool or a site has one `what`, so the rest must match.
    fn agreed<'r, 'd: 'r, T: PartialEq>(
        &mut self,
        routes: impl IntoIterator<Item = &'r ProxyPass<'d>>,
        what: &str,
        mut read: impl FnMut(&mut Self, &ProxyPass<'d>) -> T,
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
