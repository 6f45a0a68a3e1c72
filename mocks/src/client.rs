//! A strict client, which puts a stream together and says where it breaks the rules of its API.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::Config;
use crate::prompt::Prompt;
use crate::server::{AgentTurn, Part};

/// What a client makes of a stream.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Turn {
    pub reasoning: String,
    pub text: String,
    /// Each one's name and arguments, whole or not.
    pub calls: Vec<(String, String)>,
    /// The message of the error that ended it.
    pub error: Option<String>,
}

macro_rules! rule {
    ($holds:expr, $($complaint:tt)*) => {
        if !$holds {
            return Err(format!($($complaint)*));
        }
    };
}

impl Turn {
    /// What a healthy mock with the default `reply_tokens` streams for this request body.
    pub fn expected(request: &Value) -> Self {
        let Ok(prompt) = Prompt::read(request, Config::instant().reply_tokens) else {
            return Self::default();
        };
        let Some(turn) = AgentTurn::of(request, &prompt) else {
            return Self { text: prompt.reply(), ..Self::default() };
        };
        let calls = vec![(turn.tool.into(), turn.whole(Part::Call))];
        Self {
            reasoning: turn.whole(Part::Reasoning),
            text: turn.whole(Part::Text),
            calls,
            error: None,
        }
    }

    /// Reads the stream that `path` answered with.
    pub fn read(path: &str, stream: &str) -> Result<Self, String> {
        let (mut events, mut name) = (Vec::new(), None);
        for line in
            stream.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with(':'))
        {
            if let Some(named) = line.strip_prefix("event: ") {
                name = Some(named);
            } else if line != "data: [DONE]" {
                let event: Value = serde_json::from_str(line.trim_start_matches("data: "))
                    .map_err(|_| format!("no JSON: {line}"))?;
                rule!(
                    event["type"].as_str() == name.take(),
                    "it is not named by its type: {event}"
                );
                events.push(event);
            }
        }
        let mut turn = Self::default();
        if let Some(at) = events.iter().position(|event| !event["error"].is_null()) {
            let rest = events.split_off(at);
            let (error, after) =
                (&rest[0]["error"], Vec::from_iter(rest[1..].iter().map(|it| &it["type"])));
            rule!(
                if path.ends_with("responses") {
                    after == ["response.failed"]
                } else {
                    after.is_empty()
                },
                "after the error: {after:?}"
            );
            turn.error =
                Some(text(if error.is_string() { error } else { &error["message"] }).into());
        }
        let ends = match path.rsplit('/').next() {
            Some("messages") => turn.read_messages(&events),
            Some("responses") => turn.read_responses(&events),
            Some("completions") => turn.read_chat(&events),
            _ => Ok(turn.read_ollama(&events)),
        }?;
        rule!(
            ends == usize::from(turn.error.is_none()),
            "it ends {ends} times, and its error is {:?}",
            turn.error
        );
        Ok(turn)
    }

    /// Each of these returns how often the reply ended.
    fn read_chat(&mut self, events: &[Value]) -> Result<usize, String> {
        for event in events {
            rule!(event["id"] == events[0]["id"], "the id changes: {event}");
            let delta = &event["choices"][0]["delta"];
            self.text += text(&delta["content"]);
            self.reasoning +=
                delta["reasoning"].as_str().unwrap_or(text(&delta["reasoning_content"]));
            for call in list(&delta["tool_calls"]) {
                if call["id"].is_string() {
                    rule!(call["index"] == self.calls.len(), "a call begins again: {event}");
                    self.calls.push((text(&call["function"]["name"]).into(), String::new()));
                }
                let (_, arguments) = self.calls.last_mut().ok_or("a call has no start")?;
                *arguments += text(&call["function"]["arguments"]);
            }
        }
        Ok(events.iter().filter(|event| event["choices"][0]["finish_reason"].is_string()).count())
    }

    fn read_ollama(&mut self, events: &[Value]) -> usize {
        for event in events {
            let message = &event["message"];
            self.text.extend([text(&message["content"]), text(&event["response"])]);
            self.reasoning.extend([text(&message["thinking"]), text(&event["thinking"])]);
            let calls = list(&message["tool_calls"]).map(|call| &call["function"]);
            self.calls.extend(
                calls.map(|call| (text(&call["name"]).into(), call["arguments"].to_string())),
            );
        }
        events.iter().filter(|event| event["done"] == true).count()
    }

    fn read_messages(&mut self, events: &[Value]) -> Result<usize, String> {
        let (mut open, mut blocks, mut ends) = (BTreeMap::new(), 0, 0);
        for (at, event) in events.iter().enumerate() {
            let (kind, index, delta) =
                (text(&event["type"]), event["index"].as_u64(), &event["delta"]);
            rule!((kind == "message_start") == (at == 0) && ends == 0, "out of place: {event}");
            match kind {
                "content_block_start" => {
                    rule!(index == Some(blocks), "the index is not {blocks}: {event}");
                    let block = &event["content_block"];
                    open.insert(index, text(&block["type"]));
                    blocks += 1;
                    self.calls
                        .extend(block["name"].as_str().map(|name| (name.into(), String::new())));
                }
                "content_block_delta" => {
                    match (open.get(&index).copied(), text(&delta["type"]), self.calls.last_mut()) {
                        (Some("text"), "text_delta", _) => self.text += text(&delta["text"]),
                        (Some("thinking"), "thinking_delta" | "signature_delta", _) => {
                            self.reasoning += text(&delta["thinking"])
                        }
                        (Some("tool_use"), "input_json_delta", Some(call)) => {
                            call.1 += text(&delta["partial_json"])
                        }
                        _ => return Err(format!("no such block is open: {event}")),
                    }
                }
                "content_block_stop" => {
                    rule!(open.remove(&index).is_some(), "it is not open: {event}")
                }
                "message_stop" => {
                    rule!(open.is_empty(), "left open: {open:?}");
                    ends += 1;
                }
                _ => {}
            }
        }
        Ok(ends)
    }

    fn read_responses(&mut self, events: &[Value]) -> Result<usize, String> {
        // Each item's id and its text so far.
        let (mut items, mut open, mut ends) = (Vec::<(&str, String)>::new(), BTreeSet::new(), 0);
        for (at, event) in events.iter().enumerate() {
            let (kind, item, response) = (text(&event["type"]), &event["item"], &event["response"]);
            rule!((kind == "response.created") == (at == 0) && ends == 0, "out of place: {event}");
            rule!(
                response.is_null() || response["id"] == events[0]["response"]["id"],
                "the id changes: {event}"
            );
            rule!(
                events[0]["sequence_number"].is_null() || event["sequence_number"] == at,
                "it is not number {at}: {event}"
            );
            // llama.cpp's calls have only a `call_id`.
            let id = [&event["item_id"], &item["id"], &item["call_id"]]
                .into_iter()
                .find_map(Value::as_str);
            if kind == "response.output_item.added" {
                open.insert(items.len());
                items.push((id.unwrap_or_default(), String::new()));
                self.calls.extend(item["name"].as_str().map(|name| (name.into(), String::new())));
            }
            if matches!(kind, "response.completed" | "response.incomplete") {
                let is_repeated =
                    list(&response["output"]).map(text_of_item).eq(items.iter().map(|it| &*it.1));
                rule!(open.is_empty() && is_repeated, "it is not what was streamed: {event}");
                ends += 1;
            }
            let Some(id) = id else { continue };
            let index = items.iter().position(|it| it.0 == id).filter(|index| open.contains(index));
            let index = index.ok_or(format!("no such item is open: {event}"))?;
            let is_placed = event["output_index"].is_null() || event["output_index"] == index;
            rule!(is_placed, "the index is not {index}: {event}");
            let (so_far, delta) = (&mut items[index].1, text(&event["delta"]));
            *so_far += delta;
            match (kind, self.calls.last_mut()) {
                ("response.output_text.delta", _) => self.text += delta,
                ("response.function_call_arguments.delta", Some(call)) => call.1 += delta,
                _ => self.reasoning += delta,
            }
            let whole = [&event["text"], &event["arguments"], &event["part"]["text"]]
                .into_iter()
                .find_map(Value::as_str);
            rule!(
                !kind.ends_with(".done") || whole.unwrap_or(text_of_item(item)) == so_far,
                "it is not `{so_far}`: {event}"
            );
            if kind == "response.output_item.done" {
                open.remove(&index);
            }
        }
        Ok(ends)
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn text_of_item(item: &Value) -> &str {
    let places = ["/content/0/text", "/summary/0/text", "/arguments"];
    places.into_iter().find_map(|place| item.pointer(place)?.as_str()).unwrap_or_default()
}
