//! What the scan takes an engine to render.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::{PromptHasher, Scan, scan};
use crate::api::{Api, Need, seeded};
use crate::model::{Block, Rewrite};

fn scanned(api: Api, body: &Value) -> Scan {
    scan(api, body.to_string().as_bytes(), 7).unwrap()
}

fn blocks(api: Api, body: &Value) -> Vec<Block> {
    scanned(api, body).prompt.blocks
}

fn said(role: &str) -> Value {
    json!({"role": role, "content": "some words that fill a block"})
}

/// One step of an agent's conversation.
#[derive(Clone, Debug)]
enum Step {
    User(String),
    System(String),
    Reasoning(String),
    Answer(String),
    Call(String),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let kinds = [Step::User, Step::System, Step::Reasoning, Step::Answer, Step::Call];
    let step = (0..kinds.len(), "[a-z ]{20,400}").prop_map(move |(kind, text)| kinds[kind](text));
    prop::collection::vec(step, 1..12)
}

/// `noise` is all that differs between two sessions with one history.
fn responses(steps: &[Step], noise: &str) -> Value {
    let message = |role: &str, text: &str| {
        let part = json!({"type": "input_text", "text": text, "annotations": [noise]});
        json!({"type": "message", "id": noise, "role": role, "content": [part], "status": noise, "new": noise})
    };
    let items = steps.iter().flat_map(|step| match step {
        Step::User(text) => vec![message("user", text)],
        Step::System(text) => vec![message("developer", text)],
        Step::Answer(text) => vec![message("assistant", text)],
        Step::Reasoning(text) => vec![
            json!({"type": "reasoning", "id": noise, "summary": [noise], "encrypted_content": noise}),
            json!({"type": "reasoning", "id": noise, "content": [{"type": "reasoning_text", "text": text}]}),
        ],
        Step::Call(text) => vec![
            json!({"type": "function_call", "id": noise, "call_id": "c", "name": "f", "arguments": text}),
            json!({"type": "custom_tool_call_output", "id": noise, "call_id": "c", "output": text}),
        ],
    });
    let deferred = json!({"type": "function", "name": noise, "defer_loading": true});
    let namespace = json!({"type": "namespace", "name": "a group of tools", "tools": [deferred]});
    let tools = json!([{"type": "web_search", "filters": noise}, namespace]);
    json!({"tools": tools, "input": Vec::from_iter(items), "prompt_cache_key": noise})
}

fn messages(steps: &[Step], noise: &str) -> Value {
    let message = |role: &str, part: Value| json!({"role": role, "content": [part]});
    let text = |text: &str| json!({"type": "text", "text": text, "cache_control": {"ttl": noise}});
    let items = steps.iter().flat_map(|step| match step {
        Step::User(words) => vec![message("user", text(words))],
        Step::Answer(words) => vec![message("assistant", text(words))],
        Step::System(words) => {
            vec![json!({"role": "system", "content": words, "output_config": noise})]
        }
        Step::Reasoning(words) => vec![
            message("assistant", json!({"type": "redacted_thinking", "data": noise})),
            message(
                "assistant",
                json!({"type": "thinking", "thinking": words, "signature": noise}),
            ),
        ],
        Step::Call(words) => vec![
            message("assistant", json!({"type": "tool_use", "id": "c", "input": {"id": words}})),
            message("user", json!({"type": "tool_result", "tool_use_id": "c", "content": words})),
        ],
    });
    let tool = |name: &str| json!({"name": name, "input_schema": {"type": "object"}});
    let deferred = noise.chars().map(|name| json!({"name": name, "defer_loading": true}));
    let tools = [tool("first")].into_iter().chain(deferred).chain([tool("last")]);
    let system = [text(&format!("x-anthropic-billing-header: {noise};")), text("the rules")];
    json!({"tools": Vec::from_iter(tools), "system": system, "messages": Vec::from_iter(items)})
}

type Shape = fn(&[Step], &str) -> Value;
const SHAPES: [(Api, Shape); 2] = [(Api::Responses, responses), (Api::Messages, messages)];

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn one_history_has_the_same_blocks_in_every_session(steps in steps(), one in "[a-z]{1,9}", other in "[A-Z]{1,40}") {
        for (api, body) in SHAPES {
            prop_assert_eq!(scanned(api, &body(&steps, &one)).prompt, scanned(api, &body(&steps, &other)).prompt);
        }
    }

    #[test]
    fn each_turn_is_the_start_of_the_next(steps in steps(), cut in any::<prop::sample::Index>()) {
        for (api, body) in SHAPES {
            let before = blocks(api, &body(&steps[..cut.index(steps.len())], "a"));
            let after = blocks(api, &body(&steps, "bc"));
            prop_assert!(after.starts_with(&before) && after.len() > before.len());
        }
    }
}

#[test]
fn an_id_in_a_schema_an_input_or_a_result_is_rendered() {
    let bodies: [fn(&str) -> Value; 4] = [
        |id| json!({"tools": [{"name": "f", "input_schema": {"id": id}}]}),
        |id| json!({"tools": [{"name": "f", "id": id}]}),
        |id| json!({"messages": [{"content": [{"type": "tool_use", "input": {"id": id}}]}]}),
        |id| json!({"messages": [{"type": "function_call_output", "output": {"id": id}}]}),
    ];
    for body in bodies {
        let [one, other] = ["a", "b"].map(|id| blocks(Api::Messages, &body(&id.repeat(20))));
        assert_ne!(one, other, "{}", body(""));
    }
}

#[test]
fn what_some_engine_renders_is_sized_and_housekeeping_is_not() {
    let text = "word ".repeat(8000);
    let part = |role: &str, part: Value| json!({"messages": [{"role": role, "content": [part]}]});
    let marked = json!({"type": "text", "text": "", "cache_control": text});
    for body in [
        json!({"system": format!("x-anthropic-billing-header {text}")}),
        json!({"tools": [{"name": "f", "description": text, "defer_loading": true}]}),
        json!({"tools": [{"type": "odd", "function": {"description": text}}]}),
        json!({"tools": [{"name": "f", "cache_control": text}]}),
        json!({"messages": [{"role": "user", "unheard_of": text}]}),
        json!({"messages": [{"role": "tool", "tool_call_id": text}]}),
        json!({"messages": [{"type": "reasoning", "encrypted_content": text}]}),
        part("assistant", json!({"type": "tool_use", "id": text})),
        part("user", json!({"type": "tool_result", "content": [marked]})),
        part("user", json!({"type": "tool_result", "content": [{"type": "text", "id": text}]})),
        part("tool", marked.clone()),
    ] {
        let scan = scanned(Api::Messages, &body);
        assert!(
            scan.size.likely >= 10_000 && scan.prompt_bytes >= 40_000,
            "{:.90}",
            body.to_string()
        );
    }
    for body in [
        json!({"messages": [{"role": "user", "id": text, "status": text}]}),
        part("assistant", json!({"type": "thinking", "signature": text})),
        part("assistant", json!({"type": "output_text", "annotations": [text]})),
        part("user", marked.clone()),
    ] {
        assert!(scanned(Api::Messages, &body).size.likely < 20, "{:.90}", body.to_string());
    }
}

#[test]
fn a_chat_with_calls_hashes_as_in_a_saved_index_of_the_first_scheme() {
    let (function, calls) = (r#"{"name":"a long name"}"#, r#"[{"id":"c","function":{}}]"#);
    let body = format!(
        r#"{{"tools":[{{"type":"function","function":{function}}}],"messages":[
            {{"tool_calls":{calls},"role":"assistant"}},
            {{"content":"the result","tool_call_id":"c","role":"tool"}}]}}"#
    );
    let mut hasher = PromptHasher::new(7);
    for message in [
        &[function, r#""function""#][..],
        &[r#""assistant""#, calls],
        &[r#""tool""#, r#""c""#, "the result"],
    ] {
        message.iter().for_each(|piece| hasher.text(piece.as_bytes()));
        hasher.end_message();
    }
    assert_eq!(scan(Api::Chat, body.as_bytes(), 7).unwrap().prompt.blocks, hasher.finish().blocks);
}

#[test]
fn what_a_template_reads_splits_the_cache_and_not_the_session() {
    let with = |fields: &str| {
        let body = format!(r#"{{{fields}"messages":[{}]}}"#, said("user"));
        let scan = scan(Api::Chat, body.as_bytes(), 7).unwrap();
        (scan.prompt.blocks[0].hash, scan.session)
    };
    let all = [
        "",
        r#""reasoning_effort":"low","#,
        r#""reasoning_effort":"high","#,
        r#""reasoning":{"effort":"low"},"#,
        r#""output_config":{"effort":"low"},"#,
        r#""thinking":{"type":"enabled","budget_tokens":1024},"#,
        r#""think":false,"#,
        r#""chat_template_kwargs":{"a":1,"b":2},"#,
        r#""chat_template_kwargs":{"a":2,"b":1},"#,
    ]
    .map(with);
    assert_eq!(std::collections::HashSet::from(all).len(), all.len());
    assert!(all.iter().all(|(_, session)| *session == all[0].1));
    for (fields, like) in [
        (r#""temperature":1,"reasoning_effort":null,"reasoning":{"summary":"auto"},"#, 0),
        (r#""output_config":{"format":{},"effort":"low"},"#, 4),
        (r#""thinking":{"type":"enabled","budget_tokens":9},"#, 5),
        (r#""chat_template_kwargs":{"b":2, "a":1},"#, 7),
    ] {
        assert_eq!(with(fields), all[like], "{fields}");
    }
}

#[test]
fn reasoning_is_dropped_only_on_the_turn_that_closes_a_round_of_calls() {
    let kinds = |letter| match letter {
        'u' => Step::User,
        's' => Step::System,
        'r' => Step::Reasoning,
        'c' => Step::Call,
        _ => Step::Answer,
    };
    for (api, body) in SHAPES {
        let prompt = |letters: &str| {
            let steps = Vec::from_iter(letters.chars().map(|it| kinds(it)("words ".repeat(9))));
            scanned(api, &body(&steps, "a")).prompt
        };
        for (letters, kept) in [("urcrcau", "u"), ("urcaus", "u"), ("urcauucrcau", "urcauuc")] {
            assert_eq!(
                prompt(letters).rewrite,
                Some((Rewrite::ReasoningDropped, prompt(kept).bytes))
            );
        }
        for letters in ["urcrc", "urcs", "urau", "uccau", "urcaurc"] {
            assert_eq!(prompt(letters).rewrite, None, "{letters}");
        }
        assert!(prompt("uc").mid_conversation && !prompt("us").mid_conversation);
    }
}

#[test]
fn tools_and_system_text_are_found_among_the_messages() {
    let tools = json!({"type": "additional_tools", "role": "developer", "tools": [{"name": "f"}]});
    let input = [tools, said("developer"), said("developer"), said("user"), said("developer")];
    let scan = scanned(Api::Responses, &json!({"input": input}));
    let (layout, ends) = (&scan.prompt.layout, &scan.prompt.layout.message_ends);
    assert_eq!([layout.tools_end, layout.system_end], [ends[0], ends[2]]);
    assert!(scan.tools && ends.len() == 5 && ends[4] == scan.prompt.bytes);
}

#[test]
fn only_a_request_that_a_repair_could_change_is_marked() {
    use Need::*;
    let list = |items: Value| json!({"messages": items});
    let tool = |tool: Value| json!({"tools": [tool]});
    let call = json!({"role": "assistant", "content": [{"type": "tool_use", "id": "c"}]});
    for (body, needs) in [
        (list(json!([said("system"), said("user"), call, said("tool")])), &[][..]),
        (json!({"system": "", "messages": [said("system")]}), &[]),
        (tool(json!({"type": "function"})), &[]),
        (tool(json!({"type": "custom", "input_schema": {}, "defer_loading": true})), &[]),
        (list(json!([said("user"), said("system")])), &[OneSystemMessage]),
        (list(json!([said("system"), said("system")])), &[OneSystemMessage]),
        (list(json!([said("developer")])), &[OneSystemMessage]),
        (json!({"messages": [said("system")], "instructions": "a"}), &[OneSystemMessage]),
        (json!({"system": [{"text": "x-anthropic-billing-header: a"}]}), &[NoBillingLine]),
        (tool(json!({"type": "custom"})), &[PlainFunctions]),
        (tool(json!({"type": "namespace", "tools": []})), &[PlainFunctions]),
        (tool(json!({"type": "web_search_20250305"})), &[PlainFunctions]),
        (list(json!([{"type": "custom_tool_call"}])), &[PlainFunctions]),
        (list(json!([{"type": "function_call", "namespace": "a"}])), &[PlainFunctions]),
        (list(json!([{"type": "reasoning"}])), &[NoSealedReasoning, NoOpenReasoning]),
        (list(json!([{"reasoning_content": "a"}])), &[NoOpenReasoning]),
        (list(json!([{"type": "message", "id": "a"}])), &[NoOpenReasoning]),
    ] {
        let found = scanned(Api::Chat, &body).changed_by;
        for need in
            [OneSystemMessage, NoBillingLine, PlainFunctions, NoSealedReasoning, NoOpenReasoning]
        {
            assert_eq!(found.has(need), needs.contains(&need), "{need:?} in {body}");
        }
    }
}

#[test]
fn roles_that_do_not_take_turns_and_calls_are_marked() {
    let result = json!({"type": "tool_result"});
    let item = |letter| match letter {
        's' => said("system"),
        'u' => said("user"),
        'a' => said("assistant"),
        'c' => json!({"role": "assistant", "tool_calls": [{"id": "c"}]}),
        't' => said("tool"),
        'r' => json!({"role": "user", "content": [result, result]}),
        _ => json!({"role": "user", "content": [result, {"type": "text", "text": "a"}]}),
    };
    let found = |letters: &str| {
        scanned(Api::Chat, &json!({"messages": Vec::from_iter(letters.chars().map(item))}))
            .changed_by
    };
    for letters in ["ssuau", "ucttau", "ucrs", "usas"] {
        assert!(!found(letters).has(Need::AlternatingRoles), "{letters}");
    }
    for letters in ["suu", "usu", "uasu", "uctu", "ucru", "ucm"] {
        assert!(found(letters).has(Need::AlternatingRoles), "{letters}");
    }
    assert!(found("uct").has(Need::PlainCallIds) && !found("uau").has(Need::PlainCallIds));
}

#[test]
fn only_the_turn_on_which_a_search_finds_tools_may_be_rewritten_from_the_tools_on() {
    let reference = json!([{"type": "tool_result", "content": [{"type": "tool_reference"}]}]);
    for found in
        [json!({"role": "user", "content": reference}), json!({"type": "tool_search_output"})]
    {
        let prompt = |last| {
            let messages = json!([said("user"), said("assistant"), found, said(last)]);
            scanned(Api::Messages, &json!({"tools": [{"name": "search"}], "messages": messages}))
                .prompt
        };
        let loading = prompt("system");
        assert_eq!(loading.rewrite, Some((Rewrite::ToolsAdded, loading.layout.tools_end)));
        assert_eq!(prompt("assistant").rewrite, None);
    }
}
