//! Whether to take a request at all, and where it waits if no backend has room.
//!
//! Admission is a policy apart from ranking: a model good enough to rank backends can be too
//! coarse to hold against a threshold, so the default mode scales it by how wrong it has been.

mod budget;
mod check;
mod latencies;
mod queue;
mod shares;

pub(crate) use self::budget::LatencyBudget;
pub(super) use self::budget::{configured_budget, mode};
pub(super) use self::check::BudgetCheck;
pub(super) use self::latencies::RecentLatencies;
pub(super) use self::queue::{Line, Served, SharedRoom, Ticket};
pub(super) use self::shares::{Charge, Shares};
