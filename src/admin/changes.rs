//! The `/debug` routes that change something.

use std::sync::atomic::Ordering::Relaxed;

use http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Rejection;
use crate::gateway::{AddedBackend, Gateway};

pub(super) async fn add_backend(gateway: &Gateway, body: &[u8]) -> Result<Value, Rejection> {
    let backend: AddedBackend = parse(body)?;
    if let Some(field) = backend.unknown.keys().next() {
        return Err(Rejection::bad(format!(
            "unknown field {field:?}; keys and limits belong in the config file"
        )));
    }
    let settings = gateway.settings();
    super::pool_named(&settings, backend.pool.as_deref())?;
    let spec = backend.spec(&settings).map_err(|error| Rejection::bad(error.to_string()))?;
    check_not_handed_over(gateway)?;
    gateway.fleet.add(spec).await.map_err(|error| Rejection::bad(error.to_string()))?;
    // The probe takes a while, and an upgrade may have begun without this backend.
    check_not_handed_over(gateway)?;
    log::info!("backend {} was added over HTTP", backend.id);
    save(gateway).await?;
    Ok(json!({"status": "ok", "id": backend.id}))
}

pub(super) async fn remove_backend(gateway: &Gateway, id: &str) -> Result<Value, Rejection> {
    check_not_handed_over(gateway)?;
    if !gateway.fleet.remove(id) {
        return Err(no_such_backend(id));
    }
    log::info!("backend {id:?} was removed over HTTP");
    save(gateway).await?;
    Ok(json!({"status": "ok", "id": id}))
}

/// Call before a change to the fleet is acknowledged.
async fn save(gateway: &Gateway) -> Result<(), Rejection> {
    gateway.save_fleet().await.map_err(|cause| {
        let text =
            format!("it is done, but a restart would undo it: cannot write the database: {cause}");
        Rejection::new(StatusCode::INSUFFICIENT_STORAGE, text)
    })
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Rejection> {
    serde_json::from_slice(body).map_err(|error| Rejection::bad(format!("invalid body: {error}")))
}

fn no_such_backend(id: &str) -> Rejection {
    Rejection::new(StatusCode::NOT_FOUND, format!("no backend {id:?}"))
}

/// A change to a process that has passed on its state would be lost.
fn check_not_handed_over(gateway: &Gateway) -> Result<(), Rejection> {
    match gateway.handing_over.load(Relaxed) {
        true => Err(Rejection::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "an upgrade is under way; try again",
        )),
        false => Ok(()),
    }
}
