//! The gateway finds out which routes a backend lacks, and how its template takes system messages.

use crate::operator::yaml;
use crate::support::*;

const MESSAGES: &str = "/v1/messages";
const COUNT: &str = "/v1/messages/count_tokens";

fn shut(engine: &Mock) {
    for path in [MESSAGES, COUNT, "/v1/responses"] {
        engine.stub(path, 404, "application/json", r#"{"detail":"Not Found"}"#);
    }
}

fn message(text: &str) -> Value {
    with(chat(text), json!({"max_tokens": 20}))
}

fn paths(engine: &Mock) -> Vec<String> {
    engine.requests().into_iter().map(|seen| seen.path).collect()
}

#[tokio::test]
async fn a_missing_route_is_found_once_and_shown_to_the_operator() {
    let [engine] = mocks(Config::instant());
    shut(&engine);
    let dio = Dio::start(&[&engine], &[]).await;
    for stream in [true, false] {
        let reply = dio.send(MESSAGES, &with(message("a"), json!({"stream": stream}))).await;
        assert_eq!((reply.status, reply.header("x-dio-changed")), (200, "messages_as_chat"));
        let count = dio.send(COUNT, &chat(&"word ".repeat(80))).await;
        assert_eq!(count.header("x-dio-changed"), "estimated_count");
        assert!((90..120).contains(&count.json()["input_tokens"].as_u64().unwrap()), "{count:?}");
    }
    assert_eq!(paths(&engine), [MESSAGES, CHAT, COUNT, CHAT]);
    dio.until_idle().await;
    let backend = &dio.backends().await[0];
    assert_eq!((&backend["state"], &backend["totals"]["failed"]), (&json!("up"), &json!(0)));
    until("it is logged", async || dio.log().contains("backend b0 needs messages_as_chat")).await;
    let status = String::from_utf8(dio.command(&["status"]).stdout).unwrap();
    assert!(status.contains("b0 needs messages_as_chat, estimated_count"), "{status}");
}

#[tokio::test]
async fn a_backend_that_has_the_route_is_preferred_until_it_dies() {
    let mut fleet = mocks::<2>(Config::instant());
    shut(&fleet[0]);
    let dio = Dio::with_yaml(&yaml(&fleet, &[0, 1], "scheduler: {strategy: round_robin}")).await;
    for turn in 0..8 {
        assert_eq!(dio.send(MESSAGES, &message(&turn.to_string())).await.status, 200);
    }
    assert_eq!(paths(&fleet[0]), [MESSAGES, CHAT]);
    fleet[1].kill();
    let reply = dio.send(MESSAGES, &message("a")).await;
    assert_eq!((reply.status, reply.backend()), (200, "b0"));
}

#[tokio::test]
async fn a_rule_that_shuts_chat_is_not_got_round_by_a_translation() {
    let [engine] = mocks(Config::instant());
    shut(&engine);
    let folder = tempfile::tempdir().unwrap();
    let (path, address) = (folder.path().join("nginx.conf"), engine.addr());
    let locations =
        format!("location / {{ proxy_pass http://{address}; }} location {CHAT} {{ deny all; }}");
    std::fs::write(&path, format!("http {{ server {{ listen 80; {locations} }} }}")).unwrap();
    let dio = Dio::with_args(&["--nginx", path.to_str().unwrap(), "--listen", "127.0.0.1:0"]).await;
    assert_eq!(dio.chat(&chat("a")).await.status, 403);
    assert_eq!(dio.send(MESSAGES, &message("a")).await.status, 404);
    assert_eq!(dio.send("/v1/responses", &json!({"input": "a"})).await.status, 404);
    assert_eq!(paths(&engine), [MESSAGES, "/v1/responses"]);
}

#[tokio::test]
async fn later_system_messages_are_folded_from_the_first_turn_where_they_would_be_hoisted() {
    let mut request = message("a");
    request["messages"].as_array_mut().unwrap().push(json!({"role": "system", "content": "b"}));
    for hoists in [true, false] {
        let [engine] = mocks(Config::instant());
        if hoists {
            engine.stub(COUNT, 200, "application/json", r#"{"input_tokens":30}"#);
        }
        let dio = Dio::start(&[&engine], &[]).await;
        dio.send(MESSAGES, &message("a")).await;
        for _ in 0..2 {
            assert_eq!(dio.send(MESSAGES, &request).await.status, 200);
            let sent = engine.requests().pop().unwrap().json();
            assert_eq!(sent["messages"] != request["messages"], hoists, "{sent}");
        }
        assert_eq!(paths(&engine), [MESSAGES, COUNT, COUNT, MESSAGES, MESSAGES]);
    }
}
