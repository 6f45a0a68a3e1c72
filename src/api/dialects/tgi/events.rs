//! Reads a reply of TGI's `/generate`, or an event of `/generate_stream`.

use crate::api::Json;
use crate::api::events::Reading;
use crate::api::neutral::{ReplyEvent, Stop, Voice};
use crate::api::translate::{BadReply, OwnDecoder, reply_json};
use crate::model::{Tokens, Usage};

/// It takes out the stop sequence, which TGI sends and no other API does.
pub(super) struct TgiDecoder {
    stops: Vec<String>,
    /// Text that may be the start of one.
    withheld: String,
}

impl OwnDecoder for TgiDecoder {
    fn event(&mut self, data: &[u8]) -> Result<Reading<'static>, BadReply> {
        if data == b"[DONE]" {
            return Ok(Reading::decoding(false));
        }
        let [token, details, whole_text] =
            reply_json(data)?.pick(["token", "details", "generated_text"]);
        if token.get("special").as_bool() != Some(true) {
            self.withheld.extend(token.get("text").chars());
        }
        if !details.is_null() || !whole_text.is_null() {
            return Ok(self.last(details));
        }
        let could_stop =
            |at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.withheld[*at..]));
        let at = self.withheld.char_indices().map(|(at, _)| at).find(could_stop);
        let mut reading = Reading::decoding(false);
        reading
            .say(Voice::Text, self.withheld.drain(..at.unwrap_or(self.withheld.len())).collect());
        Ok(reading)
    }

    fn whole(&mut self, body: &[u8]) -> Result<Reading<'static>, BadReply> {
        let reply = reply_json(body)?;
        let [text, details] =
            reply.items().next().unwrap_or(reply).pick(["generated_text", "details"]);
        self.withheld = text.text().ok_or(BadReply::Lacks("text"))?.into();
        Ok(self.last(details))
    }
}

impl TgiDecoder {
    pub(super) fn new(stops: Vec<String>) -> Self {
        Self { stops, withheld: String::new() }
    }

    fn last(&mut self, details: Json<'_>) -> Reading<'static> {
        let mut text = std::mem::take(&mut self.withheld);
        let found = self.stops.iter().filter_map(|stop| Some((text.find(stop)?, stop))).min();
        text.truncate(found.map_or(text.len(), |(at, _)| at));
        let [reason, output, prompt, prefill] =
            details.pick(["finish_reason", "generated_tokens", "input_length", "prefill"]);
        let prompt = prompt.as_u64().unwrap_or_else(|| prefill.items().count() as u64);
        let stop = match found {
            _ if reason.is("length") => Stop::Length,
            Some((_, stop)) => Stop::Sequence(stop.clone()),
            None => Stop::Done,
        };
        let mut reading = Reading::decoding(false);
        reading.say(Voice::Text, text.into());
        reading.count(Usage {
            prompt_tokens: (prompt > 0).then(|| prompt.into()),
            output_tokens: output.as_u64().map(Tokens::from),
            ..Usage::default()
        });
        reading.tell(|| ReplyEvent::Finish(stop));
        reading.end_reply();
        reading
    }
}
