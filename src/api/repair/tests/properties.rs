//! What is true of every repair, for any request.

use proptest::prelude::*;

use super::*;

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
