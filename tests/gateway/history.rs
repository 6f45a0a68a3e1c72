//! Events, charts and requests' stories, and how they outlive a process.

use crate::operator::yaml;
use crate::support::*;

impl Dio {
    pub async fn until_event(&self, text: &str) {
        until(text, async || self.ok(&["events"]).contains(text)).await;
        until("it is logged", async || self.log().contains(text)).await;
    }

    async fn send_with_id(&self, id: &str, body: &Value) -> Reply {
        let request = self.post(CHAT).header("connection", "close").header("x-request-id", id);
        let reply = Reply::of(request.json(body)).await;
        until("it has a story", async || self.command(&["explain", id]).status.success()).await;
        reply
    }

    /// The sum of one of the gateway's figures over the charts of a day.
    async fn charted(&self, name: &str) -> f64 {
        let charts = self.admin("/debug/charts?range=24h").await.json();
        let at =
            charts["names"]["all"].as_array().unwrap().iter().position(|it| it == name).unwrap();
        charts["points"].as_array().unwrap().iter().map(|it| it["all"][at].as_f64().unwrap()).sum()
    }
}

/// Teaches the gateway a speed, and then slows the engine eight times.
pub async fn slow_down(dio: &Dio, mock: &Mock) {
    let samples = async || dio.admin("/debug/predictions").await.json()["count"].as_u64().unwrap();
    let traffic = async || {
        futures_util::future::join_all((0..4).map(async |_| dio.chat(&streamed("a", 70)).await))
            .await
    };
    while samples().await < 24 {
        traffic().await;
    }
    mock.set_slowdown(8.0);
    until("it is slow", async || {
        traffic().await;
        dio.backends().await[0]["slow"].is_string()
    })
    .await;
}

#[tokio::test]
async fn each_change_is_an_event_with_its_reason() {
    let mut all = mocks::<2>(Config::instant());
    let quick = "scheduler: {health_interval_s: 100ms}";
    let dio = Dio::with_yaml(&yaml(&all, &[0, 1], quick)).await;
    all[1].kill();
    dio.until_event("backend b1 is dead").await;
    all[1].restart().unwrap();
    dio.until_event("as dead").await;
    dio.ok(&["drain", "b1"]);
    dio.ok(&["drain", "b1", "--undo"]);
    dio.until_event("as up: drained for maintenance").await;
    dio.until_event("as drained").await;
    dio.rewrite("backends: [");
    dio.fails(&["reload"]);
    dio.until_event("reload failed, nothing changed").await;
    let full = format!(
        "backends: [{{id: b0, url: '{}', max_conns: 1}}]\nadmission: {{queue_size: 0}}",
        all[0].url()
    );
    dio.rewrite(&full);
    dio.ok(&["reload"]);
    dio.until_event("backend b1 has left the fleet").await;
    let _held = dio.hold_stream(&all[0]).await;
    assert_eq!(dio.chat(&chat("a")).await.status, 503);
    dio.until_event("shedding has begun: overloaded").await;
    assert!(dio.status(&[]).contains("sheds beyond a queue of 0"));
    let own: Value =
        serde_json::from_str(&dio.ok(&["events", "--json", "--backend", "b1"])).unwrap();
    assert!(own.as_array().unwrap().iter().all(|event| event["backend"] == "b1"));
    assert_eq!(dio.ok(&["events", "--since", "0s"]), "no such event is kept\n");
}

#[tokio::test]
async fn a_slow_engine_is_an_event_and_a_note() {
    let [mock] = mocks(Config::paced(4.0));
    let dio = Dio::start(&[&mock], &[]).await;
    slow_down(&dio, &mock).await;
    dio.until_event("backend b0 is slow: ").await;
    assert!(dio.status(&[]).contains("\nb0: slow: "));
}

#[tokio::test]
async fn a_story_has_each_attempt_the_runner_up_and_the_prediction() {
    let all = mocks::<2>(Config::instant());
    let dio = Dio::with_yaml(&yaml(&all, &[0, 1], "")).await;
    all.iter().for_each(|mock| mock.inject_times(Fault::Status(503), 1));
    dio.send_with_id("lost", &chat("a secret")).await;
    dio.send_with_id("fine", &streamed("a secret", 5)).await;
    let [lost, fine] = ["lost", "fine"].map(|id| dio.ok(&["explain", id]));
    for part in ["Attempt 2, after", "it answered 503", "with status 503"] {
        assert!(lost.contains(part), "{lost}");
    }
    for part in
        ["did not wait", "runner-up", "Cost ", "first token took", "was predicted", "5 of output"]
    {
        assert!(fine.contains(part) && !fine.contains("secret"), "{fine}");
    }
    dio.until_event("a spell of failed requests has begun: b").await;
    let listed = dio.ok(&["explain"]);
    assert!(listed.contains("lost") && !listed.contains("fine"), "{listed}");
    assert!(dio.fails(&["explain", "other"]).contains("no story of \"other\""));

    all[1].inject(Fault::AtToken(3, Break::Stall));
    let _held = dio.hold_stream(&all[0]).await;
    let id = dio.admin("/debug/status").await.json()["decisions"][0]["request_id"].take();
    assert!(dio.ok(&["explain", id.as_str().unwrap()]).contains("still under way"));
}

#[tokio::test]
async fn the_history_survives_an_upgrade_and_a_restart() {
    let (all, state) = (mocks::<1>(Config::instant()), tempfile::tempdir().unwrap());
    let config =
        yaml(&all, &[0], &format!("server: {{state_file: {}/state}}", state.path().display()));
    let dio = Dio::with_yaml(&config).await;
    let successors = dio.successors();
    dio.send_with_id("before", &chat("a")).await;
    until("it is charted", async || dio.charted("requests").await == 1.0).await;
    all[0].inject(Fault::AtToken(3, Break::Stall));
    let open = dio.post(CHAT).header("x-request-id", "across").json(&streamed("a", 9)).send().await;
    dio.ok(&["upgrade"]);
    all[0].heal();
    Reply::read(open.unwrap()).await;
    until("the old process tells", async || dio.command(&["explain", "across"]).status.success())
        .await;
    dio.stop_successor().await;
    drop(successors);

    let dio = Dio::with_yaml(&config).await;
    let events = dio.ok(&["events"]);
    assert_eq!(
        ["has started", "has taken over"].map(|it| events.matches(it).count()),
        [2, 1],
        "{events}"
    );
    for id in ["before", "across"] {
        assert_eq!(dio.ok(&["explain", id]).matches("It ended well").count(), 1);
    }
    assert_eq!(dio.charted("requests").await, 1.0);

    // Its reply waits for a commit, which takes the start's event along.
    dio.send("/v1/responses", &json!({"input": "x"})).await;
    drop(dio);
    let events = Dio::with_yaml(&config).await.ok(&["events"]);
    assert_eq!(events.matches("crashed or was killed").count(), 1, "{events}");
}

#[tokio::test]
async fn output_is_counted_as_it_flows_and_totals_never_go_back() {
    let all = mocks::<2>(Config::instant());
    let dio = Dio::with_yaml(&yaml(&all, &[1], "")).await;
    all[1].inject(Fault::AtToken(200, Break::Stall));
    let open = dio.post(CHAT).json(&streamed("a", 300)).send().await.unwrap();
    until("tokens are charted", async || dio.charted("generated_tokens").await > 100.0).await;
    all[1].heal();
    Reply::read(open).await;
    until("all are", async || (300.0..400.0).contains(&dio.charted("generated_tokens").await))
        .await;
    let totals = async || dio.admin("/debug/status").await.json()["totals"].take();
    until("it is counted", async || totals().await["served"] == 1).await;
    let before = totals().await;
    dio.rewrite(&yaml(&all, &[0], ""));
    dio.ok(&["reload"]);
    dio.admin("/metrics").await;
    assert_eq!((totals().await, &before["sent"]), (before.clone(), &json!(1)));
}
