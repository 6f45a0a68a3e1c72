//! Messages and Responses on engines that have only chat completions, and repairs.

use crate::support::*;

const JSON: &str = "application/json";
const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";

fn chat_only() -> Mock {
    let [engine] = mocks(Config::instant());
    for path in [MESSAGES, "/v1/messages/count_tokens", RESPONSES] {
        engine.stub(path, 404, JSON, r#"{"detail":"Not Found"}"#);
    }
    engine
}

fn last_sent(engine: &Mock) -> Value {
    engine.requests().pop().unwrap().json()
}

fn codex() -> Value {
    let space = |name, tool| json!({"type": "namespace", "name": name, "tools": [tool]});
    json!({"model": "mock-model", "store": false, "tools": [{"type": "web_search"}], "input": [
        {"type": "additional_tools", "role": "developer", "tools": [
            space("functions", json!({"type": "custom", "name": "exec"})),
            space("clock", json!({"type": "function", "name": "sleep"}))]},
        {"role": "developer", "content": "You code."},
        {"role": "user", "content": "Fix it."}]})
}

fn assert_calls_are_codexs(output: &Value) {
    let exec = json!({"type": "custom_tool_call", "name": "exec", "input": "ls \"a\"\n"});
    let sleep = json!({"type": "function_call", "namespace": "clock", "name": "sleep"});
    for (item, expected) in [(&output[0], exec), (&output[1], sleep)] {
        assert_eq!(&with(item.clone(), expected), item);
    }
}

#[tokio::test]
async fn a_turn_of_calls_comes_back_as_codex_knows_it_and_returns_as_the_engine_made_it() {
    let engine = chat_only();
    let call = |id, name, arguments| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
    let calls = [call("a", "exec", r#"{"input":"ls \"a\"\n"}"#), call("b", "clock__sleep", "{}")];
    let made = json!({"role": "assistant", "content": "", "tool_calls": calls});
    let choice = json!({"index": 0, "message": made, "finish_reason": "tool_calls"});
    engine.stub(CHAT, 200, JSON, json!({"choices": [choice]}).to_string());
    let dio = Dio::start(&[&engine], &[]).await;

    let mut request = codex();
    let reply = dio.send(RESPONSES, &request).await;
    assert!(reply.header("x-dio-warning").contains("web_search"), "{reply:?}");
    let (output, first) = (reply.json()["output"].take(), last_sent(&engine));
    assert_calls_are_codexs(&output);

    let input = request["input"].as_array_mut().unwrap();
    input.extend(output.as_array().unwrap().iter().cloned());
    input.push(json!({"type": "custom_tool_call_output", "call_id": "a", "output": "a.txt"}));
    input.push(json!({"type": "function_call_output", "call_id": "b", "output": "slept"}));
    assert_eq!(dio.send(RESPONSES, &request).await.status, 200);
    let second = last_sent(&engine);
    let result = |id, text| json!({"role": "tool", "content": text, "tool_call_id": id});
    let mut expected = first["messages"].as_array().unwrap().clone();
    expected.extend([made, result("a", "a.txt"), result("b", "slept")]);
    assert_eq!((&second["messages"], &second["tools"]), (&json!(expected), &first["tools"]));
}

#[tokio::test]
async fn tools_are_lowered_and_restored_on_the_engines_own_route() {
    let [engine] = mocks(Config::instant());
    let call = |id, name, arguments| json!({"type": "function_call", "call_id": id, "name": name, "arguments": arguments});
    let output = [call("a", "exec", r#"{"input":"ls \"a\"\n"}"#), call("b", "clock__sleep", "{}")];
    let made =
        json!({"id": "resp_1", "object": "response", "status": "completed", "output": output});
    engine.stub(RESPONSES, 200, JSON, made.to_string());
    let yaml = format!("backends: [{{url: '{}'}}]\nserver: {{repair: always}}", engine.url());
    let reply = Dio::with_yaml(&yaml).await.send(RESPONSES, &codex()).await;
    assert_calls_are_codexs(&reply.json()["output"]);
    assert!(reply.header("x-dio-warning").contains("web_search"), "{reply:?}");
    let sent = last_sent(&engine);
    assert_eq!(
        (&sent["tools"][1]["name"], &sent["input"][0]["role"]),
        (&json!("clock__sleep"), &json!("system"))
    );
}

#[tokio::test]
async fn two_sessions_of_claude_code_send_one_system_prompt() {
    let engine = chat_only();
    let dio = Dio::start(&[&engine], &[]).await;
    for session in ["a1", "b2"] {
        let line = format!("x-anthropic-billing-header: cc_version=2.1.1.{session};");
        let system = [line.as_str(), "You code."].map(|text| json!({"type": "text", "text": text}));
        let request = with(chat("hi"), json!({"max_tokens": 9, "system": system, "next_month": 1}));
        let reply = dio.send(MESSAGES, &request).await;
        assert_eq!(reply.json()["content"][0]["text"], expected_text(&last_sent(&engine)));
        assert!(reply.header("x-dio-warning").starts_with("next_month "), "{reply:?}");
        assert_eq!(last_sent(&engine)["messages"][0]["content"], "You code.");
    }
}

#[tokio::test]
async fn what_a_chat_cannot_say_is_refused_in_the_clients_api() {
    let engine = chat_only();
    let dio = Dio::start(&[&engine], &[]).await;
    let pdf = json!([{"type": "document", "source": {"type": "base64", "data": "JVBE"}}]);
    let with_pdf = json!({"max_tokens": 9, "messages": [{"role": "user", "content": pdf}]});
    let follow_up = json!({"input": "hi", "previous_response_id": "resp_1"});
    for (path, request, name) in
        [(MESSAGES, with_pdf, "document"), (RESPONSES, follow_up, "previous_response_id")]
    {
        let reply = dio.send(path, &with(request, json!({"model": "mock-model"}))).await;
        let error = &reply.json()["error"];
        assert_eq!(
            (reply.status, &error["type"]),
            (400, &json!("invalid_request_error")),
            "{error}"
        );
        assert!(error["message"].as_str().unwrap().contains(name), "{error}");
    }
    assert!(engine.requests().iter().all(|seen| seen.path != CHAT));
}
