use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::api::edit::Edits;
use crate::api::limit::Bounds;
use crate::api::seeded;
use crate::engines::Engine;

fn scanned(api: Api, body: impl ToString) -> Scan {
    scan(api, body.to_string().as_bytes(), 7).unwrap()
}

fn refusal(api: Api, body: &str) -> String {
    scan(api, body.as_bytes(), 7).unwrap_err().message
}

fn edited(api: Api, body: &str, edits: &Edits<'_>) -> String {
    String::from_utf8(scanned(api, body).patch(edits).applied_to(body.as_bytes())).unwrap()
}

fn capped(cap: u64) -> Bounds {
    Bounds { cap: Some(cap), ..Bounds::default() }
}

/// Whether Python's parser may accept what serde_json refused.
fn is_only_strict(error: &serde_json::Error) -> bool {
    ["out of range", "surrogate", "hex escape"]
        .iter()
        .any(|words| error.to_string().contains(words))
}

/// Whether `a`'s blocks are the start of `b`'s.
fn leads_to(a: &Scan, b: &Scan) -> bool {
    !a.prompt.blocks.is_empty() && b.prompt.blocks.starts_with(&a.prompt.blocks)
}

#[test]
fn a_conversation_hashes_alike_however_it_is_spelled() {
    let (system, question) = ("rules ".repeat(100), "question ".repeat(50));
    let tools = json!([{"name": "search", "input_schema": {"type": "object"}}]);
    let first = scanned(
        Api::Messages,
        json!({"tools": tools, "system": system, "messages": [{"role": "user", "content": question}]}),
    );
    let mark = json!({"type": "ephemeral"});
    let next = json!({
        "messages": [
            {"content": [{"text": question, "cache_control": mark, "type": "text"}], "role": "user"},
            {"role": "assistant", "content": "an answer that fills a block"},
        ],
        "system": [{"type": "text", "text": "x-anthropic-billing-header: cch=1f2e3;"}, {"type": "text", "text": system}],
        "tools": [{"input_schema": {"type": "object"}, "cache_control": mark, "name": "search"}],
    });
    let next = scanned(
        Api::Messages,
        serde_json::to_string_pretty(&next)
            .unwrap()
            .replace("{\n        \"type\": \"object\"\n      }", r#"{"type":"object"}"#),
    );
    assert!(leads_to(&first, &next));
    assert_eq!(first.session, next.session);
    assert!(next.prompt.mid_conversation && !first.prompt.mid_conversation && next.tools);
}

#[test]
fn tools_tool_calls_and_images_are_part_of_the_prefix() {
    let with = |tool: &str, call: &str, image: &str| {
        let messages = json!([
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": image.repeat(100_000)}}]},
            {"role": "assistant", "tool_calls": [{"function": {"name": call}}]},
        ]);
        scanned(
            Api::Chat,
            json!({"messages": messages, "tools": [{"type": "function", "function": {"name": tool}}]}),
        )
    };
    let base = with("a", "a", "a");
    assert!(leads_to(&base, &with("a", "a", "a")));
    assert!(
        [with("b", "a", "a"), with("a", "b", "a"), with("a", "a", "b")]
            .iter()
            .all(|other| !leads_to(&base, other))
    );
    assert!(base.prompt.has_media && base.prompt.bytes.0 < 4000);
}

#[test]
fn a_growing_prompt_keeps_its_blocks_and_a_long_one_has_few() {
    let of = |bytes: usize| scanned(Api::Completions, json!({"prompt": "x".repeat(bytes)}));
    assert!(leads_to(&of(1000), &of(100_000)));
    assert!(of(2_000_000).prompt.blocks.len() < 200);
}

#[test]
fn a_limit_that_an_engine_may_ignore_is_not_counted_on() {
    for (api, body, sure) in [
        (Api::Chat, json!({"max_tokens": 5}), Some(5)),
        (Api::Chat, json!({"n_predict": 1, "MAX_TOKENS": 1, "options": {"max_tokens": 1}}), None),
        (Api::Chat, json!({"max_completion_tokens": 1, "max_tokens": 600}), Some(600)),
        (Api::Chat, json!({"max_tokens": 1, "n_predict": -1}), None),
        (Api::Responses, json!({"max_tokens": 1}), None),
        (Api::OllamaChat, json!({"num_predict": 1}), None),
        (Api::OllamaChat, json!({"options": {"num_predict": 7}}), Some(7)),
    ] {
        assert_eq!(scanned(api, body.clone()).sure_limit, sure, "{body}");
    }
}

#[test]
fn only_the_edited_values_change() {
    let body = r#"{ "z":12345678901234567890123, "model" : "alias","options":{"num_predict":-2},"stream":true,"max_tokens":99,"messages":[{}] }"#;
    let edits =
        Edits { model: Some("real\"name"), add_model: true, bounds: capped(50), ask_usage: true };
    let expected = r#"{"stream_options":{"include_usage":true}, "z":12345678901234567890123, "model" : "real\"name","options":{"num_predict":50},"stream":true,"max_tokens":50,"messages":[{}] }"#;
    assert_eq!(edited(Api::Chat, body, &edits), expected);
    assert_eq!(edited(Api::Chat, body, &Edits::default()), body);
    assert_eq!(
        edited(Api::Embeddings, "{}", &Edits { ask_usage: false, ..edits }),
        r#"{"model":"real\"name"}"#
    );
}

#[test]
fn bad_requests_name_their_cause() {
    for (body, cause) in [
        ("[]", "must be a JSON object"),
        (r#"{"messages":[1],}"#, "expected a key at byte 16"),
        (&format!("{{{}}}", [r#""max_tokens":1"#; MOST_EDITS + 1].join(",")), "too many times"),
        (&format!(r#"{{"model":"{}"}}"#, "m".repeat(LONGEST_NAME)), "over 4096 bytes"),
    ] {
        assert!(refusal(Api::Chat, body).contains(cause), "{body}: {}", refusal(Api::Chat, body));
    }
    let nested = |depth: usize| {
        format!(r#"{{"messages":{}1{}}}"#, "[".repeat(depth - 1), "]".repeat(depth - 1))
    };
    assert!(scan(Api::Chat, nested(128).as_bytes(), 0).is_ok());
    assert!(refusal(Api::Chat, &nested(129)).contains("128 deep"));
}

#[test]
fn only_plain_text_streams_are_resumable() {
    let is_resumable = |field: &str| {
        scanned(Api::Chat, format!(r#"{{"messages":[1],"stream":true,{field}}}"#)).resumable
    };
    for field in [
        r#""n":1"#,
        r#""logprobs":false"#,
        r#""response_format":{"type": "text"}"#,
        r#""tool_choice":"auto""#,
    ] {
        assert!(is_resumable(field), "{field}");
    }
    for field in [
        r#""n":2"#,
        r#""logprobs":true"#,
        r#""response_format":{"type":"json_object"}"#,
        r#""grammar":"x""#,
        r#""include_reasoning":false"#,
        r#""input_ids":[1]"#,
        r#""prompt_embeds":"AA==""#,
        r#""session_params":{"id":"a"}"#,
        r#""kv_transfer_params":{"do_remote_prefill":true}"#,
    ] {
        assert!(!is_resumable(field), "{field}");
    }
}

#[test]
fn what_can_be_routed_and_clamped_is_left_to_the_engine() {
    let edits = Edits { bounds: capped(500), ..Edits::default() };
    for body in [
        "{}",
        r#"{"messages":[],"prompt":"\n"}"#,
        r#"{"prompt_embeds":"AA==","model":7}"#,
        r#"{"messages":["\ud83d"],"temperature":NaN,"logit_bias":{"1":-Infinity},"x":1e999}"#,
        "\u{feff}{\"max_tokens\":100.0}",
        r#"{"max_tokens":0,"max_new_tokens":-2,"max_completion_tokens":true,"n_predict":"7"}"#,
    ] {
        for api in [Api::Chat, Api::Completions, Api::Messages] {
            assert_eq!(edited(api, body, &edits), body);
        }
    }
}

#[test]
fn no_spelling_of_a_limit_or_a_model_escapes_the_edits() {
    let edits = Edits { model: Some("m"), add_model: true, bounds: capped(9), ask_usage: false };
    for (given, sent) in [
        (r#""max_tokens":1e9"#, r#""max_tokens":9"#),
        (r#""max_tokens":" 1_000""#, r#""max_tokens":9"#),
        (r#""max_to\u212Aen\u017f":10"#, r#""max_to\u212Aen\u017f":9"#),
        (r#""Options":{"NUM_PREDICT":-7}"#, r#""Options":{"NUM_PREDICT":9}"#),
        (
            r#""sampling_params":[{"max_new_tokens":10}]"#,
            r#""sampling_params":[{"max_new_tokens":9}]"#,
        ),
        (r#""Model":"other""#, r#""Model":"m""#),
    ] {
        let body = |field| format!(r#"{{"model":"m",{field}}}"#);
        assert_eq!(edited(Api::Chat, &body(given), &edits), body(sent));
    }
    let from_go = scanned(Api::OllamaGenerate, r#"{"Model":"m","Prompt":"hi","Stream":false}"#);
    assert!(from_go.model.as_deref() == Some("m") && from_go.has_prompt && !from_go.stream);
}

#[test]
fn nothing_is_shared_across_salts() {
    let with = |fields: &str| {
        scanned(Api::Completions, format!(r#"{{{fields}"prompt":"{}"}}"#, "x".repeat(999)))
    };
    let hashes = |scan: Scan| {
        let own = [scan.session, scan.session_named(b"s"), scan.prompt.opening];
        scan.prompt
            .blocks
            .iter()
            .map(|block| block.hash)
            .chain(own)
            .collect::<std::collections::HashSet<_>>()
    };
    let salts = ["", r#""cache_salt":"a","#, r#""cache_salt":"b","#, r#""extra_key":"a","#];
    let all: Vec<_> = salts.iter().flat_map(|salt| hashes(with(salt))).collect();
    assert_eq!(all.iter().collect::<std::collections::HashSet<_>>().len(), all.len());
    assert_eq!(hashes(with(r#""cache_salt":"\u0061","#)), hashes(with(salts[1])));
    assert_eq!(hashes(with(r#""cache_salt":null,"#)), hashes(with("")));
    let mut unsalted = PromptHasher::new(7);
    unsalted.text(&[b'x'; 999]);
    assert_eq!(with("").prompt.blocks, unsalted.finish().blocks);
}

#[test]
fn choices_are_counted_as_each_engine_does() {
    for (body, engine, count) in [
        (json!({"prompt": ["a", "b"], "n": 3}), Engine::Vllm, 6),
        (json!({"prompt": ["a", "b"], "n": 3}), Engine::Tgi, 2),
        (json!({"prompt": [[1], [2]]}), Engine::Sglang, 2),
        (json!({"prompt": ["a", 1, 2]}), Engine::LlamaCpp, 1),
        (json!({"prompt": "a", "n_cmpl": 2}), Engine::LlamaCpp, 2),
        (json!({"prompt": "a", "n_cmpl": 2}), Engine::Vllm, 1),
    ] {
        assert_eq!(scanned(Api::Completions, &body).choices.least(engine), count, "{body}");
    }
}

#[test]
fn token_ids_are_a_prompt_too() {
    let scan = scanned(Api::Native, json!({"input_ids": vec![1234; 500], "text": null}));
    assert!(scan.prompt.bytes.0 > 2000 && !scan.prompt.blocks.is_empty());
}

/// `name`, with some of its letters escaped.
fn spelling(name: &'static str) -> impl Strategy<Value = String> {
    any::<u32>().prop_map(move |escapes| {
        let letter = |(at, c): (usize, char)| {
            if escapes >> at & 9 == 9 { format!("\\u{:04x}", c as u32) } else { c.into() }
        };
        format!("\"{}\"", name.chars().enumerate().map(letter).collect::<String>())
    })
}

pub(crate) fn json_text() -> impl Strategy<Value = String> {
    let string = r#""([a-zé ]{0,70}|\\[n"\\/]|\\u00e9|\\ud83d\\ude00){0,4}""#;
    let scalar = prop_oneof![
        string,
        "-?(0|[1-9][0-9]{0,22})(\\.[0-9]+)?([eE][-+]?[0-9]{1,3})?",
        "true|false|null"
    ];
    scalar.prop_recursive(3, 12, 3, |inner| {
        let member = ("\"(content|text|role|type|image_url|k)\"", inner.clone())
            .prop_map(|(key, value)| format!("{key}: {value}"));
        prop_oneof![
            prop::collection::vec(inner, 0..3).prop_map(|items| format!("[{}]", items.join(" ,"))),
            prop::collection::vec(member, 0..3)
                .prop_map(|members| format!("{{{}}}", members.join(",\n"))),
        ]
    })
}

fn request_text() -> impl Strategy<Value = String> {
    let limit = || "null|-1|[1-9][0-9]{0,4}";
    let member = prop_oneof![
        (spelling("model"), r#""[a-c]\\u0078"|null"#.prop_map(String::from)).boxed(),
        (spelling("max_tokens"), limit().prop_map(String::from)).boxed(),
        (spelling("stream"), "true|false".prop_map(String::from)).boxed(),
        (
            spelling("options"),
            (spelling("num_predict"), limit()).prop_map(|(k, v)| format!("{{{k}:{v}}}"))
        )
            .boxed(),
        (prop_oneof![spelling("input"), spelling("tools"), spelling("other")], json_text()).boxed(),
    ];
    let member = member.prop_map(|(key, value)| format!("{key}:{value}"));
    prop::collection::vec(member, 0..7).prop_map(|members| format!("{{{}}}", members.join(",")))
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn reads_and_edits_what_serde_json_reads(body in request_text()) {
        let (scan, tree) = match (scan(Api::Embeddings, body.as_bytes(), 0), serde_json::from_str::<Value>(&body)) {
            (Ok(scan), Ok(tree)) => (scan, tree),
            (scan, tree) => {
                prop_assert!(scan.is_ok() && is_only_strict(&tree.unwrap_err()));
                return Ok(());
            }
        };
        prop_assert_eq!(scan.model.as_deref(), tree["model"].as_str());
        prop_assert_eq!(scan.stream, tree["stream"] == true);
        if tree.get("options").is_none() {
            prop_assert_eq!(scan.max_tokens, tree["max_tokens"].as_u64());
        }
        let edits = Edits { model: Some("served"), add_model: true, bounds: capped(100), ask_usage: false };
        let sent = scan.patch(&edits).applied_to(body.as_bytes());
        let mut expected = tree;
        expected["model"] = "served".into();
        for place in ["/max_tokens", "/options/num_predict"] {
            if let Some(limit) = expected.pointer_mut(place).filter(|limit| !limit.is_null()) {
                *limit = limit.as_u64().unwrap_or(100).min(100).into();
            }
        }
        prop_assert_eq!(serde_json::from_slice::<Value>(&sent).unwrap(), expected);
        // An engine that takes the first of duplicate keys finds nothing else either.
        let again = super::scan(Api::Embeddings, &sent, 0).unwrap();
        prop_assert!(again.limits.iter().all(|limit| limit.tokens.is_some_and(|tokens| tokens <= 100)));
        prop_assert!(again.model_spans.iter().all(|span| &sent[span.clone()] == br#""served""#));
    }

    #[test]
    fn gives_serde_jsons_verdict_on_damaged_text(
        body in json_text(),
        damage in prop::collection::vec((any::<prop::sample::Index>(), prop::sample::select(&b"\"\\{}[],:0-.eu \n\x01\xff"[..]), 0..3u8), 1..3),
    ) {
        let mut body = format!(r#"{{"input":{body}}}"#).into_bytes();
        for (at, byte, how) in damage {
            let at = at.index(body.len());
            match how {
                0 => body[at] = byte,
                1 => body.insert(at, byte),
                _ => drop(body.remove(at)),
            }
        }
        let tree = serde_json::from_slice::<Value>(&body);
        prop_assume!(!tree.as_ref().is_err_and(is_only_strict));
        let is_object = tree.is_ok_and(|tree| tree.is_object());
        prop_assert_eq!(scan(Api::Embeddings, &body, 0).is_ok(), is_object, "{}", String::from_utf8_lossy(&body));
    }
}
