//! Counts a reply that the gateway does not read as its API's: one that is passed through, one in a
//! form of an engine's own, or one that is too large.

use std::io::Read;

use http::StatusCode;
use http::header::CONTENT_TYPE;
use http::response::Parts;

use super::HttpExchange;
use crate::api::{Api, Encoding, Framing, ServerFrames, Tally};
use crate::clients::ObjectKey;
use crate::model::{Generated, Usage};

/// A compressed reply is kept until it is whole. One that describes a job or a file is shorter.
const LARGEST_DECODED: usize = 64 << 10;

pub(super) struct UnreadReply {
    pub(super) tally: Tally,
    form: UnreadKind,
}

enum UnreadKind {
    /// It is JSON if its first byte says so.
    Undecided {
        is_text: bool,
    },
    /// All of it is generated, as a transcript is.
    Text,
    Plain,
    Compressed(Encoding, Vec<u8>),
    WebSocket(ServerFrames),
    Other,
}

impl UnreadReply {
    pub(super) fn new(head: &Parts) -> Box<Self> {
        let kind = head.headers.get(CONTENT_TYPE).map(|kind| kind.as_bytes());
        let is_events = kind.and_then(Framing::of_content_type).is_some();
        let is_text =
            kind.is_some_and(|kind| kind.starts_with(b"text/") && !kind.starts_with(b"text/html"));
        let (tally, form) = match (head.status, Encoding::of(&head.headers)) {
            (StatusCode::SWITCHING_PROTOCOLS, _) => {
                (Tally::of_messages(), UnreadKind::WebSocket(ServerFrames::default()))
            }
            (status, _) if !status.is_success() => (Tally::default(), UnreadKind::Other),
            (_, Ok(Some(encoding))) => {
                (Tally::default(), UnreadKind::Compressed(encoding, Vec::new()))
            }
            (_, Ok(None)) if is_events => (Tally::of_events(), UnreadKind::Plain),
            (_, Ok(None)) => (Tally::default(), UnreadKind::Undecided { is_text }),
            (_, Err(_)) => (Tally::default(), UnreadKind::Other),
        };
        Box::new(Self { tally, form })
    }

    /// For a reply that is known to be JSON.
    fn of_json() -> Box<Self> {
        Box::new(Self { tally: Tally::default(), form: UnreadKind::Plain })
    }

    pub(super) fn is_session(&self) -> bool {
        matches!(self.form, UnreadKind::WebSocket(_))
    }

    fn push(&mut self, chunk: &[u8], end: bool) {
        if let (&UnreadKind::Undecided { is_text }, Some(first)) =
            (&self.form, chunk.trim_ascii_start().first())
        {
            let is_json = b"{[\"".contains(first) || chunk.trim_ascii_start().starts_with(b"data:");
            self.form = if is_json {
                UnreadKind::Plain
            } else if is_text {
                UnreadKind::Text
            } else {
                UnreadKind::Other
            };
        }
        match &mut self.form {
            UnreadKind::Plain => self.tally.push(chunk),
            UnreadKind::WebSocket(frames) => frames.push(chunk, |text| self.tally.push(text)),
            UnreadKind::Compressed(_, kept) if kept.len() + chunk.len() > LARGEST_DECODED => {
                self.form = UnreadKind::Other;
            }
            UnreadKind::Compressed(encoding, kept) => {
                kept.extend_from_slice(chunk);
                if let Some(reader) = end.then(|| encoding.reader(kept).ok()).flatten() {
                    let mut plain = Vec::new();
                    // What can be decoded of a damaged reply still counts.
                    let _ = reader.take(16 * LARGEST_DECODED as u64).read_to_end(&mut plain);
                    self.tally.push(&plain);
                }
            }
            UnreadKind::Text => self.tally.push_text(chunk),
            UnreadKind::Undecided { .. } | UnreadKind::Other => {}
        }
    }
}

impl HttpExchange {
    /// Call before the client is given the chunk, which may have a new id in it.
    pub(super) fn tally(&mut self, chunk: &[u8], end: bool) {
        if let Some(unread) = &mut self.unread {
            unread.push(chunk, end);
            self.note_things(end);
        }
    }

    /// For a reply that is buffered, as far as it has come.
    pub(super) fn tally_whole(&mut self, reply: &[u8]) {
        let unread = self.unread.get_or_insert_with(UnreadReply::of_json);
        unread.form = UnreadKind::Plain;
        unread.tally.catch_up(reply);
        self.note_things(false);
    }

    fn note_things(&mut self, end: bool) {
        let Some(mut unread) = self.unread.take() else { return };
        let things = &unread.tally.things;
        // Of a stream, the relay knows which response is the client's.
        let is_whole_response =
            self.inference.as_ref().is_some_and(|it| it.api == Api::Responses && !it.scan.stream);
        let is_maker = is_whole_response || (self.things.may_be_made && self.inference.is_none());
        self.things.is_unfinished = things.is_unfinished;
        let key = things.id.as_deref().map(ObjectKey::of);
        self.things.echoes_subject = key.is_some() && key == self.things.subject.key;
        // A file's content is the client's own text, and can name any id.
        let describes_subject = self.things.echoes_subject && self.things.subject.is_described;
        if let Some(id) = things.id.as_ref().filter(|_| is_maker) {
            self.note_made(id);
        }
        if self.things.may_be_made || describes_subject {
            things.products.iter().for_each(|id| _ = self.own(id, false));
        }
        if end && self.is_follow_up() {
            let output_file = things.output_file.as_deref().filter(|_| describes_subject);
            self.settle(unread.tally.usage(), output_file);
        }
        unread.tally.things.products.clear();
        self.unread = Some(unread);
    }

    /// The counts of the attempt so far. Those that the tally found stand in for those not read.
    pub(super) fn counts(&self, read: Usage, generated: Generated) -> (Usage, Generated) {
        let Some(UnreadReply { tally, .. }) = self.unread.as_deref() else {
            return (read, generated);
        };
        if self.is_follow_up() {
            return (Usage::default(), Generated::default());
        }
        let found = tally.usage();
        let usage = Usage {
            prompt_tokens: read.prompt_tokens.or(found.prompt_tokens),
            cached_tokens: read.cached_tokens.or(found.cached_tokens),
            output_tokens: read.output_tokens.or(found.output_tokens),
            ..read
        };
        (
            usage,
            if tally.generated().bytes > generated.bytes { tally.generated() } else { generated },
        )
    }
}
