//! Whose a stored thing is, such as a response or a file, and which backend holds it.

use xxhash_rust::xxh3::xxh3_64;

use crate::config::ClientId;

/// Stands for the id that an engine gave a thing.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct ObjectKey(pub(crate) u64);

/// An id is one backend's.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Ownership {
    pub(crate) key: ObjectKey,
    /// Stands for its backend.
    pub(crate) holder: u64,
    pub(crate) owner: ClientId,
    /// Responses are many, so they have a bound of their own and never push out a file.
    pub(crate) is_response: bool,
    /// The engine has chosen the id, and not the client.
    pub(crate) is_fresh: bool,
}

/// An ownership, as it is stored and told to other gateways.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Claim {
    pub(crate) ownership: Ownership,
    /// Since 1970.
    pub(crate) made_ms: u64,
}

impl ObjectKey {
    pub(crate) fn of(id: &str) -> Self {
        Self(xxh3_64(id.as_bytes()))
    }
}

impl Claim {
    /// Of an earlier release, which did not tell responses from files.
    pub(crate) fn of_unknown_kind(
        key: ObjectKey,
        holder: u64,
        owner: ClientId,
        made_ms: u64,
    ) -> Self {
        let ownership = Ownership { key, holder, owner, is_response: false, is_fresh: false };
        Self { ownership, made_ms }
    }

    /// An engine that has restarted may give an id out again, for a new thing. An id that a client
    /// has chosen must be no way to take a thing over.
    pub(crate) fn replaces(&self, other: &Self) -> bool {
        self.ownership.is_fresh && (!other.ownership.is_fresh || self.made_ms > other.made_ms)
    }
}
