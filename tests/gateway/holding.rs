//! Conversations that outgrow an engine's KV memory take turns in it.

use dio_mock::Spec;

use crate::support::*;

const PROMPT_BYTES: usize = 12_000;

/// A gateway whose one engine thrashes: its memory holds too few of three conversations, and a further
/// request keeps it busy, so that rebuilding does not get all of its time.
struct Thrashing {
    dio: Dio,
    mock: Mock,
    _busy: reqwest::Response,
    turns: usize,
}

impl Thrashing {
    async fn start() -> Self {
        let spec = Spec { prefill_ms: 0.2, kv_tokens: 5500, ..Spec::paced(40.0) };
        let [mock] = mocks(Config::new(spec));
        let yaml =
            format!("backends:\n  - url: {}\nserver:\n  stream_keep_alive: 200ms\n", mock.url());
        let dio = Dio::with_yaml(&yaml).await;
        until("the memory is known", async || dio.backends().await[0]["residents"].is_object())
            .await;
        let busy = dio.post(CHAT).json(&streamed("hello", 1500)).send().await.unwrap();
        Self { dio, mock, _busy: busy, turns: 0 }
    }

    fn request(agent: usize, turn: usize) -> Value {
        let opening = format!("{agent} ").repeat(PROMPT_BYTES / 2);
        let mut messages = vec![json!({"role": "user", "content": opening})];
        for _ in 0..turn {
            messages
                .push(json!({"role": "assistant", "content": "I have read the file. ".repeat(4)}));
            messages
                .push(json!({"role": "user", "content": "Go on with the next one. ".repeat(4)}));
        }
        with(streamed("", 2), json!({"messages": messages}))
    }

    /// Three agents take turns until one is held. The first goes twice, to show a cache hit.
    async fn until_one_is_held(&mut self) -> (Value, tokio::task::JoinHandle<Reply>) {
        if self.turns == 0 {
            assert_eq!(self.dio.chat(&Self::request(0, 0)).await.status, 200);
        }
        loop {
            assert!(self.turns < 40, "nobody was held for long enough");
            let request = Self::request(self.turns % 3, 1 + self.turns / 3);
            self.turns += 1;
            let reply = tokio::spawn(Reply::of(self.dio.post(CHAT).json(&request)));
            until("it is held or served", async || reply.is_finished() || self.held().await > 0)
                .await;
            if !reply.is_finished() {
                return (request, reply);
            }
        }
    }

    async fn held(&self) -> u64 {
        self.dio.admin("/debug/status").await.json()["holding"]["count"].as_u64().unwrap()
    }
}

#[tokio::test]
async fn a_held_request_is_shown_kept_alive_and_then_served() {
    let mut fleet = Thrashing::start().await;
    // A hold may end at any moment, so only one that outlasts the looks at it is judged.
    let (request, reply, status, shortfall, residents) = loop {
        let (request, reply) = fleet.until_one_is_held().await;
        let status = fleet.dio.admin("/debug/status").await.json();
        let shortfall = fleet.dio.metric("dio_kv_shortfall_tokens", "").await;
        let residents = fleet.dio.metric("dio_residents", "").await;
        if fleet.held().await > 0 {
            break (request, reply, status, shortfall, residents);
        }
        assert!(reply.await.unwrap().answers(&request));
    };
    assert_eq!(status["holding"]["longest"][0]["reason"], "memory_full", "{status}");
    assert!(shortfall > 2000.0 && residents >= 1.0, "{shortfall}, {residents}");
    let reply = reply.await.unwrap();
    assert!(reply.answers(&request) && reply.body.starts_with(':'), "{reply:?}");
    assert_eq!(fleet.held().await, 0);
}

#[tokio::test]
async fn a_dead_engine_shows_no_residents() {
    let Thrashing { dio, mut mock, .. } = Thrashing::start().await;
    assert_eq!(dio.chat(&Thrashing::request(0, 0)).await.status, 200);
    assert!(dio.backends().await[0]["residents"].is_object());
    mock.kill();
    until("they are gone", async || dio.backends().await[0]["residents"].is_null()).await;
}

#[tokio::test]
async fn a_client_that_leaves_frees_its_place_and_reaches_no_engine() {
    let mut fleet = Thrashing::start().await;
    // A hold may end just before its client leaves, but not every time.
    for _ in 0..3 {
        let (_, reply) = fleet.until_one_is_held().await;
        reply.abort();
        until("nobody is held", async || fleet.held().await == 0).await;
        until("it has ended", async || fleet.dio.in_flight().await == [1]).await;
        // The busy one and the first turn came before.
        let unsent = fleet.turns + 2 - fleet.mock.requests().len();
        if unsent == 1 {
            return;
        }
    }
    panic!("each request reached the engine after its client had left");
}

#[tokio::test]
async fn a_held_request_is_served_when_a_reload_turns_holding_off() {
    for setting in ["hold: false", "strategy: least_loaded", "engine_metrics: false"] {
        let mut fleet = Thrashing::start().await;
        let (request, reply) = fleet.until_one_is_held().await;
        let yaml = format!("backends:\n  - url: {}\nscheduler:\n  {setting}\n", fleet.mock.url());
        std::fs::write(fleet.dio.path("dio.yaml"), yaml).unwrap();
        assert!(fleet.dio.command(&["reload"]).status.success());
        until(setting, async || reply.is_finished()).await;
        assert!(reply.await.unwrap().answers(&request));
    }
}
