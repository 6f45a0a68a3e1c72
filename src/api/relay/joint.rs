//! Fits a second engine's stream onto the open block of a Messages or Responses stream.
//!
//! The second stream's opening is dropped. If its first block is of the same kind, it goes on in the
//! open one. Otherwise that is closed, and the new blocks move up by one.

use serde_json::{Value, json};

use super::first_block::FirstBlock;

pub(super) struct Joint {
    block: FirstBlock,
    /// All of the block's text, which Responses repeats in its closing events.
    text: String,
    stage: Stage,
    /// The block as it was closed, on Responses.
    closed_item: Option<Value>,
    next_sequence_number: u64,
}

#[derive(PartialEq)]
enum Stage {
    Awaiting,
    /// With the second engine's id for it, on Responses.
    Joined(Value),
    Shifted,
}

impl Joint {
    pub(super) fn new(block: FirstBlock, text: String, next_sequence_number: u64) -> Self {
        Self { block, text, stage: Stage::Awaiting, closed_item: None, next_sequence_number }
    }

    pub(super) fn held_bytes(&self) -> usize {
        self.text.len()
    }

    /// The events that the client gets for this one, which is an object. `mend` is given each piece
    /// of the block's new text.
    pub(super) fn rewrite(&mut self, event: Value, mend: impl FnOnce(&mut String)) -> Vec<Value> {
        let kind = event["type"].as_str().unwrap_or_default().to_owned();
        if !kind.starts_with("response.") {
            return self.on_messages(&kind, event, mend);
        }
        let mut events = self.on_responses(&kind, event, mend);
        for event in events.iter_mut().filter(|_| self.block.delta["sequence_number"].is_u64()) {
            event["sequence_number"] = self.next_sequence_number.into();
            self.next_sequence_number = self.next_sequence_number.saturating_add(1);
        }
        events
    }

    fn on_messages(
        &mut self,
        kind: &str,
        mut event: Value,
        mend: impl FnOnce(&mut String),
    ) -> Vec<Value> {
        let mut events = Vec::new();
        let is_same_kind =
            event["content_block"]["type"] == self.block.start["content_block"]["type"];
        match (kind, &self.stage) {
            ("message_start", _) => return events,
            ("content_block_start", Stage::Awaiting) if is_same_kind => {
                self.stage = Stage::Joined(Value::Null);
                return events;
            }
            ("content_block_start" | "message_delta" | "message_stop", Stage::Awaiting) => {
                self.stage = Stage::Shifted;
                events.push(json!({"type": "content_block_stop", "index": 0}));
            }
            ("content_block_delta", Stage::Joined(_)) if event["index"] == 0 => {
                let place = if event["delta"]["text"].is_string() {
                    "/delta/text"
                } else {
                    "/delta/thinking"
                };
                if let Some(Value::String(text)) = event.pointer_mut(place) {
                    mend(text);
                }
            }
            _ => {}
        }
        self.shift(&mut event, "index");
        events.push(event);
        events
    }

    fn on_responses(
        &mut self,
        kind: &str,
        mut event: Value,
        mend: impl FnOnce(&mut String),
    ) -> Vec<Value> {
        let is_last = matches!(kind, "response.completed" | "response.incomplete");
        let mut events = Vec::new();
        match (kind, &self.stage) {
            ("response.created" | "response.in_progress" | "response.queued", _) => return events,
            ("response.output_item.added", Stage::Awaiting) => {
                if event["item"]["type"] == self.block.start["item"]["type"] {
                    self.stage = Stage::Joined(event["item"]["id"].clone());
                    return events;
                }
                (self.stage, events) = (Stage::Shifted, self.close(&Value::Null));
            }
            (_, Stage::Joined(id))
                if !id.is_null() && (event["item_id"] == *id || event["item"]["id"] == *id) =>
            {
                return match event["delta"].as_str().map(String::from) {
                    Some(mut text) => {
                        mend(&mut text);
                        self.text.push_str(&text);
                        vec![changed(&self.block.delta, "delta", text.into())]
                    }
                    None if kind == "response.output_item.done" => self.close(&event["item"]),
                    None => events,
                };
            }
            _ if is_last => events = self.close(&Value::Null),
            _ => {}
        }
        if let Some(response) = event.get_mut("response").filter(|it| is_last && it.is_object()) {
            self.put_in_response(response);
        }
        self.shift(&mut event, "output_index");
        events.push(event);
        events
    }

    /// The events that close the item, unless it is closed. `theirs` is the second engine's own.
    fn close(&mut self, theirs: &Value) -> Vec<Value> {
        if self.closed_item.is_some() {
            return Vec::new();
        }
        let FirstBlock { start, part, delta, .. } = &self.block;
        let text = Value::from(self.text.as_str());
        let kind = delta["type"]
            .as_str()
            .unwrap_or_default()
            .trim_start_matches("response.")
            .trim_end_matches(".delta");
        let (list, kind) = if kind == "reasoning_summary_text" {
            ("summary", "summary_text")
        } else {
            ("content", kind)
        };
        let whole_part =
            changed(&changed(&part["part"], "type", kind.into()), "text", text.clone());
        let mut item = changed(&start["item"], list, json!([whole_part]));
        item["status"] = theirs["status"].as_str().unwrap_or("completed").into();
        if let Some(encrypted) = theirs.get("encrypted_content") {
            item["encrypted_content"] = encrypted.clone();
        }
        let mut events = vec![as_done(delta, "text", text)];
        events.extend(part.is_object().then(|| as_done(part, "part", whole_part)));
        events.push(as_done(start, "item", item.clone()));
        self.closed_item = Some(item);
        events
    }

    /// The last event repeats the whole reply.
    fn put_in_response(&self, response: &mut Value) {
        for (key, value) in
            self.block.identity.as_object().into_iter().flatten().filter(|(_, it)| !it.is_null())
        {
            response[key] = value.clone();
        }
        if let (Some(Value::Array(output)), Some(item)) =
            (response.get_mut("output"), &self.closed_item)
        {
            let is_joined = matches!(self.stage, Stage::Joined(_));
            match output.iter_mut().find(|theirs| is_joined && theirs["type"] == item["type"]) {
                Some(theirs) => *theirs = item.clone(),
                None => output.insert(0, item.clone()),
            }
        }
    }

    fn shift(&self, event: &mut Value, key: &str) {
        if let Some(index) = event[key].as_u64().filter(|_| self.stage == Stage::Shifted) {
            event[key] = index.saturating_add(1).into();
        }
    }
}

fn changed(object: &Value, key: &str, value: Value) -> Value {
    let mut object = object.as_object().cloned().unwrap_or_default();
    object.insert(key.into(), value);
    object.into()
}

/// The event that closes what `opening` began.
fn as_done(opening: &Value, key: &str, value: Value) -> Value {
    let (subject, _) =
        opening["type"].as_str().and_then(|kind| kind.rsplit_once('.')).unwrap_or_default();
    let mut done = changed(&changed(opening, "type", format!("{subject}.done").into()), key, value);
    if let Value::Object(done) = &mut done {
        done.shift_remove("delta");
    }
    done
}
