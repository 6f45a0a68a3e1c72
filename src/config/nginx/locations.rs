//! A `server`'s rules and locations.

use std::collections::HashSet;
use std::ptr;

use super::headers::{self, RequestHeaders};
use super::routes::Route;
use super::syntax::{Directive, named};
use super::{Lowering, list, mapping};
use crate::config::Settings;
use crate::config::node::{Entry, Kind, Node};
use crate::config::reader::{Origin, Reader};
use crate::config::settings::FIELDS;

/// What every location needs to know of the whole file.
pub(super) struct Proxied<'a> {
    pub(super) routes: &'a [Route<'a>],
    pub(super) common_headers: RequestHeaders<'a>,
}

impl Lowering<'_> {
    /// Lowers the servers. The gateway has one set of rules, so they may differ only in what
    /// [`essence`] leaves out.
    pub(super) fn servers(&mut self, http: &[Directive], proxied: &Proxied<'_>) {
        let mut first_of_each: Vec<_> = proxied.routes.iter().collect();
        first_of_each.dedup_by(|a, b| ptr::eq(a.server, b.server));
        let mut last = None;
        self.agreed(first_of_each, "its rules or the set of locations", |this, route| {
            let entries = this.server_entries(http, route.server, proxied);
            let whole = read_back(&entries, Node::clone);
            if last.replace(whole.clone()).is_some_and(|earlier| earlier != whole) {
                let message = "this server's reply headers and fixed replies apply on every port";
                this.reader.notice(&route.server.origin, message);
            }
            let deciding = entries.iter().filter(|entry| entry.key != "server.reply_headers");
            let essence = read_back(deciding, essence);
            entries.into_iter().for_each(|entry| this.set_node(&entry.key, entry.value));
            essence
        });
    }

    fn server_entries(
        &mut self,
        http: &[Directive],
        server: &Directive,
        proxied: &Proxied<'_>,
    ) -> Vec<Entry> {
        let (at, own) = (&server.origin, server.children());
        let levels = [http, own];
        let reply_headers = self.reply_headers(own).or_else(|| self.reply_headers(http));
        let address_rules = self.address_rules(own).or_else(|| self.address_rules(http));
        let parts = [
            ("server.rules", Some(list(at, self.rules(&levels)))),
            ("server.reply_headers", reply_headers),
            ("security.address_rules", address_rules),
            ("server.locations", Some(self.locations(at, &levels, proxied))),
        ];
        parts.into_iter().filter_map(|(key, node)| Some(Entry::new(key, node?))).collect()
    }

    fn locations(&mut self, at: &Origin, levels: &[&[Directive]], proxied: &Proxied<'_>) -> Node {
        let (mut items, mut seen) = (Vec::new(), HashSet::new());
        let block = levels.last().copied().unwrap_or_default();
        for location in named(block, "location").filter(|it| !it.is_named_location()) {
            let (origin, pattern) = (&location.origin, location.args.join(" "));
            let is_modifier = |word: &String| matches!(word.as_str(), "=" | "^~" | "~" | "~*");
            let is_valid = matches!(location.args.as_slice(), [_])
                || matches!(location.args.as_slice(), [modifier, _] if is_modifier(modifier));
            if !is_valid || location.block.is_none() {
                self.reader.error(origin, "expected `location [= | ^~ | ~ | ~*] PATH { ... }`");
            } else if !pattern.starts_with('~')
                && !seen.insert(pattern.trim_start_matches("^~ ").to_owned())
            {
                self.reader.error(origin, "this location is given twice");
            }
            items.push(self.location(
                location,
                &[levels, &[location.children()]].concat(),
                proxied,
            ));
        }
        list(at, items)
    }

    fn location(
        &mut self,
        location: &Directive,
        levels: &[&[Directive]],
        proxied: &Proxied<'_>,
    ) -> Node {
        let (at, block) = (&location.origin, location.children());
        let mut parts = vec![("match", Node::text(at, location.args.join(" ")))];
        let is_internal = named(block, "internal").next().is_some();
        let mut rules = if is_internal { Vec::new() } else { self.rules(levels) };
        let is_here = |route: &&Route<'_>| block.iter().any(|d| ptr::eq(d, route.pass));
        match proxied.routes.iter().find(is_here) {
            Some(route) => {
                if route.uri.contains('$') {
                    rules.extend(self.whole_path(route));
                } else if !route.uri.is_empty() {
                    parts.push(("to", Node::text(at, route.uri)));
                }
                parts.extend(self.proxy_parts(route, proxied));
            }
            None => {
                self.audit_unproxied(block);
                if !block.iter().any(|d| matches!(d.name.as_str(), "return" | "rewrite" | "deny")) {
                    self.reader.notice(at, "this location proxies nothing, so it gives 404");
                }
                parts.push(("serve", Node::text(at, "false")));
            }
        }
        parts.push(("rules", list(at, rules)));
        parts.extend(self.limit_except(block));
        parts.extend(self.address_rules(block).map(|rules| ("address_rules", rules)));
        parts.extend(self.reply_headers(block).map(|headers| ("reply_headers", headers)));
        parts.push(("locations", self.locations(at, levels, proxied)));
        mapping(at, parts)
    }

    /// A `proxy_pass` whose URI has variables replaces the whole path.
    fn whole_path(&mut self, route: &Route<'_>) -> Option<Node> {
        let at = &route.pass.origin;
        let copies = ["$is_args$args", "?$args", "?$query_string"];
        let path =
            copies.iter().find_map(|copy| route.uri.strip_suffix(copy)).unwrap_or_else(|| {
                self.reader.notice(at, "the query string is forwarded too");
                route.uri
            });
        if path.contains('?') || ["$request_uri", "$is_args"].iter().any(|it| path.contains(it)) {
            self.refuse_variable_route(route);
            return None;
        }
        self.require_for_decision(route.pass, path)?;
        // A rewrite's own match would replace the groups that `path` refers to.
        let text = |text: &str| Node::text(at, text);
        let keep = mapping(at, [("set", text("proxy_path")), ("to", text(path))]);
        let rewrite = [("rewrite", "^"), ("to", "$proxy_path"), ("then", "break")];
        let rewrite = mapping(at, rewrite.map(|(key, value)| (key, text(value))));
        Some(mapping(at, [("rules", list(at, [keep, rewrite]))]))
    }

    /// What nginx works out for a `proxy_pass` from all the blocks around it.
    fn proxy_parts(
        &mut self,
        route: &Route<'_>,
        proxied: &Proxied<'_>,
    ) -> Vec<(&'static str, Node)> {
        let at = &route.pass.origin;
        // `http`, `server` and the location itself. One within another must not inherit its parts.
        let is_nested = route.levels.len() > 3;
        let mut own = self.request_headers(route);
        own.retain(|name, _| !proxied.common_headers.contains_key(name));
        let handles_origins = headers::handles_origins(route);
        let parts = [
            (
                "set_headers",
                (is_nested || !own.is_empty()).then(|| headers::headers_node(route.pass, &own)),
            ),
            ("hide_headers", headers::hidden_headers(route)),
            (
                "check_origin",
                (is_nested || handles_origins)
                    .then(|| Node::text(at, (!handles_origins).to_string())),
            ),
        ];
        parts.into_iter().filter_map(|(key, node)| Some((key, node?))).collect()
    }

    fn limit_except(&mut self, block: &[Directive]) -> Vec<(&'static str, Node)> {
        let mut parts = Vec::new();
        for (index, limit) in named(block, "limit_except").enumerate() {
            let at = &limit.origin;
            if index > 0 || limit.args.is_empty() {
                self.reader.error(at, "expected one `limit_except METHOD... { ... }`");
            } else if let Some(rules) = self.address_rules(limit.children()) {
                let methods = list(at, limit.args.iter().map(|method| Node::text(at, method)));
                parts.extend([("methods", methods), ("other_methods", rules)]);
            }
        }
        parts
    }
}

/// What `entries` amount to. Their errors are reported when they are read in earnest.
fn read_back<'e>(
    entries: impl IntoIterator<Item = &'e Entry>,
    view: fn(&Node) -> Node,
) -> Settings {
    let mut settings = Settings::default();
    for Entry { key, value, .. } in entries {
        for field in FIELDS.iter().filter(|field| field.key == key) {
            field.apply(&mut settings, &view(value), &mut Reader::default());
        }
    }
    settings
}

/// Rules and locations without what has no bearing on who reaches a backend, and how.
fn essence(node: &Node) -> Node {
    let kind = match &node.kind {
        Kind::List(items) => Kind::List(items.iter().map(essence).collect()),
        Kind::Map(entries) => {
            let has = |entries: &[Entry], key: &str| entries.iter().any(|it| it.key == key);
            let only_returns = |rule: &Node| matches!(&rule.kind, Kind::Map(parts) if has(parts, "return") && !has(parts, "if"));
            let rules = entries.iter().filter(|it| it.key == "rules");
            let is_dead_end =
                has(entries, "serve") && rules.flat_map(|it| it.value.items()).all(only_returns);
            let kept = entries.iter().filter_map(|entry| match entry.key.as_str() {
                "reply_headers" | "hide_headers" | "check_origin" => None,
                "rules" if is_dead_end => None,
                "address_rules" if is_dead_end && !has_nested(entries) => None,
                "rules" | "locations" => Some(Entry::new(&entry.key, essence(&entry.value))),
                _ => Some(entry.clone()),
            });
            Kind::Map(kept.collect())
        }
        other => other.clone(),
    };
    Node::new(&node.origin, kind)
}

fn has_nested(location: &[Entry]) -> bool {
    location.iter().any(|it| it.key == "locations" && !it.value.items().is_empty())
}
