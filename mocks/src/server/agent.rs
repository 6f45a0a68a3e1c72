//! An agent's turn in each API: reasoning, some text, and a call of the request's tool.

use serde_json::{Value, json};

use super::dialect::Api;
use crate::prompt::Prompt;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Part {
    Reasoning,
    Text,
    Call,
}

pub(crate) struct AgentTurn {
    pub(crate) tool: &'static str,
    /// One for each token.
    pub(crate) pieces: Vec<(Part, String)>,
}

/// An event's name and its other fields. On chat it has no name, and the fields are its delta.
type Event = (String, Value);

impl AgentTurn {
    /// `None` unless the request's first tool is `mock_call` or `mock_think`.
    pub(crate) fn of(request: &Value, prompt: &Prompt) -> Option<Self> {
        let first = &request["tools"][0];
        let is_named = |name: &&str| first["name"] == *name || first["function"]["name"] == *name;
        let (tool, count) =
            (["mock_call", "mock_think"].into_iter().find(is_named)?, prompt.positions.len());
        let (text_from, call_from) = (if tool == "mock_think" { count / 3 } else { 0 }, count / 2);
        let piece = |index: usize| match &*prompt.token(index) {
            token if index < text_from => (Part::Reasoning, token.to_owned()),
            token if index < call_from => (Part::Text, token.to_owned()),
            token => {
                let (open, close) = (
                    if index == call_from { r#"{"words":["# } else { "," },
                    if index + 1 == count { "]}" } else { "" },
                );
                (Part::Call, format!("{open}{}{close}", json!(token)))
            }
        };
        Some(Self { tool, pieces: (0..count).map(piece).collect() })
    }

    pub(crate) fn whole(&self, part: Part) -> String {
        self.pieces.iter().filter(|(of, _)| *of == part).map(|(_, text)| text.as_str()).collect()
    }

    /// The events of one token, with those that open or close its part. `id` is the reply's.
    pub(super) fn events(&self, api: Api, id: &str, index: usize) -> Vec<Event> {
        let Some((part, text)) = self.pieces.get(index) else { return Vec::new() };
        let is_edge = |other: usize| self.pieces.get(other).is_none_or(|(of, _)| of != part);
        let (opens, closes) = (is_edge(index.wrapping_sub(1)), is_edge(index + 1));
        let number = self.pieces[..=index].chunk_by(|a, b| a.0 == b.0).count() - 1;
        let [opening, delta, closing] = match api {
            Api::Messages => self.on_messages(*part, text, id, number),
            Api::Responses => self.on_responses(*part, text, id, number),
            _ => [
                vec![],
                vec![(String::new(), self.on_chat(*part, text, opens.then_some(id)))],
                vec![],
            ],
        };
        [(opens, opening), (true, delta), (closes, closing)]
            .into_iter()
            .filter(|it| it.0)
            .flat_map(|it| it.1)
            .collect()
    }

    /// The `output` of a whole response.
    pub(super) fn items(&self, id: &str) -> Value {
        self.pieces
            .chunk_by(|a, b| a.0 == b.0)
            .map(|pieces| self.item(pieces[0].0, id, true))
            .collect()
    }

    fn on_chat(&self, part: Part, text: &str, opening_id: Option<&str>) -> Value {
        match (part, opening_id) {
            (Part::Reasoning, _) => json!({"reasoning": text}),
            (Part::Text, _) => json!({"content": text}),
            (Part::Call, Some(id)) => {
                json!({"tool_calls": [{"index": 0, "id": format!("call_{id}"),
                "type": "function", "function": {"name": self.tool, "arguments": text}}]})
            }
            (Part::Call, None) => {
                json!({"tool_calls": [{"index": 0, "function": {"arguments": text}}]})
            }
        }
    }

    fn on_messages(&self, part: Part, text: &str, id: &str, index: usize) -> [Vec<Event>; 3] {
        let event = |kind: &str, key: &str, value: Value| {
            (format!("content_block_{kind}"), json!({"index": index, key: value}))
        };
        let (block, delta) = match part {
            Part::Reasoning => (
                json!({"type": "thinking", "thinking": ""}),
                json!({"type": "thinking_delta", "thinking": text}),
            ),
            Part::Text => {
                (json!({"type": "text", "text": ""}), json!({"type": "text_delta", "text": text}))
            }
            Part::Call => (
                json!({"type": "tool_use", "id": format!("call_{id}"), "name": self.tool, "input": {}}),
                json!({"type": "input_json_delta", "partial_json": text}),
            ),
        };
        let signature =
            event("delta", "delta", json!({"type": "signature_delta", "signature": id}));
        let stop = ("content_block_stop".into(), json!({"index": index}));
        let closing = if part == Part::Reasoning { vec![signature, stop] } else { vec![stop] };
        [
            vec![event("start", "content_block", block)],
            vec![event("delta", "delta", delta)],
            closing,
        ]
    }

    fn on_responses(&self, part: Part, text: &str, id: &str, index: usize) -> [Vec<Event>; 3] {
        let [open, closed] = [false, true].map(|is_done| self.item(part, id, is_done));
        let of_item = |kind: &str, item: &Value| {
            (format!("response.output_item.{kind}"), json!({"output_index": index, "item": item}))
        };
        let event = |kind: String, key: &str, value: Value| {
            (
                format!("response.{kind}"),
                json!({"output_index": index, "item_id": open["id"], "content_index": 0, key: value}),
            )
        };
        let (kind, key) = match part {
            Part::Reasoning => ("reasoning_text", "text"),
            Part::Text => ("output_text", "text"),
            Part::Call => ("function_call_arguments", "arguments"),
        };
        let mut opening = vec![of_item("added", &open)];
        let mut closing = vec![event(format!("{kind}.done"), key, self.whole(part).into())];
        if part != Part::Call {
            opening.push(event(
                "content_part.added".into(),
                "part",
                json!({"type": kind, "text": "", "annotations": []}),
            ));
            closing.push(event("content_part.done".into(), "part", closed["content"][0].clone()));
        }
        closing.push(of_item("done", &closed));
        [opening, vec![event(format!("{kind}.delta"), "delta", text.into())], closing]
    }

    fn item(&self, part: Part, id: &str, is_done: bool) -> Value {
        let (status, text) =
            if is_done { ("completed", self.whole(part)) } else { ("in_progress", String::new()) };
        let content = |kind: &str| {
            Vec::from_iter(is_done.then(|| json!({"type": kind, "text": text, "annotations": []})))
        };
        match part {
            Part::Reasoning => {
                json!({"type": "reasoning", "id": format!("rs_{id}"), "status": status,
                "summary": [], "content": content("reasoning_text")})
            }
            Part::Text => json!({"type": "message", "id": format!("msg_{id}"), "status": status,
                "role": "assistant", "content": content("output_text")}),
            Part::Call => {
                json!({"type": "function_call", "id": format!("fc_{id}"), "status": status,
                "call_id": format!("call_{id}"), "name": self.tool, "arguments": text})
            }
        }
    }
}
