//! The routes under `/admin/`, and the scripts that the manual builds on them.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::future::join_all;

use crate::admin::ADMIN_KEY;
use crate::operator::*;
use crate::support::*;

const FLAGS: [&str; 2] = ["--admin-key", ADMIN_KEY];

impl Dio {
    /// `line` is a method and a path.
    async fn call(&self, key: &str, line: &str, body: Value) -> Reply {
        let (method, path) = line.split_once(' ').unwrap();
        let request =
            self.client.request(method.parse().unwrap(), format!("{}{path}", self.admin_url));
        let request = if body.is_null() { request } else { request.json(&body) };
        Reply::of(request.bearer_auth(key)).await
    }

    async fn expect(&self, status: u16, line: &str, body: Value) -> Reply {
        let reply = self.call(ADMIN_KEY, line, body.clone()).await;
        assert_eq!(reply.status, status, "{line} {body}: {reply:?}");
        reply
    }
}

pub fn assert_no_file_has(folder: &Path, secret: &str) {
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let bytes = std::fs::read(&path).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&bytes).contains(secret), "{path:?}");
    }
}

#[tokio::test]
async fn routes_need_the_admin_key_and_refuse_what_cannot_be_done() {
    let fleet = mocks::<2>(Config::instant());
    let config = yaml(&fleet, &[0], "clients: [{name: team, keys: [t]}]");
    let (dio, url) = (Dio::spawn(Some(&config), &FLAGS).all_up().await, fleet[1].url());
    let (keys, backends) = ("POST /admin/keys", "POST /admin/backends");
    for (status, line, body) in [
        (200, "GET /admin/keys", Value::Null),
        (201, keys, json!({"client": "team", "user": "ann", "expires_in": 60})),
        (404, keys, json!({"client": "nobody"})),
        (400, keys, json!({"client": "team", "user": "(label)"})),
        (400, keys, json!({"client": "team", "expires": 60})),
        (404, "DELETE /admin/keys/none", Value::Null),
        (200, "GET /admin/backends", Value::Null),
        (404, "GET /admin/backends/none", Value::Null),
        (400, backends, json!({})),
        (403, backends, json!({"url": dio.url})),
        (409, backends, json!({"url": fleet[0].url(), "id": "twin"})),
        (400, backends, json!({"url": url, "colour": "red"})),
        (400, backends, json!({"url": url, "api_key": "env:DIO_TEST_UNSET"})),
        (
            400,
            backends,
            json!({"url": url, "api_key": format!("file:{}", dio.path("log").display())}),
        ),
        (409, backends, json!({"url": url, "id": "b0"})),
        (409, "DELETE /admin/backends/b0?force=true", Value::Null),
        (404, "DELETE /admin/backends/none", Value::Null),
        (404, "PUT /admin/backends/none/drain", Value::Null),
        (409, "PUT /admin/backends/b0/drain", Value::Null),
        (200, "DELETE /admin/refused", Value::Null),
    ] {
        for key in ["wrong", "t"] {
            assert_eq!(dio.call(key, line, body.clone()).await.status, 401, "{line}");
        }
        dio.expect(status, line, body).await;
    }
    assert_eq!(dio.ids().await, ["b0"]);
    assert_eq!(dio.admin("/admin/keys").await.json()["keys"].as_array().unwrap().len(), 1);
    assert!(dio.admin("/admin/openapi.json").await.json()["paths"]["/admin/keys"].is_object());
}

#[tokio::test]
async fn a_backends_key_is_sealed_and_never_given_back() {
    const KEY: &str = "sk-of-the-engine";
    let (fleet, folder) = (mocks::<1>(Config::instant()), tempfile::tempdir().unwrap());
    let locked = Mock::start(Config::instant().serving(&["own"]).with_key(KEY)).unwrap();
    let config =
        yaml(&fleet, &[0], &format!("server: {{state_file: {:?}}}", folder.path().join("state")));
    let body = json!({"id": "locked", "url": locked.url(), "api_key": KEY});
    let request = with(chat("hi"), json!({"model": "own"}));
    let dio = Dio::spawn(Some(&config), &FLAGS);
    assert!(!dio.expect(201, "POST /admin/backends", body).await.body.contains(KEY));
    until("it serves", async || dio.chat(&request).await.status == 200).await;
    for path in
        ["/admin/backends", "/admin/backends/locked", "/debug/status", "/debug/events", "/metrics"]
    {
        assert!(!dio.admin(path).await.body.contains(KEY), "{path}");
    }
    assert!(!dio.log().contains(KEY) && !dio.ok(&["events"]).contains(KEY));
    drop(dio);
    assert_no_file_has(folder.path(), KEY);

    let other = Dio::spawn(Some(&config), &["--admin-key", "another-admin-key"]);
    until("it says why", async || other.status(&[]).contains("another `storage_key`")).await;
    drop(other);
    let dio = Dio::spawn(Some(&config), &FLAGS);
    until("it serves again", async || dio.chat(&request).await.status == 200).await;
    assert!(dio.fails(&["backend", "remove", "locked"]).contains("force"));
    dio.ok(&["backend", "remove", "locked", "--force"]);
    assert_eq!(dio.ids().await, ["b0"]);
}

#[tokio::test]
async fn the_last_backend_is_drained_only_by_force_and_a_dead_one_does_not_return() {
    let mut fleet = mocks::<2>(Config::instant());
    let dio = Dio::start(&[&fleet[0]], &FLAGS).await;
    dio.ok(&["backend", "add", &fleet[1].url(), "--id", "b1"]);
    let dio = dio.all_up().await;
    dio.ok(&["drain", "b0"]);
    let said = dio.fails(&["drain", "b1"]);
    assert!(said.contains("mock-model") && said.contains("force"), "{said}");
    assert_eq!(dio.chat(&chat("hi")).await.backend(), "b1");

    fleet[0].kill();
    dio.fails(&["drain", "b0", "--undo", "--timeout", "1s"]);
    dio.expect(409, "DELETE /admin/backends/b0/drain?wait=1", Value::Null).await;
    let drained =
        dio.expect(200, "PUT /admin/backends/b1/drain?force=true&wait=60", Value::Null).await;
    assert_eq!(drained.json()["drained"], true);
    fleet[0].restart().unwrap();
    dio.ok(&["drain", "b0", "--undo", "--timeout", "60s"]);
    assert_eq!(dio.chat(&chat("hi")).await.backend(), "b0");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_manuals_rolling_script_loses_no_request() {
    let manual = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/operations.md");
    let manual = std::fs::read_to_string(manual).unwrap();
    let section = manual.split_once("# Upgrade the engines one by one").unwrap().1;
    let script = section.split_once("```sh\n").unwrap().1.split_once("```").unwrap().0;

    let mut fleet = mocks::<3>(Config { record: false, ..Config::paced(2.0) });
    let dio = Dio::start(&fleet.each_ref(), &FLAGS).await;
    // It asks this test to kill the engine, and returns before that is back.
    let (tool, asked) = (dio.path("restart-engine"), dio.path("asked"));
    let text = "#!/bin/sh\necho \"$1\" > asking; mv asking asked\nwhile [ -e asked ]; do sleep 0.05; done\n";
    std::fs::write(&tool, text).unwrap();
    std::fs::set_permissions(&tool, PermissionsExt::from_mode(0o755)).unwrap();
    let binaries = Path::new(env!("CARGO_BIN_EXE_dio")).parent().unwrap().display();
    let path =
        format!("{}:{binaries}:{}", dio.dir.path().display(), std::env::var("PATH").unwrap());
    let mut shell = tokio::process::Command::new("sh");
    shell
        .args(["-c", script, "roll", "b0", "b1", "b2"])
        .current_dir(&dio.dir)
        .env_clear()
        .env("PATH", path)
        .kill_on_drop(true);
    let mut shell = shell.env("DIO_RUNTIME_DIR", dio.dir.path()).spawn().unwrap();

    let (is_over, mut restarted) = (AtomicBool::new(false), Vec::new());
    let work = async |_| {
        let (request, mut served) = (streamed("hi", 40), 0);
        while !is_over.load(SeqCst) {
            let reply = dio.chat(&request).await;
            assert!(reply.answers(&request), "{reply:?}");
            served += 1;
        }
        served
    };
    let operate = until("the script ends", async || {
        if let Ok(id) = std::fs::read_to_string(&asked) {
            let mock = &mut fleet[id.trim()[1..].parse::<usize>().unwrap()];
            assert_eq!(mock.stats().running, 0, "{id}");
            mock.kill();
            std::fs::remove_file(&asked).unwrap();
            tokio::time::sleep(Duration::from_millis(500)).await;
            mock.restart().unwrap();
            restarted.push(id.trim().to_owned());
        }
        is_over.store(shell.try_wait().unwrap().is_some(), SeqCst);
        is_over.load(SeqCst)
    });
    let (served, ()) = tokio::join!(join_all((0..8).map(work)), operate);
    println!("{} requests", served.iter().sum::<u64>());
    assert!(shell.wait().await.unwrap().success());
    assert_eq!(restarted, ["b0", "b1", "b2"]);
    assert!(dio.backends().await.iter().all(|it| it["state"] == "up"));
}

#[tokio::test]
async fn commands_reach_a_gateway_over_http_with_its_key() {
    let fleet = mocks::<2>(Config::instant());
    let gateway = Dio::start(&[&fleet[0]], &FLAGS).await;
    let add = |key| {
        let args = ["backend", "add", &fleet[1].url(), "--id", "far", "--url", &gateway.url];
        dio().args(args).env("DIO_ADMIN_KEY", key).output().unwrap()
    };
    assert!(String::from_utf8_lossy(&add("wrong").stderr).contains("needs the admin key"));
    assert!(String::from_utf8_lossy(&add(ADMIN_KEY).stdout).starts_with("far was added"));
    assert!(gateway.status(&[]).contains("far"));
}

#[tokio::test]
async fn a_key_that_has_leaked_is_revoked_without_its_id() {
    let [mock] = mocks(Config::instant());
    let config = format!("backends: ['{}']\nclients: [{{name: desk, keys: [desk]}}]", mock.url());
    let dio = Dio::with_yaml(&config).await;
    let [leaked, other] =
        [(); 2].map(|()| dio.ok(&["key", "add", "desk"]).lines().next().unwrap().to_owned());
    assert!(!dio.ok(&["key", "revoke", &format!("{leaked} ")]).contains(&leaked));
    let refusal = String::from_utf8(dio.command(&["key", "revoke", "desk"]).stderr).unwrap();
    assert!(refusal.contains("remove it from the client \"desk\""), "{refusal}");
    assert_eq!(dio.send_as(&leaked, CHAT, &chat("hi")).await.status, 401);
    assert_eq!(dio.send_as(&other, CHAT, &chat("hi")).await.status, 200);
    assert_eq!(dio.ok(&["key", "ls"]).lines().count(), 2);
}
