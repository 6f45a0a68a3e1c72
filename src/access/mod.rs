//! Who may ask, and for what: keys, tokens, web origins, and the rules of the request's location.
//!
//! [`Gate::check`] decides from the request's header, and leaves its [`Hurdles`] to the caller.
//! Nothing here does I/O.

mod evaluation;
mod gate;
mod hurdles;
mod identity;
mod keys;
mod page;
mod proxies;
mod scope;
mod signatures;
#[cfg(test)]
pub(crate) mod tests;
mod throttle;
mod tokens;
mod verdict;
mod walk;
mod web;

pub(crate) use gate::{Gate, GateDecision, NO_REPLY};
pub(crate) use hurdles::Hurdles;
pub(crate) use identity::Identity;
pub(crate) use keys::{Credentials, IssuedKey, KEY_HEADERS, presents_key};
pub(crate) use page::ErrorPageTarget;
pub(crate) use proxies::{is_trusted_proxy, origin};
pub(crate) use throttle::{OpenPlace, Throttle};
pub(crate) use tokens::{Issuer, UNKNOWN_SIGNER};
pub(crate) use verdict::{HeaderEdit, SiteVerdict, backend_edits};
pub(crate) use walk::{WalkStart, Way};
pub(crate) use web::{WebOrigin, authority, has_loopback_host, web_origin};
