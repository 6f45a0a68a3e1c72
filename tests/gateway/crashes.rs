//! What survives `kill -9` and upgrades under load.

use std::fs;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use tokio::task::{JoinSet, block_in_place};
use tokio::time::sleep;

use crate::facts::{RESPONSES, stored_in};
use crate::operator::*;
use crate::support::*;

const WORKERS: u64 = 4;
const UPGRADES_BETWEEN_KILLS: u64 = 4;

/// Clients that send prompts of nearly one length, and store every third reply.
struct Traffic {
    seen: Arc<Seen>,
    workers: JoinSet<()>,
}

#[derive(Default)]
struct Seen {
    stop: AtomicBool,
    sent: AtomicU64,
    failed: AtomicU64,
    output_tokens: AtomicU64,
    answered_at: Mutex<Vec<Instant>>,
    ids: Mutex<Vec<String>>,
}

impl Traffic {
    fn start(url: &str) -> Self {
        let (seen, mut workers) = (Arc::<Seen>::default(), JoinSet::new());
        (0..WORKERS).for_each(|_| drop(workers.spawn(work(url.into(), seen.clone()))));
        Self { seen, workers }
    }

    async fn go_on(&self, requests: u64) {
        let goal = self.seen.sent.load(SeqCst) + requests;
        until("traffic has moved on", async || self.seen.sent.load(SeqCst) >= goal).await;
    }

    async fn stop(self) -> Arc<Seen> {
        self.seen.stop.store(true, SeqCst);
        self.workers.join_all().await;
        self.seen
    }
}

async fn work(url: String, seen: Arc<Seen>) {
    // An idle connection may close under a request as the old process exits.
    let http = client().pool_max_idle_per_host(0).build().unwrap();
    while !seen.stop.load(SeqCst) {
        let mut rng = fastrand::Rng::with_seed(seen.sent.fetch_add(1, SeqCst));
        let prompt = "x".repeat(if rng.u8(..10) == 0 { 1996 } else { 2000 });
        let (path, body) = match rng.u8(..3) {
            0 => (RESPONSES, json!({"input": prompt})),
            _ => (CHAT, chat(&prompt)),
        };
        let request = http.post(format!("{url}{path}")).bearer_auth("a");
        let request = request.json(&with(body, json!({"mock_tokens": 5})));
        let Ok(reply) =
            async { request.send().await?.error_for_status()?.json::<Value>().await }.await
        else {
            seen.failed.fetch_add(1, SeqCst);
            continue;
        };
        seen.answered_at.lock().unwrap().push(Instant::now());
        seen.output_tokens.fetch_add(5, SeqCst);
        if path == RESPONSES {
            seen.ids.lock().unwrap().push(reply["id"].as_str().unwrap().into());
        }
    }
}

/// Whether one of this gateway's processes has this id.
fn runs(dio: &Dio, pid: u32) -> bool {
    let command = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    command.contains(dio.dir.path().to_str().unwrap())
}

fn assert_all_have_owners(folder: &Path, ids: &[String]) {
    let database = rusqlite::Connection::open(folder.join("state.db")).unwrap();
    let mut find = database.prepare("SELECT 1 FROM owners WHERE key = ?").unwrap();
    for id in ids {
        assert!(find.exists([xxhash_rust::xxh3::xxh3_64(id.as_bytes()) as i64]).unwrap(), "{id}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn short_soak() {
    soak(3).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "takes minutes"]
async fn full_soak() {
    soak(200 / UPGRADES_BETWEEN_KILLS).await;
}

async fn soak(kills: u64) {
    let fleet: [Mock; 2] = mocks(Config { record: false, ..Config::paced(1.0) });
    let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let config = stored_in(folder.path(), &fleet, "threads: 2");
    let (mut dio, mut is_drained) = (Dio::with_yaml(&config).await, false);
    let (mut ids, mut answered, mut lost, mut longest_loss) = (Vec::new(), 0, 0, Duration::ZERO);
    for _ in 0..kills {
        let (before, successors) = (dio.used("requests"), dio.successors());
        let (traffic, mut pids) = (Traffic::start(&dio.url), vec![dio.child.id()]);
        for _ in 0..UPGRADES_BETWEEN_KILLS {
            traffic.go_on(rng.u64(10..60)).await;
            block_in_place(|| dio.ok(&["upgrade"]));
            pids.extend(block_in_place(|| pid_in(dio.dir.path())));
        }
        sleep(Duration::from_millis(rng.u64(..1500))).await;
        is_drained = !is_drained;
        block_in_place(|| {
            dio.ok(&["drain", "b1", if is_drained { "--timeout=60s" } else { "--undo" }])
        });
        sleep(Duration::from_millis(rng.u64(..2) * rng.u64(..300))).await;
        assert_eq!(traffic.seen.failed.load(SeqCst), 0);
        pids.into_iter().rev().filter(|&pid| runs(&dio, pid)).for_each(kill_if_it_runs);
        let (killed_at, seen) = (Instant::now(), traffic.stop().await);
        drop(successors);

        dio = Dio::spawn(Some(&config), &[]);
        assert_eq!(dio.backends().await[1]["drained"], is_drained);
        let (counted, answered_at) =
            (dio.used("requests") - before, seen.answered_at.lock().unwrap().clone());
        assert!(counted <= answered_at.len() as u64 + WORKERS);
        let loss = answered_at.get(counted as usize).map(|&first_lost| killed_at - first_lost);
        longest_loss = longest_loss.max(loss.unwrap_or_default());
        (answered, lost) = (
            answered + answered_at.len(),
            lost + answered_at.len().saturating_sub(counted as usize),
        );
        ids.append(&mut seen.ids.lock().unwrap());
        assert_all_have_owners(folder.path(), &ids);
        let used = dio.used("requests");
        dio.assert_only_a_owns(ids.last().unwrap()).await;
        dio.until_used(used + 1).await;
    }
    println!(
        "{kills} kills, {} upgrades, {answered} replies, {} owners; \
         the usage of {lost} was lost, of at most the last {longest_loss:?}",
        kills * UPGRADES_BETWEEN_KILLS,
        ids.len()
    );
    assert!(longest_loss < Duration::from_secs(1));
}

/// One that was draining may have exited by now.
fn kill_if_it_runs(pid: u32) {
    let _ = rustix::process::kill_process(
        rustix::process::Pid::from_raw(pid as i32).unwrap(),
        Signal::KILL,
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs the binary of dio 0.6.0, named by OLD_DIO"]
async fn a_running_0_6_0_with_a_diverged_predictor_upgrades_under_load() {
    let fleet: [Mock; 2] = mocks(Config { record: false, ..Config::paced(1.0) });
    let (folder, old) = (tempfile::tempdir().unwrap(), std::env::var("OLD_DIO").unwrap());
    let (config, link) = (stored_in(folder.path(), &fleet, ""), folder.path().join("dio"));
    let install = |binary: &str| {
        let _ = fs::remove_file(&link);
        std::os::unix::fs::symlink(binary, &link).unwrap();
    };
    let start = || Dio::spawn_with(std::process::Command::new(&link), Some(&config), &[]);
    let files = || {
        ["state", "state.usage", "state.history"]
            .map(|it| fs::read_to_string(folder.path().join(it)).unwrap())
    };
    install(&old);
    let dio = start().all_up().await;
    dio.store_response().await;
    dio.stop_successor().await;
    // How soon uniform prompts make it overflow is a matter of luck, so it starts on the brink.
    let body = files()[0]
        .split_once('\n')
        .unwrap()
        .1
        .replace("\"covariance\":[[", "\"covariance\":[[1e308,0],[0,1e308]],\"was\":[[");
    let header = format!("dio-state 1 {:08x}", crc32fast::hash(body.as_bytes()));
    fs::write(folder.path().join("state"), format!("{header}\n{body}")).unwrap();

    let mut dio = start().all_up().await;
    let (_successors, traffic) = (dio.successors(), Traffic::start(&dio.url));
    traffic.go_on(300).await;
    block_in_place(|| {
        let mut drain = std::process::Command::new(&old);
        assert!(
            drain
                .args(["drain", "b1", "--runtime-dir"])
                .arg(dio.path(""))
                .status()
                .unwrap()
                .success()
        );
        assert!(dio.fails(&["usage", "--by", "month"]).contains("dio upgrade"));
        assert_eq!(dio.ok(&["usage", "--client", "nobody", "--json"]).trim(), "[]");
    });
    assert!(files()[0].contains("\"covariance\":[[null"));
    let long = json!({"input": "x", "mock_tokens": 6000, "stream": true});
    let long = dio.post(RESPONSES).bearer_auth("a").json(&long).send().await.unwrap();
    install(env!("CARGO_BIN_EXE_dio"));
    block_in_place(|| dio.ok(&["upgrade"]));
    let left = files();
    traffic.go_on(300).await;
    let seen = traffic.stop().await;
    assert_eq!(seen.failed.load(SeqCst), 0);
    assert!(
        dio.fails(&["drain", "b0", "--force", "--timeout=300ms"]).contains("still has 1 in flight")
    );
    dio.ok(&["drain", "b0", "--undo"]);
    // The old process still has the long reply, and only a running gateway can take its count.
    dio.stop_successor().await;
    let long = Reply::read(long).await.events()[0]["response"]["id"].as_str().unwrap().to_owned();
    dio.exits_cleanly().await;

    let (dio, sent) = (start(), seen.sent.load(SeqCst));
    assert_eq!(dio.backends().await[1]["state"], "drained");
    assert_eq!(
        (dio.used("requests"), dio.used("output_tokens")),
        (sent + 2, seen.output_tokens.load(SeqCst) + 6002)
    );
    let ids = seen.ids.lock().unwrap().clone();
    assert_all_have_owners(folder.path(), &ids);
    dio.assert_only_a_owns(&ids[0]).await;
    dio.assert_only_a_owns(&long).await;
    assert!(files() == left);

    // Back, which takes a restart, and forward again.
    dio.until_used(sent + 4).await;
    install(&old);
    assert!(block_in_place(|| dio.fails(&["upgrade"])).contains("to go back"));
    dio.stop_successor().await;
    let dio = start().all_up().await;
    let _successors = dio.successors();
    let id = dio.store_response().await;
    install(env!("CARGO_BIN_EXE_dio"));
    block_in_place(|| dio.ok(&["upgrade"]));
    dio.until_used(sent + 5).await;
    dio.assert_only_a_owns(&id).await;
    println!("{sent} requests, none failed and each counted once");
}
