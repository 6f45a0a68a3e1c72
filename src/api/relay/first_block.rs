//! The first part of a reply on Messages or Responses, which is the only one that can have a seam.

use serde_json::{Value, json};

/// The events with which the client saw it begin. One that has not come is null.
#[derive(Clone, Default)]
pub(super) struct FirstBlock {
    /// The response's id and time.
    pub(super) identity: Value,
    pub(super) start: Value,
    pub(super) part: Value,
    pub(super) delta: Value,
}

impl FirstBlock {
    /// Returns false if the event closes the block, or begins another.
    pub(super) fn follow(&mut self, payload: &[u8], has_output: bool) -> bool {
        if has_output && !self.delta.is_null() {
            return true;
        }
        let event: Value = serde_json::from_slice(payload).unwrap_or_default();
        let is_first = |key: &str| event[key].is_null() || event[key] == 0;
        let place = match event["type"].as_str().unwrap_or_default() {
            _ if has_output && self.start.is_null() => return false,
            _ if has_output => &mut self.delta,
            "response.created" => {
                self.identity = json!({"id": event["response"]["id"], "created_at": event["response"]["created_at"]});
                return true;
            }
            "content_block_start" if is_first("index") => &mut self.start,
            "response.output_item.added"
                if is_first("output_index") && event["item"].is_object() =>
            {
                &mut self.start
            }
            kind if kind.ends_with("_part.added")
                && self.delta.is_null()
                && event["part"].is_object() =>
            {
                &mut self.part
            }
            "content_block_delta" => {
                return event["delta"]["type"] == "text_delta"
                    || event["delta"]["type"] == "thinking_delta";
            }
            kind => {
                return matches!(kind, "message_start" | "ping" | "response.in_progress")
                    || kind.ends_with(".delta");
            }
        };
        let is_free = place.is_null();
        if is_free {
            *place = event;
        }
        is_free
    }
}
