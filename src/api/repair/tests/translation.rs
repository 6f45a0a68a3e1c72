//! What a translation to chat carries, names in a warning, or refuses.

use super::*;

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
