//! Where a request goes. No I/O: every decision is handed the time and the RNG.
//!
//! `pricing::decide` is the heart: it prices a request on each backend, applies admission and lets
//! the strategy choose. [`Router`] holds the state that it reads, and carries its decisions out.
//!
//! Each module uses only those before it:
//!
//! 1. `mean`, `request`, `sizes`, `shares`, `faults`, `line`, `peer_lines`
//! 2. `cache`, `fleet`, `rights`, `tried`
//! 3. `pricing`, `history`, `learning`
//! 4. `pool`, `held`, `scaling`, `queue`, `pricer`, `outbox`, `catalog`
//! 5. `saved`, `switching`
//! 6. `router`, `peers`, `views`

mod cache;
mod catalog;
mod faults;
mod fleet;
mod held;
mod history;
mod learning;
mod line;
mod mean;
mod outbox;
mod peer_lines;
mod peers;
mod pool;
mod pricer;
mod pricing;
mod queue;
mod request;
mod rights;
mod router;
mod saved;
mod scaling;
mod shares;
mod sizes;
mod switching;
#[cfg(test)]
mod tests;
mod tried;
mod views;

pub(crate) use cache::{CacheCheck, LostHit, OpenTurn};
pub(crate) use catalog::membership::FirstLook;
pub(crate) use catalog::models::{ModelError, is_default};
pub(crate) use catalog::undescribed::Undescribed;
pub(crate) use faults::{ModelFailure, Purpose};
pub(crate) use fleet::backend::{Backend, Fitness, Member, Pod, Shown, is_part_of};
pub(crate) use fleet::replica::Replica;
pub(crate) use held::HeldView;
pub(crate) use history::{Completion, CostRecord, DecisionRecord, PredictionRecord};
pub(crate) use learning::assignment::{AssignedBackend, Assignment, Dropped, Lesson};
pub(crate) use outbox::PeerEvent;
pub(crate) use peers::{PeerState, Peers, Told};
pub(crate) use pool::{BackendQuery, OTHER, Pool, QueuePlace, WaitOutcome};
pub(crate) use pricing::admission::LatencyBudget;
pub(crate) use pricing::decide::Refusal;
pub(crate) use pricing::holding::HoldReason;
pub use pricing::policy::{Candidate, CostTerm, Policy, Strategy};
pub(crate) use request::{Request, RequestedBudget, Sender};
pub(crate) use rights::{EngineSet, Rights};
pub(crate) use router::Router;
pub(crate) use router::dispatch::Routed;
pub(crate) use router::explain::explain;
pub(crate) use router::visits::Visit;
pub(crate) use saved::{DrainMark, Learned, Saved};
pub(crate) use switching::{
    BeingSwitched, DeviceView, Lease, LifeChange, NewsSource, Sight, Switch, SwitchEnd,
    SwitchFailure, SwitchNews, SwitchStep, SwitchingView, WaitView, Wish, WishProgress,
};
pub(crate) use tried::Tried;
pub(crate) use views::{AdmissionView, BackendView};
