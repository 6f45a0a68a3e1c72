//! The repairs by which a conversation moves between engines and a paid API.
//!
//! An engine cannot read what a paid API has sealed, and a paid API refuses reasoning that it did
//! not seal. So on Messages, thinking is turned off in a round of calls that an engine began.

use super::{has_reasoning, retain_parts};
use crate::api::Json;
use crate::api::neutral::{Content, Item, Part, Role};

/// Leaves reasoning as plain text, where it has any.
pub(super) fn unseal(turn: &mut Vec<Item<'_>>, speaks_ollama: bool) {
    retain_parts(turn, |part| {
        let Content::Reasoning(reasoning) = &mut part.content else { return true };
        // Ollama keeps plain text in the place of a seal, and reads it from there alone.
        if reasoning.is_plain || (speaks_ollama && !reasoning.is_sealed) {
            return true;
        }
        (reasoning.is_sealed, reasoning.is_plain, part.is_changed) = (false, true, true);
        reasoning.texts.iter().any(|text| !text.is_empty())
    });
}

/// Leaves only what a paid API has sealed.
pub(super) fn remove_open(turn: &mut Vec<Item<'_>>) {
    retain_parts(turn, |part| !matches!(&part.content, Content::Reasoning(it) if !it.is_sealed));
    // Engines leave blank text after their reasoning, which Anthropic refuses.
    let is_blank =
        |part: &Part<'_>| part.text().is_some_and(|it| Json::unescape(it).all(char::is_whitespace));
    for item in turn.iter_mut().filter(|item| item.role == Role::Assistant && item.has_calls()) {
        item.is_changed |=
            item.parts.extract_if(.., |part| !part.raw.is_null() && is_blank(part)).count() > 0;
    }
    // OpenAI ties its reasoning to the ids of the items after it, and refuses ids that it never gave.
    if !has_reasoning(turn) {
        for item in turn.iter_mut().filter(|item| item.role == Role::Assistant) {
            item.is_changed |= std::mem::take(&mut item.has_id);
        }
    }
}
