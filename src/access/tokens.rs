//! Signed tokens (JWT) of one issuer.
//!
//! A token is refused if it is unsigned, signed with a shared secret, or lacks `exp` or the user's
//! claim. With `user_claim: email`, so is one that has `email_verified: false`.

use std::sync::Arc;

use base64::Engine as _;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use hashlink::LruCache;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Validation};
use parking_lot::Mutex;
use serde_json::Value;

use super::identity::Identity;
use crate::api::Problem;
use crate::config::{Clients, ClientsStamp, Jwt, KeyHash, check_user_name};

/// The code of a refusal that newer keys may undo.
pub(crate) const UNKNOWN_SIGNER: &str = "unknown_signing_key";
/// A client sends its token with each request, and a signature takes longer than the rest.
const REMEMBERED: usize = 100_000;
const LONGEST_TOKEN: usize = 64 << 10;
const MOST_KEYS: usize = 100;
/// The issuer's clock may be ahead.
const EARLY_BY_S: f64 = 60.0;

/// It is replaced when its keys or its settings change, so nothing stale is remembered.
pub(crate) struct Issuer {
    pub(crate) rule: Arc<Jwt>,
    /// A JSON Web Key Set.
    pub(crate) published: String,
    keys: Vec<(Option<String>, DecodingKey)>,
    checked: Mutex<LruCache<KeyHash, CheckedToken>>,
}

struct CheckedToken {
    identity: Identity,
    expires_s: f64,
    /// Those among which its groups have chosen.
    clients: ClientsStamp,
}

/// Whether a key has the form of one: a JSON object, and two more parts.
pub(super) fn is_token(key: &[u8]) -> bool {
    key.starts_with(b"ey") && memchr::memchr_iter(b'.', key).count() == 2
}

fn refused(why: &str) -> Problem {
    Problem::new(401, "invalid_token", format!("the token is refused: {why}"))
}

impl Issuer {
    /// Keys of a kind that is not known are passed over. So are shared secrets, which nobody
    /// publishes on purpose.
    pub(crate) fn new(rule: Arc<Jwt>, published: String) -> Result<Self, &'static str> {
        super::signatures::install();
        let set: Value = serde_json::from_str(&published).map_err(|_| "they are not JSON")?;
        let keys = set["keys"].as_array().into_iter().flatten().filter_map(|key| {
            let key: Jwk = serde_json::from_value(key.clone()).ok()?;
            let usable = DecodingKey::from_jwk(&key)
                .ok()
                .filter(|it| it.family() != AlgorithmFamily::Hmac)?;
            (key.common.public_key_use != Some(PublicKeyUse::Encryption))
                .then_some((key.common.key_id, usable))
        });
        let keys = Vec::from_iter(keys.take(MOST_KEYS));
        if keys.is_empty() {
            return Err("they have no RSA, EC or Ed25519 key for signing");
        }
        Ok(Self { rule, published, keys, checked: Mutex::new(LruCache::new(REMEMBERED)) })
    }

    pub(super) fn identify(
        &self,
        token: &[u8],
        hash: KeyHash,
        clients: &Clients,
        unix_s: f64,
    ) -> Result<Identity, Problem> {
        if let Some(checked) = self.checked.lock().get(&hash)
            && unix_s < checked.expires_s
            && clients.bears(&checked.clients)
        {
            return Ok(checked.identity.clone());
        }
        let claims = self.verify(token)?;
        let expires_s = claims["exp"].as_f64().ok_or_else(|| refused("it has no `exp`"))?;
        if unix_s >= expires_s {
            return Err(Problem::new(401, "token_expired", "the token has expired"));
        } else if claims
            .get("nbf")
            .is_some_and(|it| it.as_f64().is_none_or(|it| unix_s < it - EARLY_BY_S))
        {
            return Err(refused("it is not valid yet"));
        }
        let groups = claim(&claims, &self.rule.groups_claim);
        let groups = groups.as_array().map_or(std::slice::from_ref(groups), Vec::as_slice);
        let client = clients.of_groups(groups.iter().filter_map(Value::as_str));
        let identity = Identity::of_person(&self.user(&claims)?, client)?;
        self.checked.lock().insert(
            hash,
            CheckedToken { identity: identity.clone(), expires_s, clients: clients.stamp() },
        );
        Ok(identity)
    }

    /// Checks all but its times, since the library would read the clock.
    fn verify(&self, token: &[u8]) -> Result<Value, Problem> {
        if token.len() > LONGEST_TOKEN {
            return Err(refused("it is over 64 KiB"));
        }
        let header =
            jsonwebtoken::decode_header(token).map_err(|_| refused(why_unreadable(token)))?;
        if header.alg.family() == AlgorithmFamily::Hmac {
            return Err(refused(
                "it is signed with a shared secret, and not with the issuer's key",
            ));
        }
        let mut validation = Validation::new(header.alg);
        (validation.validate_exp, validation.validate_nbf) = (false, false);
        validation.set_required_spec_claims(&["iss", "aud"]);
        validation.set_issuer(&[&self.rule.issuer]);
        validation.set_audience(&self.rule.audience);
        let is_named =
            |id: &Option<String>| header.kid.is_none() || id.is_none() || *id == header.kid;
        let mut why = "it is signed with a key that the issuer does not publish";
        for (_, key) in
            self.keys.iter().filter(|(id, key)| is_named(id) && key.family() == header.alg.family())
        {
            match jsonwebtoken::decode(token, key, &validation).map_err(|error| error.into_kind()) {
                Ok(token) => return Ok(token.claims),
                Err(ErrorKind::InvalidSignature) => why = "its signature is wrong",
                Err(ErrorKind::InvalidIssuer) => return Err(refused("it is from another issuer")),
                Err(ErrorKind::InvalidAudience) => {
                    return Err(refused("it is for another audience"));
                }
                Err(ErrorKind::MissingRequiredClaim(name)) => {
                    return Err(refused(&format!("it has no `{name}`")));
                }
                Err(_) => return Err(refused("it is malformed")),
            }
        }
        // An issuer may also put a new key under an old name.
        Err(Problem { code: UNKNOWN_SIGNER, ..refused(why) })
    }

    fn user(&self, claims: &Value) -> Result<String, Problem> {
        let name = match claim(claims, &self.rule.user_claim) {
            Value::String(name) => name.clone(),
            Value::Number(number) => number.to_string(),
            _ => return Err(refused(&format!("it has no `{}`", self.rule.user_claim))),
        };
        // Anybody can sign up with another's address.
        if self.rule.user_claim == "email" && claims["email_verified"] == false {
            return Err(refused("its `email` is not verified"));
        }
        check_user_name(&name).map(|()| name).map_err(refused)
    }
}

/// A name with dots may also be a path, as Keycloak's `realm_access.roles` is.
fn claim<'a>(claims: &'a Value, name: &str) -> &'a Value {
    claims.get(name).unwrap_or_else(|| name.split('.').fold(claims, |at, part| &at[part]))
}

fn why_unreadable(token: &[u8]) -> &'static str {
    let header = token.split(|&byte| byte == b'.').next().unwrap_or_default();
    let header = BASE64_URL_SAFE_NO_PAD.decode(header).unwrap_or_default();
    match serde_json::from_slice::<Value>(&header).unwrap_or_default()["alg"].as_str() {
        Some(algorithm) if algorithm.eq_ignore_ascii_case("none") => "it is not signed",
        Some(_) => "its algorithm is not supported",
        None => "it is malformed",
    }
}
