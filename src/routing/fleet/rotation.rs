//! The state of round robin and of consistent hashing, which lasts as long as a list of replicas.

use std::collections::{BTreeSet, HashMap};
use std::net::{Ipv6Addr, SocketAddr};
use std::sync::Arc;

use once_cell::sync::OnceCell;
use parking_lot::Mutex;
use pingora_load_balancing::selection::consistent::KetamaHashing;
use pingora_load_balancing::selection::{BackendIter, BackendSelection};

use super::replica::Replica;

/// nginx gives up on a key after this many unusable backends.
pub(crate) const MISSES: usize = 20;
/// Each unit of weight is 160 points on the ring, so this bounds its size.
const HEAVIEST_ON_THE_RING: u32 = 100;

/// nginx's `hash … consistent`.
pub(crate) struct Ring {
    ketama: Arc<KetamaHashing>,
    replicas: HashMap<SocketAddr, usize>,
}

impl Ring {
    pub(crate) fn new(replicas: &[Replica]) -> Self {
        let mut points = BTreeSet::new();
        let mut by_address = HashMap::new();
        for (index, replica) in replicas.iter().enumerate() {
            let member = replica.backend.member();
            // Ketama knows only IP addresses, and each once.
            let made_up =
                (Ipv6Addr::from(u128::from(replica.backend.address_hash) + index as u128), 1)
                    .into();
            let address = member
                .addrs
                .first()
                .copied()
                .filter(|a| !by_address.contains_key(a))
                .unwrap_or(made_up);
            let weight = replica.role.weight.clamp(1, HEAVIEST_ON_THE_RING) as usize;
            points.extend(pingora_load_balancing::Backend::new_with_weight(
                &address.to_string(),
                weight,
            ));
            by_address.insert(address, index);
        }
        Self { ketama: Arc::new(KetamaHashing::build(&points)), replicas: by_address }
    }

    pub(crate) fn find(&self, key: &[u8], usable: impl Fn(usize) -> bool) -> Option<usize> {
        let mut points = self.ketama.iter(key);
        for _ in 0..MISSES {
            let replica = *self.replicas.get(points.next()?.addr.as_inet()?)?;
            if usable(replica) {
                return Some(replica);
            }
        }
        None
    }
}

/// What nginx's methods remember about one list of replicas.
#[derive(Default)]
pub(crate) struct Rotation {
    /// Round robin's running scores, by replica.
    pub(crate) credit: Mutex<Vec<i64>>,
    pub(crate) ring: OnceCell<Ring>,
}

impl Rotation {
    /// For the same backends, whose weights may have changed.
    pub(crate) fn carried_on(&self) -> Self {
        Self { credit: Mutex::new(self.credit.lock().clone()), ring: OnceCell::new() }
    }
}
