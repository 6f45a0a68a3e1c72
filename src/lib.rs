//! dio is a load balancer for LLM serving.

mod config;
mod routing;
mod wire;
