//! Which site a request is for: by the address that it came to, and then by its host. And where
//! the sites listen, and whether they check their clients there.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use super::address::overlap;
use super::reader::{Origin, Reader};
use super::site::Hosts;
use super::{Entrance, Listener, Settings, Site, Sites};

impl Sites {
    pub(super) fn new(
        all: Vec<Site>,
        are_listed: bool,
        settings: &Settings,
        origins: &[Origin],
        reader: &mut Reader,
    ) -> Self {
        let mut by_listener = HashMap::<String, Hosts>::new();
        for (at, (site, origin)) in all.iter().zip(origins).enumerate() {
            for Listener { address, is_default, .. } in settings.listeners_of(site) {
                let hosts = by_listener.entry(address.clone()).or_insert(Hosts::starting_with(at));
                if let Some(other) = is_default.then(|| hosts.default.replace(at)).flatten() {
                    reader.error(
                        origin,
                        format!("the site at {} is the default on {address} too", origins[other]),
                    );
                }
                if let Some(other) = hosts.add(&site.names, at).filter(|_| !is_default) {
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

    /// Whether a request for an engine must say which client it is from.
    pub(crate) fn asks_for_keys(&self) -> bool {
        !self.client_keys.is_empty() || !self.clients.is_empty()
    }

    /// Whether whatever reaches an engine has passed a check of its key or its address.
    pub(crate) fn checks_clients(&self) -> bool {
        self.asks_for_keys() || self.sites.all().iter().all(|site| site.checks_clients())
    }

    /// The same for the sites on one listener.
    pub(crate) fn checks_clients_on(&self, address: &str) -> bool {
        self.asks_for_keys() || self.sites_on(address).all(Site::checks_clients)
    }

    pub(crate) fn proxies_on(&self, address: &str) -> bool {
        self.sites.only().is_some() || self.sites_on(address).any(Site::proxies)
    }

    fn sites_on(&self, address: &str) -> impl Iterator<Item = &Site> {
        let is_there = move |it: &Listener| it.address == address || overlap(&it.address, address);
        let all = self.sites.all().iter().map(|site| &**site);
        all.filter(move |site| {
            self.sites.only().is_some() || self.listeners_of(site).iter().any(is_there)
        })
    }
}
