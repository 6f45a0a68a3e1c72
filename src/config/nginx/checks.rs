//! `auth_basic`, `auth_request`, `limit_req`, `limit_conn` and `error_page`, as a block's checks.
//!
//! An outside check gets the body only if its location says `proxy_pass_request_body on`.

use super::routes::{all, one};
use super::rules::is_url;
use super::syntax::{Directive, named};
use super::{Lowering, MapEntries, list, mapping, units};
use crate::config::node::Node;
use crate::config::reader::quote;
use crate::config::template::substitute;

/// A block, after those around it from `http` inwards.
#[derive(Clone, Copy)]
pub(super) struct Nest<'n, 'd> {
    pub(super) server: &'d Directive,
    pub(super) levels: &'n [&'d [Directive]],
}

impl<'d> Nest<'_, 'd> {
    pub(super) fn block(self) -> &'d [Directive] {
        self.levels.last().copied().unwrap_or_default()
    }

    /// A `server` takes what `http` says as its own, since the settings have nothing above it.
    fn mentions(self, names: &str) -> bool {
        let own = if self.levels.len() <= 2 { self.levels } else { &[self.block()] };
        own.iter().flat_map(|block| *block).any(|it| super::audit::is_in(names, &it.name))
    }

    /// The location that an inner request for a path or an `@name` most likely comes to.
    fn location_for(self, target: &str) -> Option<&'d Directive> {
        let length = |location: &Directive| match location.args.as_slice() {
            [sign, path] if sign == "=" => (path == target).then_some(usize::MAX),
            [name] if name.starts_with('@') => (name == target).then_some(usize::MAX),
            [.., path] => target.starts_with(path.trim_start_matches('=')).then_some(path.len()),
            [] => None,
        };
        let locations = named(self.server.children(), "location");
        locations.filter_map(|it| Some((length(it)?, it))).max_by_key(|it| it.0).map(|it| it.1)
    }
}

/// The value of a `NAME=VALUE` among the arguments.
fn parameter<'d>(directive: &'d Directive, name: &str) -> Option<&'d str> {
    directive.args.iter().find_map(|it| it.strip_prefix(name)?.strip_prefix('='))
}

impl Lowering<'_> {
    /// Each is given whole wherever a part of it changes, since nginx inherits the parts apart.
    pub(super) fn checks(&mut self, nest: Nest<'_, '_>) -> MapEntries {
        type Lower<'a> = fn(&mut Lowering<'a>, Nest<'_, '_>) -> Option<Node>;
        let kinds: [(&str, &str, Lower<'_>); 7] = [
            ("address_rules", "allow deny", |this, nest| {
                nest.levels.iter().rev().find_map(|block| this.address_rules(block))
            }),
            ("auth_basic", "auth_basic*", Self::auth_basic),
            ("auth_request", "auth_request*", Self::auth_request),
            ("satisfy", "satisfy", |this, nest| {
                one(nest.levels, "satisfy", this.reader)
                    .map(|(it, word)| Node::text(&it.origin, word))
            }),
            ("limit_req", "limit_req limit_req_status limit_req_dry_run", |this, nest| {
                this.zone_limits(
                    nest,
                    ["limit_req", "limit_req_zone", "limit_req_status", "limit_req_dry_run"],
                )
            }),
            ("limit_conn", "limit_conn limit_conn_status limit_conn_dry_run", |this, nest| {
                this.zone_limits(
                    nest,
                    ["limit_conn", "limit_conn_zone", "limit_conn_status", "limit_conn_dry_run"],
                )
            }),
            ("error_pages", "error_page", Self::error_pages),
        ];
        let mentioned = kinds.into_iter().filter(|(_, names, _)| nest.mentions(names));
        mentioned.filter_map(|(key, _, lower)| Some((key, lower(self, nest)?))).collect()
    }

    fn auth_basic(&mut self, nest: Nest<'_, '_>) -> Option<Node> {
        let (directive, realm) = one(nest.levels, "auth_basic", self.reader)?;
        let at = &directive.origin;
        if realm == "off" {
            return Some(Node::text(at, "off"));
        }
        self.require_for_decision(directive, realm)?;
        let Some((file, path)) = one(nest.levels, "auth_basic_user_file", self.reader) else {
            // Each location may yet name its own. The audit finds one that proxies without.
            return None;
        };
        if path.contains('$') {
            self.refuse(file, "needs a fixed path here");
        }
        Some(mapping(
            at,
            [("file", Node::text(&file.origin, self.path(path))), ("realm", Node::text(at, realm))],
        ))
    }

    fn auth_request(&mut self, nest: Nest<'_, '_>) -> Option<Node> {
        let (directive, path) = one(nest.levels, "auth_request", self.reader)?;
        let at = &directive.origin;
        if path == "off" {
            return Some(Node::text(at, "off"));
        }
        let set = all(nest.levels, "auth_request_set").filter_map(|set| {
            let [name, value] = set.args.as_slice() else {
                return self
                    .reader
                    .accept(&set.origin, Err("expected `auth_request_set $NAME VALUE;`"));
            };
            let usable = self.definitions.inputs_after_answer(value);
            usable.map_err(|unusable| self.refuse(set, &unusable.to_string())).ok()?;
            Some((name.as_str(), Node::text(&set.origin, value)))
        });
        let set = mapping(at, set);
        let asked = nest.location_for(path).map_or(&[][..], Directive::children);
        let body = named(asked, "proxy_pass_request_body").any(|it| it.says("on"));
        Some(mapping(
            at,
            [
                ("path", Node::text(at, path)),
                ("set", set),
                ("body", Node::text(at, body.to_string())),
            ],
        ))
    }

    /// `names` are the limit's own, and those of its zone, its status and its dry run.
    fn zone_limits(&mut self, nest: Nest<'_, '_>, names: [&'static str; 4]) -> Option<Node> {
        let [name, zone_name, status, dry_run] = names;
        let first = all(nest.levels, name).next()?;
        if all(nest.levels, dry_run).any(|it| it.says("on")) {
            self.reader.notice(&first.origin, format!("under `{dry_run}` this limits nothing"));
            return Some(list(&first.origin, []));
        }
        let status = one(nest.levels, status, self.reader).map_or("503", |(_, status)| status);
        let limits = all(nest.levels, name).filter_map(|limit| {
            let text = |text: &str| Node::text(&limit.origin, text);
            let (called, mut parts) = self.amount(limit)?;
            let has_name = |it: &&Directive| {
                parameter(it, "zone").and_then(|it| it.split(':').next()) == Some(called)
            };
            let Some(zone) = named(nest.levels.first()?, zone_name).find(has_name) else {
                let why = format!(
                    "there is no `{zone_name}` for {}; it belongs in `http`, or atop this file",
                    quote(called)
                );
                return self.reader.accept(&limit.origin, Err(why));
            };
            let server_name =
                named(nest.server.children(), "server_name").find_map(|it| it.args.first());
            let key = substitute(zone.args.first()?, |it| {
                (it == "server_name").then(|| server_name.map_or("", |it| it))
            });
            self.require_for_decision(zone, &key)?;
            if name == "limit_req" {
                parts.push((
                    "rate",
                    Node::text(&zone.origin, parameter(zone, "rate").unwrap_or("1r/s")),
                ));
            }
            parts.extend([
                ("key", Node::text(&zone.origin, key)),
                ("zone", text(called)),
                ("status", text(status)),
            ]);
            Some(mapping(&limit.origin, parts))
        });
        Some(list(&first.origin, limits))
    }

    /// A limit's zone, and how much it allows.
    fn amount<'d>(&mut self, limit: &'d Directive) -> Option<(&'d str, MapEntries)> {
        let text = |text: &str| Node::text(&limit.origin, text);
        let is_known = |it: &String| {
            it == "nodelay"
                || ["zone=", "burst=", "delay="].iter().any(|known| it.starts_with(known))
        };
        match (limit.name.as_str(), limit.args.as_slice(), parameter(limit, "zone")) {
            ("limit_conn", [zone, most], _) => Some((zone, vec![("most", text(most))])),
            ("limit_req", args, Some(zone)) if args.iter().all(is_known) => {
                let burst = parameter(limit, "burst").unwrap_or("0");
                let has_no_delay = args.iter().any(|it| it == "nodelay");
                let at_once =
                    parameter(limit, "delay").unwrap_or(if has_no_delay { burst } else { "0" });
                Some((zone, vec![("burst", text(burst)), ("at_once", text(at_once))]))
            }
            (name, ..) => self.reader.accept(
                &limit.origin,
                Err(format!("`{name}` has the wrong arguments; is a `;` missing?")),
            ),
        }
    }

    fn error_pages(&mut self, nest: Nest<'_, '_>) -> Option<Node> {
        let first = all(nest.levels, "error_page").next()?;
        let mut pages = Vec::new();
        for directive in all(nest.levels, "error_page") {
            for (status, page) in self.error_page(directive, nest).unwrap_or_default() {
                if pages.iter().all(|(earlier, _)| *earlier != status) {
                    pages.push((status, page));
                }
            }
        }
        Some(mapping(&first.origin, pages))
    }

    /// `None` for one that is left out.
    fn error_page<'d>(
        &mut self,
        directive: &'d Directive,
        nest: Nest<'_, '_>,
    ) -> Option<Vec<(&'d str, Node)>> {
        let at = &directive.origin;
        let (target, rest) = directive.args.split_last()?;
        let (changes, statuses): (Vec<_>, Vec<_>) = rest.iter().partition(|it| it.starts_with('='));
        let numbers: Result<Vec<u64>, _> = statuses.iter().map(|it| units::count(it)).collect();
        let is_for_failures = self.reader.accept(at, numbers)?.iter().any(|&status| status >= 500)
            || all(nest.levels, "proxy_intercept_errors").any(|it| it.says("on"));
        let location = nest.location_for(target).filter(|_| !is_url(target));
        let has = |name| location.is_some_and(|it| named(it.children(), name).next().is_some());
        let reroutes = target.starts_with('@') || !changes.is_empty();
        if target.starts_with('@') && location.is_none() {
            return self.reader.accept(at, Err(format!("there is no location {}", quote(target))));
        } else if has("proxy_pass") && is_for_failures && reroutes {
            self.refuse(directive, "sends a failed request on to another pool; `backup` servers in one pool do that here");
            return None;
        } else if !(is_url(target)
            || target.starts_with('$')
            || has("return")
            || has("rewrite")
            || (has("proxy_pass") && !is_for_failures))
        {
            self.ignore(directive);
            return None;
        } else if is_for_failures {
            self.reader.notice(at, "this page is for the gateway's refusals; a backend's failures are passed on, or told in JSON");
        }
        self.require_for_decision(directive, target)?;
        let status = changes.first().map(|change| match &change[1..] {
            "" => ("status", Node::text(at, "page")),
            status => ("status", Node::text(at, status)),
        });
        let page = mapping(at, [("to", Node::text(at, target))].into_iter().chain(status));
        let refusals = statuses.into_iter().filter(|status| status.as_str() >= "400");
        Some(refusals.map(|status| (status.as_str(), page.clone())).collect())
    }
}
