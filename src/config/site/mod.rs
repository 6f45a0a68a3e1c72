//! What happens to a request before it is routed: its site, locations, rules, checks and headers.
//!
//! These settings mean what their nginx counterparts mean. They are only read and shown here;
//! `access` applies them.

mod address_rule;
mod checks;
mod client_certificates;
mod condition;
mod hosts;
mod limits;
mod locations;
pub(super) mod pcre;
mod reply_headers;
mod rule;
#[cfg(test)]
mod tests;
mod variable;

pub(crate) use address_rule::{AddressRules, Addresses};
pub(crate) use checks::{AuthBasic, AuthRequest, Checks, ErrorPages, InForce, PageStatus};
pub(crate) use client_certificates::VerifyClient;
pub(crate) use condition::{Condition, Expression, Test};
pub(crate) use hosts::HostName;
pub(super) use hosts::Hosts;
pub(crate) use limits::{ConnectionLimit, RateLimit, Zone};
pub(crate) use locations::{CHALLENGES, Location, Locations, PoolName};
pub(crate) use reply_headers::ReplyHeaders;
pub(crate) use rule::{FixedReply, Rule, RuleAction, Then};
pub(crate) use variable::Lookups;
