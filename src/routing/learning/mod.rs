//! What replies teach, and how that outlasts a restart.

pub(super) mod assignment;
pub(super) mod demand;
pub(super) mod interest;
pub(super) mod saved;
