//! The text of a JSON string. `raw` is any well-formed value, as it is written.

use std::borrow::Cow;

/// No longer string is a name or a number that the gateway looks for, however it is escaped.
const LONGEST_NAME: usize = 256;

#[inline]
pub(super) fn between_quotes(raw: &str) -> &str {
    raw.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or_default()
}

/// `None` for another type.
#[inline]
pub(super) fn text(raw: &str) -> Option<Cow<'_, str>> {
    let escaped = raw.starts_with('"').then(|| between_quotes(raw))?;
    let has_escape = escaped.bytes().fold(false, |found, byte| found | (byte == b'\\'));
    Some(if has_escape { Unescaped(escaped).collect() } else { escaped.into() })
}

/// `None` for a long string too.
#[inline]
pub(super) fn name(raw: &str) -> Option<Cow<'_, str>> {
    (raw.len() <= LONGEST_NAME).then(|| text(raw))?
}

/// The characters of a string. Half of a surrogate pair reads as U+FFFD.
#[derive(Clone)]
pub(crate) struct Unescaped<'a>(pub(super) &'a str);

impl<'a> Unescaped<'a> {
    /// What is left, still escaped.
    pub(crate) fn rest(&self) -> &'a str {
        self.0
    }
}

impl Iterator for Unescaped<'_> {
    type Item = char;

    fn next(&mut self) -> Option<char> {
        let unit =
            |at: usize| u16::from_str_radix(self.0.get(at..at + 6)?.strip_prefix("\\u")?, 16).ok();
        let mut chars = self.0.chars();
        let (next, length) = match (chars.next()?, chars.next()) {
            ('\\', Some('u')) => {
                match char::decode_utf16(unit(0).into_iter().chain(unit(6))).next()? {
                    Ok(decoded) => (decoded, 6 * decoded.len_utf16()),
                    Err(_) => (char::REPLACEMENT_CHARACTER, 6),
                }
            }
            ('\\', Some('b')) => ('\u{8}', 2),
            ('\\', Some('f')) => ('\u{c}', 2),
            ('\\', Some('n')) => ('\n', 2),
            ('\\', Some('r')) => ('\r', 2),
            ('\\', Some('t')) => ('\t', 2),
            ('\\', Some(itself)) => (itself, 2),
            (plain, _) => (plain, plain.len_utf8()),
        };
        self.0 = self.0.get(length..)?;
        Some(next)
    }
}
