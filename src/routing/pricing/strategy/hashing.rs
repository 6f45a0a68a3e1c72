//! Choosing a backend by a key.
//!
//! A key goes to the next backend if its own has no free slot, and waits if that is only short of
//! memory.

use crate::routing::fleet::rotation::MISSES;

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
