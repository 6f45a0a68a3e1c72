//! `/admin/backends`, and the original DIO's `/debug/backends`.

mod draining;
mod membership;
mod showing;

pub(super) use draining::drain;
pub(super) use membership::{add, add_as_original, remove, remove_as_original};
pub(crate) use showing::BackendReply;
pub(super) use showing::{list, one};
