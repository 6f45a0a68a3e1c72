use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::api::Api;
use crate::recordings;

const SECOND: Duration = Duration::from_secs(1);
const TGI: ApiStyle = ApiStyle::TgiGenerate;

fn to(engine: Engine) -> Destination<'static> {
    Destination {
        engine,
        style: ApiStyle::OpenAi,
        model: None,
        client_model: "smol",
        bounds: Bounds::default(),
        ask_usage: true,
        needs: Default::default(),
        resume: None,
    }
}

fn resuming(engine: Engine) -> Destination<'static> {
    Destination {
        resume: Some(Resume { text: " is", tokens: 3, tokens_left: Some(7) }),
        ..to(engine)
    }
}

fn attempt(
    api: Api,
    body: &Value,
    to: &Destination<'_>,
) -> Result<Option<Translated>, Untranslatable> {
    let body = body.to_string();
    let source = SourceRequest {
        body: body.as_bytes(),
        members: &[],
        edits: &Patch::default(),
        now: SystemTime::UNIX_EPOCH,
    };
    (api.endpoint().translate)(api, &source, to)
}

fn translate(api: Api, body: Value, to: &Destination<'_>) -> (Translated, Value) {
    let translated = attempt(api, &body, to).unwrap().unwrap();
    let sent = serde_json::from_slice(&translated.body).unwrap();
    (translated, sent)
}

fn hello() -> Value {
    json!({"model": "m", "messages": [{"role": "user", "content": "hi"}], "prompt": "hi"})
}

fn with(mut body: Value, fields: Value) -> Value {
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

fn translator(api: Api, to: &Destination<'_>) -> Box<dyn ReplyTranslator> {
    translate(api, hello(), to).0.reply.unwrap()
}

/// The translated events, and the error that ended them.
fn relay(mut reply: Box<dyn ReplyTranslator>, stream: &[u8]) -> (Vec<Value>, Option<String>) {
    let payloads = |text: &[u8]| -> Vec<String> {
        let lines = str::from_utf8(text).unwrap().lines().filter(|line| !line.is_empty());
        lines.map(|line| line.trim_start_matches("data: ").into()).collect()
    };
    let mut out = Vec::new();
    let result =
        payloads(stream).iter().try_for_each(|e| reply.event(e.as_bytes(), SECOND, &mut out));
    reply.end(SECOND, &mut out);
    let events = payloads(&out).into_iter().map(|e| serde_json::from_str(&e).unwrap_or(e.into()));
    (events.collect(), result.err().map(|error| error.to_string()))
}

fn whole(mut reply: Box<dyn ReplyTranslator>, body: &[u8]) -> Value {
    serde_json::from_slice(&reply.whole(body, SECOND).unwrap()).unwrap()
}

fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

fn lines(events: &[Value]) -> Vec<u8> {
    events.iter().flat_map(|event| format!("{event}\n").into_bytes()).collect()
}

#[test]
fn a_backend_that_speaks_the_api_gets_the_body_untouched() {
    for (api, engine) in [(Api::OllamaChat, Engine::Ollama), (Api::Chat, Engine::Tgi)] {
        assert!(attempt(api, &hello(), &to(engine)).unwrap().is_none());
    }
}

#[test]
fn a_cache_salt_survives_translation() {
    let body = json!({"model": "m", "prompt": "a", "cache_salt": "tenant"});
    assert_eq!(translate(Api::OllamaGenerate, body, &to(Engine::Vllm)).1["cache_salt"], "tenant");
}

#[test]
fn generate_keeps_system_images_format_and_options() {
    let body = json!({"model": "m", "system": "be brief", "prompt": "what?", "images": ["iVBORw0K"],
        "format": {"type": "object"}, "think": false, "template": "", "suffix": "",
        "options": {"num_predict": 9, "seed": 1, "repeat_penalty": 1.1, "num_thread": 2,
            "num_ctx": 512, "a\r\nb": 1}});
    let (translated, sent) = translate(Api::OllamaGenerate, body, &to(Engine::Vllm));
    assert_eq!((translated.path, translated.asked_usage), ("/v1/chat/completions", true));
    let image =
        json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0K"}});
    let expected = json!({"stream": true, "stream_options": {"include_usage": true},
        "messages": [{"role": "system", "content": "be brief"},
            {"role": "user", "content": [image, {"type": "text", "text": "what?"}]}],
        "max_tokens": 9, "seed": 1, "repetition_penalty": 1.1,
        "chat_template_kwargs": {"enable_thinking": false, "thinking": false},
        "response_format": {"type": "json_schema",
            "json_schema": {"name": "format", "schema": {"type": "object"}}}});
    assert_eq!(sent, expected);
    let named: Vec<_> = translated.warnings.0.iter().filter_map(|w| w.split(' ').next()).collect();
    assert_eq!(named, ["num_ctx", "a??b"]);
}

#[test]
fn usage_is_asked_for_only_on_streams_and_until_refused() {
    let refused = Destination { ask_usage: false, ..to(Engine::Vllm) };
    for (stream, to) in [(false, to(Engine::Vllm)), (true, refused)] {
        let (translated, sent) =
            translate(Api::OllamaChat, with(hello(), json!({"stream": stream})), &to);
        assert!(!translated.asked_usage && sent.get("stream_options").is_none());
    }
}

#[test]
fn what_cannot_be_mapped_is_refused_by_name() {
    for fields in [
        json!({"template": "{{ .Prompt }}"}),
        json!({"context": [1, 2]}),
        json!({"suffix": "}"}),
        json!({"format": "yaml"}),
        json!({"options": 3}),
        json!({"images": [1]}),
    ] {
        let name = fields.as_object().unwrap().keys().next().unwrap().clone();
        let error = attempt(Api::OllamaGenerate, &with(hello(), fields), &to(Engine::Vllm)).err();
        assert!(error.unwrap().to_string().contains(&name), "{name}");
    }
}

#[test]
fn an_option_that_shapes_the_reply_is_carried_or_refused_by_name() {
    use Engine::{LlamaCpp, Ollama, OpenAi, Sglang, Tgi, Vllm};
    let all = [Ollama, LlamaCpp, Vllm, Sglang, Tgi, OpenAi];
    // As a front end sends them when its user has touched nothing.
    let defaults = json!({"mirostat": 0, "mirostat_eta": 0.1, "mirostat_tau": 5, "top_k": 40,
        "min_p": 0, "tfs_z": 1, "repeat_last_n": 64, "repeat_penalty": 1.100000023841858,
        "num_ctx": 2048, "num_keep": 24, "num_batch": 512, "max_tokens": 128});
    for (name, fields, carriers) in [
        ("", json!({"options": defaults, "think": true}), 6),
        ("top_k", json!({"options": {"top_k": 1}}), 4),
        ("think", json!({"think": false}), 4),
        ("mirostat", json!({"options": {"mirostat": 2}}), 2),
        ("repeat_last_n", json!({"Options": {"repeat_last_n": 0}}), 2),
        ("tfs_z", json!({"options": {"tfs_z": 0.9}}), 1),
        ("context", json!({"context": [1]}), 1),
        ("logprobs", json!({"raw": true, "logprobs": true}), 1),
        ("system", json!({"raw": true, "system": "be brief"}), 1),
    ] {
        let body = with(hello(), fields);
        let scan = crate::api::scan(Api::OllamaGenerate, body.to_string().as_bytes(), 0).unwrap();
        for (place, engine) in all.into_iter().enumerate() {
            let refusal = attempt(Api::OllamaGenerate, &body, &to(engine)).err();
            assert_eq!(refusal.is_none(), place < carriers, "{name} on {engine:?}");
            assert_eq!(scan.carriers.include(engine, ApiStyle::OpenAi), refusal.is_none());
            assert!(refusal.is_none_or(|refusal| refusal.to_string().contains(name)));
        }
    }
    for fields in [json!({"presence_penalty": 1}), json!({"n": 2}), json!({"tools": [{}]})] {
        let body = with(hello(), fields);
        let scan = crate::api::scan(Api::Chat, body.to_string().as_bytes(), 0).unwrap();
        assert!(scan.carriers.include(Tgi, ApiStyle::OpenAi) && !scan.carriers.include(Tgi, TGI));
        assert!(attempt(Api::Chat, &body, &Destination { style: TGI, ..to(Tgi) }).is_err());
    }
}

#[test]
fn embeddings_are_cut_to_the_dimensions_that_an_engine_ignored() {
    let asked = json!({"input": "a", "dimensions": 2});
    let reply = translate(Api::OllamaEmbed, asked, &to(Engine::LlamaCpp)).0.reply.unwrap();
    let reply = whole(reply, br#"{"data":[{"embedding":[3,4,5]}]}"#);
    assert_eq!(reply["embeddings"], json!([[0.6, 0.8]]));
}

#[test]
fn tool_results_find_their_calls() {
    let call = |name: &str| json!({"function": {"name": name, "arguments": {"city": "Paris"}}});
    let body = json!({"messages": [
        {"role": "assistant", "tool_calls": [call("weather"), call("time")]},
        {"role": "tool", "tool_name": "time", "content": "noon"},
        {"role": "tool", "content": "rain"}]});
    let messages = translate(Api::OllamaChat, body, &to(Engine::LlamaCpp)).1["messages"].take();
    let calls = &messages[0]["tool_calls"];
    assert_eq!(calls[0]["function"]["arguments"], r#"{"city":"Paris"}"#);
    assert_ne!(calls[0]["id"], calls[1]["id"]);
    assert_eq!(messages[1]["tool_call_id"], calls[1]["id"]);
    assert_eq!(messages[2]["tool_call_id"], calls[0]["id"]);
}

#[test]
fn real_streams_become_ollama_lines_with_the_engines_counts() {
    for (engine, name) in [(Engine::Vllm, "vllm"), (Engine::LlamaCpp, "llama.cpp")] {
        let stream = recordings::body(&format!("{name}/chat-sse-include-usage"));
        let (events, error) = relay(translator(Api::OllamaChat, &to(engine)), &stream);
        assert_eq!(error, None);
        assert_eq!(joined(&events, "/message/content"), "The capital of France");
        let (last, tokens) = events.split_last().unwrap();
        assert!(tokens.iter().all(|event| event["done"] == false && event["model"] == "smol"));
        assert_eq!((&last["done"], &last["done_reason"]), (&json!(true), &json!("length")));
        assert_eq!((&last["prompt_eval_count"], &last["eval_count"]), (&json!(37), &json!(4)));

        let body = recordings::body(&format!("{name}/chat-json"));
        let reply = whole(translator(Api::OllamaGenerate, &to(engine)), &body);
        assert_eq!(reply["response"], "The capital of France is Paris.");
        assert_eq!((&reply["done_reason"], &reply["eval_count"]), (&json!("stop"), &json!(8)));
    }
}

#[test]
fn a_tool_call_arrives_once_and_whole() {
    for name in ["vllm", "llama.cpp"] {
        let reply = || translator(Api::OllamaChat, &to(Engine::Vllm));
        let (events, _) = relay(reply(), &recordings::body(&format!("{name}/tool-call-sse")));
        let json = whole(reply(), &recordings::body(&format!("{name}/tool-call-json")));
        assert_eq!(events.len(), 2, "{events:?}");
        assert_eq!(events[1]["done_reason"], "stop");
        for reply in [&events[0], &json] {
            let function = &reply["message"]["tool_calls"][0]["function"];
            assert_eq!(function["name"], "get_weather");
            assert!(function["arguments"]["city"].is_string());
        }
    }
}

#[test]
fn reasoning_becomes_thinking() {
    let delta = |delta: Value| json!({"choices": [{"delta": delta}]});
    let stream =
        lines(&[delta(json!({"reasoning": "a"})), delta(json!({"reasoning_content": "b"}))]);
    let (events, _) = relay(translator(Api::OllamaChat, &to(Engine::Vllm)), &stream);
    assert_eq!(joined(&events, "/message/thinking"), "ab");
}

#[test]
fn a_cut_stream_is_never_closed_as_done() {
    for (name, in_band) in [
        ("vllm/chat-sse-worker-killed-midstream", true),
        ("llama.cpp/chat-sse-sigterm-midstream", false),
        ("ollama/chat-sse-runner-killed-midstream", false),
    ] {
        let reply = translator(Api::OllamaChat, &to(Engine::Vllm));
        let (events, error) = relay(reply, &recordings::body(name));
        assert!(!events.is_empty() && events.iter().all(|event| event["done"] == false));
        assert_eq!(error.is_some_and(|error| error.starts_with("EngineCore")), in_band);
    }
}

#[test]
fn a_trailing_assistant_message_is_continued_as_ollama_would() {
    let body = json!({"stream": false,
        "messages": [{"role": "assistant", "content": "The capital of France is"}]});
    let (_, sent) = translate(Api::OllamaChat, body.clone(), &to(Engine::Vllm));
    assert_eq!(sent["continue_final_message"], true);
    let reply = translate(Api::OllamaChat, body, &to(Engine::LlamaCpp)).0.reply.unwrap();
    let reply = whole(reply, &recordings::body("llama.cpp/prefill-default"));
    assert_eq!(reply["message"]["content"], " Paris.");
}

#[test]
fn embeddings_come_back_in_both_of_ollamas_shapes() {
    let recorded = recordings::body("llama.cpp/embeddings");
    let reply = whole(translator(Api::OllamaEmbed, &to(Engine::LlamaCpp)), &recorded);
    assert_eq!(
        (reply["embeddings"][0].as_array().unwrap().len(), &reply["prompt_eval_count"]),
        (576, &json!(1))
    );

    let rows = br#"{"data":[{"index":1,"embedding":[0,2]},{"index":0,"embedding":[3,4]}]}"#;
    let reply = |api| whole(translator(api, &to(Engine::Vllm)), rows);
    assert_eq!(reply(Api::OllamaEmbed)["embeddings"], json!([[0.6, 0.8], [0.0, 1.0]]));
    assert_eq!(reply(Api::OllamaEmbeddings), json!({"embedding": [3, 4]}));
}

fn tgi_stream(tokens: &[&str], finish_reason: &str) -> Vec<u8> {
    let mut events: Vec<_> = tokens
        .iter()
        .map(|text| json!({"token": {"text": text, "special": *text == "</s>"}, "details": null}))
        .collect();
    events.last_mut().unwrap()["details"] = json!({"finish_reason": finish_reason, "generated_tokens": tokens.len(), "input_length": 5});
    lines(&events)
}

#[test]
fn tgi_gets_only_parameters_that_it_accepts() {
    let to = Destination { style: TGI, ..to(Engine::Tgi) };
    let fields = json!({"temperature": 0, "top_p": 0.5, "max_tokens": 3, "presence_penalty": 0, "stop": "x"});
    let (translated, sent) = translate(Api::Chat, with(hello(), fields), &to);
    assert_eq!((translated.path, translated.warnings.0.len()), ("/generate", 0));
    let parameters =
        json!({"details": true, "do_sample": false, "max_new_tokens": 3, "stop": ["x", "\nuser:"]});
    assert_eq!(sent, json!({"inputs": "user: hi\nassistant:", "parameters": parameters}));
    assert!(attempt(Api::Chat, &with(hello(), json!({"tools": [{}]})), &to).is_err());

    let body = br#"[{"generated_text":"hey x","details":{"finish_reason":"stop_sequence","generated_tokens":2}}]"#;
    let reply = whole(translated.reply.unwrap(), body);
    assert_eq!(reply["choices"][0]["message"], json!({"role": "assistant", "content": "hey "}));
    assert_eq!(reply["usage"]["completion_tokens"], 2);
}

#[test]
fn a_tgi_stream_becomes_openai_events_without_its_stop_sequence() {
    let to = Destination { style: TGI, ..to(Engine::Tgi) };
    let fields = json!({"stream": true, "stream_options": {"include_usage": true}});
    let (translated, _) = translate(Api::Chat, with(hello(), fields), &to);
    assert_eq!(translated.path, "/generate_stream");
    let stream = tgi_stream(&["é", "\n", "b", "\n", "user", ":"], "stop_sequence");
    let (events, _) = relay(translated.reply.unwrap(), &stream);
    assert_eq!(joined(&events, "/choices/0/delta/content"), "é\nb");
    assert_eq!(joined(&events, "/choices/0/finish_reason"), "stop");
    assert_eq!(events[events.len() - 2]["usage"]["total_tokens"], 11);
    assert_eq!(events.last().unwrap(), "[DONE]");

    let overloaded = br#"{"error":"Model is overloaded","error_type":"overloaded"}"#;
    let (_, error) = relay(translator(Api::Completions, &to), overloaded);
    assert_eq!(error.unwrap(), "Model is overloaded");
}

#[test]
fn tgi_works_beneath_an_ollama_client() {
    let reply = translator(Api::OllamaGenerate, &Destination { style: TGI, ..to(Engine::Tgi) });
    let (events, _) = relay(reply, &tgi_stream(&["a", "b", "</s>"], "eos_token"));
    assert_eq!((events.len(), joined(&events, "/response").as_str()), (3, "ab"));
    assert_eq!((&events[2]["done"], &events[2]["eval_count"]), (&json!(true), &json!(3)));
}

#[test]
fn a_chat_is_resumed_in_each_engines_dialect() {
    let body = with(hello(), json!({"max_completion_tokens": 10, "min_tokens": 5, "extra": [1]}));
    for (engine, flags) in [
        (Engine::Vllm, json!({"continue_final_message": true, "add_generation_prompt": false})),
        (Engine::Sglang, json!({"continue_final_message": true})),
        (Engine::LlamaCpp, json!({})),
        (Engine::Ollama, json!({})),
        (Engine::Tgi, json!({})),
    ] {
        let (translated, sent) = translate(Api::Chat, body.clone(), &resuming(engine));
        let changed = json!({"max_completion_tokens": 7, "min_tokens": 2, "messages":
            [{"role": "user", "content": "hi"}, {"role": "assistant", "content": " is"}]});
        assert_eq!(sent, with(with(body.clone(), changed), flags));
        assert!(translated.reply.is_none());
    }
    let (_, sent) =
        translate(Api::Chat, body, &Destination { style: TGI, ..resuming(Engine::Tgi) });
    assert_eq!(sent["inputs"], "user: hi\nassistant: is");
}

#[test]
fn a_clients_own_partial_message_grows_only_where_it_was_open() {
    let said = |content: Value| json!({"messages": [{"role": "assistant", "content": content}]});
    let resumed = |api, body, engine| translate(api, body, &resuming(engine)).1["messages"].take();
    let grown = said(json!("It is"))["messages"].take();
    let flagged = with(said(json!("It")), json!({"continue_final_message": true}));
    assert_eq!(resumed(Api::Chat, flagged, Engine::Vllm), grown);
    assert_eq!(resumed(Api::Chat, said(json!("It")), Engine::LlamaCpp), grown);
    assert_eq!(resumed(Api::OllamaChat, said(json!("It")), Engine::Ollama), grown);
    assert_eq!(resumed(Api::OllamaChat, said(json!("It")), Engine::Vllm), grown);
    assert_eq!(resumed(Api::Chat, said(json!("It")), Engine::Vllm)[1]["content"], " is");
    let parts = resumed(Api::Chat, said(json!([{"type": "text", "text": "It"}])), Engine::Tgi);
    assert_eq!(parts[0]["content"], json!([{"type": "text", "text": "It is"}]));
}

#[test]
fn a_completion_is_resumed_only_from_one_prompt_of_text() {
    let to = resuming(Engine::OpenAi);
    let (_, sent) = translate(Api::Completions, json!({"prompt": ["It"], "max_tokens": 9}), &to);
    assert_eq!(sent, json!({"prompt": ["It is"], "max_tokens": 7}));
    for body in [
        json!({"prompt": [1]}),
        json!({"prompt": ["a", "b"]}),
        json!({"prompt": "a", "echo": true}),
    ] {
        assert!(attempt(Api::Completions, &body, &to).is_err());
    }
}

#[test]
fn generate_is_resumed_on_ollama_as_a_chat_unless_raw() {
    let to = resuming(Engine::Ollama);
    let body = json!({"prompt": "hi", "options": {"num_predict": 9}});
    let (translated, sent) = translate(Api::OllamaGenerate, body.clone(), &to);
    assert_eq!((translated.path, &sent["options"]["num_predict"]), ("/api/chat", &json!(7)));
    assert_eq!(joined(sent["messages"].as_array().unwrap(), "/content"), "hi is");
    let stream = recordings::body("ollama/api-chat-stream-default");
    let (events, _) = relay(translated.reply.unwrap(), &stream);
    assert_eq!(joined(&events, "/response"), "The capital of France");
    assert_eq!(events.last().unwrap()["eval_count"], 4);

    let (translated, sent) =
        translate(Api::OllamaGenerate, with(body.clone(), json!({"raw": true})), &to);
    assert_eq!((translated.path, &sent["prompt"]), ("/api/generate", &json!("hi is")));
    assert!(attempt(Api::OllamaGenerate, &with(body, json!({"context": [1]})), &to).is_err());
}

/// JSON of any shape, under the names that the translators read.
fn misshapen() -> impl Strategy<Value = Value> {
    const NAMES: &str = "messages role assistant tool content images tool_calls function arguments \
        options stop prompt raw choices delta message finish_reason index token text details \
        timings prompt_ms data embedding generated_text tools think format max_tokens";
    let name = || prop::sample::select(NAMES.split(' ').collect::<Vec<_>>());
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        name().prop_map(Value::from),
    ];
    let object = move |inner| {
        prop::collection::vec((name(), inner), 0..12)
            .prop_map(|fields| fields.into_iter().collect::<Value>())
    };
    object(
        leaf.prop_recursive(4, 200, 8, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
                object(inner)
            ]
        })
        .boxed(),
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default()
    })]

    #[test]
    fn any_json_gives_json_or_an_error(value in misshapen()) {
        let is_json = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).is_ok();
        let bytes = value.to_string().into_bytes();
        let tgi = Destination { style: TGI, ..resuming(Engine::Tgi) };
        for to in [to(Engine::LlamaCpp), resuming(Engine::Ollama), tgi] {
            for api in [Api::Chat, Api::OllamaChat, Api::OllamaGenerate, Api::OllamaEmbed] {
                let translated = attempt(api, &value, &to).ok().flatten();
                prop_assert!(translated.is_none_or(|translated| is_json(&translated.body)));
                let reply = attempt(api, &hello(), &to).ok().flatten().and_then(|t| t.reply);
                if let Some(mut reply) = reply {
                    let _ = reply.event(&bytes, SECOND, &mut Vec::new());
                    prop_assert!(reply.whole(&bytes, SECOND).ok().is_none_or(|body| is_json(&body)));
                }
            }
        }
    }
}
