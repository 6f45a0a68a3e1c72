//! dio is a load balancer for LLM serving.
//!
//! Most people run the `dio` binary. To run the gateway in your own Pingora server, [`mount`] it.
//! A [`Policy`] adds a [`CostTerm`] to its ranking or replaces that with a [`Strategy`], and
//! [`simulate`] shows the effect in virtual time. `examples/metered.rs` does all three.
//!
//! The default `tools` feature has the simulator, the benchmarks, the mock engine and the MCP
//! server. A program that only mounts the gateway can turn it off.

#![warn(missing_docs)]

mod access;
mod admin;
mod api;
mod catalog;
mod cli;
mod clients;
mod clock;
mod cluster;
mod config;
mod disk;
mod embed;
mod engines;
mod exchange;
mod facts;
mod fleet;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod gateway;
mod intake;
mod journal;
mod memory;
mod model;
mod proxy;
#[cfg(test)]
mod recordings;
mod routing;
mod server;
mod table;
mod telemetry;
#[cfg(feature = "tools")]
mod tools;
mod trace;
mod waiters;

#[doc(hidden)]
pub use cli::main;
pub use embed::{Error, mount};
pub use routing::{Candidate, CostTerm, Policy, Strategy};
#[cfg(feature = "tools")]
pub use tools::{Simulation, simulate};
