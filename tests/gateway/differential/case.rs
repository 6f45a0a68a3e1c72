//! One entry of the corpus: the bytes that a client sends, and those that the engine answers with.

pub const HOST: &str = "llm.example";
pub const MODEL: &str = "smol:latest";
/// Every request of the corpus has this header, and no probe does.
pub const MARK: &str = "x-corpus";
/// In a reply's header, it stands for the engine's address.
pub const ENGINE: &str = "ENGINE";

pub const CHAT_BODY: &str =
    r#"{"model":"smol:latest","messages":[{"role":"user","content":"hi"}]}"#;
pub const JSON: &str = "Content-Type: application/json\r\n";
/// Spaced oddly, so that a proxy that writes it anew is seen.
pub const ANSWER: &str = r#"{ "id": "c-1",  "model": "smol:latest", "done": true, "type": "message",
    "stop_reason": "end_turn", "choices": [
    {"index": 0, "message": {"content": "h\u00e9"}, "finish_reason": "stop"}], "usage": {"prompt_tokens": 1} }"#;

#[derive(Clone, Default)]
pub struct Case {
    pub name: String,
    /// Of the first request.
    pub method: String,
    pub target: String,
    pub request: Vec<u8>,
    pub then: Then,
    /// The engine pauses between the parts.
    pub reply: Vec<Vec<u8>>,
    /// It changes or exposes one engine.
    pub manages: bool,
}

/// What the client does after it has sent the request.
#[derive(Clone, Default)]
pub enum Then {
    #[default]
    Reads,
    /// The bytes held this many requests.
    ReadsSeveral(usize),
    /// It waits for `100 Continue`, and then sends this.
    Continues(Vec<u8>),
    /// It sends this while the reply is under way, and reads this many replies.
    Interrupts(Vec<u8>, usize),
    /// It sends this after `101`, and reads its echo.
    Talks(Vec<u8>),
}

/// `line` is a method and a target, and each of `headers` ends in CRLF.
pub fn head(line: &str, headers: &str) -> String {
    format!("{line} HTTP/1.1\r\nHost: {HOST}\r\n{MARK}: 1\r\n{headers}\r\n")
}

pub fn request(line: &str, headers: &str, body: impl AsRef<[u8]>) -> Vec<u8> {
    let body = body.as_ref();
    [head(line, &format!("{headers}Content-Length: {}\r\n", body.len())).as_bytes(), body].concat()
}

pub fn reply(status: &str, headers: &str, body: impl AsRef<[u8]>) -> Vec<u8> {
    let body = body.as_ref();
    let head = format!("HTTP/1.1 {status}\r\n{headers}Content-Length: {}\r\n\r\n", body.len());
    [head.as_bytes(), body].concat()
}

impl Case {
    /// The engine gives [`ANSWER`].
    pub fn new(name: &str, request: impl Into<Vec<u8>>) -> Self {
        let request = request.into();
        let text = String::from_utf8_lossy(&request).into_owned();
        let mut words = text.split_whitespace().map(String::from);
        let (method, target) = (words.next().unwrap(), words.next().unwrap());
        let name = format!("{method} {target:.60} {name}").trim_end().to_owned();
        let reply = vec![reply("200 OK", JSON, ANSWER)];
        Self { name, method, target, request, reply, ..Self::default() }
    }

    pub fn answered(self, reply: impl Into<Vec<u8>>) -> Self {
        Self { reply: vec![reply.into()], ..self }
    }

    /// The second half of the reply comes after a pause.
    pub fn slowly(self) -> Self {
        let whole = self.reply.concat();
        let (first, second) = whole.split_at(whole.len() / 2);
        Self { reply: vec![first.into(), second.into()], ..self }
    }

    pub fn then(self, then: Then) -> Self {
        Self { then, ..self }
    }
}
