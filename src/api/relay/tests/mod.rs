use serde_json::{Value, json};

mod agents;
mod endings;
mod resuming;
mod translating;

use super::*;
use crate::api::read_whole;
use crate::recordings;

const ENGINES: [&str; 3] = ["vllm", "llama.cpp", "ollama"];

fn relay_of(api: Api, resumable: bool) -> Relay {
    Relay::new(api, resumable, Choices::default())
}

/// Feeds one backend's stream in pieces of `size`, and returns what the client gets.
fn feed(
    relay: &mut Relay,
    stream: &[u8],
    size: usize,
    hide_usage: bool,
) -> (Vec<u8>, Result<(), EngineError>) {
    feed_from(Engine::Vllm, relay, stream, size, hide_usage)
}

fn feed_from(
    engine: Engine,
    relay: &mut Relay,
    stream: &[u8],
    size: usize,
    hide_usage: bool,
) -> (Vec<u8>, Result<(), EngineError>) {
    let mut upstream = relay.begin(engine, relay.framing(), None, hide_usage);
    let mut out = Vec::new();
    let mut chunks = stream.chunks(size).map(|chunk| (chunk, false)).chain([(&[][..], true)]);
    let outcome = chunks.try_for_each(|(chunk, end)| {
        let pushed = relay.push(&mut upstream, chunk, end, Duration::ZERO);
        out.extend(relay.take());
        pushed
    });
    if outcome.is_ok() {
        out.extend(relay.close(None));
    }
    (out, outcome)
}

fn events(stream: &[u8]) -> Vec<Value> {
    let lines = std::str::from_utf8(stream).unwrap().lines();
    lines.filter_map(|line| serde_json::from_str(line.trim_start_matches("data: ")).ok()).collect()
}

fn chunk(id: &str, delta: Value, finish: Option<&str>) -> String {
    format!(
        "data: {}\n\n",
        json!({"id": id, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})
    )
}

#[test]
fn real_streams_pass_byte_for_byte_and_are_counted() {
    let kinds = [
        (Api::Chat, "chat-sse-include-usage"),
        (Api::Chat, "tool-call-sse"),
        (Api::Completions, "completions-sse-include-usage"),
        (Api::Responses, "responses-sse"),
        (Api::Messages, "messages-sse"),
    ];
    let shared = ENGINES
        .iter()
        .flat_map(|engine| kinds.map(|(api, name)| (api, format!("{engine}/{name}"))));
    let native = [
        (Api::OllamaChat, "api-chat-stream-default"),
        (Api::OllamaChat, "api-chat-tool-call-stream"),
        (Api::OllamaGenerate, "api-generate-stream-default"),
    ];
    for (api, name) in shared.chain(native.map(|(api, name)| (api, format!("ollama/{name}")))) {
        let stream = recordings::body(&name);
        for size in [1, 37, usize::MAX] {
            let mut relay = relay_of(api, true);
            let (out, outcome) = feed(&mut relay, &stream, size, false);
            assert_eq!(outcome, Ok(()), "{name}");
            assert_eq!(String::from_utf8_lossy(&out), String::from_utf8_lossy(&stream), "{name}");
            assert!(relay.output_bytes.0 > 0, "{name}");
            assert_eq!(relay.response_id.is_some(), api == Api::Responses, "{name}");
            if name.contains("tool-call") {
                assert_eq!(relay.resumable_text(), None, "{name}");
            } else {
                assert!(
                    relay.usage.prompt_tokens.is_some() && relay.usage.output_tokens.is_some(),
                    "{name}"
                );
            }
        }
    }
}

#[test]
fn real_whole_replies_are_counted() {
    let kinds = [
        (Api::Chat, "chat-json"),
        (Api::Completions, "completions-json"),
        (Api::Responses, "responses-json"),
        (Api::Messages, "messages-json"),
    ];
    for (engine, (api, name)) in ENGINES.iter().flat_map(|engine| kinds.map(|kind| (engine, kind)))
    {
        let body = recordings::body(&format!("{engine}/{name}"));
        let reading = read_whole(api, &body, Choices::default(), Engine::Vllm).unwrap();
        assert!(
            reading.error.is_none() && reading.usage.output_tokens.is_some(),
            "{engine}/{name}"
        );
        assert_eq!(reading.response_id.is_some(), api == Api::Responses, "{engine}/{name}");
        assert!(
            read_whole(api, &body[..body.len() / 2], Choices::default(), Engine::Vllm).is_err()
        );
    }
}

#[test]
fn every_recorded_death_is_a_death() {
    for (api, name) in [
        (Api::Chat, "vllm/chat-sse-worker-killed-midstream"),
        (Api::Chat, "llama.cpp/chat-sse-sigterm-midstream"),
        (Api::Chat, "ollama/chat-sse-runner-killed-midstream"),
        (Api::OllamaGenerate, "ollama/api-generate-runner-killed-midstream"),
        (Api::OllamaGenerate, "ollama/api-generate-sigterm-midstream"),
    ] {
        let mut relay = relay_of(api, true);
        let (out, outcome) = feed(&mut relay, &recordings::body(name), 64, false);
        assert!(
            outcome.is_err() && relay.resumable_text().is_some_and(|text| !text.is_empty()),
            "{name}"
        );
        let out = String::from_utf8(out).unwrap();
        assert!(!out.contains("[DONE]") && !out.contains("\"error\""), "{name}");
    }
}

#[test]
fn a_usage_chunk_that_only_the_gateway_wanted_is_taken_out() {
    for engine in ENGINES {
        let stream = recordings::body(&format!("{engine}/chat-sse-include-usage"));
        let mut relay = relay_of(Api::Chat, false);
        let (out, _) = feed(&mut relay, &stream, 100, true);
        let (kept, has_timings) = (events(&out), engine == "llama.cpp");
        assert_eq!(kept.len(), events(&stream).len() - usize::from(!has_timings), "{engine}");
        assert!(
            kept.iter().all(|event| event["usage"].is_null() && event["choices"][0].is_object())
        );
        assert_eq!(kept.last().unwrap()["timings"].is_object(), has_timings);
        assert!(relay.usage.output_tokens.is_some() && out.ends_with(b"data: [DONE]\n\n"));
    }
}

#[test]
fn nothing_passes_before_the_first_token() {
    let overflow =
        r#"data: {"error":{"message":"Input validation error: too long","http_status_code":422}}"#;
    let stream = format!(
        ": keep-alive\n\n{}{overflow}\n\ndata: [DONE]\n\n",
        chunk("a", json!({"role": "assistant", "content": ""}), None)
    );
    let mut relay = relay_of(Api::Chat, true);
    let (out, outcome) = feed(&mut relay, stream.as_bytes(), 9, false);
    assert_eq!((out, outcome.unwrap_err().status), (Vec::new(), Some(422)));
    let retry = chunk("b", json!({"content": "Hi"}), Some("stop")) + "data: [DONE]\n\n";
    assert_eq!(feed(&mut relay, retry.as_bytes(), 9, false).0, retry.as_bytes());
}

#[test]
fn a_continuation_reads_as_the_same_stream() {
    for (budget, text, output_tokens) in [(None, "One two\n\nthree", 6), (Some(3), "One two\n", 3)]
    {
        let mut relay = relay_of(Api::Chat, true);
        let words = |id, words: &[&str]| {
            words
                .iter()
                .map(|word| chunk(id, json!({"role": "assistant", "content": word}), None))
                .collect::<String>()
        };
        let (mut out, _) = feed(
            &mut relay,
            (words("a", &["One", " two", "\n"]) + "data: {\"half").as_bytes(),
            5,
            false,
        );
        assert_eq!(relay.resumable_text(), Some("One two\n"));
        assert_eq!(relay.prepare_resume(budget, |bytes| bytes as u64 / 4), 3);
        let usage = r#"data: {"id":"b","choices":[],"usage":{"prompt_tokens":13,"completion_tokens":3,"total_tokens":16}}"#;
        let rest = words("b", &["", "\n\n", "three"])
            + &chunk("b", json!({}), Some("length"))
            + usage
            + "\n\ndata: [DONE]\n\n";
        out.extend(feed_from(Engine::Tgi, &mut relay, rest.as_bytes(), 5, false).0);
        let events = events(&out);
        let joined: String = events
            .iter()
            .filter_map(|event| event["choices"][0]["delta"]["content"].as_str())
            .collect();
        assert_eq!(joined, text);
        assert!(events.iter().all(|event| event["id"] == "a"));
        let usage = json!({"prompt_tokens": 10, "completion_tokens": output_tokens, "total_tokens": 10 + output_tokens});
        assert_eq!(events.last().unwrap()["usage"], usage);
    }
}

#[test]
fn reasoning_ends_the_chance_of_resuming() {
    for delta in [
        json!({"reasoning_content": "hm"}),
        json!({"reasoning": "hm"}),
        json!({"content": "<think>"}),
    ] {
        let mut relay = relay_of(Api::Chat, true);
        let (out, _) = feed(&mut relay, chunk("a", delta, None).as_bytes(), 5, false);
        assert!(!out.is_empty() && relay.resumable_text().is_none());
    }
}

#[test]
fn every_choice_must_finish() {
    let second = r#"data: {"choices":[{"index":1,"delta":{"content":"b"}}]}"#;
    let stream = format!(
        "{second}\n\n{}data: [DONE]\n\n",
        chunk("a", json!({"content": "a"}), Some("stop"))
    );
    assert!(feed(&mut relay_of(Api::Chat, false), stream.as_bytes(), 5, false).1.is_err());
}

#[test]
fn llama_cpps_timings_give_the_counts() {
    let mut relay = relay_of(Api::Chat, false);
    feed(&mut relay, &recordings::body("llama.cpp/chat-sse"), 99, false).1.unwrap();
    assert_eq!(relay.usage.prompt_tokens, Some(37.into()));
    assert!(relay.usage.cached_tokens.is_some() && relay.usage.output_tokens.is_some());
}

#[test]
fn progress_and_comments_flow_at_once_and_are_not_output() {
    let recorded = recordings::body("llama.cpp/chat-sse-return-progress");
    let stream = format!(":\n\n{}", String::from_utf8(recorded).unwrap());
    let before_token: Vec<_> = stream.split_inclusive("\n\n").take(4).collect();
    let mut relay = relay_of(Api::Chat, true);
    let mut upstream = relay.begin(Engine::LlamaCpp, Framing::Sse, None, false);
    relay.push(&mut upstream, before_token.concat().as_bytes(), false, Duration::ZERO).unwrap();
    assert_eq!(relay.take_progress(), before_token[..3].concat().as_bytes());
    assert!(!relay.is_started() && relay.take().is_empty());
    let closing = events(&relay.close(Some(&Problem::invalid("gone"))));
    assert!(closing.len() == 1 && closing[0]["error"]["message"] == "gone");
    assert_eq!(feed(&mut relay, stream.as_bytes(), 9, false).0, stream.as_bytes());
}

#[test]
fn filler_changes_no_event() {
    for (api, name) in [
        (Api::Chat, "vllm/chat-sse"),
        (Api::Messages, "vllm/messages-sse"),
        (Api::Responses, "vllm/responses-sse"),
        (Api::OllamaChat, "ollama/api-chat-stream-default"),
    ] {
        let (stream, mut relay) = (recordings::body(name), relay_of(api, false));
        let mut upstream = relay.begin(Engine::Vllm, relay.framing(), None, false);
        let mut out = relay.filler().to_vec();
        for chunk in stream.chunks(50) {
            relay.push(&mut upstream, chunk, false, Duration::ZERO).unwrap();
            out.extend(relay.take());
            out.extend(relay.filler());
        }
        assert!(out.len() > stream.len() && events(&out) == events(&stream), "{name}");
        if relay.framing() == Framing::Ndjson {
            assert_eq!(str::from_utf8(&out).unwrap().lines().count(), events(&stream).len());
        }
    }
}
