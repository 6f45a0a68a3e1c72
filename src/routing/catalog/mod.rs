//! Which backends and models there are, and the pool that a name stands for.

mod absences;
pub(super) mod membership;
pub(super) mod models;
pub(super) mod undescribed;
pub(super) mod upstreams;
