//! Whose stored things are, by this gateway's database and the other gateways' word.

use super::Gateway;
use crate::clients::{Claim, ObjectKey, Ownership};
use crate::config::ClientId;
use crate::facts::Unavailable;

/// Another gateway's news arrives within two rounds with the store. This allows for slow ones.
const ROUNDS_FOR_NEWS: usize = 4;

/// How dio 0.6.0 tells of a stored thing: its key, its backend's address hash, and its owner.
pub(crate) type OldClaim = [u64; 3];

impl Gateway {
    /// Every known owner of a thing with one of these keys.
    pub(crate) async fn owners_of(
        &self,
        keys: &[ObjectKey],
    ) -> Result<Vec<Ownership>, Unavailable> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let mut known = self.facts.owners_of(keys).await?;
        for round in 0..=ROUNDS_FOR_NEWS {
            let is_unknown = |key: &ObjectKey| known.iter().all(|it| it.key != *key);
            let unknown = Vec::from_iter(keys.iter().copied().filter(is_unknown));
            match round {
                _ if unknown.is_empty() => break,
                // Boxed, or every request's task would keep room for it.
                0 if Box::pin(self.fetch_owners(&unknown)).await => {}
                0 => continue,
                _ if self.store.next_round_with_peers().await => {}
                _ => break,
            }
            known.extend(self.facts.owners_of(&unknown).await?);
        }
        Ok(known)
    }

    /// They are known at once, and are written even if the future is dropped. It ends when they are
    /// committed, or soon if the disk takes nothing.
    pub(crate) fn record_owners(
        &self,
        owners: Vec<Ownership>,
    ) -> impl Future<Output = ()> + Send + use<> {
        let made_ms = self.unix_now();
        let claims =
            Vec::from_iter(owners.into_iter().map(|ownership| Claim { ownership, made_ms }));
        self.facts.add_owners(&claims);
        self.store.tell_of(claims);
        self.facts.committed()
    }

    /// It does not say what kind of thing it is, so it gets the bound that files have.
    pub(crate) fn read_old_claim(
        &self,
        [key, address_hash, owner]: OldClaim,
        made_ms: u64,
    ) -> Claim {
        let backends = self.router.backends();
        let backend = backends.iter().find(|backend| backend.address_hash == address_hash);
        let holder = backend.map_or(address_hash, |backend| backend.holder());
        Claim::of_unknown_kind(ObjectKey(key), holder, ClientId(owner), made_ms)
    }
}
