//! Client connections: pipelining, clients that stall, and a shortage of file descriptors.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::operator::*;
use crate::support::*;

/// Shorter than the default `client_timeout`. No test passes by reaching it.
const LONG_ENOUGH: Duration = Duration::from_secs(40);

fn post(body: &serde_json::Value, connection: &str) -> String {
    let body = body.to_string();
    let headers = format!("connection: {connection}\r\ncontent-length: {}", body.len());
    format!("POST {CHAT} HTTP/1.1\r\nhost: a\r\n{headers}\r\n\r\n{body}")
}

async fn connect(gateway: &Dio, first: &str) -> TcpStream {
    let mut socket = TcpStream::connect(gateway.url.trim_start_matches("http://")).await.unwrap();
    socket.write_all(first.as_bytes()).await.unwrap();
    socket
}

async fn read_until_closed(mut socket: impl AsyncReadExt + Unpin) -> String {
    let mut text = Vec::new();
    // A reset closes it too.
    let _ = timeout(LONG_ENOUGH, socket.read_to_end(&mut text)).await.expect("it is still open");
    String::from_utf8(text).unwrap()
}

#[tokio::test]
async fn pipelined_requests_and_empty_lines_are_answered_in_turn() {
    let [mock] = mocks(Config::paced(10.0));
    let gateway = Dio::start(&[&mock], &[]).await;
    let (first, last) = (post(&streamed("a", 20), "keep-alive"), post(&streamed("b", 2), "close"));
    for rest in [format!("{first}{last}"), format!("\r\n{first}\r\n\r\n{last}")] {
        let at_once = connect(&gateway, &format!("{first}{rest}")).await;
        let mut in_mid_reply = connect(&gateway, &first).await;
        in_mid_reply.readable().await.unwrap();
        in_mid_reply.write_all(rest.as_bytes()).await.unwrap();
        for socket in [at_once, in_mid_reply] {
            assert_eq!(read_until_closed(socket).await.matches("data: [DONE]").count(), 3);
        }
    }
}

#[tokio::test]
async fn a_hang_up_after_an_empty_line_is_noticed_during_silence() {
    let [mock] = mocks(Config::paced(10.0));
    let gateway = Dio::start(&[&mock], &[]).await;
    let endless = with(chat("a"), serde_json::json!({"mock_tokens": 20_000, "max_tokens": 20_000}));
    let mut socket = connect(&gateway, &post(&endless, "keep-alive")).await;
    until("it is sent on", async || gateway.in_flight().await == [1]).await;
    socket.write_all(b"\r\n").await.unwrap();
    drop(socket);
    gateway.until_idle().await;
}

#[tokio::test]
async fn a_client_that_does_not_finish_its_header_is_dropped() {
    let mocks = mocks::<1>(Config::instant());
    let settings = "server: {client_timeout: 500ms, h2c: true}";
    let gateway = Dio::with_yaml(&yaml(&mocks, &[0], settings)).await;
    let reused = post(&chat("a"), "keep-alive") + "POST / HT";
    for start in ["", "\r\n", "PRI * HTTP/2.0\r\n", "POST / HTTP/1.1\r\n", &reused] {
        let text = read_until_closed(connect(&gateway, start).await).await;
        assert_eq!(text.contains("200 OK"), start == reused, "{start:?}");
    }
    let (reader, mut writer) = connect(&gateway, "POST / HTTP/1.1\r\nx: ").await.into_split();
    tokio::spawn(async move {
        while writer.write_all(b"a").await.is_ok() {
            sleep(Duration::from_millis(50)).await;
        }
    });
    assert_eq!(read_until_closed(reader).await, "");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn short_of_descriptors_clients_wait_and_idle_ones_are_closed() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};

    let [mock] = mocks(Config::paced(10.0));
    let gateway = Dio::start(&[&mock], &["--threads", "2"]).await;
    let limit = Rlimit { current: Some(160), maximum: Some(160) };
    prlimit(Some(Pid::from_child(&gateway.child)), Resource::Nofile, limit).unwrap();
    let (mut idle, mut busy) = (Vec::new(), Vec::new());
    for _ in 0..60 {
        idle.push(connect(&gateway, "").await);
    }
    for _ in 0..170 {
        busy.push(connect(&gateway, &post(&streamed("a", 3), "close")).await);
    }
    for socket in busy {
        let text = read_until_closed(socket).await;
        assert!(text.contains("data: [DONE]"), "{text:?}");
    }
    assert_eq!(read_until_closed(idle.remove(0)).await, "");
    assert_eq!(gateway.metric("dio_retries_total", "").await, 0.0);
}
