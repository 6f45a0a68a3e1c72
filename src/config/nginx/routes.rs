//! Every `proxy_pass`, with the blocks that it inherits from.

use super::syntax::{Directive, named};
use crate::config::reader::{Reader, quote};

pub(super) struct Route<'a> {
    pub(super) server: &'a Directive,
    /// The enclosing blocks, from `http` inwards.
    pub(super) levels: Vec<&'a [Directive]>,
    pub(super) pass: &'a Directive,
    pub(super) tls: bool,
    /// A pool's name, `HOST[:PORT]` or `unix:PATH`; `None` when a variable decides.
    pub(super) target: Option<&'a str>,
    /// What replaces the location's path; may be empty.
    pub(super) uri: &'a str,
}

pub(super) fn collect<'a>(http: &'a [Directive], reader: &mut Reader) -> Vec<Route<'a>> {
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
    routes: &mut Vec<Route<'a>>,
    reader: &mut Reader,
) {
    levels.push(block.children());
    if let Some(pass) = only(block.children(), "proxy_pass", reader) {
        if block.name == "server" {
            reader.error(&pass.origin, "`proxy_pass` belongs in a `location`");
        }
        let url = pass.argument(reader).and_then(|url| reader.accept(&pass.origin, split(url)));
        let levels = levels.clone();
        routes.extend(url.map(|(tls, target, uri)| Route {
            server,
            levels,
            pass,
            tls,
            target,
            uri,
        }));
    }
    for child in block.children() {
        if matches!(child.name.as_str(), "location" | "if" | "limit_except") {
            descend(server, child, levels.clone(), routes, reader);
        }
    }
}

fn split(url: &str) -> Result<(bool, Option<&str>, &str), &'static str> {
    // The whole of the client's URI is what is sent anyway.
    let url = ["$request_uri", "$uri$is_args$args"]
        .iter()
        .find_map(|whole| url.strip_suffix(whole).filter(|base| base.matches('/').count() == 2))
        .unwrap_or(url);
    let (tls, rest) = match url.split_once("://") {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => (false, rest),
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("https") => (true, rest),
        _ if url.starts_with('$') => return Ok((false, None, "")),
        _ => return Err("`proxy_pass` needs a URL that starts with http:// or https://"),
    };
    let (target, uri) = match rest.strip_prefix("unix:").map(|socket| socket.contains(':')) {
        Some(true) => rest.rsplit_once(':').unwrap_or((rest, "")),
        Some(false) => (rest, ""),
        None => rest.split_at(rest.find('/').unwrap_or(rest.len())),
    };
    if target.is_empty() || target.contains(['@', '?', ';', '=']) {
        return Err("`proxy_pass` needs a pool's name or an address");
    }
    Ok((tls, (!target.contains('$')).then_some(target), uri))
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

impl<'a> Route<'a> {
    /// The innermost block that has `name` hides it in all the others.
    pub(super) fn all(&self, name: &'static str) -> impl Iterator<Item = &'a Directive> + use<'a> {
        named(self.level_of(name), name)
    }

    /// The directive in force, of those that take one argument.
    pub(super) fn one(
        &self,
        name: &'static str,
        reader: &mut Reader,
    ) -> Option<(&'a Directive, &'a str)> {
        let directive = only(self.level_of(name), name, reader)?;
        Some((directive, directive.argument(reader)?))
    }

    pub(super) fn is_on(&self, name: &'static str, reader: &mut Reader) -> bool {
        let Some((directive, _)) = self.one(name, reader) else { return false };
        if !directive.says("on") && !directive.says("off") {
            reader.error(&directive.origin, format!("`{name}` is `on` or `off`"));
        }
        directive.says("on")
    }

    fn level_of(&self, name: &'static str) -> &'a [Directive] {
        let level = self.levels.iter().rev().find(|level| named(level, name).next().is_some());
        level.copied().unwrap_or_default()
    }
}
