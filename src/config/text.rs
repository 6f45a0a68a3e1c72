//! Text files as editors save them.

use std::io::{self, Read};
use std::path::Path;

const LARGEST_FILE: u64 = 16 << 20;

pub(super) fn read(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > LARGEST_FILE {
        return Err(io::Error::other("it is larger than 16 MiB"));
    }
    Ok(decode(&bytes))
}

/// UTF-8 or UTF-16, with any line ending. Other bytes become U+FFFD, which only a comment may hold.
pub(super) fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units)
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    // Files joined with `cat` have a byte order mark in the middle; DOS ends a file with Ctrl-Z.
    let text = text.trim_end_matches(['\0', '\x1a']).replace('\u{feff}', "");
    // A web page's spaces are often no-break ones.
    text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " ")
}
