//! What the files that clients have uploaded for batches ask for, until the batches begin.
//!
//! It is only a cache. A batch whose file is not here gets the narrowest rights, and is taken to
//! need all that its client has in a minute.

use hashlink::LruCache;
use parking_lot::Mutex;

use super::{ObjectKey, Ownership};
use crate::api::BatchInput;

const MOST_KEPT: usize = 1000;

/// By the file's key and its backend. Nothing is taken under its lock.
pub(crate) struct BatchInputs(Mutex<LruCache<(ObjectKey, u64), BatchInput>>);

impl Default for BatchInputs {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MOST_KEPT)))
    }
}

impl BatchInputs {
    /// With `None`, an id that an engine gives out again keeps nothing of the earlier file.
    pub(crate) fn set(&self, key: ObjectKey, holder: u64, input: Option<BatchInput>) {
        match input {
            Some(input) => drop(self.0.lock().insert((key, holder), input)),
            None => drop(self.0.lock().remove(&(key, holder))),
        }
    }

    pub(crate) fn of(&self, file: &Ownership) -> Option<BatchInput> {
        self.0.lock().get(&(file.key, file.holder)).cloned()
    }
}
