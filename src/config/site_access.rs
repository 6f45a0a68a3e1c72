//! What one site serves and whom it checks, across its locations.

use std::sync::Arc;

use super::{AddressRules, InForce, Location, Locations, PoolName, Rule, Satisfy, Site};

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

    pub(crate) fn checks(&self) -> InForce<'_> {
        InForce {
            address_rules: &self.address_rules,
            auth_basic: self.auth_basic.get(),
            auth_request: self.auth_request.get(),
            satisfy: self.satisfy,
            limit_req: &self.limit_req,
            limit_conn: &self.limit_conn,
            error_pages: &self.error_pages,
        }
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
