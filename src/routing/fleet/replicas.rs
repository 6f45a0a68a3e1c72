//! A pool's backends at one time.

use super::canary::Canaries;
use super::replica::Replica;
use super::rotation::Rotation;

#[derive(Default)]
pub(crate) struct Replicas {
    pub(crate) all: Vec<Replica>,
    pub(crate) rotation: Rotation,
    pub(crate) canaries: Canaries,
    /// None is there to serve, but a successor is expected, so requests that wait go on waiting.
    pub(crate) are_away: bool,
    pub(crate) has_on_demand: bool,
}
