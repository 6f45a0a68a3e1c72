//! Reply text: a function of the conversation's hash and the token's position.

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Opens every reply, and so shows where a completions prompt ends and a partial reply begins.
pub(crate) const OPENER: &str = "Ok,";

/// About four bytes each. A few need escaping or several bytes, to test the seams of a stream.
const WORDS: [&str; 32] = [
    " the", " of", " and", " to", " in", " is", " that", " for", " it", " with", " as", " was",
    " on", " be", " at", " by", " this", " had", " not", " are", " but", " from", " have", " they",
    " one", " you", " were", " all", " né", " 雪", " \"a\"", " so.\n",
];

pub(crate) fn token(seed: u64, position: usize) -> &'static str {
    match position {
        0 => OPENER,
        _ => WORDS[xxh3_64_with_seed(&position.to_le_bytes(), seed) as usize % WORDS.len()],
    }
}

/// Where a partial reply ends.
#[derive(Default)]
pub(crate) struct Seam {
    pub(crate) tokens: usize,
    /// The whitespace that was trimmed from its last token, and so comes again.
    pub(crate) trimmed: &'static str,
}

/// `None` unless `partial` is the start of the reply, with or without its last whitespace.
pub(crate) fn seam(seed: u64, mut partial: &str) -> Option<Seam> {
    let mut tokens = 0;
    while !partial.is_empty() {
        let next = token(seed, tokens);
        tokens += 1;
        if partial == next.trim_end() {
            return Some(Seam { tokens, trimmed: &next[partial.len()..] });
        }
        partial = partial.strip_prefix(next)?;
    }
    Some(Seam { tokens, trimmed: "" })
}
