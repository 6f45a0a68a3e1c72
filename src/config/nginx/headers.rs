//! The headers that a file sets on requests, and adds to or hides in replies.
//!
//! A fixed bearer token becomes the backends' `api_key`, or their `probe_key` too if only some
//! locations set it. A reply header with a variable that the gateway lacks is left out.

use std::collections::BTreeMap;

use super::audit::is_in;
use super::routes::ProxyPass;
use super::syntax::{Directive, named};
use super::variables::Unusable;
use super::{Lowering, list, mapping};
use crate::config::node::{Entry, Node, NodeKind};
use crate::config::template::is_framing_header;

/// By the name in lower case: the value, and where it is set.
pub(super) type RequestHeaders<'a> = BTreeMap<String, (&'a str, &'a Directive)>;

/// These pass anyway. Copied, they would also hand `client_keys` to the backends.
const COPIES: [(&str, &str); 2] =
    [("authorization", "$http_authorization"), ("x-api-key", "$http_x_api_key")];

/// Variables of nginx's that the gateway lacks, and that only describe a request.
const DESCRIPTIVE: &str = "msec time_* request request_time request_length server_addr hostname pid \
    connection connection_* nginx_version proxy_port ssl_protocol ssl_cipher ssl_server_name http2 upstream_*";

impl Lowering<'_> {
    /// A fixed bearer token reaches probes too. It is the backends' own key if every path sets it,
    /// and their pool is the only one.
    pub(super) fn find_backend_key(&mut self, routes: &[ProxyPass<'_>], names_pools: bool) {
        let keys =
            Vec::from_iter(routes.iter().map(|route| bearer_key(&self.request_headers(route))));
        let first = keys.iter().flatten().next();
        let is_everywhere =
            keys.iter().all(|key| key.as_ref().map(Node::as_text) == first.map(Node::as_text));
        let field = if is_everywhere && !names_pools { "api_key" } else { "probe_key" };
        self.backend_key = first.map(|key| Entry::new(field, key.clone()));
    }

    /// The request headers on which all of a server's routes agree, and its setting for them.
    pub(super) fn common_headers<'d>(
        &mut self,
        routes: &[ProxyPass<'d>],
    ) -> (RequestHeaders<'d>, Option<Node>) {
        let each: Vec<_> = routes.iter().map(|route| self.request_headers(route)).collect();
        let mut common = each.first().cloned().unwrap_or_default();
        common.retain(|name, (value, _)| {
            each.iter().all(|it| it.get(name).is_some_and(|it| it.0 == *value))
        });
        let mut headers = common.clone();
        if self.backend_key.as_ref().is_some_and(|key| key.key == "api_key") {
            headers.remove("authorization");
        }
        let setting =
            headers.values().next().map(|(_, directive)| headers_node(directive, &headers));
        (common, setting)
    }

    pub(super) fn request_headers<'d>(&mut self, route: &ProxyPass<'d>) -> RequestHeaders<'d> {
        let mut headers = RequestHeaders::new();
        for directive in route.all("proxy_set_header") {
            let [name, value] = directive.args.as_slice() else {
                self.reader.error(&directive.origin, "expected `proxy_set_header NAME VALUE;`");
                continue;
            };
            let name = name.to_ascii_lowercase();
            if is_framing_header(&name) {
                self.reader.notice(&directive.origin, format!("the gateway sets `{name}` itself"));
            } else if !COPIES.contains(&(&name, value)) {
                let value = match self.definitions.inputs(value) {
                    Err(Unusable::Unknown(variable)) if is_in(DESCRIPTIVE, &variable) => {
                        let message =
                            format!("`{name}` is not sent, since the gateway lacks `${variable}`");
                        self.reader.notice(&directive.origin, message);
                        ""
                    }
                    _ => value,
                };
                let (known, first) = headers.entry(name).or_insert((value, directive));
                if *known != value {
                    self.refuse(directive, &format!("differs from the one at {}", first.origin));
                }
            }
        }
        headers
    }

    /// A block's `add_header`s, which hide those of the blocks around it.
    pub(super) fn reply_headers(&mut self, block: &[Directive]) -> Option<Node> {
        let first = named(block, "add_header").next()?;
        let entries = named(block, "add_header").filter_map(|directive| {
            let at = &directive.origin;
            let (name, value, always) = match directive.args.as_slice() {
                [name, value] => (name, value, false),
                [name, value, flag] if flag == "always" => (name, value, true),
                _ => {
                    return self
                        .reader
                        .accept(at, Err("expected `add_header NAME VALUE [always];`"));
                }
            };
            if let Err(unusable) = self.definitions.inputs(value) {
                self.reader.notice(at, format!("this header is left out, because it {unusable}"));
                return None;
            }
            let Some(name) = http::HeaderName::try_from(name)
                .ok()
                .filter(|name| !is_framing_header(name.as_str()))
            else {
                self.ignore(directive);
                return None;
            };
            // A long policy is often wrapped over several lines.
            let value = Node::text(at, value.replace(char::is_control, " "));
            let on_errors = Node::text(at, always.to_string());
            Some(Entry::new(
                name.as_str(),
                mapping(at, [("value", value), ("on_errors", on_errors)]),
            ))
        });
        Some(Node::new(&first.origin, NodeKind::Map(entries.collect())))
    }
}

pub(super) fn headers_node(at: &Directive, headers: &RequestHeaders<'_>) -> Node {
    let entries = headers
        .iter()
        .map(|(name, (value, directive))| Entry::new(name, Node::text(&directive.origin, *value)));
    Node::new(&at.origin, NodeKind::Map(entries.collect()))
}

pub(super) fn hidden_headers(route: &ProxyPass<'_>) -> Option<Node> {
    let names = route.all("proxy_hide_header").filter_map(|directive| {
        let name = http::HeaderName::try_from(directive.args.first()?).ok()?;
        Some(Node::text(&directive.origin, name.as_str()))
    });
    let names: Vec<_> = names.collect();
    (!names.is_empty()).then(|| list(&route.pass.origin, names))
}

fn bearer_key(headers: &RequestHeaders<'_>) -> Option<Node> {
    let (value, directive) = headers.get("authorization")?;
    let key = value.strip_prefix("Bearer ").filter(|key| !key.contains('$'))?;
    Some(Node::text(&directive.origin, key))
}

/// Whether the file says itself what a web page may do there: it answers with CORS headers, or
/// replaces the `Origin` that the engine would judge.
pub(super) fn handles_origins(route: &ProxyPass<'_>) -> bool {
    let is_for = |header: &str, directive: &Directive| {
        directive.args.first().is_some_and(|name| name.eq_ignore_ascii_case(header))
    };
    let own = route.levels.last().copied().unwrap_or_default();
    let conditional = named(own, "if").flat_map(|it| named(it.children(), "add_header"));
    route.all("add_header").chain(conditional).any(|d| is_for("access-control-allow-origin", d))
        || route.all("proxy_set_header").any(|directive| is_for("origin", directive))
}
