//! One chat request to an OpenAI URL, timed.

use std::time::{Duration, Instant};

use dio_mock::BYTES_PER_TOKEN;
use memchr::memmem;
use serde_json::{Value, json};

use crate::tools::bench::Ms;
use crate::tools::bench::error::{BenchError, causes};
use crate::tools::bench::measure::{Fate, Sample};
use crate::tools::bench::scenario::Scenario;
use crate::tools::bench::traffic::{Conversation, Piece};

const LONGEST_EVENT: usize = 16 << 20;

pub(crate) struct Client {
    http: reqwest::Client,
    /// Up to and including `/v1`.
    base: String,
    key: Option<String>,
    pub(crate) model: String,
    pub(crate) exact_lengths: bool,
}

impl Client {
    pub(crate) fn new(url: &str, key: Option<String>, model: &str) -> Result<Client, BenchError> {
        let _ = crate::config::crypto().install_default();
        let scheme = if url.contains("://") { "" } else { "http://" };
        let root = url.trim_end_matches('/').trim_end_matches("/v1");
        let mut builder = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            // Engines close idle connections at 5 s.
            .pool_idle_timeout(Duration::from_secs(2))
            .connect_timeout(Duration::from_secs(10))
            .read_timeout(Duration::from_secs(900));
        if !url.starts_with("https://") {
            // Plain HTTP must work on a machine with no CA certificates.
            builder = builder.tls_certs_only([]);
        }
        let http = builder.build()?;
        let base = format!("{scheme}{root}/v1");
        Ok(Client { http, base, key, model: model.into(), exact_lengths: false })
    }

    pub(crate) async fn first_model(&self) -> Result<String, BenchError> {
        let listing = async {
            let reply = self.request(reqwest::Method::GET, "models").send().await?;
            reply.error_for_status()?.json::<Value>().await
        };
        let listing = listing.await?;
        let name = listing["data"][0]["id"].as_str();
        name.map(Into::into).ok_or(BenchError::NoModel)
    }

    /// A failure shows in the requests that follow.
    pub(super) async fn post_to_root(&self, path: &str) {
        let _ = self.request(reqwest::Method::POST, &format!("../{path}")).send().await;
    }

    /// Sends a turn. `sent` and `conversation` are left to the caller.
    pub(crate) async fn ask(&self, body: String, session: Option<u64>) -> Sample {
        let (mut sample, start) = (Sample::default(), Instant::now());
        if let Err(fate) = self.exchange(body, session, start, &mut sample).await {
            sample.fate = fate;
        }
        sample.total = since(start);
        sample
    }

    pub(crate) fn body(&self, scenario: &Scenario, talk: &Conversation, turn: usize) -> String {
        // The length is asked for in words, which a simulated engine obeys and no router reads.
        let asked = if talk.history { talk.turns.iter() } else { talk.turns[turn..].iter() };
        let mut lengths = asked.map(|turn| turn.reply.tokens);
        let messages: Vec<Value> = (talk.messages(turn))
            .map(|(role, pieces)| {
                let mut content = filler(pieces);
                if let Some(length) = (role == "user").then(|| lengths.next()).flatten() {
                    content += &format!(" Reply in {length} words.");
                }
                json!({"role": role, "content": content})
            })
            .collect();
        let mut body = json!({"model": self.model, "max_tokens": scenario.max_tokens,
            "stream": scenario.stream, "messages": messages});
        if scenario.stream {
            body["stream_options"] = json!({"include_usage": true});
        }
        if self.exact_lengths {
            body["max_tokens"] = talk.turns[turn].reply.tokens.min(scenario.max_tokens).into();
            body["ignore_eos"] = true.into();
        }
        body.to_string()
    }

    fn request(&self, method: reqwest::Method, path: &str) -> reqwest::RequestBuilder {
        let request = self.http.request(method, format!("{}/{path}", self.base));
        match &self.key {
            Some(key) => request.bearer_auth(key),
            None => request,
        }
    }

    async fn exchange(
        &self,
        body: String,
        session: Option<u64>,
        start: Instant,
        out: &mut Sample,
    ) -> Result<(), Fate> {
        let lost = |error: reqwest::Error| Fate::Lost(causes(&error));
        let request = self.request(reqwest::Method::POST, "chat/completions");
        let mut request = request.header("content-type", "application/json").body(body);
        if let Some(session) = session {
            request = request.header("x-claude-code-session-id", format!("{session:016x}"));
        }
        let mut reply = request.send().await.map_err(lost)?;
        let header = |name: &str| reply.headers().get(name)?.to_str().ok();
        out.engine = header("x-mock-name").or(header("x-dio-backend")).map(Into::into);
        let streamed = header("content-type").is_some_and(|kind| kind.contains("event-stream"));
        let timing = |name| header(name)?.parse::<Ms>().ok();
        let decoding = timing("x-mock-total-ms").zip(timing("x-mock-first-token-ms"));
        match reply.status().as_u16() {
            200 => {}
            429 | 503 => return Err(Fate::Shed),
            status => {
                let text = reply.chunk().await.ok().flatten().unwrap_or_default();
                let text: String = String::from_utf8_lossy(&text).chars().take(300).collect();
                return Err(Fate::Lost(format!("HTTP {status}: {text}")));
            }
        }
        let (mut pending, mut finished) = (Vec::new(), false);
        while let Some(chunk) = reply.chunk().await.map_err(lost)? {
            pending.extend_from_slice(&chunk);
            if pending.len() > LONGEST_EVENT {
                return Err(Fate::Lost("an event has no end".into()));
            }
            let Some(end) = memchr::memrchr(b'\n', &chunk).filter(|_| streamed) else { continue };
            let end = pending.len() - chunk.len() + end;
            for data in lines(&pending[..end]).filter_map(|line| line.strip_prefix(b"data:")) {
                finished |= read_event(data, since(start), out)?;
            }
            pending.drain(..=end);
        }
        if !streamed {
            finished = read_event(&pending, 0.0, out)?;
            out.first_token = decoding.map(|(total, first)| since(start) - (total - first));
        }
        if finished { Ok(()) } else { Err(Fate::Lost("the reply has no finish reason".into())) }
    }
}

/// Says whether the event finishes the reply.
fn read_event(data: &[u8], now: Ms, sample: &mut Sample) -> Result<bool, Fate> {
    // Most events are one more token, and parsing them would load the machine under test.
    if sample.first_token.is_some()
        && memmem::rfind(data, br#""finish_reason":null"#).is_some()
        && memmem::find(data, br#""usage":{"#).is_none()
    {
        sample.output_tokens += 1;
        return Ok(false);
    }
    let Ok(event) = serde_json::from_slice::<Value>(data) else { return Ok(false) };
    if !event["error"].is_null() {
        return Err(Fate::Lost(event["error"].to_string()));
    }
    let (choice, usage) = (&event["choices"][0], &event["usage"]);
    let generated = ["content", "reasoning", "reasoning_content", "tool_calls"]
        .iter()
        .any(|key| !choice["delta"][key].is_null() && choice["delta"][key] != "");
    if generated {
        sample.first_token.get_or_insert(now);
        sample.output_tokens += 1;
    }
    let count = |value: &Value| value.as_u64().map(|count| count as usize);
    if let Some(prompt_tokens) = count(&usage["prompt_tokens"]) {
        sample.prompt_tokens = prompt_tokens;
        sample.output_tokens = count(&usage["completion_tokens"]).unwrap_or(sample.output_tokens);
        sample.cached_tokens = count(&usage["prompt_tokens_details"]["cached_tokens"]);
    }
    Ok(choice["finish_reason"].is_string())
}

fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split(|byte| *byte == b'\n')
}

/// Common words of four bytes: one token each, for real tokenizers too.
fn filler(pieces: &[Piece]) -> String {
    const WORDS: &str = " the and for are but not you all any can had her was one our out day get \
        has him his how man new now old see two way who boy did";
    let mut text = String::new();
    for piece in pieces {
        let mut rng = fastrand::Rng::with_seed(piece.id);
        for _ in 0..piece.tokens {
            let at = rng.usize(..WORDS.len() / BYTES_PER_TOKEN) * BYTES_PER_TOKEN;
            text += &WORDS[at..at + BYTES_PER_TOKEN];
        }
    }
    text
}

pub(super) fn since(start: Instant) -> Ms {
    start.elapsed().as_secs_f64() * 1e3
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_tells_its_reply_length_only_if_lengths_are_exact() {
        let piece = |tokens| Piece { id: 1, tokens };
        let talk = Conversation::single(0.0, vec![piece(3)], piece(70));
        let scenario = Scenario::new(1, Vec::new(), Vec::new());
        let mut client = Client::new("127.0.0.1:1", None, "model").unwrap();
        let limits = [false, true].map(|exact| {
            client.exact_lengths = exact;
            let body: Value = serde_json::from_str(&client.body(&scenario, &talk, 0)).unwrap();
            (body["max_tokens"].as_u64(), body["ignore_eos"].as_bool())
        });
        assert_eq!(limits, [(Some(2048), None), (Some(70), Some(true))]);
    }
}
