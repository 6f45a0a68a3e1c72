//! The routes that read the journal.

use serde_json::{Value, json};

use super::{Query, Rejection};
use crate::gateway::Gateway;
use crate::journal::{BackendSums, Range, Story, Sums, UnixMs};

const STORIES_LISTED: usize = 50;

pub(super) fn charts(gateway: &Gateway, query: &Query<'_>) -> Result<Value, Rejection> {
    let range = Range::named(query.text("range").as_deref().unwrap_or("10m"));
    let range = range.ok_or_else(|| Rejection::bad("range must be 10m, 1h or 24h"))?;
    let points = gateway.journal.charts.lock().since(range, query.number("since")?.unwrap_or(0));
    Ok(json!({
        "now_ms": gateway.unix_now(),
        "length_ms": range.length(),
        "step_ms": range.step(),
        "names": {"all": Sums::NAMES, "backends": BackendSums::NAMES},
        "points": points,
    }))
}

pub(super) fn events(gateway: &Gateway, query: &Query<'_>) -> Result<Value, Rejection> {
    Ok(json!(gateway.journal.events(query.number("since")?.unwrap_or(0))))
}

/// Those with an id, or else the latest that were slow or failed.
pub(super) fn stories(gateway: &Gateway, query: &Query<'_>) -> Result<Value, Rejection> {
    if let Some(id) = query.text("id") {
        return Ok(json!(explain(gateway, &id)));
    }
    let span = query.number("since")?.unwrap_or(0)..query.number("until")?.unwrap_or(UnixMs::MAX);
    Ok(json!(in_trouble(gateway, span)))
}

pub(crate) fn in_trouble(gateway: &Gateway, span: std::ops::Range<UnixMs>) -> Vec<Story> {
    gateway.journal.stories.lock().in_trouble(span, STORIES_LISTED)
}

/// The newest first.
pub(crate) fn explain(gateway: &Gateway, id: &str) -> Vec<Story> {
    let mut stories = gateway.journal.explain(id);
    if gateway.router.is_in_flight(id)
        && let Some(last) =
            gateway.router.history.decisions().iter().rfind(|it| *it.request_id == *id)
    {
        stories.insert(0, Story::under_way(gateway.unix_ms(last.at) as UnixMs, last));
    }
    if let Some(wait) = gateway.router.wait_of(id, gateway.now()) {
        stories.insert(0, Story::waiting(id, gateway.unix_now(), &wait));
    }
    stories
}
