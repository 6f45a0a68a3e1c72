//! The `server` blocks that the gateway takes over: listeners, certificate, paths and headers.

use std::collections::{BTreeMap, HashSet};
use std::ptr;

use super::routes::Route;
use super::syntax::{Directive, named};
use super::{Lowering, units};
use crate::config::Locations;
use crate::config::address::{listen_address, overlap};
use crate::config::node::{Entry, Kind, Node};
use crate::config::reader::quote;
use crate::config::template::is_framing_header;
use crate::config::value::Value;

/// Headers that only describe the client, and so do no harm on a path that did not set them.
const DESCRIPTIVE_HEADERS: [&str; 5] =
    ["host", "x-forwarded-", "x-real-ip", "x-request-id", "forwarded"];

/// Parameters of `listen` that only tune the socket.
const SOCKET_OPTIONS: [&str; 12] = [
    "default_server",
    "default",
    "reuseport",
    "backlog",
    "rcvbuf",
    "sndbuf",
    "deferred",
    "bind",
    "ipv6only",
    "so_keepalive",
    "fastopen",
    "multipath",
];

impl Lowering<'_> {
    pub(super) fn site(&mut self, http: &[Directive], routes: &[Route<'_>]) {
        let Some(first) = routes.first() else {
            if let Some(server) = named(http, "server").next() {
                self.refuse(server, "does not proxy to the pool");
            }
            return;
        };
        for route in routes {
            route.levels.iter().for_each(|level| self.audit(level));
            if route.target.is_none() || route.uri.contains('$') {
                self.refuse(route.pass, "with a variable is routing that the gateway does not do");
            }
        }
        self.listeners(http, routes);
        self.headers(routes);

        let paths = self.agreed(routes, "the set of locations", |this, route| {
            let node = this.locations(route.server, routes);
            let paths = Locations::read(&node, this.reader);
            this.set_node("server.locations", node);
            paths
        });
        if paths.flatten() == Some(Locations::default()) {
            self.refuse(first.pass, "is in no location that a request can reach");
        }
    }

    fn listeners(&mut self, http: &[Directive], routes: &[Route<'_>]) {
        let is_ours = |server| routes.iter().any(|route| ptr::eq(route.server, server));
        let (ours, others): (Vec<_>, Vec<_>) = named(http, "server").partition(|&s| is_ours(s));
        let mut listeners: Vec<(String, bool, &Directive)> = Vec::new();
        for (address, listen) in ours.iter().flat_map(|server| addresses(server)) {
            let Some(address) = self.reader.accept(&listen.origin, address) else { continue };
            let Some(tls) = self.listen_parameters(listen) else { continue };
            match listeners.iter_mut().find(|(known, ..)| *known == address) {
                Some((_, known_tls, _)) => *known_tls |= tls,
                None => listeners.push((address, tls, listen)),
            }
        }
        for server in others {
            let is_shared =
                |address: &String| listeners.iter().any(|(ours, ..)| overlap(ours, address));
            if addresses(server).iter().any(|(address, _)| address.as_ref().is_ok_and(is_shared)) {
                self.refuse(server, "shares the gateway's port, which does not route by host name");
            } else {
                self.reader.notice(&server.origin, "this server proxies nothing and is left out");
            }
        }

        let speaks_tls = |route: &&Route<'_>| {
            named(route.server.children(), "listen").any(|l| l.args.iter().any(|a| a == "ssl"))
        };
        self.certificate(routes.iter().filter(speaks_tls));
        let is_h2c = |route: &&Route<'_>| route.all("http2").any(|http2| http2.says("on"));
        if let Some(route) = routes.iter().filter(|route| !speaks_tls(route)).find(is_h2c) {
            self.set("server.h2c", &route.server.origin, "true");
        }
        let items = listeners.iter().map(|(address, tls, listen)| {
            Node::text(&listen.origin, format!("{address}{}", if *tls { " tls" } else { "" }))
        });
        match listeners.first() {
            Some((.., first)) => {
                self.set_node(
                    "server.listen",
                    Node::new(&first.origin, Kind::List(items.collect())),
                );
            }
            None => ours.iter().for_each(|server| self.refuse(server, "has no usable `listen`")),
        }
    }

    /// Whether the listener speaks TLS, unless it is left out.
    fn listen_parameters(&mut self, listen: &Directive) -> Option<bool> {
        let parameters =
            listen.args.get(1..).filter(|_| listen.name == "listen").unwrap_or_default();
        let tls = parameters.iter().any(|parameter| parameter == "ssl");
        for parameter in parameters {
            match parameter.split('=').next().unwrap_or_default() {
                "http2" if !tls => self.set("server.h2c", &listen.origin, "true"),
                "ssl" | "http2" => {}
                "quic" => {
                    self.reader.notice(&listen.origin, "HTTP/3 is not served");
                    return None;
                }
                option if SOCKET_OPTIONS.contains(&option) => {
                    self.reader.notice(&listen.origin, format!("`{option}` is ignored"));
                }
                _ => self.refuse(listen, &format!("with {} is not supported", quote(parameter))),
            }
        }
        Some(tls)
    }

    fn certificate<'r, 'd: 'r>(&mut self, routes: impl Iterator<Item = &'r Route<'d>> + Clone) {
        for (name, key) in [("ssl_certificate", "tls_cert"), ("ssl_certificate_key", "tls_key")] {
            self.agreed(routes.clone(), "the certificate", |this, route| {
                let mut directives = route.all(name);
                let directive = directives.next()?;
                directives.for_each(|further| this.ignore(further));
                let written = directive.argument(this.reader)?;
                let path = this.path(written);
                if written.contains('$') {
                    this.refuse(directive, "needs a fixed path here");
                }
                this.set(&format!("server.{key}"), &directive.origin, &path);
                Some(path)
            });
        }
    }

    fn headers(&mut self, routes: &[Route<'_>]) {
        let mut headers: BTreeMap<String, (&str, &Directive)> = BTreeMap::new();
        for directive in routes.iter().flat_map(|route| route.all("proxy_set_header")) {
            let [name, value] = directive.args.as_slice() else {
                self.reader.error(&directive.origin, "expected `proxy_set_header NAME VALUE;`");
                continue;
            };
            let name = name.to_ascii_lowercase();
            if is_framing_header(&name) {
                self.reader.notice(&directive.origin, format!("the gateway sets `{name}` itself"));
                continue;
            }
            // These pass anyway. Copied, they would also hand `client_keys` to the backends.
            let copies =
                [("authorization", "$http_authorization"), ("x-api-key", "$http_x_api_key")];
            if copies.contains(&(&name, value)) {
                continue;
            }
            let (known, first) = headers.entry(name).or_insert((value, directive));
            if known != value {
                self.refuse(directive, &format!("differs from the one at {}", first.origin));
            }
        }
        let mut entries = Vec::new();
        for (name, (value, directive)) in headers {
            let sets_it = |d: &Directive| matches!(&d.args[..], [n, v] if n.eq_ignore_ascii_case(&name) && v == value);
            let is_everywhere =
                routes.iter().all(|route| route.all("proxy_set_header").any(sets_it));
            let is_descriptive = DESCRIPTIVE_HEADERS.iter().any(|known| name.starts_with(known));
            if !is_everywhere && is_descriptive {
                self.reader.notice(&directive.origin, format!("`{name}` is set on every path"));
            } else if !is_everywhere {
                self.refuse(directive, "is for some locations, but the gateway sets it for all");
            }
            // As a backend's key it reaches probes too.
            let key = value.strip_prefix("Bearer ").filter(|key| !key.contains('$'));
            match key.filter(|_| name == "authorization") {
                Some(key) => self.backend_key = Some(Node::text(&directive.origin, key)),
                None => entries.push(Entry::new(&name, Node::text(&directive.origin, value))),
            }
        }
        if let Some(origin) = entries.first().map(|entry| entry.origin.clone()) {
            self.set_node("server.set_headers", Node::new(&origin, Kind::Map(entries)));
        }
    }

    fn locations(&mut self, block: &Directive, routes: &[Route<'_>]) -> Node {
        let (mut items, mut seen) = (Vec::new(), HashSet::new());
        for location in named(block.children(), "location") {
            let (origin, pattern) = (&location.origin, location.args.join(" "));
            if pattern.starts_with('@') {
                continue;
            }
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
            let mut fields = vec![Entry::new("match", Node::text(origin, pattern))];
            let is_here =
                |route: &&Route<'_>| location.children().iter().any(|d| ptr::eq(d, route.pass));
            match routes.iter().find(is_here) {
                Some(route) if route.uri.is_empty() => {}
                Some(route) => fields.push(Entry::new("to", Node::text(origin, route.uri))),
                None => {
                    self.audit_unproxied(location.children());
                    self.reader.notice(origin, "this location proxies nothing, so it gives 404");
                    fields.push(Entry::new("serve", Node::text(origin, "false")));
                }
            }
            fields.push(Entry::new("locations", self.locations(location, routes)));
            items.push(Node::new(origin, Kind::Map(fields)));
        }
        Node::new(&block.origin, Kind::List(items))
    }
}

/// A server's addresses, each with its `listen`. Without one, nginx takes port 80, or 8000 if not root.
fn addresses(server: &Directive) -> Vec<(Result<String, String>, &Directive)> {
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
