//! The backends, their models, and the pool of each model.

pub(super) mod absences;
pub(super) mod backend;
pub(super) mod canary;
pub(super) mod membership;
pub(super) mod models;
pub(super) mod upstreams;
