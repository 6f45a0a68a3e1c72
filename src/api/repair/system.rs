//! The repairs of system messages.

use crate::api::Json;
use crate::api::neutral::{Content, Item, Part, Role};

/// Claude Code puts this at the head of its system prompt, with a value for each session.
const BILLING_LINE: &str = "x-anthropic-billing-header";

pub(super) fn remove_billing_line(turn: &mut Vec<Item<'_>>) {
    turn.retain_mut(|item| {
        let has_line = |part: &Part<'_>| part.text().is_some_and(|it| it.starts_with(BILLING_LINE));
        if !item.role.instructs() || !item.parts.iter().any(has_line) {
            return true;
        }
        item.parts.retain_mut(|part| {
            while let Some(rest) = part.text().and_then(|text| text.strip_prefix(BILLING_LINE)) {
                (part.content, part.is_changed) = (Content::Text(after_line(rest)), true);
            }
            !part.is_changed || part.text() != Some("")
        });
        item.is_changed = true;
        !item.parts.is_empty()
    });
}

/// The line is a list of `key=value;`. A proxy may have joined the next block to it with no break.
fn after_line(text: &str) -> &str {
    let is_value = |pair: &str| {
        pair.contains('=') && !pair.trim_start_matches([':', ' ']).contains([' ', '\\'])
    };
    let pairs = text.split_inclusive(';').take_while(|pair| pair.ends_with(';') && is_value(pair));
    let rest = text.get(pairs.map(str::len).sum()..).unwrap_or_default();
    let mut line = Json::unescape(rest);
    let has_words =
        line.by_ref().take_while(|&c| c != '\n').skip(1).filter(|&c| c == ' ').count() > 0;
    if has_words && rest.len() < text.len() { rest } else { line.rest() }
}

/// Leaves no system message but one at the head of the conversation.
///
/// A later one joins the user's message or result before it. Between a call and its result it waits
/// for that result, and with nothing to join it becomes a message of the user's.
pub(super) fn fold(turn: Vec<Item<'_>>, is_first: bool, follows_stored: bool) -> Vec<Item<'_>> {
    let is_message = |item: &Item<'_>| item.role.instructs() && !has_tools(&item.parts);
    if !turn.iter().any(is_message) {
        return turn;
    }
    let mut folded: Vec<Item<'_>> = Vec::with_capacity(turn.len());
    let (mut is_leading, mut head, mut waiting) = (is_first, None, Vec::new());
    for mut item in turn {
        if !is_message(&item) {
            is_leading &= item.role.instructs();
            if takes_text(&item) && !waiting.is_empty() {
                append(&mut item, std::mem::take(&mut waiting));
            }
            folded.push(item);
            continue;
        }
        // A stored conversation stands between the request's system field and its list.
        is_leading &= !follows_stored || item.raw.is_null();
        is_leading &= head.is_none() || item.parts.iter().all(|part| part.text().is_some());
        match (is_leading, head.and_then(|at| folded.get_mut(at))) {
            (true, Some(head)) => append(head, item.parts),
            (true, None) => {
                item.is_changed |= std::mem::replace(&mut item.role, Role::System) != Role::System;
                head = Some(folded.len());
                folded.push(item);
            }
            (false, _) => match folded.last_mut().filter(|last| takes_text(last)) {
                Some(last) => append(last, item.parts),
                None => waiting.append(&mut item.parts),
            },
        }
    }
    let mut own = Item::new(Role::User, Vec::new(), Json::default());
    append(&mut own, waiting);
    folded.extend(Some(own).filter(|own| !own.parts.is_empty()));
    folded
}

/// The result of a search for tools is a list of them, and has no place for text.
fn takes_text(item: &Item<'_>) -> bool {
    item.role == Role::User && !item.results().any(|result| has_tools(&result.parts))
}

fn has_tools(parts: &[Part<'_>]) -> bool {
    parts.iter().any(|part| matches!(part.content, Content::Tools(_)))
}

fn append<'a>(item: &mut Item<'a>, parts: Vec<Part<'a>>) {
    let moved =
        parts.into_iter().filter(|part| part.text() != Some("")).map(|part| match part.text() {
            Some(text) => Content::Text(text).into(),
            None => part,
        });
    item.is_changed = true;
    match item.parts.last_mut() {
        Some(Part { content: Content::Result(result), is_changed, .. }) => {
            result.parts.extend(moved);
            *is_changed = true;
        }
        _ => item.parts.extend(moved),
    }
}
