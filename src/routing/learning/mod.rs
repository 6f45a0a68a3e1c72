//! A request on a backend, and what requests and replies teach.

pub(super) mod assignment;
pub(super) mod demand;
pub(super) mod interest;
