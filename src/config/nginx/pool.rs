//! Which pools a file has, and each as backends and settings.

use std::collections::HashMap;

use super::routes::{ProxyPass, split};
use super::syntax::{Directive, named};
use super::{Lowering, units};
use crate::config::Template;
use crate::config::node::{Entry, Node, NodeKind};
use crate::config::reader::{Origin, Reader, not_a_choice, quote};

pub(super) struct NginxPool<'a> {
    pub(super) name: String,
    pub(super) origin: &'a Origin,
    /// `None` for an address that a `proxy_pass` names directly.
    pub(super) block: Option<&'a [Directive]>,
}

impl NginxPool<'_> {
    pub(super) fn is_called(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name)
    }

    /// The name under which nginx is told to reach the gateway.
    pub(super) fn gateway_name(&self) -> String {
        if self.block.is_some() { format!("{}_dio", self.name) } else { "dio".into() }
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum NoPool {
    #[error("found no `upstream`, and no `proxy_pass` to a fixed address")]
    None,
    #[error(
        "there are several pools, and no `server` to say which gets what: {0}. Choose one with --upstream NAME"
    )]
    Several(String),
    #[error("--upstream {0}")]
    Unknown(String),
}

/// Of a pool's `server`.
#[derive(Debug, thiserror::Error)]
enum BadParameter {
    #[error(transparent)]
    Unit(#[from] units::BadUnit),
    #[error("`fail_timeout` is in whole seconds")]
    Fraction,
    #[error("the gateway does not look up SRV records")]
    Service,
    #[error("{} is not a parameter; is a `;` missing?", quote(.0))]
    Unknown(String),
}

pub(super) fn collect<'a>(
    http: &'a [Directive],
    routes: &[ProxyPass<'a>],
    reader: &mut Reader,
) -> Vec<NginxPool<'a>> {
    let mut pools: Vec<NginxPool<'a>> = Vec::new();
    for upstream in named(http, "upstream") {
        let origin = &upstream.origin;
        match (upstream.args.as_slice(), upstream.block.as_deref()) {
            ([name], _) if pools.iter().any(|pool| pool.is_called(name)) => {
                reader.error(origin, format!("a second upstream {}", quote(name)));
            }
            ([name], block @ Some(_)) => {
                pools.push(NginxPool { name: name.clone(), origin, block })
            }
            _ => reader.error(origin, "expected `upstream NAME { ... }`"),
        }
    }
    for route in routes {
        let (Some(name), origin) = (&route.target, &route.pass.origin) else { continue };
        let host = name.rsplit_once(':').map_or("", |(host, _)| host);
        if pools.iter().any(|pool| pool.block.is_some() && pool.is_called(host)) {
            reader.error(origin, "an upstream's name cannot have a port");
        } else if !pools.iter().any(|pool| pool.is_called(name)) {
            pools.push(NginxPool { name: name.clone(), origin, block: None });
        }
    }
    pools
}

pub(super) fn choose<'a>(
    mut pools: Vec<NginxPool<'a>>,
    wanted: Option<&str>,
) -> Result<NginxPool<'a>, NoPool> {
    let owned = Vec::from_iter(pools.iter().map(|pool| pool.name.clone()));
    let names = Vec::from_iter(owned.iter().map(String::as_str));
    pools.retain(|pool| wanted.is_none_or(|name| pool.is_called(name)));
    match (pools.pop(), wanted) {
        (Some(pool), _) if pools.is_empty() => Ok(pool),
        (Some(_), _) => Err(NoPool::Several(names.join(", "))),
        (None, Some(name)) if !names.is_empty() => Err(NoPool::Unknown(not_a_choice(name, &names))),
        (None, _) => Err(NoPool::None),
    }
}

impl Lowering<'_> {
    /// The route once for each pool that it may lead to.
    pub(super) fn choices<'d>(
        &mut self,
        route: &ProxyPass<'d>,
        http: &[Directive],
    ) -> Vec<ProxyPass<'d>> {
        if route.target.is_some() || self.require_for_decision(route.pass, route.host).is_none() {
            return Vec::from_iter(route.target.is_some().then(|| route.clone()));
        }
        let (mut values, is_open) = self.definitions.values_of(route.host);
        if is_open {
            // A name from the request can only be an upstream's, and never any address.
            let start = route.host.split('$').next().unwrap_or_default().to_ascii_lowercase();
            let names = named(http, "upstream")
                .filter_map(|it| it.args.first())
                .filter(|_| !route.host.contains(':'));
            values.extend(
                names.filter(|name| name.to_ascii_lowercase().starts_with(&start)).cloned(),
            );
        }
        values.retain(|value| !value.is_empty());
        if values.is_empty() {
            self.refuse(
                route.pass,
                "takes its address from the request; name the choices with `upstream` or `map`",
            );
        }
        let choice = |value: String| {
            let scheme = if value.contains("://") {
                ""
            } else if route.tls {
                "https://"
            } else {
                "http://"
            };
            let url = format!("{scheme}{value}");
            let Ok((tls, host, "")) = split(&url, |_| false) else {
                self.refuse(
                    route.pass,
                    "has a variable with more in it than a pool's name or an address",
                );
                return None;
            };
            Some(ProxyPass { tls, target: Some(host.into()), ..route.clone() })
        };
        values.into_iter().filter_map(choice).collect()
    }

    /// One that `is_named` may turn out to be a plain one.
    pub(super) fn pool(&mut self, pool: &NginxPool<'_>, routes: &[ProxyPass<'_>], is_named: bool) {
        self.limits(routes);
        let (tls, mut shared) = self.backend_tls(pool, routes);
        shared.extend(self.backend_key.take());
        let mut backends = Vec::new();
        let mut method = None;
        if pool.block.is_none() {
            let address = units::with_port(&pool.name, if tls { 443 } else { 80 });
            backends.push((address, pool.origin, Vec::new()));
        }
        for directive in pool.block.unwrap_or_default() {
            match directive.name.as_str() {
                "server" => backends.extend(self.server(directive)),
                "least_conn" | "least_time" | "random" | "hash" | "ip_hash" | "sticky" => {
                    method = Some(directive);
                }
                name if name.starts_with("keepalive") || name.starts_with("resolver") => {
                    self.ignore(directive);
                }
                "zone" => self.ignore(directive),
                "queue" => self.queue(directive),
                _ => self.refuse(directive, "is not something that the gateway does for a pool"),
            }
        }
        let is_backup = |fields: &[Entry]| fields.iter().any(|field| field.key == "backup");
        if backends.iter().all(|(.., fields)| is_backup(fields)) && !self.reader.failed() {
            self.reader.error(pool.origin, "this upstream has no `server` that is not a backup");
        }
        self.method(pool, method, is_named);

        let mut repeats = HashMap::<String, usize>::new();
        let backends = backends.into_iter().map(|(address, origin, mut fields)| {
            let url = format!("{}://{address}", if tls { "https" } else { "http" });
            let repeat = *repeats.entry(url.clone()).and_modify(|it| *it += 1).or_default();
            fields.push(Entry::new(
                "id",
                Node::text(origin, self.backend_id(&address, (url.clone(), repeat))),
            ));
            fields.push(Entry::new("url", Node::text(origin, url)));
            fields.extend_from_slice(&shared);
            Node::new(origin, NodeKind::Map(fields))
        });
        let backends = Node::new(pool.origin, NodeKind::List(backends.collect()));
        self.set_node("backends", backends);
    }

    fn server<'d>(&mut self, server: &'d Directive) -> Option<(String, &'d Origin, Vec<Entry>)> {
        let origin = &server.origin;
        let parts = match server.args.split_first() {
            Some((address, _)) if address.contains('$') => {
                Err("an address cannot hold a variable; is this a template for envsubst?")
            }
            Some((address, _)) if address.contains('/') && !address.starts_with("unix:") => {
                Err("a `server` is HOST[:PORT] or unix:PATH, with no scheme and no path")
            }
            parts => parts.ok_or("`server` needs an address"),
        };
        let (address, parameters) = self.reader.accept(origin, parts)?;
        let mut fields = Vec::new();
        for parameter in parameters {
            let field = match parameter.split_once('=').unwrap_or((parameter, "")) {
                (key @ ("weight" | "max_conns" | "max_fails"), count) => {
                    units::count(count).map(|count| (key, count.to_string())).map_err(Into::into)
                }
                (key @ "fail_timeout", time) if !time.ends_with("ms") => units::time(time)
                    .map(|time| (key, time.as_secs().to_string()))
                    .map_err(Into::into),
                ("fail_timeout", _) => Err(BadParameter::Fraction),
                (key @ ("backup" | "down"), "") => Ok((key, "true".into())),
                // No session is bound to it here, so nothing is left for it to take.
                ("drain", "") => Ok(("down", "true".into())),
                // Names are always followed.
                ("resolve", "") => continue,
                (key @ ("slow_start" | "route"), _) => {
                    self.reader.notice(origin, format!("`{key}` is ignored"));
                    continue;
                }
                ("service", _) => Err(BadParameter::Service),
                _ => Err(BadParameter::Unknown(parameter.into())),
            };
            let field = self.reader.accept(origin, field);
            fields.extend(field.map(|(key, value)| Entry::new(key, Node::text(origin, value))));
        }
        Some((units::with_port(address, 80), origin, fields))
    }

    /// Whether the backends speak TLS, and the fields that go with it.
    fn backend_tls(
        &mut self,
        pool: &NginxPool<'_>,
        routes: &[ProxyPass<'_>],
    ) -> (bool, Vec<Entry>) {
        let read = |this: &mut Self, route: &ProxyPass<'_>| {
            if !route.tls {
                return None;
            }
            let verify = route.is_on("proxy_ssl_verify", this.reader);
            let mut fields = vec![("tls_verify", verify.to_string())];
            // Where it is not checked, a name that one location sends does the others no harm.
            let naming =
                routes.iter().find(|it| !verify && it.all("proxy_ssl_name").next().is_some());
            let name = naming.unwrap_or(route).one("proxy_ssl_name", this.reader);
            match name.filter(|(_, name)| *name != "$proxy_host") {
                Some((_, name)) if !name.contains('$') => fields.push(("tls_name", name.into())),
                Some((directive, _)) => this.refuse(directive, "needs a fixed name here"),
                None if verify && pool.block.is_some() => {
                    fields.push(("tls_name", pool.name.clone()))
                }
                None => {}
            }
            let authorities = route.one("proxy_ssl_trusted_certificate", this.reader);
            fields.extend(
                authorities.filter(|_| verify).map(|(_, path)| ("tls_ca", this.path(path))),
            );
            for directive in route.all("proxy_ssl_certificate").chain(route.all("proxy_ssl_crl")) {
                this.refuse(directive, "has no equal in the gateway");
            }
            if !verify {
                let message = "as in nginx, the backends' certificates are not checked";
                this.reader.notice(pool.origin, message);
            }
            Some(fields)
        };
        let fields = self.agreed(routes, "TLS towards the backends", read).flatten();
        let origin = routes.first().map_or(pool.origin, |route| &route.pass.origin);
        let entry = |(key, value)| Entry::new(key, Node::text(origin, value));
        (fields.is_some(), fields.into_iter().flatten().map(entry).collect())
    }

    fn method(&mut self, pool: &NginxPool<'_>, method: Option<&Directive>, is_named: bool) {
        let origin = method.map_or(pool.origin, |method| &method.origin);
        let name = method.map_or("round robin", |method| &method.name);
        let strategy = match (name, method.map_or(&[][..], |method| &method.args)) {
            ("round robin", _) => Some("round_robin"),
            ("least_conn", []) => Some("least_loaded"),
            ("ip_hash", []) => Some("ip_hash"),
            ("hash", [key]) => self.hash_key(key, origin).then_some("hash"),
            ("hash", [key, kind]) if kind == "consistent" => {
                self.hash_key(key, origin).then_some("sticky")
            }
            ("least_conn" | "ip_hash" | "hash", _) => {
                return self.reader.error(origin, format!("bad `{name}`; is a `;` missing?"));
            }
            _ => None,
        };
        let if_plain = strategy.or([("random", "random"), ("least_time", "least_loaded")]
            .into_iter()
            .find_map(|(it, same)| (it == name).then_some(same)));
        if let Some(method) = if_plain.filter(|it| is_named && *it != "round_robin") {
            self.set("scheduler.plain_method", origin, method);
        }
        // With one server there is nothing to choose.
        if named(pool.block.unwrap_or_default(), "server").nth(1).is_some() {
            let keep =
                strategy.map(|name| format!("; --strategy {name} keeps it")).unwrap_or_default();
            let among = if is_named { "if these are engines, " } else { "" };
            self.reader.notice(origin, format!("{among}learned routing replaces {name}{keep}"));
        }
    }

    /// Whether the gateway can compute the key.
    fn hash_key(&mut self, key: &str, origin: &Origin) -> bool {
        if let Err(reason) = Template::parse(key) {
            self.reader.notice(origin, format!("the key is ignored: {reason}"));
            return false;
        }
        self.set("scheduler.hash_key", origin, key);
        let header = key.strip_prefix("$http_");
        if let Some(name) = header.filter(|n| n.chars().all(|c| c.is_alphanumeric() || c == '_')) {
            self.set("scheduler.session_header", origin, name.replace('_', "-"));
        }
        true
    }

    fn queue(&mut self, queue: &Directive) {
        for argument in &queue.args {
            let setting = match argument.strip_prefix("timeout=") {
                Some(time) => {
                    units::time(time).map(|t| ("timeout", format!("{}ms", t.as_millis())))
                }
                None => units::count(argument).map(|count| ("size", count.to_string())),
            };
            if let Some((key, value)) = self.reader.accept(&queue.origin, setting) {
                self.set(&format!("admission.queue_{key}"), &queue.origin, value);
            }
        }
    }

    /// The address itself, so that a backend keeps its id when lines are added or moved.
    fn backend_id(&mut self, address: &str, backend: (String, usize)) -> String {
        let id = address.replace(['[', ']'], "").replacen("unix:/", "unix:", 1);
        let safe = |c: char| if c.is_ascii_alphanumeric() || "._:".contains(c) { c } else { '-' };
        let id: String = id.chars().map(safe).take(120).collect();
        let numbered = (2_usize..).map(|number| format!("{id}-{number}"));
        let is_its_own = |id: &String| {
            *self.backend_ids.entry(id.clone()).or_insert_with(|| backend.clone()) == backend
        };
        [id.clone()].into_iter().chain(numbered).find(is_its_own).unwrap_or(id)
    }
}
