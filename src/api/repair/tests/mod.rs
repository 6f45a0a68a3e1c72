//! Requests as Claude Code and Codex shape them, translated and repaired.

mod billing_line;
mod call_ids;
mod fields;
mod functions;
mod own_api;
mod properties;
mod reasoning;
mod roles;
mod translation;

use std::time::SystemTime;

use serde_json::{Value, json};

use crate::api::{Api, AttemptTarget, CacheSalt, Need, Needs, Outgoing, Problem, outgoing, scan};
use crate::config::ApiStyle;
use crate::engines::Engine;

const AS_CHAT: [Need; 2] = [Need::MessagesAsChat, Need::ResponsesAsChat];
const FOR_AN_ENGINE: [Need; 4] =
    [Need::OneSystemMessage, Need::NoBillingLine, Need::PlainFunctions, Need::NoSealedReasoning];
const BILLING: &str = "x-anthropic-billing-header: cc_version=2.1.1.abc; cc_entrypoint=cli;";
const SEAL: &str =
    "gAAAAABpTq1x_Zk3-vQm8LrT0yWc5HnJd2SgKe7UoPa9XbYf4MiNz6VwRt1ChEl0DsOuGjIq3AxBy==";

fn target(engine: Engine, needs: &[&[Need]]) -> AttemptTarget {
    AttemptTarget {
        engine,
        style: ApiStyle::OpenAi,
        served_model: None,
        requested_model: None,
        context: None,
        max_tokens_cap: None,
        cache_salt: None,
        ask_usage: true,
        needs: needs.concat().into_iter().collect::<Needs>(),
        resume: None,
    }
}

fn chat_only() -> AttemptTarget {
    target(Engine::Vllm, &[&AS_CHAT])
}

fn needing(need: Need) -> AttemptTarget {
    target(Engine::OpenAi, &[&[need]])
}

fn attempt(api: Api, body: &impl ToString, to: &AttemptTarget) -> Result<Outgoing, Problem> {
    let body = body.to_string();
    outgoing(api, &scan(api, body.as_bytes(), 0)?, body.into(), to, SystemTime::UNIX_EPOCH)
}

fn sent(api: Api, body: &Value, to: &AttemptTarget) -> Value {
    serde_json::from_slice(&attempt(api, body, to).unwrap().body).unwrap()
}

/// What its warnings name.
fn warned(api: Api, body: &Value, to: &AttemptTarget) -> Vec<String> {
    let warnings = attempt(api, body, to).unwrap().warnings;
    warnings.iter().map(|line| line.split(' ').next().unwrap().into()).collect()
}

fn with(mut body: Value, fields: Value) -> Value {
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

fn said(role: &str, content: impl Into<Value>) -> Value {
    json!({"role": role, "content": content.into()})
}

fn block(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn hello(api: Api) -> Value {
    match api {
        Api::Responses => json!({"input": "hi"}),
        _ => json!({"messages": [said("user", "hi")]}),
    }
}

fn call(id: &str, name: &str, arguments: &str) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

fn tool_message(id: &str, content: &str) -> Value {
    json!({"role": "tool", "content": content, "tool_call_id": id})
}

fn image(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url}})
}

fn names(tools: &Value, pointer: &str) -> Vec<String> {
    let name = |tool: &Value| tool.pointer(pointer).unwrap().as_str().unwrap().into();
    tools.as_array().unwrap().iter().map(name).collect()
}

fn claude_code() -> Value {
    let schema = json!({"type": "object"});
    let png = json!({"type": "base64", "media_type": "image/png", "data": "iVBO"});
    json!({"model": "m", "max_tokens": 900, "stream": true,
        "system": [block(BILLING), with(block("You code."), json!({"cache_control": {}}))],
        "messages": [
            said("user", json!([block("Notes."), block("Fix it.")])),
            {"role": "system", "content": "It is Monday.", "output_config": {"effort": "low"}},
            said("assistant", json!([
                {"type": "thinking", "thinking": "Look first.", "signature": ""}, block("Looking."),
                {"type": "tool_use", "id": "a", "name": "Read", "input": {"path": "p.png"}},
                {"type": "tool_use", "id": "b", "name": "Find", "input": {}}])),
            said("user", json!([
                {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image", "source": png}]},
                {"type": "tool_result", "tool_use_id": "b", "is_error": true, "content": "none"}])),
            said("system", "9 tokens left")],
        "tools": [{"name": "Fetch", "input_schema": schema, "defer_loading": true},
            {"type": "web_search_20250305", "name": "web_search"},
            {"name": "Read", "description": "Reads.", "input_schema": schema}],
        "metadata": {"user_id": "u"}, "context_management": {"edits": []},
        "thinking": {"type": "adaptive"}, "output_config": {"effort": "xhigh"}})
}

fn codex() -> Value {
    let text = |text: &str| json!({"type": "input_text", "text": text});
    let message = |role: &str, words: &str| json!({"type": "message", "id": "msg_1", "role": role, "content": [text(words)]});
    let grammar = json!({"type": "grammar", "syntax": "lark", "definition": "start: /.+/"});
    json!({"model": "m", "stream": true, "store": false, "tool_choice": "auto",
        "input": [
            {"type": "additional_tools", "role": "developer", "tools": [
                {"type": "namespace", "name": "functions", "description": "", "tools": [
                    {"type": "custom", "name": "exec", "description": "Runs.", "format": grammar}]},
                {"type": "namespace", "name": "clock", "description": "Time.", "tools": [
                    {"type": "function", "name": "sleep", "strict": false, "parameters": {}}]}]},
            message("developer", "You code."), message("developer", "Be safe."),
            message("user", "Fix it."),
            {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": null,
                "content": [{"type": "reasoning_text", "text": "Look first."}]},
            {"type": "custom_tool_call", "id": "ctc_1", "call_id": "a", "name": "exec", "input": "ls \"x\"\n"},
            {"type": "function_call", "id": "fc_1", "call_id": "b", "namespace": "clock",
                "name": "sleep", "arguments": "{}"},
            message("developer", "Hurry."),
            {"type": "custom_tool_call_output", "call_id": "a", "output": [text("x")]},
            {"type": "function_call_output", "call_id": "b", "output": "slept"},
            {"type": "agent_message", "author": "/root", "content": [text("Task:"),
                {"type": "encrypted_content", "encrypted_content": "List the files."}]}],
        "parallel_tool_calls": false, "reasoning": {"effort": "low", "context": "all_turns"},
        "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k",
        "text": {"verbosity": "low"}, "client_metadata": {"turn_id": "t"}})
}
