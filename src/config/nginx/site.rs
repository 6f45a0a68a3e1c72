//! The `server` blocks that the gateway takes over, each as a site.
//!
//! One that only redirects, or answers a certificate authority, is taken if its port can be had.
//! One that only serves files is left out; if it shares a port with the others, its names get 404.

use std::collections::{BTreeMap, HashSet};
use std::ptr;

use super::checks::Nest;
use super::locations::{Proxied, is_for_challenges};
use super::routes::{ProxyPass, all, one};
use super::syntax::{Directive, named};
use super::{Lowering, MapEntries, audit, excerpt, list, mapping, units};
use crate::config::BadAddress;
use crate::config::address::{listen_address, overlap};
use crate::config::node::Node;
use crate::config::reader::quote;
use crate::config::settings::FIELDS;

/// Parameters of `listen` that only tune the socket.
const SOCKET_OPTIONS: &str =
    "reuseport backlog rcvbuf sndbuf deferred bind ipv6only so_keepalive fastopen multipath";

impl Lowering<'_> {
    /// Those that proxy, those on their ports, and any other that the gateway can do all of.
    pub(super) fn servers<'d>(
        &mut self,
        http: &'d [Directive],
        routes: &[ProxyPass<'d>],
    ) -> Vec<&'d Directive> {
        let proxying = HashSet::<*const Directive>::from_iter(
            routes.iter().map(|it| ptr::from_ref(it.server)),
        );
        let proxies = |server: &Directive| proxying.contains(&ptr::from_ref(server));
        let ours = addresses_of(named(http, "server").filter(|it| proxies(it)));
        let mut taken = Vec::new();
        for server in named(http, "server") {
            let shares =
                || addresses_of([server]).iter().any(|own| ours.iter().any(|it| overlap(it, own)));
            if routes.is_empty() {
                self.refuse(server, "does not proxy to the pool");
            } else if proxies(server) || shares() || only_answers(server) {
                taken.push(server);
            } else {
                self.reader.notice(&server.origin, "this server proxies nothing and is left out");
            }
        }
        taken
    }

    pub(super) fn sites<'d>(
        &mut self,
        http: &'d [Directive],
        servers: &[&'d Directive],
        routes: &[ProxyPass<'d>],
        names_pools: bool,
    ) {
        self.variables();
        let secured =
            servers.iter().flat_map(|it| addresses(it)).filter(|(_, listen)| has(listen, "ssl"));
        let secured = HashSet::<String>::from_iter(secured.filter_map(|(address, _)| address.ok()));
        let mut by_server = BTreeMap::<*const Directive, Vec<ProxyPass<'d>>>::new();
        routes.iter().for_each(|it| by_server.entry(it.server).or_default().push(it.clone()));
        let mut sites = Vec::new();
        for &server in servers {
            let routes = by_server.remove(&ptr::from_ref(server)).unwrap_or_default();
            routes.iter().for_each(|route| self.audit(route));
            let nest = Nest { server, levels: &[http, server.children()] };
            let mut parts = Vec::new();
            if !excerpt::lacks_listener(server) {
                parts.extend(self.listeners(nest, servers.len() > 1).map(|it| ("listen", it)));
            }
            let speaks_tls = addresses_of([server]).iter().any(|it| secured.contains(it));
            if speaks_tls {
                parts.extend(self.certificate(nest));
            }
            if speaks_tls || !routes.is_empty() {
                parts.extend(self.verify_client(nest).map(|it| ("verify_client", it)));
            }
            parts.extend(self.real_ip(nest, &routes));
            parts.extend(self.site(nest, &routes, names_pools));
            sites.push((server, parts));
        }
        if let [(server, parts)] = &mut sites[..] {
            named(server.children(), "server_name").for_each(|it| self.ignore(it));
            for (key, value) in parts.drain(..) {
                let field = FIELDS.iter().find(|field| field.name == key);
                field.into_iter().for_each(|field| self.set_node(field.key, value.clone()));
            }
        } else if let Some(first) = servers.first() {
            let site = |(server, parts): (&Directive, MapEntries)| {
                let names = named(server.children(), "server_name");
                let names =
                    names.flat_map(|it| it.args.iter().map(|name| Node::text(&it.origin, name)));
                mapping(
                    &server.origin,
                    [("names", list(&server.origin, names))].into_iter().chain(parts),
                )
            };
            self.set_node("sites", list(&first.origin, sites.into_iter().map(site)));
        }
    }

    fn site<'d>(
        &mut self,
        nest: Nest<'_, 'd>,
        routes: &[ProxyPass<'d>],
        names_pools: bool,
    ) -> MapEntries {
        let (at, locations) = (&nest.server.origin, || named(nest.block(), "location"));
        if let Some(route) =
            routes.first().filter(|_| locations().all(Directive::is_named_location))
        {
            self.refuse(route.pass, "is in no location that a request can reach");
        }
        let (common_headers, set_headers) = self.common_headers(routes);
        let proxied = Proxied { routes, common_headers, names_pools };
        let nothing =
            mapping(at, [("match", Node::text(at, "/")), ("serve", Node::text(at, "false"))]);
        let locations =
            if locations().next().is_some() { self.locations(at, nest, &proxied) } else { nothing };
        let parts = [
            ("rules", Some(list(at, self.rules(nest.levels))).filter(|it| !it.items().is_empty())),
            ("set_headers", set_headers),
            ("reply_headers", nest.levels.iter().rev().find_map(|block| self.reply_headers(block))),
            ("locations", Some(locations)),
        ];
        let parts = parts.into_iter().filter_map(|(key, node)| Some((key, node?)));
        parts.chain(self.checks(nest)).collect()
    }

    fn listeners(&mut self, nest: Nest<'_, '_>, is_one_of_several: bool) -> Option<Node> {
        let mut items = Vec::new();
        for (address, listen) in addresses(nest.server) {
            let Some(mut address) = self.reader.accept(&listen.origin, address) else { continue };
            if !self.is_served(listen) {
                continue;
            }
            if has(listen, "ssl") {
                address += " tls";
            } else if has(listen, "http2")
                || all(nest.levels, "http2").any(|it| it.says("on")) && !speaks_tls(nest.server)
            {
                self.set("server.h2c", &listen.origin, "true");
            }
            if is_one_of_several && (has(listen, "default_server") || has(listen, "default")) {
                address += " default";
            }
            items.push(Node::text(&listen.origin, address));
        }
        if items.is_empty() {
            self.refuse(nest.server, "has no usable `listen`");
        }
        Some(list(&items.first()?.origin.clone(), items))
    }

    fn is_served(&mut self, listen: &Directive) -> bool {
        for parameter in listen.args.iter().skip(1).filter(|_| listen.name == "listen") {
            match parameter.split('=').next().unwrap_or_default() {
                "ssl" | "http2" | "default_server" | "default" => {}
                "quic" => {
                    self.reader.notice(&listen.origin, "HTTP/3 is not served");
                    return false;
                }
                option if audit::is_in(SOCKET_OPTIONS, option) => {
                    self.reader.notice(&listen.origin, format!("`{option}` is ignored"));
                }
                _ => self.refuse(listen, &format!("with {} is not supported", quote(parameter))),
            }
        }
        true
    }

    fn certificate(&mut self, nest: Nest<'_, '_>) -> MapEntries {
        let pair = [("ssl_certificate", "tls_cert"), ("ssl_certificate_key", "tls_key")];
        let mut parts = Vec::from_iter(
            pair.into_iter().filter_map(|(name, key)| Some((key, self.file(nest, name)?))),
        );
        let rejection = all(nest.levels, "ssl_reject_handshake").find(|it| it.says("on"));
        parts.extend(rejection.map(|it| ("tls_reject", Node::text(&it.origin, "true"))));
        parts
    }

    /// The path that the first such directive in force names.
    fn file(&mut self, nest: Nest<'_, '_>, name: &'static str) -> Option<Node> {
        let mut directives = all(nest.levels, name);
        let directive = directives.next()?;
        directives.for_each(|further| self.ignore(further));
        let written = directive.argument(self.reader)?;
        if written.contains('$') {
            self.refuse(directive, "needs a fixed path here");
        }
        Some(Node::text(&directive.origin, self.path(written)))
    }

    fn verify_client(&mut self, nest: Nest<'_, '_>) -> Option<Node> {
        let (directive, mode) =
            one(nest.levels, "ssl_verify_client", self.reader).filter(|it| !it.0.says("off"))?;
        let at = &directive.origin;
        if !directive.says("on") && !directive.says("optional") {
            self.refuse(directive, &format!("with {} is not supported", quote(mode)));
        }
        let ca = self
            .file(nest, "ssl_client_certificate")
            .or_else(|| self.file(nest, "ssl_trusted_certificate"));
        let ca = self
            .reader
            .accept(at, ca.ok_or("`ssl_verify_client` needs `ssl_client_certificate`"))?;
        let depth = one(nest.levels, "ssl_verify_depth", self.reader)
            .map(|(it, depth)| Node::text(&it.origin, depth));
        let parts = [
            ("ca", Some(ca)),
            ("optional", Some(Node::text(at, directive.says("optional").to_string()))),
            ("crl", self.file(nest, "ssl_crl")),
            ("depth", depth),
        ];
        Some(mapping(at, parts.into_iter().filter_map(|(key, node)| Some((key, node?)))))
    }

    /// A site has one way to tell a client's address, so its locations must agree.
    fn real_ip<'d>(&mut self, nest: Nest<'_, 'd>, routes: &[ProxyPass<'d>]) -> MapEntries {
        const NAMES: [&str; 3] = ["set_real_ip_from", "real_ip_header", "real_ip_recursive"];
        let words = |route: &ProxyPass<'d>| {
            NAMES.map(|name| Vec::from_iter(route.all(name).map(|it| it.args.clone())))
        };
        self.agreed(routes, "`set_real_ip_from` or its header", |_, route| words(route));
        let levels = routes.first().map_or(nest.levels, |route| &route.levels);
        let Some(first) = all(levels, NAMES[0]).next() else { return Vec::new() };
        let proxies = all(levels, NAMES[0])
            .filter_map(|it| Some(Node::text(&it.origin, it.argument(self.reader)?)));
        let proxies = list(&first.origin, proxies);
        let (directive, header) =
            one(levels, NAMES[1], self.reader).unwrap_or((first, "X-Real-IP"));
        if header == "proxy_protocol" {
            self.refuse(directive, "with `proxy_protocol` is not supported");
        }
        let is_recursive = all(levels, NAMES[2]).any(|it| it.says("on"));
        vec![
            ("trusted_proxies", proxies),
            ("address_header", Node::text(&directive.origin, header)),
            ("address_recursive", Node::text(&first.origin, is_recursive.to_string())),
        ]
    }
}

fn has(listen: &Directive, parameter: &str) -> bool {
    listen.name == "listen" && listen.args.iter().skip(1).any(|it| it == parameter)
}

fn speaks_tls(server: &Directive) -> bool {
    server.children().iter().any(|it| has(it, "ssl"))
}

/// Whether it gives redirects, fixed replies or challenges, and nothing that the gateway does not.
fn only_answers(server: &Directive) -> bool {
    let (mut blocks, mut answers) = (vec![server], false);
    let always_returns = named(server.children(), "return").next().is_some();
    while let Some(block) = blocks.pop() {
        for directive in block.children() {
            match directive.name.as_str() {
                "location" if is_for_challenges(directive) => answers = true,
                "return" | "rewrite" => answers = true,
                "root" | "alias" if !always_returns && block.name == "location" => return false,
                name if audit::is_in(audit::ROUTING, name) && !always_returns => return false,
                _ => blocks.push(directive),
            }
        }
    }
    answers
}

pub(super) fn addresses_of<'d>(
    servers: impl IntoIterator<Item = &'d Directive>,
) -> HashSet<String> {
    servers.into_iter().flat_map(addresses).filter_map(|(address, _)| address.ok()).collect()
}

/// A server's addresses, each with its `listen`. Without one, nginx takes port 80, or 8000 if not root.
pub(super) fn addresses(server: &Directive) -> Vec<(Result<String, BadAddress>, &Directive)> {
    let spell = |written: &str| match units::count(written) {
        Ok(port) => listen_address(&format!("*:{port}")),
        Err(_) => listen_address(&units::with_port(written, 80)),
    };
    let listens = named(server.children(), "listen");
    let addresses: Vec<_> =
        listens.map(|l| (spell(l.args.first().map_or("?", String::as_str)), l)).collect();
    if !addresses.is_empty() {
        return addresses;
    }
    vec![(spell(if rustix::process::geteuid().is_root() { "80" } else { "8000" }), server)]
}
