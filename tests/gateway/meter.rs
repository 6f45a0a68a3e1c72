//! Every token is counted once.

use tokio::task::JoinSet;

use crate::clients::clients;
use crate::operator::*;
use crate::rights::{ask, upload};
use crate::support::*;

const JSON: &str = "application/json";

async fn limited(fleet: &[Mock; 1], tokens: u64) -> Dio {
    let limit = format!("tokens_per_minute: {tokens}");
    let rest = format!("server: {{passthrough: true}}\n{}", clients(&[("a", &limit), ("b", "")]));
    Dio::with_yaml(&yaml(fleet, &[0], &rest)).await
}

/// Client a's prompt tokens, its output tokens, and the part of both that is estimated.
fn booked(dio: &Dio) -> [u64; 3] {
    let rows: Value = dio.ok(&["usage", "--json", "--client", "a"]).parse().unwrap();
    let rows = rows.as_array().or(rows["rows"].as_array()).unwrap();
    let sum = |name: &str| rows.iter().map(|row| row[name].as_u64().unwrap()).sum::<u64>();
    let estimated = sum("estimated_prompt_tokens") + sum("estimated_output_tokens");
    [sum("prompt_tokens"), sum("output_tokens"), estimated]
}

fn completion(padding: usize, output: u64) -> String {
    let choice =
        json!({"index": 0, "text": "a", "finish_reason": "stop", "logprobs": "x".repeat(padding)});
    json!({"choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": output}})
        .to_string()
}

#[tokio::test]
async fn a_reply_of_any_size_and_on_any_route_is_booked_as_reported() {
    let fleet = mocks::<1>(Config::instant());
    let dio = limited(&fleet, 100_000).await;
    let events = "data: {\"text\":\"a\",\"meta_info\":{\"prompt_tokens\":9,\"completion_tokens\":1}}\n\n\
        data: {\"text\":\"a b\",\"meta_info\":{\"prompt_tokens\":9,\"completion_tokens\":800}}\n\n";
    let cases = [
        ("/v1/completions", JSON, completion(2 << 20, 800)),
        ("/v1/completions", JSON, completion(20 << 20, 800)),
        (
            "/completion",
            JSON,
            r#"{"content":"a","tokens_evaluated":9,"tokens_predicted":800}"#.into(),
        ),
        ("/generate", "text/event-stream", events.into()),
        ("/openai/deployments/mock-model/completions", JSON, completion(1 << 20, 800)),
        ("/v2/models/mock-model/infer", "text/event-stream", events.into()),
        ("/anything", JSON, completion(0, 800)),
    ];
    for (count, (path, kind, reply)) in (1..).zip(cases) {
        fleet[0].stub(path, 200, kind, reply);
        let body = json!({"prompt": "a", "stream": kind != JSON});
        assert_eq!(dio.send_as("a", path, &body).await.status, 200, "{path}");
        assert_eq!(booked(&dio), [9 * count, 800 * count, 0], "{path}");
    }
}

#[tokio::test]
async fn no_field_keeps_a_stream_from_being_counted() {
    let fleet = mocks::<1>(Config::instant());
    let dio = limited(&fleet, 100_000).await;
    let options = [Value::Null, json!({}), json!({"include_usage": false})]
        .map(|it| json!({"stream_options": it}));
    for (count, fields) in (1..).zip(options.into_iter().chain([json!({"stream": "yes"})])) {
        let reply = dio.send_as("a", CHAT, &with(streamed("a", 40), fields)).await;
        assert!(reply.answers(&streamed("a", 40)) && !reply.body.contains("completion_tokens"));
        assert_eq!(booked(&dio)[1..], [40 * count, 0]);
    }
}

#[tokio::test]
async fn inference_that_is_passed_through_is_clamped_and_limited() {
    let fleet = mocks::<1>(Config::instant());
    let (dio, path) = (limited(&fleet, 10_000).await, "/openai/deployments/mock-model/completions");
    fleet[0].stub(path, 200, JSON, completion(0, 10_000));
    let body = json!({"prompt": "a", "max_tokens": 100_000});
    assert_eq!(dio.send_as("a", path, &body).await.status, 200);
    assert_eq!(fleet[0].requests()[0].json()["max_tokens"], 10_000);
    assert_eq!(dio.send_as("a", path, &body).await.status, 429);
}

#[tokio::test]
async fn output_that_is_fetched_later_is_booked_once() {
    let fleet = mocks::<1>(Config::instant());
    let line = format!(r#"{{"custom_id":"1","response":{{"body":{}}}}}"#, completion(0, 100));
    for (path, reply) in [
        ("/v1/responses", r#"{"id":"r","status":"queued","background":true}"#),
        (
            "/v1/responses/r",
            r#"{"id":"r","status":"completed","usage":{"input_tokens":9,"output_tokens":700}}"#,
        ),
        ("/v1/batches", r#"{"id":"j","status":"validating"}"#),
        ("/v1/batches/j", r#"{"id":"j","status":"completed","output_file_id":"o"}"#),
        ("/v1/files/o/content", &format!("{line}\n{line}\n")),
    ] {
        fleet[0].stub(path, 200, JSON, reply.to_owned());
    }
    let dio = limited(&fleet, 10_000).await;
    let order = json!({"input": "four", "background": true, "max_output_tokens": 5000});
    assert_eq!(dio.send_as("a", "/v1/responses", &order).await.status, 200);
    assert_eq!(booked(&dio), [1, 5000, 5001]);
    for line in
        ["GET /v1/responses/r", "POST /v1/batches", "GET /v1/batches/j", "GET /v1/files/o/content"]
    {
        for _ in 0..if line.starts_with("GET") { 2 } else { 1 } {
            assert_eq!(ask(&dio, "a", line, Value::Null).await.status, 200, "{line}");
        }
    }
    assert_eq!(booked(&dio), [27, 900, 0]);
}

#[tokio::test]
async fn a_burst_with_no_max_tokens_keeps_to_the_limit() {
    let fleet = mocks::<1>(Config::paced(0.1));
    let (dio, mut burst) = (limited(&fleet, 10_000).await, JoinSet::new());
    for number in 0..200 {
        let body = with(chat("a"), json!({"mock_tokens": 2000, "stream": number % 2 == 0}));
        burst.spawn(Reply::of(dio.post(CHAT).bearer_auth("a").json(&body)));
    }
    let served = burst.join_all().await.iter().filter(|reply| reply.status == 200).count() as u64;
    assert!((4..=6).contains(&served), "{served}");
    assert_eq!(booked(&dio)[1], 2000 * served);
}

#[tokio::test]
async fn a_large_max_tokens_holds_back_no_other_turn() {
    let fleet = mocks::<1>(Config::instant());
    let dio = limited(&fleet, 200_000).await;
    fleet[0].inject(Fault::AtToken(3, Break::Stall));
    let (turn, mut open) =
        (with(streamed(&"word ".repeat(6000), 9), json!({"max_tokens": 128_000})), Vec::new());
    for _ in 0..6 {
        open.push(dio.post(CHAT).bearer_auth("a").json(&turn).send().await.unwrap());
    }
    assert!(open.iter().all(|reply| reply.status() == 200));
}

#[tokio::test]
async fn tokens_count_against_the_limit_as_they_flow() {
    let fleet = mocks::<1>(Config::instant());
    let dio = limited(&fleet, 1000).await;
    fleet[0].inject_times(Fault::AtToken(1200, Break::Stall), 1);
    let body = with(chat("a"), json!({"mock_tokens": 1300, "stream": true}));
    let mut open = dio.post(CHAT).bearer_auth("a").json(&body).send().await.unwrap();
    let mut events = 0;
    while events < 1100 {
        events +=
            String::from_utf8_lossy(&open.chunk().await.unwrap().unwrap()).matches("\n\n").count();
    }
    let refused = dio.send_as("a", CHAT, &chat("a")).await;
    assert_eq!((refused.status, refused.header("x-ratelimit-remaining-tokens")), (429, "0"));
}

#[tokio::test]
async fn a_prompt_is_judged_by_its_own_text() {
    let fleet = mocks::<1>(Config::instant());
    let digits = json!({"choices": [{"index": 0, "text": "a", "finish_reason": "stop"}], "usage": {"prompt_tokens": 4000, "completion_tokens": 1}});
    fleet[0].stub("/v1/completions", 200, JSON, digits.to_string());
    for (path, body) in [
        ("/v1/embeddings", json!({"input": vec![vec![12_345; 1000]; 15]})),
        (CHAT, chat(&"word ".repeat(8000))),
    ] {
        let dio = limited(&fleet, 20_000).await;
        for _ in 0..70 {
            dio.send_as("b", "/v1/completions", &json!({"prompt": "7".repeat(4000)})).await;
        }
        assert_eq!(dio.send_as("a", path, &body).await.status, 200, "{path}");
    }
}

#[tokio::test]
async fn a_batch_is_charged_by_its_file_when_it_begins() {
    let fleet = mocks::<1>(Config::instant());
    fleet[0].stub("/v1/files", 200, JSON, r#"{"id":"file-1"}"#);
    fleet[0].stub("/v1/batches", 200, JSON, r#"{"id":"batch-1","status":"validating"}"#);
    let dio = limited(&fleet, 3000).await;
    let line =
        json!({"body": {"model": "mock-model", "input": "word".repeat(1000), "max_tokens": 500}});
    assert_eq!(upload(&dio, "a", &format!("{line}\n").repeat(100)).await.status, 200);
    for status in [200, 429] {
        assert_eq!(
            dio.send_as("a", "/v1/batches", &json!({"input_file_id": "file-1"})).await.status,
            status
        );
    }
    assert_eq!(booked(&dio), [100_000, 50_000, 150_000]);
}

#[tokio::test]
async fn a_stream_that_a_crash_cuts_is_booked_as_far_as_it_came() {
    let (fleet, folder) = (mocks::<1>(Config::paced(20.0)), tempfile::tempdir().unwrap());
    let rest = format!(
        "server: {{state_file: '{}/state'}}\n{}",
        folder.path().display(),
        clients(&[("a", "")])
    );
    let mut dio = Dio::with_yaml(&yaml(&fleet, &[0], &rest)).await;
    let mut open = dio.post(CHAT).bearer_auth("a").json(&streamed("a", 5000)).send().await.unwrap();
    let mut events = 0;
    while events < 150 {
        events +=
            String::from_utf8_lossy(&open.chunk().await.unwrap().unwrap()).matches("\n\n").count();
    }
    dio.child.kill().unwrap();
    let dio = Dio::with_yaml(&yaml(&fleet, &[0], &rest)).await;
    until("it is booked", async || booked(&dio)[1] > 0).await;
    let [prompt, output, estimated] = booked(&dio);
    assert!((50..5000).contains(&output) && estimated == prompt + output, "{output}");
}
