//! A `server`'s locations.

use std::collections::HashSet;
use std::ptr;

use super::audit::is_in;
use super::checks::Nest;
use super::headers::{self, RequestHeaders};
use super::routes::{ProxyPass, all};
use super::syntax::{Directive, named};
use super::{Lowering, MapEntries, list, mapping};
use crate::config::CHALLENGES;
use crate::config::node::Node;
use crate::config::reader::Origin;

const ORIGINAL: &str = "$request_uri";

/// What every location needs to know of its server.
pub(super) struct Proxied<'r, 'd> {
    pub(super) routes: &'r [ProxyPass<'d>],
    pub(super) common_headers: RequestHeaders<'d>,
    /// The file has several pools, or chooses one by a variable.
    pub(super) names_pools: bool,
}

/// Whether its pattern is for the folder in which a certificate authority looks.
pub(super) fn is_for_challenges(location: &Directive) -> bool {
    let pattern = location.args.last().map_or("", String::as_str).replace('\\', "");
    let path = pattern.trim_start_matches('^').trim_end_matches('/');
    path == "/.well-known" || path.starts_with(CHALLENGES.trim_end_matches('/'))
}

/// Whether a request can come to a location under another path than the client's.
fn changes_paths(block: &[Directive]) -> bool {
    block.iter().any(|it| {
        let is_redirect = it.args.last().is_some_and(|it| is_in("redirect permanent", it));
        is_in("rewrite auth_request error_page", &it.name) && !is_redirect
            || it.name == "set" && it.args.first().is_some_and(|name| name == "$args")
            || it.name != "server" && changes_paths(it.children())
    })
}

impl Lowering<'_> {
    pub(super) fn locations<'d>(
        &mut self,
        at: &Origin,
        nest: Nest<'_, 'd>,
        proxied: &Proxied<'_, 'd>,
    ) -> Node {
        let (mut items, mut seen) = (Vec::new(), HashSet::new());
        for location in named(nest.block(), "location") {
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
            let levels = &[nest.levels, &[location.children()]].concat();
            items.push(self.location(location, Nest { levels, ..nest }, proxied));
        }
        list(at, items)
    }

    fn location<'d>(
        &mut self,
        location: &'d Directive,
        nest: Nest<'_, 'd>,
        proxied: &Proxied<'_, 'd>,
    ) -> Node {
        let (at, block) = (&location.origin, location.children());
        let mut parts = vec![("match", Node::text(at, location.args.join(" ")))];
        let mut rules = self.rules(nest.levels);
        let is_here = |route: &&ProxyPass<'_>| block.iter().any(|d| ptr::eq(d, route.pass));
        match proxied.routes.iter().find(is_here) {
            Some(route) => {
                let sends_original = route.pass.args.iter().any(|url| url.ends_with(ORIGINAL));
                // After a variable, nginx puts a URI in the place of the whole path.
                if route.uri.contains('$') || (route.target.is_none() && !route.uri.is_empty()) {
                    rules.extend(self.whole_path(route, route.uri));
                } else if sends_original && nest.levels.iter().any(|it| changes_paths(it)) {
                    rules.extend(self.whole_path(route, ORIGINAL));
                } else if !route.uri.is_empty() {
                    parts.push(("to", Node::text(at, route.uri)));
                }
                parts.extend(
                    proxied
                        .names_pools
                        .then(|| ("pool", Node::text(&route.pass.origin, route.host))),
                );
                parts.extend(self.proxy_parts(route, proxied));
            }
            None => parts.push(self.unproxied(location, nest)),
        }
        parts.extend(
            named(block, "internal").next().map(|it| ("internal", Node::text(&it.origin, "true"))),
        );
        parts.push(("rules", list(at, rules)));
        parts.extend(self.limit_except(nest));
        parts.extend(self.checks(nest));
        parts.extend(self.reply_headers(block).map(|headers| ("reply_headers", headers)));
        parts.push(("locations", self.locations(at, nest, proxied)));
        mapping(at, parts)
    }

    fn unproxied(&mut self, location: &Directive, nest: Nest<'_, '_>) -> (&'static str, Node) {
        let (at, block) = (&location.origin, location.children());
        let files = named(block, "alias").chain(all(nest.levels, "root")).next();
        if let Some(files) = files.filter(|_| is_for_challenges(location))
            && let Some(folder) = self.challenge_folder(location, files)
        {
            self.ignored.remove(&(files.origin.clone(), files.name.clone()));
            return ("challenges", Node::text(&files.origin, folder));
        }
        self.audit_unproxied(block);
        let is_hidden = named(block, "location").any(|inner| inner.args == location.args);
        let answers =
            block.iter().any(|d| matches!(d.name.as_str(), "return" | "rewrite" | "deny"));
        if !answers && !is_hidden {
            let what = if files.is_some() {
                "serves files, which the gateway does not"
            } else {
                "proxies nothing"
            };
            let but = if named(block, "location").next().is_some() {
                " outside the locations in it"
            } else {
                ""
            };
            self.reader.notice(at, format!("this location {what}, so it gives 404{but}"));
        }
        ("serve", Node::text(at, "false"))
    }

    /// `files` is a `root` or an `alias`.
    fn challenge_folder(&mut self, location: &Directive, files: &Directive) -> Option<String> {
        let written = files.argument(self.reader).filter(|it| !it.contains('$'))?;
        let rest = match files.name.as_str() {
            "alias" => CHALLENGES.strip_prefix(location.args.last()?.as_str())?,
            _ => CHALLENGES,
        };
        Some(self.path(&format!("{}/{}", written.trim_end_matches('/'), rest.trim_matches('/'))))
    }

    fn whole_path(&mut self, route: &ProxyPass<'_>, uri: &str) -> Option<Node> {
        let at = &route.pass.origin;
        let text = |text: &str| Node::text(at, text);
        let start = uri.strip_suffix(ORIGINAL).filter(|it| !it.contains('?'));
        let uri = start.map_or(uri.into(), |start| format!("{start}$sent_path?$sent_args"));
        let (path, query) = match (uri.strip_suffix("$is_args$args"), uri.split_once('?')) {
            (Some(path), _) => (path, None),
            (None, Some((path, query))) => (path, Some(query)),
            (None, None) => {
                self.reader.notice(at, "the query string is forwarded too");
                (&*uri, None)
            }
        };
        if ["?", "$is_args", ORIGINAL].iter().any(|it| path.contains(it)) {
            self.refuse(
                route.pass,
                "has a path and a query string that the gateway cannot tell apart",
            );
            return None;
        }
        self.require_for_decision(route.pass, &uri)?;
        // A rewrite's own match would replace the groups that `path` refers to.
        let set = |name, value| mapping(at, [("set", text(name)), ("to", text(value))]);
        let rewrite = [("rewrite", "^"), ("to", "$proxy_path"), ("then", "break")];
        let rewrite = mapping(at, rewrite.map(|(key, value)| (key, text(value))));
        let query =
            query.filter(|it| !["$args", "$query_string"].contains(it)).map(|it| set("args", it));
        let rules = [set("proxy_path", path)].into_iter().chain(query).chain([rewrite]);
        Some(mapping(at, [("rules", list(at, rules))]))
    }

    /// What nginx works out for a `proxy_pass` from all the blocks around it.
    fn proxy_parts<'d>(&mut self, route: &ProxyPass<'d>, proxied: &Proxied<'_, 'd>) -> MapEntries {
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

    fn limit_except(&mut self, nest: Nest<'_, '_>) -> MapEntries {
        let mut parts = Vec::new();
        for (index, limit) in named(nest.block(), "limit_except").enumerate() {
            let at = &limit.origin;
            let checks =
                self.checks(Nest { levels: &[nest.levels, &[limit.children()]].concat(), ..nest });
            if index > 0 || limit.args.is_empty() {
                self.reader.error(at, "expected one `limit_except METHOD... { ... }`");
            } else if !checks.is_empty() {
                let methods = list(at, limit.args.iter().map(|method| Node::text(at, method)));
                parts.extend([("methods", methods), ("other_methods", mapping(at, checks))]);
            }
        }
        parts
    }
}
