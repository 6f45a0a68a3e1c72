use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use super::*;
use crate::{Break, expected_text};

fn send(mock: &Mock, path: &str, body: &Value) -> TcpStream {
    let mut stream = TcpStream::connect(mock.addr()).unwrap();
    let body = body.to_string();
    let head = format!("POST {path} HTTP/1.1\r\nconnection: close\r\ncontent-length");
    write!(stream, "{head}: {}\r\n\r\n{body}", body.len()).unwrap();
    stream
}

fn read(mut stream: TcpStream) -> String {
    let mut bytes = Vec::new();
    let _ = stream.read_to_end(&mut bytes);
    String::from_utf8_lossy(&bytes).into()
}

fn text_at(reply: &str, pointer: &str) -> String {
    let values = reply.lines().map(|line| line.trim_start_matches("data: "));
    let values = values.filter_map(|line| serde_json::from_str::<Value>(line).ok());
    values.filter_map(|value| Some(value.pointer(pointer)?.as_str()?.to_owned())).collect()
}

fn chat(stream: bool) -> Value {
    json!({"messages": [{"role": "user", "content": "Hi"}], "mock_tokens": 300, "stream": stream})
}

fn wait_for(condition: impl Fn() -> bool) {
    for _ in 0..6000 {
        if condition() {
            return;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    panic!("timed out");
}

#[test]
fn every_api_gives_the_expected_text() {
    let mock = Mock::start(Config::instant()).unwrap();
    for (path, whole, streamed) in [
        ("/v1/chat/completions", "/choices/0/message/content", "/choices/0/delta/content"),
        ("/v1/completions", "/choices/0/text", "/choices/0/text"),
        ("/v1/messages", "/content/0/text", "/delta/text"),
        ("/v1/responses", "/output/0/content/0/text", "/delta"),
    ] {
        for (stream, pointer) in [(false, whole), (true, streamed)] {
            let reply = read(send(&mock, path, &chat(stream)));
            assert_eq!(text_at(&reply, pointer), expected_text(&chat(stream)), "{path}");
        }
    }
    assert_eq!((mock.stats().requests, mock.stats().aborted), (8, 0));
    assert_eq!(mock.requests()[1].json(), chat(true));
}

#[test]
fn a_stream_breaks_after_exactly_n_tokens() {
    let mock = Mock::start(Config::instant()).unwrap();
    let mut five = chat(true);
    five["max_tokens"] = json!(5);
    for (how, ends_properly) in [
        (Break::Cut, false),
        (Break::HalfEvent, false),
        (Break::Error, true),
        (Break::CleanEnd, true),
    ] {
        mock.inject_times(Fault::AtToken(5, how), 1);
        let reply = read(send(&mock, "/v1/chat/completions", &chat(true)));
        assert_eq!(text_at(&reply, "/choices/0/delta/content"), expected_text(&five));
        assert_eq!(reply.ends_with("0\r\n\r\n"), ends_properly, "{how:?}");
        assert_eq!(text_at(&reply, "/choices/0/finish_reason"), "");
    }
}

#[test]
fn a_hung_engine_notices_a_hang_up_and_goes_on_when_healed() {
    let mock = Mock::start(Config::instant()).unwrap();
    assert!(read(send(&mock, "/mock", &json!({"faults": ["hang"]}))).starts_with("HTTP/1.1 200"));
    let [stays, stream, whole] =
        [true, true, false].map(|stream| send(&mock, "/v1/chat/completions", &chat(stream)));
    wait_for(|| mock.stats().running == 3);
    drop((stream, whole));
    wait_for(|| mock.stats().aborted == 2);
    mock.heal();
    assert!(read(stays).contains("[DONE]"));
}

#[test]
fn a_killed_mock_cuts_its_streams_and_can_restart() {
    let mut mock = Mock::start(Config::paced(1e5)).unwrap();
    let stream = send(&mock, "/v1/chat/completions", &chat(true));
    wait_for(|| mock.stats().running == 1);
    mock.kill();
    assert!(!read(stream).contains("[DONE]"));
    mock.restart().unwrap();
    assert!(read(send(&mock, "/other", &json!("echoed"))).ends_with("\"echoed\""));
}
