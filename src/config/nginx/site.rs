//! The `server` blocks that the gateway takes over, their listeners and their certificate.

use std::ptr;

use super::locations::Proxied;
use super::routes::Route;
use super::syntax::{Directive, named};
use super::variables::Definitions;
use super::{Lowering, excerpt, units};
use crate::config::BadAddress;
use crate::config::address::{listen_address, overlap};
use crate::config::node::{Kind, Node};
use crate::config::reader::quote;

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

impl<'a> Lowering<'a> {
    pub(super) fn site(&mut self, http: &'a [Directive], routes: &[Route<'a>]) {
        let Some(first) = routes.first() else {
            if let Some(server) = named(http, "server").next() {
                self.refuse(server, "does not proxy to the pool");
            }
            return;
        };
        let mut servers: Vec<_> = routes.iter().map(|route| route.server).collect();
        servers.dedup_by(|a, b| ptr::eq(*a, *b));
        self.definitions = Definitions::collect(http, &servers);
        for route in routes {
            self.audit(route);
            if route.target.is_none() {
                self.refuse_variable_route(route);
            }
        }
        if !excerpt::lacks_listener(first.server) {
            self.listeners(http, routes);
        }
        self.variables();

        let common_headers = self.common_headers(routes, servers.len() > 1);
        self.servers(http, &Proxied { routes, common_headers });
        if servers
            .iter()
            .all(|it| named(it.children(), "location").all(Directive::is_named_location))
        {
            self.refuse(first.pass, "is in no location that a request can reach");
        }
    }

    pub(super) fn refuse_variable_route(&mut self, route: &Route<'_>) {
        self.refuse(route.pass, "with a variable is routing that the gateway does not do");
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
}

/// A server's addresses, each with its `listen`. Without one, nginx takes port 80, or 8000 if not root.
fn addresses(server: &Directive) -> Vec<(Result<String, BadAddress>, &Directive)> {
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
