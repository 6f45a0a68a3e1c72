//! Usage equals what the engines reported, through faults, reloads, upgrades and a restart.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use tokio::task::{JoinSet, block_in_place};
use tokio::time::sleep;

use crate::operator::*;
use crate::support::*;

const WORKERS_EACH: u64 = 6;
const KINDS_OF_CHANGE: u64 = 6;

/// A client's counts, summed over days and models.
fn counts(dio: &Dio, client: &str) -> impl Fn(&str) -> u64 + use<> {
    let rows: Vec<Value> =
        serde_json::from_str(&dio.ok(&["usage", "--json", "--client", client])).unwrap();
    move |name| rows.iter().map(|row| row[name].as_u64().unwrap()).sum()
}

#[tokio::test]
async fn a_client_that_hangs_up_pays_an_estimate_of_what_was_made() {
    let fleet = mocks::<1>(Config::instant());
    let dio = Dio::with_yaml(&yaml(&fleet, &[0], "clients: [{name: '=a', keys: [a]}]")).await;
    fleet[0].inject(Fault::AtToken(40, Break::Stall));
    let request = streamed(&"word ".repeat(80), 99);
    let (mut reply, mut text) =
        (dio.post(CHAT).bearer_auth("a").json(&request).send().await.unwrap(), Vec::new());
    while text.windows(9).filter(|it| it == b"\"content\"").count() <= 40 {
        text.extend(reply.chunk().await.unwrap().unwrap());
    }
    drop(reply);
    until("it is counted", async || dio.metric("dio_client_requests_total", "=a").await == 1.0)
        .await;
    let count = counts(&dio, "=a");
    assert!(
        (30..=50).contains(&count("output_tokens")) && (90..=110).contains(&count("prompt_tokens"))
    );
    for kind in ["requests", "prompt_tokens", "output_tokens"] {
        assert_eq!(count(kind), count(&format!("estimated_{kind}")));
    }
    assert_eq!(dio.metric("dio_client_tokens_total", "source=\"engine\"").await, 0.0);
    assert!(dio.ok(&["usage", "--csv"]).contains(r#","'=a","mock-model",1,0,"#));
    assert!(
        dio.ok(&["usage", "--to", "2001-01-01"])
            .lines()
            .eq(dio.ok(&["usage", "--client", "b"]).lines())
    );
    until("it is logged", async || dio.log().contains("estimated=true")).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn short_soak() {
    soak(1500).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "takes minutes; run it with --release"]
async fn full_soak() {
    soak(100_000).await;
}

/// What one client's replies said.
#[derive(Default)]
struct Told {
    sent: AtomicU64,
    prompt: AtomicU64,
    output: AtomicU64,
}

async fn soak(requests: u64) {
    let mut fleet: [Mock; 3] = mocks(Config { record: false, ..Config::paced(1.0) });
    let folder = tempfile::tempdir().unwrap();
    let limits = format!("max_concurrent: {WORKERS_EACH}, tokens_per_minute: 1e12");
    let rest = format!(
        "server: {{state_file: {}/state, access_log: 'off'}}\nclients:\n\
        - {{name: whole, keys: [whole], priority: batch, {limits}}}\n\
        - {{name: streams, keys: [streams], {limits}}}\n- {{name: impatient, keys: [impatient]}}",
        folder.path().display()
    );
    let config = yaml(&fleet, &[0, 1, 2], &rest);
    let dio = Arc::new(Dio::with_yaml(&config).await);
    let _successors = dio.successors();
    let (stop, mut workers) = (Arc::new(AtomicBool::new(false)), JoinSet::new());
    let told = ["whole", "streams", "impatient"].map(|name| (name, Arc::<Told>::default()));
    for (name, told) in told.iter().flat_map(|it| (0..WORKERS_EACH).map(move |_| it)) {
        workers.spawn(work(dio.clone(), name, told.clone(), stop.clone()));
    }
    let (sent, mut changes) = (|| told.iter().map(|(_, it)| it.sent.load(SeqCst)).sum::<u64>(), 0);
    while sent() < requests || changes < 2 * KINDS_OF_CHANGE {
        let mock = fleet.iter_mut().max_by_key(|mock| mock.stats().running).unwrap();
        match changes % KINDS_OF_CHANGE {
            0 => drop(block_in_place(|| dio.ok(&["reload"]))),
            1 | 4 => drop(block_in_place(|| dio.ok(&["upgrade"]))),
            2 => mock.inject_times(Fault::AtToken(5, Break::Cut), 1),
            3 => mock.inject_times(Fault::Status(500), 1),
            _ => {
                mock.kill();
                mock.restart().unwrap();
            }
        }
        changes += 1;
        let settled = sent() + 20 * WORKERS_EACH;
        until("traffic has moved on", async || sent() >= settled).await;
        sleep(Duration::from_millis(100)).await;
    }
    stop.store(true, SeqCst);
    workers.join_all().await;

    let is_counted =
        |(name, told): &(&str, Arc<Told>)| counts(&dio, name)("requests") == told.sent.load(SeqCst);
    until("the old processes have reported", async || told[..2].iter().all(is_counted)).await;
    dio.until_idle().await;
    let [whole, streams, impatient] = told.each_ref().map(|(name, _)| counts(&dio, name));
    let said = |at: usize| [&told[at].1.prompt, &told[at].1.output].map(|sum| sum.load(SeqCst));
    assert_eq!(
        ([whole("prompt_tokens"), whole("output_tokens")], whole("estimated_requests")),
        (said(0), 0)
    );
    let billed = [streams("prompt_tokens"), streams("output_tokens")];
    assert_eq!((billed, streams("estimated_prompt_tokens")), (said(1), 0));
    assert!(impatient("estimated_requests") > 0);
    let status = dio.admin("/debug/status").await.json();
    assert!(
        status["clients"]["busiest"].as_array().unwrap().iter().all(|client| client["open"] == 0)
    );

    let before = dio.ok(&["usage"]);
    println!("{} requests, {changes} faults, reloads and upgrades\n{before}", sent());
    dio.stop_successor().await;
    assert_eq!(Dio::spawn(Some(&config), &[]).ok(&["usage"]), before);
}

async fn work(dio: Arc<Dio>, name: &str, told: Arc<Told>, stop: Arc<AtomicBool>) {
    // An idle connection may close under a request as the old process exits.
    let http = client().pool_max_idle_per_host(0).build().unwrap();
    while !stop.load(SeqCst) {
        let mut rng = fastrand::Rng::with_seed(told.sent.fetch_add(1, SeqCst));
        let mut request = with(
            chat(&"word ".repeat(rng.usize(1..200))),
            json!({"mock_tokens": rng.usize(8..40)}),
        );
        if name == "streams" || (name == "impatient" && rng.bool()) {
            request =
                with(request, json!({"stream": true, "stream_options": {"include_usage": true}}));
        }
        let asked =
            Reply::of(http.post(format!("{}{CHAT}", dio.url)).bearer_auth(name).json(&request));
        if name == "impatient" {
            drop(tokio::time::timeout(Duration::from_millis(rng.u64(5..40)), asked).await);
            // On a busy machine, a backend would get only these, and be taken for hung.
            sleep(Duration::from_millis(200)).await;
            continue;
        }
        let reply = asked.await;
        assert!(reply.answers(&request), "{reply:?}");
        let usage = &reply.events().pop().unwrap()["usage"];
        told.prompt.fetch_add(usage["prompt_tokens"].as_u64().unwrap(), SeqCst);
        told.output.fetch_add(usage["completion_tokens"].as_u64().unwrap(), SeqCst);
    }
}
