//! A cursor that checks JSON as it passes over it, and builds nothing.
//!
//! It accepts what Python's parser does, since most engines use that: beyond the standard, a
//! byte-order mark, half of a surrogate pair, `NaN` and `Infinity`. Prompts are mostly long
//! strings, so those are searched 64 bytes at a time.

use std::borrow::Cow;
use std::ops::Range;

use super::block::{BLOCK, SpecialBytes, is_usual, short_length};
use super::string;

/// Bounds the stack. It is serde_json's limit too.
const MAX_DEPTH: usize = 128;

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
    watched_keys: &'static [&'static str],
    pub(crate) seen: Sightings,
}

/// What a cursor has passed over, which saves a search of the text for it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sightings {
    pub(crate) watched_key: bool,
    pub(crate) unicode_escape: bool,
}

impl<'a> Cursor<'a> {
    pub(crate) fn new(body: &'a [u8]) -> Parsed<Self> {
        let text = simdutf8::compat::from_utf8(body)
            .map_err(|error| Malformed { what: "invalid UTF-8", at: error.valid_up_to() })?;
        let mark = text.len() - text.strip_prefix('\u{feff}').unwrap_or(text).len();
        Ok(Self { at: mark, ..Self::over(text) })
    }

    pub(super) fn over(text: &'a str) -> Self {
        Self { text, at: 0, depth: 0, watched_keys: &[], seen: Sightings::default() }
    }

    /// Looks out for these keys, at any depth and however they are escaped.
    pub(crate) fn watching(self, watched_keys: &'static [&'static str]) -> Self {
        Self { watched_keys, ..self }
    }

    pub(crate) fn position(&self) -> usize {
        self.at
    }

    #[inline]
    pub(crate) fn raw(&self, span: &Span) -> &'a str {
        self.text.get(span.clone()).unwrap_or_default()
    }

    /// Inside a list or an object that is known to be well formed: the next element, key or value.
    pub(super) fn next_value(&mut self) -> Option<&'a str> {
        if matches!(self.peek(), Some(b',' | b':')) {
            self.at += 1;
        }
        self.value().ok().map(|span| self.raw(&span))
    }

    /// At a key of checked JSON: passes over it, and gives its name.
    pub(super) fn name(&mut self) -> Cow<'a, str> {
        let start = self.at;
        match self.short_string() {
            true => self.raw(&(start + 1..self.at - 1)).into(),
            false => {
                self.value().ok().and_then(|span| string::name(self.raw(&span))).unwrap_or_default()
            }
        }
    }

    /// The first byte of the next token.
    #[inline]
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
    #[inline]
    pub(crate) fn value(&mut self) -> Parsed<Span> {
        let (first, start) = (self.peek(), self.at);
        match first {
            Some(b'"') if self.short_string() => {}
            Some(b'"') => self.string()?,
            _ => self.other_value()?,
        }
        Ok(start..self.at)
    }

    #[inline(never)]
    fn other_value(&mut self) -> Parsed {
        match self.byte() {
            Some(b'{') => self.object(|cursor, _| cursor.value().map(drop)),
            Some(b'[') => self.array(|cursor| cursor.value().map(drop)),
            Some(b'-' | b'0'..=b'9') => self.number(),
            _ => self.literal(),
        }
    }

    /// At a `{`. `member` gets each key, with its quotes, and must pass over the value.
    pub(crate) fn object(&mut self, mut member: impl FnMut(&mut Self, Span) -> Parsed) -> Parsed {
        self.list(b'}', |cursor| {
            if cursor.peek() != Some(b'"') {
                return cursor.fail("expected a key");
            }
            let start = cursor.at;
            let is_short = cursor.short_string();
            if !is_short {
                cursor.string()?;
            }
            let key = start..cursor.at;
            if !cursor.watched_keys.is_empty() {
                cursor.watch(&key, is_short);
            }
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

    #[inline]
    fn watch(&mut self, key: &Span, is_short: bool) {
        let is_watched = |name: &[u8]| self.watched_keys.iter().any(|it| it.as_bytes() == name);
        self.seen.watched_key |= match is_short {
            true => is_watched(&self.text.as_bytes()[key.start + 1..key.end - 1]),
            false => string::name(self.raw(key)).is_some_and(|name| is_watched(name.as_bytes())),
        };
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

    /// At a quote. Passes over the string if it is short and has no escape, and else stays.
    #[inline]
    fn short_string(&mut self) -> bool {
        let length = self.text.as_bytes().get(self.at + 1..).and_then(short_length);
        self.at += length.map_or(0, |length| length + 2);
        length.is_some()
    }

    fn string(&mut self) -> Parsed {
        let (bytes, mut is_escaped) = (self.text.as_bytes(), false);
        let mut base = self.at + 1;
        while base < bytes.len() {
            let SpecialBytes { ends, rare_escapes, escapes_next } =
                SpecialBytes::of(&bytes[base..], is_escaped);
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
            (base, is_escaped) = (base + BLOCK, escapes_next);
            // Text that has rare escapes mostly goes on to have more.
            if rare_escapes == 0 && is_escaped == (bytes.get(base - 1) == Some(&b'\\')) {
                while bytes.get(base - 1..).and_then(<[u8]>::first_chunk).is_some_and(is_usual) {
                    base += BLOCK;
                }
                is_escaped = bytes.get(base - 1) == Some(&b'\\');
            }
        }
        self.at = bytes.len();
        self.fail("an unfinished string")
    }

    /// At a backslash.
    fn check_escape(&mut self) -> Parsed {
        match self.text.as_bytes().get(self.at + 1..).unwrap_or_default() {
            [b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => Ok(()),
            [b'u', a, b, c, d, ..] if [a, b, c, d].iter().all(|it| it.is_ascii_hexdigit()) => {
                self.seen.unicode_escape = true;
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
    #[inline]
    pub(super) fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    fn fail<T>(&self, what: &'static str) -> Parsed<T> {
        Err(Malformed { what, at: self.at })
    }
}
