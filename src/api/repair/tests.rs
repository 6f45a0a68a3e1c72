//! Requests as Claude Code and Codex shape them, translated and repaired.

use std::time::SystemTime;

use proptest::prelude::*;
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

#[test]
fn claude_codes_request_becomes_a_chat() {
    let to = target(Engine::Vllm, &[&AS_CHAT, &FOR_AN_ENGINE]);
    let function = |fields| json!({"type": "function", "function": fields});
    let expected = json!({"model": "m", "max_tokens": 900, "stream": true,
        "stream_options": {"include_usage": true},
        "messages": [
            said("system", "You code."),
            said("user", "Notes.\n\nFix it.\n\nIt is Monday."),
            {"role": "assistant", "content": "Looking.", "reasoning": "Look first.",
                "tool_calls": [call("a", "Read", r#"{"path":"p.png"}"#), call("b", "Find", "{}")]},
            tool_message("a", "(The image follows.)"),
            tool_message("b", "Error: none\n\n9 tokens left"),
            said("user", json!([image("data:image/png;base64,iVBO")]))],
        "tools": [
            function(json!({"name": "Read", "description": "Reads.", "parameters": {"type": "object"}})),
            function(json!({"name": "Fetch", "parameters": {"type": "object"}}))],
        "reasoning_effort": "high",
        "chat_template_kwargs": {"enable_thinking": true, "thinking": true, "reasoning_effort": "high"}});
    assert_eq!(sent(Api::Messages, &claude_code(), &to), expected);
    assert_eq!(warned(Api::Messages, &claude_code(), &to), ["web_search_20250305"]);
    assert_eq!(
        attempt(Api::Messages, &claude_code(), &to).unwrap().path,
        Some("/v1/chat/completions")
    );
}

#[test]
fn codexs_request_becomes_a_chat() {
    let to = target(Engine::LlamaCpp, &[&AS_CHAT, &FOR_AN_ENGINE]);
    let chat = sent(Api::Responses, &codex(), &to);
    let calls = [call("a", "exec", r#"{"input":"ls \"x\"\n"}"#), call("b", "clock__sleep", "{}")];
    let expected = json!([
        said("system", "You code.\n\nBe safe."),
        said("user", "Fix it."),
        {"role": "assistant", "content": "", "reasoning_content": "Look first.", "tool_calls": calls},
        tool_message("a", "x\n\nHurry."),
        tool_message("b", "slept"),
        said("user", "Task:\n\nList the files.")]);
    assert_eq!(chat["messages"], expected);
    assert_eq!(names(&chat["tools"], "/function/name"), ["exec", "clock__sleep"]);
    let [exec, sleep] = [0, 1].map(|at| &chat["tools"][at]["function"]);
    assert!(exec["description"].as_str().unwrap().ends_with("start: /.+/"));
    assert_eq!(
        (&exec["parameters"]["required"], &sleep["description"]),
        (&json!(["input"]), &json!("Time."))
    );
    assert_eq!(
        (&chat["tool_choice"], &chat["parallel_tool_calls"]),
        (&json!("auto"), &json!(false))
    );
    assert!(warned(Api::Responses, &codex(), &to).is_empty());
}

#[test]
fn without_a_need_system_messages_stay_but_never_part_a_call_from_its_result() {
    let chat = sent(Api::Responses, &codex(), &chat_only());
    let roles = ["system", "system", "user", "assistant", "tool", "tool", "system", "user"];
    assert_eq!(names(&chat["messages"], "/role"), roles);
}

#[test]
fn settings_are_carried_and_unknown_ones_are_named() {
    let shared = json!({"temperature": 0.5, "top_k": 3, "min_p": 0.1, "seed": 7, "cache_salt": "s",
        "dry_base": 2, "vllm_xargs": {"a": 1}});
    let schema = json!({"type": "object"});
    let format = json!({"type": "json_schema", "schema": schema, "name": "n", "strict": true});
    for (api, own, name) in [
        (
            Api::Messages,
            json!({"max_tokens": 5, "stop_sequences": ["x"], "thinking": {"type": "disabled"},
            "output_config": {"format": format}}),
            "format",
        ),
        (
            Api::Responses,
            json!({"max_output_tokens": 5, "stop": ["x"], "reasoning": {"effort": "none"},
            "text": {"format": format}}),
            "n",
        ),
    ] {
        let more = json!({"chat_template_kwargs": {"a": 1}, "next_month": 1, "metadata": {"a": 1}});
        let body = with(with(with(hello(api), shared.clone()), own), more);
        let chat = sent(api, &body, &chat_only());
        assert_eq!(with(chat.clone(), shared.clone()), chat);
        assert_eq!((&chat["max_tokens"], &chat["stop"]), (&json!(5), &json!(["x"])));
        assert_eq!(
            chat["chat_template_kwargs"],
            json!({"enable_thinking": false, "thinking": false, "a": 1})
        );
        let format = &chat["response_format"]["json_schema"];
        assert_eq!((&format["schema"], &format["name"]), (&schema, &json!(name)));
        assert_eq!(warned(api, &body, &chat_only()), ["next_month"]);
        assert!(chat.get("next_month").is_none() && chat.get("reasoning_effort").is_none());
    }
}

#[test]
fn a_choice_of_tool_is_carried() {
    let tools = json!([{"name": "a", "input_schema": {}}, {"name": "b", "input_schema": {}}]);
    let messages =
        |choice| with(hello(Api::Messages), json!({"tools": tools, "tool_choice": choice}));
    let named = |name| json!({"type": "function", "function": {"name": name}});
    let one = messages(json!({"type": "tool", "name": "b", "disable_parallel_tool_use": true}));
    let chat = sent(Api::Messages, &one, &chat_only());
    assert_eq!((&chat["tool_choice"], &chat["parallel_tool_calls"]), (&named("b"), &json!(false)));
    let chat = sent(Api::Messages, &one, &target(Engine::LlamaCpp, &[&AS_CHAT]));
    assert_eq!(chat["tool_choice"], "required");
    assert_eq!(names(&chat["tools"], "/function/name"), ["b"]);
    for (kind, mode) in [("any", "required"), ("none", "none"), ("auto", "auto")] {
        assert_eq!(
            sent(Api::Messages, &messages(json!({"type": kind})), &chat_only())["tool_choice"],
            mode
        );
    }

    let choosing =
        |choice| sent(Api::Responses, &with(codex(), json!({"tool_choice": choice})), &chat_only());
    let sleep = json!({"type": "function", "namespace": "clock", "name": "sleep"});
    assert_eq!(choosing(json!({"type": "custom", "name": "exec"}))["tool_choice"], named("exec"));
    assert_eq!(choosing(sleep.clone())["tool_choice"], named("clock__sleep"));
    let chat = choosing(json!({"type": "allowed_tools", "mode": "required", "tools": [sleep]}));
    assert_eq!(chat["tool_choice"], "required");
    assert_eq!(names(&chat["tools"], "/function/name"), ["clock__sleep"]);
}

#[test]
fn documents_of_text_and_images_are_carried() {
    let text = json!({"type": "text", "media_type": "text/plain", "data": "Body"});
    let blocks = json!([{"type": "document", "title": "Title", "source": text},
        {"type": "image", "source": {"type": "url", "url": "https://a.example/p"}}]);
    let chat = sent(Api::Messages, &json!({"messages": [said("user", blocks)]}), &chat_only());
    let expected = json!([block("Title"), block("Body"), image("https://a.example/p")]);
    assert_eq!(chat["messages"][0]["content"], expected);

    let parts = json!([{"type": "input_file", "filename": "a.txt", "file_data": "data:text/plain;base64,ImEi\nCg=="},
        {"type": "input_image", "image_url": "data:x", "detail": "original"}]);
    let chat = sent(Api::Responses, &json!({"input": [said("user", parts)]}), &chat_only());
    assert_eq!(
        chat["messages"][0]["content"],
        json!([block("a.txt"), block("\"a\"\n"), image("data:x")])
    );
}

#[test]
fn what_would_change_the_reply_is_refused_by_name() {
    let pdf = json!([{"type": "document", "source": {"type": "base64", "data": "JVBE"}}]);
    let result = json!([{"type": "tool_result", "tool_use_id": "a", "content": pdf}]);
    let search = json!([{"type": "web_search_20250305", "name": "web_search"}]);
    let input = |part| json!({"input": [said("user", json!([part]))]});
    for (api, name, fields) in [
        (Api::Messages, "document", json!({"messages": [said("user", pdf.clone())]})),
        (Api::Messages, "document", json!({"messages": [said("user", result)]})),
        (Api::Messages, "mcp_servers", json!({"mcp_servers": [{}]})),
        (Api::Messages, "messages", json!({"messages": "hi"})),
        (Api::Messages, "max_tokens", json!({"max_tokens": "many"})),
        (
            Api::Responses,
            "name",
            json!({"tools": [{"type": "function", "function": {"name": "f"}}]}),
        ),
        (Api::Messages, "web_search", json!({"tools": search, "tool_choice": {"type": "any"}})),
        (
            Api::Messages,
            "web_search",
            json!({"tools": search, "tool_choice": {"type": "tool", "name": "web_search"}}),
        ),
        (Api::Responses, "previous_response_id", json!({"previous_response_id": "resp_1"})),
        (Api::Responses, "conversation", json!({"conversation": "conv_1"})),
        (Api::Responses, "background", json!({"background": true})),
        (Api::Responses, "prompt", json!({"prompt": {"id": "p"}})),
        (Api::Responses, "top_logprobs", json!({"top_logprobs": 2})),
        (Api::Responses, "item_reference", json!({"input": [{"id": "msg_1"}]})),
        (
            Api::Responses,
            "item_reference",
            json!({"input": [{"type": "item_reference", "id": "m"}]}),
        ),
        (
            Api::Responses,
            "compaction",
            json!({"input": [{"type": "compaction", "encrypted_content": SEAL}]}),
        ),
        (Api::Responses, "input_file", input(json!({"type": "input_file", "file_id": "f"}))),
        (Api::Responses, "input_image", input(json!({"type": "input_image", "file_id": "f"}))),
        (Api::Responses, "web_search", json!({"tool_choice": {"type": "web_search"}})),
    ] {
        let refusal = attempt(api, &with(hello(api), fields), &chat_only()).err().unwrap();
        assert!(refusal.status == 400 && refusal.message.contains(name), "{}", refusal.message);
    }
    let unset = json!({"previous_response_id": null, "background": false, "top_logprobs": 0});
    assert!(warned(Api::Responses, &with(hello(Api::Responses), unset), &chat_only()).is_empty());
}

#[test]
fn a_last_message_of_the_assistant_is_continued_where_its_api_would() {
    let turns = |status| {
        json!([said("user", "hi"), with(said("assistant", "It"), json!({"status": status}))])
    };
    for (api, body, continues) in [
        (Api::Messages, json!({"messages": turns("")}), true),
        (Api::Responses, json!({"input": turns("incomplete")}), true),
        (Api::Responses, json!({"input": turns("completed")}), false),
    ] {
        assert_eq!(sent(api, &body, &chat_only())["continue_final_message"] == true, continues);
    }
}

#[test]
fn a_translated_or_repaired_request_is_renamed_clamped_salted_and_resumed() {
    let salt = CacheSalt { value: "salt".into(), was_asked_for: false };
    let edited = |engine, needs: &[&[Need]]| AttemptTarget {
        served_model: Some("served".into()),
        max_tokens_cap: Some(100),
        cache_salt: Some(salt.clone()),
        resume: Some(("It is".into(), 5)),
        ..target(engine, needs)
    };
    let chat = json!({"max_tokens": 900, "stream": true, "messages": [said("user", "hi"), said("system", "b")]});
    for (api, body, to) in [
        (Api::Messages, claude_code(), edited(Engine::Vllm, &[&AS_CHAT, &FOR_AN_ENGINE])),
        (Api::Messages, claude_code(), edited(Engine::Sglang, &[&FOR_AN_ENGINE])),
        (Api::Chat, chat, edited(Engine::Vllm, &[&FOR_AN_ENGINE])),
    ] {
        for (to, limit) in [(AttemptTarget { resume: None, ..to.clone() }, 100), (to, 95)] {
            let sent = sent(api, &body, &to);
            let edits = json!({"model": "served", "max_tokens": limit, "cache_salt": "salt"});
            assert_eq!(with(sent.clone(), edits), sent);
            let messages = sent["messages"].as_array().unwrap();
            assert_eq!(messages.last() == Some(&said("assistant", "It is")), to.resume.is_some());
            assert!(messages[1..].iter().all(|message| message["role"] != "system"));
        }
    }
}

#[test]
fn text_alone_reaches_tgis_generate() {
    let to = AttemptTarget { style: ApiStyle::TgiGenerate, ..target(Engine::Tgi, &[&AS_CHAT]) };
    let messages =
        json!({"system": "Be brief.", "max_tokens": 4, "messages": [said("user", "hi")]});
    let responses = json!({"instructions": "Be brief.", "max_output_tokens": 4, "input": "hi"});
    for (api, body) in [(Api::Messages, messages), (Api::Responses, responses)] {
        let sent = sent(api, &body, &to);
        assert_eq!(sent["inputs"], "system: Be brief.\nuser: hi\nassistant:");
        assert_eq!(sent["parameters"]["max_new_tokens"], 4);
    }
    assert!(attempt(Api::Responses, &codex(), &to).err().unwrap().message.contains("tools"));
}

#[test]
fn messages_are_repaired_in_their_own_api() {
    let mut expected = claude_code();
    expected["system"].as_array_mut().unwrap().remove(0);
    expected["tools"].as_array_mut().unwrap().remove(1);
    let messages = expected["messages"].as_array_mut().unwrap();
    messages.retain(|message| message["role"] != "system");
    messages[0]["content"][1] = block("Fix it.\n\nIt is Monday.");
    messages[2]["content"][1]["content"] = "none\n\n9 tokens left".into();
    for api in [Api::Messages, Api::CountTokens] {
        assert_eq!(
            sent(api, &claude_code(), &target(Engine::LlamaCpp, &[&FOR_AN_ENGINE])),
            expected
        );
    }
}

#[test]
fn responses_are_repaired_in_their_own_api() {
    let repaired = sent(Api::Responses, &codex(), &target(Engine::LlamaCpp, &[&FOR_AN_ENGINE]));
    let text = |text: &str| json!([{"type": "input_text", "text": text}]);
    let expected = json!([
        {"type": "message", "role": "system", "content": text("You code.\n\nBe safe.")},
        codex()["input"][3], codex()["input"][4],
        {"type": "function_call", "call_id": "a", "name": "exec", "arguments": r#"{"input":"ls \"x\"\n"}"#},
        {"type": "function_call", "call_id": "b", "name": "clock__sleep", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": text("x\n\nHurry.")},
        codex()["input"][9],
        {"type": "message", "role": "user", "content": "Task:\n\nList the files."}]);
    assert_eq!(names(&repaired["tools"], "/name"), ["exec", "clock__sleep"]);
    assert_eq!(repaired, with(codex(), json!({"input": expected, "tools": repaired["tools"]})));
}

#[test]
fn what_no_repair_touches_keeps_its_bytes() {
    let kept = [r#"{ "role":"assistant", "x":1.0e0 ,"content":"\u00e9"}"#, r#""new":[1, NaN]"#];
    let body = format!(
        r#"{{"messages":[{{"role":"developer","name":"n","content":"a"}},{}],{}}}"#,
        kept[0], kept[1]
    );
    let repaired = attempt(Api::Chat, &body, &needing(Need::OneSystemMessage)).unwrap().body;
    let repaired = str::from_utf8(&repaired).unwrap();
    assert!(repaired.contains(r#"{"name":"n","role":"system","content":"a"}"#), "{repaired}");
    assert!(kept.iter().all(|text| repaired.contains(text)), "{repaired}");

    let sound = r#"{ "messages": [ {"role":"system","content":"a"}, {"role":"user"} ], "x": 1 }"#;
    let odd = r#"{"messages": [{"role":"developer"}], "tools": 3}"#;
    for (api, body) in [(Api::Chat, sound), (Api::Messages, sound), (Api::Messages, odd)] {
        let to = target(Engine::Vllm, &[&FOR_AN_ENGINE]);
        assert_eq!(attempt(api, &body, &to).unwrap().body, body);
    }
}

#[test]
fn a_late_system_message_with_nothing_to_join_is_the_users() {
    let messages = json!([said("user", "a"), said("assistant", "b"), said("system", "c")]);
    for (api, engine) in [
        (Api::Chat, Engine::Vllm),
        (Api::OllamaChat, Engine::Ollama),
        (Api::OllamaChat, Engine::Vllm),
    ] {
        let sent = sent(api, &json!({"messages": messages}), &target(engine, &[&FOR_AN_ENGINE]));
        assert_eq!(sent["messages"], json!([messages[0], messages[1], said("user", "c")]));
    }
    // Instructions are not stored, and a message after a stored conversation is not its first.
    let body = json!({"instructions": "a", "input": [said("developer", "b")]});
    let to = needing(Need::OneSystemMessage);
    assert_eq!(sent(Api::Responses, &body, &to)["instructions"], "a\n\nb");
    let later = sent(Api::Responses, &with(body, json!({"previous_response_id": "r"})), &to);
    assert_eq!((&later["instructions"], &later["input"][0]["role"]), (&json!("a"), &json!("user")));
}

#[test]
fn a_message_gives_one_text_as_a_string_and_as_a_list() {
    let marked = json!([with(block("a"), json!({"cache_control": {"type": "ephemeral"}}))]);
    let body = |content| json!({"messages": [said("user", content), said("system", "b")]});
    let to = target(Engine::Vllm, &[&AS_CHAT, &FOR_AN_ENGINE]);
    assert_eq!(
        sent(Api::Messages, &body(marked.clone()), &to),
        sent(Api::Messages, &body("a".into()), &to)
    );
    let own = sent(Api::Messages, &body(marked), &needing(Need::OneSystemMessage));
    assert_eq!(names(&own["messages"][0]["content"], "/text"), ["a\n\nb"]);
}

#[test]
fn the_billing_line_goes_and_the_text_after_it_stays() {
    for (system, left) in [
        (BILLING.to_owned(), Value::Null),
        (format!("{BILLING}\nYou code.\nWell."), "You code.\nWell.".into()),
        (format!("{BILLING}You code."), "You code.".into()),
        (format!("{BILLING} cch=1\nYou code."), "You code.".into()),
        ("x-anthropic-billing-header: some value\na".into(), "a".into()),
    ] {
        let body = with(hello(Api::Messages), json!({"system": system}));
        assert_eq!(sent(Api::Messages, &body, &needing(Need::NoBillingLine))["system"], left);
    }
    let quoted = json!({"messages": [said("user", BILLING)]});
    assert_eq!(
        sent(Api::Chat, &quoted, &needing(Need::NoBillingLine))["messages"],
        quoted["messages"]
    );
}

#[test]
fn lowered_names_are_valid_and_distinct() {
    let function = |name: &str| json!({"type": "function", "name": name});
    let space = |name: &str, member: &str| json!({"type": "namespace", "name": name, "tools": [function(member)]});
    let long = "n".repeat(70);
    let tools = json!([space("a", "b__c"), space("a__b", "c"), function("a__b__c"), space("x.y", "é"),
        space(&long, "1"), space(&long, "2"), {"type": "custom", "name": "a__b__c"}, space("mcp__fs__", "ls")]);
    let chat = sent(Api::Responses, &json!({"input": "hi", "tools": tools}), &chat_only());
    let names = names(&chat["tools"], "/function/name");
    assert_eq!((&*names[2], &*names[7]), ("a__b__c", "mcp__fs__ls"));
    assert_eq!(names.iter().collect::<std::collections::HashSet<_>>().len(), 8);
    let valid = regex::Regex::new("^[a-zA-Z0-9_-]{1,64}$").unwrap();
    assert!(names.iter().all(|name| valid.is_match(name)), "{names:?}");
}

#[test]
fn tools_that_a_search_has_found_can_be_called() {
    let found = json!([{"type": "namespace", "name": "goals", "tools": [
        {"type": "function", "name": "set", "defer_loading": true}]}]);
    let body = json!({"tools": [{"type": "tool_search", "execution": "client"}, {"type": "web_search"}],
        "input": [{"type": "web_search_call", "id": "ws_1"},
            {"type": "tool_search_call", "execution": "client", "call_id": "a", "arguments": {"q": 1}},
            {"type": "tool_search_output", "execution": "client", "call_id": "a", "tools": found}]});
    let chat = sent(Api::Responses, &body, &chat_only());
    assert_eq!(names(&chat["tools"], "/function/name"), ["tool_search", "goals__set"]);
    assert_eq!(chat["messages"][0]["tool_calls"][0], call("a", "tool_search", r#"{"q":1}"#));
    assert_eq!(chat["messages"][1], tool_message("a", "The tool `goals__set` can be called."));
    let to = needing(Need::PlainFunctions);
    let own = sent(Api::Responses, &body, &to);
    assert_eq!(names(&own["input"], "/type"), ["function_call", "function_call_output"]);
    assert_eq!(warned(Api::Responses, &body, &to), ["web_search", "web_search_call"]);
}

#[test]
fn each_side_is_sent_only_the_reasoning_that_it_can_read() {
    let summary = json!([{"type": "summary_text", "text": "In short."}]);
    let plain = |text| json!([{"type": "reasoning_text", "text": text}]);
    let reply = |id| json!({"type": "message", "id": id, "role": "assistant", "content": "a"});
    let user = said("user", "u");
    let body = json!({"store": false, "input": [
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": SEAL},
        {"type": "reasoning", "id": "rs_2", "summary": summary, "encrypted_content": SEAL},
        reply("msg_paid"), user,
        {"type": "reasoning", "id": "rs_3", "summary": [], "content": plain("Open.")},
        {"type": "reasoning", "id": "rs_4", "summary": summary, "encrypted_content": "In short."},
        reply("msg_engine"), user]});
    let input = &body["input"];
    let opened =
        |id| json!({"type": "reasoning", "id": id, "summary": [], "content": plain("In short.")});
    assert_eq!(
        sent(Api::Responses, &body, &needing(Need::NoSealedReasoning))["input"],
        json!([opened("rs_2"), input[2], user, input[4], opened("rs_4"), input[6], user])
    );
    let without_id = json!({"type": "message", "role": "assistant", "content": "a"});
    assert_eq!(
        sent(Api::Responses, &body, &needing(Need::NoOpenReasoning))["input"],
        json!([input[0], input[1], input[2], user, without_id, user])
    );

    let thinking =
        |text, signature| json!({"type": "thinking", "thinking": text, "signature": signature});
    let blocks = json!([thinking("Paid.", SEAL), {"type": "redacted_thinking", "data": SEAL},
        thinking("Open.", "0123456789abcdef0123456789abcdef"), block("a")]);
    let body = json!({"messages": [said("assistant", blocks.clone()), said("assistant", json!([thinking("Only.", "")]))]});
    let left = |need| sent(Api::Messages, &body, &needing(need))["messages"].take();
    assert_eq!(
        left(Need::NoSealedReasoning)[0]["content"],
        json!([thinking("Paid.", ""), blocks[2], blocks[3]])
    );
    assert_eq!(
        left(Need::NoOpenReasoning),
        json!([said("assistant", json!([blocks[0], blocks[1], blocks[3]]))])
    );

    let chat =
        json!({"messages": [with(said("assistant", "a"), json!({"reasoning_content": "b"}))]});
    assert_eq!(
        sent(Api::Chat, &chat, &needing(Need::NoOpenReasoning))["messages"][0],
        said("assistant", "a")
    );
}

#[test]
fn a_paid_api_gets_its_own_field_names() {
    let to = AttemptTarget {
        max_tokens_cap: Some(5),
        ..target(Engine::OpenAi, &[&AS_CHAT, &[Need::StandardFields, Need::NewLimitName]])
    };
    for (api, fields, warnings) in [
        (Api::Chat, json!({"max_tokens": 9, "top_k": 3}), 1),
        (Api::Chat, json!({"max_tokens": 9, "max_completion_tokens": null}), 0),
        (Api::Chat, json!({"max_tokens": 2, "max_completion_tokens": 9}), 0),
        (Api::OllamaChat, json!({"options": {"num_predict": 5}}), 0),
        (Api::Messages, json!({"max_tokens": 9, "top_k": 3, "chat_template_kwargs": {"a": 1}}), 2),
    ] {
        let body = with(hello(api), fields);
        let sent = sent(api, &body, &to);
        assert_eq!(sent["max_completion_tokens"], 5, "{body}");
        assert!(
            ["max_tokens", "top_k", "chat_template_kwargs"].iter().all(|it| sent.get(it).is_none())
        );
        assert_eq!(warned(api, &body, &to).len(), warnings);
    }
    for (need, given, taken) in [
        (Need::StandardFields, "max_tokens", "max_tokens"),
        (Need::OldLimitName, "max_completion_tokens", "max_tokens"),
    ] {
        let sent = sent(Api::Chat, &with(hello(Api::Chat), json!({given: 9})), &needing(need));
        assert_eq!(sent, with(hello(Api::Chat), json!({taken: 9})));
    }
    let body = with(hello(Api::Messages), json!({"max_tokens": 9, "top_k": 3}));
    let with_more = with(body.clone(), json!({"min_p": 0.1}));
    assert_eq!(sent(Api::Messages, &with_more, &needing(Need::StandardFields)), body);
}

#[test]
fn the_user_never_speaks_twice_where_roles_must_take_turns() {
    let needs = [Need::AlternatingRoles, Need::OneSystemMessage];
    let to = target(Engine::Vllm, &[&AS_CHAT, &needs]);
    let opening = [
        said("user", "a"),
        said("user", "b"),
        said("assistant", "c"),
        said("system", "d"),
        said("user", "e"),
    ];
    let calling = json!({"role": "assistant", "content": "", "tool_calls": [call("1", "t", "{}")]});
    let result = json!({"type": "tool_result", "tool_use_id": "1", "content": "f"});
    let expected = json!([
        said("user", "a\n\nb"),
        said("assistant", "c"),
        said("user", "d\n\ne"),
        calling,
        tool_message("1", "f\n\ng")
    ]);
    for (api, key, rest) in [
        (Api::Chat, "messages", vec![calling.clone(), tool_message("1", "f"), said("user", "g")]),
        (
            Api::Messages,
            "messages",
            vec![
                said(
                    "assistant",
                    json!([{"type": "tool_use", "id": "1", "name": "t", "input": {}}]),
                ),
                said("user", json!([result, block("g")])),
            ],
        ),
        (
            Api::Responses,
            "input",
            vec![
                json!({"type": "function_call", "call_id": "1", "name": "t", "arguments": "{}"}),
                json!({"type": "function_call_output", "call_id": "1", "output": "f"}),
                said("user", "g"),
            ],
        ),
    ] {
        let items = [opening.to_vec(), rest].concat();
        assert_eq!(sent(api, &json!({key: items}), &to)["messages"], expected, "{api:?}");
    }
}

#[test]
fn calls_get_ids_that_are_plain_and_distinct_and_nothing_else_changes() {
    const ID: &str = "functions.t:0";
    let chat = [
        json!({"role": "assistant", "reasoning": "r", "tool_calls": [call(ID, "t", "{}")]}),
        tool_message(ID, "a"),
    ];
    let messages = [
        said("assistant", json!([{"type": "tool_use", "id": ID, "name": "t", "input": {}}])),
        said("user", json!([{"type": "tool_result", "tool_use_id": ID, "content": "a"}])),
    ];
    let responses = [
        json!({"type": "custom_tool_call", "call_id": ID, "namespace": "n", "name": "t", "input": "i"}),
        json!({"type": "custom_tool_call_output", "call_id": ID, "output": "a"}),
    ];
    let plain = regex::Regex::new(r#"id":"([0-9a-z]{9})""#).unwrap();
    for (api, key, round) in [
        (Api::Chat, "messages", chat),
        (Api::Messages, "messages", messages),
        (Api::Responses, "input", responses),
    ] {
        let items = [round.clone(), round].concat();
        let body = json!({key: items});
        let repaired = sent(api, &body, &needing(Need::PlainCallIds)).to_string();
        let ids = Vec::from_iter(plain.captures_iter(&repaired).map(|it| it[1].to_owned()));
        assert!(
            ids.len() == 4 && ids[0] == ids[1] && ids[1] != ids[2] && ids[2] == ids[3],
            "{repaired}"
        );
        let restored = plain.replace_all(&repaired, format!(r#"id":"{ID}""#));
        assert_eq!(restored.parse::<Value>().unwrap(), body);
    }
}

#[test]
fn ollama_keeps_its_own_search_and_its_chat_is_sent_only_what_it_reads() {
    let own = sent(Api::Messages, &claude_code(), &target(Engine::Ollama, &[&FOR_AN_ENGINE]));
    assert_eq!(own["tools"], claude_code()["tools"]);

    let to = target(Engine::Ollama, &[&AS_CHAT]);
    let choosing =
        |choice| with(codex(), json!({"tool_choice": choice, "top_k": 3, "reasoning": null}));
    let named = choosing(json!({"type": "custom", "name": "exec"}));
    let chat = sent(Api::Responses, &named, &to);
    assert_eq!(chat["messages"][3]["reasoning"], "Look first.");
    assert_eq!(names(&chat["tools"], "/function/name"), ["exec"]);
    assert_eq!(warned(Api::Responses, &named, &to), ["tool_choice", "top_k"]);
    assert!(sent(Api::Responses, &choosing(json!("none")), &to)["tools"].is_null());
}

#[test]
fn an_agents_limit_that_cannot_fit_beside_its_prompt_gives_way() {
    let messages = [said("user", "word ".repeat(10_000))];
    let limit = |api, asked: u64, needs: &[Need]| {
        let to = AttemptTarget { context: Some(131_072), ..target(Engine::Vllm, &[needs]) };
        sent(api, &json!({"max_tokens": asked, "messages": messages}), &to)["max_tokens"].as_u64()
    };
    assert_eq!(limit(Api::Messages, 128_000, &AS_CHAT), None);
    assert!((110_000..118_000).contains(&limit(Api::Messages, 128_000, &[]).unwrap()));
    assert_eq!(limit(Api::Messages, 120_000, &[]), Some(120_000));
    assert_eq!(limit(Api::Chat, 128_000, &[]), Some(128_000));
}

#[test]
fn calls_of_one_id_get_their_results_in_order() {
    let calls =
        json!({"role": "assistant", "tool_calls": [call("0", "f", "{}"), call("0", "g", "{}")]});
    let body = json!({"messages": [calls, tool_message("0", "F"), tool_message("0", "G")]});
    let messages = &sent(Api::Chat, &body, &needing(Need::PlainCallIds))["messages"];
    assert_eq!(
        [1, 2].map(|at| &messages[at]["tool_call_id"]),
        [0, 1].map(|at| &messages[0]["tool_calls"][at]["id"])
    );
    assert_ne!(messages[1]["tool_call_id"], messages[2]["tool_call_id"]);
}

#[test]
fn roles_take_turns_around_an_image_in_a_result_and_two_people_stay_two() {
    let to = target(Engine::Vllm, &[&AS_CHAT, &[Need::AlternatingRoles, Need::OneSystemMessage]]);
    let roles = names(&sent(Api::Messages, &claude_code(), &to)["messages"], "/role");
    assert_eq!(roles[3..], ["tool", "tool", "assistant", "user"]);
    let people = ["a", "b"].map(|name| with(said("user", "hi"), json!({"name": name})));
    let body = json!({"messages": people});
    assert_eq!(sent(Api::Chat, &body, &to), body);
}

#[test]
fn a_round_that_an_engine_began_goes_on_at_anthropic_without_thinking() {
    let mut body = claude_code();
    body["messages"][2]["content"][1] = block("\n\n");
    let repaired = sent(Api::Messages, &body, &needing(Need::NoOpenReasoning));
    assert_eq!(names(&repaired["messages"][2]["content"], "/type"), ["tool_use"; 2]);
    assert!(repaired["thinking"].is_null());
    body["messages"].as_array_mut().unwrap().extend([said("assistant", "a"), said("user", "b")]);
    assert!(sent(Api::Messages, &body, &needing(Need::NoOpenReasoning))["thinking"].is_object());
}

#[test]
fn a_long_conversation_is_translated_and_a_huge_turn_is_refused() {
    let list = |item: &str| format!("[{}{item}]", format!("{item},").repeat(20_000));
    let long = format!(r#"{{"messages":{}}}"#, list(r#"{"role":"user","content":"a"}"#));
    assert!(attempt(Api::Messages, &long, &chat_only()).is_ok());
    for huge in [
        format!(r#"{{"messages":{}}}"#, list(r#"{"role":"system"}"#)),
        format!(r#"{{"messages":[{{"role":"user","content":{}}}]}}"#, list("{}")),
        format!(r#"{{"messages":[],"tools":{}}}"#, list("{}")),
    ] {
        assert_eq!(attempt(Api::Messages, &huge, &chat_only()).err().unwrap().status, 413);
    }
}

/// JSON of any shape, under the names that the decoders read.
fn misshapen() -> impl Strategy<Value = Value> {
    const KEYS: &str = "type type type role role content content output text tools name namespace id \
        source summary encrypted_content signature input arguments execution tool_calls reasoning";
    const WORDS: &str = "user assistant system developer tool text image tool_use tool_result thinking \
        document tool_reference message reasoning function_call function_call_output custom namespace \
        custom_tool_call custom_tool_call_output additional_tools tool_search tool_search_output \
        client agent_message web_search_call function \"\n x-anthropic-billing-header:a=b;";
    let one_of = |words: &'static str| prop::sample::select(words.split(' ').collect::<Vec<_>>());
    let leaf = prop_oneof![1 => Just(Value::Null), 1 => Just(1.into()), 9 => one_of(WORDS).prop_map(Value::from)];
    let value = leaf.prop_recursive(3, 60, 6, move |inner| {
        let object = prop::collection::vec((one_of(KEYS), inner), 0..7).prop_map(Value::from_iter);
        prop_oneof![1 => object.clone(), 3 => prop::collection::vec(object, 0..5).prop_map(Value::from)]
    });
    let key =
        one_of("system instructions tools tool_choice thinking text output_config max_tokens");
    (value.clone(), prop::collection::vec((key, value), 0..3)).prop_map(|(items, more)| {
        with(json!({"messages": items, "input": items}), Value::from_iter(more))
    })
}

/// One step of a conversation, as each API has it. Only a step that ends in the user's hands is sent.
fn step(api: Api, kind: u8, id: usize) -> Vec<Value> {
    let (id, words) = (format!("c{id}"), format!("words {id}"));
    let thinking = |seal| json!({"type": "thinking", "thinking": words, "signature": seal});
    let reasoning = |seal| {
        json!({"type": "reasoning", "id": "rs", "encrypted_content": seal,
        "summary": [{"type": "summary_text", "text": words}]})
    };
    let seal = if kind == 4 { SEAL } else { "" };
    match (kind, api) {
        (0, _) => vec![said("assistant", &*words), said("user", &*words)],
        (1, _) => vec![said("assistant", &*words), said("system", &*words)],
        (2, _) => vec![said("assistant", &*words), said("user", "u"), said("developer", &*words)],
        (_, Api::Messages) => vec![
            said(
                "assistant",
                json!([thinking(seal), {"type": "tool_use", "id": id, "name": "t", "input": {}}]),
            ),
            said(
                "user",
                json!([{"type": "tool_result", "tool_use_id": id, "content": [block(&words)]}]),
            ),
            said("system", &*words),
        ],
        (_, Api::Responses) => vec![
            reasoning(seal),
            json!({"type": "custom_tool_call", "call_id": id, "namespace": "n.", "name": "t", "input": words}),
            said("developer", &*words),
            json!({"type": "custom_tool_call_output", "call_id": id, "output": words}),
        ],
        _ => vec![
            json!({"role": "assistant", "reasoning": words, "tool_calls": [call(&id, "t", "{}")]}),
            said("system", &*words),
            tool_message(&id, &words),
        ],
    }
}

proptest! {
    #![proptest_config(crate::api::seeded(256))]

    #[test]
    fn any_json_gives_json_or_a_refusal(body in misshapen()) {
        let paid: Vec<_> = Needs::REPAIRS.except(Need::PlainFunctions).iter().collect();
        let tgi = AttemptTarget { style: ApiStyle::TgiGenerate, ..chat_only() };
        let resumed = AttemptTarget { resume: Some(("a".into(), 1)), ..target(Engine::Ollama, &[&FOR_AN_ENGINE]) };
        for to in [chat_only(), target(Engine::Vllm, &[&FOR_AN_ENGINE]), target(Engine::OpenAi, &[&paid]), tgi, resumed] {
            for api in [Api::Chat, Api::Messages, Api::Responses, Api::OllamaChat] {
                match attempt(api, &body, &to) {
                    Ok(sent) => prop_assert!(
                        serde_json::from_slice::<Value>(&sent.body).is_ok(), "{api:?} {:?}", sent.body
                    ),
                    Err(refusal) => prop_assert_eq!(refusal.status, 400),
                }
            }
        }
    }

    #[test]
    fn a_growing_conversation_keeps_its_bytes_and_a_repair_is_final(
        kinds in prop::collection::vec(0..5u8, 1..7),
        repairs in prop::sample::subsequence(
            [&FOR_AN_ENGINE[..], &[Need::NoOpenReasoning, Need::AlternatingRoles, Need::PlainCallIds]].concat(), 0..=7),
        api in prop::sample::select(vec![Api::Chat, Api::Messages, Api::Responses]),
        is_translated: bool,
    ) {
        let is_translated = is_translated && api != Api::Chat;
        let to = target(Engine::Vllm, &[&repairs, if is_translated { &AS_CHAT } else { &[] }]);
        let key = if api == Api::Responses { "input" } else { "messages" };
        let mut items = vec![said("system", format!("{BILLING}\ns")), said("developer", "d"), said("user", "u")];
        let mut before = String::new();
        for (id, kind) in kinds.into_iter().enumerate() {
            items.extend(step(api, kind, id));
            let repaired = sent(api, &json!({key: items}), &to);
            let list = &repaired[if is_translated { "messages" } else { key }];
            let now = list.to_string();
            prop_assert!(now.starts_with(&before), "{before}\n{now}");
            before = now.trim_end_matches(']').into();
            if repairs.contains(&Need::OneSystemMessage) {
                let is_system = |item: &Value| item["role"] == "system" || item["role"] == "developer";
                prop_assert!(!list.as_array().unwrap()[1..].iter().any(is_system), "{now}");
            }
            if !is_translated {
                prop_assert_eq!(sent(api, &repaired, &to), repaired);
            }
        }
    }
}
