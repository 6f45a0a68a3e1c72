//! Replies that are legal but unusual.

use super::*;

const GZIP: (&str, &str) = ("content-encoding", "gzip");

fn error_of(bytes: usize) -> String {
    json!({"error": {"message": "x".repeat(bytes)}}).to_string()
}

#[test]
fn a_compressed_reply_passes_as_it_is() {
    for (status, kind, stream) in [(200, JSON, false), (200, SSE, true), (400, JSON, false)] {
        let fleet = Fleet::of(1);
        let mut call = fleet.call(Api::Chat, chat(stream));
        call.head(status, &[kind, GZIP]);
        call.chunk("\u{1f}not ");
        call.wait(30.0);
        call.last_chunk("readable");
        assert_eq!((call.client.status, &*call.text()), (Some(status), "\u{1f}not readable"));
        assert!(call.client.has_end);
    }
}

#[test]
fn a_compressed_reply_that_must_be_translated_fails() {
    let fleet = Fleet::new(1, without_retries());
    let mut call = fleet.call(Api::OllamaChat, chat(false));
    assert_eq!(call.head(200, &[JSON, GZIP]), Flow::Abort);
    assert!(call.client.status == Some(502) && call.text().contains("compressed"));
}

#[test]
fn a_large_error_passes_as_the_engines_bytes() {
    for bytes in [2 << 20, 17 << 20] {
        let (fleet, error) = (Fleet::of(1), error_of(bytes));
        let mut call = fleet.call(Api::Chat, chat(false));
        call.head(422, &[JSON]);
        call.chunk(&error[..bytes]);
        call.last_chunk(&error[bytes..]);
        assert!(call.client.status == Some(422) && call.text() == error);
        assert_eq!(call.finish(), Outcome::ClientError);
    }
}

#[test]
fn a_failure_too_large_to_hold_is_still_tried_elsewhere() {
    let fleet = Fleet::of(2);
    let mut call = fleet.call(Api::Chat, chat(false));
    call.head(500, &[JSON, ("content-length", "99000000")]);
    assert_eq!(call.chunk("{"), Flow::Abort);
    call.send();
    call.reply(200, &[JSON], &answer("a"));
    assert_eq!(call.text(), answer("a"));
}

#[test]
fn a_status_inside_a_200_is_kept_on_a_translated_route() {
    let fleet = Fleet::of(1);
    let mut call = fleet.call(Api::OllamaChat, chat(false));
    call.reply(200, &[JSON], r#"{"error":{"message":"too long","code":400}}"#);
    assert!(call.client.status == Some(400) && call.text().contains("too long"));
}

#[test]
fn a_client_that_leaves_a_reply_unread_has_left_unless_it_was_a_finished_stream() {
    for (kind, body, outcome) in
        [(JSON, answer("a"), Outcome::ClientLeft), (SSE, token("a") + &finish(), Outcome::Ok)]
    {
        let fleet = Fleet::of(1);
        let mut call = fleet.call(Api::Chat, chat(kind == SSE));
        call.reply(200, &[kind], &body);
        call.drive(HttpExchange::on_client_left);
        call.http.on_writes_lost();
        assert_eq!(call.finish(), outcome);
    }
}

#[test]
fn a_json_reply_that_says_it_is_unfinished_is_asked_for_again() {
    let cut = answer("cut").replace(r#""stop""#, "null");
    let running = json!({"id": "r", "status": "in_progress", "background": false}).to_string();
    for (api, reply) in [(Api::Chat, &cut), (Api::OllamaChat, &cut), (Api::Responses, &running)] {
        let fleet = Fleet::of(2);
        let mut call = fleet.call(api, chat(false));
        call.reply(200, &[JSON], reply);
        assert_eq!((call.client.status, call.poll()), (None, Action::Send), "{api:?}");
    }
}

#[test]
fn half_an_event_is_not_passed_on() {
    let fleet = Fleet::of(2);
    let mut call = fleet.call(Api::Chat, chat(true));
    call.head(200, &[SSE]);
    call.chunk(&token("a"));
    assert_eq!(call.chunk(&format!("{}\n\n{}", &token("b")[..30], token("c"))), Flow::Abort);
    assert_eq!((call.text(), call.poll()), (token("a"), Action::Send));
}

#[test]
fn a_reply_with_no_answer_is_tried_elsewhere_and_is_a_502_in_the_end() {
    const HTML: (&str, &str) = ("content-type", "text/html");
    let for_any_api = [
        (JSON, "{}"),
        (JSON, "null"),
        (JSON, "[]"),
        (JSON, ""),
        (HTML, "<p>Hi</p>"),
        (SSE, ""),
        (SSE, DONE),
    ];
    let for_chat = [
        (JSON, r#"{"choices":[]}"#),
        (JSON, r#"{"choices":[{}]}"#),
        (JSON, r#"{"status":"ok"}"#),
        (SSE, "data: {}\n\ndata: [DONE]\n\n"),
        (SSE, "data: null\n\ndata: [DONE]\n\n"),
    ];
    let apis = [
        Api::Chat,
        Api::Completions,
        Api::Messages,
        Api::Responses,
        Api::OllamaChat,
        Api::Embeddings,
        Api::OllamaEmbed,
        Api::Native,
    ];
    let cases = apis.into_iter().flat_map(|api| for_any_api.map(|reply| (api, reply)));
    for (api, (kind, body)) in cases.chain(
        for_chat.into_iter().flat_map(|reply| [(Api::Chat, reply), (Api::OllamaChat, reply)]),
    ) {
        for (engine, stream) in
            [(Engine::Vllm, false), (Engine::Vllm, true), (Engine::OpenAi, true)]
        {
            let fleet = Fleet::of(2);
            let models = Some(vec![ModelFacts { name: "m".into(), ..ModelFacts::default() }]);
            let facts = EngineFacts { engine, models, ..EngineFacts::default() };
            for backend in fleet.router.backends().iter() {
                fleet.router.report_facts(backend, facts.clone());
            }
            let (mut call, length) = (fleet.receive(api, chat(stream)), body.len().to_string());
            for status in [None, Some(502)] {
                call.send();
                call.reply(200, &[kind, ("content-length", &length)], body);
                assert_eq!(call.client.status, status, "{api:?} on {engine:?}, {stream}: {body}");
            }
        }
    }
}

#[test]
fn a_tool_call_that_is_abandoned_costs_the_same_however_it_is_wrapped() {
    let bare = json!({"function": {"arguments": "abc"}});
    let wrapped = json!({"index": 0, "id": "call_0123456789", "type": "function", "function": {"name": null, "arguments": "abc"}});
    for call_part in [bare, wrapped] {
        let fleet = Fleet::of(1);
        let mut call = fleet.call(Api::Chat, with_limit(chat(true), 999));
        call.head(200, &[SSE]);
        for _ in 0..200 {
            call.chunk(&event(
                json!({"choices": [{"index": 0, "delta": {"tool_calls": [call_part]}}]}),
            ));
        }
        call.drive(HttpExchange::on_client_left);
        let [Fact::Used(counts)] = call.facts[..] else { panic!("{:?}", call.facts) };
        assert_eq!((counts.output_tokens, counts.estimated_output_tokens), (200, 200));
    }
}

fn with_limit(mut body: Value, tokens: u64) -> Value {
    body["max_tokens"] = tokens.into();
    body
}

#[test]
fn a_websocket_is_counted_and_ends_at_the_limit() {
    let yaml = "clients: [{name: a, keys: [a], tokens_per_minute: 1000}]";
    let fleet = Fleet::new(1, crate::config::from_yaml(yaml, "dio.yaml").unwrap().settings);
    let request = http::Request::get("/v1/realtime?model=m").header("upgrade", "websocket");
    let head = request.header("x-api-key", "a").body(()).unwrap().into_parts().0;
    let mut call = fleet.arrive(&head, String::new(), &[], Instant::START + WARMED_UP).unwrap();
    call.send();
    call.head(101, &[]);
    let done = r#"{"response":{"usage":{"input_tokens":100,"output_tokens":300}}}"#;
    let frame = Bytes::from([&[0x81, done.len() as u8], done.as_bytes()].concat());
    let flows = [0; 3].map(|_| call.drive(|http, env| http.on_chunk(frame.clone(), false, env)));
    assert_eq!(flows, [Flow::Continue, Flow::Continue, Flow::Abort]);
    let [Fact::Used(counts)] = call.facts[..] else { panic!("{:?}", call.facts) };
    assert_eq!(
        (counts.prompt_tokens, counts.output_tokens, counts.estimated_requests),
        (300, 900, 0)
    );
}
