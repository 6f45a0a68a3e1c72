//! dio is a load balancer for LLM serving.
//!
//! Most people run the `dio` binary. To run the gateway in your own Pingora server, [`mount`] it.
//! A [`Policy`] adds a [`CostTerm`] to its ranking or replaces that with a [`Strategy`], and
//! [`simulate`] shows the effect in virtual time. `examples/metered.rs` does all three.

#![warn(missing_docs)]

mod admin;
mod bench;
mod catalog;
mod cli;
mod config;
mod embed;
mod fleet;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod gateway;
mod lifecycle;
mod mcp;
mod proxy;
#[cfg(test)]
mod recordings;
mod routing;
mod telemetry;
mod wire;

#[doc(hidden)]
pub use cli::main;
pub use embed::{Error, Simulation, mount, simulate};
pub use routing::{Candidate, CostTerm, Policy, Strategy};
