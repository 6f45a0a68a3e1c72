//! A named client's key, of which only the hash is kept.

use std::fmt;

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
        // A misspelt hash must not become a key that anyone who reads the file holds.
        let Some((_, digits)) = key.split_once(':').filter(|(kind, _)| is_sha_256(kind)) else {
            return Some(Self { hash: KeyHash::of(key.as_bytes()), shown: shown.into() });
        };
        let mut hash = KeyHash::default();
        let decoded = hex::decode_to_slice(digits, &mut hash.0);
        reader
            .accept(&node.origin, decoded.map_err(|_| "`sha256:` takes 64 hexadecimal digits"))?;
        Some(Self { hash, shown: if shown == HIDDEN { hash.to_string() } else { shown.into() } })
    }

    fn separate(text: &str, is_alone: bool) -> Vec<&str> {
        Secret::separate(text, is_alone)
    }

    fn show(&self) -> serde_json::Value {
        self.shown.as_str().into()
    }
}

fn is_sha_256(kind: &str) -> bool {
    kind.replace('-', "").eq_ignore_ascii_case("sha256")
}
