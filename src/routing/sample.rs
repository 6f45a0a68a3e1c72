//! In a large fleet, the backends that are worth asking first.
//!
//! The best of several dozen is as good as the best of all, once those that hold the most of the
//! prompt are among them.

use fastrand::Rng;

use super::cost::Auction;
use super::hashing::rendezvous_rank;
use super::models::Seat;

/// Up to this size, every backend is asked.
const LARGEST_ASKED_IN_FULL: usize = 96;
const BY_PREFIX: usize = 16;
/// The session's homes are the same on every gateway.
const BY_HOME: u64 = 12;
const BY_CHANCE: u32 = 36;

/// Indices into `seats`, or `None` if the fleet is small.
pub(super) fn draw(auction: &Auction<'_>, seats: &[Seat], rng: &mut Rng) -> Option<Vec<usize>> {
    if seats.len() <= LARGEST_ASKED_IN_FULL {
        return None;
    }
    let common_depth = auction.matches.depth_at_rank(BY_PREFIX);
    let lowest_home_rank = u64::MAX - u64::MAX / seats.len() as u64 * BY_HOME;
    let session = auction.request.session;
    let is_drawn = |&index: &usize| {
        let backend = &seats[index].backend;
        auction.matches.depth(&backend.cache) > common_depth
            || (session != 0 && rendezvous_rank(session, backend.address_hash) >= lowest_home_rank)
            || rng.u32(..seats.len() as u32) < BY_CHANCE
    };
    Some((0..seats.len()).filter(is_drawn).collect())
}
