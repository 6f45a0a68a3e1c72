//! Models and backends that come and go.

use crate::support::*;

fn reload(gateway: &Dio, backends: &[&Mock]) {
    std::fs::write(gateway.path("dio.yaml"), config(backends)).unwrap();
    assert!(gateway.command(&["reload"]).status.success());
}

fn config(backends: &[&Mock]) -> String {
    let backends = backends.iter().map(|mock| json!({"url": mock.url(), "max_conns": 1}));
    json!({"backends": Vec::from_iter(backends)}).to_string()
}

#[tokio::test]
async fn requests_that_wait_are_served_by_the_backend_that_a_reload_swaps_in() {
    for is_slow_to_list in [false, true] {
        let [old, new] = mocks(Config::instant());
        let gateway = Dio::with_yaml(&config(&[&old])).await;
        old.inject(Fault::Hang);
        let send = |_| tokio::spawn(Reply::of(gateway.post(CHAT).json(&chat("hi"))));
        let replies = Vec::from_iter((0..10).map(send));
        gateway.until_queued(9).await;
        if is_slow_to_list {
            new.inject(Fault::Loading);
        }
        reload(&gateway, &[&new]);
        if is_slow_to_list {
            assert_eq!(gateway.chat(&chat("hi")).await.status, 503);
            new.heal();
        }
        gateway.until_queued(0).await;
        old.heal();
        for reply in replies {
            assert!(reply.await.unwrap().answers(&chat("hi")));
        }
        assert_eq!(new.requests().len(), 9);
    }
}

#[tokio::test]
async fn a_model_has_a_gauge_of_its_backends_until_the_operator_removes_it() {
    let [mut first] = mocks(Config::instant());
    let [other] = mocks(Config::instant().serving(&["other"]));
    let gateway = Dio::with_yaml(&config(&[&first, &other])).await;
    let series = "dio_model_backends{model=\"mock-model\"}";
    let shows = async |text: &str| gateway.admin("/metrics").await.body.contains(text);
    assert!(shows(&format!("{series} 1")).await);
    first.kill();
    assert_eq!(gateway.chat(&chat("hi")).await.status, 503);
    assert!(shows(&format!("{series} 0")).await);
    reload(&gateway, &[&other]);
    assert_eq!(gateway.chat(&chat("hi")).await.status, 404);
    assert!(!shows(series).await);
}
