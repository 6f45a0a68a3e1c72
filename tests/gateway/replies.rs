//! A client gets the reply that it asked for, or an error.

use std::io::Write;

use bytes::Bytes;
use futures_util::future::join_all;
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::operator::yaml;
use crate::support::*;

#[tokio::test]
async fn an_option_goes_to_an_engine_that_has_it_or_is_refused_by_name() {
    let mut fleet = mocks::<2>(Config::instant());
    let [plain, able] = fleet.each_ref().map(Mock::url);
    let backends = format!("backends: [{{url: '{plain}', api_style: tgi_generate}}, '{able}']");
    let dio = Dio::with_yaml(&format!("{backends}\nscheduler: {{strategy: round_robin}}")).await;
    let ask =
        async |options| dio.send("/api/chat", &with(chat("a"), json!({"options": options}))).await;
    for _ in 0..4 {
        assert_eq!(ask(json!({"min_p": 0.2})).await.backend(), "b1");
        assert_eq!(fleet[1].requests().pop().unwrap().json()["min_p"], 0.2);
        assert_eq!(
            dio.chat(&with(chat("a"), json!({"presence_penalty": 1}))).await.backend(),
            "b1"
        );
    }
    let refused = ask(json!({"mirostat": 2})).await;
    assert!(refused.status == 400 && refused.body.contains("`mirostat`"), "{refused:?}");
    fleet[1].kill();
    assert_eq!(ask(json!({"min_p": 0.2})).await.status, 503);
    assert_eq!(fleet[0].stats().requests, 0);
}

#[tokio::test]
async fn an_engine_that_answers_with_nothing_is_unseen_beside_a_healthy_one() {
    let fleet = mocks::<2>(Config::instant());
    let dio = Dio::with_yaml(&yaml(&fleet, &[0, 1], "scheduler: {strategy: round_robin}")).await;
    fleet[0].stub(CHAT, 200, "application/json", "{}");
    for request in (0..10).map(|index| chat(&index.to_string())) {
        assert!(dio.chat(&request).await.answers(&request));
    }
    assert!(dio.metric("dio_retries_total", "b0").await > 0.0);
    fleet[1].stub(CHAT, 200, "application/json", "{}");
    assert_eq!(dio.chat(&chat("a")).await.status, 502);
}

#[tokio::test]
async fn a_response_that_is_stored_by_default_is_not_finished_under_a_dead_id() {
    let fleet = mocks::<2>(Config::instant());
    let dio = Dio::with_yaml(&yaml(&fleet, &[0, 1], "")).await;
    fleet.iter().for_each(|mock| mock.inject(Fault::AtToken(3, Break::Cut)));
    let request = json!({"input": "Reply in 30 words.", "stream": true});
    let last = dio.send("/v1/responses", &request).await.events().pop().unwrap();
    assert_eq!(last["type"], "response.failed");
    assert_eq!(fleet.iter().map(|mock| mock.stats().requests).sum::<u64>(), 1);
}

fn status_kb(dio: &Dio, field: &str) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", dio.child.id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim().strip_suffix(" kB").unwrap().parse().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn many_large_bodies_and_their_copies_stay_within_the_memory_budget() {
    const BUDGET: usize = 128 << 20;
    let [engine] = mocks(Config::instant());
    engine.stub(
        CHAT,
        200,
        "application/json",
        r#"{"choices":[{"message":{"content":"a"},"finish_reason":"stop"}]}"#,
    );
    let flags = [
        "--threads",
        "2",
        "--buffered-bytes-cap",
        &BUDGET.to_string(),
        "--model-aliases",
        "m=mock-model",
    ];
    let dio = Dio::start(&[&engine], &flags).await;
    // A field that is no prompt takes little time to read. A translation would leave it out.
    let padding = "x".repeat(BUDGET / 17);
    let body = Bytes::from(with(chat("a"), json!({"model": "m", "pad": padding})).to_string());
    let for_ollama = Bytes::from(with(chat(&padding), json!({"stream": false})).to_string());
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
    gzip.write_all(&body).unwrap();
    let gzipped = Bytes::from(gzip.finish().unwrap());
    // Past this limit the gateway would abort.
    let most = Some(4 * BUDGET as u64);
    let limit = Rlimit { current: most, maximum: most };
    prlimit(Some(Pid::from_child(&dio.child)), Resource::Data, limit).unwrap();
    let before = status_kb(&dio, "VmHWM:");
    let upload = |index| match index % 10 {
        0..3 => dio.post(CHAT).body(body.clone()),
        3..6 => dio.post(CHAT).header("transfer-encoding", "chunked").body(body.clone()),
        6..9 => dio.post(CHAT).header("content-encoding", "gzip").body(gzipped.clone()),
        _ => dio.post("/api/chat").body(for_ollama.clone()),
    };
    // On a busy machine, an upload may wait longer for its turn than the gateway lets it.
    let is_served = async |index| upload(index).send().await.is_ok_and(|it| it.status() == 200);
    let served =
        join_all((0..40).map(async |index| is_served(index).await || is_served(index).await));
    assert_eq!(served.await, [true; 40]);
    // The margin is for connections, small freed blocks, and the program's own pages.
    let grown = (status_kb(&dio, "VmHWM:") - before) << 10;
    assert!(grown < BUDGET + (64 << 20), "{} MiB", grown >> 20);
}
