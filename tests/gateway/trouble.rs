//! What is wrong reaches the status, its exit code and the webhook.

use std::process::Stdio;
use std::time::{Duration, Instant};

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::{sleep, timeout};

use crate::operator::*;
use crate::support::*;

const HOOK: &str = "/hook";
const TEAM: &str = "{name: team, keys: [team]}";

/// What happens, the kind of its trouble, and words of that.
const CASES: [(&str, &str, &str); 10] = [
    ("clients give up", "giving_up", "given up"),
    ("a request hangs", "stuck", "is silent"),
    ("budgets are missed", "late", "latency budget"),
    ("an unknown model", "refused", "no-such-model"),
    ("a limit", "refused", "limited to 1 requests a minute"),
    ("a wrong key", "refused", "401"),
    ("engines fail", "failing", "failed"),
    ("the only backend is drained", "no_backend", "no backend can serve"),
    ("a backend dies", "backend_out", "backend b1"),
    ("a reload fails", "change", "reload failed"),
];

fn receiver() -> Mock {
    let mock = Mock::start(Config::instant()).unwrap();
    mock.stub(HOOK, 200, "text/plain", "ok");
    mock
}

fn has_heard(receiver: &Mock, words: &str) -> bool {
    receiver.requests().iter().any(|it| it.json()["text"].as_str().unwrap().contains(words))
}

async fn start(fleet: &[Mock], receiver: &Mock, rest: &str) -> Dio {
    let rest = format!(
        "server: {{notify: '{}{HOOK}'}}\n{rest}\n\
         clients: [{TEAM}, {{name: small, keys: [small], requests_per_minute: 1}}]",
        receiver.url()
    );
    Dio::with_yaml(&yaml(fleet, &[0, 1][..fleet.len()], &rest)).await
}

#[test]
fn each_trouble_reaches_the_status_and_the_webhook() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    std::thread::scope(|scope| {
        for case in CASES {
            scope.spawn(move || runtime().block_on(go_wrong(case)));
        }
    });
}

async fn go_wrong((case, kind, words): (&str, &str, &str)) {
    let (mut fleet, receiver) = (mocks::<2>(Config::instant()), receiver());
    let rest = if kind == "late" { "admission: {slo_ms: 200}" } else { "" };
    let dio = start(&fleet[..if kind == "backend_out" { 2 } else { 1 }], &receiver, rest).await;
    let (mut key, mut request, mut patience) = ("team", chat("hi"), 2 * PATIENCE);
    assert_eq!(dio.command(&["status"]).status.code(), Some(0), "{case}");
    request["max_tokens"] = 5.into();
    match case {
        "clients give up" | "a request hangs" => {
            fleet[0].inject(Fault::Hang);
            request["stream"] = true.into();
            patience = if kind == "stuck" { patience } else { Duration::from_secs(3) };
        }
        "budgets are missed" => {
            fleet[0].inject(Fault::DelayHeaders(500));
            request["stream"] = true.into();
        }
        "an unknown model" => request["model"] = "no-such-model".into(),
        "a limit" => key = "small",
        "a wrong key" => key = "wrong",
        "engines fail" => fleet[0].inject(Fault::Status(500)),
        "the only backend is drained" => drop(dio.ok(&["drain", "b0", "--force"])),
        "a backend dies" => fleet[1].kill(),
        _ => {
            dio.rewrite("backends: [");
            dio.fails(&["reload"]);
        }
    }
    let (began, mut open) = (Instant::now(), tokio::task::JoinSet::new());
    let (mut in_status, mut at_webhook) = (None, None);
    while in_status.is_none() || at_webhook.is_none() {
        if kind != "stuck" || open.is_empty() {
            let sent = dio.post(CHAT).bearer_auth(key).json(&request).timeout(patience).send();
            open.spawn(async { sent.await?.text().await });
        }
        sleep(Duration::from_millis(250)).await;
        let troubles = dio.admin("/debug/status").await.json()["troubles"].clone();
        let is_it = |it: &Value| it["kind"] == kind && it["text"].as_str().unwrap().contains(words);
        in_status =
            in_status.or(troubles.as_array().unwrap().iter().any(is_it).then(|| began.elapsed()));
        at_webhook = at_webhook.or(has_heard(&receiver, words).then(|| began.elapsed()));
        assert!(began.elapsed() < PATIENCE, "{case}: {in_status:?}, {at_webhook:?}, {troubles}");
    }
    println!(
        "{case}: status after {:.1?}, webhook after {:.1?}",
        in_status.unwrap(),
        at_webhook.unwrap()
    );
    for args in [&["status"][..], &["status", "--json"]] {
        let output = dio.command(args);
        assert_eq!(output.status.code(), Some(TROUBLE), "{case}");
        assert!(String::from_utf8_lossy(&output.stdout).contains(words), "{case}: {output:?}");
    }
    assert!(dio.metric("dio_trouble", &format!("\"{kind}\"")).await >= 1.0, "{case}");
}

#[tokio::test]
async fn a_silent_receiver_delays_nothing_and_is_told_later() {
    let (mut fleet, receiver) = (mocks::<2>(Config::instant()), receiver());
    let dio = start(&fleet, &receiver, "").await;
    receiver.inject(Fault::Frozen);
    fleet[1].kill();
    until("it gives up on the receiver", async || {
        assert_eq!(dio.send_as("team", CHAT, &chat("hi")).await.status, 200);
        dio.metric("dio_trouble", "\"webhook\"").await == 1.0
    })
    .await;
    dio.ok(&["reload"]);
    assert!(!dio.status(&[]).contains(HOOK) && !dio.log().contains(HOOK));
    receiver.heal();
    until("it is told", async || has_heard(&receiver, "backend b1")).await;
}

#[tokio::test]
async fn open_and_limited_requests_are_found_with_their_clients() {
    let (fleet, receiver) = (mocks::<1>(Config::instant()), receiver());
    let dio = start(&fleet, &receiver, "").await;
    let ask = |key, id| {
        dio.post(CHAT).bearer_auth(key).header("x-request-id", id).json(&streamed("hi", 9))
    };
    Reply::of(ask("small", "first")).await;
    assert_eq!(Reply::of(ask("small", "second")).await.status, 429);
    fleet[0].inject(Fault::AtToken(3, Break::Stall));
    let _open = ask("team", "stalled").send().await.unwrap();

    let found = |args: &[&str]| {
        let listed = dio.ok(&[&["explain"], args].concat());
        ["second", "stalled"].map(|id| listed.contains(id))
    };
    until("it has a story", async || {
        found(&["--client", "small", "--since", "1h"]) == [true, false]
    })
    .await;
    assert_eq!(found(&["--open"]), [false, true]);
    assert_eq!(found(&["--open", "--backend", "b0", "--client", "team"]), [false, true]);
    assert_eq!(found(&["--open", "--client", "small"]), [false, false]);
    let [limited, stalled] = ["second", "stalled"].map(|id| dio.ok(&["explain", id]));
    assert!(limited.contains("limited to 1 requests a minute"), "{limited}");
    assert!(stalled.contains("from team") && stalled.contains("still under way"), "{stalled}");
    let clients = &dio.admin("/debug/status").await.json()["clients"];
    assert_eq!(clients["near"][0]["limit"], "1 requests a minute");
}

#[tokio::test]
async fn events_are_followed_as_they_come() {
    let fleet = mocks::<2>(Config::instant());
    let gateway = Dio::start(&fleet.each_ref(), &[]).await;
    let mut command = tokio::process::Command::from(dio());
    command.args(["events", "--follow", "--runtime-dir"]).arg(gateway.dir.path());
    let mut follower = command.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines();
    let mut next = async || timeout(PATIENCE, lines.next_line()).await.unwrap().unwrap().unwrap();
    next().await;
    gateway.ok(&["drain", "b1"]);
    while !next().await.contains("drained") {}
}

#[test]
fn a_state_file_in_a_missing_folder_fails_the_check() {
    let folder = tempfile::tempdir().unwrap();
    let (fleet, file) = (mocks::<1>(Config::instant()), folder.path().join("dio.yaml"));
    for (state, is_good) in [("state", true), ("missing/state", false)] {
        let rest = format!("server: {{state_file: {:?}}}", folder.path().join(state));
        std::fs::write(&file, yaml(&fleet, &[0], &rest)).unwrap();
        let output = dio().arg("check-config").arg(&file).output().unwrap();
        assert_eq!(output.status.success(), is_good, "{output:?}");
    }
}

#[tokio::test]
async fn a_certificate_that_ends_is_trouble_until_a_new_one_is_loaded() {
    let ([mock], dir) = (mocks(Config::instant()), tempfile::tempdir().unwrap());
    let [cert, key] = ["cert", "key"].map(|name| dir.path().join(name).display().to_string());
    let day = Duration::from_secs(24 * 3600);
    let now = rcgen::date_time_ymd(1970, 1, 1) + std::time::UNIX_EPOCH.elapsed().unwrap();
    let issue = |from, until| {
        let mut params = rcgen::CertificateParams::new(["127.0.0.1".into()]).unwrap();
        (params.not_before, params.not_after) = (from, until);
        let pair = rcgen::KeyPair::generate().unwrap();
        std::fs::write(&cert, params.self_signed(&pair).unwrap().pem()).unwrap();
        std::fs::write(&key, pair.serialize_pem()).unwrap();
    };
    issue(now - 90 * day, now - day);
    let dio = Dio::start(&[&mock], &["--tls-cert", &cert, "--tls-key", &key]).await;
    let kinds = async || {
        let troubles = dio.admin("/debug/status").await.json()["troubles"].clone();
        Value::from_iter(troubles.as_array().unwrap().iter().map(|it| it["kind"].clone()))
    };
    assert_eq!(kinds().await, json!(["certificate_expired"]));
    for (days_old, days_left, expected) in
        [(85, 5, json!(["certificate"])), (1, 5, json!([])), (340, 25, json!([]))]
    {
        issue(now - days_old * day, now + days_left * day);
        dio.ok(&["reload"]);
        assert_eq!(kinds().await, expected, "{days_old} days old, {days_left} left");
    }
}

#[tokio::test]
async fn the_status_shows_each_backends_own_models_and_settings_that_cannot_work() {
    let [renamed, mistaken] = mocks(Config::instant());
    let [keyed] = mocks(Config { api_key: Some("z".into()), ..Config::instant() });
    let backends = json!([
        {"id": "renamed", "url": renamed.url(), "model_names": {"coder": "mock-model"}},
        {"id": "mistaken", "url": mistaken.url(), "models": ["vision"]},
        {"id": "keyed", "url": keyed.url()},
    ]);
    let dio = Dio::spawn(Some(&format!("backends: {backends}\nclients: [{TEAM}]")), &[]);
    let status = || String::from_utf8(dio.command(&["status"]).stdout).unwrap();
    for words in [
        "WARNING: backend keyed wants a key, and has no `api_key`",
        "WARNING: backend mistaken is to serve `vision`, but lists `mock-model`",
    ] {
        until(words, async || status().contains(words)).await;
    }
    until("each shows its own models", async || {
        let models = Value::from_iter(dio.backends().await.iter().map(|it| it["models"].clone()));
        models == json!([["coder"], ["vision"], []])
    })
    .await;
    let init = crate::support::dio()
        .current_dir(&dio.dir)
        .args(["init", &keyed.url(), "--output=new.yaml"])
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&init.stdout).contains("--api-key-env"), "{init:?}");
}
