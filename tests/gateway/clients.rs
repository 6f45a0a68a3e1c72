//! Named clients: their keys, rights, priorities, shares and limits.

use tokio::task::JoinSet;

use crate::operator::*;
use crate::support::*;

/// Each client's key is its name.
pub fn clients(entries: &[(&str, &str)]) -> String {
    let entry =
        |(name, rest): &(&str, &str)| format!("  - {{name: {name}, keys: [{name}], {rest}}}\n");
    format!("clients:\n{}", String::from_iter(entries.iter().map(entry)))
}

/// A gateway whose one engine takes one request at a time, and has one now.
struct Busy {
    dio: Dio,
    mock: Mock,
    first: reqwest::Response,
    waiting: JoinSet<Reply>,
}

impl Busy {
    async fn start(rest: &str) -> Self {
        let [mock] = mocks(Config::paced(5.0).serving(&["mock-model", "second"]));
        let backends = format!("backends: [{{url: '{}', max_conns: 1}}]", mock.url());
        let dio =
            Dio::with_yaml(&format!("{backends}\nsecurity: {{client_keys: [old]}}\n{rest}")).await;
        mock.inject(Fault::AtToken(3, Break::Stall));
        let first =
            dio.post(CHAT).bearer_auth("old").json(&streamed("first", 9)).send().await.unwrap();
        Self { dio, mock, first, waiting: JoinSet::new() }
    }

    /// The prompt is the key, so the engine's record shows the order.
    async fn queue(&mut self, key: &str, model: &str, headers: &[(&str, &str)]) {
        let mut request = self
            .dio
            .post(CHAT)
            .bearer_auth(key)
            .json(&with(chat(key), json!({"model": model, "mock_tokens": 8})));
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        self.waiting.spawn(Reply::of(request));
        self.dio.until_queued(self.waiting.len()).await;
    }

    async fn order(self) -> Vec<String> {
        self.mock.heal();
        assert_eq!(Reply::read(self.first).await.status, 200);
        assert!(self.waiting.join_all().await.iter().all(|reply| reply.status == 200));
        let seen = self.mock.requests().into_iter().skip(1);
        seen.map(|seen| seen.json()["messages"][0]["content"].as_str().unwrap().into()).collect()
    }
}

#[tokio::test]
async fn a_reload_adds_and_revokes_a_key_and_a_bad_entry_changes_nothing() {
    let fleet = mocks::<1>(Config::instant());
    let config =
        |clients: &str| yaml(&fleet, &[0], &format!("security: {{client_keys: [old]}}\n{clients}"));
    let dio = Dio::with_yaml(&config("")).await;
    let made = crate::support::dio().args(["key", "=desk: #1"]).output().unwrap();
    let (key, entry) =
        (String::from_utf8(made.stdout).unwrap(), String::from_utf8(made.stderr).unwrap());
    let status = async |key: &str| dio.send_as(key.trim(), CHAT, &chat("a")).await.status;
    assert!(!entry.contains(key.trim()) && status(&key).await == 401);

    dio.rewrite(&config(&entry));
    dio.ok(&["reload"]);
    let hash = entry.split('"').nth_back(1).unwrap();
    assert_eq!([status(&key).await, status("old").await, status(hash).await], [200, 200, 401]);
    assert!(fleet[0].requests().iter().all(|seen| seen.header("authorization").is_none()));
    until("it is logged", async || dio.log().contains(r#"client_name="=desk: #1""#)).await;

    dio.rewrite(&config(
        "clients:\n  - name: a\n    priority: urgent\n  - name: b\n    keys: ['sha256:12']",
    ));
    let complaint = dio.fails(&["reload"]);
    assert!(
        complaint.contains("dio.yaml:5: priority") && complaint.contains("dio.yaml:7: keys"),
        "{complaint}"
    );
    assert_eq!(status(&key).await, 200);

    dio.rewrite(&config(""));
    dio.ok(&["reload"]);
    assert_eq!(status(&key).await, 401);
}

#[tokio::test]
async fn only_a_trusted_proxy_names_the_client_and_its_address() {
    let fleet = mocks::<1>(Config::instant());
    for (trusted, status, address) in
        [("127.0.0.1", 200, "10.1.2.3"), ("10.0.0.0/8", 401, "127.0.0.1")]
    {
        let security = format!("security: {{client_header: x-team, trusted_proxies: [{trusted}]}}");
        let dio =
            Dio::with_yaml(&yaml(&fleet, &[0], &format!("{security}\nclients: [{{name: desk}}]")))
                .await;
        let ask = |name| {
            dio.post(CHAT)
                .header("x-team", name)
                .header("x-forwarded-for", "10.1.2.3")
                .json(&chat("a"))
        };
        assert_eq!(Reply::of(ask("desk")).await.status, status);
        assert_eq!(Reply::of(ask("nobody")).await.status, if status == 200 { 403 } else { 401 });
        until("it is logged", async || dio.log().contains(&format!("client={address} "))).await;
    }
    assert_eq!(fleet[0].requests()[0].header("x-forwarded-for"), Some("10.1.2.3, 127.0.0.1"));
}

#[tokio::test]
async fn a_client_sees_and_uses_only_its_models() {
    let fleet = [["open"], ["secret"]]
        .map(|models| Mock::start(Config::instant().serving(&models)).unwrap());
    let rest = format!(
        "models: {{aliases: {{hidden: secret}}}}\n{}",
        clients(&[("few", "models: [open]")])
    );
    let dio = Dio::with_yaml(&yaml(&fleet, &[0, 1], &rest)).await;
    for path in ["/v1/models", "/api/tags", "/api/ps", "/v1/models/open"] {
        let reply = Reply::of(dio.get(path).bearer_auth("few")).await;
        assert!(
            reply.body.contains("open")
                && !reply.body.contains("secret")
                && !reply.body.contains("hidden")
        );
    }
    for model in ["secret", "hidden", "unknown"] {
        for path in [CHAT, "/v1/embeddings", "/api/chat", "/tokenize"] {
            let reply = dio.send_as("few", path, &with(chat("a"), json!({"model": model}))).await;
            assert_eq!(reply.status, 403, "{path} {reply:?}");
        }
    }
    for _ in 0..8 {
        assert_eq!(Reply::of(dio.get("/version").bearer_auth("few")).await.backend(), "b0");
    }
    assert_eq!(
        dio.send_as("few", CHAT, &with(chat("a"), json!({"model": "open"}))).await.status,
        200
    );
    assert_eq!(fleet[1].stats().requests, 0);
}

#[tokio::test]
async fn a_stored_response_is_its_clients_alone_after_an_upgrade_too() {
    let fleet = mocks::<2>(Config::instant());
    let rest = format!("security: {{client_keys: [old]}}\n{}", clients(&[("a", ""), ("b", "")]));
    let mut dio = Dio::with_yaml(&yaml(&fleet, &[0, 1], &rest)).await;
    dio.client = client().pool_max_idle_per_host(0).build().unwrap();
    let _successors = dio.successors();
    let made = dio.send_as("a", "/v1/responses", &json!({"input": "x"})).await;
    let id = made.json()["id"].as_str().unwrap().to_owned();
    for round in 0..2 {
        for (key, backend) in [("a", made.backend()), ("b", ""), ("old", "")] {
            let follow_up = json!({"input": "y", "previous_response_id": id});
            let replies = [
                dio.send_as(key, "/v1/responses", &follow_up).await,
                dio.send_as(
                    key,
                    "/v1/responses/input_tokens?id=1&id=2&id=3&id=4&id=5&id=6&id=7&id=8",
                    &follow_up,
                )
                .await,
                Reply::of(dio.get(&format!("/v1/responses/{id}")).bearer_auth(key)).await,
                Reply::of(dio.post(&format!("/v1//responses/{id}/cancel")).bearer_auth(key)).await,
            ];
            assert!(
                replies.iter().all(|reply| reply.backend() == backend),
                "{round} {key}: {replies:?}"
            );
        }
        dio.ok(&["upgrade"]);
    }
    let attaching = json!({"input": [{"role": "user", "content": [{"file_id": id}]}]});
    for (key, status) in [("a", 200), ("b", 404)] {
        assert_eq!(dio.send_as(key, "/v1/responses", &attaching).await.status, status);
    }
    let forgotten = Reply::of(dio.get("/v1/responses/resp_unknown").bearer_auth("b")).await;
    assert_eq!((forgotten.status, forgotten.backend()), (404, ""));
}

#[tokio::test]
async fn a_client_cannot_steer_the_engine_or_loosen_its_budget() {
    let fleet = mocks::<1>(Config::instant());
    let entries = [("plain", "slo_ms: 9000"), ("trusted", "allow_engine_control: true")];
    let rest = format!(
        "server: {{backend_routes: true}}\nadmission: {{slo_ms: 7000}}\nsecurity: {{share_caches: true}}\n{}",
        clients(&entries)
    );
    let dio = Dio::with_yaml(&yaml(&fleet, &[0], &rest)).await;
    let body = with(chat("a"), json!({"priority": -5, "kv_transfer_params": {"a": 1}}));
    for (key, passes) in [("plain", false), ("trusted", true)] {
        for path in [CHAT, "/v1/rerank", "/pooling"] {
            Reply::of(dio.post(path).bearer_auth(key).header("x-vllm-priority", "-5").json(&body))
                .await;
            let seen = fleet[0].requests().pop().unwrap();
            assert_eq!(
                (&*seen.path, seen.json()),
                (path, if passes { body.clone() } else { chat("a") })
            );
            assert_eq!(seen.header("x-vllm-priority").is_some(), passes);
        }
        assert_eq!(
            dio.send_as(key, "/backends/b0/v1/chat/completions", &body).await.status == 200,
            passes
        );
    }
    for (key, asked, budget) in [
        ("plain", "none", "9000"),
        ("plain", "8000", "8000"),
        ("trusted", "8000", "7000"),
        ("trusted", "6000", "6000"),
    ] {
        let request =
            dio.post(CHAT).bearer_auth(key).header("x-dio-budget-ms", asked).json(&chat("a"));
        assert_eq!(Reply::of(request).await.header("x-dio-budget-ms"), budget);
    }
}

#[tokio::test]
async fn interactive_work_goes_first_on_any_model_and_no_header_raises_a_priority() {
    let mut busy =
        Busy::start(&clients(&[("night", "priority: batch"), ("desk", ""), ("modest", "")])).await;
    busy.queue("night", "mock-model", &[("x-dio-priority", "interactive")]).await;
    busy.queue("modest", "second", &[("x-dio-priority", "batch")]).await;
    busy.queue("desk", "second", &[]).await;
    busy.queue("old", "mock-model", &[]).await;
    assert_eq!(busy.order().await, ["desk", "old", "night", "modest"]);
}

#[tokio::test]
async fn batch_work_is_not_starved_and_takes_no_room_from_the_rest() {
    let entries = [("night", "priority: batch"), ("desk", "")];
    let mut busy =
        Busy::start(&format!("admission: {{queue_size: 30}}\n{}", clients(&entries))).await;
    for key in ["night", "desk"] {
        for _ in 0..27 {
            busy.queue(key, "mock-model", &[]).await;
        }
        assert_eq!(busy.dio.send_as(key, CHAT, &chat("a")).await.status, 503);
    }
    assert_eq!(busy.order().await.iter().position(|key| key == "night"), Some(19));
}

#[tokio::test]
async fn batch_bodies_leave_half_of_the_memory() {
    let entries = [("night", "priority: batch"), ("desk", "")];
    let server = "server: {buffered_bytes_cap: 1m, client_timeout: 1s}";
    let busy = Busy::start(&format!("{server}\n{}", clients(&entries))).await;
    let ask = |key| {
        tokio::spawn(Reply::of(
            busy.dio.post(CHAT).bearer_auth(key).json(&chat(&"a".repeat(300_000))),
        ))
    };
    let _waits = ask("night");
    busy.dio.until_queued(1).await;
    assert_eq!(ask("night").await.unwrap().status, 503);
    let _waits_too = ask("desk");
    busy.dio.until_queued(2).await;
}

#[tokio::test]
async fn waiting_clients_are_served_by_their_shares_across_models() {
    let mut busy = Busy::start(&clients(&[("large", "share: 3"), ("small", "")])).await;
    for (key, model, count) in [("small", "second", 40), ("large", "mock-model", 20)] {
        for _ in 0..count {
            busy.queue(key, model, &[]).await;
        }
    }
    let order = busy.order().await;
    let large = order[..24].iter().filter(|key| *key == "large").count();
    assert!((17..=19).contains(&large), "{order:?}");
}

#[tokio::test]
async fn a_limit_gives_429_in_the_terms_of_each_api_and_outlasts_an_upgrade() {
    let fleet = mocks::<1>(Config::instant());
    let entries = [("few", "requests_per_minute: 2"), ("small", "tokens_per_minute: 1000")];
    let dio = Dio::with_yaml(&yaml(&fleet, &[0], &clients(&entries))).await;
    let _successors = dio.successors();
    let first = dio.send_as("few", CHAT, &chat("a")).await;
    let headers = ["limit", "remaining", "reset"]
        .map(|it| first.header(&format!("x-ratelimit-{it}-requests")));
    assert_eq!((first.status, headers), (200, ["2", "1", "60s"]));
    assert_eq!(
        dio.send_as("few", CHAT, &streamed("a", 3)).await.header("x-ratelimit-remaining-requests"),
        "0"
    );
    dio.ok(&["upgrade"]);
    let refused = dio.send_as("few", "/v1/messages", &chat("a")).await;
    assert_eq!(
        (refused.status, &refused.json()["error"]["type"]),
        (429, &json!("rate_limit_error"))
    );
    assert_eq!(refused.header("anthropic-ratelimit-requests-remaining"), "0");
    assert!(refused.header("anthropic-ratelimit-requests-reset").ends_with('Z'));
    assert!((1..=60).contains(&refused.header("retry-after").parse().unwrap()));

    let long = with(chat("a"), json!({"mock_tokens": 990}));
    assert_eq!(dio.send_as("small", CHAT, &long).await.status, 200);
    until("it is settled", async || dio.metric("dio_client_tokens_total", "small").await > 0.0)
        .await;
    let refused = dio.send_as("small", CHAT, &chat("a")).await;
    assert_eq!((refused.status, refused.header("x-should-retry")), (429, ""));
    let hopeless = dio.send_as("small", CHAT, &chat(&"a ".repeat(9000))).await;
    assert_eq!((hopeless.status, hopeless.header("x-should-retry")), (429, "false"));
    assert_eq!(fleet[0].stats().requests, 3);
}

#[tokio::test]
async fn a_place_is_free_again_by_the_time_that_a_reply_has_ended() {
    let fleet = mocks::<1>(Config::instant());
    let dio = Dio::with_yaml(&yaml(&fleet, &[0], &clients(&[("one", "max_concurrent: 1")]))).await;
    for number in 0..200 {
        let request = with(chat("a"), json!({"stream": number % 2 == 0}));
        let fresh = client().build().unwrap().post(format!("{}{CHAT}", dio.url));
        assert!(Reply::of(fresh.bearer_auth("one").json(&request)).await.answers(&request));
    }
    fleet[0].inject(Fault::AtToken(3, Break::Stall));
    let open = dio.post(CHAT).bearer_auth("one").json(&streamed("a", 9)).send().await.unwrap();
    assert_eq!(dio.send_as("one", CHAT, &chat("a")).await.status, 429);
    drop(open);
    fleet[0].heal();
    until("the hang-up frees it", async || {
        dio.send_as("one", CHAT, &chat("a")).await.status == 200
    })
    .await;
}
