//! Several pools in one gateway, plain ones among them.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::nginx_sites::free_addresses;
use crate::support::*;
use crate::web_app;

async fn pools(gateway: &Dio) -> Vec<Value> {
    gateway.admin("/debug/status").await.json()["pools"].as_array().cloned().unwrap_or_default()
}

async fn start(yaml: &str, kinds: &[&str]) -> Dio {
    let gateway = Dio::spawn(Some(yaml), &[]);
    until("each pool's kind is known", async || {
        let is_looked_at = |it: &Value| it["state"] != "starting";
        pools(&gateway).await.iter().map(|it| &it["kind"]).eq(kinds)
            && gateway.backends().await.iter().all(is_looked_at)
    })
    .await;
    gateway
}

/// Engines under `/v1/`, and a web app everywhere else.
async fn beside_an_app(engine: &Mock, more: &str) -> Dio {
    let (engine, app) = (engine.url(), web_app::start("app", false));
    let yaml = format!(
        "pools: {{chat: ['{engine}'], app: ['{app}']}}
server: {{pool: app, locations: [{{match: /v1/, pool: chat}}, /]}}\n{more}"
    );
    start(&yaml, &["engines", "plain"]).await
}

struct Raw(TcpStream, String);

impl Raw {
    async fn to(gateway: &Dio) -> Self {
        Self(
            TcpStream::connect(gateway.url.trim_start_matches("http://")).await.unwrap(),
            String::new(),
        )
    }

    /// Returns what came, up to the end of `expected`.
    async fn trade(&mut self, sent: &str, expected: &str) -> String {
        self.0.write_all(sent.as_bytes()).await.unwrap();
        loop {
            if let Some(at) = self.1.find(expected) {
                return self.1.drain(..at + expected.len()).collect();
            }
            let mut part = Vec::new();
            let read = tokio::time::timeout(PATIENCE, self.0.read_buf(&mut part)).await;
            assert!(matches!(read, Ok(Ok(1..))), "no {expected:?} in {:?}", self.1);
            self.1 += &String::from_utf8_lossy(&part);
        }
    }
}

#[tokio::test]
async fn a_plain_pool_gets_every_path_and_body_untouched_and_needs_no_key() {
    let [engine] = mocks(Config::instant());
    let gateway = beside_an_app(&engine, "security: {client_keys: [k]}").await;
    let large = "not JSON ".repeat(300_000);
    for (method, path) in [
        ("POST", "/api/chat"),
        ("PUT", "/api/pull"),
        ("PATCH", "/health"),
        ("DELETE", "/metrics"),
        ("PROPFIND", "/a%20b?c"),
    ] {
        let request =
            gateway.client.request(method.parse().unwrap(), format!("{}{path}", gateway.url));
        let reply =
            Reply::of(request.header("origin", "https://other.test").body(large.clone())).await;
        assert_eq!((reply.header("x-asked"), reply.backend()), (&*format!("{method} {path}"), ""));
        assert!(reply.body == large);
    }
    assert_eq!(gateway.chat(&chat("hi")).await.status, 401);
    assert_eq!(gateway.send_as("k", CHAT, &chat("hi")).await.status, 200);
    assert_eq!(gateway.metric("dio_requests_total", "pool=\"app\",route=\"plain\"").await, 5.0);
    assert_eq!(gateway.metric("dio_pool_backends", "kind=\"plain\"").await, 1.0);
    assert!(gateway.status(&[]).lines().any(|it| it.starts_with("app") && it.contains("plain")));
}

#[tokio::test]
async fn bodies_and_websockets_flow_both_ways_as_they_come() {
    let [engine] = mocks(Config::instant());
    let gateway = beside_an_app(&engine, "").await;
    let mut raw = Raw::to(&gateway).await;
    raw.trade(
        "POST /echo HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\n3\r\none\r\n",
        "one",
    )
    .await;
    raw.trade("3\r\ntwo\r\n", "two").await;
    raw.trade("0\r\n\r\n", "0\r\n\r\n").await;

    let mut raw = Raw::to(&gateway).await;
    let head = raw
        .trade(
            "GET /ws HTTP/1.1\r\nhost: a\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n",
            "\r\n\r\n",
        )
        .await;
    assert!(head.starts_with("HTTP/1.1 101"), "{head}");
    for frame in ["ping", "pong"] {
        assert_eq!(raw.trade(frame, frame).await, frame);
    }
}

#[tokio::test]
async fn one_connection_carries_plain_and_engine_requests_also_pipelined() {
    let [engine] = mocks(Config::instant());
    let gateway = beside_an_app(&engine, "").await;
    let post = |path: &str, body: &str| {
        format!("POST {path} HTTP/1.1\r\nhost: a\r\ncontent-length: {}\r\n\r\n{body}", body.len())
    };
    let requests = [
        (post("/a", "first"), "first"),
        (post(CHAT, &chat("hi").to_string()), "finish_reason"),
        ("GET /b HTTP/1.1\r\nhost: a\r\n\r\n".into(), "GET /b"),
        (post("/c", "last"), "last"),
    ];
    let mut raw = Raw::to(&gateway).await;
    for (request, expected) in &requests {
        raw.trade(request, expected).await;
    }
    let replies = raw.trade(&requests.map(|it| it.0).concat(), "last").await;
    assert_eq!(replies.matches("HTTP/1.1 200").count(), 4, "{replies}");
    let old = Raw::to(&gateway).await.trade("GET /hold HTTP/1.0\r\n\r\n", "hi").await;
    assert!(old.ends_with("\r\n\r\nhi"), "{old}");
}

#[tokio::test]
async fn a_plain_pool_keeps_its_method_and_passes_over_a_dead_backend() {
    let ([a, b], [dead]) = (["a", "b"].map(|it| web_app::start(it, false)), free_addresses());
    let yaml = format!(
        "pools:
  app: {{kind: plain, backends: ['{dead}', '{a};weight=2', '{b}']}}
  gone: {{kind: plain, backends: ['{dead}']}}
server: {{pool: app, locations: [{{match: /gone, pool: gone}}, /]}}"
    );
    let gateway = start(&yaml, &["plain", "plain"]).await;
    let mut names = String::new();
    for _ in 0..9 {
        names += Reply::of(gateway.post("/").body("x")).await.header("x-mock-name");
    }
    assert_eq!((names.matches('a').count(), names.matches('b').count()), (6, 3));
    assert_eq!(Reply::of(gateway.get("/gone")).await.status, 502);
}

#[tokio::test]
async fn a_pool_that_shows_nothing_is_no_way_round_keys_or_shut_routes() {
    let [engine] = mocks(Config::instant());
    let yaml = format!(
        "pools: {{chat: ['{}'], shy: ['{}']}}\nserver: {{pool: shy}}\nsecurity: {{client_keys: [k]}}",
        engine.url(),
        web_app::start("shy", true)
    );
    let gateway = start(&yaml, &["engines", "unknown"]).await;
    assert_eq!(gateway.send_as("wrong", "/x", &json!({})).await.status, 401);
    assert_eq!(gateway.send_as("k", "/api/pull", &json!({})).await.status, 403);
    assert!(gateway.status(&[]).contains("set its `kind`"));
}

#[tokio::test]
async fn an_engine_that_appears_behind_a_plain_server_is_guarded_at_once() {
    let ([engine], app) = (mocks(Config::instant()), web_app::start("app", false));
    let ingress = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (front, (switch, target)) =
        (ingress.local_addr().unwrap(), tokio::sync::watch::channel(app));
    tokio::spawn(async move {
        while let Ok((mut client, _)) = ingress.accept().await {
            let mut target = target.clone();
            let to = *target.borrow_and_update();
            let mut server = TcpStream::connect(to).await.unwrap();
            tokio::spawn(async move {
                tokio::select! {
                    _ = tokio::io::copy_bidirectional(&mut client, &mut server) => {}
                    _ = target.changed() => {}
                }
            });
        }
    });
    let yaml = format!(
        "pools: {{late: ['{front}'], app: ['{app}']}}\nserver: {{pool: late}}\nsecurity: {{client_keys: [k]}}"
    );
    let gateway = start(&yaml, &["plain", "plain"]).await;
    switch.send_replace(engine.addr());
    assert_eq!(gateway.chat(&chat("hi")).await.status, 401);
    assert_eq!(gateway.send_as("k", CHAT, &chat("hi")).await.status, 200);
}

#[tokio::test]
async fn an_engine_in_two_pools_is_one_and_no_request_leaves_its_pool() {
    let [mut shared, own] = mocks(Config::instant());
    let yaml = format!(
        "pools: {{one: ['{0}'], both: ['{0}', '{1}']}}
server: {{locations: [{{match: /one/, to: /, pool: one}}, {{match: /, pool: both}}]}}",
        shared.url(),
        own.url()
    );
    let gateway = start(&yaml, &["engines", "engines"]).await.all_up().await;
    assert_eq!(gateway.backends().await.len(), 2);
    for topic in 0..5 {
        let request = chat(&format!("about {topic}. ").repeat(400));
        let first = gateway.send(&format!("/one{CHAT}"), &request).await;
        assert_eq!(first.header("x-mock-name"), "b0");
        assert_eq!(gateway.chat(&request).await.header("x-mock-name"), "b0", "its cache is known");
    }
    shared.kill();
    assert!(gateway.send(&format!("/one{CHAT}"), &chat("hi")).await.status >= 500);
    assert!(own.requests().is_empty());
    assert_eq!(gateway.chat(&chat("hi")).await.header("x-mock-name"), "b1");
    until("only its health is bad", async || Reply::of(gateway.get("/health")).await.status == 200)
        .await;
}

#[tokio::test]
async fn a_check_can_read_the_body_and_the_engine_still_gets_it() {
    let [engine] = mocks(Config::instant());
    let yaml = format!(
        "pools: {{chat: ['{}'], guard: ['{}']}}
security: {{auth_request: {{path: /_guard, body: true}}}}
server: {{pool: chat, locations: [/, {{match: = /_guard, internal: true, pool: guard, to: /verify}}]}}",
        engine.url(),
        web_app::start("guard", false)
    );
    let gateway = start(&yaml, &["engines", "plain"]).await;
    assert!(gateway.send_as("sesame", CHAT, &chat("hi")).await.answers(&chat("hi")));
    assert_eq!(gateway.send_as("sesame", CHAT, &chat("a secret")).await.status, 403);
    let packed = zstd::encode_all(chat(&"a secret ".repeat(99)).to_string().as_bytes(), 1).unwrap();
    let hidden =
        gateway.post(CHAT).bearer_auth("sesame").header("content-encoding", "zstd").body(packed);
    assert_eq!(Reply::of(hidden).await.status, 403);
    assert_eq!(engine.requests().len(), 1);
}

#[tokio::test]
async fn a_changed_password_file_counts_without_a_reload_and_a_lost_one_shuts() {
    let ([engine], folder) = (mocks(Config::instant()), tempfile::tempdir().unwrap());
    let file = folder.path().join("htpasswd");
    std::fs::write(&file, "ana:{PLAIN}old\n").unwrap();
    let gateway = Dio::start(&[&engine], &["--auth-basic", file.to_str().unwrap()]).await;
    let status = async |password| {
        Reply::of(gateway.get("/v1/models").basic_auth("ana", Some(password))).await.status
    };
    assert_eq!(status("old").await, 200);
    std::fs::write(&file, "ana:{PLAIN}new\n").unwrap();
    until("the old one is refused", async || status("old").await == 401).await;
    assert_eq!(status("new").await, 200);
    std::fs::remove_file(&file).unwrap();
    until("nobody gets in", async || status("new").await == 500).await;
}

#[tokio::test]
async fn reloads_and_an_upgrade_that_add_change_and_remove_pools_lose_no_request() {
    let engines = mocks::<3>(Config::paced(2.0));
    let apps = ["a", "b"].map(|name| web_app::start(name, false));
    let yaml = |step: usize| {
        // In turn, a pool changes its backend and keeps its name, or goes while another comes.
        let (chat, app, engine) =
            (format!("chat{}", step / 2), format!("app{}", step / 2), &engines[step % 3]);
        format!(
            "pools: {{{chat}: ['{}'], {app}: ['{}']}}
server: {{pool: {app}, locations: [{{match: /v1/, pool: {chat}}}, /]}}",
            engine.url(),
            apps[step % 2]
        )
    };
    let mut gateway = start(&yaml(0), &["engines", "plain"]).await;
    let (_successors, is_over) = (gateway.successors(), AtomicBool::new(false));
    let load = join_all((0..8).map(async |client| {
        let mut sent = 0;
        while !is_over.load(Relaxed) {
            let request = streamed(&format!("{client} {sent}"), 60);
            let reply = gateway.send_as("any", CHAT, &request).await;
            assert!(reply.answers(&request), "{reply:?}");
            let reply = gateway.send_as("any", "/api/chat", &request).await;
            assert_eq!((reply.status, reply.body), (200, request.to_string()));
            sent += 1;
        }
        sent
    }));
    let changes = async {
        for step in 1..10 {
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
            gateway.rewrite(&yaml(step));
            let mut command = tokio::process::Command::from(dio());
            command
                .arg(if step == 6 { "upgrade" } else { "reload" })
                .arg("--runtime-dir")
                .arg(gateway.dir.path());
            let output = command.output().await.unwrap();
            assert!(output.status.success(), "{output:?}");
        }
        is_over.store(true, Relaxed);
    };
    let (sent, ()) = tokio::join!(load, changes);
    assert!(sent.iter().all(|&count| count > 1), "{sent:?}");
    // Not on an idle connection to the old process, which is ending just now.
    gateway.client = client().build().unwrap();
    until("the removed pools' backends are gone", async || gateway.backends().await.len() == 2)
        .await;
}

#[tokio::test]
async fn the_listener_of_a_removed_site_leads_to_no_other() {
    let ([engine], [public, private, new]) = (mocks(Config::instant()), free_addresses());
    let yaml = |listeners: &[_]| {
        let sites = listeners.iter().map(|it| format!("{{listen: ['{it}']}}"));
        format!("backends: ['{}']\nsites: [{}]", engine.url(), Vec::from_iter(sites).join(", "))
    };
    let gateway = Dio::spawn(Some(&yaml(&[private, public])), &[AS_WRITTEN]).all_up().await;
    let status =
        async |at| Reply::of(gateway.client.get(format!("http://{at}/v1/models"))).await.status;
    gateway.rewrite(&yaml(&[private, new]));
    assert!(gateway.fails(&["reload"]).contains("dio upgrade"));
    assert_eq!(status(public).await, 200);
    gateway.rewrite(&yaml(&[private]));
    for _ in 0..2 {
        gateway.ok(&["reload"]);
        assert_eq!((status(private).await, status(public).await >= 400), (200, true));
    }
}
