//! Which site a request is for: by the address that it came to, and then by its host, in nginx's
//! order.

use std::borrow::Cow;
use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use serde_json::Value as Json;

use super::Expression;
use crate::config::address::overlap;
use crate::config::node::Node;
use crate::config::reader::{Origin, Reader, quote};
use crate::config::value::Value;
use crate::config::{Listener, Settings, Site};

/// `llm.example`, `*.example`, `.example` for both, `llm.*`, or `~` and a regular expression.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct HostName {
    text: String,
    expression: Option<Expression>,
}

#[derive(Clone, Debug)]
pub(crate) struct Sites {
    all: Vec<Arc<Site>>,
    /// The settings have `sites`.
    pub(crate) are_listed: bool,
    /// There is one, which gets every request.
    is_lone: bool,
    by_address: HashMap<SocketAddr, Hosts>,
    /// For a unix socket, a host name or port 0.
    by_text: HashMap<String, Hosts>,
}

/// Where a connection came in.
#[derive(Default)]
pub(crate) struct Entrance<'a> {
    pub(crate) address: Option<SocketAddr>,
    /// Its listener as the settings write it, if that is not the address.
    pub(crate) written: Option<Cow<'a, str>>,
}

/// The sites on one listener, by their places in the list.
#[derive(Clone, Debug, Default)]
struct Hosts {
    /// Wildcards too, as they are written.
    by_name: HashMap<String, usize>,
    expressions: Vec<(Expression, usize)>,
    first: usize,
    default: Option<usize>,
}

impl Sites {
    pub(in crate::config) fn new(
        all: Vec<Site>,
        are_listed: bool,
        settings: &Settings,
        origins: &[Origin],
        reader: &mut Reader,
    ) -> Self {
        let mut by_listener = HashMap::<String, Hosts>::new();
        for (at, (site, origin)) in all.iter().zip(origins).enumerate() {
            for Listener { address, is_default, .. } in settings.listeners_of(site) {
                let hosts = by_listener
                    .entry(address.clone())
                    .or_insert(Hosts { first: at, ..Hosts::default() });
                if let Some(other) = is_default.then(|| hosts.default.replace(at)).flatten() {
                    reader.error(
                        origin,
                        format!("the site at {} is the default on {address} too", origins[other]),
                    );
                }
                if let Some(other) = hosts.add(site, at).filter(|_| !is_default) {
                    let other = &origins[other];
                    reader.notice(
                        origin,
                        format!("on {address}, a name of this site goes to the one at {other}"),
                    );
                }
            }
        }
        let with_port =
            |address: &String| address.parse().ok().filter(|it: &SocketAddr| it.port() != 0);
        let by_address = by_listener.extract_if(|address, _| with_port(address).is_some());
        Self {
            by_address: by_address
                .filter_map(|(it, hosts)| Some((with_port(&it)?, hosts)))
                .collect(),
            by_text: by_listener,
            is_lone: all.len() == 1,
            all: all.into_iter().map(Arc::new).collect(),
            are_listed,
        }
    }

    pub(crate) fn all(&self) -> &[Arc<Site>] {
        &self.all
    }

    /// A lone site gets every request, so nothing need be known of one.
    pub(crate) fn only(&self) -> Option<&Arc<Site>> {
        self.all.first().filter(|_| self.is_lone)
    }

    /// The listeners of removed sites stay open, and must not lead to the last one that is left.
    pub(crate) fn succeed(&mut self, old: &Self) {
        self.is_lone &= old.is_lone;
    }

    /// The place of the site for `host`, which is in lower case and has no port. Without one it is
    /// the listener's default site. `None` if no site listens there any longer.
    pub(crate) fn find(&self, entrance: &Entrance<'_>, host: Option<&str>) -> Option<usize> {
        if self.only().is_some() {
            return Some(0);
        }
        let hosts = self.hosts_at(entrance)?;
        Some(host.and_then(|host| hosts.find(host)).or(hosts.default).unwrap_or(hosts.first))
    }

    fn hosts_at(&self, Entrance { address, written }: &Entrance<'_>) -> Option<&Hosts> {
        if let Some(hosts) = written.as_deref().and_then(|written| self.by_text.get(written)) {
            return Some(hosts);
        }
        let (ip, port) = address.map(|it| (it.ip().to_canonical(), it.port()))?;
        let any_v4 = ip.is_ipv4().then_some(IpAddr::from(Ipv4Addr::UNSPECIFIED));
        let mut covering =
            [Some(ip), any_v4, Some(Ipv6Addr::UNSPECIFIED.into())].into_iter().flatten();
        covering.find_map(|ip| self.by_address.get(&SocketAddr::new(ip, port)))
    }
}

impl Default for Sites {
    fn default() -> Self {
        let (by_address, by_text) = Default::default();
        Self { all: vec![Arc::default()], are_listed: false, is_lone: true, by_address, by_text }
    }
}

impl PartialEq for Sites {
    fn eq(&self, other: &Self) -> bool {
        self.all == other.all
    }
}

impl Hosts {
    /// Returns an earlier site that has one of its names.
    fn add(&mut self, site: &Site, at: usize) -> Option<usize> {
        let mut names = Vec::from_iter(site.names.is_empty().then(String::new));
        for HostName { text, expression } in &site.names {
            match (expression, text.strip_prefix('.')) {
                (Some(expression), _) => self.expressions.push((expression.clone(), at)),
                (None, Some(bare)) => names.extend([bare.into(), format!("*{text}")]),
                (None, None) => names.push(text.clone()),
            }
        }
        let owners =
            Vec::from_iter(names.into_iter().map(|name| *self.by_name.entry(name).or_insert(at)));
        owners.into_iter().find(|&owner| owner != at)
    }

    /// The name itself, the longest wildcard at its start, the longest at its end, and then the
    /// first regular expression.
    fn find(&self, host: &str) -> Option<usize> {
        /// No name in DNS is longer, and each dot costs a look-up.
        const LONGEST_HOST: usize = 253;
        let dots =
            || host.match_indices('.').map(|(at, _)| at).filter(|_| host.len() <= LONGEST_HOST);
        let named = |name: &str| self.by_name.get(name).copied();
        named(host)
            .or_else(|| dots().find_map(|at| named(&format!("*{}", &host[at..]))))
            .or_else(|| dots().rev().find_map(|at| named(&format!("{}*", &host[..=at]))))
            .or_else(|| {
                self.expressions.iter().find(|(it, _)| it.regex.is_match(host)).map(|it| it.1)
            })
    }
}

impl Settings {
    /// The sockets on which clients connect. Those of sites that proxy come first, since the
    /// gateway's files and its admin port are named after the first.
    pub(crate) fn listeners(&self) -> Vec<Listener> {
        let mut sites = Vec::from_iter(self.sites.all());
        sites.sort_by_key(|site| !site.proxies());
        let mut all: Vec<Listener> = Vec::new();
        for mut new in sites.into_iter().flat_map(|site| self.listeners_of(site)) {
            new.is_default = false;
            // A socket on every interface takes the connections for each of them.
            let shares = |it: &Listener| {
                self.sites.are_listed
                    && (it.address == new.address || overlap(&it.address, &new.address))
            };
            let at = all.iter().position(shares).unwrap_or(all.len());
            for known in Vec::from_iter(all.extract_if(.., |it| shares(it))) {
                new.tls |= known.tls;
                if known.is_on_every_interface() {
                    new.address = known.address;
                }
            }
            all.insert(at, new);
        }
        all
    }

    pub(crate) fn listeners_of(&self, site: &Site) -> Vec<Listener> {
        if site.listen.is_empty() {
            return vec![Listener::tcp(&self.host, self.port, site.tls_cert.is_some())];
        }
        site.listen.clone()
    }
}

impl HostName {
    pub(crate) fn as_str(&self) -> &str {
        &self.text
    }
}

impl Value for HostName {
    const HINT: &'static str = "NAME";

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let text = node.scalar(reader)?;
        if let Some(pattern) = text.strip_prefix('~') {
            let expression = Expression::new(&format!("(?i){pattern}"), node, reader)?;
            return Some(Self { text: text.into(), expression: Some(expression) });
        }
        let name = text.strip_prefix("*.").or(text.strip_suffix(".*")).unwrap_or(text);
        if name.contains(|c: char| c.is_whitespace() || "*,".contains(c)) {
            let message =
                format!("{} is not a name, such as llm.example or *.example", quote(text));
            return reader.accept(&node.origin, Err(message));
        }
        Some(Self { text: text.to_ascii_lowercase(), expression: None })
    }

    fn separate(text: &str, _is_alone: bool) -> Vec<&str> {
        if text.starts_with('~') { vec![text] } else { text.split([',', ' ']).collect() }
    }

    fn show(&self) -> Json {
        self.text.show()
    }
}
