//! Runs a request on the engine and sends its reply, whole or as a stream.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use http::HeaderValue;
use serde_json::Value;
use tokio::sync::mpsc::UnboundedReceiver;

use super::dialect::{Api, Reply};
use super::routes::{Response, chunked, error, error_body, json_reply};
use super::state::{Open, Shared};
use crate::prompt::Prompt;
use crate::{Break, Fault, Job, Token};

pub(super) async fn answer(mut open: Open, api: Api, body: &[u8]) -> io::Result<Response> {
    let reply = match accept(&open.shared, open.id, api, body) {
        Ok(reply) if api != Api::CountTokens => reply,
        other => {
            open.answered = true;
            return Ok(match other {
                Ok(reply) => json_reply(200, &reply.whole()),
                Err((status, message)) => error(status, &message),
            });
        }
    };
    let output_tokens = if api.generates() { reply.prompt.positions.len() } else { 1 };
    let (block_tokens, fault) = {
        let mut state = open.shared.state.lock();
        let fault = state.faults.take(|fault| match fault {
            Fault::AtToken(at, how) if at < output_tokens => Some((at, how)),
            _ => None,
        });
        (state.engine.spec().block_tokens, fault)
    };
    let blocks = reply.prompt.blocks(&reply.model, block_tokens);
    let tokens = open.submit(Job {
        id: open.id,
        blocks,
        prompt_tokens: reply.prompt.tokens(),
        output_tokens,
    });
    let run = Run { open, tokens, reply, fault, first_token_ms: 0.0, phase: Phase::Tokens };
    if !run.reply.streamed {
        return run.whole().await;
    }
    let chunks = stream::unfold(run, |mut run| async { Some((run.next_chunk().await?, run)) });
    Ok(chunked("text/event-stream; charset=utf-8", chunks))
}

/// Checks a request as vLLM does, and its length as SGLang does.
fn accept(shared: &Shared, id: u64, api: Api, body: &[u8]) -> Result<Reply, (u16, String)> {
    let invalid = |message: &str| (400, message.to_owned());
    let request: Value = serde_json::from_slice(body)
        .map_err(|error| invalid(&format!("JSON decode error: {error}")))?;
    let prompt = Prompt::read(&request, shared.config.reply_tokens).map_err(invalid)?;
    if let Some(context) = shared.config.context {
        let asked = request["max_tokens"].as_u64().unwrap_or(0) as usize;
        if prompt.tokens().saturating_add(asked) > context {
            return Err((400, format!("This model's maximum context length is {context} tokens.")));
        }
    }
    let mut state = shared.state.lock();
    if !request["stream_options"].is_null() {
        if request["stream"] != true {
            return Err(invalid("Stream options can only be defined when `stream=True`."));
        }
        if state.faults.take_one(Fault::RefuseStreamOptions) {
            return Err(invalid("Extra inputs are not permitted: stream_options"));
        }
    }
    let model = match request["model"].as_str() {
        Some(model) if state.models.iter().any(|served| served == model) => model.to_owned(),
        Some(model) => return Err((404, format!("The model `{model}` does not exist."))),
        None => state.models.first().cloned().unwrap_or_default(),
    };
    Ok(Reply::new(api, &shared.config.name, id, model, prompt, &request))
}

struct Run {
    open: Open,
    tokens: UnboundedReceiver<Token>,
    reply: Reply,
    fault: Option<(usize, Break)>,
    first_token_ms: f64,
    phase: Phase,
}

enum Phase {
    Tokens,
    Cut,
    Endless,
    Done,
}

impl Run {
    /// The next token, and the break that takes its place, if any.
    async fn next_token(&mut self) -> Option<(Token, Option<Break>)> {
        let token = self.tokens.recv().await?;
        if token.count == 1 {
            self.first_token_ms = self.open.note_first_token();
            self.reply.cached_tokens =
                Some(token.cached_tokens).filter(|_| !self.open.shared.config.hide_cached_tokens);
        }
        let broken = match self.fault.take_if(|(at, _)| token.count > *at) {
            Some((at, Break::Stall)) => {
                self.open.shared.outlast(&[Fault::AtToken(at, Break::Stall)]).await;
                None
            }
            other => other.map(|(_, how)| how),
        };
        self.open.answered = token.last || broken.is_some();
        Some((token, broken))
    }

    async fn whole(mut self) -> io::Result<Response> {
        loop {
            match self.next_token().await {
                Some((token, None)) if token.last => break,
                Some((_, None)) => {}
                Some((_, Some(Break::Error))) => return Ok(error(500, ENGINE_DIED)),
                _ => return Err(io::ErrorKind::ConnectionReset.into()),
            }
        }
        let mut response = json_reply(200, &self.reply.whole());
        let timings = [
            ("x-mock-first-token-ms", self.first_token_ms),
            ("x-mock-total-ms", self.open.age_ms()),
        ];
        for (name, ms) in timings {
            response.headers_mut().insert(name, HeaderValue::from(ms.round() as u64));
        }
        Ok(response)
    }

    async fn next_chunk(&mut self) -> Option<io::Result<Bytes>> {
        match self.phase {
            Phase::Tokens => {}
            Phase::Cut => {
                // hyper drops what it has not yet flushed when a body fails.
                tokio::time::sleep(Duration::from_millis(5)).await;
                return Some(Err(io::ErrorKind::ConnectionReset.into()));
            }
            Phase::Endless => return Some(Ok(Bytes::from_static(&[b'x'; 16384]))),
            Phase::Done => return None,
        }
        let (token, broken) = self.next_token().await?;
        let mut out = String::with_capacity(320);
        if token.count == 1 {
            self.reply.opening(&mut out);
        }
        let start = out.len();
        self.phase = match broken {
            None | Some(Break::Stall) => {
                self.reply.token(&mut out, token.count - 1, token.last);
                if token.last { Phase::Done } else { Phase::Tokens }
            }
            Some(Break::Cut) => Phase::Cut,
            Some(Break::CleanEnd) => Phase::Done,
            Some(Break::Error) => {
                out += &format!("data: {}\n\ndata: [DONE]\n\n", error_body(500, ENGINE_DIED));
                Phase::Done
            }
            Some(Break::HalfEvent) => {
                self.reply.token(&mut out, token.count - 1, false);
                let mut out = out.into_bytes();
                out.truncate(start.midpoint(out.len()));
                self.phase = Phase::Cut;
                return Some(Ok(out.into()));
            }
            Some(Break::EndlessEvent) => {
                out += "data: {\"id\":\"";
                Phase::Endless
            }
        };
        Some(Ok(out.into()))
    }
}

const ENGINE_DIED: &str = "EngineCore encountered an issue.";
