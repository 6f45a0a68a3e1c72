//! Every `proxy_pass`, with the blocks that it inherits from.

use super::syntax::{Directive, named};
use crate::config::reader::{Reader, quote};

#[derive(Clone)]
pub(super) struct ProxyPass<'a> {
    pub(super) server: &'a Directive,
    /// The enclosing blocks, from `http` inwards.
    pub(super) levels: Vec<&'a [Directive]>,
    pub(super) pass: &'a Directive,
    pub(super) tls: bool,
    /// A pool's name, `HOST[:PORT]` or `unix:PATH`, as it is written.
    pub(super) host: &'a str,
    /// The same, or `None` when a variable decides.
    pub(super) target: Option<String>,
    /// What replaces the location's path; may be empty.
    pub(super) uri: &'a str,
}

pub(super) fn collect<'a>(http: &'a [Directive], reader: &mut Reader) -> Vec<ProxyPass<'a>> {
    let mut routes = Vec::new();
    for server in named(http, "server") {
        descend(server, server, vec![http], &mut routes, reader);
    }
    routes
}

fn descend<'a>(
    server: &'a Directive,
    block: &'a Directive,
    mut levels: Vec<&'a [Directive]>,
    routes: &mut Vec<ProxyPass<'a>>,
    reader: &mut Reader,
) {
    levels.push(block.children());
    if let Some(pass) = only(block.children(), "proxy_pass", reader) {
        if block.name == "server" {
            reader.error(&pass.origin, "`proxy_pass` belongs in a `location`");
        }
        let is_pool = |name: &str| named(levels[0], "upstream").any(|it| it.says(name));
        let url =
            pass.argument(reader).and_then(|url| reader.accept(&pass.origin, split(url, is_pool)));
        routes.extend(url.map(|(tls, host, uri)| {
            let target = (!host.contains('$')).then(|| host.into());
            ProxyPass { server, levels: levels.clone(), pass, tls, host, target, uri }
        }));
    }
    for child in block.children() {
        if matches!(child.name.as_str(), "location" | "if" | "limit_except") {
            descend(server, child, levels.clone(), routes, reader);
        }
    }
}

/// Into whether it has TLS, its host and its URI.
pub(super) fn split(
    url: &str,
    is_pool: impl Fn(&str) -> bool,
) -> Result<(bool, &str, &str), &'static str> {
    let (tls, rest) = match url.split_once("://") {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => (false, rest),
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("https") => (true, rest),
        _ if url.starts_with('$') && !url.starts_with("$scheme") => (false, url),
        _ => return Err("`proxy_pass` needs a URL that starts with http:// or https://"),
    };
    let (host, uri) = match rest.strip_prefix("unix:").map(|socket| socket.contains(':')) {
        Some(true) => rest.rsplit_once(':').unwrap_or((rest, "")),
        Some(false) => (rest, ""),
        None => rest.split_at(host_length(rest, is_pool)),
    };
    if host.is_empty() || host.contains(['@', '?', ';', '=']) {
        return Err("`proxy_pass` needs a pool's name or an address");
    }
    // The whole of the client's URI is what is sent anyway.
    Ok((tls, host, if ["$request_uri", "$uri$is_args$args"].contains(&uri) { "" } else { uri }))
}

/// A variable begins the path if it is known to hold one, or follows all that a host needs.
fn host_length(rest: &str, is_pool: impl Fn(&str) -> bool) -> usize {
    let has_port =
        |host: &str| host.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    let after_host = rest
        .find('$')
        .filter(|&at| !rest.contains('/') && (is_pool(&rest[..at]) || has_port(&rest[..at])));
    let paths = ["/", "$uri", "${uri}", "$request_uri"].iter().filter_map(|start| rest.find(start));
    paths.chain(after_host).min().unwrap_or(rest.len())
}

/// A directive that a block may have once.
fn only<'a>(
    block: &'a [Directive],
    name: &'static str,
    reader: &mut Reader,
) -> Option<&'a Directive> {
    let mut found = named(block, name);
    let first = found.next();
    if let Some(second) = found.next() {
        reader.error(&second.origin, format!("{} is given twice in this block", quote(name)));
    }
    first
}

/// The innermost of `levels` that has `name` hides it in all the others.
pub(super) fn all<'a>(
    levels: &[&'a [Directive]],
    name: &'static str,
) -> impl Iterator<Item = &'a Directive> + use<'a> {
    named(level_of(levels, name), name)
}

/// The directive in force, of those that take one argument.
pub(super) fn one<'a>(
    levels: &[&'a [Directive]],
    name: &'static str,
    reader: &mut Reader,
) -> Option<(&'a Directive, &'a str)> {
    let directive = only(level_of(levels, name), name, reader)?;
    Some((directive, directive.argument(reader)?))
}

fn level_of<'a>(levels: &[&'a [Directive]], name: &'static str) -> &'a [Directive] {
    let level = levels.iter().rev().find(|level| named(level, name).next().is_some());
    level.copied().unwrap_or_default()
}

impl<'a> ProxyPass<'a> {
    pub(super) fn all(&self, name: &'static str) -> impl Iterator<Item = &'a Directive> + use<'a> {
        all(&self.levels, name)
    }

    pub(super) fn one(
        &self,
        name: &'static str,
        reader: &mut Reader,
    ) -> Option<(&'a Directive, &'a str)> {
        one(&self.levels, name, reader)
    }

    pub(super) fn is_on(&self, name: &'static str, reader: &mut Reader) -> bool {
        let Some((directive, _)) = self.one(name, reader) else { return false };
        if !directive.says("on") && !directive.says("off") {
            reader.error(&directive.origin, format!("`{name}` is `on` or `off`"));
        }
        directive.says("on")
    }
}
