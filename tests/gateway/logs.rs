//! Logs that are stuck or cannot be written.

use std::io::{BufRead, BufReader, PipeReader, Write};
use std::net::{Shutdown, TcpStream};

use rustix::fs::{CWD, Mode, OFlags, fcntl_setfl, mkfifoat};
use rustix::process::Signal;

use crate::operator::*;
use crate::support::*;

/// A gateway whose standard output and error are one pipe, which is full from the moment it serves.
fn with_full_pipe(mock: &Mock) -> (Dio, PipeReader) {
    let (dir, (reader, mut writer)) = (tempfile::tempdir().unwrap(), std::io::pipe().unwrap());
    std::fs::write(dir.path().join("log"), "").unwrap();
    let mut command = dio();
    command.args(["serve", "-p", "0", "--threads", "1", "-b", &mock.url(), "--runtime-dir"]);
    command.arg(dir.path()).stdout(writer.try_clone().unwrap()).stderr(writer.try_clone().unwrap());
    let child = command.spawn().unwrap();
    let lines = BufReader::new(&reader).lines().map(Result::unwrap);
    let banner: Vec<_> = lines.take_while(|line| !line.starts_with("ready")).collect();
    // The flag is shared with the gateway's end, so it is taken back.
    fcntl_setfl(&writer, OFlags::NONBLOCK).unwrap();
    while writer.write(b"\n").is_ok() {}
    fcntl_setfl(&writer, OFlags::empty()).unwrap();
    let after = |start| banner.iter().find_map(|line| line.strip_prefix(start)).unwrap().to_owned();
    let (url, admin_url) = (after("listening on "), after("admin on "));
    (Dio { admin_key: None, child, url, admin_url, dir, client: client().build().unwrap() }, reader)
}

#[tokio::test]
async fn a_full_pipe_holds_up_no_request_command_or_signal() {
    let [mock] = mocks(Config::instant());
    let (gateway, _unread) = with_full_pipe(&mock);
    let mut gateway = gateway.all_up().await;
    let _successors = gateway.successors();
    for _ in 0..3 {
        // Pingora logs a client that leaves inside a header.
        let mut client = TcpStream::connect(&gateway.url["http://".len()..]).unwrap();
        client.write_all(b"POST /v1/ch").unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        std::io::copy(&mut client, &mut std::io::sink()).unwrap();
        assert_eq!(gateway.chat(&chat("hi")).await.status, 200);
    }
    gateway.ok(&["reload"]);
    gateway.status(&[]);
    gateway.ok(&["upgrade"]);
    gateway.exits_cleanly().await;
    signal(pid_in(gateway.dir.path()).unwrap(), Signal::TERM);
    until("it is gone", async || pid_in(gateway.dir.path()).is_none()).await;
}

#[tokio::test]
async fn lines_for_a_closed_pipe_are_counted() {
    let [mock] = mocks(Config::instant());
    let (gateway, unread) = with_full_pipe(&mock);
    drop(unread);
    let gateway = gateway.all_up().await;
    assert_eq!(gateway.chat(&chat("hi")).await.status, 200);
    gateway.ok(&["reload"]);
    until("both are counted", async || {
        gateway.metric("dio_access_log_dropped_total", "").await == 1.0
            && gateway.metric("dio_log_dropped_total", "").await >= 1.0
    })
    .await;
}

#[tokio::test]
async fn lines_for_a_full_disk_are_counted_and_the_failure_is_told_once() {
    let [mock] = mocks(Config::instant());
    let gateway = Dio::start(&[&mock], &["--access-log", "/dev/full"]).await;
    for _ in 0..20 {
        assert_eq!(gateway.chat(&chat("hi")).await.status, 200);
    }
    let lost = async || gateway.metric("dio_access_log_dropped_total", "").await;
    until("all are counted", async || lost().await == 20.0 && !gateway.log().is_empty()).await;
    assert_eq!(gateway.log().matches("cannot write the access log").count(), 1);
}

#[tokio::test]
async fn a_log_that_never_opens_fails_the_reload_and_stops_nothing() {
    let mocks = mocks::<1>(Config::instant());
    let mut gateway = Dio::with_yaml(&yaml(&mocks, &[0], "")).await;
    mkfifoat(CWD, gateway.path("unread"), Mode::RWXU).unwrap();
    gateway.rewrite(&yaml(&mocks, &[0], "server: {access_log: unread}"));
    assert!(gateway.fails(&["reload"]).contains("has not answered"));
    assert_eq!(gateway.chat(&chat("hi")).await.status, 200);
    signal(gateway.child.id(), Signal::TERM);
    gateway.exits_cleanly().await;
}
