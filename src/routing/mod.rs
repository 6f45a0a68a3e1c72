//! Where a request goes. No I/O: every decision is handed the time and the RNG.
//!
//! [`decide`] is the heart: it prices a request on each backend, applies admission and lets the
//! strategy choose. [`Router`] holds the state that it reads, and carries its decisions out.

mod assigning;
mod cache;
mod faults;
mod fleet;
mod history;
mod learning;
mod mean;
mod peers;
mod pool;
mod pricing;
mod queue;
mod reports;
mod request;
mod rights;
mod router;
mod shares;
mod sizes;
mod switching;
#[cfg(test)]
mod tests;
mod turns;
mod views;
mod visits;

pub(crate) use cache::{CacheCheck, LostHit, OpenTurn};
pub(crate) use faults::{ModelFailure, Purpose};
pub(crate) use fleet::backend::{Backend, Findings, Fitness, Member, Pod, Shown, is_part_of};
pub(crate) use fleet::membership::FirstLook;
pub(crate) use fleet::models::{ModelError, OTHER, is_default};
pub(crate) use history::{Completion, CostRecord, DecisionRecord, PredictionRecord};
pub(crate) use learning::assignment::{AssignedBackend, Assignment, Dropped, Lesson};
pub(crate) use learning::saved::*;
pub(crate) use peers::{PeerEvent, PeerState, Peers, Told};
pub(crate) use pool::{Pool, Replica};
pub(crate) use pricing::admission::LatencyBudget;
pub(crate) use pricing::decide::Refusal;
pub(crate) use pricing::explain::explain;
pub(crate) use pricing::holding::HoldReason;
pub use pricing::policy::{Candidate, CostTerm, Policy, Strategy};
pub(crate) use queue::dispatch::Routed;
pub(crate) use queue::view::HeldView;
pub(crate) use queue::waiting::{QueuePlace, WaitOutcome};
pub(crate) use request::{BackendQuery, Request, RequestedBudget, Sender, Tried};
pub(crate) use rights::{EngineSet, Rights};
pub(crate) use router::Router;
pub(crate) use switching::{
    BeingSwitched, DeviceView, Lease, LifeChange, Sight, Switch, SwitchEnd, SwitchFailure,
    SwitchNews, SwitchStep, SwitchingView, WaitView, Wish, WishProgress,
};
pub(crate) use views::{AdmissionView, BackendView};
pub(crate) use visits::Visit;
