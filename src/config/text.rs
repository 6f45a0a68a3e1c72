//! Text files as editors save them: UTF-8, or UTF-16 with a byte order mark, with any line ends.

use std::io::{self, Read};
use std::path::Path;

const LARGEST_FILE: u64 = 16 << 20;

pub(crate) fn read(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > LARGEST_FILE {
        return Err(io::Error::other("it is larger than 16 MiB"));
    }
    decode(&bytes)
}

/// UTF-8, or what a byte order mark says. Other bytes become U+FFFD, which only a comment may hold.
pub(super) fn decode(bytes: &[u8]) -> io::Result<String> {
    let text = plain_lines(&encoding_rs::UTF_8.decode(bytes).0);
    if text.contains('\0') {
        let cause = "it holds NUL bytes, as UTF-16 with no byte order mark does; save it as UTF-8";
        return Err(io::Error::other(cause));
    }
    Ok(text)
}

/// Each line ends in `\n` alone.
pub(super) fn plain_lines(text: &str) -> String {
    // DOS ends a file with Ctrl-Z, and files joined with `cat` have a byte order mark in the middle.
    let text = text.trim_start_matches('\u{feff}').trim_end_matches(['\0', '\x1a']);
    text.replace("\r\n", "\n").replace('\r', "\n").replace("\n\u{feff}", "\n")
}
