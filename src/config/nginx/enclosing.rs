//! A snippet's part of the `nginx.conf` that includes it.
//!
//! The rules of that file's `http` block hold, and those of a `server` that the snippet is part of.
//! Hosts that its other servers get on the snippet's ports are refused.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use super::excerpt::directive;
use super::site::{addresses, addresses_of};
use super::syntax::{Directive, named};
use crate::config::address::overlap;
use crate::config::reader::Origin;

/// Leaves all of `http` but the servers that `files` have no part in. A server is kept whole, since
/// a location beside the snippet's may guard some of their paths.
pub(super) fn keep_part(main: &mut Vec<Directive>, files: &HashSet<Arc<Path>>) {
    main.retain(|directive| directive.name == "http" && has_part(directive, files));
    for http in main.iter_mut().filter_map(|it| it.block.as_mut()) {
        let has_server = http.iter().any(|it| it.name == "server" && has_part(it, files));
        let ours = addresses_of(named(http, "server").filter(|it| has_part(it, files)));
        http.retain_mut(|directive| match directive.name.as_str() {
            "server" => has_part(directive, files) || keep_names(directive, &ours),
            "upstream" => has_server || has_part(directive, files),
            _ => true,
        });
    }
}

/// Another server on one of our addresses gets hosts that ours must not. It is left to refuse them.
/// Returns whether it is one.
fn keep_names(server: &mut Directive, ours: &HashSet<String>) -> bool {
    let is_ours = |address: &String| ours.iter().any(|it| overlap(it, address));
    let shared = addresses(server).into_iter().filter(|(it, _)| it.as_ref().is_ok_and(is_ours));
    let shared = Vec::from_iter(shared.map(|(_, listen)| listen));
    if shared.is_empty() {
        return false;
    }
    let kept = shared
        .into_iter()
        .filter(|it| it.name == "listen")
        .chain(named(server.children(), "server_name"));
    let refusals = [("return", "404"), ("ssl_reject_handshake", "on")];
    let refusals = refusals.map(|(name, word)| directive(name, word, None, &server.origin));
    server.block = Some(kept.cloned().chain(refusals).collect());
    true
}

fn has_part(directive: &Directive, files: &HashSet<Arc<Path>>) -> bool {
    matches!(&directive.origin, Origin::Line(file, _) if files.contains(file))
        || directive.children().iter().any(|inner| has_part(inner, files))
}
