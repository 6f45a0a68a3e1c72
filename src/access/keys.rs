//! The keys that clients present.

use std::sync::Arc;

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue};
use subtle::{Choice, ConstantTimeEq};

use crate::api::Problem;
use crate::config::{ClientSpec, Secret, Settings, Variables};

/// Every header in which a client may present a key.
pub(crate) const KEY_HEADERS: [&str; 3] = ["authorization", "x-api-key", "x-dio-api-key"];

/// The client that a request is from. `None` is the unnamed one.
pub(crate) fn identify(
    settings: &Settings,
    request: &Variables<'_>,
) -> Result<Option<Arc<ClientSpec>>, Problem> {
    if !settings.asks_for_keys() {
        return Ok(None);
    }
    let (clients, headers) = (&settings.clients, request.headers);
    let header = settings.client_header.as_ref().filter(|_| request.is_from_trusted_proxy);
    // A proxy that adds to the client's own header, instead of replacing it, comes last.
    if let Some(name) = header.and_then(|header| headers.get_all(header).iter().next_back()) {
        let client = str::from_utf8(name.as_bytes()).ok().and_then(|name| clients.named(name));
        let unknown =
            || Problem::new(403, "unknown_client", "the proxy names no configured client");
        return client.map(|client| Some(client.clone())).ok_or_else(unknown);
    }
    let mut keys = offered_keys(headers).into_iter().flatten().filter(|_| !clients.is_empty());
    match keys.find_map(|key| clients.with_key(key)) {
        Some(client) => Ok(Some(client.clone())),
        None if presents_key(headers, &settings.client_keys) => Ok(None),
        None => Err(unauthorized()),
    }
}

pub(super) fn unauthorized() -> Problem {
    Problem::new(401, "unauthorized", "the API key is missing or wrong")
}

/// Whether the request carries one of `keys`. The time taken does not depend on their contents.
pub(crate) fn presents_key<'a>(
    headers: &HeaderMap,
    keys: impl IntoIterator<Item = &'a Secret>,
) -> bool {
    let offered = offered_keys(headers);
    let mut found = Choice::from(0);
    for key in keys {
        for offer in offered.iter().flatten() {
            found |= key.expose().as_bytes().ct_eq(offer);
        }
    }
    found.into()
}

fn offered_keys(headers: &HeaderMap) -> [Option<&[u8]>; 3] {
    let bearer = headers.get(AUTHORIZATION).and_then(|value| {
        let (scheme, token) = value.as_bytes().split_at_checked("bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"bearer ").then_some(token.trim_ascii())
    });
    let plain = |name| headers.get(name).map(HeaderValue::as_bytes);
    [bearer, plain(KEY_HEADERS[1]), plain(KEY_HEADERS[2])]
}
