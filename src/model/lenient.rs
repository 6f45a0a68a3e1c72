//! Saved values whose loss must not cost the rest of their file.

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, Serialize};

/// It reads as `None` where a `T` cannot be read, as when a number was saved as `null`.
#[derive(Default, Serialize)]
#[serde(transparent)]
pub(crate) struct Lenient<T>(pub(crate) Option<T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Lenient<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Read<T> {
            Good(T),
            Bad(IgnoredAny),
        }
        Ok(Self(match Read::deserialize(deserializer)? {
            Read::Good(value) => Some(value),
            Read::Bad(_) => None,
        }))
    }
}

impl<T> From<T> for Lenient<T> {
    fn from(value: T) -> Self {
        Self(Some(value))
    }
}
