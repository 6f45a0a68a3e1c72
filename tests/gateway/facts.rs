//! What the gateway stores: usage, owners, drain marks, added backends and events.

use std::fs;
use std::path::Path;
use std::time::Instant;

use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};

use crate::admin::post_as_admin;
use crate::operator::*;
use crate::support::*;

pub const CLIENTS: &str = "clients: [{name: a, keys: [a]}, {name: b, keys: [b]}]";
pub const RESPONSES: &str = "/v1/responses";

pub fn stored_in(folder: &Path, fleet: &[Mock], server: &str) -> String {
    let state = folder.join("state");
    let rest = format!("{CLIENTS}\nserver: {{state_file: {state:?}, access_log: 'off', {server}}}");
    yaml(fleet, &Vec::from_iter(0..fleet.len()), &rest)
}

impl Dio {
    /// The sum of one column of `dio usage`.
    pub fn used(&self, column: &str) -> u64 {
        let rows: Vec<Value> = serde_json::from_str(&self.ok(&["usage", "--json"])).unwrap();
        rows.iter().map(|row| row[column].as_u64().unwrap()).sum()
    }

    pub async fn until_used(&self, requests: u64) {
        until("they are counted", async || self.used("requests") >= requests).await;
        assert_eq!(self.used("requests"), requests);
    }

    /// Stores a response for the client `a`.
    pub async fn store_response(&self) -> String {
        let reply = self.send_as("a", RESPONSES, &json!({"input": "x", "mock_tokens": 2})).await;
        reply.json()["id"].as_str().unwrap().into()
    }

    /// It takes one request of the client `a`.
    pub async fn assert_only_a_owns(&self, id: &str) {
        let body = json!({"input": "y", "previous_response_id": id, "mock_tokens": 2});
        let of = async |client| self.send_as(client, RESPONSES, &body).await.status;
        assert_eq!((of("a").await, of("b").await), (200, 404));
    }

    async fn stop(&mut self) {
        signal(self.child.id(), Signal::TERM);
        self.exits_cleanly().await;
    }

    async fn until_it_says(&self, text: &str) {
        let says = || [self.status(&[]), self.ok(&["events"])];
        until(text, async || says().iter().all(|it| it.contains(text))).await;
    }

    async fn until_in_order(&self) {
        until("it has recovered", async || self.ok(&["events"]).contains("in order again")).await;
        assert_eq!(self.metric("dio_trouble", "\"storage\"").await, 0.0);
    }
}

fn files_in(folder: &Path) -> Vec<String> {
    let names =
        fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
    let mut names = Vec::from_iter(names);
    names.sort();
    names
}

#[tokio::test]
async fn what_was_acknowledged_survives_a_kill_that_follows_at_once() {
    let ([first, added, removed], folder) =
        (mocks(Config::instant()), tempfile::tempdir().unwrap());
    let fleet = [first];
    let config = stored_in(folder.path(), &fleet, "");
    let start = || Dio::spawn(Some(&config), &["--admin-key", crate::admin::ADMIN_KEY]);
    let dio = start().all_up().await;
    let id = dio.store_response().await;
    for (id, mock) in [("added", &added), ("removed", &removed)] {
        post_as_admin(&dio, "/debug/backends", &json!({"id": id, "base_url": mock.url()})).await;
    }
    dio.ok(&["drain", "added"]);
    let remove = dio.client.delete(format!("{}/debug/backends/removed", dio.admin_url));
    assert_eq!(Reply::of(remove.bearer_auth(crate::admin::ADMIN_KEY)).await.status, 200);
    drop(dio);

    let dio = start();
    assert_eq!(dio.ids().await, ["b0", "added"]);
    assert_eq!(dio.backends().await[1]["state"], "drained");
    dio.assert_only_a_owns(&id).await;
    assert!(files_in(folder.path()).iter().all(|name| name.starts_with("state.db")));
}

#[tokio::test]
async fn streams_that_are_open_at_a_stop_are_booked() {
    for how in ["an upgrade first", "the grace ends", "interrupted"] {
        let (fleet, folder) = (mocks::<1>(Config::instant()), tempfile::tempdir().unwrap());
        let grace = if how == "the grace ends" { "shutdown_grace: 100ms" } else { "" };
        let config = stored_in(folder.path(), &fleet, grace);
        let mut dio = Dio::with_yaml(&config).await;
        let _successors = dio.successors();
        fleet[0].inject(Fault::AtToken(3, Break::Stall));
        let mut open = Vec::new();
        for _ in 0..10 {
            open.push(
                dio.post(CHAT).bearer_auth("a").json(&streamed("a", 9)).send().await.unwrap(),
            );
        }
        match how {
            "an upgrade first" => {
                dio.ok(&["upgrade"]);
                dio.stop_successor().await;
                fleet[0].heal();
            }
            "the grace ends" => signal(dio.child.id(), Signal::TERM),
            _ => signal(dio.child.id(), Signal::INT),
        }
        dio.exits_cleanly().await;
        assert_eq!(Dio::with_yaml(&config).await.used("requests"), 10, "{how}");
    }
}

#[tokio::test]
async fn two_gateways_with_one_state_file_add_up() {
    let (fleet, folder) = (mocks::<1>(Config::instant()), tempfile::tempdir().unwrap());
    let config = stored_in(folder.path(), &fleet, "");
    let mut both = [Dio::with_yaml(&config).await, Dio::with_yaml(&config).await];
    for at in [0, 0, 1, 0] {
        both[1 - at].assert_only_a_owns(&both[at].store_response().await).await;
    }
    for dio in &mut both {
        dio.stop().await;
    }
    assert_eq!(Dio::with_yaml(&config).await.used("requests"), 8);
}

#[tokio::test]
async fn a_full_disk_is_shown_and_nothing_is_lost_once_there_is_room() {
    let (fleet, folder) = (mocks::<1>(Config::instant()), tempfile::tempdir().unwrap());
    let config = stored_in(folder.path(), &fleet, "");
    let dio = Dio::with_yaml(&config).await;
    let pid = Pid::from_raw(dio.child.id() as i32);
    let limit_files_to = |current| prlimit(pid, Resource::Fsize, Rlimit { current, maximum: None });
    let before = dio.store_response().await;
    limit_files_to(Some(16 << 10)).unwrap();
    let during = dio.store_response().await;
    dio.until_it_says("cannot write the database").await;
    dio.assert_only_a_owns(&before).await;
    dio.assert_only_a_owns(&during).await;
    dio.until_used(4).await;
    assert!(dio.fails(&["drain", "b0", "--force"]).contains("a restart would undo it"));
    assert!(dio.fails(&["upgrade"]).contains("cannot write the database"));

    limit_files_to(None).unwrap();
    dio.until_in_order().await;
    dio.ok(&["drain", "b0", "--undo"]);
    drop(dio);
    let dio = Dio::with_yaml(&config).await;
    assert_eq!(dio.used("requests"), 4);
    dio.assert_only_a_owns(&during).await;
}

#[tokio::test]
async fn a_folder_that_vanishes_is_shown_and_filled_again_when_it_is_back() {
    let (fleet, folder) = (mocks::<1>(Config::instant()), tempfile::tempdir().unwrap());
    let config = stored_in(folder.path(), &fleet, "");
    let mut dio = Dio::with_yaml(&config).await;
    let id = dio.store_response().await;
    fs::remove_dir_all(&folder).unwrap();
    dio.until_it_says("cannot write the database").await;
    dio.assert_only_a_owns(&id).await;
    fs::create_dir(&folder).unwrap();
    dio.until_in_order().await;
    dio.stop().await;

    let mut dio = Dio::with_yaml(&config).await;
    assert_eq!(dio.used("requests"), 2);
    dio.assert_only_a_owns(&id).await;
    fs::remove_dir_all(&folder).unwrap();
    signal(dio.child.id(), Signal::TERM);
    assert!(!dio.child.wait().unwrap().success() && dio.log().contains("are lost"));
}

#[tokio::test]
async fn a_damaged_database_is_set_aside_and_rights_stay_shut() {
    let (fleet, folder) = (mocks::<1>(Config::instant()), tempfile::tempdir().unwrap());
    let config = stored_in(folder.path(), &fleet, "");
    let mut dio = Dio::with_yaml(&config).await;
    let id = dio.store_response().await;
    dio.stop().await;
    let junk = "junk".repeat(5000);
    for name in files_in(folder.path()) {
        fs::write(folder.path().join(name), &junk).unwrap();
    }

    let dio = Dio::with_yaml(&config).await;
    dio.until_it_says("was damaged").await;
    let body = json!({"input": "y", "previous_response_id": id});
    assert_eq!(dio.send_as("b", RESPONSES, &body).await.status, 404);
    dio.assert_only_a_owns(&dio.store_response().await).await;
    let aside = folder.path().join("state.db.damaged.1");
    assert!(fs::read_to_string(&aside).unwrap() == junk);
    fs::remove_file(aside).unwrap();
    dio.until_in_order().await;
}

#[tokio::test]
async fn a_database_that_is_gone_or_empty_or_has_a_bad_log_is_pointed_out() {
    let (fleet, folder) = (mocks::<1>(Config::instant()), tempfile::tempdir().unwrap());
    let (config, database) = (stored_in(folder.path(), &fleet, ""), folder.path().join("state.db"));
    Dio::with_yaml(&config).await.stop().await;
    for sign in ["was empty", "was gone", "the log of"] {
        match sign {
            "was empty" => fs::write(&database, ""),
            "was gone" => fs::remove_file(&database),
            _ => fs::write(folder.path().join("state.db-wal"), "junk".repeat(99)),
        }
        .unwrap();
        let mut dio = Dio::with_yaml(&config).await;
        dio.until_it_says(sign).await;
        dio.stop().await;
    }
}

#[tokio::test]
async fn a_restore_under_a_running_gateway_is_pointed_out() {
    let (fleet, folder) = (mocks::<1>(Config::instant()), tempfile::tempdir().unwrap());
    let (config, file) = (stored_in(folder.path(), &fleet, ""), |name| folder.path().join(name));
    Dio::with_yaml(&config).await.stop().await;
    fs::copy(file("state.db"), file("backup")).unwrap();
    let dio = Dio::with_yaml(&config).await;
    for companion in ["state.db-wal", "state.db-shm"] {
        fs::remove_file(file(companion)).unwrap();
    }
    fs::rename(file("backup"), file("state.db")).unwrap();
    until("it is logged", async || dio.log().contains("stop every dio process first")).await;
}

/// On a port of its own choice, with `home` as the user's state folder.
async fn at_home(home: &Path, port: u16, config: &str) -> Dio {
    let mut command = dio();
    command.env("XDG_STATE_HOME", home);
    let flags = ["--listen", &format!("127.0.0.1:{port}"), "--admin-listen", "127.0.0.1:0"];
    Dio::spawn_with(command, Some(config), &flags).all_up().await
}

fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

#[tokio::test]
async fn with_named_clients_state_is_stored_by_default_and_apart_for_each_address() {
    let (fleet, home) = (mocks::<1>(Config::instant()), tempfile::tempdir().unwrap());
    let (port, named) = (free_port(), yaml(&fleet, &[0], CLIENTS));
    at_home(home.path(), 0, &named).await.stop().await;
    let mut dio = at_home(home.path(), port, &yaml(&fleet, &[0], "")).await;
    dio.chat(&chat("a")).await;
    assert_eq!(files_in(home.path()), [""; 0]);

    dio.rewrite(&named);
    dio.ok(&["reload"]);
    let id = dio.store_response().await;
    assert_eq!(at_home(home.path(), free_port(), &named).await.used("requests"), 0);
    dio.stop().await;
    assert!(home.path().join(format!("dio/127.0.0.1-{port}.db")).exists());
    let dio = at_home(home.path(), port, &named).await;
    assert_eq!(dio.used("requests"), 2);
    dio.assert_only_a_owns(&id).await;
}

#[tokio::test]
async fn with_no_folder_to_store_in_it_serves_and_says_so() {
    let (fleet, parent) = (mocks::<1>(Config::instant()), tempfile::tempdir().unwrap());
    let home = parent.path().join("home");
    fs::write(&home, "not a folder").unwrap();
    let dio = at_home(&home, free_port(), &yaml(&fleet, &[0], CLIENTS)).await;
    dio.until_it_says("a restart loses them").await;
    dio.assert_only_a_owns(&dio.store_response().await).await;
    fs::remove_file(&home).unwrap();
    dio.until_in_order().await;
    assert!(!files_in(&home.join("dio")).is_empty());
}

#[tokio::test]
async fn facts_pass_through_upgrades_with_no_state_file_and_into_a_new_one() {
    let (fleet, folder) = (mocks::<1>(Config::instant()), tempfile::tempdir().unwrap());
    let mut dio = Dio::with_yaml(&yaml(&fleet, &[0], CLIENTS)).await;
    let _successors = dio.successors();
    let id = dio.store_response().await;
    fleet[0].inject_times(Fault::AtToken(3, Break::Stall), 1);
    let open = dio.post(CHAT).bearer_auth("a").json(&streamed("a", 9)).send().await.unwrap();
    dio.ok(&["upgrade"]);
    dio.assert_only_a_owns(&id).await;
    dio.rewrite(&stored_in(folder.path(), &fleet, ""));
    dio.ok(&["upgrade"]);
    dio.assert_only_a_owns(&id).await;
    fleet[0].heal();
    Reply::read(open).await;
    dio.exits_cleanly().await;
    dio.until_used(4).await;
    dio.stop_successor().await;
    assert_eq!(files_in(dio.dir.path()), ["dio.yaml", "log"]);
}

#[tokio::test]
#[ignore = "writes 300 MB; run it with --release"]
async fn five_million_rows_of_usage_need_little_memory() {
    let (fleet, folder) = (mocks::<1>(Config::instant()), tempfile::tempdir().unwrap());
    let config = stored_in(folder.path(), &fleet, "");
    Dio::with_yaml(&config).await.stop().await;
    let fill = "WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n LIMIT 5000000)
        INSERT INTO usage (day, client, model, run, requests)
        SELECT date('now', (i / 12500 - 399) || ' days'), format('team-%04d', i % 12500 / 10), 'm' || (i % 10), 1, 1 FROM n;
        INSERT INTO sheets SELECT DISTINCT day, 1, 1 FROM usage";
    rusqlite::Connection::open(folder.path().join("state.db"))
        .unwrap()
        .execute_batch(fill)
        .unwrap();

    let began = Instant::now();
    let dio = Dio::spawn(Some(&config), &[]);
    println!("it started in {:?}, with {} kB", began.elapsed(), dio.resident_kb());
    assert_eq!(dio.ok(&["usage", "--csv", "--client", "team-0007"]).lines().count(), 1 + 4000);
    assert_eq!(dio.admin("/debug/usage").await.status, 503);
    println!("after reading them all it has {} kB", dio.resident_kb());
    assert!(dio.resident_kb() < 100_000);
}
