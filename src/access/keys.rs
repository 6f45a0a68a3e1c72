//! Who a request is from: by its key, its token, or a trusted proxy's word.

use std::collections::HashMap;

use arc_swap::ArcSwapOption;
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use subtle::{Choice, ConstantTimeEq};

use super::identity::{Identity, no_client};
use super::tokens::{Issuer, UNKNOWN_SIGNER, is_token};
use crate::api::Problem;
use crate::config::{KeyHash, Person, Secret, Settings, Variables, check_user_name};

/// Every header in which a client may present a key.
pub(crate) const KEY_HEADERS: [&str; 3] = ["authorization", "x-api-key", "x-dio-api-key"];

/// What proves who somebody is, beside the settings.
#[derive(Default)]
pub(crate) struct Credentials {
    pub(crate) issued: RwLock<HashMap<KeyHash, IssuedKey>>,
    pub(crate) issuer: ArcSwapOption<Issuer>,
}

/// A key that the admin API has made. Its times are in seconds since 1970.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct IssuedKey {
    pub(crate) hash: KeyHash,
    pub(crate) client: String,
    pub(crate) user: Option<String>,
    pub(crate) created_s: u64,
    pub(crate) expires_s: Option<u64>,
}

impl Credentials {
    pub(crate) fn identify(
        &self,
        settings: &Settings,
        request: &Variables<'_>,
        unix_s: f64,
    ) -> Result<Identity, Problem> {
        if !settings.asks_for_keys() {
            return Ok(Identity::default());
        }
        // A proxy that adds to the client's own header, instead of replacing it, comes last.
        let told = |header: &Option<String>| {
            let header = header.as_ref().filter(|_| request.is_from_trusted_proxy)?;
            Some(String::from_utf8_lossy(
                request.headers.get_all(header).iter().next_back()?.as_bytes(),
            ))
        };
        let (clients, by_key) =
            (&settings.clients, || self.by_key(settings, request.headers, unix_s));
        let named = told(&settings.client_header)
            .map(|name| {
                clients
                    .named(&name)
                    .cloned()
                    .ok_or_else(|| no_client("the proxy names no configured client".into()))
            })
            .transpose()?;
        let Some(user) = told(&settings.user_header).filter(|user| !user.is_empty()) else {
            return named
                .map_or_else(by_key, |client| Ok(Identity { client: Some(client), person: None }));
        };
        check_user_name(&user).map_err(|why| no_client(why.into()))?;
        let groups = told(&settings.groups_header).unwrap_or_default();
        let by_groups = || clients.of_groups(groups.split(',').map(str::trim)).cloned();
        // A chat page has one key for all of its users.
        let client = named.or_else(by_groups).or_else(|| by_key().ok()?.client);
        Identity::of_person(&user, client.as_ref())
    }

    fn by_key(
        &self,
        settings: &Settings,
        headers: &HeaderMap,
        unix_s: f64,
    ) -> Result<Identity, Problem> {
        let (clients, mut refusal) = (&settings.clients, None);
        for key in offered_keys(headers).into_iter().flatten().filter(|_| !clients.is_empty()) {
            let hash = KeyHash::of(key);
            if let Some(client) = clients.with_key(hash) {
                return Ok(Identity { client: Some(client.clone()), person: None });
            }
            let found = match is_token(key) {
                true => self.by_token(settings, key, hash, unix_s),
                false => self.issued.read().get(&hash).map(|it| it.identify(settings, unix_s)),
            };
            match found {
                Some(Ok(identity)) => return Ok(identity),
                Some(Err(problem)) => _ = refusal.get_or_insert(problem),
                None => {}
            }
        }
        match presents_key(headers, &settings.client_keys) {
            true => Ok(Identity::default()),
            false => Err(refusal.unwrap_or_else(unauthorized)),
        }
    }

    fn by_token(
        &self,
        settings: &Settings,
        token: &[u8],
        hash: KeyHash,
        unix_s: f64,
    ) -> Option<Result<Identity, Problem>> {
        let (rule, issuer) = (settings.jwt.as_ref()?, self.issuer.load());
        Some(match issuer.as_ref().filter(|it| it.rule == *rule) {
            Some(issuer) => issuer.identify(token, hash, &settings.clients, unix_s),
            None => Err(Problem::new(
                503,
                UNKNOWN_SIGNER,
                "the token cannot be checked, as the issuer's keys cannot be had",
            )),
        })
    }
}

impl IssuedKey {
    fn identify(&self, settings: &Settings, unix_s: f64) -> Result<Identity, Problem> {
        if self.expires_s.is_some_and(|expires| unix_s >= expires as f64) {
            return Err(Problem::new(401, "key_expired", "the API key has expired"));
        }
        let client = settings.clients.named(&self.client).ok_or_else(unauthorized)?;
        let person = self.user.as_ref().map(|name| Person::new(name, client));
        Ok(Identity { client: Some(client.clone()), person })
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
