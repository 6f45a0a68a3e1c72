//! What a pool is known by, and a backend's part in one. The code calls a pool of the settings an
//! upstream, as nginx does, since the router's `Pool` is one model's part of it.

use std::sync::Arc;

use super::PoolKind;

/// The pool that the top-level `backends` make.
pub(crate) const DEFAULT_POOL: &str = "default";

/// The same on every gateway. The default pool's is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct UpstreamId(pub(crate) u64);

/// The pool that some settings are for.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Upstream {
    pub(crate) name: Arc<str>,
    pub(crate) id: UpstreamId,
    pub(crate) kind: PoolKind,
    pub(super) is_one_of_several: bool,
}

/// A backend's part in one pool.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PoolPlace {
    pub(crate) upstream: Upstream,
    /// In the pool's list, on which the hashing methods depend.
    pub(crate) position: usize,
    pub(crate) role: PoolRole,
    /// The pool was removed, and still has requests.
    pub(crate) is_leaving: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PoolRole {
    pub(crate) weight: u32,
    pub(crate) backup: bool,
    pub(crate) down: bool,
}

impl UpstreamId {
    /// As in nginx, the case of a name does not count.
    pub(crate) fn of(name: &str) -> Self {
        match name {
            _ if name.eq_ignore_ascii_case(DEFAULT_POOL) => Self::default(),
            _ if name.bytes().any(|it| it.is_ascii_uppercase()) => {
                Self::of(&name.to_ascii_lowercase())
            }
            _ => Self(xxhash_rust::xxh3::xxh3_64(name.as_bytes())),
        }
    }
}

impl Upstream {
    pub(crate) fn new(name: &str, kind: PoolKind) -> Self {
        Self { name: name.into(), id: UpstreamId::of(name), kind, is_one_of_several: false }
    }

    /// A model's name where those of all pools stand together.
    pub(crate) fn qualify(&self, model: &str) -> String {
        if self.id == UpstreamId::default() {
            model.into()
        } else {
            format!("{model}@{}", self.name)
        }
    }

    /// Its name in logs and metrics. A lone pool has none there.
    pub(crate) fn label(&self) -> Option<&str> {
        self.is_one_of_several.then_some(&self.name)
    }
}

impl Default for Upstream {
    fn default() -> Self {
        Self::new(DEFAULT_POOL, PoolKind::Engines)
    }
}
