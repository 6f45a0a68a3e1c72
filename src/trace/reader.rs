//! Reads a trace, a line at a time.

use std::io::{BufRead, Read};

use super::line::{TraceLine, VERSION};

const MOST_TOKENS: usize = 10_000_000;
const LONGEST_LINE: u64 = 64 << 20;
/// In milliseconds: thirty thousand years.
const LATEST: f64 = 1e15;

#[derive(Debug, thiserror::Error)]
pub(crate) enum BadTrace {
    #[error("line {0}: {1}")]
    Line(usize, BadLine),
    #[error("it has no requests")]
    Empty,
    #[error("it is a recording of version {0}, and this dio reads {VERSION}; use a newer dio")]
    Newer(u64),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum BadLine {
    #[error(transparent)]
    Unreadable(#[from] std::io::Error),
    #[error("it is not UTF-8 text; a compressed trace must be unpacked first")]
    NotText,
    #[error("it is cut short; a trace has one whole JSON object on each line")]
    NotWhole,
    #[error("{0}")]
    Json(String),
    #[error("a length is over {MOST_TOKENS} tokens")]
    TooLong,
    #[error("the timestamp is not a time in milliseconds")]
    Timestamp,
    #[error("it is longer than 64 MiB")]
    Endless,
}

/// Hands each request to `take`. Returns the number of the last line, if that was cut short.
pub(crate) fn read(
    mut input: impl BufRead,
    mut take: impl FnMut(TraceLine<'_>),
) -> Result<Option<usize>, BadTrace> {
    let (mut bytes, mut is_empty, mut cut_short) = (Vec::new(), true, None);
    for number in 1.. {
        let at = |cause| BadTrace::Line(number, cause);
        bytes.clear();
        let length = input.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut bytes);
        match length.map_err(|error| at(error.into()))? as u64 {
            0 => break,
            LONGEST_LINE => return Err(at(BadLine::Endless)),
            _ => {}
        }
        // A crash can leave zeros at the end of a file.
        let is_blank = |byte: &u8| byte.is_ascii_whitespace() || *byte == 0;
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let Some(last) = text.iter().rposition(|byte| !is_blank(byte)) else { continue };
        let text = &text[..=last];
        if let Some(earlier) = cut_short {
            return Err(BadTrace::Line(earlier, BadLine::NotWhole));
        }
        match serde_json::from_slice::<TraceLine<'_>>(text) {
            Ok(line) => {
                refuse_newer(line.dio.as_ref().and_then(|details| details.version))?;
                check(&line).map_err(at)?;
                take(line);
                is_empty = false;
            }
            Err(error) if error.is_eof() && !is_empty => cut_short = Some(number),
            Err(error) => {
                let value: serde_json::Value = serde_json::from_slice(text).unwrap_or_default();
                refuse_newer(value["dio"]["version"].as_u64())?;
                return Err(at(describe(&error, text)));
            }
        }
    }
    if is_empty { Err(BadTrace::Empty) } else { Ok(cut_short) }
}

fn refuse_newer(version: Option<u64>) -> Result<(), BadTrace> {
    version.filter(|&version| version > VERSION).map_or(Ok(()), |it| Err(BadTrace::Newer(it)))
}

fn check(line: &TraceLine<'_>) -> Result<(), BadLine> {
    if line.input_length.max(line.output_length) > MOST_TOKENS {
        return Err(BadLine::TooLong);
    }
    if (0.0..LATEST).contains(&line.timestamp) { Ok(()) } else { Err(BadLine::Timestamp) }
}

fn describe(error: &serde_json::Error, text: &[u8]) -> BadLine {
    match str::from_utf8(text) {
        _ if error.is_eof() => BadLine::NotWhole,
        Err(_) => BadLine::NotText,
        Ok(_) => {
            let message = error.to_string().replace(" at line 1 column", " at column");
            BadLine::Json(message.chars().take(300).collect())
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Written by dio 0.6.0. Every later release must load it.
    const VERSION_1: &str = include_str!("../../tests/fixtures/recording-v1.jsonl");

    fn lengths(bytes: &[u8]) -> Result<(Vec<usize>, Option<usize>), String> {
        let mut lengths = Vec::new();
        let cut_short = read(bytes, |line| lengths.push(line.input_length));
        Ok((lengths, cut_short.map_err(|error| error.to_string())?))
    }

    #[test]
    fn numbers_load_as_a_data_frame_writes_them() {
        let line = r#"{"timestamp":0.5,"input_length":6758.0,"output_length":1e2,"hash_ids":[0.0,-7],"model":3}"#;
        assert_eq!(lengths(format!("\u{feff}{line}\r\n\r\n").as_bytes()), Ok((vec![6758], None)));
    }

    #[test]
    fn what_does_not_load_names_its_cause() {
        for (text, cause) in [
            (&b" \n"[..], "it has no requests"),
            (br#"{"timestamp":1,"#, "line 1: it is cut short"),
            (b"\x1f\x8b\x08\xff", "line 1: it is not UTF-8"),
            (b"\n{}", "line 2: missing field `timestamp` at column 2"),
            (br#"{"timestamp":"noon"}"#, "line 1: invalid type: string \"noon\", expected a JSON"),
            (br#"{"dio":{"version":2},"at":1}"#, "it is a recording of version 2"),
            (
                VERSION_1.replace(r#""version":1"#, r#""version":3"#).as_bytes(),
                "it is a recording of",
            ),
        ] {
            let error = lengths(text).unwrap_err();
            assert!(error.starts_with(cause), "{error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default()
        })]

        #[test]
        fn cut_anywhere_its_whole_lines_load(end in VERSION_1.find('\n').unwrap()..VERSION_1.len()) {
            let (all, text) = (lengths(VERSION_1.as_bytes()).unwrap().0, &VERSION_1.as_bytes()[..end]);
            let whole = VERSION_1.as_bytes()[..=end].iter().filter(|&&byte| byte == b'\n').count();
            let (loaded, cut_short) = lengths(text).unwrap();
            prop_assert_eq!(&loaded[..], &all[..whole]);
            prop_assert!(cut_short.is_none_or(|line| line == whole + 1));
        }

        #[test]
        fn any_changed_byte_loads_or_is_named(at in 0..VERSION_1.len(), flip in 1..=u8::MAX) {
            let mut bytes = VERSION_1.as_bytes().to_vec();
            bytes[at] ^= flip;
            let error = lengths(&bytes).err();
            prop_assert!(error.is_none_or(|it| it.starts_with("line ") || it.contains("version")));
        }
    }
}
