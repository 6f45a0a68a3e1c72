//! Mixed traffic while backends die, hang and restart, clients hang up and the config reloads.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::sync::RwLock;
use tokio::time::sleep;

use crate::agent_turns::{APIS, checked_turn, turn_request};
use crate::support::*;

const CLIENTS: u64 = 32;
const KINDS_OF_FAULT: usize = 8;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn short() {
    soak(3000, Traffic::Mixed).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn short_with_agents() {
    soak(1500, Traffic::Agents).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "takes minutes; run it with --release"]
async fn full() {
    assert_flat(&soak(100_000, Traffic::Mixed).await);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "takes minutes; run it with --release"]
async fn full_with_agents() {
    assert_flat(&soak(100_000, Traffic::Agents).await);
}

#[derive(Clone, Copy, PartialEq)]
enum Traffic {
    Mixed,
    /// Streams in four APIs, most with tools, under `resume_agents`.
    Agents,
}

fn assert_flat(memory: &[u64]) {
    let quarter = |index: usize| {
        *memory.chunks(memory.len().div_ceil(4)).nth(index).unwrap().iter().max().unwrap()
    };
    println!("peak resident KB by quarter: {:?}", [0, 1, 2, 3].map(quarter));
    assert!(quarter(3) < quarter(1) * 11 / 10);
}

/// Goes on until every kind of fault has struck. Returns the gateway's memory after each fault.
async fn soak(requests: u64, traffic: Traffic) -> Vec<u64> {
    let mut fleet: [Mock; 4] = mocks(Config { record: false, ..Config::paced(0.5) });
    let urls = fleet
        .each_ref()
        .map(|mock| format!("{{id: 'p{}', url: '{}'}}", mock.addr().port(), mock.url()));
    let yaml = |backends: &[String]| {
        let timeouts = "stall_timeout: 3s, tool_stall_timeout: 3s, first_token_timeout: 20s";
        let server = format!(
            "{{{timeouts}, access_log: 'off', resume_agents: {}}}",
            traffic == Traffic::Agents
        );
        format!(
            "backends: [{}]\nserver: {server}\nscheduler: {{prefix_index_blocks: 20000}}",
            backends.join(", ")
        )
    };
    let dio = Arc::new(Dio::with_yaml(&yaml(&urls)).await);
    let (sent, stop) = (Arc::new(AtomicU64::new(0)), Arc::new(RwLock::new(false)));
    let clients: Vec<_> = (0..CLIENTS)
        .map(|_| tokio::spawn(client_loop(dio.clone(), traffic, sent.clone(), stop.clone())))
        .collect();

    // One fault at a time, so that a healthy backend exists and one re-send is enough.
    let (mut rng, mut memory) = (fastrand::Rng::with_seed(1), Vec::new());
    while sent.load(SeqCst) < requests || memory.len() < KINDS_OF_FAULT {
        // A fault on an idle engine would test nothing.
        let busiest = (0..fleet.len()).max_by_key(|&i| (fleet[i].stats().running, rng.u8(..)));
        let (victim, round) = (busiest.unwrap(), memory.len());
        let mock = &mut fleet[victim];
        let cycle = round / KINDS_OF_FAULT;
        match round % KINDS_OF_FAULT {
            0 => {
                mock.kill();
                sleep(Duration::from_millis(200)).await;
                mock.restart().unwrap();
            }
            1 => {
                let backends: Vec<_> = urls
                    .iter()
                    .filter(|url| cycle % 2 == 1 || **url != urls[victim])
                    .cloned()
                    .collect();
                std::fs::write(dio.path("dio.yaml"), yaml(&backends)).unwrap();
                assert!(tokio::task::block_in_place(|| dio.command(&["reload"])).status.success());
            }
            2 => {
                mock.inject(Fault::Hang);
                sleep(Duration::from_millis(if cycle.is_multiple_of(3) { 4000 } else { 300 }))
                    .await;
            }
            3 => mock.inject(Fault::Status([500, 503, 429][cycle % 3])),
            kind => mock.inject(Fault::AtToken(
                rng.usize(..12),
                [Break::Cut, Break::Error, Break::CleanEnd, Break::HalfEvent][kind - 4],
            )),
        }
        sleep(Duration::from_millis(200)).await;
        mock.heal();
        // Requests that spent their re-send on this fault end before the next.
        drop(stop.write().await);
        let settled = sent.load(SeqCst) + 6 * CLIENTS;
        until("traffic has moved on", async || sent.load(SeqCst) >= settled).await;
        memory.push(dio.resident_kb());
    }
    *stop.write().await = true;
    let mut not_resumable = 0;
    for client in clients {
        not_resumable += client.await.unwrap();
    }
    dio.until_idle().await;
    for gauge in ["dio_queue_depth", "dio_buffered_bytes", "dio_open_requests"] {
        until(gauge, async || dio.metric(gauge, "").await == 0.0).await;
    }
    until("the engines are idle", async || fleet.iter().all(|mock| mock.stats().running == 0))
        .await;
    let (retries, resumes) =
        (dio.metric("dio_retries_total", "").await, dio.metric("dio_resumes_total", "").await);
    let requests = sent.load(SeqCst);
    println!(
        "{requests} requests, {} faults, {retries} retries, {resumes} resumes, {not_resumable} not resumable",
        memory.len()
    );
    assert!(retries > 0.0 && resumes > 0.0);
    memory
}

/// A client holds `stop` for the length of each request. Returns how many were not resumable.
async fn client_loop(
    dio: Arc<Dio>,
    traffic: Traffic,
    sent: Arc<AtomicU64>,
    stop: Arc<RwLock<bool>>,
) -> u64 {
    let mut not_resumable = 0;
    loop {
        let stopped = stop.read().await;
        if *stopped {
            return not_resumable;
        }
        let number = sent.fetch_add(1, SeqCst);
        let mut rng = fastrand::Rng::with_seed(number);
        let size = if rng.u8(..50) == 0 { 20_000 } else { rng.usize(1..200) };
        let prompt = format!(
            "{}{number}. Reply in {} words.",
            format!("{} ", rng.u16(..500)).repeat(size),
            rng.usize(1..40)
        );
        if traffic == Traffic::Agents {
            let path = APIS[rng.usize(..APIS.len())];
            let tool =
                [None, Some("mock_call"), Some("mock_think"), Some("mock_think")][rng.usize(..4)];
            let request = turn_request(path, tool, &prompt);
            let reply = dio.send(path, &request).await;
            // vLLM cannot go on with text on Messages.
            if checked_turn(path, &request, &reply).error.is_some() {
                assert!(path == "/v1/messages" && tool.is_none(), "{reply:?}");
                not_resumable += 1;
            }
            continue;
        }
        let request = with(chat(&prompt), json!({"stream": rng.bool()}));
        match rng.u8(..20) {
            0 => drop(
                tokio::time::timeout(Duration::from_millis(rng.u64(..20)), dio.chat(&request))
                    .await,
            ),
            1 => assert_eq!(Reply::of(dio.post(CHAT).body("{")).await.status, 400),
            2 => {
                assert_eq!(dio.send("/v1/embeddings", &json!({"input": prompt})).await.status, 200)
            }
            3..6 => {
                let reply = dio.send("/api/chat", &request).await;
                assert!(
                    reply.text() == expected_text(&request)
                        && reply.events().pop().unwrap()["done"] == true,
                    "{reply:?}"
                );
            }
            _ => {
                let reply = dio.chat(&request).await;
                assert!(reply.answers(&request), "{reply:?}");
            }
        }
    }
}
