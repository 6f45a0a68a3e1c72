//! Whose stored things are, by this gateway's database and the other gateways' word.

use super::Gateway;
use crate::clients::{ObjectKey, Ownership};
use crate::facts::Unavailable;

impl Gateway {
    /// Every known owner of a thing with one of these keys.
    pub(crate) async fn owners_of(
        &self,
        keys: &[ObjectKey],
    ) -> Result<Vec<Ownership>, Unavailable> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        self.facts.owners_of(keys).await
    }

    /// They are known at once, and are written even if the future is dropped. It ends when they are
    /// committed, or soon if the disk takes nothing.
    pub(crate) fn record_owners(
        &self,
        owners: Vec<Ownership>,
    ) -> impl Future<Output = ()> + Send + use<> {
        self.facts.add_owners(&owners);
        self.facts.committed()
    }
}
