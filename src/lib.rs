//! dio is a load balancer for LLM serving.

mod admin;
mod bench;
mod catalog;
mod cli;
mod config;
mod fleet;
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
