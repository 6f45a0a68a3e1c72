//! What each client may use, and what it has used. No I/O: the time and the date are handed in.

mod batch_inputs;
mod expectation;
mod labels;
mod limits;
mod meter;
mod owners;
mod quotas;
mod report;
mod usage;

use std::sync::Arc;

use batch_inputs::BatchInputs;
pub(crate) use expectation::Expectation;
use labels::Labels;
pub(crate) use limits::{ClientUse, LimitLine, Limited, Limits, NearLimit, Permit, RecentUse};
pub(crate) use meter::Meter;
pub(crate) use owners::{Claim, ObjectKey, Ownership};
pub(crate) use quotas::{Debt, Draw, Payer, Purse, PurseId, Quotas, Stake};
pub(crate) use report::{Column, Sum, Summer, UsageQuery};
pub(crate) use usage::{ByClientAndModel, Counts, Day, UsageRow};

/// The name under which requests with `client_keys`, or with no key, are counted.
pub(crate) const UNNAMED: &str = "(unnamed)";

#[derive(Default)]
pub(crate) struct Accounts {
    pub(crate) limits: Arc<Limits>,
    pub(crate) quotas: Quotas,
    pub(crate) labels: Labels,
    pub(crate) batch_inputs: BatchInputs,
}
