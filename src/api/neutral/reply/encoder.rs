//! How a dialect writes a reply.

use std::time::SystemTime;

use super::{NeutralReply, ReplyStep};
use crate::api::json::{JsonWriter, Object};
use crate::api::neutral::BadReply;
use crate::api::neutral::LoweredTools;

/// An event has about this much around what it says.
const WRAPPING_BYTES: usize = 320;

pub(crate) trait Encoder: Send + Sync {
    /// Appends the stream's events for one step, if it has any.
    fn step(
        &mut self,
        step: ReplyStep,
        reply: &NeutralReply,
        out: &mut Stream,
    ) -> Result<(), BadReply>;

    /// A reply that is not streamed.
    fn whole(&mut self, reply: &NeutralReply) -> Result<Vec<u8>, BadReply>;

    /// Whether a later event says the words again, so that they must be kept.
    fn repeats_words(&self) -> bool {
        false
    }

    /// What it keeps of the request.
    fn buffered_bytes(&self) -> usize {
        0
    }
}

/// What the client's request says of the form of its reply.
pub(crate) struct Wording<'a> {
    /// `None` if it is not at hand.
    pub(crate) request: Option<Object<'a>>,
    /// As the client wrote it.
    pub(crate) model: &'a str,
    pub(crate) sent_at: SystemTime,
    pub(crate) prompt_bytes: u64,
    pub(crate) tools: LoweredTools,
    /// On an API whose streams have usage only if they are asked.
    pub(crate) wants_usage: bool,
}

/// The framed events of one step.
#[derive(Default)]
pub(crate) struct Stream {
    pub(crate) bytes: Vec<u8>,
    pub(crate) next_sequence_number: u64,
}

/// For JSON that says about `size` bytes.
pub(crate) fn writer(size: usize) -> JsonWriter {
    JsonWriter::for_source(size + WRAPPING_BYTES)
}

impl Stream {
    pub(crate) fn push(&mut self, event: JsonWriter) -> Result<(), BadReply> {
        match self.bytes.is_empty() {
            true => self.bytes = event.finish()?,
            false => self.bytes.extend(event.finish()?),
        }
        Ok(())
    }

    /// An event that is named by its `type`. `fields` writes the others, about `size` bytes.
    pub(crate) fn named(
        &mut self,
        kind: &str,
        size: usize,
        fields: impl FnOnce(&mut JsonWriter),
    ) -> Result<(), BadReply> {
        let mut event = writer(size);
        event.raw("event: ").raw(kind).raw("\ndata: {\"type\":\"").raw(kind).raw("\"");
        fields(&mut event);
        event.raw("}\n\n");
        self.push(event)
    }

    /// The same, with a `sequence_number`.
    pub(crate) fn numbered(
        &mut self,
        kind: &str,
        size: usize,
        fields: impl FnOnce(&mut JsonWriter),
    ) -> Result<(), BadReply> {
        let number = self.next_sequence_number;
        self.next_sequence_number = number.saturating_add(1);
        self.named(kind, size, |event| fields(event.field("sequence_number", number)))
    }
}
