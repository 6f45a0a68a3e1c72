//! The routes that read the journal.

use std::sync::Weak;

use serde_json::{Value, json};

use super::{Query, Rejection};
use crate::gateway::{Gateway, Watchable};
use crate::journal::{BackendSums, Range, RequestUnderWay, Story, StoryFilter, Sums};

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
    let filter = StoryFilter {
        open: query.flag("open")?,
        since: query.number("since")?.unwrap_or(0),
        until: query.number("until")?,
        client: query.text("client"),
        backend: query.text("backend"),
    };
    Ok(json!(list_stories(gateway, &filter)))
}

/// Of those that are open, the overdue come first, and then the oldest.
pub(crate) fn list_stories(gateway: &Gateway, filter: &StoryFilter) -> Vec<Story> {
    if !filter.open {
        return gateway.journal.stories.lock().in_trouble(filter, STORIES_LISTED);
    }
    let mut open = gateway.watched.glances();
    open.sort_by_key(|(it, _)| (!it.glance.is_overdue, it.arrived));
    let stories = open.iter().filter_map(|it| story_so_far(it, None));
    stories.filter(|it| filter.takes(it)).take(STORIES_LISTED).collect()
}

/// The newest first.
pub(crate) fn explain(gateway: &Gateway, id: &str) -> Vec<Story> {
    let (open, wait) =
        (gateway.watched.glances(), gateway.router.switcher().wait_of(id, gateway.now()));
    let open = open.iter().filter(|(it, _)| *it.id == *id).take(STORIES_LISTED);
    let open = open.filter_map(|it| story_so_far(it, wait.as_ref().map(|wait| wait.why)));
    open.chain(gateway.journal.explain(id)).collect()
}

fn story_so_far(
    (open, request): &(RequestUnderWay, Weak<dyn Watchable>),
    why: Option<&str>,
) -> Option<Story> {
    Some(Story::under_way(&request.upgrade()?.facts(), open.glance, why))
}
