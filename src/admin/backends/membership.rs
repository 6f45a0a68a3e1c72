//! Adding and removing backends.

use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::draining::check_not_last;
use super::showing::{BackendReply, one};
use crate::admin::changes::{check_not_handed_over, check_room, parse, unsaved};
use crate::admin::{Query, Rejection, pool_named};
use crate::config::{Address, BackendSpec, Secret, Tier};
use crate::fleet::CallError;
use crate::gateway::{AddedBackend, BACKEND, Gateway};
use crate::routing::is_part_of;

const ORIGINAL_FIELDS: [&str; 4] = ["model", "tier", "total_vram_mb", "free_vram_mb"];

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct NewBackend {
    url: String,
    id: Option<String>,
    pool: Option<String>,
    api_key: Option<String>,
    models: Option<Vec<String>>,
    weight: Option<u32>,
    max_conns: Option<u32>,
    backup: Option<bool>,
    paid: Option<bool>,
    requests_per_minute: Option<u32>,
    quota: Option<NewQuota>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct NewQuota {
    #[serde(skip_serializing_if = "Option::is_none")]
    tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cost: Option<f64>,
    per: String,
}

pub(in crate::admin) async fn add(
    gateway: &Gateway,
    body: &[u8],
) -> Result<BackendReply, Rejection> {
    let (mut new, settings) = (parse::<NewBackend>(body)?, gateway.settings());
    let address =
        Address::parse(&new.url).map_err(|error| Rejection::bad(format!("url: {error}")))?;
    let (key, id) = (new.api_key.take(), new.id.take().unwrap_or_else(|| id_for(&address)));
    let mut fields: Map<String, Value> = serde_json::from_value(json!(new)).unwrap_or_default();
    fields.retain(|name, value| !value.is_null() && !["url", "pool"].contains(&name.as_str()));
    let mut backend =
        AddedBackend { id, base_url: new.url, pool: new.pool, sealed_key: None, fields };
    if let Some(key) = key.as_deref().map(str::trim) {
        if ["env:", "file:", "${"].iter().any(|lead| key.starts_with(lead)) {
            return Err(Rejection::bad(
                "api_key is the key itself: a route reads no variable and no file",
            ));
        } else if key.is_empty() || !Secret::is_printable(key) {
            return Err(Rejection::bad("api_key is one line of printable ASCII"));
        } else if !backend.set_key(key, &settings) {
            return Err(Rejection::conflict(
                "set `storage_key` or `admin_key`, under which the key is stored",
            ));
        }
    }
    let spec = spec_of(gateway, &backend)?;
    let _turn = gateway.register.applying.lock().await;
    let (id, added) = (&backend.id, gateway.fleet.added());
    let present = || settings.backends.iter().chain(&added);
    // Under a second name, a drained engine would still get requests.
    let is_same = |it: &&BackendSpec| {
        let shares_a_pool = it
            .all_places()
            .iter()
            .any(|one| spec.places.iter().any(|other| one.upstream.id == other.upstream.id));
        let is_apart = !it.models.is_empty()
            && !spec.models.is_empty()
            && it.models.iter().all(|model| !spec.models.contains(model));
        it.address.to_string() == spec.address.to_string()
            && shares_a_pool
            && !is_apart
            && !spec.is_marked_paid()
    };
    if gateway.register.has(BACKEND, id) || present().any(|it| is_part_of(id, &it.id)) {
        return Err(Rejection::conflict(format!("the id {id} is in use")));
    } else if let Some(same) = present().find(is_same) {
        return Err(Rejection::conflict(format!("that engine is the backend {} already", same.id)));
    }
    join(gateway, &backend, spec).await?;
    one(gateway, id)
}

/// It replaces a backend of the same id: one of the file's, until the next reload.
pub(in crate::admin) async fn add_as_original(
    gateway: &Gateway,
    body: &[u8],
) -> Result<Value, Rejection> {
    let backend: AddedBackend = parse(body)?;
    let unknown =
        backend.fields.keys().map(String::as_str).find(|it| !ORIGINAL_FIELDS.contains(it));
    if let Some(field) = unknown.or(backend.sealed_key.as_ref().map(|_| "sealed_key")) {
        return Err(Rejection::bad(format!(
            "unknown field {field:?}; /admin/backends takes keys and limits"
        )));
    }
    if let Some(tier) = backend.fields.get("tier").filter(|it| !it.is_null()) {
        Tier::parse(tier.as_str().unwrap_or_default())
            .map_err(|why| Rejection::bad(format!("tier: {why}")))?;
    }
    let (spec, _turn) =
        (spec_of(gateway, &backend).map_err(as_original)?, gateway.register.applying.lock().await);
    join(gateway, &backend, spec).await.map_err(as_original)?;
    Ok(json!({"status": "ok", "id": backend.id}))
}

/// The original has one status for all that is wrong with a backend.
fn as_original(rejection: Rejection) -> Rejection {
    if rejection.status.is_client_error() { Rejection::bad(rejection.message) } else { rejection }
}

fn id_for(address: &Address) -> String {
    let text = address.to_string();
    let place =
        text.split_once("://").map_or(&*text, |(_, rest)| rest.split('/').next().unwrap_or(rest));
    let words =
        place.split(|c: char| !c.is_ascii_alphanumeric() && c != '.').filter(|it| !it.is_empty());
    format!("{:.100}", Vec::from_iter(words).join("-"))
}

fn spec_of(gateway: &Gateway, backend: &AddedBackend) -> Result<BackendSpec, Rejection> {
    let settings = gateway.settings();
    let spec = backend.spec(&settings).map_err(Rejection::bad)?;
    pool_named(&settings, backend.pool.as_deref())
        .map_err(|it| Rejection::not_found(it.message))?;
    if gateway.listens_at(&spec.address) {
        return Err(Rejection::new(
            StatusCode::FORBIDDEN,
            format!("{} is the gateway's own address", spec.address),
        ));
    }
    Ok(spec)
}

async fn join(
    gateway: &Gateway,
    backend: &AddedBackend,
    spec: BackendSpec,
) -> Result<(), Rejection> {
    check_room(gateway)?;
    gateway.fleet.add(spec).await.map_err(|error| match error {
        CallError::Misconfigured(why) => Rejection::new(StatusCode::FORBIDDEN, why),
        error => Rejection::conflict(error.to_string()),
    })?;
    if is_of_file(gateway, &backend.id) {
        // The probe takes a while, and an upgrade may have begun without this backend.
        return check_not_handed_over(gateway);
    }
    gateway.enter(BACKEND, &backend.id, Some(backend)).await.map_err(unsaved)
}

fn is_of_file(gateway: &Gateway, id: &str) -> bool {
    gateway.settings().backends.iter().any(|it| is_part_of(id, &it.id))
}

pub(in crate::admin) async fn remove(
    gateway: &Gateway,
    id: &str,
    query: &Query<'_>,
) -> Result<Value, Rejection> {
    let (is_forced, _turn) = (query.flag("force")?, gateway.register.applying.lock().await);
    if is_of_file(gateway, id) {
        return Err(Rejection::conflict(format!(
            "{id} is listed in the config file: drain it, or remove it there"
        )));
    } else if !is_forced {
        check_not_last(gateway, id)?;
    }
    leave(gateway, id).await?;
    Ok(json!({"id": id}))
}

/// One of the file's comes back at the next reload.
pub(in crate::admin) async fn remove_as_original(
    gateway: &Gateway,
    id: &str,
) -> Result<Value, Rejection> {
    let _turn = gateway.register.applying.lock().await;
    leave(gateway, id).await?;
    Ok(json!({"status": "ok", "id": id}))
}

async fn leave(gateway: &Gateway, id: &str) -> Result<(), Rejection> {
    check_not_handed_over(gateway)?;
    match (gateway.fleet.remove(id), gateway.register.has(BACKEND, id)) {
        (_, true) => gateway.enter(BACKEND, id, None::<()>).await.map_err(unsaved),
        (true, false) => Ok(()),
        (false, false) => Err(Rejection::not_found(format!("no backend {id:?}"))),
    }
}
