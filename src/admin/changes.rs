//! What the routes that change something have in common.

use std::sync::atomic::Ordering::Relaxed;

use http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::Rejection;
use crate::facts::Unavailable;
use crate::gateway::Gateway;

const LARGEST_BODY: usize = 16 << 10;

pub(super) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Rejection> {
    if body.len() > LARGEST_BODY {
        return Err(Rejection::new(StatusCode::PAYLOAD_TOO_LARGE, "the body is over 16 KiB"));
    }
    // serde would also take a list for a struct.
    let object = serde_json::from_slice::<Map<String, Value>>(body);
    let parsed = object.and_then(|it| serde_json::from_value(with_integers(it.into())));
    parsed.map_err(|error| Rejection::bad(format!("invalid body: {error}")))
}

/// To JSON Schema, and so to the API's description, 60.0 is an integer.
fn with_integers(value: Value) -> Value {
    let whole = value.as_f64().filter(|it| value.is_f64() && *it == (*it as u64) as f64);
    match value {
        Value::Object(all) => all.into_iter().map(|(name, it)| (name, with_integers(it))).collect(),
        other => whole.map_or(other, |it| (it as u64).into()),
    }
}

/// A change to a process that has passed on its state would be lost.
pub(super) fn check_not_handed_over(gateway: &Gateway) -> Result<(), Rejection> {
    match gateway.handing_over.load(Relaxed) {
        true => Err(Rejection::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "an upgrade is under way; try again",
        )),
        false => Ok(()),
    }
}

pub(super) fn check_room(gateway: &Gateway) -> Result<(), Rejection> {
    match gateway.register.is_full() {
        true => Err(Rejection::conflict("the most keys and backends that are kept have been made")),
        false => check_not_handed_over(gateway),
    }
}

pub(super) fn unsaved(cause: Unavailable) -> Rejection {
    let text =
        format!("it is done, but a restart would undo it: cannot write the database: {cause}");
    Rejection::new(StatusCode::INSUFFICIENT_STORAGE, text)
}
