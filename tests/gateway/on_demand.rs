//! Engines that take turns on a device: by their sleep routes, by commands, and as processes of dio's.

use std::path::Path;

use futures_util::future::join_all;
use rustix::process::Signal;

use crate::operator::*;
use crate::support::*;

fn asking(model: &str) -> Value {
    with(chat("hello"), json!({"model": model}))
}

fn config(backends: impl IntoIterator<Item = Value>, rest: &str) -> String {
    format!("backends: {}\n{rest}\n", Value::from_iter(backends))
}

fn backend(model: &str, url: &str, on_demand: Value) -> Value {
    json!({"id": model, "url": url, "models": [model], "devices": ["gpu"], "on_demand": on_demand})
}

fn sleepers<const N: usize>(models: [&str; N]) -> ([Mock; N], [Value; N]) {
    let mocks = models
        .map(|it| Mock::start(Config::instant().serving(&[it]).sleeping(50.0, 10.0)).unwrap());
    let backends =
        std::array::from_fn(|at| backend(models[at], &mocks[at].url(), json!({"sleep": true})));
    (mocks, backends)
}

/// An engine that is a process of its own, which leaves its port and its pid in `folder`.
struct Program<'a> {
    folder: &'a Path,
    model: &'a str,
}

impl Program<'_> {
    fn port(&self) -> u16 {
        let file = self.folder.join(format!("{}.port", self.model));
        if !file.exists() {
            // Below the ports that the kernel hands out, which another test could be given meanwhile.
            let is_free = |port: &u16| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok();
            let port = std::iter::repeat_with(|| fastrand::u16(10_000..20_000)).find(is_free);
            std::fs::write(&file, port.unwrap().to_string()).unwrap();
        }
        std::fs::read_to_string(file).unwrap().parse().unwrap()
    }

    fn command(&self) -> String {
        let (dio, Self { folder, model }) = (env!("CARGO_BIN_EXE_dio"), self);
        // It ends by itself, should the test fail.
        format!(
            "timeout --foreground 200 sh -c 'echo $$ >{folder:?}/{model}; exec {dio} mock -p $PORT --model $MODEL_ID --step-ms 1'"
        )
    }

    fn backend(&self, on_demand: Value) -> Value {
        backend(self.model, &format!("127.0.0.1:{}", self.port()), on_demand)
    }

    fn kept(&self) -> Value {
        self.backend(json!({"run": self.command()}))
    }

    fn pid(&self) -> Option<u32> {
        let pid =
            std::fs::read_to_string(self.folder.join(self.model)).ok()?.trim().parse().ok()?;
        std::fs::read_to_string(format!("/proc/{pid}/stat"))
            .is_ok_and(|it| !it.contains(") Z "))
            .then_some(pid)
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        self.pid().into_iter().for_each(|pid| signal(pid, Signal::KILL));
    }
}

impl Dio {
    async fn states(&self) -> Vec<String> {
        self.backends().await.iter().map(|it| it["state"].as_str().unwrap().into()).collect()
    }

    async fn until_states(&self, states: &[&str]) {
        until(&format!("they are {states:?}"), async || self.states().await == states).await;
    }

    async fn is_served(&self, model: &str) {
        let reply = self.send_as("none", CHAT, &asking(model)).await;
        assert!(reply.answers(&asking(model)) && reply.backend() == model, "{reply:?}");
    }

    /// The message of its 503.
    async fn is_refused(&self, model: &str) -> String {
        let reply = self.chat(&asking(model)).await;
        assert!(reply.status == 503 && !reply.header("retry-after").is_empty(), "{reply:?}");
        reply.json()["error"]["message"].as_str().unwrap().into()
    }
}

#[tokio::test]
async fn sleepers_take_turns_and_resting_is_no_fault() {
    let (mocks, backends) = sleepers(["a", "b", "c"]);
    let dio = Dio::spawn(Some(&config(backends, "admission: {queue_timeout: 30s}")), &[]);
    dio.until_states(&["asleep"; 3]).await;
    assert_eq!(Reply::of(dio.get("/health")).await.json()["status"], "ok");
    assert_eq!(Reply::of(dio.get("/v1/models")).await.json()["data"].as_array().unwrap().len(), 3);
    assert_eq!(Reply::of(dio.get("/favicon.ico")).await.status, 404);
    assert_eq!(Reply::of(dio.get("/v1/models/a")).await.status, 200);
    assert!(mocks.iter().all(Mock::is_asleep));

    for _ in 0..3 {
        join_all(["a", "b", "c", "a", "b", "c"].map(|model| dio.is_served(model))).await;
        assert_eq!(mocks.iter().filter(|it| !it.is_asleep()).count(), 1);
    }
    assert!(mocks.iter().all(|it| it.stats().held_asleep == 0 && it.stats().aborted == 0));
    let sleeps = mocks.iter().flat_map(Mock::probes).filter(|it| it.path.starts_with("/sleep"));
    assert!(
        Vec::from_iter(sleeps)
            .iter()
            .all(|it| it.path.ends_with("?level=1&mode=wait&reset_connector=false"))
    );
    assert!(dio.status(&[]).contains("IN MEMORY") && dio.metric("dio_backend_up", "").await == 3.0);
    until("it is an event", async || dio.ok(&["events"]).contains("to make room for")).await;
    assert!(!dio.log().contains("WARN"), "{}", dio.log());
}

#[tokio::test]
async fn a_stream_ends_before_its_engine_rests_and_a_waiter_is_told_why() {
    let (mocks, backends) = sleepers(["mock-model", "b"]);
    let dio = Dio::spawn(Some(&config(backends, "server: {stream_keep_alive: 100ms}")), &[]);
    dio.until_states(&["asleep"; 2]).await;
    let held = dio.hold_stream(&mocks[0]).await;
    let request = with(asking("b"), json!({"stream": true}));
    let waiting = dio.post(CHAT).header("x-request-id", "w").json(&request).send().await.unwrap();
    dio.until_states(&["draining", "waking"]).await;
    assert!(dio.status(&[]).contains("1 waiting for b"));
    assert!(dio.ok(&["explain", "w"]).contains("making room") && !mocks[0].is_asleep());
    mocks[0].heal();
    held.ends_whole().await;
    let reply = Reply::read(waiting).await;
    assert!(
        reply.answers(&request) && reply.body.contains(": dio: other models are making room"),
        "{reply:?}"
    );
    assert!(!reply.header("x-dio-waiting").is_empty());
    until("its story is told", async || {
        dio.ok(&["explain", "w"]).contains("for its model to wake")
    })
    .await;
}

#[tokio::test]
async fn by_hand_and_by_idleness() {
    let (mocks, mut backends) = sleepers(["a", "b"]);
    backends[1]["on_demand"]["idle_timeout"] = "300ms".into();
    let dio = Dio::spawn(Some(&config(backends, "")), &[]);
    dio.until_states(&["asleep"; 2]).await;
    assert!(dio.ok(&["wake", "a"]).contains("a is awake on a") && !mocks[0].is_asleep());
    assert!(dio.ok(&["rest", "a"]).contains("a rests") && mocks[0].is_asleep());
    assert!(dio.fails(&["wake", "z"]).contains("there are: a, b"));
    dio.is_served("b").await;
    dio.until_states(&["asleep"; 2]).await;
    dio.post("/api/generate").json(&json!({"model": "a"})).send().await.unwrap();
    until("Ollama's order to load has woken it", async || !mocks[0].is_asleep()).await;
}

#[tokio::test]
async fn an_engine_that_somebody_else_woke_is_rested_before_another_wakes() {
    let (mocks, backends) = sleepers(["a", "b"]);
    let dio = Dio::spawn(Some(&config(backends, "scheduler: {health_interval_s: 600}")), &[]);
    dio.until_states(&["asleep"; 2]).await;
    dio.client.post(mocks[0].url() + "/wake_up").send().await.unwrap();
    dio.is_served("b").await;
    assert!(mocks[0].is_asleep());
}

#[tokio::test]
async fn a_deep_sleep_is_left_by_reloading_the_weights() {
    let ([mock], backends) = sleepers(["a"]);
    mock.stub(
        "/metrics",
        200,
        "text/plain",
        "vllm:engine_sleep_state{sleep_state=\"discard_all\"} 1.0\n",
    );
    Dio::spawn(Some(&config(backends, "")), &[]).is_served("a").await;
    let paths = Vec::from_iter(mock.requests().into_iter().map(|it| it.path));
    assert_eq!(paths, ["/collective_rpc", "/reset_prefix_cache", CHAT]);
}

#[tokio::test]
async fn one_that_will_not_sleep_keeps_its_device_and_serves() {
    let ([first, second], backends) = sleepers(["a", "b"]);
    let dio = Dio::spawn(Some(&config(backends, "")), &[]);
    dio.is_served("a").await;
    first.stub("/sleep", 500, "text/plain", "secret trouble");
    let message = dio.is_refused("b").await;
    assert!(
        message.contains("`a` would not rest") && !message.contains("secret") && second.is_asleep()
    );
    assert!(dio.status(&[]).contains("secret trouble"));
    dio.is_served("a").await;
    first.heal();
    assert!(dio.ok(&["wake", "b"]).contains("is awake"));
}

#[tokio::test]
async fn one_that_agrees_to_sleep_and_stays_awake_is_found_out_and_serves() {
    let ([first, second], backends) = sleepers(["a", "b"]);
    let dio = Dio::spawn(Some(&config(backends, "")), &[]);
    dio.is_served("a").await;
    first.stub("/sleep", 200, "text/plain", "");
    assert!(dio.is_refused("b").await.contains("`a` would not rest") && second.is_asleep());
    assert!(dio.status(&[]).contains("still awake"));
    dio.is_served("a").await;
}

#[tokio::test]
async fn commands_and_urls_start_and_stop_engines() {
    let (folder, [webhook]) = (tempfile::tempdir().unwrap(), mocks(Config::instant()));
    let [a, b] = ["a", "b"].map(|model| Program { folder: folder.path(), model });
    let hooks = |it: &Program<'_>| {
        let start = format!("env >{:?}/env; {} >/dev/null 2>&1 &", it.folder, it.command());
        it.backend(
            json!({"start": start, "stop": format!("kill $(cat {:?}/{})", it.folder, it.model)}),
        )
    };
    webhook.stub("/start", 502, "text/plain", "no such host");
    let by_url = backend(
        "c",
        "127.0.0.1:9",
        json!({"start": webhook.url() + "/start?token=t", "stop": webhook.url() + "/stop"}),
    );
    let mut command = dio();
    command.env("DIO_ADMIN_KEY", "secret");
    let mut dio = Dio::spawn_with(command, Some(&config([hooks(&a), hooks(&b), by_url], "")), &[]);
    dio.admin_key = Some("secret".into());
    dio.is_served("a").await;
    dio.is_served("b").await;
    assert!(
        a.pid().is_none()
            && !std::fs::read_to_string(folder.path().join("env")).unwrap().contains("secret")
    );
    signal(b.pid().unwrap(), Signal::KILL);
    dio.is_served("b").await;
    assert!(dio.is_refused("c").await.contains("its `start` was answered with 502"));
    dio.until_states(&["stopped", "stopped", "failed"]).await;
    assert_eq!(
        Vec::from_iter(webhook.requests().into_iter().map(|it| it.path)),
        ["/start?token=t", "/stop"]
    );
}

#[tokio::test]
async fn a_process_outlasts_an_upgrade_and_a_crash_and_ends_with_the_gateway() {
    let folder = tempfile::tempdir().unwrap();
    let [a, b, own] = ["a", "b", "own"].map(|model| Program { folder: folder.path(), model });
    let listen = format!("127.0.0.1:{}", own.port());
    let args = ["--listen", &listen, "--admin-listen", "off"];
    let mut first = Dio::spawn(Some(&config([a.kept(), b.kept()], "")), &args);
    let successors = first.successors();
    first.is_served("a").await;
    until("its output is logged", async || first.log().contains("engine a: listening on")).await;
    let pid = a.pid().unwrap();
    first.ok(&["upgrade"]);
    first.exits_cleanly().await;
    first.is_served("a").await;
    assert_eq!(a.pid(), Some(pid));

    drop(successors);
    until("its port is free", async || std::net::TcpListener::bind(&listen).is_ok()).await;
    let mut again = dio();
    again
        .arg("serve")
        .args(args)
        .arg("-c")
        .arg(first.path("dio.yaml"))
        .arg("--runtime-dir")
        .arg(first.dir.path());
    first.child = again
        .stdout(std::process::Stdio::null())
        .stderr(std::process::Stdio::null())
        .spawn()
        .unwrap();
    until("it serves", async || pid_in(first.dir.path()).is_some()).await;
    first.is_served("a").await;
    assert_eq!(a.pid(), Some(pid));
    first.is_served("b").await;
    assert_eq!(a.pid(), None);
    signal(first.child.id(), Signal::TERM);
    first.exits_cleanly().await;
    assert_eq!(b.pid(), None);
}

#[tokio::test]
async fn a_process_that_fails_hangs_or_exits_is_named_with_its_last_output() {
    let folder = tempfile::tempdir().unwrap();
    let [good, broken, hung] =
        ["good", "broken", "hung"].map(|model| Program { folder: folder.path(), model });
    let backends = [
        good.kept(),
        broken.backend(json!({"run": "echo out of memory >&2; exit 3"})),
        hung.backend(json!({"run": "echo loading; sleep 200", "start_timeout": "500ms"})),
    ];
    let dio = Dio::spawn(Some(&config(backends, "models: {fallbacks: {hung: [good]}}")), &[]);
    let message = dio.is_refused("broken").await;
    assert!(
        message.ends_with("backend `broken` failed: its process ended with status 3"),
        "{message}"
    );
    assert_eq!(dio.chat(&asking("hung")).await.header("x-dio-fallback"), "good");
    signal(good.pid().unwrap(), Signal::KILL);
    dio.is_served("good").await;
    let said = [
        "status 3; its last output: out of memory",
        "not ready after 500ms; its last output: loading",
        "good has exited",
    ];
    until("all are events", async || said.iter().all(|it| dio.ok(&["events"]).contains(it))).await;
    assert!(dio.fails(&["wake", "broken"]).contains("out of memory"));
}

#[tokio::test]
async fn a_process_whose_backend_a_reload_removes_ends_before_its_successor_starts() {
    let folder = tempfile::tempdir().unwrap();
    let [a, b] = ["a", "b"].map(|model| Program { folder: folder.path(), model });
    let dio = Dio::spawn(Some(&config([a.kept()], "")), &[]);
    dio.is_served("a").await;
    dio.rewrite(&config([b.kept()], ""));
    dio.ok(&["reload"]);
    dio.is_served("b").await;
    assert_eq!(a.pid(), None);
}

#[tokio::test]
async fn a_process_never_answers_for_the_model_that_has_taken_its_port() {
    for change in ["reload", "upgrade"] {
        let folder = tempfile::tempdir().unwrap();
        let [a, b] = ["a", "b"].map(|model| Program { folder: folder.path(), model });
        let dio = Dio::spawn(Some(&config([a.kept()], "")), &[]);
        let _successors = dio.successors();
        dio.is_served("a").await;
        dio.rewrite(&config([with(b.kept(), json!({"url": a.kept()["url"]}))], ""));
        dio.ok(&[change]);
        dio.is_served("b").await;
        assert!(a.pid().is_none() && b.pid().is_some(), "{change}");
    }
}

#[tokio::test]
async fn a_reload_that_shrinks_a_device_rests_what_was_used_longest_ago() {
    let (_mocks, backends) = sleepers(["a", "b"]);
    let backends = backends.map(|it| with(it, json!({"memory": "40GiB"})));
    let dio = Dio::spawn(Some(&config(backends.clone(), "devices: {gpu: 80GiB}")), &[]);
    dio.is_served("b").await;
    dio.is_served("a").await;
    dio.rewrite(&config(backends, "devices: {gpu: 60GiB}"));
    dio.ok(&["reload"]);
    dio.until_states(&["up", "asleep"]).await;
}

#[tokio::test]
async fn a_hung_start_is_called_off_by_hand_or_by_a_new_command() {
    let folder = tempfile::tempdir().unwrap();
    let a = Program { folder: folder.path(), model: "a" };
    let dio = Dio::spawn(Some(&config([a.backend(json!({"run": "sleep 200"}))], "")), &[]);
    dio.until_states(&["stopped"]).await;
    assert!(dio.fails(&["wake", "a", "--timeout", "300ms"]).contains("not done yet"));
    dio.until_states(&["waking"]).await;
    assert!(dio.ok(&["rest", "a"]).contains("a rests"));
    let mend = async {
        dio.until_states(&["waking"]).await;
        dio.rewrite(&config([a.kept()], ""));
        dio.ok(&["reload"]);
    };
    tokio::join!(dio.is_served("a"), mend);
}

#[tokio::test]
async fn a_reload_that_adds_an_awake_engine_to_a_full_device_rests_one() {
    let (mocks, backends) = sleepers(["a", "b"]);
    let dio = Dio::spawn(Some(&config([backends[0].clone()], "")), &[]);
    dio.is_served("a").await;
    dio.client.post(mocks[1].url() + "/wake_up").send().await.unwrap();
    dio.rewrite(&config(backends, ""));
    dio.ok(&["reload"]);
    dio.until_states(&["asleep", "up"]).await;
}

#[tokio::test]
async fn a_start_is_undone_when_its_backend_is_removed() {
    let folder = tempfile::tempdir().unwrap();
    let [a, b] = ["a", "b"].map(|model| Program { folder: folder.path(), model });
    let [started, stopped] = ["started", "stopped"].map(|it| folder.path().join(it));
    let (start, stop) = (format!("touch {started:?}; sleep 200"), format!("touch {stopped:?}"));
    let hung = a.backend(json!({"start": start, "stop": stop}));
    let dio = Dio::spawn(Some(&config([hung, b.kept()], "")), &[]);
    dio.fails(&["wake", "a", "--timeout", "100ms"]);
    until("it is being started", async || started.exists()).await;
    dio.rewrite(&config([b.kept()], ""));
    dio.ok(&["reload"]);
    until("it is stopped", async || stopped.exists()).await;
}

#[tokio::test]
async fn a_stranger_on_the_port_of_a_process_gets_no_request() {
    let [stranger] = mocks(Config::instant());
    let ours = backend("ours", &stranger.url(), json!({"run": "sleep 60"}));
    let dio = Dio::spawn(Some(&config([ours], "")), &[]);
    dio.until_states(&["stopped"]).await;
    let why = dio.is_refused("ours").await;
    assert!(why.contains("its port is taken by another server"), "{why}");
    assert_eq!(stranger.stats().requests, 0);
}
