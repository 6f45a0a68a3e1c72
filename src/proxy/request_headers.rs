//! The path and headers that go to a backend.
//!
//! A paid API gets only its key, its `set_headers` and the few headers that its API needs.

use http::header::{self, HeaderName};
use http::{HeaderValue, Uri, Version};
use pingora::http::RequestHeader;
use pingora::{ErrorType, OrErr, Result};
use pingora_proxy::Session;

use super::client_request::{ClientRequest, REQUEST_ID_NAME, peer_address};
use crate::access::{self, HeaderEdit, KEY_HEADERS, presents_key};
use crate::api::{
    Api, Problem, encode_path, has_dot_segments, is_engine_control_header, normalise_path,
};
use crate::exchange::Payload;
use crate::routing::AssignedBackend;
use crate::telemetry::push_ip;

const RANK: &str = "x-data-parallel-rank";
const FORWARDED_FOR: &str = "x-forwarded-for";
const FORWARDED_HOST: &str = "x-forwarded-host";
const FORWARDED_PROTO: &str = "x-forwarded-proto";

/// All that leaves the house. Any other may have a cookie, a team's name or an inner address.
const SENT_TO_PAID: [&str; 17] = [
    "host",
    "accept",
    "accept-encoding",
    "content-type",
    "content-length",
    "content-encoding",
    "range",
    "user-agent",
    "anthropic-version",
    "anthropic-beta",
    "openai-beta",
    "connection",
    "upgrade",
    "sec-websocket-key",
    "sec-websocket-version",
    "sec-websocket-extensions",
    "sec-websocket-protocol",
];

/// One attempt, as far as its header goes.
pub(super) struct Addressing<'a> {
    pub(super) client_request: &'a ClientRequest,
    /// Normalised.
    pub(super) path: &'a str,
    /// `None` for a request that is passed through.
    pub(super) api: Option<Api>,
    pub(super) backend: &'a AssignedBackend,
    pub(super) host: &'a HeaderValue,
    pub(super) is_fallback: bool,
    pub(super) payload: &'a Payload,
}

/// `request` is a copy of the client's header.
pub(super) fn address(
    to: &Addressing<'_>,
    session: &Session,
    request: &mut RequestHeader,
) -> Result<()> {
    let (client_request, client) = (to.client_request, session.req_header());
    set_path(to, &client.uri, request)?;
    let variables = client_request.variables(session, to.host.to_str().unwrap_or_default());
    request.insert_header(header::HOST, to.host)?;
    request.insert_header(REQUEST_ID_NAME, &*client_request.request_id)?;
    add_forwarded(request, session, variables.tls)?;
    for name in [header::EXPECT, header::TRANSFER_ENCODING] {
        request.remove_header(&name);
    }
    if client.version == Version::HTTP_2 {
        join_cookies(request)?;
    }
    if to.api.is_some() {
        request.remove_header(&header::ACCEPT_ENCODING);
        set_unless_so(request, header::CONTENT_TYPE, "application/json")?;
    }
    if client_request.alterations.is_decoded {
        request.remove_header(&header::CONTENT_ENCODING);
    }
    if client_request
        .pass
        .identity
        .client
        .as_ref()
        .is_some_and(|client| !client.allow_engine_control)
    {
        remove_headers(request, is_engine_control_header);
    }
    if !client_request.settings.clients.is_empty() {
        // The gateway must be able to read a reply to count its tokens.
        request.remove_header(&header::ACCEPT_ENCODING);
        request.remove_header(&header::SEC_WEBSOCKET_EXTENSIONS);
    }
    if let Some(rank) = to.backend.member.rank {
        request.insert_header(RANK, rank)?;
    }
    set_credentials(to, request)?;
    if to.backend.is_paid {
        // A client's own key for a paid API is for the model that it named.
        let keeps_keys = to.backend.member.spec.api_key.is_some() || !to.is_fallback;
        remove_headers(request, |name| {
            !(SENT_TO_PAID.contains(&name) || (keeps_keys && KEY_HEADERS[..2].contains(&name)))
        });
    }
    let edits = client_request.pass.request_edits(&client_request.site, &variables).into_iter();
    let edits = edits.filter(|edit| !to.backend.is_paid || matches!(edit, HeaderEdit::Remove(_)));
    let own = access::backend_edits(&to.backend.member.spec, &variables);
    apply(request, edits.chain(own))?;
    let length = to.payload.body.len();
    if length > 0
        || !client.method.is_safe()
        || client.headers.contains_key(header::TRANSFER_ENCODING)
    {
        set_unless_so(request, header::CONTENT_LENGTH, itoa::Buffer::new().format(length))?;
    }
    Ok(())
}

pub(super) fn apply(
    request: &mut RequestHeader,
    edits: impl Iterator<Item = HeaderEdit>,
) -> Result<()> {
    for edit in edits {
        match edit {
            HeaderEdit::Remove(name) => drop(request.remove_header(&name)),
            HeaderEdit::Set(name, value) => request.insert_header(name, value)?,
            HeaderEdit::Add(name, value) => drop(request.append_header(name, value)?),
        }
    }
    Ok(())
}

fn remove_headers(request: &mut RequestHeader, goes: impl Fn(&str) -> bool) {
    let names = Vec::from_iter(request.headers.keys().filter(|name| goes(name.as_str())).cloned());
    names.iter().for_each(|name| drop(request.remove_header(name)));
}

/// HTTP/2 sends each cookie as a field of its own, and HTTP/1 allows one (RFC 9113, 8.2.3).
pub(super) fn join_cookies(request: &mut RequestHeader) -> Result<()> {
    let cookies = request.headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes);
    let joined = Vec::from_iter(cookies).join(&b"; "[..]);
    if joined.is_empty() { Ok(()) } else { request.insert_header(header::COOKIE, joined) }
}

/// Looking costs far less than writing, and the client has mostly sent the same.
fn set_unless_so(request: &mut RequestHeader, name: HeaderName, value: &str) -> Result<()> {
    let is_so = request.headers.get_all(&name).iter().eq([value]);
    if is_so { Ok(()) } else { request.insert_header(name, value) }
}

/// Refuses a path that could not be sent as the client meant it. `path` is the normalised one.
pub(super) fn check_path(raw: &str, path: &str) -> Result<(), Problem> {
    if path.contains(char::REPLACEMENT_CHARACTER) && clients_spelling(raw, path).is_none() {
        return Err(Problem::new(400, "invalid_path", "a path that is rewritten must be UTF-8"));
    }
    Ok(())
}

/// The client's own spelling of the normalised `path`, unless it could be read in two ways.
pub(super) fn clients_spelling<'a>(raw: &'a str, path: &str) -> Option<&'a str> {
    if raw == path && !raw.contains(['%', '\\']) {
        return Some(raw);
    }
    let after_backend = raw.strip_prefix("/backends/").and_then(|it| it.get(it.find('/')?..));
    let spells_it = |raw: &&str| normalise_path(raw).is_some_and(|it| it == path);
    [raw].into_iter().chain(after_backend).find(spells_it).filter(|raw| !has_dot_segments(raw))
}

fn set_path(to: &Addressing<'_>, client: &Uri, request: &mut RequestHeader) -> Result<()> {
    let path = match (to.payload.path, to.api) {
        (Some(path), _) => path.into(),
        (None, None) => clients_spelling(client.path(), to.path)
            .map_or_else(|| encode_path(to.path), Into::into),
        (None, Some(_)) if to.path != "/" => encode_path(to.path.trim_end_matches('/')),
        _ => encode_path(to.path),
    };
    let address = &to.backend.member.spec.address;
    let query = to.client_request.alterations.query.as_deref().or(client.query());
    set_target(request, &address.base_path, address.after_base(&path), query)
}

/// `request` has the client's target so far. An empty `query` is none, unless the client sent it so.
pub(super) fn set_target(
    request: &mut RequestHeader,
    base: &str,
    path: &str,
    query: Option<&str>,
) -> Result<()> {
    let query = query.filter(|it| !it.is_empty() || request.uri.query() == Some(""));
    let is_plain = base.is_empty() && query.is_none() && request.uri.authority().is_none();
    if !is_plain || request.raw_path() != path.as_bytes() {
        let target = [base, path, query.map_or("", |_| "?"), query.unwrap_or("")].concat();
        let uri = target.try_into().or_err(ErrorType::InvalidHTTPHeader, "the path cannot be sent");
        request.set_uri(uri?);
    }
    Ok(())
}

fn add_forwarded(request: &mut RequestHeader, session: &Session, is_tls: bool) -> Result<()> {
    let client = session.req_header();
    // Few requests have any, and one pass costs less than three look-ups.
    let is_forwarded = client.headers.keys().any(|name| name.as_str().starts_with("x-forwarded-"));
    let has = |name: &str| is_forwarded && client.headers.contains_key(name);
    if let Some(address) = peer_address(session) {
        let mut chain = Vec::new();
        for earlier in is_forwarded.then(|| client.headers.get_all(FORWARDED_FOR)).iter().flatten()
        {
            chain.extend([earlier.as_bytes(), b", "].concat());
        }
        push_ip(&mut chain, address.ip().to_canonical());
        request.insert_header(FORWARDED_FOR, chain)?;
    }
    if let Some(host) = access::authority(client).filter(|_| !has(FORWARDED_HOST)) {
        request.insert_header(FORWARDED_HOST, host)?;
    }
    if !has(FORWARDED_PROTO) {
        let scheme = if is_tls { "https" } else { "http" };
        request.insert_header(FORWARDED_PROTO, HeaderValue::from_static(scheme))?;
    }
    Ok(())
}

/// The gateway's own keys never reach an engine. Other credentials do, if it has no key.
fn set_credentials(to: &Addressing<'_>, request: &mut RequestHeader) -> Result<()> {
    let (settings, backend_key) =
        (&to.client_request.settings, to.backend.member.spec.api_key.as_ref());
    let is_ours = settings.asks_for_keys()
        || (settings.admin_key.is_some() && presents_key(&request.headers, &settings.admin_key));
    if is_ours || backend_key.is_some() {
        KEY_HEADERS.iter().for_each(|name| drop(request.remove_header(*name)));
    }
    let AssignedBackend { engine, member, replica, .. } = to.backend;
    if to.client_request.alterations.key_use.withholds(*engine, &member.spec, replica) {
        return Ok(());
    }
    let token = match backend_key {
        Some(key) => key.expose().as_bytes(),
        // vLLM reads only the bearer token, and Anthropic's clients send only `x-api-key`.
        None if to.api.is_some_and(Api::takes_x_api_key)
            && !request.headers.contains_key(header::AUTHORIZATION) =>
        {
            request.headers.get("x-api-key").map_or(&[][..], HeaderValue::as_bytes)
        }
        None => &[],
    };
    if token.is_empty() {
        return Ok(());
    }
    let value = [b"Bearer ", token].concat();
    request.insert_header(header::AUTHORIZATION, value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cookies_become_one_line() {
        let mut request = RequestHeader::build("GET", b"/", None).unwrap();
        for cookie in ["a=1", "b=2"] {
            request.append_header(header::COOKIE, cookie).unwrap();
        }
        join_cookies(&mut request).unwrap();
        assert!(request.headers.get_all(header::COOKIE).iter().eq(["a=1; b=2"]));
    }
}
