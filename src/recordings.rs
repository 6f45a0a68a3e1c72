//! Replies of real engines, from `tests/recordings`, for unit tests.

use std::path::Path;

use memchr::memmem;

/// Stands where the middle of a long stream was left out.
const GAP: &[u8] = b"\n...[middle cut by recorder]...\n";

/// The body of `ENGINE/NAME`, without chunk framing. A gap takes the chunks it touches with it.
pub(crate) fn body(name: &str) -> Vec<u8> {
    let (head, body) = read(name);
    if !head.to_ascii_lowercase().contains("transfer-encoding: chunked") {
        return body;
    }
    let Some(gap) = memmem::find(&body, GAP) else {
        return whole_chunks(&body);
    };
    let after = &body[gap + GAP.len()..];
    let next_chunk = memmem::find(after, b"\n\r\n").map_or(after.len(), |at| at + 3);
    [whole_chunks(&body[..gap]), whole_chunks(&after[next_chunk..])].concat()
}

/// The reply as the client saw it.
pub(crate) fn response(name: &str) -> http::Response<bytes::Bytes> {
    let (head, _) = read(name);
    let mut lines = head.lines();
    let status = lines.next().unwrap().split(' ').nth(1).unwrap();
    let headers = lines.filter_map(|line| line.split_once(':'));
    headers
        .fold(http::Response::builder().status(status), |reply, (name, value)| {
            reply.header(name, value.trim())
        })
        .body(body(name).into())
        .unwrap()
}

fn read(name: &str) -> (String, Vec<u8>) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/recordings/{name}.http"));
    let bytes = std::fs::read(&path).unwrap_or_else(|e| panic!("{}: {e}", path.display()));
    let end = memmem::find(&bytes, b"\r\n\r\n").unwrap();
    (String::from_utf8_lossy(&bytes[..end]).into_owned(), bytes[end + 4..].to_vec())
}

fn whole_chunks(mut framed: &[u8]) -> Vec<u8> {
    let mut body = Vec::new();
    while let Some(line) = memmem::find(framed, b"\r\n") {
        let size = usize::from_str_radix(str::from_utf8(&framed[..line]).unwrap(), 16).unwrap();
        let Some(chunk) = framed.get(line + 2..line + 2 + size) else { break };
        body.extend_from_slice(chunk);
        framed = framed.get(line + 4 + size..).unwrap_or_default();
    }
    body
}

#[test]
fn a_reply_with_a_gap_holds_whole_events_only() {
    for name in [
        "vllm/chat-sse-sigterm-midstream",
        "vllm/chat-sse-worker-killed-midstream",
        "llama.cpp/chat-sse-sigterm-midstream",
        "ollama/chat-sse-runner-killed-midstream",
        "ollama/api-generate-runner-killed-midstream",
        "ollama/api-generate-sigterm-midstream",
    ] {
        let text = String::from_utf8(body(name)).unwrap();
        let events: Vec<_> = text.lines().filter(|l| !matches!(*l, "" | "data: [DONE]")).collect();
        assert!(events.len() > 3, "{name}");
        for event in events {
            serde_json::from_str::<serde_json::Value>(event.trim_start_matches("data: ")).unwrap();
        }
    }
}
