//! One model on one backend.

use std::sync::Arc;

use super::backend::{Backend, Findings, SharedModel, Snapshot};
use crate::config::{PoolRole, Settings};
use crate::model::Instant;

#[derive(Clone)]
pub(crate) struct Replica {
    pub(crate) backend: Arc<Backend>,
    /// The backend's in this upstream.
    pub(crate) role: PoolRole,
    /// The model's name on this backend, if it lists one.
    pub(crate) model: Option<Arc<str>>,
    /// The backend's `model_names` put it into a pool of another name.
    pub(crate) is_renamed: bool,
    /// The name to put in a request, if that is not `model`.
    pub(crate) send_as: Option<Arc<str>>,
    /// Longest prompt and reply together, in tokens.
    pub(crate) context: Option<u64>,
    pub(crate) digest: Option<Arc<str>>,
    pub(crate) cannot_continue: bool,
    pub(crate) ignores_case: bool,
    pub(crate) state: SharedModel,
}

impl Replica {
    pub(crate) fn is_serving(&self, now: Instant) -> bool {
        !self.role.down && self.backend.is_available(now)
    }

    /// The name by which a request must ask this backend for the model.
    pub(crate) fn name_in_requests(&self) -> Option<Arc<str>> {
        self.send_as.clone().or_else(|| self.model.clone())
    }

    pub(crate) fn with_findings<T>(&self, act: impl FnOnce(&mut Findings) -> T) -> T {
        act(&mut self.state.lock().findings)
    }

    pub(crate) fn snapshot(&self, settings: &Settings, now: Instant) -> Snapshot {
        Snapshot::of(&self.backend.lock(), &self.state.lock(), self.role, settings, now)
    }
}
