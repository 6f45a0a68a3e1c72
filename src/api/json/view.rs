//! A value inside checked JSON. As in the engines, a missing field reads as null, null reads as
//! empty, and of duplicate keys the last counts.

use std::borrow::Cow;

use super::cursor::{Cursor, Malformed, Span};
use super::string::{self, Unescaped};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Json<'a>(&'a str);

impl Default for Json<'_> {
    fn default() -> Self {
        Self("null")
    }
}

impl std::fmt::Display for Json<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0)
    }
}

impl<'a> Json<'a> {
    pub(crate) fn parse(body: &'a [u8]) -> Result<Self, Malformed> {
        let mut cursor = Cursor::new(body)?;
        let value = cursor.value()?;
        cursor.end().map(|()| cursor.json(&value))
    }

    /// For a body that has been parsed, scanned or written here, which saves a pass over it.
    pub(crate) fn checked_body(body: &'a [u8]) -> Self {
        let text = simdutf8::basic::from_utf8(body).unwrap_or("null");
        Self(text.trim_start_matches('\u{feff}').trim_ascii())
    }

    /// `raw` is one value that is known to be well formed.
    pub(crate) fn checked(raw: &'a str) -> Self {
        Self(raw)
    }

    pub(crate) fn raw(self) -> &'a str {
        self.0
    }

    /// Where it lies in `body`, which it must have been read from.
    pub(crate) fn span_in(self, body: &[u8]) -> Option<Span> {
        let start = body.element_offset(self.0.as_bytes().first()?)?;
        Some(start..start + self.0.len())
    }

    pub(crate) fn is_null(self) -> bool {
        self.0 == "null"
    }

    pub(crate) fn is_object(self) -> bool {
        self.0.starts_with('{')
    }

    pub(crate) fn is_array(self) -> bool {
        self.0.starts_with('[')
    }

    pub(crate) fn is_string(self) -> bool {
        self.0.starts_with('"')
    }

    pub(crate) fn as_bool(self) -> Option<bool> {
        self.0.parse().ok()
    }

    pub(crate) fn as_u64(self) -> Option<u64> {
        self.0.parse().ok()
    }

    pub(crate) fn as_f64(self) -> Option<f64> {
        self.0.parse().ok()
    }

    /// A number, also one in quotes: the Python engines read `"1_000"` as 1000.
    pub(crate) fn lenient_number(self) -> Option<f64> {
        self.as_f64().or_else(|| self.name()?.trim().replace('_', "").parse().ok())
    }

    /// As the Python engines read a switch.
    pub(crate) fn is_on(self) -> bool {
        let words = ["true", "t", "yes", "y", "on", "1"];
        let says_so = |text: Cow<'_, str>| words.iter().any(|word| text.eq_ignore_ascii_case(word));
        self.0 == "true" || self.as_f64() == Some(1.0) || self.name().is_some_and(says_so)
    }

    /// Whether it says anything: it is not null, false, zero or empty.
    pub(crate) fn is_set(self) -> bool {
        match self.0.as_bytes().first() {
            Some(b'[' | b'{') => !self.0[1..].trim_ascii_start().starts_with([']', '}']),
            Some(b'"') => self.0.len() > 2,
            _ => !matches!(self.0, "null" | "false") && self.as_f64() != Some(0.0),
        }
    }

    /// What stands between a string's quotes, with its escapes left in. Empty for another type.
    pub(crate) fn escaped(self) -> &'a str {
        string::between_quotes(self.0)
    }

    pub(crate) fn chars(self) -> Unescaped<'a> {
        Unescaped(self.escaped())
    }

    /// The characters of what [`Self::escaped`] gave.
    pub(crate) fn unescape(escaped: &'a str) -> Unescaped<'a> {
        Unescaped(escaped)
    }

    pub(crate) fn text(self) -> Option<Cow<'a, str>> {
        string::text(self.0)
    }

    /// The text of a short string, so that a huge one is not copied only to be compared.
    pub(crate) fn name(self) -> Option<Cow<'a, str>> {
        string::name(self.0)
    }

    pub(crate) fn is(self, text: &str) -> bool {
        self.name().is_some_and(|name| name == text)
    }

    pub(crate) fn items(self) -> impl Iterator<Item = Self> + Clone {
        self.values_after('[')
    }

    /// Each key, and its value.
    pub(crate) fn members(self) -> impl Iterator<Item = (Self, Self)> {
        let mut values = self.values_after('{');
        std::iter::from_fn(move || values.next().zip(values.next()))
    }

    /// Passes over the whole object; [`Self::pick`] finds several fields in one pass.
    pub(crate) fn get(self, name: &str) -> Self {
        self.pick([name])[0]
    }

    pub(crate) fn pick<const N: usize>(self, names: [&str; N]) -> [Self; N] {
        self.pick_by(names, |key, name| key == name)
    }

    /// As Go reads an object.
    pub(crate) fn pick_in_any_case<const N: usize>(self, names: [&str; N]) -> [Self; N] {
        self.pick_by(names, str::eq_ignore_ascii_case)
    }

    fn pick_by<const N: usize>(self, names: [&str; N], same: fn(&str, &str) -> bool) -> [Self; N] {
        let mut found = [Self::default(); N];
        for (key, value) in self.members() {
            let key = key.name().unwrap_or_default();
            if let Some(at) = names.iter().position(|name| same(&key, name)) {
                found[at] = value;
            }
        }
        found
    }

    fn values_after(self, bracket: char) -> impl Iterator<Item = Self> + Clone {
        let mut cursor = Cursor::over(self.0.strip_prefix(bracket).unwrap_or_default());
        std::iter::from_fn(move || cursor.next_value().map(Self))
    }
}

impl<'a> Cursor<'a> {
    /// `span` is that of a value that was passed over.
    pub(crate) fn json(&self, span: &Span) -> Json<'a> {
        Json::checked(self.raw(span))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;

    fn tree(json: Json<'_>) -> Value {
        match json.text() {
            Some(text) => text.into(),
            None if json.is_array() => json.items().map(tree).collect(),
            None if json.is_object() => {
                json.members().map(|(key, value)| (key.text().unwrap(), tree(value))).collect()
            }
            None => json.raw().parse().unwrap(),
        }
    }

    proptest! {
        #![proptest_config(crate::api::seeded(512))]

        #[test]
        fn a_view_reads_what_serde_json_reads(text in crate::api::scan::tests::json_text()) {
            if let Ok(expected) = text.parse::<Value>() {
                let json = Json::parse(text.as_bytes()).unwrap();
                prop_assert_eq!(tree(json.get("k")), expected["k"].clone());
                prop_assert_eq!(tree(json), expected);
            }
        }
    }

    #[test]
    fn half_a_surrogate_pair_is_replaced() {
        let json = Json::parse(br#""a\ud83d\u0041\ude00\t""#).unwrap();
        assert_eq!(json.text().unwrap(), "a\u{fffd}A\u{fffd}\t");
    }
}
