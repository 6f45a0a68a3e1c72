//! Removes the line that keeps Claude Code's sessions from sharing their system prompt.

use crate::api::Json;
use crate::api::neutral::{Content, Item, Part};

/// Claude Code puts this at the head of its system prompt, with a value for each session.
const BILLING_LINE: &str = "x-anthropic-billing-header";

pub(super) fn remove(turn: &mut Vec<Item<'_>>) {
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
