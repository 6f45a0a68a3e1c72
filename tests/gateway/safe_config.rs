//! A change of the config never opens a running gateway by accident.

use crate::support::*;

const CLIENTS: &str = "clients:\n- name: a\n  keys: [key-a]\n  models: [mock-model]\n";

fn backends(mock: &Mock) -> String {
    format!("backends: ['{}']\n", mock.url())
}

async fn status_with(gateway: &Dio, key: &str) -> u16 {
    gateway.send_as(key, CHAT, &chat("hi")).await.status
}

fn refusal(gateway: &Dio, command: &str) -> String {
    let output = gateway.command(&[command]);
    assert!(!output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[tokio::test]
async fn a_reload_or_an_upgrade_that_removes_the_last_key_is_refused() {
    let [mock] = mocks(Config::instant());
    let gateway = Dio::with_yaml(&(backends(&mock) + CLIENTS)).await;
    let save =
        |rest: &str| std::fs::write(gateway.path("dio.yaml"), backends(&mock) + rest).unwrap();
    for rest in ["", "clients:\n", "security:\n  client_keys:\n"] {
        save(rest);
        for command in ["reload", "upgrade"] {
            assert!(refusal(&gateway, command).contains("allow_anonymous"), "{command} {rest}");
            assert_eq!(
                [status_with(&gateway, "").await, status_with(&gateway, "key-a").await],
                [401, 200]
            );
        }
    }
    save(&CLIENTS[..CLIENTS.find("  models").unwrap()]);
    assert!(refusal(&gateway, "reload").contains("lost its end"));

    save("security: {allow_anonymous: true}");
    assert!(gateway.command(&["reload"]).status.success());
    assert_eq!(status_with(&gateway, "").await, 200);
}

#[tokio::test]
async fn a_watched_file_that_loses_its_keys_is_not_applied() {
    let [mock] = mocks(Config::instant());
    let gateway = Dio::spawn(Some(&(backends(&mock) + CLIENTS)), &["--watch"]).all_up().await;
    std::fs::write(gateway.path("dio.yaml"), backends(&mock)).unwrap();
    until("the reload fails", async || gateway.log().contains("reload failed")).await;
    assert_eq!(status_with(&gateway, "").await, 401);
}

#[tokio::test]
async fn an_nginx_excerpt_keeps_its_key_check_through_a_reload() {
    let [mock] = mocks(Config::instant());
    let file = tempfile::NamedTempFile::new().unwrap();
    let pool = format!("upstream p {{ server {}; }}\n", mock.url().trim_start_matches("http://"));
    let site = |check: &str| format!("{pool}location /v1/ {{ {check} proxy_pass http://p; }}");
    std::fs::write(&file, site("if ($http_authorization != 'Bearer k') { return 401; }")).unwrap();
    let gateway = Dio::with_args(&["--nginx", file.path().to_str().unwrap()]).await;
    for text in [site(""), pool.clone()] {
        std::fs::write(&file, text).unwrap();
        assert!(refusal(&gateway, "reload").contains("`/v1/` would lose its check of a key"));
        assert_eq!([status_with(&gateway, "").await, status_with(&gateway, "k").await], [401, 200]);
    }
}

#[tokio::test]
async fn a_client_as_people_type_it_gets_what_was_meant_or_nothing() {
    let [mock] = mocks(Config::instant());
    let clients = "clients:\n\
        - name: a\n  keys: [$DESK_KEY]\n  models: other, mock-model\n\
        - name: b\n  keys: [key-b]\n  models:\n  #- mock-model\n\
        - name: c\n  keys: [key-c]\n  tokens_per_minute:\n";
    let mut command = dio();
    command.env("DESK_KEY", "real");
    let gateway = Dio::spawn_with(command, Some(&(backends(&mock) + clients)), &[]).all_up().await;
    for (key, status) in [("real", 200), ("$DESK_KEY", 401), ("key-b", 403), ("key-c", 403)] {
        assert_eq!(status_with(&gateway, key).await, status, "{key}");
    }
    assert_eq!(mock.stats().requests, 1);
}
