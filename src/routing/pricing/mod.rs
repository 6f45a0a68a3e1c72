//! What a request would cost on each backend, whether to take it, and where to send it.

pub(super) mod admission;
pub(super) mod decide;
pub(super) mod estimate;
pub(super) mod holding;
pub(super) mod input;
pub(super) mod latencies;
mod pacing;
mod phased_memory;
pub(super) mod policy;
pub(super) mod price;
pub(super) mod profile;
pub(super) mod strategy;
pub(super) mod waking;
