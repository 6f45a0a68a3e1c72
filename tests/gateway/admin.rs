//! The gateway's own routes, and who may ask them.

use std::collections::BTreeSet;

use reqwest::{Method, RequestBuilder};

use crate::support::*;

pub const ADMIN_KEY: &str = "admin-secret";
const READS: [&str; 14] = [
    "/debug/usage",
    "/metrics",
    "/dashboard",
    "/debug/status",
    "/debug/events",
    "/debug/charts",
    "/debug/requests",
    "/debug/metrics",
    "/debug/workers",
    "/debug/engine",
    "/debug/affinity",
    "/debug/admission",
    "/debug/predictions",
    "/debug/explain",
];
const CHANGES: [(Method, &str); 4] = [
    (Method::POST, "/debug/reset_stats"),
    (Method::POST, "/debug/backends"),
    (Method::POST, "/debug/explain"),
    (Method::DELETE, "/debug/backends/b0"),
];

fn on_admin_port(gateway: &Dio, method: Method, path: &str) -> RequestBuilder {
    gateway.client.request(method, format!("{}{path}", gateway.admin_url))
}

pub async fn post_as_admin(gateway: &Dio, path: &str, body: &Value) -> Reply {
    Reply::of(on_admin_port(gateway, Method::POST, path).bearer_auth(ADMIN_KEY).json(body)).await
}

async fn status(request: RequestBuilder) -> u16 {
    Reply::of(request).await.status
}

async fn until_recorded(gateway: &Dio, requests: f64) {
    until("they are recorded", async || {
        gateway.metric("dio_requests_total", "route=\"chat\"").await >= requests
    })
    .await;
}

#[tokio::test]
async fn with_no_admin_key_reads_are_open_to_loopback_on_the_admin_port_alone() {
    let [mock] = mocks(Config::instant());
    let gateway = Dio::start(&[&mock], &[]).await;
    for path in READS {
        let local = || on_admin_port(&gateway, Method::GET, path);
        assert_eq!(status(local()).await, 200, "{path}");
        assert_eq!(status(local().header("host", "localhost:1")).await, 200, "{path}");
        assert_eq!(status(local().header("host", "localhost.example")).await, 401, "{path}");
        assert_eq!(status(gateway.get(path)).await, 401, "{path}");
    }
}

#[tokio::test]
async fn with_an_admin_key_every_port_asks_for_it_but_for_health() {
    let [mock] = mocks(Config::instant());
    let gateway =
        Dio::start(&[&mock], &["--admin-key", ADMIN_KEY, "--client-keys", "client"]).await;
    for path in READS {
        let local = || on_admin_port(&gateway, Method::GET, path);
        assert_eq!(status(local()).await, 401, "{path}");
        assert_eq!(status(local().bearer_auth("client")).await, 401, "{path}");
        assert_eq!(status(local().header("host", "gpu.example").bearer_auth(ADMIN_KEY)).await, 200);

        let refused = Reply::of(gateway.get(path)).await;
        assert_eq!((refused.status, refused.header("www-authenticate")), (401, "Bearer"), "{path}");
        assert_eq!(status(gateway.get(path).bearer_auth("client")).await, 401, "{path}");
        assert_eq!(status(gateway.get(path).bearer_auth(ADMIN_KEY)).await, 200, "{path}");
    }
    for path in ["/%6detrics", "//debug//workers", "/debug/unknown"] {
        assert_eq!(status(gateway.get(path).bearer_auth("client")).await, 401, "{path}");
    }
    for path in ["/health", "/healthz", "/livez", "/readyz"] {
        assert_eq!(status(gateway.get(path)).await, 200, "{path}");
        assert_eq!(status(on_admin_port(&gateway, Method::GET, path)).await, 200, "{path}");
    }
    let login =
        Reply::of(on_admin_port(&gateway, Method::GET, "/").header("accept", "text/html")).await;
    assert!(login.status == 401 && login.body.contains("id=\"login\""));
    assert!(gateway.command(&["status"]).status.success());
    assert_eq!(mock.stats().requests, 0);
}

#[tokio::test]
async fn changes_always_need_the_admin_key() {
    let [mock] = mocks(Config::instant());
    for flags in [&["--admin-key", ADMIN_KEY][..], &[]] {
        let gateway = Dio::start(&[&mock], flags).await;
        for (method, path) in CHANGES {
            for base in [&gateway.url, &gateway.admin_url] {
                let request = || gateway.client.request(method.clone(), format!("{base}{path}"));
                assert_eq!(status(request()).await, 401, "{path}");
                assert_eq!(status(request().header("x-api-key", "")).await, 401, "{path}");
                assert_eq!(status(request().bearer_auth("admin-secreT")).await, 401, "{path}");
            }
            assert_ne!(gateway.admin("/debug/reset_stats").await.status, 200);
        }
        assert_eq!(gateway.backends().await.len(), 1);
    }
}

#[tokio::test]
async fn a_foreign_origin_is_refused_even_with_the_key() {
    let [mock] = mocks(Config::instant());
    let gateway = Dio::start(
        &[&mock],
        &["--admin-key", ADMIN_KEY, "--allowed-origins", "https://ok.example"],
    )
    .await;
    for base in [&gateway.url, &gateway.admin_url] {
        for (origin, expected) in [
            ("https://other.example", 403),
            ("null", 403),
            ("https://ok.example", 200),
            (base, 200),
        ] {
            let request = gateway.client.get(format!("{base}/debug/status")).bearer_auth(ADMIN_KEY);
            assert_eq!(status(request.header("origin", origin)).await, expected, "{origin}");
        }
    }
}

#[tokio::test]
async fn the_metrics_listener_serves_metrics_alone_and_names_clients_only_to_the_admin() {
    let [mock] = mocks(Config::instant());
    let dir = tempfile::tempdir().unwrap();
    let socket = dir.path().join("metrics");
    let address = format!("unix:{}", socket.display());
    let clients = "[{name: payroll, keys: [k]}]";
    let flags = ["--metrics-listen", &address, "--admin-key", ADMIN_KEY, "--clients", clients];
    let gateway = Dio::start(&[&mock], &flags).await;
    let client = client().unix_socket(socket).build().unwrap();
    for path in READS {
        let expected = if path == "/metrics" { 200 } else { 404 };
        assert_eq!(status(client.get(format!("http://gpu.example{path}"))).await, expected);
    }
    assert_eq!(gateway.send_as("k", CHAT, &chat("hi")).await.status, 200);
    let page =
        async |key| Reply::of(client.get("http://gpu.example/metrics").bearer_auth(key)).await.body;
    until("the admin sees the client", async || page(ADMIN_KEY).await.contains("payroll")).await;
    let open = page("k").await;
    assert!(open.contains("dio_backend_up{") && !open.contains("payroll"), "{open}");
}

#[tokio::test]
async fn nothing_shows_a_prompt_or_a_key() {
    let [mock] = mocks(Config::instant().with_key("engine-secret"));
    let backend = format!("{};api_key=engine-secret", mock.url());
    let gateway = Dio::with_args(&[
        "-b",
        &backend,
        "--admin-key",
        ADMIN_KEY,
        "--client-keys",
        "client-secret",
    ])
    .await;
    let send = || gateway.post(&format!("{CHAT}?token=query-secret")).bearer_auth("client-secret");
    assert_eq!(status(send().json(&streamed("prompt-secret", 5))).await, 200);
    mock.stub(CHAT, 500, "application/json", r#"{"error":{"message":"bad input: prompt-secret"}}"#);
    for _ in 0..4 {
        assert!(status(send().json(&chat("prompt-secret"))).await >= 500);
    }
    until("all are logged", async || {
        gateway.log().matches(" path=/v1/chat/completions ").count() == 5
    })
    .await;
    assert!(!gateway.log().contains("-secret"), "{}", gateway.log());
    for path in READS {
        let body = gateway.admin(path).await.body;
        assert!(!body.contains("-secret"), "{path}: {body}");
    }
}

#[tokio::test]
async fn an_added_backend_serves_without_a_key_and_can_be_removed() {
    let [keyed, added] = mocks(Config::instant());
    let backend = format!("b0={};api_key=engine-secret", keyed.url());
    let gateway =
        Dio::with_args(&["-b", &backend, "--admin-key", ADMIN_KEY, "--client-keys", "client"])
            .await;
    for bad in [
        json!([]),
        json!({"id": "a"}),
        json!({"id": "a b", "base_url": added.url()}),
        json!({"id": "a", "base_url": "ftp://127.0.0.1"}),
        json!({"id": "a", "base_url": added.url(), "tier": "huge"}),
        json!({"id": "a", "base_url": added.url(), "api_key": "k"}),
        json!({"id": "a", "base_url": added.url(), "models": ["m"]}),
    ] {
        let reply = post_as_admin(&gateway, "/debug/backends", &bad).await;
        assert_eq!(
            (reply.status, &reply.json()["error"]["type"]),
            (400, &json!("dio_bad_request")),
            "{bad}"
        );
    }
    // Under the id of the backend that has a key.
    let reply =
        post_as_admin(&gateway, "/debug/backends", &json!({"id": "b0", "base_url": added.url()}))
            .await;
    assert_eq!(reply.json(), json!({"status": "ok", "id": "b0"}));
    assert_eq!(status(gateway.post(CHAT).bearer_auth("client").json(&chat("hi"))).await, 200);
    assert_eq!(added.stats().requests, 1);
    assert!(
        added
            .requests()
            .iter()
            .chain(&added.probes())
            .all(|seen| !seen.headers.contains_key("authorization"))
    );

    let remove =
        || on_admin_port(&gateway, Method::DELETE, "/debug/backends/b0").bearer_auth(ADMIN_KEY);
    assert_eq!([status(remove()).await, status(remove()).await], [200, 404]);
    assert!(!gateway.admin("/metrics").await.body.contains("backend=\"b0\""));
}

#[tokio::test]
async fn health_follows_the_backends_and_readiness_does_not() {
    let [mut first, mut second] = mocks(Config::instant());
    let gateway = Dio::start(&[&first, &second], &["--health-interval-s", "50ms"]).await;
    let health = async || Reply::of(gateway.get("/health")).await;
    assert_eq!(health().await.json()["status"], "ok");
    second.kill();
    until("b1 is out", async || health().await.json()["backends_unhealthy"] == json!(["b1"])).await;
    assert_eq!(
        (health().await.status, &health().await.json()["status"]),
        (200, &json!("degraded"))
    );
    let table = String::from_utf8(gateway.command(&["status"]).stdout).unwrap();
    assert!(table.contains("\nb1: ") && !table.contains("\nb0: "), "{table}");
    first.kill();
    until("health fails", async || health().await.status == 503).await;
    assert_eq!(
        [status(gateway.get("/readyz")).await, status(gateway.get("/livez")).await],
        [200, 200]
    );
}

#[tokio::test]
async fn the_debug_routes_report_a_request_until_they_are_reset() {
    let [mock] = mocks(Config::instant());
    let gateway = Dio::start(&[&mock], &["--admin-key", ADMIN_KEY]).await;
    assert_eq!(gateway.chat(&chat("hi")).await.status, 200);
    until_recorded(&gateway, 1.0).await;
    until("it is scraped", async || {
        gateway.admin("/debug/engine").await.json()["backends"]["b0"].is_object()
    })
    .await;
    for (path, pointer, expected) in [
        ("/debug/metrics", "/decisions/0/model", json!("mock-model")),
        ("/debug/metrics", "/engines/b0/fresh", json!(true)),
        ("/debug/workers", "/backends/b0/requests", json!(1)),
        ("/debug/workers", "/backends/b0/in_flight", json!(0)),
        ("/debug/affinity", "/decisions", json!(1)),
        ("/debug/admission", "/admitted", json!(1)),
        ("/debug/admission", "/shed", json!(0)),
        ("/debug/predictions", "/samples/0/backend", json!("b0")),
    ] {
        assert_eq!(gateway.admin(path).await.json().pointer(pointer), Some(&expected), "{pointer}");
    }
    assert_eq!(gateway.admin("/debug/predictions?limit=0").await.json()["samples"], json!([]));
    assert_eq!(gateway.admin("/debug/predictions?limit=-1").await.status, 400);
    post_as_admin(&gateway, "/debug/reset_stats", &json!({})).await;
    let after = gateway.admin("/debug/metrics").await.json();
    assert_eq!(
        (
            &after["admission"]["admitted"],
            &after["backends"]["b0"]["models"]["mock-model"]["nlms"]["updates"]
        ),
        (&json!(0), &json!(1))
    );
}

#[tokio::test]
async fn a_failed_request_is_not_goodput() {
    let [mock] = mocks(Config::instant());
    let gateway = Dio::start(&[&mock], &["--no-retries", "--slo-ms", "600000"]).await;
    assert_eq!(gateway.chat(&chat("one")).await.status, 200);
    mock.inject(Fault::Status(500));
    assert!(gateway.chat(&chat("two")).await.status >= 500);
    until_recorded(&gateway, 2.0).await;
    let admission = gateway.admin("/debug/admission").await.json();
    assert_eq!((&admission["goodput_fraction"], &admission["failed"]), (&json!(0.5), &json!(1)));
    assert_eq!(gateway.admin("/debug/status").await.json()["totals"]["failed"], 1);
}

#[tokio::test]
async fn a_dry_run_prices_every_backend_and_sends_nothing() {
    let [first, second] = mocks(Config::instant());
    let gateway = Dio::start(&[&first, &second], &["--admin-key", ADMIN_KEY]).await;
    let request = chat(&"a long prompt ".repeat(2000));
    let holder = gateway.chat(&request).await.backend().to_owned();
    let explanation = post_as_admin(&gateway, "/debug/explain", &request).await.json();
    let candidates = explanation["candidates"].as_array().unwrap();
    assert_eq!(candidates.len(), 2);
    for candidate in candidates {
        assert_eq!(candidate["cached_tokens"].as_u64() > Some(0), candidate["worker_id"] == holder);
    }
    let by_size = gateway.admin("/debug/explain?model=mock-model&prompt_bytes=28000").await.json();
    assert!(by_size["candidates"][0]["total_ms"].as_f64() > Some(0.0));
    assert_eq!(gateway.admin("/debug/explain?model=absent").await.status, 404);
    assert_eq!(post_as_admin(&gateway, "/debug/explain?path=/other", &request).await.status, 400);
    assert_eq!(first.stats().requests + second.stats().requests, 1);
}

#[tokio::test]
async fn a_client_cannot_create_label_values() {
    let [mock] = mocks(Config::instant());
    for flags in [&["--unknown-model", "forward"][..], &[]] {
        let gateway = Dio::start(&[&mock], flags).await;
        gateway.get("/invented-path").send().await.unwrap();
        gateway.chat(&with(chat("hi"), json!({"model": "invented-model"}))).await;
        until_recorded(&gateway, 1.0).await;
        assert!(!gateway.admin("/metrics").await.body.contains("invented"));
    }
}

#[tokio::test]
async fn the_access_log_has_a_json_line_for_a_request() {
    let [mock] = mocks(Config::instant());
    let gateway =
        Dio::start(&[&mock], &["--access-log", "access", "--access-log-format", "json"]).await;
    let reply = gateway.chat(&streamed("hi", 7)).await;
    let read = || std::fs::read_to_string(gateway.path("access")).unwrap();
    until("it is written", async || read().ends_with('\n')).await;
    let line: Value = serde_json::from_str(&read()).unwrap();
    let expected = json!({"id": reply.header("x-request-id"), "backend": "b0", "attempts": 1, "outcome": "ok", "output_tokens": 7});
    assert_eq!(with(line.clone(), expected), line);
    assert!(
        line["first_token_ms"].is_number()
            && line["first_token_ms"].as_f64() <= line["total_ms"].as_f64()
    );
}

#[tokio::test]
async fn a_night_jobs_queue_fires_no_shipped_alert() {
    // The rules read no other metric, so none fires while all of this one's series are 0.
    let rules = include_str!("../../deploy/monitoring/alerts.yml");
    let name = regex::Regex::new(r"\bdio_[a-z_]+").unwrap();
    assert!(name.find_iter(rules).all(|found| found.as_str() == "dio_trouble"));
    let [mut mock] = mocks(Config::instant());
    let backends = format!("backends: [{{url: '{}', max_conns: 1}}]", mock.url());
    let clients = "clients: [{name: night, keys: [night], priority: batch}]";
    let gateway =
        Dio::with_yaml(&format!("{backends}\n{clients}\nadmission: {{queue_size: 10}}")).await;
    mock.inject(Fault::Hang);
    let send = |_| tokio::spawn(gateway.post(CHAT).bearer_auth("night").json(&chat("a")).send());
    let job = Vec::from_iter((0..20).map(send));
    until("some wait and some are shed", async || {
        job.iter().any(|request| request.is_finished())
            && gateway.metric("dio_batch_queue_depth", "").await > 0.0
    })
    .await;
    assert_eq!(gateway.metric("dio_trouble", "").await, 0.0);

    mock.kill();
    until("an outage fires", async || {
        gateway.metric("dio_trouble", r#"level="error""#).await > 0.0
    })
    .await;
}

#[tokio::test]
async fn the_manual_lists_every_metric_and_the_shipped_monitoring_names_real_ones() {
    let [first, second] = mocks(Config::instant());
    let backends = [&first, &second].map(|mock| format!("{};max_conns=1", mock.url()));
    let config = "security: {client_keys: [old]}\n\
        models: {fallbacks: {gone: [mock-model]}, prices: {mock-model: {input: 1, output: 1}}}\n\
        clients: [{name: few, keys: [few], requests_per_minute: 1}]";
    let flags = ["-b", &backends[0], "-b", &backends[1], "--queue-size", "1"];
    let mut gateway = Dio::spawn(Some(config), &flags);
    let key = [(http::header::AUTHORIZATION, http::HeaderValue::from_static("Bearer old"))];
    gateway.client = client().default_headers(key.into_iter().collect()).build().unwrap();
    let gateway = gateway.all_up().await;
    for status in [200, 429] {
        let request = with(chat("a"), json!({"model": "gone"}));
        assert_eq!(gateway.send_as("few", CHAT, &request).await.status, status);
    }
    // A retry or a resume, a success, a wait and a refusal, so that every family has a series.
    let request = streamed("hi", 100);
    for fault in [Fault::Status(503), Fault::AtToken(5, Break::Cut)] {
        first.inject_times(fault, 1);
        let before = first.stats().requests;
        until("the fault is met", async || {
            gateway.chat(&streamed(&fastrand::u64(..).to_string(), 100)).await;
            first.stats().requests > before
        })
        .await;
    }
    [&first, &second].iter().for_each(|mock| mock.inject(Fault::Hang));
    let crowd = futures_util::future::join_all((0..4).map(|_| gateway.chat(&request)));
    tokio::join!(crowd, async {
        until("one is shed", async || gateway.metric("dio_shed_total", "").await > 0.0).await;
        [&first, &second].iter().for_each(|mock| mock.heal());
    });
    until("the wait is recorded", async || {
        // `metric` insists on a series, which this has only after the first wait.
        gateway.admin("/metrics").await.body.contains("dio_queue_wait_seconds_count")
    })
    .await;
    until("an engine is scraped", async || {
        gateway.admin("/metrics").await.body.contains("dio_engine_waiting")
    })
    .await;

    let on_demand = json!({"url": first.url(), "devices": ["gpu"], "on_demand": {"sleep": true}});
    let with_devices = Dio::spawn(
        Some(&format!("backends: [{on_demand}]\npools: {{other: ['{}']}}", second.url())),
        &[],
    )
    .all_up()
    .await;
    let page = gateway.admin("/metrics").await.body + &with_devices.admin("/metrics").await.body;
    let name = regex::Regex::new(r"\bdio_[a-z_]+").unwrap();
    let names = |text: &str| {
        name.find_iter(text).map(|found| found.as_str().to_owned()).collect::<BTreeSet<_>>()
    };
    let alerts = names(include_str!("../../deploy/monitoring/alerts.yml"));
    let grafana: Value =
        serde_json::from_str(include_str!("../../deploy/monitoring/grafana.json")).unwrap();
    for used in [&alerts, &names(&grafana.to_string())] {
        assert!(!used.is_empty());
        assert_eq!(used.difference(&names(&page)).collect::<Vec<_>>(), [""; 0]);
    }
    crate::manual::assert_table_of_metrics(&page);
}
