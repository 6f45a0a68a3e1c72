//! Late system messages, and roles that must take turns.

use super::*;

#[test]
fn without_a_need_system_messages_stay_but_never_part_a_call_from_its_result() {
    let chat = sent(Api::Responses, &codex(), &chat_only());
    let roles = ["system", "system", "user", "assistant", "tool", "tool", "system", "user"];
    assert_eq!(names(&chat["messages"], "/role"), roles);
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
fn roles_take_turns_around_an_image_in_a_result_and_two_people_stay_two() {
    let to = target(Engine::Vllm, &[&AS_CHAT, &[Need::AlternatingRoles, Need::OneSystemMessage]]);
    let roles = names(&sent(Api::Messages, &claude_code(), &to)["messages"], "/role");
    assert_eq!(roles[3..], ["tool", "tool", "assistant", "user"]);
    let people = ["a", "b"].map(|name| with(said("user", "hi"), json!({"name": name})));
    let body = json!({"messages": people});
    assert_eq!(sent(Api::Chat, &body, &to), body);
}
