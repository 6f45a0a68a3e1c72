//! Gives tool calls ids that every server takes. Engines repeat theirs from turn to turn, or put a
//! tool's name in them. Anthropic refuses both, and Mistral takes only nine letters and digits.

use std::collections::{HashMap, VecDeque};

use crate::api::neutral::{Content, Item, ToolCall};

/// `calls` counts those of the conversation so far.
///
/// Calls of one id get their results in order. A result whose call is not in the turn keeps its
/// id, since the server may have stored that call.
pub(super) fn make_plain(turn: &mut [Item<'_>], calls: &mut u64) {
    let mut plain_ids = HashMap::<_, VecDeque<_>>::new();
    for item in turn {
        for part in &mut item.parts {
            match &mut part.content {
                Content::Call(call) => {
                    *calls += 1;
                    let plain = ToolCall::numbered_id(*calls);
                    plain_ids
                        .entry(std::mem::replace(&mut call.id, plain.clone()))
                        .or_default()
                        .push_back(plain);
                }
                Content::Result(result) => {
                    match plain_ids.get_mut(&result.call_id).and_then(VecDeque::pop_front) {
                        Some(plain) => result.call_id = plain,
                        None => continue,
                    }
                }
                _ => continue,
            }
            (part.is_changed, item.is_changed) = (true, true);
        }
    }
}
