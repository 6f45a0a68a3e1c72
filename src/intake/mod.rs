//! What a request may reach, and on what terms.

mod asker;
mod passage;
mod passed;
mod prepare;

pub(crate) use asker::Asker;
pub(crate) use passage::Passage;
pub(crate) use passed::{KeyUse, Passed, PassedPlan};
pub(crate) use prepare::{Prepared, off_thread_if_large};
