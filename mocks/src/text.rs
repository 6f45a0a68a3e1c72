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

/// The tokens in `partial`, if it is exactly the start of the reply.
pub(crate) fn tokens_in(seed: u64, mut partial: &str) -> Option<usize> {
    let mut position = 0;
    while !partial.is_empty() {
        partial = partial.strip_prefix(token(seed, position))?;
        position += 1;
    }
    Some(position)
}
