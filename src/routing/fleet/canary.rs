//! Which conversations go to a canary.
//!
//! The session's hash draws the lot, so every turn, every process and every gateway draws the same.
//! Each side takes the other's work only while that has no healthy backend.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::replica::Replica;
use crate::routing::cache::CacheView;
use crate::routing::request::Request;

/// A pool's canaries: the index of each, and the end of its part of the lots from 0 to 1.
#[derive(Default)]
pub(crate) struct Canaries(Vec<(usize, f64)>);

/// Where a request belongs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    /// The pool has no canary.
    Any,
    Usual,
    Canary(usize),
}

impl Canaries {
    pub(crate) fn among(replicas: &[Replica]) -> Self {
        let mut end = 0.0;
        let canary = |(index, replica): (usize, &Replica)| {
            end += replica.backend.member().spec.traffic_share?.0;
            Some((index, end))
        };
        Self(replicas.iter().enumerate().filter_map(canary).collect())
    }

    pub(crate) fn for_request(
        &self,
        request: &Request,
        all: &[Replica],
        cache: &CacheView<'_>,
    ) -> Side {
        if self.0.is_empty() {
            return Side::Any;
        }
        let lot = xxh3_64_with_seed(&request.session.to_le_bytes(), 0) as f64 / u64::MAX as f64;
        let drawn = self.0.iter().find(|(_, end)| lot < *end);
        let drawn = drawn.map_or(Side::Usual, |&(index, _)| Side::Canary(index));
        if !request.prompt.mid_conversation {
            return drawn;
        }
        // A conversation that began under other shares stays where it is.
        let holders = (0..all.len()).filter(|&index| cache.is_hit(&all[index].backend.cache));
        let claim = |&index: &usize| {
            (cache.cached(&all[index].backend.cache), self.side_of(index) == drawn)
        };
        holders.max_by_key(claim).map_or(drawn, |index| self.side_of(index))
    }

    /// Whether the replica is on another side than the request.
    pub(crate) fn is_off_side(&self, index: usize, side: Side) -> bool {
        side != Side::Any && self.side_of(index) != side
    }

    fn side_of(&self, index: usize) -> Side {
        if self.0.iter().any(|(canary, _)| *canary == index) {
            Side::Canary(index)
        } else {
            Side::Usual
        }
    }
}
