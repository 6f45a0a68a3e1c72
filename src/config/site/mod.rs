//! What happens to a request before it is routed: locations, rules, and the headers of each.
//!
//! These settings mean what their nginx counterparts mean. They are only read and shown here;
//! `access` applies them.

mod address_rule;
mod condition;
mod fields;
mod guards;
mod locations;
pub(super) mod pcre;
mod reply_headers;
mod rule;
#[cfg(test)]
mod tests;
mod variable;

pub(crate) use address_rule::{AddressRules, Addresses};
pub(crate) use condition::{Condition, Expression, Test};
pub(crate) use guards::Guards;
pub(crate) use locations::{Location, Locations};
pub(crate) use reply_headers::ReplyHeaders;
pub(crate) use rule::{Action, FixedReply, Rule, Then};
pub(crate) use variable::Lookups;

use super::Settings;

impl Settings {
    /// Whether a request must say which client it is from.
    pub(crate) fn asks_for_keys(&self) -> bool {
        !self.client_keys.is_empty() || !self.clients.is_empty()
    }

    /// Whether whatever reaches a backend has passed a check of its key or its address.
    pub(crate) fn checks_clients(&self) -> bool {
        let limits_addresses = self.address_rules.denies_any();
        self.asks_for_keys()
            || self.rules.iter().any(|rule| rule.checks_key(self.compares_keys()))
            || self.locations.all_check_clients(limits_addresses, self.compares_keys())
    }

    /// Whether a key or an address is checked on any path.
    pub(super) fn checks_some_clients(&self) -> bool {
        let served = self.locations.all().into_iter().filter(|location| location.serve);
        let mut lists = served.filter_map(|location| location.address_rules.as_ref());
        self.all_rules().any(|rule| rule.checks_key(self.compares_keys()))
            || lists.any(AddressRules::denies_any)
    }

    /// Whether any rule turns some clients away.
    pub(super) fn has_access_rules(&self) -> bool {
        let locations = self.locations.all();
        self.address_rules.denies_any()
            || self.all_rules().any(Rule::may_refuse)
            || locations.iter().any(|location| {
                let lists = [&location.address_rules, &location.other_methods];
                location.methods.is_some()
                    || lists.into_iter().flatten().any(AddressRules::denies_any)
            })
    }

    fn compares_keys(&self) -> bool {
        self.variables.compare_keys() || self.all_rules().any(Rule::holds_key)
    }

    fn all_rules(&self) -> impl Iterator<Item = &Rule> {
        let locations = self.locations.all().into_iter();
        self.rules.iter().chain(locations.flat_map(|location| &location.rules))
    }
}
