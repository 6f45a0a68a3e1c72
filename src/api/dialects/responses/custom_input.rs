//! The free text of a custom tool's call, from the arguments of the function that stood for it.

use crate::api::Json;

/// Reads the string of `{"input": "…"}` as the arguments grow.
#[derive(Default)]
pub(super) struct CustomInput {
    /// How far the arguments are read, once the string has begun.
    read_to: Option<usize>,
    has_ended: bool,
}

impl CustomInput {
    /// The text that is new since the last call.
    pub(super) fn next(&mut self, arguments: &str) -> String {
        let from = self.read_to.or_else(|| start_of_text(arguments)).filter(|_| !self.has_ended);
        let Some((from, rest)) = from.and_then(|at| Some((at, arguments.get(at..)?))) else {
            return String::new();
        };
        let length = whole_characters(rest.as_bytes());
        self.read_to = Some(from + length);
        self.has_ended = rest.as_bytes().get(length) == Some(&b'"');
        Json::checked(&format!("\"{}\"", rest.get(..length).unwrap_or_default())).chars().collect()
    }

    pub(super) fn has_begun(&self) -> bool {
        self.read_to.is_some()
    }
}

/// All of the text. A model may choose another name for the string, or write no JSON at all.
pub(super) fn whole_input(arguments: &str) -> String {
    let mut input = CustomInput::default();
    let text = input.next(arguments);
    let object = Json::parse(arguments.as_bytes()).ok().filter(|it| it.is_object());
    let Some(object) = object.filter(|_| !input.has_begun()) else {
        return if input.has_begun() { text } else { arguments.into() };
    };
    let mut values = object.members().map(|(_, value)| value);
    let only = values.next().filter(|_| values.next().is_none()).unwrap_or_default();
    let string = object.get("input").text().or_else(|| only.text());
    string.map_or_else(|| if object.is_set() { arguments } else { "" }.into(), Into::into)
}

fn start_of_text(arguments: &str) -> Option<usize> {
    let tokens = ["{", r#""input""#, ":", "\""];
    let rest = tokens.iter().try_fold(arguments, |rest, it| rest.trim_start().strip_prefix(it))?;
    Some(arguments.len() - rest.len())
}

/// The length of the inside of a string, up to its closing quote or to an escape that is not whole.
fn whole_characters(escaped: &[u8]) -> usize {
    let mut at = 0;
    loop {
        let length = match escaped.get(at..).unwrap_or_default() {
            [] | [b'"', ..] => return at,
            // The first of a surrogate pair waits for the second.
            [b'\\', b'u', b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', rest @ ..] => {
                if matches!(rest.get(2..4), None | Some(b"\\u")) { 12 } else { 6 }
            }
            [b'\\', b'u', ..] => 6,
            [b'\\', ..] => 2,
            _ => 1,
        };
        if at + length > escaped.len() {
            return at;
        }
        at += length;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::api::seeded(300))]

        #[test]
        fn the_text_is_the_same_however_the_arguments_grow(text in "(\\PC|[\"\\\\\n😀]){0,20}", step in 1..9_usize) {
            let plain = serde_json::json!({"input": text}).to_string();
            let units = text.encode_utf16().map(|unit| format!("\\u{unit:04x}"));
            let in_ascii = format!(r#"{{ "input" : "{}" }}"#, String::from_iter(units));
            for arguments in [plain, in_ascii] {
                let ends = arguments.char_indices().map(|(at, _)| at).step_by(step);
                let mut input = CustomInput::default();
                let grown = ends.chain([arguments.len()]).map(|end| input.next(&arguments[..end]));
                prop_assert_eq!(&String::from_iter(grown), &text);
                prop_assert_eq!(&whole_input(&arguments), &text);
            }
        }
    }

    #[test]
    fn arguments_of_another_shape_still_give_their_text() {
        for (arguments, text) in [
            (r#"{"patch": "a\nb"}"#, "a\nb"),
            (r#"{"why": "x", "input": "a"}"#, "a"),
            (r#"{"a": "x", "b": "y"}"#, r#"{"a": "x", "b": "y"}"#),
            (r#"{"input": "cut \u00"#, "cut "),
            ("*** Begin Patch", "*** Begin Patch"),
            ("{}", ""),
        ] {
            assert_eq!(whole_input(arguments), text);
        }
    }
}
