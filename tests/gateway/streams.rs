//! Silent streams and unread replies, over real connections.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::*;

const FILLER: &str = ": keep-alive\n\n";

async fn expect_filler(response: &mut reqwest::Response) {
    assert_eq!(response.status(), 200);
    assert!(response.headers()["content-type"].as_bytes().starts_with(b"text/event-stream"));
    for _ in 0..2 {
        assert!(response.chunk().await.unwrap().unwrap().starts_with(FILLER.as_bytes()));
    }
}

#[tokio::test]
async fn a_silent_stream_gets_filler_and_then_its_reply() {
    let [a] = mocks(Config::instant());
    let dio = Dio::start(&[&a], &["--stream-keep-alive", "50ms"]).await;
    let request = streamed("a", 5);
    for fault in [Fault::Hang, Fault::DelayHeaders(1000)] {
        a.inject(fault);
        let mut response = dio.post(CHAT).json(&request).send().await.unwrap();
        expect_filler(&mut response).await;
        a.heal();
        assert!(Reply::read(response).await.answers(&request));
    }
}

#[tokio::test]
async fn filler_on_responses_is_an_event_for_a_client_that_may_need_one() {
    const EVENT: &str = "event: keepalive\ndata: {\"type\":\"keepalive\"}\n\n";
    let [a] = mocks(Config::instant());
    let dio = Dio::start(&[&a], &["--stream-keep-alive", "20ms"]).await;
    a.inject(Fault::Hang);
    for (header, value, fillers) in [
        ("user-agent", "codex_exec/1.0", [EVENT; 4]),
        ("x-stainless-lang", "python", [FILLER; 4]),
        ("user-agent", "other", [FILLER, FILLER, EVENT, EVENT]),
    ] {
        let request = dio.post("/v1/responses").json(&json!({"input": "a", "stream": true}));
        let mut response = request.header(header, value).send().await.unwrap();
        let (expected, mut got) = (fillers.concat(), Vec::new());
        while got.len() < expected.len() {
            got.extend(response.chunk().await.unwrap().unwrap());
        }
        assert!(got.starts_with(expected.as_bytes()), "{value}: {}", String::from_utf8_lossy(&got));
    }
}

#[tokio::test]
async fn a_queued_stream_can_be_kept_alive() {
    let [a] = mocks(Config::instant());
    let backend = format!("a={};max_conns=1", a.url());
    let flags = ["-b", &backend, "--stream-keep-alive", "50ms", "--keep-alive-in-queue"];
    let dio = Dio::with_args(&flags).await;
    let request = streamed("a", 5);
    a.inject(Fault::Hang);
    let running = dio.post(CHAT).json(&request).send().await.unwrap();
    let mut queued = dio.post(CHAT).json(&request).send().await.unwrap();
    expect_filler(&mut queued).await;
    assert!(!queued.headers().contains_key("x-dio-backend"));
    a.heal();
    assert!(Reply::read(running).await.answers(&request));
    assert!(Reply::read(queued).await.answers(&request));
}

/// A server that answers every `POST` with more than the sockets between it and a client hold.
async fn server_of_large_replies() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            tokio::spawn(async move {
                let mut request = [0; 4096];
                while let Ok(1..) = stream.read(&mut request).await {
                    let size = match &request[..4] {
                        b"POST" => 15 << 20,
                        b"GET " => 0,
                        _ => continue,
                    };
                    let body = format!(r#"{{"pad":"{}"}}"#, "x".repeat(size));
                    let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len());
                    let _ = stream.write_all((head + &body).as_bytes()).await;
                }
            });
        }
    });
    url
}

#[tokio::test]
async fn an_unread_reply_is_counted_in_memory_and_its_client_as_having_left() {
    let backend = format!("a={};models=m", server_of_large_replies().await);
    let dio = Dio::spawn(None, &["-b", &backend]);
    until("it is up", async || dio.backends().await[0]["state"] == "up").await;
    let body = r#"{"model":"m","input":"a"}"#;
    let head = format!(
        "POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}",
        body.len()
    );
    let mut client = TcpStream::connect(dio.url.trim_start_matches("http://")).await.unwrap();
    client.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await.unwrap();
    client.read_exact(&mut [0; 1000]).await.unwrap();
    assert!(dio.metric("dio_buffered_bytes", "").await > 15e6);
    drop(client);
    until("it is logged", async || dio.log().contains("client_left")).await;
    until("it is freed", async || dio.metric("dio_buffered_bytes", "").await == 0.0).await;
}
