//! Who may ask, and for what: keys, web origins, and the rules of the request's location.
//!
//! [`check`] decides all of it from the request's header. Nothing here does I/O.

mod evaluation;
mod gate;
mod keys;
mod pass;
mod proxies;
#[cfg(test)]
pub(crate) mod tests;
mod walk;
mod web;

pub(crate) use gate::{GateDecision, check};
pub(crate) use keys::{KEY_HEADERS, presents_key};
pub(crate) use pass::{HeaderEdit, Pass, backend_edits};
pub(crate) use proxies::{is_trusted_proxy, origin};
pub(crate) use web::{WebOrigin, authority, has_loopback_host, web_origin};
