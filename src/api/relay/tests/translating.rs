//! Every dialect's decoder on every dialect's encoder, as a strict client reads the result.

use std::time::SystemTime;

use dio_mock::Turn;
use proptest::prelude::*;

use super::agents::{read, streams};
use super::*;
use crate::api::neutral::{LoweredKind, LoweredTool, LoweredTools, Wording};
use crate::api::translate::{Decoder, Translation};

const CHAT: &str = "/v1/chat/completions";
const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";
const PATHS: [&str; 4] = [CHAT, MESSAGES, RESPONSES, "/api/chat"];

fn translation(from: &str, to: &str) -> Box<dyn ReplyTranslator> {
    let tool = |name: &str, namespace: Option<&str>, kind| LoweredTool {
        name: name.into(),
        namespace: namespace.map(Into::into),
        kind,
    };
    let request = b"{\"tools\": [\n{\"type\": \"function\", \"name\": \"f\"}]}";
    let wording = Wording {
        request: Some(crate::api::json::Object::new(request, &[])),
        model: "asked",
        sent_at: SystemTime::UNIX_EPOCH,
        prompt_bytes: 400,
        tools: LoweredTools::from([
            ("files__patch".into(), tool("patch", Some("files"), LoweredKind::Custom)),
            ("clock__now".into(), tool("now", Some("clock"), LoweredKind::Function)),
            ("tool_search".into(), tool("tool_search", None, LoweredKind::Search)),
        ]),
        wants_usage: true,
    };
    let [from, to] = [from, to].map(|path| Api::at(path).unwrap());
    Box::new(Translation::new(to, Decoder::Of(from), wording, Engine::Vllm))
}

/// What the client at `to` gets from one engine after another, each with the API that it speaks.
fn relayed(
    to: &str,
    extent: Withholding,
    attempts: &[(&str, &[u8])],
    size: usize,
) -> (Vec<u8>, Relay) {
    let (mut relay, mut all) =
        (relay_of(Api::at(to).unwrap(), true).withholding(extent), Vec::new());
    for (from, stream) in attempts {
        if relay.is_started() && !relay.is_withholding() && relay.resumable_text().is_none() {
            break;
        }
        relay.prepare_resume(None, |_| 0);
        let framing = Api::at(from).unwrap().dialect().framing;
        let mut upstream = relay.begin(Engine::Vllm, framing, Some(translation(from, to)), false);
        let mut chunks = stream.chunks(size).map(|it| (it, false)).chain([(&[][..], true)]);
        let outcome =
            chunks.try_for_each(|(it, end)| relay.push(&mut upstream, it, end, Duration::ZERO));
        all.extend(relay.take());
        if outcome.is_ok() {
            all.extend(relay.close(None));
            return (all, relay);
        }
    }
    all.extend(relay.close(Some(&Problem::new(502, "backend_failed", "it died"))));
    (all, relay)
}

/// Ollama writes the arguments as an object, so their spacing is not kept.
fn comparable(mut turn: Turn) -> Turn {
    for (_, arguments) in &mut turn.calls {
        *arguments = arguments.parse::<Value>().map_or(arguments.clone(), |it| it.to_string());
    }
    turn
}

fn from_chat(to: &str, deltas: &[Value], finish: &str) -> Vec<u8> {
    let chunks = deltas.iter().map(|delta| chunk("a", delta.clone(), None));
    let stream = String::from_iter(chunks.chain([chunk("a", json!({}), Some(finish))]));
    relayed(to, Withholding::Nothing, &[(CHAT, stream.as_bytes())], 7).0
}

fn call(index: Option<u32>, id: Option<&str>, name: Option<&str>, arguments: &str) -> Value {
    json!({"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}]})
}

#[test]
fn a_call_outside_a_list_is_read_and_a_name_in_pieces_is_an_error() {
    let alone = json!({"tool_calls": {"index": 0, "function": {"name": "f", "arguments": "{}"}}});
    let pieces =
        [call(Some(0), Some("a"), Some("get_"), ""), call(Some(0), None, Some("time"), "{}")];
    for to in ["/v1/messages", "/v1/responses"] {
        let turn = read(to, &from_chat(to, std::slice::from_ref(&alone), "tool_calls"));
        assert_eq!(turn.calls, [("f".into(), "{}".into())]);
        assert!(read(to, &from_chat(to, &pieces, "tool_calls")).error.is_some());
    }
}

#[test]
fn output_after_a_finish_reason_is_kept() {
    let first = chunk("a", call(Some(0), Some("a"), Some("f"), "{}"), Some("tool_calls"));
    let stream = first
        + &chunk("a", call(Some(1), Some("b"), Some("g"), "{}"), Some("tool_calls"))
        + &chunk("a", json!({"content": "So."}), None);
    for to in ["/v1/messages", "/v1/responses"] {
        let turn = read(to, &relayed(to, Withholding::Nothing, &[(CHAT, stream.as_bytes())], 7).0);
        assert_eq!((turn.calls.len(), &*turn.text, turn.error), (2, "So.", None));
    }
}

#[test]
fn a_message_never_ends_well_with_half_of_a_calls_arguments() {
    let cut = [call(Some(0), Some("a"), Some("f"), r#"{"a":1,"b":"cu"#)];
    let stream = String::from_utf8(from_chat("/v1/messages", &cut, "tool_calls")).unwrap();
    assert!(stream.contains("event: error") && !stream.contains("message_stop"), "{stream}");
}

#[test]
fn usage_that_the_engine_leaves_out_is_estimated_for_an_agent_and_not_booked() {
    let stream = chunk("a", json!({"content": "word".repeat(7)}), None)
        + &chunk("a", json!({}), Some("stop"));
    for to in ["/v1/messages", "/v1/responses"] {
        let (all, relay) = relayed(to, Withholding::Nothing, &[(CHAT, stream.as_bytes())], 7);
        let all = String::from_utf8(all).unwrap();
        assert!(
            all.contains(r#""input_tokens":100"#) && all.contains(r#""output_tokens":7"#),
            "{all}"
        );
        assert_eq!(relay.usage.prompt_tokens, None);
    }
}

#[test]
fn every_stream_says_the_same_in_every_api() {
    for (from, to) in PATHS.into_iter().flat_map(|from| PATHS.map(|to| (from, to))) {
        for stream in streams(from) {
            let (out, relay) = relayed(to, Withholding::Nothing, &[(from, &stream)], usize::MAX);
            assert_eq!(comparable(read(to, &out)), comparable(read(from, &stream)), "{from} {to}");
            let mut untouched = relay_of(Api::at(from).unwrap(), false);
            feed(&mut untouched, &stream, usize::MAX, false).1.unwrap();
            assert_eq!(relay.usage, untouched.usage, "{from} {to}");
            assert_eq!(relay.response_id.is_some(), (from, to) == (RESPONSES, RESPONSES));
        }
    }
}

proptest! {
    #![proptest_config(crate::api::seeded(1500))]

    #[test]
    fn a_stream_that_is_cut_anywhere_is_whole_or_ends_in_an_error(
        (from, to) in (0..4_usize, 0..4_usize), pick: usize, cut: usize, size in 1..600_usize,
    ) {
        let (from, to) = (PATHS[from], PATHS[to]);
        let streams = streams(from);
        let stream = &streams[pick % streams.len()];
        let attempt = (from, &stream[..cut % (stream.len() + 1)]);
        let (turn, whole) = (read(to, &relayed(to, Withholding::Nothing, &[attempt], size).0), read(from, stream));
        match turn.error {
            None => prop_assert_eq!(comparable(turn), comparable(whole)),
            Some(_) => prop_assert!(
                whole.text.starts_with(&turn.text) && whole.reasoning.starts_with(&turn.reasoning)
            ),
        }
    }
}

proptest! {
    #![proptest_config(crate::api::seeded(400))]

    #[test]
    fn an_engine_of_any_api_can_finish_what_another_began(
        apis in any::<[usize; 3]>(), picks in any::<[usize; 2]>(), cut: usize,
    ) {
        let [first_api, second_api, to] = apis.map(|api| PATHS[api % 4]);
        let [first, second] = [(first_api, picks[0]), (second_api, picks[1])].map(|(api, pick)| {
            let mut streams = streams(api);
            streams.swap_remove(pick % streams.len())
        });
        let attempts = [(first_api, &first[..cut % first.len()]), (second_api, &second[..])];
        let turn = comparable(read(to, &relayed(to, Withholding::AllButReasoning, &attempts, 99).0));
        let wholes = [read(first_api, &first), read(second_api, &second)].map(comparable);
        let is_served = |it: &Turn| {
            (&it.text, &it.calls) == (&turn.text, &turn.calls) && turn.reasoning.ends_with(&it.reasoning)
        };
        prop_assert!(turn.error.is_none() && wholes.iter().any(is_served), "{turn:?}");
    }
}

#[test]
fn calls_come_one_after_another_however_an_engine_sends_them() {
    let (a, b) = (Some("a"), Some("b"));
    let (zero, one) = (Some(0), Some(1));
    for deltas in [
        // Interleaved.
        vec![
            call(zero, a, a, r#"{"x""#),
            call(one, b, b, ""),
            call(zero, None, None, ":1}"),
            call(one, None, None, "{}"),
        ],
        // All at one index, with a line break between.
        vec![call(zero, a, a, r#"{"x":1}"#), json!({"content": "\n"}), call(zero, b, b, "")],
        // With no index and no id.
        vec![call(None, None, a, r#"{"x":1}"#), call(None, None, b, "{}")],
        // With one id for both, repeated in each fragment, and a name that comes late.
        vec![
            call(zero, a, None, ""),
            call(zero, a, a, r#"{"x""#),
            call(zero, a, a, ":1}"),
            call(one, a, b, "{}"),
        ],
    ] {
        for to in PATHS {
            let out = from_chat(to, &deltas, "tool_calls");
            let calls = vec![("a".into(), r#"{"x":1}"#.into()), ("b".into(), "{}".into())];
            assert_eq!(read(to, &out), Turn { calls, ..Turn::default() }, "{to} {deltas:?}");
        }
        let blocks = events(&from_chat(MESSAGES, &deltas, "stop"));
        let ids = Vec::from_iter(blocks.iter().filter_map(|it| it["content_block"]["id"].as_str()));
        assert!(ids.len() == 2 && ids[0] != ids[1] && !ids.contains(&""), "{ids:?}");
        assert_eq!(blocks[blocks.len() - 2]["delta"]["stop_reason"], "tool_use");
    }
}

#[test]
fn lowered_tools_come_back_as_the_client_knows_them() {
    let deltas = [
        call(Some(0), Some("c0"), Some("files__patch"), r#"{"input": "a\"#),
        call(Some(0), None, None, r#"n\"b"}"#),
        call(Some(1), Some("c1"), Some("clock__now"), "{}"),
        call(Some(2), Some("c2"), Some("tool_search"), r#"{"query":"x"}"#),
    ];
    let expected = json!([
        {"type": "custom_tool_call", "call_id": "c0", "name": "patch", "namespace": "files", "input": "a\n\"b"},
        {"type": "function_call", "call_id": "c1", "name": "now", "namespace": "clock", "arguments": "{}"},
        {"type": "tool_search_call", "call_id": "c2", "execution": "client", "arguments": {"query": "x"}},
    ]);
    let output = |mut response: Value| {
        for item in response["output"].as_array_mut().unwrap() {
            item.as_object_mut().unwrap().retain(|key, _| key != "id" && key != "status");
        }
        response["output"].take()
    };
    let mut streamed = events(&from_chat(RESPONSES, &deltas, "tool_calls"));
    let is_input = |event: &&Value| event["type"] == "response.custom_tool_call_input.delta";
    let input = Vec::from_iter(streamed.iter().filter(is_input).map(|event| &event["delta"]));
    assert_eq!(input, ["a", "\n\"b"]);
    assert_eq!(output(streamed.pop().unwrap()["response"].take()), expected);

    let function = |id: &str, name: &str, arguments: Value| json!({"type": "function_call", "call_id": id, "name": name, "arguments": arguments.to_string()});
    let native = json!({"id": "resp_1", "status": "completed", "output": [
        function("c0", "files__patch", json!({"input": "a\n\"b"})),
        function("c1", "clock__now", json!({})),
        function("c2", "tool_search", json!({"query": "x"})),
    ]});
    let whole = whole(RESPONSES, RESPONSES, native.to_string().as_bytes());
    assert_eq!((whole["id"].clone(), output(whole)), ("resp_1".into(), expected));
}

fn whole(from: &str, to: &str, body: &[u8]) -> Value {
    serde_json::from_slice(&translation(from, to).whole(body, Duration::ZERO).unwrap()).unwrap()
}

#[test]
fn a_whole_reply_keeps_its_parts_its_stop_reason_and_its_counts() {
    let reply = |finish: &str, stop: Value, calls: Value| {
        let message = json!({"content": "Hi", "reasoning_content": "Hm", "tool_calls": calls});
        let usage = json!({"prompt_tokens": 10, "completion_tokens": 3,
            "prompt_tokens_details": {"cached_tokens": 8}, "completion_tokens_details": {"reasoning_tokens": 1}});
        let choice = json!({"message": message, "finish_reason": finish, "stop_reason": stop});
        json!({"id": "chatcmpl-1", "model": "served", "choices": [choice], "usage": usage})
            .to_string()
    };
    let calling = |arguments| call(None, Some("c"), Some("f"), arguments)["tool_calls"].take();
    for (finish, stop, calls, reason, blocks, status) in [
        ("stop", json!(2), Value::Null, "end_turn", 2, "completed"),
        ("stop", json!("END"), Value::Null, "stop_sequence", 2, "completed"),
        ("content_filter", Value::Null, Value::Null, "refusal", 2, "incomplete"),
        ("stop", Value::Null, calling(r#"{"a":1}"#), "tool_use", 3, "completed"),
        ("length", Value::Null, calling(r#"{"a"#), "max_tokens", 2, "incomplete"),
    ] {
        let body = reply(finish, stop, calls);
        let message = whole(CHAT, MESSAGES, body.as_bytes());
        assert_eq!((&message["stop_reason"], &message["model"]), (&json!(reason), &json!("asked")));
        assert_eq!(message["content"].as_array().unwrap().len(), blocks);
        assert_eq!(message["content"][0]["thinking"], "Hm");
        let usage = json!({"input_tokens": 2, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 8, "output_tokens": 3});
        assert_eq!(message["usage"], usage);

        let response = whole(CHAT, RESPONSES, body.as_bytes());
        assert_eq!((&response["status"], &response["store"]), (&json!(status), &json!(false)));
        assert_eq!(response["output"][1]["content"][0]["text"], "Hi");
        assert_eq!(response["usage"]["input_tokens_details"]["cached_tokens"], 8);
        assert_eq!(response["usage"]["output_tokens_details"]["reasoning_tokens"], 1);
        assert_eq!(response["tools"][0].as_object().unwrap().len(), 5);
    }
    let broken = reply("tool_calls", Value::Null, calling("{"));
    assert!(translation(CHAT, MESSAGES).whole(broken.as_bytes(), Duration::ZERO).is_err());
}

#[test]
fn a_cached_count_that_the_engine_did_not_give_is_not_learned_as_zero() {
    let stream = recordings::body("vllm/chat-sse-include-usage-default-flags");
    let (out, relay) = relayed(RESPONSES, Withholding::Nothing, &[(CHAT, &stream)], 50);
    let usage = events(&out).pop().unwrap()["response"]["usage"].take();
    assert_eq!(usage["input_tokens_details"]["cached_tokens"], 0);
    assert!(relay.usage.cached_tokens.is_none() && relay.usage.prompt_tokens.is_some());
}

#[test]
fn a_second_engines_own_fields_and_signature_survive_a_seam() {
    let mut relay = relay_of(Api::Chat, true).withholding(Withholding::IfItReasons);
    feed(&mut relay, chunk("a", json!({"reasoning": "So"}), None).as_bytes(), 9, false)
        .1
        .unwrap_err();
    let choice = json!({"delta": {"content": "Hi", "mood": 1}, "token_ids": [7],
        "logprobs": {"content": [{"token": "Hi"}]}, "finish_reason": "stop"});
    let rest = format!("data: {}\n\n", json!({"id": "b", "region": "x", "choices": [choice]}));
    let event = events(&feed(&mut relay, rest.as_bytes(), 9, false).0).remove(0);
    assert_eq!((&event["id"], &event["region"]), (&json!("a"), &json!("x")));
    for key in ["delta", "token_ids", "logprobs"] {
        assert_eq!(event["choices"][0][key], choice[key]);
    }

    let stream = streams(MESSAGES).remove(4);
    let at = memchr::memmem::find(&stream, b"signature_delta").unwrap();
    let mut relay = relay_of(Api::Messages, true).withholding(Withholding::AllButReasoning);
    feed(&mut relay, &stream[..at], 99, false).1.unwrap_err();
    let signature = |stream: &[u8]| {
        events(stream).iter().find_map(|it| it["delta"]["signature"].as_str().map(String::from))
    };
    assert_eq!(
        signature(&feed(&mut relay, &stream, 99, false).0).unwrap(),
        signature(&stream).unwrap()
    );
}
