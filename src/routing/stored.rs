//! Which backend holds a thing that a client can refer to later, such as a stored response, and
//! whose it is.

use hashlink::LruCache;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::Backend;
use crate::config::ClientId;

/// The oldest are forgotten first.
pub(super) const MOST_KEPT: usize = 100_000;

#[derive(Clone, Copy)]
pub(super) struct Stored {
    /// The address hash of its backend.
    pub(super) holder: u64,
    pub(super) owner: ClientId,
}

/// For a successor or another gateway: of each thing, the hash of its id, its holder and its owner.
#[derive(Default, Deserialize, Serialize)]
pub(crate) struct StoredNews(pub(crate) Vec<[u64; 3]>);

pub(crate) struct StoredObjects(Mutex<Known>);

struct Known {
    /// By the hash of the thing's id.
    all: LruCache<u64, Stored>,
    news: Option<StoredNews>,
}

impl Default for StoredObjects {
    fn default() -> Self {
        Self(Mutex::new(Known { all: LruCache::new(MOST_KEPT), news: None }))
    }
}

impl StoredObjects {
    /// Returns it as one entry of [`StoredNews`].
    pub(crate) fn remember(&self, id: &str, backend: &Backend, owner: ClientId) -> [u64; 3] {
        let (key, holder) = (xxh3_64(id.as_bytes()), backend.address_hash);
        self.0.lock().add(key, Stored { holder, owner });
        [key, holder, owner.0]
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.lock().all.is_empty()
    }

    pub(crate) fn all(&self) -> StoredNews {
        StoredNews(
            self.0.lock().all.iter().map(|(&key, it)| [key, it.holder, it.owner.0]).collect(),
        )
    }

    pub(crate) fn owner(&self, id: &str) -> Option<ClientId> {
        self.find(id).map(|stored| stored.owner)
    }

    /// Starts or stops keeping [`StoredNews`].
    pub(crate) fn keep_news(&self, keeps: bool) {
        self.0.lock().news = keeps.then(StoredNews::default);
    }

    pub(crate) fn take_news(&self) -> StoredNews {
        self.0.lock().news.as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub(crate) fn add_news(&self, news: &StoredNews) {
        let mut known = self.0.lock();
        for &[key, holder, owner] in &news.0 {
            known.add(key, Stored { holder, owner: ClientId(owner) });
        }
    }

    pub(super) fn find(&self, id: &str) -> Option<Stored> {
        self.0.lock().all.get(&xxh3_64(id.as_bytes())).copied()
    }

    /// The key and the owner of each thing there.
    pub(super) fn held_by(&self, backend: &Backend) -> (Vec<u64>, Vec<u64>) {
        let known = self.0.lock();
        let own = known.all.iter().filter(|(_, stored)| stored.holder == backend.address_hash);
        own.map(|(&key, stored)| (key, stored.owner.0)).unzip()
    }

    /// A key with no owner beside it is the unnamed client's.
    pub(super) fn restore(&self, keys: Vec<u64>, owners: Vec<u64>, backend: &Backend) {
        let owners = owners.into_iter().map(ClientId).chain(std::iter::repeat(ClientId::UNNAMED));
        let stored = owners.map(|owner| Stored { holder: backend.address_hash, owner });
        self.0.lock().all.extend(keys.into_iter().zip(stored));
    }
}

impl Known {
    fn add(&mut self, key: u64, stored: Stored) {
        // Some engines let a client choose the id, which must be no way to take a thing over.
        if self.all.peek(&key).is_some_and(|before| before.owner != stored.owner) {
            return;
        }
        self.all.insert(key, stored);
        if let Some(news) = self.news.as_mut().filter(|news| news.0.len() < MOST_KEPT) {
            news.0.push([key, stored.holder, stored.owner.0]);
        }
    }
}

impl StoredNews {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
