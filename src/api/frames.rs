//! Cuts a stream into whole events, however the network split it.

use std::borrow::Cow;

/// The final event of a Responses stream repeats the whole reply.
const LARGEST_EVENT: usize = 8 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub(super) const SSE_COMMENT: &str = ": keep-alive\n\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Framing {
    Sse,
    Ndjson,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("it sent an event larger than 8 MiB")]
pub(super) struct EndlessEvent;

pub(super) struct Framer {
    framing: Framing,
    /// The start of an event.
    partial: Vec<u8>,
}

impl Framing {
    pub(crate) fn of_content_type(content_type: &[u8]) -> Option<Self> {
        let is = |name: &[u8]| {
            content_type.get(..name.len()).is_some_and(|head| head.eq_ignore_ascii_case(name))
        };
        if is(b"text/event-stream") {
            Some(Self::Sse)
        } else {
            is(b"application/x-ndjson").then_some(Self::Ndjson)
        }
    }

    pub(crate) fn content_type(self) -> &'static str {
        match self {
            Self::Sse => "text/event-stream",
            Self::Ndjson => "application/x-ndjson",
        }
    }

    /// An event's data; `None` for a comment or a blank.
    pub(super) fn payload(self, event: &[u8]) -> Option<Cow<'_, [u8]>> {
        if self == Self::Ndjson {
            return Some(event.trim_ascii().into()).filter(|line: &Cow<'_, [u8]>| !line.is_empty());
        }
        let mut payload: Option<Cow<'_, [u8]>> = None;
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', event) {
            let line = &event[std::mem::replace(&mut start, end + 1)..end];
            let data = match line.strip_prefix(b"data:") {
                Some(data) => data.trim_ascii(),
                // Older llama.cpp names its error field so.
                None if line.starts_with(b"error:") => {
                    return Some([br#"{"error":"#, &line[6..], b"}"].concat().into());
                }
                None => continue,
            };
            match &mut payload {
                Some(earlier) => earlier.to_mut().extend([b"\n", data].into_iter().flatten()),
                None => payload = Some(data.into()),
            }
        }
        payload
    }

    pub(super) fn frame(self, payload: &str) -> String {
        match self {
            Self::Sse => format!("data: {payload}\n\n"),
            Self::Ndjson => format!("{payload}\n"),
        }
    }
}

impl Framer {
    pub(super) fn new(framing: Framing) -> Self {
        Self { framing, partial: Vec::new() }
    }

    pub(super) fn framing(&self) -> Framing {
        self.framing
    }

    pub(super) fn buffered_bytes(&self) -> usize {
        self.partial.len()
    }

    /// Calls `event` with each one that `chunk` completes, terminator included.
    pub(super) fn push(
        &mut self,
        chunk: &[u8],
        mut event: impl FnMut(&[u8]),
    ) -> Result<(), EndlessEvent> {
        let chunk = &*self.without_lone_returns(chunk);
        let mut event = |bytes: &[u8]| event(bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes));
        let mut start = 0;
        for newline in memchr::memchr_iter(b'\n', chunk) {
            let mut before = self.partial.iter().chain(&chunk[start..newline]).rev().copied();
            let line_is_blank = match before.next() {
                Some(b'\r') => before.next().is_none_or(|byte| byte == b'\n'),
                last => last.is_none_or(|byte| byte == b'\n'),
            };
            if self.framing == Framing::Sse && !line_is_blank {
                continue;
            }
            let tail = &chunk[std::mem::replace(&mut start, newline + 1)..=newline];
            if self.partial.is_empty() {
                event(tail);
            } else {
                self.partial.extend_from_slice(tail);
                event(&std::mem::take(&mut self.partial));
            }
        }
        if self.partial.len() + chunk.len() - start > LARGEST_EVENT {
            return Err(EndlessEvent);
        }
        self.partial.extend_from_slice(&chunk[start..]);
        Ok(())
    }

    /// SSE lets a lone CR end a line. One at the end of a chunk is judged by the next chunk.
    fn without_lone_returns<'a>(&mut self, chunk: &'a [u8]) -> Cow<'a, [u8]> {
        let mut chunk = Cow::from(chunk);
        let is_lone = |next: Option<&u8>| next.is_some_and(|&next| next != b'\n');
        if self.framing != Framing::Sse {
            return chunk;
        }
        if is_lone(chunk.first()) && self.partial.pop_if(|last| *last == b'\r').is_some() {
            chunk.to_mut().insert(0, b'\n');
        }
        let mut from = 0;
        while let Some(found) = memchr::memchr(b'\r', &chunk[from..]) {
            from += found + 1;
            if is_lone(chunk.get(from)) {
                chunk.to_mut()[from - 1] = b'\n';
            }
        }
        chunk
    }

    /// At the end of the stream: a last event that lacks only its terminator. Half an event is dropped.
    pub(super) fn remainder(&mut self) -> Option<Vec<u8>> {
        let mut event = std::mem::take(&mut self.partial).trim_ascii_end().to_vec();
        event.extend_from_slice(if self.framing == Framing::Sse { b"\n\n" } else { b"\n" });
        let payload = self.framing.payload(&event)?;
        (*payload == *b"[DONE]"
            || serde_json::from_slice::<serde::de::IgnoredAny>(&payload).is_ok())
        .then_some(event)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::api::seeded(512))]

        #[test]
        fn any_split_gives_the_same_events(
            payloads in prop::collection::vec("[a-zé{}:]{1,12}", 0..6),
            newline in "\n|\r\n",
            size in 1..20usize,
        ) {
            for (framing, prefix, ends) in [(Framing::Sse, "event: x\ndata: ", 2), (Framing::Ndjson, "", 1)] {
                let stream: String = payloads.iter().map(|text| format!("{prefix}{text}{}", newline.repeat(ends))).collect();
                let (mut framer, mut seen, mut bytes) = (Framer::new(framing), Vec::new(), Vec::new());
                for chunk in stream.as_bytes().chunks(size) {
                    framer.push(chunk, |event| {
                        bytes.extend_from_slice(event);
                        seen.extend(framing.payload(event).map(|data| String::from_utf8(data.into()).unwrap()));
                    }).unwrap();
                }
                prop_assert_eq!(&seen, &payloads);
                prop_assert_eq!(bytes, stream.into_bytes());
            }
        }
    }

    #[test]
    fn a_byte_order_mark_and_lone_returns_lose_no_event() {
        for size in 1..30 {
            let (mut framer, mut seen) = (Framer::new(Framing::Sse), Vec::new());
            for chunk in "\u{feff}data: 1\r\rdata: 2\r\r".as_bytes().chunks(size) {
                framer.push(chunk, |event| seen.extend_from_slice(event)).unwrap();
            }
            seen.extend(framer.remainder().unwrap());
            assert_eq!(seen, b"data: 1\n\ndata: 2\n\n");
        }
    }

    #[test]
    fn an_endless_event_is_refused() {
        let mut framer = Framer::new(Framing::Sse);
        let chunk = vec![b'x'; 1 << 20];
        assert_eq!((0..20).position(|_| framer.push(&chunk, |_| {}).is_err()), Some(8));
    }
}
