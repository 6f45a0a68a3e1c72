//! A partial message that an engine repeats at the head of its reply, where the client's API does not.

use xxhash_rust::xxh3::Xxh3Default;

use crate::api::Json;

/// The message is known by its hash, since it may be as large as the request.
#[derive(PartialEq)]
pub(in crate::api) struct Echo {
    chars: usize,
    hash: u64,
}

impl Echo {
    pub(in crate::api) fn of(message: Json<'_>) -> Self {
        Self::of_chars(message.chars())
    }

    /// What follows the message in a reply's text.
    pub(super) fn strip<'a>(&self, text: &'a str) -> &'a str {
        let mut chars = text.chars();
        let head = Self::of_chars(chars.by_ref().take(self.chars));
        if head == *self { chars.as_str() } else { text }
    }

    fn of_chars(chars: impl Iterator<Item = char>) -> Self {
        let mut hasher = Xxh3Default::new();
        let chars = chars.inspect(|&c| hasher.update(&u32::from(c).to_le_bytes())).count();
        Self { chars, hash: hasher.digest() }
    }
}
