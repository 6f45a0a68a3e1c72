//! What requests and replies say. No I/O.

mod api;
pub(crate) mod translate;

pub(crate) use api::*;
