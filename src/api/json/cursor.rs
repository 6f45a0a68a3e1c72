//! A cursor that checks JSON as it passes over it, and builds nothing.
//!
//! It accepts what Python's parser does, since most engines use that: beyond the standard, a
//! byte-order mark, half of a surrogate pair, `NaN` and `Infinity`. Prompts are mostly long
//! strings, so those are searched 64 bytes at a time.

use std::ops::Range;

use super::Json;
use super::block::{BLOCK, Marks};

/// Bounds the stack. It is serde_json's limit too.
const MAX_DEPTH: usize = 128;
/// Most keys and roles end within this many bytes, too few to be worth a block search. A judgement.
const SHORT_STRING: usize = 10;

pub(crate) type Span = Range<usize>;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{what} at byte {at}")]
pub(crate) struct Malformed {
    what: &'static str,
    at: usize,
}

type Parsed<T = ()> = Result<T, Malformed>;

#[derive(Clone)]
pub(crate) struct Cursor<'a> {
    text: &'a str,
    at: usize,
    depth: usize,
}

impl<'a> Cursor<'a> {
    pub(crate) fn new(body: &'a [u8]) -> Parsed<Self> {
        let text = simdutf8::compat::from_utf8(body)
            .map_err(|error| Malformed { what: "invalid UTF-8", at: error.valid_up_to() })?;
        let mark = text.len() - text.strip_prefix('\u{feff}').unwrap_or(text).len();
        Ok(Self { at: mark, ..Self::over(text) })
    }

    pub(super) fn over(text: &'a str) -> Self {
        Self { text, at: 0, depth: 0 }
    }

    pub(crate) fn position(&self) -> usize {
        self.at
    }

    pub(crate) fn raw(&self, span: &Span) -> &'a str {
        self.text.get(span.clone()).unwrap_or_default()
    }

    /// `span` is that of a value that was passed over.
    pub(crate) fn json(&self, span: &Span) -> Json<'a> {
        Json::checked(self.raw(span))
    }

    /// Inside a list or an object that is known to be well formed: the next element, key or value.
    pub(super) fn next_value(&mut self) -> Option<Json<'a>> {
        if matches!(self.peek(), Some(b',' | b':')) {
            self.at += 1;
        }
        self.value().ok().map(|span| self.json(&span))
    }

    /// The first byte of the next token.
    pub(crate) fn peek(&mut self) -> Option<u8> {
        while matches!(self.byte(), Some(b' ' | b'\n' | b'\r' | b'\t')) {
            self.at += 1;
        }
        self.byte()
    }

    pub(crate) fn end(&mut self) -> Parsed {
        self.peek().map_or(Ok(()), |_| self.fail("text after the end"))
    }

    /// Passes over any value.
    pub(crate) fn value(&mut self) -> Parsed<Span> {
        let first = self.peek();
        let start = self.at;
        match first {
            Some(b'"') => self.string(),
            Some(b'{') => self.object(|cursor, _| cursor.value().map(drop)),
            Some(b'[') => self.array(|cursor| cursor.value().map(drop)),
            Some(b'-' | b'0'..=b'9') => self.number(),
            _ => self.literal(),
        }?;
        Ok(start..self.at)
    }

    /// At a `{`. `member` gets each key, with its quotes, and must pass over the value.
    pub(crate) fn object(&mut self, mut member: impl FnMut(&mut Self, Span) -> Parsed) -> Parsed {
        self.list(b'}', |cursor| {
            if cursor.peek() != Some(b'"') {
                return cursor.fail("expected a key");
            }
            let start = cursor.at;
            cursor.string()?;
            let key = start..cursor.at;
            if !cursor.eat(b':') {
                return cursor.fail("expected `:`");
            }
            member(cursor, key)
        })
    }

    /// At a `[`. `element` must pass over one value.
    pub(crate) fn array(&mut self, element: impl FnMut(&mut Self) -> Parsed) -> Parsed {
        self.list(b']', element)
    }

    fn list(&mut self, close: u8, mut item: impl FnMut(&mut Self) -> Parsed) -> Parsed {
        if self.depth == MAX_DEPTH {
            return self.fail("nested more than 128 deep");
        }
        self.depth += 1;
        self.at += 1;
        if !self.eat(close) {
            item(self)?;
            while !self.eat(close) {
                if !self.eat(b',') {
                    return self.fail("expected `,` or a closing bracket");
                }
                item(self)?;
            }
        }
        self.depth -= 1;
        Ok(())
    }

    fn string(&mut self) -> Parsed {
        let bytes = self.text.as_bytes();
        // Everything before `checked` is known to be inside the string.
        let mut checked = self.at + 1;
        let short_end = bytes.len().min(checked + SHORT_STRING);
        while checked < short_end && !matches!(bytes[checked], b'"' | b'\\' | ..b' ') {
            checked += 1;
        }
        if bytes.get(checked) == Some(&b'"') {
            self.at = checked + 1;
            return Ok(());
        }
        let mut is_escaped = false;
        for base in (checked..bytes.len()).step_by(BLOCK) {
            let Marks { ends, rare_escapes, escapes_next } = Marks::of(&bytes[base..], is_escaped);
            let mut marks = ends | rare_escapes;
            while marks != 0 {
                let bit = marks.trailing_zeros();
                self.at = base + bit as usize;
                if rare_escapes >> bit & 1 == 1 {
                    self.at -= 1;
                    self.check_escape()?;
                } else if self.skip(b"\"") {
                    return Ok(());
                } else {
                    return self.fail("a control character in a string");
                }
                marks &= marks - 1;
            }
            is_escaped = escapes_next;
        }
        self.at = bytes.len();
        self.fail("an unfinished string")
    }

    /// At a backslash.
    fn check_escape(&self) -> Parsed {
        match self.text.as_bytes().get(self.at + 1..).unwrap_or_default() {
            [b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => Ok(()),
            [b'u', a, b, c, d, ..] if [a, b, c, d].iter().all(|it| it.is_ascii_hexdigit()) => {
                Ok(())
            }
            _ => self.fail("an invalid escape"),
        }
    }

    fn number(&mut self) -> Parsed {
        self.skip(b"-");
        if self.byte() == Some(b'I') {
            return self.literal();
        }
        if !self.skip(b"0") {
            self.digits()?;
        }
        if self.skip(b".") {
            self.digits()?;
        }
        if self.skip(b"eE") {
            self.skip(b"+-");
            self.digits()?;
        }
        Ok(())
    }

    fn digits(&mut self) -> Parsed {
        let start = self.at;
        while matches!(self.byte(), Some(b'0'..=b'9')) {
            self.at += 1;
        }
        if self.at == start { self.fail("an invalid number") } else { Ok(()) }
    }

    fn literal(&mut self) -> Parsed {
        const WORDS: [&str; 5] = ["true", "false", "null", "NaN", "Infinity"];
        let rest = self.text.as_bytes().get(self.at..).unwrap_or_default();
        match WORDS.iter().find(|word| rest.starts_with(word.as_bytes())) {
            Some(word) => self.at += word.len(),
            None => return self.fail("expected a value"),
        }
        Ok(())
    }

    /// Passes over the very next byte, if it is one of these.
    fn skip(&mut self, bytes: &[u8]) -> bool {
        let found = self.byte().is_some_and(|byte| bytes.contains(&byte));
        self.at += usize::from(found);
        found
    }

    fn byte(&self) -> Option<u8> {
        self.text.as_bytes().get(self.at).copied()
    }

    /// Passes over the next token, if it is this byte.
    pub(super) fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    fn fail<T>(&self, what: &'static str) -> Parsed<T> {
        Err(Malformed { what, at: self.at })
    }
}
