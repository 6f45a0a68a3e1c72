//! dio is a load balancer for LLM serving.

mod cli;
mod config;
#[cfg(test)]
mod recordings;
mod gateway;
mod routing;
mod telemetry;
mod wire;

#[doc(hidden)]
pub use cli::main;
