//! Whether to take a request at all.
//!
//! Admission is a policy apart from ranking: a model good enough to rank backends can be too
//! coarse to hold against a threshold, so the default mode scales it by how wrong it has been.

mod budget;
mod check;

pub(crate) use self::budget::LatencyBudget;
pub(crate) use self::budget::{configured_budget, mode};
pub(crate) use self::check::BudgetCheck;
