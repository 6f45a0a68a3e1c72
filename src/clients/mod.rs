//! What each client may use, and what it has used. No I/O: the time and the date are handed in.

mod batch_inputs;
mod limits;
mod meter;
mod owners;
mod usage;

use std::sync::Arc;

use batch_inputs::BatchInputs;
pub(crate) use limits::{ClientUse, Limited, Limits, Permit, RecentUse};
pub(crate) use meter::{Expectation, Meter};
pub(crate) use owners::{Claim, ObjectKey, Ownership};
pub(crate) use usage::{ByClientAndModel, Counts, Day, UsageRow};

/// The name under which requests with `client_keys`, or with no key, are counted.
pub(crate) const UNNAMED: &str = "(unnamed)";

#[derive(Default)]
pub(crate) struct Accounts {
    pub(crate) limits: Arc<Limits>,
    pub(crate) batch_inputs: BatchInputs,
}
