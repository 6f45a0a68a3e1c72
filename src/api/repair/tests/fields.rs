//! Top-level fields that a backend names otherwise, or cannot take as they are.

use super::*;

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
