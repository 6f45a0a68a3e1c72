//! Where a request goes. No I/O: every decision is handed the time and the RNG.
//!
//! [`decide`] is the heart: it prices a request on each backend, applies admission and lets the
//! strategy choose. [`Router`] holds the state that it reads, and carries its decisions out.

mod absences;
mod admission;
mod assignment;
mod backend;
mod cache;
mod canary;
mod decide;
mod demand;
mod dispatch;
mod estimate;
mod explain;
mod faults;
mod history;
mod mean;
mod membership;
mod models;
mod pacing;
mod peer_lines;
mod peers;
mod policy;
mod pool;
mod request;
mod rights;
mod router;
mod saved;
mod sizes;
mod strategy;
#[cfg(test)]
mod tests;
mod turns;
mod views;
mod waiting;
mod working_set;

pub(crate) use admission::LatencyBudget;
pub(crate) use assignment::{AssignedBackend, Assignment, Dropped, Lesson};
pub(crate) use backend::{Backend, Condition, Evidence, Findings, Member, Pod, is_part_of};
pub(crate) use cache::{CacheCheck, LostHit};
pub(crate) use decide::Refusal;
pub(crate) use dispatch::Routed;
pub(crate) use explain::explain;
pub(crate) use faults::{ModelFailure, Purpose};
pub(crate) use history::{Completion, CostRecord, DecisionRecord, PredictionRecord};
pub(crate) use membership::FirstLook;
pub(crate) use models::{ModelError, is_default};
pub(crate) use peers::{Event, Peers, Standing, Told};
pub use policy::{Candidate, CostTerm, Policy, Strategy};
pub(crate) use pool::{Pool, Replica};
pub(crate) use request::{Inquiry, Request, RequestedBudget, Sender, Tried};
pub(crate) use rights::{EngineSet, Rights};
pub(crate) use router::Router;
pub(crate) use saved::*;
pub(crate) use views::{AdmissionView, BackendView};
pub(crate) use waiting::QueuePlace;
pub(crate) use working_set::{HoldReason, Turn, WorkingSetView};
