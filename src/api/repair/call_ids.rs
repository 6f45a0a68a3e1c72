//! Gives tool calls ids that every server takes. Engines repeat theirs from turn to turn, or put a
//! tool's name in them, and Anthropic refuses both.

use std::borrow::Cow;
use std::collections::HashMap;

use crate::api::neutral::{Call, Content, Item};

/// `calls` counts those of the conversation so far.
///
/// A result whose call is not in the turn keeps its id, since the server may have stored that call.
pub(super) fn make_plain(turn: &mut [Item<'_>], calls: &mut u64) {
    let mut plain_ids = HashMap::<_, Cow<'_, str>>::new();
    for item in turn {
        for part in &mut item.parts {
            match &mut part.content {
                Content::Call(call) => {
                    *calls += 1;
                    let plain = Call::numbered_id(*calls);
                    plain_ids.insert(std::mem::replace(&mut call.id, plain.clone()), plain);
                }
                Content::Result(result) => match plain_ids.get(&result.call_id) {
                    Some(plain) => result.call_id = plain.clone(),
                    None => continue,
                },
                _ => continue,
            }
            (part.is_changed, item.is_changed) = (true, true);
        }
    }
}
