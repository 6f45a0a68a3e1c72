//! `dio record`, and `dio what-if` on what it wrote.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use rustix::process::Signal;

use crate::operator::{signal, yaml};
use crate::support::*;

struct Recording(Child);

impl Recording {
    /// Returns once it records.
    fn start(gateway: &Dio, flags: &[&str]) -> Self {
        let mut command = dio();
        command
            .arg("record")
            .arg(gateway.path("trace"))
            .args(flags)
            .arg("--runtime-dir")
            .arg(gateway.dir.path());
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert!(line.starts_with("recording to"), "{line}");
        Self(child)
    }

    async fn output(mut self) -> String {
        until("it ends", async || self.0.try_wait().unwrap().is_some()).await;
        let out = std::io::read_to_string(self.0.stdout.take().unwrap()).unwrap();
        out + &std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap()
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn lines(gateway: &Dio) -> Vec<Value> {
    let text = std::fs::read_to_string(gateway.path("trace")).unwrap();
    text.lines().map_while(|line| serde_json::from_str(line).ok()).collect()
}

fn turn(conversation: usize, turn: usize) -> Value {
    let message = |role, text: String| json!({"role": role, "content": text});
    let mut messages = vec![message("system", "a secret rule. ".repeat(200))];
    for number in 0..=turn {
        messages.extend((number > 0).then(|| message("assistant", "a secret answer. ".repeat(4))));
        messages.push(message("user", format!("secret {conversation} {number}. ").repeat(60)));
    }
    with(streamed("", 10), json!({"messages": messages}))
}

#[tokio::test]
async fn a_recording_has_no_text_and_goes_on_across_an_upgrade() {
    let all = mocks::<2>(Config::instant());
    let rest = "scheduler: {strategy: least_loaded}\nclients: [{name: desk, keys: [secret-key]}]";
    let gateway = Dio::with_yaml(&yaml(&all, &[0, 1], rest)).await;
    let _successors = gateway.successors();
    let recording = Recording::start(&gateway, &[]);
    assert!(gateway.fails(&["record", "second"]).contains("another `dio record`"));
    for (conversation, number) in [(0, 0), (1, 0)] {
        gateway.send_as("secret-key", CHAT, &turn(conversation, number)).await;
    }
    gateway.ok(&["upgrade"]);
    until("the new process is recorded", async || {
        gateway.send_as("secret-key", CHAT, &turn(0, 1)).await;
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        lines(&gateway).len() > 2
    })
    .await;
    signal(recording.0.id(), Signal::TERM);
    assert!(recording.output().await.contains("recorded until it was interrupted"));

    let lines = lines(&gateway);
    assert!(!json!(lines).to_string().contains("secret"));
    let [first, other, next] = [&lines[0], &lines[1], &lines[2]];
    assert!(first["session"] == next["session"] && first["session"] != other["session"]);
    assert!(
        first["hash_ids"][0] == other["hash_ids"][0] && first["hash_ids"][0] == next["hash_ids"][0]
    );
    assert_ne!(first["hash_ids"][1], other["hash_ids"][1]);
    let details = &first["dio"];
    assert_eq!((&details["version"], &details["client"]), (&json!(1), &json!("desk")));
    assert_eq!(details["fleet"]["replicas"][1]["backend"], "b1");
    until("the tap is free", async || {
        gateway.fails(&["record", gateway.path("trace").to_str().unwrap()]).contains("exists")
    })
    .await;
}

#[tokio::test]
async fn a_recording_ends_at_its_size_with_whole_lines_and_none_is_kept_empty() {
    let [mock] = mocks(Config::instant());
    let gateway = Dio::start(&[&mock], &[]).await;
    let empty = Recording::start(&gateway, &["--for", "200ms"]).output().await;
    assert!(
        empty.contains("no request was recorded") && !gateway.path("trace").exists(),
        "{empty}"
    );

    let usage = json!({"prompt_tokens": 9_000_000_000_u64, "completion_tokens": 1});
    let reply = json!({"choices": [{"message": {"content": "a"}, "finish_reason": "stop"}], "usage": usage});
    mock.stub(CHAT, 200, "application/json", reply.to_string());
    let recording = Recording::start(&gateway, &["--max-mb", "1"]);
    for _ in 0..5 {
        gateway.chat(&chat("a")).await;
    }
    assert!(recording.output().await.contains("until the file reached --max-mb"));
    let text = std::fs::read_to_string(gateway.path("trace")).unwrap();
    assert!(text.len() <= 1_000_000 && text.ends_with("}\n"));
}

#[tokio::test]
async fn what_if_replays_a_recording_and_writes_its_page() {
    let all = mocks::<2>(Config::paced(5.0));
    let gateway = Dio::with_yaml(&yaml(&all, &[0, 1], "scheduler: {strategy: least_loaded}")).await;
    let recording = Recording::start(&gateway, &[]);
    let converse = async |conversation| {
        for number in 0..5 {
            gateway.chat(&turn(conversation, number)).await;
        }
    };
    futures_util::future::join_all((0..8).map(converse)).await;
    until("all are written", async || lines(&gateway).len() == 40).await;
    drop(recording);
    let what_if = |flags: &[&str]| {
        dio().arg("what-if").arg(gateway.path("trace")).args(flags).output().unwrap()
    };
    assert!(
        String::from_utf8(what_if(&["-o", gateway.path("log").to_str().unwrap()]).stderr)
            .unwrap()
            .contains("no report")
    );
    let refused = what_if(&[]);
    assert!(
        !refused.status.success()
            && String::from_utf8(refused.stdout).unwrap().contains("too thin")
    );
    let study: Value =
        serde_json::from_slice(&what_if(&["--force", "--json", "--load", "2"]).stdout).unwrap();
    let requests =
        study["scenarios"].as_array().unwrap().iter().map(|row| row["requests"].as_u64().unwrap());
    assert_eq!(Vec::from_iter(requests), [40, 40, 40, 80]);
    assert!(
        std::fs::read_to_string(gateway.path("trace.html")).unwrap().contains("Do not rely on")
    );
}
