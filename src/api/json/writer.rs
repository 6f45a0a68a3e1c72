//! Writes a translation straight into its bytes, within a bound.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

use super::Json;

/// Any translation may be this large. Small bodies can grow many times over, harmlessly.
const ALWAYS_ALLOWED: usize = 4 << 20;
/// A larger one may be this many quarters of its source, which keeps both together under three
/// times the source.
const MOST_QUARTERS: usize = 7;

/// How large a large body may become, once edited or translated.
pub(crate) fn largest_copy(size: usize) -> usize {
    size / 4 * MOST_QUARTERS
}

#[derive(Debug, thiserror::Error)]
#[error("would be over 1.75 times as large once translated")]
pub(crate) struct TooLarge;

pub(crate) struct JsonWriter {
    bytes: Vec<u8>,
    limit: usize,
    overflowed: bool,
}

impl JsonWriter {
    pub(crate) fn for_source(size: usize) -> Self {
        let limit = largest_copy(size).max(ALWAYS_ALLOWED);
        Self { bytes: Vec::with_capacity(size + size / 4), limit, overflowed: false }
    }

    /// Text that is already JSON.
    pub(crate) fn raw(&mut self, text: &str) -> &mut Self {
        // `finish` reports an overflow.
        let _ = self.write(text.as_bytes());
        self
    }

    /// JSON that must not break a line of NDJSON. Only its whitespace can hold a line break.
    pub(crate) fn on_one_line(&mut self, text: &str) -> &mut Self {
        let mut copied = 0;
        for at in memchr::memchr2_iter(b'\r', b'\n', text.as_bytes()) {
            self.raw(&text[copied..at]);
            copied = at + 1;
        }
        self.raw(&text[copied..])
    }

    pub(crate) fn string(&mut self, text: &str) -> &mut Self {
        let _ = serde_json::to_writer(&mut *self, text);
        self
    }

    /// Adds text to a string that is open.
    pub(crate) fn in_string(&mut self, text: &str) -> &mut Self {
        struct Unquoted;
        impl Formatter for Unquoted {
            fn begin_string<W: ?Sized + Write>(&mut self, _: &mut W) -> io::Result<()> {
                Ok(())
            }
            fn end_string<W: ?Sized + Write>(&mut self, _: &mut W) -> io::Result<()> {
                Ok(())
            }
        }
        let _ = text.serialize(&mut Serializer::with_formatter(&mut *self, Unquoted));
        self
    }

    pub(crate) fn position(&self) -> usize {
        self.bytes.len()
    }

    /// A member of another object, as it is.
    pub(crate) fn member(&mut self, key: Json<'_>, value: Json<'_>) -> &mut Self {
        self.item().raw(key.raw()).raw(":").raw(value.raw())
    }

    /// Begins an object with the members of `object`, other than those named.
    pub(crate) fn open_without(&mut self, object: Json<'_>, names: &[&str]) -> &mut Self {
        self.raw("{");
        for (key, value) in object.members() {
            let name = key.name().unwrap_or_default();
            if !names.iter().any(|unwanted| name.eq_ignore_ascii_case(unwanted)) {
                self.member(key, value);
            }
        }
        self
    }

    /// Begins an element of a list.
    pub(crate) fn item(&mut self) -> &mut Self {
        if matches!(self.bytes.last(), None | Some(b'[' | b'{')) { self } else { self.raw(",") }
    }

    /// Begins a member of an object. `name` needs no escapes.
    pub(crate) fn key(&mut self, name: &str) -> &mut Self {
        self.item().raw("\"").raw(name).raw("\":")
    }

    /// `value` shows as JSON.
    pub(crate) fn value(&mut self, value: impl Display) -> &mut Self {
        let _ = write!(self, "{value}");
        self
    }

    pub(crate) fn field(&mut self, name: &str, value: impl Display) -> &mut Self {
        self.key(name).value(value)
    }

    pub(crate) fn field_if_some(&mut self, name: &str, value: Option<impl Display>) -> &mut Self {
        value.into_iter().fold(self, |writer, value| writer.field(name, value))
    }

    pub(crate) fn finish(self) -> Result<Vec<u8>, TooLarge> {
        if self.overflowed { Err(TooLarge) } else { Ok(self.bytes) }
    }
}

impl Write for JsonWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.overflowed |= self.bytes.len() + bytes.len() > self.limit;
        if !self.overflowed {
            self.bytes.extend_from_slice(bytes);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
