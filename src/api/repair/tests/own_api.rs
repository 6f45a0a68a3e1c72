//! Requests that are repaired without being translated.

use super::*;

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
