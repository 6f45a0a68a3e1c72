//! Aliases, and paid APIs' base paths.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::support::*;

fn serving(models: &[&str]) -> Mock {
    Mock::start(Config::instant().serving(models)).unwrap()
}

fn asking(model: &str) -> Value {
    with(chat("a"), json!({"model": model}))
}

fn last_body(engine: &Mock) -> Value {
    engine.requests().pop().unwrap().json()
}

async fn in_front_of(engine: &Mock, rest: &str) -> Dio {
    Dio::with_yaml(&format!("backends: ['{}']\n{rest}", engine.url())).await
}

#[tokio::test]
async fn a_pattern_takes_only_the_names_that_nothing_else_claims() {
    let engine = serving(&["big", "small", "org/claude-real", "usual"]);
    let models = "models: {default: usual, fallbacks: {away: [usual]}, \
        aliases: {'*': small, claude-*: big, claude-*haiku*: small, claude-one: usual}}";
    let dio = in_front_of(&engine, models).await;
    for (name, model) in [
        ("claude-opus-9", "big"),
        ("claude-3-haiku-x", "small"),
        ("claude-one", "usual"),
        ("claude-one:latest", "usual"),
        ("claude-real", "org/claude-real"),
        ("big:latest", "big"),
        ("default", "usual"),
        ("away", "usual"),
        ("made-up", "small"),
    ] {
        assert_eq!(dio.chat(&asking(name)).await.status, 200, "{name}");
        assert_eq!(last_body(&engine)["model"], model, "{name}");
    }
    dio.send("/custom", &json!({"model": "claude-x"})).await;
    assert_eq!(last_body(&engine)["model"], "big");
    let deleting = dio.client.delete(format!("{}/v1/models/claude-x", dio.url));
    Reply::of(deleting).await;
    let seen = [engine.requests(), engine.probes()].concat();
    assert!(seen.iter().all(|it| it.path != "/v1/models/big"));

    for list in ["/v1/models", "/api/tags"] {
        let list = Reply::of(dio.get(list)).await.body;
        assert!(list.contains("claude-one") && !list.contains('*'), "{list}");
    }
    assert_eq!(Reply::of(dio.get("/v1/models/claude-x")).await.json()["id"], "big");
    assert_eq!(dio.send("/api/show", &json!({"model": "claude-x"})).await.status, 200);
    for kept in [dio.admin("/metrics").await.body, dio.admin("/debug/status").await.body, dio.log()]
    {
        assert!(!kept.contains("made-up") && !kept.contains("opus"), "{kept}");
    }
}

#[tokio::test]
async fn a_backend_that_lists_no_models_is_sent_a_patterns_model() {
    let engine = Mock::start(Config::instant().with_key("own")).unwrap();
    let dio = Dio::spawn(None, &["-b", &engine.url(), "--model-aliases", "claude-*=mock-model"]);
    until("it is up", async || dio.backends().await[0]["state"] == "up").await;
    assert_eq!(dio.send_as("own", CHAT, &asking("claude-x")).await.status, 200);
    assert_eq!(last_body(&engine)["model"], "mock-model");
}

#[tokio::test]
async fn a_pattern_waits_for_a_backend_that_has_yet_to_list_its_models() {
    let (ready, late) = (serving(&["small"]), serving(&["big"]));
    late.stub("/v1/models", 503, "text/plain", "not yet");
    let dio =
        Dio::spawn(None, &["-b", &ready.url(), "-b", &late.url(), "--model-aliases", "*=small"]);
    until("one serves", async || dio.chat(&asking("small")).await.status == 200).await;
    assert_eq!(dio.chat(&asking("big")).await.status, 503);
    late.stub("/v1/models", 200, "application/json", r#"{"data":[{"id":"big"}]}"#);
    until("it serves", async || dio.chat(&asking("big")).await.backend() == "b1").await;
    assert_eq!(ready.requests().iter().filter(|it| it.path == CHAT).count(), 1);
}

#[tokio::test]
async fn a_pattern_gives_a_client_no_model_that_it_may_not_use() {
    let engine = serving(&["open", "secret"]);
    let config = "models: {aliases: {'*': open, s-*: secret}}\n\
        clients: [{name: a, keys: [a], models: [open, s-away]}, {name: b, keys: [b], models: ['s-*']}]";
    let dio = in_front_of(&engine, config).await;
    let adapter = with(asking("open"), json!({"lora_path": "unlisted"}));
    for (key, path, body, status) in [
        ("a", CHAT, asking("anything"), 200),
        ("a", CHAT, asking("secret"), 403),
        ("a", CHAT, asking("s-x"), 403),
        ("a", CHAT, asking("s-away"), 403),
        ("a", CHAT, adapter, 403),
        ("a", "/v1/chat/completions?model=unlisted", asking("open"), 403),
        ("a", "/v1/moderations", asking("s-x"), 403),
        ("b", CHAT, asking("s-x"), 200),
        ("b", CHAT, asking("anything"), 403),
    ] {
        assert_eq!(dio.send_as(key, path, &body).await.status, status, "{key} {path} {body}");
    }
    assert_eq!(Reply::of(dio.get("/v1/models/s-x").bearer_auth("a")).await.status, 404);
    assert!(!Reply::of(dio.get("/v1/models").bearer_auth("a")).await.body.contains("secret"));
    assert_eq!(engine.stats().requests, 2);
}

#[tokio::test]
async fn defaults_fill_what_a_request_leaves_unset_in_every_api() {
    let engine = serving(&["m"]);
    let config = "models: {default: fast, aliases: {fast: {model: m, defaults: \
        {temperature: 0.2, max_tokens: 7, chat_template_kwargs: {enable_thinking: false}}}}}";
    let dio = in_front_of(&engine, config).await;
    let fast = with(asking("fast"), json!({"stream": false}));
    for (path, body, limit) in [
        (CHAT, with(fast.clone(), json!({"temperature": null})), "max_tokens"),
        (CHAT, asking("default"), "max_tokens"),
        ("/v1/messages", fast.clone(), "max_tokens"),
        ("/v1/responses", json!({"model": "fast", "input": "a"}), "max_output_tokens"),
        ("/api/chat", fast.clone(), "max_tokens"),
    ] {
        let reply = dio.send(path, &body).await;
        assert_eq!(reply.status, 200, "{reply:?}");
        let sent = last_body(&engine);
        let thinks = &sent["chat_template_kwargs"]["enable_thinking"];
        assert_eq!(
            json!([sent["temperature"], sent[limit], thinks]),
            json!([0.2, 7, false]),
            "{sent}"
        );
    }
    let own =
        json!({"temperature": 0, "max_completion_tokens": 3, "chat_template_kwargs": {"a": 1}});
    dio.chat(&with(fast, own)).await;
    let sent = last_body(&engine);
    assert_eq!(json!([sent["temperature"], sent["max_tokens"]]), json!([0, null]));
    assert_eq!(sent["chat_template_kwargs"], json!({"a": 1, "enable_thinking": false}));
    dio.chat(&asking("m")).await;
    assert_eq!(last_body(&engine), asking("m"));
}

#[tokio::test]
async fn defaults_reach_an_engine_that_has_only_chat_completions() {
    let engine = serving(&["m"]);
    let defaults = json!({
        "temperature": 0.2, "min_p": 0.1, "seed": 4, "max_tokens": 7, "stop": ["END"],
        "reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": false},
    });
    let config = format!("models: {{aliases: {{c*: {{model: m, defaults: {defaults}}}}}}}");
    let dio = in_front_of(&engine, &config).await;
    for (path, body) in [
        ("/v1/messages", asking("claude")),
        ("/v1/responses", json!({"model": "codex", "input": "a"})),
    ] {
        engine.stub(path, 404, "application/json", r#"{"detail":"Not Found"}"#);
        let reply = dio.send(path, &body).await;
        assert_eq!(reply.status, 200, "{reply:?}");
        let sent = engine.requests().into_iter().rfind(|it| it.path == CHAT).unwrap().json();
        assert_eq!(with(sent.clone(), defaults.clone()), sent, "{path}");
    }
}

#[tokio::test]
async fn defaults_are_capped_and_explained_as_a_clients_own_fields_are() {
    let engine = serving(&["m", "other"]);
    let config = "server: {max_tokens_cap: 5}\nclients: [{name: a, keys: [a]}]\nmodels: {aliases: {\
        m: {model: m, defaults: {max_tokens: 900, priority: 3}}, \
        other: {model: m, defaults: {temperature: 1}}}}";
    let dio = in_front_of(&engine, config).await;
    dio.send_as("a", CHAT, &with(asking("m"), json!({"priority": -9}))).await;
    let sent = last_body(&engine);
    assert_eq!(json!([sent["max_tokens"], sent["priority"]]), json!([5, 3]));
    // A backend serves this name, so the alias has no say.
    dio.send_as("a", CHAT, &asking("other")).await;
    assert!(last_body(&engine)["temperature"].is_null());

    let config = "security: {admin_key: k}\n\
        models: {aliases: {s*: {model: m, defaults: {max_tokens: 3}}}}";
    let dio = in_front_of(&engine, config).await;
    let explain = dio.client.post(format!("{}/debug/explain", dio.admin_url)).bearer_auth("k");
    let explained = Reply::of(explain.json(&asking("short"))).await.json();
    assert_eq!(explained["expected_output_tokens"], 3, "{explained}");
}

#[tokio::test]
async fn an_alias_to_no_model_is_reported_until_the_model_is_served() {
    let engine = serving(&["m"]);
    let dio = in_front_of(&engine, "models: {aliases: {claude-*: qwen, good: m}}").await;
    let complaint = "the alias `claude-*` points to `qwen`, which no backend serves";
    let problems = async || dio.admin("/debug/status").await.json()["alias_problems"].clone();
    assert_eq!(problems().await, json!([complaint]));
    let status = String::from_utf8(dio.command(&["status"]).stdout).unwrap();
    assert!(status.contains(&format!("WARNING: {complaint}")), "{status}");
    for reply in
        [dio.chat(&asking("claude-x")).await, Reply::of(dio.get("/v1/models/claude-x")).await]
    {
        assert!(reply.status == 404 && reply.body.contains(complaint), "{reply:?}");
    }
    engine.set_models(&["m", "qwen"]);
    until("it is served", async || dio.chat(&asking("claude-x")).await.status == 200).await;
    assert_eq!(problems().await, json!([]));
}

/// A server that has the API under one path alone, and answers 404 elsewhere.
struct Hosted {
    url: String,
    /// Each request that it had a route for, as `METHOD PATH`.
    served: Arc<Mutex<Vec<String>>>,
}

impl Hosted {
    async fn under(root: &'static str, lists_models: bool) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let served = Arc::<Mutex<Vec<String>>>::default();
        let log = served.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(Self::answer(socket, root, lists_models, log.clone()));
            }
        });
        Self { url, served }
    }

    async fn answer(
        socket: TcpStream,
        root: &str,
        lists_models: bool,
        served: Arc<Mutex<Vec<String>>>,
    ) -> std::io::Result<()> {
        let (mut socket, mut head) = (BufReader::new(socket), String::new());
        while socket.read_line(&mut head).await? > 2 {}
        let lower = head.to_ascii_lowercase();
        let length = lower.lines().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
        socket.read_exact(&mut body).await?;
        let call = head.split(" HTTP").next().unwrap_or_default();
        let route = call.split_once(' ').and_then(|(_, path)| path.strip_prefix(root));
        let message = json!({"role": "assistant", "content": "a"});
        let (status, reply) = match route {
            Some("/models") if lists_models => (200, json!({"data": [{"id": "m"}]})),
            Some("/chat/completions") if body == b"{}" => (400, json!({"error": "no model"})),
            Some("/chat/completions") => {
                (200, json!({"choices": [{"message": message, "finish_reason": "stop"}]}))
            }
            Some("/embeddings") => (200, json!({"data": [{"embedding": [1]}]})),
            Some("/moderations?a=b") => (200, json!({"results": []})),
            _ => (404, json!({"error": "no such route"})),
        };
        served.lock().extend((status != 404).then(|| call.to_owned()));
        let (reply, kind) = (reply.to_string(), "content-type: application/json");
        let head = format!("HTTP/1.1 {status} X\r\n{kind}\r\nconnection: close\r\n");
        let whole = format!("{head}content-length: {}\r\n\r\n{reply}", reply.len());
        socket.write_all(whole.as_bytes()).await
    }

    /// A gateway with this backend, and how its first probe went.
    async fn behind_gateway(&self, path: &str, fields: &str) -> (Dio, Value) {
        let backend = format!("{{url: '{}{path}', {fields}}}", self.url);
        let dio = Dio::spawn(
            Some(&format!("backends: [{backend}]\nsecurity: {{allow_paid: true}}")),
            &[],
        );
        let status = async || dio.admin("/debug/status").await.json()["backends"][0].clone();
        until("it is probed", async || status().await["state"] != "starting").await;
        let status = status().await;
        (dio, status)
    }
}

const PAID: &str = "paid: true, api_key: k, models: [m]";

#[tokio::test(flavor = "multi_thread")]
async fn a_backend_is_called_under_its_own_base() {
    for (written, root, fields) in [
        ("/api/paas/v4", "/api/paas/v4", PAID),
        ("/v1beta/openai/", "/v1beta/openai", PAID),
        ("/v1/account/compat", "/v1/account/compat", PAID),
        ("/inference/chat/completions", "/inference", PAID),
        ("/api/paas/v4", "/api/paas/v4", ""),
        ("/prefix", "/prefix/v1", ""),
        ("/prefix/v1", "/prefix/v1", PAID),
        // Here the version belongs to the prefix.
        ("/llm/v2", "/llm/v2/v1", ""),
        ("/llm/v2", "/llm/v2/v1", PAID),
    ] {
        let api = Hosted::under(root, true).await;
        let (dio, status) = api.behind_gateway(written, fields).await;
        assert_eq!(status["state"], "up", "{status}");
        let input = json!({"model": "m", "input": "a"});
        for (path, body) in [
            (CHAT, asking("m")),
            ("/api/chat", with(asking("m"), json!({"stream": false}))),
            ("/v1/embeddings", input.clone()),
            ("/v1/moderations?a=b", input),
        ] {
            let reply = dio.send(path, &body).await;
            assert_eq!(reply.status, 200, "{written} {path}: {reply:?}");
        }
        assert!(api.served.lock().contains(&format!("GET {root}/models")));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_gateway_knows_where_the_api_is_before_it_takes_requests() {
    let api = Hosted::under("/llm/v2/v1", true).await;
    let dio = Dio::spawn(None, &["-b", &format!("{}/llm/v2", api.url)]);
    let status = dio.admin("/debug/status").await.json();
    assert_eq!(status["backends"][0]["url"], format!("{}/llm/v2/v1", api.url));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wrong_base_is_reported_before_the_backend_is_needed() {
    for lists_models in [true, false] {
        let api = Hosted::under("/inference", lists_models).await;
        for fields in [PAID, "backup: true, models: [m]"] {
            let (_, status) = api.behind_gateway("/inference", fields).await;
            assert_eq!(status["state"], "misconfigured", "{status}");
            let reason = status["reason"].as_str().unwrap();
            assert!(reason.contains("/inference/v1/chat/completions answers 404"), "{reason}");
            let (_, status) = api.behind_gateway("/inference/chat/completions", fields).await;
            assert_eq!(status["state"], "up", "{status}");
        }
    }
}
