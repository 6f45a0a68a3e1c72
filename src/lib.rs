//! dio is a load balancer for LLM serving.

mod bench;
mod cli;
mod config;
mod fleet;
mod gateway;
#[cfg(test)]
mod recordings;
mod routing;
mod telemetry;
mod wire;

#[doc(hidden)]
pub use cli::main;
