//! The backends, and the models on them.

pub(super) mod backend;
pub(super) mod canary;
pub(super) mod replica;
pub(super) mod replicas;
pub(super) mod rotation;
