//! Reload, drain, upgrade, stop and restart.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixDatagram;
use std::process::{Command, Stdio};

use rustix::process::Signal;

use crate::admin::{ADMIN_KEY, post_as_admin};
use crate::operator::*;
use crate::support::*;

#[tokio::test]
async fn a_reload_keeps_what_stays_and_lets_what_leaves_finish() {
    let mocks = mocks::<2>(Config::instant());
    let gateway = Dio::with_yaml(&yaml(&mocks, &[0], "")).await;
    gateway.chat(&streamed("teach it", 100)).await;
    let held = gateway.hold_stream(&mocks[0]).await;

    gateway.rewrite(&yaml(&mocks, &[0, 1], "server: {threads: 3}"));
    let said = gateway.ok(&["reload"]);
    assert!(
        said.contains("added b1") && said.contains("threads changes only with `dio upgrade`"),
        "{said}"
    );
    let backends = gateway.backends().await;
    assert!(backends[0]["decode_ms"].is_number());
    assert_eq!((&backends[0]["in_flight"], &backends[1]["state"]), (&json!(1), &json!("up")));

    gateway.rewrite(&yaml(&mocks, &[1], ""));
    signal(gateway.child.id(), Signal::HUP);
    until("b0 is gone", async || gateway.ids().await == ["b1"]).await;
    mocks[0].heal();
    held.ends_whole().await;
}

#[tokio::test]
async fn a_broken_reload_changes_nothing() {
    let mocks = mocks::<2>(Config::instant());
    let gateway = Dio::with_yaml(&yaml(&mocks, &[0], "")).await;
    for (broken, cause) in
        [("schedular: {}", "dio.yaml:2"), ("server: {access_log: no/such/file}", "no/such/file")]
    {
        gateway.rewrite(&yaml(&mocks, &[1], broken));
        assert!(gateway.fails(&["reload"]).contains(cause));
        assert_eq!(gateway.chat(&chat("hi")).await.backend(), "b0");
    }
    assert_eq!(gateway.metric("dio_changes_total", "failed").await, 2.0);
}

#[tokio::test]
async fn watching_follows_the_link_swap_of_a_config_map() {
    let mocks = mocks::<2>(Config::instant());
    let volume = tempfile::tempdir().unwrap();
    let at = |name: &str| volume.path().join(name);
    let publish = |index: usize| {
        let version = format!("..v{index}");
        std::fs::create_dir(at(&version)).unwrap();
        std::fs::write(at(&version).join("dio.yaml"), yaml(&mocks, &[index], "")).unwrap();
        symlink(version, at("..data_tmp")).unwrap();
        std::fs::rename(at("..data_tmp"), at("..data")).unwrap();
    };
    publish(0);
    symlink("..data/dio.yaml", at("dio.yaml")).unwrap();
    let gateway = Dio::with_args(&["--watch", "-c", at("dio.yaml").to_str().unwrap()]).await;
    publish(1);
    until("the change is applied", async || gateway.ids().await == ["b1"]).await;
}

#[tokio::test]
async fn drain_waits_until_the_backend_is_idle() {
    let [mock] = mocks(Config::instant());
    let gateway = Dio::start(&[&mock], &[]).await;
    assert!(gateway.fails(&["drain", "b7"]).contains("there are: b0"));
    let held = gateway.hold_stream(&mock).await;
    assert!(
        gateway
            .fails(&["drain", "b0", "--force", "--timeout", "50ms"])
            .contains("still has 1 in flight")
    );
    assert_eq!(gateway.chat(&chat("hi")).await.status, 503);
    mock.heal();
    gateway.ok(&["drain", "b0", "--force"]);
    held.ends_whole().await;
    gateway.ok(&["drain", "b0", "--undo"]);
    assert_eq!(gateway.chat(&chat("hi")).await.status, 200);
}

#[tokio::test]
async fn upgrades_pass_on_marks_additions_and_load_while_the_old_process_drains() {
    let [busy, added] = mocks(Config::instant());
    let mut gateway = Dio::start(&[&busy], &["--admin-key", ADMIN_KEY]).await;
    let _successors = gateway.successors();
    gateway.chat(&streamed("teach it", 100)).await;
    let held = gateway.hold_stream(&busy).await;
    post_as_admin(&gateway, "/debug/backends", &json!({"id": "late", "base_url": added.url()}))
        .await;
    gateway.ok(&["drain", "late"]);
    let before = gateway.backends().await;

    for _ in 0..2 {
        gateway.ok(&["upgrade"]);
        let status: Value = serde_json::from_str(&gateway.status(&["--json"])).unwrap();
        assert_ne!(status["pid"], gateway.child.id());
        for field in ["id", "state", "models", "in_flight"] {
            for (index, old) in before.iter().enumerate() {
                assert_eq!(status["backends"][index][field], old[field], "{field}");
            }
        }
        // It is null until something is learned, and this process has served nothing.
        assert!(status["backends"][0]["decode_ms"].is_number());
    }
    assert!(gateway.child.try_wait().unwrap().is_none());
    busy.heal();
    held.ends_whole().await;
    gateway.exits_cleanly().await;
    gateway.ok(&["drain", "b0", "--force", "--timeout", "60s"]);
}

#[tokio::test]
async fn a_drain_just_after_an_upgrade_holds_for_the_old_processs_queue() {
    let [a, b] = mocks(Config::instant());
    let backend = |id, mock: &Mock| json!({"id": id, "url": mock.url(), "max_conns": 1});
    let gateway =
        Dio::with_yaml(&json!({"backends": [backend("a", &a), backend("b", &b)]}).to_string())
            .await;
    let _successors = gateway.successors();
    b.inject(Fault::AtToken(3, Break::Stall));
    let held = [gateway.hold_stream(&a).await, gateway.hold_stream(&a).await];
    let queued = tokio::spawn(Reply::of(gateway.post(CHAT).json(&chat("waits"))));
    until("it waits", async || gateway.metric("dio_queue_depth", "").await == 1.0).await;

    gateway.ok(&["upgrade"]);
    assert!(gateway.fails(&["drain", "a", "--timeout", "1s"]).contains("still has 1 in flight"));
    a.heal();
    gateway.ok(&["drain", "a", "--timeout", "60s"]);
    b.heal();
    assert_eq!(queued.await.unwrap().backend(), "b");
    for stream in held {
        stream.ends_whole().await;
    }
}

#[tokio::test]
async fn a_request_that_waits_in_the_old_process_goes_before_the_new_ones() {
    let [mock] = mocks(Config::instant());
    let mut gateway = Dio::with_args(&["-b", &format!("{};max_conns=1", mock.url())]).await;
    gateway.client = client().pool_max_idle_per_host(0).build().unwrap();
    let _successors = gateway.successors();
    let held = gateway.hold_stream(&mock).await;
    let send = |text| tokio::spawn(Reply::of(gateway.post(CHAT).json(&chat(text))));
    let is_queued = async || gateway.metric("dio_queue_depth", "").await == 1.0;
    // The old process may accept for a moment longer, and the gauge is the new one's alone.
    let upgrade = async || {
        gateway.ok(&["upgrade"]);
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    };
    upgrade().await;
    let older = send("older");
    until("it waits", is_queued).await;
    // Between processes, waits that begin within half a second count as equal.
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    upgrade().await;
    let newer = send("newer");
    until("it waits", is_queued).await;
    assert_eq!(gateway.metric("dio_in_flight", "b0").await, 1.0);
    mock.heal();
    held.ends_whole().await;
    assert_eq!([older.await.unwrap().status, newer.await.unwrap().status], [200, 200]);
    assert!(format!("{:?}", mock.requests().last().unwrap().body).contains("newer"));
}

#[tokio::test]
async fn backends_at_one_address_keep_their_own_marks_and_load_through_an_upgrade() {
    let [mock] = mocks(Config::instant());
    let backends = ["a", "b"].map(|id| json!({"id": id, "url": mock.url()}));
    let gateway = Dio::with_yaml(&json!({"backends": backends}).to_string()).await;
    let _successors = gateway.successors();
    gateway.ok(&["drain", "b"]);
    let held = gateway.hold_stream(&mock).await;
    gateway.ok(&["upgrade"]);
    assert!(
        gateway
            .fails(&["drain", "a", "--force", "--timeout", "300ms"])
            .contains("still has 1 in flight")
    );
    gateway.ok(&["drain", "b", "--undo"]);
    mock.heal();
    held.ends_whole().await;
    gateway.ok(&["drain", "a", "--timeout", "60s"]);
    let status: Value = gateway.status(&["--json"]).parse().unwrap();
    assert_eq!([0, 1].map(|at| status["backends"][at]["drained"] == true), [true, false]);
}

#[tokio::test]
async fn a_drain_that_cannot_be_saved_holds_and_says_so() {
    let ([mock], folder) = (mocks(Config::instant()), tempfile::tempdir().unwrap());
    let file = folder.path().join("state");
    let gateway = Dio::start(&[&mock], &["--state-file", file.to_str().unwrap()]).await;
    drop(folder);
    let said = gateway.fails(&["drain", "b0", "--force"]);
    assert!(said.contains("a restart would undo it: cannot write the database"), "{said}");
    assert_eq!(gateway.backends().await[0]["state"], "drained");
}

#[tokio::test]
async fn a_successor_that_fails_after_taking_the_sockets_leaves_the_old_process_serving() {
    let mocks = mocks::<1>(Config::instant());
    let gateway = Dio::with_yaml(&yaml(&mocks, &[0], "")).await;
    let _successors = gateway.successors();
    gateway.rewrite(&yaml(
        &mocks,
        &[0],
        &format!("server: {{metrics_listen: '{}'}}", mocks[0].addr()),
    ));
    assert!(gateway.fails(&["upgrade"]).contains(&format!("cannot listen on {}", mocks[0].addr())));
    assert_eq!(pid_in(gateway.dir.path()), Some(gateway.child.id()));
    assert_eq!(gateway.chat(&chat("hi")).await.status, 200);
}

#[tokio::test]
async fn an_upgrade_runs_what_the_link_now_names_and_tells_systemd() {
    let [mock] = mocks(Config::instant());
    let dir = tempfile::tempdir().unwrap();
    let (link, notify) = (dir.path().join("dio"), dir.path().join("notify"));
    let point_at = |target: &str| {
        let _ = std::fs::remove_file(&link);
        symlink(target, &link).unwrap();
    };
    let systemd = UnixDatagram::bind(&notify).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let await_message = |start: &str| {
        let (began, mut buffer) = (std::time::Instant::now(), [0; 256]);
        while systemd
            .recv(&mut buffer)
            .map(|size| !buffer[..size].starts_with(start.as_bytes()))
            .unwrap()
        {
            assert!(began.elapsed() < PATIENCE, "no {start}");
        }
    };
    point_at(env!("CARGO_BIN_EXE_dio"));
    let mut command = Command::new(&link);
    command.args(["serve", "--port", "0", "-b", &mock.url(), "--runtime-dir"]).arg(dir.path());
    command.env_clear().env("NOTIFY_SOCKET", notify).env("WATCHDOG_USEC", "4000000");
    let mut first = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let _successors = Successors(dir.path().into());
    await_message("READY=1");
    await_message("WATCHDOG=1");

    point_at("/bin/false");
    let failed = dio().arg("upgrade").arg("--runtime-dir").arg(dir.path()).output().unwrap();
    assert!(
        !failed.status.success()
            && String::from_utf8_lossy(&failed.stderr).contains("the new process ended")
    );
    point_at(env!("CARGO_BIN_EXE_dio"));
    signal(first.id(), Signal::USR2);
    await_message("MAINPID=");
    assert!(first.wait().unwrap().success());
    await_message("WATCHDOG=1");
    signal(pid_in(dir.path()).unwrap(), Signal::TERM);
    await_message("STOPPING=1");
    until("it is gone", async || pid_in(dir.path()).is_none()).await;
}

#[tokio::test]
async fn term_during_an_upgrade_stops_both_processes() {
    let mocks = mocks::<1>(Config::instant());
    let mut gateway = Dio::with_yaml(&yaml(&mocks, &[0], "")).await;
    let _successors = gateway.successors();
    // The new process cannot read its config, and so cannot finish, until this pipe is closed.
    let config = gateway.path("dio.yaml");
    std::fs::remove_file(&config).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, &config, rustix::fs::Mode::RWXU).unwrap();
    signal(gateway.child.id(), Signal::USR2);
    let mut pipe = std::fs::File::options().write(true).open(config).unwrap();
    signal(gateway.child.id(), Signal::TERM);
    until("it is not ready", async || Reply::of(gateway.get("/readyz")).await.status == 503).await;
    std::io::Write::write_all(&mut pipe, yaml(&mocks, &[0], "").as_bytes()).unwrap();
    drop(pipe);
    gateway.exits_cleanly().await;
    assert!(gateway.log().contains("upgraded: pid"));
    until("the successor stops", async || pid_in(gateway.dir.path()).is_none()).await;
}

/// A conversation with a long prefix of its own, after `turns` replies.
fn conversation(number: usize, turns: usize) -> Value {
    let opening = json!({"role": "user", "content": format!("story {number} ").repeat(4000)});
    let turn = [
        json!({"role": "assistant", "content": "Yes."}),
        json!({"role": "user", "content": "Go on."}),
    ];
    let messages = std::iter::once(opening).chain(turn.into_iter().cycle().take(2 * turns));
    json!({"model": "mock-model", "messages": Value::from_iter(messages), "stream": true})
}

#[tokio::test]
async fn a_conversation_finds_its_prefix_after_an_upgrade_and_a_restart() {
    // Prefill has a price here, so that a cached prefix is worth more than any noise in the rates.
    let mocks = mocks::<3>(Config::new(dio_mock::Spec::GPU));
    let dir = tempfile::tempdir().unwrap();
    let config = yaml(
        &mocks,
        &[0, 1, 2],
        &format!("server: {{state_file: {:?}}}", dir.path().join("state")),
    );
    let turn = async |gateway: &Dio, number: usize, turns: usize| {
        let reply =
            gateway.chat(&with(conversation(number, turns), json!({"mock_tokens": 2}))).await;
        reply.backend().to_owned()
    };
    let mut gateway = Dio::with_yaml(&config).await;
    let _successors = gateway.successors();
    // Placed by drain marks, so that no hash of the conversation could find them again.
    let homes = ["b0", "b1", "b2", "b2", "b1", "b0"];
    for (number, home) in homes.into_iter().enumerate() {
        let others = || homes[..3].iter().filter(|other| **other != home);
        others().for_each(|other| drop(gateway.ok(&["drain", other])));
        assert_eq!(turn(&gateway, number, 0).await, home);
        others().for_each(|other| drop(gateway.ok(&["drain", other, "--undo"])));
    }
    let all_go_home = async |gateway: &Dio, turns: usize| {
        for (number, home) in homes.into_iter().enumerate() {
            assert_eq!(turn(gateway, number, turns).await, home, "turn {turns}");
        }
    };

    gateway.ok(&["upgrade"]);
    gateway.exits_cleanly().await;
    all_go_home(&gateway, 1).await;

    signal(pid_in(gateway.dir.path()).unwrap(), Signal::TERM);
    until("it has stopped", async || pid_in(gateway.dir.path()).is_none()).await;
    all_go_home(&Dio::with_yaml(&config).await, 2).await;
}

#[tokio::test]
async fn a_damaged_file_of_an_earlier_release_is_named_and_left_alone() {
    let [mock] = mocks(Config::instant());
    let dir = tempfile::tempdir().unwrap();
    let state = dir.path().join("state");
    for damaged in ["dio-state 1 00000000\n{}", "dio-state 99 0\n{}"] {
        std::fs::write(&state, damaged).unwrap();
        let mut gateway = Dio::start(&[&mock], &["--state-file", state.to_str().unwrap()]).await;
        assert!(gateway.ok(&["events"]).contains("state is left out"));
        signal(gateway.child.id(), Signal::INT);
        gateway.exits_cleanly().await;
        assert_eq!(std::fs::read_to_string(&state).unwrap(), damaged);
        for name in ["state.db", "state.cache", "state.charts"] {
            assert_eq!(
                dir.path().join(name).metadata().unwrap().permissions().mode() & 0o777,
                0o600
            );
        }
    }
}

#[tokio::test]
async fn no_way_of_stopping_logs_an_error() {
    let [mock] = mocks(Config::instant());
    for stop in [Signal::INT, Signal::TERM, Signal::QUIT] {
        let mut gateway = Dio::start(&[&mock], &[]).await;
        signal(gateway.child.id(), stop);
        gateway.exits_cleanly().await;
        assert!(!gateway.log().contains("ERROR"), "{}", gateway.log());
    }
}

#[tokio::test]
async fn term_fails_readiness_and_keeps_accepting_for_the_delay() {
    let [mock] = mocks(Config::instant());
    let mut gateway = Dio::start(&[&mock], &["--shutdown-delay", "10m"]).await;
    signal(gateway.child.id(), Signal::TERM);
    until("it is not ready", async || Reply::of(gateway.get("/readyz")).await.status == 503).await;
    let fresh = client().build().unwrap().post(format!("{}{CHAT}", gateway.url));
    assert_eq!(Reply::of(fresh.json(&chat("hi"))).await.status, 200);
    assert!(gateway.fails(&["reload"]).contains("stopping"));
    signal(gateway.child.id(), Signal::INT);
    gateway.exits_cleanly().await;
}

#[tokio::test]
async fn a_stop_finishes_streams_and_the_queue_and_logs_them() {
    let [mock] = mocks(Config::instant());
    let mut gateway = Dio::with_args(&["-b", &format!("{};max_conns=1", mock.url())]).await;
    let held = gateway.hold_stream(&mock).await;
    let request = chat("queued");
    let (queued, ()) = tokio::join!(gateway.chat(&request), async {
        until("it waits", async || gateway.metric("dio_queue_depth", "").await == 1.0).await;
        signal(gateway.child.id(), Signal::QUIT);
        let address = gateway.url.trim_start_matches("http://");
        until("the port is closed", async || std::net::TcpStream::connect(address).is_err()).await;
        mock.heal();
    });
    held.ends_whole().await;
    assert!(queued.answers(&request));
    gateway.exits_cleanly().await;
    assert_eq!(gateway.log().matches("outcome=ok").count(), 2);
}

#[tokio::test]
async fn the_grace_period_bounds_a_stop() {
    let [mock] = mocks(Config::instant());
    let mut gateway = Dio::start(&[&mock], &["--shutdown-grace", "100ms"]).await;
    let _held = gateway.hold_stream(&mock).await;
    signal(gateway.child.id(), Signal::TERM);
    gateway.exits_cleanly().await;
    assert!(gateway.log().contains("cutting 1 open"));
}

#[tokio::test]
async fn usr1_reopens_the_access_log() {
    let [mock] = mocks(Config::instant());
    let gateway = Dio::start(&[&mock], &["--access-log", "access"]).await;
    std::fs::rename(gateway.path("access"), gateway.path("access.1")).unwrap();
    signal(gateway.child.id(), Signal::USR1);
    until("the new file gets lines", async || {
        gateway.chat(&chat("hi")).await;
        std::fs::read_to_string(gateway.path("access"))
            .is_ok_and(|text| text.contains("status=200"))
    })
    .await;
}
