//! Reasoning that moves between engines and a paid API.

use super::*;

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
fn a_round_that_an_engine_began_goes_on_at_anthropic_without_thinking() {
    let mut body = claude_code();
    body["messages"][2]["content"][1] = block("\n\n");
    let repaired = sent(Api::Messages, &body, &needing(Need::NoOpenReasoning));
    assert_eq!(names(&repaired["messages"][2]["content"], "/type"), ["tool_use"; 2]);
    assert!(repaired["thinking"].is_null());
    body["messages"].as_array_mut().unwrap().extend([said("assistant", "a"), said("user", "b")]);
    assert!(sent(Api::Messages, &body, &needing(Need::NoOpenReasoning))["thinking"].is_object());
}
