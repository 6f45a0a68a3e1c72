//! In a large fleet, the backends that are worth pricing first.
//!
//! The best of several dozen is as good as the best of all, once those that hold the most of the
//! prompt are among them. The sizes are checked in virtual time on 128 engines.
//!
//! All are priced if none of the sample can take the request at once, or a custom policy is set.

use fastrand::Rng;

use super::hashing::rendezvous_rank;
use crate::routing::pricing::input::PricingInput;

/// Up to this size, every backend is priced.
const LARGEST_PRICED_IN_FULL: usize = 96;
const BY_PREFIX: usize = 16;
/// The backends that rank highest for the session, which are the same on every gateway.
const BY_SESSION: u64 = 12;
const BY_CHANCE: u32 = 36;

/// Indices of replicas, or `None` if the fleet is small.
pub(super) fn draw(input: &PricingInput<'_>, rng: &mut Rng) -> Option<Vec<usize>> {
    let replicas = &input.replicas.all;
    if replicas.len() <= LARGEST_PRICED_IN_FULL {
        return None;
    }
    let common_depth = input.cache.depth_at_rank(BY_PREFIX);
    let lowest_rank = u64::MAX - u64::MAX / replicas.len() as u64 * BY_SESSION;
    let session = input.request.session;
    let is_drawn = |&index: &usize| {
        let backend = &replicas[index].backend;
        input.cache.depth(&backend.cache) > common_depth
            || (session != 0 && rendezvous_rank(session, backend.address_hash) >= lowest_rank)
            || rng.u32(..replicas.len() as u32) < BY_CHANCE
    };
    Some((0..replicas.len()).filter(is_drawn).collect())
}
