//! Fallback chains, a backend's own name for a model, canaries and paid APIs.

use crate::operator::*;
use crate::support::*;

fn serving(model: &str) -> Mock {
    Mock::start(Config::instant().serving(&[model])).unwrap()
}

fn asking(model: &str) -> Value {
    with(chat("a"), json!({"model": model}))
}

#[tokio::test]
async fn a_model_with_no_backend_falls_back_within_the_clients_models() {
    let mut fleet = [serving("big"), serving("small")];
    let rest = "models: {fallbacks: {big: [missing, small], unlisted: [small]}}\n\
        clients: [{name: a, keys: [a]}, {name: b, keys: [b], models: [big]}]";
    let dio = Dio::with_yaml(&yaml(&fleet, &[0, 1], rest)).await;
    let fallback = async |key, path, body: Value| {
        let reply = dio.send_as(key, path, &body).await;
        (reply.status, reply.header("x-dio-fallback").to_owned())
    };
    assert_eq!(fallback("a", CHAT, asking("big")).await, (200, "".into()));
    assert_eq!(fallback("a", CHAT, asking("unlisted")).await, (200, "small".into()));
    fleet[0].inject_times(Fault::Status(400), 1);
    assert_eq!(fallback("a", CHAT, asking("big")).await, (400, "".into()));

    fleet[0].inject(Fault::AtToken(3, Break::Cut));
    let cut = dio.send_as("a", CHAT, &with(streamed("a", 99), json!({"model": "big"}))).await;
    assert!(cut.body.contains("error") && fleet[1].stats().requests == 1, "{cut:?}");

    fleet[0].kill();
    for path in [CHAT, "/v1/messages", "/api/chat"] {
        assert_eq!(fallback("a", path, asking("big")).await, (200, "small".into()));
        assert_eq!(fleet[1].requests().pop().unwrap().json()["model"], "small");
    }
    assert_eq!(fallback("b", CHAT, asking("big")).await, (503, "".into()));
    assert_eq!(
        fallback("a", "/v1/embeddings", json!({"model": "big", "input": "a"})).await,
        (503, "".into())
    );

    fleet[0].heal();
    fleet[0].restart().unwrap();
    until("it is back", async || fallback("a", CHAT, asking("big")).await == (200, "".into()))
        .await;
}

#[tokio::test]
async fn a_request_that_would_be_shed_falls_back() {
    let fleet = [serving("mock-model"), serving("small")];
    let backends = format!("[{{url: '{}', max_conns: 1}}, '{}']", fleet[0].url(), fleet[1].url());
    for admission in ["queue_size: 0", "slo_ms: 300"] {
        let rest =
            format!("models: {{fallbacks: {{mock-model: small}}}}\nadmission: {{{admission}}}");
        let dio = Dio::with_yaml(&format!("backends: {backends}\n{rest}")).await;
        let held = dio.hold_stream(&fleet[0]).await;
        let reply = dio.chat(&streamed("a", 5)).await;
        assert!(
            reply.answers(&streamed("a", 5)) && reply.header("x-dio-fallback") == "small",
            "{reply:?}"
        );
        fleet[0].heal();
        held.ends_whole().await;
    }
}

#[tokio::test]
async fn engines_that_spell_a_model_differently_form_one_pool() {
    let fleet = [serving("Org/Coder-7B"), serving("coder:7b")];
    let backend =
        |at: usize, own| format!("{{url: '{}', model_names: {{coder: '{own}'}}}}", fleet[at].url());
    let backends =
        format!("backends: [{}, {}]", backend(0, "Org/Coder-7B"), backend(1, "coder:7b"));
    let dio = Dio::with_yaml(&format!("{backends}\nscheduler: {{strategy: round_robin}}")).await;
    let listed = Reply::of(dio.get("/v1/models")).await.json();
    assert_eq!((&listed["first_id"], &listed["last_id"]), (&json!("coder"), &json!("coder")));
    for model in ["coder", "coder", "coder:7b", "Org/Coder-7B"] {
        assert_eq!(dio.chat(&asking(model)).await.status, 200);
    }
    assert_eq!(fleet.each_ref().map(|mock| mock.stats().requests), [2, 2]);
    for _ in 0..8 {
        dio.send("/pooling", &asking("coder")).await;
    }
    for (mock, own) in fleet.iter().zip(["Org/Coder-7B", "coder:7b"]) {
        assert!(mock.requests().iter().all(|seen| seen.json()["model"] == own));
    }
}

#[tokio::test]
async fn a_canary_gets_its_part_of_new_conversations_and_keeps_them() {
    let fleet = mocks::<3>(Config::instant());
    let config = |share| {
        let [a, b, c] = fleet.each_ref().map(Mock::url);
        format!("backends: ['{a}', '{b}', {{id: canary, url: '{c}', traffic_share: {share}}}]")
    };
    let dio = Dio::with_yaml(&config("20%")).await;
    let on_canary = async |turns: usize| {
        let mut found = Vec::new();
        for number in 0..300 {
            let said = |role| json!({"role": role, "content": format!("{number} ").repeat(200)});
            let messages = Vec::from_iter(
                ["user", "assistant"].into_iter().cycle().take(2 * turns - 1).map(said),
            );
            if dio.chat(&json!({"messages": messages})).await.backend() == "canary" {
                found.push(number);
            }
        }
        found
    };
    let first = on_canary(1).await;
    assert!((45..=75).contains(&first.len()), "{}", first.len());
    for (turns, share) in [(2, "20%"), (3, "60%"), (4, "0%")] {
        dio.rewrite(&config(share));
        dio.ok(&["reload"]);
        assert_eq!(on_canary(turns).await, first, "at {share}");
    }
    assert!(on_canary(1).await.is_empty());
}

#[tokio::test]
async fn a_paid_api_is_a_capped_last_resort_for_those_who_are_allowed_it() {
    let (mut own, paid) =
        (serving("big"), Config::instant().serving(&["gpt", "dear"]).with_key("k"));
    let paid = Mock::start(paid).unwrap();
    let config = format!(
        "backends: ['{}', {{url: '{}', api_key: k, paid: true, models: [gpt], requests_per_minute: 2}}]\n\
        models: {{fallbacks: {{big: [gpt]}}}}\nscheduler: {{health_interval_s: 20ms, metrics_interval_s: 20ms}}\n\
        clients: [{{name: rich, keys: [rich], allow_paid: true}}, {{name: poor, keys: [poor]}}]",
        own.url(),
        paid.url()
    );
    let dio = Dio::spawn(Some(&config), &[]);
    until("the engine was probed often", async || own.stats().probes > 50).await;
    assert_eq!(paid.stats().probes, 1, "{:?}", paid.probes());
    for (key, shown) in [("rich", true), ("poor", false)] {
        let list = Reply::of(dio.get("/v1/models").bearer_auth(key)).await.body;
        assert!(list.contains("gpt") == shown && !list.contains("dear"), "{list}");
    }
    assert_eq!(dio.send_as("rich", CHAT, &asking("big")).await.backend(), "b0");
    own.kill();
    let mut statuses = Vec::new();
    for (key, model) in
        [("poor", "big"), ("poor", "gpt"), ("rich", "big"), ("rich", "gpt"), ("rich", "big")]
    {
        statuses.push(dio.send_as(key, CHAT, &asking(model)).await.status);
    }
    assert_eq!((statuses, paid.stats().requests), (vec![503, 403, 200, 200, 503], 2));
}

#[tokio::test]
async fn a_fallback_with_too_little_context_is_skipped() {
    let limited = |model, context| {
        Mock::start(Config { context: Some(context), ..Config::instant().serving(&[model]) })
            .unwrap()
    };
    let mut fleet =
        [serving("big"), limited("tiny", 100), limited("tiny", 100), limited("roomy", 2000)];
    let rest = "models: {fallbacks: {big: [tiny, roomy]}}";
    let dio = Dio::with_yaml(&yaml(&fleet, &[0, 1, 2, 3], rest)).await;
    fleet[0].kill();
    for (words, status, model) in [(1, 200, "tiny"), (500, 200, "roomy"), (9000, 503, "")] {
        for stream in [false, true] {
            let request =
                with(chat(&"word ".repeat(words)), json!({"model": "big", "stream": stream}));
            let reply = dio.chat(&request).await;
            assert_eq!(
                (reply.status, reply.header("x-dio-fallback")),
                (status, model),
                "{reply:?}"
            );
        }
    }
    // With a tokenizer that finds more tokens than the gateway expects.
    fleet[1].stub(CHAT, 400, "application/json", r#"{"error":{"message":"over the context"}}"#);
    fleet[2].stub(CHAT, 400, "application/json", r#"{"error":{"message":"over the context"}}"#);
    assert_eq!(dio.chat(&asking("big")).await.header("x-dio-fallback"), "roomy");
}

#[tokio::test]
async fn no_other_model_answers_once_the_header_is_out() {
    let mut fleet = [serving("big"), serving("small")];
    let rest = "models: {fallbacks: {big: [small]}}\nserver: {stream_keep_alive: 100ms}";
    let dio = Dio::with_yaml(&yaml(&fleet, &[0, 1], rest)).await;
    fleet[0].inject(Fault::Hang);
    let request = with(streamed("a", 5), json!({"model": "big"}));
    let with_header = dio.post(CHAT).json(&request).send().await.unwrap();
    fleet[0].kill();
    let reply = Reply::read(with_header).await;
    assert!(reply.body.contains("error") && fleet[1].stats().requests == 0, "{reply:?}");
    let again = dio.chat(&request).await;
    assert!(again.answers(&request) && again.header("x-dio-fallback") == "small", "{again:?}");
}
