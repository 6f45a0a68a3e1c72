//! What a request would cost on each backend, whether to take it, and where to send it.

pub(super) mod admission;
pub(super) mod decide;
pub(super) mod estimate;
pub(super) mod explain;
pub(super) mod holding;
pub(super) mod pacing;
pub(super) mod policy;
pub(super) mod strategy;
pub(super) mod waking;
