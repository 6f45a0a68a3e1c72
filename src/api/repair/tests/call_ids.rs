//! The ids of tool calls.

use super::*;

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
