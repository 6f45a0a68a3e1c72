//! Why the database's facts were not copied to the store.

use super::link::StoreError;
use crate::facts::Unavailable;

#[derive(Debug, thiserror::Error)]
pub(super) enum MirrorError {
    #[error(transparent)]
    Database(#[from] Unavailable),
    #[error(transparent)]
    Store(#[from] StoreError),
}
