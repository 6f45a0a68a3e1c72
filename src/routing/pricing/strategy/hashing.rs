//! Choosing a backend by a key.
//!
//! A key goes to the next backend if its own has no free slot, and waits if that is only short of
//! memory.

use std::collections::{BTreeSet, HashMap};
use std::net::{Ipv6Addr, SocketAddr};
use std::sync::Arc;

use pingora_load_balancing::selection::consistent::KetamaHashing;
use pingora_load_balancing::selection::{BackendIter, BackendSelection};

use crate::routing::Replica;

/// nginx gives up on a key after this many unusable backends.
const MISSES: usize = 20;
/// Each unit of weight is 160 points on the ring, so this bounds its size.
const HEAVIEST_ON_THE_RING: u32 = 100;

/// nginx's `hash … consistent`.
pub(super) struct Ring {
    ketama: Arc<KetamaHashing>,
    replicas: HashMap<SocketAddr, usize>,
}

impl Ring {
    pub(super) fn new(replicas: &[Replica]) -> Self {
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

    pub(super) fn find(&self, key: &[u8], usable: impl Fn(usize) -> bool) -> Option<usize> {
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

/// nginx's plain `hash`: a miss hashes again with the attempt's number in front.
pub(super) fn plain(key: &[u8], weights: &[u32], usable: impl Fn(usize) -> bool) -> Option<usize> {
    let hashes = (0..MISSES).scan(0u64, |sum, attempt| {
        let mut crc = crc32fast::Hasher::new();
        if attempt > 0 {
            crc.update(attempt.to_string().as_bytes());
        }
        crc.update(key);
        *sum += u64::from(crc.finalize() >> 16 & 0x7fff);
        Some(*sum)
    });
    hashes.filter_map(|hash| by_weight(hash, weights)).find(|&replica| usable(replica))
}

/// nginx's `ip_hash`, with its constants, over three octets of IPv4 or all of IPv6.
pub(super) fn ip(key: &[u8], weights: &[u32], usable: impl Fn(usize) -> bool) -> Option<usize> {
    let hashes = (0..MISSES).scan(89u64, |hash, _| {
        *hash = key.iter().fold(*hash, |hash, &byte| (hash * 113 + u64::from(byte)) % 6271);
        Some(*hash)
    });
    hashes.filter_map(|hash| by_weight(hash, weights)).find(|&replica| usable(replica))
}

fn by_weight(hash: u64, weights: &[u32]) -> Option<usize> {
    let mut left = hash.checked_rem(weights.iter().copied().map(u64::from).sum())?;
    weights
        .iter()
        .position(|&weight| left.checked_sub(weight.into()).map(|rest| left = rest).is_none())
}

/// The backend with the highest rank is a session's home, on every gateway.
pub(super) fn rendezvous_rank(session: u64, backend: u64) -> u64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(&session.to_le_bytes(), backend)
}
