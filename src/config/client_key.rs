//! A named client's key, of which only the hash is kept.

use std::fmt;
use std::str::FromStr;

use ring::digest::{SHA256, digest};

use super::Secret;
use super::node::Node;
use super::reader::Reader;
use super::secret::HIDDEN;
use super::value::Value;

pub(super) const HASH_PREFIX: &str = "sha256:";

/// It prints as a config file holds it.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Deserialize, serde::Serialize,
)]
pub(crate) struct KeyHash(#[serde(with = "hex")] [u8; 32]);

impl KeyHash {
    pub(crate) fn of(key: &[u8]) -> Self {
        Self(digest(&SHA256, key).as_ref().try_into().unwrap_or_default())
    }
}

pub(crate) fn new_client_key() -> Result<String, &'static str> {
    Ok(format!("dio-{}", super::unguessable()?))
}

impl fmt::Display for KeyHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{HASH_PREFIX}{}", hex::encode(self.0))
    }
}

impl FromStr for KeyHash {
    type Err = &'static str;

    /// Also with a misspelt prefix.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut hash = Self::default();
        let decoded = digits_of(text).map(|digits| hex::decode_to_slice(digits, &mut hash.0));
        decoded.and_then(Result::ok).map(|()| hash).ok_or("`sha256:` takes 64 hexadecimal digits")
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ClientKey {
    pub(super) hash: KeyHash,
    shown: String,
}

impl Value for ClientKey {
    const HINT: &'static str = Secret::HINT;

    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let secret = Secret::read(node, reader)?;
        let (key, shown) = (secret.expose(), secret.shown());
        if digits_of(key).is_none() {
            return Some(Self { hash: KeyHash::of(key.as_bytes()), shown: shown.into() });
        }
        let hash: KeyHash = reader.accept(&node.origin, key.parse())?;
        Some(Self { hash, shown: if shown == HIDDEN { hash.to_string() } else { shown.into() } })
    }

    fn separate(text: &str, is_alone: bool) -> Vec<&str> {
        Secret::separate(text, is_alone)
    }

    fn show(&self) -> serde_json::Value {
        self.shown.as_str().into()
    }
}

/// A misspelt hash must not become a key that anyone who reads the file holds.
fn digits_of(hash: &str) -> Option<&str> {
    let (kind, digits) = hash.split_once(':')?;
    let kind = kind.replace('-', "").to_ascii_lowercase();
    (strsim::damerau_levenshtein(&kind, "sha256") <= 1).then_some(digits)
}
