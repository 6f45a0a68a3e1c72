//! The repairs for templates that take their roles in one order alone.
//!
//! A late system message joins the user's message or tool result before it. Between a call and its
//! result it joins that result, and with nothing to join it becomes a user message. Where roles
//! must take turns, a user's messages in a row become one.

use crate::api::Json;
use crate::api::neutral::{Content, Item, Part, Role};

/// Leaves no system message but one at the head of the conversation.
///
/// A later one joins the user's message or result before it. Between a call and its result it waits
/// for that result, and with nothing to join it becomes a message of the user's.
pub(super) fn fold_system(
    turn: Vec<Item<'_>>,
    is_first: bool,
    follows_stored: bool,
) -> Vec<Item<'_>> {
    let is_message = |item: &Item<'_>| item.role.instructs() && !has_tools(&item.parts);
    if !turn.iter().any(is_message) {
        return turn;
    }
    let mut folded: Vec<Item<'_>> = Vec::with_capacity(turn.len());
    let (mut is_leading, mut head, mut waiting) = (is_first, None, Vec::new());
    let has_calls = turn.iter().any(Item::has_calls);
    for mut item in turn {
        if !is_message(&item) {
            is_leading &= item.role.instructs();
            match std::mem::take(&mut waiting) {
                parts if !has_calls => folded.extend(as_users(parts)),
                parts if takes_text(&item) && !parts.is_empty() => append(&mut item, parts),
                parts => waiting = parts,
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
    folded.extend(as_users(waiting));
    folded
}

fn as_users(parts: Vec<Part<'_>>) -> Option<Item<'_>> {
    let mut own = Item::new(Role::User, Vec::new(), Json::default());
    append(&mut own, parts);
    Some(own).filter(|own| !own.parts.is_empty())
}

/// Adds what the user says to the message or result before it, so that the roles take turns.
pub(super) fn join_users(turn: Vec<Item<'_>>) -> Vec<Item<'_>> {
    let mut joined: Vec<Item<'_>> = Vec::with_capacity(turn.len());
    for mut item in turn {
        match joined.last_mut().filter(|last| takes_text(last)) {
            _ if !takes_text(&item) => {}
            _ if item.has_results() => {
                let is_said = |part: &mut Part<'_>| !matches!(part.content, Content::Result(_));
                let said: Vec<_> = item.parts.extract_if(.., is_said).collect();
                if !said.is_empty() {
                    append(&mut item, said);
                }
            }
            Some(last) if last.has_results() || last.raw.get("name") == item.raw.get("name") => {
                append(last, item.parts);
                continue;
            }
            // Two people's words must not become one's.
            _ => {}
        }
        joined.push(item);
    }
    joined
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
