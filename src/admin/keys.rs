//! `/admin/keys`

use std::time::{Duration, SystemTime};

use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Rejection;
use super::changes::{check_not_handed_over, check_room, parse, unsaved};
use crate::access::IssuedKey;
use crate::config::{KeyHash, Secret, Settings, check_user_name, new_client_key};
use crate::gateway::Gateway;

pub(crate) const KEY_ID_DIGITS: usize = 16;
/// A hundred years.
const LONGEST_LIFE_S: u64 = 3_155_760_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewKey {
    client: String,
    user: Option<String>,
    expires_in: Option<u64>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct KeyReply {
    pub(crate) id: String,
    pub(crate) client: String,
    pub(crate) user: Option<String>,
    pub(crate) created_at: String,
    pub(crate) expires_at: Option<String>,
    /// Only when it is made.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) key: Option<String>,
}

impl KeyReply {
    fn of((id, IssuedKey { client, user, created_s, expires_s, .. }): (String, IssuedKey)) -> Self {
        let time = |s: u64| {
            let at = SystemTime::UNIX_EPOCH + Duration::from_secs(s.min(2 * LONGEST_LIFE_S));
            humantime::format_rfc3339_seconds(at).to_string()
        };
        Self {
            id,
            client,
            user,
            created_at: time(created_s),
            expires_at: expires_s.map(time),
            key: None,
        }
    }
}

pub(super) fn list(gateway: &Gateway) -> Value {
    json!({"keys": Vec::from_iter(gateway.register.keys().into_iter().map(KeyReply::of))})
}

pub(super) async fn add(gateway: &Gateway, body: &[u8]) -> Result<Value, Rejection> {
    let NewKey { client, user, expires_in } = parse(body)?;
    user.as_deref().map(check_user_name).transpose().map_err(Rejection::bad)?;
    if expires_in.is_some_and(|it| !(1..=LONGEST_LIFE_S).contains(&it)) {
        return Err(Rejection::bad("a key lasts from a second to 100 years, or for ever"));
    } else if gateway.settings().clients.named(&client).is_none() {
        return Err(Rejection::not_found(format!("no client {client:?}; list it under `clients`")));
    }
    check_room(gateway)?;
    let key =
        new_client_key().map_err(|why| Rejection::new(StatusCode::INTERNAL_SERVER_ERROR, why))?;
    let (hash, now) = (KeyHash::of(key.as_bytes()), gateway.unix_now());
    let expires_s = expires_in.map(|it| now.div_ceil(1000) + it);
    let (id, issued) = (
        format!("{:0KEY_ID_DIGITS$x}", fastrand::u64(..)),
        IssuedKey { hash, client, user, created_s: now / 1000, expires_s },
    );
    if let Err(cause) = gateway.issue_key(&id, &issued).await {
        // Nobody gets it, so it must not be listed.
        gateway.revoke_key(&id).await;
        return Err(Rejection::new(
            StatusCode::INSUFFICIENT_STORAGE,
            format!("cannot write the database: {cause}"),
        ));
    }
    Ok(json!(KeyReply { key: Some(key), ..KeyReply::of((id, issued)) }))
}

pub(super) async fn revoke(gateway: &Gateway, id: &str) -> Result<Value, Rejection> {
    check_not_handed_over(gateway)?;
    let hash = id.parse::<KeyHash>().ok();
    let keys = if hash.is_some() { gateway.register.keys() } else { Vec::new() };
    let id = keys.iter().find(|(_, key)| Some(key.hash) == hash).map_or(id, |(id, _)| id);
    let revoked = gateway.revoke_key(id).await;
    revoked.ok_or_else(|| why_not_revoked(&gateway.settings(), hash))?.map_err(unsaved)?;
    Ok(json!({"id": id}))
}

fn why_not_revoked(settings: &Settings, hash: Option<KeyHash>) -> Rejection {
    let is_it = |key: &Secret| Some(KeyHash::of(key.expose().as_bytes())) == hash;
    let place = match hash.and_then(|hash| settings.clients.with_key(hash)) {
        Some(client) => format!("the client {:?}", client.name),
        None if settings.client_keys.iter().any(is_it) => "`client_keys`".into(),
        None => return Rejection::not_found("no key has that id; `dio key list` shows the ids"),
    };
    Rejection::conflict(format!("that key is in the config: remove it from {place}, and reload"))
}
