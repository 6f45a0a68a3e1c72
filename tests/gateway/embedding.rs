//! The crate's public API.

use dio::{Candidate, CostTerm, Policy, Strategy};

use crate::support::*;

struct Avoid(&'static str);

impl CostTerm for Avoid {
    fn cost_ms(&self, candidate: &Candidate<'_>) -> f64 {
        if candidate.backend == self.0 { 1e9 } else { 0.0 }
    }
}

struct Costliest;

impl Strategy for Costliest {
    fn score(&self, candidate: &Candidate<'_>) -> f64 {
        -candidate.cost_ms
    }
}

#[tokio::test]
async fn a_mounted_gateway_routes_by_an_added_term() {
    let [a, b] = mocks(Config::instant());
    let dir = tempfile::tempdir().unwrap();
    let socket = dir.path().join("dio.sock");
    let server_settings = format!(
        "{{listen: ['unix:{}'], admin_listen: 'off', access_log: 'off'}}",
        socket.display()
    );
    let config =
        format!("backends: {{a: '{}', b: '{}'}}\nserver: {server_settings}", a.url(), b.url());
    let mut server = pingora::server::Server::new(None).unwrap();
    server.bootstrap();
    dio::mount(&mut server, &config, Policy::default().with_term(Avoid("a"))).unwrap();
    std::thread::spawn(move || {
        server.run(pingora::server::RunArgs { shutdown_signal: Box::new(NoSignals) })
    });

    let client = client().unix_socket(socket).build().unwrap();
    let get = async |path| Reply::of(client.get(format!("http://dio{path}"))).await.json();
    until("both are up, and the model is not one backend's alone", async || {
        get("/health").await["status"] == "ok"
            && get("/v1/models").await["data"][0]["owned_by"] == "dio/config"
    })
    .await;
    let ask = async |prompt: &str| {
        Reply::of(client.post(format!("http://dio{CHAT}")).json(&chat(prompt))).await
    };
    for index in 0..20 {
        assert_eq!(ask(&index.to_string()).await.backend(), "b");
    }
}

/// Leaves the test process's signals alone.
struct NoSignals;

#[async_trait::async_trait]
impl pingora::server::ShutdownSignalWatch for NoSignals {
    async fn recv(&self) -> pingora::server::ShutdownSignal {
        std::future::pending().await
    }
}

#[test]
fn the_simulator_runs_an_added_strategy() {
    let mean = |policy| dio::simulate(&policy, "short", 1).unwrap().total_mean_ms;
    assert!(mean(Policy::default().with_strategy(Costliest)) > 1.2 * mean(Policy::default()));
    assert!(dio::simulate(&Policy::default(), "nothing", 1).is_err());
}
