//! An OpenAI chat or completion as Ollama's.

use std::time::{Duration, SystemTime};

use super::echo::Echo;
use super::tool_calls::{HeldCalls, ToolCall};
use crate::api::Api;
use crate::api::dialects::openai::has_unfinished_choice;
use crate::api::json::{Json, Writer};
use crate::api::translate::{BadReply, Destination, ReplyTranslator, reply_json};

pub(super) struct OllamaReply {
    is_chat: bool,
    model: String,
    echo: Option<Echo>,
    needs_finish_reason: bool,
    started: SystemTime,
    first_output: Option<Duration>,
    calls: HeldCalls,
    done_reason: Option<&'static str>,
    /// These pairs are of the prompt and of the output, as the engine reports them.
    tokens: [Option<u64>; 2],
    times: [Option<Duration>; 2],
    closed: bool,
}

/// What one event, or a whole reply, adds.
#[derive(Default)]
struct Piece<'a> {
    /// With its escapes left in.
    text: &'a str,
    thinking: Json<'a>,
    logprobs: Json<'a>,
    calls: Vec<ToolCall>,
}

impl Piece<'_> {
    fn says_something(&self) -> bool {
        !self.text.is_empty()
            || self.thinking.is_set()
            || self.logprobs.is_set()
            || !self.calls.is_empty()
    }
}

impl OllamaReply {
    pub(super) fn new(
        api: Api,
        to: &Destination<'_>,
        echo: Option<Echo>,
        started: SystemTime,
    ) -> Self {
        Self {
            is_chat: api == Api::OllamaChat,
            model: to.client_model.into(),
            echo,
            needs_finish_reason: to.quirks().sends_finish_reasons,
            started,
            first_output: None,
            calls: HeldCalls::default(),
            done_reason: None,
            tokens: [None; 2],
            times: [None; 2],
            closed: false,
        }
    }

    /// `part` is the field of a choice that holds its message. `None` if there is no choice.
    fn read<'a>(&mut self, reply: Json<'a>, part: &str) -> Result<Option<Piece<'a>>, BadReply> {
        let [choices, usage, timings] = reply.pick(["choices", "usage", "timings"]);
        if usage.is_set() {
            self.tokens = usage.pick(["prompt_tokens", "completion_tokens"]).map(Json::as_u64);
        }
        if timings.is_set() {
            let span = |ms: Json<'_>| Duration::try_from_secs_f64(ms.as_f64()? / 1e3).ok();
            self.times = timings.pick(["prompt_ms", "predicted_ms"]).map(span);
        }
        let Some(choice) = choices.items().next() else { return Ok(None) };
        let [said, text, logprobs, finish] =
            choice.pick([part, "text", "logprobs", "finish_reason"]);
        let [content, reasoning, reasoning_content, tool_calls] =
            said.pick(["content", "reasoning", "reasoning_content", "tool_calls"]);
        let text = if content.is_string() { content } else { text };
        let mut piece = Piece {
            text: self.echo.take().map_or(text.escaped(), |echo| echo.strip(text)),
            thinking: if reasoning.is_string() { reasoning } else { reasoning_content },
            logprobs: logprobs.get("content"),
            calls: Vec::new(),
        };
        self.calls.add(tool_calls)?;
        match finish.escaped() {
            "" => {}
            "abort" | "error" => return Err(BadReply::Aborted),
            "length" => piece.calls = self.finish("length")?,
            _ => piece.calls = self.finish("stop")?,
        }
        Ok(Some(piece))
    }

    fn finish(&mut self, reason: &'static str) -> Result<Vec<ToolCall>, BadReply> {
        self.done_reason = Some(reason);
        self.calls.take(reason == "length")
    }

    fn push_line(
        &mut self,
        piece: &Piece<'_>,
        source_size: usize,
        elapsed: Duration,
        out: &mut Vec<u8>,
    ) -> Result<(), BadReply> {
        let says_something = piece.says_something();
        if says_something || !self.calls.is_empty() {
            self.first_output.get_or_insert(elapsed);
        }
        if says_something {
            let held: usize = piece.calls.iter().map(ToolCall::size).sum();
            let mut line = self.begin(piece, source_size + held, elapsed);
            line.field("done", false).raw("}\n");
            out.extend(line.finish()?);
        }
        Ok(())
    }

    /// Writes all of a line but its closing fields.
    fn begin(&self, piece: &Piece<'_>, source_size: usize, elapsed: Duration) -> Writer {
        let at = humantime::format_rfc3339_nanos(self.started + elapsed);
        let mut out = Writer::for_source(source_size);
        out.raw("{").key("model").string(&self.model).field("created_at", format_args!("\"{at}\""));
        out.raw(if self.is_chat {
            r#","message":{"role":"assistant","content":""#
        } else {
            r#","response":""#
        });
        out.raw(piece.text).raw("\"");
        if piece.thinking.is_string() && piece.thinking.is_set() {
            out.field("thinking", piece.thinking);
        }
        if !piece.calls.is_empty() {
            out.key("tool_calls").raw("[");
            piece.calls.iter().enumerate().for_each(|(index, call)| call.write(&mut out, index));
            out.raw("]");
        }
        if self.is_chat {
            out.raw("}");
        }
        if piece.logprobs.is_set() {
            out.key("logprobs").on_one_line(piece.logprobs.raw());
        }
        out
    }

    /// The closing fields. What the engine did not say and we could not measure is left out.
    fn close(&self, out: &mut Writer, elapsed: Duration) {
        let ([prompt_tokens, output_tokens], [prompt_time, output_time]) =
            (self.tokens, self.times);
        let prompt_time = prompt_time.or(self.first_output);
        let output_time =
            output_time.or(self.first_output.map(|first| elapsed.saturating_sub(first)));
        out.field("done", true).key("done_reason").string(self.done_reason.unwrap_or("stop"));
        out.field("total_duration", elapsed.as_nanos())
            .field_if_some("prompt_eval_count", prompt_tokens.filter(|&count| count > 0))
            .field_if_some("prompt_eval_duration", prompt_time.map(|time| time.as_nanos()))
            .field_if_some("eval_count", output_tokens)
            .field_if_some("eval_duration", output_time.map(|time| time.as_nanos()))
            .raw("}");
    }
}

impl ReplyTranslator for OllamaReply {
    fn event(&mut self, data: &[u8], elapsed: Duration, out: &mut Vec<u8>) -> Result<(), BadReply> {
        match data.trim_ascii() {
            b"" => {}
            b"[DONE]" => {
                if self.done_reason.is_none()
                    && !self.needs_finish_reason
                    && self.first_output.is_some()
                {
                    let piece = Piece { calls: self.finish("stop")?, ..Piece::default() };
                    self.push_line(&piece, 0, elapsed, out)?;
                }
                self.end(elapsed, out);
            }
            data => {
                let piece = self.read(reply_json(data)?, "delta")?.unwrap_or_default();
                self.push_line(&piece, data.len(), elapsed, out)?;
            }
        }
        Ok(())
    }

    fn end(&mut self, elapsed: Duration, out: &mut Vec<u8>) {
        if self.done_reason.is_some() && !std::mem::replace(&mut self.closed, true) {
            let mut line = self.begin(&Piece::default(), 0, elapsed);
            self.close(&mut line, elapsed);
            line.raw("\n");
            // It holds nothing large.
            out.extend(line.finish().unwrap_or_default());
        }
    }

    fn whole(&mut self, body: &[u8], elapsed: Duration) -> Result<Vec<u8>, BadReply> {
        let mut piece =
            self.read(reply_json(body)?, "message")?.ok_or(BadReply::Lacks("choices"))?;
        if self.done_reason.is_none() && self.needs_finish_reason && has_unfinished_choice(body) {
            return Err(BadReply::Lacks("finish reason"));
        }
        piece.calls.extend(self.calls.take(false)?);
        if self.done_reason.is_none() && !piece.says_something() {
            return Err(BadReply::Lacks("answer"));
        }
        let mut out = self.begin(&piece, body.len(), elapsed);
        self.close(&mut out, elapsed);
        Ok(out.finish()?)
    }
}
