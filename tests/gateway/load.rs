//! Load is counted exactly, spread, queued and shed.

use std::collections::HashSet;

use tokio::task::JoinSet;

use crate::support::*;

fn burst(dio: &Dio, path: &str, requests: impl IntoIterator<Item = Value>) -> JoinSet<Reply> {
    requests.into_iter().map(|request| Reply::of(dio.post(path).json(&request))).collect()
}

async fn until_running(fleet: &[&Mock], total: u64) {
    until("all have arrived", async || {
        fleet.iter().map(|mock| mock.stats().running).sum::<u64>() == total
    })
    .await;
}

async fn until_queued(dio: &Dio, depth: f64) {
    until("the queue has its depth", async || dio.metric("dio_queue_depth", "").await == depth)
        .await;
}

#[tokio::test]
async fn load_counts_from_dispatch_and_survives_probes_and_a_reload() {
    let [a, b] = mocks(Config::instant());
    for path in [CHAT, "/unknown/path"] {
        // A new one, since clients that hang up can put a backend in doubt.
        let dio = Dio::with_yaml(&format!(
            "backends: [{}, {}]\nscheduler: {{health_interval_s: 20ms}}",
            a.url(),
            b.url()
        ))
        .await;
        [&a, &b].iter().for_each(|mock| mock.inject(Fault::DelayHeaders(3_600_000)));
        let held =
            burst(&dio, path, (0..32).map(|index| streamed(&format!("{index} a question"), 5)));
        until_running(&[&a, &b], 32).await;
        let probes = a.stats().probes;
        until("probes have run", async || a.stats().probes > probes + 10).await;
        assert!(dio.command(&["reload"]).status.success());
        let counts = dio.in_flight().await;
        assert_eq!(counts, [a.stats().running, b.stats().running]);
        assert!(counts.iter().all(|count| (12..=20).contains(count)), "{path}: {counts:?}");
        drop(held);
        dio.until_idle().await;
        until_running(&[&a, &b], 0).await;
    }
}

#[tokio::test]
async fn ties_split_evenly() {
    let fleet: [Mock; 3] = mocks(Config::instant());
    let dio = Dio::start(&fleet.each_ref(), &["--strategy", "least_loaded"]).await;
    for _ in 0..300 {
        dio.chat(&chat("a")).await;
    }
    assert!(fleet.iter().all(|mock| mock.stats().requests > 50));
}

#[tokio::test]
async fn max_conns_is_never_overshot_and_the_rest_wait() {
    let [a, b] = mocks(Config::paced(1.0));
    let yaml = |mocks: &[&Mock]| {
        mocks.iter().fold("backends:\n".to_owned(), |yaml, mock| {
            format!("{yaml}- {{url: '{}', max_conns: 4}}\n", mock.url())
        })
    };
    let dio = Dio::with_yaml(&yaml(&[&a])).await;
    a.inject(Fault::Hang);
    let clients = burst(&dio, CHAT, (0..100).map(|_| streamed("a", 5)));
    until_queued(&dio, 96.0).await;

    let leaver = burst(&dio, CHAT, [chat("leaves")]);
    until_queued(&dio, 97.0).await;
    drop(leaver);
    until_queued(&dio, 96.0).await;

    std::fs::write(dio.path("dio.yaml"), yaml(&[&a, &b])).unwrap();
    assert!(dio.command(&["reload"]).status.success());
    until_queued(&dio, 0.0).await;
    a.heal();
    assert!(clients.join_all().await.iter().all(|reply| reply.answers(&streamed("a", 5))));
    assert_eq!(
        [&a, &b].map(|mock| (mock.stats().requests, mock.stats().peak_running)),
        [(4, 4), (96, 4)]
    );
}

#[tokio::test]
async fn a_full_queue_and_a_spent_budget_are_refused_in_the_callers_envelope() {
    let [a] = mocks(Config::instant());
    let dio =
        Dio::with_args(&["-b", &format!("{};max_conns=1", a.url()), "--queue-size", "1"]).await;
    a.inject(Fault::Hang);
    let mut held = burst(&dio, CHAT, [streamed("a", 5)]);
    until_running(&[&a], 1).await;
    let hurried =
        Reply::of(dio.post(CHAT).header("x-dio-budget-ms", "50").json(&streamed("a", 5))).await;
    assert_eq!((hurried.status, hurried.header("x-dio-budget-ms")), (503, "50"));
    assert_eq!(hurried.json()["error"]["type"], "dio_admission_rejected");

    held.spawn(Reply::of(dio.post(CHAT).json(&chat("waits"))));
    until_queued(&dio, 1.0).await;
    for (path, place) in
        [(CHAT, "/error/message"), ("/v1/messages", "/error/message"), ("/api/chat", "/error")]
    {
        let reply = dio.send(path, &streamed("a", 5)).await;
        assert!(
            reply.json().pointer(place).unwrap().as_str().unwrap().contains("queue is full"),
            "{reply:?}"
        );
        assert_eq!(reply.json()["type"] == "error", path == "/v1/messages");
        assert!(reply.status == 503 && reply.header("retry-after").parse::<u32>().unwrap() >= 1);
        assert!(
            reply.header("x-dio-over-budget") == "1"
                && !reply.header("x-dio-predicted-ms").is_empty()
        );
    }
    a.heal();
    assert!(held.join_all().await.iter().all(|reply| reply.status == 200));
}

#[tokio::test]
async fn nothing_is_shed_until_a_budget_is_set_and_each_model_has_its_own() {
    let [a] = mocks(Config::instant().serving(&["strict", "lenient"]));
    let long = |model: &str| with(streamed(&"word ".repeat(60_000), 1), json!({"model": model}));
    let unset = Dio::start(&[&a], &[]).await;
    let reply = unset.chat(&long("strict")).await;
    assert_eq!((reply.status, reply.header("x-dio-over-budget")), (200, "1"));

    let dio = Dio::start(
        &[&a],
        &["--admission-mode", "absolute", "--slo-ms", "1h", "--model-slo-ms", "strict=100"],
    )
    .await;
    assert_eq!(
        (dio.chat(&long("strict")).await.status, dio.chat(&long("lenient")).await.status),
        (503, 200)
    );
    let reply =
        Reply::of(dio.post(CHAT).header("x-dio-budget-ms", "none").json(&long("strict"))).await;
    assert_eq!((reply.status, reply.header("x-dio-budget-ms")), (200, "none"));
}

#[tokio::test]
async fn conversations_keep_their_backends_whatever_heads_the_system_prompt() {
    let fleet: [Mock; 4] = mocks(Config::new(dio_mock::Spec::GPU));
    let dio = Dio::start(&fleet.each_ref(), &[]).await;
    let mut conversations = [(); 2]
        .map(|()| (vec![json!({"role": "user", "content": "The same opener"})], HashSet::new()));
    for turn in 0..10 {
        for (index, (messages, backends)) in conversations.iter_mut().enumerate() {
            messages.push(json!({"role": "assistant", "content": "Go on"}));
            messages.push(json!({"role": "user", "content": format!("{index} {turn} ").repeat(if turn == 0 { 20_000 } else { 100 })}));
            let system = format!("x-anthropic-billing-header: cch={turn}{index};\nBe brief.");
            let request = json!({"model": "mock-model", "system": system, "messages": messages, "max_tokens": 2, "stream": true});
            backends.insert(dio.send("/v1/messages", &request).await.backend().to_owned());
        }
    }
    assert!(
        conversations.iter().all(|(_, backends)| backends.len() == 1 && !backends.contains(""))
    );
}

#[tokio::test]
async fn a_stored_response_is_followed_to_its_backend() {
    let fleet: [Mock; 3] = mocks(Config::instant());
    let dio = Dio::start(&fleet.each_ref(), &["--strategy", "round_robin"]).await;
    for stream in [false, true] {
        let first = dio.send("/v1/responses", &json!({"input": "a", "stream": stream})).await;
        let event = first.events().remove(0);
        let id = event.get("response").unwrap_or(&event)["id"].as_str().unwrap();
        for _ in 0..2 {
            assert_eq!(
                dio.send("/v1/responses", &json!({"input": "b", "previous_response_id": id}))
                    .await
                    .backend(),
                first.backend()
            );
            assert_eq!(
                Reply::of(dio.get(&format!("/v1/responses/{id}"))).await.backend(),
                first.backend()
            );
        }
    }
}
