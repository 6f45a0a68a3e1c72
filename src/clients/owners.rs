//! Whose a stored thing is, such as a response or a file, and which backend holds it.

use xxhash_rust::xxh3::xxh3_64;

use crate::config::ClientId;

/// Stands for the id that an engine gave a thing.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct ObjectKey(pub(crate) u64);

/// An id is one backend's, and its first owner there stays: some engines let a client choose the
/// id, which must be no way to take a thing over.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Ownership {
    pub(crate) key: ObjectKey,
    /// The address hash of its backend.
    pub(crate) holder: u64,
    pub(crate) owner: ClientId,
    /// Responses are many, so they have a bound of their own and never push out a file.
    pub(crate) is_response: bool,
}

impl ObjectKey {
    pub(crate) fn of(id: &str) -> Self {
        Self(xxh3_64(id.as_bytes()))
    }
}
