//! What happens to a request before it is routed: its site, locations, rules, checks and headers.
//!
//! These settings mean what their nginx counterparts mean. They are only read and shown here;
//! `access` applies them.

mod address_rule;
mod checks;
mod client_certificates;
mod condition;
mod guards;
mod hosts;
mod limits;
mod locations;
pub(super) mod pcre;
mod reply_headers;
mod rule;
#[cfg(test)]
mod tests;
mod variable;

use std::sync::Arc;

use super::Listener;
use super::address::overlap;

pub(crate) use address_rule::{AddressRules, Addresses};
pub(crate) use checks::{AuthBasic, AuthRequest, Checks, ErrorPages, InForce, PageStatus};
pub(crate) use client_certificates::VerifyClient;
pub(crate) use condition::{Condition, Expression, Test};
pub(crate) use guards::Guards;
pub(crate) use hosts::{Entrance, HostName, Sites};
pub(crate) use limits::{ConnectionLimit, RateLimit, Zone};
pub(crate) use locations::{CHALLENGES, Location, Locations, PoolName};
pub(crate) use reply_headers::ReplyHeaders;
pub(crate) use rule::{FixedReply, Rule, RuleAction, Then};
pub(crate) use variable::Lookups;

use super::{Satisfy, Settings, Site};

impl Settings {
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

/// A `chain` is a location after those around it. It is empty on a site without locations.
impl Site {
    /// For a listener that a reload has left with none.
    pub(crate) fn closed() -> Arc<Self> {
        Arc::new(Self {
            locations: Locations::serve_nothing(),
            address_rules: AddressRules::deny_all(),
            ..Self::default()
        })
    }

    pub(super) fn chains(&self) -> Vec<Vec<&Location>> {
        if self.locations.is_empty() { vec![Vec::new()] } else { self.locations.chains() }
    }

    pub(crate) fn checks_at<'a>(&'a self, chain: &[&'a Location]) -> InForce<'a> {
        chain.iter().fold(self.checks(), |checks, location| checks.with(&location.checks))
    }

    pub(crate) fn pool_at<'a>(&'a self, chain: &[&'a Location]) -> Option<&'a PoolName> {
        chain.iter().rev().find_map(|location| location.pool.as_ref()).or(self.pool.as_ref())
    }

    /// Whether a client can reach a pool there.
    pub(super) fn serves(&self, chain: &[&Location]) -> bool {
        !self.rules.iter().any(Rule::always_returns)
            && chain.last().map_or(self.locations.is_empty(), |it| {
                it.serve && !it.rules.iter().any(Rule::always_returns)
            })
            && !chain.iter().any(|location| location.internal)
    }

    pub(super) fn proxies(&self) -> bool {
        self.chains().iter().any(|chain| self.serves(chain))
    }

    pub(crate) fn needs_certificate(&self) -> bool {
        self.verify_client.get().is_some_and(|it| !it.optional)
    }

    pub(crate) fn checks_clients(&self) -> bool {
        self.chains().iter().all(|chain| !self.serves(chain) || self.checks_clients_at(chain))
    }

    /// Whether a key or an address is checked on any path.
    pub(super) fn checks_some_clients(&self) -> bool {
        self.chains().iter().any(|chain| self.serves(chain) && self.checks_clients_at(chain))
    }

    fn checks_clients_at(&self, chain: &[&Location]) -> bool {
        let (checks, own) =
            (self.checks_at(chain), chain.last().into_iter().flat_map(|it| &it.rules));
        let is_waived = checks.satisfy == Satisfy::Any && checks.address_rules.allows_everyone();
        self.needs_certificate()
            || checks.address_rules.denies_any()
            || (checks.asks_who() && !is_waived)
            || self.rules.iter().chain(own).any(|rule| rule.checks_key(self.compares_keys()))
    }

    /// Whether any rule turns some clients away.
    pub(super) fn has_access_rules(&self) -> bool {
        let guards = |chain: &Vec<&Location>| {
            let checks = self.checks_at(chain);
            checks.address_rules.denies_any()
                || checks.asks_who()
                || checks.has_limits()
                || chain.last().is_some_and(|it| it.methods.is_some() || it.internal)
        };
        self.verify_client.get().is_some()
            || self.all_rules().any(Rule::may_refuse)
            || self.chains().iter().any(guards)
    }

    fn compares_keys(&self) -> bool {
        self.variables.compare_keys() || self.all_rules().any(Rule::holds_key)
    }

    fn all_rules(&self) -> impl Iterator<Item = &Rule> {
        let locations = self.locations.all().into_iter();
        self.rules.iter().chain(locations.flat_map(|location| &location.rules))
    }
}
