//! What a client sees when a backend fails, and what becomes of the backend.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

const DEATHS: [Break; 6] = [
    Break::Cut,
    Break::Stall,
    Break::Error,
    Break::CleanEnd,
    Break::HalfEvent,
    Break::EndlessEvent,
];

/// Every request goes to the first mock, and to the second only if that fails.
async fn with_a_spare(flags: &[&str]) -> (Mock, Mock, Dio) {
    let [first, spare] = mocks(Config::instant());
    let backends = [
        "-b",
        &format!("b0={};max_fails=0", first.url()),
        "-b",
        &format!("b1={};backup", spare.url()),
    ];
    let dio = Dio::with_args(&[&backends[..], flags].concat()).await;
    (first, spare, dio)
}

async fn state_of(dio: &Dio, index: usize) -> (String, String) {
    let backend = &dio.backends().await[index];
    (
        backend["state"].as_str().unwrap().into(),
        backend["reason"].as_str().unwrap_or_default().into(),
    )
}

#[tokio::test]
async fn a_failure_before_the_first_token_is_unseen() {
    let faults = [
        Fault::Status(500),
        Fault::Status(503),
        Fault::Status(429),
        Fault::Status(404),
        Fault::Reset,
    ];
    for fault in faults.into_iter().chain(
        [Break::Cut, Break::Error, Break::CleanEnd, Break::HalfEvent]
            .map(|how| Fault::AtToken(0, how)),
    ) {
        for request in [streamed("a", 9), chat("a")] {
            let (first, _spare, dio) = with_a_spare(&[]).await;
            first.inject(fault);
            let reply = dio.chat(&request).await;
            assert!(reply.answers(&request) && reply.backend() == "b1", "{fault:?}: {reply:?}");
            assert_eq!(
                reply
                    .events()
                    .iter()
                    .filter(|event| event["choices"][0]["delta"]["role"].is_string())
                    .count(),
                usize::from(request["stream"] == true)
            );
            assert!(first.stats().requests > 0);
        }
    }
}

#[tokio::test]
async fn a_stream_whose_engine_dies_goes_on_elsewhere() {
    for (how, at) in DEATHS.into_iter().zip([5, 1, 39, 17, 8, 3]) {
        let (first, spare, dio) =
            with_a_spare(if how == Break::Stall { &["--stall-timeout", "2s"] } else { &[] }).await;
        first.inject(Fault::AtToken(at, how));
        let request = with(
            streamed("Tell me", 40),
            json!({"max_tokens": 100, "stream_options": {"include_usage": true}}),
        );
        let reply = dio.chat(&request).await;
        assert!(reply.answers(&request), "{how:?}: {reply:?}");
        let events = reply.events();
        assert!(events.iter().all(|event| event["id"] == events[0]["id"]), "{how:?}");
        assert_eq!(events.last().unwrap()["usage"]["completion_tokens"], 40, "{how:?}");
        let continuation = spare.requests().pop().unwrap().json();
        assert_eq!(
            (&continuation["max_tokens"], &continuation["continue_final_message"]),
            (&json!(100 - at), &json!(true))
        );
        until("it is counted", async || dio.metric("dio_resumes_total", "").await == 1.0).await;
    }
}

#[tokio::test]
async fn the_seam_is_clean_at_every_token_and_in_every_api() {
    let (first, _spare, dio) = with_a_spare(&[]).await;
    let completion =
        json!({"model": "mock-model", "prompt": "Once. Reply in 30 words.", "stream": true});
    for (path, request) in [
        (CHAT, streamed("Once", 30)),
        ("/v1/completions", with(completion.clone(), json!({"max_tokens": 100}))),
        ("/api/chat", chat("Reply in 30 words.")),
        ("/api/generate", completion),
    ] {
        let whole = dio.send(path, &request).await;
        for at in 1..30 {
            first.inject_times(Fault::AtToken(at, [Break::Cut, Break::Error][at % 2]), 1);
            let reply = dio.send(path, &request).await;
            assert_eq!(reply.text(), whole.text(), "{path} at {at}");
            assert_eq!(
                reply.events().last().unwrap()["eval_count"],
                whole.events().last().unwrap()["eval_count"]
            );
            assert!(!reply.body.contains("\"error\""), "{reply:?}");
        }
    }
    until("all were resumed", async || dio.metric("dio_resumes_total", "").await == 4.0 * 29.0)
        .await;
}

#[tokio::test]
async fn where_resuming_is_unsound_the_stream_ends_with_an_error_event() {
    let (first, spare, dio) = with_a_spare(&[]).await;
    first.inject(Fault::AtToken(5, Break::HalfEvent));
    let unsound = [
        json!({"mock_output": "tool_call"}),
        json!({"mock_output": "reasoning"}),
        json!({"n": 2}),
        json!({"logprobs": true}),
        json!({"response_format": {"type": "json_object"}}),
    ];
    let others = [
        ("/v1/messages", json!({"max_tokens": 99})),
        ("/v1/responses", json!({"input": "a", "store": true})),
        ("/api/chat", json!({"format": "json"})),
    ];
    for (path, fields) in unsound.map(|fields| (CHAT, fields)).into_iter().chain(others) {
        let reply = dio.send(path, &with(streamed("Reply in 30 words.", 30), fields)).await;
        let last = reply.events().pop().unwrap();
        let error = last.get("response").unwrap_or(&last)["error"].to_string();
        assert!(reply.status == 200 && error.contains("b0"), "{reply:?}");
        assert_eq!(reply.body.ends_with("data: [DONE]\n\n"), path == CHAT);
    }
    assert_eq!(spare.stats().requests, 0);
    until("they count as failures", async || {
        dio.metric("dio_requests_total", "failed").await == 8.0
    })
    .await;
}

#[tokio::test]
async fn a_connection_stays_usable_after_a_stream_that_ends_with_an_error() {
    let (first, _spare, dio) = with_a_spare(&["--no-resume"]).await;
    first.inject(Fault::AtToken(3, Break::Cut));
    let mut connection = TcpStream::connect(dio.url.trim_start_matches("http://")).await.unwrap();
    let body = streamed("a", 30).to_string();
    let request = format!(
        "POST {CHAT} HTTP/1.1\r\nHost: dio\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    for _ in 0..3 {
        connection.write_all(request.as_bytes()).await.unwrap();
        let mut reply = Vec::new();
        while !reply.ends_with(b"\r\n0\r\n\r\n") {
            reply.push(connection.read_u8().await.unwrap());
        }
        assert!(String::from_utf8(reply).unwrap().contains("dio_stream_error"));
    }
}

#[tokio::test]
async fn a_request_is_re_sent_once_and_not_at_all_when_that_is_off() {
    for (flags, resent) in [(&[][..], 1), (&["--no-resume"], 0), (&["--no-retries"], 0)] {
        let (first, spare, dio) = with_a_spare(flags).await;
        first.inject(Fault::AtToken(3, Break::Cut));
        spare.inject(Fault::AtToken(6, Break::Error));
        let reply = dio.chat(&streamed("a", 30)).await;
        assert_eq!(reply.events().pop().unwrap()["error"]["type"], "dio_stream_error");
        assert!(expected_text(&streamed("a", 30)).starts_with(&reply.text()));
        assert_eq!((first.stats().requests, spare.stats().requests), (1, resent));
    }
}

#[tokio::test]
async fn a_backend_that_started_no_work_costs_no_re_send() {
    let fleet: [Mock; 4] = mocks(Config::instant());
    let dio = Dio::start(&fleet.each_ref(), &["--strategy", "round_robin"]).await;
    fleet.iter().for_each(|mock| mock.inject(Fault::Status(503)));
    let reply = dio.chat(&chat("a")).await;
    assert!(reply.status == 503 && !reply.header("retry-after").is_empty(), "{reply:?}");
    assert!(fleet.iter().all(|mock| mock.stats().requests == 1));
}

#[tokio::test]
async fn each_kind_of_wait_has_its_own_timeout() {
    let (first, spare, dio) = with_a_spare(&[
        "--stall-timeout",
        "1s",
        "--first-token-timeout",
        "3s",
        "--request-timeout-s",
        "1s",
    ])
    .await;
    first.inject_times(Fault::DelayHeaders(1500), 1);
    assert_eq!(dio.chat(&streamed("a long prefill", 3)).await.backend(), "b0");
    first.inject(Fault::Hang);
    assert_eq!(dio.chat(&streamed("no first token", 3)).await.backend(), "b1");
    spare.inject(Fault::Hang);
    let before = first.stats().requests + spare.stats().requests;
    assert_eq!(dio.chat(&chat("no reply")).await.status, 504);
    assert_eq!(first.stats().requests + spare.stats().requests, before + 1);
}

#[tokio::test]
async fn a_client_that_stops_reading_frees_its_backend_and_is_not_held_against_it() {
    let [a] = mocks(Config::instant());
    let dio = Dio::start(&[&a], &["--client-timeout", "3s", "--stall-timeout", "1s"]).await;
    let event =
        format!("data: {}\n\n", json!({"choices": [{"delta": {"content": "x".repeat(100_000)}}]}));
    a.stub(CHAT, 200, "text/event-stream", event.repeat(400));
    let _unread = dio.post(CHAT).json(&streamed("a", 1)).send().await.unwrap();
    until("it is dropped", async || dio.metric("dio_requests_total", "client_left").await == 1.0)
        .await;
    assert_eq!((a.stats().requests, state_of(&dio, 0).await.0), (1, "up".into()));
}

#[tokio::test]
async fn a_passed_through_post_is_never_re_sent() {
    let (mut first, spare, dio) = with_a_spare(&[]).await;
    for (fault, status) in [(Fault::Reset, 502), (Fault::Status(503), 503)] {
        first.inject_times(fault, 1);
        assert_eq!(dio.send("/other", &json!({})).await.status, status);
    }
    assert_eq!(spare.stats().requests, 0);
    first.inject(Fault::Reset);
    assert_eq!(Reply::of(dio.get("/other")).await.backend(), "b1");
    first.kill();
    assert_eq!(dio.send("/other", &json!({"never": "sent"})).await.body, r#"{"never":"sent"}"#);
}

#[tokio::test]
async fn a_body_that_was_in_flight_at_two_deaths_is_refused() {
    let mut fleet: [Mock; 3] = mocks(Config::instant());
    let dio =
        Dio::start(&fleet.each_ref(), &["--health-interval-s", "100ms", "--admin-key", "secret"])
            .await;
    fleet.iter().for_each(|mock| mock.inject(Fault::Hang));
    let client = tokio::spawn(Reply::of(dio.post(CHAT).json(&streamed("poison", 3))));
    let mut alive = vec![0, 1, 2];
    for _ in 0..2 {
        until("an engine has it", async || alive.iter().any(|&at| fleet[at].stats().running == 1))
            .await;
        let victim =
            alive.remove(alive.iter().position(|&at| fleet[at].stats().running == 1).unwrap());
        fleet[victim].kill();
        until("its death is seen", async || state_of(&dio, victim).await.0 == "dead").await;
    }
    assert_ne!(client.await.unwrap().status, 200);
    fleet[alive[0]].heal();
    let reply = dio.chat(&streamed("poison", 3)).await;
    assert_eq!(
        (reply.status, &reply.json()["error"]["code"]),
        (400, &json!("request_kills_engines"))
    );
    assert_eq!((fleet[alive[0]].stats().requests, dio.chat(&chat("other")).await.status), (0, 200));

    assert_eq!(dio.admin("/debug/refused").await.json()["refused"][0]["deaths"], 2);
    let clear = dio.client.delete(format!("{}/admin/refused", dio.admin_url));
    assert_eq!(Reply::of(clear.bearer_auth("secret")).await.status, 200);
    assert_eq!(dio.chat(&streamed("poison", 3)).await.status, 200);
}

#[tokio::test]
async fn health_names_a_model_that_serves_nobody() {
    let fleet: [Mock; 2] = mocks(Config::instant());
    let dio = Dio::start(&fleet.each_ref(), &[]).await;
    fleet.iter().for_each(|mock| mock.inject(Fault::Status(401)));
    for prompt in 0..10 {
        assert_eq!(dio.chat(&chat(&prompt.to_string())).await.status, 401);
    }
    let health = dio.admin("/health").await;
    assert_eq!(health.status, 503);
    assert!(health.json()["models_failing"].to_string().contains("mock-model"), "{health:?}");
    fleet.iter().for_each(Mock::heal);
    assert_eq!(dio.chat(&chat("again")).await.status, 200);
    assert_eq!(dio.admin("/health").await.status, 200);
}

#[tokio::test]
async fn each_sickness_is_named_and_a_healed_backend_returns() {
    for (fault, state, reason) in [
        (Fault::Status(500), "failing", "answered 500"),
        (Fault::Status(401), "misconfigured", "401"),
        (Fault::Status(429), "full", "429"),
        (Fault::Loading, "loading", "loading"),
    ] {
        let [a, b] = mocks(Config::instant());
        let sick = format!("b0={};fail_timeout=10000s", a.url());
        let dio = Dio::with_args(&[
            "-b",
            &sick,
            "-b",
            &b.url(),
            "--strategy",
            "round_robin",
            "--health-interval-s",
            "200ms",
        ])
        .await;
        a.inject(fault);
        until(state, async || {
            assert!(dio.chat(&chat("a")).await.status == 200 || fault == Fault::Status(401));
            let (seen, why) = state_of(&dio, 0).await;
            seen == state && why.contains(reason)
        })
        .await;
        a.heal();
        until("it serves again", async || {
            dio.chat(&chat("a")).await.backend() == "b0" && state_of(&dio, 0).await.0 == "up"
        })
        .await;
    }
}

#[tokio::test]
async fn a_hung_engine_with_a_good_health_check_is_taken_out() {
    let [a, b] = mocks(Config::instant());
    let dio = Dio::start(&[&a, &b], &["--strategy", "round_robin"]).await;
    a.inject(Fault::Hang);
    let stuck = tokio::spawn(Reply::of(dio.post(CHAT).json(&streamed("a", 3))));
    until("it is seen to hang", async || state_of(&dio, 0).await.0 == "hung").await;
    for _ in 0..4 {
        assert_eq!(dio.chat(&chat("b")).await.backend(), "b1");
    }
    a.heal();
    assert!(stuck.await.unwrap().answers(&streamed("a", 3)));
    assert_eq!(state_of(&dio, 0).await.0, "up");
}

#[tokio::test]
async fn slow_probes_and_endless_metrics_do_not_eject_a_working_engine() {
    let [a, frozen] = mocks(Config::paced(5.0));
    let dio = Dio::start(
        &[&a, &frozen],
        &["--health-interval-s", "50ms", "--metrics-interval-s", "250ms"],
    )
    .await;
    frozen.inject(Fault::Frozen);
    a.inject(Fault::EndlessMetrics);
    a.inject(Fault::SlowProbes(3_600_000));
    let mut sent = 0;
    until("only the frozen one is out", async || {
        sent += 1;
        tokio::spawn(Reply::of(dio.post(CHAT).json(&streamed(&sent.to_string(), 20))));
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        assert_eq!(state_of(&dio, 0).await.0, "up");
        state_of(&dio, 1).await.0 != "up"
    })
    .await;
    assert!(a.stats().requests > 0 && frozen.stats().running < 5, "{:?}", frozen.stats());
    assert_eq!(dio.chat(&chat("a")).await.backend(), "b0");
}

#[tokio::test]
async fn a_clients_own_errors_count_against_nobody_and_teach_nothing() {
    let [a, b] = mocks(Config { context: Some(100), ..Config::instant() });
    let dio = Dio::start(&[&a, &b], &[]).await;
    for index in 0..100 {
        assert_eq!(dio.chat(&chat(&format!("{index} {}", "long ".repeat(200)))).await.status, 400);
    }
    assert_eq!(a.stats().requests + b.stats().requests, 100);
    assert!(dio.backends().await.iter().all(|backend| backend["state"] == "up"));
    assert_eq!(dio.admin("/debug/predictions").await.json()["count"], 0);
    assert_eq!(dio.chat(&chat("short")).await.status, 200);
}

#[tokio::test]
async fn a_pooled_connection_that_the_engine_closes_loses_nothing() {
    let [a] = mocks(Config::instant());
    let dio = Dio::start(&[&a], &["--no-retries"]).await;
    let stale = async || dio.metric("dio_retries_total", "stale_connection").await;
    // The engine closes a connection just as a request comes. A round in which the gateway had none
    // in its pool shows nothing.
    until("a pooled connection was closed under a request", async || {
        assert_eq!(dio.chat(&chat("a")).await.status, 200);
        let connections = a.stats().connections;
        a.inject_times(Fault::Reset, 1);
        let status = dio.chat(&chat("a")).await.status;
        assert!(status == 200 || a.stats().connections > connections, "{status}");
        status == 200
    })
    .await;
    until("it is counted", async || stale().await == 1.0).await;
}
