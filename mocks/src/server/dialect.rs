//! A reply in the words of each API.

use std::fmt::Write;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::agent::AgentTurn;
use crate::Config;
use crate::prompt::Prompt;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Api {
    Chat,
    Completions,
    Responses,
    Messages,
    CountTokens,
    Embeddings,
    Rerank,
}

impl Api {
    pub(super) fn at(path: &str) -> Option<Api> {
        Some(match path.strip_prefix("/v1").unwrap_or(path) {
            "/chat/completions" | "/invocations" => Api::Chat,
            "/completions" => Api::Completions,
            "/responses" => Api::Responses,
            "/messages" => Api::Messages,
            "/messages/count_tokens" => Api::CountTokens,
            "/embeddings" => Api::Embeddings,
            "/rerank" | "/v2/rerank" => Api::Rerank,
            _ => return None,
        })
    }

    pub(super) fn generates(self) -> bool {
        matches!(self, Api::Chat | Api::Completions | Api::Responses | Api::Messages)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Output {
    Text,
    Reasoning,
    ToolCall,
}

pub(super) struct Reply {
    pub(super) model: String,
    pub(super) prompt: Prompt,
    pub(super) streamed: bool,
    /// `None` is not reported.
    pub(super) cached_tokens: Option<usize>,
    api: Api,
    id: String,
    created: u64,
    output: Output,
    agent: Option<AgentTurn>,
    include_usage: bool,
    /// What is embedded or ranked.
    inputs: Vec<Value>,
    /// The bytes that open each chat or completions event, built once.
    event_head: String,
    sequence: usize,
}

impl Reply {
    pub(super) fn new(
        api: Api,
        engine: &str,
        number: u64,
        model: String,
        prompt: Prompt,
        request: &Value,
    ) -> Reply {
        let (prefix, object) = match api {
            Api::Completions => ("cmpl-", "text_completion"),
            Api::Responses => ("resp_", ""),
            _ => ("chatcmpl-", "chat.completion.chunk"),
        };
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let unique = xxh3_64_with_seed(engine.as_bytes(), number ^ now.as_nanos() as u64);
        let (id, created) = (format!("{prefix}{unique:016x}"), now.as_secs());
        let inputs = match (api, &request["input"], &request["documents"]) {
            (Api::Embeddings, Value::Array(list), _) | (Api::Rerank, _, Value::Array(list)) => {
                list.clone()
            }
            (Api::Embeddings, one, _) => vec![one.clone()],
            _ => Vec::new(),
        };
        Reply {
            event_head: format!(
                r#"data: {{"id":"{id}","object":"{object}","created":{created},"model":{},"choices":["#,
                json!(model)
            ),
            streamed: request["stream"] == true && api.generates(),
            include_usage: request["stream_options"]["include_usage"] == true,
            output: match request["mock_output"].as_str() {
                Some("reasoning") => Output::Reasoning,
                Some("tool_call") => Output::ToolCall,
                _ => Output::Text,
            },
            agent: AgentTurn::of(request, &prompt).filter(|_| request["stream"] == true),
            cached_tokens: Some(0),
            sequence: 0,
            api,
            id,
            created,
            model,
            prompt,
            inputs,
        }
    }

    pub(super) fn whole(&self) -> Value {
        let (text, tokens) = (self.prompt.reply(), self.prompt.tokens());
        let completion = |object, key: &str, value| {
            json!({"id": self.id, "object": object, "created": self.created, "model": self.model,
                "choices": [{"index": 0, key: value, "logprobs": null,
                    "finish_reason": self.finish_reason()}],
                "usage": self.usage()})
        };
        let inputs = self.inputs.iter().enumerate();
        match self.api {
            Api::Chat => {
                let mut message = self.delta(&text, true);
                message["role"] = json!("assistant");
                completion("chat.completion", "message", message)
            }
            Api::Completions => completion("text_completion", "text", json!(text)),
            Api::Responses => self.response(Some(&text)),
            Api::Messages => self.message(Some(&text)),
            Api::CountTokens => json!({"input_tokens": tokens}),
            Api::Embeddings => {
                let entry = |(index, input)| {
                    let embedding: Vec<f64> = (0..8).map(|axis| score(input, axis)).collect();
                    json!({"object": "embedding", "index": index, "embedding": embedding})
                };
                json!({"object": "list", "model": self.model,
                    "data": inputs.map(entry).collect::<Vec<_>>(),
                    "usage": {"prompt_tokens": tokens, "total_tokens": tokens}})
            }
            Api::Rerank => {
                let entry = |(index, text)| {
                    json!({"index": index, "document": {"text": text},
                        "relevance_score": score(text, 0)})
                };
                json!({"id": self.id, "model": self.model, "usage": {"total_tokens": tokens},
                    "results": inputs.map(entry).collect::<Vec<_>>()})
            }
        }
    }

    /// The events that come after prefill and before the first token.
    pub(super) fn opening(&mut self, out: &mut String) {
        match self.api {
            Api::Chat => self.choice(out, r#""delta":{"role":"assistant","content":""}"#, false),
            Api::Messages => {
                self.event(out, "message_start", json!({"message": self.message(None)}));
                if self.agent.is_some() {
                    return;
                }
                let block = json!({"content_block": {"type": "text", "text": ""}, "index": 0});
                self.event(out, "content_block_start", block);
            }
            Api::Responses => {
                for kind in ["response.created", "response.in_progress"] {
                    self.event(out, kind, json!({"response": self.response(None)}));
                }
                if self.agent.is_some() {
                    return;
                }
                let item = json!({"item": self.item(None), "output_index": 0});
                self.event(out, "response.output_item.added", item);
                self.part_event(out, "response.content_part.added", "part", output_text(""));
            }
            _ => {}
        }
    }

    /// The event of one token and, after the last, those that close the stream.
    pub(super) fn token(&mut self, out: &mut String, index: usize, last: bool) {
        let text = &*self.prompt.token(index);
        let of_agent = self.agent.as_ref().map(|agent| agent.events(self.api, &self.id, index));
        match self.api {
            Api::Chat | Api::Messages | Api::Responses if of_agent.is_some() => {
                for (kind, fields) in of_agent.into_iter().flatten() {
                    match self.api {
                        Api::Chat => self.choice(out, format_args!(r#""delta":{fields}"#), last),
                        _ => self.event(out, &kind, fields),
                    }
                }
            }
            Api::Chat if self.output == Output::Text => {
                self.choice(out, format_args!(r#""delta":{{"content":{text:?}}}"#), last);
            }
            Api::Chat => {
                self.choice(out, format_args!(r#""delta":{}"#, self.delta(text, index == 0)), last);
            }
            Api::Messages => {
                let delta = json!({"delta": {"type": "text_delta", "text": text}, "index": 0});
                self.event(out, "content_block_delta", delta);
            }
            Api::Responses => {
                self.part_event(out, "response.output_text.delta", "delta", json!(text));
            }
            _ => self.choice(out, format_args!(r#""text":{text:?}"#), last),
        }
        if last {
            self.closing(out);
        }
    }

    fn closing(&mut self, out: &mut String) {
        match self.api {
            Api::Messages => {
                if self.agent.is_none() {
                    self.event(out, "content_block_stop", json!({"index": 0}));
                }
                let delta = json!({"stop_reason": self.finish_reason(), "stop_sequence": null});
                self.event(out, "message_delta", json!({"delta": delta, "usage": self.usage()}));
                self.event(out, "message_stop", json!({}));
            }
            Api::Responses if self.agent.is_some() => {
                let mut response = self.response(Some(""));
                response["output"] = json!(self.agent.as_ref().map(|agent| agent.items(&self.id)));
                self.event(out, "response.completed", json!({"response": response}));
            }
            Api::Responses => {
                let text = self.prompt.reply();
                self.part_event(out, "response.output_text.done", "text", json!(text));
                self.part_event(out, "response.content_part.done", "part", output_text(&text));
                let item = json!({"item": self.item(Some(&text)), "output_index": 0});
                self.event(out, "response.output_item.done", item);
                let response = json!({"response": self.response(Some(&text))});
                self.event(out, "response.completed", response);
            }
            _ => {
                if self.include_usage {
                    let _ = write!(out, "{}],\"usage\":{}}}\n\n", self.event_head, self.usage());
                }
                out.push_str("data: [DONE]\n\n");
            }
        }
    }

    fn choice(&self, out: &mut String, content: impl std::fmt::Display, last: bool) {
        let (quote, reason) = if last { ("\"", self.finish_reason()) } else { ("", "null") };
        out.push_str(&self.event_head);
        let _ = write!(
            out,
            "{{\"index\":0,{content},\"logprobs\":null,\"finish_reason\":{quote}{reason}{quote}}}]}}\n\n"
        );
    }

    fn event(&mut self, out: &mut String, kind: &str, mut fields: Value) {
        fields["type"] = json!(kind);
        if self.api == Api::Responses {
            fields["sequence_number"] = json!(self.sequence);
            self.sequence += 1;
        }
        let _ = write!(out, "event: {kind}\ndata: {fields}\n\n");
    }

    fn part_event(&mut self, out: &mut String, kind: &str, key: &str, value: Value) {
        let item_id = format!("msg_{}", self.id);
        let fields = json!({"content_index": 0, "item_id": item_id, "output_index": 0, key: value});
        self.event(out, kind, fields);
    }

    fn delta(&self, text: &str, first: bool) -> Value {
        match self.output {
            Output::Text => json!({"content": text}),
            Output::Reasoning => json!({"reasoning": text}),
            Output::ToolCall if first => json!({"tool_calls": [{"index": 0, "id": "call_0",
                "type": "function", "function": {"name": "mock", "arguments": text}}]}),
            Output::ToolCall => {
                json!({"tool_calls": [{"index": 0, "function": {"arguments": text}}]})
            }
        }
    }

    /// `None` while the reply is still to come; so too for `response` and `item`.
    fn message(&self, text: Option<&str>) -> Value {
        let content: Vec<_> = text.iter().map(|t| json!({"type": "text", "text": t})).collect();
        let pending = json!({"input_tokens": self.prompt.tokens(), "output_tokens": 0});
        json!({"id": self.id, "type": "message", "role": "assistant", "content": content,
            "model": self.model, "stop_reason": text.map(|_| self.finish_reason()),
            "usage": text.map_or(pending, |_| self.usage())})
    }

    fn response(&self, text: Option<&str>) -> Value {
        let output: Vec<_> = text.iter().map(|_| self.item(text)).collect();
        json!({"id": self.id, "object": "response", "created_at": self.created,
            "model": self.model, "status": text.map_or("in_progress", |_| self.finish_reason()),
            "output": output, "usage": text.map(|_| self.usage())})
    }

    fn item(&self, text: Option<&str>) -> Value {
        json!({"id": format!("msg_{}", self.id), "type": "message", "role": "assistant",
            "status": text.map_or("in_progress", |_| "completed"),
            "content": text.into_iter().map(output_text).collect::<Vec<_>>()})
    }

    fn finish_reason(&self) -> &'static str {
        match (self.api, self.prompt.cut_short) {
            (Api::Messages, true) => "max_tokens",
            (Api::Messages, false) if self.agent.is_some() => "tool_use",
            (Api::Messages, false) => "end_turn",
            (Api::Responses, true) => "incomplete",
            (Api::Responses, false) => "completed",
            (_, true) => "length",
            _ if self.output == Output::ToolCall || self.agent.is_some() => "tool_calls",
            _ => "stop",
        }
    }

    fn usage(&self) -> Value {
        let (input, output) = (self.prompt.tokens(), self.prompt.positions.len());
        let cached = self.cached_tokens.unwrap_or(0);
        match self.api {
            Api::Messages => json!({"input_tokens": input - cached, "output_tokens": output,
                "cache_creation_input_tokens": 0, "cache_read_input_tokens": cached}),
            Api::Responses => json!({"input_tokens": input, "output_tokens": output,
                "total_tokens": input + output, "input_tokens_details": {"cached_tokens": cached}}),
            _ => json!({"prompt_tokens": input, "total_tokens": input + output,
                "completion_tokens": output, "prompt_tokens_details": self.cached_tokens.map(|it| json!({"cached_tokens": it}))}),
        }
    }
}

/// What a mock streams for this request, without a server.
pub fn whole_stream(path: &str, request: &Value) -> Option<String> {
    let prompt = Prompt::read(request, Config::instant().reply_tokens).ok()?;
    let (tokens, mut out) = (prompt.positions.len(), String::new());
    let mut reply = Reply::new(Api::at(path)?, "mock", 0, "mock-model".into(), prompt, request);
    reply.opening(&mut out);
    (0..tokens).for_each(|index| reply.token(&mut out, index, index + 1 == tokens));
    Some(out)
}

fn output_text(text: &str) -> Value {
    json!({"type": "output_text", "text": text, "annotations": []})
}

/// A number from 0 to 1 that depends only on its arguments.
fn score(input: &Value, axis: u64) -> f64 {
    (xxh3_64_with_seed(input.to_string().as_bytes(), axis) % 1000) as f64 / 1000.0
}
