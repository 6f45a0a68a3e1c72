//! Reloads and upgrades under load lose nothing.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;

use crate::operator::*;
use crate::support::*;

/// At 20 ms a token, so that each stream lives through several changes.
const MS_PER_TOKEN: f64 = 20.0;

struct Plan {
    per_second: u32,
    streams: usize,
    stream_tokens: usize,
    upgrades: usize,
    reloads_per_upgrade: usize,
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_few_changes_under_light_load() {
    churn(Plan {
        per_second: 50,
        streams: 10,
        stream_tokens: 100,
        upgrades: 2,
        reloads_per_upgrade: 2,
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "takes half a minute"]
async fn twenty_reloads_and_five_upgrades_at_200_requests_a_second() {
    churn(Plan {
        per_second: 200,
        streams: 50,
        stream_tokens: 500,
        upgrades: 5,
        reloads_per_upgrade: 4,
    })
    .await;
}

async fn churn(plan: Plan) {
    let mocks = mocks::<4>(Config::paced(MS_PER_TOKEN));
    let gateway = Dio::with_yaml(&yaml(&mocks, &[0, 1], "")).await;
    let _successors = gateway.successors();
    let caller = Caller {
        client: gateway.client.clone(),
        url: format!("{}{CHAT}", gateway.url),
        stop: Arc::default(),
    };
    let began = Instant::now();
    let requests = tokio::spawn(caller.clone().at_a_fixed_rate(plan.per_second));
    let streams: JoinSet<_> = (0..plan.streams)
        .map(|n| caller.clone().one_after_another(plan.stream_tokens + n))
        .collect();

    // The commands block this thread; the load runs on the runtime's workers.
    let pause = || std::thread::sleep(Duration::from_millis(500));
    let mut reloads = 0;
    for round in 0..plan.upgrades {
        if round == 1 {
            gateway.rewrite("backends: [");
            gateway.fails(&["reload"]);
            // This one fails only after it has taken the sockets.
            gateway.rewrite(&yaml(
                &mocks,
                &[0],
                &format!("server: {{metrics_listen: '{}'}}", mocks[0].addr()),
            ));
            gateway.fails(&["upgrade"]);
        }
        for _ in 0..plan.reloads_per_upgrade {
            pause();
            reloads += 1;
            gateway.rewrite(&yaml(&mocks, &[reloads % 4, (reloads + 1) % 4], ""));
            let said = gateway.ok(&["reload"]);
            assert!(said.contains("added") && said.contains("removed"), "{said}");
        }
        gateway.ok(&["upgrade"]);
    }
    // Long enough for every replaced process to exit under load.
    tokio::time::sleep(Duration::from_secs_f64(
        1.0 + (plan.stream_tokens + plan.streams) as f64 * MS_PER_TOKEN / 1e3,
    ))
    .await;
    caller.stop.store(true, Relaxed);
    let seconds = began.elapsed().as_secs_f64();

    let (requests, streams) = (requests.await.unwrap(), streams.join_all().await.concat());
    let failures: Vec<_> =
        requests.iter().chain(&streams).filter_map(|result| result.as_ref().err()).collect();
    println!(
        "{reloads} reloads, {} upgrades, {} requests and {} streams in {seconds:.1} s: {} failed",
        plan.upgrades,
        requests.len(),
        streams.len(),
        failures.len()
    );
    assert!(failures.is_empty(), "{:#?}", &failures[..failures.len().min(5)]);
    assert!(!requests.is_empty() && streams.len() >= plan.streams);
    let sent: usize = mocks.iter().map(|mock| mock.stats().requests as usize).sum();
    assert_eq!(sent, requests.len() + streams.len(), "a retry or a resume hid a loss");
}

/// A client with a pool of keep-alive connections.
#[derive(Clone)]
struct Caller {
    client: reqwest::Client,
    url: String,
    stop: Arc<AtomicBool>,
}

impl Caller {
    async fn at_a_fixed_rate(self, per_second: u32) -> Vec<Result<(), String>> {
        let (mut ticks, mut calls) =
            (tokio::time::interval(Duration::from_secs(1) / per_second), JoinSet::new());
        while !self.stop.load(Relaxed) {
            ticks.tick().await;
            let request =
                with(chat(&format!("request {}", calls.len())), json!({"mock_tokens": 2}));
            calls.spawn(self.clone().call(request));
        }
        calls.join_all().await
    }

    async fn one_after_another(self, tokens: usize) -> Vec<Result<(), String>> {
        let mut results = Vec::new();
        while !self.stop.load(Relaxed) && results.last().is_none_or(Result::is_ok) {
            results.push(
                self.clone().call(streamed(&format!("stream {}", results.len()), tokens)).await,
            );
        }
        results
    }

    async fn call(self, request: Value) -> Result<(), String> {
        let response = self
            .client
            .post(self.url)
            .json(&request)
            .send()
            .await
            .map_err(|error| format!("{error:?}"))?;
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        let body = response.text().await.map_err(|error| format!("cut: {error:?}"))?;
        let reply = Reply { status, headers, body };
        reply.answers(&request).then_some(()).ok_or_else(|| format!("{reply:?}"))
    }
}
