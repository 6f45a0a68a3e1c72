//! Tools that are lowered to plain functions, or left out.

use super::*;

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
